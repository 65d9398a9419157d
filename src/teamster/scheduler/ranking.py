"""How long a pipeline's calls are expected to take, and which should start first."""

import math
from collections.abc import Sequence

from teamster.history.targets import TargetHistory
from teamster.model.work import Stage, critical_paths
from teamster.scheduler.chunks import TaskChunk

_NEGLIGIBLE = 1.0


def coarse(seconds: float | None) -> float:
    """The nearest power of two, or 0 for very little. Calls that differ in it cannot share a queue or a batch."""
    return 2.0 ** round(math.log2(seconds)) if seconds and seconds >= _NEGLIGIBLE else 0.0


class Ranking:
    """Owns what was known of each target at its first call. It runs on the scheduler's thread.

    Later calls of the target are ranked on the same terms, or they might overtake the first for no good reason.
    """

    def __init__(self) -> None:
        self._paths: dict[str, float] | None = None
        self._known: dict[TargetHistory, tuple[float, bool]] = {}
        """For each target, the time that the run needs after it, and whether it had a history."""

    def forget(self) -> None:
        """A run is over."""
        self._paths, self._known = None, {}

    def rank(self, chunk: TaskChunk, stages: Sequence[Stage] | None) -> None:
        """Note on a call how long it will take, and how long the run will take from its start."""
        # `autosize` gives other calls a subject too, but they keep their place when it resizes them.
        if chunk.subject is None or chunk.rank is not None or chunk.autosized:
            return
        history = chunk.subject.history
        if history not in self._known:
            if self._paths is None and stages:
                self._paths = _paths_of(stages)
            self._known[history] = (self._paths or {}).get(chunk.info.group, 0.0), history.evidence() is not None
        path, has_history = self._known[history]
        if has_history and (estimate := chunk.subject.estimate()):
            chunk.seconds = estimate.seconds
        chunk.rank = path + coarse(chunk.resources.duration if chunk.seconds is None else chunk.seconds)


def _paths_of(stages: Sequence[Stage]) -> dict[str, float]:
    """The users of temporary files go before the tasks that would make more, or all would be on disk at once."""
    paths = {name: coarse(seconds) for name, seconds in critical_paths(stages).items()}
    temporary = {stage.name for stage in stages if stage.is_temporary}
    return paths | {stage.name: math.inf for stage in stages if not temporary.isdisjoint(stage.follows)}
