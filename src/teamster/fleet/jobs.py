"""Jobs and submissions, as the fleet keeps track of them."""

from dataclasses import dataclass, field

from teamster.journal.events import JobState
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
    doubt: str | None = None
    """What the submit command said, while it is unknown whether it worked."""


@dataclass(eq=False, slots=True)
class Job:
    submission: Submission
    index: int
    shape: Shape
    since: float
    """When it entered its state."""
    state: JobState = "submitting"
    id: str | None = None
    id_is_its_own: bool = False
    """Only its worker has told the id. The batch system's spelling may differ, and then replaces it."""
    is_announced: bool = False
    reason: str = ""
    """Why it waits or how it ended, in the batch system's words."""
    expected_start: float | None = None
    started: float | None = None
    ends_at: float | None = None
    cause: Cause | None = None
    absences: int = 0
    spared_until: float = 0.0
    """An adopted job keeps its place for a while, since the tasks that it is for may not be ready yet."""
    has_connected: bool = False
    dismissed: bool = False
    """The fleet itself ended it, or has already counted its failure."""
    cancel_at: float | None = None
    was_cancelled: bool = False

    # Kept up to date by whoever gives the job its tasks.
    idle_since: float | None = None
    spent: bool = False
    """It can take none of the waiting tasks, for want of time or by `max_tasks`, so it is no supply."""
    expiring: bool = False
    """It is so near its end that its successor is due."""

    @property
    def token(self) -> str:
        """Our own name for it, which its workers know too."""
        return f"{self.submission.tag}.{self.index}"
