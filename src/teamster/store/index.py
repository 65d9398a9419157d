"""A store as one process sees it: the index, and whatever segments hold beyond it."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Self, TypeVar

from msgspec import Raw, msgpack

from teamster.store.frames import append_frame, read_frames
from teamster.store.layout import DRAFT, Layout, names_in
from teamster.store.records import (
    Entry,
    Ledger,
    Manifest,
    Need,
    Place,
    Recipe,
    Result,
    StoreError,
    TrackedFile,
    encode,
    entry,
)

Decoded = TypeVar("Decoded")

_MAX_IN_A_FRAME = 1000
_TABLES: dict[str, tuple[Any, str]] = {
    "results": (list[Result], "key"),
    "files": (list[TrackedFile], "path"),
    "needs": (list[Need], "branch"),
}
"""Kinds of entry that add rows to a table, with the field that a row replaces another by. Other kinds replace whole."""

_decode_entry = msgpack.Decoder(Entry).decode


class Store:
    """Anyone may read one. Changes stay in memory, unless the store was opened with `leased`."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        layout.check_format()
        self.token = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
        """Starts the name of each segment that is written for this run."""
        self._check_lease: Any = None
        self._singles: dict[tuple[str, str], bytes | Raw] = {}
        self._undecoded: dict[tuple[str, str], list[Raw]] = defaultdict(list)
        self._tables: dict[tuple[str, str], dict[bytes, Any]] = {}
        self._new_rows: dict[tuple[str, str], list[Any]] = defaultdict(list)
        self._new_singles: dict[tuple[str, str], None] = {}
        self._sizes: dict[str, int] = {}
        self._value_files: set[str] | None = None
        for found, _ in self._entries_in(self.layout.index):
            if found.kind in _TABLES:
                self._undecoded[found.kind, found.name].append(found.body)
            else:
                self._singles[found.kind, found.name] = found.body

    @classmethod
    @contextmanager
    def leased(cls, layout: Layout) -> Iterator[Self]:
        from teamster.store.lease import Lease

        layout.create()
        with Lease(layout) as lease:
            store = cls(layout)
            store._check_lease = lease.check
            yield store
            store.flush()

    def results(self, target: str) -> dict[bytes, Result]:
        return self._table("results", target)

    def add(self, target: str, result: Result) -> None:
        self._add_row("results", target, result.key, result)

    def files(self) -> dict[bytes, TrackedFile]:
        return self._table("files", "")

    def note_file(self, file: TrackedFile) -> None:
        self._add_row("files", "", file.path, file)

    def needs(self, target: str) -> dict[bytes, Need]:
        return self._table("needs", target)

    def note_need(self, target: str, need: Need) -> None:
        self._add_row("needs", target, need.branch, need)

    def manifest(self, target: str) -> Manifest | None:
        return self._single("manifest", target, Manifest)

    def set_manifest(self, target: str, manifest: Manifest) -> None:
        self._set_single("manifest", target, manifest)
        if ("intent", target) in self._singles:
            self._set_single("intent", target, None)

    def intent(self, target: str) -> Manifest | None:
        """The manifest that a run set out to fulfil, until it writes the real one."""
        return self._single("intent", target, Manifest | None)  # type: ignore[arg-type]

    def set_intent(self, target: str, manifest: Manifest) -> None:
        self._set_single("intent", target, manifest)

    def recipe(self, identity: bytes) -> Recipe | None:
        return self._single("recipe", identity.hex(), Recipe)

    def note_recipe(self, identity: bytes, recipe: Recipe) -> None:
        if ("recipe", identity.hex()) not in self._singles:
            self._set_single("recipe", identity.hex(), recipe)

    def ledger(self) -> Ledger:
        return self._single("ledger", "", Ledger) or Ledger({}, [])

    def set_ledger(self, ledger: Ledger) -> None:
        self._set_single("ledger", "", ledger)

    def names(self, kind: str) -> list[str]:
        """The targets that have a manifest, results or needs; or the recipes, in hex."""
        every = {**self._singles, **self._undecoded, **self._tables}
        return [name for its_kind, name in every if its_kind == kind]

    def drop(self, kind: str, name: str) -> None:
        """Like a change made directly to a table, this lasts only if the index is rewritten."""
        for entries in (self._singles, self._undecoded, self._tables, self._new_singles, self._new_rows):
            entries.pop((kind, name), None)

    def holds(self, place: Place) -> bool:
        """Whether a value was there when this was first asked. It costs one look at each folder and segment."""
        if not place.segment:
            if self._value_files is None:
                self._value_files = set(names_in(self.layout.values))
            return place.checksum.hex() in self._value_files
        if place.segment not in self._sizes:
            self._sizes[place.segment] = 0
            with suppress(FileNotFoundError), open(self.layout.file_of(place), "rb") as segment:
                self._sizes[place.segment] = os.fstat(segment.fileno()).st_size
        return place.offset + place.size <= self._sizes[place.segment]

    def look_again(self) -> None:
        self._sizes.clear()
        self._value_files = None

    def take_in(self) -> list[Result]:
        """Add the results that jobs have stored without their driver hearing of it."""
        ledger = self.ledger()
        taken, news = {}, []
        for segment in sorted(set(names_in(self.layout.segments)).difference(ledger.sealed)):
            taken[segment] = ledger.taken.get(segment, 0)
            for found, end in self._entries_in(self.layout.segments / segment, taken[segment]):
                taken[segment] = end
                for result in msgpack.decode(found.body, type=list[Result]):
                    known = self.results(found.name).get(result.key)
                    if known is None or known.built < result.built:
                        self.add(found.name, result)
                        news.append(result)
        if taken != ledger.taken:
            self.set_ledger(Ledger(taken, ledger.sealed, ledger.compact_size))
        return news

    @property
    def unsaved(self) -> bool:
        return bool(self._new_rows or self._new_singles)

    def flush(self, sync: bool = False) -> None:
        """Append the changes. Rows go first, so that a reader who finds a manifest finds its results too."""
        if not self.unsaved:
            return
        self._check_lease()
        with self.layout.writing(), self.layout.index.open("ab") as file:
            self._write(file, self._new_rows.items(), self._new_singles)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        self._new_rows.clear()
        self._new_singles.clear()

    def rewrite(self) -> None:
        """Replace the index by one without what has been superseded or dropped."""
        self._check_lease()
        draft = self.layout.path / f"{DRAFT}index"
        tables = [(key, list(self._table(*key).values())) for key in {**self._undecoded, **self._tables}]
        try:
            with self.layout.writing(), draft.open("wb") as file:
                self._write(file, tables, [key for key in self._singles if key[0] != "ledger"])
                ledger = self.ledger()
                self.set_ledger(Ledger(ledger.taken, ledger.sealed, file.tell()))
                self._write(file, (), [("ledger", "")])
                file.flush()
                os.fsync(file.fileno())
                draft.replace(self.layout.index)
        finally:
            draft.unlink(missing_ok=True)
        self._new_rows.clear()
        self._new_singles.clear()

    def _write(
        self, file: IO[bytes], rows: Iterable[tuple[tuple[str, str], list[Any]]], singles: Iterable[tuple[str, str]]
    ) -> None:
        for (kind, name), added in rows:
            for start in range(0, len(added), _MAX_IN_A_FRAME):
                append_frame(file, entry(kind, name, added[start : start + _MAX_IN_A_FRAME]))
        for kind, name in singles:
            append_frame(file, entry(kind, name, Raw(self._singles[kind, name])))

    def _entries_in(self, path: os.PathLike[str], start: int = 0) -> Iterator[tuple[Entry, int]]:
        try:
            with open(path, "rb") as file:
                shrunk = start > os.fstat(file.fileno()).st_size
                for body, end in read_frames(file, 0 if shrunk else start):
                    yield _decode_entry(body), end
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise StoreError(f"{path} cannot be read: {error.strerror}") from None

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

    def _single(self, kind: str, name: str, expected: type[Decoded]) -> Decoded | None:
        body = self._singles.get((kind, name))
        return None if body is None else msgpack.decode(body, type=expected)

    def _set_single(self, kind: str, name: str, record: object) -> None:
        body = encode(record)
        if bytes(self._singles.get((kind, name), b"")) != body or kind == "ledger":
            self._singles[kind, name] = body
            self._new_singles.pop((kind, name), None)
            self._new_singles[kind, name] = None
