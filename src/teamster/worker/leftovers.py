"""Finds the threads and processes that tasks have left running."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FrameType

import psutil

from teamster.values.project import is_installed
from teamster.values.variables import SLOT_VARIABLE

_JOB_VARIABLE = re.compile(r"(SLURM_|PBS_|LSB_)?JOB_?ID|_CONDOR_JOB_AD")
_HELPER_COMMAND = re.compile(r"multiprocessing\.(resource_tracker|forkserver)|loky\.backend")
_RECENT = 0.1
"""Process ids are given out in rising order, and cannot come full circle in so many seconds."""
_SHORT_LIFE = 1.0
"""Within so many seconds, a process id that is in use is taken to belong to the same process."""
_FEW_IDS = 100
_LONGEST_START = 0.05


class SlotDescendants:
    """Finds all that one slot has started, also after the slot has ended. Owns the list of unrelated processes."""

    def __init__(self, pid: int, environment: Mapping[str, str]) -> None:
        self._pid = pid
        self._marks = _marks_in(environment)
        self._unrelated: set[int] = set()
        self._differently_marked: set[int] = set()
        """Those of them whose variables show it. What is in their process groups is unrelated too."""
        self._none_up_to: tuple[int, float] | None = None
        """If the last look found none: the id of the machine's newest process then, and the time."""
        self._older: tuple[list[int], float] = [], 0.0

    def note_start(self) -> None:
        """Call this before the slot's first task. If it ends soon, the processes of now need not be examined."""
        self._older = psutil.pids(), time.monotonic()

    def find(self) -> list[psutil.Process]:
        """After a short command, it is enough to look at the few processes that are new since the last time."""
        now, newest, before = time.monotonic(), _newest_process_id(), self._none_up_to
        if before and now - before[1] < _RECENT and 0 < newest - before[0] <= _FEW_IDS:
            new = range(before[0] + 1, newest + 1)
            self._unrelated.difference_update(new)
            self._differently_marked.difference_update(new)
            self._none_up_to = newest, now
            if not self._find_among(filter(self._may_be_related, new)):
                return []
        present = set(psutil.pids())
        self._unrelated &= present
        self._differently_marked &= present
        self._none_up_to = newest, now
        older = self._older[0] if now - self._older[1] < _SHORT_LIFE else ()
        return self._find_among(present.difference(self._unrelated, older, [self._pid]))

    def _may_be_related(self, pid: int) -> bool:
        try:
            return os.getpgid(pid) not in self._differently_marked
        except OSError as error:
            return not isinstance(error, ProcessLookupError)

    def _find_among(self, pids: Iterable[int]) -> list[psutil.Process]:
        found = []
        for pid in pids:
            try:
                os.kill(pid, 0)  # the quickest way to rule out other users' processes
                process, group = psutil.Process(pid), os.getpgid(pid)
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                if self._pid in (group, process.ppid()):
                    found.append(process)
                elif group == 0:  # a thread of the kernel
                    self._unrelated.add(pid)
                elif (environment := _environment_of(process)) is None:
                    self._none_up_to = None
                elif _marks_in(environment) == self._marks:
                    found.append(process)
                else:
                    self._unrelated.add(pid)
                    if environment:
                        self._differently_marked.add(pid)
            except (psutil.Error, OSError):
                self._unrelated.add(pid)
        if found:
            self._none_up_to = None
        return found


def _environment_of(process: psutil.Process) -> dict[str, str] | None:
    """It is empty for a moment while a program starts, and so is the command line. None if that takes too long."""
    deadline = time.monotonic() + _LONGEST_START
    while not (environment := process.environ()) and time.monotonic() < deadline:
        has_started = bool(process.cmdline())
        time.sleep(0.0005)
        if has_started:
            return process.environ()
    return environment or None


def _newest_process_id() -> int:
    """0 where the system does not tell."""
    try:
        with open("/proc/loadavg", "rb", buffering=0) as file:
            return int(file.read(200).split()[-1])
    except (OSError, ValueError, IndexError):
        return 0


def _marks_in(environment: Mapping[str, str]) -> dict[str, str]:
    """A batch job that a task submits inherits the slot's variable, and may run on this node. Its job id differs."""
    return {name: text for name, text in environment.items() if name == SLOT_VARIABLE or _JOB_VARIABLE.fullmatch(name)}


def is_library_helper(process: psutil.Process) -> bool:
    """Whether it belongs to a process pool that a library keeps for its next use, as joblib does."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            if child.pid == process.pid:
                return "PoolWorker" in child.name or "LokyProcess" in child.name
    with suppress(psutil.Error):
        return bool(_HELPER_COMMAND.search(" ".join(process.cmdline())))
    return True  # it has ended meanwhile


def runs_users_code(frame: FrameType | None) -> bool:
    """Whether the thread with this stack does a task's work. One that only runs a library's code is a service."""
    files = set()
    while frame:
        files.add(frame.f_code.co_filename)
        frame = frame.f_back
    if files == {threading.__file__}:  # a timer, or a thread whose target is a built-in function
        return True
    return not all(is_installed(file) or file.startswith("<frozen") for file in files)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descends_from(process: psutil.Process, ancestors: set[psutil.Process]) -> bool:
    with suppress(psutil.Error):
        return not ancestors.isdisjoint(process.parents())
    return False
