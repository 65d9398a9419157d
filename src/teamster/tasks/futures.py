"""The future of one call."""

import _thread
import asyncio
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from msgspec.msgpack import Ext

from teamster.model.resources import Resources
from teamster.scheduler.chunks import LogRanges, ResultHandler, TaskChunk
from teamster.scheduler.held.results import HeldResult
from teamster.scheduler.unopened import Failure, Unopened, wrapped
from teamster.tasks.user_code import CallbackThread, FreedElsewhere, ResultThreads
from teamster.values.wire import Raised

Result = TypeVar("Result")
_RESULT_IS_LATE = (
    "the task has finished, but its large result has not arrived: its worker is silent, or the result was lost and is "
    "being computed again. Call result() again, or give it a longer timeout"
)


class Owner(Protocol):
    """What a future needs of its driver."""

    result_threads: ResultThreads
    callback_thread: CallbackThread

    def settled(self, handler: ResultHandler) -> None: ...
    def cancel(self, handler: ResultHandler, chunk: TaskChunk, kill: bool) -> None: ...
    def run_before_next_task(self, job: Callable[[], None]) -> None: ...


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
    """The `concurrent.futures.Future` of one task, which can also be stopped while it runs.

    It works with `concurrent.futures.wait` and `as_completed`, with `await`, and as an argument of another task.
    Callbacks run in one thread of their own, in order.

    Example:
        future = cluster.submit(simulate, 42)
        summary = cluster.submit(summarise, future)
        print(summary.result(timeout=600))
    """

    chunk: TaskChunk | None = None
    """Its call, until that has ended. The next two are then what is kept of it."""
    _job_id: str | None = None
    _outputs: LogRanges | None = None

    def cancel(self) -> bool:
        """Cancel the task unless it has started. Returns False if it has."""
        return self._cancel(kill=False)

    def abort(self) -> bool:
        """Cancel the task, and kill it if it is running. Returns False if it has already finished.

        Example:
            if not concurrent.futures.wait([future], timeout=60).done:
                future.abort()
        """
        return self._cancel(kill=True)

    @property
    def job_id(self) -> str | None:
        """The job of its latest attempt, as `tm.context().job_id` gives it there. None until it has one."""
        chunk = self.chunk
        return chunk.job_id if chunk else self._job_id

    def output(self) -> str:
        """What its latest attempt has written to standard output and standard error so far.

        Example:
            if future.exception():
                print(future.job_id, future.output())
        """
        chunk = self.chunk
        ranges = dict((chunk.outputs if chunk else self._outputs) or {})
        parts = []
        for (log, start), end in sorted(ranges.items()):
            with open(log, "rb") as file:
                file.seek(start)
                parts.append(file.read(None if end is None else end - start))
        return b"".join(parts).decode(errors="replace")

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()

    def _cancel(self, kill: bool) -> bool:
        return super().cancel()


class TaskHandle(TaskFuture[Result]):
    """A task's future, as the rest of Teamster sees it. It owns the task's state and outcome; any thread may use it.

    It is also the `ResultHandler` of its call, so that a call costs one object. `on_done` is called once, in the
    thread that ends the task.
    """

    _waiter_list: list[Any] | None = None
    _callback_list: list[Callable[[Future[Result]], object]] | None = None
    _followers: list[Callable[[Future[Result]], object]] | None = None
    _is_withdrawn = False
    depth = 0
    """How many tasks lead up to this one."""
    held: HeldResult | None = None
    """Set if its result is large, and has stayed on a worker."""

    def __init__(self, owner: Owner, resources: Resources, on_done: Callable[[Any], None] | None = None) -> None:
        self._condition = _LazyCondition()  # type: ignore[assignment]
        self._state, self._result, self._exception = PENDING, None, None
        self._owner = owner
        self.resources = resources
        """What its latest attempt asked for. This is the submitted object itself, unless a retry asked for more."""
        self.on_done = on_done
        self.chunk = None

    # The base class uses these two with the condition held. Most futures need neither, and the garbage collector would
    # have to look at each list.

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        if self._waiter_list is None:
            self._waiter_list = []
        return self._waiter_list

    @property
    def _done_callbacks(self) -> list[Callable[[Future[Result]], object]]:
        if self._callback_list is None:
            self._callback_list = []
        return self._callback_list

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a future cannot be saved, since its task ends with this program. "
            "For work that goes on and is collected later, use pipeline.run(detach=True) and tm.read"
        )

    @property
    def calls_wanted(self) -> int:
        return 0 if self.done() else 1

    def result(self, timeout: float | None = None) -> Result:
        if self._state == FINISHED and self._exception is None and self.held is None:  # the state is set last
            return self._result  # type: ignore[return-value]
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            value = Future.result(self, timeout)
            if (held := self.held) is None or type(value) is not HeldResult:
                return value
            if not held.wait(deadline):
                raise TimeoutError(_RESULT_IS_LATE)
            self._open_held(held)
            return Future.result(self)
        finally:
            del self  # as in the base class: its exception's traceback would otherwise hold it in a cycle

    def _open_held(self, held: HeldResult) -> None:
        with held.opening:
            if self._result is held:
                value = held.open()
                self._opened = FreedElsewhere(value, self._owner.result_threads)
                with self._condition:
                    self._result, self._exception = (None, value.error) if type(value) is Raised else (value, None)

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        if getattr(fn, "__module__", None) == "asyncio.futures":
            fn = partial(self._call_with_value_at_hand, fn)
        super().add_done_callback(fn)

    @staticmethod
    def _call_with_value_at_hand(fn: Callable[[Future[Any]], object], future: Any) -> None:
        """asyncio asks for the result on its event loop, which must not wait, and expects no error then."""
        future.when_opened(partial(fn, future))

    def when_opened(self, then: Callable[[], object]) -> None:
        """For a future that is done. `then` is called, perhaps in another thread, once `result` takes no time."""

        def open_and_go_on(held: HeldResult) -> None:
            self._open_held(held)
            with suppress(RuntimeError):  # its event loop has closed
                then()

        if (held := self.held) is None:
            then()
        else:
            held.when_fetched(partial(self._owner.result_threads.run, partial(open_and_go_on, held)))

    def belongs_to(self, owner: Owner) -> bool:
        return self._owner is owner

    def withdraw(self) -> None:
        """Cancel the task, now or when its batch hands it back, unless it has really begun."""
        self._is_withdrawn = True
        self.cancel()

    def follow(self, follower: Callable[[Future[Result]], object]) -> None:
        """As `add_done_callback`, for quick ones of our own, which must not wait behind a user's that blocks.

        On the scheduler's thread, a follower is called only if the result is an atom, or if there is none.
        """
        with self._condition:
            if not self.done():
                self._followers = self._followers or []
                self._followers.append(follower)
                return
        follower(self)

    # As a `ResultHandler`

    def begin(self, chunk: TaskChunk) -> bool:
        with self._condition:
            if self._state == PENDING:
                self._state = RUNNING
            return self._state == RUNNING

    def postpone(self, chunk: TaskChunk) -> bool:
        with self._condition:
            if self._state == RUNNING:
                self._state, self.resources = PENDING, chunk.own_resources
        if self._is_withdrawn:
            self._cancel(kill=False, tell_scheduler=False)
        return self._state == PENDING

    def deliver(self, chunk: TaskChunk, values: list[Any]) -> None:
        value = values[0]
        if type(value) is Ext or type(value) is Unopened:
            self._open_elsewhere(wrapped(value))
        else:
            if type(value) is HeldResult:
                self.held = value
            self._finish(value, None)

    def fail(self, chunk: TaskChunk, error: Failure) -> None:
        self.abandon(error)

    def abandon(self, error: Failure | None) -> None:
        if error is None:
            self._cancel(kill=True, tell_scheduler=False)
        elif isinstance(error, Unopened):
            self._open_elsewhere(error)
        else:
            self._finish(None, error)

    def _open_elsewhere(self, outcome: Unopened) -> None:
        job = partial(self._open, outcome)
        # A task that depends on this one is to go first, and a failure may be a reason to start nothing more.
        if self._followers or (outcome.is_failure and (chunk := self.chunk) and chunk.info.stops):
            self._owner.run_before_next_task(job)
        else:
            self._owner.result_threads.run(job)

    def _open(self, outcome: Unopened) -> None:
        if self.done():
            return
        value = outcome.open()
        self._opened = FreedElsewhere(value, self._owner.result_threads)
        if type(value) is Raised:
            self._finish(None, value.error)
        else:
            self._finish(value, None)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        """As `set_result` and `set_exception`, but another thread may have aborted the call a moment ago."""
        with self._condition:
            if self._state not in (PENDING, RUNNING):
                return
            self._result, self._exception, self._state = result, error, FINISHED
            for waiter in self._waiter_list or ():
                if error is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
            self._condition.notify_all()
        self._invoke_callbacks()

    def _cancel(self, kill: bool, tell_scheduler: bool = True) -> bool:
        with self._condition:
            was_running, chunk = self._state == RUNNING, self.chunk
            if self._state != PENDING and not (kill and was_running):
                return self.cancelled()
            self._state = CANCELLED
            self._condition.notify_all()
            self.set_running_or_notify_cancel()  # or `wait` and `as_completed` would not hear of it
        if tell_scheduler and chunk:
            self._owner.cancel(self, chunk, kill=was_running)
        self._invoke_callbacks()
        return True

    def _invoke_callbacks(self) -> None:
        if chunk := self.chunk:
            self._job_id, self._outputs = chunk.job_id, chunk.outputs
        self.chunk = None
        if self._followers:
            followers, self._followers = self._followers, None
            for follower in followers:
                follower(self)
        if self.on_done:
            self.on_done(self)
        if self._callback_list:
            self._owner.callback_thread.run(self._callback_list, self)
        self._owner.settled(self)
