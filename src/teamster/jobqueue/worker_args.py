"""`worker_extra_args`: options of the `dask worker` command, which Teamster's workers do not run."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from teamster.jobqueue.scheduler_args import check_protocol
from teamster.jobqueue.settings import blaming, seconds, size_or_zero
from teamster.model import fields
from teamster.model.errors import ConfigError

_WITHOUT_VALUE = ("--nanny", "--no-nanny", "--no-dashboard", "--lifetime-restart", "--no-lifetime-restart")
_WITH_VALUE = (
    *("--resources", "--lifetime", "--lifetime-stagger", "--nworkers", "--nprocs", "--nthreads", "--memory-limit"),
    *("--interface", "--local-directory", "--preload", "--preload-nanny", "--worker-port", "--protocol"),
    *("--death-timeout", "--nanny-port"),
)
_REFUSED = (
    *("--name", "--host", "--listen-address", "--contact-address", "--dashboard", "--dashboard-address"),
    *("--dashboard-prefix", "--pid-file", "--scheduler-file", "--scheduler-sni", "--worker-class"),
    *("--tls-ca-file", "--tls-cert", "--tls-key"),
)


@dataclass
class WorkerArgs:
    resources: dict[str, float] = field(default_factory=dict)
    lifetime: float | None = None
    stagger: float = 0.0
    processes: int | None = None
    interface: str | None = None
    local_directory: str | None = None
    dask: dict[str, Any] = field(default_factory=dict)
    """Arguments of `distributed.Worker`."""


def read_worker_args(entries: list[str]) -> WorkerArgs:
    """dask-jobqueue joins the entries into a line for the shell, so one entry may hold several words."""
    try:
        words = iter(shlex.split(" ".join(entries)))
    except ValueError as error:
        raise ConfigError(f"worker_extra_args: {entries} cannot be read ({error}); balance its quotes") from None
    args = WorkerArgs()
    for word in words:
        option, joined, value = word.partition("=")
        if option not in (*_WITHOUT_VALUE, *_WITH_VALUE, *_REFUSED) and "preload" in args.dask:
            args.dask.setdefault("preload_argv", []).append(word)  # as `dask worker` does with what it does not know
        elif option not in _WITHOUT_VALUE:
            with blaming(f"worker_extra_args: {option}"):
                _take(args, option, value if joined else next(words, ""))
    return args


def _take(args: WorkerArgs, option: str, value: str) -> None:
    if re.search(r"[$`]", value) and option not in ("--local-directory", "--preload", "--preload-nanny", *_REFUSED):
        raise ConfigError(f"{value!r} is read on the driver, where no shell expands it; write the value itself")
    match option:
        case "--resources":
            args.resources = _resources(value)
        case "--lifetime":
            args.lifetime = seconds(value)
        case "--lifetime-stagger":
            args.stagger = seconds(value)
        case "--nworkers" if value == "auto" or value.startswith("-"):
            raise ConfigError(f"{value!r} would count all of the node's cores, not the job's; give `processes`")
        case "--nworkers" | "--nprocs":
            args.processes = _count(value)
        case "--nthreads" if value == "0":
            args.dask.pop("nthreads", None)
        case "--nthreads":
            args.dask["nthreads"] = _count(value)
        case "--memory-limit":
            args.dask["memory_limit"] = _memory_limit(value)
        case "--interface":
            args.interface = fields.line(value)
        case "--local-directory":
            args.local_directory = fields.line(value)
        case "--protocol":
            check_protocol(value)
        case "--preload" | "--preload-nanny":
            args.dask.setdefault(option[2:].replace("-", "_"), []).append(fields.line(value))
        case "--worker-port":
            if not re.fullmatch(r"\d{1,5}(:\d{1,5})?", value):
                raise ConfigError(f"{value!r} is not a port or a range; write it like 10000:10100")
            args.dask["port"] = value
        case "--death-timeout":
            seconds(value)
        case "--nanny-port":
            pass  # there is no nanny to listen on it
        case _:
            raise ConfigError(
                f"Teamster's workers do not take this; they take {', '.join(_WITH_VALUE)}. "
                "Set others with `export DASK_...` in job_script_prologue, or with a WorkerPlugin"
            )


def _resources(text: str) -> dict[str, float]:
    try:
        amounts = {name: float(amount) for name, amount in (pair.split("=") for pair in text.replace(",", " ").split())}
    except ValueError:
        amounts = {}
    if not amounts and text.strip():
        raise ConfigError(f"{text!r} is not a list of amounts; write it like GPU=1,licence=2")
    return fields.tags({name: amount for name, amount in amounts.items() if amount})


def _count(text: str) -> int:
    return fields.at_least(1)(int(text) if text.isdecimal() else text)


def _memory_limit(text: str) -> str | float:
    """Besides sizes, Dask takes `auto`, 0 for none, and a share of the node."""
    if re.fullmatch(r"0|0?\.\d+|1\.0*", text):
        return float(text)
    return text if text == "auto" else int(size_or_zero(text))
