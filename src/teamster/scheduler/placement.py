"""Which calls a worker takes next, and how many. These functions change nothing."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from teamster.protocol.messages import Share, Timeouts
from teamster.scheduler.queue import TaskQueue
from teamster.scheduler.workers import WorkerState

SLICE = 0.1
"""A batch is sized to take about so long."""
LONG_SLICE = 1.0
"""While much waits, up to so long, since a slot idles for some 10 ms between two batches."""
SLICES_AHEAD = 2
"""A longer slice is no more than one in so many of what waits for each slot."""
SLICE_PER_LANE = 0.005
"""With very many slots, batches grow so that the driver sees no more than 200 a second."""
SMALLEST_SLICE = 0.01
OVERRUN = 1.5
"""In short slices: how long a batch may outlast its own, and the least time in which a call must finish."""
LARGEST_BATCH = 100_000
LOOKAHEAD = 100
"""How many lines a worker considers before it waits for more room."""


class Choice(NamedTuple):
    line: TaskQueue | None
    """What to start now."""
    held_for: TaskQueue | None
    """The earlier line that the worker is making room for."""


def choose(worker: WorkerState, lines: Iterable[TaskQueue], holders: dict[TaskQueue, int], now: float) -> Choice:
    """The first line that fits. `holders` counts the workers that are making room for each line."""
    held_for = None
    for line in islice(lines, LOOKAHEAD):
        if not worker.crew.has_time_for(line, now):
            continue
        if line.route.task.ranks:
            fits, could_fit = gang_shares(worker, line) is not None, worker.crew.is_complete
        else:
            share = worker.share_for(line.route.task)
            fits = worker.has_room(share)
            could_fit = fits or worker.could_hold(share)
        if fits and (held_for is None or _is_harmless(worker, line, held_for, now)):
            return Choice(line, held_for)
        others = holders.get(line, 0) - (worker.held_for is line)
        if not fits and could_fit and held_for is None:
            if line.route.task.ranks:  # it needs room on several workers at one time
                held_for = line if any(member.batches for member in worker.crew.workers) else None
            elif others < line.waiting and worker.batches:
                held_for = line
    return Choice(None, held_for)


def _is_harmless(worker: WorkerState, line: TaskQueue, held_for: TaskQueue, now: float) -> bool:
    """Whether a later call can run without delaying the one that the worker is making room for."""
    task, large = line.route.task, worker.share_for(held_for.route.task)
    small = worker.share_for(task)
    # It may wait only for a GPU or a tag, with cores and memory to spare.
    needs = Share(small.cores + large.cores, (small.memory or 0) + (large.memory or 0), 0)
    if not (small.gpus or small.tags or held_for.route.task.ranks) and worker.has_room(needs):
        return True
    expected = task.duration or line.timing.mean
    return expected is not None and any(
        expected <= _time_to_go(run.line, now - run.started) for run in worker.batches.values()
    )


def _time_to_go(line: TaskQueue | None, elapsed: float) -> float:
    """What has run for long will likely run for a while yet."""
    expected = (line.route.task.duration or line.timing.mean or 0.0) if line else 0.0
    return max(expected - elapsed, elapsed / 2) if expected > elapsed or elapsed > 1 else 0.0


def gang_shares(worker: WorkerState, line: TaskQueue) -> list[tuple[WorkerState, int, Share]] | None:
    """For each worker of this one's job, how many ranks it would have and their share. None unless all are free."""
    crew, task = worker.crew, line.route.task
    if not crew.is_complete or not task.ranks:
        return None
    shape = crew.job.shape
    most = math.ceil(task.ranks / len(crew.workers))
    if not shape.dedicated:  # as few nodes as hold it
        most = max(most, shape.tasks_at_once(task) // shape.workers)
    places, left = [], task.ranks
    for member in sorted(crew.workers, key=lambda member: (member.holds, _in_node_order(member))):
        if count := min(most, left):
            one = member.share_for(task)
            memory = one.memory and min(one.memory * count, shape.worker_memory or one.memory * count)
            tags = tuple((tag, min(amount * count, dict(shape.tags)[tag])) for tag, amount in one.tags)
            gpus = min(one.gpus * count, shape.worker_gpus)
            share = Share(min(task.cores * count, shape.worker_cores), memory, gpus, tags)
            if member.has_room(share):
                left -= count
                places.append((member, count, share))
    # srun fills nodes in this order too, so that an MPI program's ranks land on the places held for them.
    return None if left else sorted(places, key=lambda place: (-place[1], _in_node_order(place[0])))


def _in_node_order(worker: WorkerState) -> tuple[int, str]:
    return len(worker.node), worker.node  # c9 before c10


def _short_slice(lanes: int) -> float:
    return max(SLICE, SLICE_PER_LANE * lanes)


def _time_slice(line: TaskQueue, lanes: int) -> float:
    backlog = line.waiting * (line.timing.recent or 0.0) / max(lanes, 1)
    return max(_short_slice(lanes), min(backlog / SLICES_AHEAD, LONG_SLICE))


def patience(line: TaskQueue, lanes: int) -> Timeouts:
    """For the line's next batch."""
    overrun = OVERRUN * _short_slice(lanes)
    return Timeouts(_time_slice(line, lanes) + overrun, max(overrun, 3 * (line.timing.recent or 0.0)))


def batch_size(line: TaskQueue, lanes: int) -> int:
    """As many calls as fill a time slice, but no more than this slot's part of those that wait."""
    task, timing = line.route.task, line.timing
    if timing.recent is None or task.timeout or task.needs_new_process or task.dedicated or task.duration:
        return 1
    fair = max(math.ceil(line.waiting / max(lanes, 1)), SMALLEST_SLICE / timing.recent)
    return max(int(min(_time_slice(line, lanes) / timing.recent, fair, timing.batch_limit or LARGEST_BATCH)), 1)
