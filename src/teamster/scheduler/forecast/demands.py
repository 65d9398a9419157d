"""How many jobs the ready and running tasks will call for, at each step of a simulated run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from teamster.model.shape import Shape
from teamster.model.work import Stage
from teamster.scheduler.demand import BLIND_JOBS, WORTH_A_JOB
from teamster.scheduler.forecast.estimate import Change, estimate
from teamster.scheduler.forecast.supply import Supply

_OVERDUE_FACTOR, _OVERDUE_SECONDS = 1.5, 2.0
_TOLERANCE = 1e-6


class ShapeDemand(NamedTuple):
    """For one shape, from some seconds from now."""

    time: float
    jobs: int
    """For the tasks of which it is known when they are ready."""
    stage: str
    """The last to have added some of those at this time, if any has."""
    new_work: float
    """For how long one job would run all of those that have become ready between now and then."""
    at_most: float
    """With the other tasks too, at their earliest. It is 0 if there are none, and infinite if their number is open."""


def demands_within(
    seconds: float, stages: Sequence[Stage], supply: Supply, running: Mapping[str, Sequence[float]]
) -> dict[Shape, list[ShapeDemand]]:
    timed = _timed(stages, running)
    tallies: defaultdict[Shape, _Tally] = defaultdict(_Tally)

    def note(change: Change) -> None:
        if change.stage.has_request:
            tallies[change.shape].add(change, change.stage.name in timed)
        else:  # any job of the pool may turn out to be the right one
            for shape in supply.present:
                if shape.pool == change.shape.pool:
                    tallies[shape].add(change._replace(shape=shape), is_timed=False)

    estimate(stages, supply, running, until=seconds, watch=note)
    return {shape: tally.demands for shape, tally in tallies.items()}


def _timed(stages: Sequence[Stage], running: Mapping[str, Sequence[float]]) -> set[str]:
    """The stages that wait for no task whose duration is unknown, or has just proved wrong."""
    timed, ends_on_time = set[str](), set[str]()
    for stage in stages:
        if ends_on_time.issuperset(stage.after) and ends_on_time.issuperset(stage.follows):
            timed.add(stage.name)
            seconds = [each.seconds for each in stage.tasks if each.seconds is not None]
            latest = _OVERDUE_FACTOR * max(seconds, default=0.0) + _OVERDUE_SECONDS
            if len(seconds) == len(stage.tasks) and max(running.get(stage.name, ()), default=0.0) <= latest:
                ends_on_time.add(stage.name)
    return timed


@dataclass
class _Tally:
    """The ready and running tasks of one shape, in jobs."""

    demands: list[ShapeDemand] = field(default_factory=list)
    by_stage: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    timed: float = 0.0
    untimed: float = 0.0
    work: float = 0.0
    new_work: float = 0.0

    def add(self, change: Change, is_timed: bool) -> None:
        stage, before = change.stage, self.by_stage[change.stage.name]
        self.by_stage[stage.name] += change.jobs
        most = change.most_jobs if change.seconds is not None or not is_timed else min(change.most_jobs, BLIND_JOBS)
        growth = min(before + change.jobs, most) - min(before, most)
        is_new = change.jobs > 0
        if is_timed:
            work = change.jobs * (WORTH_A_JOB if change.seconds is None else change.seconds)
            self.timed += growth
            self.work += work
            self.new_work += work if is_new and change.time else 0.0
        else:
            self.untimed += growth

        at_once = math.ceil(self.timed - _TOLERANCE)
        jobs = at_once if change.shape.dedicated else min(at_once, math.ceil(self.work / WORTH_A_JOB) or 1)
        at_most = 0.0
        if is_new and not (stage.is_counted and stage.has_request):
            at_most = math.inf
        elif is_new and (not is_timed or (change.seconds is None and change.time)):
            at_most = math.ceil(self.timed + self.untimed + max(before + change.jobs - most, 0) - _TOLERANCE)
        demand = ShapeDemand(change.time, jobs, stage.name if is_new and is_timed else "", self.new_work, at_most)
        if self.demands and (last := self.demands[-1]).time == change.time:
            self.demands[-1] = demand._replace(stage=demand.stage or last.stage, at_most=max(at_most, last.at_most))
        else:
            self.demands.append(demand)
