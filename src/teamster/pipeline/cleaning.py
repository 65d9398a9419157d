"""What `teamster clean` frees, and what it must keep."""

import bisect
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from teamster.journal.folder import CONFORMANCE, DOCTOR, RunFolder
from teamster.journal.outputs import log_ranges_of, names_run_in
from teamster.journal.state import RunState
from teamster.model.units import format_memory
from teamster.pipeline.explain import plan_only
from teamster.pipeline.graph import Graph
from teamster.pipeline.plan.state import TargetState
from teamster.protocol.task_folders import remove_folder
from teamster.store.compaction import free_in_place, repack
from teamster.store.index import TARGET_KINDS, Store
from teamster.store.last_overrides import last_overrides
from teamster.store.layout import DRAFT, names_in, work_folder_name
from teamster.store.pickling import Project
from teamster.store.projects import has_other_projects
from teamster.store.provenance import drop_unused
from teamster.store.reading import branch_name
from teamster.store.records import Manifest, Place, Result, State, StoreError, branch_of, encode, recipe_of
from teamster.store.references import folders_linked_from, folders_named_by, own_folders
from teamster.store.text_paths import FolderNames
from teamster.store.value_files import Loader

_DRAFT_SECONDS = 3600
"""A draft that was written to more recently may belong to a job that has outlived its driver."""


@dataclass
class CleanSummary:
    """What `clean` frees, or would. `teamster clean --json` prints these fields."""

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


class Cleaner:
    """Works out on creation what can be freed, and owns those lists. Only `delete` needs the store's lease."""

    def __init__(self, store: Store, graph: Graph | None, root: Path) -> None:
        self._store = store
        self._layout = store.layout
        self._root = root
        self._undecided: set[str] = set()
        """Targets whose keys cannot all be known before something else is built."""
        self._wanted = self._wanted_keys(graph)
        self._kept: list[tuple[str, Result]] = []
        self._old: list[tuple[str, Result]] = []
        for target in store.names("results"):
            for key, result in store.results(target).items():
                (self._kept if key in self._wanted.get(target, ()) else self._old).append((target, result))
        self._values = list(self._old_values())
        self._work = self._old_work()
        self._runs = self._old_runs()

        records = sum(len(encode(result)) for _, result in self._old)
        in_segments = sum(place.size for place in _places(self._old) if place.segment)
        self.summary = CleanSummary(
            results=dict(Counter(target for target, _ in self._old)),
            value_bytes=records + in_segments + sum(map(_size_of, self._values)),
            work_folders=len(self._work),
            work_bytes=sum(map(_size_of, self._work)),
            run_folders=len(self._runs),
            run_bytes=sum(map(_size_of, self._runs)),
        )

    def delete(self) -> None:
        # Files go first, which makes room for the new index on a full disk.
        with self._layout.writing():
            for path in self._values:
                path.unlink(missing_ok=True)
        for path in [*self._work, *self._runs, self._layout.digests]:
            remove_folder(str(path))
        for name in names_in(self._layout.work):
            with suppress(OSError):
                (self._layout.work / name).rmdir()
        self._drop_records()
        self._rewrite()

    def _drop_records(self) -> None:
        store = self._store
        for target, result in self._old:
            del store.results(target)[result.key]
        for kind in TARGET_KINDS:
            for target in store.names(kind):
                if target not in self._wanted:
                    store.drop(kind, target)
        recipes = {recipe_of(key) for keys in self._wanted.values() for key in keys}
        recipes |= {recipe.code for recipe in map(store.recipe, recipes) if recipe}
        for name in store.names("recipe"):
            if bytes.fromhex(name) not in recipes:
                store.drop("recipe", name)
        for path in [path for path, record in store.published().items() if not record.digest]:
            del store.published()[path]
        # A job that has outlived its driver may yet store a result that names any of them.
        if not any(map(_has_lease, RunFolder.all_in(self._layout.directory))):
            drop_unused(store)

    def _rewrite(self) -> None:
        store = self._store
        table = store.segment_table()
        with suppress(StoreError):
            return repack(store, [*table.sealed, *table.taken])
        # The disk is full, so current values stay where they are.
        kept = list(_places(self._kept))
        free_in_place(store, _places(self._old), kept)
        try:
            repack(store, set(table.sealed) - {place.segment for place in kept})
        except StoreError as error:
            reason = getattr(error.__cause__, "strerror", None) or error
            raise StoreError(
                f"old files were deleted, but the index in {self._layout.path} cannot be written again: {reason}. "
                f"Current results are safe. It needs up to {format_memory(_size_of(self._layout.index))} of room; "
                "then clean again"
            ) from None

    def _wanted_keys(self, graph: Graph | None) -> dict[str, set[bytes]]:
        store = self._store
        store.take_in()
        planned = plan_only(graph, store=store).targets if graph else {}
        wanted = {name: set(target.result_keys) for name, target in planned.items()}
        self._undecided = {name for name, target in planned.items() if not (target.expanded and target.keys_known)}
        for name in self._undecided:
            wanted[name] |= _last_keys_of_waiting_branches(planned[name])
        # With other parameters, the last run may have had other targets, and other keys for unfinished branches.
        last_run = last_overrides(store, graph.file.name) if graph and graph.file else None
        overridden = set(last_run.targets if last_run else ())
        self._undecided |= overridden
        for target in store.targets():
            manifest = store.manifest(target)
            if manifest is not None and (
                target in planned or target in overridden or not self._was_made_by(graph, manifest)
            ):
                wanted.setdefault(target, set()).update(manifest.keys)
            if manifest is None or target in self._undecided:
                # A run that was killed may have built these, and it is too early to tell.
                last = manifest.keys if manifest else []
                results = store.results(target)
                since = max((results[key].built for key in last if key in results), default=0.0)
                wanted.setdefault(target, set()).update(key for key in results if results[key].built > since)
        for target, manifest in store.manifests_of_others():
            wanted.setdefault(target, set()).update(manifest.keys)
        return wanted

    def _was_made_by(self, graph: Graph | None, manifest: Manifest) -> bool:
        if graph is None or graph.file is None or manifest.file != os.fsencode(graph.file.name):
            return False
        root = self._layout.folder_at(manifest.root)
        return not os.path.exists(root) or os.path.samefile(root, graph.root)

    def _old_values(self) -> Iterator[Path]:
        used = {place.checksum.hex() for place in _places(self._kept)}
        for name in names_in(self._layout.values):
            path = self._layout.values / name
            with suppress(FileNotFoundError):
                is_being_written = name.startswith(DRAFT) and time.time() - path.stat().st_mtime < _DRAFT_SECONDS
                if name not in used and not is_being_written:
                    yield path

    def _old_work(self) -> list[Path]:
        work = self._layout.work
        folders = [work / target / name for target in names_in(work) for name in names_in(work / target)]
        if not folders:
            return []
        unused = self._not_of_current_branches(folders)
        if not unused:
            return []
        named = FolderNames()
        for record in self._store.published().values():
            if record.digest and record.mode == "symlink":
                named.in_path(record.source)
        loader = Loader(self._layout, Project(self._root), timeout=0)
        for _, result in self._kept:
            named.found |= folders_named_by(result, loader)
        # A folder that stays may hold links into others, and so may those.
        staying = set(folders) - unused
        while staying or any(folder.name in named.found for folder in unused):
            named.found |= folders_linked_from(staying)
            staying = {folder for folder in unused if folder.name in named.found}
            unused -= staying
        return sorted(unused)

    def _not_of_current_branches(self, folders: list[Path]) -> set[Path]:
        used = {work_folder_name(key) for keys in self._wanted.values() for key in keys}
        for _, result in self._kept:
            used |= own_folders(result)
        # In these targets, a folder without a result may hold the checkpoints of what is to be built next.
        finished = {
            self._layout.work_of(target): {work_folder_name(key) for key in self._store.results(target)}
            for target in self._undecided
        }
        jobs_may_run = any(map(_has_lease, RunFolder.all_in(self._layout.directory)))
        unused = set()
        for folder in folders:
            of_branch, _, attempt_id = folder.name.partition(".")
            is_current = of_branch in used or of_branch not in finished.get(str(folder.parent), [of_branch])
            # An output folder that no result names is dead, unless its attempt has outlived its driver.
            may_be_written = is_current and (jobs_may_run or not attempt_id)
            if folder.name not in used and not may_be_written:
                unused.add(folder)
        return unused

    def _old_runs(self) -> list[Path]:
        """This project's and this user's, once their drivers and jobs are gone. The last stays for `status`."""
        directory = self._layout.directory
        runs = [run for run in RunFolder.all_in(directory) if not run.is_of_another_project(self._root)]
        old = runs[:-1]
        if has_other_projects(self._layout):
            old = [run for run in old if run.project == self._root.resolve()]
        needed = self._runs_with_current_logs(runs) if old else set()
        old = [run for run in old if run.name not in needed]
        old += [*RunFolder.all_in(directory / DOCTOR), *RunFolder.all_in(directory / CONFORMANCE)]
        return [run.path for run in old if run.is_mine and not _has_lease(run)]

    def _runs_with_current_logs(self, runs: list[RunFolder]) -> set[str]:
        """Those that built a result which stays, or were the last to run a branch that the pipeline still has."""
        built: dict[str, list[float]] = defaultdict(list)
        for target, result in self._kept:
            for name in (target, *self._store.former_names(target)):
                built[name].append(result.built)
        for times in built.values():
            times.sort()
        unfound = self._current_branches()
        next_start: dict[str, float] = {}
        needed: set[str] = set()
        for folder in reversed(runs):
            run = RunState(folder.journal, keep_batches=True)
            with suppress(OSError):
                run.catch_up()
            ran = {name for batch in run.batches for name in names_run_in(batch)}
            is_needed = not unfound.isdisjoint(ran)
            unfound -= ran
            for target in {batch.start.group for batch in run.batches} & built.keys():
                first_after = bisect.bisect_left(built[target], run.start.time)
                if first_after < bisect.bisect_left(built[target], next_start.get(target, float("inf"))):
                    is_needed = True
                next_start[target] = run.start.time
            if is_needed:
                # A job that was taken over goes on writing in the folder of its first run.
                needed.update([folder.name], (log.file.parts[-3] for log in log_ranges_of(run, run.batches)))
        return needed

    def _current_branches(self) -> set[str]:
        names: set[str] = set()
        for target in self._wanted:
            manifest = self._store.manifest(target)
            if manifest is not None and manifest.branched:
                names.update(branch_name(target, manifest.labels, position) for position in range(len(manifest.keys)))
            else:
                names.add(target)
        return names


def _last_keys_of_waiting_branches(target: TargetState) -> set[bytes]:
    """What they wait for may come out as before. After a partial run, no manifest names these results."""
    known = {branch_of(key) for key in target.result_keys if key}
    waiting = {
        target.branch_at(position) for position in target.positions() if target.states[position] == State.WAITING
    }
    may_have_more = not target.expanded or any(map(target.is_stand_in, target.positions()))
    return {
        result.key
        for branch, result in target.earlier.items()
        if branch in waiting or (may_have_more and branch not in known)
    }


def _places(results: list[tuple[str, Result]]) -> Iterator[Place]:
    return (value.place for _, result in results for value in result.values() if value.place)


def _has_lease(run: RunFolder) -> bool:
    return any(run.path.glob("lease.*")) or any(run.path.glob("driver.*"))


def _size_of(path: Path) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    size = 0
    for file in files if path.is_dir() else [str(path)]:
        with suppress(OSError):
            size += os.lstat(file).st_size
    return size
