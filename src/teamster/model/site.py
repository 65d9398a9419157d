"""What a batch system tells about itself. Whatever it does not tell is None or empty, and bounds nothing."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Access = Literal["open", "restricted", "denied"]

_CHANGES_QUEUE = re.compile(r"(?:^|\s)(?:-[pqM]|--(?:partition|qos|clusters?|reservation)\b)")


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
class Minimum:
    """The smallest job that a queue takes. Sizes are per node."""

    nodes: int = 1
    cores: int = 1
    memory: int | None = None
    walltime: float | None = None


@dataclass(frozen=True)
class Queue:
    """A queue or partition."""

    nodes: tuple[Node, ...] = ()
    max_walltime: float | None = None
    default_walltime: float | None = None
    open: bool = True
    """False if the queue starts no jobs at present."""
    whole_nodes: bool = False
    """Whether a job gets all of each of its nodes, however little it asks for."""
    minimum: Minimum = Minimum()
    access: Access = "open"
    """`restricted` is hidden, or kept for some users of whom this one may not be one. `denied` is known to refuse."""
    schedules_memory: bool = True
    """False if the batch system knows nothing of its nodes' memory, so that a job must not ask for any."""
    warns_of_preemption: bool = False
    """Whether its jobs may be preempted, and then get some time to end first."""
    routes_to: tuple[str, ...] = ()
    """For a routing queue, which has no nodes of its own: the queues that it passes jobs on to, in order."""
    direct: bool = True
    """False if jobs reach it only through a routing queue."""


@dataclass(frozen=True)
class Limit:
    """A cap on what one user may have submitted."""

    most: int
    counts: Literal["jobs", "pending", "arrays"] = "jobs"
    queues: frozenset[str] | None = None
    """The queues that share the cap; None for all."""


@dataclass(frozen=True)
class Site:
    """The one model of a batch system, which `init`, routing, `doctor` and `why` all read."""

    queues: Mapping[str, Queue] = field(default_factory=dict)
    """By name."""
    default_queue: str = ""
    """The empty name stands for the whole system, where there are no queues or none is the default."""
    max_array: int | None = None
    limits: tuple[Limit, ...] = ()
    routes_jobs: bool = False
    """Whether the site is known to choose a queue for jobs that name none, such as by a submit plugin."""

    def queue(self, name: str | None) -> Queue:
        """What a job that names this queue can get. Several names with commas, and routing queues, add up."""
        return _combined(self.queues.get(each, Queue()) for each in self.destinations(name))

    def destinations(self, name: str | None) -> list[str]:
        """The queues in which a job that names this one may come to run."""
        found: list[str] = []
        seen: set[str] = set()
        waiting = (name or self.default_queue).split(",")
        while waiting:
            each = waiting.pop(0).strip()
            if each in seen:  # routing queues may lead to each other
                continue
            seen.add(each)
            if onward := self.queues.get(each, Queue()).routes_to:
                waiting[:0] = onward
            else:
                found.append(each)
        return found

    def any_queue(self) -> Queue:
        """What a job can get if the site chooses its queue."""
        return _combined(queue for queue in self.queues.values() if queue.access != "denied" and not queue.routes_to)


@dataclass(frozen=True)
class OptionEffects:
    """What a user's raw directives do to a job, as far as its backend can tell."""

    walltime: float | None = None
    memory: int | None = None
    """For each node."""
    memory_per_core: int | None = None
    whole_nodes: bool = False
    changes_queue: bool = False
    """Whether they may lead the job out of the pool's queue, or lift that queue's limits."""

    def memory_of(self, cores: int) -> int | None:
        """The memory that they fix for a node with so many cores."""
        return self.memory_per_core * cores if self.memory_per_core else self.memory


def guess_effects(options: Sequence[str]) -> OptionEffects:
    """For a backend that does not read its options: by the spellings that most batch systems share."""
    return OptionEffects(changes_queue=any(map(_CHANGES_QUEUE.search, options)))


def _combined(given: Iterable[Queue]) -> Queue:
    """One queue that allows whatever any of these allows."""
    queues = list(given)
    if len(queues) <= 1:
        return queues[0] if queues else Queue()
    walltimes = [queue.max_walltime or 0.0 for queue in queues]
    defaults = {queue.default_walltime for queue in queues}
    minimums = [queue.minimum for queue in queues]
    best_first: list[Access] = ["open", "restricted", "denied"]
    return Queue(
        nodes=tuple(node for queue in queues for node in queue.nodes) if all(queue.nodes for queue in queues) else (),
        max_walltime=max(walltimes) if all(walltimes) else None,
        default_walltime=defaults.pop() if len(defaults) == 1 else None,
        open=any(queue.open for queue in queues),
        whole_nodes=all(queue.whole_nodes for queue in queues),
        # One queue's minimum, whole: the least of each size might suit none of them.
        minimum=min(minimums, key=lambda least: (least.nodes, least.cores, least.memory or 0, least.walltime or 0)),
        warns_of_preemption=any(queue.warns_of_preemption for queue in queues),
        access=min((queue.access for queue in queues), key=best_first.index),
        schedules_memory=all(queue.schedules_memory for queue in queues),
    )
