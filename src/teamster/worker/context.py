"""What a task can learn about itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from teamster.model.resources import DRIVER_POOL


@dataclass(frozen=True, kw_only=True)
class Context:
    pool: str = DRIVER_POOL
    job_id: str | None = None
    cores: int = 1
    memory: int | None = None
    """Bytes reserved for the task; None where nobody has said."""
    gpus: list[str] = field(default_factory=list)
    attempt: int = 1
    _seed: int = 0
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    hosts: list[str] = field(default_factory=lambda: [os.uname().nodename])
    """The nodes of the task's gang, in the order of its ranks, each once."""
    _directory: str = field(default=".", repr=False)
    _launcher: list[str] = field(default_factory=list, repr=False)
    _devices: list[list[str]] = field(default_factory=list, repr=False)

    @property
    def seed(self) -> int:
        """Differs between calls, and is the same for each of them in every run."""
        global seed_reads
        seed_reads += 1
        return self._seed

    @property
    def directory(self) -> Path:
        """A folder for outputs and checkpoints that outlives attempts. It is made on first use."""
        folder = Path(self._directory).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return folder


seed_reads = 0
"""Grows whenever a task looks at its seed, so that a pipeline can tell which results depend on theirs."""
_describe: Callable[[], Context] = Context
_slot_name: str | None = None


def context() -> Context:
    """The running task's place and resources. Outside a task it describes this process, with one core."""
    return _describe()


@contextmanager
def acting_as(describe: Callable[[], Context], slot: str | None = None) -> Iterator[None]:
    """Have `context()` answer with `describe()`. Most tasks never ask, so nothing is worked out beforehand."""
    global _describe, _slot_name
    before = _describe, _slot_name
    _describe, _slot_name = describe, slot
    try:
        yield
    finally:
        _describe, _slot_name = before


def slot_name() -> str:
    """A name that no other live process has, and that this slot's successor takes over."""
    return _slot_name or f"{os.uname().nodename}.{os.getpid()}"
