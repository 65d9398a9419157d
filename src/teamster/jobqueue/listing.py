"""A cluster's jobs and workers, under the names that dask-jobqueue would give them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from teamster.dask_compat.worker_names import WorkerNames
from teamster.engine.engine import DaskEngine
from teamster.tasks.client import JobInfo


@dataclass(frozen=True)
class NamedJobInfo(JobInfo):
    name: str = field(kw_only=True)

    @property
    def job_id(self) -> str | None:
        return self.id


class JobsById(dict[str, NamedJobInfo]):
    """It also finds a job by its name."""

    def __missing__(self, name: str) -> NamedJobInfo:
        for job in self.values():
            if job.name == name:
                return job
        raise KeyError(name)


class ListedJob(NamedTuple):
    name: str
    pool: str
    info: JobInfo | None
    """None until it is submitted."""
    addresses: tuple[str, ...] = ()
    is_retiring: bool = False


def list_jobs(
    engine: DaskEngine, names: WorkerNames, jobs: list[JobInfo], held: Mapping[str, int | None]
) -> list[ListedJob]:
    """`held` has every pool, with the number of jobs that `scale` has set. Runs on the driver's event loop.

    Jobs take their names as they connect, so the others are listed under the names that will be taken next.
    """
    by_id = {job.id: job for job in jobs if job.id}
    listed = []
    for job in names.jobs.values():
        info = by_id.pop(job.id or "", None)
        is_retiring = not engine.options.to_retire.isdisjoint(job.addresses) or (
            info is not None and info.state == "draining"
        )
        is_gone = job.id is not None and info is None
        listed.append(ListedJob(job.name, job.pool, info, tuple(job.addresses), is_retiring or is_gone))
    for pool, wanted in held.items():
        connected = [job for job in listed if job.pool == pool and not job.is_retiring]
        others = [job for job in by_id.values() if job.pool == pool]
        if wanted is None:
            wanted = sum(job.pool == pool and job.state != "draining" for job in jobs)
        for number, name in enumerate(names.free_names(pool, max(wanted - len(connected), len(others)))):
            info = others[number] if number < len(others) else None
            listed.append(ListedJob(name, pool, info, is_retiring=len(connected) + number >= wanted))
    return listed
