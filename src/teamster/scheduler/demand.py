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
    """Similar tasks that are ready or running."""

    task: Resources
    waiting: int
    running: int
    seconds: float | None
    """Expected of each; None if unknown."""


def jobs_wanted(
    shape: Shape, loads: Iterable[Load], busy: int, stalled: float, max_tasks: int | None, expiring: int = 0
) -> int:
    """`busy` jobs of this shape have tasks, `expiring` ones need successors, and no task has ended for `stalled` s."""
    for_waiting = 0.0  # the jobs that would run all waiting tasks at once
    for_untimed = 0.0  # the jobs that would run all tasks of unknown length at once
    seconds = 0.0  # how long one job would take for the others
    used_up = 0.0  # the jobs that `max_tasks` will end
    for load in loads:
        at_once = min(shape.tasks_at_once(load.task), max_tasks or math.inf)
        for_waiting += load.waiting / at_once
        calls = load.waiting + load.running
        if load.seconds is None:
            for_untimed += calls / at_once
        else:
            seconds += calls * load.seconds / at_once
            used_up += load.waiting / (max_tasks or math.inf)
    if not for_waiting:
        return busy
    enough_for_all = busy + math.ceil(for_waiting - 1e-9)
    if shape.dedicated:
        return enough_for_all
    ramp = BLIND_JOBS * 2 ** min(int(stalled / BLIND_DOUBLING), 20)
    # However short the tasks, `max_tasks` uses up so many jobs, and they may as well go in one array.
    worthwhile = math.ceil(max(seconds / WORTH_A_JOB, used_up) + min(for_untimed, ramp) - 1e-9)
    return min(enough_for_all, max(worthwhile, 1) + expiring)
