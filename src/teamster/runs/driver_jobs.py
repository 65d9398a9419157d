"""The batch jobs that hold a detached run's drivers. Each is queued to start when the one before it has ended."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct

from teamster.backends.base import Backend, JobRequest, JobStatus, NoAnswer, Refused
from teamster.fleet import timing
from teamster.fleet.cancelling import backend_of
from teamster.fleet.providers import provider_of
from teamster.fleet.requests import JobRequestFactory
from teamster.journal.folder import RunFolder
from teamster.journal.lease import clock_of
from teamster.model.config import Config
from teamster.model.errors import ConfigError, NoPoolFits
from teamster.model.resources import Resources
from teamster.model.site import Limit, Site
from teamster.model.units import GIB, counted
from teamster.protocol import run_files

JOB_NAME = "teamster-driver"
DEFAULT_MEMORY = 2 * GIB
SUCCESSORS = 2
"""With two, the chain survives a driver that is killed before it has queued one of its own."""
_LEAST_ROOM = 3  # the driver, its successor and a worker
_AFTER = {
    "slurm": "--dependency=afterany:{}",
    "sge": "-hold_jid {}",
    "pbs": "-W depend=afterany:{}",
    "lsf": '-w "ended({})"',
}
"""On other batch systems a successor starts early, and waits for its turn."""
_SUFFIX = ".driver.json"


class DriverJob(Struct):
    """Written before the job is submitted, so that it can be found by its tag whatever then happens."""

    tag: str
    id: str | None = None
    was_listed: bool = False


class DriverJobTemplate(NamedTuple):
    """What all of a run's driver jobs ask for, and the site's limits that they count toward."""

    request: JobRequest
    limits: list[Limit]


def template_for(config: Config, backend: Backend, folder: RunFolder, module: str) -> DriverJobTemplate:
    """`module` is what the jobs run. Raises `ConfigError` if `[driver]` cannot work at this site."""
    pool, provider = config.driver, provider_of(backend)
    assert pool is not None
    where = f"{config.origins['driver']}: [driver]"
    if not provider.scales:
        raise ConfigError(f"{where} needs a batch system, and the backend is {backend.name!r}. Set `backend`")
    try:
        site = backend.describe()
    except NoAnswer:
        site = Site()
    router = provider.router({"driver job": pool}, site)
    try:
        need = Resources(pool=("driver job",), memory=None if pool.memory else DEFAULT_MEMORY)
        shape = router.route(need, "the driver").shapes[0]
    except NoPoolFits as error:
        raise ConfigError(f"{where}: {error}") from None
    request = JobRequestFactory(backend, config.base).request(router.pools["driver job"], shape, folder, "", 1)
    command = (request.command[0], "-P", "-m", module, str(folder.path))
    limits = site.limits_on(pool.queue, shape)
    for limit in limits:
        if 0 < limit.most < (_LEAST_ROOM - 1 if limit.counts == "pending" else _LEAST_ROOM):
            raise ConfigError(
                f"{where}: the site lets you queue {counted(limit.most, 'job')} there, which leaves no room for a "
                "driver, its successor and a worker. Give the driver another `queue`, or remove [driver]"
            )
    return DriverJobTemplate(replace(request, command=command, name=request.name or JOB_NAME), limits)


class DriverJobs:
    """Finds, queues and cancels one run's driver jobs. Its state is in files; one thread uses it at a time."""

    def __init__(self, folder: RunFolder, backend: Backend) -> None:
        self._folder, self.backend = folder, backend

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        """None if the run has had no driver job, or is another user's."""
        backend = backend_of(folder) if os.access(folder.jobs, os.R_OK) else None
        return cls(folder, backend) if backend and any(folder.jobs.glob(f"*{_SUFFIX}")) else None

    def all(self) -> list[DriverJob]:
        """Oldest first."""
        loaded = (run_files.load_if_readable(path, DriverJob) for path in self._folder.jobs.glob(f"*{_SUFFIX}"))
        return sorted(filter(None, loaded), key=lambda job: int(job.tag.rpartition("-")[2]))

    def poll(self) -> list[JobStatus]:
        """Raises `NoAnswer`."""
        self.backend.watch([job.id for job in self.all() if job.id])
        return self.backend.poll()

    def queued(self, listing: Sequence[JobStatus]) -> list[DriverJob]:
        """Those that are pending or running, and those so new that a listing from a cache would lack them."""
        listed, found = {status.tag: status for status in listing}, []
        for job in self.all():
            if status := listed.get(job.tag):
                if not job.was_listed:
                    job.id, job.was_listed = status.id, True
                    with suppress(OSError):
                        run_files.save(self._file_of(job.tag), job)
                if status.state != "ended":
                    found.append(job)
            elif not job.was_listed and self.log_of(job.tag) is None and self._age_of(job) < timing.LISTING_LAG:
                found.append(job)
        return found

    def top_up(self, template: DriverJobTemplate, own_tag: str | None) -> list[DriverJob]:
        """Queue the successors that are missing, and a first driver if this process is in no job. Returns them all.

        Raises `Refused`, `NoAnswer` or `ConfigError`.
        """
        listing = self.poll()
        queued = self.queued(listing)
        waiting = [job for job in queued if job.tag != own_tag]
        wanted = self._successors_allowed(template.limits, listing) + (0 if own_tag else 1)
        while len(waiting) < wanted:
            last = next((job.id for job in reversed(queued) if job.id), None)
            queued.append(self.submit(template.request, after=last))
            waiting.append(queued[-1])
        return waiting

    def _successors_allowed(self, limits: Sequence[Limit], listing: Sequence[JobStatus]) -> int:
        """A second successor never takes the last place that a worker could have."""
        ours = f"tm-{self._folder.key}-"
        others = [job for job in listing if job.state != "ended" and not (job.tag or "").startswith(ours)]
        room = math.inf
        for limit in limits:
            counted_here = [job for job in others if limit.queues is None or limit.queues & {*job.queue.split(",")}]
            room = min(room, limit.most - len(counted_here))
        return SUCCESSORS if room > _LEAST_ROOM else 1

    def submit(self, request: JobRequest, after: str | None = None) -> DriverJob:
        # The leading zero sets these tags apart from those of workers.
        serial = max((int(job.tag.rpartition("-")[2]) for job in self.all()), default=0) + 1
        job = DriverJob(f"tm-{self._folder.key}-0{serial}")
        request = replace(request, tag=job.tag, command=(*request.command, job.tag))
        if after and (option := _AFTER.get(self.backend.name)):
            request = replace(request, options=(*request.options, option.format(after.partition(";")[0])))
        script = self._folder.jobs / f"{job.tag}.sh"
        script.write_text(self.backend.script(request), encoding="utf-8")
        script.chmod(0o700)
        run_files.save(self._file_of(job.tag), job)
        try:
            job.id = self.backend.submit(request, script)[0]
        except Refused as refusal:
            if not refusal.may_be_queued:
                self._file_of(job.tag).unlink()
            raise
        run_files.save(self._file_of(job.tag), job)
        return job

    def cancel(self, except_tag: str | None = None) -> list[str]:
        """Returns their ids. Raises `NoAnswer`."""
        # The latest first, or each cancellation would release the next job.
        jobs = [job for job in reversed(self.queued(self.poll())) if job.tag != except_tag]
        ids = [job.id for job in jobs if job.id and job.was_listed]
        if ids:
            self.backend.cancel(ids)
        for job in jobs:
            if not job.was_listed:  # its id may be another job's, so only its tag will do
                self.backend.cancel_tagged(job.tag)
        return ids

    def log_of(self, tag: str) -> Path | None:
        return next(self._folder.logs.glob(f"{tag}.*log"), None)

    def _age_of(self, job: DriverJob) -> float:
        return clock_of(self._folder.jobs) - self._file_of(job.tag).stat().st_mtime

    def _file_of(self, tag: str) -> Path:
        return self._folder.jobs / f"{tag}{_SUFFIX}"
