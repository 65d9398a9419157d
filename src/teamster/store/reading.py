"""Reading a target's value by its name, from the store alone."""

import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.fields import suggest
from teamster.model.units import counted
from teamster.store.index import Store
from teamster.store.intents import is_settled, manifest_so_far
from teamster.store.lag import lag_left, longest_lag
from teamster.store.layout import Layout
from teamster.store.patterns import BranchPattern, tidy_label
from teamster.store.pickling import Project
from teamster.store.records import UNFINISHED, Manifest, Result, State, StoreError, encode
from teamster.store.value_files import DamagedValue, Loader
from teamster.values import opens

VALUE_READ = "teamster.read"
"""The event by which a task's recording learns of a `tm.read`. Its arguments are those of a `TargetRead`."""
_MAX_WARNINGS = 10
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


def no_branches_error(target: str, label: str) -> ConfigError:
    return ConfigError(f"`{target}` has no branches; leave out [{label}]")


def branch_name(target: str, labels: Sequence[str] | None, position: int) -> str:
    return f"{target}[{position if labels is None else labels[position]}]"


def find_branch(target: str, label: str, labels: Sequence[str] | None, count: int, keyed: bool) -> int:
    """The position of the branch with that label. In a list, the position itself will do."""
    tidy = tidy_label(label)
    for spelling in (label, tidy, os.path.normpath(tidy)):
        if labels is not None and spelling in labels:
            if (equal := labels.count(spelling)) > 1:
                remedy = "Name the whole target, or give them keys that print differently"
                raise ConfigError(
                    f"`{target}` has {equal} branches called {spelling!r}. {remedy if keyed else 'Give a position'}"
                )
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
            return FoundBranches([find_branch(target, label, labels, count, keyed)], by_pattern=False)
        elif pattern.matches(candidate):
            found.append(position)
    if not found:
        return FoundBranches([find_branch(target, label, labels, count, keyed)], by_pattern=False)
    if pattern.has_wildcard:
        return FoundBranches(found, by_pattern=True)
    return FoundBranches([min(found, key=unknown.__contains__)], by_pattern=False)


def positions_in(manifest: Manifest, target: str, label: str) -> FoundBranches:
    if not manifest.branched:
        raise no_branches_error(target, label)
    keyed = manifest.dict_keys is not None
    return find_branches(target, label, manifest.labels, len(manifest.keys), keyed, manifest.unknown or ())


class StoredValue(NamedTuple):
    value: Any
    unfinished: list[str]
    """The branches that a partial read left out."""


def read_stored(layout: Layout, name: str, script: dict[str, Any], partial: bool = False) -> StoredValue:
    """The value as the last run left it, or as far as a run has got.

    `script` has the globals in which to look for a script's classes. With `partial`, a target with branches gives
    those that are finished.
    """
    try:
        return _read(Store(layout), name, script, partial, may_wait=False)
    except DamagedValue:  # a compaction may have moved it since the index was read
        pass
    try:
        return _read(Store(layout), name, script, partial, may_wait=True)
    except DamagedValue as error:
        raise StoreError(f"`{name}` cannot be read: {error}. To build it again, use `teamster invalidate`") from None


def latest_manifest(store: Store, target: str) -> Manifest | None:
    """The branches of the run that is going on or was killed, and otherwise those of the last run."""
    if (intent := store.intent(target)) is None:
        return store.manifest(target)
    return manifest_so_far(store, target, intent, Project(_root_of(store, intent)))


def _root_of(store: Store, manifest: Manifest) -> Path:
    return store.layout.root or store.layout.folder_at(manifest.root)


def _select(manifest: Manifest, target: str, label: str | None) -> FoundBranches:
    if label is None or (not manifest.branched and State.SKIPPED in manifest.states):
        return FoundBranches(list(range(len(manifest.states))), by_pattern=manifest.branched)
    return positions_in(manifest, target, label)


def _manifest_to_read(store: Store, target: str, label: str | None, script: dict[str, Any], partial: bool) -> Manifest:
    """A run that is going on or was killed answers for what it has finished, and the last whole run for the rest."""
    last = store.manifest(target)
    if (intent := store.intent(target)) is not None:
        root = _root_of(store, intent)
        with _importing_from(root):
            so_far = manifest_so_far(store, target, intent, Project.of_script(root, script))
        if last is None:
            return so_far
        with suppress(ConfigError):  # only the last run may have that branch
            positions, several = _select(so_far, target, label)
            if (partial and several) or is_settled(so_far, positions):
                return so_far
    if last is None:
        stored = store.names("manifest")
        hint = f"; if the name is wrong, {suggest(target, stored)}" if stored else ""
        if store.results(target):
            raise StoreError(f"`{target}` has not been built to its end. Wait for the run, or run the pipeline again")
        raise StoreError(f"`{target}` has not been built in {store.layout.path}. Run the pipeline first{hint}")
    if last.failure:
        raise StoreError(f"`{target}` failed in the last run: {last.failure}")
    return last


def digest_of_stored(store: Store, name: str, manifest: Manifest | None = None) -> bytes:
    """Stands for what reading a name would give, without loading it. Empty if there is no such target or branch."""
    return _summarize(store, name, manifest)[0]


def _summarize(store: Store, name: str, manifest: Manifest | None) -> tuple[bytes, tuple[str, ...]]:
    """That digest, and the names of the classes and functions in the value."""
    target, label = split_name(name)
    try:
        manifest = manifest or _manifest_to_read(store, target, label, {}, partial=False)
        positions = _select(manifest, target, label).positions
    except (ConfigError, StoreError):
        return b"", ()
    results = store.results(target)
    parts = []
    names: set[str] = set()
    for position in positions:
        result = results.get(manifest.keys[position]) if manifest.states[position] == State.DONE else None
        parts.append((manifest.labels and manifest.labels[position], result and result.value.digest))
        if result:
            names.update(result.value.names)
    return xxh3_128_digest(encode(parts)), tuple(sorted(names))


def _read(store: Store, name: str, script: dict[str, Any], partial: bool, may_wait: bool) -> StoredValue:
    target, label = split_name(name)
    manifest = None
    try:
        manifest = _manifest_to_read(store, target, label, script, partial)
    finally:  # a task may go on without the value
        opens.announce(VALUE_READ, lambda: (str(store.layout.path), name, *_summarize(store, name, manifest)))
    root = _root_of(store, manifest)
    loader = Loader(store.layout, Project.of_script(root, script), timeout=0)
    results, lag = store.results(target), longest_lag()
    positions, several = _select(manifest, target, label)
    roots_as_text: set[bytes] = set()
    spoiled: list[str] = []

    def name_at(position: int) -> str:
        return branch_name(target, manifest.labels, position) if manifest.branched else target

    def result_at(position: int) -> Result | None:
        return results.get(manifest.keys[position]) if manifest.states[position] == State.DONE else None

    def refusal(position: int) -> str:
        state = State(manifest.states[position])
        if state is State.SKIPPED:
            reason = (manifest.skips or {}).get(position, "`teamster why` gives the reason")
            return f"`{name_at(position)}` has no value, because it was skipped: {reason}"
        error = (manifest.errors or {}).get(position)
        problem = f"failed in the last run: {error}" if error else _UNBUILT.get(state, "has no stored value")
        remedy = "Run the pipeline to build it"
        if manifest.replaces is not None and state in UNFINISHED:
            problem, remedy = "has not been built to its end", "Wait for the run, or run the pipeline again"
        if several:
            remedy += ". For the finished branches, use `teamster read --partial` or partial=True"
        return f"`{name_at(position)}` {problem}. {remedy}"

    def value_at(position: int) -> Any:
        if (result := result_at(position)) is None:
            raise StoreError(refusal(position))
        if result.spoiled:
            spoiled.append(f"`{name_at(position)}` may be wrong, and the next run builds it again: {result.spoiled}")
        if result.root_as_text:
            roots_as_text.add(result.root_as_text)
        loader.timeout = lag_left(result.built, lag) if may_wait else 0
        return loader.load(result.value)

    unfinished: list[str] = []
    if several:
        positions = [p for p in positions if manifest.states[p] not in (State.LEFT_OUT, State.SKIPPED)]
        if partial:
            unfinished = [name_at(position) for position in positions if result_at(position) is None]
            positions = [position for position in positions if result_at(position) is not None]
    with _importing_from(root):
        values = [value_at(position) for position in positions]
        value: Any = values
        if not several:
            value = values[0]
        elif manifest.dict_keys is not None:
            keys = loader.project.loads(manifest.dict_keys)
            value = dict(zip([keys[position] for position in positions], values, strict=True))
        elif partial:  # in a list with gaps, a value would seem to belong to another branch
            value = dict(zip(positions, values, strict=True))
    if doubt := _why_maybe_outdated(store, target, manifest, None if several else positions[0]):
        problem = f"`{name}` is as an earlier run left it, and may be out of date: {doubt}"
        warnings.warn(problem, TeamsterWarning, stacklevel=5)
    gaps = manifest.gaps or {}
    lacking = [f"`{name_at(position)}`: {gaps[position]}" for position in positions if position in gaps]
    _warn_of_each(lacking, "more groups lack members")
    _warn_of_each(spoiled, "more branches may be wrong")
    for other in roots_as_text:
        if not loader.project.is_at(other):
            problem = f"`{name}` holds paths in {os.fsdecode(other)} as text, and the project is now in {root}"
            warnings.warn(f"{problem}. Run the pipeline to correct them", TeamsterWarning, stacklevel=5)
    return StoredValue(value, unfinished)


def _why_maybe_outdated(store: Store, target: str, manifest: Manifest, position: int | None) -> str | None:
    """For a manifest that a later run has failed to replace. `position` is None if several branches are read."""
    if manifest.replaces is not None:  # it is the latest run's intent
        return None
    if (unreached := store.unreached(target)) is not None:
        if position is not None and position not in unreached.positions:
            return None
        if unreached.is_blocked:
            return "the last run did not build it, because something that it depends on failed"
        return "the last run ended without building it"
    if store.intent(target) is not None:
        return "a later run has begun to build it, and is still going on or was killed"
    return None


def _warn_of_each(sentences: list[str], of_the_rest: str) -> None:
    if len(sentences) > _MAX_WARNINGS:
        sentences[_MAX_WARNINGS:] = [f"{len(sentences) - _MAX_WARNINGS:,} {of_the_rest}"]
    for sentence in sentences:
        warnings.warn(sentence, TeamsterWarning, stacklevel=6)  # the line that called `read`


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
