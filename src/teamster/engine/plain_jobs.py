"""The user's own Dask tasks: what they call for, and what must be moved before a worker can go."""

import asyncio
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import islice

from teamster.dask_compat import activity, results
from teamster.dask_compat.needs import GPU, POOL, Need, on_one_machine, pool_of
from teamster.dask_compat.pool_scheduler import PoolScheduler, ReadyTasks, Room, WorkerState, set_membership
from teamster.engine.engine import DaskEngine
from teamster.engine.plain_base import PlainDask
from teamster.fleet.providers import provider_of
from teamster.model.errors import NoPoolFits
from teamster.model.pool import largest_tags
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.scheduler.interfaces import FindRoute, JobReview, PlainActivity, PlainLoad

NAMES_SAMPLED = 100
"""Durations are taken from so many task names of each need."""
FULL = 0.6
"""Results are not moved, just to let an idle job go, to a worker whose memory they would fill beyond this."""
HANDOVER = 150.0
"""The most time that a job sets aside to pass on its results, besides that for sending them."""
MARGIN = 30.0
"""The most time that is left unused before a job's end."""
SLACK = 1.25
"""A task may take so many times as long as others of its name did."""

_RANDOM = random.Random()  # not the one that the user may have seeded


class PooledPlainDask(PlainDask):
    """Owns the state of each worker's retirement, as far as plain tasks go. It runs on the driver's event loop.

    Each pass of the autoscaler calls `loads`, and then `review` for each job.
    """

    def __init__(self, engine: DaskEngine, room: Room) -> None:
        super().__init__(engine)
        assert isinstance(engine.scheduler, PoolScheduler)
        self._scheduler = engine.scheduler
        self._longest: dict[Shape, float] = {}
        """For each shape that has plain tasks, what the longest of them is expected to take."""
        self._routes: dict[Need, Route] = {}
        self._routed_among = 0
        self._expiring: set[WorkerState] = set()
        self._departing: set[WorkerState] = set()
        self._discarded: set[WorkerState] = set()
        self._to_replace: set[str] = set()
        """The addresses of discarded workers whose pool keeps its jobs."""
        self._due: dict[str, float] = {}
        """By the address of its first worker, when a job with a lifetime is to be replaced."""
        self._without_receiver: dict[WorkerState, Shape] = {}
        """One worker of each expiring job whose results have nowhere to go."""
        self._room: defaultdict[tuple[bool, bool], float] = defaultdict(float)
        self._handovers: dict[WorkerState, asyncio.Task[None]] = {}
        self._one_at_a_time = asyncio.Lock()
        self._scheduler.room = room
        self._scheduler.on_restart = self._restart
        self._scheduler.on_warning = lambda text: engine.notices.append((text, "warning"))
        self._refresh()
        if provider_of(engine.backend).sole_pool:
            self._scheduler.settle_resources = self._on_one_machine

    @property
    def is_in_use(self) -> bool:
        """Until it is, jobs need no `review`."""
        return self._scheduler.is_in_use or bool(self._engine.options.lifetimes or self._engine.options.to_retire)

    def capacity_changed(self) -> None:
        self._scheduler.admit_soon()

    def standing_warnings(self) -> list[str]:
        return self._scheduler.waits_for_links()

    def take_activity(self) -> PlainActivity:
        ended, self._scheduler.ended = self._scheduler.ended, Counter()
        return PlainActivity(activity.held_by_worker(self._scheduler), ended["memory"], ended["erred"])

    # Demand

    def loads(self, route: FindRoute, defaults: Resources) -> list[PlainLoad]:
        self._refresh()
        scheduler, loads = self._scheduler, []
        self._longest = {}
        for need, group in list(scheduler.groups.items()):
            if not group.total:
                del scheduler.groups[need]
            elif found := self._route(need, route, defaults):
                loads += self._loads_of(group, found)
        if scheduler.scatters and (found := self._route((), route, defaults)):
            loads.append(PlainLoad(found, 1, 0, None, partial(self._fail, ())))
        for worker, shape in self._without_receiver.items():
            if worker in scheduler.running:
                successor = Route(Resources(cores=shape.worker_cores), (shape,))
                loads.append(PlainLoad(successor, 1, 0, None, lambda error: None))
        return loads

    def _refresh(self) -> None:
        scheduler = self._scheduler
        if self._routed_among != len(self._engine.pools):
            self._routes.clear()
            self._routed_among = len(self._engine.pools)
            scheduler.set_open_pools(self._open_pools())
        self._engine.options.to_retire.intersection_update(scheduler.workers)
        self._discarded.update(self._workers(self._engine.options.to_retire))
        for workers in (self._expiring, self._departing, self._discarded):
            workers -= {worker for worker in workers if worker.address not in scheduler.workers}
        self._without_receiver = {
            each: shape for each, shape in self._without_receiver.items() if each.address in scheduler.workers
        }
        self._due = {address: due for address, due in self._due.items() if address in scheduler.workers}
        self._room.clear()
        if not self.is_in_use:
            return
        for worker in self._receivers():
            self._room[self._kind(worker)] += _room_in(worker)

    def _route(self, need: Need, route: FindRoute, defaults: Resources) -> Route | None:
        """None if no pool can run such tasks, which have then been failed."""
        if need not in self._routes:
            try:
                self._routes[need] = self._find_route(need, route, defaults)
            except NoPoolFits as error:
                self._fail(need, error)
        return self._routes.get(need)

    def _loads_of(self, group: ReadyTasks, route: Route) -> list[PlainLoad]:
        """One for the tasks of a name that Dask has timed, and one for the rest."""
        timed = untimed = 0
        seconds = longest = 0.0
        for name, count in islice(group.by_name.items(), NAMES_SAMPLED):
            if name.duration_average < 0:
                untimed += count
                longest = max(longest, name.max_exec_time)
            else:
                timed += count
                seconds += count * name.duration_average
                longest = max(longest, name.duration_average)
        for shape in route.shapes:
            self._longest[shape] = max(self._longest.get(shape, 0.0), longest)
        waiting = self._scheduler.waiting(group)
        running, share, fail = group.total - waiting, untimed / (timed + untimed), partial(self._fail, group.need)
        unknown = PlainLoad(route, math.ceil(waiting * share), math.ceil(running * share), None, fail)
        seconds *= self._engine.options.haste.get(route.shapes[0].pool, 1.0)
        known = PlainLoad(route, waiting - unknown.waiting, running - unknown.running, seconds / max(timed, 1), fail)
        return [load for load in (unknown, known) if load.waiting or load.running]

    def _fail(self, need: Need, error: Exception) -> None:
        if not self._scheduler.workers_for(need):
            self._scheduler.fail_waiting(need, error)

    def _on_one_machine(self, resources: dict[str, float]) -> dict[str, float]:
        tags = largest_tags(self._engine.pools.values())
        own_machine = [] if provider_of(self._engine.backend).is_driver_machine else [POOL + DRIVER_POOL]
        return on_one_machine(resources, tags, [GPU, *own_machine])

    # Jobs

    def review(
        self,
        addresses: Iterable[str],
        shape: Shape,
        leaving: bool,
        kept: bool,
        time_left: float = math.inf,
        life: float = math.inf,
        lead: float = 0.0,
    ) -> JobReview:
        """Stop or resume the flow of plain tasks to one job, and say whether they have a claim on it.

        A `kept` job would be replaced even with nothing to do. `life` is the time that it had when it was new, and
        `lead` how long a successor would take to start.
        """
        scheduler, workers = self._scheduler, self._workers(addresses)
        working = any(results.is_working(scheduler, worker) for worker in workers)
        holding = any(map(results.has_results, workers))
        size = sum(worker.nbytes for worker in workers)
        spent = winding_down = too_late = False
        if life < math.inf and (working or holding or shape in self._longest):
            # No more than half its life is given up, or a task that needs most of a job could never start.
            left = time_left - min(life / 20, MARGIN) if time_left < life / 2 else math.inf
            handover = 2 * size / scheduler.bandwidth + min(life / 5, HANDOVER) if working or holding else 0.0
            longest = SLACK * self._longest.get(shape, 0.0)
            too_late, winding_down = left < longest, left < handover
            spent = time_left - lead < min(max(longest, handover) + min(life / 20, MARGIN), life / 2)
        discarded = not self._discarded.isdisjoint(workers)
        if discarded and kept:
            self._to_replace.update(worker.address for worker in workers)
        spent |= (outlived := self._has_outlived(workers, shape.pool))
        stuck = holding and size >= self._room_for(workers, urgent=spent)
        # While its results have nowhere to go, it goes on with its tasks.
        stopped = too_late or ((winding_down or outlived) and not stuck)
        for worker in workers:
            set_membership(self._expiring, worker, spent)
            set_membership(scheduler.out_of_time, worker, too_late)
            scheduler.set_stopped(worker, stopped or discarded or leaving or worker in self._departing)
            self._without_receiver.pop(worker, None)
            if stopped and holding and worker not in self._handovers and worker not in self._departing:
                self._handovers[worker] = asyncio.create_task(self._hand_over(worker))
        if spent and holding and (stuck or not self._room[False, False] + self._room[False, True]):
            self._without_receiver[workers[0]] = shape
        return JobReview(working or (stuck and not leaving), spent, discarded)

    def _has_outlived(self, workers: list[WorkerState], pool: str) -> bool:
        if not workers or pool not in self._engine.options.lifetimes:
            return False
        (lifetime, stagger), now = self._engine.options.lifetimes[pool], time.monotonic()
        return now > self._due.setdefault(workers[0].address, now + lifetime + _RANDOM.uniform(-stagger, stagger))

    async def retire(self, addresses: list[str], urgent: bool, abandon: bool) -> bool:
        """Move these workers' results to others. False if that cannot be done, and they must stay.

        If `urgent`, any other worker will do. With `abandon`, they go even if there is none.
        """
        workers = self._workers(addresses)
        for worker in workers:
            self._scheduler.set_stopped(worker, True)
        if not any(map(results.has_results, workers)):  # no need to wait for those that have
            return self._may_go(workers)
        async with self._one_at_a_time:  # or two that leave together would pass their results to each other
            self._departing.update(workers)
            try:
                for worker in workers:
                    if room := self._best_receivers(workers, urgent):
                        await results.move_results(self._scheduler, worker, room)
            finally:
                self._departing.difference_update(workers)
            if abandon and not self._best_receivers(workers, urgent) and any(map(results.has_results, workers)):
                text = "scale(0) ends the last job that holds Dask results: those still needed are computed again"
                self._engine.notices.append((text, "info"))
                self._departing.update(workers)
                return True
            return self._may_go(workers)

    def _may_go(self, workers: list[WorkerState]) -> bool:
        here = [worker for worker in workers if self._scheduler.workers.get(worker.address) is worker]
        if any(results.has_results(worker) or results.is_working(self._scheduler, worker) for worker in here):
            return False
        self._departing.update(workers)
        return True

    async def _hand_over(self, worker: WorkerState) -> None:
        """A job that is running out of time passes on its results while its last tasks still run."""
        try:
            receivers = self._receivers() - self._scheduler.stopped - self._expiring
            if room := {receiver: _room_in(receiver) for receiver in receivers}:
                await results.move_results(self._scheduler, worker, room)
        finally:
            del self._handovers[worker]

    def _workers(self, addresses: Iterable[str]) -> list[WorkerState]:
        return [self._scheduler.workers[address] for address in addresses if address in self._scheduler.workers]

    def _receivers(self) -> set[WorkerState]:
        """Those to which results may be moved at all."""
        others = self._scheduler.running - self._departing - self._discarded
        leaving = self._scheduler.expected_to_leave
        return {each for each in others if pool_of(each.resources) != DRIVER_POOL and each.address not in leaving}

    def _kind(self, worker: WorkerState) -> tuple[bool, bool]:
        """Whether it is expiring, and whether it is reserved. The lower, the better a place for results."""
        return worker in self._expiring, worker in self._scheduler.reserved

    def _kinds_for(self, workers: list[WorkerState], urgent: bool) -> list[tuple[bool, bool]]:
        """An idle job does not leave its results to one that is more costly, or about to end.

        An expiring one does: under a limit, its successor can only be submitted once it has gone.
        """
        kinds = [(False, False), (False, True), (True, False), (True, True)]
        if urgent:
            return kinds
        return kinds[:2] if workers[0] in self._scheduler.reserved else kinds[:1]

    def _room_for(self, workers: list[WorkerState], urgent: bool) -> float:
        kinds = self._kinds_for(workers, urgent)
        own = sum(_room_in(worker) for worker in workers if self._kind(worker) in kinds)
        return sum(self._room[kind] for kind in kinds) - own

    def _best_receivers(self, workers: list[WorkerState], urgent: bool) -> dict[WorkerState, float]:
        """The fewest kinds of worker that have room, those that stay before those that are draining."""
        size, kinds = sum(worker.nbytes for worker in workers), self._kinds_for(workers, urgent)
        room: dict[WorkerState, float] = {}
        ranks: defaultdict[tuple[bool, ...], list[WorkerState]] = defaultdict(list)
        for receiver in self._receivers().difference(workers):
            if (kind := self._kind(receiver)) in kinds:
                ranks[receiver in self._scheduler.stopped, *kind].append(receiver)
        for rank in sorted(ranks):
            room |= {receiver: _room_in(receiver) for receiver in ranks[rank]}
            if sum(room.values()) > size:
                return room
        return room if urgent else {}

    async def _restart(self, timeout: float) -> None:
        """Returns once the idle workers have gone and, where pools keep their jobs, as many new ones have come."""
        scheduler, deadline = self._scheduler, time.monotonic() + timeout
        old = set(scheduler.workers.values())
        idle = {worker.address for worker in old if not worker.processing}
        self._discarded |= old
        for worker in old:
            scheduler.set_stopped(worker, True)
        while time.monotonic() < deadline:
            here, awaited = set(scheduler.workers.values()), len(idle & self._to_replace)
            if all(worker.processing for worker in old & here) and len(scheduler.running - old) >= awaited:
                return
            await asyncio.sleep(0.05)


def _room_in(worker: WorkerState) -> float:
    """In bytes. A worker with no known limit counts as having a gigabyte for each thread."""
    return max(int(FULL * (worker.memory_limit or worker.nthreads * 2**30)) - worker.nbytes, 0)
