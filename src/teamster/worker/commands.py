"""The shell commands that the running call has made, for the record of how its result came about."""

import os
import resource
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from teamster.values import overrides
from teamster.values.redaction import Redactor, secrets_in

_MAX_KEPT = 1000


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class FinishedCommand(NamedTuple):
    line: str
    status: int
    peak_memory: int
    """The bytes of its largest process."""


class CommandLog:
    """Owns the commands since the last `take`. Any thread of a task may add to them."""

    def __init__(self) -> None:
        self._commands: list[FinishedCommand] = []
        self._left_out = self._peak = 0
        self._secrets: set[str] = set()

    def note_values(self, values: Mapping[str, object]) -> None:
        """Those of a command's placeholders, whose names tell which are secret."""
        self._secrets |= secrets_in(values)

    def redactor(self) -> Redactor:
        """It hides the secrets of the placeholders, the variables and the parameters."""
        return Redactor(self._secrets | secrets_in(os.environ) | secrets_in(overrides.state.values))

    def wait(self, process: "subprocess.Popen[Any]", line: str) -> None:
        """Wait for a command's process to end, and note it."""
        try:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            peak_memory = peak_bytes(usage)
        except ChildProcessError:  # the task ignores SIGCHLD, or has collected the process itself
            peak_memory = 0
        self._peak = max(self._peak, peak_memory)
        if len(self._commands) < _MAX_KEPT:
            self._commands.append(FinishedCommand(line, process.wait(), peak_memory))
        else:
            self._left_out += 1

    def take_peak(self) -> int:
        """The bytes of the largest process of any command since this was last asked."""
        peak, self._peak = self._peak, 0
        return peak

    def take(self) -> tuple[list[FinishedCommand], int, set[str]]:
        """The commands, how many more there were, and the secrets that were put into them."""
        taken = self._commands, self._left_out, self._secrets
        self._commands, self._left_out, self._secrets = [], 0, set()
        return taken


command_log = CommandLog()
