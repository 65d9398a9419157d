"""Measuring memory, and choosing whom to stop when a job runs short."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from teamster.model.units import MIB

Holder = TypeVar("Holder")
# Strangers are read again after so many seconds, since a process id can pass to one of our own.
STRANGER_SPAN = 30.0


def is_near(used: int, limit: int) -> bool:
    return used > limit - max(limit // 25, 16 * MIB)


def furthest_over(usage: Mapping[Holder, tuple[int, int]]) -> Holder | None:
    """Of holders with (used, reserved), the one that exceeds its reservation by most, if any does."""
    excess = {holder: used - reserved for holder, (used, reserved) in usage.items() if used > reserved}
    return max(excess, key=excess.__getitem__, default=None)


class ProcessTree:
    """A process and its descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._members: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._members = [psutil.Process(pid)]

    def find_children(self) -> None:
        """This reads every process of the machine. To look often, use a `ProcessScanner`."""
        with suppress(psutil.Error, IndexError):
            self.set_children(self._members[0].children(recursive=True))

    def set_children(self, children: list[psutil.Process]) -> None:
        if self._members:
            self._members[1:] = children

    def signal_children(self, number: int) -> bool:
        """Those that `find_children` found. False if none of them lives."""
        any_lives = False
        for child in self._members[1:]:
            with suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    child.send_signal(number)
                    any_lives = True
        return any_lives

    def memory(self, exact: bool = False) -> int:
        """Bytes that the kernel cannot reclaim. The quick figure counts twice what forked children share."""
        total = 0
        for member in self._members:
            with suppress(psutil.Error):
                info = member.memory_info()
                private = info.rss - getattr(info, "shared", 0)
                if exact and len(self._members) > 1:
                    private = min(private, getattr(member.memory_full_info(), "pss", private))
                total += private
        return total

    def forget_peak(self) -> None:
        with suppress(OSError):
            Path(f"/proc/{self.pid}/clear_refs").write_bytes(b"5")

    def peak(self) -> int:
        """The first process's highest resident size since `forget_peak`, where the kernel keeps it."""
        return _number_after("VmHWM:", [Path(f"/proc/{self.pid}/status")]) * 1024

    def offer_to_kernel(self, first: bool) -> None:
        """If the kernel must kill, it should take a slot rather than the supervisor, and this one if `first`."""
        with suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_bytes(b"1000" if first else b"500")


class ProcessScanner:
    """Finds the children of this process's families, without reading a large node's other processes each time."""

    def __init__(self) -> None:
        self._strangers: set[int] = set()
        self._forget_at = 0.0

    def take(self, families: Iterable[ProcessTree]) -> None:
        if time.monotonic() >= self._forget_at:
            self._strangers, self._forget_at = set(), time.monotonic() + STRANGER_SPAN
        present = set(psutil.pids())
        children = defaultdict(list)
        for pid in present - self._strangers - {os.getpid()}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)

        def descendants(pid: int) -> list[psutil.Process]:
            found = list(children[pid])
            for process in found:
                found += children[process.pid]
            return found

        self._strangers = present - {process.pid for process in descendants(os.getpid())}
        for family in families:
            if family.pid not in self._strangers:
                family.set_children(descendants(family.pid))


class ControlGroup:
    """This process's memory cgroup, of either version. Without one, it knows nothing."""

    def __init__(self) -> None:
        self._folders: list[Path] = []
        with suppress(OSError):
            for line in Path("/proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if "memory" in controllers.split(",") or not controllers:
                    self._folders.append(Path("/sys/fs/cgroup", controllers, path.lstrip("/")))

    def limit(self) -> int | None:
        files = [
            above / name
            for folder in self._folders
            for above in (folder, *folder.parents)
            for name in ("memory.max", "memory.limit_in_bytes")
        ]
        limits = [_number_after("", [file]) for file in files]
        return min((limit for limit in limits if 0 < limit < psutil.virtual_memory().total), default=None)

    def kills(self) -> int:
        """How many processes the kernel has killed here for want of memory."""
        names = ("memory.events", "memory.oom_control")
        return _number_after("oom_kill ", [folder / name for folder in self._folders for name in names])


def _number_after(label: str, files: Iterable[Path]) -> int:
    for file in files:
        with suppress(OSError, ValueError):
            for line in file.read_text().splitlines():
                if line.startswith(label):
                    return int(line.removeprefix(label).split()[0])
    return 0
