"""What `tm.provenance` returns, and its text. `teamster provenance --json` prints these fields."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from teamster.model.units import counted, format_memory, format_time

_MAX_OF_A_TARGET = 10
_MAX_LINES_OF_A_FIELD = 50
_SHORT_DIGEST = 12
_LABEL_WIDTH = 12


@dataclass
class FileDigest:
    path: str
    digest: str
    """Empty for a file that the task looked for and did not find."""
    observed: bool = False
    """Whether the task was seen to read it, as opposed to being given it."""
    made_by: str | None = None


@dataclass
class Command:
    line: str
    status: int


@dataclass
class ResultProvenance:
    """How one result was made. What is not known is None or empty."""

    name: str
    digest: str
    finished: str
    """In ISO 8601, as is `started`."""
    seconds: float
    started: str | None = None
    function: str | None = None
    code: str | None = None
    version: str | None = None
    commit: str | None = None
    dirty: bool | None = None
    arguments: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    made_from: dict[str, str] = field(default_factory=dict)
    """The digest of each result that it took, by name."""
    inputs: list[FileDigest] = field(default_factory=list)
    outputs: list[FileDigest] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    software: dict[str, Any] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """Its pool's, as is `setup`."""
    python: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    run: str | None = None
    backend: str | None = None
    pool: str | None = None
    job: str | None = None
    hosts: list[str] = field(default_factory=list)
    attempt: int | None = None
    asked: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    used: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Provenance:
    """How some results were made. Its text is for people, and may change from one release to the next.

    Attributes:
        results: Those that were asked for.
        upstream: All that they were made from, the nearest first.
        raw_inputs: The files at the start of that chain, which no target made.

    Example:
        for command in tm.provenance("align[A]").results[0].commands:
            print(command.line)
    """

    results: list[ResultProvenance]
    upstream: list[ResultProvenance]
    raw_inputs: list[FileDigest]

    def __str__(self) -> str:
        return as_text(self, everything=False)

    __repr__ = __str__


def as_text(provenance: Provenance, everything: bool) -> str:
    """Unless `everything` is wanted, long lists are cut short."""
    most = None if everything else _MAX_LINES_OF_A_FIELD
    paragraphs: list[str] = []
    counts: Counter[str] = Counter()
    said: dict[tuple[str, tuple[str, ...]], str] = {}
    for result in (*provenance.results, *provenance.upstream):
        target = result.name.partition("[")[0]
        counts[target] += 1
        if everything or counts[target] <= _MAX_OF_A_TARGET:
            paragraphs.append("\n".join([f"`{result.name}`", *_lines_of(result, most, said)]))
    for target, count in counts.items():
        if not everything and count > _MAX_OF_A_TARGET:
            paragraphs.append(f"`{target}` has {counted(count - _MAX_OF_A_TARGET, 'more branch')}; --all shows them.")
    if provenance.raw_inputs:
        lines = _cut([_file_text(file) for file in provenance.raw_inputs], most)
        paragraphs.append("\n  ".join(["Raw inputs:", *lines]))
    return "\n\n".join(paragraphs)


def _lines_of(
    result: ResultProvenance, most: int | None, said: dict[tuple[str, tuple[str, ...]], str]
) -> Iterator[str]:
    """`said` has the long fields that earlier results have shown."""
    for label, texts in _fields_of(result).items():
        lines = [text for text in texts if text]
        if lines and label in ("parameters", "software", "packages"):
            first = said.setdefault((label, tuple(lines)), result.name)
            if first != result.name:
                lines = [f"as for `{first}`"]
        for number, line in enumerate(_cut(lines, most)):
            indented = line.replace("\n", "\n  " + " " * (_LABEL_WIDTH + 2))
            yield f"  {'' if number else label:{_LABEL_WIDTH}}{indented}"


def _fields_of(result: ResultProvenance) -> dict[str, Iterable[str | None]]:
    code = result.code and f"code {result.code[:_SHORT_DIGEST]}"
    tree = {True: "with uncommitted changes", False: "clean", None: "not known whether clean"}[result.dirty]
    finished = datetime.fromisoformat(result.finished).strftime("%Y-%m-%d %H:%M:%S %z")
    place = [
        result.hosts and f"on {', '.join(result.hosts)}",
        result.job and f"{result.backend} job {result.job}",
        result.pool and f"pool {result.pool}",
        (result.attempt or 1) > 1 and f"attempt {result.attempt}",
        result.run and f"run {result.run}",
    ]
    packages = [f"{name} {version}" for name, version in result.packages.items()]
    return {
        "note": result.notes,
        "function": [_listed([result.function, code, result.version and f"version {result.version}"])],
        "git": [result.commit and f"{result.commit}, {tree}"],
        "arguments": [f"{name} = {text}" for name, text in result.arguments.items()],
        "parameters": [f"{name} = {text}" for name, text in result.parameters.items()],
        "made from": [f"`{name}`  {digest[:_SHORT_DIGEST]}" for name, digest in result.made_from.items()],
        "inputs": map(_file_text, result.inputs),
        "commands": [
            f"$ {command.line}" + (f"  # exit status {command.status}" if command.status else "")
            for command in result.commands
        ],
        "outputs": map(_file_text, result.outputs),
        "software": [f"{kind}: {_nested_text(value)}" for kind, value in result.software.items()],
        "pool setup": result.setup,
        "pool env": [f"{name}={value}" for name, value in result.env.items()],
        "packages": [_listed([result.python and f"Python {result.python}", *packages])],
        "ran": [f"for {format_time(result.seconds)}, until {finished}", _listed(place)],
        "asked": [_resources_text(result.asked)],
        "given": [_resources_text(result.given)],
        "used": [_resources_text(result.used)],
    }


def _listed(parts: Iterable[object]) -> str:
    return ", ".join(str(part) for part in parts if part)


def _cut(lines: list[str], most: int | None) -> list[str]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], f"and {len(lines) - most:,} more; --all shows them"]


def _file_text(file: FileDigest) -> str:
    digest = file.digest[:_SHORT_DIGEST] or "(missing)"
    remarks = _listed([file.observed and "seen to be read", file.made_by and f"from `{file.made_by}`"])
    return f"{os.path.normpath(file.path)}  {digest}" + (f"  ({remarks})" if remarks else "")


def _nested_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_nested_text(inner)}" for key, inner in value.items())
    return " ".join(map(_nested_text, value)) if isinstance(value, list | tuple) else str(value)


def _resources_text(resources: dict[str, Any]) -> str:
    parts = []
    for key, value in resources.items():
        if key.endswith("memory"):
            value = format_memory(value)
        elif key in ("duration", "timeout", "cpu_seconds"):
            value = format_time(value)
        elif key == "gpus" and isinstance(value, list | tuple):  # device ids, of which "0" would read as none
            value = f"{len(value)} (id {_nested_text(value)})"
        parts.append(f"{key.replace('cpu_seconds', 'CPU time').replace('_', ' ')} {_nested_text(value)}")
    return ", ".join(parts)
