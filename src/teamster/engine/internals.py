"""The rest of what leans on the inside of Dask: its graphs, its scheduler's extensions and its copies of results."""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import dask
from dask._expr import HLGExpr
from dask._task_spec import Alias, DataNode, NestedContainer
from dask.core import flatten, literal
from dask.highlevelgraph import HighLevelGraph
from distributed import Scheduler
from distributed.comm.inproc import global_manager
from distributed.protocol.pickle import dumps
from distributed.protocol.serialize import Serialized, deserialize, register_serialization_family
from distributed.scheduler import DEFAULT_EXTENSIONS, TaskState, WorkerState
from distributed.shuffle._core import barrier_key
from distributed.shuffle._scheduler_plugin import ShuffleSchedulerPlugin
from distributed.spans import SpansSchedulerExtension
from distributed.stealing import WorkStealing

from teamster.worker.connection import load_task, run_batch

OWN_CLIENT = "teamster-driver"
MOVED_AT_ONCE = 2**26
"""Bytes that a worker is asked to fetch in one request."""

_UNPICKLED = "teamster-unpickled"
register_serialization_family(_UNPICKLED, None, lambda header, frames: header["graph"])


def stay_in_process() -> None:
    """To name an in-process address, Dask would ask for the route to a public one."""
    global_manager._ip = global_manager._ip or "127.0.0.1"


def is_batch(task: TaskState) -> bool:
    return getattr(task.run_spec, "func", None) is run_batch


def is_bookkeeping(task: TaskState) -> bool:
    """Whether Dask made the task itself, to hold, rename or gather values."""
    return (
        isinstance(task.run_spec, Alias | DataNode | NestedContainer)
        or isinstance(getattr(task.run_spec, "func", None), literal)
        or task.prefix.name.startswith("finalize-hlg")
    )


class Envelope:
    """Carries a plain task to a worker, where it is opened by `load_task`."""

    def __init__(self, task: TaskState) -> None:
        self._key, self._run_spec = task.key, task.run_spec

    @cached_property
    def _contents(self) -> tuple[Any, ...]:
        buffers: list[Any] = []
        return self._key, dumps(self._run_spec, buffer_callback=buffers.append), *buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return load_task, self._contents


def send_data_with_its_users(tasks: Iterable[TaskState]) -> None:
    """Data in a graph is a task to Dask. If only tasks with resources use it, it must not wait for another pool."""
    for task in tasks:
        if not task.resource_restrictions and is_bookkeeping(task) and not task.dependencies:
            users: list[TaskState] = []
            later = list(task.dependents)
            while later and all(user.resource_restrictions for user in users[-1:]):
                user = later.pop()
                if is_bookkeeping(user) and user.dependents and not user.resource_restrictions:
                    later += user.dependents
                else:
                    users.append(user)
            if users and users[-1].resource_restrictions:
                task.resource_restrictions = users[-1].resource_restrictions


def keeping_annotations(graph: Serialized) -> Serialized:
    """Fusing the tasks of an array or a bag drops their annotations, so a graph that has resources is only culled."""
    try:
        expression = deserialize(graph.header, graph.frames)
    except Exception:  # Dask will meet the same error, and tell the client
        return graph
    for part in expression.walk():
        if isinstance(part, HLGExpr) and part.low_level_optimizer and _has_resources(part.hlg):
            part.low_level_optimizer = _cull
            vars(part).pop("_optimized_dsk", None)
    return Serialized({"serializer": _UNPICKLED, "graph": expression}, [])


def _has_resources(graph: HighLevelGraph) -> bool:
    return any(layer.annotations and layer.annotations.get("resources") for layer in graph.layers.values())


def _cull(graph: HighLevelGraph, keys: list[Any]) -> HighLevelGraph:
    return graph.cull(set(flatten(keys)))


class _Stealing(WorkStealing):
    def steal_time_ratio(self, ts: TaskState) -> tuple[float, int] | tuple[None, None]:
        """A task with resources has room where it is, and a theft would not be entered in the workers' accounts."""
        return (None, None) if ts.resource_restrictions else super().steal_time_ratio(ts)


class _Shuffles(ShuffleSchedulerPlugin):
    def _calculate_worker_for(self, spec: Any) -> dict[Any, str]:
        """Dask would spread a shuffle over all workers, also those that are reserved or leaving."""
        barrier = self.scheduler.tasks[barrier_key(spec.id)]
        own = barrier.worker_restrictions
        barrier.worker_restrictions = own or {worker.address for worker in self.scheduler.valid_workers(barrier) or ()}
        try:
            return super()._calculate_worker_for(spec)
        finally:
            barrier.worker_restrictions = own


class _Spans(SpansSchedulerExtension):
    def observe_tasks(self, tss: Iterable[TaskState], *args: Any, **kwargs: Any) -> dict[Any, Any]:
        """Dask keeps a span for every burst of tasks, for good. All batches share one, which does not list them."""
        plain = []
        for task in tss:
            if not is_batch(task):
                plain.append(task)
            elif not task.group.span_id:
                task.group.span_id = self._ensure_span((OWN_CLIENT,), (OWN_CLIENT,)).id
        return super().observe_tasks(plain, *args, **kwargs)


def extensions() -> dict[str, Any]:
    chosen = DEFAULT_EXTENSIONS | {"shuffle": _Shuffles, "spans": _Spans, "stealing": _Stealing}
    if not dask.config.get("distributed.scheduler.work-stealing"):
        del chosen["stealing"]
    return chosen


def is_working(scheduler: Scheduler, worker: WorkerState) -> bool:
    """Whether it has plain tasks, or something else that cannot be moved: an actor, or a part in a shuffle."""
    shuffles = scheduler.extensions["shuffle"].active_shuffles.values()
    return (
        not all(map(is_batch, worker.processing))
        or bool(worker.actors)
        or any(worker.address in shuffle.participating_workers and not shuffle.archived for shuffle in shuffles)
    )


def has_results(worker: WorkerState) -> bool:
    return not all(map(is_batch, worker.has_what))


async def move_results(scheduler: Scheduler, source: WorkerState, room: dict[WorkerState, float]) -> None:
    """Move what `source` holds to those with the most `room`. What its running tasks read is copied, and stays."""
    takers = [(-free, worker.address) for worker, free in room.items()]
    heapq.heapify(takers)
    parcels: defaultdict[str, list[TaskState]] = defaultdict(list)
    copied = []
    for task in source.has_what:
        if any(holder in room for holder in task.who_has or ()):
            copied.append(task)
        elif not task.actor and not is_batch(task):
            lack, address = takers[0]
            heapq.heapreplace(takers, (lack + task.get_nbytes(), address))
            parcels[address].append(task)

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
            load, size = [], 0
            while tasks and size < MOVED_AT_ONCE:
                load.append(tasks.pop())
                size += load[-1].get_nbytes()
            sources = {task.key: [source.address] for task in load if source in (task.who_has or ())}
            await scheduler.gather_on_worker(address, sources)
            drop(load)  # at once, or Dask might choose the new copy as the one too many

    drop(copied)
    await asyncio.gather(*(send(address, tasks) for address, tasks in parcels.items()))
