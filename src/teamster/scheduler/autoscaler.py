"""Between tasks and jobs: tells the fleets what is wanted, and takes in and lets go of workers."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from teamster.fleet import timing
from teamster.fleet.fleet import Fleet
from teamster.fleet.jobs import Job
from teamster.journal.events import Notice
from teamster.model.errors import NoPoolFits, PoolFailed
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.shape import Shape
from teamster.protocol.messages import Hello, Leave, TimeLeft
from teamster.scheduler.demand import BLIND_JOBS, Load, jobs_wanted
from teamster.scheduler.dispatch import Dispatcher
from teamster.scheduler.queue import TaskQueue, Timing
from teamster.scheduler.workers import ConnectedJob, WorkerState

if TYPE_CHECKING:
    from teamster.engine.plain_base import PlainDask

REVIEW_INTERVAL = 0.25
GATHERING = 0.05
"""New demand is left to grow for so long, so that one array meets it."""
CLOCK_TOLERANCE = 5.0


class Autoscaler:
    def __init__(self, dispatcher: Dispatcher, fleets: list[Fleet], defaults: Resources) -> None:
        self.fleets = fleets
        """The backend's first."""
        self.crews: dict[Job, ConnectedJob] = {}
        self.held: dict[str, int] = {}
        """Job counts set by `scale`."""
        self.plain: PlainDask | None = None
        self.loads: dict[Shape, list[tuple[str, Load]]] = {}
        """At the last review, each with the name of its group."""
        self._dispatcher, self._defaults = dispatcher, defaults
        self._woken = asyncio.Event()
        self._stalled_since: dict[Shape, float] = {}
        """For shapes on which tasks of unknown length wait: when a task last ended, or they began to."""
        self._history: defaultdict[Shape, Timing] = defaultdict(Timing)
        self._queue_time: defaultdict[Shape, Timing] = defaultdict(Timing)
        self._retiring: set[ConnectedJob] = set()
        self._said: set[str] = set()
        for fleet in fleets:
            fleet.on_change = self._jobs_changed

    def fleet_of(self, pool: str) -> Fleet:
        return self.fleets[-1] if pool == DRIVER_POOL else self.fleets[0]

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            self.review()
            self._woken.clear()
            await asyncio.sleep(10 * (time.monotonic() - began))  # however large the cluster, most time is for tasks
            with suppress(TimeoutError):
                async with asyncio.timeout(REVIEW_INTERVAL):
                    await self._woken.wait()
            await asyncio.sleep(GATHERING)

    def review(self) -> None:
        now = time.monotonic()
        least_time = self._gather_loads(now)
        busy, expiring = self._review_crews(least_time, now)
        for fleet in self.fleets:
            if self.plain is None and not fleet.backend.one_job:  # Dask is starting, and more tasks are on their way
                continue
            pools, wanted = fleet.ledger.pools, {}
            for shape in dict.fromkeys([*self.loads, *busy]):
                if shape.pool in pools:
                    loads = [load for _, load in self.loads.get(shape, ())]
                    stalled = now - self._stalled_since.get(shape, now)
                    max_tasks = pools[shape.pool].max_tasks
                    wanted[shape] = jobs_wanted(shape, loads, busy[shape], stalled, max_tasks, expiring[shape])
            for name, pool in pools.items():
                if name in self.held or pool.min_jobs:
                    self._apply_floor(name, pool.min_jobs, wanted, expiring)
            fleet.ledger.set_wants(wanted, self.held, now, self.loads)
            fleet.wake()

    def plain_shape(self, pool: str) -> Shape:
        return self._dispatcher.routes.main.plain_shape(pool, self._defaults)

    def _apply_floor(self, pool: str, min_jobs: int, wanted: dict[Shape, int], expiring: Counter[Shape]) -> None:
        try:
            plain = self.plain_shape(pool)
        except NoPoolFits as error:
            self._say_once(f"pool {pool!r} cannot keep its min_jobs: {error}")
            return
        if plain not in self.loads and (refusal := self.refusal([plain])):  # no task is there to fail with it
            self._say_once(str(refusal))
        others = [shape for shape in wanted if shape.pool == pool and shape != plain]
        if pool not in self.held:
            floor = min_jobs + min(expiring[plain], min_jobs) - sum(wanted[shape] for shape in others)
            wanted[plain] = max(wanted.get(plain, 0), floor)
            return
        wanted[plain] = self.held[pool] + min(expiring[plain], self.held[pool])
        if not self.held[pool]:  # otherwise, tasks that these jobs cannot run still get jobs that can
            wanted.update(dict.fromkeys(others, 0))

    def _gather_loads(self, now: float) -> dict[Shape, float]:
        """Also returns, for each shape, the least time that any of its waiting tasks needs."""
        self.loads = defaultdict(list)
        least_time: dict[Shape, float] = {}
        stalled, self._stalled_since = self._stalled_since, {}

        def note_stall(shape: Shape, load: Load, running_since: float) -> None:
            if load.waiting and load.seconds is None:
                since = self._stalled_since.get(shape) or stalled.get(shape, now)
                self._stalled_since[shape] = min(since, running_since)

        for line in list(self._dispatcher.ready.lines.values()):
            if line.waiting and (refusal := self.refusal(line.route.shapes)):
                for work in self._dispatcher.ready.remove_all(line):
                    work.sink._fail(work, refusal)
            for shape in line.route.shapes:
                load = Load(line.route.task, line.waiting, len(line.running), _expected(line, now))
                # Tasks that come a few of a kind never have a history of their own. Others on such jobs are the guide.
                if load.seconds is None and line.waiting <= BLIND_JOBS and (self._history[shape].mean or 0) > 1:
                    load = load._replace(seconds=self._history[shape].mean)
                note_stall(shape, load, next(iter(line.running.values()), now))
                self.loads[shape].append((line.group, load))
                if line.waiting:
                    least_time[shape] = min(least_time.get(shape, line.time_needed), line.time_needed)
        for dask_load in self.plain.loads(self._dispatcher.routes.route, self._defaults) if self.plain else ():
            route, waiting, running, seconds, fail = dask_load
            if waiting and (refusal := self.refusal(route.shapes, revive=True)):
                fail(refusal)
            for shape in route.shapes:
                self.loads[shape].append(("Dask tasks", load := Load(route.task, waiting, running, seconds)))
                note_stall(shape, load, now)
        for text, level in self.plain.take_notices() if self.plain else ():
            self._dispatcher.journal.write(Notice(text=text, level=level))
        return least_time

    def _review_plain(self, crew: ConnectedJob, now: float) -> tuple[bool, bool]:
        """Whether a job is busy with plain Dask tasks, and whether it is spent for them."""
        if self.plain is None or not self.plain.is_in_use:
            return False, False
        job, ledger = crew.job, crew.fleet.ledger
        leaving = job.state != "running" or crew.leaving or job.shape.dedicated
        kept = bool(self.held.get(job.shape.pool, ledger.pools[job.shape.pool].min_jobs))
        times = {}
        if crew.ends_at is not None and not crew.fleet.backend.one_job:
            life, lead = crew.time_left(crew.joined), self._queue_time[job.shape].mean or 0.0
            times = {"time_left": crew.time_left(now), "life": life, "lead": min(lead, life / 4)}
        addresses = [worker.address for worker in crew.workers]
        busy, spent, discarded = self.plain.review(addresses, job.shape, leaving, kept, **times)
        if discarded and job.state == "running":
            ledger.drain(job, now)
        return busy, spent

    def _review_crews(self, least_time: dict[Shape, float], now: float) -> tuple[Counter[Shape], Counter[Shape]]:
        """Tell the ledger which jobs are idle or spent, and let drained ones go.

        Counts the busy ones, and those so near their end that a successor is due.
        """
        busy, expiring = Counter[Shape](), Counter[Shape]()
        for job, crew in self.crews.items():
            is_busy, (busy_with_dask, spent_for_dask) = False, self._review_plain(crew, now)
            for worker in crew.workers:
                if worker.holds or busy_with_dask:
                    worker.last_active, is_busy = now, True
            job.idle_since = None if is_busy else max(worker.last_active for worker in crew.workers)
            self._follow_walltime(crew, now)
            needed = least_time.get(job.shape)
            is_ageing = crew.ends_at is not None and not crew.is_new(now) and not crew.fleet.backend.one_job
            to_spare = crew.time_left(now) - (needed or 0.0) if is_ageing else math.inf
            job.spent = to_spare < 0 or crew.tasks_left == 0 or crew.leaving or spent_for_dask
            if job.state == "running" and not job.spent:
                busy[job.shape] += is_busy
                # Its successor is ordered as long ahead as jobs have lately taken to start.
                is_late = to_spare < ((crew.ends_at or now) - crew.joined) / 4
                job.expiring = is_late and (job.expiring or to_spare < 1.25 * self._queue_time[job.shape].longest)
                expiring[job.shape] += job.expiring
                if needed and not is_busy:  # it may have turned a task down for want of time that it now has
                    self._dispatcher.has_room(crew.workers[0])
            if job.state == "draining" and job.idle_since is not None and crew not in self._retiring:
                self._retiring.add(crew)
                self._dispatcher.spawn(self._retire(crew))
            elif job.state == "running" and not crew.is_complete:
                self._give_up_assembly(crew, now)
        return busy, expiring

    def _follow_walltime(self, crew: ConnectedJob, now: float) -> None:
        """The batch system knows best: it applies its default, rounds up, and may extend a job."""
        told = crew.job.ends_at
        if told is not None and (crew.ends_at is None or abs(told - crew.ends_at) > CLOCK_TOLERANCE):
            crew.ends_at = told
            for worker in crew.workers:
                self._dispatcher.engine.tell(worker.address, TimeLeft(told - now))

    def _give_up_assembly(self, crew: ConnectedJob, now: float) -> None:
        job, ledger = crew.job, crew.fleet.ledger
        needs_all = job.shape.dedicated or any(load.task.ranks for _, load in self.loads.get(job.shape, ()))
        if needs_all and now - (job.started or crew.joined) > ledger.start_timeout:
            ledger.drain(job, now)
            arrived = f"only {len(crew.workers)} of the {job.shape.workers} workers of job {job.id} connected"
            ledger.stop(job.shape, f"{arrived} within `start_timeout` of its start", now)

    async def _retire(self, crew: ConnectedJob) -> None:
        addresses = [worker.address for worker in crew.workers]
        held = self.held.get(crew.job.shape.pool)
        if self.plain and not await self.plain.retire(addresses, crew.job.spent or held is not None, abandon=held == 0):
            crew.fleet.ledger.undrain(crew.job, time.monotonic())
            crew.job.idle_since = None  # until the next review, or it would be drained again at once
            for worker in crew.workers:
                worker.last_active = time.monotonic()
                self._dispatcher.has_room(worker)
        else:
            self.dismiss(crew)
        self._retiring.discard(crew)

    def dismiss(self, crew: ConnectedJob) -> None:
        crew.leaving = True
        for worker in crew.workers:
            self._dispatcher.engine.scheduler.expected_to_leave.add(worker.address)
            self._dispatcher.engine.tell(worker.address, Leave())
        crew.fleet.ledger.dismiss(crew.job, time.monotonic(), timing.EXIT_GRACE)
        crew.fleet.hurry()

    def refusal(self, shapes: Iterable[Shape], revive: bool = False) -> PoolFailed | None:
        """The error for tasks whose pools have all stopped. With `revive`, one that stopped long ago is tried again."""
        reasons, pool = [], ""
        for shape in shapes:
            health = self.fleet_of(shape.pool).ledger.health.get(shape)
            if health and health.stopped and revive and time.monotonic() - health.stopped_at > timing.RECOVERY:
                health.stopped = None
            if not (health and health.stopped):
                return None
            pool = pool or shape.pool
            reasons.append(f"pool {shape.pool!r} has stopped: {health.stopped}")
        advice = f"Mend the pool's settings; `teamster script {pool}` shows its script, and `teamster doctor` tries it."
        return PoolFailed("\n".join([*reasons, advice]))

    def task_ended(self, shape: Shape, calls: int, seconds: float) -> None:
        self._stalled_since.pop(shape, None)
        self._history[shape].add(calls, seconds)

    def welcome(self, address: str, hello: Hello) -> None:
        now, engine = time.monotonic(), self._dispatcher.engine
        fleet = next((fleet for fleet in self.fleets if hello.job in fleet.ledger.jobs), None)
        job = fleet and fleet.ledger.jobs[hello.job]
        if not fleet or not job or not fleet.ledger.connected(job, hello.job_id, now):
            engine.tell(address, Leave())
            return
        if job not in self.crews:
            max_tasks = 1 if job.shape.dedicated else fleet.ledger.pools[job.shape.pool].max_tasks
            ends_at = None if hello.time_left is None else now + hello.time_left
            self.crews[job] = ConnectedJob(job, fleet, now, max_tasks, ends_at)
            if job.spared_until:  # adopted, and so not new
                self.crews[job].untouched = False
                self.crews[job].tasks_left = 0 if job.shape.dedicated and hello.orphans else max_tasks
            else:
                self._queue_time[job.shape].add(1, now - job.submission.made)
        crew = self.crews[job]
        crew.workers.append(worker := WorkerState(address, crew, hello.node, hello.memory, hello.knows_gpus))
        if crew.ends_at is not None and hello.time_left is None:
            engine.tell(address, TimeLeft(crew.ends_at - now))
        if job.shape.gpus and not hello.knows_gpus:
            self._say_once(
                f"jobs of pool {job.shape.pool!r} are not told which GPUs are theirs, so each runs one GPU task at a "
                "time and leaves CUDA_VISIBLE_DEVICES as it is"
            )
        self._dispatcher.add_worker(worker, hello.orphans)
        fleet.publish()
        if job.ends_at is None:
            fleet.hurry()

    def worker_lost(self, worker: WorkerState) -> None:
        crew, now = worker.crew, time.monotonic()
        crew.workers.remove(worker)
        crew.tasks_lost += len(worker.batches)
        if crew.workers:
            if crew.job.state == "running":
                crew.fleet.ledger.drain(crew.job, now)
        else:
            del self.crews[crew.job]
            crew.fleet.ledger.dismiss(crew.job, now, timing.EXIT_GRACE)
        self._dispatcher.remove_worker(worker)
        crew.fleet.hurry()
        self.wake()

    def _jobs_changed(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.state == "ended" or (job.state == "ending" and job.cause):
                for worker in self.crews[job].workers if job in self.crews else ():
                    self._dispatcher.spawn(self._dispatcher.engine.drop(worker.address))
        self.wake()

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._dispatcher.journal.write(Notice(text=text, level="warning"))


def _expected(line: TaskQueue, now: float) -> float | None:
    """How long each call of a line will take. Its history is not believed while all that run are far overdue."""
    if line.route.task.duration:
        return line.route.task.duration
    overdue = line.running and now - next(reversed(line.running.values())) > 1 + 4 * line.timing.longest
    return None if overdue else line.timing.mean
