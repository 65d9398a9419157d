"""The interface between the fleet and a batch system.

A backend is commands, parsers and a template. It decides nothing: when to submit, retry or give up is the fleet's
business. Its methods block, and are called from threads, one submission at a time.
"""

import math
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from teamster.model import fields
from teamster.model.errors import Cause, ConfigError
from teamster.model.fields import Gpus
from teamster.model.site import OptionEffects, Site, guess_effects
from teamster.model.software import SITE_CHECKS
from teamster.model.units import MIB, parse_memory

TAG_PATTERN = r"tm-[0-9a-f]{8}-\d+"
"""Every submission has a tag of this form that no other has: the run's key, then a serial number."""

Refusal = Literal["limit", "array_limit", "array_size", "never"]
Failure = Literal["unavailable", "misuse", "unreadable", "unknown"]
State = Literal["pending", "running", "stuck", "ended", "unknown"]

SHELL_COMPLAINT = re.compile(
    r"command not found|(?:unrecognized|invalid|unknown) option|\busage:|permission denied|could not resolve"
    r"|host key verification",
    re.I,
)
"""How shells, ssh and option parsers say that a command cannot work as it is called."""

# Reasons for waiting that the end of some other job does not remove.
_NOT_FOR_ROOM = re.compile(
    r"^priority$|begin ?time|start time|depend|held|hold|partition ?(?:down|inactive)|reservation|licen[sc]e"
    r"|maintenance|disabled|closed|not started|window|dedicated time",
    re.I,
)
_SUSPENDED = {"SUSPENDED", "STOPPED", "SUSP", "SSUSP", "USUSP", "S", "U", "T"}


@dataclass(frozen=True)
class JobRequest:
    """One submission: `count` jobs alike. Sizes are per node; None leaves one to the site's default."""

    tag: str
    command: tuple[str, ...]
    """What the script ends by `exec`ing, once on each node.

    Before its `setup` lines the script exports TEAMSTER_INDEX (which of the `count` jobs this is, from 0),
    TEAMSTER_JOB_ID (its id as `submit` returns it) and TEAMSTER_STARTED (`date +%s`).
    """
    directory: Path
    """The job's working directory."""
    log_folder: Path
    count: int = 1
    name: str | None = None
    """The user's name for the jobs; without one they go by the tag."""
    queue: str | None = None
    account: str | None = None
    cores: int = 1
    memory: int | None = None
    gpus: Gpus = field(default_factory=Gpus)
    walltime: float | None = None
    nodes: int = 1
    ranks_per_node: int = 1
    """For gangs: how many ranks divide each node's cores."""
    options: tuple[str, ...] = ()
    skip_options: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    """The text of the user's Jinja template."""


@dataclass(frozen=True, slots=True)
class JobStatus:
    """One job, or one element of an array, in the queue's listing."""

    id: str
    state: State
    """`stuck` will never run until someone acts. `unknown` is any other state: alive, and counted against limits."""
    words: str = ""
    """The state as the batch system spells it."""
    tag: str | None = None
    """Set, with `index`, on jobs that Teamster submitted."""
    index: int = 0
    array: str = ""
    """Shared by the jobs of one submission."""
    queue: str = ""
    reason: str = ""
    """Why it waits or is stuck, in the batch system's words."""
    expected_start: float | None = None
    time_left: float | None = None
    cause: Cause | None = None
    """What ended or stuck it, where the listing tells. None is an exit of its own, with any status."""

    @property
    def is_suspended(self) -> bool:
        return self.state == "unknown" and self.words.removeprefix("R").upper() in _SUSPENDED


@dataclass(frozen=True)
class Verdict:
    """The batch system's account of how a job ended."""

    cause: Cause | None
    words: str


class NoAnswer(Exception):
    """A command failed, hung or made no sense. Nothing is known: a submission may have worked.

    `kind` says whether waiting can help. `unavailable`: the batch system itself says that it is busy or away.
    `misuse`: the command is missing, or rejects its arguments. `unreadable`: it ended without saying what it did.
    Without a `kind`, a message that quotes a shell's complaint is `misuse`, and any other is `unknown`.
    """

    kind: Failure = "unknown"

    def __init__(self, *message: object, kind: Failure | None = None) -> None:
        super().__init__(*message)
        self.kind = kind or ("misuse" if SHELL_COMPLAINT.search(str(self)) else "unknown")


class Refused(Exception):
    """A submission was not accepted. The message is the batch system's own."""

    is_guess = False
    may_be_queued = False

    def __init__(self, words: str, kind: Refusal, *, is_guess: bool = False, may_be_queued: bool = False) -> None:
        """`limit`: too many jobs just now. `array_limit`: too many submissions just now, whatever their size.
        `array_size`: too many jobs in this one. `never`: the request cannot pass as it is.

        `is_guess` means that `kind` was read from a site's own wording. `may_be_queued` means that nothing in the
        message shows a refusal, so a wrapper may have failed after it had queued the jobs.
        """
        super().__init__(words)
        self.kind, self.is_guess, self.may_be_queued = kind, is_guess, may_be_queued


_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")


def launcher_line(*names: str) -> fields.Check:
    """The check for a launcher: a command line in which each of `names` may stand in braces."""

    def check(value: object) -> str:
        line = " ".join(map(shlex.quote, map(fields.line, value))) if isinstance(value, list | tuple) else value
        line = fields.line(line)
        for name in _PLACEHOLDER.findall(line):
            if name not in names:
                raise ConfigError(f"{{{name}}} is not known; {fields.suggest(name, names)}")
        try:
            shlex.split(line)
        except ValueError as error:
            raise ConfigError(f"{line!r} is not a command: {error}") from None
        return line

    return check


def fill_in(launcher: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), launcher)


class Backend(ABC):
    """One batch system. It owns only what it has learnt of the site; the fleet keeps track of the jobs."""

    name: ClassVar[str]
    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        "start_timeout": fields.positive_time,
        "reconnect_timeout": fields.positive_time,
        "worker_interface": fields.line,
        "worker_overhead": parse_memory,
        "scratch": fields.line,
        **SITE_CHECKS,
        "mpi_launcher": launcher_line("ranks", "ranks_per_node", "cores_per_rank", "nodes"),
    }
    """The keys of `[site]`. A backend adds its own to these, which the fleet reads."""
    worker_overhead: int = 256 * MIB
    """Memory that a fitted job adds for the worker itself. `describe` may change it."""
    one_job: ClassVar[bool] = False
    """Whether there is no queue: one job has all that `describe` tells of, and stands for every pool."""
    may_mislead: ClassVar[bool] = False
    """Whether a site may have wrapped the commands, so that an id may be another job's, and a listing old or partial.

    A job then counts as ours only once it is listed with its tag, and one that goes missing is cancelled before it is
    replaced.
    """
    spans_nodes: ClassVar[bool] = False
    """Whether a job may have more than one node."""
    gives_gpu_ids: bool = True
    """Whether jobs are told their GPUs, in CUDA_VISIBLE_DEVICES or the variable of another vendor."""
    node_variable: ClassVar[str | None] = None
    """The variable that has the batch system's name for the node, where that may differ from the host name."""
    warning_signals: ClassVar[tuple[str, ...]] = ()
    """Signals besides SIGTERM by which the batch system announces a job's end, such as "SIGUSR2"."""
    default_mpi_launcher: ClassVar[str] = "mpirun -n {ranks}"

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        """Checks the settings, and runs no command."""
        self.site = fields.checked(site, self.site_checks, where)
        self.submit_via = submit_via

    @abstractmethod
    def describe(self) -> Site:
        """Queues, node sizes and limits; what cannot be learnt is left out.

        Raises `ConfigError` if the batch system is not installed, and `NoAnswer` if it does not answer at all.
        """

    @abstractmethod
    def script(self, request: JobRequest) -> str:
        """Exactly what would be submitted. Raises `ConfigError` for what this batch system cannot express."""

    @abstractmethod
    def submit(self, request: JobRequest, script: Path) -> list[str]:
        """Submit the script, and return the id of each job by index. Raises `Refused` or `NoAnswer`."""

    @abstractmethod
    def poll(self) -> list[JobStatus]:
        """All of this user's jobs, Teamster's or not, from one status call. Raises `NoAnswer`."""

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel these jobs and no others. One that is gone already is no error. Raises `NoAnswer`."""

    def cancel_tagged(self, tag: str) -> bool:
        """Cancel the jobs of one submission without knowing their ids, and without asking the status command.

        False if the batch system offers no sure way to do that. Raises `NoAnswer`.
        """
        return False

    def waits_for_room(self, reason: str) -> bool:
        """Whether a job that is pending for this reason might start if other jobs of the user's ended."""
        return not _NOT_FOR_ROOM.search(reason)

    def avoid_node(self, node: str) -> None:  # noqa: B027
        """Note that a node has stopped answering, if the backend itself chooses where jobs run. Runs no command."""

    def usable_nodes(self, nodes: int) -> int:
        """How many nodes a job that asks for `nodes` will get. Fewer only where that is all that there is left."""
        return nodes

    def log_file(self, request: JobRequest, index: int) -> Path:
        """Where one job's output goes while it runs."""
        return request.log_folder / f"{request.tag}.{index}.log"

    def explain(self, job_id: str) -> Verdict | None:
        """Ask accounting how a job ended. None if it is absent or does not know yet."""
        return None

    def option_effects(self, options: Sequence[str]) -> OptionEffects:
        """What a user's raw directives fix of a job, so that no retry counts on a larger one. Runs no command."""
        return guess_effects(options)

    def discovered(self) -> dict[str, object]:
        """The `[site]` settings that were worked out by asking the batch system, for `teamster init` to show."""
        return {}

    def watch(self, ids: Iterable[str]) -> None:  # noqa: B027
        """Make later polls cover these jobs, which another driver submitted: an id may name another cluster."""

    def mpi_launcher(self, ranks: int, ranks_per_node: int, cores_per_rank: int) -> list[str]:
        """The arguments to put before an MPI program, to start it from inside a job. Runs no command."""
        sizes = {"ranks": ranks, "ranks_per_node": ranks_per_node, "cores_per_rank": cores_per_rank}
        sizes["nodes"] = math.ceil(ranks / ranks_per_node)
        return shlex.split(fill_in(self.site.get("mpi_launcher", self.default_mpi_launcher), sizes))
