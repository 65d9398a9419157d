"""How results were made. Like those in `records`, these are arrays to which fields may only be added.

`Result.provenance` is the id of a `Placement`, followed by an encoded `Call`. All else is shared between results: the
index has each such record once, under its digest.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from teamster.store.index import Store
from teamster.store.records import BRANCH_SIZE, SHARED_ID_SIZE, Record, Result, branch_of, encode

LINK_DIGEST_SIZE = 4
_LINK_SIZE = BRANCH_SIZE + LINK_DIGEST_SIZE


class PoolSetup(Record, frozen=True):
    setup: tuple[str, ...] = ()
    env: dict[str, str] | None = None


class RunProvenance(Record, frozen=True):
    """What all results of a run share."""

    name: str
    teamster: str
    backend: str
    commit: str
    """Empty outside a git repository."""
    dirty: bool | None
    parameters: dict[str, str]
    pools: dict[str, PoolSetup]
    """Those that have a `setup` or `env`. Empty if the backend does not apply them."""
    applies_pools: bool
    search_path: list[str]
    """The driver's folders of installed packages."""


class Argument(Record, frozen=True):
    text: str = ""
    links: dict[str, bytes] | None = None
    """For each target in it, the joined links to the results that it took."""


class AxisRecord(Record, frozen=True):
    """An argument, or a part of one, that differs between branches."""

    argument: str
    mark: str
    """What stands for it in the argument's text."""
    upstream: str = ""
    """The target that its elements come from, if any."""
    texts: list[str] | None = None
    """Of all its elements, if several branches share each."""
    is_part: bool = False
    """Whether its elements are parts of upstream values, and not whole ones."""


class TargetRecord(Record, frozen=True):
    """What all branches of a target share."""

    function: str
    code: bytes
    version: str
    arguments: dict[str, Argument]
    axes: list[AxisRecord]
    """In the order of the digests in a result's key."""
    files: list[tuple[bytes, bytes]]
    """The path and digest of those that it was given by their paths."""
    software: dict[str, Any]


class Placement(Record, frozen=True):
    """Where a call ran, and with what. It names the other shared records by their ids."""

    run: bytes
    target: bytes
    packages: bytes
    """A dict: for each folder, the versions by name."""
    asked: dict[str, Any]
    python: str
    pool: str
    job: str | None
    hosts: list[str]
    attempt: int
    cores: int
    memory: int | None
    gpus: list[str]


Element = Argument | str | int | None
"""What a branch took on one axis. A number is a position in `AxisRecord.texts`. None stands for the upstream branch
that has the same id, and the digest that is in the result's key."""


class Call(Record, frozen=True):
    """What is particular to one result. There may be millions, so the fields that trivial calls need come first."""

    elements: tuple[Element, ...] = ()
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    commands: tuple[tuple[str, int], ...] = ()
    """Each with its exit status."""
    more_commands: int = 0
    sources: tuple[tuple[bytes, bytes], ...] | None = None
    """The result's own `sources` from before `teamster accept` replaced them. None unless it was accepted."""


_decode_call = msgpack.Decoder(Call).decode


def call_of(result: Result) -> Call:
    return _decode_call(result.provenance[SHARED_ID_SIZE:]) if result.provenance else Call()


def with_call(result: Result, call: Call) -> Result:
    return replace(result, provenance=result.provenance[:SHARED_ID_SIZE] + encode(call))


def placement_of(store: Store, result: Result) -> Placement | None:
    return store.shared(result.provenance[:SHARED_ID_SIZE], Placement)


def marked_as_accepted(result: Result) -> Result:
    """It is about to stand for other inputs, and must go on telling what it was really made from."""
    call = call_of(result)
    if not result.provenance or call.sources is not None:
        return result
    return with_call(result, replace(call, sources=result.sources))


def link_to(result: Result) -> bytes:
    """Names a result within its target, by its branch and the start of its value's digest."""
    return branch_of(result.key).ljust(BRANCH_SIZE, b"\0") + result.value.digest[:LINK_DIGEST_SIZE]


def each_link(links: bytes) -> Iterator[bytes]:
    return (links[start : start + _LINK_SIZE] for start in range(0, len(links), _LINK_SIZE))


def drop_unused(store: Store) -> None:
    """Drop the shared records that no result needs."""
    used = {
        result.provenance[:SHARED_ID_SIZE]
        for target in store.names("results")
        for result in store.results(target).values()
    }
    for identity in list(used):
        if placement := store.shared(identity, Placement):
            used |= {placement.run, placement.target, placement.packages}
    store.keep_shared(used)
