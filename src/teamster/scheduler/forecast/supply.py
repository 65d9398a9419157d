"""The jobs that an estimate may count on, and the accounts that it keeps of them."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from teamster.model.resources import Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.scheduler.demand import WORTH_A_JOB

_TOLERANCE = 1e-6


class PoolTerms(NamedTuple):
    max_jobs: int
    wait: float = 0.0
    """From the submission of a job until it takes tasks."""
    overhead: float = 0.0
    """For how long each job holds its allocation while it starts and ends."""
    idle_timeout: float = 0.0
    """For how long a job stays after its last task, even if nothing will need it."""
    max_tasks: int | None = None
    kept: tuple[Shape, int] | None = None
    """The jobs that it has with nothing to do."""
    is_shared: bool = False
    """Its one job is a machine or allocation that is there anyway, so only what tasks hold is counted."""
    lateness: float = 0.0
    """How long after its work a job that was ordered ahead comes, since the order allows for a short wait."""


class PresentJobs(NamedTuple):
    """The jobs of one shape that have been submitted."""

    running: int = 0
    pending: int = 0
    due: float = 0.0
    """In how many seconds the pending ones are expected."""


class Supply(NamedTuple):
    route: Callable[[Resources], Route]
    """Raises `NoPoolFits`."""
    terms: Callable[[str], PoolTerms]
    max_jobs: int | None = None
    """Over all pools that are not shared."""
    limits: Mapping[str, float] = {}
    present: Mapping[Shape, PresentJobs] = {}


@dataclass
class Usage:
    """What a pool is expected to be charged for."""

    tasks: int = 0
    jobs: int = 0
    core_seconds: float = 0.0
    gpu_seconds: float = 0.0

    def add_job_time(self, shape: Shape, seconds: float) -> None:
        self.core_seconds += seconds * shape.cores * shape.nodes
        self.gpu_seconds += seconds * shape.gpus.number * shape.nodes

    def add(self, other: "Usage") -> None:
        self.tasks += other.tasks
        self.jobs += other.jobs
        self.core_seconds += other.core_seconds
        self.gpu_seconds += other.gpu_seconds

    def share(self, part: "Usage", whole: "Usage") -> "Usage":
        """So much of this as `part` is of `whole`. Tasks that took no time share by their number."""
        by_number = part.tasks / whole.tasks
        cores = part.core_seconds / whole.core_seconds if whole.core_seconds else by_number
        gpus = part.gpu_seconds / whole.gpu_seconds if whole.gpu_seconds else by_number
        return Usage(part.tasks, part.jobs if self.jobs else 0, cores * self.core_seconds, gpus * self.gpu_seconds)


@dataclass(slots=True)
class _IdleJobs:
    number: int
    since: float
    count_against_limit: bool = True


class PoolAccount:
    """Counts a pool's jobs against its `max_jobs`.

    An idle job counts for one more wait, since no job of another shape could take its place any sooner.
    """

    def __init__(self, terms: PoolTerms) -> None:
        self.terms = terms
        self.usage = Usage()
        self.busy = 0
        self.idle = 0
        self._idle_jobs: deque[_IdleJobs] = deque()
        self._changed = 0.0

    def room(self, now: float) -> int:
        while self._idle_jobs and self._idle_jobs[0].since + self.terms.wait <= now:
            jobs = self._idle_jobs.popleft()
            jobs.count_against_limit = False
            self.idle -= jobs.number
        return max(self.terms.max_jobs - self.busy - self.idle, 0)

    def next_room(self, now: float) -> float:
        """When an idle job next ceases to count."""
        self.room(now)
        return self._idle_jobs[0].since + self.terms.wait if self._idle_jobs else math.inf

    def add_idle(self, jobs: _IdleJobs) -> None:
        self._idle_jobs.append(jobs)
        self.idle += jobs.number

    def add_busy(self, jobs: int, now: float) -> None:
        if self.terms.kept:
            shape, kept = self.terms.kept
            seconds = max(now - max(self._changed, self.terms.wait), 0.0)
            self.usage.add_job_time(shape, max(kept - self.busy, 0) * seconds)
        self.busy += jobs
        self._changed = now

    def close(self, now: float, held: Usage) -> None:
        """`held` is what its tasks have taken."""
        self.add_busy(0, now)
        self.usage.tasks = held.tasks
        if self.terms.is_shared:
            self.usage = Usage(held.tasks, 0, held.core_seconds, held.gpu_seconds)


@dataclass(eq=False)
class ShapeAccount:
    """The jobs of one shape. A task takes a fraction of one, and the tasks are taken to be packed into the fewest."""

    shape: Shape
    pool: PoolAccount
    present: PresentJobs
    backlog: float = 0.0
    """For how long one job would run the tasks that are ready or running."""
    used: float = 0.0
    busy: int = 0
    next_jobs: float = -math.inf
    """When those that were last ordered come."""
    _idle: list[_IdleJobs] = field(default_factory=list)
    _changed: float = 0.0
    _jobs: int = 0
    _tasks: int = 0

    def room(self, now: float, wanted: float, overall: float) -> float:
        """How much of a job, or how many, tasks that want so much can take. All pools may have `overall` more jobs."""
        present, terms = self.present, self.pool.terms
        most = self.busy + min(self.pool.room(now) + self._idle_in_limit(), overall)
        if now < terms.wait:
            self.next_jobs = terms.wait
            most = min(most, present.running + (present.pending if now >= present.due else 0))
        elif terms.lateness and min(most, self.used + wanted - _TOLERANCE) > (
            there := self.busy + self._idle_in_limit()
        ):
            if now > self.next_jobs + terms.lateness:
                self.next_jobs = now + terms.lateness
            most = there if now < self.next_jobs else most
        if not self.shape.dedicated:
            worthwhile = max(math.ceil(self.backlog / WORTH_A_JOB - _TOLERANCE), 1)
            most = min(most, max(worthwhile, self.busy + self._idle_in_limit(), present.running))
        return max(most, self.busy) - self.used + _TOLERANCE

    def _idle_in_limit(self) -> int:
        count = 0
        for jobs in reversed(self._idle):
            if not jobs.count_against_limit:
                break
            count += jobs.number
        return count

    def use(self, amount: float, now: float) -> None:
        """Take so many jobs' worth of room or, if it is negative, give it back."""
        self.used += amount
        change = math.ceil(self.used - _TOLERANCE) - self.busy
        if not change:
            return
        self._charge(self.busy * (now - self._changed))
        self._changed = now
        self.pool.add_busy(change, now)
        self.busy += change
        if change > 0:
            self._take_jobs(change, now)
        else:
            self._idle.append(_IdleJobs(-change, now))
            self.pool.add_idle(self._idle[-1])

    def _take_jobs(self, number: int, now: float) -> None:
        terms, kept, new = self.pool.terms, 0, 0
        while number and self._idle:
            jobs = self._idle[-1]
            taken, idle_for = min(number, jobs.number), now - jobs.since
            if self.shape.dedicated:
                new += taken
            else:
                held = taken if idle_for <= terms.idle_timeout else min(taken, self._worth_holding(idle_for, kept))
                kept, new = kept + held, new + taken - held
                self._charge(held * idle_for + (taken - held) * terms.idle_timeout)
            number -= taken
            jobs.number -= taken
            self.pool.idle -= taken if jobs.count_against_limit else 0
            if not jobs.number:
                self._idle.pop()
        self._add_jobs(new + number)

    def _worth_holding(self, idle_for: float, kept: int) -> int:
        """No job is held if a new one would come in time, nor more than will work for as long as they idled."""
        return 0 if idle_for > self.pool.terms.wait else max((math.ceil(self.backlog / idle_for) or 1) - kept, 0)

    def count_tasks(self, tasks: int) -> None:
        """However few run at once, `max_tasks` uses up jobs."""
        self._tasks += tasks
        if self.pool.terms.max_tasks:
            self._add_jobs(max(math.ceil(self._tasks / self.pool.terms.max_tasks) - self._jobs, 0))

    def _add_jobs(self, number: int) -> None:
        self._jobs += number
        self.pool.usage.jobs += number
        self._charge(number * self.pool.terms.overhead)

    def close(self, now: float) -> None:
        if not self.shape.dedicated:
            self._charge(sum(jobs.number * min(now - jobs.since, self.pool.terms.idle_timeout) for jobs in self._idle))

    def _charge(self, job_seconds: float) -> None:
        self.pool.usage.add_job_time(self.shape, job_seconds)
