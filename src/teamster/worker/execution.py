"""One batch on its way through a slot."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable

import msgspec

from teamster.model.units import format_time
from teamster.protocol.messages import Batch, Began, CallInfo, Death, Finished, Report, Span, Wrote, encode
from teamster.worker import result_buffer
from teamster.worker.memory import ProcessTree
from teamster.worker.slot_process import SlotProcess

Reporter = Callable[[Report, bytes | None], None]
"""Takes a report, and the large outcome that follows its others if there is one."""

# After this long, a slot that has not seen the stop flag has published the progress that it made before.
_SETTLE = 0.002


class Execution:
    def __init__(self, batch: Batch, report: Reporter) -> None:
        self.batch = batch
        self.slot: SlotProcess | None = None
        self.family: ProcessTree | None = None
        self.used = self.peak = 0
        self.inherited = 0
        """The memory that earlier tasks had left in its slot."""
        self.sentence: Death | None = None
        """Why the supervisor ends the current call, if it does."""
        self._report = report
        self._kept = batch.calls
        self._reported, self._reported_end = 0, result_buffer.FIRST_OUTCOME
        self._outputs: list[tuple[int, int, int | None]] = []
        self._skipped = 0
        """Positions in reports and orders count from here."""
        self._over = False
        self._timers: list[asyncio.TimerHandle] = []
        self._errands: set[asyncio.Task[None]] = set()

    async def run(
        self,
        slot: SlotProcess,
        explain: Callable[["Execution", int], Death],
        release: Callable[[bool], Awaitable[None]],
    ) -> None:
        """Run the batch to its last report. Just before that, `release` is told if the slot can take another."""
        loop = asyncio.get_running_loop()
        self.slot, self.family = slot, ProcessTree(slot.process.pid)
        self.inherited = self.family.memory() if slot.has_served and not self.batch.rank else 0
        slot.has_served = True
        self.family.forget_peak()
        self.family.offer_to_kernel(first=False)
        slot.board.reset(slot.log_end())
        started = time.monotonic()
        slot.send(encode(self.batch))
        self._watch(slot, loop.time() + self.batch.patience.in_all, finished=None)
        while not isinstance(message := await slot.receive(), Finished | None):
            if isinstance(message, Wrote):
                self._outputs.append((message.position, message.start, message.end))
            elif isinstance(message, Began) and self.batch.timeout:
                overdue = Death("timeout", f"it was still running after {format_time(self.batch.timeout)}")
                self._timers.append(loop.call_later(self.batch.timeout, self.kill, overdue))
        for timer in self._timers:
            timer.cancel()
        large = await slot.receive_frame() if message and message.large else None
        if message and message.large and large is None:
            message = None
        death = await self._death(slot, message, explain)

        self._over = True
        report = self._harvest(slot, final=True)
        report.kept = self._reported + (large is not None)
        if death and self._reported < self._kept:
            report.kept += 1
            written_from = slot.board.cells[result_buffer.OUTPUT_START]
            report.death = msgspec.structs.replace(death, log=death.log or slot.log_tail(written_from))
            report.outputs.append((self._reported, written_from, slot.log_end()))
        report.seconds = message.seconds if message else time.monotonic() - started
        report.cpu_seconds = message.cpu_seconds if message else 0.0
        report.peak_memory = max(self.peak, self.family.peak())
        report.crowded = large is not None
        await release(death is None and self.sentence is None)
        self._send(report, large)

    async def _death(
        self, slot: SlotProcess, last_word: Finished | None, explain: Callable[["Execution", int], Death]
    ) -> Death | None:
        if last_word:
            evidence = "it raised MemoryError under the job's limit on address space"
            return Death("memory", evidence, last_word.refused_memory) if last_word.refused_memory else None
        await asyncio.wait([slot.gone], timeout=5)
        slot.signal(signal.SIGKILL)  # a task may have closed the channel and gone on
        status = await slot.gone
        if status == -signal.SIGTERM and not self.sentence:
            await asyncio.sleep(0.2)  # a signal to the whole job may reach the slot first
        return self.sentence or explain(self, status)

    def give_up(self, death: Death | None) -> None:
        """End a batch that never reached a slot. A death is laid on its first call."""
        self._over = True
        self._report(Report(self.batch.id, 0, b"", kept=int(bool(death)), final=True, death=death), None)

    def _watch(self, slot: SlotProcess, deadline: float, finished: int | None) -> None:
        """Check in at the deadline, or sooner if no more calls have finished than at the last look."""
        loop, done = asyncio.get_running_loop(), slot.board.progress()[0]
        if done != finished and (left := deadline - loop.time()) > 0:
            pause = min(left, self.batch.patience.stalled)
            self._timers.append(loop.call_later(pause, self._watch, slot, deadline, done))
            return
        errand = asyncio.create_task(self.check_in())
        self._errands.add(errand)
        errand.add_done_callback(self._errands.discard)

    async def check_in(self) -> None:
        """Pass on what has finished, and hand back all that comes after the current call."""
        if self.slot is None or self._over:
            return
        self.slot.board.cells[result_buffer.STOP] = 1
        await asyncio.sleep(_SETTLE)
        if not self._over:
            report = self._harvest(self.slot, final=False)
            report.kept = self._kept = min(self._kept, self._reported + 1)
            if self._reported < self._kept:
                report.outputs.append((self._reported, self.slot.board.cells[result_buffer.OUTPUT_START], None))
            self._send(report, None)

    async def abort(self, position: int) -> None:
        aborted = Death("cancelled", "it was aborted")
        if self.slot is None:
            self.sentence = aborted
            return
        await self.check_in()
        if self._reported == position + self._skipped:
            self.kill(aborted)

    def kill(self, death: Death, number: int = signal.SIGKILL) -> None:
        if self._over:
            return
        self.sentence = self.sentence or death
        if self.slot:
            self.slot.board.cells[result_buffer.STOP] = self.slot.board.cells[result_buffer.INTERRUPTED] = 1
            self.slot.signal(number)

    def cut_down(self) -> CallInfo | None:
        """Become a batch of just the call that a check-in has left running, and return it."""
        position = self._reported
        if self.slot and not self._over and position < self._kept:
            for span in msgspec.msgpack.decode(self.batch.spans, type=list[Span]):
                if (position := position - len(span.rows)) < 0:
                    self._skipped = self._reported
                    return span.info
        return None

    def _send(self, report: Report, large: bytes | None) -> None:
        report.batch = self.batch.id
        report.kept -= self._skipped
        self._report(report, large)

    def _harvest(self, slot: SlotProcess, final: bool) -> Report:
        done, end = slot.board.progress()
        outcomes = slot.board.memory[self._reported_end : end]
        report = Report(self.batch.id, done - self._reported, outcomes, self._kept, final, time=time.time())
        report.log, report.outputs, self._outputs = str(slot.log), self._outputs, []
        self._reported, self._reported_end = done, end
        return report
