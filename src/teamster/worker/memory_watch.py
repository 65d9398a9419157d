"""Keeps a worker within its job's memory, and tells whether a slot's death was for lack of it."""

import asyncio
import itertools
import math
import os
import signal
from collections.abc import Awaitable, Callable, Mapping

from teamster.model.units import MIB, format_memory
from teamster.protocol.messages import Death
from teamster.worker import memory
from teamster.worker.cgroup import ControlGroup
from teamster.worker.execution import Execution
from teamster.worker.held_values import HeldValues
from teamster.worker.slot_process import SlotProcess
from teamster.worker.warm.parents import WarmParents

SAMPLE_INTERVAL = 0.1
SAMPLES_PER_SCAN = 5
"""Child processes are looked for at every so many samples."""
SPILL_ABOVE = 0.75
"""Large results go to the disk while the job uses more than this part of its memory."""
LARGE_SLOT = 50 * MIB
"""An idle slot that holds less is little more than an interpreter, and is not ended as a precaution."""


class MemoryWatch:
    """Owns the measurements of a worker's processes. Runs on the supervisor's event loop.

    When memory runs short it spills large results and ends idle slots first, and only then
    the task that is furthest over its request.
    """

    def __init__(
        self,
        limit: int | None,
        executions: Mapping[int, Execution],
        idle: list[SlotProcess],
        close_idle: Callable[[list[SlotProcess], float], Awaitable[None]],
        values: HeldValues,
        parents: WarmParents,
    ) -> None:
        """`executions` and `idle` are the slot pool's, and are only read here."""
        self._limit, self._executions, self._idle, self._close_idle = limit, executions, idle, close_idle
        self._values = values
        self._spills_all = False
        """Set when the kernel was quicker than the spilling, so that the task's next attempt has all the memory."""
        self._parents = parents
        self._supervisor = memory.ProcessTree(os.getpid())
        self._supervisor_holds = self._supervisor.memory()
        self._cgroup = ControlGroup()
        self._kernel_kills = self._cgroup.kills()
        self._child_kills = 0
        """The kernel's kills that were of no slot."""

    def note_idle(self, slot: SlotProcess) -> None:
        slot.holds = slot.processes.memory()
        if slot.holds > LARGE_SLOT and not slot.kind.rank:
            slot.processes.set_oom_priority(first=True)

    async def spill_for_requests(self) -> None:
        """Make room for what the running tasks have stated that they need."""
        if self._limit and self._values.store.sizes:
            needed = sum(max(each.used, each.batch.asked_memory or 0) for each in self._executions.values())
            await self._spill(self._measure_supervisor() + needed - memory.nearly(self._limit))

    async def _spill(self, amount: float) -> bool:
        """Whether any memory was freed."""
        freed = amount > 0 and await self._values.spill(amount, self._lent())
        if freed:
            self._measure_supervisor()
        return bool(freed)

    def _lent(self) -> set[str]:
        """A task's inputs count as its own memory, and the other large results as the supervisor's."""
        return {key for execution in self._executions.values() for key in execution.values.lent}

    def _measure_supervisor(self) -> int:
        shared = self._values.bytes_in_memory(self._lent(), shared_only=True)
        self._supervisor_holds = self._supervisor.memory() + shared
        return self._supervisor_holds

    def idle_slots_in_the_way(self) -> list[SlotProcess]:
        """Those that must end so that every running task can take what it has reserved. The largest go first."""
        large = self._large_idle_slots()
        if not self._limit or not large:
            return []
        needed = sum(max(each.used, each.batch.share.memory or 0) for each in self._executions.values())
        total = self._supervisor_holds + needed + sum(slot.holds for slot in self._idle)
        chosen = []
        for slot in sorted(large, key=lambda slot: slot.holds, reverse=True):
            if not memory.is_near(total, self._limit):
                break
            chosen.append(slot)
            total -= slot.holds
        return chosen

    async def run(self) -> None:
        scanner = memory.ProcessScanner()
        for sample in itertools.count():
            await asyncio.sleep(SAMPLE_INTERVAL)
            if self._spills_all:
                self._spills_all = False
                await self._spill(math.inf)
            if not self._executions:
                continue
            if sample % SAMPLES_PER_SCAN == 0:
                scanner.scan(each.processes for each in self._executions.values() if each.processes)
                self._end_guesses_that_lost_a_child()
            # What earlier tasks left in a slot is not growth of the task that has it now.
            used_before = sum(max(each.used, each.inherited) for each in self._executions.values())
            used = self._measure_running()
            self._measure_supervisor()
            for slot in self._idle:
                slot.holds = slot.processes.memory()
            if self._limit:
                await self._keep_within(self._limit, used, growth=max(used - used_before, 0))

    async def _keep_within(self, limit: int, used: int, growth: int) -> None:
        others = self._supervisor_holds + sum(slot.holds for slot in self._idle)
        total = others + used
        self._parents.keep_within(limit * 3 // 4 - total - 2 * growth)
        if any(execution.kill_reason for execution in self._usage()):  # its memory is about to be free
            return
        if await self._spill(total + 2 * growth - SPILL_ABOVE * limit):
            return
        large = self._large_idle_slots()
        spare = [slot for slot in self._idle if not slot.kind.rank]
        if spare and memory.is_near(total, limit):
            await self._close_idle(spare, 0.0)
        elif large and memory.is_near(total + 2 * growth, limit):  # the next sample might come too late
            await self._close_idle(large, 0.0)
        elif total >= limit / 2 and (worst := memory.furthest_over(self._usage())) and worst.processes:
            if not large:
                worst.processes.set_oom_priority(first=True)
            if memory.is_near(total, limit):
                self._kill_worst(limit, others + self._measure_running(exact=True))

    def _end_guesses_that_lost_a_child(self) -> None:
        """Such a task may wait for ever, as a pool of processes does. The kernel does not say whose child it was."""
        before, self._child_kills = self._child_kills, self._cgroup.kills() - self._kernel_kills
        if self._child_kills > before:
            for execution in self._executions.values():
                if execution.batch.memory_is_guess:
                    execution.kill(Death("memory", "its job ran out of memory, and the kernel killed a process"))

    def _kill_worst(self, limit: int, total: int) -> None:
        if memory.is_near(total, limit) and (worst := memory.furthest_over(self._usage())):
            held = f"its job held {format_memory(total)} of {format_memory(limit)}"
            worst.kill(self._out_of_memory(worst, f"{held}, and this task was furthest over its request"))

    def explain_kill(self, execution: Execution) -> Death | None:
        """Why a slot got a SIGKILL that the supervisor did not send, if the reason was memory."""
        if self._cgroup.kills() > self._kernel_kills:
            self._kernel_kills += 1
            evidence = "the kernel killed it when its job ran out of memory"
            is_within_request = execution.used <= (execution.batch.share.memory or 0)
            another_is_over = memory.furthest_over(self._usage()) not in (None, execution)
            return self._out_of_memory(execution, evidence, blameless=is_within_request and another_is_over)
        if self._limit and execution.used > 0.8 * self._limit:
            evidence = f"it was killed near the job's limit of {format_memory(self._limit)}, so this is a guess"
            return self._out_of_memory(execution, evidence)
        return None

    def _out_of_memory(self, execution: Execution, evidence: str, blameless: bool = False) -> Death:
        """If earlier tasks held the memory, this one needs a new slot rather than a larger job."""
        reserved = execution.batch.share.memory or self._limit
        if reserved and execution.inherited > reserved / 2:
            left = format_memory(execution.inherited)
            return Death("memory", f"{evidence}; earlier tasks had left {left} in its process", blameless=True)
        if (results := self._values.bytes_in_memory(self._lent())) > LARGE_SLOT:
            self._spills_all = True
            return Death("memory", f"{evidence}; earlier results still held {format_memory(results)}", blameless=True)
        if large := self._large_idle_slots():
            held = format_memory(sum(slot.holds for slot in large))
            for slot in large:
                slot.signal(signal.SIGKILL)
            return Death("memory", f"{evidence}; idle slots still held {held}", blameless=True)
        return Death("memory", evidence, blameless=blameless)

    def _large_idle_slots(self) -> list[SlotProcess]:
        """A rank's slot is never given up, since it holds the state of its gang."""
        return [slot for slot in self._idle if slot.holds > LARGE_SLOT and not slot.kind.rank]

    def _usage(self) -> dict[Execution, tuple[int, int]]:
        running = [execution for execution in self._executions.values() if execution.processes]
        return {execution: (execution.used, execution.batch.share.memory or 0) for execution in running}

    def _measure_running(self, exact: bool = False) -> int:
        for execution in self._executions.values():
            if execution.processes and execution.slot and execution.slot.alive:
                execution.used = execution.processes.memory(exact) + sum(execution.values.lent.values())
                execution.peak = max(execution.peak, execution.used)
        return sum(execution.used for execution in self._executions.values())
