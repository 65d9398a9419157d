"""Measuring memory, and choosing which task to stop when a job runs short."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

import psutil

from teamster.model.units import MIB

Holder = TypeVar("Holder")
# Unrelated processes are read again after so many seconds, since one of our own may get the id of one that ended.
RESCAN_INTERVAL = 30.0
_PEAK = re.compile(rb"^VmHWM:\s*(\d+)", re.MULTILINE)


def nearly(limit: int) -> int:
    return limit - max(limit // 25, 16 * MIB)


def is_near(used: int, limit: int) -> bool:
    return used > nearly(limit)


def furthest_over(usage: Mapping[Holder, tuple[int, int]]) -> Holder | None:
    """Of holders with (used, reserved), the one that exceeds its reservation by most, if any does."""
    excess = {holder: used - reserved for holder, (used, reserved) in usage.items() if used > reserved}
    return max(excess, key=excess.__getitem__, default=None)


class ProcessTree:
    """A process and its descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._members: list[psutil.Process] = []
        self._is_first_to_be_killed: bool | None = None
        with suppress(psutil.Error):
            self._members = [psutil.Process(pid)]

    def set_children(self, children: list[psutil.Process]) -> None:
        if self._members:
            self._members[1:] = children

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

    def reset_peak(self) -> None:
        self._write("clear_refs", b"5")

    def peak(self) -> int:
        """The first process's highest resident size since `reset_peak`, where the kernel keeps it."""
        with suppress(OSError), open(f"/proc/{self.pid}/status", "rb", buffering=0) as status:
            if match := _PEAK.search(status.read()):
                return int(match[1]) * 1024
        return 0

    def set_oom_priority(self, first: bool) -> None:
        """If the kernel must kill, it should choose a slot rather than the supervisor, and this one if `first`."""
        if first is not self._is_first_to_be_killed:
            self._is_first_to_be_killed = first
            self._write("oom_score_adj", b"1000" if first else b"500")

    def _write(self, name: str, data: bytes) -> None:
        with suppress(OSError), open(f"/proc/{self.pid}/{name}", "wb", buffering=0) as file:
            file.write(data)


class ProcessScanner:
    """Finds the descendants of this process's slots, without reading a large node's other processes each time."""

    def __init__(self) -> None:
        self._unrelated: set[int] = set()
        self._rescan_at = 0.0

    def scan(self, trees: Iterable[ProcessTree]) -> None:
        if time.monotonic() >= self._rescan_at:
            self._unrelated, self._rescan_at = set(), time.monotonic() + RESCAN_INTERVAL
        present = set(psutil.pids())
        children = defaultdict(list)
        for pid in present - self._unrelated - {os.getpid()}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)

        def descendants(pid: int) -> list[psutil.Process]:
            found = list(children[pid])
            for process in found:
                found += children[process.pid]
            return found

        self._unrelated = present - {process.pid for process in descendants(os.getpid())}
        for tree in trees:
            if tree.pid not in self._unrelated:
                tree.set_children(descendants(tree.pid))
