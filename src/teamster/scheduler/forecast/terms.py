"""What the settings and the history say of a pool's jobs."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from teamster.fleet.providers import Provider
from teamster.history.queue_waits import QueueWaits
from teamster.model.config import Config
from teamster.model.errors import NoPoolFits
from teamster.model.pool import DEFAULT_MAX_JOBS
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.shape import Shape
from teamster.scheduler.forecast.supply import PoolTerms, PresentJobs, Supply
from teamster.scheduler.routes import Routes

JOB_START = 2.0
JOB_END = 1.0
"""About how many seconds a job takes to start its worker, and to end."""


class Waits(NamedTuple):
    """How long a pool's jobs have lately taken from their submission until they could run a task."""

    shortest: float
    short: float
    typical: float
    longest: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Waits":
        ordered = sorted(seconds)
        return cls(ordered[0], ordered[len(ordered) // 4], statistics.median(ordered), ordered[-1])

    @property
    def reach(self) -> float:
        """No decision depends on what comes later than this."""
        return 1.5 * self.typical


def supply_of(
    config: Config,
    provider: Provider,
    routes: Routes,
    waits: QueueWaits,
    present: Mapping[Shape, PresentJobs] | None = None,
    held: Mapping[str, int] | None = None,
) -> Supply:
    """`provider` is that of the declared pools. `held` has the job counts that `scale` has set."""
    held = held or {}

    def terms(name: str) -> PoolTerms:
        wait = waits.typical(name) or JOB_START
        if name == DRIVER_POOL or not provider.scales:
            return PoolTerms(1, wait, is_shared=True)
        pool, kept = routes.main.pools[name], None
        if jobs := held.get(name, pool.min_jobs):
            with suppress(NoPoolFits):
                kept = routes.main.plain_shape(name, Resources(**config.defaults)), jobs
        most = held.get(name) or pool.max_jobs or config.max_jobs or max(DEFAULT_MAX_JOBS, pool.min_jobs)
        idle_timeout = float(vars(pool).get("idle_timeout", 0.0))
        lateness = wait - Waits.of(waits.latest(name) or [wait]).short
        overhead = max(waits.typical_start(name), JOB_START) + JOB_END
        return PoolTerms(most, wait, overhead, idle_timeout, pool.max_tasks, kept, lateness=lateness)

    return Supply(lambda task: routes.route(task, "a task"), terms, config.max_jobs, config.limits, present or {})
