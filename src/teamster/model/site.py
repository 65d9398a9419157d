"""What a batch system tells about itself. Whatever it does not tell is None or empty, and bounds nothing."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from teamster.model.shape import Shape

Access = Literal["open", "restricted", "denied"]
ACCESS_BEST_FIRST: tuple[Access, ...] = ("open", "restricted", "denied")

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

    def holds(self, shape: Shape) -> bool:
        sizes = [(self.cores, shape.cores), (self.memory, shape.memory or 0), (self.gpus, shape.gpus.number)]
        return all(has is None or needs <= has for has, needs in sizes)


@dataclass(frozen=True)
class Minimum:
    """The smallest job that a queue takes. Sizes are per node."""

    nodes: int = 1
    cores: int = 1
    memory: int | None = None
    walltime: float | None = None
    gpus: int = 0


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

    def admits(self, shape: Shape) -> bool:
        """Whether nothing that is known of the queue keeps such a job out."""
        least = self.minimum
        if self.access == "denied":
            return False
        if shape.nodes < least.nodes or shape.cores < least.cores or shape.gpus.number < least.gpus:
            return False
        if shape.memory and shape.memory < (least.memory or 0):
            return False
        if shape.walltime and not (least.walltime or 0) <= shape.walltime <= (self.max_walltime or math.inf):
            return False
        return any(node.holds(shape) for node in self.nodes or [Node()])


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
    walltime_limits: tuple[float, ...] = ()
    """Those of the user's accounts and QOS. Which of them applies to a job is not known."""

    def queue(self, name: str | None) -> Queue:
        """What a job that names this queue can get. Several names with commas, and routing queues, add up."""
        return _combined(self.queues.get(each, Queue()) for each in self.destinations(name))

    def destinations(self, name: str | None) -> list[str]:
        """The queues in which a job that names this one may come to run."""
        found: list[str] = []
        seen: set[str] = set()
        waiting = self._names(name)
        while waiting:
            each = waiting.pop(0)
            if each in seen:  # routing queues may lead to each other
                continue
            seen.add(each)
            if onward := self.queues.get(each, Queue()).routes_to:
                waiting[:0] = onward
            else:
                found.append(each)
        return found

    def is_routing(self, name: str | None) -> bool:
        return self.destinations(name) != self._names(name)

    def routes_into(self, name: str | None) -> list[str]:
        """The routing queues that a job may name to reach this queue."""
        routing = [each for each, queue in self.queues.items() if queue.routes_to and queue.direct]
        return [each for each in routing if name in self.destinations(each)]

    def limits_on(self, name: str | None, shape: Shape) -> list[Limit]:
        """The caps on such jobs in this queue. Behind a routing queue, also those of their roomiest destination.

        The routing queue accepts any array, but one that is too large for every destination never leaves it.
        """
        name = name or self.default_queue
        limits = [limit for limit in self.limits if limit.queues is None or name in limit.queues]
        if not (self.limits and self.is_routing(name)):
            return limits
        onward = [
            [limit for limit in self.limits if limit.queues and each in limit.queues]
            for each in self.destinations(name)
            if self.queue(each).admits(shape)
        ]
        return limits + max(onward, key=lambda caps: min((cap.most for cap in caps), default=math.inf), default=[])

    def _names(self, name: str | None) -> list[str]:
        """Several names are separated by commas or, on LSF, by spaces."""
        return re.findall(r"[^,\s]+", name or self.default_queue) or [""]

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
    return Queue(
        nodes=tuple(node for queue in queues for node in queue.nodes) if all(queue.nodes for queue in queues) else (),
        max_walltime=max(walltimes) if all(walltimes) else None,
        default_walltime=defaults.pop() if len(defaults) == 1 else None,
        open=any(queue.open for queue in queues),
        whole_nodes=all(queue.whole_nodes for queue in queues),
        # One queue's minimum, whole: the least of each size might suit none of them.
        minimum=min(minimums, key=lambda least: (least.nodes, least.cores, least.memory or 0, least.walltime or 0)),
        warns_of_preemption=any(queue.warns_of_preemption for queue in queues),
        access=min((queue.access for queue in queues), key=ACCESS_BEST_FIRST.index),
        schedules_memory=all(queue.schedules_memory for queue in queues),
    )
