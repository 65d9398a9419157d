"""Which pools a task goes to, and as what kind of job."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from teamster.model.errors import NoPoolFits
from teamster.model.fields import Gpus, suggest
from teamster.model.fitting import Fitter, Lacks
from teamster.model.pool import Pool, cost_of, largest_tags
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.shape import Shape
from teamster.model.site import OptionEffects, Site, guess_effects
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

    def __init__(
        self,
        pools: Mapping[str, Pool],
        site: Site,
        overhead: int,
        spans_nodes: bool = True,
        read_options: Callable[[Sequence[str]], OptionEffects] = guess_effects,
    ) -> None:
        self.pools, self.site = pools, site
        self._fitter = Fitter(site, overhead, spans_nodes, read_options)

    def route(self, task: Resources, what: str = "the task") -> Route:
        """Raises `NoPoolFits`."""
        for name in task.pool:
            if name not in self.pools:
                raise NoPoolFits(f"{what} names the pool {name!r}, which is not declared; {suggest(name, self.pools)}")
        if shapes := self._sure_shapes(task):
            return Route(task, shapes)
        # Only the site knows whether it sends a job that names no queue to one that can hold it, so it is asked.
        shapes, lacks = self._shapes(task, routed=True)
        if not shapes:
            reasons = "".join(f"\n  pool {name!r} {lack}" for name, lack in lacks.items())
            raise NoPoolFits(
                f"no pool fits {what}, which asks for {task}:{reasons}\n"
                "Ask for less, or declare a pool on a queue that has it (`teamster init` lists the queues)."
            )
        if fixed := self._too_little_memory(task, shapes[0]):
            warning = f"{what} asks for {task}, but `options` fix the memory of its jobs at {format_memory(fixed)}"
            return Route(task, shapes, warning)
        return Route(task, shapes)

    def _sure_shapes(self, task: Resources) -> tuple[Shape, ...]:
        """A job for each pool that is known to give the task all that it asks for."""
        shapes, _ = self._shapes(task, heed_options=True)
        if not shapes and self.site.routes_jobs:
            shapes, _ = self._shapes(task, routed=True, heed_options=True)
        return shapes

    def _shapes(
        self, task: Resources, routed: bool = False, heed_options: bool = False
    ) -> tuple[tuple[Shape, ...], dict[str, Lacks]]:
        """A job for each pool that the task names and fits, or for the cheapest; and what the other pools lack."""
        shapes, lacks = [], {}
        for name in task.pool or sorted(self.pools, key=lambda name: cost_of(self.pools[name])):
            pool = self.pools[name]
            try:
                shape = self._fitter.fit(name, pool, task, routed)
                if not task.pool and _is_reserved_for_others(pool, task):
                    raise Lacks("is kept for tasks that ask for its GPUs or tags, or name it")
                if heed_options and self._too_little_memory(task, shape):
                    raise Lacks("has `options` that set less memory")
            except Lacks as lack:
                lacks[name] = lack
                continue
            shapes.append(shape)
            if not task.pool:
                break
        return tuple(shapes), lacks

    def _too_little_memory(self, task: Resources, shape: Shape) -> int | None:
        """The memory that raw options fix for such a job, if that is less than the task asks for."""
        fixed = self._fitter.effects(self.pools[shape.pool], task).memory_of(shape.cores)
        return fixed if fixed and fixed < (task.memory or 0) else None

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
        bounds = [bound for bound in self._bounds(task, size) if now < bound < wanted]
        for amount in sorted({wanted, *bounds}, reverse=True):
            larger = replace(task, memory=int(amount)) if size == "memory" else replace(task, duration=amount)
            if route := self._sure_route(larger):
                return route if getattr(route.task, size) > now else None
        return None

    def _sure_route(self, task: Resources) -> Route | None:
        """A retry is worth its cost only on a job that really is larger."""
        shapes = self._sure_shapes(task)
        return Route(task, shapes) if shapes else None

    def _bounds(self, task: Resources, size: str) -> Iterable[float]:
        for pool in self.pools.values():
            fixed = self._fitter.effects(pool, task)
            queues = [self._fitter.queue(pool, task, routed) for routed in (False, self.site.routes_jobs)]
            if size == "memory":
                sizes = [pool.memory, pool.max_memory, fixed.memory_of(pool.cores or task.cores)]
                sizes += [node.memory for queue in queues for node in queue.nodes]
                yield from (memory // pool.processes for memory in sizes if memory)
            else:
                yield from filter(None, (pool.walltime, fixed.walltime, *(queue.max_walltime for queue in queues)))


def _is_reserved_for_others(pool: Pool, task: Resources) -> bool:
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
        place, remedy = self._place_and_remedy()
        if task.gpus.number * per_node > shape.gpus.number:
            has = counted(shape.gpus.number, "GPU") if shape.gpus else "no GPUs"
            raise NoPoolFits(f"{what} asks for {task}, but {place} has {has}. Ask for less, or {remedy}")
        if task.duration and task.duration > (self.site.queue(None).max_walltime or math.inf):
            raise NoPoolFits(
                f"{what} asks for {task}, but the allocation has less time left. Start a longer allocation"
            )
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
            raise NoPoolFits(f"{what} asks for {task}, but {place} has {has}. Ask for less, or {remedy}")
        return Route(met, (shape,), f"{what} asks for {task}, but {place} has {has}: it runs with what there is")

    def _place_and_remedy(self) -> tuple[str, str]:
        """For the messages about a task that is too large."""
        if self._cuts_down:
            return "this machine", "use a batch system (`teamster init`)"
        if self.shape.pool == DRIVER_POOL:
            return "this machine", "use another pool"
        return "each node of the allocation", "start a larger allocation"

    def plain_shape(self, pool: str, defaults: Resources) -> Shape:
        return self.shape

    def _sure_route(self, task: Resources) -> Route | None:
        try:
            return self.route(task)
        except NoPoolFits:
            return None

    def _bounds(self, task: Resources, size: str) -> Iterable[float]:
        return filter(None, [self.shape.memory] if size == "memory" else [])
