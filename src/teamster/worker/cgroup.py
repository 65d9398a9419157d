"""What the kernel says of this job's memory."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


class ControlGroup:
    """This process's memory cgroup, of either version. Without one, it reports no limit and no kills."""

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
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min((limit for limit in limits if 0 < limit < total), default=None)

    def kills(self) -> int:
        """How many processes the kernel has killed here because memory ran out."""
        names = ("memory.events", "memory.oom_control")
        return _number_after("oom_kill ", [folder / name for folder in self._folders for name in names])


def _number_after(label: str, files: Iterable[Path]) -> int:
    for file in files:
        with suppress(OSError, ValueError):
            for line in file.read_text().splitlines():
                if line.startswith(label):
                    return int(line.removeprefix(label).split()[0])
    return 0
