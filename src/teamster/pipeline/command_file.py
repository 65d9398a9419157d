"""A file of shell commands as a pipeline with a branch for each, which is what `teamster each` runs."""

import hashlib
import os
import re
import shlex
import stat
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from teamster.display.text import shortened
from teamster.model.config import load_config
from teamster.model.errors import ConfigError, NoPoolFits, PipelineFailed
from teamster.model.resources import Request
from teamster.model.units import counted
from teamster.pipeline.graph import BranchAxis, Graph, Placeholder, TargetDefinition
from teamster.pipeline.plan.state import describe_error
from teamster.worker.command_line import CommandFailed, run_command

STANDARD_INPUT = "stdin"
"""The target's name if the commands come through a pipe."""
_MAX_DESCRIBED = 10
_LINE_END = re.compile(r"\r*\n|\r")
_BLANKS = " \t\f\ufeff"  # files that were joined have a byte-order mark at the start of each part


class CommandLine(NamedTuple):
    line_number: int
    text: str


@dataclass(frozen=True)
class CommandFile:
    """The commands of one file, as they were when it was read."""

    target: str
    commands: dict[str, CommandLine]
    """By the label of their branch. A label follows from the text alone, so a command that moves keeps its result."""

    @classmethod
    def read(cls, file: str) -> "CommandFile":
        """`-` stands for standard input."""
        try:
            data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
            is_pipe = file == "-" or not stat.S_ISREG(os.stat(file).st_mode)
        except OSError as error:
            raise ConfigError(f"{file}: {error.strerror}. Name a file with a command on each line, or -") from None
        target = STANDARD_INPUT if is_pipe else _target_name(file)
        commands = _commands_in(_decoded(data, target), target)
        if not commands:
            raise ConfigError(f"{target} holds no command; write one on each line")
        return cls(target, _by_label(commands))

    def graph(self, request: Request) -> Graph:
        """Its commands run in the working directory, and a failure stops no other."""
        root = Path.cwd()
        graph = Graph(root, None, {}, (), request, {"errors": "continue"}, reword_failure=self.by_line_number)
        lines = Placeholder(0, BranchAxis({label: command.text for label, command in self.commands.items()}))
        folder = os.path.relpath(root, load_config(root).base)
        graph.targets[self.target] = TargetDefinition(self.target, graph, run_command, (lines, folder), {}, [lines])
        return graph

    def branch_at(self, line_number: int) -> str:
        for label, command in self.commands.items():
            if 0 <= line_number - command.line_number <= command.text.count("\n"):
                return f"{self.target}[{label}]"
        raise ConfigError(f"line {line_number} of {self.target} holds no command")

    def by_line_number(self, failed: PipelineFailed) -> PipelineFailed:
        """The same failure, told in the terms of the file."""
        commands = {f"{self.target}[{label}]": command for label, command in self.commands.items()}
        if not failed.failures.keys() <= commands.keys():
            return failed
        if isinstance(failed, NoPoolFits):  # all ask for the same, so one message says it all
            name, error = next(iter(failed.failures.items()))
            return PipelineFailed(str(error).replace(name, "each command"), failed.failures)
        names = sorted(failed.failures, key=commands.__getitem__)
        lines = [f"{len(names):,} of {counted(len(commands), 'command')} failed:"]
        for name in names[:_MAX_DESCRIBED]:
            error = failed.failures[name]
            reason = str(error) if isinstance(error, CommandFailed) else describe_error(error)
            lines.append(f"  line {commands[name].line_number}: {shortened(commands[name].text, 200)}")
            lines += [f"    {line}" for line in reason.splitlines()]
        if len(names) > _MAX_DESCRIBED:
            lines.append(f"  also lines {_ranges([commands[name].line_number for name in names[_MAX_DESCRIBED:]])}")
        first = names[0] if self.target == STANDARD_INPUT else f"{self.target}:{commands[names[0]].line_number}"
        lines.append(f"The next run repeats only these. For the output of one: teamster logs {shlex.quote(first)}")
        return PipelineFailed("\n".join(lines), failed.failures)


def branch_named(name: str) -> str:
    """The branch that a name such as `commands.txt:17` stands for. Any other name is returned as it is."""
    file, _, number = name.rpartition(":")
    if re.fullmatch(r"[0-9]{1,18}", number) and os.path.isfile(file):
        return CommandFile.read(file).branch_at(int(number))
    return name


def _target_name(file: str) -> str:
    """Its path from the working directory, without what a target's name cannot hold."""
    path = os.path.relpath(file)
    name = "".join(letter if letter.isprintable() and letter not in "[]" else "_" for letter in path)[-150:].strip()
    return name if name == path else f"{name}-{_digest(path)}"


def _decoded(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        position = error.start
    else:
        position = data.find(b"\0")
        if position < 0:
            return text
    line_number = len(data[: position + 1].splitlines())
    raise ConfigError(f"{name}, line {line_number}: this is not UTF-8 text. Save the file as plain text in UTF-8")


def _commands_in(text: str, name: str) -> list[CommandLine]:
    """Blank lines and comments are left out. As in a script, a backslash at the end of a line continues it."""
    commands = []
    lines = enumerate(_LINE_END.split(text.rstrip("\r\n")), 1)
    for line_number, line in lines:
        command = line.lstrip(_BLANKS)
        if not command.strip() or command.startswith("#"):
            continue
        while _ends_in_escape(command):
            following = next(lines, None)
            if following is None:
                raise ConfigError(f"{name}, line {line_number}: it ends in a backslash, but no line follows; remove it")
            command += "\n" + following[1]
        trimmed = command.rstrip(" \t")
        commands.append(CommandLine(line_number, command if _ends_in_escape(trimmed) else trimmed))
    return commands


def _ends_in_escape(text: str) -> bool:
    return (len(text) - len(text.rstrip("\\"))) % 2 == 1


# Stored spelling: a label is part of its result's key, so any change here would run users' commands again.
def _by_label(commands: list[CommandLine]) -> dict[str, CommandLine]:
    """Equal commands are numbered, and each of them runs."""
    labelled = {}
    seen: Counter[str] = Counter()
    for command in commands:
        start = re.sub(r"[^A-Za-z0-9_./=+-]+", " ", command.text)[:40].strip()
        label = f"{start} {_digest(command.text)}".lstrip()
        seen[label] += 1
        labelled[label if seen[label] == 1 else f"{label}-{seen[label]}"] = command
    return labelled


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:10]


def _ranges(numbers: list[int]) -> str:
    """Such as "3, 7-9"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
