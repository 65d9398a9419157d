"""Waiting until so many jobs or workers have connected."""

import math
import time

from teamster.fleet.fleets import Fleets
from teamster.fleet.waiting import until
from teamster.model.errors import ConfigError
from teamster.model.shape import Shape
from teamster.model.units import counted, format_time
from teamster.scheduler.autoscaler import Autoscaler
from teamster.scheduler.explain import Explainer
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.registry import WorkerRegistry

NOTHING_ASKED = 5.0
"""Waiting for jobs without a timeout fails once none has been asked for in so many seconds."""


class JobWaiter:
    """Waits on the scheduler's thread, and says why if that is in vain. It holds no state."""

    def __init__(self, fleets: Fleets, registry: WorkerRegistry, autoscaler: Autoscaler, engine: Engine) -> None:
        self._fleets, self._registry, self._autoscaler, self._engine = fleets, registry, autoscaler, engine
        self._explainer = Explainer(fleets, registry, autoscaler)

    async def for_jobs(self, count: int | None, pool: str | None, timeout: float | None) -> None:
        """With no `count`, wait for as many as the pools keep."""
        kept, most = self._kept_jobs(pool), self._fleets.max_jobs(pool)
        if count and count > most and self._fleets.of(pool or next(iter(self._fleets.pools))).provider.scales:
            raise ConfigError(f"wait_for_jobs({count}) could never end, since max_jobs allows {most}; change either")
        if count is None:
            count = sum(kept.values()) or 1
        wanted = min(count, most)
        shapes = [self._autoscaler.plain_shape(name) for name in kept]
        asked_at = time.monotonic()

        def have_connected() -> bool:
            nonlocal asked_at
            if self._count_jobs(pool) >= wanted:
                return True
            for shape in shapes:
                if refusal := self._autoscaler.refusal([shape]):
                    raise refusal
            if self._autoscaler.loads or self._queued_shapes() or self._kept_jobs(pool):
                asked_at = time.monotonic()
            elif timeout is None and time.monotonic() - asked_at > NOTHING_ASKED:
                raise ConfigError("wait_for_jobs(): no job is asked for; call scale() first, or submit tasks")
            return False

        if not await until(have_connected, timeout):
            raise TimeoutError(
                f"{self._count_jobs(pool)} of {counted(wanted, 'job')} connected after {format_time(timeout or 0)}; "
                + self._explainer.why_missing(shapes or self._queued_shapes())
            )

    async def for_workers(self, count: int, usual_pool: str, timeout: float | None) -> None:
        """Unless `scale` holds jobs, `usual_pool` meanwhile keeps as many as are needed."""
        autoscaler, running = self._autoscaler, self._engine.count_running_workers
        shapes = [autoscaler.plain_shape(name) for name, jobs in autoscaler.held.items() if jobs]
        needed = 0
        if not shapes and usual_pool not in autoscaler.held and running() < count:
            shapes = [autoscaler.plain_shape(usual_pool)]
            needed = self._jobs_for_workers(count, shapes[0])

        def have_connected() -> bool:
            if running() >= count:
                return True
            if shapes and (refusal := autoscaler.refusal(shapes)):
                raise refusal
            return False

        with autoscaler.keeping_at_least(usual_pool, needed):
            if not await until(have_connected, timeout or None):
                raise TimeoutError(
                    f"{running()} of {counted(count, 'worker')} connected after {format_time(timeout or 0)}; "
                    + self._explainer.why_missing(shapes)
                )

    def _jobs_for_workers(self, count: int, shape: Shape) -> int:
        elsewhere = sum(
            self._autoscaler.plain_shape(name).workers * pool.min_jobs
            for name, pool in self._fleets.pools.items()
            if pool.min_jobs and name != shape.pool
        )
        jobs, most = math.ceil((count - elsewhere) / shape.workers), self._fleets.max_jobs(shape.pool)
        if jobs > most:
            raise ConfigError(
                f"wait_for_workers({count}) would wait for ever: pool {shape.pool!r} has at most "
                f"{counted(most * shape.workers, 'worker')}. Wait for fewer, or scale() other pools first"
            )
        return jobs

    def _count_jobs(self, pool: str | None) -> int:
        count = 0
        for job, connected in self._registry.jobs.items():
            if pool in (None, job.shape.pool) and job.state == "running" and connected.is_complete:
                count += 1
        return count

    def _kept_jobs(self, pool: str | None) -> dict[str, int]:
        kept = {name: self._autoscaler.kept_jobs(name) for name in self._fleets.pools if pool in (None, name)}
        return {name: count for name, count in kept.items() if count}

    def _queued_shapes(self) -> list[Shape]:
        return list(dict.fromkeys(job.shape for job in self._fleets.jobs() if job.shape.pool in self._fleets.pools))
