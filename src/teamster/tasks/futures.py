"""The future of one call."""

import _thread
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED, FINISHED, PENDING, RUNNING
from typing import Any, Protocol, TypeVar

from teamster.model.resources import Resources
from teamster.scheduler.chunks import ResultHandler, TaskChunk

Result = TypeVar("Result")


class Owner(Protocol):
    """What a sink needs of its driver."""

    def settled(self, sink: ResultHandler) -> None: ...
    def recall(self, sink: ResultHandler, works: list[TaskChunk], running: bool = False) -> None: ...
    def run_callbacks(self, callbacks: Callable[[], None]) -> None: ...


class _LazyCondition(_thread.RLock):  # type: ignore[misc]
    """A lock that becomes a condition only if someone waits. Real ones would double what a future costs."""

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._real = self._real or threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real:
            self._real.notify_all()


class TaskFuture(Future[Result]):
    """A `concurrent.futures.Future` whose task can also be stopped while it runs."""

    _done_callbacks: list[Callable[[Future[Result]], object]]
    _followers: list[Callable[[Future[Result]], object]] | None = None

    def __init__(self, owner: Owner, resources: Resources, on_done: Callable[[Any], None] | None = None) -> None:
        self._condition = _LazyCondition()  # type: ignore[assignment]
        self._state, self._result, self._exception = PENDING, None, None
        self._waiters, self._done_callbacks = [], []
        self._owner, self._resources, self._on_done = owner, resources, on_done
        self._work: TaskChunk | None = None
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

    def _follow(self, follower: Callable[[Future[Result]], object]) -> None:
        """As `add_done_callback`, for quick ones of our own, which must not queue behind a user's that blocks."""
        with self._condition:
            if not self.done():
                self._followers = self._followers or []
                self._followers.append(follower)
                return
        follower(self)

    def _invoke_callbacks(self) -> None:
        self._work = None
        if self._followers:
            followers, self._followers = self._followers, None
            for follower in followers:
                follower(self)
        if self._on_done:
            self._on_done(self)
        if self._done_callbacks:
            self._owner.run_callbacks(super()._invoke_callbacks)  # type: ignore[misc]
        self._owner.settled(self)

    def _begin(self, work: TaskChunk) -> bool:
        with self._condition:
            if self._state == PENDING:
                self._state = RUNNING
            return self._state == RUNNING

    def _postpone(self, work: TaskChunk) -> bool:
        with self._condition:
            if self._state == RUNNING:
                self._state, self._resources = PENDING, work.task
        return self._state == PENDING and not (self._withdrawn and self._cancel(running=False, recall=False))

    def _deliver(self, work: TaskChunk, values: list[Any]) -> None:
        self._finish(values[0], None)

    def _fail(self, work: TaskChunk, error: BaseException) -> None:
        self._finish(None, error)

    def _abandon(self, error: BaseException | None) -> None:
        if error is None:
            self._cancel(running=True, recall=False)
        else:
            self._finish(None, error)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        """As `set_result` and `set_exception`, but another thread may have aborted the call a moment ago."""
        with self._condition:
            if self._state not in (PENDING, RUNNING):
                return
            self._state, self._result, self._exception = FINISHED, result, error
            for waiter in self._waiters:
                waiter.add_result(self) if error is None else waiter.add_exception(self)
            self._condition.notify_all()
        self._invoke_callbacks()


class TaskHandle(TaskFuture[Result]):
    """A task's future, with what other parts of Teamster may do to it."""

    @property
    def resources(self) -> Resources:
        """What its latest attempt asked for. This is the submitted object itself, unless a retry asked for more."""
        return self._resources

    def withdraw(self) -> None:
        """Cancel the task, now or when its batch hands it back, unless it has really begun."""
        self._withdraw()
