"""A slot, as its supervisor holds it."""

import asyncio
import os
import signal
import socket
import tempfile
import time
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from teamster.model.software import Software
from teamster.protocol.messages import FromSlot
from teamster.protocol.task_folders import remove_folder
from teamster.software.interpreter import python_command
from teamster.worker import result_buffer
from teamster.worker.leftovers import SlotDescendants, is_alive
from teamster.worker.memory import ProcessTree
from teamster.worker.slot import SlotConfig
from teamster.worker.slot_starter import MAIN, Process, SlotStarter, marked, new_process

_DECODER: msgspec.msgpack.Decoder[FromSlot] = msgspec.msgpack.Decoder(FromSlot)
_TAIL_BYTES = 2000
CHILDREN_GRACE = 3.0
"""Between SIGTERM and SIGKILL for what a killed task had started. `srun` needs it to end its program on other nodes."""


class SlotKind(NamedTuple):
    """What is fixed when a slot starts. A batch can reuse only a slot of its kind."""

    epoch: int
    threads: int
    devices: tuple[int, ...]
    """As in `Share`."""
    rank: tuple[int, int] | None
    software: Software | None = None
    gpu_fraction: float = 1.0
    initializer: str = ""


class SlotProcess:
    """Owns one slot's process, log, socket and shared memory. Runs on the supervisor's event loop."""

    def __init__(self, number: int, kind: SlotKind, log: Path) -> None:
        self.number, self.kind, self.log = number, kind, log
        self.holds = 0
        """Bytes in its processes when it was last measured as an idle slot."""
        self._is_killed = False
        self._children: list[psutil.Process] = []
        self.config: SlotConfig
        self.processes: ProcessTree
        self.process: Process
        self.needs_new_process = ""
        """The module that its task could import only in a new process, if it ended for that."""

    async def start(
        self,
        environment: Mapping[str, str],
        starter: SlotStarter,
        fresh_task: Hashable | None,
        has_gpus: bool = False,
        **config: Any,
    ) -> None:
        self._log = os.open(self.log, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        os.lseek(self._log, 0, os.SEEK_END)
        self._socket, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        with theirs, tempfile.TemporaryFile() as shared, open(lifeline, "rb"):
            shared.truncate(result_buffer.FILE_SIZE)
            self.buffer = result_buffer.ResultBuffer(shared.fileno())
            descriptors: dict[str, Any] = {"channel": theirs.fileno(), "buffer": shared.fileno(), "lifeline": lifeline}
            self.config = SlotConfig(**config, **descriptors)
            if (software := self.kind.software) and software.python:
                folders = [self.config.blob_folder, os.path.dirname(self.config.scratch)]
                command, environment = python_command(software, MAIN, marked(environment), folders, has_gpus)
                self.process = await new_process(command, environment, self.config, self._log)
            else:
                self.process, environment = await starter.start(environment, self.config, self._log, fresh_task)
        self.processes = ProcessTree(self.process.pid)
        self._descendants = SlotDescendants(self.process.pid, environment)
        self._descendants.note_start()
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=2**22)
        self.exited = asyncio.create_task(self._wait_for_exit(starter))

    async def _wait_for_exit(self, starter: SlotStarter) -> int:
        status = await self.process.wait()
        self.needs_new_process = starter.ended(self.process)
        if not self._is_killed:
            self._signal_group(signal.SIGKILL)
        await self._end_descendants()
        with suppress(OSError):  # a child that left the group may still hold the other end
            self._socket.shutdown(socket.SHUT_RD)
        return status

    async def _end_descendants(self) -> None:
        """What a task started ends with its slot, daemons included."""
        descendants = {*self._children, *await asyncio.to_thread(self._descendants.find)}
        if _signal_each(descendants, signal.SIGTERM):
            deadline = time.monotonic() + CHILDREN_GRACE
            while _signal_each(descendants, 0) and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            _signal_each({*descendants, *await asyncio.to_thread(self._descendants.find)}, signal.SIGKILL)
        self._signal_group(signal.SIGKILL)

    @property
    def alive(self) -> bool:
        return self.process.returncode is None

    def send(self, frame: bytes) -> None:
        self._writer.write(len(frame).to_bytes(8, "big") + frame)

    def answer(self, descriptor: int | None) -> None:
        """Answer a request about a large value. The slot waits for this, so nothing else is on its way there."""
        with suppress(OSError):  # it has died
            try:
                socket.send_fds(self._socket, [b"\0"], [] if descriptor is None else [descriptor])
            except OSError:  # the user has too many descriptors on their way, and the slot must not wait for ever
                self._socket.send(b"\0")
        if descriptor is not None:
            os.close(descriptor)

    async def receive_frame(self) -> bytes | None:
        """None once the slot has died."""
        try:
            return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(8), "big"))
        except (asyncio.IncompleteReadError, OSError):
            return None

    async def receive(self) -> FromSlot | None:
        frame = await self.receive_frame()
        return None if frame is None else _DECODER.decode(frame)

    def signal(self, number: int) -> None:
        if not self.alive or self._is_killed:
            return
        if number != signal.SIGKILL:
            self._signal_group(number)
            return
        self._is_killed = True
        self._note_children()
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGKILL)

    def _note_children(self) -> None:
        """A child with its own process group and environment can be found only while the slot lives."""
        with suppress(psutil.Error):
            self._children = psutil.Process(self.process.pid).children(recursive=True)

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    async def close(self, grace: float = 0.0) -> None:
        """End the process. Given time, it exits by itself, and so flushes the files that tasks left open."""
        if grace and self.alive:
            await asyncio.to_thread(self._note_children)
            with suppress(OSError):
                self._writer.write_eof()
            await asyncio.wait([self.exited], timeout=grace)
        self.signal(signal.SIGKILL)
        await self.exited
        self._writer.close()
        os.close(self._lifeline)
        os.close(self._log)
        await asyncio.to_thread(remove_folder, self.config.scratch)

    def log_end(self) -> int:
        return os.lseek(self._log, 0, os.SEEK_CUR)

    def read_log(self, start: int, end: int) -> bytes:
        return os.pread(self._log, max(end - start, 0), start)

    def log_tail(self, since: int) -> str:
        end = self.log_end()
        return self.read_log(max(since, end - _TAIL_BYTES), end).decode(errors="replace")


def _signal_each(processes: Iterable[psutil.Process], number: int) -> bool:
    """Returns False if none of them is alive."""
    living = [process for process in processes if is_alive(process)]
    for process in living:
        with suppress(psutil.Error):
            process.send_signal(number)
    return bool(living)
