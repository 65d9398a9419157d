"""The user's own Dask tasks: what they call for, and what must be moved before a worker can go."""

import asyncio
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

from distributed.scheduler import WorkerState

from teamster.engine import internals
from teamster.engine.engine import Engine
from teamster.engine.needs import GPU, POOL, Need, on_one_machine, pool_of, requests_for
from teamster.engine.scheduler import Tally
from teamster.model.errors import NoPoolFits
from teamster.model.pool import cost_of, largest_tags
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape

NAMES_SAMPLED = 100
"""Durations are taken from so many task names of each need."""
FULL = 0.6
"""Results are not moved, just to let an idle job go, to a worker whose memory they would fill beyond this."""
HANDOVER = 150.0
"""The most time that a job sets aside to pass on its results, besides that for sending them."""
MARGIN = 30.0
SLACK = 1.25
"""A task may take so many times as long as its like did."""

_CHANCE = random.Random()  # not the one that the user may have seeded
Router = Callable[[Resources, str], Route]


class DaskLoad(NamedTuple):
    """Plain Dask tasks with one set of resources."""

    route: Route
    waiting: int
    running: int
    seconds: float | None
    """Expected of each; None if unknown."""
    fail: Callable[[Exception], None]
    """Fails those that wait, unless a worker is there to run them."""


class Standing(NamedTuple):
    busy: bool
    """It has plain tasks, or results with nowhere to go."""
    spent: bool
    """It is to be replaced."""
    discarded: bool
    """It is to take no more tasks of any kind."""


class PlainDask:
    """Each review of the jobs calls `loads`, and then `review` for each job."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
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
        self._stranded: dict[WorkerState, Shape] = {}
        """One worker of each expiring job whose results have nowhere to go."""
        self._room: defaultdict[tuple[bool, bool], float] = defaultdict(float)
        self._handovers: dict[WorkerState, asyncio.Task[None]] = {}
        self._one_at_a_time = asyncio.Lock()
        self._scheduler.on_restart = self._restart
        self._refresh()
        if engine.backend.one_job:
            self._scheduler.settle_resources = self._on_one_machine

    @property
    def is_in_use(self) -> bool:
        """Until it is, jobs need no `review`."""
        return self._scheduler.is_in_use or bool(self._engine.options.lifetimes)

    def take_notices(self) -> list[tuple[str, Literal["info", "warning"]]]:
        notices, self._engine.notices = self._engine.notices, []
        return notices

    # Demand

    def loads(self, route: Router, defaults: Resources) -> list[DaskLoad]:
        self._refresh()
        scheduler, loads = self._scheduler, []
        self._longest = {}
        for need, tally in list(scheduler.tallies.items()):
            if not tally.total:
                del scheduler.tallies[need]
            elif way := self._route(need, route, defaults):
                loads += self._loads_of(tally, way)
        if scheduler.scatters and (way := self._route((), route, defaults)):
            loads.append(DaskLoad(way, 1, 0, None, partial(self._fail, ())))
        for worker, shape in self._stranded.items():
            size = Resources(cores=shape.worker_cores)
            loads += [DaskLoad(Route(size, (shape,)), 1, 0, None, lambda error: None)] * (worker in scheduler.running)
        return loads

    def usual_pool(self, route: Router) -> str:
        """Where tasks go that ask for nothing."""
        return self._find_route((), route, Resources()).shapes[0].pool

    def _refresh(self) -> None:
        scheduler = self._scheduler
        if self._routed_among != len(self._engine.pools):
            self._routes.clear()
            self._routed_among = len(self._engine.pools)
            scheduler.set_open_pools(self._open_pools())
        for group in (self._expiring, self._departing, self._discarded):
            group -= {worker for worker in group if worker.address not in scheduler.workers}
        self._stranded = {each: shape for each, shape in self._stranded.items() if each.address in scheduler.workers}
        self._due = {address: due for address, due in self._due.items() if address in scheduler.workers}
        self._room.clear()
        for worker in self._takers() if self.is_in_use else ():
            self._room[self._kind(worker)] += _room_in(worker)

    def _open_pools(self) -> set[str]:
        """Tasks that ask for nothing must run somewhere, even if every pool has GPUs or tags."""
        engine, pools = self._engine, self._engine.pools
        if engine.backend.one_job:
            return {engine.backend.name}
        if engine.options.main_pool:
            return {engine.options.main_pool}
        if all(pool.gpus or pool.max_gpus or pool.tags for pool in pools.values()):
            return {min(pools, key=lambda name: (bool(pools[name].gpus), cost_of(pools[name])))}
        return set()

    def _route(self, need: Need, route: Router, defaults: Resources) -> Route | None:
        """None if no pool can run such tasks, which have then been failed."""
        if need not in self._routes:
            try:
                self._routes[need] = self._find_route(need, route, defaults)
            except NoPoolFits as error:
                self._fail(need, error)
        return self._routes.get(need)

    def _find_route(self, need: Need, route: Router, defaults: Resources) -> Route:
        what = f"a Dask task with resources={dict(need)}" if need else "a Dask task"
        requests = requests_for(need, any(GPU in pool.tags for pool in self._engine.pools.values()))
        if not need:
            requests = [Resources(pool=(pool,)) for pool in self._open_pools()] or requests
        refusals = []
        for request in requests:
            # As for `scale`, the defaults size a fitted pool's jobs but rule no pool out.
            sized = replace(request, cores=max(request.cores, defaults.cores), memory=defaults.memory)
            try:
                way = route(request, what)
            except NoPoolFits as refusal:
                refusals.append(refusal)
                continue
            try:
                return replace(way, shapes=route(replace(sized, pool=(way.shapes[0].pool,)), what).shapes)
            except NoPoolFits:
                return way
        raise refusals[0]

    def _loads_of(self, tally: Tally, route: Route) -> list[DaskLoad]:
        """One for the tasks whose like Dask has timed, and one for the rest."""
        timed = untimed = 0
        seconds = longest = 0.0
        for name, count in islice(tally.by_name.items(), NAMES_SAMPLED):
            if name.duration_average < 0:
                untimed += count
                longest = max(longest, name.max_exec_time)
            else:
                timed += count
                seconds += count * name.duration_average
                longest = max(longest, name.duration_average)
        for shape in route.shapes:
            self._longest[shape] = max(self._longest.get(shape, 0.0), longest)
        waiting = self._scheduler.waiting(tally)
        running, share, fail = tally.total - waiting, untimed / (timed + untimed), partial(self._fail, tally.need)
        blind = DaskLoad(route, math.ceil(waiting * share), math.ceil(running * share), None, fail)
        seconds *= self._engine.options.haste.get(route.shapes[0].pool, 1.0)
        known = DaskLoad(route, waiting - blind.waiting, running - blind.running, seconds / max(timed, 1), fail)
        return [load for load in (blind, known) if load.waiting or load.running]

    def _fail(self, need: Need, error: Exception) -> None:
        if not self._scheduler.workers_for(need):
            self._scheduler.fail_waiting(need, error)

    def _on_one_machine(self, resources: dict[str, float]) -> dict[str, float]:
        tags = largest_tags(self._engine.pools.values())
        own_machine = [] if self._engine.backend.name == "local" else [POOL + DRIVER_POOL]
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
    ) -> Standing:
        """Stop or resume the flow of plain tasks to one job, and say whether they have a claim on it.

        A `kept` job would be replaced even with nothing to do. `life` is the time that it had when it was new, and
        `lead` how long a successor would take to start.
        """
        scheduler, workers = self._scheduler, self._workers(addresses)
        working = any(internals.is_working(scheduler, worker) for worker in workers)
        holding = any(map(internals.has_results, workers))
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
        # While its results have nowhere to go, its best hope is to finish the work.
        stopped = too_late or ((winding_down or outlived) and not stuck)
        for worker in workers:
            for group, member in ((self._expiring, spent), (scheduler.out_of_time, too_late)):
                (group.add if member else group.discard)(worker)
            scheduler.set_stopped(worker, stopped or discarded or leaving or worker in self._departing)
            self._stranded.pop(worker, None)
            if stopped and holding and worker not in self._handovers and worker not in self._departing:
                self._handovers[worker] = asyncio.create_task(self._hand_over(worker))
        if spent and holding and (stuck or not self._room[False, False] + self._room[False, True]):
            self._stranded[workers[0]] = shape
        return Standing(working or (stuck and not leaving), spent, discarded)

    def _has_outlived(self, workers: list[WorkerState], pool: str) -> bool:
        if not workers or pool not in self._engine.options.lifetimes:
            return False
        (lifetime, stagger), now = self._engine.options.lifetimes[pool], time.monotonic()
        return now > self._due.setdefault(workers[0].address, now + lifetime + _CHANCE.uniform(-stagger, stagger))

    async def retire(self, addresses: list[str], urgent: bool, abandon: bool) -> bool:
        """Move these workers' results to others. False if that cannot be done, and they must stay.

        If `urgent`, any other worker will do. With `abandon`, they go even if there is none.
        """
        workers = self._workers(addresses)
        for worker in workers:
            self._scheduler.set_stopped(worker, True)
        if not any(map(internals.has_results, workers)):  # no need to wait for those that have
            return self._may_go(workers)
        async with self._one_at_a_time:  # or two that leave together would pass their results to each other
            self._departing.update(workers)
            try:
                for worker in workers:
                    if room := self._best_takers(workers, urgent):
                        await internals.move_results(self._scheduler, worker, room)
            finally:
                self._departing.difference_update(workers)
            if abandon and not self._best_takers(workers, urgent) and any(map(internals.has_results, workers)):
                text = "scale(0) ends the last job that holds Dask results: those still needed are computed again"
                self._engine.notices.append((text, "info"))
                self._departing.update(workers)
                return True
            return self._may_go(workers)

    def _may_go(self, workers: list[WorkerState]) -> bool:
        here = [worker for worker in workers if self._scheduler.workers.get(worker.address) is worker]
        if any(internals.has_results(worker) or internals.is_working(self._scheduler, worker) for worker in here):
            return False
        self._departing.update(workers)
        return True

    async def _hand_over(self, worker: WorkerState) -> None:
        """A job that is running out of time passes on its results while its last tasks still run."""
        try:
            if room := {taker: _room_in(taker) for taker in self._takers() - self._scheduler.stopped - self._expiring}:
                await internals.move_results(self._scheduler, worker, room)
        finally:
            del self._handovers[worker]

    def _workers(self, addresses: Iterable[str]) -> list[WorkerState]:
        return [self._scheduler.workers[address] for address in addresses if address in self._scheduler.workers]

    def _takers(self) -> set[WorkerState]:
        """Those to which results may be moved at all."""
        others = self._scheduler.running - self._departing - self._discarded
        leaving = self._scheduler.expected_to_leave
        return {each for each in others if pool_of(each.resources) != DRIVER_POOL and each.address not in leaving}

    def _kind(self, worker: WorkerState) -> tuple[bool, bool]:
        """Whether it is expiring, and whether it is reserved. The lower, the better a place for results."""
        return worker in self._expiring, worker in self._scheduler.reserved

    def _kinds_for(self, workers: list[WorkerState], urgent: bool) -> list[tuple[bool, bool]]:
        """An idle job does not leave its results to one that is dearer, or about to end.

        An expiring one does: under a limit, its successor can only be submitted once it has gone.
        """
        kinds = [(False, False), (False, True), (True, False), (True, True)]
        return kinds if urgent else kinds[: 1 + (workers[0] in self._scheduler.reserved)]

    def _room_for(self, workers: list[WorkerState], urgent: bool) -> float:
        kinds = self._kinds_for(workers, urgent)
        own = sum(_room_in(worker) for worker in workers if self._kind(worker) in kinds)
        return sum(self._room[kind] for kind in kinds) - own

    def _best_takers(self, workers: list[WorkerState], urgent: bool) -> dict[WorkerState, float]:
        """The fewest kinds of worker that have room, those that stay before those that are draining."""
        size, kinds = sum(worker.nbytes for worker in workers), self._kinds_for(workers, urgent)
        room: dict[WorkerState, float] = {}
        ranks: defaultdict[tuple[bool, ...], list[WorkerState]] = defaultdict(list)
        for taker in self._takers().difference(workers):
            if (kind := self._kind(taker)) in kinds:
                ranks[taker in self._scheduler.stopped, *kind].append(taker)
        for rank in sorted(ranks):
            room |= {taker: _room_in(taker) for taker in ranks[rank]}
            if sum(room.values()) > size:
                return room
        return room if urgent else {}

    async def _restart(self, patience: float) -> None:
        """Returns once the idle workers have gone and, where pools keep their jobs, as many new ones have come."""
        scheduler, deadline = self._scheduler, time.monotonic() + patience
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
