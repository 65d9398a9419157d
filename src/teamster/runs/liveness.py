"""Reading a run's journal, and telling whether a driver is still there or yet to come."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from teamster.journal.folder import RunFolder, cannot_read
from teamster.journal.state import RunState
from teamster.model.config import Config, load_config
from teamster.model.errors import ConfigError, TeamsterError

if TYPE_CHECKING:
    from teamster.store.layout import Layout

QUEUE_INTERVAL = 10.0
"""How often the batch system is asked about a run that is between two drivers."""
_CLOCK_SLACK = 5.0
_LAST_LINE = 200  # bytes: more than a `RunEnded` takes
_seen_queued: dict[Path, float] = {}


def read_run(folder: RunFolder, keep_batches: bool = False) -> RunState:
    run = RunState(folder.journal, keep_batches)
    refresh(run)
    return run


def refresh(run: RunState) -> None:
    try:
        run.catch_up()
        if run.is_live and not _driver_lives(run):
            run.catch_up()  # it may have ended in good order just now
            if run.is_live:
                run.end("died")
    except OSError as error:
        raise TeamsterError(cannot_read(run.journal, error)) from None


def has_ended(folder: RunFolder) -> bool:
    """Looks at the last line only, which saves reading a long journal twice."""
    try:
        with folder.journal.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _LAST_LINE, 0))
            return b'\n{"event":"RunEnded"' in file.read()
    except OSError:
        return True


def detached_run_lives(folder: RunFolder) -> bool:
    """Whether it has a driver, or a job for one in the queue. What cannot be found out counts as alive."""
    from teamster.backends.base import NoAnswer
    from teamster.runs.claim import claim_in, presence_of
    from teamster.runs.driver_jobs import DriverJobs

    held = claim_in(folder)
    if held is None:
        return False
    presence = presence_of(held)
    if presence == "alive":
        return True
    if not folder.is_mine:
        return presence == "silent" or folder.has_driver_jobs
    jobs = DriverJobs.of(folder)
    if jobs is None:
        return presence == "silent"
    if time.monotonic() < _seen_queued.get(folder.path, 0.0):
        return True
    try:
        is_queued = bool(jobs.queued(jobs.poll()))
    except (NoAnswer, ConfigError):
        is_queued = True
    if is_queued:
        _seen_queued[folder.path] = time.monotonic() + QUEUE_INTERVAL
    return is_queued


def refuse_beside_detached_run(config: Config) -> None:
    """Between two drivers no process holds the store, and it still belongs to their run."""
    for held in config.directory.glob("runs/*/driver.*"):
        if not RunFolder(held.parent).is_of_another_project(config.base):
            _refuse_if_live(held)


def refuse_store_of_detached_run(layout: "Layout") -> None:
    """The same, for a command that knows only the store."""
    from teamster.store.projects import layout_to_read  # `teamster status` does without the store

    for held in layout.directory.glob("runs/*/driver.*"):
        project = RunFolder(held.parent).project
        its_store = layout_to_read(load_config(project)) if project else None
        if its_store is None or its_store.path.resolve() == layout.path.resolve():
            _refuse_if_live(held)


def _refuse_if_live(held: Path) -> None:
    from teamster.runs.claim import DriverClaim

    folder = RunFolder(held.parent)
    if folder.is_copy or has_ended(folder):
        return
    if detached_run_lives(folder):
        raise TeamsterError(
            f"the detached run {folder.key} holds this project's store. Follow it with `teamster attach`, or end it "
            f"with `teamster cancel {folder.key}`"
        )
    claim = DriverClaim(folder)
    if folder.is_mine and claim.take_over(held):  # so that no late driver of that run comes between
        claim.end()


def _driver_lives(run: RunState) -> bool:
    import psutil

    from teamster.fleet import leases
    from teamster.journal.lease import EXPIRY, clock_of

    folder = RunFolder(run.journal.parent)
    if run.is_detached or any(folder.path.glob("driver.*")):
        # A listing of the folder may miss the claim while it is renamed, so it gets a second look.
        return not folder.is_copy and (detached_run_lives(folder) or detached_run_lives(folder))
    start, held = run.start, list(folder.path.glob("lease.*"))
    if not start.pid:  # the journal is empty: the run is just starting, or its disk is full
        return any(map(leases.is_live, held)) or time.time() - run.journal.stat().st_mtime < _CLOCK_SLACK
    for lease in held:
        holder = leases.holder_of(lease)
        if holder and (holder.pid, holder.host) == (start.pid, start.host):
            return leases.is_live(lease)
    if start.host != os.uname().nodename:
        return clock_of(folder.path) - run.journal.stat().st_mtime < EXPIRY
    try:
        process = psutil.Process(start.pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < start.time + _CLOCK_SLACK
    except psutil.Error:
        return False
