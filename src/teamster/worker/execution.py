"""One batch on its way through a slot."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from teamster.model.units import format_time
from teamster.protocol.messages import Batch, Began, CallInfo, Death, Finished, Report, Span, Wrote, encode
from teamster.protocol.task_folders import output_folder, remove_folder, task_directory
from teamster.worker import result_buffer
from teamster.worker.held_values import SlotExchange
from teamster.worker.memory import ProcessTree
from teamster.worker.slot_process import SlotProcess

Reporter = Callable[[Report, bytes | None], None]
"""Takes a report, and the large outcome that follows its others if there is one."""
SlotFate = Literal["reuse", "close", "kill"]

# After this long, a slot that has not seen the stop flag has published the progress that it made before.
_SETTLE = 0.002


class Execution:
    """One batch in one slot. Owns the batch's timers, and how much of it has been reported.

    Runs on the supervisor's event loop.
    """

    def __init__(self, batch: Batch, report: Reporter, values: SlotExchange) -> None:
        self.batch, self.values = batch, values
        self.slot: SlotProcess | None = None
        self.processes: ProcessTree | None = None
        self.used = self.peak = 0
        self.inherited = 0
        """The memory that earlier tasks had left in its slot."""
        self.kill_reason: Death | None = None
        """Why the supervisor ends the current call, if it does."""
        self._report = report
        self._kept = batch.calls
        self._reported, self._reported_end = 0, result_buffer.FIRST_OUTCOME
        self._outputs: list[tuple[int, int, int | None]] = []
        self._skipped = 0
        """Positions in messages from and to the driver count from here. Only `keep_current_call` moves it."""
        self._ended = False
        self._timers: list[asyncio.TimerHandle] = []
        self._background: set[asyncio.Task[None]] = set()

    async def run(
        self,
        slot: SlotProcess,
        explain: Callable[["Execution", int], Death],
        release: Callable[[SlotFate], Awaitable[None]],
    ) -> None:
        """Run the batch to its last report. Just before that, `release` is told what becomes of the slot."""
        loop = asyncio.get_running_loop()
        self.slot, self.processes = slot, slot.processes
        self.inherited = 0 if self.batch.rank else slot.holds
        self.processes.reset_peak()
        self.processes.set_oom_priority(first=self.batch.memory_is_guess)  # a guess must not cost its neighbours
        slot.buffer.reset(slot.log_end())
        started = time.monotonic()
        slot.send(encode(self.batch))
        self._schedule_check_in(slot, loop.time() + self.batch.check_in.in_all, finished=None)
        while not isinstance(message := await slot.receive(), Finished | None):
            if isinstance(message, Wrote):
                self._outputs.append((message.position, message.start, message.end))
            elif not isinstance(message, Began):
                slot.answer(await self.values.answer(message))
            elif self.batch.timeout:
                overdue = Death("timeout", f"it was still running after {format_time(self.batch.timeout)}")
                self._timers.append(loop.call_later(self.batch.timeout, self.kill, overdue))
        for timer in self._timers:
            timer.cancel()
        large = await slot.receive_frame() if message and message.large else None
        if message and message.large and large is None:
            message = None
        death = await self._death(slot, message, explain)

        self.values.close(calls_finished=slot.buffer.progress()[0])
        self._ended = True
        report = self._collect(slot, final=True)
        report.kept = self._reported if large is None else self._reported + 1
        if death and self._reported < self._kept:
            report.kept += 1
            written_from = slot.buffer.cells[result_buffer.OUTPUT_START]
            report.death = msgspec.structs.replace(death, log=death.log or slot.log_tail(written_from))
            report.outputs.append((self._reported, written_from, slot.log_end()))
        report.seconds = message.seconds if message else time.monotonic() - started
        report.cpu_seconds = message.cpu_seconds if message else 0.0
        own_peak = self.processes.peak()
        report.peak_memory = max(self.peak, own_peak)
        if message and message.child_peak > own_peak:  # a smaller figure may be only what the child had at its fork
            report.peak_memory = max(self.peak, message.child_peak + self.processes.memory())
        report.crowded = large is not None
        lacked_memory = self.batch.memory_is_guess and death is not None and death.cause == "memory"
        spoiled_directory = lacked_memory and slot.buffer.has_new_directory()
        if message and message.retire:
            await release("close")
        else:
            await release("kill" if death or self.kill_reason else "reuse")
        if report.death and (call := self._call_at(self._reported)):
            span, index = call
            directory = task_directory(span.info.directory, slot.config.task_folder, span.serial, index)
            await asyncio.to_thread(remove_folder, output_folder(directory, self.batch.attempt_id))
            if spoiled_directory:  # see `guess_guard`
                await asyncio.to_thread(remove_folder, directory)
        self._send(report, large)

    async def _death(
        self, slot: SlotProcess, finished: Finished | None, explain: Callable[["Execution", int], Death]
    ) -> Death | None:
        if finished:
            evidence = "it raised MemoryError under the job's limit on address space"
            return Death("memory", evidence, finished.refused_memory) if finished.refused_memory else None
        await asyncio.wait([slot.exited], timeout=5)
        slot.signal(signal.SIGKILL)  # a task may have closed the channel and kept running
        status = await slot.exited
        if status == -signal.SIGTERM and not self.kill_reason:
            await asyncio.sleep(0.2)  # a signal to the whole job may reach the slot first
        return self.kill_reason or explain(self, status)

    def end_unstarted(self, death: Death | None) -> None:
        """End a batch that never reached a slot. If there is a `death`, it counts against the first call."""
        self._ended = True
        self._report(Report(self.batch.id, 0, b"", kept=1 if death else 0, final=True, death=death), None)

    def _schedule_check_in(self, slot: SlotProcess, deadline: float, finished: int | None) -> None:
        """Check in at the deadline, or sooner if no more calls have finished than at the last look."""
        loop, done = asyncio.get_running_loop(), slot.buffer.progress()[0]
        if done != finished and (left := deadline - loop.time()) > 0:
            pause = min(left, self.batch.check_in.stalled)
            self._timers.append(loop.call_later(pause, self._schedule_check_in, slot, deadline, done))
            return
        task = asyncio.create_task(self.check_in())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def check_in(self) -> None:
        """Report the calls that have finished, and return those after the current one to the driver."""
        if self.slot is None or self._ended:
            return
        self.slot.buffer.cells[result_buffer.STOP] = 1
        await asyncio.sleep(_SETTLE)
        if not self._ended:
            report = self._collect(self.slot, final=False)
            report.kept = self._kept = min(self._kept, self._reported + 1)
            if self._reported < self._kept:
                report.outputs.append((self._reported, self.slot.buffer.cells[result_buffer.OUTPUT_START], None))
            self._send(report, None)

    async def abort(self, position: int) -> None:
        aborted = Death("cancelled", "it was aborted")
        if self.slot is None:
            self.kill_reason = aborted
            return
        await self.check_in()
        if self._reported == position + self._skipped:
            self.kill(aborted)

    def kill(self, death: Death, number: int = signal.SIGKILL) -> None:
        if self._ended:
            return
        self.kill_reason = self.kill_reason or death
        if self.slot:
            self.slot.buffer.cells[result_buffer.STOP] = self.slot.buffer.cells[result_buffer.INTERRUPTED] = 1
            self.slot.signal(number)

    def keep_current_call(self) -> CallInfo | None:
        """After a check-in, shrink the batch to the call that still runs, and describe that call."""
        if self.slot and not self._ended and self._reported < self._kept and (call := self._call_at(self._reported)):
            self._skipped = self._reported
            return call[0].info
        return None

    def _call_at(self, position: int) -> tuple[Span, int] | None:
        """The span of the call at this position in the batch, and the call's position in its `map`."""
        for span in msgspec.msgpack.decode(self.batch.spans, type=list[Span]):
            if position < len(span.rows):
                return span, span.first + position
            position -= len(span.rows)
        return None

    def _send(self, report: Report, large: bytes | None) -> None:
        report.batch = self.batch.id
        report.kept -= self._skipped
        self._report(report, large)

    def _collect(self, slot: SlotProcess, final: bool) -> Report:
        done, end = slot.buffer.progress()
        outcomes = slot.buffer.memory[self._reported_end : end]
        report = Report(self.batch.id, done - self._reported, outcomes, self._kept, final, time=time.time())
        report.log, report.outputs, self._outputs = str(slot.log), self._outputs, []
        report.holds_results = bool(self.values.results)
        self._reported, self._reported_end = done, end
        return report
