"""Cancelling the jobs of a run from outside its driver."""

import time
from contextlib import suppress
from typing import Any

import msgspec

from teamster.backends import backend_class
from teamster.backends.base import Backend, JobStatus, NoAnswer
from teamster.fleet import timing
from teamster.fleet.records import SubmissionRecord, queued_by_tag, record_file, submissions_of
from teamster.journal.folder import RunFolder, write_atomically
from teamster.journal.lease import clock_of
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.protocol import run_files

_ACCESS = "access.json"


class _Access(msgspec.Struct):
    """How a run reached its batch system, which the settings at hand when it is cancelled may not tell."""

    backend: str
    site: dict[str, Any]
    submit_via: str | None


def note_access(folder: RunFolder, config: Config) -> None:
    access = _Access(config.backend, dict(config.site), config.submit_via)
    write_atomically(folder.jobs / _ACCESS, msgspec.json.encode(access, enc_hook=str))


def backend_of(folder: RunFolder) -> Backend | None:
    """The batch system as the run reached it, if that was noted."""
    access = run_files.load_if_readable(folder.jobs / _ACCESS, _Access)
    return backend_class(access.backend)(access.site, access.submit_via) if access else None


def cancel_run(folder: RunFolder) -> list[str]:
    """Cancel what is left of a run's jobs, see that they have gone, and return their ids. Raises `NoAnswer`."""
    records, access = submissions_of(folder), run_files.load_if_readable(folder.jobs / _ACCESS, _Access)
    cancelled = []
    for name in {record.backend for record in records}:
        settings = (access.site, access.submit_via) if access and access.backend == name else ({}, None)
        its_records = [record for record in records if record.backend == name]
        cancelled += _cancel(backend_class(name)(*settings), folder, its_records)
    _close_contact(folder)
    return cancelled


def cancel_unlisted(
    backend: Backend, folder: RunFolder, records: list[SubmissionRecord], listing: list[JobStatus]
) -> None:
    """Cancel by their tags the submissions that are so new that a listing from a cache would lack them."""
    listed, now = {status.tag for status in listing}, clock_of(folder.jobs)
    with suppress(NoAnswer, ConfigError, OSError):  # such a job still leaves as soon as it starts
        for record in records:
            if record.tag not in listed and now - record_file(folder, record.tag).stat().st_mtime < timing.LISTING_LAG:
                backend.cancel_tagged(record.tag)


def _close_contact(folder: RunFolder) -> None:
    """A job that starts in spite of being cancelled then leaves at once, and a driver that still lives gives up."""
    run_files.save(folder.contact, run_files.Contact(str(folder.path), closed=True))


def _cancel(backend: Backend, folder: RunFolder, records: list[SubmissionRecord]) -> list[str]:
    backend.watch([job_id for record in records for job_id in record.ids])
    try:
        listing = backend.poll()
    finally:
        _close_contact(folder)  # only now, or jobs would leave before they are counted
    cancel_unlisted(backend, folder, records, listing)

    queued = queued_by_tag(listing)
    cancelled: dict[str, None] = {}
    deadline, pause = time.monotonic() + timing.CLOSE_TIMEOUT, 0.1
    while left := [job_id for record in records for job_id in queued[record.tag].values()]:
        if time.monotonic() > deadline:
            raise NoAnswer(f"{', '.join(left[:10])} did not leave the queue")
        if new := [job_id for job_id in left if job_id not in cancelled]:
            backend.cancel(new)
            cancelled |= dict.fromkeys(new)
        pause = min(2 * pause, 2.0)
        time.sleep(pause)
        queued = queued_by_tag(backend.poll())
    return list(cancelled)
