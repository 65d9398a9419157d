"""Keeps a call from succeeding when a guess of `autosize` may have cut its work short.

A task may overlook that the kernel has killed one of its programs, or may return what it has so far when its job's time
is up. Such a result must not come from a guess, so the call is failed, and the driver runs it again with more.

The next attempt could take a half-written file in `tm.context().directory` for a finished step. So if a guessed memory
ends the attempt that made that folder, the folder is removed.
"""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from teamster.protocol.messages import Batch
from teamster.values import opens
from teamster.worker.cgroup import ControlGroup
from teamster.worker.result_buffer import INTERRUPTED, ResultBuffer

_COUNT_LASTS = 0.0005
"""Tiny calls share one reading. The kernel counts a kill first, and it then takes longer than this to be noticed."""


class GuessGuard:
    """Owns the job's count of kills as this slot last saw it. Only the slot's main thread uses it."""

    def __init__(self) -> None:
        self._kills: int | None = None
        """None unless a call with a guessed memory runs."""
        self._count_at = 0.0
        self._buffer: ResultBuffer | None = None
        """None unless a call with a guessed duration runs."""

    def guarded(self, function: Callable[..., Any], batch: Batch, buffer: ResultBuffer) -> Callable[..., Any]:
        """For calls of the batch that follow at once, until `stop`."""
        if not (batch.memory_is_guess or batch.duration_is_guess):
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            self.check()
            return value

        if batch.memory_is_guess and self._kills is None:
            self._kills = self._count()
        if batch.duration_is_guess:
            self._buffer = buffer
        return call

    def stop(self) -> None:
        self._kills = self._buffer = None

    def check(self) -> None:
        """Raises if the call's result is in doubt. A call that stores its own result calls this before it does."""
        if self._buffer and self._buffer.cells[INTERRUPTED]:
            raise SystemExit("teamster: it returned after SIGTERM, with a duration that autosize chose, so it reruns")
        if self._kills is None or time.perf_counter() < self._count_at:
            return
        if self._count() > self._kills:
            raise MemoryError("this job ran out of memory and the kernel killed a process, perhaps one of this task's")

    def take_kill(self) -> bool:
        """A call has failed. Whether its memory was a guess, and the kernel killed a process of the job meanwhile."""
        if self._kills is None:
            return False
        before, self._kills = self._kills, self._count()
        return self._kills > before

    @cached_property
    def _cgroup(self) -> ControlGroup:
        return ControlGroup()

    def _count(self) -> int:
        with opens.unobserved():
            kills = self._cgroup.kills()
        self._count_at = time.perf_counter() + _COUNT_LASTS
        return kills


guess_guard = GuessGuard()
