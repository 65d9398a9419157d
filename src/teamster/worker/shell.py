"""Shell commands as tasks.

This module's path is a stored spelling: fingerprints name `teamster.worker.shell:shell` and `...:mpi`.
Moving or renaming them would outdate users' results.
"""

import shlex
import signal
import subprocess
import sys
import threading
from collections import deque
from typing import IO, Any

from teamster.model.errors import ConfigError, TeamsterError
from teamster.software.activation import active
from teamster.software.scripts import FIND_MODULE, bash
from teamster.worker.commands import command_log
from teamster.worker.context import RankContext, context
from teamster.worker.placeholders import substitute

_ERROR_LINES = 20
_BROKEN_PIPE = (
    "Status 141 means that a program wrote to a pipe whose reader had stopped, as `head` does. Commands run with "
    "`pipefail`, so that is a failure. If it is expected, put `set +o pipefail;` before the pipe."
)


class ShellFailed(subprocess.CalledProcessError, TeamsterError):
    """A command ended with a status other than 0. `stderr` has the end of what it wrote there."""

    def __str__(self) -> str:
        message = f"{super().__str__()}\n{self.stderr or ''}".rstrip()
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
    if not active.needs_container:
        return _run(line, _in_bash(line))
    with active.shell_in_container(line, values.values()) as (argv, options):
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
    return [bash(), "-e", "-o", "pipefail", "-c", FIND_MODULE + script]


def _run(line: str, argv: list[str], stdin: int = subprocess.DEVNULL, **options: Any) -> str:
    """`line` is the command as the user is shown it."""
    with subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        **options,
    ) as process:
        assert process.stdout and process.stderr
        last_errors: deque[str] = deque(maxlen=_ERROR_LINES)
        copier = threading.Thread(target=_copy, args=(process.stderr, last_errors), daemon=True)
        copier.start()
        output: str = process.stdout.read()
        copier.join()
        command_log.wait(process, line)
    if process.returncode:
        redactor = command_log.redactor()  # the message goes into the journal and the store
        raise ShellFailed(process.returncode, redactor.text(line), output, redactor.text("".join(last_errors)))
    return output


def _copy(errors: IO[str], last: deque[str]) -> None:
    """The log gets every line as it comes; the exception gets the last few."""
    for line in errors:
        sys.stderr.write(line)
        last.append(line[-1000:])
