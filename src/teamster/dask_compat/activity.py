"""What plain Dask tasks hold of the workers just now."""

import math

from distributed import Scheduler
from distributed.scheduler import TaskState

from teamster.dask_compat.graphs import is_batch
from teamster.dask_compat.needs import GPU, POOL, pool_of


def held_by_worker(scheduler: Scheduler) -> dict[str, tuple[int, float]]:
    """The cores and GPUs, by address. A task takes one core, unless it asks for more of its pool."""
    held = {}
    for worker in scheduler.workers.values():
        if not worker.processing:
            continue
        cores, pool = 0, POOL + (pool_of(worker.resources) or "")
        for task in worker.processing:
            cores += _cores_of(task, pool)
            if cores >= worker.nthreads:  # thousands more may be waiting there
                break
        if cores:
            held[worker.address] = cores, worker.used_resources.get(GPU, 0.0)
    return held


def _cores_of(task: TaskState, pool: str) -> int:
    return 0 if is_batch(task) else math.ceil((task.resource_restrictions or {}).get(pool, 1))
