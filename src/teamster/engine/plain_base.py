"""The user's own Dask tasks, as the autoscaler sees them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from teamster.dask_compat.needs import GPU, Need, requests_for
from teamster.engine.engine import DaskEngine
from teamster.fleet.providers import provider_of
from teamster.model.errors import NoPoolFits
from teamster.model.pool import cost_of
from teamster.model.resources import Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.scheduler.interfaces import FindRoute, JobReview, PlainActivity, PlainLoad


class PlainDask:
    """Routes plain Dask tasks to pools. It neither needs nor keeps a job for them: `PooledPlainDask` adds that."""

    def __init__(self, engine: DaskEngine) -> None:
        self._engine = engine

    @property
    def is_in_use(self) -> bool:
        """Until it is, jobs need no `review`."""
        return False

    def capacity_changed(self) -> None:
        """Tasks that wait for room may now have it."""

    def loads(self, route: FindRoute, defaults: Resources) -> list[PlainLoad]:
        return []

    def take_activity(self) -> PlainActivity:
        return PlainActivity({}, 0, 0)

    def review(
        self,
        addresses: Iterable[str],
        shape: Shape,
        leaving: bool,
        kept: bool,
        time_left: float = math.inf,
        life: float = math.inf,
        lead: float = 0.0,
    ) -> JobReview:
        return JobReview(busy=False, spent=False, discarded=False)

    async def retire(self, addresses: list[str], urgent: bool, abandon: bool) -> bool:
        return True

    def take_notices(self) -> list[tuple[str, Literal["info", "warning"]]]:
        notices, self._engine.notices = self._engine.notices, []
        return notices

    def standing_warnings(self) -> list[str]:
        return []

    def usual_pool(self, route: FindRoute) -> str:
        """Where tasks go that ask for nothing."""
        return self._find_route((), route, Resources()).shapes[0].pool

    def _open_pools(self) -> set[str]:
        """Tasks that ask for nothing must run somewhere, even if every pool has GPUs or tags."""
        engine, pools = self._engine, self._engine.pools
        if sole_pool := provider_of(engine.backend).sole_pool:
            return {sole_pool}
        if engine.options.main_pool:
            return {engine.options.main_pool}
        if all(pool.gpus or pool.max_gpus or pool.tags for pool in pools.values()):
            return {min(pools, key=lambda name: (bool(pools[name].gpus), cost_of(pools[name])))}
        return set()

    def _find_route(self, need: Need, route: FindRoute, defaults: Resources) -> Route:
        what = f"a Dask task with resources={dict(need)}" if need else "a Dask task"
        requests = requests_for(need, any(GPU in pool.tags for pool in self._engine.pools.values()))
        if not need:
            requests = [Resources(pool=(pool,)) for pool in self._open_pools()] or requests
        refusals = []
        for request in requests:
            # As for `scale`, the defaults size a fitted pool's jobs but rule no pool out.
            sized = replace(request, cores=max(request.cores, defaults.cores), memory=defaults.memory)
            try:
                found = route(request, what)
            except NoPoolFits as refusal:
                refusals.append(refusal)
                continue
            try:
                return replace(found, shapes=route(replace(sized, pool=(found.shapes[0].pool,)), what).shapes)
            except NoPoolFits:
                return found
        raise refusals[0]
