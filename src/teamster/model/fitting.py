"""The job that one pool would start for one task, or what the pool lacks."""

import math
import re

from teamster.model.fields import Gpus
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.model.site import Node, Queue, Site
from teamster.model.units import MIB, counted, format_memory, format_time

HOUR = 3600
# Raw options that may lead a job out of the queue that the pool names, or lift that queue's limits.
_CHANGES_QUEUE = re.compile(r"(?:^|\s)(?:-[pqM]|--(?:partition|qos|clusters?|reservation)\b)")


class Lacks(Exception):
    """Completes the sentence "the pool ..."."""


def round_up(amount: float) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few shapes keep arrays large, and waste at most a third."""
    power = 2 ** max(math.ceil(math.log2(max(amount, 1))), 0)
    return power * 3 // 4 if power >= 4 and amount <= power * 3 // 4 else int(power)


def queue_of(pool: Pool, site: Site, options: tuple[str, ...] = ()) -> Queue:
    redirected = pool.template or any(map(_CHANGES_QUEUE.search, (*pool.options, *options)))
    return Queue() if redirected else site.queue(pool.queue)


def fit(name: str, pool: Pool, task: Resources, site: Site, overhead: int, spans_nodes: bool) -> Shape:
    """Raises `Lacks`."""
    queue = queue_of(pool, site, task.options)
    lacks = _pool_lacks(pool, task, queue)
    if lacks:
        raise Lacks(" and ".join(lacks))
    walltime = _walltime(pool, task, queue)
    shapes, reasons = [], []
    for node in sorted(queue.nodes or [Node()], key=lambda node: (node.memory or 0, node.cores or 0)):
        try:
            shapes.append(_on_node(name, pool, task, node, overhead))
        except Lacks as lack:
            reasons.append(str(lack))
    if not shapes:
        where = f"queue {pool.queue or site.default_queue!r}" if pool.queue or site.default_queue else "the site"
        raise Lacks(f"{reasons[-1]} in {where}")
    # The smallest node is the likeliest to be free, unless it takes more of them or leaves the worker no room.
    shape = min(shapes, key=lambda shape: (shape.nodes, -shape.overhead))
    if shape.nodes > 1 and not spans_nodes:
        raise Lacks(f"would need jobs of {shape.nodes} nodes, and this backend cannot span nodes")
    known = [node.number for node in queue.nodes]
    if known and None not in known and shape.nodes > (total := sum(filter(None, known))):
        raise Lacks(f"would need {shape.nodes} nodes, and its queue has {total}")
    return shape._replace(memory=shape.memory and int(shape.memory), walltime=walltime and float(walltime))


def _pool_lacks(pool: Pool, task: Resources, queue: Queue) -> list[str]:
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
    if pool.walltime and longest and pool.walltime > longest:
        lacks.append(f"has a walltime of {format_time(pool.walltime)}, but its queue allows {format_time(longest)}")
    elif task.duration and (longest := pool.walltime or longest) and task.duration > longest:
        lacks.append(f"has jobs of at most {format_time(longest)}")
    return lacks


def _gpu_bound(pool: Pool) -> Gpus | None:
    return pool.gpus if pool.gpus is not None else pool.max_gpus


def _walltime(pool: Pool, task: Resources, queue: Queue) -> float | None:
    if pool.walltime or not task.duration:
        return pool.walltime
    needed = task.duration * 1.25 + 120
    if queue.default_walltime and needed <= queue.default_walltime:
        return None
    return min(round_up(needed / HOUR) * HOUR, queue.max_walltime or math.inf)


def _on_node(name: str, pool: Pool, task: Resources, node: Node, overhead: int) -> Shape:
    exact = bool(task.dedicated or task.ranks)
    bound = _gpu_bound(pool)
    model = task.gpus.model or (bound.model if bound else None)
    _check_node(Resources(cores=task.cores, memory=task.memory, gpus=task.gpus), model, node, "has")
    if not exact:
        sized = Resources(cores=pool.cores or 1, memory=pool.memory, gpus=pool.gpus or Gpus())
        _check_node(sized, model, node, f"asks for jobs of {sized}, but has")

    most_cores = _least(pool.cores, pool.max_cores, node.cores)
    most_memory = _least(pool.memory, pool.max_memory, node.memory)
    most_gpus = _least(bound.number if bound else None, node.gpus)
    shape = Shape(name, tags=tuple(sorted(pool.tags.items())), job_name=task.job_name, options=task.options)

    if exact:
        memory = task.memory or (pool.memory * task.cores // pool.cores if pool.memory and pool.cores else None)
        ranks = task.ranks or 1
        sizes: list[tuple[float, float]] = [
            (most_cores, task.cores),
            (most_memory, memory or 0),
            (most_gpus, task.gpus.number),
        ]
        sizes += [(pool.tags[tag], amount) for tag, amount in task.tags]
        nodes = math.ceil(
            ranks / int(min([ranks] + [most // need for most, need in sizes if need and most < math.inf]))
        )
        each = math.ceil(ranks / nodes)
        gpus = Gpus(each * task.gpus.number, model) if task.gpus else Gpus()
        shape = shape._replace(cores=each * task.cores, gpus=gpus, nodes=nodes, ranks_per_node=each, dedicated=True)
        if memory is None:
            return shape._replace(memory=pool.memory)
        total = int(min(each * memory + overhead, most_memory))
        return shape._replace(memory=total, overhead=total - each * memory)

    # Where the pool fixes cores or GPUs, the other sizes are fitted to as many tasks as those can run.
    split = pool.processes
    fixed = [(pool.cores, task.cores), (pool.gpus.number if pool.gpus else None, task.gpus.number)]
    together = min((have // split // need for have, need in fixed if have and need), default=1) * split
    cores = pool.cores or int(min(round_up(together * task.cores), most_cores))
    gpus = Gpus()
    if pool.gpus or task.gpus:
        gpus = Gpus(pool.gpus.number if pool.gpus else int(min(together * task.gpus.number, most_gpus)), model)
    shape = shape._replace(cores=cores, gpus=gpus, nodes=pool.nodes, processes=split)
    if shape.worker_gpus < task.gpus.number or (task.memory or 0) * split > most_memory:
        raise Lacks(f"has nodes that are too small for {counted(split, 'worker')} with such a task")
    if pool.memory or not task.memory:
        return shape._replace(memory=pool.memory)
    total = int(min(round_up((together * task.memory + split * overhead) / MIB) * MIB, most_memory))
    return shape._replace(memory=total, overhead=min(split * overhead, total - split * task.memory))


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
