"""Which calls a worker takes next, and how many. These functions change nothing."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from teamster.protocol.messages import LARGEST_BATCH, Share, Timeouts
from teamster.scheduler.queue import TaskQueue
from teamster.scheduler.workers import RunningBatch, WorkerState

SLICE = 0.1
"""A batch is sized to take about so long."""
LONG_SLICE = 1.0
"""While much waits, up to so long, since a slot idles for some 10 ms between two batches."""
SLICES_AHEAD = 2
"""A longer slice is no more than one in so many of what waits for each slot."""
SLICE_PER_SLOT = 0.005
"""With very many slots, batches grow so that the driver sees no more than 200 a second."""
SMALLEST_SLICE = 0.01
OVERRUN = 1.5
"""In short slices: how long a batch may outlast its own, and the least time in which a call must finish."""
LEAST_FILL = 0.8
"""A larger job is wasted on tasks if they use less than this part of what they would use of their own."""

Holders = Mapping[TaskQueue, Collection[WorkerState]]
"""The workers that are making room for each queue."""


class Choice(NamedTuple):
    queue: TaskQueue | None
    """What to start now."""
    held_for: TaskQueue | None
    """The earlier queue that the worker is making room for."""


class RankGroup(NamedTuple):
    """The ranks of a gang that one worker has, and what they take together."""

    worker: WorkerState
    ranks: int
    share: Share


def choose(
    worker: WorkerState,
    queues: Iterable[TaskQueue],
    holders: Holders,
    now: float,
    held_for: TaskQueue | None = None,
) -> Choice:
    """The first queue that fits. `held_for` continues an earlier search."""
    for queue in queues:
        if not worker.connected.has_time_for(queue, now) or (queue.can_wait and _is_wasteful(worker, queue, now)):
            continue
        if queue.route.task.ranks:
            fits = place_ranks(worker, queue) is not None
        else:
            fits = worker.capacity.has_room(worker.share_for(queue.route.task))
        if fits:
            if held_for is None or _is_harmless(worker, queue, held_for, now):
                return Choice(queue, held_for)
        elif held_for is None and _should_make_room(worker, queue, holders):
            held_for = queue
    return Choice(None, held_for)


def _is_wasteful(worker: WorkerState, queue: TaskQueue, now: float) -> bool:
    """Whether a job that was fitted to larger tasks would stay for these, and be partly empty."""
    shape, task = worker.granted, queue.route.task
    if worker.shape in queue.route.shapes:
        return False
    if any((queue.expected or 0.0) <= _time_to_go(batch, now) for batch in worker.batches.values()):
        return False
    together = min(shape.tasks_at_once(task), queue.waiting + len(worker.batches))
    fitted = queue.route.shapes[0]
    if task.gpus:
        return together / shape.gpus.number < LEAST_FILL / fitted.gpus.number
    return together / (shape.cores * shape.nodes) < LEAST_FILL / (fitted.cores * fitted.nodes)


def _should_make_room(worker: WorkerState, queue: TaskQueue, holders: Holders) -> bool:
    """Whether calls that do not fit now would fit once the worker's tasks have ended, and need this worker."""
    if queue.route.task.ranks:  # a gang needs room on several workers at one time
        return worker.connected.is_complete and any(map(_is_working, worker.connected.workers))
    other_holders = len(holders.get(queue, ()))
    if worker.held_for is queue:
        other_holders -= 1
    if other_holders >= queue.waiting or not _is_working(worker):
        return False
    return worker.capacity.could_hold(worker.share_for(queue.route.task))


def _is_working(worker: WorkerState) -> bool:
    return bool(worker.batches or worker.capacity.plain_reservations)


def _is_harmless(worker: WorkerState, queue: TaskQueue, held_for: TaskQueue, now: float) -> bool:
    """Whether a later call can run without delaying the one that the worker is making room for."""
    task = queue.route.task
    small, large = worker.share_for(task), worker.share_for(held_for.route.task)
    # The large one may wait only for a GPU or a tag, with cores and memory to spare.
    both = Share(small.cores + large.cores, (small.memory or 0) + (large.memory or 0), 0)
    if not (small.gpus or small.tags or held_for.route.task.ranks) and worker.capacity.has_room(both):
        return True
    expected = queue.expected
    return expected is not None and any(expected <= _time_to_go(batch, now) for batch in worker.batches.values())


def _time_to_go(batch: RunningBatch, now: float) -> float:
    """What has run for long will likely run for a while yet."""
    elapsed, expected = now - batch.started, (batch.queue and batch.queue.expected) or 0.0
    if expected > elapsed or elapsed > 1:
        return max(expected - elapsed, elapsed / 2)
    return 0.0


def place_ranks(worker: WorkerState, queue: TaskQueue) -> list[RankGroup] | None:
    """How a gang's ranks would be spread over the workers of this one's job. None unless there is room for all."""
    connected, task = worker.connected, queue.route.task
    if not connected.is_complete or not task.ranks:
        return None
    shape = worker.shape
    most = math.ceil(task.ranks / len(connected.workers))
    if not shape.dedicated:  # as few nodes as hold it
        most = max(most, shape.tasks_at_once(task) // shape.workers)
    groups, left = [], task.ranks
    for member in sorted(connected.workers, key=lambda each: (each.capacity.reservations, _node_order(each))):
        if count := min(most, left):
            one = member.share_for(task)
            memory = one.memory and min(one.memory * count, shape.worker_memory or one.memory * count)
            tags = tuple((tag, min(amount * count, dict(shape.tags)[tag])) for tag, amount in one.tags)
            gpus = min(one.gpus * count, shape.worker_gpus)
            share = Share(min(task.cores * count, shape.worker_cores), memory, gpus, tags)
            if member.capacity.has_room(share):
                left -= count
                groups.append(RankGroup(member, count, share))
    if left:
        return None
    # srun fills nodes in this order too, so that an MPI program's ranks land where room is held for them.
    return sorted(groups, key=lambda group: (-group.ranks, _node_order(group.worker)))


def _node_order(worker: WorkerState) -> tuple[int, str]:
    return len(worker.node), worker.node  # c9 before c10


def _short_slice(slots: int) -> float:
    return max(SLICE, SLICE_PER_SLOT * slots)


def _time_slice(queue: TaskQueue, slots: int) -> float:
    backlog = queue.waiting * (queue.timing.recent or 0.0) / max(slots, 1)
    return max(_short_slice(slots), min(backlog / SLICES_AHEAD, LONG_SLICE))


def timeouts(queue: TaskQueue, slots: int) -> Timeouts:
    """For the queue's next batch. `slots` is how many of its calls the connected workers could run at once."""
    overrun = OVERRUN * _short_slice(slots)
    return Timeouts(_time_slice(queue, slots) + overrun, max(overrun, 3 * (queue.timing.recent or 0.0)))


def batch_size(queue: TaskQueue, slots: int) -> int:
    """As many calls as fill a time slice, but no more than this slot's part of those that wait."""
    task, timing = queue.route.task, queue.timing
    if timing.recent is None or task.timeout or task.needs_new_process or task.dedicated or task.stated_duration:
        return 1
    fair = max(math.ceil(queue.waiting / max(slots, 1)), SMALLEST_SLICE / timing.recent)
    return max(int(min(_time_slice(queue, slots) / timing.recent, fair, timing.batch_limit or LARGEST_BATCH)), 1)
