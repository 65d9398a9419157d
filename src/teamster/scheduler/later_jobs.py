"""How many jobs to order or hold for tasks that are not ready yet. These functions change nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.scheduler.demand import WORTH_A_JOB
from teamster.scheduler.forecast.demands import ShapeDemand
from teamster.scheduler.forecast.terms import Waits

WORK_PER_IDLE_SECOND = 1.0
"""Of the jobs that idle for later tasks, all but the first must then have so much work."""


class Prospect(NamedTuple):
    """What is ahead for the jobs of one shape."""

    demands: Sequence[ShapeDemand]
    age: float
    """How many seconds ago those were worked out."""
    waits: Waits
    wanted: int
    """The jobs that ready and running tasks call for."""


class JobsNeeded(NamedTuple):
    """The most jobs that are of use within some time, with the target that first calls for so many, and how soon."""

    jobs: int = 0
    target: str = ""
    time: float = 0.0


def to_order(prospect: Prospect, shape: Shape) -> JobsNeeded:
    """What would likely come late if it were not submitted now. A GPU is ordered so late that it is never early."""
    waits = prospect.waits
    return _most(prospect, waits.shortest if shape.gpus else waits.short, waits.shortest)


def to_leave_pending(prospect: Prospect) -> JobsNeeded:
    """It reaches further than an order does, so that a small change in the estimate cancels nothing."""
    return _most(prospect, prospect.waits.reach, math.inf)


def to_hold(prospect: Prospect) -> JobsNeeded:
    """The jobs that are needed again before new ones would start. That includes tasks on their way to the scheduler."""
    ready = _at_first(prospect.demands)
    need = _most(prospect._replace(wanted=max(prospect.wanted, ready)), prospect.waits.typical, 0.0)
    return need if need.jobs >= ready else JobsNeeded(ready)


def possibly_needed(prospect: Prospect) -> float:
    """The most jobs that may soon be of use, if there are tasks whose time or number is not known."""
    within = prospect.age + max(prospect.waits.typical, Pool.idle_timeout)
    return max((demand.at_most for demand in prospect.demands if demand.time <= within), default=0)


def missed_by_others(
    shape: Shape, demands: Mapping[Shape, Sequence[ShapeDemand]], running: Mapping[Shape, int], own: Prospect
) -> float:
    """How many jobs are about to be missed by tasks of other shapes that this one could run."""
    soon = own.waits._replace(typical=min(own.waits.typical, Pool.idle_timeout))
    missed = 0.0
    for other in demands:
        if other != shape and shape.serves(other) and shape.cores >= other.cores:
            prospect = Prospect(demands[other], own.age, soon, 0)
            later = _most(prospect, soon.typical, 0.0).jobs
            missed += max(max(later, possibly_needed(prospect)) - running.get(other, 0), 0)
    return missed


def _at_first(demands: Sequence[ShapeDemand]) -> int:
    return demands[0].jobs if demands and not demands[0].time else 0


def _most(prospect: Prospect, within: float, idle_from: float) -> JobsNeeded:
    """Only tasks that become ready count. The scheduler knows better than the estimate what the others call for."""
    most, at_first = JobsNeeded(), _at_first(prospect.demands)
    for demand in prospect.demands:
        if (time := demand.time - prospect.age) > within:
            break
        if demand.time and demand.stage and demand.jobs > most.jobs:
            least_work = max(WORK_PER_IDLE_SECOND * (time - idle_from), WORTH_A_JOB)
            more = min(max(demand.jobs - at_first, 0), math.ceil(demand.new_work / least_work) or 1)
            if (jobs := min(demand.jobs, prospect.wanted + more)) > most.jobs:
                most = JobsNeeded(jobs, demand.stage, time)
    return most
