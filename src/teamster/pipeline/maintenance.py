"""Changing what the store holds without building anything: `invalidate`, `accept` and `clean`."""

from __future__ import annotations

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from teamster.journal.folder import CONFORMANCE, DOCTOR, RunFolder
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.pipeline.definition import Pipeline, graph_of
from teamster.pipeline.explain import plan_only
from teamster.pipeline.plan.state import TargetState
from teamster.store.compaction import repack
from teamster.store.index import Store
from teamster.store.layout import DRAFT, Layout, names_in, work_folder_name
from teamster.store.reading import position_in, split_name
from teamster.store.records import Result, State, branch_of, encode, recipe_of

_DRAFT_SECONDS = 3600
"""A draft that was written to more recently may belong to a job that has outlived its driver."""


def invalidate(layout: Layout, names: Iterable[str]) -> dict[str, int]:
    """Have every version of these targets or branches built anew. Returns how many results that concerns."""
    with Store.leased(layout) as store:
        store.take_in()
        chosen = {name: _keys_under(store, name) for name in names}
        counts = {}
        for name, keys in chosen.items():
            target, label = split_name(name)
            results = [store.results(target)[key] for key in keys if key in store.results(target)]
            for result in results:
                store.add(target, replace(result, spoiled="it was invalidated"))
            store.flush(sync=True)
            # Checkpoints left there would let the function pick up what it is meant to do over.
            folders = {work_folder_name(key) for key in keys} if label else names_in(layout.work_of(target))
            # Output folders are left to `clean`: no attempt uses one twice, and other results may name their files.
            for folder in folders:
                if "." not in folder:
                    shutil.rmtree(f"{layout.work_of(target)}/{folder}", ignore_errors=True)
            counts[name] = len({branch_of(result.key) for result in results})
        return counts


def _keys_under(store: Store, name: str) -> list[bytes]:
    target, label = split_name(name)
    known = {*store.names("manifest"), *store.names("results")}
    if target not in known:
        raise ConfigError(f"the store has no target {target!r}; {suggest(target, known)}")
    if label is None:
        return list(store.results(target))
    if (manifest := store.manifest(target)) is None or manifest.failure:
        raise ConfigError(f"no run has recorded the branches of `{target}`; invalidate the whole target")
    if not (last := manifest.keys[position_in(manifest, target, label)]):
        raise ConfigError(f"the last run did not reach `{name}`; invalidate the whole target, or run it first")
    return [last, *(key for key in store.results(target) if branch_of(key) == branch_of(last))]


def accept(pipeline: Pipeline, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Let the last results stand for the pipeline as it is now.

    Returns, for each name, how many branches were accepted and how many are still outdated.
    """
    labels: dict[str, list[str | None]] = {}
    for target, label in map(split_name, names := list(names)):
        labels.setdefault(target, []).append(label)
    positions: dict[tuple[TargetState, str | None], range] = {}

    def named(planned: TargetState, label: str | None) -> range:
        if (planned, label) not in positions:
            if label is not None and not planned.branched:
                raise ConfigError(f"`{planned.name}` has no branches; leave out [{label}]")
            first = 0 if label is None else planned.position_of(label)
            positions[planned, label] = range(first, len(planned.states) if label is None else first + 1)
        return positions[planned, label]

    def chosen(planned: TargetState, position: int) -> bool:
        return any(position in named(planned, label) for label in labels.get(planned.name, ()))

    graph = graph_of(pipeline)
    config = graph.config()
    with Store.leased(Layout.under(config.directory)) as store:  # an error leaves it as it was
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
                raise TeamsterError(f"`{name}` has no result to accept; run it first")
            accepted = sum(
                other.name == target and position in named(planned, label)
                for other, position in planner.checker.accepted
            )
            outcome[name] = accepted, sum(planned.states[position] != State.DONE for position in named(planned, label))
            if planned.finished and (manifest := planned.manifest()):
                store.set_manifest(target, manifest)
        return outcome


def _obstacle(planned: TargetState) -> str:
    if planned.errors:
        return str(next(iter(planned.errors.values())))
    if outdated := [up.name for up in planned.upstream if not (up.finished and up.usable)]:
        return f"it depends on `{outdated[0]}`, which is not up to date. Accept that too, or run it first"
    return planned.postponed or next(iter(planned.notes.values()))


@dataclass
class CleanSummary:
    """What `clean` frees, or would."""

    results: dict[str, int] = field(default_factory=dict)
    """How many results of earlier code or arguments each target has."""
    value_bytes: int = 0
    work_folders: int = 0
    work_bytes: int = 0
    run_folders: int = 0
    run_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.value_bytes + self.work_bytes + self.run_bytes

    def __bool__(self) -> bool:
        return bool(self.results or self.total_bytes or self.work_folders or self.run_folders)


def clean(layout: Layout, pipeline: Pipeline | None, delete: bool) -> CleanSummary:
    """Free what neither the last run nor the pipeline as it is now would use. The user's files are not touched."""
    if not delete or not layout.path.parent.exists():
        return _Cleaner(Store(layout), pipeline).cleaning
    with Store.leased(layout) as store:
        (cleaner := _Cleaner(store, pipeline)).delete()
        return cleaner.cleaning


class _Cleaner:
    def __init__(self, store: Store, pipeline: Pipeline | None) -> None:
        self._store = store
        self._undecided: set[str] = set()
        """Targets whose keys cannot all be known before something else is built."""
        self._wanted = self._wanted_keys(pipeline)
        self._kept: list[tuple[str, Result]] = []
        old: Counter[str] = Counter()
        self.cleaning = cleaning = CleanSummary()
        for target in store.names("results"):
            for key, result in store.results(target).items():
                if key in self._wanted.get(target, ()):
                    self._kept.append((target, result))
                else:
                    old[target] += 1
                    in_segments = sum(v.place.size for v in result.values() if v.place and v.place.segment)
                    cleaning.value_bytes += len(encode(result)) + in_segments
        cleaning.results = dict(old)
        self._values, self._work, self._runs = list(self._old_values()), list(self._old_work()), self._old_runs()
        cleaning.value_bytes += sum(map(_size_of, self._values))
        cleaning.work_folders, cleaning.work_bytes = len(self._work), sum(map(_size_of, self._work))
        cleaning.run_folders, cleaning.run_bytes = len(self._runs), sum(map(_size_of, self._runs))

    def delete(self) -> None:
        store = self._store
        # Files go first, which makes room for the new index on a full disk.
        for path in self._values:
            path.unlink(missing_ok=True)
        for path in self._work + self._runs:
            shutil.rmtree(path, ignore_errors=True)
        for name in names_in(store.layout.work):
            with suppress(OSError):
                (store.layout.work / name).rmdir()

        for kind in ("results", "manifest", "intent", "needs"):
            for target in store.names(kind):
                if target not in self._wanted:
                    store.drop(kind, target)
        for target in store.names("results"):
            for key in store.results(target).keys() - self._wanted[target]:
                del store.results(target)[key]
        recipes = {recipe_of(key) for keys in self._wanted.values() for key in keys}
        recipes |= {recipe.code for recipe in map(store.recipe, recipes) if recipe}
        for name in store.names("recipe"):
            if bytes.fromhex(name) not in recipes:
                store.drop("recipe", name)
        ledger = store.ledger()
        repack(store, [*ledger.sealed, *ledger.taken])

    def _wanted_keys(self, pipeline: Pipeline | None) -> dict[str, set[bytes]]:
        store = self._store
        store.take_in()
        graph = graph_of(pipeline) if pipeline else None
        targets = plan_only(graph, store=store).targets if graph else {}
        wanted = {name: set(planned.result_keys) for name, planned in targets.items()}
        self._undecided = {
            name for name, planned in targets.items() if not planned.expanded or b"" in planned.result_keys
        }
        this_file = os.fsencode(graph.file.name) if graph and graph.file else None
        for target in {*store.names("manifest"), *store.names("results")}:
            manifest = store.manifest(target)
            if manifest is not None and (target in targets or manifest.file != this_file):  # else it was removed
                wanted.setdefault(target, set()).update(manifest.keys)
            if manifest is None or target in self._undecided:
                # A run that was killed may have built these, and it is too early to tell.
                last = manifest.keys if manifest else []
                results = store.results(target)
                since = max((results[key].built for key in last if key in results), default=0.0)
                wanted.setdefault(target, set()).update(key for key in results if results[key].built > since)
        return wanted

    def _old_values(self) -> Iterator[Path]:
        used = {value.place.checksum.hex() for _, result in self._kept for value in result.values() if value.place}
        for name in names_in(self._store.layout.values):
            path = self._store.layout.values / name
            with suppress(FileNotFoundError):
                if name not in used and not (name.startswith(DRAFT) and _age_of(path) < _DRAFT_SECONDS):
                    yield path

    def _old_work(self) -> Iterator[Path]:
        layout = self._store.layout
        folders = [
            layout.work / name / folder for name in names_in(layout.work) for folder in names_in(layout.work / name)
        ]
        if folders:
            used = {work_folder_name(key) for keys in self._wanted.values() for key in keys}
            for _, result in self._kept:
                used.update((work_folder_name(result.origin), result.output))
                used.update(part for file in result.value.files for part in os.fsdecode(file.path).split("/"))
            # There, a folder without a result may hold the checkpoints of what is to be built next.
            finished = {
                layout.work_of(target): {work_folder_name(key) for key in self._store.results(target)}
                for target in self._undecided
            }
            jobs_may_run = any(any(run.path.glob("lease.*")) for run in RunFolder.all_in(layout.path.parent))
            for folder in folders:
                of_branch, _, attempt_id = folder.name.partition(".")
                is_current = of_branch in used or of_branch not in finished.get(str(folder.parent), [of_branch])
                # An output folder that no result names is dead, unless its attempt has outlived its driver.
                if folder.name not in used and not (is_current and (jobs_may_run or not attempt_id)):
                    yield folder

    def _old_runs(self) -> list[Path]:
        """Those whose drivers and jobs are gone, save the last, which `teamster status` shows."""
        directory = self._store.layout.path.parent
        checks = [*RunFolder.all_in(directory / DOCTOR), *RunFolder.all_in(directory / CONFORMANCE)]
        return [run.path for run in RunFolder.all_in(directory)[:-1] + checks if not any(run.path.glob("lease.*"))]


def _age_of(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _size_of(path: Path) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    size = 0
    for file in files if path.is_dir() else [str(path)]:
        with suppress(OSError):
            size += os.lstat(file).st_size
    return size
