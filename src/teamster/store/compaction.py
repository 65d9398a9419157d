"""Keeping a store's files few and its index short. All of this needs the lease."""

import os
import time
from collections.abc import Collection
from contextlib import suppress

from teamster.store.index import Store
from teamster.store.layout import names_in
from teamster.store.pickling import Project
from teamster.store.records import Ledger, Value
from teamster.store.value_files import DamagedValue, Loader, Writer

_MAX_SEALED = 32
_MAX_BYTES_TO_MERGE = 256 * 2**20
_INDEX_SLACK = 2**20
_ABANDONED_SECONDS = 14 * 86400  # longer than a job outlives its driver


def close_run(store: Store, holding_values: Collection[str]) -> None:
    """Tidy up after a run that heard every one of its calls end, so that all its results are in the index.

    `holding_values` names the run's segments that results point into. The others have served their purpose.
    """
    ledger, folder = store.ledger(), store.layout.segments
    own = {name for name in names_in(folder) if name.startswith(store.token)}.union(holding_values)
    if not own and not store.unsaved:
        return
    abandoned = {name for name in ledger.taken if _status(store, name).st_mtime < time.time() - _ABANDONED_SECONDS}
    sealed = sorted({*ledger.sealed, *holding_values, *abandoned})
    taken = {name: offset for name, offset in ledger.taken.items() if name not in abandoned}
    store.flush()
    size = store.layout.index.stat().st_size if store.layout.index.exists() else 0
    store.set_ledger(Ledger(taken, sealed, ledger.compact_size or size))
    store.flush(sync=True)
    _delete(store, own.difference(holding_values))

    small = _smallest(store, sealed)
    if len(small) > _MAX_SEALED:
        repack(store, small)
    elif size > 2 * store.ledger().compact_size + _INDEX_SLACK:
        store.rewrite()


def repack(store: Store, segments: Collection[str]) -> None:
    """Move the values that are still wanted out of these segments into one, rewrite the index, and delete them.

    A segment with a value that cannot be read stays, since the file system may only be slow to show it.
    """
    emptied, pack = set(segments), f"{store.token}.pack"
    loader = Loader(store.layout, Project(store.layout.path), patience=0)

    def leaves(value: Value) -> bool:
        return value.place is not None and value.place.segment in emptied

    used = False
    unread: set[str] = set()
    with Writer(store.layout, pack) as writer:
        for target in store.names("results"):
            results = store.results(target)
            for result in [result for result in results.values() if any(map(leaves, result.values()))]:
                try:
                    results[result.key] = writer.move(result, lambda v: loader.bytes_of(v) if leaves(v) else None)
                    used = True
                except DamagedValue:
                    unread.update(value.place.segment for value in result.values() if value.place)
        writer.sync()
    emptied -= unread
    ledger = store.ledger()
    taken = {name: offset for name, offset in ledger.taken.items() if name not in emptied}
    store.set_ledger(Ledger(taken, [name for name in ledger.sealed if name not in emptied] + [pack] * used))
    store.rewrite()
    _delete(store, emptied)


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
            if (total := total + size) <= _MAX_BYTES_TO_MERGE:
                chosen.append(name)
    return chosen


def _delete(store: Store, segments: Collection[str]) -> None:
    for name in segments:
        with suppress(OSError):
            (store.layout.segments / name).unlink()
