"""The lines of a run's journal.

STORED SPELLINGS: the names of the events, of their fields and of their choices are written to journals. Never rename
one. Readers skip kinds and fields that they do not know, so both may be added.
"""

import time
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field, structs

from teamster.model.errors import Cause

if TYPE_CHECKING:  # commands that only read journals need not load it
    from teamster.model.resources import Resources

JobState = Literal["submitting", "pending", "starting", "running", "draining", "ending", "ended"]
STATES_BEFORE_RUNNING: tuple[JobState, ...] = ("submitting", "pending", "starting")
"""`starting` has its allocation but has not connected; `ending` was told to go and is still in the queue."""
PLAIN_GROUP = "Dask tasks"
"""The group of all plain Dask tasks."""


class Event(Struct, tag_field="event", tag=True, kw_only=True, omit_defaults=True):
    time: float = field(default_factory=time.time)


class Size(Struct, frozen=True, omit_defaults=True):
    """What a task asked for, or a job has on each node."""

    cores: int = 1
    memory: int | None = None
    gpus: int | float = 0
    seconds: float | None = None

    @classmethod
    def of(cls, task: "Resources") -> "Size":
        return cls(task.cores, task.memory, task.gpus.amount, task.duration)


class RunStarted(Event, kw_only=True):
    backend: str
    host: str
    pid: int
    command: list[str]


class DriverChanged(Event, kw_only=True):
    """Another process drives a detached run from here on. It announces the jobs and batches that it adopts."""

    host: str
    pid: int
    job: str | None = None
    """The batch system's id of its job, if it is in one."""


class RunEnded(Event, kw_only=True):
    outcome: Literal["finished", "failed", "interrupted"]


class Notice(Event, kw_only=True):
    """Something the user should hear, as a sentence."""

    text: str
    level: Literal["info", "warning", "error"] = "info"


class JobsSubmitted(Event, kw_only=True):
    """One array, or jobs adopted from an earlier run. Job `i` is called `f"{tag}.{i}"` in other events."""

    tag: str
    pool: str
    size: Size
    nodes: int
    jobs: dict[int, str]
    """The batch system's id of each, by index."""
    adopted: bool = False


class JobGrew(Event, kw_only=True):
    """A job was given more than it asked for, and its worker uses this much."""

    job: str
    size: Size


class JobsChanged(Event, kw_only=True):
    jobs: list[str]
    state: JobState
    reason: str = ""
    """Why they are pending in the batch system's words, or how they ended."""
    expected_start: float | None = None


class Wait(Struct, omit_defaults=True):
    """Tasks that are ready, and what keeps them from running."""

    group: str
    tasks: int
    size: Size
    pools: dict[str, str]
    """For each pool that may take them, why it has no room, in plain words."""
    limit: str = ""
    """Set if `max_parallel` or `[limits]` holds them back, and says which. No job is asked for them."""


class JobsAhead(Struct, omit_defaults=True):
    """Jobs that are there for a target whose tasks are not ready yet."""

    target: str
    pool: str
    held: int = 0
    """They are running, and idle."""
    ordered: int = 0
    """They have been submitted."""


class Waiting(Event, kw_only=True):
    """Everything that waits now. It replaces the one before."""

    waits: list[Wait]
    ahead: list[JobsAhead] = field(default_factory=list)


class StandingWarnings(Event, kw_only=True):
    """What is wrong just now and may yet pass, such as a silent worker. It replaces the one before."""

    texts: list[str]


class BatchStarted(Event, kw_only=True):
    """Calls of one group went to a slot, to run one after another."""

    batch: int
    group: str
    """The target, or else the function's name."""
    calls: int
    pool: str
    job: str
    size: Size
    label: str | None = None
    """The name of the branch, if the batch is that one call."""
    labels: list[str] = field(default_factory=list)
    """The names of the branches in their order, if it has several."""
    attempt: int = 1
    rank: int | None = None
    """In a gang, each rank's share of a call is a batch."""


class Output(Struct, array_like=True):
    """Where a call's own output is in a log file. `end` is None while it still runs."""

    label: str
    file: str
    start: int
    end: int | None = None


class OutputWritten(Event, kw_only=True):
    batch: int
    outputs: list[Output]


class BatchEnded(Event, kw_only=True):
    """Calls that are neither `done` nor `failed` were handed back, or died."""

    batch: int
    done: int
    failed: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory: int = 0


class PlainUse(Struct, array_like=True):
    """What plain Dask tasks held of one job. Times are in seconds from the start of what the event covers."""

    start: float
    end: float = 0.0
    core_seconds: float = 0.0
    gpu_seconds: float = 0.0

    def rounded(self) -> "PlainUse":
        return PlainUse(*(round(each, 3) for each in structs.astuple(self)))


class PlainTasksRan(Event, kw_only=True):
    """The plain Dask tasks of the last so many `seconds`, in sums."""

    seconds: float
    done: int = 0
    failed: int = 0
    jobs: dict[str, PlainUse] = field(default_factory=dict)


class TaskLost(Event, kw_only=True):
    """An attempt died. `remedy` says what is tried next; without one, the task has failed."""

    group: str
    label: str
    pool: str
    job: str
    cause: Cause
    message: str
    remedy: str | None = None


class SizesChosen(Event, kw_only=True):
    """What `autosize` has chosen so far for a target or a function. It replaces the one before."""

    group: str
    asked: Size
    memory: tuple[int, int] | None = None
    seconds: tuple[float, float] | None = None
    """Each is the least and the most that it gave, or None if it left that as asked."""
    basis: Literal["this run", "this code", "before an edit"] | None = None
    calls: int = 0
    """How many measured calls it went by."""
    retried: int = 0
    """Calls that failed with a guess."""


class TargetsPlanned(Event, kw_only=True):
    """A pipeline run begins: each target in it, with those it depends on."""

    targets: dict[str, list[str]]


class ParametersUsed(Event, kw_only=True):
    """The `repr` of each value of `tm.params` in a pipeline run, by its dotted name."""

    values: dict[str, str]


class TargetProgress(Event, kw_only=True):
    """A target's branches so far, in totals. An unbranched target has one. It replaces the one before."""

    target: str
    total: int | None = None
    """None until its branches are known."""
    built: int = 0
    skipped: int = 0
    """Up to date."""
    failed: int = 0
    blocked: int = 0
    """Not tried, because of a failure."""
    upstream: list[str] = field(default_factory=list)
    """The unfinished targets that it waits for."""
    no_value: int = 0
    """Skipped with `tm.Skip`, or for want of a branch that was."""
    not_asked: int = 0
    """Outdated branches that a run of only some does not need. They are not in `total`."""


class TimeLeft(Event, kw_only=True):
    """How many more seconds a pipeline's run is expected to take. It replaces the one before."""

    seconds: float | None = None
    """None while some task's duration is unknown."""
    targets: dict[str, float] = field(default_factory=dict)
    """The same for those that will end first."""


class BranchNoted(Event, kw_only=True):
    """A branch raised `tm.Skip`, or was made from a group that lacks members which failed."""

    target: str
    label: str
    kind: Literal["skipped", "incomplete"]
    text: str


class TargetFailed(Event, kw_only=True):
    target: str
    label: str
    error: str
    traceback: str = ""
    cause: Cause | None = None
