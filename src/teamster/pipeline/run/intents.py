"""Telling the store which keys a run is building, so that readers find finished branches at any time."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from teamster.pipeline.plan.state import UP_TO_DATE, TargetState
from teamster.store.records import Progress, State, Unreached, branch_of

_REST_BETWEEN_PASSES = 20
"""As a multiple of the time that a pass takes, which grows with the number of branches."""


class IntentWriter:
    """Owns what the store has been told of each unfinished target. It runs in the thread that called `run`."""

    def __init__(self) -> None:
        self._changed: dict[str, TargetState] = {}
        self._told: dict[str, _Told] = {}
        self._next_pass = 0.0

    def update(self, changed: Iterable[TargetState]) -> None:
        self._changed.update((target.name, target) for target in changed)
        start = time.monotonic()
        if start < self._next_pass:
            return
        for name, target in self._changed.items():
            if target.finished:
                self._told.pop(name, None)
            elif name in self._told:
                self._told[name].add_new_keys(target)
            elif target.expanded and any(target.result_keys):
                self._told[name] = _Told(target)
        self._changed.clear()
        self._next_pass = start + _REST_BETWEEN_PASSES * (time.monotonic() - start)


def record_outcome(target: TargetState, is_partial: bool) -> None:
    """Write the target's manifest, or else tell readers that the one they find is from an earlier run."""
    store, last = target.context.store, target.last_manifest
    if manifest := target.manifest(is_partial):
        store.set_manifest(target.name, manifest)
    elif last is not None:
        current = {key for key, state in zip(target.result_keys, target.states, strict=True) if state in UP_TO_DATE}
        positions = [position for position, key in enumerate(last.keys) if key not in current]
        is_blocked = target.outcome is State.BLOCKED or State.BLOCKED in target.states
        store.set_unreached(target.name, Unreached(is_blocked, positions))


class _Told:
    """Writes a target's intent, and then what becomes known beyond it."""

    def __init__(self, target: TargetState) -> None:
        positions = target.positions()
        replaces = {index: built for index, position in enumerate(positions) if (built := _replaces(target, position))}
        target.context.store.set_intent(target.name, replace(target.current_manifest(), replaces=replaces))
        self._keys = set(target.result_keys)
        self._index_of = {target.branch_at(position): index for index, position in enumerate(positions)}

    def add_new_keys(self, target: TargetState) -> None:
        rows = []
        for position, key in enumerate(target.result_keys):
            if not key or key in self._keys:
                continue
            self._keys.add(key)
            row = Progress(key, self._index_of.get(branch_of(key)), _replaces(target, position))
            if row.position is None and (branches := target.branches) is not None:
                dict_key = None if branches.keys is None else target.context.project.dumps(branches.keys[position])
                row = replace(row, label=branches.label_at(position), dict_key=dict_key)
            rows.append(row)
        if rows:
            target.context.store.add_progress(target.name, rows)


def _replaces(target: TargetState, position: int) -> float:
    """When the result was built that a branch has under its key, if the run did not take it."""
    result = target.results.get(target.result_keys[position])
    if result is None or target.states[position] in (State.DONE, State.SKIPPED):
        return 0.0
    return result.built
