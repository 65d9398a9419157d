"""What a task can learn about itself.

This module's path is a stored spelling: fingerprints name `teamster.worker.context:context`, and stored pickles may
name `Context` and its fields. Moving or renaming them would outdate users' results.
"""

import atexit
import os
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from teamster.model.errors import TeamsterError
from teamster.model.resources import DRIVER_POOL
from teamster.protocol.task_folders import new_attempt_id, remove_folder
from teamster.values.variables import SLOT_VARIABLE


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where a task runs, and what is reserved for it. `tm.context()` returns one; it is read-only.

    Attributes:
        pool: The name of the pool whose job runs the task.
        job_id: The batch system's id of that job. None outside a job.
        cores: The cores reserved for the task.
        memory: The bytes reserved for it, which `autosize` may have chosen. None if it has not asked for any.
        gpus: The device ids of its GPUs.
        attempt: 1 the first time that the task runs, 2 at its first retry, and so on.
        rank: Its number in its gang, from 0.
        size: The number of ranks in its gang.
        local_rank: Its number among the gang's ranks on this node.
        hosts: The nodes of its gang in the order of the ranks, each once.
        key: What names its branch of a pipeline. None outside a branch.
        seed: A number for seeding random generators.
        output: An empty folder for this attempt alone. It stays if the attempt succeeds.
        directory: A folder that all attempts share, for checkpoints.
        scratch: A folder on the node's own disk, removed after the attempt.

    Example:
        >>> here = tm.context()
        >>> tm.shell("sort -T {tmp} names.txt > {out}", tmp=here.scratch, out=here.output / "sorted.txt")
    """

    pool: str = DRIVER_POOL
    job_id: str | None = None
    cores: int = 1
    memory: int | None = None
    gpus: list[str] = field(default_factory=list)
    attempt: int = 1
    _seed: int = 0
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    hosts: list[str] = field(default_factory=lambda: [os.uname().nodename])
    _directory: str = field(default=".", repr=False)
    _output: str = field(default="", repr=False)

    @property
    def seed(self) -> int:
        """Differs between calls, and is the same for each of them in every run."""
        global seed_reads
        seed_reads += 1
        return self._seed

    @property
    def key(self) -> Any:
        """What names this branch of a pipeline: a dict's key, a file's path or a position.

        With several axes it is a tuple of these. Outside a branch it is None.
        """
        return _running.load_key()

    @property
    def output(self) -> Path:
        """An empty folder for this attempt alone, made on first use. The ranks of a gang share it.

        It stays if the attempt succeeds, and is removed if it fails. Outside a task it is one new folder for this
        process, in the current folder. A process that a task has spawned gets an error: pass the folder to it.
        """
        if not self._output and _running.describe is Context and SLOT_VARIABLE in os.environ:
            raise TeamsterError(
                "tm.context().output is not known in a process that a task has started. Take it in the task, and pass "
                "it to the process as an argument"
            )
        folder = Path(self._output or _output_of_process()).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        _running.output_name = folder.name
        return folder

    @property
    def scratch(self) -> Path:
        """A folder on the node's own disk, made on first use and removed after the attempt. Each rank has its own.

        It lies in `[site] scratch`, or else in the job's `TMPDIR`. Outside a task it lasts until this process ends.
        """
        return Path(_running.make_scratch())

    @property
    def directory(self) -> Path:
        """A folder that outlives attempts, for checkpoints. It is made on first use."""
        folder = Path(self._directory).absolute()
        if not folder.is_dir():
            _running.note_new_directory()
            folder.mkdir(parents=True, exist_ok=True)
        return folder


@dataclass(frozen=True, kw_only=True)
class RankContext(Context):
    """The context of a gang's rank. Rank 0 also knows what `tm.mpi` needs to start a program on all ranks."""

    launcher: list[str] = field(default_factory=list, repr=False)
    local_size: int = field(default=1, repr=False)
    gpus_by_rank: list[list[str]] = field(default_factory=list, repr=False)


seed_reads = 0
"""Grows whenever a task looks at its seed, so that a pipeline can tell which results depend on theirs."""


@cache
def _output_of_process() -> str:
    return os.path.abspath(f"teamster-output.{new_attempt_id()}")


@cache
def _scratch_of_process() -> str:
    folder, owner = tempfile.mkdtemp(prefix="teamster-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            remove_folder(folder)

    return folder


@dataclass
class _Running:
    """How this process answers for the task that it runs."""

    describe: Callable[[], Context] = Context
    slot_name: str | None = None
    make_scratch: Callable[[], str] = _scratch_of_process
    identify_batch: Callable[[], Hashable] = lambda: None
    note_new_directory: Callable[[], None] = lambda: None
    load_key: Callable[[], Any] = lambda: None
    output_name: str = ""


_running = _Running()


def context() -> Context:
    """Return the running task's `Context`: where it runs, what is reserved for it, and its folders.

    Outside a task it describes this process, with one core, so a function can also be called directly.

    Example:
        >>> def count(path):
        ...     return tm.shell("pigz -dc -p {cores} {path} | wc -l", cores=tm.context().cores, path=path)
    """
    return _running.describe()


@contextmanager
def acting_as(
    describe: Callable[[], Context],
    slot: str | None = None,
    make_scratch: Callable[[], str] = _scratch_of_process,
    identify_batch: Callable[[], Hashable] = lambda: None,
    note_new_directory: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Have `context()` answer with `describe()`. Most tasks never ask, so nothing is worked out beforehand."""
    global _running
    before, _running = _running, _Running(describe, slot, make_scratch, identify_batch, note_new_directory)
    try:
        yield
    finally:
        _running = before


@contextmanager
def with_key(load: Callable[[], Any]) -> Iterator[None]:
    """Have `context().key` answer with `load()`."""
    before, _running.load_key = _running.load_key, load
    try:
        yield
    finally:
        _running.load_key = before


def take_output_name() -> str:
    """The name of the output folder that was asked for since the last call of this, if any."""
    name, _running.output_name = _running.output_name, ""
    return name


def batch_identity() -> Hashable:
    """Equal for calls of one target only if they have the same pool, reservation and attempt. None if unknown."""
    return _running.identify_batch()


def slot_name() -> str:
    """A name that no other live process has, and that the slot which replaces this one reuses."""
    return _running.slot_name or f"{os.uname().nodename}.{os.getpid()}"
