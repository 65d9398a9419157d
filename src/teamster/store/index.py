"""A store as one process sees it: the index, and whatever segments hold beyond it."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from msgspec import Raw, Struct, msgpack
from msgspec.structs import replace

from teamster.journal.folder import cannot_read
from teamster.store.frames import append_frame, append_frames, read_frames
from teamster.store.layout import DRAFT, Layout, names_in
from teamster.store.records import (
    Entry,
    Manifest,
    Need,
    Place,
    Progress,
    Published,
    Recipe,
    Result,
    SegmentTable,
    StoreError,
    TrackedFile,
    Unreached,
    encode,
    entry,
    shared_id,
)

Decoded = TypeVar("Decoded")

_MAX_IN_A_FRAME = 1000
# STORED SPELLINGS: the kinds of entry, here and in the methods of `Store`.
_SEGMENT_TABLE = "ledger"
_SHARED = "shared"
_TABLES: dict[str, tuple[Any, str]] = {
    "results": (list[Result], "key"),
    "files": (list[TrackedFile], "path"),
    "needs": (list[Need], "branch"),
    "published": (list[Published], "path"),
}
"""Kinds of entry that add rows to a table, with the field that a row replaces another by. Other kinds replace whole."""

TARGET_KINDS = ("results", "manifest", "intent", "unreached", "needs", "former")
"""The kinds of entry that are named after a target."""
_decode_entry = msgpack.Decoder(Entry).decode


class _Origin(Struct, array_like=True):
    """The first field of a `Manifest`."""

    root: bytes


def _root_of(found: Entry) -> bytes | None:
    if found.kind not in ("manifest", "intent"):
        return None
    origin = msgpack.decode(found.body, type=_Origin | None)
    return origin.root if origin else None


def manifest_roots(layout: Layout) -> list[bytes]:
    """The projects that have run with a store, those whose manifests were replaced too."""
    roots = (_root_of(found) for found, _ in _entries_in(layout.index))
    return [root for root in dict.fromkeys(roots) if root is not None]


def _entries_in(path: Path, start: int = 0) -> Iterator[tuple[Entry, int]]:
    try:
        with open(path, "rb") as file:
            shrunk = start > os.fstat(file.fileno()).st_size
            for body, end in read_frames(file, 0 if shrunk else start):
                yield _decode_entry(body), end
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise StoreError(cannot_read(path, error)) from None


def _refuse_to_write() -> None:
    raise AssertionError("only a store that was opened with `leased` can be written")


class Store:
    """Owns one process's copy of the index. One thread uses it.

    Anyone may read a store. Changes stay in memory, unless it was opened with `leased`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        layout.check_format()
        self.token = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
        """Starts the name of each segment that is written for this run."""
        self._check_lease: Callable[[], None] = _refuse_to_write
        self._singles: dict[tuple[str, str], bytes | Raw] = {}
        self._undecoded: dict[tuple[str, str], list[Raw]] = defaultdict(list)
        self._tables: dict[tuple[str, str], dict[bytes, Any]] = {}
        self._new_rows: dict[tuple[str, str], list[Any]] = defaultdict(list)
        self._new_singles: dict[tuple[str, str], None] = {}
        self._last_shared: tuple[bytes, ...] = ()
        """Results come in batches that have the same ones."""
        self._sizes: dict[str, int] = {}
        self._value_files: set[str] | None = None
        self._progress: dict[str, list[bytes | Raw]] = defaultdict(list)
        self._new_progress: dict[str, list[bytes | Raw]] = defaultdict(list)
        self._of_others: dict[tuple[str, str, bytes], Raw] = {}
        """The manifests and intents of the other projects in a shared store."""
        for found, _ in _entries_in(self.layout.index):
            self._load(found)

    def _load(self, found: Entry) -> None:
        if found.kind in _TABLES:
            self._undecoded[found.kind, found.name].append(found.body)
            return
        if found.kind == "progress":
            self._progress[found.name].append(found.body)
            return
        root = _root_of(found) if self.layout.shared_as else None
        if found.kind == "intent":
            self._progress.pop(found.name, None)
            self._singles.pop((found.kind, found.name), None)  # the progress that follows is the new intent's
        if root is None or root == self.layout.shared_as:
            self._singles[found.kind, found.name] = found.body
        else:
            self._of_others[found.kind, found.name, root] = found.body

    @classmethod
    @contextmanager
    def leased(cls, layout: Layout) -> Iterator[Self]:
        from teamster.store.lease import StoreLease

        layout.create()
        with StoreLease(layout) as lease:
            store = cls(layout)
            store._check_lease = lease.check
            yield store
            store.flush()

    def results(self, target: str) -> dict[bytes, Result]:
        return self._table("results", target)

    def add(self, target: str, result: Result) -> None:
        if result.shared:
            result = self._without_shared(result)
        self._add_row("results", target, result.key, result)

    def _without_shared(self, result: Result) -> Result:
        if result.shared != self._last_shared:
            for record in result.shared:
                self.share(record)
            self._last_shared = result.shared
        return replace(result, shared=())

    def share(self, record: bytes) -> bytes:
        """Keep an encoded record once, however many results name it. Returns its id."""
        identity = shared_id(record)
        if (key := (_SHARED, identity.hex())) not in self._singles:
            self._singles[key], self._new_singles[key] = record, None
        return identity

    def shared(self, identity: bytes, expected: type[Decoded]) -> Decoded | None:
        return self.single(_SHARED, identity.hex(), expected)

    def keep_shared(self, wanted: set[bytes]) -> None:
        self._last_shared = ()
        for name in self.names(_SHARED):
            if bytes.fromhex(name) not in wanted:
                self.drop(_SHARED, name)

    def files(self) -> dict[bytes, TrackedFile]:
        return self._table("files", "")

    def note_file(self, file: TrackedFile) -> None:
        self._add_row("files", "", file.path, file)

    def needs(self, target: str) -> dict[bytes, Need]:
        return self._table("needs", target)

    def note_need(self, target: str, need: Need) -> None:
        self._add_row("needs", target, need.branch, need)

    def manifest(self, target: str) -> Manifest | None:
        return self.single("manifest", target, Manifest)

    def set_manifest(self, target: str, manifest: Manifest) -> None:
        self.set_single("manifest", target, self._as_own(manifest))
        if ("intent", target) in self._singles:
            self.set_single("intent", target, None)
            self._drop_progress(target)
        if ("unreached", target) in self._singles:
            self.set_single("unreached", target, None)

    def unreached(self, target: str) -> Unreached | None:
        return self.single("unreached", target, Unreached | None)  # type: ignore[arg-type]

    def set_unreached(self, target: str, unreached: Unreached) -> None:
        """It stands until the target's next manifest."""
        self.set_single("unreached", target, unreached)

    def manifests_of_others(self) -> Iterator[tuple[str, Manifest]]:
        for (_, target, _), body in self._of_others.items():
            yield target, msgpack.decode(body, type=Manifest)

    def _as_own(self, manifest: Manifest) -> Manifest:
        return replace(manifest, root=self.layout.shared_as) if self.layout.shared_as else manifest

    def intent(self, target: str) -> Manifest | None:
        """The manifest that a run set out to fulfil, until it writes the real one."""
        return self.single("intent", target, Manifest | None)  # type: ignore[arg-type]

    def set_intent(self, target: str, manifest: Manifest) -> None:
        self._singles.pop(("intent", target), None)  # an equal one is written too, since it ends the old progress
        self.set_single("intent", target, self._as_own(manifest))
        self._drop_progress(target)

    def progress(self, target: str) -> list[Progress]:
        """What has been added to the target's intent, oldest first."""
        return [row for body in self._progress.get(target, ()) for row in msgpack.decode(body, type=list[Progress])]

    def add_progress(self, target: str, rows: list[Progress]) -> None:
        body = encode(rows)
        self._progress[target].append(body)
        self._new_progress[target].append(body)

    def _drop_progress(self, target: str) -> None:
        self._progress.pop(target, None)
        self._new_progress.pop(target, None)

    def published(self) -> dict[bytes, Published]:
        return self._table("published", "")

    def note_published(self, record: Published) -> None:
        self._add_row("published", "", record.path, record)

    def former_names(self, target: str) -> list[str]:
        """Those that `teamster rename` has taken the target's results from."""
        return self.single("former", target, list[str]) or []

    def set_former_names(self, target: str, names: list[str]) -> None:
        self.set_single("former", target, names)

    def recipe(self, identity: bytes) -> Recipe | None:
        return self.single("recipe", identity.hex(), Recipe)

    def set_recipe(self, identity: bytes, recipe: Recipe) -> None:
        self.set_single("recipe", identity.hex(), recipe)

    def note_recipe(self, identity: bytes, recipe: Recipe) -> None:
        if ("recipe", identity.hex()) not in self._singles:
            self.set_single("recipe", identity.hex(), recipe)

    def segment_table(self) -> SegmentTable:
        return self.single(_SEGMENT_TABLE, "", SegmentTable) or SegmentTable({}, [])

    def set_segment_table(self, table: SegmentTable) -> None:
        self.set_single(_SEGMENT_TABLE, "", table)

    def names(self, kind: str) -> list[str]:
        """Those of all entries of a kind. Most are targets; recipes and shared records go by their ids, in hex."""
        every = {**self._singles, **self._undecoded, **self._tables}
        return [name for its_kind, name in every if its_kind == kind]

    def targets(self) -> list[str]:
        """Those that have a manifest or results."""
        return list(dict.fromkeys([*self.names("manifest"), *self.names("results")]))

    def drop(self, kind: str, name: str) -> None:
        """Like a change made directly to a table, this lasts only if the index is rewritten."""
        for entries in (self._singles, self._undecoded, self._tables, self._new_singles, self._new_rows):
            entries.pop((kind, name), None)
        if kind == "intent":
            self._drop_progress(name)

    def holds(self, place: Place) -> bool:
        """Whether a value was there when this was first asked. It costs one look at each folder and segment."""
        if not place.segment:
            if self._value_files is None:
                self._value_files = set(names_in(self.layout.values))
            return place.checksum.hex() in self._value_files
        if place.segment not in self._sizes:
            self._sizes[place.segment] = 0
            try:
                with open(self.layout.file_of(place), "rb") as segment:  # opening makes NFS ask the server
                    self._sizes[place.segment] = os.fstat(segment.fileno()).st_size
            except FileNotFoundError:
                pass
            except OSError as error:
                raise StoreError(cannot_read(Path(self.layout.file_of(place)), error)) from None
        return place.offset + place.size <= self._sizes[place.segment]

    def look_again(self) -> None:
        self._sizes.clear()
        self._value_files = None

    def take_in(self) -> list[Result]:
        """Add the results that jobs have stored without their driver hearing of it."""
        table = self.segment_table()
        taken, new_results = {}, []
        for segment in sorted(set(names_in(self.layout.segments)).difference(table.sealed)):
            taken[segment] = table.taken.get(segment, 0)
            for found, end in _entries_in(self.layout.segments / segment, taken[segment]):
                taken[segment] = end
                for result in msgpack.decode(found.body, type=list[Result]):
                    result = self._without_shared(result)  # later results may need them, even if this one is known
                    known = self.results(found.name).get(result.key)
                    if known is None or known.built < result.built:
                        self.add(found.name, result)
                        new_results.append(result)
        if taken != table.taken:
            self.set_segment_table(SegmentTable(taken, table.sealed, table.compact_size))
        return new_results

    @property
    def unsaved(self) -> bool:
        return bool(self._new_rows or self._new_singles or self._new_progress)

    def flush(self, sync: bool = False) -> None:
        """Append the changes. Rows go first, so that a reader who finds a manifest finds its results too."""
        if not self.unsaved:
            return
        self._check_lease()
        with self.layout.writing(), self.layout.index.open("ab") as file:
            self._write(file, self._new_rows.items(), self._new_singles)
            self._write_progress(file, self._new_progress)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        self._mark_saved()

    def rewrite(self) -> None:
        """Replace the index by one without what has been superseded or dropped."""
        self._check_lease()
        draft = self.layout.path / f"{DRAFT}index"
        tables = [(key, list(self._table(*key).values())) for key in {**self._undecoded, **self._tables}]
        try:
            with self.layout.writing(), draft.open("wb") as file:
                for (kind, name, _), body in self._of_others.items():
                    append_frame(file, entry(kind, name, body))
                self._write(file, tables, [key for key in self._singles if key[0] != _SEGMENT_TABLE])
                self._write_progress(file, self._progress)
                table = self.segment_table()
                self.set_segment_table(SegmentTable(table.taken, table.sealed, file.tell()))
                self._write(file, (), [(_SEGMENT_TABLE, "")])
                file.flush()
                os.fsync(file.fileno())
                draft.replace(self.layout.index)
        finally:
            draft.unlink(missing_ok=True)
        self._mark_saved()

    def _mark_saved(self) -> None:
        self._new_rows.clear()
        self._new_singles.clear()
        self._new_progress.clear()

    def _write(
        self, file: IO[bytes], rows: Iterable[tuple[tuple[str, str], list[Any]]], singles: Iterable[tuple[str, str]]
    ) -> None:
        tables = (
            entry(kind, name, added[start : start + _MAX_IN_A_FRAME])
            for (kind, name), added in rows
            for start in range(0, len(added), _MAX_IN_A_FRAME)
        )
        append_frames(file, tables)
        append_frames(file, (entry(kind, name, Raw(self._singles[kind, name])) for kind, name in singles))

    def _write_progress(self, file: IO[bytes], progress: dict[str, list[bytes | Raw]]) -> None:
        for target, bodies in progress.items():
            for body in bodies:
                append_frame(file, entry("progress", target, Raw(body)))

    def _table(self, kind: str, name: str) -> dict[bytes, Any]:
        table = self._tables.get((kind, name))
        if table is None:
            table = self._tables[kind, name] = {}
            rows, field = _TABLES[kind]
            frames = self._undecoded.pop((kind, name), [])[::-1]
            while frames:
                table.update({getattr(row, field): row for row in msgpack.decode(frames.pop(), type=rows)})
        return table

    def _add_row(self, kind: str, name: str, key: bytes, row: object) -> None:
        self._table(kind, name)[key] = row
        self._new_rows[kind, name].append(row)

    def single(self, kind: str, name: str, expected: type[Decoded]) -> Decoded | None:
        body = self._singles.get((kind, name))
        return None if body is None else msgpack.decode(body, type=expected)

    def set_single(self, kind: str, name: str, record: object) -> None:
        body = encode(record)
        if bytes(self._singles.get((kind, name), b"")) != body or kind == _SEGMENT_TABLE:
            self._singles[kind, name] = body
            self._new_singles.pop((kind, name), None)
            self._new_singles[kind, name] = None
