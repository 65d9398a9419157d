"""The right to write a store's index, without file locks.

Each contender makes an empty file whose name says who it is, and then looks for others. Two who see each other both
step back. No name is used twice, so removing a dead holder's file can never remove a live one's.
"""

import os
import random
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from xxhash import xxh32_hexdigest

from teamster.journal.processes import birth_of, still_runs
from teamster.model.units import format_time
from teamster.store.layout import Layout, names_in
from teamster.store.records import StoreError

HEARTBEAT_SECONDS = 10.0
EXPIRY_SECONDS = 120.0
_TRIES = 4


class _Holder(NamedTuple):
    pid: int
    birth: int
    store: str
    """A hash of the store's path, since copying a project copies its lease."""
    host: str


class Lease:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        where = xxh32_hexdigest(os.fsencode(layout.path.resolve()))
        self._me = _Holder(os.getpid(), birth_of(os.getpid()) or 0, where, socket.gethostname())
        self._file = layout.path
        self._released = threading.Event()

    def __enter__(self) -> Self:
        for _ in range(_TRIES):
            pid, birth, where, host = self._me
            self._file = self._layout.path / f"lease.{os.urandom(4).hex()}.{pid}.{birth}.{where}.{quote(host, '')}"
            with self._layout.writing():
                self._file.touch(exist_ok=False)
                refusal = self._look_for_others()
                if refusal is None:
                    threading.Thread(target=self._beat, name="teamster-lease", daemon=True).start()
                    return self
                self._file.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0.01, 0.15))
        raise StoreError(refusal)

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):
            self._file.unlink()

    def check(self) -> None:
        if not self._file.exists():
            raise StoreError(
                f"this run no longer holds the store in {self._layout.path}: the store was deleted, or another run "
                "took it over while this one was suspended. Run again"
            )

    def _look_for_others(self) -> str | None:
        now = self._file.stat().st_mtime  # the file system's clock, which all machines share
        for name in names_in(self._layout.path):
            if name.startswith("lease.") and name != self._file.name:
                file = self._layout.path / name
                with suppress(FileNotFoundError, ValueError):
                    if refusal := self._refusal(file, now):
                        return refusal
                    file.unlink()
        return None

    def _refusal(self, file: Path, now: float) -> str | None:
        _, _, pid, birth, where, host = file.name.split(".", 5)
        holder = _Holder(int(pid), int(birth), where, unquote(host))
        message = (
            f"another run holds the store in {self._layout.path}: pid {holder.pid} on host {holder.host}. "
            "Wait for it to end, or stop it"
        )
        if holder.host == self._me.host and holder.store != self._me.store:
            return None
        with file.open("rb") as opened:  # opening makes NFS ask the server
            status = os.fstat(opened.fileno())
        if holder.host == self._me.host and status.st_uid == os.geteuid():
            return message if still_runs(holder.pid, holder.birth) else None
        left = EXPIRY_SECONDS - (now - status.st_mtime)
        return f"{message}. If it is dead, its lease runs out in {format_time(left)}" if left > 0 else None

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file)
