"""Reading a target's value by its name, from the store alone."""

import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.fields import suggest
from teamster.model.units import counted
from teamster.store.index import Store
from teamster.store.lag import lag_left, longest_lag
from teamster.store.layout import Layout
from teamster.store.patterns import BranchPattern, tidy_label
from teamster.store.pickling import Project
from teamster.store.records import Manifest, State, StoreError
from teamster.store.value_files import DamagedValue, Loader

_MAX_GAP_WARNINGS = 10
_UNBUILT = {
    State.WAITING: "was not reached by the last run",
    State.OUTDATED: "was not finished by the last run",
    State.BLOCKED: "was not built, because something that it depends on failed",
    State.LEFT_OUT: "was left out, because something that it depends on failed",
}


def split_name(name: str) -> tuple[str, str | None]:
    """`align[S017]` is the target `align` and the label `S017`."""
    if not isinstance(name, str):
        raise ConfigError(f"{name!r} is not the name of a target")
    target, bracket, rest = name.partition("[")
    if bracket and not rest.endswith("]"):
        raise ConfigError(f"{name!r} lacks its closing bracket; a branch is named like align[S017]")
    return target.strip(), rest[:-1] if bracket else None


def branch_name(target: str, labels: Sequence[str] | None, position: int) -> str:
    return f"{target}[{position if labels is None else labels[position]}]"


def find_branch(target: str, label: str, labels: Sequence[str] | None, count: int, keyed: bool) -> int:
    """The position of the branch with that label. In a list, the position itself will do."""
    tidy = tidy_label(label)
    for spelling in (label, tidy, os.path.normpath(tidy)):
        if labels is not None and spelling in labels:
            return labels.index(spelling)
    if not keyed and tidy.isdecimal() and len(tidy) < 20 and int(tidy) < count:
        return int(tidy)
    hint = suggest(label, labels[:2000]) if labels else f"it has {counted(count, 'branch')}, numbered from 0"
    raise ConfigError(f"`{target}` has no branch {label!r}; {hint}")


class FoundBranches(NamedTuple):
    positions: list[int]
    by_pattern: bool


def find_branches(
    target: str, label: str, labels: Sequence[str] | None, count: int, keyed: bool, unknown: Collection[int] = ()
) -> FoundBranches:
    """The branch with that very label, or else those that it matches as a pattern.

    Each position in `unknown` stands for branches that are not known yet, and is found if the label may mean one.
    """
    pattern, unknown = BranchPattern(label), set(unknown)
    if not pattern.has_wildcard and not unknown and "*" not in label:
        return FoundBranches([find_branch(target, label, labels, count, keyed)], by_pattern=False)
    found = []
    for position, candidate in enumerate(map(str, range(count)) if labels is None else labels):
        if position in unknown:
            if pattern.may_match(candidate):
                found.append(position)
        elif candidate == label:
            return FoundBranches([position], by_pattern=False)
        elif pattern.matches(candidate):
            found.append(position)
    if not found:
        return FoundBranches([find_branch(target, label, labels, count, keyed)], by_pattern=False)
    if pattern.has_wildcard:
        return FoundBranches(found, by_pattern=True)
    return FoundBranches([min(found, key=unknown.__contains__)], by_pattern=False)


def positions_in(manifest: Manifest, target: str, label: str) -> FoundBranches:
    if not manifest.branched:
        raise ConfigError(f"`{target}` has no branches; leave out [{label}]")
    keyed = manifest.dict_keys is not None
    return find_branches(target, label, manifest.labels, len(manifest.keys), keyed, manifest.unknown or ())


def position_in(manifest: Manifest, target: str, label: str) -> int:
    if not manifest.branched:
        raise ConfigError(f"`{target}` has no branches; leave out [{label}]")
    return find_branch(target, label, manifest.labels, len(manifest.keys), manifest.dict_keys is not None)


def read_stored(layout: Layout, name: str, script: dict[str, Any]) -> Any:
    """The value as the last run left it. `script` has the globals in which to look for a script's classes."""
    try:
        return _read(Store(layout), name, script, patient=False)
    except DamagedValue:  # a compaction may have moved it since the index was read
        pass
    try:
        return _read(Store(layout), name, script, patient=True)
    except DamagedValue as error:
        raise StoreError(f"`{name}` cannot be read: {error}. `teamster invalidate` has it rebuilt") from None


def _read(store: Store, name: str, script: dict[str, Any], patient: bool) -> Any:
    target, label = split_name(name)
    manifest = _fulfilled_intent(store, target) or store.manifest(target)
    if manifest is None:
        stored = store.names("manifest")
        hint = f"; if the name is wrong, {suggest(target, stored)}" if stored else ""
        if store.intent(target) or store.results(target):
            raise StoreError(f"`{target}` has not been built to its end. Wait for the run, or run the pipeline again")
        raise StoreError(f"`{target}` has not been built in {store.layout.path}. Run the pipeline first{hint}")
    if manifest.failure:
        raise StoreError(f"`{target}` failed in the last run: {manifest.failure}")
    root = Path(os.path.normpath(store.layout.path / os.fsdecode(manifest.root)))
    loader = Loader(store.layout, Project.of_script(root, script), patience=0)
    results, lag = store.results(target), longest_lag()

    def name_at(position: int) -> str:
        return branch_name(target, manifest.labels, position) if manifest.branched else target

    def value_at(position: int) -> Any:
        state = State(manifest.states[position])
        if state is State.SKIPPED:
            reason = (manifest.skips or {}).get(position, "`teamster why` gives the reason")
            raise StoreError(f"`{name_at(position)}` has no value, because it was skipped: {reason}")
        if state is not State.DONE or (result := results.get(manifest.keys[position])) is None:
            error = (manifest.errors or {}).get(position)
            problem = f"failed in the last run: {error}" if error else _UNBUILT.get(state, "has no stored value")
            raise StoreError(f"`{name_at(position)}` {problem}. Run the pipeline to build it")
        loader.patience = lag_left(result.built, lag) if patient else 0
        return loader.load(result.value)

    if label is None or (not manifest.branched and State.SKIPPED in manifest.states):
        positions, several = list(range(len(manifest.states))), manifest.branched
    else:
        positions, several = positions_in(manifest, target, label)
    if several:
        positions = [p for p in positions if manifest.states[p] not in (State.LEFT_OUT, State.SKIPPED)]
    with _importing_from(root):
        values = [value_at(position) for position in positions]
        value: Any = values
        if not several:
            value = values[0]
        elif manifest.dict_keys is not None:
            keys = loader.project.loads(manifest.dict_keys)
            value = dict(zip([keys[position] for position in positions], values, strict=True))
    gaps = manifest.gaps or {}
    _warn_of_gaps([f"`{name_at(position)}`: {gaps[position]}" for position in positions if position in gaps])
    return value


def _warn_of_gaps(sentences: list[str]) -> None:
    if len(sentences) > _MAX_GAP_WARNINGS:
        sentences[_MAX_GAP_WARNINGS:] = [f"{len(sentences) - _MAX_GAP_WARNINGS:,} more groups lack members"]
    for sentence in sentences:
        warnings.warn(sentence, TeamsterWarning, stacklevel=5)  # the line that called `read`


def _fulfilled_intent(store: Store, target: str) -> Manifest | None:
    """Jobs may have finished a target after their driver died."""
    if (intent := store.intent(target)) is None:
        return None
    store.take_in()
    results = store.results(target)
    states, skips = bytearray(intent.states), dict(intent.skips or {})
    for position, key in enumerate(intent.keys):
        if not key and states[position] == State.SKIPPED:
            continue
        if key not in results or results[key].spoiled:
            return None
        states[position] = State.DONE
        if results[key].skipped:
            states[position], skips[position] = State.SKIPPED, results[key].skipped
    return replace(intent, states=bytes(states), skips=skips)


@contextmanager
def _importing_from(root: Path) -> Iterator[None]:
    """Values may be instances of the project's classes."""
    if str(root) in sys.path:
        yield
        return
    sys.path.append(str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))
