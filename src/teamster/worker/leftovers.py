"""Finds the threads and processes that tasks have left running."""

import os
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType

import psutil

from teamster.values.project import is_installed
from teamster.values.variables import SLOT_VARIABLE

_JOB_VARIABLE = re.compile(r"(SLURM_|PBS_|LSB_)?JOB_?ID|_CONDOR_JOB_AD")
_HELPER_COMMAND = re.compile(r"multiprocessing\.(resource_tracker|forkserver)|loky\.backend")


class SlotDescendants:
    """Finds all that one slot has started, also after the slot has ended. Owns the list of unrelated processes."""

    def __init__(self, pid: int, environment: Mapping[str, str]) -> None:
        self._pid = pid
        self._marks = _marks_in(environment)
        self._unrelated: set[int] = set()

    def find(self) -> list[psutil.Process]:
        present = set(psutil.pids())
        self._unrelated &= present
        found = []
        for pid in present - self._unrelated - {self._pid}:
            try:
                os.kill(pid, 0)  # the quickest way to rule out other users' processes
                process = psutil.Process(pid)
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                if self._pid in (os.getpgid(pid), process.ppid()):
                    found.append(process)
                elif environment := process.environ():  # it is empty for a moment while a program starts
                    if _marks_in(environment) == self._marks:
                        found.append(process)
                    else:
                        self._unrelated.add(pid)
            except (psutil.Error, OSError):
                self._unrelated.add(pid)
        return found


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
