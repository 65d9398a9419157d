"""Routes tasks among the backend's pools and the driver's own machine."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from teamster.model.errors import NoPoolFits
from teamster.model.pool import Pool, largest_tags
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.routing import MachineRouter, Route, Router
from teamster.model.shape import Shape


def without_limited_tags(task: Resources, limited: Collection[str], pools: Iterable[Pool]) -> Resources:
    """A tag of `[limits]` needs no pool to have it. If one does, it is counted for each worker too."""
    if not limited or not task.tags:
        return task
    in_pools = largest_tags(pools)
    return replace(task, tags=tuple((tag, n) for tag, n in task.tags if tag not in limited or tag in in_pools))


class Routes:
    def __init__(self, main: Router, driver: MachineRouter | None, limited: Collection[str] = ()) -> None:
        """`driver` is None where the backend is the driver's machine already. `limited` are the tags of `[limits]`."""
        self.main, self._driver = main, driver
        self._limited = limited

    def route(self, task: Resources, what: str) -> Route:
        """Raises `NoPoolFits`."""
        return self.route_with_all_tags(without_limited_tags(task, self._limited, self.main.pools.values()), what)

    def route_with_all_tags(self, task: Resources, what: str) -> Route:
        """For plain Dask tasks, which `[limits]` does not count."""
        if self._driver is None or DRIVER_POOL not in task.pool:
            return self.main.route(task, what)
        others = tuple(name for name in task.pool if name != DRIVER_POOL)
        if not others:
            return self._driver.route(task, what)
        shapes: list[Shape] = []
        for router, names in ((self.main, others), (self._driver, task.pool)):
            with suppress(NoPoolFits):
                route = router.route(replace(task, pool=names), what)
                if not route.warning:  # a pool that can honour the whole request is worth the wait
                    shapes += route.shapes
        if not shapes:
            return self._driver.route(task, what)
        return Route(task, tuple(shapes))

    def stretch(
        self, task: Resources, size: Literal["memory", "duration"], now: float, wanted: float
    ) -> Resources | None:
        """The task with more of one size than `now`: `wanted`, or the most that a pool has. None if none has more."""
        others = tuple(name for name in task.pool if name != DRIVER_POOL)
        router = self._driver if self._driver and task.pool and not others else self.main
        routed = without_limited_tags(task, self._limited, self.main.pools.values())
        route = router.stretch(replace(routed, pool=others), size, now, wanted)
        return replace(task, memory=route.task.memory, duration=route.task.duration) if route else None
