"""Applies what a pipeline has left to the jobs: which to order ahead, which idle ones to hold, and which to release."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from teamster.fleet import timing
from teamster.fleet.fleet import Fleet
from teamster.fleet.jobs import Job, LaterJobs
from teamster.journal.events import JobsAhead
from teamster.model.pool import Pool, has_own_idle_timeout
from teamster.model.shape import Shape
from teamster.scheduler import later_jobs
from teamster.scheduler.forecast.near_future import NearFuture
from teamster.scheduler.later_jobs import Prospect
from teamster.scheduler.queue import TaskQueue

RELEASE_AFTER = 0.5
"""A job that nothing needs idles for so long, since the pipeline may not have heard yet that its task has ended."""


class _Order(NamedTuple):
    """Jobs were ordered ahead."""

    jobs: frozenset[Job]
    """Those of their shape at the last review. A count would miss a job that the fleet has replaced since."""
    has_lost_jobs: bool = False


class LookAhead:
    """Owns what has been ordered for tasks that are not ready yet. It runs on the scheduler's thread."""

    def __init__(self, future: NearFuture, keeps_jobs: bool) -> None:
        """`keeps_jobs` tells that `keep` is set, so that the next run may have a use for any job."""
        self._future, self._keeps_jobs = future, keeps_jobs
        self.ahead: list[JobsAhead] = []
        """At the last review, the jobs that were there for later targets."""
        self.releases_jobs = False
        """Whether all the work that is to come was known at the last review."""
        self._is_active = False
        self._orders: dict[Shape, _Order] = {}
        """For the shapes on which no task has ended since."""

    def tasks_ended(self, shape: Shape, seconds: float) -> None:
        self._orders.pop(shape, None)
        if seconds >= RELEASE_AFTER:
            self._future.task_ended()

    def wait_for_another_job(self, fleet: Fleet, pool: str) -> float | None:
        """How long it would take to exchange an idle job for one of another size. None if it might not leave."""
        waits = self._future.waits.get(pool)
        return waits.typical if waits and self.releases_jobs and not has_own_idle_timeout(fleet.pools[pool]) else None

    def slack(self, queue: TaskQueue, now: float) -> float:
        """How much later a queue's next call could start without delaying the run."""
        return self._future.time_to_end(queue.group, now) - (queue.expected or 0.0)

    def review(
        self, fleet: Fleet, wanted: Mapping[Shape, int], held: Mapping[str, int], has_plain_tasks: bool, now: float
    ) -> dict[Shape, LaterJobs]:
        """Give each idle job its timeout, and tell which jobs later tasks call for beside those that are `wanted`."""
        prospects = self._future.prospects(fleet, held, now)
        if prospects is None and not self._is_active:
            return {}
        jobs: defaultdict[Shape, list[Job]] = defaultdict(list)
        for job in fleet.jobs.values():
            fleet.set_idle_timeout(job, None)
            if job.state not in ("draining", "ending") and not (job.spent or job.is_unreachable):
                jobs[job.shape].append(job)
        self.ahead, self._is_active = [], prospects is not None
        self.releases_jobs = self._is_active and self._future.is_alone and not (has_plain_tasks or self._keeps_jobs)
        if prospects is None:
            self._orders.clear()
            return {}

        running = Counter({shape: sum(job.state == "running" for job in each) for shape, each in jobs.items()})
        later = {}
        for shape in dict.fromkeys([*jobs, *prospects]):
            waits = self._future.waits.get(shape.pool)
            if waits is None or shape.pool in held or shape.pool not in fleet.pools:
                continue
            prospect = Prospect(prospects.get(shape, ()), self._future.age(now), waits, wanted.get(shape, 0))
            later[shape] = self._order(shape, jobs[shape], prospect)
            idle = [job for job in jobs[shape] if job.state == "running" and job.idle_since is not None]
            if idle and not has_own_idle_timeout(fleet.pools[shape.pool]):
                elsewhere = later_jobs.missed_by_others(shape, prospects, running, prospect)
                for job, timeout in self._timeouts(idle, running[shape] - len(idle), prospect, elsewhere, now):
                    fleet.set_idle_timeout(job, timeout)
        return later

    def _order(self, shape: Shape, jobs: list[Job], prospect: Prospect) -> LaterJobs:
        order, keep = later_jobs.to_order(prospect, shape).jobs, later_jobs.to_leave_pending(prospect)
        # If jobs that were ordered ahead have gone, the estimate was wrong, and others would only go the same way.
        if earlier := self._orders.get(shape):
            self._orders[shape] = _Order(frozenset(jobs), earlier.has_lost_jobs or not earlier.jobs.issubset(jobs))
            order = 0 if self._orders[shape].has_lost_jobs else order
        elif order > max(prospect.wanted, len(jobs)):
            self._orders[shape] = _Order(frozenset(jobs))

        coming = sum(job.state != "running" for job in jobs)
        if (early := min(coming, min(len(jobs), keep.jobs) - prospect.wanted)) > 0:
            self.ahead.append(JobsAhead(keep.target, shape.pool, ordered=early))
        return LaterJobs(order, keep.jobs)

    def _timeouts(
        self, idle: list[Job], busy: int, prospect: Prospect, elsewhere: float, now: float
    ) -> Iterator[tuple[Job, float]]:
        """For those idle jobs of one shape that are not to leave after the usual time. The last used are held first."""
        # Jobs that were ordered ahead are held further ahead, or their own short wait would get them released.
        within = prospect.waits.reach if idle[0].shape in self._orders else prospect.waits.typical
        need = later_jobs.to_hold(prospect._replace(waits=prospect.waits._replace(typical=within)))
        in_doubt = max(max(need.jobs, busy) + elsewhere, later_jobs.possibly_needed(prospect))
        # However soon the work seems to be due, waiting longer would cost more than coming back.
        timeout = max(2 * prospect.waits.typical, timing.SHRINK_DELAY)
        if not self.releases_jobs or in_doubt > need.jobs:
            timeout = max(timeout, Pool.idle_timeout)
        staying, held = busy, 0
        for job in sorted(idle, key=lambda job: job.idle_since or 0, reverse=True):
            if staying < need.jobs and (job.ends_at or math.inf) > now + need.time:
                held += staying >= prospect.wanted
                yield job, timeout
            elif staying >= in_doubt and self.releases_jobs:
                yield job, RELEASE_AFTER
                continue
            staying += 1
        if held and need.target:
            self.ahead.append(JobsAhead(need.target, idle[0].shape.pool, held=held))
