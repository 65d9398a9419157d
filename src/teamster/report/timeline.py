"""Jobs and tasks over time, as shapes whose number is bounded however many tasks there were."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from teamster.display.waits import size_words
from teamster.journal.events import PLAIN_GROUP
from teamster.journal.state import BatchRecord, JobRecord, RunState
from teamster.model.units import counted, format_time
from teamster.report.usage import held_for

WIDTH = 1000
"""Shapes are drawn in a box that is so wide and as high as their cores, and then stretched."""
MAX_JOB_ROWS = 16
MAX_POOLS = 12
MAX_TASK_SHAPES = 1500
"""In a pool with more batches, each job shows how many of its cores were busy in place of its tasks."""
_BINS = 500
_TICK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400]

Interval = tuple[float, float, float]
"""From when to when, and how many cores."""


@dataclass
class Bar:
    style: str
    path: str
    title: str = ""


@dataclass
class Row:
    label: str
    note: str
    cores: float
    shapes: list[Bar] = field(default_factory=list)


@dataclass
class PoolRows:
    name: str
    together: Row | None
    jobs: list[Row]
    left_out: int


class Timeline:
    def __init__(self, run: RunState, began: float, seconds: float, styles: dict[str, str]) -> None:
        """`styles` has the CSS class of each group."""
        self._began, self._seconds, self._until = began, max(seconds, 0.001), began + seconds
        self._styles = styles
        self._batches: defaultdict[str, list[BatchRecord]] = defaultdict(list)
        for batch in run.batches:
            self._batches[batch.start.job].append(batch)
        self._plain: defaultdict[str, list[Interval]] = defaultdict(list)
        for plain in run.plain:
            if plain.end > plain.start:
                self._plain[plain.job].append((plain.start, plain.end, plain.core_seconds / (plain.end - plain.start)))
        pools: defaultdict[str, dict[str, JobRecord]] = defaultdict(dict)
        for token, job in run.jobs.items():
            pools[job.pool][token] = job
        self.pools = [self._pool(name, jobs) for name, jobs in list(pools.items())[:MAX_POOLS]]
        self.pools_left_out = len(pools) - len(self.pools)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each with its place in percent."""
        days = 86400 * (int(self._seconds / 8 / 86400) + 1)
        step = next((step for step in _TICK_STEPS if self._seconds / step <= 9), days)
        return [(100 * at / self._seconds, format_time(at)) for at in range(0, int(self._seconds * 0.97) + 1, step)]

    def _pool(self, name: str, jobs: dict[str, JobRecord]) -> PoolRows:
        started_first = sorted(jobs, key=lambda token: jobs[token].started is None)[:MAX_JOB_ROWS]
        shown = [token for token in jobs if token in started_first]
        one_by_one = sum(len(self._batches[token]) for token in shown) <= MAX_TASK_SHAPES
        rows = [self._job(token, jobs[token], one_by_one) for token in shown]
        return PoolRows(name, self._together(jobs) if len(jobs) > 1 else None, rows, len(jobs) - len(rows))

    def _together(self, jobs: dict[str, JobRecord]) -> Row:
        held = self._binned((job.started, self._end(job), job.cores) for job in jobs.values() if job.started)
        asked = self._binned((job.submitted, self._end(job), job.cores) for job in jobs.values())
        shapes = [Bar("queued", _area(asked), "queued"), Bar("idle", _area(held), "idle")]
        shapes += self._stacked(jobs)
        peak = max(max(asked), 1.0)
        return Row(counted(len(jobs), "job"), f"up to {counted(round(peak), 'core')}", peak, shapes)

    def _job(self, token: str, job: JobRecord, one_by_one: bool) -> Row:
        size = size_words(replace(job.size, seconds=None))
        row = Row(f"job {job.id}", f"{job.nodes} x {size}" if job.nodes > 1 else size, job.cores)
        start, end = job.started or self._end(job), self._end(job)
        waited = f"queued for {format_time(start - job.submitted)}" + ("" if job.started else ", and never started")
        row.shapes.append(Bar("queued", self._box(job.submitted, start, 0, job.cores), f"job {job.id}: {waited}"))
        if job.started:
            ran = f"job {job.id}: ran for {format_time(end - start)}" + (f" ({job.reason})" if job.reason else "")
            row.shapes.append(Bar("idle", self._box(start, end, 0, job.cores), ran))
        if one_by_one and not self._plain[token]:
            row.shapes += self._tasks(job, self._batches[token])
        else:
            row.shapes += self._stacked([token])
        return row

    def _tasks(self, job: JobRecord, batches: list[BatchRecord]) -> list[Bar]:
        """Each batch on the lowest cores that are free."""
        free_at, shapes = [0.0] * job.cores, []
        for batch in batches:
            start, end, cores = self._interval(batch)
            free = (core for core, at in enumerate(free_at) if at <= start)
            taken, path = list(itertools.islice(free, cores)), ""
            for _, neighbours in itertools.groupby(enumerate(taken), lambda pair: pair[1] - pair[0]):
                adjacent = [core for _, core in neighbours]
                free_at[adjacent[0] : adjacent[-1] + 1] = [end] * len(adjacent)
                path += self._box(start, end, adjacent[0], len(adjacent))
            calls = batch.end.done + batch.end.failed if batch.end else batch.start.calls
            name = batch.start.label or batch.start.group + (f", {counted(calls, 'call')}" if calls > 1 else "")
            problem = ""
            if batch.end and batch.end.failed:
                problem = " (failed)"
            elif batch.end and not calls:
                problem = " (died)"
            style = "broken" if problem else self._styles[batch.start.group]
            edge = " apart" if self._x(end) - self._x(start) > 4 else ""
            shapes.append(Bar(style + edge, path, f"{name}: {format_time(end - start)}{problem}"))
        return shapes

    def _stacked(self, tokens: Iterable[str]) -> list[Bar]:
        intervals: defaultdict[str, list[Interval]] = defaultdict(list)
        for token in tokens:
            for batch in self._batches[token]:
                intervals[self._styles[batch.start.group]].append(self._interval(batch))
            if self._plain[token]:
                intervals[self._styles[PLAIN_GROUP]] += self._plain[token]
        shapes, tops = [], [0.0] * _BINS
        for style, own in intervals.items():
            busy = self._binned(own)
            tops = [below + cores for below, cores in zip(tops, busy, strict=True)]
            shapes.append(
                Bar(style, _area([top if cores > 1e-6 else 0.0 for top, cores in zip(tops, busy, strict=True)]))
            )
        return shapes[::-1]  # each is drawn from the floor, so the tallest goes behind

    def _binned(self, intervals: Iterable[Interval]) -> list[float]:
        """The mean number of cores in each stretch of time."""
        steps, scale = [0.0] * (_BINS + 2), _BINS / self._seconds
        for start, end, cores in intervals:
            for moment, change in ((start, cores), (end, -cores)):
                place = min(max((moment - self._began) * scale, 0.0), _BINS)
                whole = int(place)
                steps[whole] += change * (1 - place + whole)
                steps[whole + 1] += change * (place - whole)
        return list(itertools.accumulate(steps[:_BINS]))

    def _interval(self, batch: BatchRecord) -> tuple[float, float, int]:
        return batch.start.time, batch.start.time + held_for(batch, self._until), batch.start.size.cores

    def _end(self, job: JobRecord) -> float:
        return job.ended or self._until

    def _x(self, moment: float) -> float:
        return (moment - self._began) * WIDTH / self._seconds

    def _box(self, start: float, end: float, floor: int, cores: int) -> str:
        width = max(self._x(end) - self._x(start), 0.6)
        return f"M{self._x(start):.1f} {-floor}h{width:.1f}v{-cores}h{-width:.1f}z"


def _area(levels: list[float]) -> str:
    path, bins = "M0 0", 0
    for level, alike in itertools.groupby(round(max(level, 0.0), 2) for level in levels):
        bins += len(list(alike))
        path += f"V{-level or 0:g}H{bins * WIDTH / _BINS:g}"
    return f"{path}V0z"
