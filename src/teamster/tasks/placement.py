"""Which calls a worker takes next, and how many. These functions change nothing."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from teamster.tasks.crews import Worker
from teamster.tasks.ready import Line
from teamster.worker.messages import Share

SLICE = 0.1
"""A batch is sized to take about so long, which makes Dask's cost for it a few per cent."""
SLICE_PER_LANE = 0.005
"""With very many slots, batches grow so that the driver sees no more than 200 a second."""
SMALLEST_SLICE = 0.01
PATIENCE = 2.5
"""A batch that takes so many slices hands back its unstarted calls."""
LARGEST_BATCH = 100_000
LOOKAHEAD = 100
"""How many lines a worker considers before it waits for more room."""


class Choice(NamedTuple):
    line: Line | None
    """What to start now."""
    held_for: Line | None
    """The earlier line that the worker is making room for."""


def choose(worker: Worker, lines: Iterable[Line], holders: dict[Line, int], now: float) -> Choice:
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


def _is_harmless(worker: Worker, line: Line, held_for: Line, now: float) -> bool:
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


def _time_to_go(line: Line | None, elapsed: float) -> float:
    """What has run for long will likely run for a while yet."""
    expected = (line.route.task.duration or line.timing.mean or 0.0) if line else 0.0
    return max(expected - elapsed, elapsed / 2) if expected > elapsed or elapsed > 1 else 0.0


def gang_shares(worker: Worker, line: Line) -> list[tuple[Worker, int, Share]] | None:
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


def _in_node_order(worker: Worker) -> tuple[int, str]:
    return len(worker.node), worker.node  # c9 before c10


def time_slice(lanes: int) -> float:
    return max(SLICE, SLICE_PER_LANE * lanes)


def batch_size(line: Line, lanes: int) -> int:
    """As many calls as fill a time slice, but no more than this slot's part of those that wait."""
    task, timing = line.route.task, line.timing
    if timing.recent is None or task.timeout or task.needs_new_process or task.dedicated or task.duration:
        return 1
    fair = max(math.ceil(line.waiting / max(lanes, 1)), SMALLEST_SLICE / timing.recent)
    return max(int(min(time_slice(lanes) / timing.recent, fair, timing.batch_limit or LARGEST_BATCH)), 1)
