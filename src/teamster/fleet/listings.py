"""What a listing of the queue proves: which of its jobs are ours, and when one that it lacks has gone."""

from collections.abc import Iterable, Mapping

from teamster.backends.base import JobStatus, NoAnswer, Refused
from teamster.fleet import timing
from teamster.fleet.jobs import Job

_PROGRESS = {"pending": 0, "stuck": 1, "running": 2, "unknown": 3, "ended": 4}


def match_jobs(
    listing: Iterable[JobStatus], jobs: Mapping[str, Job], may_mislead: bool
) -> tuple[dict[Job, JobStatus], list[JobStatus]]:
    """The status of each of `jobs` (given by token) that is listed, and the rest of the listing."""
    latest: dict[str, JobStatus] = {}
    for status in listing:  # a job may be listed twice, once as it was a while ago
        if status.id not in latest or _PROGRESS[status.state] > _PROGRESS[latest[status.id].state]:
            latest[status.id] = status

    found = {}
    for job in jobs.values():
        if job.id and (own := latest.get(job.id)) and _is_status_of(job, own, may_mislead):
            found[job] = latest.pop(job.id)
    others = []
    for status in latest.values():
        tagged = jobs.get(f"{status.tag}.{status.index}")
        # A second job with the same tag is a duplicate, unless no listing has confirmed the first one's id.
        if tagged and tagged not in found and not (tagged.is_proved and tagged.was_listed):
            found[tagged] = status
        else:
            others.append(status)
    return found, others


def _is_status_of(job: Job, status: JobStatus, may_mislead: bool) -> bool:
    if status.tag is not None:
        return status.tag == job.submission.tag
    # A site may strip the tag. The job's own worker still knows which job it runs in.
    return job.has_connected or not may_mislead


class MissingJobs:
    """Decides when a job that is not listed is given up. It owns the estimate of how far listings lag.

    Where the backend's commands may mislead, a listing may come from a cache or be cut short. A missing job is then
    waited for, and cancelled before its place under `max_jobs` goes to another.
    """

    def __init__(self, may_mislead: bool) -> None:
        self._may_mislead = may_mislead
        self._lag = timing.LISTING_LAG
        self._has_misled = False

    def turned_up(self, job: Job) -> None:
        has_come_back = job.was_listed and job.absences > 0
        is_late = job.absences >= timing.ABSENCES and job.submission.error is None
        if has_come_back or is_late:
            self._has_misled = True

    def gave_up(self, job: Job) -> None:
        """A listing may lag by more than was thought, so the next job gets longer."""
        if not job.was_listed and job.submission.error is None and job.index == 0:
            self._lag = min(2 * self._lag, timing.LONGEST_LISTING_LAG)

    def is_lost(self, job: Job, unanswered: float, now: float) -> bool:
        """Whether to stop counting on a job that is wanted. `unanswered` counts such submissions in a row."""
        if job.absences < timing.ABSENCES:
            return False
        age = now - job.submission.made
        if not self._may_mislead:
            return job.id is not None or age >= timing.DOUBT
        if self._has_misled:
            return now - job.missing_since >= self._lag
        if job.was_listed:  # the longer it has waited, the more a mistake costs
            least = timing.DOUBT if job.started else 3 * timing.DOUBT
            return now - job.missing_since >= min(max(least, age / 4), self._lag)
        if job.has_log:
            return age >= self._lag / 3
        if job.submission.error is not None:
            return age >= min(timing.DOUBT * 2 ** min(unanswered - 1, 10), self._lag)
        return age >= self._lag

    def has_died(self, job: Job, now: float) -> bool:
        """Whether a job whose workers are unreachable has certainly ended."""
        return job.absences >= timing.ABSENCES and (not self._may_mislead or now - job.missing_since >= self._lag)

    def has_left(self, job: Job, now: float) -> bool:
        """Whether a dismissed job has certainly left the queue."""
        submission, age = job.submission, now - job.submission.made
        if job.absences < timing.ABSENCES - 1 or (isinstance(submission.error, NoAnswer) and age < timing.DOUBT):
            return False
        if not self._may_mislead or job.has_exited:
            return True
        if job.cancel_accepted_at is not None or submission.cancelled_by_tag:
            return True
        if isinstance(submission.error, Refused) and not submission.error.may_be_queued:
            return True
        return now - job.missing_since >= self._lag
