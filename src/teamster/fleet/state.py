"""What the fleet knows: events go in, with the time, and nothing here runs a command or reads a clock."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from teamster.backends.base import JobStatus, Refused
from teamster.fleet import timing
from teamster.fleet.health import Health, StartFailures
from teamster.fleet.jobs import Job, Submission
from teamster.fleet.pace import TokenBucket
from teamster.fleet.throttle import UNLIMITED, Throttle
from teamster.journal.events import JobState
from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.model.site import Limit, Site


@dataclass
class JobTarget:
    jobs: int = 0
    held: bool = False
    """Set by `scale`: any surplus goes at once."""
    for_tasks: bool = False
    """Tasks wait or run. Otherwise the jobs are wanted only to be at hand."""
    peak: int = 0
    """The most that was wanted lately. Pending jobs are cancelled only down to this."""
    peak_at: float = 0.0
    since_peak: int = 0

    def follow(self, delay: float, now: float) -> None:
        self.since_peak = max(self.since_peak, self.jobs)
        if self.jobs >= self.peak or not delay:
            self.peak, self.peak_at, self.since_peak = self.jobs, now, 0
        elif now - self.peak_at >= delay:
            self.peak, self.peak_at, self.since_peak = self.since_peak, now, 0


class FleetState:
    def __init__(
        self,
        key: str,
        pools: Mapping[str, Pool],
        site: Site,
        max_jobs: int | None = None,
        start_timeout: float = timing.START_TIMEOUT,
        serials: Iterator[int] | None = None,
    ) -> None:
        self.pools, self.site, self.max_jobs = pools, site, max_jobs
        self.start_timeout = start_timeout
        self.max_array: defaultdict[str, int] = defaultdict(lambda: site.max_array or UNLIMITED)
        """By pool, since one may do without arrays."""
        self.jobs: dict[str, Job] = {}
        """By token, until they have left the queue."""
        self.submissions: dict[str, Submission] = {}
        """By tag, until their last job has."""
        self.wants: dict[Shape, JobTarget] = {}
        self.health: defaultdict[Shape, Health] = defaultdict(Health)
        self.suspicions = StartFailures()
        self.throttles: dict[str, Throttle] = {}
        """By queue."""
        self.credit = TokenBucket(timing.SUBMISSIONS_AT_ONCE, timing.SUBMISSION_INTERVAL)
        self.others: list[JobStatus] = []
        """The user's other jobs, at the last poll."""
        self.changed: dict[Job, None] = {}
        self.strays: list[str] = []
        """Ids of jobs of ours that were given up for lost, and have turned up."""
        self.lost_at = -math.inf
        """When a submission was last given up for lost."""
        self._key, self.serials = key, serials or itertools.count(1)
        self._tags: set[str] = set()
        self._leaving: dict[Job, None] = {}

    def queue_of(self, shape: Shape) -> str:
        return self.pools[shape.pool].queue or self.site.default_queue

    def limits_on(self, shape: Shape) -> list[Limit]:
        return [limit for limit in self.site.limits if limit.queues is None or self.queue_of(shape) in limit.queues]

    def set_wants(
        self, wanted: Mapping[Shape, int], held: Collection[str], now: float, for_tasks: Collection[Shape] = ()
    ) -> None:
        for shape in [*self.wants, *(shape for shape in wanted if shape not in self.wants)]:
            want = self.wants.setdefault(shape, JobTarget())
            want.jobs, want.held, want.for_tasks = wanted.get(shape, 0), shape.pool in held, shape in for_tasks
            want.follow(0 if want.held else min(timing.SHRINK_DELAY, self.pools[shape.pool].idle_timeout), now)
            if not (want.peak or want.held) or (shape in self.health and self.health[shape].stopped):
                del self.wants[shape]

    # Submitting

    def open(self, shape: Shape, count: int, now: float) -> Submission:
        self.credit.spend(now)
        return self.enter(f"tm-{self._key}-{next(self.serials)}", shape, count, range(count), now)

    def enter(self, tag: str, shape: Shape, size: int, indices: Iterable[int], now: float) -> Submission:
        submission = Submission(tag, shape, size, now)
        submission.jobs = {Job(submission, index, shape, now): None for index in indices}
        self._tags.add(tag)
        if submission.jobs:
            self.submissions[tag] = submission
            self.jobs |= {job.token: job for job in submission.jobs}
        return submission

    def accepted(self, submission: Submission, ids: list[str], now: float) -> None:
        for job in submission.jobs:
            self._identify(job, ids[job.index], now)
        self._went_in(submission, now)
        if submission.size < self.max_array[submission.shape.pool]:  # else the rest of the demand follows at once
            self.health[submission.shape].not_before = now + timing.TOP_UP_INTERVAL

    def _went_in(self, submission: Submission, now: float) -> None:
        submission.doubt = None
        health = self.health[submission.shape]
        health.unanswered, health.accepted_at = 0, now
        health.trouble = health.trouble if health.failures else ""
        if throttle := self.throttles.get(self.queue_of(submission.shape)):
            throttle.accepted(submission.size, now)

    def refused(self, submission: Submission, refusal: Refused, now: float) -> None:
        count, shape = submission.size, submission.shape
        for job in submission.jobs:
            del self.jobs[job.token]
        del self.submissions[submission.tag]
        has_jobs = any(other.shape == shape for other in self.submissions.values())
        # What has passed before is more likely to have met a limit, in words that we do not know.
        may_pass = has_jobs or (count > 1 and self.health[shape].accepted_at is not None)
        if refusal.kind == "array_size" and count > 1:
            self.max_array[shape.pool] = (count + 1) // 2
        elif may_pass or (refusal.kind in ("limit", "array_limit") and all(it.most for it in self.limits_on(shape))):
            throttle = self.throttles.setdefault(self.queue_of(shape), Throttle())
            throttle.refused(count, str(refusal), refusal.kind == "array_limit", has_jobs, now)
        else:
            self.stop(shape, f"its jobs ({shape}) are refused:\n{refusal}", now)

    def unanswered(self, submission: Submission, words: str, now: float) -> None:
        """The jobs stay as supply until polls have shown that they do not exist."""
        submission.doubt, submission.made = words, now
        health = self.health[submission.shape]
        health.unanswered += 1
        health.back_off(health.unanswered, f"the last submission got no clear answer: {words}", now)

    # Starting, and failing to

    def connected(self, job: Job, job_id: str, now: float) -> bool:
        """False if the job is on its way out, and must get no tasks."""
        if job.id is None:
            job.id, job.id_is_its_own = job_id, True
        if job.state in ("draining", "ending", "ended"):
            return False
        job.has_connected = True
        if job.state != "running":
            self._started(job, now)
            self._move(job, "running", now)
            job.idle_since = now
        health = self.health[job.shape]
        health.failures, health.trouble, health.stopped = 0.0, "", None
        self.suspicions.clear(job.shape)
        return True

    def failed_to_start(self, shape: Shape, evidence: str, now: float, weight: float = 1.0, ran: bool = False) -> None:
        health = self.health[shape]
        if not health.stopped:
            health.failures += weight
            health.back_off(health.failures, f"a job failed to start: {evidence}", now)
            self.suspicions.failed(shape, health.failures, ran, evidence, now)

    def judge(self, now: float) -> None:
        """Stop the shapes whose jobs have shown that they cannot start."""
        if verdicts := self.suspicions.confirmed(self.jobs.values()):
            for shape in list(self.wants):
                if evidence := verdicts.get(shape) or verdicts.get(shape.pool):
                    self.stop(shape, f"several jobs in a row failed to start. The last: {evidence}", now)

    def stop(self, shape: Shape, why: str, now: float) -> None:
        health = self.health[shape]
        health.stopped, health.stopped_at, health.failures, health.not_before = why, now, 0.0, now
        self.wants.pop(shape, None)
        self.suspicions.clear(shape)

    def restart(self, shape: Shape) -> None:
        if shape in self.health:
            self.health[shape].stopped = None

    def failed_to_assemble(self, shape: Shape, now: float) -> bool:
        """Count a job that ended before all its workers had connected. True if the shape is to stop."""
        health = self.health[shape]
        health.failed_assemblies += 1
        if health.failed_assemblies < timing.START_FAILURES:
            return False
        health.failed_assemblies = 0
        health.not_before = now + timing.DOUBT  # no job is submitted while the log is read
        return True

    def assembled(self, shape: Shape) -> None:
        self.health[shape].failed_assemblies = 0

    def set_use(self, job: Job, idle_since: float | None, spent: bool, expiring: bool) -> None:
        job.idle_since, job.spent, job.expiring = idle_since, spent, expiring

    # Leaving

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
            self._leaving[job] = None
            self._move(job, "ending", now)

    def due_cancels(self, now: float) -> list[Job]:
        return [job for job in self._leaving if job.id and job.cancel_at is not None and job.cancel_at <= now]

    def cancel_sent(self, jobs: list[Job], answered: bool, now: float) -> None:
        """They are cancelled again for as long as they are listed, ever less often."""
        for job in jobs:
            job.was_cancelled = True
            if answered:
                job.cancel_at = now + max(timing.CANCEL_AGAIN, now - job.since)

    # Polls

    def observe(self, listing: Iterable[JobStatus], now: float) -> list[Job]:
        """Take in a good poll. Returns the jobs that ended before they connected, and those that never came to be."""
        by_id = {job.id: job for job in self.jobs.values() if job.id}
        unseen = dict.fromkeys(self.jobs.values())
        failed: list[Job] = []
        others_before, self.others = self.others, []
        for status in listing:
            job = by_id.get(status.id) or self.jobs.get(f"{status.tag}.{status.index}")
            if job and job in unseen and (job.id in (None, status.id) or job.id_is_its_own):
                del unseen[job]
                failed += self._listed(job, status, now)
            elif status.state != "ended":
                self.others.append(status)
                if status.tag in self._tags:
                    self.strays.append(status.id)
        for job in unseen:
            failed += self._unlisted(job, now)
        if self.throttles:
            gone = Counter(job.queue for job in others_before) - Counter(job.queue for job in self.others)
            for queue in gone.keys() & self.throttles.keys():
                self.throttles[queue].may_have_room(gone[queue])
        return failed

    def _listed(self, job: Job, status: JobStatus, now: float) -> list[Job]:
        job.absences = 0
        if job.state == "submitting" or job.id is None or job.id_is_its_own:
            self._identify(job, status.id, now)
        if job.submission.doubt is not None:
            self._went_in(job.submission, now)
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
            job.started = job.ends_at = None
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
        elif job.state == "starting":  # suspended, say: that time does not count
            job.since = now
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
            if job.absences < timing.ABSENCES or now - job.submission.made < timing.DOUBT:
                return []
            job.reason, self.lost_at = "it was never accepted", now
        elif job.absences < timing.ABSENCES - job.dismissed:
            return []
        self._end(job, now)
        return [] if job.has_connected or job.dismissed else [job]

    def _identify(self, job: Job, job_id: str, now: float) -> None:
        job.id, job.id_is_its_own = job_id, False
        if job.state == "submitting":
            self._move(job, "pending", now)

    def _started(self, job: Job, now: float) -> None:
        if job.started is None:
            job.started, job.reason, job.expected_start = now, "", None
            for throttle in self._throttles_over(job):
                throttle.job_started()

    def _throttles_over(self, job: Job) -> list[Throttle]:
        if not (self.throttles and self.jobs):  # once the last job has gone, a try costs little
            return list(self.throttles.values())
        queue = self.queue_of(job.shape)
        return [throttle for name, throttle in self.throttles.items() if name == queue or throttle.may_be_shared]

    def _end(self, job: Job, now: float) -> None:
        self._move(job, "ended", now)
        job.cancel_at = None
        self._leaving.pop(job, None)
        del self.jobs[job.token], job.submission.jobs[job]
        if not job.submission.jobs:
            del self.submissions[job.submission.tag]
        if job.id:
            for throttle in self._throttles_over(job):
                throttle.job_ended(job.started is not None, last_of_array=not job.submission.jobs)

    def _move(self, job: Job, state: JobState, now: float) -> None:
        job.state, job.since = state, now
        self.changed[job] = None
