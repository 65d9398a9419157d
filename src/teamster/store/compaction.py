"""Keeping a store's files few and its index short. All of this needs the lease."""

import mmap
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

from teamster.store.index import Store
from teamster.store.layout import names_in
from teamster.store.pickling import Project
from teamster.store.records import Place, Result, SegmentTable, StoreError, Value
from teamster.store.value_files import DamagedValue, Loader, Writer

_MAX_SEALED = 32
_MAX_BYTES_TO_MERGE = 256 * 2**20
_INDEX_SLACK = 2**20
_ABANDONED_SECONDS = 14 * 86400  # longer than a job outlives its driver


def close_run(store: Store, holding_values: Collection[str]) -> None:
    """Tidy up after a run that saw all of its calls end, so that all its results are in the index.

    `holding_values` names the run's segments that results point into. Its other segments are deleted.
    """
    table, folder = store.segment_table(), store.layout.segments
    own = {name for name in names_in(folder) if name.startswith(store.token)}.union(holding_values)
    if not own and not store.unsaved:
        return
    abandoned = {name for name in table.taken if _status(store, name).st_mtime < time.time() - _ABANDONED_SECONDS}
    sealed = sorted({*table.sealed, *holding_values, *abandoned})
    taken = {name: offset for name, offset in table.taken.items() if name not in abandoned}
    store.flush()
    size = store.layout.index.stat().st_size if store.layout.index.exists() else 0
    store.set_segment_table(SegmentTable(taken, sealed, table.compact_size or size))
    store.flush(sync=True)
    _delete(store, own.difference(holding_values))

    small = _smallest(store, sealed)
    if len(small) > _MAX_SEALED:
        repack(store, small)
    elif size > 2 * store.segment_table().compact_size + _INDEX_SLACK:
        store.rewrite()


def repack(store: Store, segments: Collection[str]) -> None:
    """Move the values that are still wanted out of these segments into one, rewrite the index, and delete them.

    A segment with a value that cannot be read stays, since the file system may only be slow to show it. If there is
    no room for the new segment or index, nothing changes.
    """
    emptied, pack = set(segments), f"{store.token}.pack"
    loader = Loader(store.layout, Project(store.layout.path), timeout=0)

    def must_move(value: Value) -> bool:
        return value.place is not None and value.place.segment in emptied

    def bytes_to_move(value: Value) -> bytes | None:
        return loader.bytes_of(value) if must_move(value) else None

    moved: list[tuple[str, Result]] = []
    unread: set[str] = set()
    try:
        with Writer(store.layout, pack) as writer:
            for target in store.names("results"):
                for result in store.results(target).values():
                    try:
                        if any(map(must_move, result.values())):
                            moved.append((target, writer.move(result, bytes_to_move)))
                    except DamagedValue:
                        unread.update(value.place.segment for value in result.values() if value.place)
            writer.sync()
    except StoreError:
        _delete(store, [pack])
        raise
    emptied -= unread
    table = store.segment_table()
    taken = {name: offset for name, offset in table.taken.items() if name not in emptied}
    sealed = [name for name in table.sealed if name not in emptied]
    before = [(target, store.results(target)[result.key]) for target, result in moved]
    try:
        _put(store, moved, SegmentTable(taken, [*sealed, pack] if moved else sealed))
        store.rewrite()
    except StoreError:
        _put(store, before, table)
        _delete(store, [pack])
        raise
    _delete(store, emptied)


def _put(store: Store, results: list[tuple[str, Result]], table: SegmentTable) -> None:
    for target, result in results:
        store.results(target)[result.key] = result
    store.set_segment_table(table)


def free_in_place(store: Store, old: Iterable[Place], kept: Iterable[Place]) -> None:
    """Free old values without writing anything, which makes room for `repack` on a full disk."""
    in_use = {(place.segment, place.offset) for place in kept}
    needed = {segment for segment, _ in in_use}
    sealed = set(store.segment_table().sealed)
    by_segment: dict[str, list[Place]] = defaultdict(list)
    for place in old:
        if place.segment and (place.segment, place.offset) not in in_use:
            by_segment[place.segment].append(place)
    for segment, places in by_segment.items():
        # A segment that is not sealed may have the only record of a result.
        if segment in sealed and segment not in needed:
            _delete(store, [segment])
        else:
            _punch_holes(store, segment, places)


def _punch_holes(store: Store, segment: str, places: list[Place]) -> None:
    """Give back the whole pages of these values, where the file system can."""
    if not hasattr(mmap, "MADV_REMOVE"):
        return
    page = mmap.PAGESIZE
    path = store.layout.segments / segment
    with suppress(OSError, ValueError), open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        for place in places:
            start = place.offset + -place.offset % page
            end = place.offset + place.size
            end -= end % page
            if start < end:
                pages.madvise(mmap.MADV_REMOVE, start, end - start)


def _status(store: Store, segment: str) -> os.stat_result:
    try:
        return (store.layout.segments / segment).stat()
    except FileNotFoundError:
        return os.stat_result((0,) * 10)


def _smallest(store: Store, segments: list[str]) -> list[str]:
    """As many as can be merged without keeping the user waiting."""
    chosen, total = [], 0
    if len(segments) > _MAX_SEALED:
        for size, name in sorted((_status(store, name).st_size, name) for name in segments):
            total += size
            if total <= _MAX_BYTES_TO_MERGE:
                chosen.append(name)
    return chosen


def _delete(store: Store, segments: Collection[str]) -> None:
    for name in segments:
        with suppress(OSError):
            (store.layout.segments / name).unlink()
