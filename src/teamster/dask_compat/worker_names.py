"""Names workers as dask-jobqueue does: `CLUSTER-0`, or `CLUSTER-0-0` and `CLUSTER-0-1` for a job of two processes."""

import itertools
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin

from teamster.dask_compat.needs import pool_of

_OWN_NAME = re.compile(r"(?P<job>[^.]+\.\d+)\..*\.(?P<part>\d+)")
"""As a worker calls itself: its job's tag and index, its node, and its number in the job."""


class Naming(NamedTuple):
    """How the jobs of one pool are named."""

    prefix: str
    processes: int

    def workers_of(self, job_name: str) -> list[str]:
        return [f"{job_name}-{part}" for part in range(self.processes)] if self.processes > 1 else [job_name]


@dataclass
class NamedJob:
    pool: str
    name: str
    id: str | None = None
    addresses: set[str] = field(default_factory=set)


class WorkerNames(SchedulerPlugin):
    """Owns the names of connected jobs. Each takes the lowest free number. It runs on the driver's event loop."""

    name = "teamster-names"

    def __init__(self, by_pool: Mapping[str, Naming]) -> None:
        self.jobs: dict[str, NamedJob] = {}
        self._by_pool = by_pool

    async def start(self, scheduler: Scheduler) -> None:
        def tell_name(address: str, job_id: str | None) -> object:
            for job in self.jobs.values():
                if address in job.addresses:
                    job.id = job_id
            return scheduler.workers[address].name

        scheduler.handlers["teamster_name"] = tell_name
        await scheduler.register_worker_plugin(None, pickle.dumps(_TakeName()), self.name, idempotent=False)

    def free_names(self, pool: str, count: int) -> list[str]:
        """Those that the next jobs to connect will get."""
        taken = {job.name for job in self.jobs.values()}
        names = (f"{self._by_pool[pool].prefix}-{number}" for number in itertools.count())
        return list(itertools.islice((name for name in names if name not in taken), max(count, 0)))

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        pool, own = pool_of(state.resources), _OWN_NAME.match(str(state.name))
        if pool is None or pool not in self._by_pool or own is None:
            return
        if own["job"] not in self.jobs:
            self.jobs[own["job"]] = NamedJob(pool, self.free_names(pool, 1)[0])
        job = self.jobs[own["job"]]
        job.addresses.add(worker)
        name = self._by_pool[pool].workers_of(job.name)[int(own["part"])]
        if name in scheduler.aliases:  # it has reconnected, and Dask has not yet missed its old connection
            _rename(scheduler, scheduler.aliases[name], scheduler.aliases[name])
        _rename(scheduler, worker, name)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: object) -> None:
        for key, job in list(self.jobs.items()):
            job.addresses.discard(worker)
            if not job.addresses:
                del self.jobs[key]


def _rename(scheduler: Scheduler, address: str, name: str) -> None:
    state = scheduler.workers[address]
    del scheduler.aliases[state.name]
    state.name, scheduler.aliases[name] = name, address


class _TakeName(WorkerPlugin):
    async def setup(self, worker: Worker) -> None:
        job_id = os.environ.get("TEAMSTER_JOB_ID")
        worker.name = await worker.scheduler.teamster_name(address=worker.contact_address, job_id=job_id)
