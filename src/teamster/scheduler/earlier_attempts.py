"""Attempts that may still be running out of reach, beside which no other attempt of the same branch may start."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from teamster.display.text import a_few
from teamster.fleet import leases
from teamster.fleet.fleets import Fleets
from teamster.fleet.lease_watch import LeaseWatch, processes_are_gone
from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.model.errors import TeamsterError
from teamster.model.units import format_time
from teamster.protocol import run_files
from teamster.protocol.worker_lease import ANY_TARGET, RECORD_SUFFIX, LeaseTimes, WorkerRecord
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.workers import RunningBatch

CLOCK_DIFFERENCE = 60.0
"""How far a file server's clock may be from this machine's."""


@dataclass(eq=False)
class EarlierWorker:
    """A worker of a run whose driver is gone, which had targets and is not known to have ended."""

    record: WorkerRecord
    lease: LeaseWatch
    revoke_at: float

    def may_run(self, chunk: TaskChunk) -> bool:
        return any(name in self.record.targets for name in (ANY_TARGET, chunk.info.group, chunk.info.label))


def find_earlier_workers(config: Config) -> dict[str, EarlierWorker]:
    """By name. Call this in a thread, and before their runs are taken over."""
    found = {}
    for folder, lease in leases.leases_in(config.directory):
        if folder.is_mine and not folder.is_of_another_project(config.base) and not leases.is_live(lease):
            for path in folder.jobs.glob(f"*{RECORD_SUFFIX}"):
                record = _read_record(path)
                if record and record.targets and not record.ended and not processes_are_gone(record):
                    found[path.name.removesuffix(RECORD_SUFFIX)] = _earlier_worker(folder, path, record)
    return found


def _read_record(path: Path) -> WorkerRecord | None:
    try:
        return run_files.load(path, WorkerRecord)
    except run_files.DamagedFile:  # its node lost power
        return None
    except OSError as error:
        raise TeamsterError(
            f"{path} cannot be read ({error.strerror}), so a job of that run may still be building a target. "
            "Try again when the file system has recovered"
        ) from None


def _earlier_worker(folder: RunFolder, path: Path, record: WorkerRecord) -> EarlierWorker:
    """Its lease was last renewed by its record, or by the old driver, which touched the contact file meanwhile."""
    age = 0.0
    with suppress(OSError):
        last_sign = max(os.path.getmtime(path), os.path.getmtime(folder.contact) + run_files.HEARTBEAT)
        age = max(time.time() - last_sign - CLOCK_DIFFERENCE, 0.0)
    times, renewed = LeaseTimes(record.reconnect_timeout), time.monotonic() - age
    return EarlierWorker(record, LeaseWatch(path, times, renewed, record), revoke_at=renewed + times.term)


class EarlierAttempts:
    """Owns the calls that wait for such an attempt to end or to be reached. On the scheduler's thread."""

    def __init__(self, fleets: Fleets) -> None:
        self._fleets = fleets
        self._workers: dict[str, EarlierWorker] = {}
        self._batches: list[RunningBatch] = []
        """Of this driver's own: they were aborted, but their workers have not confirmed that."""
        self._waiting: list[TaskChunk] = []

    @property
    def may_be_running(self) -> bool:
        return bool(self._workers)

    def add_workers(self, workers: dict[str, EarlierWorker]) -> None:
        self._workers |= workers

    def add_batches(self, batches: list[RunningBatch]) -> None:
        self._batches += batches

    def worker_connected(self, name: str) -> None:
        """It has told which calls it still runs."""
        self._workers.pop(name, None)

    def hold_back(self, chunk: TaskChunk) -> bool:
        """Whether a branch must wait. If so, `review` returns it later."""
        if self._is_blocked(chunk):
            self._waiting.append(chunk)
            return True
        return False

    def _is_blocked(self, chunk: TaskChunk) -> bool:
        if any(worker.may_run(chunk) for worker in self._workers.values()):
            return True
        aborted = (other for batch in self._batches if batch.is_running for other in batch.chunks)
        return any(other.info.label == chunk.info.label for other in aborted)

    async def review(self) -> list[TaskChunk]:
        """Look at the workers' records, and return the calls that need wait no longer."""
        await asyncio.gather(*(self._look_at(name, worker) for name, worker in self._workers.items()))
        self._batches = [batch for batch in self._batches if batch.is_running]
        chunks, self._waiting = self._waiting, []
        return [chunk for chunk in chunks if not self.hold_back(chunk)]

    async def _look_at(self, name: str, worker: EarlierWorker) -> None:
        now, job = time.monotonic(), self._fleets.find(worker.record.job)
        if job and job.is_suspended:
            worker.revoke_at = now + worker.lease.times.term
        is_in_the_way = any(map(worker.may_run, self._waiting))
        has_ended = await worker.lease.has_ended(revoke=is_in_the_way and now > worker.revoke_at)
        worker.record = worker.lease.record or worker.record
        if has_ended or not worker.record.targets:
            self._workers.pop(name, None)

    def warnings(self) -> list[str]:
        texts = []
        for worker in self._workers.values():
            record = worker.record
            if names := [f"`{chunk.label}`" for chunk in self._waiting if worker.may_run(chunk)]:
                texts.append(
                    f"job {record.job_id} of an earlier run on {record.node} may still be running {a_few(names)}, "
                    "and has not connected. No second attempt starts until it does or has ended. It is told to end "
                    f"after {format_time(record.reconnect_timeout)}"
                )
        return texts
