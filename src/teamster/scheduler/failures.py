"""Finds out why a batch died, and which of its calls run again."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from teamster.fleet.threads import in_thread
from teamster.journal.events import TaskLost
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.errors import Cause, TaskDied
from teamster.model.resources import Resources
from teamster.model.units import format_time
from teamster.protocol.messages import Death, Report
from teamster.protocol.task_folders import remove_outputs, task_directory
from teamster.scheduler.autosize import Autosizer
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.retries import Diagnosis, decide_retry, describe
from teamster.scheduler.routes import Routes
from teamster.scheduler.workers import RunningBatch

VERDICT_TIMEOUT = 20.0
"""How long to wait for the batch system, too, to see that a lost job has ended."""
GANG_VERDICT_TIMEOUT = 4.0
SPLIT_FACTOR = 8
"""The calls of a batch that was lost whole run again in batches that are so many times smaller."""


class FailureHandler:
    """Fails the calls that died for good, and returns the others. It holds no state; on the scheduler's thread."""

    def __init__(self, routes: Routes, folder: RunFolder, journal: Journal, autosizer: Autosizer) -> None:
        self._routes, self._folder, self._journal = routes, folder, journal
        self._autosizer = autosizer

    async def batch_died(self, batch: RunningBatch, death: Death | None, report: Report | None) -> list[TaskChunk]:
        """Returns the calls to queue again.

        Without a report, the worker was lost, and any of the batch's calls may have been the one that ran.
        """
        chunks = [chunk for chunk in batch.chunks if chunk.handler.begin(chunk)]
        if not chunks:
            return []
        first = chunks[0]
        diagnosis = await diagnose(batch, first.resources, death, report)
        if report is None:  # otherwise its supervisor has done so
            await self.remove_outputs(batch.chunks, batch.attempt_id)
        calls = sum(len(chunk.rows) for chunk in chunks)
        if calls == 1:
            return await self.call_died(first, first.label, diagnosis)
        others = " and other targets" if batch.parts else ""
        message = f"a batch of {first.info.group}{others} was lost (cause: {diagnosis.cause}): {diagnosis.evidence}"
        self._record(first, first.info.group, diagnosis, message, f"its {calls} calls run again, in smaller batches")
        for chunk in chunks:
            chunk.batch_limit = max(calls // SPLIT_FACTOR, 1)
        return chunks

    async def call_died(self, chunk: TaskChunk, label: str, diagnosis: Diagnosis) -> list[TaskChunk]:
        """Returns the call if it is to be queued again, perhaps with more resources."""
        directory = task_directory(chunk.info.directory, self._folder.tasks, chunk.serial, chunk.first)
        state = await in_thread(_state_of, directory, chunk.info.checkpoint)
        progressed = state is not None and state != chunk.progress
        chunk.progress = state
        decision = self._autosizer.decide_retry(chunk, diagnosis)
        decision = decision or decide_retry(chunk, diagnosis, progressed, self._routes.stretch)
        message = describe(label, chunk, diagnosis, decision)
        self._record(chunk, label, diagnosis, message, decision.message if decision.resources else None)
        if decision.resources is None:
            chunk.handler.fail(chunk, TaskDied(message, diagnosis.cause))
            return []
        chunk.resources = decision.resources
        chunk.attempt += 1
        if progressed:
            chunk.losses = 0
            chunk.resumed_seconds += diagnosis.seconds
        if decision.counts_as == "failure":
            chunk.failures += 1
        elif decision.counts_as == "loss":
            chunk.losses += 1
        return [chunk]

    async def remove_outputs(self, chunks: Iterable[TaskChunk], attempt_id: str) -> None:
        """Remove `tm.context().output` of calls whose attempt has ended without success."""
        directories = [
            task_directory(chunk.info.directory, self._folder.tasks, chunk.serial, chunk.first + offset)
            for chunk in chunks
            for offset in range(len(chunk.rows))
        ]
        await in_thread(remove_outputs, directories, attempt_id)

    def _record(self, chunk: TaskChunk, label: str, diagnosis: Diagnosis, message: str, remedy: str | None) -> None:
        self._journal.write(
            TaskLost(
                group=chunk.info.group,
                label=label,
                pool=diagnosis.pool,
                job=diagnosis.job_id,
                cause=diagnosis.cause,
                message=message,
                remedy=remedy,
            )
        )


async def diagnose(batch: RunningBatch, task: Resources, death: Death | None, report: Report | None) -> Diagnosis:
    """What the worker said, and where that names no cause, what the batch system says of its job."""
    worker, now = batch.worker, time.monotonic()
    connected, job = worker.connected, worker.connected.job
    walltime = job.shape.walltime
    if not walltime and connected.ends_at:
        walltime = connected.ends_at - (job.started or connected.joined)
    diagnosis = Diagnosis(
        cause=(death and death.cause) or "unknown",
        evidence=death.evidence if death else "the connection to its worker was lost",
        blameless=death.blameless if death else True,
        pool=worker.shape.pool,
        job_id=job.label,
        node=worker.node,
        seconds=now - batch.started,
        peak_memory=report.peak_memory if report else 0,
        reserved=batch.share.memory or worker.memory_limit,
        whole_job=walltime if batch.on_new_job else None,
        log=report.log if report else "",
        log_tail=death.log if death else "",
    )
    if death and death.cause:
        return diagnosis

    was_signalled = death is not None or connected.departure == "signalled"
    shared_its_job = connected.batches_lost > 1
    timeout = VERDICT_TIMEOUT if batch.rank is None else GANG_VERDICT_TIMEOUT
    is_silent = death is None and worker.reachability.silent
    if is_silent:  # the batch system may take minutes to give up on the node
        timeout = 0.0
    await connected.fleet.poll_until(lambda: job.state == "ended" or job.cause, timeout)
    ending = await connected.fleet.ending_of(job)
    cause: Cause | None = (ending.record and ending.record.cause) or ending.verdict.cause
    evidence = diagnosis.evidence
    if cause == "cancelled" and job.was_cancelled and not was_signalled:  # the fleet cancelled it after the loss
        cause = None
    if is_silent and cause in (None, "node"):
        cause, evidence = "node", f"{worker.node} was silent for {format_time(round(now - worker.quiet_since))}"
    elif cause is None and connected.time_left(now) <= 0:
        cause, evidence = "walltime", f"{evidence} when its job's time was up, so the cause is a guess"
    elif cause is None and ending.record and not death and job.shape.workers == 1:  # else it may be another worker's
        evidence = ending.record.reason
    has_own_log = bool(diagnosis.log_tail.strip())
    return replace(
        diagnosis,
        cause=cause or "unknown",
        evidence=evidence,
        # When a whole job runs out of memory, nobody can tell which of its tasks did it.
        blameless=cause != "memory" or (shared_its_job and not task.grow),
        verdict=ending.verdict.words or "it gave none",
        log=diagnosis.log if has_own_log else str(ending.log),
        log_tail=diagnosis.log_tail if has_own_log else ending.log_tail,
    )


def _state_of(directory: str, checkpoint: str | None) -> int | None:
    """Differs after any write. Comparing states needs no agreement between the clocks of machines."""
    paths = list(_files_in(directory))
    if checkpoint:
        paths += _files_in(checkpoint) if os.path.isdir(checkpoint) else [checkpoint]
    files = set()
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            files.add((path, status.st_size, status.st_mtime_ns))
    return hash(frozenset(files)) if files else None


def _files_in(top: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        if ".teamster" in subfolders:  # our own logs are no progress
            subfolders.remove(".teamster")
        yield from (os.path.join(folder, name) for name in names)
