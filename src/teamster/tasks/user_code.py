"""The threads that run users' code on the driver, so that the scheduler's thread never does."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

STUCK_AFTER = 0.25
"""If one result takes longer than this to unpickle, those behind it get another thread."""

_logger = logging.getLogger("concurrent.futures")
_role = threading.local()


def mark_scheduler_thread() -> None:
    _role.name = "scheduler"


def _current_role() -> str | None:
    return getattr(_role, "name", None)


class ResultThreads:
    """Owns the threads that unpickle and free results. There is one, and more only while that one is stuck.

    Any thread may use it. An error that a job raises is a fault of ours, and goes to `on_error`.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._jobs_begun = 0
        self._jobs_begun_at_last_check = -1
        self._is_running = False

    def start(self) -> None:
        self._is_running = True
        self._start_thread(is_extra=False)

    def close(self) -> None:
        self._is_running = False
        self._jobs.put(None)

    def run(self, job: Callable[[], object]) -> None:
        if self._is_running:
            self._jobs.put(job)
        else:
            job()

    def relieve(self) -> None:
        """To be called every `STUCK_AFTER` seconds. Adds a thread if jobs wait and none has begun meanwhile."""
        if self._jobs.empty():
            self._jobs_begun_at_last_check = -1
        elif self._jobs_begun == self._jobs_begun_at_last_check:
            self._start_thread(is_extra=True)
        else:
            self._jobs_begun_at_last_check = self._jobs_begun

    def _start_thread(self, is_extra: bool) -> None:
        threading.Thread(target=self._work, args=(is_extra,), name="teamster-results", daemon=True).start()

    def _work(self, is_extra: bool) -> None:
        _role.name = "results"
        with suppress(queue.Empty):
            while job := self._jobs.get(block=not is_extra):
                self._jobs_begun += 1
                try:
                    job()
                except BaseException as error:
                    self._on_error(error)
                del job  # or its result would live until the next job comes
            self._jobs.put(None)  # for the other threads


class FreedElsewhere:
    """Holds a user's object. If the scheduler's thread frees this, the object's `__del__` still runs in another."""

    __slots__ = ("_held", "_threads")

    def __init__(self, value: object, threads: ResultThreads) -> None:
        self._held = [value]
        self._threads = threads

    def __del__(self) -> None:
        if _current_role() == "scheduler":
            self._threads.run(self._held.clear)


class CallbackThread:
    """Owns the thread that runs futures' callbacks, in order. A callback may block, or wait for another task."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "teamster-callbacks", setattr, (_role, "name", "callbacks"))

    def run(self, callbacks: list[Callable[[Any], object]], future: object) -> None:
        """Call and remove each of them. If the user's own thread has ended the future, they run in that thread."""
        if _current_role() in ("scheduler", "results"):
            with suppress(RuntimeError):  # the interpreter is exiting
                self._pool.submit(_call_each, callbacks, future, BaseException)
                return
        _call_each(callbacks, future, Exception)

    def wait(self) -> None:
        """Until those that are due have run."""
        if _current_role() != "callbacks":
            with suppress(RuntimeError):
                self._pool.submit(int).result()

    def close(self) -> None:
        self._pool.shutdown(wait=False)


def _call_each(callbacks: list[Callable[[Any], object]], future: object, logged: type[BaseException]) -> None:
    while callbacks:
        try:
            callbacks.pop(0)(future)
        except logged:
            _logger.exception("exception calling callback for %r", future)
