"""The thread in which the scheduler runs, and the way in from other threads."""

import asyncio
import concurrent.futures
import errno
import logging
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from teamster.model.errors import TeamsterError
from teamster.tasks import user_code

if TYPE_CHECKING:
    from teamster.scheduler.scheduler import Scheduler

Result = TypeVar("Result")
POSTS_PER_TURN = 20_000
STREAM = 8
"""While so many posts come at once, they are gathered for a moment. Waking the loop for each few would cost more than
they do, since the two threads must then keep handing each other the interpreter."""
GATHERING_PER_POST, LONGEST_GATHERING = 20e-6, 0.02
_OUR_LOOP_CODE = ("teamster.scheduler.", "teamster.tasks.", "teamster.fleet.", "teamster.engine.")


class SchedulerLoop:
    """Owns the event loop, its thread, and the commands on their way to it. Any thread may use it.

    No error on the loop is silent: it stops the loop, and becomes the result of `stopped`.
    """

    def __init__(self) -> None:
        self.stopped: Future[BaseException | None] = Future()
        """Done once the loop is to stop, with the error that is the reason, if any."""
        self._loop: asyncio.AbstractEventLoop
        self._scheduler: Future[Scheduler] = Future()
        self._posts: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._wake_up_is_due = self._is_stopping = False
        self._has_ended = threading.Event()

    def start(self, main: Callable[[], Awaitable[None]]) -> None:
        """Run `main`, which is to close everything and return once `stopped` is done."""
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._on_loop_error)
        threading.Thread(target=self._run, args=(main,), name="teamster-driver", daemon=True).start()

    def open(self, scheduler: "Scheduler") -> None:
        """On the loop: from now on, commands go to this scheduler. Those that came earlier have waited."""
        self._scheduler.set_result(scheduler)
        self._take_posts()

    @property
    def is_open(self) -> bool:
        return self._scheduler.done()

    def stop(self, error: BaseException | None) -> None:
        self._is_stopping = True  # quicker to ask than `stopped`
        with suppress(concurrent.futures.InvalidStateError):
            self.stopped.set_result(error)

    def fail(self, error: BaseException) -> None:
        """Stop because of an error, which every waiting call then raises."""
        if not isinstance(error, TeamsterError):
            cause = error
            problem = traceback.format_exception_only(cause)[0].strip()
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                problem = (
                    f"it cannot write {cause.filename or 'to its run folder'}: {cause.strerror}. What was stored is "
                    "safe. Make room (see `teamster clean`), or set `directory` to a folder on another disk"
                )
            error = TeamsterError(f"the cluster's driver failed: {problem}")
            error.__cause__ = cause
        self.stop(error)

    def wait_until_ended(self) -> None:
        self._has_ended.wait()

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call `function` on the loop, even before there is a scheduler."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)

    def post(self, command: Callable[..., object], *args: Any) -> None:
        """Call `command(scheduler, *args)` on the loop. Posts keep their order, and many share one wake-up."""
        self._posts.append((command, args))
        if not self._wake_up_is_due:
            try:
                self._wake_up_is_due = True
                self.call_soon(self._take_posts)
            except BaseException:  # Ctrl-C here must not leave every later post waiting for this wake-up
                self._wake_up_is_due = False
                raise

    def _take_posts(self) -> None:
        self._wake_up_is_due = is_stream = self.is_open and len(self._posts) >= STREAM
        if not self.is_open:
            return
        scheduler = self._scheduler.result()
        count = min(len(self._posts), POSTS_PER_TURN)
        for _ in range(count):
            command, args = self._posts.popleft()
            if not self._is_stopping:
                command(scheduler, *args)
        if len(self._posts) >= POSTS_PER_TURN:
            self._loop.call_soon(self._take_posts)
        elif is_stream:
            self._loop.call_later(min(count * GATHERING_PER_POST, LONGEST_GATHERING), self._take_posts)

    def wait_for(self, request: Callable[["Scheduler"], Awaitable[Result]]) -> Result:
        """Await `request(scheduler)` on the loop, and block until it has its result."""

        async def run() -> Result:
            self._take_posts()  # those that were made before it
            return await request(self._scheduler.result())

        self._wait_unless_stopped(self._scheduler)
        if not self.stopped.done():
            outcome = asyncio.run_coroutine_threadsafe(run(), self._loop)
            try:
                self._wait_unless_stopped(outcome)
                if outcome.done() and not outcome.cancelled():
                    return outcome.result()
            finally:
                with suppress(RuntimeError):
                    outcome.cancel()
        raise self.stopped.result() or RuntimeError("the cluster is closed")

    def _wait_unless_stopped(self, future: Future[Any]) -> None:
        concurrent.futures.wait([future, self.stopped], return_when=concurrent.futures.FIRST_COMPLETED)

    def _run(self, main: Callable[[], Awaitable[None]]) -> None:
        user_code.mark_scheduler_thread()
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                task = asyncio.ensure_future(main(), loop=runner.get_loop())
                while not task.done():
                    try:
                        self._loop.run_until_complete(task)
                    except BaseException as error:  # asyncio lets a SystemExit from any callback end the loop
                        self.fail(error)
                task.result()  # too late for the calls, so it is printed as any thread's error is
        finally:
            self._has_ended.set()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A fault in our code ends the run, which would otherwise hang. Dask goes on after its own."""
        error = context.get("exception")
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        if error and any(module.startswith(_OUR_LOOP_CODE) for module in modules):
            self.fail(error)
        else:  # this logger writes to the run's dask.log
            logging.getLogger("distributed").error("%s", context.get("message"), exc_info=error)
