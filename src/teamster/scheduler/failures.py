"""Finds out why a batch died, and carries out the remedy."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from teamster.fleet.threads import in_thread
from teamster.journal.events import TaskLost
from teamster.journal.folder import RunFolder
from teamster.model.errors import Cause, TaskDied
from teamster.protocol.messages import Death, Report
from teamster.protocol.task_folders import remove_outputs, task_directory
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.dispatch import Dispatcher
from teamster.scheduler.retries import Diagnosis, choose_remedy, describe
from teamster.scheduler.workers import RunningBatch

VERDICT_PATIENCE = 20.0
"""How long to wait for a lost job to end in the batch system's eyes too."""
GANG_VERDICT_PATIENCE = 4.0
BISECTION = 8


class FailureHandler:
    def __init__(self, dispatcher: Dispatcher, folder: RunFolder) -> None:
        self._dispatcher, self._folder = dispatcher, folder

    def on_death(self, run: RunningBatch, death: Death | None, report: Report | None) -> None:
        """Without a report, the worker was lost, and any of the batch's calls may have been the one that ran."""
        if run.formation:
            run.formation.rank_died(run, death, report)
        elif run.works:
            self._dispatcher.spawn(self._bury(run, death, report))

    async def _bury(self, run: RunningBatch, death: Death | None, report: Report | None) -> None:
        works = [work for work in run.works if work.sink._begin(work)]
        if not works:
            return
        autopsy = await self.examine(run, death, report)
        if report is None:  # otherwise its supervisor has done so
            await self.remove_outputs(run.works, run.attempt_id)
        calls = sum(len(work.rows) for work in works)
        if calls == 1:
            await self.apply_remedy(works[0], works[0].label, autopsy)
            return
        remedy = f"its {calls} calls run again, in smaller batches"
        message = f"a batch of {works[0].info.group} was lost (cause: {autopsy.cause}): {autopsy.evidence}"
        self._record(works[0], works[0].info.group, autopsy, message, remedy)
        for work in works:
            work.batch_limit = max(calls // BISECTION, 1)
        self._dispatcher.again(works)

    async def remove_outputs(self, chunks: Iterable[TaskChunk], attempt_id: str) -> None:
        """Remove `tm.context().output` of calls whose attempt has ended without success."""
        directories = [
            task_directory(chunk.info.directory, self._folder.tasks, chunk.serial, chunk.first + offset)
            for chunk in chunks
            for offset in range(len(chunk.rows))
        ]
        await in_thread(remove_outputs, directories, attempt_id)

    async def examine(self, run: RunningBatch, death: Death | None, report: Report | None) -> Diagnosis:
        worker, now = run.worker, time.monotonic()
        crew, job = worker.crew, worker.crew.job
        walltime = job.shape.walltime or (crew.ends_at and crew.ends_at - (job.started or crew.joined))
        autopsy = Diagnosis(
            cause=(death and death.cause) or "unknown",
            evidence=death.evidence if death else "the connection to its worker was lost",
            blameless=death.blameless if death else True,
            pool=worker.shape.pool,
            job_id=job.id or job.token,
            node=worker.node,
            seconds=now - run.started,
            peak_memory=report.peak_memory if report else 0,
            reserved=run.share.memory or worker.memory_limit,
            whole_job=walltime if run.on_new_job else None,
            log=report.log if report else "",
            log_tail=death.log if death else "",
        )
        if death and death.cause:
            return autopsy

        was_signalled, shared_its_job = death is not None or crew.leaving_by_signal, crew.tasks_lost > 1
        deadline = now + (GANG_VERDICT_PATIENCE if run.formation else VERDICT_PATIENCE)
        while job.state != "ended" and not job.cause and time.monotonic() < deadline:
            crew.fleet.hurry()
            await asyncio.sleep(0.1)
        ending = await crew.fleet.ending_of(job)
        cause: Cause | None = (ending.record and ending.record.cause) or ending.verdict.cause
        evidence = autopsy.evidence
        if cause == "cancelled" and job.was_cancelled and not was_signalled:  # that was the fleet, tidying up
            cause = None
        if cause is None and crew.time_left(now) <= 0:
            cause, evidence = "walltime", f"{evidence} when its job's time was up, so the cause is a guess"
        elif cause is None and ending.record and not death and job.shape.workers == 1:  # else it may be another's
            evidence = ending.record.reason
        own_log = bool(autopsy.log_tail.strip())
        return replace(
            autopsy,
            cause=cause or "unknown",
            evidence=evidence,
            # When a whole job runs out of memory, nobody can tell which of its tasks did it.
            blameless=cause != "memory" or (shared_its_job and not run.works[0].task.grow),
            verdict=ending.verdict.words or "it gave none",
            log=autopsy.log if own_log else str(ending.log),
            log_tail=autopsy.log_tail if own_log else ending.log_tail,
        )

    async def apply_remedy(self, work: TaskChunk, label: str, autopsy: Diagnosis) -> None:
        directory = task_directory(work.info.directory, self._folder.tasks, work.serial, work.first)
        state = await in_thread(_state_of, directory)
        progressed, work.progress = state is not None and state != work.progress, state
        remedy = choose_remedy(work, autopsy, progressed, self._dispatcher.routes.stretch)
        message = describe(label, work, autopsy, remedy)
        self._record(work, label, autopsy, message, remedy.words if remedy.task else None)
        if remedy.task is None:
            work.sink._fail(work, TaskDied(message, autopsy.cause))
            return
        work.task, work.attempt = remedy.task, work.attempt + 1
        work.failures += remedy.counts_as == "failure"
        work.losses = (0 if progressed else work.losses) + (remedy.counts_as == "loss")
        self._dispatcher.again([work])

    def _record(self, work: TaskChunk, label: str, autopsy: Diagnosis, message: str, remedy: str | None) -> None:
        self._dispatcher.journal.write(
            TaskLost(
                group=work.info.group,
                label=label,
                pool=autopsy.pool,
                job=autopsy.job_id,
                cause=autopsy.cause,
                message=message,
                remedy=remedy,
            )
        )


def _state_of(directory: str) -> int | None:
    """Differs after any write. Comparing states needs no agreement between the clocks of machines."""
    files = set()
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                status = os.stat(path := os.path.join(folder, name))
                files.add((path, status.st_size, status.st_mtime_ns))
    return hash(frozenset(files)) if files else None
