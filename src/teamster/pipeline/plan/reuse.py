"""Whether a stored result is current, and so can stand for a branch."""

import os
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from teamster.pipeline.digests import digest_of
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.file_cache import Unhashed
from teamster.pipeline.plan.moved_inputs import MovedBranches
from teamster.pipeline.plan.observed import ReadChecker
from teamster.pipeline.plan.renames import under_former_name
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.plan.temporary_files import TemporaryFiles
from teamster.store.provenance import marked_as_accepted
from teamster.store.records import Result, branch_of, inputs_of, recipe_of
from teamster.store.tracking import shown_as

Accept = Callable[[TargetState, int], bool]
"""Whether the branch at a position should keep its last result, whatever has changed."""


class ResultChecker:
    """Serves one `Planner`, in its thread."""

    def __init__(
        self,
        context: PlanContext,
        targets: Mapping[str, TargetState],
        temporary_files: TemporaryFiles,
        accept: Accept | None,
    ) -> None:
        self._reads = ReadChecker(context, targets)
        self._context = context
        self.accepted: list[tuple[TargetState, int]] = []
        self._accept = accept
        self._temporary_files = temporary_files
        self._moved: dict[str, MovedBranches] = {}
        self._orphans: dict[str, dict[bytes, list[Result]]] = {}

    def usable_result(self, target: TargetState, position: int, key: bytes) -> Result | None:
        """None if the branch must be built; `target.notes` may then say why. Raises `Postponed` if a job must tell."""
        rerun = target.options["rerun"]
        if rerun == "always":
            target.notes[position] = 'it has rerun="always"'
            return None
        result = target.results.get(key)
        accepting = False
        if rerun == "never":
            result = target.earlier.get(branch_of(key))
        elif result is None and target.results:
            accepting = self._accepts(target, position)
            result = (
                self._last_result(target, position) if accepting else self._under_another_key(target, position, key)
            )
        if result is None:
            return None
        change = None
        if (result.reads or result.targets_read) and rerun != "never":
            change = self._reads.change_in(result, target.options["untracked"])
            if change and result.key == key:
                self._context.misread[key] = change
        if result.root_as_text and self._accepts(target, position):
            accepting |= not self._context.project.is_at(result.root_as_text)
            result = replace(result, root_as_text=os.fsencode(self._context.project.root))
        if fault := self.fault_of(target, position, result):
            target.notes[position] = change or fault
            return None
        if change:
            if not (accepting := self._accepts(target, position)):
                target.notes[position] = change
                return None
            result = self._reads.accepted(result, target.options["untracked"])
        if result.key_read and rerun != "never":
            key_now = digest_of(target.key_at(position), self._context.project)
            if key_now != result.key_read:
                if not (accepting := self._accepts(target, position)):
                    target.notes[position] = "it reads `tm.context().key`, and its key has changed"
                    return None
                result = replace(result, key_read=key_now)
        if doubted := result.assumes and rerun != "never" and self._broken_assumption(result):
            if not (accepting := self._accepts(target, position)):
                target.notes[position] = (
                    f"{shown_as(doubted)} was edited during the run that built it, so its job may have read another "
                    "version"
                )
                return None
            result = replace(result, assumes=())
        if doubted or accepting or (result.key != key and rerun != "never"):
            if accepting:
                result = marked_as_accepted(result)
            sources = tuple([(file.path, file.digest) for file in target.element_files(position)])
            result = replace(result, key=key, origin=result.origin or result.key, sources=sources)
            self._context.store.add(target.name, result)
            if accepting:
                self.accepted.append((target, position))
        return result

    def _accepts(self, target: TargetState, position: int) -> bool:
        return self._accept is not None and self._accept(target, position)

    def _last_result(self, target: TargetState, position: int) -> Result | None:
        if result := target.earlier.get(target.branch_at(position)):
            return result
        if target.name not in self._moved:
            self._moved[target.name] = MovedBranches(target)
        return self._moved[target.name].result_before(position)

    def _broken_assumption(self, result: Result) -> bytes | None:
        return next((path for path, digest in result.assumes if self._context.digest_at(path) != digest), None)

    def _under_another_key(self, target: TargetState, position: int, key: bytes) -> Result | None:
        result = under_former_name(target, key)
        if result is not None and result.used_seed:
            target.notes[position] = "it used its seed, which changed with the target's name"
            return None
        return result or self._orphan_for(target, key)

    def _orphan_for(self, target: TargetState, key: bytes) -> Result | None:
        """The result of a branch that is gone, if it had the same inputs and its seed made no difference.

        A branch goes by its key, or by the element at the head of its chain. That may change while its inputs do not.
        """
        if target.branches is None or target.last_manifest is None:
            return None
        if target.name not in self._orphans:
            present = set(target.branches.ids)
            self._orphans[target.name] = {}
            for old in target.last_manifest.keys:
                result = target.results.get(old)
                if result is None or result.used_seed:
                    continue
                if recipe_of(old) == target.recipe_id and branch_of(old) not in present:
                    self._orphans[target.name].setdefault(inputs_of(old), []).append(result)
        orphans = self._orphans[target.name].get(inputs_of(key))
        return orphans.pop() if orphans else None

    def fault_of(self, target: TargetState, position: int, result: Result) -> str | None:
        """Why a result cannot be used as it is."""
        context = self._context
        if result.spoiled:
            return result.spoiled
        if result.root_as_text and not context.project.is_at(result.root_as_text):
            return f"its value holds paths in {shown_as(result.root_as_text)} as text, and the project is not there"
        for value in result.values():
            if value.place and not context.store.holds(value.place):
                return "its stored value is missing"
        unhashed = None
        for output in result.value.files:
            found = context.files.current(output.path, output)
            if found is None:
                unhashed = output.path
            elif found.digest == output.digest:
                continue
            elif found.digest:
                return f"{shown_as(output.path)}, which it returned, was altered"
            elif fault := self._temporary_files.fault_of_missing(target, position, result, output):
                return fault
        if unhashed:
            raise Unhashed(unhashed)
        return None
