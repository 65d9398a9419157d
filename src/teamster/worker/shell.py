"""Shell commands as tasks.

This module's path is a stored spelling: fingerprints name `teamster.worker.shell:shell` and `...:mpi`.
Moving or renaming them would outdate users' results.
"""

import codecs
import io
import locale
import os
import select
import shlex
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from teamster.model.errors import ConfigError, TeamsterError
from teamster.software.activation import active
from teamster.software.scripts import bash
from teamster.values import opens
from teamster.worker.commands import command_log
from teamster.worker.context import RankContext, context
from teamster.worker.module_command import with_module_command
from teamster.worker.placeholders import substitute, unquoted_placeholders

_ERROR_LINES = 20
_PIPE_SIZE = 2**16
_BROKEN_PIPE = (
    "Status 141 means that a program wrote to a pipe whose reader had stopped, as `head` does. Commands run with "
    "`pipefail`, so that is a failure. If it is expected, put `set +o pipefail;` before the pipe."
)


class ShellFailed(subprocess.CalledProcessError, TeamsterError):
    """A command ended with a status other than 0. `stderr` has the end of what it wrote there."""

    def __str__(self) -> str:
        message = f"{super().__str__()}\n{self.stderr or ''}".rstrip()
        if unfilled := unquoted_placeholders(self.cmd):
            message += (
                f"\nNo value was passed for {', '.join(unfilled)}. "
                "Only keywords are filled in, as in tm.shell('sort {name}', name=...)."
            )
        return f"{message}\n{_BROKEN_PIPE}" if self.returncode == 128 + signal.SIGPIPE else message


def shell(command: str, /, **values: object) -> str:
    """Run `command` with `bash -e -o pipefail`, and return its standard output.

    Args:
        command: The command. For each name that is passed as a keyword, `{name}`, `{name[key]}` and
            `{name.attribute}` are replaced by the value, quoted. All other braces are left to the shell.
        **values: Text, numbers and paths. A list gives separate words. A keyword that the command does not use
            gives a `TeamsterWarning`.

    Raises:
        subprocess.CalledProcessError: The command failed. The error is a `TeamsterError` too.
        ConfigError: A placeholder's value is None or a dict, or stands where it cannot be quoted.

    Example:
        >>> tm.shell("cat {files} | wc -l", files=["a.txt", "my notes.txt"])
        >>> tm.shell("bowtie2 -x genome -1 {unit[r1]} -2 {unit[r2]}", unit={"r1": "a_1.fq", "r2": "a_2.fq"})
    """
    command_log.note_values(values)
    line = substitute(command, values)
    opens.announce(opens.COMMAND, lambda: (line,))
    return run_line(line, values.values())


def run_line(line: str, values: Iterable[object] = ()) -> str:
    """Run a command whose placeholders have been filled with `values`. Its scripts are not tracked."""
    if not active.needs_container:
        return _run(line, _in_bash(line))
    with active.shell_in_container(line, values) as (argv, options):
        return _run(line, argv, **options)


def mpi(command: str, /, **values: object) -> str:
    """Run an MPI program on every rank of the task, through the site's launcher.

    Rank 0 starts the program and returns its standard output. The other ranks return "".

    Args:
        command: The program and its arguments, with placeholders as in `tm.shell`.
        **values: As in `tm.shell`.

    Raises:
        subprocess.CalledProcessError: The program failed. The error is a `TeamsterError` too.
        ConfigError: The task has no ranks, or a placeholder cannot be filled.

    Example:
        >>> cluster.using(ranks=64).submit(tm.mpi, "./simulate {config}", config="run.toml")
    """
    here = context()
    command_log.note_values(values)
    line = substitute(command, values)
    if here.rank:
        return ""
    if not isinstance(here, RankContext) or not here.launcher:
        raise ConfigError("mpi() needs to know how many ranks to start; run it in a task with using(ranks=N)")
    from teamster.worker import mpi_launch

    opens.announce(opens.COMMAND, lambda: (line,))
    with mpi_launch.guarded() as (preamble, options):
        launcher = shlex.join(mpi_launch.launcher_argv(here))
        variables, container = mpi_launch.launcher_environment(here), list[str]()
        if active.needs_container:
            container, variables = active.rank_in_container(line, values.values(), variables)
        script = f"{preamble}{launcher} {shlex.join(container)} {line.lstrip()}"
        try:
            return _run(f"{launcher} {line.lstrip()}", _in_bash(script), env=variables, **options)
        except ShellFailed as error:
            if mpi_launch.NO_PLUGIN.search(error.stderr):
                error.add_note(mpi_launch.NO_PLUGIN_ADVICE)
            raise


def _in_bash(script: str) -> list[str]:
    return [bash(), "-e", "-o", "pipefail", "-c", with_module_command(script)]


def _run(line: str, argv: list[str], stdin: int = subprocess.DEVNULL, **options: Any) -> str:
    """`line` is the command as the user is shown it."""
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, bufsize=0, stdin=stdin, stdout=pipe, stderr=pipe, **options) as process:
        assert process.stdout and process.stderr
        errors = _ErrorLines()
        output = _read_both(process.stdout.fileno(), process.stderr.fileno(), errors)
        command_log.wait(process, line)
    if process.returncode:
        redactor = command_log.redactor()  # the message goes into the journal and the store
        raise ShellFailed(process.returncode, redactor.text(line), output, redactor.text("".join(errors.last)))
    return output


class _ErrorLines:
    """A command's standard error. The log gets every line as it comes; the exception gets the last few."""

    def __init__(self) -> None:
        self.last: deque[str] = deque(maxlen=_ERROR_LINES)
        self._decoder = _text_decoder()
        self._unfinished: list[str] = []

    def add(self, data: bytes) -> None:
        """No data means the end."""
        *ends, rest = self._decoder.decode(data, final=not data).split("\n")
        for end in ends:
            self._finish_line(end + "\n")
        if data:
            self._unfinished.append(rest)
        else:
            self._finish_line(rest)

    def _finish_line(self, end: str) -> None:
        line, self._unfinished = "".join(self._unfinished) + end, []
        if line:
            self.last.append(line[-1000:])
            with suppress(OSError, ValueError):  # the command need not fail because the log is full or closed
                sys.stderr.write(line)


def _read_both(stdout: int, stderr: int, errors: _ErrorLines) -> str:
    """Returns the standard output. A thread for the second pipe would cost a tenth of what a short command does."""
    decoder, pieces = _text_decoder(), []
    poller, still_open = select.poll(), {stdout, stderr}
    for descriptor in still_open:
        poller.register(descriptor, select.POLLIN)
    while still_open:
        for descriptor, _ in poller.poll():
            data = os.read(descriptor, _PIPE_SIZE)
            if descriptor == stdout:
                pieces.append(decoder.decode(data, final=not data))
            else:
                errors.add(data)
            if not data:
                poller.unregister(descriptor)
                still_open.remove(descriptor)
    return "".join(pieces)


def _text_decoder() -> io.IncrementalNewlineDecoder:
    """It reads as `subprocess` does with `text=True`."""
    decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))(errors="replace")
    return io.IncrementalNewlineDecoder(decoder, translate=True)
