"""A pool: the recipe for one kind of job."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.fields import Gpus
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


class Pool:
    """A recipe for jobs: their queue, size and limits. Each size that is left out is fitted to the waiting tasks.

    Sizes are per node. Once read, memory is in bytes and times are in seconds.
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

    def __init__(self, **settings: Any) -> None:
        self._settle(settings, "Pool()")

    @classmethod
    def _read(cls, settings: "Pool | Mapping[str, Any]", where: str) -> Self:
        pool = cls()
        pool._settle(vars(settings) if isinstance(settings, Pool) else settings, where)
        return pool

    def _settle(self, settings: Mapping[str, Any], where: str) -> None:
        vars(self).update(fields.checked(settings, POOL_CHECKS, where))
        for size in ("cores", "memory", "gpus"):
            if size in vars(self) and f"max_{size}" in vars(self):
                raise ConfigError(f"{where}: {size} fixes the size that max_{size} would bound; keep one of them")
        if self.max_jobs is not None and self.min_jobs > self.max_jobs:
            raise ConfigError(f"{where}: min_jobs ({self.min_jobs}) is above max_jobs ({self.max_jobs}); lower it")
        if self.processes > 1 and (self.cores or 0) < self.processes:
            raise ConfigError(f"{where}: processes = {self.processes} needs as many cores; set cores to that or more")
        if self.gpus and self.gpus.number % self.processes:
            raise ConfigError(f"{where}: {self.processes} processes cannot share gpus = {self.gpus} evenly; change one")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pool) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Pool({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


def cost_of(pool: Pool) -> tuple[float, float]:
    """Least memory first, then fewest cores. A fitted pool ranks by its bounds, unset ones last."""
    return pool.memory or pool.max_memory or math.inf, pool.cores or pool.max_cores or math.inf


def largest_tags(pools: Iterable[Pool]) -> dict[str, float]:
    """What one job offers that stands for all of these pools."""
    tags: dict[str, float] = {}
    for pool in pools:
        tags |= {tag: max(amount, tags.get(tag, 0)) for tag, amount in pool.tags.items()}
    return tags


def read_pool(name: object, settings: object, where: str) -> Pool:
    """Check a named pool, given as a `Pool` or as a table of its settings."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ConfigError(f"{where}: {name!r} cannot name a pool; use up to 64 letters, digits, '_', '.' and '-'")
    if name == DRIVER_POOL:
        raise ConfigError(f"{where}: the name {name!r} is taken by the driver's own machine; choose another")
    if not isinstance(settings, Pool | Mapping):
        raise ConfigError(f"{where}: {name} = {settings!r} is not a pool; give each pool a table such as [pools.cpu]")
    return Pool._read(settings, where)
