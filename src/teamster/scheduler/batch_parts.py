"""A batch with the calls of several targets is in the journal as a batch for each target, one after another."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from teamster.journal.events import BatchEnded, BatchStarted, Event, Output, OutputWritten
from teamster.protocol.messages import Report
from teamster.scheduler.chunks import TaskChunk


@dataclass(slots=True)
class _Part:
    """Consecutive calls of one target."""

    group: str
    labels: list[str]
    attempt: int
    number: int = 0
    done: int = 0
    failed: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


class BatchParts:
    """Owns which target of a batch the journal has as running. It runs on the scheduler's thread.

    A slot measures only the whole batch. Its time is shared out evenly, except that a call which outlasts a check-in
    gets all that the others were not expected to take. Those that end with the batch get its peak of memory.
    """

    def __init__(self, whole: BatchStarted, chunks: Sequence[TaskChunk], numbers: Iterator[int]) -> None:
        """Each chunk is one call."""
        self._whole, self._numbers = whole, numbers
        self._parts: deque[_Part] = deque()
        for group, alike in groupby(chunks, key=lambda chunk: chunk.info.group):
            calls = list(alike)
            self._parts.append(_Part(group, [call.label for call in calls], calls[0].attempt))
        self._parts[0].number = whole.batch
        self._finished = 0
        self._time = whole.time
        self._seconds_shared = self._cpu_seconds_shared = 0.0

    def start(self) -> BatchStarted:
        """Of the part whose turn it is."""
        part = self._parts[0]
        calls = len(part.labels)
        label, labels = (part.labels[0], []) if calls == 1 else (None, part.labels)
        own = {"group": part.group, "calls": calls, "label": label, "labels": labels, "attempt": part.attempt}
        return replace(self._whole, batch=part.number, time=self._time, **own)

    def advance(self, report: Report, failed: list[bool], outputs: list[Output], expected: float) -> list[Event]:
        """The events that a report calls for. The last part that was begun stays open until `end`.

        `failed` has an entry for each of its outcomes, and such calls are `expected` to take so many seconds.
        """
        by_label = defaultdict(list)
        for output in outputs:
            by_label[output.label].append(output)
        calls = max(report.kept - self._finished, 1)
        step = max(time.time() - self._time, 0.0) / calls
        if report.final:
            seconds = max(report.seconds - self._seconds_shared, 0.0) / calls
            cpu_seconds = max(report.cpu_seconds - self._cpu_seconds_shared, 0.0) / calls
        else:
            step = seconds = cpu_seconds = min(step, expected)

        events: list[Event] = []
        for has_failed in failed:
            part = self._parts[0]
            part.failed += has_failed
            part.done += not has_failed
            part.seconds += seconds
            part.cpu_seconds += cpu_seconds
            self._time += step
            self._finished += 1
            if part.done + part.failed == len(part.labels) and self._finished < report.kept:
                self._seconds_shared += part.seconds
                self._cpu_seconds_shared += part.cpu_seconds
                events += [*self._written(by_label), self._ended(report)]
                self._parts.popleft()
                self._parts[0].number = next(self._numbers)
                events.append(self.start())
        return events + self._written(by_label)

    def end(self, report: Report) -> BatchEnded:
        """Of the last part that was begun. The others were handed back."""
        part, self._time = self._parts[0], time.time()
        part.seconds = max(report.seconds - self._seconds_shared, 0.0)
        part.cpu_seconds = max(report.cpu_seconds - self._cpu_seconds_shared, 0.0)
        return self._ended(report)

    def _written(self, by_label: dict[str, list[Output]]) -> list[Event]:
        part = self._parts[0]
        outputs = [output for label in part.labels for output in by_label.get(label, ())]
        return [OutputWritten(batch=part.number, outputs=outputs, time=self._time)] if outputs else []

    def _ended(self, report: Report) -> BatchEnded:
        part = self._parts[0]
        return BatchEnded(
            batch=part.number,
            done=part.done,
            failed=part.failed,
            seconds=part.seconds,
            cpu_seconds=part.cpu_seconds,
            peak_memory=report.peak_memory,
            time=self._time,
        )
