"""Turns the waiting and running tasks into a number of jobs for each shape, and finds the jobs that may go."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter

from teamster.fleet.fleet import Fleet
from teamster.fleet.fleets import Fleets
from teamster.fleet.jobs import Job
from teamster.model.errors import NoPoolFits, PoolFailed
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.scheduler import packing
from teamster.scheduler.demand import BLIND_JOBS, Load, jobs_wanted
from teamster.scheduler.interfaces import PlainTasks
from teamster.scheduler.limits import Limits
from teamster.scheduler.look_ahead import LookAhead
from teamster.scheduler.queue import TaskQueue, Timing
from teamster.scheduler.routes import Routes
from teamster.scheduler.workers import ConnectedJob, WorkerState

WORTH_WAITING = 1 / 3
"""Tasks wait for jobs of their own size if they have work for this part of a queue wait."""


@dataclass
class Review:
    """What the scheduler is to do after a look at the jobs."""

    to_retire: list[ConnectedJob] = field(default_factory=list)
    to_visit: list[WorkerState] = field(default_factory=list)
    """Workers that may now take a task that they have turned down."""
    warnings: list[str] = field(default_factory=list)
    busy: Counter[Shape] = field(default_factory=Counter)
    expiring: Counter[Shape] = field(default_factory=Counter)
    """Counts the jobs that are so near their end that a successor is due."""


class Autoscaler:
    """Owns the demand and what `scale` holds, and gives the fleets their targets. On the scheduler's thread."""

    def __init__(
        self, fleets: Fleets, routes: Routes, defaults: Resources, limits: Limits, look_ahead: LookAhead
    ) -> None:
        self._limits, self._look_ahead = limits, look_ahead
        self._fleets, self._routes, self._defaults = fleets, routes, defaults
        self.held: dict[str, int] = {}
        """By pool, the job counts that `scale` has set."""
        self.has_whole_burst = False
        """Whether the first calls are known to be all there, so that their jobs need not wait for the engine."""
        self._awaited: defaultdict[str, list[int]] = defaultdict(list)
        """By pool, the job count that each running `wait_for_workers` needs."""
        self.loads: dict[Shape, list[tuple[TaskQueue | None, Load]]] = {}
        """At the last review, each with its queue. Plain Dask tasks have none."""
        self.limited: dict[TaskQueue, tuple[int, str]] = {}
        """At the last review, how many calls of each queue a limit held back, and which. They call for no job."""
        self._stalled_since: dict[Shape, float] = {}
        """For shapes on which tasks of unknown length wait: when a task last ended, or they began to wait."""
        self._granted: dict[Shape, Shape] = {}
        """For each shape, the sizes that its latest job really had."""
        self._task_time: defaultdict[Shape, Timing] = defaultdict(Timing)
        self._queue_time: defaultdict[Shape, Timing] = defaultdict(Timing)

    def plain_shape(self, pool: str) -> Shape:
        """The shape of the jobs that a pool has for no task in particular."""
        return self._routes.main.plain_shape(pool, self._defaults)

    def kept_jobs(self, pool: str) -> int:
        """How many jobs a pool has with nothing to do."""
        return self.held.get(pool, max([self._fleets.of(pool).pools[pool].min_jobs, *self._awaited[pool]]))

    def is_fixed(self, pool: str) -> bool:
        """Whether the user has said how many jobs a pool is to have."""
        return pool in self.held or bool(self.kept_jobs(pool))

    @contextmanager
    def keeping_at_least(self, pool: str, jobs: int) -> Iterator[None]:
        """Inside, the pool acts as if its `min_jobs` were at least `jobs`."""
        self._awaited[pool].append(jobs)
        try:
            yield
        finally:
            self._awaited[pool].remove(jobs)

    def hold(self, pool: str, jobs: int) -> str | None:
        """Keep so many jobs in a pool, whatever the demand. Returns a warning if the settings allow fewer."""
        fleet, most = self._fleets.of(pool), self._fleets.max_jobs(pool)
        fleet.restart(self.plain_shape(pool))
        self.held[pool] = min(jobs, most)
        if jobs > most and fleet.provider.scales:
            return f"scale({jobs}) is above the max_jobs of {most}, so pool {pool!r} holds {most}"
        return None

    def stop_holding(self, pool: str | None) -> None:
        if pool:
            self.held.pop(pool, None)
        else:
            self.held.clear()

    def count_waiting(self, shape: Shape) -> int:
        return sum(load.waiting for _, load in self.loads.get(shape, ()))

    def has_gangs(self, shape: Shape) -> bool:
        return any(load.task.ranks for _, load in self.loads.get(shape, ()))

    def refusal(self, shapes: Iterable[Shape], revive: bool = False) -> PoolFailed | None:
        """The error for tasks whose pools have all stopped. With `revive`, one that stopped long ago is tried again."""
        reasons, pool, advice = [], "", None
        for shape in shapes:
            why = self._fleets.of(shape.pool).why_stopped(shape, revive)
            if not why:
                return None
            pool = pool or shape.pool
            advice = advice or self._fleets.of(shape.pool).advice_for(shape)
            reasons.append(f"pool {shape.pool!r} has stopped: {why}")
        usual = (
            f"Fix the pool's settings. If they are in teamster.toml, `teamster script {pool}` shows its script, "
            "and `teamster doctor` tries it."
        )
        return PoolFailed("\n".join([*reasons, advice or usual]))

    def tasks_ended(self, shape: Shape, calls: int, seconds: float) -> None:
        self._stalled_since.pop(shape, None)
        self._task_time[shape].add(calls, seconds)

    def job_connected(self, job: Job, granted: Shape, now: float) -> None:
        self._granted[job.shape] = granted
        if not job.spared_until:  # the wait of an adopted job is not known
            self._queue_time[job.shape].add(1, now - job.submission.made)

    def review(
        self, queues: list[TaskQueue], jobs: Collection[ConnectedJob], plain: PlainTasks | None, now: float
    ) -> Review:
        """Tell the fleets how their jobs are used, and how many are wanted."""
        review = Review()
        self._apply_limits(queues)
        self._gather_loads(queues, plain, now)
        least_time = _least_time_needed([queue for queue in queues if self._may_start(queue)])
        for connected in jobs:
            self._review_job(connected, least_time.get(connected.job.shape), plain, review, now)
        for fleet in self._fleets:
            # While the engine starts, more tasks are on their way, and one array is to meet them all.
            if plain is not None or self.has_whole_burst or not fleet.provider.scales:
                wanted, later = self._targets_of(fleet, review, now), {}
                if fleet.provider.scales:
                    later = self._look_ahead.review(fleet, wanted, self.held, bool(plain and plain.is_in_use), now)
                fleet.set_targets(wanted, self.held, self.loads, later)
        self._pack(queues, jobs, review, now)
        self._choose_who_waits(queues, jobs, review, now)
        return review

    # Demand

    def _apply_limits(self, queues: list[TaskQueue]) -> None:
        limited = sorted((queue for queue in queues if queue.claims and queue.waiting), key=attrgetter("order"))
        shares = self._limits.share_out((queue.claims, queue.waiting) for queue in limited)
        self.limited = {}
        for queue, (allowed, reason) in zip(limited, shares, strict=True):
            if allowed < queue.waiting:
                self.limited[queue] = queue.waiting - allowed, reason

    def _may_start(self, queue: TaskQueue) -> int:
        return queue.waiting - self.limited[queue][0] if queue in self.limited else queue.waiting

    def _load_of(self, queue: TaskQueue, shape: Shape, now: float) -> Load:
        waiting, running, seconds = self._may_start(queue), len(queue.running), self._expected(queue, shape, now)
        if seconds and 0 < waiting < queue.waiting:  # the jobs for these calls will run those that are held back too
            seconds *= (queue.waiting + running) / (waiting + running)
        return Load(queue.route.task, waiting, running, seconds)

    def _gather_loads(self, queues: list[TaskQueue], plain: PlainTasks | None, now: float) -> None:
        self.loads = defaultdict(list)
        stalled_before, self._stalled_since = self._stalled_since, {}

        def add(shape: Shape, queue: TaskQueue | None, load: Load, running_since: float) -> None:
            self.loads[shape].append((queue, load))
            if load.waiting and load.seconds is None:
                since = self._stalled_since.get(shape) or stalled_before.get(shape, now)
                self._stalled_since[shape] = min(since, running_since)

        for queue in queues:
            for shape in queue.route.shapes:
                load = self._load_of(queue, shape, now)
                add(shape, queue, load, next(iter(queue.running.values()), now))
        if plain is None:
            return
        for route, waiting, running, seconds, fail in plain.loads(self._routes.route_with_all_tags, self._defaults):
            if waiting and (refusal := self.refusal(route.shapes, revive=True)):
                fail(refusal)
            for shape in route.shapes:
                add(shape, None, Load(route.task, waiting, running, seconds), now)

    def _expected(self, queue: TaskQueue, shape: Shape, now: float) -> float | None:
        """How long each call of a queue will take, if that is known."""
        # Its history is not believed while all that run are far overdue.
        longest = queue.timing.longest or queue.seconds or 0.0
        is_overdue = queue.running and now - next(reversed(queue.running.values())) > 1 + 4 * longest
        if (expected := queue.route.task.stated_duration if is_overdue else queue.expected) is not None:
            return expected
        # Tasks that come a few of a kind never have a history of their own. Others on such jobs are the guide.
        others = self._task_time[shape].mean or 0
        return others if queue.waiting <= BLIND_JOBS and others > 1 else None

    def _targets_of(self, fleet: Fleet, review: Review, now: float) -> dict[Shape, int]:
        wanted = {}
        for shape in dict.fromkeys([*self.loads, *review.busy]):
            if shape.pool in fleet.pools:
                loads = [load for _, load in self.loads.get(shape, ())]
                stalled = now - self._stalled_since.get(shape, now)
                max_tasks = fleet.pools[shape.pool].max_tasks
                busy, expiring = review.busy[shape], review.expiring[shape]
                granted = self._granted.get(shape, shape)
                if granted != shape:  # a task keeps the memory that it would have had
                    loads = [
                        load._replace(task=replace(load.task, memory=shape.memory_for(load.task))) for load in loads
                    ]
                wanted[shape] = jobs_wanted(granted, loads, busy, stalled, max_tasks, expiring)
        for pool in fleet.pools:
            if pool in self.held or self.kept_jobs(pool):
                self._keep_jobs(pool, wanted, review)
        return wanted

    def _keep_jobs(self, pool: str, wanted: dict[Shape, int], review: Review) -> None:
        """Apply `scale` or `min_jobs` to what the tasks call for."""
        try:
            plain = self.plain_shape(pool)
        except NoPoolFits as error:
            review.warnings.append(f"pool {pool!r} cannot keep its min_jobs: {error}")
            return
        if plain not in self.loads and (refusal := self.refusal([plain])):  # no task is there to fail with it
            review.warnings.append(str(refusal))
        others = [shape for shape in wanted if shape.pool == pool and shape != plain]
        kept = self.kept_jobs(pool)
        with_successors = kept + min(review.expiring[plain], kept)
        if pool not in self.held:
            wanted[plain] = max(wanted.get(plain, 0), with_successors - sum(wanted[shape] for shape in others))
            return
        wanted[plain] = with_successors
        if not kept:  # otherwise, tasks that these jobs cannot run still get jobs that can
            wanted.update(dict.fromkeys(others, 0))

    # Jobs

    def _review_job(
        self, connected: ConnectedJob, time_needed: float | None, plain: PlainTasks | None, review: Review, now: float
    ) -> None:
        """`time_needed` is the least that any waiting task of its shape needs."""
        job, fleet = connected.job, connected.fleet
        busy_with_plain = spent_for_plain = is_busy = False
        if plain and plain.is_in_use:
            busy_with_plain, spent_for_plain = self._review_plain(connected, plain, now)
        for worker in connected.workers:
            if worker.capacity.reservations or busy_with_plain:
                worker.last_active, is_busy = now, True
        idle_since = None if is_busy else max(worker.last_active for worker in connected.workers)

        time_to_spare = math.inf
        if connected.ends_at is not None and not connected.is_new(now) and fleet.provider.replaces_jobs:
            time_to_spare = connected.time_left(now) - (time_needed or 0.0)
        spent = time_to_spare < 0 or connected.tasks_left == 0 or connected.is_leaving or spent_for_plain
        expiring = job.expiring
        if job.state == "running" and not spent:
            expiring = self._is_expiring(connected, time_to_spare, now)
            review.busy[job.shape] += 1 if is_busy else 0
            review.expiring[job.shape] += 1 if expiring else 0
            if time_needed and not is_busy:
                review.to_visit.append(connected.workers[0])
        fleet.set_use(job, idle_since=idle_since, spent=spent, expiring=expiring)

        if job.state == "draining" and not is_busy and not connected.is_retiring:
            review.to_retire.append(connected)
        elif job.state == "running" and not connected.is_complete:
            self._limit_assembly(connected, now)

    def _pack(self, queues: list[TaskQueue], jobs: Collection[ConnectedJob], review: Review, now: float) -> None:
        passed_over = packing.passed_over(queues, jobs, now) if self._look_ahead.releases_jobs else set()
        for connected in jobs:
            if connected.is_passed_over and connected not in passed_over:
                review.to_visit += connected.workers
            connected.is_passed_over = connected in passed_over

    def _choose_who_waits(
        self, queues: list[TaskQueue], jobs: Collection[ConnectedJob], review: Review, now: float
    ) -> None:
        """A larger job is kept from long work only where it can leave instead, and the run ends no later for it."""
        by_shape = defaultdict(list)
        for queue in queues:
            by_shape[queue.route.shapes[0]].append(queue)
        hurried: set[Shape] = set()
        for shape, alike in by_shape.items():
            wait = self._look_ahead.wait_for_another_job(self._fleets.of(shape.pool), shape.pool)
            wait = math.inf if wait is None or self.kept_jobs(shape.pool) else wait
            work = sum(self._may_start(queue) * (queue.expected or 0.0) for queue in alike)
            backlog = work / (sum(len(queue.running) for queue in alike) + 1)
            for queue in alike:
                is_long = max(backlog, queue.expected or 0.0) > WORTH_WAITING * wait
                # The estimate may allow for this very wait, so the slack has to be clearly more.
                has_slack = self._look_ahead.slack(queue, now) > 1.5 * wait
                could_wait, queue.can_wait = queue.can_wait, is_long and has_slack
                if could_wait and not queue.can_wait:
                    hurried.update(queue.route.shapes)
        for connected in jobs if hurried else ():
            if any(shape != connected.job.shape and connected.job.shape.serves(shape) for shape in hurried):
                review.to_visit += connected.workers

    def _is_expiring(self, connected: ConnectedJob, time_to_spare: float, now: float) -> bool:
        """Its successor is ordered as long ahead as jobs have lately taken to start, within its last quarter."""
        job, life = connected.job, (connected.ends_at or now) - connected.joined
        if time_to_spare >= life / 4:
            return False
        return job.expiring or time_to_spare < 1.25 * self._queue_time[job.shape].longest

    def _review_plain(self, connected: ConnectedJob, plain: PlainTasks, now: float) -> tuple[bool, bool]:
        """Whether a job is busy with plain Dask tasks, and whether it is spent for them."""
        job = connected.job
        is_closed = job.state != "running" or connected.is_leaving or job.shape.dedicated
        times = {}
        if connected.ends_at is not None and connected.fleet.provider.replaces_jobs:
            life, lead = connected.time_left(connected.joined), self._queue_time[job.shape].mean or 0.0
            times = {"time_left": connected.time_left(now), "life": life, "lead": min(lead, life / 4)}
        addresses = [worker.address for worker in connected.workers]
        is_kept = bool(self.kept_jobs(job.shape.pool))
        busy, spent, discarded = plain.review(addresses, job.shape, is_closed, is_kept, **times)
        if discarded:
            connected.fleet.drain(job)
        return busy, spent

    def _limit_assembly(self, connected: ConnectedJob, now: float) -> None:
        """Give up on a job whose workers are all needed, and have not all connected in time."""
        job, fleet = connected.job, connected.fleet
        needs_all = job.shape.dedicated or self.has_gangs(job.shape)
        if needs_all and now - (job.started or connected.joined) > fleet.start_timeout:
            fleet.drain(job)
            arrived = f"only {len(connected.workers)} of the {job.shape.workers} workers of job {job.id} connected"
            fleet.stop(job.shape, f"{arrived} within `start_timeout` of its start")


def _least_time_needed(queues: list[TaskQueue]) -> dict[Shape, float]:
    least: dict[Shape, float] = {}
    for queue in queues:
        if queue.waiting:
            for shape in queue.route.shapes:
                least[shape] = min(least.get(shape, math.inf), queue.time_needed)
    return least
