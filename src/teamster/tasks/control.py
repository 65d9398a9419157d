"""Looking at a cluster's jobs and setting their number, from the user's threads."""

import asyncio
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from teamster.journal.events import JobState, Notice, Wait
from teamster.journal.folder import RunFolder
from teamster.model.errors import ConfigError
from teamster.model.fields import suggest
from teamster.model.pool import Pool
from teamster.model.resources import Request, Resources
from teamster.model.units import counted, format_time
from teamster.tasks.driver import Driver

if TYPE_CHECKING:
    from teamster.scheduler.autoscaler import Autoscaler

NOTHING_ASKED = 5.0
"""Waiting for jobs without a timeout fails once none has been asked for in so many seconds."""


@dataclass(frozen=True)
class JobInfo:
    """One job of a cluster. Sizes are per node, and None where the site's default applies."""

    id: str | None
    pool: str
    state: JobState
    reason: str
    """Why it is pending, in the batch system's words."""
    cores: int
    memory: int | None
    gpus: int
    nodes: int
    tasks: int
    """How many are running in it."""


def pool_named(driver: Driver, name: str | None, where: str) -> str:
    if driver.backend.one_job:
        return driver.backend.name
    if name is None and len(driver.pools) == 1:
        return next(iter(driver.pools))
    if name is None:
        raise ConfigError(f"{where}: there are several pools; say which, with pool= one of {', '.join(driver.pools)}")
    if name not in driver.pools:
        raise ConfigError(f"{where}: there is no pool {name!r}; {suggest(name, driver.pools)}")
    return name


def add_pool(driver: Driver, name: str, pool: Pool) -> None:
    async def add() -> None:
        driver.pools[name] = pool

    if driver.is_started or (pool.min_jobs and not driver.backend.one_job):
        driver.call(add)
    else:
        driver.pools[name] = pool


def scale(driver: Driver, pool: str, count: int) -> None:
    async def hold() -> None:
        staffing = driver.session.staffing
        shape, ledger = staffing.plain_shape(pool), staffing.fleet_of(pool).ledger
        most = min(filter(None, (ledger.pools[pool].max_jobs, ledger.max_jobs)), default=count)
        if count > most and not driver.backend.one_job:
            text = f"scale({count}) is above the max_jobs of {most}, so pool {pool!r} holds {most}"
            driver.journal.write(Notice(text=text, level="warning"))
        staffing.held[pool] = min(count, most)
        ledger.health[shape].stopped = None
        staffing.wake()

    driver.call(hold)


def adapt(driver: Driver, pool: str | None) -> None:
    async def let_go() -> None:
        staffing = driver.session.staffing
        for name in [pool] if pool else list(staffing.held):
            staffing.held.pop(name, None)
        staffing.wake()

    if driver.is_started:
        driver.call(let_go)


def wait_for_jobs(driver: Driver, count: int | None, pool: str | None, patience: float | None) -> None:
    async def wait() -> None:
        from teamster.scheduler.explain import reason_for

        staffing, began = driver.session.staffing, time.monotonic()
        kept = _kept_jobs(staffing, pool)
        most = _most_jobs(staffing, pool)
        if count and count > most and not driver.backend.one_job:
            raise ConfigError(f"wait_for_jobs({count}) could never end, since max_jobs allows {most}; change either")
        wanted = min((sum(kept.values()) or 1) if count is None else count, most)
        shapes, asked_at = [staffing.plain_shape(name) for name in kept], began
        while True:
            crews = [crew for job, crew in staffing.crews.items() if pool in (None, job.shape.pool)]
            if (there := sum(crew.is_complete and crew.job.state == "running" for crew in crews)) >= wanted:
                return
            for shape in shapes:
                if refusal := staffing.refusal([shape]):
                    raise refusal
            if staffing.loads or staffing.fleets[0].ledger.jobs or _kept_jobs(staffing, pool):
                asked_at = time.monotonic()
            elif patience is None and time.monotonic() - asked_at > NOTHING_ASKED:
                raise ConfigError("wait_for_jobs(): no job is asked for; call scale() first, or submit tasks")
            if patience is not None and time.monotonic() - began > patience:
                queued = staffing.fleets[0].ledger.jobs.values()
                reasons = [
                    f"pool {shape.pool}: {reason_for(staffing, shape, [job for job in queued if job.shape == shape])}"
                    for shape in shapes or {job.shape for job in queued}
                ]
                raise TimeoutError(
                    f"{there} of {counted(wanted, 'job')} connected after {format_time(patience)}; "
                    + ("; ".join(reasons) or "none is asked for: call scale() first")
                )
            await asyncio.sleep(0.05 + len(crews) * 1e-5)

    driver.call(wait)


def _most_jobs(staffing: "Autoscaler", pool: str | None) -> int:
    ledger = staffing.fleets[0].ledger
    by_pool = sum(each.max_jobs or sys.maxsize for name, each in ledger.pools.items() if pool in (None, name))
    return min(by_pool, ledger.max_jobs or sys.maxsize)


def _kept_jobs(staffing: "Autoscaler", pool: str | None) -> dict[str, int]:
    kept = {name: each.min_jobs for name, each in staffing.fleets[0].ledger.pools.items()} | staffing.held
    return {name: count for name, count in kept.items() if count and pool in (None, name)}


def jobs(driver: Driver, pool: str | None) -> list[JobInfo]:
    async def look() -> list[JobInfo]:
        staffing, found = driver.session.staffing, []
        for job in (job for fleet in staffing.fleets for job in fleet.ledger.jobs.values()):
            shape, crew = job.shape, staffing.crews.get(job)
            if pool in (None, shape.pool) and job.state != "ending":
                tasks = sum(len(worker.batches) for worker in crew.workers) if crew else 0
                sizes = (shape.cores, shape.memory, shape.gpus.number, shape.nodes)
                found.append(JobInfo(job.id, shape.pool, job.state, job.reason, *sizes, tasks))
        return found

    return driver.call(look) if driver.is_started and not driver.has_ended else []


def _waits(driver: Driver) -> list[Wait]:
    async def look() -> list[Wait]:
        driver.session.staffing.review()
        return driver.session.waits()

    return driver.call(look) if driver.is_started and not driver.has_ended else []


def why(driver: Driver) -> str:
    from teamster.display import explain_waits

    return explain_waits(_waits(driver))


def why_group(driver: Driver, group: str) -> str:
    reasons = [
        f"pool {pool}: {why}" for wait in _waits(driver) if wait.group == group for pool, why in wait.pools.items()
    ]
    return "; ".join(reasons) or "its job is starting"


def script(driver: Driver, pool: str, request: Request) -> str:
    from teamster.backends.base import NoAnswer
    from teamster.fleet.requests import JobRequestFactory
    from teamster.model.site import Site
    from teamster.tasks.session import router_for

    backend, config = driver.backend, driver.config
    try:
        site = backend.describe()
    except (NoAnswer, ConfigError):  # a script can be written where it cannot be submitted
        site = Site()
    router = router_for(backend, driver.pools, site)
    task = Resources(**{**config.defaults, **request, "pool": (pool,)})
    shape = router.route(task).shapes[0] if request else router.plain_shape(pool, task)
    folder = driver.folder if driver.is_started else RunFolder(config.directory / "runs" / "RUN-00000000")
    recipes = JobRequestFactory(backend, config.base)
    return backend.script(recipes.request(router.pools[pool], shape, folder, f"tm-{folder.key}-0", 1))
