"""Where the process of a new slot comes from."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from teamster.values.variables import SLOT_VARIABLE
from teamster.worker.slot import SlotConfig
from teamster.worker.start_request import StartRequest, send_request

MAIN = "from teamster.worker.slot import main; main()"
_SPARE = "from teamster.worker.start_request import serve_as_spare; serve_as_spare()"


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
    return await asyncio.create_subprocess_exec(
        *command,
        msgspec.json.encode(config),
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment,
        pass_fds=[config.channel, config.buffer, config.lifeline],
        process_group=0,
    )


class SlotStarter:
    """Owns the process that is started ahead, to be the first slot. Runs on the supervisor's event loop."""

    def __init__(self) -> None:
        self._spare: _Spare | None = None

    async def start_spare(self, environment: Mapping[str, str]) -> None:
        environment = marked(environment)
        control, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _SPARE, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._spare = _Spare(process, control, environment)

    async def start(
        self, environment: Mapping[str, str], config: SlotConfig, log: int
    ) -> tuple[asyncio.subprocess.Process, Mapping[str, str]]:
        """A slot in the job's Python, and the variables that it has."""
        if spare := self._spare:
            self._spare, mark = None, spare.environment[SLOT_VARIABLE]
            with spare.control, suppress(OSError):  # it may have been killed
                if spare.environment == {**environment, SLOT_VARIABLE: mark}:
                    send_request(spare.control, StartRequest(config, mark), log)
                    return spare.process, spare.environment
            await _end(spare)
        environment = marked(environment)
        return await new_process([sys.executable, "-P", "-c", MAIN], environment, config, log), environment

    async def close(self) -> None:
        if spare := self._spare:
            self._spare = None
            await _end(spare)


async def _end(spare: _Spare) -> None:
    spare.control.close()
    with suppress(ProcessLookupError):
        spare.process.kill()
    await spare.process.wait()
