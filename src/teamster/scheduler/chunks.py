"""Calls on their way to a worker, and whatever waits for their outcomes."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from teamster.history.targets import Subject
from teamster.model.resources import Resources
from teamster.protocol.messages import CallInfo
from teamster.scheduler.blobs import Blob
from teamster.scheduler.unopened import Failure

LogRanges = dict[tuple[str, int], int | None]
"""For each log and start of a call's output, its end. That is None while the call runs."""


@dataclass(frozen=True, eq=False)
class PickledSnapshot:
    """The project's modules, as a slot is to import them."""

    blob: Blob
    epoch: int


@dataclass(eq=False, slots=True)
class PickledFunction:
    """A function, with the modules that it is to run against."""

    name: str
    identity: Hashable
    """Calls with the same one are expected to take equally long."""
    blob: Blob
    snapshot: PickledSnapshot
    reusable: bool
    """Whether one unpickled copy may serve many calls."""
    result_is_rank_zeros: bool = False
    """In a gang, its result is that of rank 0, rather than a list by rank."""


class Autosized(NamedTuple):
    """How a call stands with `autosize`."""

    asked: Resources
    is_guess: bool = False
    """Whether its resources are other than those."""
    may_cause_errors: bool = False
    """Whether it has less memory than was asked, or another pool."""
    misses: int = 0
    """How many guesses it has given up."""
    too_little: int = 0
    """The most memory with which it has failed."""


class ResultHandler(Protocol):
    """Takes the outcomes of calls. The scheduler's thread calls these methods, so they must run no user's code."""

    def cancel(self) -> bool:
        """From any thread: drop the calls that have not begun."""

    def begin(self, chunk: "TaskChunk") -> bool:
        """The calls go to a slot. False if they are no longer wanted."""

    def postpone(self, chunk: "TaskChunk") -> bool:
        """The calls wait again. False if they are no longer wanted."""

    def deliver(self, chunk: "TaskChunk", values: list[Any]) -> None:
        """The calls have returned.

        Each value is an atom, such as a number or a string; a gang's list of atoms; a pickle as `values.wire`
        has it; or `Unopened`.
        """

    def fail(self, chunk: "TaskChunk", error: Failure) -> None: ...

    def abandon(self, error: Failure | None) -> None:
        """No more outcomes will come: because of `error`, or because the calls were cancelled."""


@dataclass(eq=False, slots=True)
class TaskChunk:
    """Consecutive calls of one function: one from `submit`, or a part of a `map`."""

    function: PickledFunction | None
    """None in the request for a gang's ranks, which waits in the queue as a call does."""
    rows: list[Any]
    """The arguments of each call."""
    resources: Resources
    info: CallInfo
    handler: ResultHandler
    serial: int
    """Numbers the driver's `submit` and `map` calls."""
    first: int = 0
    """The position of the first call in its `map`."""
    row_size: float = 0.0
    blobs: tuple[Blob, ...] = ()
    attempt: int = 1
    failures: int = 0
    """Attempts that count against `retries`."""
    losses: int = 0
    """Attempts that were lost through no fault of their own since the last progress."""
    progress: object = None
    """The state of its directory when it last died."""
    resumed_seconds: float = 0.0
    """How long the attempts took whose progress it goes on from."""
    batch_limit: int | None = None
    """After a batch was lost whole, its calls go in smaller ones until the call at fault is alone."""
    seconds: float | None = None
    """What history expects of each call."""
    rank: float | None = None
    """Roughly how long its run will take from its start. It is set once, and only for a pipeline's calls."""
    is_queued: bool = False
    job_id: str | None = None
    """Of the latest attempt, as is `outputs`."""
    outputs: LogRanges | None = None
    subject: Subject | None = None
    """Set if history is kept of such calls."""
    autosized: Autosized | None = None

    @property
    def label(self) -> str:
        return self.info.label or self.info.group

    @property
    def own_resources(self) -> Resources:
        """Its resources, without any guess of `autosize`."""
        return self.autosized.asked if self.autosized and self.autosized.is_guess else self.resources

    @property
    def has_retry_left(self) -> bool:
        return self.failures < self.resources.retries

    def use_retry(self) -> None:
        self.failures += 1
        self.attempt += 1

    def split(self, count: int) -> "TaskChunk":
        """Take the first `count` calls off. If that is all of them, return this chunk itself."""
        if count >= len(self.rows):
            return self
        head = copy.copy(self)
        head.rows, self.rows = self.rows[:count], self.rows[count:]
        self.first += count
        return head
