"""How many jobs the tasks call for. These functions change nothing."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from teamster.model.resources import Resources
from teamster.model.shape import Shape

WORTH_A_JOB = 5.0
"""A job is asked for only if it would have at least so many seconds of work."""
BLIND_JOBS = 8
BLIND_DOUBLING = 30.0
"""With no idea of how long tasks take: so many jobs, doubling after so many seconds in which no task ends."""


class Load(NamedTuple):
    """Like tasks that are ready or running."""

    task: Resources
    waiting: int
    running: int
    seconds: float | None
    """Expected of each; None if unknown."""


def jobs_wanted(
    shape: Shape, loads: Iterable[Load], busy: int, stalled: float, max_tasks: int | None, expiring: int = 0
) -> int:
    """`busy` jobs of this shape have tasks, `expiring` ones need successors, and no task has ended for `stalled` s."""
    places = seconds = blind = used_up = 0.0
    for load in loads:
        at_once = min(shape.tasks_at_once(load.task), max_tasks or math.inf)
        places += load.waiting / at_once
        calls = load.waiting + load.running
        if load.seconds is None:
            blind += calls / at_once
        else:
            seconds += calls * load.seconds / at_once
            used_up += load.waiting / (max_tasks or math.inf)
    if not places:
        return busy
    enough_for_all = busy + math.ceil(places - 1e-9)
    if shape.dedicated:
        return enough_for_all
    ramp = BLIND_JOBS * 2 ** min(int(stalled / BLIND_DOUBLING), 20)
    # However short the tasks, `max_tasks` uses up so many jobs, and they may as well go in one array.
    worthwhile = math.ceil(max(seconds / WORTH_A_JOB, used_up) + min(blind, ramp) - 1e-9)
    return min(enough_for_all, max(worthwhile, 1) + expiring)
