"""Calls on their way, and whatever waits for their results."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from teamster.model.resources import Resources
from teamster.protocol.messages import CallInfo
from teamster.scheduler.blobs import Blob
from teamster.tasks.serialization import Code

if TYPE_CHECKING:
    from teamster.scheduler.queue import TaskQueue


class ResultHandler(Protocol):
    """Takes the outcomes of calls. These methods are called on the driver's event loop."""

    def cancel(self) -> bool:
        """From any thread: drop the calls that have not begun."""

    def _begin(self, work: "TaskChunk") -> bool:
        """The calls go to a slot. False if they are no longer wanted."""

    def _postpone(self, work: "TaskChunk") -> bool:
        """The calls wait again. False if they are no longer wanted."""

    def _deliver(self, work: "TaskChunk", values: list[Any]) -> None: ...

    def _fail(self, work: "TaskChunk", error: BaseException) -> None: ...

    def _abandon(self, error: BaseException | None) -> None:
        """The cluster has closed, or broken with `error`."""


@dataclass(eq=False, slots=True)
class TaskChunk:
    """Consecutive calls of one function: one from `submit`, or a stretch of a `map`."""

    code: Code
    rows: list[Any]
    task: Resources
    info: CallInfo
    sink: ResultHandler
    serial: int
    """Numbers the driver's `submit` and `map` calls."""
    first: int = 0
    row_size: float = 0.0
    blobs: tuple[Blob, ...] = ()
    attempt: int = 1
    failures: int = 0
    """Attempts that count against `retries`."""
    losses: int = 0
    """Attempts that were lost through no fault of their own since the last progress."""
    progress: object = None
    """The state of its directory when it last died."""
    batch_limit: int | None = None
    """After a batch was lost whole, its calls go in smaller ones until the culprit is alone."""
    line: "TaskQueue | None" = field(default=None, repr=False)
    """Where it waits, while it does."""

    def split(self, count: int) -> "TaskChunk":
        """Take the first `count` calls off. If that is all of them, return this one itself."""
        if count >= len(self.rows):
            return self
        head = copy.copy(self)
        head.rows, self.rows = self.rows[:count], self.rows[count:]
        self.first += count
        return head

    @property
    def label(self) -> str:
        return self.info.label or self.info.group
