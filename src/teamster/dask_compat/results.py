"""What plain Dask tasks keep on a worker, and how their results move to another."""

import asyncio
import heapq
from collections import defaultdict

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from teamster.dask_compat.graphs import is_batch, is_ours

MOVED_AT_ONCE = 2**26
"""Bytes that a worker is asked to fetch in one request."""


def is_working(scheduler: Scheduler, worker: WorkerState) -> bool:
    """Whether it has plain tasks, or something else that cannot be moved: an actor, or a part in a shuffle."""
    shuffles = scheduler.extensions["shuffle"].active_shuffles.values()
    return (
        not all(map(is_batch, worker.processing))
        or bool(worker.actors)
        or any(worker.address in shuffle.participating_workers and not shuffle.archived for shuffle in shuffles)
    )


def has_results(worker: WorkerState) -> bool:
    return not all(map(is_ours, worker.has_what))


async def move_results(scheduler: Scheduler, source: WorkerState, room: dict[WorkerState, float]) -> None:
    """Move what `source` holds to those with the most `room`. What its running tasks read is copied, and stays."""
    receivers = [(-free, worker.address) for worker, free in room.items()]
    heapq.heapify(receivers)
    assigned: defaultdict[str, list[TaskState]] = defaultdict(list)
    copied = []
    for task in source.has_what:
        if is_ours(task):
            continue
        if any(holder in room for holder in task.who_has or ()):
            copied.append(task)
        elif not task.actor:
            negative_room, address = receivers[0]
            heapq.heapreplace(receivers, (negative_room + task.get_nbytes(), address))
            assigned[address].append(task)

    def drop(tasks: list[TaskState]) -> None:
        keys = [
            task.key
            for task in tasks
            if source in (task.who_has or ())
            and any(holder in room for holder in task.who_has or ())
            and not any(waiter.processing_on is source for waiter in task.waiters or ())
        ]
        if keys:
            scheduler.request_remove_replicas(source.address, keys, stimulus_id="teamster")

    async def send(address: str, tasks: list[TaskState]) -> None:
        while tasks:
            request, size = [], 0
            while tasks and size < MOVED_AT_ONCE:
                request.append(tasks.pop())
                size += request[-1].get_nbytes()
            sources = {task.key: [source.address] for task in request if source in (task.who_has or ())}
            await scheduler.gather_on_worker(address, sources)
            drop(request)  # at once, or Dask might delete the new copy instead

    drop(copied)
    await asyncio.gather(*(send(address, tasks) for address, tasks in assigned.items()))
