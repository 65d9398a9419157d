"""The job that one pool would start for one task, or what the pool lacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from teamster.model.fields import Gpus, GpuShare
from teamster.model.pool import ExactPool, Pool
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.model.site import Minimum, Node, OptionEffects, Queue, Site, guess_effects
from teamster.model.units import MIB, counted, format_memory, format_time

WALLTIME_STEP = 1800
"""Fitted walltimes are multiples of this. Shorter jobs would spend too much of their time on starting."""
WALLTIME_FACTOR = 1.5
WALLTIME_MARGIN = 300
"""A fitted walltime allows for the task's duration times the factor, plus so many seconds."""


class Lacks(Exception):
    """Completes the sentence "the pool ..."."""


def round_up(amount: float) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few shapes keep arrays large, and waste at most a third."""
    power = 2 ** max(math.ceil(math.log2(max(amount, 1))), 0)
    return power * 3 // 4 if power >= 4 and amount <= power * 3 // 4 else int(power)


@dataclass(frozen=True)
class Fitter:
    """Fits jobs to tasks at one site. It has no state, so any thread may use it."""

    site: Site
    overhead: int
    """The memory that a worker needs for itself."""
    spans_nodes: bool = True
    read_options: Callable[[Sequence[str]], OptionEffects] = guess_effects

    def effects(self, pool: Pool, task: Resources) -> OptionEffects:
        return self.read_options((*pool.options, *task.options))

    def queue(self, pool: Pool, task: Resources, routed: bool = False) -> Queue:
        """What bounds the pool's jobs. With `routed`, a pool that names no queue is bounded by them all."""
        effects = self.effects(pool, task)
        if pool.template or effects.changes_queue:
            return Queue()
        queue = self.site.any_queue() if self._may_go_anywhere(pool, routed) else self.site.queue(pool.queue)
        return replace(queue, whole_nodes=True) if effects.whole_nodes else queue

    def _may_go_anywhere(self, pool: Pool, routed: bool) -> bool:
        """Never with a default queue that routes, since that silently drops a job which fits no destination."""
        return routed and not pool.queue and not self.site.is_routing(None)

    def fit(self, name: str, pool: Pool, task: Resources, routed: bool = False) -> Shape:
        """Raises `Lacks`."""
        queue, effects = self.queue(pool, task, routed), self.effects(pool, task)
        if pool.template or effects.changes_queue or self._may_go_anywhere(pool, routed):
            return self._fit_in(queue, self._place(pool, routed), name, pool, task)
        if not (routed or self.site.queues.get(pool.queue or "", Queue()).direct):
            raise Lacks(f"names the queue {pool.queue!r}, which takes jobs only from a routing queue")
        shape = self._fit_in(queue, self._place(pool, routed), name, pool, task)
        if not self.site.is_routing(pool.queue):
            return shape
        destinations = {each: self.site.queue(each) for each in self.site.destinations(pool.queue)}
        if any(destination.admits(shape) for destination in destinations.values()):
            return shape

        # A routing queue drops a job that no single destination takes, so the job is fitted to each in turn.
        reasons = []
        for each, destination in destinations.items():
            bounds = replace(destination, whole_nodes=destination.whole_nodes or effects.whole_nodes)
            try:
                shape = self._fit_in(bounds, f"queue {each!r}", name, pool, task)
                if destination.admits(shape):
                    return shape
                raise Lacks("is not allowed there" if destination.access == "denied" else "has jobs that are too small")
            except Lacks as lack:
                reasons.append(f"for {each!r} it {lack}")
        routing = pool.queue or self.site.default_queue
        raise Lacks(f"fits no destination of the routing queue {routing!r}: {'; '.join(reasons)}")

    def _fit_in(self, queue: Queue, place: str, name: str, pool: Pool, task: Resources) -> Shape:
        effects = self.effects(pool, task)
        fixed_walltime = effects.walltime
        lacks = _pool_lacks(pool, task, queue, fixed_walltime)
        if lacks:
            raise Lacks(" and ".join(lacks))
        shapes, reasons = [], []
        for node in sorted(queue.nodes or [Node()], key=lambda node: (node.memory or 0, node.cores or 0)):
            try:
                shape = _on_node(name, pool, task, node, self.overhead)
            except Lacks as lack:
                reasons.append(str(lack))
                continue
            if queue.whole_nodes and not (shape.dedicated or isinstance(pool, ExactPool)):
                shape = _filling(node, shape, pool, task, effects, self.overhead)
            shapes.append(shape)
        if not shapes:
            raise Lacks(f"{reasons[-1]} in {place}")
        # The smallest node is the likeliest to be free, unless it takes more of them or leaves the worker no room.
        shape = min(shapes, key=lambda shape: (shape.nodes, -shape.overhead))
        shape = shape._replace(
            walltime=fixed_walltime or _walltime(pool, task, queue, self._time_limits(pool, effects))
        )
        if not isinstance(pool, ExactPool):
            shape = _at_least(queue.minimum, shape, pool, queue)
            shape = shape._replace(walltime=fixed_walltime or shape.walltime)
        self._check_nodes(shape, queue)

        is_fitted = shape.walltime and not (fixed_walltime or pool.walltime)
        return shape._replace(
            memory=shape.memory and int(shape.memory),
            walltime=shape.walltime and float(shape.walltime),
            shortened=bool(is_fitted and (shape.walltime or 0) < (queue.default_walltime or math.inf)),
        )

    def _time_limits(self, pool: Pool, effects: OptionEffects) -> list[float]:
        """The limits that may apply to the pool's jobs, besides that of the queue which they are known to go to."""
        limits = list(self.site.walltime_limits)
        if pool.template or effects.changes_queue:
            limits += [queue.max_walltime for queue in self.site.queues.values() if queue.max_walltime]
        return limits

    def _place(self, pool: Pool, routed: bool) -> str:
        name = pool.queue or self.site.default_queue
        if not name or self._may_go_anywhere(pool, routed):
            return "the site"
        if not self.site.is_routing(name):
            return f"queue {name!r}"
        return f"the queues that {name!r} routes to ({', '.join(self.site.destinations(name))})"

    def _check_nodes(self, shape: Shape, queue: Queue) -> None:
        if shape.nodes > 1 and not self.spans_nodes:
            raise Lacks(f"would need jobs of {shape.nodes} nodes, and this backend cannot span nodes")
        known = [node.number for node in queue.nodes]
        if known and None not in known and shape.nodes > (total := sum(filter(None, known))):
            raise Lacks(f"would need {shape.nodes} nodes, and its queue has {total}")


def _pool_lacks(pool: Pool, task: Resources, queue: Queue, fixed_walltime: float | None) -> list[str]:
    lacks = []
    split = 1 if task.dedicated or task.ranks else pool.processes
    each = " per worker" if split > 1 else ""
    cores, memory, gpus = pool.cores or pool.max_cores, pool.memory or pool.max_memory, _gpu_bound(pool)
    if cores and task.cores > cores // split:
        lacks.append(f"has at most {counted(cores // split, 'core')}{each}")
    if memory and task.memory and task.memory > memory // split:
        lacks.append(f"has at most {format_memory(memory // split)}{each}")
    if task.gpus:
        if gpus is None:
            # A fitted pool may ask for GPUs, unless nothing suggests that there are any.
            if pool.cores or pool.memory or not (task.pool or queue.nodes or not vars(pool)):
                lacks.append("has no GPUs")
        elif task.gpus.number > gpus.number // split:
            lacks.append(f"has at most {counted(gpus.number // split, 'GPU')}{each}" if gpus else "has no GPUs")
        elif task.gpus.model and gpus.model and task.gpus.model.lower() != gpus.model.lower():
            lacks.append(f"has {gpus.model} GPUs")
    for tag, amount in task.tags:
        if amount > pool.tags.get(tag, 0):
            lacks.append(f"has only {tag}={pool.tags[tag]:g}" if tag in pool.tags else f"has no tag {tag!r}")
    longest = queue.max_walltime
    if fixed_walltime:
        if task.duration and task.duration > fixed_walltime:
            lacks.append(f"has jobs of {format_time(fixed_walltime)}, as set in its `options`")
    elif pool.walltime and longest and pool.walltime > longest:
        lacks.append(f"has a walltime of {format_time(pool.walltime)}, but its queue allows {format_time(longest)}")
    elif task.duration and (longest := pool.walltime or longest) and task.duration > longest:
        lacks.append(f"has jobs of at most {format_time(longest)}")
    longest = fixed_walltime or pool.walltime or queue.max_walltime
    if task.notice and longest and task.notice >= longest:
        lacks.append(f"has jobs of at most {format_time(longest)}, which `notice` would use up")
    return lacks


def _gpu_bound(pool: Pool) -> Gpus | None:
    return pool.gpus if pool.gpus is not None else pool.max_gpus


def _walltime(pool: Pool, task: Resources, queue: Queue, possible_limits: Sequence[float]) -> float | None:
    """A job that states its time can be backfilled, and need not wait until after a maintenance."""
    if pool.walltime or not task.duration:
        return pool.walltime
    needed = task.duration * WALLTIME_FACTOR + WALLTIME_MARGIN + (task.notice or 0)
    # The margin alone must not get a job refused.
    limits = [limit for limit in possible_limits if limit >= task.duration]
    walltime = _least(round_up(needed / WALLTIME_STEP) * WALLTIME_STEP, queue.max_walltime or None, *limits)
    if queue.default_walltime and needed <= queue.default_walltime:
        return min(walltime, queue.default_walltime)
    return walltime


def _on_node(name: str, pool: Pool, task: Resources, node: Node, overhead: int) -> Shape:
    bound = _gpu_bound(pool)
    model = task.gpus.model or (bound.model if bound else None)
    _check_node(Resources(cores=task.cores, memory=task.memory, gpus=task.gpus), model, node, "has")
    shape = Shape(name, tags=tuple(sorted(pool.tags.items())), job_name=task.job_name, options=task.options)
    if task.dedicated or task.ranks:
        return _exact_job(shape, pool, task, node, model, overhead)
    sized = Resources(cores=pool.cores or 1, memory=pool.memory, gpus=pool.gpus or Gpus())
    _check_node(sized, model, node, f"asks for jobs of {sized}, but has")
    return _shared_job(shape, pool, task, node, model, overhead)


def _bounds(pool: Pool, node: Node) -> tuple[float, float, float]:
    """The most cores, memory and GPUs that the pool's jobs can have on such a node."""
    gpus = _gpu_bound(pool)
    return (
        _least(pool.cores, pool.max_cores, node.cores),
        _least(pool.memory, pool.max_memory, node.memory),
        _least(None if gpus is None else gpus.number, node.gpus),
    )


def _exact_job(shape: Shape, pool: Pool, task: Resources, node: Node, model: str | None, overhead: int) -> Shape:
    """A job for one task or one gang alone, on as few nodes as hold it."""
    max_cores, max_memory, max_gpus = _bounds(pool, node)
    memory = task.memory
    if not memory and pool.memory and pool.cores:
        memory = pool.memory * task.cores // pool.cores
    ranks = task.ranks or 1
    sizes: list[tuple[float, float]] = [
        (max_cores, task.cores),
        (max_memory, memory or 0),
        (max_gpus, task.gpus.number),
    ]
    sizes += [(pool.tags[tag], amount) for tag, amount in task.tags]
    fitting_a_node = [have // need for have, need in sizes if need and have < math.inf]
    nodes = math.ceil(ranks / int(min([ranks, *fitting_a_node])))
    each = math.ceil(ranks / nodes)
    gpus = Gpus(each * task.gpus.number, model) if task.gpus else Gpus()
    shape = shape._replace(cores=each * task.cores, gpus=gpus, nodes=nodes, ranks_per_node=each, dedicated=True)
    if memory is None:
        return shape._replace(memory=pool.memory)
    total = int(min(each * memory + overhead, max_memory))
    return shape._replace(memory=total, overhead=total - each * memory)


def _shared_job(shape: Shape, pool: Pool, task: Resources, node: Node, model: str | None, overhead: int) -> Shape:
    """Where the pool fixes cores or GPUs, the other sizes are fitted to as many tasks as those can run."""
    max_cores, max_memory, max_gpus = _bounds(pool, node)
    split = pool.processes
    together = _tasks_per_worker(pool, task, max_cores, max_memory - split * overhead) * split
    cores = pool.cores or int(min(round_up(together * task.cores), max_cores))
    gpus = Gpus()
    if pool.gpus or task.gpus:
        wanted = task.gpus.devices_for(together // split) * split
        gpus = Gpus(pool.gpus.number if pool.gpus else int(min(wanted, max_gpus)), model)
    shape = shape._replace(cores=cores, gpus=gpus, nodes=pool.nodes, processes=split)
    if shape.worker_gpus < task.gpus.number or (task.memory or 0) * split > max_memory:
        raise Lacks(f"has nodes that are too small for {counted(split, 'worker')} with such a task")
    if pool.memory or not task.memory:
        return shape._replace(memory=pool.memory)
    total = int(min(round_up((together * task.memory + split * overhead) / MIB) * MIB, max_memory))
    return shape._replace(memory=total, overhead=min(split * overhead, total - split * task.memory))


def _tasks_per_worker(pool: Pool, task: Resources, max_cores: float, max_memory: float) -> int:
    """How many such tasks each worker of a shared job is sized for."""
    split = pool.processes
    counts = []
    if pool.cores:
        counts.append(pool.cores // split // task.cores)
    if pool.gpus and task.gpus:
        counts.append(task.gpus.tasks_on(pool.gpus.number // split))
    if counts:
        return min(counts)
    if not isinstance(task.gpus, GpuShare):
        return 1
    # The job has a whole GPU anyway, so it gets the cores and memory to fill it.
    fitting = min(task.gpus.tasks_on(1), max_cores / split / task.cores, max_memory / split / (task.memory or 1))
    return max(int(fitting), 1)


def _filling(node: Node, shape: Shape, pool: Pool, task: Resources, effects: OptionEffects, overhead: int) -> Shape:
    """The job holds the whole node anyway, so it asks for all of it, up to the pool's `max_` bounds."""
    asked = shape
    for_tasks = (shape.memory or 0) - shape.overhead
    if node.cores:
        shape = shape._replace(cores=int(_least(node.cores, pool.max_cores)))
    if node.gpus and shape.gpus:
        gpus = int(_least(node.gpus, pool.max_gpus.number if pool.max_gpus else None))
        shape = shape._replace(gpus=shape.gpus._replace(number=gpus - gpus % shape.processes))
    if node.memory:
        memory = int(_least(node.memory, pool.max_memory, effects.memory_of(shape.cores)))
        if pool.cores and pool.memory and not task.memory:  # such a task counts on its cores' share of `memory`
            cores = min(shape.cores, memory * pool.cores // pool.memory)
            shape = shape._replace(cores=max(cores, pool.cores))
        # Some sites take memory by the core, and rounding that up would ask for more than the node has.
        per_core = max(memory // (shape.cores * MIB), 1)
        memory = max(per_core * shape.cores * MIB, for_tasks)
        return shape._replace(memory=memory, overhead=min(shape.processes * overhead, memory - for_tasks))
    if for_tasks:  # the node's memory is unknown, so memory grows with the cores
        memory = for_tasks * shape.cores // asked.cores + shape.overhead
        return shape._replace(memory=int(_least(memory, pool.max_memory)))
    return shape


def _at_least(minimum: Minimum, shape: Shape, pool: Pool, queue: Queue) -> Shape:
    """Enlarge a job that the queue would refuse as too small. A size that it does not state is left to the site."""
    if pool.max_cores and pool.max_cores < minimum.cores:
        raise Lacks(f"has max_cores = {pool.max_cores}, but its queue takes no job under {minimum.cores}")
    if pool.max_memory and minimum.memory and pool.max_memory < minimum.memory:
        raise Lacks(f"has too low a max_memory: its queue takes no job under {format_memory(minimum.memory)}")
    shape = shape._replace(nodes=max(shape.nodes, minimum.nodes), cores=max(shape.cores, minimum.cores))
    if shape.gpus and shape.gpus.number < minimum.gpus:
        shape = shape._replace(gpus=shape.gpus._replace(number=minimum.gpus))
    if minimum.memory and shape.memory and shape.memory < minimum.memory:
        shape = shape._replace(memory=minimum.memory)
    if minimum.walltime and (shape.walltime or queue.default_walltime or math.inf) < minimum.walltime:
        shape = shape._replace(walltime=minimum.walltime)
    return shape


def _check_node(size: Resources, model: str | None, node: Node, verb: str) -> None:
    lacks = []
    if node.cores and size.cores > node.cores:
        lacks.append(f"at most {counted(node.cores, 'core')}")
    if node.memory and size.memory and size.memory > node.memory:
        lacks.append(f"at most {format_memory(node.memory)}")
    if node.gpus is not None and size.gpus.number > node.gpus:
        lacks.append(f"at most {counted(node.gpus, 'GPU')}" if node.gpus else "no GPUs")
    elif size.gpus and model and node.gpu_models and model.lower() not in map(str.lower, node.gpu_models):
        lacks.append(f"only {' and '.join(node.gpu_models)} GPUs")
    if lacks:
        raise Lacks(f"{verb} nodes with {' and '.join(lacks)}")


def _least(*bounds: float | None) -> float:
    return min((bound for bound in bounds if bound is not None), default=math.inf)
