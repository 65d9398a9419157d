"""A batch system in memory, with limits, delays and faults, for the event loop of `run_in_virtual_time`."""

import asyncio
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass

from teamster.backends.base import Backend, JobRequest, JobStatus, NoAnswer, Refused
from teamster.model.site import Limit, Site


@dataclass
class Habits:
    """Pairs are ranges of seconds, and fractions are chances."""

    limit: Limit | None = None
    max_array: int | None = None
    tells: bool = True
    """Whether the limit and the array size can be asked for."""
    queue_delay: tuple[float, float] = (1, 5)
    connect_delay: tuple[float, float] = (1, 3)
    command_delay: tuple[float, float] = (0.01, 0.2)
    lists_ended: bool = True
    unanswered_submits: float = 0.0
    failed_polls: float = 0.0
    empty_polls: float = 0.0
    failed_cancels: float = 0.0
    deaths: float = 0.0


@dataclass(eq=False)
class FakeJob:
    id: str
    request: JobRequest | None
    """None for the user's other work."""
    index: int = 0
    queue: str = ""
    state: str = "pending"
    cause: str | None = None
    started: float | None = None
    is_late: bool = False
    """It entered the queue long after its submit command had failed."""

    @property
    def array(self):
        return self.request.tag if self.request else self.id

    @property
    def time_left(self):
        walltime = self.request and self.request.walltime
        return self.started + walltime - time.monotonic() if walltime and self.started else None


class FakeSite(Backend):
    name = "fake"

    def __init__(self, habits, random):
        super().__init__({})
        self.habits, self.random = habits, random
        self.queue = {}
        self.calls = defaultdict(list)
        """When each command was run."""
        self.arrays, self.refusals, self.cancelled = [], [], []
        self.is_down, self.pending_reason = False, ""
        self.on_enter = self.on_start = self.on_end = self.on_cancel = lambda job: None
        self._ended, self._numbers, self._has_lied = [], itertools.count(1), False

    def ours(self, pool=None):
        return [job for job in self.queue.values() if job.request and pool in (None, job.request.env["POOL"])]

    def add_other_work(self, count, seconds, queue=""):
        for _ in range(count):
            job = FakeJob(str(next(self._numbers)), None, queue=queue)
            self.queue[job.id] = job
            self.after((seconds, seconds), self.end, job)

    def after(self, delay, *call):
        asyncio.get_running_loop().call_later(self.random.uniform(*delay), *call)

    def end(self, job, cause=None):
        if self.queue.pop(job.id, None):
            job.state, job.cause = "ended", cause
            self._ended.append((time.monotonic(), job))
            self.on_end(job)

    def describe(self):
        habits = self.habits
        return Site(max_array=habits.max_array, limits=tuple(filter(None, [habits.limit]))) if habits.tells else Site()

    def script(self, request):
        return ""

    def log_file(self, request, index):
        return request.log_folder / f"{request.tag}.{index}.log"

    def submit(self, request, script):
        self._answer("submit", 0)
        if not self._happens(self.habits.unanswered_submits):
            if refusal := self._refusal(request):
                self.refusals.append(refusal)
                raise refusal
            return self._enter(request)
        match self.random.choice(["worked", "lost", "late"]):
            case "worked" if not self._refusal(request):
                self._enter(request)
            case "late":
                self.after((2, 25), lambda: self._refusal(request) or self._enter(request, is_late=True))
        raise NoAnswer("Socket timed out", kind="unavailable")

    def poll(self):
        self._answer("poll", self.habits.failed_polls)
        self._has_lied = not self._has_lied and self._happens(self.habits.empty_polls)
        if self._has_lied:
            return []
        self._ended = [it for it in self._ended if self.habits.lists_ended and time.monotonic() - it[0] < 300]
        return [
            JobStatus(
                id=job.id,
                state=job.state,
                words=job.state,
                tag=job.request and job.request.tag,
                index=job.index,
                array=job.array,
                queue=job.queue,
                reason=self.pending_reason if job.state == "pending" else "",
                time_left=job.time_left,
                cause=job.cause,
            )
            for job in [*self.queue.values(), *(job for _, job in self._ended)]
        ]

    def cancel(self, ids):
        self._answer("cancel", self.habits.failed_cancels)
        for job in filter(None, map(self.queue.get, ids)):
            self.on_cancel(job)
            self.cancelled.append(job)
            self.end(job, "cancelled")

    def _happens(self, chance):
        return self.random.random() < chance

    def _answer(self, command, failure_rate):
        self.calls[command].append(time.monotonic())
        if self.is_down or self._happens(failure_rate):
            raise NoAnswer("Unable to contact the controller", kind="unavailable")

    def _refusal(self, request):
        limit = self.habits.limit
        if request.count > (self.habits.max_array or request.count):
            return Refused("the array is too large", "array_size")
        if limit is None or (limit.queues and request.queue not in limit.queues):
            return None
        jobs = [job for job in self.queue.values() if not limit.queues or job.queue in limit.queues]
        if limit.counts == "arrays":
            is_full = len({job.array for job in jobs}) >= limit.most
            return Refused("too many submissions", "array_limit") if is_full else None
        used = sum(limit.counts == "jobs" or job.state == "pending" for job in jobs)
        return Refused("too many jobs", "limit") if used + request.count > limit.most else None

    def _enter(self, request, is_late=False):
        number = next(self._numbers)
        jobs = [
            FakeJob(f"{number}_{i}", request, i, request.queue or "", is_late=is_late) for i in range(request.count)
        ]
        self.arrays.append(request.count)
        for job in jobs:
            self.queue[job.id] = job
            self.after(self.habits.queue_delay, self._start, job)
            if self._happens(self.habits.deaths):
                self.after((0, 150), self.end, job, self.random.choice(["cancelled", "preempted", "node"]))
        self.on_enter(jobs[0])
        return [job.id for job in jobs]

    def _start(self, job):
        if job.state == "pending":
            job.state, job.started = "running", time.monotonic()
            self.on_start(job)
