"""The `--set` and `--params` of the last run of each pipeline file."""

import os

from teamster.store.index import Store
from teamster.store.records import Record, storable
from teamster.values.overrides import Overrides

_KIND = "overrides"  # STORED SPELLING


class LastOverrides(Record, frozen=True):
    overrides: Overrides
    targets: list[str]
    """Those that were run with them."""


def last_overrides(store: Store, file: str) -> LastOverrides | None:
    """None if the last run had none."""
    last = store.single(_KIND, _name(store, file), LastOverrides)
    return last if last and last.overrides else None


def note_overrides(store: Store, file: str, overrides: Overrides, targets: list[str]) -> None:
    before = last_overrides(store, file)
    if before and before.overrides == overrides:
        targets = list(dict.fromkeys(before.targets + targets))
    if overrides or before:
        store.set_single(_KIND, _name(store, file), LastOverrides(overrides, targets))
        store.flush()  # the run may be killed


def _name(store: Store, file: str) -> str:
    return storable(os.path.join(os.fsdecode(store.layout.shared_as), file))
