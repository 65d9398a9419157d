"""Which files are temporary, which of them are gone, and what must be built again because a branch needs them."""

import os
from collections.abc import Iterable, Mapping

from teamster.pipeline.plan.branching import UNMATCHED
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.file_cache import Postponed
from teamster.pipeline.plan.state import TargetState
from teamster.store.layout import inside_work_folder
from teamster.store.records import UNFINISHED, Result, State, TrackedFile, branch_of
from teamster.store.tracking import shown_as


class TemporaryFiles:
    """Owns what one `Planner` has learnt about temporary files, in its thread.

    A file's *holders* are the results that name it: the one that made it, and those that pass it along. A file that
    is made again may get another path, so all of its holders are then built again.
    """

    def __init__(self, context: PlanContext, targets: Mapping[str, TargetState]) -> None:
        self._context = context
        self._targets = targets
        self.made: list[tuple[TargetState, int]] = []
        """Finished branches with files, of targets with `temporary=True`. The run takes them and clears the list."""
        self._paths: set[bytes] = set()
        self._holders: dict[bytes, set[bytes]] = {}
        """For each file that is gone, the keys of its holders."""
        self._built_holders: set[bytes] = set()
        """Those of them that this run has built."""
        self._shared_inputs: dict[str, dict[bytes, list[TrackedFile]]] = {}
        self._uses_no_path: dict[str, bool] = {}
        self._known_branches: dict[str, set[bytes]] = {}

    def note_result(self, target: TargetState, position: int, result: Result) -> None:
        """For each finished branch that has files."""
        if target.options["temporary"]:
            self.made.append((target, position))
            inputs = {file.path for file in target.element_files(position)}
            for file in result.value.files:
                shared = self._shared_by_digest(target).get(file.digest, ())
                if file.path not in inputs and all(file.path != other.path for other in shared):
                    self._paths.add(file.path)
        if result.key in self._context.built:  # nothing else looks at its files
            for file in result.value.files:
                may_be_gone = file.path in self._context.deleted or (file.temporary and result.used_no_path)
                found = self._context.files.current(file.path, file) if may_be_gone else None
                if found is not None and not found.digest:
                    self._built_holders.add(result.key)
                    self._note_gone(file, result, self._temporary_inputs(target, position, file))

    def fault_of_missing(self, target: TargetState, position: int, result: Result, file: TrackedFile) -> str | None:
        """Why a result cannot be used without one of its files."""
        inputs = self._temporary_inputs(target, position, file)
        if not (file.temporary or target.options["temporary"] or inputs):
            return f"{shown_as(file.path)}, which it returned, is missing"
        if result.key in self._context.needed:
            return f"its temporary file {_short_name(file.path)} was deleted, and outdated work needs it"
        if target.definition.publications and not file.temporary:
            return f"its temporary file {_short_name(file.path)} was deleted, and is to be published"
        self._note_gone(file, result, inputs)
        return None

    def _note_gone(self, file: TrackedFile, result: Result, inputs: list[TrackedFile]) -> None:
        self._paths.add(file.path)
        holders = self._holders.setdefault(file.path, set())
        holders.add(result.key)
        for given in inputs:
            holders.update(self._holders.get(given.path, ()))

    def _temporary_inputs(self, target: TargetState, position: int, file: TrackedFile) -> list[TrackedFile]:
        """Those that a returned file stands for. Their paths differ from it if they were made again since."""
        same = [given for given in target.element_files(position) if given.digest == file.digest]
        same += self._shared_by_digest(target).get(file.digest, ())
        name = file.path.rpartition(b"/")[2]
        return [given for given in same if given.path in self._paths and given.path.rpartition(b"/")[2] == name]

    def _shared_by_digest(self, target: TargetState) -> dict[bytes, list[TrackedFile]]:
        if not target.files:
            return {}
        if target.name not in self._shared_inputs:
            by_digest = self._shared_inputs[target.name] = {}
            for file in target.files:
                by_digest.setdefault(file.digest, []).append(file)
        return self._shared_inputs[target.name]

    # What outdated branches need

    def ask_for_inputs(self, target: TargetState, position: int) -> None:
        """Have the deleted files that an outdated branch needs built again. It then raises `Postponed`."""
        key = target.result_keys[position]
        self._context.absent.pop(key, None)
        if not self._holders:
            return
        gone = self._gone_among([*target.files, *target.element_files(position)])
        if gone and self._only_passes_along(target):
            self._context.absent[key] = gone
        elif self._ask_for(gone, key):
            raise Postponed(f"it needs the temporary file {_short_name(gone[0])}, which was deleted")

    def look_ahead(self, target: TargetState, position: int) -> None:
        """For a branch that waits. With a new input it will be built, so its other inputs can be made meanwhile."""
        if not self._holders or target.is_stand_in(position) or target.options["rerun"] == "never":
            return
        files, has_new_input = list(target.files), False
        for source in target.streams:
            element = source.element_for(position)
            if source.streams_from is None or element == UNMATCHED:
                continue
            upstream = self._targets[source.streams_from]
            for other in source.upstream_positions(element):
                if upstream.states[other] == State.DONE:
                    files += upstream.result_at(other).value.files
                else:
                    has_new_input |= self._is_new(upstream, other)
        gone = self._gone_among(files)
        if not gone or self._only_passes_along(target):
            return
        if has_new_input:
            self._ask_for(gone, b"")
        else:
            target.notes[position] = f"if it is built, the temporary file {_short_name(gone[0])} is made again first"

    def note_for_unexpanded(self, target: TargetState) -> None:
        """For a target that waits to take others whole."""
        if not self._holders or target.definition.function is None or self._only_passes_along(target):
            return
        for name in sorted(target.definition.needed_whole()):
            upstream = self._targets[name]
            done = [position for position, state in enumerate(upstream.states) if state == State.DONE]
            if self._gone_among(file for position in done for file in upstream.result_at(position).value.files):
                target.notes[0] = f"if it is built, the temporary files of `{name}` are made again first"

    def maker_of_deleted(self, files: Iterable[TrackedFile]) -> str | None:
        """The first target that names one of these files, if any of them is a temporary file that is gone."""
        keys = {key for path in self._gone_among(files) for key in self._holders[path]}
        return next((name for name, target in self._targets.items() if not keys.isdisjoint(target.result_keys)), None)

    def _gone_among(self, files: Iterable[TrackedFile]) -> list[bytes]:
        return [file.path for file in files if file.path in self._holders]

    def _ask_for(self, paths: list[bytes], asker: bytes) -> bool:
        context = self._context
        holders = {key for path in paths for key in self._holders[path]} - {asker}
        context.plan_again |= not holders <= context.needed or not holders.isdisjoint(self._built_holders)
        context.needed |= holders
        context.built -= holders & self._built_holders
        return bool(holders)

    def _only_passes_along(self, target: TargetState) -> bool:
        """Whether to try it without its files. If it asks for a path after all, the slot stops it."""
        if target.name in self._context.using_paths or target.definition.publications:
            return False
        if target.name not in self._uses_no_path:
            earlier = target.earlier.values()
            self._uses_no_path[target.name] = bool(earlier) and all(result.used_no_path for result in earlier)
        return self._uses_no_path[target.name]

    def _is_new(self, target: TargetState, position: int) -> bool:
        if target.states[position] not in UNFINISHED or target.is_stand_in(position):
            return False
        if target.name not in self._known_branches:
            last_keys = target.last_manifest.keys if target.last_manifest else []
            self._known_branches[target.name] = {*target.earlier, *map(branch_of, last_keys)}
        return target.branch_at(position) not in self._known_branches[target.name]


def _short_name(path: bytes) -> str:
    """Without the folder of its branch, whose name tells a reader nothing."""
    return shown_as(os.fsencode(inside_work_folder(os.fsdecode(path)) or path))
