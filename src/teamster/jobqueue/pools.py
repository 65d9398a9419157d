"""From the arguments for a job to a pool."""

import json
import math
import os
import re
from typing import Any, NamedTuple

import dask

from teamster.backends.batch import BatchBackend
from teamster.backends.script import SH_SHEBANG
from teamster.dask_compat.deploy import usual_processes
from teamster.jobqueue.script_lines import read_script_lines
from teamster.jobqueue.settings import Settings, line, seconds, size_or_zero, whole
from teamster.jobqueue.systems import Request, System
from teamster.jobqueue.worker_args import WorkerArgs, read_worker_args
from teamster.model import fields
from teamster.model.config import expand_path
from teamster.model.errors import ConfigError
from teamster.model.pool import Pool, read_pool
from teamster.worker.connection import WORKER_OPTIONS

_USUAL_SHEBANGS = ("#!/usr/bin/env bash", "#!/bin/bash", "#!/usr/bin/env condor_submit")


class PoolSettings(NamedTuple):
    pool: Pool
    workers: WorkerArgs
    logs: str | None
    arguments: dict[str, Any]


def read_pool_settings(
    name: str, settings: Settings, system: System, backend: BatchBackend, own_processes: bool
) -> PoolSettings:
    """Unless `own_processes`, the number of processes is the cluster's, lowered to suit the pool's cores and GPUs."""
    cores, memory = settings.get("cores", whole(1)), settings.get("memory", size_or_zero)
    if cores is None or memory is None:
        raise ConfigError("say how many cores and how much memory each job has, such as cores=8, memory='24GB'")
    settings.get("worker_command", _check_worker_command)
    settings.get("death_timeout", seconds)
    workers = read_worker_args(settings.texts("worker_extra_args"))
    _take_lifetime_from_config(workers)
    gpus = settings.get("gpus", fields.gpus)
    processes = settings.get("processes", whole(1))
    if processes is None or not own_processes:
        processes = min(processes or usual_processes(cores), cores)
        processes = math.gcd(processes, gpus.number if gpus else 0)
    if workers.processes not in (None, processes):  # the command line kept the threads and memory of `processes`
        workers.dask = {"nthreads": max(cores // processes, 1), "memory_limit": memory // processes} | workers.dask

    if not memory:
        workers.dask.setdefault("memory_limit", 0)
    if (workers.processes or processes) > cores:
        raise ConfigError(
            f"{workers.processes or processes} processes need as many cores; raise `cores`. To ask the batch system "
            "for fewer, give its own argument, such as job_cpu or ncpus, or a directive"
        )

    script = read_script_lines(settings, backend)
    logs = settings.get("log_directory", _folder)
    request = Request(cores, memory, settings.get("job_name", line), logs, settings.texts("job_directives_skip"))
    system.translate(settings, request)
    for text in map(fields.line, script.directives):
        name_option = rf"(?:^|\s){backend.name_option}\s+(\"[^\"]*\"|'[^']*'|\S+)"
        if backend.name_option and (named := re.search(name_option, text)):  # the name must also carry the job's tag
            request.pool["job_name"] = named[1].strip("\"'")
            text = text.replace(named[0], "").strip()
        if text:
            request.options.append(text)
    theirs = backend.names_in([*request.options, *map(backend.spelled_out, request.skip_options)])
    if system.walltime_option in theirs:  # the batch system will tell when the job ends
        request.pool.pop("walltime", None)

    python = settings.get("python", line)
    launcher = python if python and re.search(r"[\s$`'\"]", python) else None
    shebang = script.shebang
    # With a template, sizes are left for the batch system to judge: it is not asked for those of the workers.
    is_usual = shebang in (None, *_USUAL_SHEBANGS) and not launcher and theirs.isdisjoint(system.size_options)
    setup = script.setup
    if folder := workers.local_directory or settings.get("local_directory", line):
        needs_quotes = re.fullmatch(r"[^'\"]* [^'\"]*", folder)  # otherwise it is left for the shell to expand
        setup.append("export DASK_TEMPORARY_DIRECTORY=" + (f'"{folder}"' if needs_quotes else folder))
    pool = request.pool | {
        "cores": cores,
        "memory": memory or None,
        "gpus": gpus,
        "processes": workers.processes or processes,
        "tags": (workers.resources | (settings.get("tags", fields.tags) or {})) or None,
        "setup": setup,
        "env": {WORKER_OPTIONS: json.dumps(workers.dask)} if workers.dask else None,
        "python": "python" if launcher else python or None,
        "options": request.options,
        "skip_options": request.skip_options,
        "template": None if is_usual else _template(shebang, launcher),
    }
    return PoolSettings(
        read_pool(name, pool, f"pool {name!r}", exact=True), workers, logs or None, dict(settings.given)
    )


def _take_lifetime_from_config(workers: WorkerArgs) -> None:
    """The driver replaces a job that has reached its lifetime, so Dask's worker must not close itself."""
    if duration := dask.config.get("distributed.worker.lifetime.duration", None):
        workers.dask["lifetime"] = 0
        workers.lifetime = workers.lifetime or seconds(duration)
    workers.stagger = workers.stagger or seconds(dask.config.get("distributed.worker.lifetime.stagger", None) or 0)


def _folder(path: object) -> str:
    text = line(path)
    return text and os.path.abspath(expand_path(text, "its path"))


def _check_worker_command(command: object) -> None:
    if command != "distributed.cli.dask_worker":
        raise ConfigError(
            f"Teamster runs its own worker, not {command!r}. For a worker on each GPU, give gpus=N and processes=N; "
            "to prepare workers, use --preload or a WorkerPlugin"
        )


def _template(shebang: str | None, launcher: str | None) -> str:
    """`python` may be a whole command line, such as one that enters a container."""
    if shebang in (None, *_USUAL_SHEBANGS):
        shebang = "#!/bin/bash"
    if not shebang or not SH_SHEBANG.match(shebang):
        raise ConfigError(
            f"shebang: {shebang!r} is not a shell of the sh family; use '#!/bin/bash -l' for a login shell"
        )
    command = f'{_as_text(launcher)} {{{{ command.partition(" ")[2] }}}}' if launcher else "{{ command }}"
    return f"#!{_as_text(shebang[2:])}\n{{{{ directives }}}}\n{{{{ setup }}}}\nexec {command}\n"


def _as_text(text: str) -> str:
    return text.replace("{", "{{ '{' }}")
