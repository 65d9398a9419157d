"""Noticing that two results name one path with different content."""

import os

from teamster.model.errors import TeamsterError
from teamster.pipeline.plan.state import TargetState
from teamster.store.records import Result
from teamster.store.tracking import shown_as


class OutputConflict(TeamsterError):
    """One branch has overwritten another's output."""


class OutputPaths:
    """Owns the list of the files that one plan's results name. It serves one `Planner`, in its thread."""

    def __init__(self) -> None:
        self._first: dict[bytes, tuple[bytes, TargetState, int]] = {}

    def claim(self, target: TargetState, position: int, result: Result) -> OutputConflict | None:
        built = target.context.built
        # These two kinds do not promise that their files stay as they were.
        if result.spoiled or (target.options["rerun"] == "never" and result.key not in built):
            return None
        for file in result.value.files:
            digest, other, other_position = self._first.setdefault(
                os.path.normpath(file.path), (file.digest, target, position)
            )
            # Two old results can differ only over a temporary file that is gone.
            if digest != file.digest and (result.key in built or other.result_keys[other_position] in built):
                return OutputConflict(
                    f"`{other.name_at(other_position)}` and `{target.name_at(position)}` both return "
                    f"{shown_as(file.path)}, with different content, so one has overwritten the other. "
                    "Give each its own path, for example in tm.context().output"
                )
        return None
