"""What each batch system's own arguments ask for."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from teamster.backends.batch import mebibytes, plain_word
from teamster.backends.slurm_site import read_time
from teamster.jobqueue.settings import Settings, line, size_or_zero, warn, whole
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.units import Seconds, parse_time

_NATIVE_TIME = re.compile(r"[\d:]+|[\d:]*:\d+\.\d+|[\d:]+/[\w.-]+|infinit[ey]|unlimited|-1", re.I)


@dataclass
class Request:
    """A job's request, as it is put together."""

    cores: int
    memory: int
    job_name: str | None
    logs: str | None
    skips: list[str]
    pool: dict[str, Any] = field(default_factory=dict)
    options: list[str] = field(default_factory=list)
    skip_options: list[str] = field(default_factory=list)

    def keeps(self, theirs: str, *ours: str) -> bool:
        """Whether `job_directives_skip` spares dask-jobqueue's line `theirs`. If not, `ours` are skipped too."""
        if any(skip in theirs for skip in self.skips):
            self.skip_options += ours
            return False
        return True

    def set(self, key: str, value: object, theirs: str) -> None:
        if value and self.keeps(theirs):
            self.pool[key] = value

    def set_word(self, key: str, value: str | None, prefix: str, option: str) -> None:
        """A value with quotes, or with further options after it, goes into the script as it is."""
        if value and re.search(r"[\s'\"]", value):
            self.add(prefix, f"{option} {value}")
        else:
            self.set(key, value, f"{prefix} {option} {value}")

    def add(self, prefix: str, option: str) -> None:
        if self.keeps(f"{prefix} {option}"):
            self.options.append(option)


class System(NamedTuple):
    backend: str
    defaults: Mapping[str, Any]
    """Its own arguments for a job."""
    translate: Callable[[Settings, Request], None]
    walltime_option: str
    size_options: tuple[str, ...]
    """Where the user sets or skips one of these, a job's size is not its workers' size."""
    renamed: Mapping[str, str] = {}
    site_defaults: Mapping[str, Any] = {}
    """Its own arguments for the whole cluster."""


def _walltime(
    settings: Settings, request: Request, read: Callable[[str], float | None], prefix: str, option: str
) -> None:
    """Each system reads a bare number or `01:30` in its own way. What only it can read goes to it as it is."""

    def check(value: object) -> None:
        if isinstance(value, timedelta):
            request.set("walltime", parse_time(value), f"{prefix} {option}{value}")
            return
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if (length := read(text)) is None and not _NATIVE_TIME.fullmatch(text):
            length = parse_time(value)
        if length:
            request.set("walltime", Seconds(length), f"{prefix} {option}{text}")
        else:
            request.add(prefix, option + text)
        if isinstance(value, int) and value >= 3600 and length != value and not settings.is_argument("walltime"):
            text = f"the walltime in Dask's config is {value} minutes; if it says HH:MM:SS there, put that in quotes"
            warn(text)

    settings.get("walltime", check)


def _clock(*forms: tuple[int, ...]) -> Callable[[str], float | None]:
    """Each form gives the seconds in the units of a time with so many fields."""

    def read(text: str) -> float | None:
        parts = text.split(":")
        units = next((form for form in forms if len(form) == len(parts)), None)
        if not units or not all(map(str.isdecimal, parts)):
            return None
        return sum(int(part) * unit for part, unit in zip(parts, units, strict=True))

    return read


def _basics(settings: Settings, request: Request, prefix: str, name: str, queue: str) -> None:
    request.set("job_name", request.job_name, f"{prefix} {name} {request.job_name}")
    request.set_word("queue", settings.get("queue", line), prefix, queue)


def _slurm(settings: Settings, request: Request) -> None:
    _basics(settings, request, "#SBATCH", "-J", "-p")
    request.set_word("account", settings.get("account", line), "#SBATCH", "-A")
    _walltime(settings, request, read_time, "#SBATCH", "-t ")
    request.keeps("#SBATCH -n 1", "--ntasks", "--nodes")
    cpus, memory = settings.get("job_cpu", whole(0)), settings.get("job_mem", lambda it: plain_word(line(it)))
    if request.keeps(f"#SBATCH --cpus-per-task={cpus or request.cores}", "--cpus-per-task") and cpus:
        request.options.append(f"--cpus-per-task={cpus}")
    rounded = f"{math.ceil(request.memory / 2**30)}G" if request.memory >= 2**30 else f"{mebibytes(request.memory)}M"
    if request.keeps(f"#SBATCH --mem={memory or rounded}", "--mem", "--mem-per-cpu") and memory:
        request.options.append(f"--mem={memory}")
    if request.logs:
        stem = f"{request.logs}/{request.job_name or 'worker'}".replace("%", "%%").replace('"', '\\"')
        request.add("#SBATCH", f'-e "{stem}-%J.err"')
        request.add("#SBATCH", f'-o "{stem}-%J.out"')


def _sge(settings: Settings, request: Request) -> None:
    """Here `cores` and `memory` size the workers alone. Only `resource_spec` and the directives ask for anything."""
    _basics(settings, request, "#$", "-N", "-q")
    request.skip_options.append("-pe")
    if project := settings.get("project", line):
        request.add("#$", f"-P {project}")
    if spec := settings.get("resource_spec", line):
        request.add("#$", f"-l {spec}")
    _walltime(settings, request, _clock((1,), (3600, 60, 1)), "#$", "-l h_rt=")
    if request.logs:
        request.add("#$", f"-o {plain_word(request.logs, 'log_directory')}/")
    request.keeps("#$ -cwd", "-cwd")
    request.keeps("#$ -j y", "-j")


def _pbs(settings: Settings, request: Request) -> None:
    _basics(settings, request, "#PBS", "-N", "-q")
    account = settings.get("account", line) or os.environ.get("PBS_ACCOUNT")
    request.set_word("account", account, "#PBS", "-A")
    ours = ("-l select", "-l nodes", "-l mem", "-l pmem")
    if spec := settings.get("resource_spec", line):
        if settings.get("gpus", fields.gpus) and "gpu" not in spec.lower():
            raise ConfigError(f"gpus: resource_spec = {spec!r} is the whole request, so it must ask for the GPUs too")
        request.skip_options += ours
        request.add("#PBS", f"-l {spec}")
    else:
        rounded = math.ceil(request.memory / 2**30) if request.memory >= 10 * 2**30 else None
        memory = f"{rounded}GB" if rounded else f"{mebibytes(request.memory)}MB"
        request.keeps(f"#PBS -l select=1:ncpus={request.cores}:mem={memory}", *ours)
    _walltime(settings, request, _clock((1,), (60, 1), (3600, 60, 1)), "#PBS", "-l walltime=")
    if request.logs:
        folder = plain_word(request.logs, "log_directory")
        request.add("#PBS", f"-e {folder}/")
        request.add("#PBS", f"-o {folder}/")


def _lsf(settings: Settings, request: Request) -> None:
    _basics(settings, request, "#BSUB", "-J", "-q")
    project = settings.get("project", line)
    if project and " " in project:
        request.add("#BSUB", f'-P "{project}"')
    else:
        request.set("account", project, f'#BSUB -P "{project}"')
    _walltime(settings, request, _clock((60,), (3600, 60)), "#BSUB", "-W ")
    cpus, memory = settings.get("ncpus", whole(0)), settings.get("mem", size_or_zero)
    if request.keeps(f"#BSUB -n {cpus or request.cores}", "-n") and cpus:
        request.options.append(f"-n {cpus}")
    request.keeps('#BSUB -R "span[hosts=1]"', "span")
    # The limit is written with its unit, so `lsf_units` is not needed.
    request.skip_options += ["rusage", "-hl"]
    if request.keeps("#BSUB -M ", "-M") and memory:
        request.options.append(f"-M {mebibytes(memory)}MB")
    if request.logs:
        stem = plain_word(f"{request.logs}/{request.job_name or 'worker'}", "log_directory")
        request.add("#BSUB", f"-e {stem}-%J-%I.err")
        request.add("#BSUB", f"-o {stem}-%J-%I.out")


_CONDOR_SIZES = [
    ("Cores", "request_cpus", "MY.DaskWorkerCores"),
    ("Memory", "request_memory", "floor(MY.DaskWorkerMemory / 1048576)"),
    ("Disk", "request_disk", "floor(MY.DaskWorkerDisk / 1024)"),
]


def _htcondor(settings: Settings, request: Request) -> None:
    disk = settings.get("disk", size_or_zero)
    if disk is None:
        raise ConfigError("say how much disk a job needs, such as disk='1GB'")
    own = settings.get("job_extra_directives", _submit_lines) or {}
    named = {key.lower().replace("_", "") for key in (*own, *request.skips)}
    request.pool["job_name"] = request.job_name or None
    request.skip_options += [
        f"request_{what}" for what in ("cpus", "memory") if f"Request{what.title()}" in request.skips
    ]
    lines: dict[str, object] = {"request_disk": disk // 1024}
    # dask-jobqueue's own lines, where the user's refer to them or replace them.
    mentioned = " ".join(own.values())
    for name, value in (("MY.JobId", '"$(ClusterId).$(ProcId)"'), ("LogDirectory", request.logs)):
        if name in mentioned and value:
            lines[name] = value
    for what, key, expression in _CONDOR_SIZES:
        if f"MY.DaskWorker{what}" in own:
            lines[key] = expression
    for what, amount in (("Cores", request.cores), ("Memory", request.memory), ("Disk", disk)):
        if f"DaskWorker{what}" in mentioned:
            lines[f"MY.DaskWorker{what}"] = int(amount)
    if request.logs:
        stem = f"{request.logs}/worker-$(ClusterId)"
        lines |= {"output": f"{stem}.$(ProcId).out", "error": f"{stem}.$(ProcId).err", "log": f"{stem}.log"}
    kept = {key: value for key, value in lines.items() if key.lower().replace("_", "") not in named}
    request.options += [f"{key} = {value}" for key, value in (kept | own).items()]


def _submit_lines(value: Any) -> dict[str, str]:
    pairs: Iterable[Any] = value.items() if isinstance(value, Mapping) else value
    if not isinstance(pairs, Iterable) or not all(isinstance(it, list | tuple) and len(it) == 2 for it in pairs):
        raise ConfigError(
            f"{value!r} is not a table of submit commands; write it like {{'+JobFlavour': '\"espresso\"'}}"
        )
    return {fields.line(key): str(given) for key, given in pairs}


_QUEUED = {"queue": None, "walltime": "00:30:00"}
_PBS = System(
    "pbs",
    _QUEUED | dict.fromkeys(["account", "resource_spec"]),
    _pbs,
    "-l walltime",
    ("-l select", "-l nodes", "-l ncpus", "-l procs", "-l mem"),
    {"project": "account"},
)
SYSTEMS = {
    "slurm": System(
        "slurm",
        _QUEUED | dict.fromkeys(["account", "job_cpu", "job_mem"]),
        _slurm,
        "--time",
        ("--cpus-per-task", "--mem", "--mem-per-cpu", "--mem-per-gpu"),
        {"project": "account"},
    ),
    "sge": System("sge", _QUEUED | dict.fromkeys(["project", "resource_spec"]), _sge, "-l h_rt", ("-pe",)),
    "pbs": _PBS,
    "moab": _PBS,
    "lsf": System(
        "lsf",
        _QUEUED | {"walltime": "00:30"} | dict.fromkeys(["project", "ncpus", "mem", "lsf_units"]),
        _lsf,
        "-W",
        ("-n", "-M", "-nnodes"),
        site_defaults={"use_stdin": True},
    ),
    "htcondor": System(
        "htcondor",
        {"disk": None},
        _htcondor,
        "allowed_job_duration",
        ("request_cpus", "request_memory"),
        site_defaults={"submit_command_extra": None, "cancel_command_extra": None},
    ),
}
