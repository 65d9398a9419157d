"""Connected workers, and the batches that they hold, as the driver sees them."""

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from teamster.fleet.fleet import Fleet
from teamster.fleet.jobs import Job
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.protocol.messages import Orphan, Share, warning_time
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.queue import TaskQueue

if TYPE_CHECKING:
    from teamster.scheduler.gangs.reservation import GangReservation

NEW_FOR = 30.0
"""A job that has run nothing counts as new for so long: no job of its shape will ever have more time left."""


@dataclass(eq=False)
class ConnectedJob:
    """The workers of one job."""

    job: Job
    fleet: Fleet
    joined: float
    tasks_left: int | None
    """By `max_tasks`."""
    ends_at: float | None = None
    workers: list["WorkerState"] = field(default_factory=list)
    untouched: bool = True
    leaving: bool = False
    leaving_by_signal: bool = False
    tasks_lost: int = 0
    """Batches that were running when its workers were lost."""

    @property
    def takes_tasks(self) -> bool:
        return self.job.state == "running" and not self.leaving and self.tasks_left != 0

    @property
    def is_complete(self) -> bool:
        return len(self.workers) == self.job.shape.workers

    def is_new(self, now: float) -> bool:
        # At first it is new even with tasks, or those that need a whole walltime would run one to a job.
        young = not self.job.spared_until and now - self.joined < ((self.ends_at or self.joined) - self.joined) / 100
        return (self.untouched or young) and now - self.joined < NEW_FOR

    def time_left(self, now: float) -> float:
        """Until its tasks get SIGTERM."""
        if self.ends_at is None:
            return float("inf")
        return self.ends_at - warning_time(self.job.shape.walltime or self.ends_at - self.joined) - now

    def has_time_for(self, line: TaskQueue, now: float) -> bool:
        if self.time_left(now) >= line.time_needed or self.fleet.backend.one_job:
            return True
        return self.is_new(now) and self.job.shape in line.route.shapes


@dataclass(eq=False, slots=True)
class RunningBatch:
    """A batch that a worker holds."""

    number: int
    worker: "WorkerState"
    share: Share
    started: float
    line: TaskQueue | None = None
    works: deque[TaskChunk] = field(default_factory=deque)
    """The calls that it still answers for."""
    calls: int = 0
    """How many of the batch's calls are finished or in `works`."""
    done: int = 0
    failed: int = 0
    id: int = 0
    """What the worker knows it by."""
    dask_key: str = ""
    on_new_job: bool = False
    formation: "GangReservation | None" = None
    rank: int = 0
    orphan: Orphan | None = None
    label: str = ""
    attempt_id: str = ""
    """Names the output folders of its calls."""


class WorkerState:
    def __init__(self, address: str, crew: ConnectedJob, node: str, memory_limit: int | None, knows_gpus: bool) -> None:
        self.address, self.crew, self.node = address, crew, node
        self.memory_limit, self.knows_gpus = memory_limit, knows_gpus
        self.shape: Shape = crew.job.shape
        self.cores = self.shape.worker_cores
        self.memory = self.shape.worker_memory
        self.gpus = self.shape.worker_gpus
        self.tags = dict(self.shape.tags)
        """These four are what is free."""
        self.batches: dict[int, RunningBatch] = {}
        self.holds = 0
        """Shares that are taken, by batches or by gangs."""
        self.last_active = crew.joined
        self.held_for: TaskQueue | None = None
        """A large task for which it lets its room accumulate."""

    def share_for(self, task: Resources) -> Share:
        # Without device ids, tasks cannot be kept off each other's GPUs, so one has them all.
        gpus = task.gpus.number if self.knows_gpus or not task.gpus else max(self.shape.worker_gpus, task.gpus.number)
        return Share(task.cores, self.shape.memory_for(task), gpus, task.tags)

    def has_room(self, share: Share) -> bool:
        return _fits(share, self.cores, self.memory, self.gpus, self.tags)

    def could_hold(self, share: Share) -> bool:
        shape = self.shape
        return _fits(share, shape.worker_cores, shape.worker_memory, shape.worker_gpus, dict(shape.tags))

    def take(self, share: Share, sign: int = 1) -> None:
        self.holds += sign
        self.cores -= sign * share.cores
        self.gpus -= sign * share.gpus
        if self.memory is not None:
            self.memory -= sign * (share.memory or 0)
        for tag, amount in share.tags:
            self.tags[tag] = self.tags.get(tag, 0) - sign * amount

    def give_back(self, share: Share, now: float) -> None:
        self.take(share, -1)
        self.last_active = now


def _fits(share: Share, cores: int, memory: int | None, gpus: int, tags: dict[str, float]) -> bool:
    return (
        share.cores <= cores
        and share.gpus <= gpus
        and (memory is None or (share.memory or 0) <= memory)
        and all(amount <= tags.get(tag, 0) + 1e-9 for tag, amount in share.tags)
    )
