"""Tells history what the calls of each batch took."""

import time
from typing import Any

from teamster.protocol.messages import Report
from teamster.scheduler.autosize import Autosizer
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.outcomes import is_failure
from teamster.scheduler.workers import RunningBatch

_Calls = list[tuple[TaskChunk, int]]


class UsageRecorder:
    """Owns the calls that end before their batch does, whose last report has the figures. On the scheduler's thread."""

    def __init__(self, autosizer: Autosizer) -> None:
        self._autosizer = autosizer
        self._earlier: dict[int, tuple[_Calls, float]] = {}
        """By batch: those calls, and about how long each took."""

    def batch_reported(self, batch: RunningBatch, report: Report, values: list[Any]) -> None:
        """Call it before the outcomes are taken off the batch."""
        if not (batch.queue and (batch.number in self._earlier or (batch.chunks and batch.chunks[0].subject))):
            return
        calls = _succeeded(batch, values)
        if not report.final:
            if calls:  # the call that still runs is often much longer than these
                at_most = (time.monotonic() - batch.started) / len(values)
                self._earlier[batch.number] = calls, min(at_most, batch.queue.timing.mean or at_most)
            return
        earlier, each = self._earlier.pop(batch.number, ([], 0.0))
        if report.death:
            return
        before = batch.done + batch.failed
        each = min(each, report.seconds / max(before + len(values), 1))
        busy = max(report.cpu_seconds / report.seconds, 0.0) if report.seconds else 0.0
        rest = max(report.seconds - before * each, 0.0) / max(len(values), 1)
        for ended, seconds in ((earlier, each), (calls, rest)):
            for chunk, count in ended:
                assert chunk.subject
                history, input_size, branch = chunk.subject
                peak, was_missed = report.peak_memory, False
                if chunk.autosized:
                    self._autosizer.note_success(chunk, count)
                    peak = self._autosizer.need_of(chunk, batch, peak)
                    was_missed = chunk.autosized.misses > 0
                history.record(input_size, branch, chunk.resumed_seconds + seconds, peak, busy, count, was_missed)

    def gang_succeeded(self, chunk: TaskChunk, seconds: float) -> None:
        """The programs of `tm.mpi` are not among a slot's processes, so only the time is known."""
        if chunk.subject:
            history, input_size, branch = chunk.subject
            history.record(input_size, branch, chunk.resumed_seconds + seconds)
            if chunk.autosized:
                self._autosizer.note_success(chunk, 1)

    def forget(self, batch: RunningBatch) -> None:
        self._earlier.pop(batch.number, None)


def _succeeded(batch: RunningBatch, values: list[Any]) -> _Calls:
    calls, position = [], 0
    for chunk in batch.chunks:
        if position >= len(values):
            break
        if chunk.subject and not is_failure(values[position]):
            calls.append((chunk, min(len(chunk.rows), len(values) - position)))
        position += len(chunk.rows)
    return calls
