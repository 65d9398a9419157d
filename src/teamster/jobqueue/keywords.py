"""The keyword arguments of the cluster classes, as type checkers and `help` show them."""

import inspect
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict, TypeVar

Size: TypeAlias = str | float
Time: TypeAlias = str | float | timedelta
Folder: TypeAlias = str | os.PathLike[str]
Texts: TypeAlias = str | Iterable[Any]
Documented = TypeVar("Documented", bound=type)


class JobKeys(TypedDict, total=False):
    """What every batch system's jobs take. None leaves a key to Dask's configuration."""

    cores: int | None
    memory: Size | None
    processes: int | None
    job_name: str | None
    python: Folder | None
    shebang: str | None
    job_script_prologue: Texts | None
    job_extra_directives: Texts | None
    job_directives_skip: Texts | None
    worker_extra_args: Texts | None
    worker_command: str | None
    local_directory: Folder | None
    log_directory: Folder | None
    death_timeout: Time | None
    nanny: bool | None
    gpus: int | str | None
    tags: Mapping[str, float] | None
    # Older spellings.
    env_extra: Texts | None
    job_extra: Texts | None
    header_skip: Texts | None
    extra: Texts | None


class ClusterKeys(JobKeys, total=False):
    name: str | None
    asynchronous: bool
    config_name: str | None
    interface: str | None
    protocol: str | None
    security: bool | None
    scheduler_options: Mapping[str, Any] | None
    shared_temp_directory: Folder | None
    silence_logs: str | int | None
    # Taken only with their defaults.
    scheduler_cls: type
    host: None
    dashboard_address: None


class QueueKeys(TypedDict, total=False):
    queue: str | None
    project: str | None
    walltime: Time | None


class SlurmKeys(ClusterKeys, QueueKeys, total=False):
    account: str | None
    job_cpu: int | None
    job_mem: str | int | None


class SgeKeys(ClusterKeys, QueueKeys, total=False):
    resource_spec: str | None


class PbsKeys(ClusterKeys, QueueKeys, total=False):
    account: str | None
    resource_spec: str | None


class LsfKeys(ClusterKeys, QueueKeys, total=False):
    ncpus: int | None
    mem: Size | None
    lsf_units: str | None
    use_stdin: bool | None


class HTCondorKeys(ClusterKeys, total=False):
    disk: Size | None
    submit_command_extra: Texts | None
    cancel_command_extra: Texts | None


class AddedPoolKeys(JobKeys, QueueKeys, total=False):
    """Those for jobs, of all batch systems. A cluster takes its own system's."""

    account: str | None
    job_cpu: int | None
    job_mem: str | int | None
    resource_spec: str | None
    ncpus: int | None
    mem: Size | None
    lsf_units: str | None
    disk: Size | None


_COMMON = """\
Parameters of every batch system, which default to its `jobqueue` section in Dask's configuration:
    cores, memory: The size of a job, such as 8 and "24GB". Both are needed.
    processes: How many workers share a job.
    gpus, tags: A job's GPUs, and other resources that its workers offer.
    n_workers: How many workers to start with. Without it there are none until `scale` or `adapt`.
    name: What the workers' names start with.
    job_name: The name of the jobs in the queue.
    job_extra_directives, job_directives_skip: Directives to add, and parts of those to leave out.
    job_script_prologue: Shell lines to run before the workers. Directives at its top count.
    shebang, python: The script's first line, and the command that starts Python.
    worker_extra_args: Options of `dask worker`, such as ["--resources", "licence=1"].
    local_directory, log_directory: Where workers spill data, and where jobs write their logs.
    shared_temp_directory: A folder that the nodes can see, for the run's files.
    interface: The network interface, such as "ib0".
    scheduler_options: Arguments of Dask's scheduler, such as {"dashboard": True}.
    config_name: Another section of Dask's configuration to read.
    asynchronous: Whether methods return something to await.
    env_extra, job_extra, header_skip, extra: Older names of `job_script_prologue`, `job_extra_directives`,
        `job_directives_skip` and `worker_extra_args`.
    loop, silence_logs, nanny, death_timeout, protocol, security: Accepted, and not needed.
    job_cls, scheduler_cls, worker_command, host, dashboard_address: Refused, with what to do instead."""


def lists_common_parameters(cluster: Documented) -> Documented:
    """Fill the line `{common}` of a class's docstring."""
    cluster.__doc__ = inspect.cleandoc(cluster.__doc__ or "").replace("{common}", _COMMON)
    return cluster
