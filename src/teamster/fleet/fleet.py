"""The loop that polls one batch system and carries out the planner's decisions, one command at a time."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from teamster.backends.base import JobStatus, NoAnswer, Refused, Verdict
from teamster.fleet import timing
from teamster.fleet.client import QueueClient
from teamster.fleet.endings import Ending
from teamster.fleet.health import OUTSIDE_CAUSE_WEIGHT, OUTSIDE_CAUSES
from teamster.fleet.jobs import Job, LaterJobs, Submission
from teamster.fleet.planner import plan
from teamster.fleet.polling import Poller
from teamster.fleet.providers import Provider
from teamster.fleet.records import SubmissionRecord, queued_by_tag
from teamster.fleet.retries import Retries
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
ACCOUNTING_TIMEOUT = 10.0


class Fleet:
    """The jobs of one provider. It runs on the driver's event loop, and its commands run in threads.

    The scheduler tells it what is wanted and what workers do. It alone passes events on to its `state`.
    `on_change` is called with the jobs that have changed state, and with none when only a pool's health has.
    """

    def __init__(
        self,
        provider: Provider,
        state: FleetState,
        client: QueueClient,
        journal: Journal,
        on_change: Callable[[list[Job]], None],
    ) -> None:
        self.provider, self.backend, self.state = provider, provider.backend, state
        self._client, self._journal, self._on_change = client, journal, on_change
        self._poller = Poller(lambda: in_thread(self.backend.poll))
        self._woken = asyncio.Event()
        self._advice: dict[Shape, str | None] = {}
        self._held_back: dict[Shape, str] = {}
        self._to_explain: list[Job] = []
        self._explained_at: dict[str, float] = {}
        """By pool, when a worker's death was last explained."""
        self._counted_at: float | None = None
        """When the user's other jobs were last counted."""
        self._cancels = Retries()
        self._submitting: asyncio.Task[None] | None = None
        self._has_lost_lease = False

    # What the scheduler reads

    @property
    def pools(self) -> Mapping[str, Pool]:
        return self.state.pools

    @property
    def jobs(self) -> Mapping[str, Job]:
        """By token, until they have left the queue."""
        return self.state.jobs

    @property
    def start_timeout(self) -> float:
        return self.state.start_timeout

    @property
    def poll_error(self) -> str | None:
        """What the last poll said, if it failed."""
        return None if self._poller.error is None else str(self._poller.error)

    def max_jobs(self, pool: str | None = None) -> int:
        """The most jobs that the settings allow in one pool, or in all. `sys.maxsize` if they set no limit."""
        in_pools = sum(each.max_jobs or sys.maxsize for name, each in self.pools.items() if pool in (None, name))
        return min(in_pools, self.state.max_jobs or sys.maxsize)

    def why_held_back(self, shape: Shape) -> str | None:
        """Why a shape gets fewer jobs than are wanted."""
        return self._held_back.get(shape) if self.provider.scales else None

    def why_stopped(self, shape: Shape, revive: bool = False) -> str | None:
        """Why a shape gets no more jobs. With `revive`, one that stopped long ago is given another chance."""
        health = self.state.health.get(shape)
        if health and revive and time.monotonic() - health.stopped_at > timing.RECOVERY:
            self.restart(shape)
        return health.stopped if health else None

    def advice_for(self, shape: Shape) -> str | None:
        """What to do about a shape that has stopped, where that is not to change its pool."""
        return self._advice.get(shape)

    async def has_lost_lease(self) -> bool:
        """A driver that was suspended may wake to find that another has taken over its jobs. It then cancels none."""
        self._has_lost_lease = self._has_lost_lease or await in_thread(self._client.has_lost_lease)
        return self._has_lost_lease

    async def ending_of(self, job: Job) -> Ending:
        verdict = Verdict(job.cause, job.reason)
        # The cause may be on record before a poll has seen the job end.
        if job.id and job.cause is None and (job.state == "ended" or job.has_connected):
            with suppress(TimeoutError):
                async with asyncio.timeout(ACCOUNTING_TIMEOUT):
                    told = await in_thread(self._client.verdict_on, job.id)
                if told and (told.cause or (job.state == "ended" and not verdict.words)):
                    verdict = told
        # Where the batch system says "cancelled", that was this fleet's answer to the silence.
        if job.silent_node and verdict.cause in (None, "cancelled", "unknown"):
            verdict = Verdict("node", f"none yet, but node {job.silent_node} has stopped answering")
        return await in_thread(self._client.ending_of, job, verdict)

    # What the scheduler tells

    def set_targets(
        self,
        wanted: Mapping[Shape, int],
        held: Collection[str],
        for_tasks: Collection[Shape],
        later: Mapping[Shape, LaterJobs],
    ) -> None:
        """Say how many jobs of each shape are wanted now and later, what `scale` holds, and which shapes have tasks."""
        self.state.set_targets(wanted, held, time.monotonic(), for_tasks, later)
        self._woken.set()

    def connected(self, job: Job, job_id: str) -> bool:
        """A worker of the job has connected. False if the job is on its way out, and must get no tasks."""
        self._advice.pop(job.shape, None)
        if not self.state.connected(job, job_id, time.monotonic()):
            return False
        self._publish()
        if job.ends_at is None:
            self.hurry()
        return True

    def set_use(self, job: Job, *, idle_since: float | None, spent: bool, expiring: bool) -> None:
        """Say how a connected job is used. See the fields of `Job`."""
        self.state.set_use(job, idle_since, spent, expiring)

    def set_idle_timeout(self, job: Job, seconds: float | None) -> None:
        self.state.set_idle_timeout(job, seconds)

    def drain(self, job: Job) -> None:
        """A running job is to take no more tasks, and to leave when it has none."""
        if job.state == "running":
            self.state.drain(job, time.monotonic())

    def undrain(self, job: Job) -> None:
        """A draining job is needed after all. It counts as busy until `set_use` says otherwise."""
        self.state.undrain(job, time.monotonic())

    def dismiss(self, job: Job) -> None:
        """The job is to leave the queue. One that is connected gets a moment to exit by itself."""
        can_exit = job.has_connected and not job.is_unreachable
        self.state.dismiss(job, time.monotonic(), timing.EXIT_GRACE if can_exit else 0.0)
        self.hurry()

    def worker_lost(self, job: Job, node: str, was_last: bool, silent: bool = False) -> None:
        """One of a job's workers is given up. It is `silent` if it stopped answering without closing its connection."""
        silent = silent or node == job.silent_node
        goes_on = silent and not was_last and not self.provider.replaces_jobs
        if silent:
            self.backend.avoid_node(node)
            self._warn(f"node {node} of job {job.id} has stopped answering, and is given up")
            if goes_on:
                self.state.lose_node(job, node)
            else:
                self.state.set_unreachable(job, was_last, node)
        elif was_last and job.silent_node:  # its other workers have left, and the job hangs on that node
            self.state.set_unreachable(job, True, job.silent_node)
        elif was_last:
            self.state.exited(job)
        if was_last:
            self.dismiss(job)
        elif not goes_on:
            self.drain(job)
            self.hurry()

    def explain_death(self, job: Job) -> None:
        """Once this job has ended, warn that a worker died in it. Its pool then gets no such warning for a while."""
        now, last = time.monotonic(), self._explained_at.get(job.shape.pool)
        if last is None or now - last > timing.BETWEEN_EXPLANATIONS:
            self._explained_at[job.shape.pool] = now
            self._to_explain.append(job)

    def set_unreachable(self, job: Job, unreachable: bool, node: str | None = None) -> None:
        """Say that a job's `node` has stopped answering, or that it answers again.

        Meanwhile the job is not cancelled, since it may only be cut off. But another may take its place under
        `max_jobs`, and closing does not wait for it.
        """
        is_replaced = unreachable and self.provider.replaces_jobs
        self.state.set_unreachable(job, is_replaced, node if unreachable else None)
        self.hurry()

    def stop(self, shape: Shape, why: str) -> None:
        self.state.stop(shape, why, time.monotonic())

    def restart(self, shape: Shape) -> None:
        """Give a stopped shape another chance."""
        self.state.restart(shape)

    def assembled(self, shape: Shape) -> None:
        """All the workers of a job have connected."""
        self.state.assembled(shape)

    async def failed_to_assemble(self, job: Job, connected: int) -> None:
        """A job ended with only some of its workers connected. Several in a row stop their shape."""
        if self.state.failed_to_assemble(job.shape, time.monotonic()):
            why = "several jobs in a row ended before all their workers connected"
            last = f"job {job.id}, with {connected} of {job.workers}"
            self.stop(job.shape, f"{why}. The last: {last}; {await self.ending_of(job)}")

    def hurry(self) -> None:
        """Something is about to change in the queue."""
        self._poller.hurry()
        self._woken.set()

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

        def are_gone() -> bool:
            return self.poll_error is not None or all(job.state == "ended" or job.is_abandoned for job in jobs)

        await self.poll_until(are_gone, timing.CLOSE_TIMEOUT)

    def adopt(self, records: Mapping[RunFolder, list[SubmissionRecord]], listing: list[JobStatus], keep: float) -> int:
        """Enter the live jobs of earlier runs, and count them. Those of a pool that has changed are cancelled."""
        now, queued, adopted = time.monotonic(), queued_by_tag(listing), 0
        for folder, its_records in records.items():
            for record in its_records:
                ids = queued[record.tag] if self._client.adopt(record, folder) else {}
                self.state.adopt(record.tag, record.shape, record.count, ids, now + max(keep, run_files.GRACE), now)
                adopted += len(ids)
        self.state.observe(listing, now)
        self._publish()
        return adopted

    # The loop

    async def run(self) -> None:
        while True:
            self._woken.clear()
            began = time.monotonic()
            if not await self._step():
                await asyncio.sleep(10 * (time.monotonic() - began))  # leave most of the loop's time to tasks
                with suppress(TimeoutError):
                    async with asyncio.timeout(STEP_INTERVAL):
                        await self._woken.wait()

    async def _step(self) -> bool:
        """Run the most pressing command, if any is due."""
        if self._has_lost_lease:
            return False
        now = time.monotonic()
        decided = plan(self.state, now, self.backend.waits_for_room)
        self._held_back = decided.held_back
        for job in decided.cancel:
            self.state.dismiss(job, now)
        for job in decided.drain:
            self.state.drain(job, now)
        self._publish()
        if self._cancel_is_due(now):
            await self._cancel()
        elif ended := next((job for job in self._to_explain if job.state == "ended"), None):
            self._to_explain.remove(ended)
            await self._warn_of_death(ended)
        elif self._poll_is_due(now) or (decided.submit and self._must_count_others(decided.submit[0][0], now)):
            await self.poll()
        elif decided.submit:
            # Closing must learn the ids, so it waits for this rather than interrupt it.
            self._submitting = asyncio.create_task(self._submit(*decided.submit[0]))
            await asyncio.shield(self._submitting)
        else:
            return False
        self._publish()
        return True

    # Polling

    def _must_count_others(self, shape: Shape, now: float) -> bool:
        is_stale = self._counted_at is None or now - self._counted_at > timing.FRESH_LISTING
        return is_stale and self.poll_error is None and bool(self.state.limits_on(shape))

    def _poll_is_due(self, now: float) -> bool:
        may_have_news = self.jobs or self._held_back or now - self.state.lost_at < timing.LATE_ARRIVAL
        if not (may_have_news and self._poller.may_poll(now)):
            return False
        watching = any(
            (job.state in ("submitting", "starting", "ending") and now - job.since < timing.WATCHING)
            or (job.is_unreachable and not job.dismissed)
            for job in self.jobs.values()
        )
        return self._poller.is_due(now, watching)

    async def list_jobs(self) -> list[JobStatus] | None:
        listing = await self._poller.poll()
        self._counted_at = time.monotonic()
        if self._poller.failures == timing.SILENT_POLLS and not self._poller.can_never_work:
            self._warn(f"{self.backend.name} does not answer, and will be asked again; work goes on: {self.poll_error}")
        return listing

    async def poll(self) -> None:
        began = time.monotonic()  # counted from the start of a slow poll, a job's time left errs on the safe side
        listing = await self.list_jobs()
        if listing is None:
            self.state.conclude_refusals(time.monotonic())
            if self._poller.can_never_work:
                self._stop_unwatched()
            return
        found, _ = self.state.match(listing)
        awaited = (job for job in self.jobs.values() if job.is_unreachable or not job.has_connected)
        missing = [job for job in awaited if job not in found and not job.dismissed]
        started, ended = await in_thread(self._client.trace, missing) if missing else ((), ())
        failed = defaultdict(list)
        for job in self.state.observe(listing, began, started, ended):
            failed[job.shape].append(job)
        for shape, jobs in failed.items():
            await self._count_failures(shape, jobs)
        self.state.stop_failing_shapes(time.monotonic())
        has_moved = any(job.state != "pending" for job in self._publish())
        if has_moved or any(0 < job.absences < timing.ABSENCES for job in self.jobs.values()):
            self._poller.hurry()

    def _stop_unwatched(self) -> None:
        """Without a listing, a job that failed would be waited for for ever."""
        working = {job.shape for job in self.jobs.values() if job.state == "running"}
        for shape in self.state.targets.keys() - working:
            self.stop(shape, f"its jobs cannot be listed: {self.poll_error}")
        self._on_change([])

    async def _count_failures(self, shape: Shape, jobs: list[Job]) -> None:
        # An adopted job may have been leaving already.
        suspects = [job for job in jobs if job.cause not in OUTSIDE_CAUSES and not job.spared_until]
        job = (suspects or jobs)[-1]
        ending, now = await self.ending_of(job), time.monotonic()
        if job.id is None and not ending.log_tail:
            self.state.submission_lost(job.submission, now)
            health = self.state.health[shape]
            if health.unanswered.failures == timing.START_FAILURES and not (health.stopped or health.starts.failures):
                doubt = job.submission.doubt
                self._warn(f"submissions for pool {shape.pool!r} get no answer, and will be made again: {doubt}")
            return
        evidence = f"job {job.label}; {ending}"
        # A job that was cancelled while pending may simply vanish.
        has_evidence = job.reason or ending.log_tail or ending.verdict.words
        if suspects and has_evidence and ending.verdict.cause not in OUTSIDE_CAUSES:
            self._advice[shape] = await in_thread(ending.advice_on_folders)
            self.state.failed_to_start(shape, evidence, now, len(suspects), ran=bool(ending.log_tail))
        else:
            self.state.failed_to_start(shape, evidence, now, OUTSIDE_CAUSE_WEIGHT)

    # Submitting and cancelling

    async def _submit(self, shape: Shape, count: int) -> None:
        state = self.state
        nodes_missing = shape.nodes - await in_thread(self.backend.usable_nodes, shape.nodes) if shape.nodes > 1 else 0
        submission = state.open(shape, count, time.monotonic(), nodes_missing)
        try:
            ids = await in_thread(self._client.submit, submission)
        except Refused as refusal:
            state.refused(submission, refusal, time.monotonic())
            if state.refusals_without_jobs(shape) == timing.START_FAILURES:
                self._warn(
                    f"pool {shape.pool!r} had a submission refused although you have no jobs in the queue, and will "
                    f"try again: {refusal}"
                )
        except (ConfigError, OSError) as error:
            state.refused(submission, Refused(str(error), "never"), time.monotonic(), was_run=False)
        except NoAnswer as error:
            state.unanswered(submission, error, time.monotonic())
        else:
            state.accepted(submission, ids, time.monotonic())
        self._poller.hurry()
        if len(self.jobs) <= count:
            self._poller.delay(time.monotonic())
        self._on_change([])

    def _cancel_is_due(self, now: float) -> bool:
        if now < self._cancels.not_before:
            return False
        return bool(self.state.strays or self.state.due_cancels(now) or self._due_tag_cancels())

    def _due_tag_cancels(self) -> list[Submission]:
        return self.state.due_tag_cancels(can_list=self.poll_error is None)

    async def _cancel(self) -> None:
        if await self.has_lost_lease():
            return
        jobs, accepted = self.state.due_cancels(time.monotonic()), False
        ids = [job.id for job in jobs if job.id] + self.state.take_strays()
        try:
            if ids:
                await in_thread(self.backend.cancel, ids)
            accepted = True
            for submission in self._due_tag_cancels():
                self.state.tag_cancel_sent(submission, await in_thread(self._client.cancel_tagged, submission))
            self._cancels.reset()
        except (NoAnswer, ConfigError):
            self._cancels.failed(time.monotonic())
        self.state.cancel_sent(jobs, accepted, time.monotonic())
        self._poller.hurry()

    # Reporting

    def _warn(self, text: str) -> None:
        self._journal.write(Notice(text=text, level="warning"))

    async def _warn_of_death(self, job: Job) -> None:
        ending = await self.ending_of(job)
        text = f"a worker died in job {job.id} of pool {job.shape.pool!r} ({job.shape}); {ending}"
        if ending.verdict.cause == "memory":
            text += "\n  It ran out of memory. Give the pool more `memory`, or use smaller partitions."
        self._warn(text)

    def _publish(self) -> list[Job]:
        """Tell the journal and the listener which jobs have changed, and return them."""
        changed, identified = self.state.take_changes()
        new_ids: defaultdict[Submission, dict[int, str]] = defaultdict(dict)
        for job in identified:
            new_ids[job.submission][job.index] = str(job.id)
        for submission, ids in new_ids.items():
            shape, tag, adopted = submission.shape, submission.tag, self._client.is_adopted(submission)
            size = Size(shape.cores, shape.memory, shape.gpus.number, shape.walltime)
            self._journal.write(
                JobsSubmitted(tag=tag, pool=shape.pool, size=size, nodes=shape.nodes, jobs=ids, adopted=adopted)
            )
        alike: dict[tuple[object, ...], JobsChanged] = {}
        for job in changed:
            if job.announced_id:
                event = JobsChanged(jobs=[], state=job.state, reason=job.reason, expected_start=job.expected_start)
                alike.setdefault((job.state, job.reason, job.expected_start), event).jobs.append(job.token)
        for event in alike.values():
            self._journal.write(event)
        if changed:
            self._on_change(changed)
        return changed

    # Closing

    async def settle(self) -> None:
        """Wait for a submission in flight. `run` must have been cancelled."""
        if self._submitting:
            await self._submitting
        self._publish()

    async def empty(self) -> bool:
        """Cancel every job, and see that they have gone. False if any may be left."""
        state, began = self.state, time.monotonic()
        pause, growth = (0.004, 1.15) if self.provider.is_driver_machine else (0.05, 2.0)  # local polls are cheap
        state.dismiss_all(began)
        self._cancels.reset()
        # A submission that was given up for lost may have arrived since.
        is_done = not (state.jobs or state.strays or began - state.lost_at < timing.LATE_ARRIVAL)
        while not is_done and time.monotonic() < began + timing.CLOSE_TIMEOUT:
            if self._cancel_is_due(time.monotonic()):
                await self._cancel()
            if self._has_lost_lease:
                return False
            await asyncio.sleep(pause)
            pause = min(growth * pause, 2.0)
            if (listing := await self.list_jobs()) is not None:
                state.observe(listing, time.monotonic())
                is_done = not state.strays and not any(map(_is_worth_waiting_for, self.jobs.values()))
            elif self._poller.is_down:  # with no listing, an accepted cancel counts as done
                state.conclude_refusals(time.monotonic())
                left = [job for job in self.jobs.values() if not (_is_cancelled(job) or job.is_abandoned)]
                may_be_listed = not self._poller.can_never_work
                is_done = not any(may_be_listed or job.submission.cancelled_by_tag is not False for job in left)
        self._publish()
        is_empty = is_done and all(map(_is_cancelled, self.jobs.values()))
        return is_empty and time.monotonic() - state.lost_at >= timing.LATE_ARRIVAL


def _is_cancelled(job: Job) -> bool:
    return job.cancel_accepted_at is not None or bool(job.submission.cancelled_by_tag)


def _is_worth_waiting_for(job: Job) -> bool:
    """A job on a dead node stays in the queue for minutes after it has been cancelled."""
    if job.is_winding_down and job.cancel_accepted_at is not None:
        return time.monotonic() - job.cancel_accepted_at < timing.EXIT_GRACE
    return not job.is_abandoned
