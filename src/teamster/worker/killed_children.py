"""Keeps a call from succeeding when the kernel has killed one of its programs for want of memory.

A task may overlook such a death and return half a result. That must not happen because `autosize` gave it less memory
than was asked, so the call is failed, and the driver runs it again as asked.
"""

import resource
from collections.abc import Callable
from functools import cached_property
from typing import Any

from teamster.values import opens
from teamster.worker.cgroup import ControlGroup


class KilledChildren:
    """Owns the job's count of kills as this slot last saw it. Only the slot's main thread uses it."""

    def __init__(self) -> None:
        self._kills: int | None = None
        """None unless a guarded call runs."""
        self._faults = 0

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For calls that follow at once, until `stop`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            self.check()
            return value

        if self._kills is None:
            self._kills, self._faults = self._count(), _faults_of_children()
        return call

    def stop(self) -> None:
        self._kills = None

    def check(self) -> None:
        """Raises `MemoryError`. A call that stores its own result calls this before it does."""
        if self._kills is None or (faults := _faults_of_children()) == self._faults:  # no child has ended
            return
        before, self._kills, self._faults = self._kills, self._count(), faults
        if self._kills > before:
            raise MemoryError("the kernel killed a process of this job for want of memory, perhaps one of this task's")

    @cached_property
    def _cgroup(self) -> ControlGroup:
        return ControlGroup()

    def _count(self) -> int:
        with opens.unobserved():
            return self._cgroup.kills()


def _faults_of_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


killed_children = KilledChildren()
