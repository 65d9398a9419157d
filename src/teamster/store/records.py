"""What a store holds.

STORED SPELLINGS: each record is written as an array of its fields. Never reorder or remove one, and add only fields
with defaults, at the end. The numbers of `State` are stored too.
"""

import enum

from msgspec import Raw, Struct, msgpack
from xxhash import xxh3_64_digest

from teamster.model.errors import TeamsterError

DIGEST_SIZE = 16
BRANCH_SIZE = 8
SHARED_ID_SIZE = 8
LONGEST_MESSAGE = 2000

encode = msgpack.Encoder().encode


class StoreError(TeamsterError):
    """The store cannot be opened, read or written."""


class Record(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    pass


class TrackedFile(Record, frozen=True):
    """A file's content at one time. A missing file has no digest."""

    path: bytes
    """Relative to the project, if it is inside."""
    digest: bytes = b""
    size: int = 0
    marks: bytes = b""
    changed_ns: int = 0
    temporary: bool = False


class Place(Record, frozen=True):
    """Where a value's bytes are: in a segment or, without one, in the file that is named for their checksum."""

    checksum: bytes
    size: int
    segment: str = ""
    offset: int = 0


class Value(Record, frozen=True):
    digest: bytes
    """Of the content, however it is stored."""
    data: bytes = b""
    """The bytes themselves, if there is no `place`."""
    place: Place | None = None
    files: tuple[TrackedFile, ...] = ()
    names: tuple[str, ...] = ()
    """The classes and functions in it, whose code matters to whatever uses it."""
    format: bytes = b""
    """Empty for pickle; else a format's name, or the pickled function that reads it."""
    ranks: "tuple[Value, ...]" = ()
    """If there are any, the value is the list of them, and has no bytes of its own."""
    revision: int = 0
    """Which fingerprints its `names` count by: 0 for those of release 0.1.0, and 1 for later ones."""


class Elements(Record, frozen=True):
    """A value taken apart, so that each branch over it loads only its own element."""

    values: tuple[Value, ...] = ()
    ids: tuple[bytes, ...] = ()
    labels: tuple[str, ...] | None = None
    keys: bytes | None = None
    """Those of a dict, as a pickled list."""
    refusal: str = ""
    """Why it has no elements."""


class TargetRead(Record, frozen=True):
    """A call of `tm.read` in a task."""

    store: bytes
    """Relative to the project, if it is inside."""
    name: str
    digest: bytes
    """Empty if there was nothing to read."""
    names: tuple[str, ...] = ()
    """The classes and functions in what it read."""
    code: bytes = b""
    """The digest of their code, which the driver adds. Empty if none of them is followed, or if the driver had gone."""


class Result(Record, frozen=True):
    key: bytes
    """The recipe's id; for a branch, also the branch's id and the digest of each of its elements."""
    value: Value
    built: float
    seconds: float = 0.0
    used_seed: bool = False
    sources: tuple[tuple[bytes, bytes], ...] = ()
    """The path and digest of each file in a branch's elements."""
    warnings: tuple[str, ...] = ()
    elements: Elements | None = None
    spoiled: str = ""
    """Why a run must not reuse it."""
    origin: bytes = b""
    """The key that it was built under, if that was another."""
    assumes: tuple[tuple[bytes, bytes], ...] = ()
    """Only release 0.1.0 wrote this: the path and new digest of each file that a module reads on import, if it
    was edited during the run.

    The job may have seen either content, so the result holds only where the new one, too, leads to its key.
    """
    provenance: bytes = b""
    """How it was made; see `store.provenance`. Empty if release 0.1.0 or the driver itself made it."""
    skipped: str = ""
    """The reason, if the function raised `tm.Skip`. The value is then None, and stands for nothing."""
    key_read: bytes = b""
    """The digest of `tm.context().key`, if the function looked at it."""
    output: str = ""
    """The name of the attempt's `tm.context().output` in its target's work folder, if it had one."""
    root_as_text: bytes = b""
    """The project's absolute path, if the value holds it as text. The result is then right in that folder only."""
    reads: tuple[Value, ...] = ()
    """The files that its task was seen to read. Each value is an encoded `store.reads.Reads`."""
    targets_read: tuple[TargetRead, ...] = ()
    used_no_path: bool = False
    """Whether the function was given files and asked none of them for its path."""
    started: float = 0.0
    """When the function was called. It is left out for a very short call whose value has no files."""
    shared: tuple[bytes, ...] = ()
    """The shared records that `provenance` names, on their way from a slot. The index keeps them apart."""

    def values(self) -> tuple[Value, ...]:
        """Those that have bytes."""
        own = self.value.ranks or ((self.value, *self.elements.values) if self.elements else (self.value,))
        return own + self.reads


def shared_id(record: bytes) -> bytes:
    return xxh3_64_digest(record)


def recipe_of(key: bytes) -> bytes:
    return key[:DIGEST_SIZE]


def branch_of(key: bytes) -> bytes:
    return key[DIGEST_SIZE : DIGEST_SIZE + BRANCH_SIZE]


def inputs_of(key: bytes) -> bytes:
    return key[DIGEST_SIZE + BRANCH_SIZE :]


class Recipe(Record, frozen=True):
    """What an id was made from, each part under its label. The parts serve to explain a change."""

    parts: dict[str, bytes]
    code: bytes = b""
    """The id of another recipe, which has the parts of the code. Many targets may share it."""
    stands_for: bytes | None = None
    """For a target's recipe, see `pipeline.plan.released`. None if release 0.1.0 wrote it, and no run has met it."""


class State(enum.IntEnum):
    """How a branch stands. An unbranched target has one branch."""

    WAITING = 0
    OUTDATED = 1
    DONE = 2
    FAILED = 3
    BLOCKED = 4
    LEFT_OUT = 5
    """It failed, or what it was to be made from did, under `errors="omit"`."""
    SKIPPED = 6
    """It raised `tm.Skip`, or what it was to be made from did."""
    REPLACED = 7
    """It stood for branches that were not known yet, and now they are. This is never stored."""


UNFINISHED = (State.WAITING, State.OUTDATED)


class Manifest(Record, frozen=True):
    """A target as the last run left it."""

    root: bytes
    """The project's folder, relative to the store."""
    file: bytes
    """The name of the pipeline's file, if it has one."""
    keys: list[bytes]
    states: bytes
    branched: bool = False
    labels: list[str] | None = None
    dict_keys: bytes | None = None
    errors: dict[int, str] | None = None
    failure: str = ""
    """Why the last run could not even work out its branches."""
    skips: dict[int, str] | None = None
    """Why branches were skipped, by position."""
    gaps: dict[int, str] | None = None
    """For each branch whose group lacks members that failed, a sentence that names them."""
    unknown: list[int] | None = None
    """The positions that stand for branches of a `tm.flatten` which the run did not get to know."""
    replaces: dict[int, float] | None = None
    """In an intent: when the result was built that an outdated branch already has under its key, by position."""


class Unreached(Record, frozen=True):
    """A run set out to bring a target up to date and built none of it, so its manifest is still an earlier run's."""

    is_blocked: bool
    """Whether something that it depends on failed."""
    positions: list[int]
    """The branches in that manifest which the run did not find up to date."""


class Progress(Record, frozen=True):
    """A branch whose key became known after its target's intent was written."""

    key: bytes
    position: int | None
    """In the intent; None for a branch that it does not have."""
    replaces: float = 0.0
    """As in `Manifest`."""
    label: str = ""
    dict_key: bytes | None = None
    """Pickled. Only a branch without a position has this and a label."""


class Published(Record, frozen=True):
    """A file or folder that `publish` made."""

    path: bytes
    """Relative to the project, if it is inside."""
    target: str
    branch: str
    """The full name of the branch."""
    source: bytes
    digest: bytes
    """Empty once it has been removed."""
    mode: str
    file: bytes
    """The name of the pipeline's file, if it has one."""
    root: bytes
    """The project's absolute path."""
    marks: bytes = b""
    """Its stamp. Empty until it is in place."""
    previous: bytes = b""
    """Until then, the digest of what it replaces."""


class Need(Record, frozen=True):
    """What a branch turned out to need, when that was more than it asked for."""

    branch: bytes
    asked_memory: int | None
    memory: int | None
    asked_duration: float | None
    duration: float | None


class SegmentTable(Record, frozen=True):
    """How much of the segments is in the index."""

    taken: dict[str, int]
    """For each segment that may still grow, the offset up to which it was taken in."""
    sealed: list[str]
    """Segments that are kept only for the values in them."""
    compact_size: int = 0


class Entry(Struct, array_like=True):
    """The content of one frame. The body is decoded only when it is wanted."""

    kind: str
    name: str
    body: Raw


def entry(kind: str, name: str, body: object) -> bytes:
    return encode((kind, name, body))


def storable(text: str, longest: int = LONGEST_MESSAGE) -> str:
    """Text of a bounded length, without the lone surrogates that odd file names bring."""
    if len(text) > longest:
        text = f"{text[:longest]}... ({len(text):,} characters in all)"
    return text.encode(errors="backslashreplace").decode()
