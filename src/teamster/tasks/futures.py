"""The future of one call."""

from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED, PENDING, RUNNING
from typing import Any, Protocol, TypeVar

from teamster.model.resources import Resources
from teamster.tasks.work import Sink, Work

Result = TypeVar("Result")


class Owner(Protocol):
    """What a sink needs of its driver."""

    def opened(self, sink: Sink) -> None: ...
    def settled(self, sink: Sink) -> None: ...
    def recall(self, sink: Sink, works: list[Work], running: bool = False) -> None: ...
    def run_callbacks(self, callbacks: Callable[[], None]) -> None: ...


class TaskFuture(Future[Result]):
    """A `concurrent.futures.Future` whose task can also be stopped while it runs."""

    _done_callbacks: list[Callable[[Future[Result]], object]]

    def __init__(
        self, owner: Owner, resources: Resources, on_done: Callable[["TaskFuture[Result]"], None] | None = None
    ) -> None:
        super().__init__()
        self._owner, self._resources, self._on_done = owner, resources, on_done
        self._work: Work | None = None
        self._depth = 0
        self._withdrawn = False

    def cancel(self) -> bool:
        return self._cancel(running=False)

    def abort(self) -> bool:
        """Cancel the task, and kill it if it is running. False if it has already finished."""
        return self._cancel(running=True)

    def _withdraw(self) -> None:
        """Cancel the call, now or when its batch hands it back, unless it has really begun."""
        self._withdrawn = True
        self.cancel()

    def _cancel(self, running: bool, recall: bool = True) -> bool:
        with self._condition:
            was, work = self._state, self._work
            if was != PENDING and not (running and was == RUNNING):
                return self.cancelled()
            self._state = CANCELLED
            self._condition.notify_all()
            self.set_running_or_notify_cancel()  # or `wait` and `as_completed` would not hear of it
        if recall and work:
            self._owner.recall(self, [work], running=was == RUNNING)
        self._invoke_callbacks()
        return True

    def _invoke_callbacks(self) -> None:
        self._work = None
        if self._on_done:
            self._on_done(self)
        if self._done_callbacks:
            self._owner.run_callbacks(super()._invoke_callbacks)  # type: ignore[misc]
        self._owner.settled(self)

    def _begin(self, work: Work) -> bool:
        with self._condition:
            if self._state == PENDING:
                self._state = RUNNING
            return self._state == RUNNING

    def _postpone(self, work: Work) -> bool:
        with self._condition:
            if self._state == RUNNING:
                self._state, self._resources = PENDING, work.task
        return self._state == PENDING and not (self._withdrawn and self._cancel(running=False, recall=False))

    def _deliver(self, work: Work, values: list[Any]) -> None:
        if self._claim():
            self.set_result(values[0])

    def _fail(self, work: Work, error: BaseException) -> None:
        self._abandon(error)

    def _abandon(self, error: BaseException | None) -> None:
        if error is None:
            self._cancel(running=True, recall=False)
        elif self._claim():
            self.set_exception(error)

    def _claim(self) -> bool:
        """Shut out a cancellation from another thread, for the moment until the outcome is set."""
        with self._condition:
            if self._state not in (PENDING, RUNNING):
                return False
            self._state = _SETTLING
            return True

    def running(self) -> bool:
        return self._state in (RUNNING, _SETTLING)

    def __repr__(self) -> str:
        return f"<Future at {id(self):#x} running>" if self._state == _SETTLING else super().__repr__()


_SETTLING = "SETTLING"
