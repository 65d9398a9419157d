"""How a driver in a job comes to its turn, and keeps successors queued behind it."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from teamster.backends import open_backend
from teamster.backends.base import JobStatus, NoAnswer, Refused
from teamster.engine.addresses import hosts_to_listen_on
from teamster.fleet import leases
from teamster.fleet.health import OUTSIDE_CAUSES
from teamster.journal.folder import RunFolder
from teamster.journal.lease import Holder
from teamster.model.config import Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.pipeline.detach.launch_file import MODULE
from teamster.runs.claim import DriverClaim, claim_in, launch_file, load_chain_record, presence_of
from teamster.runs.driver_jobs import DriverJob, DriverJobs, template_for
from teamster.store.lease import revoke_leases
from teamster.store.projects import layout_for

LOOK_INTERVAL = 2.0
TOP_UP_INTERVAL = 30.0
LONGEST_MARGIN = 60.0
"""Seconds before its walltime at which a driver hands over. For a short walltime, it is a sixth of that."""
CANNOT_SUBMIT = "If compute nodes may not submit jobs, set `submit_via`; `teamster doctor` tries it"


class DriverChain:
    """Owns one driver's view of the run's driver jobs. `tag` is that of its own job, if it is in one.

    The main thread uses it, and later the thread that tops it up.
    """

    def __init__(self, folder: RunFolder, config: Config, tag: str | None) -> None:
        self._folder, self._tag = folder, tag
        backend = open_backend(config)
        self._template = template_for(config, backend, folder, MODULE)
        self.jobs = DriverJobs(folder, backend)
        self._started = float(os.environ.get("TEAMSTER_STARTED") or time.time())
        self._listing: list[JobStatus] = []

    def handover_time(self) -> float | None:
        """By this machine's clock. None if the job has no walltime."""
        walltime = self._template.request.walltime
        began = time.time()
        self._look()
        status = self._status_of(self._tag)
        if status and status.time_left is not None:  # the site may have applied a default, or rounded up
            walltime = began + status.time_left - self._started
        return walltime and self._started + walltime - min(LONGEST_MARGIN, walltime / 6)

    def wait_for_turn(self, claim: DriverClaim, handover: float | None, signals: Sequence[int]) -> bool:
        """False if the run is over, or if another driver is at work and this job is told to end or half spent."""
        while launch_file(self._folder).exists():
            held = claim_in(self._folder)
            presence = presence_of(held) if held else "alive"
            if presence == "silent":
                self._look()
            if held and (presence == "gone" or (presence == "silent" and self._last_driver_has_ended())):
                if claim.take_over(held):
                    return True
            elif presence == "alive" and (signals or (handover and time.time() > (self._started + handover) / 2)):
                return False
            time.sleep(LOOK_INTERVAL)
        return False

    def _last_driver_has_ended(self) -> bool:
        """A node that has failed may only be cut off, and then the claim has to run out."""
        tag = load_chain_record(self._folder).job_tag
        if tag is None or self._status_of(self._tag) is None:  # a listing without this job is too old
            return False
        status = self._status_of(tag)
        return status is None or (status.state == "ended" and status.cause != "node")

    def how_it_ended(self, tag: str | None) -> tuple[str, bool]:
        """The batch system's account of a driver's job, and whether the driver itself may be to blame."""
        status = self._status_of(tag)
        job = next((job for job in self.jobs.all() if job.tag == tag), None)
        cause, account = (status.cause, status.words) if status else (None, "")
        with suppress(NoAnswer, ConfigError):
            if job and job.id and cause is None and (verdict := self.jobs.backend.explain(job.id)):
                cause, account = verdict.cause, verdict.words
        return f"job {job.id if job else tag}: {account or 'no cause is on record'}", cause not in OUTSIDE_CAUSES

    def top_up(self) -> list[DriverJob]:
        """Raises `TeamsterError`."""
        try:
            return self.jobs.top_up(self._template, self._tag)
        except (Refused, NoAnswer, OSError) as error:
            raise TeamsterError(f"a job for the driver was not accepted: {error}") from None

    def try_to_top_up(self, warn: Callable[[str], None]) -> None:
        try:
            self.top_up()
        except TeamsterError as error:
            warn(f"the driver cannot queue its successor, and will try again: {error}. {CANNOT_SUBMIT}")

    def _look(self) -> None:
        try:
            self._listing = self.jobs.poll()
        except (NoAnswer, ConfigError):
            self._listing = []

    def _status_of(self, tag: str | None) -> JobStatus | None:
        return next((status for status in self._listing if tag and status.tag == tag), None)


def end_leases_of(holders: list[Holder], config: Config) -> None:
    """Those of earlier drivers of the run, which are known to be gone, so that nothing waits for them to run out."""
    revoke_leases(layout_for(config), holders)
    for folder, held in leases.leases_in(config.directory):
        if leases.holder_of(held) in holders:
            with suppress(FileNotFoundError):
                held.rename(folder.path / leases.FREE)


def for_this_node(config: Config) -> Config:
    """`host` and `interface` describe the machine that launched the run, and count here only if they apply."""
    hosts = tuple(host for host in config.host if _can_listen(replace(config, host=(host,), interface=None)))
    names = (config.interface, config.site.get("worker_interface"))
    origins = {"interface": "[site]", **config.origins}
    usable = [name for name in names if name and _can_listen(replace(config, host=(), interface=name, origins=origins))]
    return replace(config, host=hosts, interface=usable[0] if usable else None, origins=origins)


def _can_listen(config: Config) -> bool:
    try:
        hosts_to_listen_on(config, this_machine_only=False)
    except ConfigError:
        return False
    return True
