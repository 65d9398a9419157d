"""Tells history what the calls of each batch took."""

import time
from typing import Any

from teamster.history.targets import Subject
from teamster.protocol.messages import Report
from teamster.scheduler.outcomes import is_failure
from teamster.scheduler.workers import RunningBatch

_Calls = list[tuple[Subject, int]]


class UsageRecorder:
    """Owns the calls that end before their batch does, whose last report has the figures. On the scheduler's thread."""

    def __init__(self) -> None:
        self._earlier: dict[int, tuple[_Calls, float]] = {}
        """By batch: those calls, and about how long each took."""

    def batch_reported(self, batch: RunningBatch, report: Report, values: list[Any]) -> None:
        """Call it before the outcomes are taken off the batch."""
        if not (batch.chunks and batch.chunks[0].subject and batch.queue):
            return
        calls = _succeeded(batch, values)
        if not report.final:
            if calls:  # the call that still runs is often much longer than these
                at_most = (time.monotonic() - batch.started) / len(values)
                self._earlier[batch.number] = calls, min(at_most, batch.queue.timing.recent or at_most)
            return
        earlier, each = self._earlier.pop(batch.number, ([], 0.0))
        if report.death:
            return
        before = batch.done + batch.failed
        each = min(each, report.seconds / max(before + len(values), 1))
        busy = report.cpu_seconds / report.seconds if report.seconds else 0.0
        for ended, seconds in ((earlier, each), (calls, (report.seconds - before * each) / max(len(values), 1))):
            for (history, input_size, branch), count in ended:
                history.record(input_size, branch, seconds, report.peak_memory, busy, count)

    def forget(self, batch: RunningBatch) -> None:
        self._earlier.pop(batch.number, None)


def _succeeded(batch: RunningBatch, values: list[Any]) -> _Calls:
    calls, position = [], 0
    for chunk in batch.chunks:
        if position >= len(values):
            break
        # One that went on from a checkpoint did only a part of its work here.
        if chunk.subject and chunk.progress is None and not is_failure(values[position]):
            calls.append((chunk.subject, min(len(chunk.rows), len(values) - position)))
        position += len(chunk.rows)
    return calls
