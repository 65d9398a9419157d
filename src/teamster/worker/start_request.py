"""How a supervisor turns a process that is running already into a slot."""

import os
import socket
import sys

import msgspec

from teamster.worker import slot
from teamster.worker.slot import SlotConfig


class StartRequest(msgspec.Struct):
    """The descriptors of the log and of `config` travel beside it."""

    config: SlotConfig
    mark: str
    """The slot's value of `SLOT_VARIABLE`."""
    notes_file: str
    """Where a fresh slot tells of its imports, if it is to."""


def send_request(control: socket.socket, request: StartRequest, log: int) -> None:
    config, body = request.config, msgspec.json.encode(request)
    socket.send_fds(control, [len(body).to_bytes(8, "big")], [log, config.channel, config.buffer, config.lifeline])
    control.sendall(body)


def receive_request(control: socket.socket) -> tuple[StartRequest, list[int]] | None:
    """None once the supervisor has closed its end."""
    header, descriptors, _, _ = socket.recv_fds(control, 8, 4)
    if not header:
        return None
    body = control.recv(int.from_bytes(header, "big"), socket.MSG_WAITALL)
    return msgspec.json.decode(body, type=StartRequest), descriptors


def become_slot(request: StartRequest, descriptors: list[int]) -> None:
    log, channel, buffer, lifeline = descriptors
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    config = msgspec.structs.replace(request.config, channel=channel, buffer=buffer, lifeline=lifeline)
    sys.argv.append(msgspec.json.encode(config).decode())
    slot.main()
