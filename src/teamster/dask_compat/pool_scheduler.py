"""The overrides of Dask's scheduler that decide which worker gets a plain task, and when.

Dask hands a task with resources to a worker at once, so the first worker takes them all. Here such a task stays in
the state `no-worker`, queued with others that ask for the same, until a worker has room for it. Tasks with no resources
are placed by Dask's own rules, among the workers that are open to them.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeVar
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import SchedulerPlugin, Status
from distributed.collections import HeapSet
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import Recs, TaskPrefix, TaskState, WorkerState, decide_worker

from teamster.dask_compat import graphs
from teamster.dask_compat.base_scheduler import OWN_CLIENT
from teamster.dask_compat.extensions import extensions
from teamster.dask_compat.graphs import is_batch, is_bookkeeping, is_ours
from teamster.dask_compat.nanny_plugins import SchedulerWithoutNannies
from teamster.dask_compat.needs import POOL, Need, check_resources, pool_of
from teamster.model.errors import TaskDied
from teamster.model.resources import DRIVER_POOL

__all__ = ["WALLTIME_ENDS", "PoolScheduler", "ReadyTasks", "WorkerState", "set_membership"]

WALLTIME_ENDS = 3
"""A plain task fails once so many jobs have reached their walltime while it ran."""
_READY = ("no-worker", "queued", "processing")
_OURS = "teamster"
Member = TypeVar("Member")


class Room(Protocol):
    """The account of the workers' capacity that plain tasks share with Teamster's own."""

    def has_room(self, address: str, need: Need) -> bool: ...
    def reserve(self, task: object, address: str, need: Need) -> None: ...
    def release_cores(self, task: object) -> None: ...
    def release(self, task: object) -> None: ...
    def set_waiting(self, needs: Mapping[str, Need]) -> None: ...


class ReadyTasks:
    """The ready and running tasks of one need."""

    def __init__(self, need: Need) -> None:
        self.need = need
        self.total = 0
        self.by_name: Counter[TaskPrefix] = Counter()
        self.queue: HeapSet[TaskState] = HeapSet(key=attrgetter("priority"))
        """Those in the state `no-worker`."""


class PoolScheduler(SchedulerWithoutNannies):
    """Owns the queues of plain Dask tasks, and which workers are open to them. It runs on the driver's event loop."""

    def __init__(self, **options: Any) -> None:
        self.out_of_time: set[WorkerState] = set()
        self.reserved: set[WorkerState] = set()
        """Those that are kept for tasks that ask for what they offer."""
        self.stopped: set[WorkerState] = set()
        """Those that get no more plain tasks."""
        self.is_in_use = False
        """Whether a client has brought it tasks or data of its own, or asked for a restart."""
        self.groups: dict[Need, ReadyTasks] = {}
        self.ended: Counter[str] = Counter()
        """How many plain tasks have left a worker, by the state that they went to."""
        self.scatters: set[asyncio.Future[None]] = set()
        """One for each `scatter` that waits for a worker."""
        self.settle_resources: Callable[[dict[str, float]], dict[str, float]] = dict
        self.on_restart: Callable[[float], Awaitable[None]]
        self.room: Room
        self._open_pools: set[str] = set()
        self._counted: dict[TaskState, ReadyTasks] = {}
        self._pinned: set[TaskState] = set()
        """Tasks in the state `no-worker` that wait for certain workers, so that a new job would not help them."""
        self._pinned_queues: dict[tuple[object, ...], HeapSet[TaskState]] = {}
        """Those of them that ask for resources, by what they ask for and where."""
        self._waits_for_room = False
        self._admitted: dict[WorkerState, set[TaskState]] = {}
        self._chosen: tuple[TaskState, WorkerState] | None = None
        self._admission_is_due = False
        self._walltime_ends: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()
        super().__init__(extensions=extensions(), **options)
        self.add_plugin(_TransitionWatcher(self))
        self._confirm_steal = self.stream_handlers.get("steal-response")
        self.stream_handlers["steal-response"] = self._recall_answered

    # Which workers are open to what

    def set_open_pools(self, pools: set[str]) -> None:
        """These pools' workers take any task, though they offer GPUs or tags."""
        if pools != self._open_pools:
            self._open_pools = pools
            for worker in self.workers.values():
                self._classify(worker)
                self._offer_tasks_to(worker)

    def set_stopped(self, worker: WorkerState, stopped: bool) -> None:
        """A stopped worker also gives back the plain tasks that it has not begun."""
        if stopped == (worker in self.stopped):
            return
        set_membership(self.stopped, worker, stopped)
        self._offer_tasks_to(worker)
        if not stopped:
            return
        for task in worker.processing:
            if not _is_pinned(task):
                self.worker_send(worker.address, {"op": "steal-request", "key": task.key, "stimulus_id": _OURS})

    def _recall_answered(self, *, key: Key, state: str, stimulus_id: str, worker: str | None = None) -> None:
        if stimulus_id != _OURS and self._confirm_steal:
            self._confirm_steal(key=key, state=state, stimulus_id=stimulus_id, worker=worker)
        elif key in self.tasks and state in ("ready", "constrained", "waiting"):
            self._reschedule(key, worker, stimulus_id=_OURS)

    def add_resources(self, worker: str, resources: dict[str, float] | None = None) -> Literal["OK"]:
        answer = super().add_resources(worker, resources)
        self._classify(self.workers[worker])
        self.admit_soon()
        return answer

    def _classify(self, worker: WorkerState) -> None:
        pool = pool_of(worker.resources)
        special = pool == DRIVER_POOL or (pool is not None and len(worker.resources) > 1)
        set_membership(self.reserved, worker, special and pool not in self._open_pools)
        if pool and not worker.resources[POOL + pool]:  # its job is dedicated to one of Teamster's own tasks
            self.stopped.add(worker)

    def _offer_tasks_to(self, worker: WorkerState) -> None:
        self.check_idle_saturated(worker)
        if worker.status == Status.running:
            self.transitions(self.bulk_schedule_unrunnable_after_adding_worker(worker), _OURS)
            self.stimulus_queue_slots_maybe_opened(stimulus_id=_OURS)

    def _is_open(self, worker: WorkerState) -> bool:
        return worker not in self.reserved and worker not in self.stopped

    def workers_for(self, need: Need) -> set[WorkerState]:
        """Those that take such tasks, whether or not they have room just now."""
        if not need:
            return self.running - self.reserved - self.stopped
        own_machine = POOL + DRIVER_POOL
        return {
            worker
            for worker in self.running - self.stopped
            if all(worker.resources.get(name, 0) >= amount for name, amount in need)
            and (own_machine not in worker.resources or own_machine in dict(need))
        }

    def check_idle_saturated(self, ws: WorkerState, occ: float = -1.0) -> None:
        """Dask's queue and its stealing both feed idle workers only."""
        super().check_idle_saturated(ws, occ)
        if not self._is_open(ws):
            self.idle.pop(ws.address, None)
            self.idle_task_count.discard(ws)

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        if _is_pinned(ts):
            return super().valid_workers(ts)
        if not (ts.resource_restrictions or self.reserved or self.stopped):
            return super().valid_workers(ts)
        valid = self._holders_of_inputs(ts) or self.workers_for(_need_of(ts))
        preferred = super().valid_workers(ts)
        return (preferred and preferred & valid) or valid

    def _holders_of_inputs(self, task: TaskState) -> set[WorkerState]:
        """Gathering or renaming results is done where they are, and is never worth a job of its own."""
        if not (self.reserved or self.stopped) or task.resource_restrictions or not is_bookkeeping(task):
            return set()
        holders = {worker for source in task.dependencies for worker in source.who_has or ()} & self.running
        if any(map(self._is_open, holders)):
            return set()
        return holders - self.stopped or (set() if self.workers_for(()) else holders)

    def is_rootish(self, ts: TaskState) -> bool:
        return super().is_rootish(ts) and not self._holders_of_inputs(ts)

    def decide_worker_rootish_queuing_disabled(self, ts: TaskState) -> WorkerState | None:
        worker = super().decide_worker_rootish_queuing_disabled(ts)
        return worker if worker is None or self._is_open(worker) else self.decide_worker_non_rootish(ts)

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        if self._chosen and self._chosen[0] is ts:
            return self._chosen[1]
        if ts.resource_restrictions or (ts.loose_restrictions and not self.workers_for(())):
            return None
        return super().decide_worker_non_rootish(ts)

    def bulk_schedule_unrunnable_after_adding_worker(self, ws: WorkerState) -> Recs:
        """As Dask's, without reading through the queues."""
        tasks = [task for task in self._pinned if (valid := self.valid_workers(task)) is None or ws in valid]
        if self._is_open(ws) and () in self.groups:
            tasks += self.groups[()].queue
        return {task.key: "processing" for task in sorted(tasks, key=attrgetter("priority"), reverse=True)}

    # Queues

    def record_state(self, task: TaskState) -> None:
        """Keep the groups true after a task has changed its state."""
        state, group = task.state, self._counted.get(task)
        if group is None and state in _READY and not _is_pinned(task) and not self._holders_of_inputs(task):
            need = _need_of(task)
            if need not in self.groups:
                self.groups[need] = ReadyTasks(need)
            group = self._counted[task] = self.groups[need]
            group.total += 1
            group.by_name[task.prefix] += 1
        if group is None and task.resource_restrictions:
            self._record_pinned(task)
        elif group is None:
            set_membership(self._pinned, task, state == "no-worker")
        elif state == "no-worker":
            group.queue.add(task)
            self.admit_soon()
        else:
            group.queue.discard(task)
            if self._waits_for_room:
                self.admit_soon()
        if group is not None and state not in _READY:
            del self._counted[task]
            group.total -= 1
            group.by_name[task.prefix] -= 1
            if not group.by_name[task.prefix]:
                del group.by_name[task.prefix]

    def _record_pinned(self, task: TaskState) -> None:
        key = _need_of(task), frozenset(task.worker_restrictions or ()), frozenset(task.host_restrictions or ())
        if task.state == "no-worker":
            self._pinned_queues.setdefault(key, HeapSet(key=attrgetter("priority"))).add(task)
        else:
            for queue in self._pinned_queues.values():
                queue.discard(task)
        self.admit_soon()

    def stimulus_queue_slots_maybe_opened(self, *, stimulus_id: str) -> None:
        super().stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
        self.admit_soon()

    def _exit_processing_common(self, ts: TaskState) -> WorkerState | None:
        if ts.processing_on in self._admitted:
            self._admitted[ts.processing_on].discard(ts)
            self.room.release(ts)
            self.admit_soon()
        return super()._exit_processing_common(ts)

    def admit_soon(self) -> None:
        """Look for room for the tasks that ask for resources."""
        if not self._admission_is_due and (self._waits_for_room or self._queues_with_needs()):
            self._admission_is_due = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _queues_with_needs(self) -> list[HeapSet[TaskState]]:
        self._pinned_queues = {key: queue for key, queue in self._pinned_queues.items() if queue}
        unpinned = [group.queue for need, group in self.groups.items() if need and group.queue]
        return [*unpinned, *self._pinned_queues.values()]

    def _admit(self) -> None:
        self._admission_is_due = False
        for worker, tasks in self._admitted.items():
            for task in tasks & worker.long_running:
                self.room.release_cores(task)
        held_back: dict[WorkerState, set[str]] = {}  # so that small tasks cannot starve an earlier, larger one
        awaited: dict[str, Need] = {}
        for queue in sorted(self._queues_with_needs(), key=lambda queue: queue.peek().priority or ()):
            first = queue.peek()
            need = _need_of(first)
            names = {name for name, _ in need}
            able = (self.valid_workers(first) or set()) if _is_pinned(first) else self.workers_for(need)
            able = {worker for worker in able if names.isdisjoint(held_back.get(worker, ()))}
            self._admit_from(queue, need, able)
            if queue and able:
                nearest = min(able, key=lambda worker: (sum(worker.used_resources[n] for n in names), worker.address))
                held_back.setdefault(nearest, set()).update(names)
                awaited.setdefault(nearest.address, need)
        self._waits_for_room = bool(awaited)
        self.room.set_waiting(awaited)

    def _admit_from(self, queue: HeapSet[TaskState], need: Need, able: set[WorkerState]) -> None:
        with_room = {worker for worker in able if self._has_room(worker, need)}
        while queue and with_room:
            task = queue.peek()
            worker = decide_worker(task, self.running, with_room, partial(self.worker_objective, task))
            assert worker is not None
            self._admitted.setdefault(worker, set()).add(task)
            self.room.reserve(task, worker.address, need)
            self._chosen = task, worker
            self.transitions({task.key: "processing"}, _OURS)
            self._chosen = None
            if not self._has_room(worker, need):
                with_room.remove(worker)

    def _has_room(self, worker: WorkerState, need: Need) -> bool:
        """Dask's own count matters too: it has the worker's threads, and the resources that no pool declares."""
        admitted = self._admitted.get(worker, set())
        if len(admitted - worker.long_running) >= worker.nthreads:
            return False
        if any(worker.used_resources[name] + amount > worker.resources[name] + 1e-9 for name, amount in need):
            return False
        return self.room.has_room(worker.address, need)

    def waiting(self, group: ReadyTasks) -> int:
        """How many have no thread yet."""
        if group.need:
            return len(group.queue)
        placed = group.total - len(group.queue) - len(self.queued)
        threads = sum(
            min(len(worker.processing), worker.nthreads + len(worker.long_running))
            for worker in self.workers.values()
            if worker not in self.reserved
        )
        return group.total - min(placed, threads)

    def fail_waiting(self, need: Need, error: Exception) -> None:
        tasks = list(self.groups[need].queue) if need in self.groups else []
        if not need:
            tasks += self.queued
            for scatter in self.scatters:
                if not scatter.done():
                    scatter.set_exception(error)
        self.fail_tasks(tasks, error)

    def _task_to_msg(self, ts: TaskState) -> dict[str, Any]:
        message = super()._task_to_msg(ts)
        return message if is_batch(ts) else message | {"run_spec": ToPickle(graphs.PickledTask(ts))}

    # What clients ask for

    async def update_graph(self, client: str, expr_ser: Any, **details: Any) -> None:  # type: ignore[override]
        await super().update_graph(client, graphs.keeping_annotations(expr_ser), **details)

    def _create_taskstate_from_graph(self, **graph: Any) -> dict[str, float]:
        everywhere = (graph["global_annotations"] or {}).get("resources", {})
        for resources in {
            id(each): each for each in graph["annotations_by_type"].get("resources", {}).values()
        }.values():
            check_resources(resources or {})
        if not callable(everywhere):
            check_resources(everywhere)
        return super()._create_taskstate_from_graph(**graph)

    def _apply_annotations(self, tasks: Iterable[TaskState], *args: Any, **kwargs: Any) -> set[Key]:
        self.is_in_use = self.is_in_use or not all(map(is_batch, tasks))
        annotated = super()._apply_annotations(tasks, *args, **kwargs)
        restricted = [self.tasks[key] for key in annotated if self.tasks[key].resource_restrictions]
        for task in restricted:
            asked = {name: amount for name, amount in (task.resource_restrictions or {}).items() if amount}
            task.resource_restrictions = self.settle_resources(asked) or None
        if restricted:
            graphs.send_data_with_its_users(tasks)
        return annotated

    def update_data(self, **data: Any) -> None:
        self.is_in_use = True
        super().update_data(**data)

    async def scatter(  # type: ignore[override]
        self, data: dict[Key, Any], workers: Iterable[str] | None, broadcast: bool = False, **details: Any
    ) -> list[Key]:
        """Data is a reason to start a job, when there is none."""
        if workers is None:
            self.scatters.add(refusal := asyncio.get_running_loop().create_future())
            try:
                while not (receivers := self._receivers_of_data()):
                    if (await asyncio.wait([refusal], timeout=0.1))[0]:
                        refusal.result()
            finally:
                self.scatters.remove(refusal)
            if not broadcast:
                receivers = receivers - self.reserved or receivers
            workers = [worker.address for worker in receivers]
        return await super().scatter(data, workers, broadcast=broadcast, **details)

    def _receivers_of_data(self) -> set[WorkerState]:
        return {worker for worker in self.running - self.stopped if pool_of(worker.resources) != DRIVER_POOL}

    async def restart(
        self, *, client: str | None = None, timeout: float = 30, wait_for_workers: bool = True, stimulus_id: str
    ) -> None:
        """Forget every plain task and replace every worker. Teamster's own tasks go on."""
        self.is_in_use = True
        for each in list(self.clients.values()):
            keys = [task.key for task in each.wants_what if not is_ours(task)]
            self.client_releases_keys(keys=keys, client=each.client_key, stimulus_id=stimulus_id)
            if not each.client_key.startswith(f"Client-{OWN_CLIENT}-"):
                self.client_send(each.client_key, {"op": "restart"})
        for plugin in list(self.plugins.values()):
            plugin.restart(self)
        await self.on_restart(timeout if wait_for_workers else 0)

    # Endings

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Literal["OK", "already-removed"]:
        expected |= address in self.expected_to_leave
        self.expected_to_leave.discard(address)
        worker = self.workers.get(address)
        if worker in self.out_of_time:
            self._fail_tasks_longer_than_walltime(worker)
        try:
            return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)
        finally:
            if worker is not None:
                for task in self._admitted.pop(worker, ()):
                    self.room.release(task)
                for workers in (self.reserved, self.stopped, self.out_of_time):
                    workers.discard(worker)

    def _fail_tasks_longer_than_walltime(self, worker: WorkerState) -> None:
        for task in [task for task in worker.processing if not is_batch(task)]:
            self._walltime_ends[task] = ends = self._walltime_ends.get(task, 0) + 1
            if ends >= WALLTIME_ENDS and task.state == "processing":
                text = f"{ends} jobs reached their walltime while the Dask task {task.key!r} ran"
                self.fail_tasks([task], TaskDied(f"{text}; give its pool a longer `walltime`", "walltime"))


class _TransitionWatcher(SchedulerPlugin):
    name = "teamster-task-groups"

    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler = scheduler

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start in _READY or finish in _READY:
            self._scheduler.record_state(task := self._scheduler.tasks[key])
            if start == "processing" and self._scheduler.is_in_use and not is_batch(task):
                self._scheduler.ended[finish] += 1


def set_membership(group: set[Member], member: Member, belongs: bool) -> None:
    if belongs:
        group.add(member)
    else:
        group.discard(member)


def _need_of(task: TaskState) -> Need:
    return tuple(sorted(task.resource_restrictions.items())) if task.resource_restrictions else ()


def _is_pinned(task: TaskState) -> bool:
    """To certain workers, as batches and the outputs of a shuffle are."""
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions
