"""Calls that an earlier driver left running, which this one may come to want."""

import time
from typing import Any

from teamster.fleet.fleet import Fleet
from teamster.fleet.fleets import Fleets
from teamster.fleet.waiting import until
from teamster.journal.events import Notice
from teamster.journal.log import Journal
from teamster.protocol.messages import Report
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.registry import WorkerRegistry
from teamster.scheduler.workers import RunningBatch

ADOPTION_TIMEOUT = 20.0
"""How long adopted jobs that are running have to connect, before tasks that they may be running go elsewhere."""
POLL_INTERVAL = 2.0


class Orphans:
    """Owns those calls and their unclaimed results, each known by its `CallInfo.key`. On the scheduler's thread."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._began = time.time()
        self._running: dict[str | None, RunningBatch] = {}
        self._results: dict[str | None, Any] = {}
        """Of those that ended before their call was submitted again."""

    def add(self, batch: RunningBatch) -> None:
        assert batch.orphan
        self._running[batch.orphan.info.key] = batch

    def remove(self, batch: RunningBatch) -> None:
        assert batch.orphan
        self._running.pop(batch.orphan.info.key, None)

    def claim(self, chunk: TaskChunk) -> bool:
        """Whether an orphan will give this call its outcome, or has just done so. The call need not run then."""
        key = chunk.info.key
        if key in self._results:
            chunk.handler.deliver(chunk, [self._results.pop(key)])
            return True
        batch = self._running.get(key)
        if batch is None or batch.chunks:
            return False
        if chunk.handler.begin(chunk):
            batch.chunks.append(chunk)
            self._journal.write(Notice(text=f"{chunk.label} is still running from an earlier run, and goes on"))
        return True

    def superseded_by(self, chunk: TaskChunk) -> list[RunningBatch]:
        """The orphans that build the same branch with another fingerprint, and so are of no use any more."""
        return [batch for batch in self._running.values() if batch.label == chunk.info.label and not batch.chunks]

    def keep_result(self, batch: RunningBatch, report: Report, values: list[Any]) -> None:
        """An orphan has ended unclaimed."""
        # What ended before this run began is in the store, unless the user has since removed it from there.
        if values and batch.orphan and report.time >= self._began - 1:
            self._results[batch.orphan.info.key] = values[0]
        batch.done = len(values)


async def wait_for_adopted_jobs(fleets: Fleets, registry: WorkerRegistry) -> None:
    """Wait for the adopted jobs that are running to connect, and so to tell what they run."""

    def have_connected() -> bool:
        return not any(map(_has_starting_jobs, fleets)) and all(job.is_complete for job in registry.jobs.values())

    deadline = time.monotonic() + ADOPTION_TIMEOUT
    while not await until(have_connected, POLL_INTERVAL) and time.monotonic() < deadline:
        for fleet in filter(_has_starting_jobs, fleets):
            await fleet.poll()


def _has_starting_jobs(fleet: Fleet) -> bool:
    return any(job.state == "starting" for job in fleet.jobs.values())
