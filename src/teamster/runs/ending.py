"""Ending a detached run: by its driver when the work is over, or from outside."""

import shutil
import time
from contextlib import closing, suppress

from teamster.backends.base import NoAnswer
from teamster.fleet import leases, timing
from teamster.fleet.cancelling import cancel_run
from teamster.journal.events import Notice, RunEnded
from teamster.journal.folder import RunFolder, tail_of
from teamster.journal.log import Journal
from teamster.model.config import load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.runs.claim import DriverClaim, cancel_file, claim_in, presence_of
from teamster.runs.driver_jobs import DriverJobs
from teamster.runs.liveness import has_ended, read_run
from teamster.runs.notify import TIMEOUT as NOTIFY_TIMEOUT
from teamster.runs.notify import Notifier

CANCELLED = "this run was cancelled"


def cancel_workers(folder: RunFolder) -> list[str]:
    """Cancel the jobs of a run, and those that it has taken over. Returns their ids. Raises `NoAnswer`."""
    cancelled = []
    for other, held in leases.leases_in(folder.path.parent.parent):
        if folder not in (other, leases.driver_of(other)):
            continue
        is_live = leases.is_live(held)
        cancelled += cancel_run(other)
        lease = leases.RunLease(other)
        if not is_live and lease.take_over(held):
            shutil.rmtree(other.keys, ignore_errors=True)
            lease.end()
    return cancelled


def cancel_detached(folder: RunFolder) -> list[str]:
    """End a detached run with all its jobs, and return their ids. Raises `NoAnswer`."""
    cancel_file(folder).touch()
    cancelled = [job.id for job in read_run(folder).open_jobs.values()]
    jobs = DriverJobs.of(folder)
    if jobs:
        cancelled += [job.id for job in jobs.queued(jobs.poll()) if job.id]
    # A driver that is there ends the run in good order, and stores what has been built.
    deadline = time.monotonic() + timing.CLOSE_TIMEOUT + NOTIFY_TIMEOUT
    while (held := claim_in(folder)) and presence_of(held) == "alive" and time.monotonic() < deadline:
        time.sleep(0.2)
    claim = DriverClaim(folder)
    has_claim = held is not None and claim.take_over(held)
    try:
        if jobs := DriverJobs.of(folder):
            cancelled += jobs.cancel()
        cancelled += cancel_workers(folder)
    except BaseException:
        claim.hand_on()
        raise
    if has_claim:
        if not has_ended(folder):
            _record_cancellation(folder)
        claim.end()
    wait_for_driver_jobs(folder)
    return list(dict.fromkeys(cancelled))


def _record_cancellation(folder: RunFolder) -> None:
    with closing(Journal(folder.journal)) as journal:
        journal.write(Notice(text=CANCELLED, level="error"))
        with suppress(TeamsterError):  # the settings may have been broken since
            if folder.project:
                Notifier(load_config(folder.project), folder, journal).run_ended("interrupted")
        journal.write(RunEnded(outcome="interrupted"))


def wait_for_driver_jobs(folder: RunFolder, timeout: float = timing.CLOSE_TIMEOUT) -> None:
    """The last driver's job stays in the queue for a moment after its run has ended."""
    jobs = DriverJobs.of(folder)
    deadline, pause = time.monotonic() + timeout, 0.25
    with suppress(NoAnswer, ConfigError):
        while jobs and any(job.was_listed for job in jobs.queued(jobs.poll())) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 2.0)


def end_of_driver_log(folder: RunFolder) -> str:
    """The end of the latest driver's log, for a run whose drivers died."""
    logs = [*folder.logs.glob("driver.log"), *folder.logs.glob(f"tm-{folder.key}-0*log")]
    written = [log for log in logs if log.stat().st_size]
    if not written:
        return ""
    log = max(written, key=lambda log: log.stat().st_mtime)
    return f"{log} ends with:\n{tail_of(log)}"
