"""The settings of a process that one task can change for the next, and how to put them back."""

import _signal  # type: ignore[import-not-found]
import gc
import locale
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

_SIGNALS = [int(number) for number in signal.valid_signals() if number < 32]
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_ENVIRON = os.environ
_STREAMS = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")


class ProcessSetting(NamedTuple):
    name: str
    """How the slot's log calls it."""
    read: Callable[[], Any]
    """Returns a copy. It is called after most tasks, so it must be quick."""
    write: Callable[[Any], object] | None
    """None if a change cannot be undone."""


class ProcessState:
    """Owns the values that each task should start with. Used in a slot's main thread."""

    def __init__(self) -> None:
        tempfile.gettempdir()  # it fills `tempfile.tempdir`, which would otherwise look like a task's change
        self._descriptors = _StandardDescriptors()
        self._settings = _settings(self._descriptors)
        self._readers = [setting.read for setting in self._settings]
        self._wanted = self.read()
        self._descriptors.keep_copies()

    def read(self) -> list[Any]:
        return [read() for read in self._readers]

    def keep_changes_since(self, before: list[Any]) -> None:
        """Let later tasks start with what has changed since `before` was read. Older changes are still undone."""
        after = self.read()
        if after != before:
            self._wanted = list(map(_with_change, self._wanted, before, after))
            self._descriptors.keep_copies()

    def has_changed(self) -> bool:
        return self.read() != self._wanted

    def restore(self) -> list[str]:
        """Undo all changes. Returns the names of the settings for which that failed."""
        flush_streams()
        for setting, wanted in zip(self._settings, self._wanted, strict=True):
            if setting.write and setting.read() != wanted:
                with suppress(OSError, ValueError, TypeError, locale.Error):
                    setting.write(wanted)
        pairs = zip(self._settings, self._wanted, strict=True)
        return [setting.name for setting, wanted in pairs if setting.read() != wanted]


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105 (`suppress` is several times slower, and this follows every task)
            stream.flush()  # type: ignore[union-attr]
        except Exception:  # a task may have closed it, or put anything in its place
            pass


def _with_change(wanted: Any, before: Any, after: Any) -> Any:
    """`wanted`, with the difference between `before` and `after`. Dicts and lists change entry by entry."""
    if before == after:
        return wanted
    if wanted == before:
        return after
    if all(isinstance(value, dict) for value in (wanted, before, after)):
        kept = {key: value for key, value in wanted.items() if key in after or key not in before}
        return kept | {key: value for key, value in after.items() if key not in before or before[key] != value}
    if isinstance(after, list):
        kept_items = [item for item in after if item in wanted or item not in before]
        return kept_items + [item for item in wanted if item not in before and item not in after]
    return after


def _settings(descriptors: "_StandardDescriptors") -> list[ProcessSetting]:
    """In the order of restoring: timers stop before their handlers go, and limits rise before files are opened."""
    settings = [
        ProcessSetting("the trace function", sys.gettrace, sys.settrace),
        ProcessSetting("the profile function", sys.getprofile, sys.setprofile),
        ProcessSetting("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit),
        ProcessSetting("a timer", _read_timers, _write_timers),
        ProcessSetting("the signal mask", partial(_signal.pthread_sigmask, signal.SIG_BLOCK, ()), _write_mask),
        ProcessSetting("a signal handler", _read_handlers, _write_handlers),
        ProcessSetting("a resource limit", _read_limits, _write_limits),
        ProcessSetting("a standard file descriptor", descriptors.read, descriptors.write),
        ProcessSetting("a standard stream", _read_streams, _write_streams),
        ProcessSetting("a standard stream, which is now closed", _closed_streams, None),
        ProcessSetting("the environment", _read_environment, _write_environment),
        ProcessSetting("the umask", _read_umask, os.umask),
        ProcessSetting("the priority", partial(os.getpriority, os.PRIO_PROCESS, 0), None),
        ProcessSetting(
            "the locale", partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)
        ),
        ProcessSetting("the timeout of sockets", socket.getdefaulttimeout, socket.setdefaulttimeout),
        ProcessSetting("garbage collection", gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()),
        ProcessSetting("the trace function of threads", threading.gettrace, threading.settrace),
        ProcessSetting("the profile function of threads", threading.getprofile, threading.setprofile),
        ProcessSetting("the warning filters", lambda: list(warnings.filters), _write_filters),
        ProcessSetting("the root logger's handlers", lambda: list(logging.root.handlers), _write_log_handlers),
        ProcessSetting("the root logger's level", lambda: logging.root.level, logging.root.setLevel),
        ProcessSetting("the start method of multiprocessing", _read_start_method, _write_start_method),
        ProcessSetting("the precision of decimals", _read_decimal_context, _write_decimal_context),
        ProcessSetting("sys.path", lambda: list(sys.path), lambda path: setattr(sys, "path", list(path))),
        ProcessSetting("sys.argv", lambda: list(sys.argv), lambda argv: setattr(sys, "argv", list(argv))),
        ProcessSetting("tempfile.tempdir", lambda: tempfile.tempdir, partial(setattr, tempfile, "tempdir")),
    ]
    if hasattr(os, "sched_getaffinity"):
        settings.append(
            ProcessSetting("the CPU affinity", partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0))
        )
    return settings


def _read_timers() -> dict[int, float]:
    """The interval of each running timer. The time left is no setting, since it changes by itself."""
    intervals = {}
    for timer in _TIMERS:
        left, interval = signal.getitimer(timer)
        if left:
            intervals[timer] = interval
    return intervals


def _write_timers(intervals: dict[int, float]) -> None:
    running = _read_timers()
    for timer in _TIMERS:
        if running.get(timer) != intervals.get(timer):
            signal.setitimer(timer, intervals.get(timer, 0), intervals.get(timer, 0))


def _write_mask(blocked: set[int]) -> None:
    # A signal that the task kept waiting would arrive now. SIGTERM is the supervisor's, and must arrive.
    for number in signal.sigpending() - blocked - {signal.SIGTERM}:
        signal.sigwait([number])
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _read_handlers() -> dict[int, object]:
    # `signal.getsignal` converts to enums, which takes thirty times as long.
    return dict(zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True))


def _write_handlers(handlers: dict[int, object]) -> None:
    for number, handler in _read_handlers().items():
        if handler != handlers[number]:
            _signal.signal(number, handlers[number])


def _read_limits() -> dict[int, tuple[int, int]]:
    return dict(zip(_LIMITS, map(resource.getrlimit, _LIMITS), strict=True))


def _write_limits(limits: dict[int, tuple[int, int]]) -> None:
    for kind, limit in _read_limits().items():
        if limit != limits[kind]:
            resource.setrlimit(kind, limits[kind])


def _read_streams() -> dict[str, object]:
    return {name: getattr(sys, name, None) for name in _STREAMS}


def _write_streams(streams: dict[str, object]) -> None:
    for name, stream in streams.items():
        setattr(sys, name, stream)


def _closed_streams() -> bool:
    """Loggers and libraries hold on to the old object, so opening a new one would not repair the slot."""
    try:
        return any(stream.closed for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__) if stream)
    except (ValueError, AttributeError):  # detached from its buffer, or replaced
        return True


def _read_environment() -> dict[bytes, bytes] | None:
    """None if a task has assigned something else to `os.environ`."""
    # Copying through the public interface decodes every variable, which takes a hundred times as long.
    return vars(_ENVIRON)["_data"].copy() if os.environ is _ENVIRON else None


def _write_environment(variables: dict[bytes, bytes]) -> None:
    os.environ = _ENVIRON  # noqa: B003
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables)
    time.tzset()


def _read_umask() -> int:
    # It can only be read by setting it. For that instant, another thread's new files are private rather than open.
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def _write_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # which also makes Python forget the warnings that it has shown
    warnings.filters = list(filters)


def _write_log_handlers(handlers: list[logging.Handler]) -> None:
    """Otherwise the next task's `basicConfig` would do nothing, and its lines would go to this task's file."""
    logging.root.handlers = list(handlers)


def _read_start_method() -> str | None:
    # Another thread may be halfway through importing the module.
    get_start_method = getattr(sys.modules.get("multiprocessing"), "get_start_method", None)
    return get_start_method(allow_none=True) if get_start_method else None


def _write_start_method(method: str | None) -> None:
    """Otherwise the next task's `set_start_method` would raise."""
    sys.modules["multiprocessing"].set_start_method(method, force=True)


def _read_decimal_context() -> tuple[int, str]:
    """Its precision and rounding. Until the module is imported, they are the defaults."""
    get_context = getattr(sys.modules.get("decimal"), "getcontext", None)
    return ((context := get_context()).prec, context.rounding) if get_context else (28, "ROUND_HALF_EVEN")


def _write_decimal_context(settings: tuple[int, str]) -> None:
    context = sys.modules["decimal"].getcontext()
    context.prec, context.rounding = settings


class _StandardDescriptors:
    """Owns spare copies of descriptors 0 to 2, from which they are restored."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, tuple[int, int]], int] = {}

    def read(self) -> dict[int, tuple[int, int] | None]:
        """The device and inode behind each descriptor, or None if it is closed."""
        files: dict[int, tuple[int, int] | None] = {}
        for descriptor in (0, 1, 2):
            try:
                status = os.fstat(descriptor)
                files[descriptor] = status.st_dev, status.st_ino
            except OSError:
                files[descriptor] = None
        return files

    def keep_copies(self) -> None:
        for descriptor, file in self.read().items():
            if file and (descriptor, file) not in self._copies:
                self._copies[descriptor, file] = os.dup(descriptor)

    def write(self, files: dict[int, tuple[int, int] | None]) -> None:
        for descriptor, file in files.items():
            if file:
                os.dup2(self._copies[descriptor, file], descriptor)
