"""What the batch systems share: settings, the assembly of a script, and the reading of a submit command's reply."""

import math
import re
import shlex
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from teamster.backends import script as shell
from teamster.backends.base import TAG_PATTERN, Backend, JobRequest, NoAnswer, Refusal, Refused, launcher_line
from teamster.backends.commands import Commands, Reply, command_line
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.site import OptionEffects
from teamster.model.units import MIB

_COMMAND_TIMEOUT = 60.0
_IDS_PER_CALL = 500
_LONGEST_NAME = 100
_BARE_FLAGS = ("cwd", "notify")
# How sites' filters and wrappers say that a cap on jobs is reached, or that the batch system cannot be reached.
_SITE_LIMIT = re.compile(
    r"too many (?:\w+ ){0,3}jobs|(?:maximum|max\.?) (?:number of )?(?:\w+ ){0,2}jobs"
    r"|(?:job|submit|submission|pending|queue) limit (?:of \d+ )?(?:\w+ ){0,2}(?:reached|exceeded)",
    re.I,
)
_NOT_REACHED = re.compile(
    r"timed? ?out\b|try again|temporarily|connection (?:refused|reset|closed|to \S+ closed)|broken pipe", re.I
)
_PASSED_CHECK = re.compile(r"\b(?:ok|passed|done|fine|good)\W*$", re.I)


class Directive(NamedTuple):
    option: str
    """Its name, as `option_names` gives it."""
    text: str
    essential: bool = False
    """Whether jobs cannot be found or told apart without it. These are added to a template that lacks them."""
    opens_log: bool = False
    """Whether it sends the job's output to `log_file`. If none does, the script redirects its own output."""


def directive(option: str, value: object = "", essential: bool = False) -> Directive:
    """A directive in the style of qsub."""
    return Directive(option, f"{option} {value}".strip(), essential)


def mebibytes(size: float, shares: int = 1) -> int:
    """Rounded up, so that it is never 0, which Slurm reads as all of a node's memory."""
    return math.ceil(size / shares / MIB)


def clock(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"


def find_tag(*texts: str) -> str | None:
    found = re.search(rf"(?<![0-9A-Za-z]){TAG_PATTERN}", " ".join(texts))
    return found[0] if found else None


def in_calls(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Splits ids into groups that each fit on one command line."""
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


def split_option(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError as error:
        raise ConfigError(f"options: {line!r} cannot be read ({error}); balance its quotes") from None


def flags(line: str, example: str = "", joined: bool = True) -> list[tuple[str, list[str]]]:
    """The options of a directive in the style of qsub, each with its values. `joined` reads `-lx=1` as `-l x=1`."""
    found: list[tuple[str, list[str]]] = []
    for word in split_option(line):
        if joined and re.match(r"-l\w+=", word):
            found.append(("-l", [word[2:]]))
        elif re.fullmatch(r"-[A-Za-z]\S*", word):
            found.append((word, []))
        elif found:
            found[-1][1].append(word)
        else:
            raise ConfigError(f"options: {line!r} does not start with an option; write it like {example!r}")
    return found


def split_joined(options: Iterable[tuple[str, list[str]]], pattern: re.Pattern[str]) -> Iterator[tuple[str, list[str]]]:
    """Read `-qlong` as `-q long`. The two groups of `pattern` are the option and its value."""
    for option, values in options:
        if joined := pattern.fullmatch(option):
            yield joined[1], [joined[2], *values]
        else:
            yield option, values


def resources_in(values: Sequence[str]) -> list[str]:
    """The names in what follows qsub's `-l`."""
    return re.findall(r"(?:^|,)\s*([\w.-]+)", ",".join(values))


def is_plain(path: Path) -> bool:
    """Whether it needs no quotes, and holds nothing that a batch system would take for a pattern or a host."""
    return bool(re.fullmatch(r"[\w./+-]+", str(path), re.ASCII))


def plain_word(value: object, what: str = "") -> str:
    if not re.fullmatch(r"[^\s'\"\\#$`;]+", word := fields.line(value)):
        raise ConfigError(
            f"{what} {word!r} cannot stand in a directive; use no space, quote, backslash, #, $ or ;".strip()
        )
    return word


def resource_name(value: object) -> str:
    if not re.fullmatch(r"[\w.-]+", name := fields.line(value), re.ASCII):
        raise ConfigError(f"{name!r} cannot name a resource; give the name alone, without -l or a value")
    return name


def memory_scope(value: object) -> str:
    scope = fields.one_of("node", "job", "core", "cpu", "slot", "none")(value)
    return {"job": "node", "cpu": "core", "slot": "core"}.get(scope, scope)


def _pattern(value: object) -> str:
    try:
        return re.compile(fields.line(value)).pattern
    except re.error as error:
        raise ConfigError(f"{value!r} is not a regular expression: {error}") from None


class BatchBackend(Backend):
    """A backend whose jobs are shell scripts with directives, handled through commands."""

    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        **Backend.site_checks,
        "commands": fields.table,
        "command_timeout": fields.positive_time,
        "limit_message": _pattern,
        "launcher": launcher_line("nodes", "cores", "gpus", "host", "node"),
    }
    command_names: ClassVar[tuple[str, ...]]
    """The commands that a site may replace."""
    prefix: ClassVar[str]
    """What starts a directive's line."""
    array_option: ClassVar[str] = ""
    name_option: ClassVar[str] = ""
    """Set where only a job's name can carry its tag."""
    log_options: ClassVar[tuple[str, ...]] = ()
    """The options by which a user can send the job's errors elsewhere, our own first."""
    first_index: ClassVar[int] = 0
    """The batch system's number for the first job of an array."""
    may_mislead = True
    rejection: ClassVar[str] = ""
    """A pattern for the sentence with which the batch system itself turns any job down."""
    final_refusals: ClassVar[str] = ""
    """A pattern for its own sentences about a request that can never pass. They outrank whatever else is printed."""
    refusals: ClassVar[Sequence[tuple[str, Refusal | None]]] = ()
    """Patterns for what a failed submit command prints; the first match counts. None means an unknown outcome."""

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        checks = dict.fromkeys(self.command_names, command_line)
        self.commands = Commands(
            fields.checked(self.site.get("commands", {}), checks, f"{where}: commands"),
            fields.checked_value("submit_via", submit_via, command_line, "teamster.toml") or (),
            self.site.get("command_timeout", _COMMAND_TIMEOUT),
        )
        self._banner: set[str] = set()
        """The lines that the last accepted submission printed. They say nothing about a later failure."""

    @abstractmethod
    def directives(self, request: JobRequest) -> Iterable[Directive]:
        """Our own directives, before `options` and `skip_options` replace or remove any."""

    @abstractmethod
    def option_names(self, line: str) -> set[str]:
        """The options that one directive sets, each under one spelling. Raises `ConfigError` if it is malformed."""

    @abstractmethod
    def identity(self, request: JobRequest) -> tuple[str, str]:
        """Shell words that give, inside a job, its id and its number in the array (from `first_index`)."""

    def effects_of(self, options: Sequence[str]) -> OptionEffects:
        """As `option_effects`, for directives without their prefix. Raises `ConfigError` if one is malformed."""
        return super().option_effects(options)

    def option_effects(self, options: Sequence[str]) -> OptionEffects:
        try:
            return self.effects_of([self._without_prefix(line) for line in options])
        except ConfigError:  # `script` refuses them, and that stops the pool
            return OptionEffects()

    def launch(self, request: JobRequest) -> tuple[str, str]:
        """For a job of several nodes: lines that prepare the launch, and the command that starts the copies."""
        raise ConfigError(f"the {self.name} backend cannot give a job more than one node; set nodes = 1")

    def preamble(self, request: JobRequest) -> list[str]:
        """Shell lines of the batch system's own, run before the pool's `env` and `setup`."""
        return []

    def displaced(self, names: set[str]) -> set[str]:
        """Our options that give way to these of the user's: the same ones, and those that would clash."""
        return names

    def log_file(self, request: JobRequest, index: int) -> Path:
        return super().log_file(request, index + self.first_index)

    def script(self, request: JobRequest) -> str:
        options = self.options(request)
        asked = self.names_in(options)
        self._refuse_reserved(asked, "options")
        skipped = self.skipped(request)
        ours = [it for it in self.directives(request) if it.option not in self.displaced(asked) | skipped]
        preparation, command = self.launch(request) if request.nodes > 1 else ("", shell.join(request.command))
        directives = "\n".join(f"{self.prefix} {text}" for text in [*(it.text for it in ours), *options])
        setup = shell.setup_lines(request.setup)

        if request.template is None:
            header, body = ["#!/bin/bash", directives, ""], [setup, f"exec {command}"]
            stated = asked
        else:
            variables = _variables(request) | {"job_name": self.job_name(request)}
            variables |= {"directives": directives, "setup": setup, "command": command}
            header, body = shell.split_header(shell.render_template(request.template, variables))
            lines = [line for line in self.directives_in("\n".join(header)) if line not in [it.text for it in ours]]
            stated = asked | self.names_in(lines)
            self._refuse_reserved(self.names_in(it for it in lines if self.job_name(request) not in it), "template")
            essential = [it.text for it in ours if it.essential and it.option not in stated]
            needed = [f"{self.prefix} {text}" for text in [*essential, *options]]
            header[1:1] = [line for line in needed if line not in header]

        job_id, number = self.identity(request)
        log = f"{shell.quote(request.log_folder / request.tag)}.{number}.log"
        if stated.intersection(self.log_options) or skipped.intersection(self.log_options[:1]):
            # Deaths are explained from our log, so it gets a copy of what goes to the user's.
            redirection = shell.copy_errors(log) if "bash" in header[0] else ""
        else:
            redirection = "" if any(it.opens_log for it in ours) else f"exec >>{log} 2>&1"
        index = f"$(({number} - {self.first_index}))" if self.first_index else number
        lines = [
            redirection,
            f'export TEAMSTER_INDEX={index} TEAMSTER_JOB_ID="{job_id}" TEAMSTER_STARTED="$(date +%s)"',
            *self.preamble(request),
            shell.FIND_MODULE if request.setup or request.template else "",
            shell.STOP_ON_FAILURE,
            f"cd {shell.quote(request.directory)}",
            *(f"export {name}={shell.quote(value)}" for name, value in request.env.items()),
            preparation,
        ]
        if body[:1] == [""]:
            del body[0]
        return "\n".join([*header, *filter(None, lines), *body, ""])

    def _refuse_reserved(self, names: set[str], where: str) -> None:
        if self.array_option in names:
            raise ConfigError(
                f"{where}: Teamster makes the arrays itself; remove {self.array_option}, and set max_jobs"
            )
        if self.name_option in names:
            raise ConfigError(f"{where}: Teamster finds its jobs by name; remove {self.name_option}, and set job_name")

    def job_name(self, request: JobRequest) -> str:
        if request.name and self.name_option:
            return f"{re.sub(r'[^A-Za-z0-9._-]', '_', request.name)[:_LONGEST_NAME]}.{request.tag}"
        return request.name or request.tag

    def gpu_model_resource(self, request: JobRequest) -> str:
        if "gpu_model_resource" not in self.site:
            raise ConfigError(
                f"gpus = {str(request.gpus)!r} names a model, and each site has its own resource for that; "
                "name it in [site] gpu_model_resource, or give only a count"
            )
        return str(self.site["gpu_model_resource"])

    def options(self, request: JobRequest) -> list[str]:
        """The user's raw directives, without their prefix."""
        return [self._without_prefix(line) for line in request.options]

    def _without_prefix(self, line: str) -> str:
        return line.removeprefix(self.prefix).strip()

    def names_in(self, lines: Iterable[str]) -> set[str]:
        return {name for line in lines for name in self.option_names(line)}

    def skipped(self, request: JobRequest) -> set[str]:
        return self.names_in(self.spelled_out(self._without_prefix(line)) for line in request.skip_options)

    def spelled_out(self, name: str) -> str:
        """An entry of `skip_options` as a directive that `option_names` can read."""
        if name.startswith("-"):
            return name
        return f"-{name}" if len(name) < 3 or name in _BARE_FLAGS else f"-l {name}"

    def directives_in(self, script: str) -> list[str]:
        header, _ = shell.split_header(script)
        return [self._without_prefix(line) for line in header if line.startswith(self.prefix)]

    def check_array(self, request: JobRequest) -> None:
        """A pool that skips the array option submits its jobs one by one."""
        if request.count > 1 and self.array_option in self.skipped(request):
            raise Refused(f"skip_options has {self.array_option}, so jobs are submitted one at a time", "array_size")

    def accepted(self, request: JobRequest, reply: Reply, *forms: str) -> re.Match[str]:
        """The one line that seems to give the new job's id, in the first of `forms` that any line has."""
        for form in forms:
            found = {match[0]: match for line in reply.text.splitlines() if (match := re.fullmatch(form, line.strip()))}
            # A failed command's banner may hold a bare number, but not a sentence that announces a job.
            if len(found) == 1 and (reply.status == 0 or form == forms[0]):
                self._banner = set(reply.text.splitlines())
                return found.popitem()[1]
            if found:
                break
        has_id = any(re.fullmatch(form, line.strip()) for form in forms for line in reply.text.splitlines())
        raise self._failure(request, reply, has_id)

    def _failure(self, request: JobRequest, reply: Reply, has_id: bool) -> Refused | NoAnswer:
        def says(pattern: str) -> bool:
            return bool(pattern and re.search(pattern, reply.text, re.I))

        if reply.status <= 0 or not reply.text:
            return reply.no_answer("unreadable" if reply.status == 0 else None)
        if says(self.final_refusals):
            return Refused(reply.excerpt, "never")
        if says(self.site.get("limit_message", "")):
            return Refused(reply.excerpt, "limit")
        for pattern, kind in self.refusals:
            if says(pattern):
                if kind is None:
                    return reply.no_answer("unavailable")
                return Refused(reply.excerpt, "never" if kind == "array_size" and request.count == 1 else kind)

        # The rest is in the site's own words, so it can only be guessed at.
        lines = [line for line in reply.text.splitlines() if not (line in self._banner or _PASSED_CHECK.search(line))]
        if any(map(_NOT_REACHED.search, lines)):
            return reply.no_answer("unknown")
        is_limit = any(map(_SITE_LIMIT.search, lines))
        may_be_queued = not says(self.rejection) and (has_id or not is_limit)
        return Refused(reply.excerpt, "limit" if is_limit else "never", is_guess=True, may_be_queued=may_be_queued)


def _variables(request: JobRequest) -> dict[str, object]:
    return {
        "queue": request.queue,
        "account": request.account,
        "nodes": request.nodes,
        "cores": request.cores,
        "memory_mb": request.memory and mebibytes(request.memory),
        "gpus": request.gpus.number,
        "gpu_model": request.gpus.model,
        "walltime": request.walltime and clock(request.walltime),
        "walltime_minutes": request.walltime and math.ceil(request.walltime / 60),
        "count": request.count,
        "directory": str(request.directory),
    }
