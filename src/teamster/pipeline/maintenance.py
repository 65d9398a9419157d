"""Changing what the store holds without building anything: `invalidate`, `accept`, `rename` and `clean`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from teamster.history.targets import History
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.pipeline.cleaning import Cleaner, CleanSummary
from teamster.pipeline.definition import Pipeline, graph_of
from teamster.pipeline.explain import plan_only
from teamster.pipeline.plan.state import UP_TO_DATE, TargetState
from teamster.pipeline.spellings import PICK_MARK
from teamster.protocol.task_folders import remove_folder
from teamster.runs.liveness import refuse_beside_detached_run, refuse_store_of_detached_run
from teamster.store.index import TARGET_KINDS, Store
from teamster.store.layout import Layout, names_in, work_folder_name
from teamster.store.pickling import Project
from teamster.store.projects import leased_store
from teamster.store.reading import latest_manifest, no_branches_error, positions_in, split_name
from teamster.store.records import State, branch_of
from teamster.store.references import folders_named_by
from teamster.store.value_files import Loader


def invalidate(layout: Layout, names: Iterable[str]) -> dict[str, int]:
    """Have every version of these targets or branches built anew. Returns how many results that concerns."""
    refuse_store_of_detached_run(layout)
    with Store.leased(layout) as store:
        store.take_in()
        chosen = {name: _keys_under(store, name) for name in names}
        counts = {}
        folders: list[Path] = []
        for name, keys in chosen.items():
            target, label = split_name(name)
            results = [store.results(target)[key] for key in keys if key in store.results(target)]
            for result in results:
                store.add(target, replace(result, spoiled="it was invalidated"))
            counts[name] = len({branch_of(result.key) for result in results})
            # Checkpoints would let the function pick up what it is meant to do over. Output folders, whose names have
            # a dot, are left to `clean`: no attempt uses one twice.
            work = Path(layout.work_of(target))
            of_keys = {work_folder_name(key) for key in keys}
            folders += [work / each for each in names_in(work) if "." not in each and (not label or each in of_keys)]
        _spoil_results_that_name(store, {folder.name for folder in folders})
        store.flush(sync=True)
        for folder in folders:
            remove_folder(str(folder))
        return counts


def _keys_under(store: Store, name: str) -> set[bytes]:
    target, label = split_name(name)
    _require_known(store, target)
    if label is None:
        return set(store.results(target))
    if (manifest := latest_manifest(store, target)) is None or manifest.failure:
        raise ConfigError(f"no run has recorded the branches of `{target}`; invalidate the whole target")
    positions, by_pattern = positions_in(manifest, target, label)
    keys = {manifest.keys[position] for position in positions}
    unreached = [position for position in positions if not manifest.keys[position]]
    if any(manifest.states[position] != State.SKIPPED or not by_pattern for position in unreached):
        raise ConfigError(f"the last run did not reach `{name}`; invalidate the whole target, or run it first")
    keys.discard(b"")
    branches = {branch_of(key) for key in keys}
    return keys | {key for key in store.results(target) if branch_of(key) in branches}


def _require_known(store: Store, target: str) -> None:
    known = store.targets()
    if target not in known:
        raise ConfigError(f"the store has no target {target!r}; {suggest(target, known)}")


def _spoil_results_that_name(store: Store, folders: set[str]) -> None:
    """A result may hold a plain path into the folder of an earlier version, which no run will make again."""
    manifests = {target: manifest for target in store.names("manifest") if (manifest := store.manifest(target))}
    folders = folders - {work_folder_name(key) for manifest in manifests.values() for key in manifest.keys}
    if not folders:
        return
    for target, manifest in manifests.items():
        loader = Loader(store.layout, Project(store.layout.folder_at(manifest.root)), timeout=0)
        for key in manifest.keys:
            result = store.results(target).get(key)
            if result and not result.spoiled and folders & folders_named_by(result, loader):
                store.add(target, replace(result, spoiled="it names a file that `teamster invalidate` deleted"))


def accept(pipeline: Pipeline, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Let the last results stand for the pipeline as it is now.

    Returns, for each name, how many branches were accepted and how many are still outdated.
    """
    labels: dict[str, list[str | None]] = {}
    names = list(names)
    for target, label in map(split_name, names):
        labels.setdefault(target, []).append(label)

    @lru_cache(maxsize=len(names) + 1)
    def find(planned: TargetState, label: str | None, _size: int) -> set[int]:
        if label is not None and not planned.branched:
            raise no_branches_error(planned.name, label)
        return set(planned.positions() if label is None else planned.find(label).positions)

    def named(planned: TargetState, label: str | None) -> set[int]:
        return find(planned, label, len(planned.states))  # a `tm.flatten` adds branches as the plan goes on

    def chosen(planned: TargetState, position: int) -> bool:
        return any(label is None or position in named(planned, label) for label in labels.get(planned.name, ()))

    graph = graph_of(pipeline)
    config = graph.config()
    refuse_beside_detached_run(config)
    with leased_store(config) as store:  # an error leaves it as it was
        planner = plan_only(graph, labels, config, store, chosen)
        outcome = {}
        for name in names:
            target, label = split_name(name)
            planned = planner.targets[target]
            if not planned.expanded or any(
                planned.states[position] == State.WAITING for position in named(planned, label)
            ):
                raise TeamsterError(f"`{name}` cannot be accepted yet: {_obstacle(planned)}")
            if not planned.results:
                raise TeamsterError(f"`{name}` has no result to accept; run it first, or use `teamster rename`")
            accepted = sum(
                other.name == target and position in named(planned, label)
                for other, position in planner.checker.accepted
            )
            outdated = sum(planned.states[position] not in UP_TO_DATE for position in named(planned, label))
            outcome[name] = accepted, outdated
            if planned.finished and (manifest := planned.manifest()):
                store.set_manifest(target, manifest)
        return outcome


def _obstacle(planned: TargetState) -> str:
    if planned.errors:
        return str(next(iter(planned.errors.values())))
    if outdated := [up.name for up in planned.upstream if not (up.finished and up.usable)]:
        return f"it depends on `{outdated[0]}`, which is not up to date. Accept that too, or run it first"
    return planned.postponed or next(iter(planned.notes.values()))


class RenameSummary(NamedTuple):
    """Counts of the target's branches, as the last run left them."""

    kept: int
    used_seed: int
    """These are built again, since a seed follows from the target's name."""


def rename(layout: Layout, pipeline: Pipeline | None, old: str, new: str) -> RenameSummary:
    """Give the results of `old` to `new`. They keep their keys until a plan finds them under the former name."""
    if old == new:
        raise ConfigError(f"the old and the new name are both {old!r}")
    refuse_store_of_detached_run(layout)
    with Store.leased(layout) as store:
        store.take_in()
        _require_known(store, old)
        if pipeline is not None:
            _check_new_name(store, pipeline, old, new)
        if layout.shared_as and any(target == old for target, _ in store.manifests_of_others()):
            raise ConfigError(f"another project has a `{old}` in the same store, so its results cannot be renamed")
        manifest, results = latest_manifest(store, old), store.results(old)
        current = [results[key] for key in manifest.keys if key in results] if manifest else list(results.values())
        # A pick is stored under a name that starts with its target's.
        picks = [name for name in store.names("results") if name.startswith(old + PICK_MARK)]
        for name in (old, *picks):
            _move_records(store, name, new + name.removeprefix(old))
        for record in list(store.published().values()):
            if split_name(record.branch)[0] == old:
                store.note_published(replace(record, branch=new + record.branch.removeprefix(old)))
        store.rewrite()
        History(layout.history).rename(old, new)
    used_seed = sum(result.used_seed for result in current)
    return RenameSummary(len(current) - used_seed, used_seed)


def _move_records(store: Store, old: str, new: str) -> None:
    """What `new` has already stays, and still counts as its last run if it is the newer."""
    manifest = latest_manifest(store, old)
    is_newer = store.manifest(new) is None or _last_built(store, old) > _last_built(store, new)
    for key, result in store.results(old).items():
        store.results(new).setdefault(key, result)
    for branch, need in store.needs(old).items():
        store.needs(new).setdefault(branch, need)
    if manifest is not None and is_newer:
        store.set_manifest(new, replace(manifest, replaces=None))
        if unreached := store.unreached(old):
            store.set_unreached(new, unreached)
    former = dict.fromkeys([old, *store.former_names(old), *store.former_names(new)])
    store.set_former_names(new, [name for name in former if name != new])
    for record in [record for record in store.published().values() if record.target == old]:
        store.note_published(replace(record, target=new))
    for kind in TARGET_KINDS:
        store.drop(kind, old)


def _last_built(store: Store, target: str) -> float:
    return max((result.built for result in store.results(target).values()), default=0.0)


def _check_new_name(store: Store, pipeline: Pipeline, old: str, new: str) -> None:
    targets = graph_of(pipeline).targets
    if new not in targets:
        raise ConfigError(f"the pipeline has no target {new!r}; {suggest(new, targets)}. Rename it there first")
    if old in targets and store.results(new):
        raise ConfigError(f"`{old}` and `{new}` are both in the pipeline, and each has results of its own")


def clean(layout: Layout, pipeline: Pipeline | None, delete: bool) -> CleanSummary:
    """Free what neither the last run nor the pipeline as it is now would use. The user's files are not touched."""
    graph = graph_of(pipeline) if pipeline else None
    root = graph.root if graph else Path.cwd()
    if not delete or not layout.directory.exists():
        return Cleaner(Store(layout), graph, root).summary
    refuse_store_of_detached_run(layout)
    with Store.leased(layout) as store:
        cleaner = Cleaner(store, graph, root)
        cleaner.delete()
        return cleaner.summary
