"""What a worker reports of a batch, passed on to whoever waits for it."""

import itertools
from bisect import bisect_right
from contextlib import suppress
from typing import Any

from msgspec.msgpack import Ext

from teamster.journal.events import Output, OutputWritten
from teamster.protocol.messages import Echo, Report
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.workers import RunningBatch
from teamster.values import wire


def values_in(report: Report, large: bytes | None) -> tuple[list[Any], bool]:
    """The outcomes, and whether none of them is an exception."""
    values = wire.decode_outcomes(report.count, report.outcomes)
    plain = Ext not in map(type, values)
    if not plain:
        values = [wire.open_outcome(v.code, memoryview(v.data)) if type(v) is Ext else v for v in values]
    if large is not None:
        values.append(wire.open_outcome(large[-1], memoryview(large)[:-1]))
    return values, (plain and large is None) or wire.Raised not in map(type, values)


def settle(run: RunningBatch, values: list[Any], plain: bool) -> list[TaskChunk]:
    """Give outcomes to their sinks. Returns the calls that raised and have retries left."""
    retries, position = [], 0
    while position < len(values):
        count = min(len(run.works[0].rows), len(values) - position)
        if not plain:
            stretch = values[position : position + count]
            count = next((max(n, 1) for n, value in enumerate(stretch) if type(value) is wire.Raised), count)
        work = run.works[0].split(count)
        if work is run.works[0]:
            run.works.popleft()
        if plain or type(values[position]) is not wire.Raised:
            run.done += count
            work.sink._deliver(work, values[position : position + count])
        else:
            run.failed += 1
            if work.failures < work.task.retries and not run.formation:
                work.failures, work.attempt = work.failures + 1, work.attempt + 1
                retries.append(work)
            else:
                work.sink._fail(work, values[position].error)
        position += count
    return retries


def take_back(run: RunningBatch, count: int) -> list[TaskChunk]:
    """Take the last `count` calls off a batch."""
    run.calls -= count
    if run.worker.crew.tasks_left is not None:
        run.worker.crew.tasks_left += count
    works = []
    while count:
        work = run.works.pop()
        if len(work.rows) > count:
            run.works.append(work.split(len(work.rows) - count))
        works.append(work)
        count -= len(work.rows)
    return works[::-1]


def outputs_of(run: RunningBatch, report: Report) -> OutputWritten:
    starts = list(itertools.accumulate((len(work.rows) for work in run.works), initial=run.done + run.failed))
    labels = [work.label for work in run.works] or [run.label]
    outputs = [
        Output(labels[min(max(bisect_right(starts, position) - 1, 0), len(labels) - 1)], report.log, start, end)
        for position, start, end in report.outputs
    ]
    return OutputWritten(batch=run.number, outputs=outputs)


def echo(run: RunningBatch, said: Echo) -> None:
    mark = f"rank {run.rank}" if run.formation else run.label if run.calls == 1 else run.line and run.line.group
    with suppress(OSError, ValueError):  # a closed pipe must not end the run; the log has the lines
        print("".join(f"[{mark}] {line}\n" for line in said.text.split("\n")), end="", flush=True)
