"""The task that runs one command of `teamster each`.

This module's path and the function's parameters are stored spellings. Changing them would outdate users' results.
"""

import os
import signal
import subprocess

from teamster.model.errors import TeamsterError
from teamster.worker.shell import run_line

_LAST_LINES = 3


class CommandFailed(TeamsterError):
    """A command ended with a status other than 0."""


def run_command(command: str, folder: str) -> None:
    """`folder` tells apart equal commands in different folders of one project. The task is in that folder already."""
    command = os.fsdecode(command.encode())  # bash is to get the file's bytes, whatever the job's locale
    try:
        run_line(f"exec >&2; {command}")  # the log gets what it would return
    except subprocess.CalledProcessError as error:
        lines = [_ending(error.returncode), *error.stderr.splitlines()[-_LAST_LINES:]]
        raise CommandFailed("\n".join(lines)) from None


def _ending(status: int) -> str:
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    if status == 128 + signal.SIGPIPE:
        return (
            f"exit status {status}, a broken pipe. If that is expected, as with `head`, start with `set +o pipefail;`"
        )
    return f"exit status {status}"
