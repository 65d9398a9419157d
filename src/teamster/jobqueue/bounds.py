"""From amounts of workers, jobs, cores and memory to whole jobs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from teamster.jobqueue.settings import size_or_zero
from teamster.model.errors import ConfigError
from teamster.model.pool import Pool


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns. The bounds are in workers, and the times in seconds."""

    minimum: int
    maximum: float
    interval: float
    wait_count: float
    target_duration: float
    _hold: Callable[[], None] = field(repr=False)

    def stop(self, reason: str = "") -> None:
        """Hold the jobs that there are."""
        self._hold()


def at_least(pool: Pool, workers: Any, jobs: Any, cores: Any, memory: Any) -> int:
    """The fewest jobs that have each of the amounts. `jobs` counts in place of `workers`."""
    counts = [_workers_in_jobs(pool, workers, jobs), *_sizes_in_jobs(pool, cores, memory)]
    most = max((count for count in counts if count is not None), default=0)
    if most == math.inf:
        raise ConfigError("infinity is not a number of jobs to hold; use adapt() with no maximum")
    return math.ceil(most)


def at_most(pool: Pool, workers: Any, jobs: Any, cores: Any, memory: Any) -> int | None:
    """As in Dask, a number of workers is rounded up to whole jobs, and cores and memory down."""
    by_workers = _workers_in_jobs(pool, workers, jobs)
    bounds = [math.floor(count) for count in _sizes_in_jobs(pool, cores, memory) if count not in (None, math.inf)]
    if by_workers is not None and by_workers < math.inf:
        bounds.append(math.ceil(by_workers))
    return min(bounds, default=None)


def _workers_in_jobs(pool: Pool, workers: Any, jobs: Any) -> float | None:
    return _divide(workers, pool.processes) if jobs is None else _divide(jobs, 1)


def _sizes_in_jobs(pool: Pool, cores: Any, memory: Any) -> list[Any]:
    if memory is not None and not pool.memory:
        raise ConfigError("jobs with memory=0 cannot be counted by memory; give a number of jobs")
    in_bytes = memory if memory in (None, math.inf) else size_or_zero(memory)
    return [_divide(cores, pool.cores), _divide(in_bytes, pool.memory)]


def _divide(amount: Any, each: float | None) -> float | None:
    if amount is None:
        return None
    if not (hasattr(amount, "__float__") and amount >= 0):
        raise ConfigError(f"{amount!r} is not an amount; give a number of 0 or more")
    return float(amount) / (each or 1)
