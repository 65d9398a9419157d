"""The keyword arguments of the public functions, as type checkers and `help` show them.

The values are checked at run time by `RESOURCE_CHECKS` and `POOL_CHECKS`, whose keys are the same.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, Literal, Never, TypeAlias, TypedDict, TypeVar

from teamster.model.units import Bytes, Seconds

Size: TypeAlias = str | Bytes
Time: TypeAlias = str | timedelta | Seconds
Lines: TypeAlias = str | Sequence[str]
Place: TypeAlias = str | os.PathLike[str] | Literal[False]

Computed = TypeVar("Computed")
Documented = TypeVar("Documented", bound=Callable[..., Any])


class KeysBesidesPool(TypedDict, Generic[Computed], total=False):
    """What a task can ask of a given pool. `Computed` is what else may stand for a value. None leaves a key unset."""

    cores: int | Computed | None
    memory: Size | Computed | None
    gpus: float | str | Computed | None
    duration: Time | Computed | None
    timeout: Time | Computed | None
    tags: Mapping[str, float] | Computed | None
    ranks: int | Computed | None
    retries: int | Computed | None
    grow: bool | Computed | None
    autosize: bool | Computed | None
    priority: int | Computed | None
    max_parallel: int | Computed | None
    fresh: bool | Computed | None
    initializer: Callable[[], object] | str | None
    dedicated: bool | Computed | None
    job_name: str | Computed | None
    options: Lines | Computed | None
    echo: bool | Computed | None
    checkpoint: str | os.PathLike[str] | Callable[..., str | os.PathLike[str] | None] | None
    notice: Time | Computed | None
    conda: Place | None
    container: Place | None
    modules: Lines | None
    env: Mapping[str, str | float | os.PathLike[str]] | None
    python: Place | None


class ResourceKeys(KeysBesidesPool[Computed], total=False):
    """All that a task can ask for."""

    pool: Lines | Computed | None


class FixedResourceKeys(ResourceKeys[Never], total=False):
    """The resources of a submitted task: plain values."""


class ComputedResourceKeys(ResourceKeys[Callable[..., Any]], total=False):
    """The resources of a target: each may also be a function of the target's arguments."""


RESOURCE_HELP = """\
cores: How many cores the task uses (1). It also sets the thread counts of OpenMP, BLAS and the like.
memory: How much memory to reserve, such as "16GB".
gpus: A count, a share of one GPU such as 0.25, or a model and either, such as "a100:4".
duration: How long one attempt may need, such as "2h". It guides placement and scaling, and never kills.
timeout: Kill an attempt that has run so long.
tags: Site resources that are counted, such as {"scratch": 1}: for each worker, or in all by `limits`.
pool: The pool to run in, or several to choose from. "driver" is this machine.
ranks: Run on so many processes at once. The other keys are then per rank.
retries: Further attempts after an exception, a crash or a timeout (0).
grow: Whether to try again with more memory after running out (True).
autosize: Learn `memory` and `duration` from history. What is asked is then only the first guess (False).
priority: Higher goes first (0).
max_parallel: Run at most so many of this target's, view's or function's tasks at once.
fresh: Whether to run in a new process (True with GPUs, unless it has an `initializer`).
initializer: A function, or "module:function", that runs once in each process that runs these tasks.
dedicated: Whether to run in a job of its own, exactly its size (False).
job_name: A name for its job.
options: Raw directives for its job.
echo: Whether its output also goes to the driver (True for ranks).
checkpoint: Its own folder or file of checkpoints, or a function of its arguments. A change there is progress.
notice: How long before its job's walltime it gets SIGTERM (2 minutes, or a tenth of a short walltime).
conda: An environment file, or the folder of a conda environment, for the programs that the task starts.
container: An image file or folder, or a URL, in which `tm.shell` and `tm.mpi` run.
modules: Environment modules to load.
env: Variables for the task.
python: An interpreter for the function itself, inside the other software (the job's).
"""


class PoolKeys(TypedDict, total=False):
    """The settings of a pool. None leaves a key unset."""

    queue: str | None
    account: str | None
    cores: int | None
    memory: Size | None
    gpus: int | str | None
    max_cores: int | None
    max_memory: Size | None
    max_gpus: int | str | None
    walltime: Time | None
    tags: Mapping[str, float] | None
    nodes: int | None
    processes: int | None
    min_jobs: int | None
    max_jobs: int | None
    idle_timeout: Time | None
    max_tasks: int | None
    setup: Lines | None
    env: Mapping[str, str | float | os.PathLike[str]] | None
    python: str | os.PathLike[str] | None
    options: Lines | None
    skip_options: Lines | None
    job_name: str | None
    template: str | os.PathLike[str] | None


POOL_HELP = """\
queue: The queue or partition (the site's default).
account: The account to charge (the site's default).
cores: The cores of every job.
memory: The memory of every job, such as "64GB".
gpus: The GPUs of every job: a count, or a model and a count such as "a100:4".
max_cores: A bound on the cores of a fitted job.
max_memory: A bound on the memory of a fitted job.
max_gpus: A bound on the GPUs of a fitted job.
walltime: How long a job may run, such as "4h".
tags: What each worker has of site resources, such as {"scratch": 2}.
nodes: The nodes in a job, each with its own workers (1).
processes: The workers on a node, which share it evenly (1).
min_jobs: Keep at least so many jobs (0).
max_jobs: Have at most so many jobs (the cluster's limit, or 100).
idle_timeout: A job that has had nothing to do for so long leaves ("60s").
max_tasks: A job ends after so many tasks.
setup: Shell lines that run before the worker.
env: Variables for the job.
python: The interpreter of the job (the driver's).
options: Raw directives, which replace Teamster's for the same option.
skip_options: Teamster's directives to leave out, by name.
job_name: The name of the jobs.
template: A Jinja template for the script: a file, or text that starts with "#!".
"""


def lists_keys(documented: Documented) -> Documented:
    """Fill in the line `{resources}` or `{pool}` of a docstring, so that each key is described in one place."""
    text = inspect.cleandoc(documented.__doc__ or "")
    for name, keys in (("resources", RESOURCE_HELP), ("pool", POOL_HELP)):
        text = text.replace(f"    {{{name}}}", textwrap.indent(keys, "    ").rstrip())
    documented.__doc__ = text
    return documented
