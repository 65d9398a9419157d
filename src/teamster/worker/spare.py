"""A process that waits, with a slot's imports done, until it is asked to be one."""

import socket
import sys

from teamster.worker.start_request import become_slot, receive_request


def main() -> None:
    with socket.socket(fileno=int(sys.argv.pop())) as control:
        received = receive_request(control)
    if received is None:
        return
    if notes_file := received[0].notes_file:
        from teamster.worker.warm.recording import ImportRecorder

        ImportRecorder(notes_file)
    become_slot(*received)
