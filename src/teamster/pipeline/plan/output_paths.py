"""Noticing that two results name one path with different content."""

import os
import shlex
from typing import NamedTuple

from teamster.model.errors import TeamsterError
from teamster.pipeline.plan.state import TargetState
from teamster.store.records import Result, TrackedFile
from teamster.store.tracking import shown_as

_CLOCK_TICK = 0.005
"""File times may lag the clock by so many seconds."""


class OutputConflict(TeamsterError):
    """One branch has overwritten another's output."""


class Conflict(NamedTuple):
    """The error, and the branch that had returned the path before."""

    error: OutputConflict
    target: TargetState
    position: int


class _Output(NamedTuple):
    target: TargetState
    position: int
    result: Result
    file: TrackedFile

    @property
    def branch(self) -> str:
        return self.target.name_at(self.position)

    @property
    def was_given(self) -> bool:
        inputs = (*self.target.files, *self.target.element_files(self.position))
        return any(given.path == self.file.path for given in inputs)


class OutputPaths:
    """Owns the list of the files that one plan's results name. It serves one `Planner`, in its thread."""

    def __init__(self) -> None:
        self._first: dict[bytes, _Output] = {}

    def claim(self, target: TargetState, position: int, result: Result) -> Conflict | None:
        built = target.context.built
        # These two kinds do not promise that their files stay as they were.
        if result.spoiled or (target.options["rerun"] == "never" and result.key not in built):
            return None
        for file in result.value.files:
            own = _Output(target, position, result, file)
            first = self._first.setdefault(os.path.normpath(file.path), own)
            if first.result is result:
                continue
            if first.file.digest != file.digest:
                # Two old results can differ only over a temporary file that is gone.
                if result.key in built or first.result.key in built:
                    return _conflict(first, own, "with different content, so one has overwritten the other")
            elif _was_written_while_both_ran(first, own):
                retry = shlex.join(["teamster", "invalidate", own.branch])
                return _conflict(
                    first,
                    own,
                    "and it was written while both ran, so one may have overwritten the other",
                    f". If both write the same content, run `{retry}` and then the pipeline",
                )
        return None


def _was_written_while_both_ran(one: _Output, other: _Output) -> bool:
    """Both then hash what the last of them wrote, so their digests are equal whatever the first wrote."""
    if not (one.result.started and other.result.started):  # release 0.1.0 did not record it
        return False
    start, end = max(one.result.started, other.result.started), min(one.result.built, other.result.built)
    changed_ns = max(one.file.changed_ns, other.file.changed_ns)
    is_in_whole_seconds = changed_ns % 10**9 == 0  # as on Lustre
    if start >= end or changed_ns / 1e9 < start - (1 if is_in_whole_seconds else _CLOCK_TICK):
        return False
    each_saw_its_own = one.file.changed_ns != other.file.changed_ns and changed_ns / 1e9 > end
    return not (each_saw_its_own or one.was_given or other.was_given)


def _conflict(first: _Output, second: _Output, problem: str, other_remedy: str = "") -> Conflict:
    error = OutputConflict(
        f"`{first.branch}` and `{second.branch}` both return {shown_as(second.file.path)}, {problem}. "
        f"Give each its own path, for example in tm.context().output{other_remedy}"
    )
    return Conflict(error, first.target, first.position)
