"""Between tasks and jobs: tells the fleets what is wanted, and takes in and lets go of workers."""

import asyncio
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
from teamster.tasks.crews import Crew, Worker
from teamster.tasks.demand import Load, jobs_wanted
from teamster.tasks.dispatcher import Dispatcher
from teamster.tasks.ready import Line, Timing
from teamster.worker.messages import Hello, Leave, TimeLeft

if TYPE_CHECKING:
    from teamster.engine.plain import PlainDask

REVIEW_INTERVAL = 0.25
GATHERING = 0.05
"""New demand is left to grow for so long, so that one array meets it."""
CLOCK_TOLERANCE = 5.0


class Staffing:
    def __init__(self, dispatcher: Dispatcher, fleets: list[Fleet], defaults: Resources) -> None:
        self.fleets = fleets
        """The backend's first."""
        self.crews: dict[Job, Crew] = {}
        self.held: dict[str, int] = {}
        """Job counts set by `scale`."""
        self.plain: PlainDask | None = None
        self.loads: dict[Shape, list[tuple[str, Load]]] = {}
        """At the last review, each with the name of its group."""
        self._dispatcher, self._defaults = dispatcher, defaults
        self._woken = asyncio.Event()
        self._stalled_since: dict[Shape, float] = {}
        self._history: defaultdict[Shape, Timing] = defaultdict(Timing)
        self._queue_time: defaultdict[Shape, Timing] = defaultdict(Timing)
        self._retiring: set[Crew] = set()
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
        busy = self._review_crews(least_time, now)
        self._stalled_since = {shape: self._stalled_since.get(shape, now) for shape in self.loads}
        for fleet in self.fleets:
            if self.plain is None and not fleet.backend.one_job:  # Dask is starting, and more tasks are on their way
                continue
            pools, wanted = fleet.ledger.pools, {}
            for shape in {*self.loads, *busy}:
                if shape.pool in pools:
                    loads = [load for _, load in self.loads.get(shape, ())]
                    stalled = now - self._stalled_since.get(shape, now)
                    wanted[shape] = jobs_wanted(shape, loads, busy[shape], stalled, pools[shape.pool].max_tasks)
            for name, pool in pools.items():
                if name in self.held or pool.min_jobs:
                    self._apply_floor(name, pool.min_jobs, wanted)
            fleet.ledger.set_wants(wanted, self.held.keys() & pools.keys(), now)
            fleet.wake()

    def plain_shape(self, pool: str) -> Shape:
        return self._dispatcher.routes.main.plain_shape(pool, self._defaults)

    def _apply_floor(self, pool: str, min_jobs: int, wanted: dict[Shape, int]) -> None:
        try:
            plain = self.plain_shape(pool)
        except NoPoolFits as error:
            self._say_once(f"pool {pool!r} cannot keep its min_jobs: {error}")
            return
        others = [shape for shape in wanted if shape.pool == pool and shape != plain]
        if pool not in self.held:
            wanted[plain] = max(wanted.get(plain, 0), min_jobs - sum(wanted[shape] for shape in others))
            return
        wanted[plain] = self.held[pool]
        if not self.held[pool]:  # otherwise, tasks that these jobs cannot run still get jobs that can
            wanted.update(dict.fromkeys(others, 0))

    def _gather_loads(self, now: float) -> dict[Shape, float]:
        """Also returns, for each shape, the least time that any of its waiting tasks needs."""
        self.loads = defaultdict(list)
        least_time: dict[Shape, float] = {}
        for line in list(self._dispatcher.ready.lines.values()):
            if line.waiting and (refusal := self.refusal(line.route.shapes)):
                for work in self._dispatcher.ready.remove_all(line):
                    work.sink._fail(work, refusal)
            for shape in line.route.shapes:
                load = Load(line.route.task, line.waiting, len(line.running), _expected(line, now))
                if load.seconds is None and (like := self._history[shape].mean) and like > 1:
                    load = load._replace(seconds=like)  # other tasks on such jobs are the best guide there is
                self.loads[shape].append((line.group, load))
                if line.waiting:
                    least_time[shape] = min(least_time.get(shape, line.time_needed), line.time_needed)
        for dask_load in self.plain.loads() if self.plain else ():
            task, waiting, running, seconds, fail = dask_load
            try:
                shapes = self._dispatcher.routes.route(task, "a Dask task").shapes
            except NoPoolFits as error:
                fail(error)
                continue
            if waiting and (refusal := self.refusal(shapes)):
                fail(refusal)
            for shape in shapes:
                self.loads[shape].append(("Dask tasks", Load(task, waiting, running, seconds)))
        return least_time

    def _review_crews(self, least_time: dict[Shape, float], now: float) -> Counter[Shape]:
        """Tell the ledger which jobs are idle or spent, and let drained ones go. Counts the busy ones."""
        busy: Counter[Shape] = Counter()
        for job, crew in self.crews.items():
            for worker in crew.workers:
                if worker.holds or (self.plain and self.plain.is_busy(worker.address)):
                    worker.last_active = now
            last_active = max((worker.last_active for worker in crew.workers), default=0.0)
            job.idle_since = None if last_active == now else last_active
            self._follow_walltime(crew, now)
            # Its successor is ordered as long ahead as jobs have lately taken to start.
            lead = min(self._queue_time[job.shape].mean or 0.0, ((crew.ends_at or now) - crew.joined) / 4)
            needed = least_time.get(job.shape, 0.0) + (lead if job.idle_since is None else 0.0)
            out_of_time = crew.time_left(now) < needed and not crew.is_new(now) and not crew.fleet.backend.one_job
            job.spent = out_of_time or crew.tasks_left == 0 or crew.leaving
            busy[job.shape] += job.idle_since is None and job.state == "running" and not job.spent
            if job.state == "draining" and job.idle_since is not None and crew not in self._retiring:
                self._retiring.add(crew)
                self._dispatcher.spawn(self._retire(crew))
            elif (
                job.state == "running" and not crew.is_complete and now - crew.joined > crew.fleet.ledger.start_timeout
            ):
                self._give_up_assembly(crew, now)
        return busy

    def _follow_walltime(self, crew: Crew, now: float) -> None:
        """The batch system knows best: it applies its default, rounds up, and may extend a job."""
        told = crew.job.ends_at
        if told is not None and (crew.ends_at is None or abs(told - crew.ends_at) > CLOCK_TOLERANCE):
            crew.ends_at = told
            for worker in crew.workers:
                self._dispatcher.engine.tell(worker.address, TimeLeft(told - now))

    def _give_up_assembly(self, crew: Crew, now: float) -> None:
        job, ledger = crew.job, crew.fleet.ledger
        if job.shape.dedicated:
            ledger.drain(job, now)
            arrived = f"only {len(crew.workers)} of the {job.shape.workers} workers of job {job.id} connected"
            ledger.stop(job.shape, f"{arrived} within `start_timeout` of its start", now)

    async def _retire(self, crew: Crew) -> None:
        addresses = [worker.address for worker in crew.workers]
        if self.plain and not await self.plain.retire(addresses):
            crew.fleet.ledger.undrain(crew.job, time.monotonic())
            for worker in crew.workers:
                worker.last_active = time.monotonic()
                self._dispatcher.has_room(worker)
        else:
            self.dismiss(crew)
        self._retiring.discard(crew)

    def dismiss(self, crew: Crew) -> None:
        crew.leaving = True
        for worker in crew.workers:
            self._dispatcher.engine.scheduler.expected_to_leave.add(worker.address)
            self._dispatcher.engine.tell(worker.address, Leave())
        crew.fleet.ledger.dismiss(crew.job, time.monotonic(), timing.EXIT_GRACE)
        crew.fleet.hurry()

    def refusal(self, shapes: Iterable[Shape], revive: bool = False) -> PoolFailed | None:
        """The error for tasks whose pools have all stopped. With `revive`, one that stopped long ago is tried again."""
        reasons = []
        for shape in shapes:
            health = self.fleet_of(shape.pool).ledger.health.get(shape)
            if health and health.stopped and revive and time.monotonic() - health.stopped_at > timing.RECOVERY:
                health.stopped = None
            if not (health and health.stopped):
                return None
            reasons.append(f"pool {shape.pool!r} has stopped: {health.stopped}")
        advice = "Mend the pool's settings; `teamster script POOL` shows its script, and `teamster doctor` tries it."
        return PoolFailed("\n".join([*reasons, advice]))

    def task_ended(self, shape: Shape, calls: int, seconds: float) -> None:
        self._stalled_since.pop(shape, None)
        self._history[shape].add(calls, seconds)

    def welcome(self, address: str, hello: Hello) -> None:
        now, engine = time.monotonic(), self._dispatcher.engine
        fleet = next((fleet for fleet in self.fleets if hello.job in fleet.ledger.jobs), None)
        job = fleet and fleet.ledger.jobs[hello.job]
        if not fleet or not job or not fleet.ledger.connected(job, now):
            engine.tell(address, Leave())
            return
        if job not in self.crews:
            max_tasks = 1 if job.shape.dedicated else fleet.ledger.pools[job.shape.pool].max_tasks
            ends_at = None if hello.time_left is None else now + hello.time_left
            self.crews[job] = Crew(job, fleet, now, max_tasks, ends_at)
            if job.spared_until:  # adopted, and so not new
                self.crews[job].untouched = False
                self.crews[job].tasks_left = 0 if job.shape.dedicated and hello.orphans else max_tasks
            self._queue_time[job.shape].add(1, now - job.submission.made)
        crew = self.crews[job]
        job.id = job.id or hello.job_id
        crew.workers.append(worker := Worker(address, crew, hello.node, hello.memory, hello.knows_gpus))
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

    def worker_lost(self, worker: Worker) -> None:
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


def _expected(line: Line, now: float) -> float | None:
    """How long each call of a line will take. Its history is not believed while all that run are far overdue."""
    if line.route.task.duration:
        return line.route.task.duration
    overdue = line.running and now - max(line.running.values()) > 1 + 4 * line.timing.longest
    return None if overdue else line.timing.mean
