"""What a batch system tells about itself. Whatever it does not tell is None or empty, and bounds nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Node:
    """One kind of machine."""

    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None
    gpu_models: tuple[str, ...] = ()
    number: int | None = None
    """How many of this kind the queue has."""


@dataclass(frozen=True)
class Queue:
    nodes: tuple[Node, ...] = ()
    max_walltime: float | None = None
    default_walltime: float | None = None
    open: bool = True
    """False if the queue starts no jobs at present."""


@dataclass(frozen=True)
class Limit:
    """A cap on what one user may have submitted."""

    most: int
    counts: Literal["jobs", "pending", "arrays"] = "jobs"
    queues: frozenset[str] | None = None
    """The queues that share the cap; None for all."""


@dataclass(frozen=True)
class Site:
    queues: Mapping[str, Queue] = field(default_factory=dict)
    """By name. Jobs that name no queue are bounded by the entry for `default_queue`."""
    default_queue: str = ""
    """The empty name stands for the whole system, where there are no queues or none is the default."""
    max_array: int | None = None
    limits: tuple[Limit, ...] = ()

    def queue(self, name: str | None) -> Queue:
        return self.queues.get(name or self.default_queue, Queue())
