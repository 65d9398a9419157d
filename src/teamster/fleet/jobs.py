"""Jobs and submissions, as the fleet keeps track of them. Only `FleetState` changes them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from teamster.backends.base import NoAnswer, Refused
from teamster.journal.events import STATES_BEFORE_RUNNING, JobState
from teamster.model.errors import Cause
from teamster.model.shape import Shape


@dataclass(eq=False, slots=True)
class Submission:
    """One array."""

    tag: str
    shape: Shape
    size: int
    made: float
    jobs: dict["Job", None] = field(default_factory=dict)
    """Those that have not ended."""
    error: NoAnswer | Refused | None = None
    """How the submit command failed, until one of the jobs turns up."""
    stops_pool: bool = False
    """Whether the refusal is final, should the next poll not show the jobs."""
    foreign_id: str | None = None
    """An id that the submit command printed, and that is listed without our tag."""
    cancelled_by_tag: bool | None = None
    """None until the backend has been asked to do that, and False if it cannot."""

    @property
    def doubt(self) -> str | None:
        """What the submit command said, while it is unknown whether it worked."""
        return None if self.error is None else str(self.error)


@dataclass(eq=False, slots=True)
class Job:
    submission: Submission
    index: int
    shape: Shape
    since: float
    """When it entered its state."""
    state: JobState = "submitting"
    id: str | None = None
    id_source: Literal["submit command", "worker", "proof"] = "submit command"
    """Only a proved id is cancelled. A wrapper may print another job's, and a worker may spell its own otherwise."""
    announced_id: str | None = None
    """The id that the journal has."""
    reason: str = ""
    """Why it waits or how it ended, in the batch system's words."""
    expected_start: float | None = None
    started: float | None = None
    ends_at: float | None = None
    listed_time_left: float | None = None
    cause: Cause | None = None
    spared_until: float = 0.0
    """An adopted job keeps its place for a while, since the tasks that it is for may not be ready yet."""
    has_connected: bool = False
    has_exited: bool = False
    """Its last worker has closed its connection."""
    nodes_missing: int = 0
    """How many of its shape's nodes it does without, because they have died."""
    lost_nodes: tuple[str, ...] = ()
    """Those of them that died while it ran."""
    silent_node: str | None = None
    """The last node of this job that has stopped answering."""
    is_unreachable: bool = False
    """Its node may be dead. The batch system takes minutes to end such a job, so nothing waits for that."""
    was_unreachable: bool = False

    # What the polls have shown.
    was_listed: bool = False
    absences: int = 0
    """Good polls in a row that have not listed it."""
    missing_since: float = 0.0
    has_log: bool = False
    """It has started, whatever the listing says."""
    is_suspended: bool = False
    is_winding_down: bool = False
    """It has been cancelled, and is listed as neither pending nor running."""

    # Leaving.
    dismissed: bool = False
    """The fleet itself ended it, or has already counted its failure."""
    cancel_at: float | None = None
    was_cancelled: bool = False
    cancel_accepted_at: float | None = None

    # What the scheduler has told of its use.
    idle_since: float | None = None
    spent: bool = False
    """It can take none of the waiting tasks, for lack of time or by `max_tasks`, so it meets no demand."""
    expiring: bool = False
    """It is so near its end that its successor is due."""
    idle_timeout: float | None = None
    """Takes the place of its pool's, when the scheduler knows whether it will be needed."""

    @property
    def token(self) -> str:
        """Our own name for it, which its workers know too."""
        return f"{self.submission.tag}.{self.index}"

    @property
    def label(self) -> str:
        """How messages name it: by the batch system's id, once that is known."""
        return self.id or self.token

    @property
    def is_on_its_way(self) -> bool:
        return self.state in STATES_BEFORE_RUNNING

    @property
    def workers(self) -> int:
        """How many it has when all have connected."""
        return self.shape.workers - self.nodes_missing * self.shape.processes

    @property
    def is_proved(self) -> bool:
        return self.id_source == "proof"

    @property
    def is_abandoned(self) -> bool:
        """It is unreachable, and all that can be done to end it has been tried."""
        return self.is_unreachable and self.was_cancelled


class LaterJobs(NamedTuple):
    """For tasks that are not ready yet. Both counts include the jobs that are wanted now."""

    order: int = 0
    """Jobs are submitted up to so many, as far as no ready task lacks a job for it."""
    keep: int = 0
    """Pending jobs are cancelled only down to so many."""


@dataclass
class JobTarget:
    """How many jobs of one shape are wanted."""

    jobs: int = 0
    held: bool = False
    """Set by `scale`: any surplus goes at once."""
    for_tasks: bool = False
    """Tasks wait or run. Otherwise the jobs are wanted only to be at hand."""
    peak: int = 0
    """The most that was wanted lately. Pending jobs are cancelled only down to this."""
    peak_at: float = 0.0
    since_peak: int = 0
    later: LaterJobs = field(default_factory=LaterJobs)

    def follow(self, delay: float, now: float) -> None:
        """Let the peak rise at once, and fall after `delay`."""
        self.since_peak = max(self.since_peak, self.jobs)
        if self.jobs >= self.peak or not delay:
            self.peak, self.peak_at, self.since_peak = self.jobs, now, 0
        elif now - self.peak_at >= delay:
            self.peak, self.peak_at, self.since_peak = self.since_peak, now, 0
