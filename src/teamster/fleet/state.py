"""What the fleet knows: events go in, with the time, and nothing here runs a command or reads a clock."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from teamster.backends.base import JobStatus, NoAnswer, Refused
from teamster.fleet import timing
from teamster.fleet.health import Health, StartFailures
from teamster.fleet.jobs import Job, JobTarget, LaterJobs, Submission
from teamster.fleet.listings import MissingJobs, match_jobs
from teamster.fleet.pace import TokenBucket
from teamster.fleet.throttle import UNLIMITED, Throttle
from teamster.journal.events import JobState
from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.model.site import Limit, Site


class FleetState:
    """Owns one fleet's jobs, targets, health and limits. Only its methods change them, on the driver's event loop."""

    def __init__(
        self,
        key: str,
        pools: Mapping[str, Pool],
        site: Site,
        max_jobs: int | None = None,
        start_timeout: float = timing.START_TIMEOUT,
        serials: Iterator[int] | None = None,
        may_mislead: bool = False,
    ) -> None:
        self.pools, self.site, self.max_jobs, self.start_timeout = pools, site, max_jobs, start_timeout
        self.jobs: dict[str, Job] = {}
        """By token, until they have left the queue."""
        self.submissions: dict[str, Submission] = {}
        """By tag, until their last job has."""
        self.targets: dict[Shape, JobTarget] = {}
        self.health: defaultdict[Shape, Health] = defaultdict(Health)
        self.start_failures = StartFailures()
        self.max_array: defaultdict[str, int] = defaultdict(lambda: site.max_array or UNLIMITED)
        """By pool, since one may do without arrays."""
        self.throttles: dict[str, Throttle] = {}
        """By queue."""
        self.submit_rate = TokenBucket(timing.SUBMISSIONS_AT_ONCE, timing.SUBMISSION_INTERVAL)
        self.others: list[JobStatus] = []
        """The user's other jobs, at the last poll."""
        self.strays: list[str] = []
        """Ids of jobs that carry a tag of ours and are not wanted, such as those that were given up for lost."""
        self.lost_at = -math.inf
        """When a submission was last given up for lost."""
        self._key, self._serials, self._may_mislead = key, serials or itertools.count(1), may_mislead
        self._missing = MissingJobs(may_mislead)
        self._tags: set[str] = set()
        self._leaving: dict[Job, None] = {}
        self._refused: list[Submission] = []
        self._changed: dict[Job, None] = {}

    def queue_of(self, shape: Shape) -> str:
        return self.pools[shape.pool].queue or self.site.default_queue

    def limits_on(self, shape: Shape) -> list[Limit]:
        return self.site.limits_on(self.pools[shape.pool].queue, shape)

    def set_targets(
        self,
        wanted: Mapping[Shape, int],
        held: Collection[str],
        now: float,
        for_tasks: Collection[Shape] = (),
        later: Mapping[Shape, LaterJobs] = {},
    ) -> None:
        for shape in dict.fromkeys([*self.targets, *wanted, *later]):
            target = self.targets.setdefault(shape, JobTarget())
            target.jobs, target.held, target.for_tasks = wanted.get(shape, 0), shape.pool in held, shape in for_tasks
            target.follow(0 if target.held else min(timing.SHRINK_DELAY, self.pools[shape.pool].idle_timeout), now)
            target.later = later.get(shape, LaterJobs())
            is_wanted = target.peak or target.held or any(target.later)
            if not is_wanted or (shape in self.health and self.health[shape].stopped):
                del self.targets[shape]

    def set_use(self, job: Job, idle_since: float | None, spent: bool, expiring: bool) -> None:
        job.idle_since, job.spent, job.expiring = idle_since, spent, expiring

    def set_idle_timeout(self, job: Job, seconds: float | None) -> None:
        job.idle_timeout = seconds

    def take_changes(self) -> tuple[list[Job], list[Job]]:
        """The jobs that have changed since the last call, and those of them that have a new id."""
        changed, self._changed = list(self._changed), {}
        identified = [job for job in changed if job.id and job.id != job.announced_id]
        for job in identified:
            job.announced_id = job.id
        return changed, identified

    # Submitting

    def open(self, shape: Shape, count: int, now: float, nodes_missing: int = 0) -> Submission:
        self.submit_rate.spend(now)
        submission = self._enter(f"tm-{self._key}-{next(self._serials)}", shape, count, range(count), now)
        for job in submission.jobs:
            job.nodes_missing = nodes_missing
        return submission

    def adopt(self, tag: str, shape: Shape, size: int, ids: Mapping[int, str], spared_until: float, now: float) -> None:
        """Enter the jobs of an earlier run, given by index. Others with this tag are cancelled when they are listed."""
        for job in self._enter(tag, shape, size, ids, now).jobs:
            job.id, job.id_source, job.spared_until = ids[job.index], "proof", spared_until

    def _enter(self, tag: str, shape: Shape, size: int, indices: Iterable[int], now: float) -> Submission:
        submission = Submission(tag, shape, size, now)
        submission.jobs = {Job(submission, index, shape, now): None for index in indices}
        self._tags.add(tag)
        if submission.jobs:
            self.submissions[tag] = submission
            self.jobs |= {job.token: job for job in submission.jobs}
        return submission

    def accepted(self, submission: Submission, ids: list[str], now: float) -> None:
        for job in submission.jobs:
            if not self._may_mislead or job.id == ids[job.index]:
                job.id_source = "proof"
            if job.id is None or job.is_proved:
                job.id = ids[job.index]
            self._changed[job] = None
            if job.state == "submitting":
                self._move(job, "pending", now)
        self._note_accepted(submission, now)
        if submission.size < self.max_array[submission.shape.pool]:  # else the rest of the demand follows at once
            self.health[submission.shape].paused_until = now + timing.TOP_UP_INTERVAL

    def _note_accepted(self, submission: Submission, now: float) -> None:
        submission.error = None
        self.health[submission.shape].accepted(now)
        if throttle := self.throttles.get(self.queue_of(submission.shape)):
            throttle.accepted(submission.size, now)

    def refused(self, submission: Submission, refusal: Refused, now: float, was_run: bool = True) -> None:
        """If the submit command `was_run`, the jobs stay as supply until the next poll has looked for their tag."""
        count, shape = submission.size, submission.shape
        submission.error, submission.made = refusal, now
        has_jobs = any(other.shape == shape and other.error is None for other in self.submissions.values())
        # What has passed before is more likely to have met a limit, in words that we do not know.
        may_pass = has_jobs or (count > 1 and self.health[shape].accepted_at is not None)
        is_limit = refusal.kind in ("limit", "array_limit") and all(limit.most for limit in self.limits_on(shape))
        if refusal.kind == "array_size" and count > 1:
            self.max_array[shape.pool] = (count + 1) // 2
        elif may_pass or is_limit:
            throttle = self.throttles.setdefault(self.queue_of(shape), Throttle())
            throttle.refused(count, str(refusal), refusal.kind == "array_limit", has_jobs, now)
        else:
            submission.stops_pool = True
        if was_run and refusal.kind != "array_size":
            self._refused.append(submission)
        else:
            self._believe_refusal(submission, refusal, now)

    def conclude_refusals(self, now: float) -> None:
        """Believe the refusals whose jobs a poll has not found."""
        refused, self._refused = self._refused, []
        for submission in refused:
            if isinstance(submission.error, Refused):
                self._believe_refusal(submission, submission.error, now)

    def _believe_refusal(self, submission: Submission, refusal: Refused, now: float) -> None:
        shape = submission.shape
        for job in list(submission.jobs):
            if refusal.may_be_queued and self._may_mislead:
                self.dismiss(job, now)
            else:
                self._end(job, now)
        if submission.stops_pool:
            self.stop(shape, f"its jobs ({shape}) are refused:\n{refusal}", now)
        elif refusal.is_guess and self.refusals_without_jobs(shape) >= timing.GUESSED_LIMITS:
            advice = (
                "If this only means that the queue is full for now, set [site] limit_message to a regular expression "
                "that matches the message"
            )
            self.stop(shape, f"its jobs ({shape}) are refused though you have no others:\n{refusal}\n{advice}", now)

    def refusals_without_jobs(self, shape: Shape) -> int:
        """How often in a row a limit has been met, if the user has no job that could be using it up."""
        throttle = self.throttles.get(self.queue_of(shape))
        if throttle is None or self.others or any(each.error is None for each in self.submissions.values()):
            return 0
        return throttle.pauses_in_a_row

    def unanswered(self, submission: Submission, error: NoAnswer, now: float) -> None:
        """The jobs stay as supply until polls have shown that they do not exist."""
        submission.error, submission.made = error, now
        health = self.health[submission.shape]
        health.unanswered.failed(now)
        health.trouble = f"the last submission got no clear answer: {error}"

    def submission_lost(self, submission: Submission, now: float) -> None:
        """Polls show that a submission made no job. Repeats stop its shape, unless the batch system was busy."""
        shape, error, health = submission.shape, submission.error, self.health[submission.shape]
        if submission.foreign_id:
            why = (
                f"the submit command gave the id {submission.foreign_id}, but neither that job nor any other is "
                f"listed with the tag {submission.tag}. Teamster never cancels a job that lacks its tag, so cancel "
                "that one by hand if it is Teamster's. If the site wraps the submit command, the wrapper must keep "
                "the job's name and comment"
            )
            self.stop(shape, why, now)
        elif isinstance(error, NoAnswer) and error.kind in ("misuse", "unreadable"):
            self.failed_to_start(shape, f"submitting made no job: {error}", now)
        elif isinstance(error, NoAnswer) and error.kind == "unknown":
            most = timing.START_FAILURES if health.accepted_at is None else timing.LOST_SUBMISSIONS
            has_jobs = any(job.shape == shape and job.state != "ending" for job in self.jobs.values())
            health.unexplained.failed(now)
            if health.unexplained.failures >= most and not has_jobs:
                self.stop(shape, f"{most} submissions in a row made no job, though the queue answers: {error}", now)

    # Starting, and failing to

    def connected(self, job: Job, job_id: str, now: float) -> bool:
        """False if the job is on its way out, and must get no tasks."""
        if job.id == job_id and job.id_source == "submit command":
            job.id_source = "proof"
        elif not job.is_proved:
            job.id, job.id_source = job_id, "worker"
        if job.state in ("draining", "ending", "ended"):
            return False
        job.has_connected = True
        if job.submission.error is not None:
            self._note_accepted(job.submission, now)
        if job.state != "running":
            self._started(job, now)
            self._move(job, "running", now)
            job.idle_since = now
        self.health[job.shape].connected()
        self.start_failures.clear(job.shape)
        return True

    def failed_to_start(self, shape: Shape, evidence: str, now: float, weight: float = 1.0, ran: bool = False) -> None:
        health = self.health[shape]
        if not health.stopped:
            health.starts.failed(now, weight)
            health.trouble = f"a job failed to start: {evidence}"
            self.start_failures.failed(shape, health.starts.are_used_up, ran, evidence, now)

    def failed_to_assemble(self, shape: Shape, now: float) -> bool:
        """Count a job that ended before all its workers had connected. True if the shape is to stop."""
        health = self.health[shape]
        health.assemblies.failed(now)
        if not health.assemblies.are_used_up:
            return False
        health.assemblies.reset()
        health.paused_until = now + timing.DOUBT  # no job is submitted while the log is read
        return True

    def assembled(self, shape: Shape) -> None:
        self.health[shape].assemblies.reset()

    def stop_failing_shapes(self, now: float) -> None:
        if failing := self.start_failures.confirmed(self.jobs.values()):
            for shape in list(self.targets):
                if evidence := failing.get(shape) or failing.get(shape.pool):
                    self.stop(shape, f"several jobs in a row failed to start. The last: {evidence}", now)

    def stop(self, shape: Shape, why: str, now: float) -> None:
        self.health[shape].stop(why, now)
        self.targets.pop(shape, None)
        self.start_failures.clear(shape)

    def restart(self, shape: Shape) -> None:
        if shape in self.health:
            self.health[shape].stopped = None

    # Leaving

    def drain(self, job: Job, now: float) -> None:
        self._move(job, "draining", now)

    def undrain(self, job: Job, now: float) -> None:
        if job.state == "draining":
            self._move(job, "running", now)
        job.idle_since = None  # until the scheduler says otherwise, or it would be drained again at once

    def dismiss(self, job: Job, now: float, grace: float = 0.0) -> None:
        """The job is to leave the queue. It is cancelled if it is still there after `grace`."""
        if job.state not in ("ending", "ended"):
            job.dismissed, job.cancel_at = True, now + grace
            self._leaving[job] = None
            self._move(job, "ending", now)

    def dismiss_all(self, now: float) -> None:
        for job in self.jobs.values():
            self.dismiss(job, now)
            job.cancel_at = min(job.cancel_at or now, now + 1.0)

    def set_unreachable(self, job: Job, unreachable: bool, node: str | None) -> None:
        job.is_unreachable, job.was_unreachable = unreachable, job.was_unreachable or unreachable
        job.silent_node = node

    def exited(self, job: Job) -> None:
        job.has_exited = True

    def lose_node(self, job: Job, node: str) -> None:
        """The job goes on with its other nodes."""
        if node not in job.lost_nodes:
            job.silent_node, job.lost_nodes = node, (*job.lost_nodes, node)
            job.nodes_missing = min(job.nodes_missing + 1, job.shape.nodes - 1)

    def due_cancels(self, now: float) -> list[Job]:
        return [job for job in self._leaving if job.is_proved and job.cancel_at is not None and job.cancel_at <= now]

    def due_tag_cancels(self, can_list: bool) -> list[Submission]:
        """The submissions that are to go whole, and whose ids no listing has proved."""
        unproved = (job for job in self._leaving if not job.is_proved and (job.absences or not can_list))
        candidates = dict.fromkeys(job.submission for job in unproved if job.submission.cancelled_by_tag is None)
        return [submission for submission in candidates if all(job.dismissed for job in submission.jobs)]

    def take_strays(self) -> list[str]:
        """Those that survive their cancelling are found again by the next poll."""
        strays, self.strays = self.strays, []
        return strays

    def cancel_sent(self, jobs: list[Job], accepted: bool, now: float) -> None:
        """They are cancelled again for as long as they are listed, ever less often."""
        for job in jobs:
            job.was_cancelled = True
            if accepted:
                job.cancel_accepted_at = job.cancel_accepted_at or now
                job.cancel_at = now + max(timing.CANCEL_AGAIN, now - job.since)

    def tag_cancel_sent(self, submission: Submission, worked: bool) -> None:
        submission.cancelled_by_tag = worked

    # Polls

    def observe(
        self, listing: Iterable[JobStatus], now: float, started: Collection[Job] = (), ended: Collection[Job] = ()
    ) -> list[Job]:
        """Take in a good poll, and what logs and accounting tell of jobs that it lacks.

        Returns the jobs that ended before they connected, and those that never came to be.
        """
        found, others = self.match(listing)
        self._note_others([status for status in others if status.state != "ended"])
        other_ids = {status.id for status in others}
        failed = []
        for job, status in found.items():
            self._prove_id(job, status.id)
        for job in list(self.jobs.values()):
            job.has_log = job.has_log or job in started
            if job.id in other_ids and job.id_source == "submit command":
                job.submission.foreign_id, job.id = job.id, None
            if job in found:
                has_failed = self._listed(job, found[job], now)
            elif job in ended:
                has_failed = not (job.has_connected or job.dismissed)
                self._end(job, now)
            else:
                has_failed = self._unlisted(job, now)
            if has_failed:
                failed.append(job)
        self.conclude_refusals(now)
        return failed

    def match(self, listing: Iterable[JobStatus]) -> tuple[dict[Job, JobStatus], list[JobStatus]]:
        return match_jobs(listing, self.jobs, self._may_mislead)

    def _note_others(self, others: list[JobStatus]) -> None:
        before, self.others = self.others, others
        self.strays = [status.id for status in others if status.tag in self._tags]
        if self.throttles:
            gone = Counter(job.queue for job in before) - Counter(job.queue for job in others)
            for queue in gone.keys() & self.throttles.keys():
                self.throttles[queue].may_have_room(gone[queue])

    def _prove_id(self, job: Job, job_id: str) -> None:
        if job.id != job_id:
            self._changed[job] = None
        elif job.id_source == "submit command":  # the command was right, so it was right about the whole array
            for sibling in job.submission.jobs:
                if sibling.id and sibling.id_source == "submit command":
                    sibling.id_source = "proof"
        job.id, job.id_source, job.submission.foreign_id = job_id, "proof", None

    def _listed(self, job: Job, status: JobStatus, now: float) -> bool:
        """Returns whether the job has failed to start."""
        self._missing.turned_up(job)
        job.absences, job.was_listed = 0, True
        job.is_suspended = status.is_suspended
        job.is_winding_down = job.cancel_accepted_at is not None and status.state == "unknown"
        if job.submission.error is not None:
            self._note_accepted(job.submission, now)
        if job.state == "submitting":
            self._move(job, "pending", now)

        if status.state in ("ended", "stuck"):
            has_failed = not (job.has_connected or job.dismissed)
            job.cause = job.cause or status.cause
            job.reason = ": ".join(dict.fromkeys(filter(None, (status.words, status.reason))))
            if status.state == "ended":
                self._end(job, now)
            else:
                self.dismiss(job, now)
            return has_failed
        if status.state == "running":
            return self._listed_as_running(job, status, now)
        if status.state == "pending" and job.state == "starting":  # requeued; it has done nothing yet
            job.started = job.ends_at = job.listed_time_left = None
            self._move(job, "pending", now)
        if job.state == "starting":  # suspended, say: that time does not count
            job.since = now
        elif job.state == "pending":
            reason = status.reason if status.state == "pending" else status.words
            if (reason, status.expected_start) != (job.reason, job.expected_start):
                job.reason, job.expected_start = reason, status.expected_start
                self._changed[job] = None
        return False

    def _listed_as_running(self, job: Job, status: JobStatus, now: float) -> bool:
        self._started(job, now)
        if status.time_left != job.listed_time_left:  # a time that stands still comes from a cache
            job.listed_time_left = status.time_left
            job.ends_at = None if status.time_left is None else now + status.time_left
        if job.state == "pending":
            self._move(job, "starting", now)
        elif job.state == "starting" and now - job.since > self.start_timeout:
            job.reason = f"it ran for {self.start_timeout:.0f} s (`start_timeout`) without connecting"
            self.dismiss(job, now)
            return True
        return False

    def _unlisted(self, job: Job, now: float) -> bool:
        """Returns whether the job has failed to start."""
        if job.state in ("running", "draining") and not job.is_unreachable:  # a worker outranks the listing
            job.absences = 0
            return False
        if not job.absences:
            job.missing_since = now
        job.absences += 1
        if job.state in ("running", "draining"):
            if self._missing.has_died(job, now):
                self._end(job, now)
            return False
        is_lost = not job.dismissed and self._missing.is_lost(job, self.health[job.shape].unanswered.failures, now)
        if is_lost:
            self._missing.gave_up(job)
            if job.submission.error is not None:
                job.reason = "it was never accepted"
            elif self.site.is_routing(queue := self.queue_of(job.shape)) and not (job.started or job.has_log):
                job.reason = (
                    f"it left the queue without starting. The routing queue {queue!r} drops a job that none of its "
                    f"destinations ({', '.join(self.site.destinations(queue))}) takes, so compare their limits "
                    f"with its size ({job.shape}) and walltime"
                )
            elif self._may_mislead and not (job.was_listed or job.has_log):
                job.reason = "it was accepted, and never listed"
            self.dismiss(job, now)
        if job.dismissed and self._missing.has_left(job, now):
            if isinstance(job.submission.error, NoAnswer):
                self.lost_at = now
            self._end(job, now)
        return is_lost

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
        self._changed[job] = None
