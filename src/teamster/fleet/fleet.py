"""The loop that polls one batch system and carries out the planner's decisions, one command at a time."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from teamster.backends.base import Backend, JobStatus, NoAnswer, Refused, Verdict
from teamster.fleet import leases, timing
from teamster.fleet.jobs import Job, Submission
from teamster.fleet.ledger import Ledger
from teamster.fleet.planner import plan
from teamster.fleet.requests import Recipes
from teamster.fleet.threads import in_thread
from teamster.journal.events import JobsChanged, JobsSubmitted, Notice, Size
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.errors import ConfigError
from teamster.model.shape import Shape
from teamster.worker import contact as files

LOG_TAIL_BYTES = 2000
ACCOUNTING_PATIENCE = 10.0


@dataclass(frozen=True)
class Ending:
    """All that can be learnt of how a job ended."""

    verdict: Verdict
    record: files.ExitRecord | None
    log: Path
    log_tail: str

    def __str__(self) -> str:
        tail = "".join(f"\n    {line}" for line in self.log_tail.splitlines())
        return f"the batch system says {self.verdict.words or 'nothing'}" + (
            f"\n  The end of {self.log}:{tail}" if tail else f"\n  It left no output in {self.log}"
        )


class Fleet:
    def __init__(self, backend: Backend, ledger: Ledger, recipes: Recipes, folder: RunFolder, journal: Journal) -> None:
        self.backend, self.ledger, self.recipes = backend, ledger, recipes
        self.on_change: Callable[[list[Job]], None] = lambda jobs: None
        """Called with the jobs that have changed state, and also when only a pool's health has."""
        self.homes: dict[str, RunFolder] = {}
        """The run folders of adopted submissions, by tag."""
        self.held_back: dict[Shape, str] = {}
        self.silence: str | None = None
        """What the last poll said, if it failed."""
        self._folder, self._journal = folder, journal
        self._woken = asyncio.Event()
        self._polled_at = 0.0
        self._poll_interval = timing.FIRST_POLL
        self._must_poll = bool(ledger.site.limits)
        self._submitting: asyncio.Task[None] | None = None
        self._announced: set[str] = set()

    def wake(self) -> None:
        self._woken.set()

    def hurry(self) -> None:
        """Something is about to change in the queue."""
        self._poll_interval = timing.FIRST_POLL
        self.wake()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            if not await self._step():
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.5):
                        await self._woken.wait()

    async def _step(self) -> bool:
        """Run the most pressing command, if any is due."""
        ledger, now = self.ledger, time.monotonic()
        decided = plan(ledger, now)
        # The user's other jobs count against the site's limits, so the figures must be fresh.
        stale = decided.submit and (self._must_poll or (ledger.site.limits and now - self._polled_at > 10))
        self.held_back = decided.held_back
        for job in decided.cancel:
            ledger.dismiss(job, now)
        for job in decided.drain:
            ledger.drain(job, now)
        self.publish()
        if ids := ledger.due_cancels(now):
            await self._cancel(ids)
        elif (stale and not self.silence) or self._poll_is_due(now):
            await self.poll()
        elif decided.submit and not (self.silence and stale):
            # Closing must learn the ids, so it waits for this rather than interrupt it.
            self._submitting = asyncio.create_task(self._submit(*decided.submit[0]))
            await asyncio.shield(self._submitting)
        else:
            return False
        self.publish()
        return True

    def _poll_is_due(self, now: float) -> bool:
        waited = now - self._polled_at
        if waited < timing.FIRST_POLL or not (self.ledger.jobs or self.ledger.wants):
            return False
        if waited >= self._poll_interval:
            return True
        watching = (job.state in ("submitting", "starting", "ending") for job in self.ledger.jobs.values())
        return not self.silence and waited >= timing.SLOWEST_POLL_WHILE_WATCHING and any(watching)

    async def poll(self) -> list[JobStatus] | None:
        listing = await self.list_jobs()
        self._poll_interval = min(self._poll_interval * timing.POLL_BACKOFF, timing.SLOWEST_POLL)
        if listing is None:
            return None
        ledger, others = self.ledger, len(self.ledger.others)
        failed = ledger.observe(listing, time.monotonic())
        moved = any(job.state != "pending" for job in ledger.changed)
        missed = any(job.absences for job in ledger.jobs.values() if job.state not in ("running", "draining"))
        if moved or missed or (self.held_back and len(ledger.others) != others):
            self._poll_interval = timing.FIRST_POLL
        for shape, jobs in itertools.groupby(failed, lambda job: job.shape):
            await self._count_failures(shape, list(jobs))
        return listing

    async def list_jobs(self) -> list[JobStatus] | None:
        try:
            listing = await in_thread(self.backend.poll)
        except (NoAnswer, ConfigError) as error:
            if self.silence is None:
                text = f"{self.backend.name} does not answer, and will be asked again; work goes on: {error}"
                self._journal.write(Notice(text=text, level="warning"))
            self.silence = str(error)
            return None
        finally:
            self._polled_at = time.monotonic()
        self.silence, self._must_poll = None, False
        return listing

    async def _count_failures(self, shape: Shape, jobs: list[Job]) -> None:
        suspects = [job for job in jobs if job.cause not in ("cancelled", "preempted", "node")]
        job = (suspects or jobs)[-1]
        ending = await self.ending_of(job)
        # A job that was cancelled while pending may simply vanish. That is no fault of the pool, unless it goes on.
        innocent = not suspects or ending.verdict.cause in ("cancelled", "preempted", "node")
        innocent |= not (job.reason or ending.log_tail or ending.verdict.words)
        weight = 0.25 if innocent else len(suspects)
        self.ledger.failed_to_start(shape, f"job {job.id}; {ending}", time.monotonic(), weight)

    async def ending_of(self, job: Job) -> Ending:
        verdict = Verdict(job.cause, job.reason)
        if job.id and job.cause is None and job.state == "ended":
            with suppress(NoAnswer, ConfigError, TimeoutError):
                async with asyncio.timeout(ACCOUNTING_PATIENCE):
                    told = await in_thread(self.backend.explain, job.id)
                verdict = told if told and (told.cause or not verdict.words) else verdict
        submission, home = job.submission, self.homes.get(job.submission.tag, self._folder)
        request = self.recipes.request(
            self.ledger.pools[job.shape.pool], job.shape, home, submission.tag, submission.size
        )
        log = self.backend.log_file(request, job.index)
        record = await in_thread(files.load, files.exit_file(home, job.token), files.ExitRecord)
        return Ending(verdict, record, log, await in_thread(_tail, log))

    async def _submit(self, shape: Shape, count: int) -> None:
        ledger = self.ledger
        submission = ledger.open(shape, count, time.monotonic())
        try:
            ids = await in_thread(self._write_and_submit, submission)
        except Refused as refusal:
            ledger.refused(submission, refusal, time.monotonic())
            self._must_poll = bool(ledger.site.limits)
        except (ConfigError, OSError) as error:
            ledger.refused(submission, Refused(str(error), "never"), time.monotonic())
        except NoAnswer as error:
            ledger.unanswered(submission, str(error), time.monotonic())
        else:
            ledger.accepted(submission, ids, time.monotonic())
        self._poll_interval = timing.FIRST_POLL
        if len(ledger.jobs) <= count:
            self._polled_at = max(self._polled_at, time.monotonic() - timing.FIRST_POLL / 2)
        self.on_change([])

    def _write_and_submit(self, submission: Submission) -> list[str]:
        folder, shape, tag = self._folder, submission.shape, submission.tag
        pool = self.ledger.pools[shape.pool]
        request = self.recipes.request(pool, shape, folder, tag, submission.size)
        script = folder.jobs / f"{tag}.sh"
        script.write_text(self.backend.script(request), encoding="utf-8")
        script.chmod(0o700)
        files.save(files.spec_file(folder, tag), self.recipes.spec(pool, shape))
        record = leases.SubmissionRecord(
            tag, self.backend.name, shape, submission.size, self.recipes.digest(pool, shape)
        )
        files.save(leases.record_file(folder, tag), record)
        record.ids = self.backend.submit(request, script)
        with suppress(OSError):  # the jobs exist now, and their tag still finds them
            files.save(leases.record_file(folder, tag), record)
        return record.ids

    async def _cancel(self, ids: list[str]) -> None:
        with suppress(NoAnswer, ConfigError):  # the ledger asks again for as long as they are listed
            await in_thread(self.backend.cancel, ids)
        self._poll_interval = timing.FIRST_POLL

    def publish(self) -> None:
        """Tell the journal and the listener what has changed."""
        jobs, self.ledger.changed = list(self.ledger.changed), {}
        for submission in {job.submission: None for job in jobs if job.submission.tag not in self._announced}:
            ids = {job.index: job.id for job in (*submission.jobs, *jobs) if job.submission is submission and job.id}
            if ids:
                self._announced.add(submission.tag)
                shape, tag = submission.shape, submission.tag
                size = Size(shape.cores, shape.memory, shape.gpus.number, shape.walltime)
                adopted = tag in self.homes
                self._journal.write(
                    JobsSubmitted(tag=tag, pool=shape.pool, size=size, nodes=shape.nodes, jobs=ids, adopted=adopted)
                )
        alike: dict[tuple[object, ...], JobsChanged] = {}
        for job in jobs:
            event = JobsChanged(jobs=[], state=job.state, reason=job.reason, expected_start=job.expected_start)
            alike.setdefault((job.state, job.reason, job.expected_start), event).jobs.append(job.token)
        for event in alike.values():
            self._journal.write(event)
        if jobs:
            self.on_change(jobs)

    async def settle(self) -> None:
        """Wait for a submission in flight. `run` must have been cancelled."""
        if self._submitting:
            await self._submitting
        self.publish()

    async def empty(self) -> bool:
        """Cancel every job, and see that they have gone."""
        ledger, deadline = self.ledger, time.monotonic() + timing.CLOSE_PATIENCE
        for job in ledger.jobs.values():
            ledger.dismiss(job, time.monotonic())
            job.cancel_at = min(job.cancel_at or 0.0, time.monotonic() + 1.0)
        # A submission that was given up for lost may have arrived since.
        unsure = any(submission.doubt is not None for submission in ledger.submissions.values())
        pause = 0.05
        while (ledger.jobs or ledger.strays or unsure) and time.monotonic() < deadline:
            if ids := ledger.due_cancels(time.monotonic()):
                await self._cancel(ids)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 2.0)
            if (listing := await self.list_jobs()) is not None:
                ledger.observe(listing, time.monotonic())
                unsure = False
        self.publish()
        return not ledger.jobs


def _tail(log: Path) -> str:
    try:
        os.scandir(log.parent).close()  # opening a folder makes NFS notice its new files
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
