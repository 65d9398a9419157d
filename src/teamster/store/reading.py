"""Reading a target's value by its name, from the store alone."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from teamster.model.errors import ConfigError
from teamster.model.fields import suggest
from teamster.model.units import counted
from teamster.store.index import Store
from teamster.store.lag import lag_left, longest_lag
from teamster.store.layout import Layout
from teamster.store.pickling import Project
from teamster.store.records import Manifest, State, StoreError
from teamster.store.value_files import DamagedValue, Loader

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
    tidy = ",".join(part.strip().strip("'\"") for part in label.strip().strip("()").split(","))
    for spelling in (label, tidy, os.path.normpath(tidy)):
        if labels is not None and spelling in labels:
            return labels.index(spelling)
    if not keyed and tidy.isdecimal() and len(tidy) < 20 and int(tidy) < count:
        return int(tidy)
    hint = suggest(label, labels[:2000]) if labels else f"it has {counted(count, 'branch')}, numbered from 0"
    raise ConfigError(f"`{target}` has no branch {label!r}; {hint}")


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

    def value_at(position: int) -> Any:
        state = State(manifest.states[position])
        if state is not State.DONE or (result := results.get(manifest.keys[position])) is None:
            error = (manifest.errors or {}).get(position)
            problem = f"failed in the last run: {error}" if error else _UNBUILT.get(state, "has no stored value")
            which = branch_name(target, manifest.labels, position) if manifest.branched else target
            raise StoreError(f"`{which}` {problem}. Run the pipeline to build it")
        loader.patience = lag_left(result.built, lag) if patient else 0
        return loader.load(result.value)

    with _importing_from(root):
        if label is not None:
            return value_at(position_in(manifest, target, label))
        if not manifest.branched:
            return value_at(0)
        kept = [position for position, state in enumerate(manifest.states) if state != State.LEFT_OUT]
        if manifest.dict_keys is None:
            return [value_at(position) for position in kept]
        keys = loader.project.loads(manifest.dict_keys)
        return {keys[position]: value_at(position) for position in kept}


def _fulfilled_intent(store: Store, target: str) -> Manifest | None:
    """Jobs may have finished a target after their driver died."""
    if (intent := store.intent(target)) is None:
        return None
    store.take_in()
    results = store.results(target)
    if any(key not in results or results[key].spoiled for key in intent.keys):
        return None
    return replace(intent, states=bytes([State.DONE]) * len(intent.keys))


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
