"""Closes open clusters when the program ends, however it is asked to."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import thread  # noqa: F401 (its exit hook is then registered before ours, and runs after)
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_closers: list[Callable[[], None]] = []
before_unwinding: list[Callable[[], None]] = []
"""These are called when SIGTERM or SIGHUP arrives."""
_owner = os.getpid()
_deferred: list[int] | None = None


def register(close: Callable[[], None]) -> None:
    global _owner
    if _owner != os.getpid():
        _owner = os.getpid()
        _closers.clear()
    if close not in _closers:
        _closers.append(close)
    # SIGTERM and SIGHUP are to unwind the program as Ctrl-C does, unless it has plans of its own for them.
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _exit)


def unregister(close: Callable[[], None]) -> None:
    if close in _closers:
        _closers.remove(close)
    if not _closers and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) is _exit:
                signal.signal(number, signal.SIG_DFL)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A first Ctrl-C takes effect when the block ends, and a second one at once."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, usual)
        noted.append(frame)

    noted: list[FrameType | None] = []
    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if noted:
            usual(signal.SIGINT, noted[0])


@contextmanager
def terminations_deferred() -> Iterator[None]:
    """SIGTERM and SIGHUP take effect when the block ends. A dropped connection sends several."""
    global _deferred
    if threading.current_thread() is not threading.main_thread() or _deferred is not None:
        yield
        return
    noted: list[int] = []
    _deferred = noted
    try:
        yield
    finally:
        _deferred = None
    if noted:
        raise SystemExit(128 + noted[0])


def _exit(number: int, frame: FrameType | None) -> None:
    if os.getpid() != _owner:  # a forked child, such as one of a multiprocessing pool
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    if _deferred is None:
        for listener in before_unwinding:
            listener()
        raise SystemExit(128 + number)
    _deferred.append(number)


def uncaught_error() -> BaseException | None:
    """At the program's end: the exception that ended it, if one did. An interactive session outlives its errors."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _hide_late_terminations() -> None:
    """Once Python is exiting, the `SystemExit` of a signal still ends its waits, but would be printed as an error."""
    report, codes = sys.unraisablehook, [128 + number for number in _SIGNALS]

    def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
        error = unraisable.exc_value
        if not (isinstance(error, SystemExit) and error.code in codes):
            report(unraisable)

    sys.unraisablehook = report_others


def _close_all() -> None:
    if any(signal.getsignal(number) is _exit for number in _SIGNALS):
        _hide_late_terminations()
    with ExitStack() as stack:  # Ctrl-C while one closes does not leave the others open
        for close in _closers if os.getpid() == _owner else ():
            stack.callback(close)


# Unlike `atexit`, this runs while threads can still be started, which Dask and the batch commands need.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]  # noqa: SLF001, RUF100
