"""The jobs of earlier runs: taking them over, and cancelling them."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from teamster.backends import backend_class
from teamster.backends.base import JobStatus, NoAnswer
from teamster.fleet import leases, timing
from teamster.fleet.fleet import Fleet
from teamster.fleet.leases import Lease, SubmissionRecord
from teamster.journal.folder import RunFolder, publish
from teamster.model.config import Config
from teamster.protocol import run_files

_ACCESS = "access.json"


def claim_abandoned(directory: Path, backends: Iterable[str]) -> list[Lease]:
    """Take the leases of the runs that have no driver, and whose jobs are all on these backends."""
    claimed = []
    for folder, held in leases.leases_in(directory):
        if not leases.is_live(held) and {record.backend for record in leases.submissions_of(folder)} <= {*backends}:
            lease = Lease(folder)
            if lease.take_over(held):
                claimed.append(lease)
    return claimed


def adopt(
    fleet: Fleet, folder: RunFolder, records: list[SubmissionRecord], listing: list[JobStatus], keep: float
) -> int:
    """Enter a claimed run's live jobs in the ledger, those of a changed pool only to be cancelled. Counts the rest."""
    ledger, now = fleet.ledger, time.monotonic()
    adopted = 0
    for record, alive in _still_queued(records, listing):
        pool = ledger.pools.get(record.shape.pool)
        if pool is None or pool.max_tasks or record.recipe != fleet.recipes.digest(pool, record.shape):
            ledger.strays += alive.values()
            alive = {}
        fleet.homes[record.tag] = folder
        submission = ledger.enter(record.tag, record.shape, record.count, alive, now)
        for job in submission.jobs:
            job.id, job.spared_until = alive[job.index], now + max(keep, run_files.GRACE)
        adopted += len(alive)
    return adopted


def _still_queued(
    records: list[SubmissionRecord], listing: list[JobStatus]
) -> Iterable[tuple[SubmissionRecord, dict[int, str]]]:
    """Jobs are known by their tag alone: an id may have been given to someone else since."""
    by_tag: defaultdict[str | None, dict[int, str]] = defaultdict(dict)
    for status in listing:
        if status.state != "ended":
            by_tag[status.tag][status.index] = status.id
    return [(record, by_tag[record.tag]) for record in records]


class _Access(msgspec.Struct):
    """How a run reached its batch system, which the settings at hand when it is cancelled may not tell."""

    backend: str
    site: dict[str, Any]
    submit_via: str | None


def note_access(folder: RunFolder, config: Config) -> None:
    access = _Access(config.backend, dict(config.site), config.submit_via)
    publish(folder.jobs / _ACCESS, msgspec.json.encode(access, enc_hook=str))


def cancel_run(folder: RunFolder) -> list[str]:
    """Cancel what is left of a run's jobs, see that they have gone, and return their ids. Raises `NoAnswer`."""
    records, access = leases.submissions_of(folder), run_files.load(folder.jobs / _ACCESS, _Access)
    # A job that starts in spite of all this leaves at once, and a driver that still lives gives up.
    run_files.save(folder.contact, run_files.Contact(str(folder.path), closed=True))
    cancelled: dict[str, None] = {}
    for name in {record.backend for record in records}:
        settings = (access.site, access.submit_via) if access and access.backend == name else ({}, None)
        backend = backend_class(name)(*settings)
        mine = [record for record in records if record.backend == name]
        backend.watch([job_id for record in mine for job_id in record.ids])
        deadline, pause = time.monotonic() + timing.CLOSE_PATIENCE, 0.1
        while left := [job_id for _, alive in _still_queued(mine, backend.poll()) for job_id in alive.values()]:
            if time.monotonic() > deadline:
                raise NoAnswer(f"{', '.join(left[:10])} did not leave the queue")
            if new := [job_id for job_id in left if job_id not in cancelled]:
                backend.cancel(new)
                cancelled |= dict.fromkeys(new)
            time.sleep(pause := min(2 * pause, 2.0))
    return list(cancelled)
