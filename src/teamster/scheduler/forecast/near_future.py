"""The demand for jobs over the next few queue waits, kept fresh at a small cost."""

import math
import time
from collections.abc import Mapping, Sequence

from teamster.fleet.fleet import Fleet
from teamster.history.queue_waits import QueueWaits
from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.model.work import Stage
from teamster.scheduler.forecast.demands import ShapeDemand, demands_within
from teamster.scheduler.forecast.outlook import Outlook
from teamster.scheduler.forecast.supply import PoolTerms, PresentJobs, Supply
from teamster.scheduler.forecast.terms import Waits

_ESTIMATES_PER_WAIT = 20
_REST = 20
"""Between estimates, as a multiple of the time that one takes."""
_NEWS_DELAY = 2.0
"""After a task has ended, the pipeline is given so long to say what it has left."""


class NearFuture:
    """Owns the latest estimate of the demand, and the queue waits that it rests on. On the scheduler's thread."""

    def __init__(self, outlook: Outlook, queue_waits: QueueWaits) -> None:
        self._outlook, self._queue_waits = outlook, queue_waits
        self.waits: dict[str, Waits] = {}
        """Of the pools whose jobs have been seen to start."""
        self._demands: Mapping[Shape, Sequence[ShapeDemand]] | None = None
        self._made = self._rested_at = 0.0
        self._outdated: Sequence[Stage] | None = None
        """Stages that still count a task that has ended. An estimate would take it to start again."""
        self._outdated_since = math.inf

    @property
    def is_alone(self) -> bool:
        return self._outlook.is_alone

    def time_to_end(self, stage: str, now: float) -> float:
        return self._outlook.time_to_end(stage, now)

    def age(self, now: float) -> float:
        return now - self._made

    def task_ended(self) -> None:
        self._outdated, self._outdated_since = self._outlook.stages, min(self._outdated_since, time.monotonic())

    def prospects(
        self, fleet: Fleet, held: Mapping[str, int], now: float
    ) -> Mapping[Shape, Sequence[ShapeDemand]] | None:
        """None unless a pipeline is running."""
        stages = self._outlook.stages
        if stages and any((job.idle_since or 0) > self._outlook.made for job in fleet.jobs.values()):
            self._outlook.estimate(now, held)  # whether tasks can do without that job depends on the run's end
        if stages is None:
            self._demands = None
        elif self._demands is None or self._is_due(stages, fleet, now):
            began = time.monotonic()
            latest = {pool: self._queue_waits.latest(pool) for pool in fleet.pools}
            self.waits = {pool: Waits.of(seconds) for pool, seconds in latest.items() if seconds}
            horizon = 1.1 * max([Pool.idle_timeout, *(waits.reach for waits in self.waits.values())])
            supply, running = self._cautious_supply(fleet, held, now), self._outlook.running(now)
            self._demands = demands_within(horizon, stages, supply, running)
            self._made, self._outdated_since = now, math.inf
            self._rested_at = now + _REST * (time.monotonic() - began)
        return self._demands

    def _is_due(self, stages: Sequence[Stage], fleet: Fleet, now: float) -> bool:
        """When a job has run out of work, and otherwise a few times in each queue wait."""
        if stages is not self._outdated:
            self._outdated_since = math.inf
        elif now - self._outdated_since < _NEWS_DELAY:
            return False
        interval = min((waits.typical for waits in self.waits.values()), default=0.0) / _ESTIMATES_PER_WAIT
        has_news = any((job.idle_since or 0) >= self._made for job in fleet.jobs.values())
        return now >= self._rested_at and (has_news or self.age(now) >= interval)

    def _cautious_supply(self, fleet: Fleet, held: Mapping[str, int], now: float) -> Supply:
        """Jobs that have not started are expected late, or those for the next stage might come before them."""
        supply = self._outlook.supply(now, held)
        submitted: dict[Shape, float] = {}
        for job in fleet.jobs.values():
            if job.is_on_its_way:
                submitted.setdefault(job.shape, job.submission.made)

        def terms(pool: str) -> PoolTerms:
            usual = supply.terms(pool)
            return usual._replace(wait=self.waits[pool].longest, lateness=0.0) if pool in self.waits else usual

        def present(shape: Shape, jobs: PresentJobs) -> PresentJobs:
            left = terms(shape.pool).wait - (now - submitted.get(shape, now))
            return jobs._replace(due=abs(left))  # the later they are already, the later they may be

        return supply._replace(terms=terms, present={key: present(key, each) for key, each in supply.present.items()})
