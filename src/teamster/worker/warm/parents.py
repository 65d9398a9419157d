"""Which fresh slots are forked, and from which parent."""

import asyncio
import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from teamster.worker.start_request import StartRequest
from teamster.worker.warm.parent_process import ForkedSlot, ParentProcess
from teamster.worker.warm.plan import Notes, Step

WORTHWHILE = 0.1
"""Imports that take less are left to each task."""
MAX_PLANS = 100


class WarmParents:
    """Owns a worker's parents, and the imports of each kind of task. Runs on the supervisor's event loop.

    A `task` stands for everything but the arguments: the function, the snapshot, the software and the variables.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, list[Step]] = {}
        """An empty one is for tasks that must have a new process."""
        self._parents: dict[Hashable, ParentProcess] = {}
        self._lives: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def is_known(self, task: Hashable) -> bool:
        return task in self._plans

    async def fork(
        self, task: Hashable, environment: Mapping[str, str], request: StartRequest, log: int
    ) -> ForkedSlot | None:
        """None if this slot must be a new process."""
        while not self._is_closed and _is_worthwhile(steps := self._plans.get(task, [])):
            if task not in self._parents or self._parents[task].is_retired:
                self._parents[task] = ParentProcess(steps, environment)
                self._lives.add(self._parents[task].life)
                self._parents[task].life.add_done_callback(self._lives.discard)
            parent = self._parents[task]
            if slot := await parent.fork(request, log):
                return slot
            if self._plans.get(task) is not steps:  # another request has seen to it
                continue
            if parent.refusal:
                safe, reason = parent.refusal
                print(f"teamster: {reason}, so each fresh task does that itself", file=sys.stderr)
                self._plans[task] = steps[:safe]
            else:  # a package has changed, or the parent has died
                del self._plans[task]
        return None

    def learn(self, task: Hashable, notes_file: str) -> str:
        """From a slot that has ended. Returns the module for which it needed a new process, if it did."""
        notes = Notes()
        with suppress(OSError, msgspec.DecodeError):
            notes = msgspec.msgpack.decode(Path(notes_file).read_bytes(), type=Notes)
        Path(notes_file).unlink(missing_ok=True)
        if notes.needs_new_process:
            self._give_up(task)
        elif _is_worthwhile(notes.steps):
            self._plans.setdefault(task, notes.steps)
        if len(self._plans) > MAX_PLANS:
            self._give_up(oldest := next(iter(self._plans)))
            del self._plans[oldest]
        return notes.needs_new_process

    def keep_within(self, room: int) -> None:
        """Tasks come first: if the parents hold more bytes than this, they go, and are not started again."""
        living = [task for task, parent in self._parents.items() if not parent.is_retired]
        if living and sum(self._parents[task].memory() for task in living) > room:
            for task in living:
                self._give_up(task)

    def _give_up(self, task: Hashable) -> None:
        self._plans[task] = []
        if parent := self._parents.pop(task, None):
            parent.retire()

    def retire(self) -> None:
        self._is_closed = True
        for parent in self._parents.values():
            parent.retire()

    async def close(self) -> None:
        """After their slots have ended."""
        self.retire()
        await asyncio.gather(*self._lives)


def _is_worthwhile(steps: list[Step]) -> bool:
    return sum(step.seconds for step in steps) >= WORTHWHILE
