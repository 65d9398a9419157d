"""Keeps what one task does to its slot's process from reaching the next task.

Module state stays, since that is what makes a slot quick. So do the effects of the initializer and of imports: they
happen once, and later tasks count on them.
"""

import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import _bootstrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from teamster.worker.process_state import ProcessState, flush_streams

if TYPE_CHECKING:
    import psutil

    from teamster.worker.leftovers import SlotDescendants

_ENDING_GRACE = 0.2
"""How long a thread or process that the task has just told to stop may take to end."""
_CHANGING_EVENTS = frozenset(
    {
        *("os.chdir", "os.putenv", "os.unsetenv", "resource.setrlimit", "sys.settrace", "sys.setprofile"),
        *(
            "subprocess.Popen",
            "os.system",
            "os.posix_spawn",
            "_thread.start_new_thread",
            "_thread.start_joinable_thread",
        ),
    }
)


class Isolation:
    """Owns the state that tasks start from: settings, and the threads and processes that may stay.

    Runs in a slot's main thread.
    """

    def __init__(self) -> None:
        self._state = ProcessState()
        self._main_thread = threading.get_ident()
        self._kept_threads = {self._main_thread}
        self._kept_processes: set[psutil.Process] = set()
        self._environment = dict(os.environ)
        self._descendants: SlotDescendants | None = None
        self._processes: list[psutil.Process] = []
        self._process_activity = _process_activity()
        self._is_keeping = False

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What happens inside stays for later tasks."""
        if self._is_keeping or threading.get_ident() != self._main_thread:
            yield
            return
        self._is_keeping = True
        settings, threads, processes = self._state.read(), set(_stacks()), set(self._running_processes())
        try:
            yield
        finally:
            self._state.keep_changes_since(settings)
            self._kept_threads |= _stacks().keys() - threads
            self._kept_processes |= set(self._running_processes()) - processes
            self._is_keeping = False

    def keep_effects_of_imports(self) -> None:
        """Python tells of no import's end, so wrap the function through which all first imports pass."""
        find_and_load = vars(_bootstrap)["_find_and_load"]

        def import_and_keep_changes(name: str, *arguments: Any) -> Any:
            if self._is_keeping or name in sys.modules:
                return find_and_load(name, *arguments)
            with self.keeping_changes():
                return find_and_load(name, *arguments)

        # Tracebacks and warnings skip the frames of the import system, which they know by this file name.
        code = import_and_keep_changes.__code__
        import_and_keep_changes.__code__ = code.replace(co_filename="<frozen importlib._bootstrap>")
        vars(_bootstrap)["_find_and_load"] = import_and_keep_changes

    def settings_changed(self) -> bool:
        return self._state.has_changed()

    def restore_settings(self) -> str | None:
        """Returns what the task did that cannot be undone, if anything."""
        failed = self._state.restore()
        return f"changed {failed[0]}" if failed else None

    def left_running(self) -> str | None:
        """Describes a thread or process that the task has left behind, if there is one."""
        if not self._leftover():
            return None
        deadline = time.monotonic() + _ENDING_GRACE
        while (leftover := self._leftover()) and time.monotonic() < deadline:
            time.sleep(0.005)
        return leftover

    def _leftover(self) -> str | None:
        stacks = _stacks()
        self._kept_threads.intersection_update(stacks)  # a new thread may get the id of one that ended
        threads = stacks.keys() - self._kept_threads
        processes = [process for process in self._running_processes() if process not in self._kept_processes]
        if not threads and not processes:
            return None
        from teamster.worker import leftovers

        if any(leftovers.runs_users_code(stacks[thread]) for thread in threads):
            return "left a thread running"
        for process in processes:
            if leftovers.is_library_helper(process):
                self._kept_processes.add(process)
            elif leftovers.is_alive(process) and not leftovers.descends_from(process, self._kept_processes):
                return f"left the process {process.pid} running"
        return None

    def _running_processes(self) -> "list[psutil.Process]":
        """Looks through the machine's processes, but only if this one may have started any since the last look."""
        activity = _process_activity()
        if activity != self._process_activity:
            self._process_activity = activity
            if self._descendants is None:
                from teamster.worker.leftovers import SlotDescendants  # most slots never need psutil

                self._descendants = SlotDescendants(os.getpid(), self._environment)
            self._processes = self._descendants.find()
        return self._processes


def _stacks() -> dict[int, Any]:
    """The current frame of each thread. This thread's is left out, since it would make a reference cycle."""
    return sys._current_frames() | {threading.get_ident(): None}


def _process_activity() -> object:
    """A value that changes whenever this process may have started another."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):  # it has no children, or this is macOS before Python 3.13
        return ended
    with suppress(OSError):
        return ended, Path("/proc/loadavg").read_bytes().split()[-1]  # the id of the machine's newest process
    return time.monotonic()


def notify_of_changes(notify: Callable[[], None]) -> None:
    """From now on, call `notify` when Python reports a change that may outlast a task. It reports no signals."""

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if event in _CHANGING_EVENTS:
            notify()

    sys.addaudithook(hook)


def call_ending_forks(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `function`, and return or raise only in this process, not in a child that it has forked."""
    pid = os.getpid()
    try:
        value = function(*args, **kwargs)
    except BaseException as error:
        if os.getpid() != pid:
            end_forked_child(error)
        raise
    if os.getpid() != pid:
        end_forked_child(None)
    return value


def end_forked_child(error: BaseException | None) -> NoReturn:
    """Exit from a child that a task forked, with the status that the interpreter would give.

    A child that returned or raised from the task would otherwise go on to store a result, and run the next tasks.
    """
    status = 0 if error is None else 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
            status = int(error.code or 0)
        elif error is not None:
            traceback.print_exception(error)
        flush_streams()
    finally:
        os._exit(status)
