"""A warm parent and its slots, as their supervisor holds them."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import psutil

from teamster.worker.leftovers import is_alive
from teamster.worker.memory import ProcessTree
from teamster.worker.start_request import StartRequest, send_request
from teamster.worker.warm.plan import Step

IDLE_TIMEOUT = 20.0
"""A parent leaves when no slot has been asked of it for so long."""
_MAIN = "from teamster.worker.warm.parent import main; main()"


class ForkedSlot:
    """Has what a supervisor uses of an `asyncio` process."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._has_ended = asyncio.Event()

    def ended(self, status: int) -> None:
        self.returncode = status
        self._has_ended.set()

    async def wait(self) -> int:
        await self._has_ended.wait()
        assert self.returncode is not None
        return self.returncode


class ParentProcess:
    """Owns the parent's process and the socket to it. Runs on the supervisor's event loop."""

    def __init__(self, steps: list[Step], environment: Mapping[str, str]) -> None:
        self.is_retired = False
        self.refusal: tuple[int, str] | None = None
        """How many of the steps are safe, and why the next one is not."""
        self._control, theirs = socket.socketpair()
        self._process: asyncio.subprocess.Process | None = None
        self._has_loaded = asyncio.Event()
        self._requests: deque[asyncio.Future[ForkedSlot | None]] = deque()
        self._slots: dict[int, ForkedSlot] = {}
        load_timeout = 60 + 10 * sum(step.seconds for step in steps)
        self._timer = asyncio.get_running_loop().call_later(load_timeout, self.retire)
        self.life = asyncio.create_task(self._live(steps, environment, theirs))
        """It ends when the parent and all its slots have."""

    async def fork(self, request: StartRequest, log: int) -> ForkedSlot | None:
        """None if the parent cannot, and then it is retired."""
        await self._has_loaded.wait()
        if self.is_retired:
            return None
        try:
            send_request(self._control, request, log)
        except OSError:
            self.retire()
            return None
        self._retire_when_idle()
        answer: asyncio.Future[ForkedSlot | None] = asyncio.get_running_loop().create_future()
        self._requests.append(answer)
        return await answer

    def _retire_when_idle(self) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, self.retire)

    def memory(self) -> int:
        return ProcessTree(self._process.pid).memory() if self._process and not self.is_retired else 0

    def retire(self) -> None:
        """It frees its memory at once. Its slots go on."""
        self.is_retired = True
        self._timer.cancel()
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if self._process and not (self._slots or self._requests):
            with suppress(ProcessLookupError):
                self._process.kill()
        self._has_loaded.set()

    async def _live(self, steps: list[Step], environment: Mapping[str, str], theirs: socket.socket) -> None:
        with self._control, suppress(OSError):
            with theirs:
                self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-c", _MAIN, str(theirs.fileno())),
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
            await self._converse(steps)
        self.retire()
        for answer in self._requests:
            answer.set_result(None)
        await asyncio.gather(*map(_outlive_parent, self._slots.values()))
        if self._process:
            await self._process.wait()

    async def _converse(self, steps: list[Step]) -> None:
        reader, writer = await asyncio.open_connection(sock=self._control.dup())
        try:
            plan = msgspec.msgpack.encode(steps)
            writer.write(len(plan).to_bytes(8, "big") + plan)
            async for line in reader:
                self._hear(line.decode().rstrip("\n").split(" ", 2))
        finally:
            writer.close()

    def _hear(self, words: list[str]) -> None:
        match words:
            case ["ready"]:
                self._retire_when_idle()
                self._has_loaded.set()
            case ["refused", safe, reason]:
                self.refusal = int(safe), reason
                self.retire()
            case ["started", pid]:
                self._slots[int(pid)] = ForkedSlot(int(pid))
                self._requests.popleft().set_result(self._slots[int(pid)])
            case ["stale"]:
                self._requests.popleft().set_result(None)
                self.retire()
            case ["exited", pid, status] if int(pid) in self._slots:
                self._slots.pop(int(pid)).ended(int(status))


async def _outlive_parent(slot: ForkedSlot) -> None:
    """Its task goes on, but nobody can learn its exit status."""
    with suppress(psutil.Error):
        process = psutil.Process(slot.pid)
        while is_alive(process):
            await asyncio.sleep(0.05)
    slot.ended(-signal.SIGKILL)
