"""Connected jobs, their workers and the batches that those hold, as the driver sees them."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from teamster.fleet.fleet import Fleet
from teamster.fleet.jobs import Job
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.protocol.link import Reachability
from teamster.protocol.messages import Grant, Orphan, Share, warning_time
from teamster.scheduler.batch_parts import BatchParts
from teamster.scheduler.capacity import Capacity
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.queue import TaskQueue

NEW_FOR = 30.0
"""A job that has run nothing counts as new for so long: no job of its shape will ever have more time left."""

Departure = Literal["dismissed", "signalled"]
"""The driver told the job to leave, or the job said that the batch system is ending it."""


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
    has_run_nothing: bool = True
    departure: Departure | None = None
    """Why it is leaving, if it is. Only `WorkerRegistry.mark_leaving` sets this, and nothing takes it back."""
    is_retiring: bool = False
    """Its plain Dask results are being moved to other workers, after which it may leave."""
    is_passed_over: bool = False
    """For now, the last tasks of a stage go to other jobs, so that this one can leave."""
    workers_lost: int = 0
    batches_lost: int = 0
    """Those that were running when its workers were lost."""

    @property
    def is_leaving(self) -> bool:
        return self.departure is not None

    @property
    def takes_tasks(self) -> bool:
        return self.job.state == "running" and self.departure is None and self.tasks_left != 0

    @property
    def is_complete(self) -> bool:
        return len(self.workers) >= self.job.workers

    def is_new(self, now: float) -> bool:
        age = now - self.joined
        if age >= NEW_FOR:
            return False
        if self.has_run_nothing:
            return True
        # At first it is new even with tasks, or those that need a whole walltime would run one to a job.
        is_adopted = bool(self.job.spared_until)
        return not is_adopted and self.ends_at is not None and age < (self.ends_at - self.joined) / 100

    def time_left(self, now: float) -> float:
        """Until its tasks get SIGTERM."""
        if self.ends_at is None:
            return math.inf
        return self.ends_at - warning_time(self.job.shape.walltime or self.ends_at - self.joined) - now

    def has_time_for(self, queue: TaskQueue, now: float) -> bool:
        if self.time_left(now) >= queue.time_needed or not self.fleet.provider.replaces_jobs:
            return True
        return self.is_new(now) and self.job.shape in queue.route.shapes


@dataclass(eq=False, slots=True)
class RunningBatch:
    """A batch that a worker holds."""

    number: int
    """What the journal knows it by."""
    id: int
    """What the worker knows it by. It differs from the number only if an earlier driver started the batch."""
    worker: "WorkerState"
    share: Share
    started: float
    label: str = ""
    queue: TaskQueue | None = None
    chunks: deque[TaskChunk] = field(default_factory=deque)
    """The calls whose outcomes are still to come."""
    calls: int = 0
    """How many of the batch's calls are finished or in `chunks`."""
    done: int = 0
    failed: int = 0
    engine_key: str = ""
    on_new_job: bool = False
    rank: int | None = None
    """Set if it is one rank's part of a gang's call. The gang holds its share then."""
    orphan: Orphan | None = None
    attempt_id: str = ""
    """Names the output folders of its calls."""
    parts: BatchParts | None = None
    """Set if its calls belong to several targets."""

    @property
    def is_running(self) -> bool:
        return self.id in self.worker.batches


class WorkerState:
    """One worker: its capacity, and the batches that it holds. Only the scheduler's thread uses it."""

    def __init__(
        self,
        address: str,
        connected: ConnectedJob,
        node: str,
        memory_limit: int | None,
        knows_gpus: bool,
        grant: Grant | None = None,
    ) -> None:
        self.address = address
        self.connected = connected
        self.node = node
        self.memory_limit = memory_limit
        self.knows_gpus = knows_gpus
        self.shape: Shape = connected.job.shape
        """What its job asked for. That decides which tasks it serves, and the memory of those that state none."""
        self.granted = self.shape
        """The same with the sizes that it really has."""
        if grant:
            gpus = self.shape.gpus._replace(number=grant.gpus)
            self.granted = self.shape._replace(cores=grant.cores, memory=grant.memory, gpus=gpus)
        self.capacity = Capacity(self.granted)
        self.batches: dict[int, RunningBatch] = {}
        self.last_active = connected.joined
        self.reachability = Reachability()
        self.quiet_since = 0.0
        """When it was last heard, while its reachability is not normal."""
        self.held_for: TaskQueue | None = None
        """A queue of large tasks for which it lets its room accumulate."""

    def share_for(self, task: Resources) -> Share:
        gpus, fraction = task.gpus.number, float(min(task.gpus.amount, 1) or 1)
        # Without device ids, tasks cannot be kept apart, so one has them all.
        if gpus and not self.knows_gpus and self.shape.worker_gpus > 1:
            gpus, fraction = max(self.shape.worker_gpus, gpus), 1.0
        initializer = task.initializer.key if task.initializer else ""
        return Share(task.cores, self.shape.memory_for(task), gpus, task.tags, (), fraction, initializer)

    def release(self, share: Share, now: float) -> None:
        self.capacity.release(share)
        self.last_active = now
