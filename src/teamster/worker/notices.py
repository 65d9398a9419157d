"""SIGTERM for the tasks that say, by `notice`, how long before their job's end they want it."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from teamster.model.units import format_time
from teamster.protocol.messages import Death
from teamster.worker.execution import Execution

USABLE_PART = 0.9
"""The part of its notice that a task may use. The worker needs the rest to report and leave."""


class Notices:
    """Owns a timer for each running batch that has a `notice`. It runs on the supervisor's event loop."""

    def __init__(self) -> None:
        self._end_of_job: float | None = None
        self._timers: dict[Execution, asyncio.TimerHandle | None] = {}

    def __contains__(self, execution: Execution) -> bool:
        return execution in self._timers

    def set_end_of_job(self, loop_time: float) -> None:
        self._end_of_job = loop_time
        for execution in self._timers:
            self._schedule(execution)

    def refusal(self, notice: float | None) -> Death | None:
        """Why a batch cannot start, if its SIGTERM would be due already."""
        left = self._time_left()
        if notice is None or left is None or left > notice:
            return None
        evidence = f"its job had {format_time(max(round(left), 0))} left, and its `notice` is {format_time(notice)}"
        return Death("walltime", evidence, blameless=True)

    @contextmanager
    def watching(self, execution: Execution) -> Iterator[None]:
        self._schedule(execution)
        try:
            yield
        finally:
            if timer := self._timers.pop(execution, None):
                timer.cancel()

    def time_needed(self) -> float:
        """From now until the last of these tasks has used up its notice."""
        left = self._time_left() or 0.0
        notices = [execution.batch.notice or 0.0 for execution in self._timers]
        return max((left - (1 - USABLE_PART) * notice for notice in notices), default=0.0)

    def give_now(self, death: Death) -> None:
        """The job ends sooner than its walltime."""
        for execution in self._timers:
            _terminate(execution, death)

    def _time_left(self) -> float | None:
        return None if self._end_of_job is None else self._end_of_job - asyncio.get_running_loop().time()

    def _schedule(self, execution: Execution) -> None:
        notice = execution.batch.notice
        if notice is None:
            return
        if timer := self._timers.get(execution):
            timer.cancel()
        if self._end_of_job is not None:
            death = Death("walltime", f"its job was within {format_time(notice)} of its walltime", blameless=True)
            timer = asyncio.get_running_loop().call_at(self._end_of_job - notice, _terminate, execution, death)
        self._timers[execution] = timer


def _terminate(execution: Execution, death: Death) -> None:
    if execution.kill_reason is None:  # a second signal could interrupt the saving
        execution.kill(death, signal.SIGTERM)
