"""Shell commands as tasks.

This module's path is a stored spelling: fingerprints name `teamster.worker.shell:shell` and `...:mpi`.
Moving or renaming them would outdate users' results.
"""

import os
import re
import shlex
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import IO, Any

from teamster.model.errors import ConfigError, TeamsterError
from teamster.worker.context import RankContext, context

# `module` is a shell function, which a job's environment may not carry.
_FIND_MODULE = (
    'if ! type module >/dev/null 2>&1; then for f in "${MODULESHOME:-}/init/bash" /etc/profile.d/lmod.sh '
    '/etc/profile.d/modules.sh; do if [ -r "$f" ]; then . "$f" >/dev/null 2>&1 || true; break; fi; done; fi; '
)
_ERROR_LINES = 20


class ShellFailed(subprocess.CalledProcessError, TeamsterError):
    """A command ended with a status other than 0. `stderr` has the end of what it wrote there."""

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.stderr or ''}".rstrip()


def shell(command: str, /, **values: object) -> str:
    """Run `command` with `bash -e -o pipefail`, and return its standard output.

    Args:
        command: The command. Each `{name}` that is passed as a keyword is replaced by its value, quoted. All other
            braces are left to the shell.
        **values: Text, numbers and paths. A list gives separate words.

    Raises:
        subprocess.CalledProcessError: The command failed. The error is a `TeamsterError` too.
        ConfigError: A value stands where it cannot be quoted.

    Example:
        >>> tm.shell("cat {files} | wc -l", files=["a.txt", "my notes.txt"])
    """
    return _run(substitute(command, values))


def mpi(command: str, /, **values: object) -> str:
    """Run an MPI program on every rank of the task, through the site's launcher.

    Rank 0 starts the program and returns its standard output. The other ranks return "".

    Args:
        command: The program and its arguments, with placeholders as in `tm.shell`.
        **values: As in `tm.shell`.

    Raises:
        subprocess.CalledProcessError: The program failed. The error is a `TeamsterError` too.
        ConfigError: The task has no ranks, or a value stands where it cannot be quoted.

    Example:
        >>> cluster.using(ranks=64).submit(tm.mpi, "./simulate {config}", config="run.toml")
    """
    here = context()
    line = substitute(command, values)
    if here.rank:
        return ""
    if not isinstance(here, RankContext) or not here.launcher:
        raise ConfigError("mpi() needs to know how many ranks to start; run it in a task with using(ranks=N)")
    from teamster.worker import mpi_launch

    with mpi_launch.guarded() as (preamble, options):
        return _run(f"{shlex.join(mpi_launch.launcher_argv(here))} {line.lstrip()}", preamble, **options)


def substitute(command: str, values: Mapping[str, object]) -> str:
    """Values stay text wherever their name stands: bare, or inside the command's own quotes."""
    quotes = [""]  # what is open here; `$(...)` starts afresh

    def replace(match: re.Match[str]) -> str:
        token, name, quote = match[0], match["name"], quotes[-1]
        if name in values:
            words = _words(name, values[name])
            if quote == "`":
                raise ConfigError(f"{{{name}}} stands between backticks, where it cannot be quoted; use $(...)")
            if quote in ("'", '"'):
                return quote + shlex.quote(" ".join(words)) + quote
            return shlex.join(words)
        if quote == "'":
            if token.endswith("'"):
                quotes.pop()
        elif token == quote or (token == ")" and quote == "("):
            quotes.pop()
        elif token in ("$(", "`") or (quote != '"' and token in ("'", '"', "(")):
            quotes.append(token[-1])
        return token

    def token_at(position: int) -> re.Match[str] | None:
        pattern = r"(?<!\$)\{(?P<name>\w+)\}|\$\(|['\"`()]"
        if quotes[-1] != "'":
            pattern += r"|\\."
        if quotes[-1] in ("", "("):
            pattern += r"|(?<![^\s;])#[^\n]*"  # an apostrophe in a comment opens nothing
        return re.compile(pattern, re.DOTALL).search(command, position)

    pieces, position = [], 0
    while match := token_at(position):
        pieces += [command[position : match.start()], replace(match)]
        position = match.end()
    heredoc = re.search(r"(?<!<)<<(?!<)-?\s*['\"]?(\w+)['\"]?[^\n]*(\n.*?)\n\s*\1\b", command, re.DOTALL)
    if heredoc and (inside := [name for name in values if f"{{{name}}}" in heredoc[2]]):
        raise ConfigError(
            f"{{{inside[0]}}} stands in a here-document, where it cannot be quoted; "
            f"set a variable first (x={{{inside[0]}}}) and write $x there"
        )
    return "".join(pieces) + command[position:]


def _words(name: str, value: object) -> list[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike) else [value]
    words = [os.fsdecode(item) if isinstance(item, str | bytes | os.PathLike) else str(item) for item in items]
    if any("\0" in word for word in words):
        raise ConfigError(f"the value of {{{name}}} holds a NUL character, which no command can take; remove it")
    return words


def _run(line: str, preamble: str = "", **options: Any) -> str:
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", _FIND_MODULE + preamble + line],
        stdin=subprocess.DEVNULL,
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
    if process.returncode:
        raise ShellFailed(process.returncode, line, output, "".join(last_errors))
    return output


def _copy(errors: IO[str], last: deque[str]) -> None:
    """The log gets every line as it comes; the exception gets the last few."""
    for line in errors:
        sys.stderr.write(line)
        last.append(line[-1000:])
