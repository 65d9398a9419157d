"""Tells the journal how much of each job the plain Dask tasks have held, without a line for each task."""

from collections.abc import Mapping

from teamster.journal.events import PlainTasksRan, PlainUse
from teamster.journal.log import Journal
from teamster.scheduler.interfaces import PlainTasks
from teamster.scheduler.workers import WorkerState

_RESOLUTION = 0.02
"""An event covers about this part of the time since the first, so a long run has hardly more of them than a short."""
_SECONDS_PER_JOB = (0.05, 10.0)
"""The least and the most that it covers, for each job that it lists."""


class PlainUsageRecorder:
    """Owns the sums that have not been written. It runs on the scheduler's thread.

    The workers are looked at a few times a second. What one holds is taken to last until the next look.
    """

    def __init__(self, journal: Journal, workers: Mapping[str, WorkerState]) -> None:
        self._journal, self._workers = journal, workers
        self._holding: list[tuple[str, int, float]] = []
        """At the last look: the job, cores and GPUs of each worker with plain tasks."""
        self._uses: dict[str, PlainUse] = {}
        self._done = self._failed = 0
        self._first: float | None = None
        self._since = self._looked = 0.0

    def look(self, plain: PlainTasks | None, now: float) -> None:
        if plain is None or not plain.is_in_use:
            return
        activity = plain.take_activity()
        if not (self._uses or self._holding or self._done or self._failed):
            self._since = now
        for job, cores, gpus in self._holding:
            use = self._uses.setdefault(job, PlainUse(self._looked - self._since))
            use.end = now - self._since
            use.core_seconds += cores * (now - self._looked)
            use.gpu_seconds += gpus * (now - self._looked)
        self._looked = now
        self._done += activity.done
        self._failed += activity.failed
        self._holding = [
            (worker.connected.job.token, min(cores, worker.granted.worker_cores), min(gpus, worker.granted.worker_gpus))
            for address, (cores, gpus) in activity.held.items()
            if (worker := self._workers.get(address))
        ]
        if self._uses or self._done or self._failed:
            self._first = self._since if self._first is None else self._first
            least, most = (len(self._uses) * seconds for seconds in _SECONDS_PER_JOB)
            if now - self._since >= max(1.0, least, min(_RESOLUTION * (now - self._first), most)):
                self.write()

    def write(self) -> None:
        if self._uses or self._done or self._failed:
            jobs = {job: use.rounded() for job, use in self._uses.items()}
            seconds = round(self._looked - self._since, 3)
            self._journal.write(PlainTasksRan(seconds=seconds, done=self._done, failed=self._failed, jobs=jobs))
        self._uses, self._done, self._failed, self._since = {}, 0, 0, self._looked
