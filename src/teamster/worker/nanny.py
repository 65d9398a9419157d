"""What Dask's nanny gives a worker. Ours has none, since the supervisor itself hosts the worker."""

import asyncio
import ctypes
import os
import signal
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

from teamster.journal.folder import RunFolder
from teamster.protocol import dask_config
from teamster.worker import environment
from teamster.worker.slot_pool import THREAD_VARIABLES

_CONFIGURED = "TEAMSTER_JOB_CONFIGURED"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_memory_watch: asyncio.Task[None] | None = None


def prepare_process(folder: RunFolder, own_variables: Collection[str]) -> bool:
    """Give this process Dask's configuration, and the variables that it names. False if it must restart for them."""
    job = environment.of_job()
    is_restarted = _CONFIGURED in environment.changed_names()
    if not is_restarted:  # importing Dask may import NumPy, which reads them once
        environment.change(thread_variables({"OMP_NUM_THREADS": 1}, own_variables, others="1"))
    import dask

    dask_config.inherit(folder)
    import_module("distributed")  # brings the defaults of its settings
    before = pre_spawn_variables(dask.config.get("distributed.nanny.pre-spawn-environ", None) or {}, own_variables, job)
    wanted = {name: job.get(name) for name in environment.changed_names()} | before
    if not is_restarted and any(os.environ.get(name) != value for name, value in wanted.items()):
        environment.change(wanted | {_CONFIGURED: "1"})
        return False
    after = dask.config.get("distributed.nanny.environ", None) or {}
    environment.change({name: job.get(name, str(value)) for name, value in after.items() if value is not None})
    if any(name.startswith("DASK_") for name in after):
        dask.config.refresh()
        dask_config.inherit(folder)
    is_default = os.environ.get(environment.TRIM_VARIABLE) == environment.TRIM_THRESHOLD
    if is_default and not job.keys() & {environment.TRIM_VARIABLE, "MALLOC_MMAP_THRESHOLD_"}:
        _reuse_small_buffers()
    return True


def _reuse_small_buffers() -> None:
    """With Dask's default, malloc maps new pages for every message, which doubles what relaying a batch costs."""
    with suppress(AttributeError):  # only the GNU C library has it
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 2**20)
        set_option(_M_TRIM_THRESHOLD, 2**22)


def pre_spawn_variables(
    configured: Mapping[str, object], own_variables: Collection[str], job: Mapping[str, str]
) -> dict[str, str]:
    """As in Dask, the job's own value of a variable wins, and there is always a fixed hash seed."""
    values = {
        name: job.get(name, str(value))
        for name, value in configured.items()
        if value is not None and name not in THREAD_VARIABLES
    }
    if values.get("PYTHONHASHSEED") in (None, "0", "random"):
        values["PYTHONHASHSEED"] = environment.HASH_SEED
    return values | thread_variables(configured, own_variables, others=configured.get("OMP_NUM_THREADS"))


def thread_variables(
    configured: Mapping[str, object], own_variables: Collection[str], others: object
) -> dict[str, str]:
    """Only a pool's own thread counts win: batch systems set them to all cores, but plain tasks run one to a core.

    `others` is for the libraries that `configured` does not name.
    """
    values = {}
    for name in THREAD_VARIABLES:
        value = configured.get(name, others)
        follows_pool = "OMP_NUM_THREADS" in own_variables and str(value) == "1"  # the libraries fall back on that one
        if name not in own_variables and value is not None and not follows_pool:
            values[name] = str(value)
    return values


def set_unless_configured(settings: Mapping[str, object]) -> None:
    """Replace Dask's defaults, but nothing that the user has changed."""
    import dask

    defaults = dask.config.merge(*dask.config.defaults)
    for key, value in settings.items():
        if dask.config.get(key, None) == dask.config.get(key, None, config=defaults):
            dask.config.set({key: value})


def with_nanny_preloads(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for Dask's `Worker`, which runs the nanny's preloads before its own."""
    import dask

    options = dict(options)
    modules: list[str] = []
    arguments: list[Any] = []
    for option, section in (("preload_nanny", "distributed.nanny"), ("preload", "distributed.worker")):
        names = options.pop(option, None) or dask.config.get(f"{section}.preload", None) or []
        names = [names] if isinstance(names, str) else names
        argv = options.pop(f"{option}_argv", None) or dask.config.get(f"{section}.preload-argv", None) or []
        is_for_each = bool(argv) and not isinstance(argv[0], str)
        modules += [os.path.expanduser(os.path.expandvars(it)) if it.endswith(".py") else it for it in names]
        arguments += argv if is_for_each else [argv] * len(names)
    return options | {"preload": modules, "preload_argv": arguments}


def watch_memory(limit: int | None) -> None:
    """End the process when plain tasks fill it, as a nanny would. A paused worker would otherwise stay so for good."""
    global _memory_watch
    if limit and _memory_watch is None:
        _memory_watch = asyncio.create_task(_end_when_memory_is_full(limit))


async def _end_when_memory_is_full(limit: int) -> None:
    import dask
    from dask.utils import format_bytes, parse_timedelta

    from teamster.dask_compat.task_loading import has_loaded_a_task

    share = dask.config.get("distributed.worker.memory.terminate")
    interval = parse_timedelta(dask.config.get("distributed.worker.memory.monitor-interval"))
    if not (share and interval):
        return
    process = psutil.Process()
    while not (has_loaded_a_task.is_set() and process.memory_info().rss > share * limit):
        await asyncio.sleep(interval)
    print(
        f"teamster: leaving: plain Dask tasks filled {share:.0%} of the worker's {format_bytes(limit)} of memory. "
        "Give the pool more `memory`, or use smaller partitions",
        file=sys.stderr,
        flush=True,
    )
    os.kill(os.getpid(), signal.SIGKILL)  # without a goodbye, so that Dask counts the death against the running tasks
