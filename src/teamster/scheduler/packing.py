"""Which jobs the last tasks of a stage should go to, so that the others can leave. These functions change nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from teamster.scheduler.demand import WORTH_A_JOB
from teamster.scheduler.queue import TaskQueue
from teamster.scheduler.workers import ConnectedJob, RunningBatch

SLACK = 0.1
"""A task starts later by at most twice this part of its duration, for the sake of a fuller job."""

_Job = TypeVar("_Job", bound=Hashable)


def passed_over(queues: Iterable[TaskQueue], jobs: Iterable[ConnectedJob], now: float) -> set[ConnectedJob]:
    """The jobs that are to take no task for now. A pool is packed only while all that waits for it is alike."""
    by_pool = defaultdict(list)
    for queue in queues:
        for shape in queue.route.shapes if queue.waiting else ():
            by_pool[shape.pool].append(queue)
    found: set[ConnectedJob] = set()
    for queue, *others in by_pool.values():
        task, (shape, *elsewhere), seconds = queue.route.task, queue.route.shapes, queue.expected or 0.0
        if others or elsewhere or task.ranks or queue.claims or seconds < WORTH_A_JOB or shape.tasks_at_once(task) == 1:
            continue
        free_in = {
            connected: _slots_free_in(connected, queue, now)
            for connected in jobs
            if connected.job.shape == shape and _is_dependable(connected, queue, now)
        }
        if queue.waiting <= 2 * sum(map(len, free_in.values())):
            found |= _not_needed({job: times for job, times in free_in.items() if times}, queue.waiting, seconds)
    return found


def _is_dependable(connected: ConnectedJob, queue: TaskQueue, now: float) -> bool:
    """Whether it is sure to take a task when it has room."""
    has_time = connected.has_time_for(queue, now + 2 * (queue.expected or 0.0))
    is_heard = all(worker.reachability.is_normal for worker in connected.workers)
    return connected.takes_tasks and connected.tasks_left is None and has_time and is_heard


def _slots_free_in(connected: ConnectedJob, queue: TaskQueue, now: float) -> list[float]:
    """In how many seconds each task of the queue that the job could run at once would have room."""
    times = []
    for worker in connected.workers:
        share = worker.share_for(queue.route.task)
        batches = worker.batches.values()
        own = [_seconds_left(batch, now) for batch in batches]
        if any((batch.share.cores, batch.share.memory) != (share.cores, share.memory) for batch in batches):
            return []
        if worker.capacity.has_room(share):
            own += [0.0] * (worker.granted.tasks_at_once(queue.route.task) // worker.granted.workers - len(own))
        times += own
    return times


def _seconds_left(batch: RunningBatch, now: float) -> float:
    """One that is overdue is given as long again as it is late, so that nothing waits long for it."""
    expected = (batch.chunks and batch.chunks[0].seconds) or (batch.queue and batch.queue.expected) or 0.0
    if batch.queue and batch.queue.seconds and not 0.5 < (batch.queue.expected or 0.0) / batch.queue.seconds < 2:
        expected = batch.queue.expected or 0.0  # this run has shown its history to be wrong
    return abs(expected - (now - batch.started))


def _not_needed(free_in: Mapping[_Job, Sequence[float]], waiting: int, seconds: float) -> set[_Job]:
    """The jobs without which the last of `waiting` tasks, of `seconds` each, would start about as soon."""
    starts = sorted(time + turn * seconds for times in free_in.values() for time in times for turn in (0, 1))
    deadline = starts[waiting - 1] + SLACK * seconds
    last_wave = deadline - 2 * SLACK * seconds

    def offered(job: _Job) -> int:
        return sum(int((deadline - time) // seconds) + 1 for time in free_in[job] if time <= deadline)

    def preference(job: _Job) -> tuple[bool, int, int]:
        """First those with room before the last wave, then those that stay anyway, then the roomiest."""
        times = free_in[job]
        return min(times) < last_wave, round(max(times) / seconds), offered(job)

    spare = set()
    for job in sorted(free_in, key=preference, reverse=True):
        if waiting <= 0 and min(free_in[job]) >= last_wave:
            spare.add(job)
        waiting -= offered(job)
    return spare
