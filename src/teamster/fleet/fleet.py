"""The loop that polls one batch system and carries out the planner's decisions, one command at a time."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from teamster.backends.base import Backend, JobStatus, NoAnswer, Refused, Verdict
from teamster.fleet import leases, timing
from teamster.fleet.endings import Ending, stopped_themselves, tail_of
from teamster.fleet.health import MISHAP, is_misused, is_senseless
from teamster.fleet.jobs import Job, Submission
from teamster.fleet.pace import PollClock
from teamster.fleet.planner import plan
from teamster.fleet.providers import Provider, provider_of
from teamster.fleet.requests import JobRequestFactory
from teamster.fleet.state import FleetState
from teamster.fleet.threads import in_thread
from teamster.fleet.waiting import until
from teamster.journal.events import JobsChanged, JobsSubmitted, Notice, Size
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.errors import ConfigError
from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.protocol import run_files

STEP_INTERVAL = 0.5
ACCOUNTING_PATIENCE = 10.0
_MISHAPS = ("cancelled", "preempted", "node")


class Fleet:
    def __init__(
        self,
        backend: Backend,
        ledger: FleetState,
        recipes: JobRequestFactory,
        folder: RunFolder,
        journal: Journal,
        on_change: Callable[[list[Job]], None] = lambda jobs: None,
        provider: Provider | None = None,
    ) -> None:
        self.backend, self.ledger, self.recipes = backend, ledger, recipes
        self.provider = provider or provider_of(backend)
        self.on_change = on_change
        """Called with the jobs that have changed state, and also when only a pool's health has."""
        self.homes: dict[str, RunFolder] = {}
        """The run folders of adopted submissions, by tag."""
        self.held_back: dict[Shape, str] = {}
        self.silence: str | None = None
        """What the last poll said, if it failed."""
        self._folder, self._journal = folder, journal
        self._woken = asyncio.Event()
        self._polls = PollClock()
        self._has_listed = False
        self._counted_at: float | None = None
        """When the user's other jobs were last looked for, unless a refusal has since belied the count."""
        self._failed_cancels, self._cancel_after = 0, 0.0
        self._submitting: asyncio.Task[None] | None = None

    # What the scheduler reads

    @property
    def pools(self) -> Mapping[str, Pool]:
        return self.ledger.pools

    @property
    def jobs(self) -> Mapping[str, Job]:
        """By token, until they have left the queue."""
        return self.ledger.jobs

    @property
    def start_timeout(self) -> float:
        return self.ledger.start_timeout

    @property
    def poll_error(self) -> str | None:
        """What the last poll said, if it failed."""
        return self.silence

    def max_jobs(self, pool: str | None = None) -> int:
        """The most jobs that the settings allow in one pool, or in all. `sys.maxsize` if they set no limit."""
        in_pools = sum(each.max_jobs or sys.maxsize for name, each in self.pools.items() if pool in (None, name))
        return min(in_pools, self.ledger.max_jobs or sys.maxsize)

    def why_held_back(self, shape: Shape) -> str | None:
        """Why a shape gets fewer jobs than are wanted."""
        return self.held_back.get(shape) if self.provider.scales else None

    def why_stopped(self, shape: Shape, revive: bool = False) -> str | None:
        """Why a shape gets no more jobs. With `revive`, one that stopped long ago is given another chance."""
        health = self.ledger.health.get(shape)
        if health and revive and time.monotonic() - health.stopped_at > timing.RECOVERY:
            self.restart(shape)
        return health.stopped if health else None

    # What the scheduler tells

    def set_targets(self, wanted: Mapping[Shape, int], held: Collection[str], for_tasks: Collection[Shape]) -> None:
        """Say how many jobs of each shape are wanted, which pools `scale` holds, and which shapes have tasks."""
        self.ledger.set_wants(wanted, held, time.monotonic(), for_tasks)
        self.wake()

    def connected(self, job: Job, job_id: str) -> bool:
        """A worker of the job has connected. False if the job is on its way out, and must get no tasks."""
        if not self.ledger.connected(job, job_id, time.monotonic()):
            return False
        self.publish()
        if job.ends_at is None:
            self.hurry()
        return True

    def set_use(self, job: Job, *, idle_since: float | None, spent: bool, expiring: bool) -> None:
        """Say how a connected job is used. See the fields of `Job`."""
        self.ledger.set_use(job, idle_since, spent, expiring)

    def drain(self, job: Job) -> None:
        """A running job is to take no more tasks, and to leave when it has none."""
        if job.state == "running":
            self.ledger.drain(job, time.monotonic())

    def undrain(self, job: Job) -> None:
        """A draining job is needed after all. It counts as busy until `set_use` says otherwise."""
        self.ledger.undrain(job, time.monotonic())
        self.ledger.set_use(job, None, job.spent, job.expiring)

    def dismiss(self, job: Job) -> None:
        """The job is to leave the queue. One that has connected gets a moment to exit by itself."""
        self.ledger.dismiss(job, time.monotonic(), timing.EXIT_GRACE if job.has_connected else 0.0)
        self.hurry()

    def worker_lost(self, job: Job, node: str, was_last: bool) -> None:
        """The connection to one of a job's workers has ended."""
        if was_last:
            self.dismiss(job)
        else:
            self.drain(job)
            self.hurry()

    def stop(self, shape: Shape, why: str) -> None:
        self.ledger.stop(shape, why, time.monotonic())

    def restart(self, shape: Shape) -> None:
        """Give a stopped shape another chance."""
        self.ledger.restart(shape)

    def assembled(self, shape: Shape) -> None:
        """All the workers of a job have connected."""
        self.ledger.assembled(shape)

    async def failed_to_assemble(self, job: Job, connected: int) -> None:
        """A job ended with only some of its workers connected. Several in a row stop their shape."""
        if self.ledger.failed_to_assemble(job.shape, time.monotonic()):
            why = "several jobs in a row ended before all their workers connected"
            last = f"job {job.id}, with {connected} of {job.shape.workers}"
            self.stop(job.shape, f"{why}. The last: {last}; {await self.ending_of(job)}")

    async def poll_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Have the queue polled often until `condition` holds. False if it still does not after `timeout`."""

        def holds() -> bool:
            if condition():
                return True
            self.hurry()
            return False

        return await until(holds, timeout)

    async def wait_until_gone(self, jobs: Collection[Job]) -> None:
        """Wait for dismissed jobs to leave the queue, unless the batch system does not answer."""
        await self.poll_until(lambda: self.silence or all(job.state == "ended" for job in jobs), timing.CLOSE_PATIENCE)

    def observe(self, listing: list[JobStatus]) -> None:
        self.ledger.observe(listing, time.monotonic())
        self.publish()

    def wake(self) -> None:
        self._woken.set()

    def hurry(self) -> None:
        """Something is about to change in the queue."""
        self._polls.hurry()
        self.wake()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            began = time.monotonic()
            if not await self._step():
                await asyncio.sleep(10 * (time.monotonic() - began))  # however many jobs, most time is for tasks
                with suppress(TimeoutError):
                    async with asyncio.timeout(STEP_INTERVAL):
                        await self._woken.wait()

    async def _step(self) -> bool:
        """Run the most pressing command, if any is due."""
        ledger, now = self.ledger, time.monotonic()
        decided = plan(ledger, now)
        self.held_back = decided.held_back
        for job in decided.cancel:
            ledger.dismiss(job, now)
        for job in decided.drain:
            ledger.drain(job, now)
        self.publish()
        if self._cancel_is_due(now):
            await self._cancel()
        elif self._poll_is_due(now) or (decided.submit and self._must_count_others(decided.submit[0][0], now)):
            await self.poll()
        elif decided.submit:
            # Closing must learn the ids, so it waits for this rather than interrupt it.
            self._submitting = asyncio.create_task(self._submit(*decided.submit[0]))
            await asyncio.shield(self._submitting)
        else:
            return False
        self.publish()
        return True

    # Polling

    def _must_count_others(self, shape: Shape, now: float) -> bool:
        is_stale = self._counted_at is None or now - self._counted_at > timing.FRESH_LISTING
        return is_stale and not self.silence and bool(self.ledger.limits_on(shape))

    def _poll_is_due(self, now: float) -> bool:
        ledger = self.ledger
        has_news = ledger.jobs or self.held_back or now - ledger.lost_at < timing.LATE_ARRIVAL
        if not (has_news and self._polls.may_poll(now)):
            return False
        watching = any(
            job.state in ("submitting", "starting", "ending") and now - job.since < timing.WATCHING
            for job in ledger.jobs.values()
        )
        return self._polls.is_due(now, watching)

    async def poll(self) -> None:
        ledger, began = self.ledger, time.monotonic()
        listing = await self.list_jobs()
        if listing is None:
            if self._cannot_poll:
                self._stop_unwatched()
            return
        listing = [*listing, *await self._stopped_unseen(listing)]
        failed = defaultdict(list)
        # Counted from the start of a slow poll, a job's time left errs on the safe side.
        for job in ledger.observe(listing, began):
            failed[job.shape].append(job)
        moved = any(job.state != "pending" for job in ledger.changed)
        if moved or any(0 < job.absences < timing.ABSENCES for job in ledger.jobs.values()):
            self._polls.hurry()
        for shape, jobs in failed.items():
            await self._count_failures(shape, jobs)
        ledger.judge(time.monotonic())

    async def _stopped_unseen(self, listing: list[JobStatus]) -> list[JobStatus]:
        """Some systems list no ended jobs. One whose log says that it stops need not be missed several times."""
        listed = {status.id for status in listing}
        unconnected = (job for job in self.ledger.jobs.values() if job.state in ("pending", "starting"))
        logs = {job.id: self._log_of(job) for job in unconnected if job.id and job.id not in listed}
        return [JobStatus(job_id, "ended") for job_id in await in_thread(stopped_themselves, logs)] if logs else []

    async def list_jobs(self) -> list[JobStatus] | None:
        began, listing = time.monotonic(), None
        try:
            listing = await in_thread(self.backend.poll)
        except (NoAnswer, ConfigError) as error:
            self.silence = str(error)
        else:
            self.silence, self._has_listed = None, True
        self._counted_at = time.monotonic()
        self._polls.polled(began, self._counted_at, listing is not None)
        if self._polls.failures == timing.SILENT_POLLS and not self._cannot_poll:
            self._warn(f"{self.backend.name} does not answer, and will be asked again; work goes on: {self.silence}")
        return listing

    @property
    def _cannot_poll(self) -> bool:
        """A command that has worked once is having an outage, whatever it says now."""
        return not self._has_listed and self._polls.failures >= timing.SILENT_POLLS and is_misused(self.silence or "")

    def _stop_unwatched(self) -> None:
        """Without a listing, a job that failed would be waited for for ever."""
        working = {job.shape for job in self.ledger.jobs.values() if job.state == "running"}
        for shape in self.ledger.wants.keys() - working:
            self.ledger.stop(shape, f"its jobs cannot be listed: {self.silence}", time.monotonic())
        self.on_change([])

    async def _count_failures(self, shape: Shape, jobs: list[Job]) -> None:
        # An adopted job may have been leaving already.
        suspects = [job for job in jobs if job.cause not in _MISHAPS and not job.spared_until]
        job = (suspects or jobs)[-1]
        ending, now = await self.ending_of(job), time.monotonic()
        if job.id is None and not ending.log_tail:
            self._count_lost_submission(shape, job.submission.doubt or "", now)
            return
        # A job that was cancelled while pending may simply vanish.
        has_evidence = job.reason or ending.log_tail or ending.verdict.words
        at_fault = bool(suspects and has_evidence and ending.verdict.cause not in _MISHAPS)
        weight, ran = len(suspects) if at_fault else MISHAP, at_fault and bool(ending.log_tail)
        self.ledger.failed_to_start(shape, f"job {job.id or job.token}; {ending}", now, weight, ran)

    def _count_lost_submission(self, shape: Shape, words: str, now: float) -> None:
        if is_senseless(words):
            self.ledger.failed_to_start(shape, f"submitting made no job: {words}", now)
        elif self.ledger.health[shape].unanswered == timing.START_FAILURES:
            self._warn(f"submissions for pool {shape.pool!r} get no answer, and will be made again: {words}")

    async def ending_of(self, job: Job) -> Ending:
        verdict = Verdict(job.cause, job.reason)
        if job.id and job.cause is None and job.state == "ended":
            with suppress(NoAnswer, ConfigError, TimeoutError):
                async with asyncio.timeout(ACCOUNTING_PATIENCE):
                    told = await in_thread(self.backend.explain, job.id)
                verdict = told if told and (told.cause or not verdict.words) else verdict
        home, log = self.homes.get(job.submission.tag, self._folder), self._log_of(job)
        record = await in_thread(run_files.load, run_files.exit_file(home, job.token), run_files.ExitRecord)
        return Ending(verdict, record, log, await in_thread(tail_of, log))

    def _log_of(self, job: Job) -> Path:
        pool, tag = self.ledger.pools[job.shape.pool], job.submission.tag
        request = self.recipes.request(pool, job.shape, self.homes.get(tag, self._folder), tag, job.submission.size)
        return self.backend.log_file(request, job.index)

    # Submitting and cancelling

    async def _submit(self, shape: Shape, count: int) -> None:
        ledger = self.ledger
        submission = ledger.open(shape, count, time.monotonic())
        try:
            ids = await in_thread(self._write_and_submit, submission)
        except Refused as refusal:
            ledger.refused(submission, refusal, time.monotonic())
            self._counted_at = None
            throttle = ledger.throttles.get(ledger.queue_of(shape))
            if throttle and throttle.in_vain == timing.START_FAILURES and not (ledger.jobs or ledger.others):
                self._warn(f"pool {shape.pool!r} is refused though you have no jobs, and will try again: {refusal}")
        except (ConfigError, OSError) as error:
            ledger.refused(submission, Refused(str(error), "never"), time.monotonic())
        except NoAnswer as error:
            ledger.unanswered(submission, str(error), time.monotonic())
        else:
            ledger.accepted(submission, ids, time.monotonic())
        self._polls.hurry()
        if len(ledger.jobs) <= count:  # the first jobs need a moment before there is anything to see
            self._polls.last = max(self._polls.last, time.monotonic() - timing.FIRST_POLL / 2)
        self.on_change([])

    def _write_and_submit(self, submission: Submission) -> list[str]:
        folder, shape, tag = self._folder, submission.shape, submission.tag
        pool = self.ledger.pools[shape.pool]
        request = self.recipes.request(pool, shape, folder, tag, submission.size)
        script = folder.jobs / f"{tag}.sh"
        script.write_text(self.backend.script(request), encoding="utf-8")
        script.chmod(0o700)
        run_files.save(run_files.spec_file(folder, tag), self.recipes.spec(pool, shape))
        record = leases.SubmissionRecord(
            tag, self.backend.name, shape, submission.size, self.recipes.digest(pool, shape)
        )
        run_files.save(leases.record_file(folder, tag), record)
        record.ids = self.backend.submit(request, script)
        with suppress(OSError):  # the jobs exist now, and their tag still finds them
            run_files.save(leases.record_file(folder, tag), record)
        return record.ids

    def _cancel_is_due(self, now: float) -> bool:
        return now >= self._cancel_after and bool(self.ledger.strays or self.ledger.due_cancels(now))

    async def _cancel(self) -> list[Job]:
        """Returns the jobs whose cancelling was accepted. Strays that survive it are found again by the next poll."""
        ledger = self.ledger
        jobs, strays, ledger.strays = ledger.due_cancels(time.monotonic()), dict.fromkeys(ledger.strays), []
        try:
            await in_thread(self.backend.cancel, [*(job.id for job in jobs if job.id), *strays])
            self._failed_cancels = 0
        except (NoAnswer, ConfigError):
            self._failed_cancels += 1
            self._cancel_after = time.monotonic() + timing.backoff(self._failed_cancels)
        ledger.cancel_sent(jobs, not self._failed_cancels, time.monotonic())
        if jobs:
            self._polls.hurry()
        return [] if self._failed_cancels else jobs

    # Telling

    def _warn(self, text: str) -> None:
        self._journal.write(Notice(text=text, level="warning"))

    def publish(self) -> None:
        """Tell the journal and the listener what has changed."""
        jobs, self.ledger.changed = list(self.ledger.changed), {}
        unannounced: defaultdict[Submission, dict[int, str]] = defaultdict(dict)
        for job in jobs:
            if job.id and not job.is_announced:
                job.is_announced, unannounced[job.submission][job.index] = True, job.id
        for submission, ids in unannounced.items():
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

    # Closing

    async def settle(self) -> None:
        """Wait for a submission in flight. `run` must have been cancelled."""
        if self._submitting:
            await self._submitting
        self.publish()

    async def empty(self) -> bool:
        """Cancel every job, and see that they have gone. False if any may be left."""
        ledger, now = self.ledger, time.monotonic()
        deadline, pause = now + timing.CLOSE_PATIENCE, 0.05
        for job in ledger.jobs.values():
            ledger.dismiss(job, now)
            job.cancel_at = min(job.cancel_at or now, now + 1.0)
        cancelled: set[Job] = set()
        self._failed_cancels, self._cancel_after = 0, now
        # A submission that was given up for lost may have arrived since.
        is_empty = not (ledger.jobs or ledger.strays or now - ledger.lost_at < timing.LATE_ARRIVAL)
        while not is_empty and time.monotonic() < deadline:
            if self._cancel_is_due(time.monotonic()):
                cancelled.update(await self._cancel())
            await asyncio.sleep(pause)
            pause = min(2 * pause, 2.0)
            if (listing := await self.list_jobs()) is not None:
                ledger.observe(listing, time.monotonic())
                is_empty = not (ledger.jobs or ledger.strays)
            elif self._polls.failures >= timing.SILENT_POLLS:  # the cancel command's word has to do
                is_empty = cancelled.issuperset(ledger.jobs.values())
                if self._cannot_poll and cancelled.issuperset(job for job in ledger.jobs.values() if job.id):
                    break
        self.publish()
        return is_empty and time.monotonic() - ledger.lost_at >= timing.LATE_ARRIVAL
