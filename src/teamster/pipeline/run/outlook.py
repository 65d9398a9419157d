"""Keeps the cluster told of what a run has left."""

import time
from collections.abc import Mapping

from teamster.model.resources import Resources
from teamster.pipeline.plan.guesses import StageGuesses
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.remaining import RemainingWork
from teamster.pipeline.plan.state import InFlightBranch, TargetState
from teamster.tasks.client import TaskClient

_INTERVAL = 0.2
_REST = 50
"""Between descriptions, as a multiple of the time that one takes."""


class WorkAnnouncer:
    """It runs in the thread that called `run`."""

    def __init__(self, client: TaskClient, running: Mapping[bytes, InFlightBranch], is_alone: bool) -> None:
        """`is_alone` tells that the cluster is the run's own."""
        self._client, self._running, self._is_alone = client, running, is_alone
        self._remaining: RemainingWork | None = None
        self._guesses: StageGuesses | None = None
        self._next = 0.0

    def begin(self, planner: Planner) -> None:
        """Before tasks are submitted, since the order of the first depends on what follows them."""
        if self._remaining is None:
            self.update(planner, is_stopping=False)

    def update(self, planner: Planner, is_stopping: bool) -> None:
        """A run that is stopping starts nothing more, so its plan says nothing of what is to come."""
        if is_stopping:
            return self.close()
        if time.monotonic() < self._next:
            return None
        began = time.thread_time()
        if self._remaining is None or self._guesses is None or self._remaining.planner is not planner:
            self._remaining, self._guesses = RemainingWork(planner, self._request_of), StageGuesses(planner)
        self._client.expect(self, self._guesses.added_to(self._remaining.stages()), self._is_alone)
        self._next = time.monotonic() + max(_INTERVAL, _REST * (time.thread_time() - began))

    def close(self) -> None:
        if self._remaining is not None:
            self._remaining = None
            self._client.expect(self, None)

    def _request_of(self, target: TargetState, position: int) -> Resources | None:
        branch = self._running.get(target.result_keys[position])
        return branch.asked if branch else None
