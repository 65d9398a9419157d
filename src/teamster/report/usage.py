"""What targets used against what they asked for, and how much of each pool's time was put to use."""

import statistics
from collections import defaultdict

from msgspec import Struct

from teamster.journal.state import BatchRecord, RunState

_SHORTEST_CPU_SAMPLE = 1.0
"""In a shorter batch, starting up outweighs the work."""


class TargetUse(Struct):
    """Requests are those of first attempts; where branches differ, the largest."""

    name: str
    calls: int
    seconds: float
    """Of all its calls together."""
    longest_seconds: float
    asked_seconds: float | None
    asked_memory: int | None
    peak_memory: int
    asked_cores: int
    mean_cores: float | None
    most_cores: float | None
    """The mean over the busiest batch."""
    asked_gpus: float
    core_hours: float
    gpu_hours: float
    requests_differ: bool


class PoolUse(Struct):
    """Hours are `used` while a task holds the core or GPU, whether it computes or not."""

    name: str
    jobs: int = 0
    jobs_started: int = 0
    median_queue_seconds: float | None = None
    core_hours: float = 0.0
    used_core_hours: float = 0.0
    idle_core_hours: float = 0.0
    cpu_hours: float = 0.0
    gpu_hours: float = 0.0
    used_gpu_hours: float = 0.0
    idle_gpu_hours: float = 0.0
    dask_core_hours: float = 0.0
    """The part of `used_core_hours` that plain Dask tasks held. They have no part in `cpu_hours`."""


def held_for(batch: BatchRecord, until: float) -> float:
    return max((batch.end.time if batch.end else until) - batch.start.time, 0.0)


def use_by_target(run: RunState, until: float) -> list[TargetUse]:
    batches: defaultdict[str, list[BatchRecord]] = defaultdict(list)
    for batch in run.batches:
        batches[batch.start.group].append(batch)
    return [_target_use(name, batches[name], until) for name in run.groups if name in batches]


def _target_use(name: str, batches: list[BatchRecord], until: float) -> TargetUse:
    sizes = {batch.start.size for batch in batches if batch.start.attempt == 1} or {batches[0].start.size}
    ends = [batch.end for batch in batches if batch.end]
    timed = [end for end in ends if end.done or end.failed]
    seconds = sum(end.seconds for end in timed)
    long_enough = [end.cpu_seconds / end.seconds for end in timed if end.seconds >= _SHORTEST_CPU_SAMPLE]
    mean_cores = sum(end.cpu_seconds for end in timed) / seconds if seconds else None
    return TargetUse(
        name=name,
        calls=sum(end.done + end.failed for end in timed),
        seconds=seconds,
        longest_seconds=max((end.seconds / (end.done + end.failed) for end in timed), default=0.0),
        asked_seconds=max(size.seconds or 0 for size in sizes) or None,
        asked_memory=max(size.memory or 0 for size in sizes) or None,
        peak_memory=max((end.peak_memory for end in ends), default=0),
        asked_cores=max(size.cores for size in sizes),
        mean_cores=mean_cores,
        most_cores=max([*long_enough, mean_cores]) if mean_cores is not None else None,
        asked_gpus=max(size.gpus for size in sizes),
        core_hours=sum(batch.start.size.cores * held_for(batch, until) for batch in batches) / 3600,
        gpu_hours=sum(batch.start.size.gpus * held_for(batch, until) for batch in batches) / 3600,
        requests_differ=len(sizes) > 1,
    )


def use_by_pool(run: RunState, until: float) -> list[PoolUse]:
    pools = {job.pool: PoolUse(job.pool) for job in run.jobs.values()}
    queued: defaultdict[str, list[float]] = defaultdict(list)
    for job in run.jobs.values():
        pool = pools[job.pool]
        pool.jobs += 1
        if job.started is not None:
            hours = max((job.ended or until) - job.started, 0.0) / 3600
            pool.jobs_started += 1
            pool.core_hours += job.cores * hours
            pool.gpu_hours += job.gpus * hours
            queued[job.pool].append(job.started - job.submitted)
    for batch in run.batches:
        if home := pools.get(batch.start.pool):
            hours = held_for(batch, until) / 3600
            home.used_core_hours += batch.start.size.cores * hours
            home.used_gpu_hours += batch.start.size.gpus * hours
            home.cpu_hours += batch.end.cpu_seconds / 3600 if batch.end else 0.0
    for plain in run.plain:
        if plain.job in run.jobs:
            home = pools[run.jobs[plain.job].pool]
            home.used_core_hours += plain.core_seconds / 3600
            home.used_gpu_hours += plain.gpu_seconds / 3600
            home.dask_core_hours += plain.core_seconds / 3600
    for pool in pools.values():
        # A job's first task may be recorded just before the job is.
        pool.core_hours = max(pool.core_hours, pool.used_core_hours)
        pool.gpu_hours = max(pool.gpu_hours, pool.used_gpu_hours)
        pool.idle_core_hours = pool.core_hours - pool.used_core_hours
        pool.idle_gpu_hours = pool.gpu_hours - pool.used_gpu_hours
        if waits := queued[pool.name]:
            pool.median_queue_seconds = statistics.median(waits)
    return list(pools.values())
