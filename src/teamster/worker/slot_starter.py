"""Where the process of a new slot comes from."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from teamster.values.variables import SLOT_VARIABLE
from teamster.worker.slot import SlotConfig
from teamster.worker.start_request import StartRequest, send_request
from teamster.worker.warm.parent_process import ForkedSlot
from teamster.worker.warm.parents import WarmParents

MAIN = "from teamster.worker.slot import main; main()"
_SPARE = "from teamster.worker.spare import main; main()"

Process = asyncio.subprocess.Process | ForkedSlot


class _Spare(NamedTuple):
    process: asyncio.subprocess.Process
    control: socket.socket
    environment: dict[str, str]


def marked(environment: Mapping[str, str]) -> dict[str, str]:
    """With a new value of the variable by which a slot's descendants are found."""
    return {**environment, SLOT_VARIABLE: os.urandom(8).hex()}


async def new_process(
    command: Sequence[str], environment: Mapping[str, str], config: SlotConfig, log: int
) -> asyncio.subprocess.Process:
    descriptors = [config.channel, config.buffer, config.lifeline]
    return await _run([*command, msgspec.json.encode(config)], environment, descriptors, log)


class SlotStarter:
    """Owns the process that is started ahead to be the first slot, and the parents of fresh ones.

    Runs on the supervisor's event loop.
    """

    def __init__(self) -> None:
        self.parents = WarmParents()
        self._spare: _Spare | None = None
        self._fresh: dict[Process, tuple[Hashable, str]] = {}
        """The task and the notes file of each fresh slot."""

    async def start_spare(self, environment: Mapping[str, str]) -> None:
        self._spare = await _new_spare(environment, None)

    async def start(
        self, environment: Mapping[str, str], config: SlotConfig, log: int, fresh_task: Hashable | None
    ) -> tuple[Process, Mapping[str, str]]:
        """A slot in the job's Python, and the variables that it has. `fresh_task` is as `WarmParents` has it."""
        if fresh_task is None or sys.platform != "linux":  # on macOS, system libraries do not survive a fork
            return await self._start_new(environment, config, log, "")
        task = fresh_task, frozenset(environment.items())
        notes_file = os.path.join(config.blob_folder, f"imports-{os.urandom(8).hex()}")
        variables: Mapping[str, str] = marked(environment)
        request = StartRequest(config, variables[SLOT_VARIABLE], notes_file)
        process: Process | None = await self.parents.fork(task, marked(environment), request, log)
        if process is None:
            to_write = "" if self.parents.is_known(task) else notes_file
            process, variables = await self._start_new(environment, config, log, to_write)
        self._fresh[process] = task, notes_file
        return process, variables

    async def _start_new(
        self, environment: Mapping[str, str], config: SlotConfig, log: int, notes_file: str
    ) -> tuple[Process, Mapping[str, str]]:
        spare, self._spare = self._spare, None
        if spare and spare.environment != {**environment, SLOT_VARIABLE: spare.environment[SLOT_VARIABLE]}:
            await _end(spare)
            spare = None
        if spare is None and notes_file:
            spare = await _new_spare(environment, log)
        if spare:
            with spare.control, suppress(OSError):  # it may have been killed
                send_request(spare.control, StartRequest(config, spare.environment[SLOT_VARIABLE], notes_file), log)
                return spare.process, spare.environment
            await _end(spare)
        environment = marked(environment)
        return await new_process([sys.executable, "-P", "-c", MAIN], environment, config, log), environment

    def ended(self, process: Process) -> str:
        """Returns the module that the slot's task could import only in a new process, if it ended for that."""
        return self.parents.learn(*self._fresh.pop(process)) if process in self._fresh else ""

    async def close(self) -> None:
        if spare := self._spare:
            self._spare = None
            await _end(spare)
        await self.parents.close()


async def _run(
    command: Sequence[str | bytes], environment: Mapping[str, str], descriptors: list[int], log: int | None
) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment,
        pass_fds=descriptors,
        process_group=0,
    )


async def _new_spare(environment: Mapping[str, str], log: int | None) -> _Spare:
    environment = marked(environment)
    control, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-c", _SPARE, str(theirs.fileno())]
        return _Spare(await _run(command, environment, [theirs.fileno()], log), control, environment)


async def _end(spare: _Spare) -> None:
    spare.control.close()
    with suppress(ProcessLookupError):
        spare.process.kill()
    await spare.process.wait()
