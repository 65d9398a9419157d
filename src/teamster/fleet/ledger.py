"""What the fleet knows: events go in, with the time, and nothing here runs a command or reads a clock."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from teamster.backends.base import JobStatus, Refused
from teamster.fleet import timing
from teamster.fleet.jobs import Job, Submission
from teamster.fleet.throttle import UNLIMITED, Throttle
from teamster.journal.events import JobState
from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.model.site import Site


@dataclass
class Want:
    jobs: int = 0
    held: bool = False
    """Set by `scale`: any surplus goes at once."""
    peak: int = 0
    """The most that was wanted lately. Pending jobs are cancelled only down to this."""
    peak_at: float = 0.0


@dataclass
class Health:
    """How jobs of one shape have fared."""

    failures: float = 0.0
    """Starts that failed in a row."""
    unanswered: int = 0
    not_before: float = 0.0
    trouble: str = ""
    stopped: str | None = None
    stopped_at: float = 0.0


class Ledger:
    def __init__(self, key: str, pools: Mapping[str, Pool], site: Site, max_jobs: int | None = None) -> None:
        self.pools, self.site, self.max_jobs = pools, site, max_jobs
        self.start_timeout = timing.START_TIMEOUT
        self.max_array = site.max_array or UNLIMITED
        self.jobs: dict[str, Job] = {}
        """By token, until they have left the queue."""
        self.submissions: dict[str, Submission] = {}
        self.wants: dict[Shape, Want] = {}
        self.health: defaultdict[Shape, Health] = defaultdict(Health)
        self.throttles: dict[str, Throttle] = {}
        """By queue."""
        self.others: list[JobStatus] = []
        """The user's other jobs, at the last poll."""
        self.changed: dict[Job, None] = {}
        self.strays: list[str] = []
        """Ids of jobs of ours that were given up for lost, and have turned up."""
        self._key, self.serials = key, itertools.count(1)
        self._submit_credit, self._credit_at = float(timing.SUBMISSIONS_AT_ONCE), 0.0

    def queue_of(self, shape: Shape) -> str:
        return self.pools[shape.pool].queue or self.site.default_queue

    def set_wants(self, wanted: Mapping[Shape, int], held: Iterable[str], now: float) -> None:
        held_pools = set(held)
        for shape in [*self.wants, *(shape for shape in wanted if shape not in self.wants)]:
            want = self.wants.setdefault(shape, Want())
            stopped = shape in self.health and self.health[shape].stopped
            want.jobs, want.held = 0 if stopped else wanted.get(shape, 0), shape.pool in held_pools
            delay = min(timing.SHRINK_DELAY, self.pools[shape.pool].idle_timeout)
            if want.jobs >= want.peak or want.held or stopped or now - want.peak_at >= delay:
                want.peak, want.peak_at = want.jobs, now
            if not want.peak and not want.held:
                del self.wants[shape]

    def submit_credit(self, now: float) -> float:
        earned = (now - self._credit_at) / timing.SUBMISSION_INTERVAL
        return min(self._submit_credit + earned, timing.SUBMISSIONS_AT_ONCE)

    def open(self, shape: Shape, count: int, now: float) -> Submission:
        self._submit_credit, self._credit_at = self.submit_credit(now) - 1, now
        return self.enter(f"tm-{self._key}-{next(self.serials)}", shape, count, range(count), now)

    def enter(self, tag: str, shape: Shape, size: int, indices: Iterable[int], now: float) -> Submission:
        submission = self.submissions[tag] = Submission(tag, shape, size, now)
        submission.jobs = [Job(submission, index, shape, now) for index in indices]
        self.jobs |= {job.token: job for job in submission.jobs}
        return submission

    def accepted(self, submission: Submission, ids: list[str], now: float) -> None:
        for job, job_id in zip(submission.jobs, ids, strict=True):
            job.id = job_id
            if job.state == "submitting":
                self._move(job, "pending", now)
        health = self.health[submission.shape]
        health.unanswered, health.not_before = 0, max(health.not_before, now + timing.TOP_UP_INTERVAL)
        if len(ids) == self.max_array:  # the rest of the same demand follows at once
            health.not_before = now
        if throttle := self.throttles.get(self.queue_of(submission.shape)):
            throttle.accepted(len(ids), now)

    def refused(self, submission: Submission, refusal: Refused, now: float) -> None:
        count, shape = len(submission.jobs), submission.shape
        for job in submission.jobs:
            del self.jobs[job.token]
        del self.submissions[submission.tag]
        if refusal.kind == "array_size" and count > 1:
            self.max_array = (count + 1) // 2
        elif refusal.kind in ("limit", "array_limit"):
            throttle = self.throttles.setdefault(self.queue_of(shape), Throttle())
            throttle.refused(count, str(refusal), refusal.kind == "array_limit", now)
        else:
            self.stop(shape, f"its jobs ({shape}) are refused:\n{refusal}", now)

    def unanswered(self, submission: Submission, words: str, now: float) -> None:
        """The jobs stay as supply until polls have shown that they do not exist."""
        submission.doubt, submission.made = words, now
        health = self.health[submission.shape]
        health.unanswered += 1
        health.trouble = f"the last submission got no clear answer: {words}"
        health.not_before = now + _backoff(health.unanswered)

    def stop(self, shape: Shape, why: str, now: float) -> None:
        health = self.health[shape]
        health.stopped, health.stopped_at, health.failures = why, now, 0.0
        self.wants.pop(shape, None)

    def failed_to_start(self, shape: Shape, evidence: str, now: float, weight: float = 1.0) -> None:
        health = self.health[shape]
        health.failures += weight
        health.trouble = f"a job ended before it connected: {evidence}"
        health.not_before = now + _backoff(health.failures)
        works = any(job.shape == shape and job.state == "running" for job in self.jobs.values())
        if health.failures >= timing.START_FAILURES and not works and not health.stopped:
            self.stop(shape, f"several jobs in a row ended before they connected. The last: {evidence}", now)

    def connected(self, job: Job, now: float) -> bool:
        """False if the job is on its way out, and must get no tasks."""
        if job.state in ("draining", "ending", "ended"):
            return False
        job.has_connected = True
        if job.state != "running":
            self._started(job, now)
            self._move(job, "running", now)
            job.idle_since = now
        health = self.health[job.shape]
        health.failures, health.trouble, health.stopped = 0.0, "", None
        return True

    def drain(self, job: Job, now: float) -> None:
        self._move(job, "draining", now)

    def undrain(self, job: Job, now: float) -> None:
        if job.state == "draining":
            self._move(job, "running", now)
            job.idle_since = now

    def dismiss(self, job: Job, now: float, grace: float = 0.0) -> None:
        """The job is to leave the queue. It is cancelled if it is still there after `grace`."""
        if job.state not in ("ending", "ended"):
            job.dismissed, job.cancel_at = True, now + grace
            self._move(job, "ending", now)

    def due_cancels(self, now: float) -> list[str]:
        due = [job for job in self.jobs.values() if job.cancel_at is not None and job.cancel_at <= now and job.id]
        for job in due:
            job.cancel_at, job.was_cancelled = now + timing.CANCEL_AGAIN, True
        strays, self.strays = self.strays, []
        return [job.id for job in due if job.id] + strays

    def observe(self, listing: Iterable[JobStatus], now: float) -> list[Job]:
        """Take in a good poll. Returns the jobs that failed before they connected."""
        by_id = {job.id: job for job in self.jobs.values() if job.id}
        seen: set[Job] = set()
        failed: list[Job] = []
        self.others = []
        for status in listing:
            job = by_id.get(status.id) or self.jobs.get(f"{status.tag}.{status.index}")
            if job and job.id in (None, status.id):
                seen.add(job)
                failed += self._listed(job, status, now)
            elif status.state != "ended":
                self.others.append(status)
                if status.tag in self.submissions:
                    self.strays.append(status.id)
        for job in [job for job in self.jobs.values() if job not in seen]:
            failed += self._unlisted(job, now)
        return failed

    def _listed(self, job: Job, status: JobStatus, now: float) -> list[Job]:
        job.id, job.absences = status.id, 0
        if job.submission.doubt is not None:
            job.submission.doubt = None
            self.health[job.shape].unanswered = 0
        if job.state == "submitting":
            self._move(job, "pending", now)
        if status.state in ("ended", "stuck"):
            failed = [] if job.has_connected or job.dismissed else [job]
            job.cause = job.cause or status.cause
            job.reason = ": ".join(dict.fromkeys(filter(None, (status.words, status.reason))))
            if status.state == "ended":
                self._end(job, now)
            else:
                self.dismiss(job, now)
            return failed
        if status.state == "pending" and job.state == "starting":  # requeued; it has done nothing yet
            job.started = None
            self._move(job, "pending", now)
        if status.state == "running":
            self._started(job, now)
            job.ends_at = None if status.time_left is None else now + status.time_left
            if job.state == "pending":
                self._move(job, "starting", now)
            elif job.state == "starting" and now - job.since > self.start_timeout:
                job.reason = f"it ran for {self.start_timeout:.0f} s (`start_timeout`) without connecting"
                self.dismiss(job, now)
                return [job]
        elif job.state == "pending":
            reason = status.reason if status.state == "pending" else status.words
            if (reason, status.expected_start) != (job.reason, job.expected_start):
                job.reason, job.expected_start = reason, status.expected_start
                self.changed[job] = None
        return []

    def _unlisted(self, job: Job, now: float) -> list[Job]:
        if job.state in ("running", "draining"):  # a connected worker outranks the listing
            return []
        job.absences += 1
        if job.id is None:
            if job.absences >= timing.ABSENCES and now - job.submission.made >= timing.DOUBT:
                job.reason = "it was never accepted"
                self._end(job, now)
                if job.index == 0 and not job.dismissed:  # a command that always fails must not be retried for ever
                    self.failed_to_start(job.shape, f"submitting failed: {job.submission.doubt}", now, weight=0.5)
        elif job.absences >= timing.ABSENCES - job.dismissed:
            self._end(job, now)
            return [] if job.has_connected or job.dismissed else [job]
        return []

    def _started(self, job: Job, now: float) -> None:
        if job.started is None:
            job.started, job.reason, job.expected_start = now, "", None
            for throttle in self.throttles.values():
                throttle.job_started()

    def _end(self, job: Job, now: float) -> None:
        self._move(job, "ended", now)
        job.cancel_at = None
        del self.jobs[job.token]
        job.submission.jobs.remove(job)
        if job.id:
            # A site does not say which queues share a limit, so any job that leaves may have made room.
            for throttle in self.throttles.values():
                throttle.job_ended(job.started is not None, last_of_array=not job.submission.jobs)

    def _move(self, job: Job, state: JobState, now: float) -> None:
        job.state, job.since = state, now
        self.changed[job] = None


def _backoff(failures: float) -> float:
    return float(min(timing.FIRST_BACKOFF * 2 ** min(failures - 1, 20), timing.LONGEST_BACKOFF))
