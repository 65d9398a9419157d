"""Which pools a task goes to, and as what kind of job."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from teamster.model.errors import NoPoolFits
from teamster.model.fields import Gpus, suggest
from teamster.model.fitting import Lacks, fit, queue_of
from teamster.model.pool import Pool, cost_of, largest_tags
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.model.site import Site
from teamster.model.units import counted, format_memory

DEFAULT_POOL = "default"


@dataclass(frozen=True)
class Route:
    task: Resources
    """The request as it will be met."""
    shapes: tuple[Shape, ...]
    """One for each pool that may run it."""
    warning: str | None = None


class Router:
    """For a batch system, where each pool has jobs of its own."""

    def __init__(self, pools: Mapping[str, Pool], site: Site, overhead: int, spans_nodes: bool = True) -> None:
        self.pools, self.site = pools, site
        self._overhead, self._spans_nodes = overhead, spans_nodes

    def route(self, task: Resources, what: str = "the task") -> Route:
        """Raises `NoPoolFits`."""
        for name in task.pool:
            if name not in self.pools:
                raise NoPoolFits(f"{what} names the pool {name!r}, which is not declared; {suggest(name, self.pools)}")
        shapes, lacks = [], {}
        for name in task.pool or sorted(self.pools, key=lambda name: cost_of(self.pools[name])):
            pool = self.pools[name]
            try:
                shape = fit(name, pool, task, self.site, self._overhead, self._spans_nodes)
                if not task.pool and _is_kept_from(pool, task):
                    raise Lacks("is kept for tasks that ask for its GPUs or tags, or name it")
            except Lacks as lack:
                lacks[name] = lack
                continue
            shapes.append(shape)
            if not task.pool:
                break
        if not shapes:
            reasons = "".join(f"\n  pool {name!r} {lack}" for name, lack in lacks.items())
            raise NoPoolFits(
                f"no pool fits {what}, which asks for {task}:{reasons}\n"
                "Ask for less, or declare a pool on a queue that has it (`teamster init` lists the queues)."
            )
        return Route(task, tuple(shapes))

    def plain_shape(self, pool: str, defaults: Resources) -> Shape:
        """The job that a pool starts when no task has asked for one."""
        bound = self.pools[pool].max_gpus
        bare = Resources(pool=(pool,), gpus=Gpus(1 if bound else 0))
        try:
            return self.route(replace(bare, cores=defaults.cores, memory=defaults.memory)).shapes[0]
        except NoPoolFits:
            return self.route(bare, "even the smallest task").shapes[0]

    def stretch(self, task: Resources, size: Literal["memory", "duration"], now: float, wanted: float) -> Route | None:
        """The route with `wanted` of a size or, failing that, with the most that any pool has above `now`."""
        for amount in sorted({wanted, *(most for most in self._bounds(size) if now < most < wanted)}, reverse=True):
            try:
                route = self.route(
                    replace(task, memory=int(amount)) if size == "memory" else replace(task, duration=amount)
                )
            except NoPoolFits:
                continue
            return route if getattr(route.task, size) > now else None
        return None

    def _bounds(self, size: str) -> Iterable[float]:
        for pool in self.pools.values():
            queue = queue_of(pool, self.site)
            if size == "memory":
                sizes = (pool.memory, pool.max_memory, *(node.memory for node in queue.nodes))
                yield from (memory // pool.processes for memory in sizes if memory)
            else:
                yield from filter(None, (pool.walltime, queue.max_walltime))


def _is_kept_from(pool: Pool, task: Resources) -> bool:
    return bool(pool.gpus or pool.max_gpus or pool.tags) and not (task.gpus or task.tags)


class MachineRouter(Router):
    """For this machine, or an allocation that the user holds: one job owns it, and every pool's name means that job."""

    def __init__(self, name: str, declared: Mapping[str, Pool], site: Site, cuts_down: bool = True) -> None:
        super().__init__({name: Pool(max_jobs=1)}, site, overhead=0)
        self._cuts_down = cuts_down
        tags = largest_tags(declared.values())
        node = site.queue(None).nodes[0]
        sizes = (node.cores or 1, node.memory, Gpus(node.gpus or 0))
        self.shape = Shape(name, *sizes, tags=tuple(sorted(tags.items())), nodes=node.number or 1)

    def route(self, task: Resources, what: str = "the task") -> Route:
        shape, counted_tags = self.shape, dict(self.shape.tags)
        per_node = math.ceil((task.ranks or 1) / shape.nodes)
        place = "this machine" if self._cuts_down else "each node of the allocation"
        if task.gpus.number * per_node > shape.gpus.number:
            has = counted(shape.gpus.number, "GPU") if shape.gpus else "no GPUs"
            raise NoPoolFits(f"{what} asks for {task}, but {place} has {has}. Ask for less, or use a batch system")
        if task.duration and task.duration > (self.site.queue(None).max_walltime or math.inf):
            raise NoPoolFits(f"{what} asks for {task}, but the allocation has less time left. Hold a longer one")
        met = replace(
            task,
            cores=min(task.cores, shape.cores),
            memory=task.memory and min(task.memory, shape.memory or task.memory),
            tags=tuple((tag, min(amount, counted_tags[tag])) for tag, amount in task.tags if tag in counted_tags),
            fresh=task.dedicated or task.fresh,
            dedicated=False,
        )
        crowded = task.cores * per_node > shape.cores or (task.memory or 0) * per_node > (shape.memory or math.inf)
        if not crowded:
            return Route(met, (shape,))
        has = counted(shape.cores, "core") + (f" and {format_memory(shape.memory)}" if shape.memory else "")
        if not self._cuts_down:
            raise NoPoolFits(f"{what} asks for {task}, but {place} has {has}. Ask for less, or hold a larger one")
        return Route(met, (shape,), f"{what} asks for {task}, but {place} has {has}: it runs with what there is")

    def plain_shape(self, pool: str, defaults: Resources) -> Shape:
        return self.shape

    def _bounds(self, size: str) -> Iterable[float]:
        return filter(None, [self.shape.memory] if size == "memory" else [])
