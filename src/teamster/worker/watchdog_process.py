"""The watchdog, as its supervisor holds it."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from teamster.protocol.worker_lease import ANY_TARGET, WorkerRecord
from teamster.worker import watchdog

_MAX_NAMED = 200
"""The record is written again for each new target, so beyond this many it stops naming them."""


class WatchdogProcess:
    """Owns the watchdog's process and the pipe to it. Runs on the supervisor's event loop."""

    def __init__(self, process: asyncio.subprocess.Process, record_file: Path) -> None:
        self.record_file = record_file
        self._process = process
        self._is_ready = False
        self._targets: set[str] = set()

    @classmethod
    async def start(cls, record_file: Path, record: WorkerRecord) -> "WatchdogProcess":
        """Every process that this one starts from now on is marked as the worker's."""
        mark = watchdog.new_mark(record.job)
        setting = watchdog.WatchdogConfig(os.getpid(), mark, str(record_file), record)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", watchdog.__name__, msgspec.json.encode(setting)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        os.environ[watchdog.MARK] = mark
        return cls(process, record_file)

    async def ready(self) -> None:
        """Until then, a signal to the whole job would end or stop it too."""
        assert self._process.stdout
        if not self._is_ready:
            await self._process.stdout.readline()
            self._is_ready = True

    def confirm(self, ping_time: float) -> None:
        """The driver has answered the ping that was sent at this time, by `lease_clock`."""
        self._send(watchdog.Update(confirmed=ping_time))

    def remove_at_end(self, scratch: str) -> None:
        self._send(watchdog.Update(scratch=scratch))

    def add_targets(self, names: Iterable[str]) -> None:
        if ANY_TARGET not in self._targets:
            targets = self._targets.union(names)
            self.set_targets(targets if len(targets) <= _MAX_NAMED else [ANY_TARGET])

    def set_targets(self, names: Iterable[str]) -> None:
        """Tell later drivers which targets or branches may be running here."""
        if (targets := set(names)) != self._targets:
            self._targets = targets
            self._send(watchdog.Update(targets=sorted(targets)))

    async def exited(self) -> None:
        await self._process.wait()

    async def discard(self) -> None:
        """Before the worker has met a driver: end it, and have it record nothing."""
        self._process.kill()
        await self.exited()

    async def close(self, kill_leftovers: bool) -> None:
        """Have it record that the worker's tasks have ended, and wait for that."""
        assert self._process.stdin
        self._send(watchdog.Update(leaves_cleanly=not kill_leftovers, scratch=""))
        self._process.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.exited(), 15)

    def _send(self, update: watchdog.Update) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(msgspec.json.encode(update) + b"\n")
