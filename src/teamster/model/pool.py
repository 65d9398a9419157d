"""A pool: the recipe for one kind of job."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.fields import Gpus
from teamster.model.keywords import PoolKeys, lists_keys
from teamster.model.resources import DRIVER_POOL
from teamster.model.units import parse_memory, parse_time

DEFAULT_MAX_JOBS = 100

POOL_CHECKS: dict[str, fields.Check] = {
    "queue": fields.line,
    "account": fields.line,
    "cores": fields.at_least(1),
    "memory": parse_memory,
    "gpus": fields.gpus,
    "max_cores": fields.at_least(1),
    "max_memory": parse_memory,
    "max_gpus": fields.gpus,
    "walltime": fields.positive_time,
    "tags": fields.tags,
    "nodes": fields.at_least(1),
    "processes": fields.at_least(1),
    "min_jobs": fields.at_least(0),
    "max_jobs": fields.at_least(1),
    "idle_timeout": parse_time,
    "max_tasks": fields.at_least(1),
    "setup": fields.several(fields.text),
    "env": fields.environment,
    "python": fields.line,
    "options": fields.several(fields.line),
    "skip_options": fields.several(fields.line),
    "job_name": fields.line,
    "template": fields.text,
}


@lists_keys
class Pool:
    """A recipe for jobs: their queue, size and limits. Each size that is left out is fitted to the waiting tasks.

    Sizes are per node. Once read, memory is in bytes and times are in seconds.

    Args:
        {pool}

    Example:
        tm.Cluster("slurm", pools={"gpu": tm.Pool(queue="gpu", cores=4, memory="16GB", gpus=1)})
    """

    queue: str | None = None
    account: str | None = None
    cores: int | None = None
    memory: int | None = None
    gpus: Gpus | None = None
    max_cores: int | None = None
    max_memory: int | None = None
    max_gpus: Gpus | None = None
    walltime: float | None = None
    tags: Mapping[str, float] = {}
    nodes: int = 1
    processes: int = 1
    min_jobs: int = 0
    max_jobs: int | None = None
    idle_timeout: float = 60.0
    max_tasks: int | None = None
    setup: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    python: str | None = None
    options: tuple[str, ...] = ()
    skip_options: tuple[str, ...] = ()
    job_name: str | None = None
    template: str | None = None

    def __init__(self, **settings: Unpack[PoolKeys]) -> None:
        _configure(self, settings, "Pool()")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pool) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Pool({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


class ExactPool(Pool):
    """A pool whose jobs are never enlarged to a queue's whole nodes or minimum, as dask-jobqueue's are not."""


def _configure(pool: Pool, settings: Mapping[str, Any], where: str) -> None:
    """Check the settings and put them on the pool. Only those that were given become instance attributes."""
    vars(pool).update(fields.checked(settings, POOL_CHECKS, where))
    for size in ("cores", "memory", "gpus"):
        if size in vars(pool) and f"max_{size}" in vars(pool):
            raise ConfigError(f"{where}: {size} fixes the size that max_{size} would bound; keep one of them")
    if pool.max_jobs is not None and pool.min_jobs > pool.max_jobs:
        raise ConfigError(f"{where}: min_jobs ({pool.min_jobs}) is above max_jobs ({pool.max_jobs}); lower it")
    if pool.processes > 1 and (pool.cores or 0) < pool.processes:
        raise ConfigError(f"{where}: processes = {pool.processes} needs as many cores; set cores to that or more")
    if pool.gpus and pool.gpus.number % pool.processes:
        raise ConfigError(f"{where}: {pool.processes} processes cannot share gpus = {pool.gpus} evenly; change one")


def has_own_idle_timeout(pool: Pool) -> bool:
    """Whether the user has set it. The default gives way to what a pipeline knows of its future."""
    return "idle_timeout" in vars(pool)


def cost_of(pool: Pool) -> tuple[float, float]:
    """Least memory first, then fewest cores. A fitted pool ranks by its bounds, unset ones last."""
    return pool.memory or pool.max_memory or math.inf, pool.cores or pool.max_cores or math.inf


def largest_tags(pools: Iterable[Pool]) -> dict[str, float]:
    """What one job offers that stands for all of these pools."""
    tags: dict[str, float] = {}
    for pool in pools:
        tags |= {tag: max(amount, tags.get(tag, 0)) for tag, amount in pool.tags.items()}
    return tags


def read_pool(name: object, settings: object, where: str, exact: bool = False) -> Pool:
    """Check a named pool, given as a `Pool` or as a table of its settings."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ConfigError(f"{where}: {name!r} cannot name a pool; use up to 64 letters, digits, '_', '.' and '-'")
    if name == DRIVER_POOL:
        raise ConfigError(f"{where}: the name {name!r} is taken by the driver's own machine; choose another")
    if not isinstance(settings, Pool | Mapping):
        raise ConfigError(f"{where}: {name} = {settings!r} is not a pool; give each pool a table such as [pools.cpu]")
    pool = ExactPool() if exact or isinstance(settings, ExactPool) else Pool()
    _configure(pool, vars(settings) if isinstance(settings, Pool) else settings, where)
    return pool
