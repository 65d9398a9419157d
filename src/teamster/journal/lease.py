"""The one rule for whether the holder of a lease still lives. The store's lease and a run's both follow it.

A lease is an empty file whose name says who holds it, and which the holder touches as its heartbeat.
"""

import os
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from teamster.journal.processes import birth_of, process_table, still_runs

EXPIRY = 120.0
"""A holder whose process cannot be looked for is dead once it has not touched its lease for so many seconds."""


class Holder(NamedTuple):
    pid: int
    birth: int
    place: str
    """The host's name, then `+` and its process table. A container has the name of its host, and pids of its own.

    Release 0.1.0 wrote the name alone.
    """

    @classmethod
    def this_process(cls) -> Self:
        return cls(os.getpid(), birth_of(os.getpid()) or 0, f"{socket.gethostname()}+{process_table()}")

    @property
    def host(self) -> str:
        return self.place.partition("+")[0]

    @property
    def is_here(self) -> bool:
        """Whether its pid means the same process to us."""
        host, _, table = self.place.partition("+")
        return host == socket.gethostname() and table in ("", process_table())


def time_left(lease: Path, holder: Holder) -> float | None:
    """How long the lease lasts without another heartbeat: 0 if its holder is dead, None if it is seen to run.

    Raises `OSError` if the file has gone.
    """
    try:
        with lease.open("rb") as opened:  # opening makes NFS ask the server
            status = os.fstat(opened.fileno())
    except PermissionError:
        status = lease.stat()
    # Another user's processes may be hidden.
    if holder.is_here and status.st_uid == os.geteuid():
        return None if still_runs(holder.pid, holder.birth) else 0.0
    return max(EXPIRY - (clock_of(lease.parent) - status.st_mtime), 0.0)


def clock_of(folder: Path) -> float:
    """The time by the file system's clock, which all machines share. By ours where nothing can be written."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder, prefix=".clock") as file:
        return os.fstat(file.fileno()).st_mtime
    return time.time()
