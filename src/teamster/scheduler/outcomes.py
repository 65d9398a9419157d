"""What a worker reports of a batch, passed on to whoever waits for it."""

import itertools
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from msgspec.msgpack import Ext

from teamster.journal.events import Output, OutputWritten
from teamster.protocol.messages import Echo, Report
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.echo import PRINTER
from teamster.scheduler.unopened import Unopened, from_wire
from teamster.scheduler.workers import RunningBatch
from teamster.values import wire


def values_in(report: Report, large: bytes | None) -> tuple[list[Any], bool]:
    """The outcomes, as `ResultHandler.deliver` takes them, and whether any of them is an exception."""
    values = wire.decode_outcomes(report.count, report.outcomes)
    any_failed = False
    if type(values) is not wire.Atoms:
        for position, value in enumerate(values):
            if type(value) is Ext and value.code == wire.FAILED:
                values[position], any_failed = from_wire(value.code, memoryview(value.data)), True
    if large is not None:
        values = [*values, from_wire(large[-1], memoryview(large)[:-1])]
        any_failed = any_failed or is_failure(values[-1])
    return values, any_failed


def is_failure(value: object) -> bool:
    return type(value) is Unopened and value.is_failure


def settle(
    batch: RunningBatch, values: list[Any], any_failed: bool, retries_free: Callable[[TaskChunk, RunningBatch], bool]
) -> list[TaskChunk]:
    """Give outcomes to their handlers. Returns the calls that raised and are to be retried.

    `retries_free` may prepare a call for an attempt that does not count against its `retries`.
    """
    if values and batch.rank is None and (outputs := batch.chunks[0].outputs):
        # A call that ends with its range still open wrote nothing. What follows in the log is another call's.
        batch.chunks[0].outputs = {start: end for start, end in outputs.items() if end is not None}
    retries, position = [], 0
    while position < len(values):
        if any_failed and is_failure(values[position]):
            chunk = _take_first(batch, 1)
            batch.failed += 1
            if batch.rank is None and retries_free(chunk, batch):
                retries.append(chunk)
            elif chunk.has_retry_left and batch.rank is None:  # a gang retries all its ranks together
                chunk.use_retry()
                retries.append(chunk)
            else:
                chunk.handler.fail(chunk, values[position])
            position += 1
            continue
        if len(batch.chunks[0].rows) == 1:  # as from `submit`, so there may be very many
            chunk = batch.chunks.popleft()
            batch.done += 1
            chunk.handler.deliver(chunk, [values[position]])
            position += 1
            continue
        end = min(position + len(batch.chunks[0].rows), len(values))
        if any_failed:
            end = next((index for index in range(position, end) if is_failure(values[index])), end)
        chunk = _take_first(batch, end - position)
        batch.done += end - position
        chunk.handler.deliver(chunk, type(values)(values[position:end]))
        position = end
    return retries


def _take_first(batch: RunningBatch, count: int) -> TaskChunk:
    chunk = batch.chunks[0].split(count)
    if chunk is batch.chunks[0]:
        batch.chunks.popleft()
    return chunk


def take_back(batch: RunningBatch, count: int) -> list[TaskChunk]:
    """Take the last `count` calls off a batch."""
    batch.calls -= count
    if batch.worker.connected.tasks_left is not None:
        batch.worker.connected.tasks_left += count
    chunks = []
    while count:
        chunk = batch.chunks.pop()
        if len(chunk.rows) > count:
            batch.chunks.append(chunk.split(len(chunk.rows) - count))
        chunks.append(chunk)
        count -= len(chunk.rows)
    return chunks[::-1]


def learn_timing(batch: RunningBatch, report: Report) -> bool:
    """Note how long the calls of a batch that has ended took. True if they were the first of their kind."""
    if not (batch.queue and (batch.done or batch.failed) and report.time) or report.death:
        return False
    timing, finished = batch.queue.timing, batch.done + batch.failed
    were_first = timing.mean is None
    timing.add(finished, report.seconds)
    if report.crowded:
        timing.batch_limit = 2 * finished
    elif timing.batch_limit:
        timing.batch_limit *= 2
    return were_first


def doubt_timing(batch: RunningBatch) -> None:
    """A batch of several targets has overrun. More of them may be slow, so they go singly until one has ended."""
    if batch.queue and batch.parts:
        batch.queue.timing.recent = None


def outputs_of(batch: RunningBatch, report: Report) -> OutputWritten:
    """For the journal. Each call is told too, for the `output` of its future."""
    starts = list(itertools.accumulate((len(chunk.rows) for chunk in batch.chunks), initial=batch.done + batch.failed))
    labels = [chunk.label for chunk in batch.chunks] or [batch.label]
    outputs = []
    for position, start, end in report.outputs:
        index = min(max(bisect_right(starts, position) - 1, 0), len(labels) - 1)
        outputs.append(Output(labels[index], report.log, start, end))
        if starts[0] <= position < starts[-1]:
            chunk = batch.chunks[index]
            if chunk.outputs is None:
                chunk.outputs = {}
            chunk.outputs[report.log, start] = end
    return OutputWritten(batch=batch.number, outputs=outputs)


def echo(batch: RunningBatch, message: Echo) -> None:
    if batch.rank is not None:
        prefix = f"rank {batch.rank}"
    elif batch.calls > 1 and batch.queue:
        prefix = batch.queue.group
    else:
        prefix = batch.label
    PRINTER.show(prefix, message.text, message.is_unfinished)
