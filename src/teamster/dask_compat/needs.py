"""Dask resources, in Teamster's terms."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Real

from teamster.model.errors import ConfigError, NoPoolFits
from teamster.model.fields import Gpus
from teamster.model.resources import Resources

GPU = "GPU"
POOL = "pool-"

Need = tuple[tuple[str, float], ...]
"""A plain Dask task's resources, sorted by name. Empty for a task that asks for none."""


def check_resources(resources: object) -> None:
    if not isinstance(resources, dict) or not all(
        isinstance(name, str) and isinstance(amount, Real) and 0 <= float(amount) < math.inf
        for name, amount in resources.items()
    ):
        raise ConfigError(f'resources={resources!r} is not a table of names and amounts, such as {{"GPU": 1}}')


def pool_of(resources: Mapping[str, float]) -> str | None:
    """The pool of the worker that offers these."""
    return next((name.removeprefix(POOL) for name in resources if name.startswith(POOL)), None)


def on_one_machine(
    resources: Mapping[str, float], tags: Mapping[str, float], kept: Collection[str]
) -> dict[str, float]:
    """Where one job stands for every pool, any pool's name or tag will do, and only declared `tags` are counted."""
    return {
        name: min(amount, tags.get(name, amount)) for name, amount in resources.items() if name in kept or name in tags
    }


def requests_for(need: Need, gpu_is_a_tag: bool) -> list[Resources]:
    """What to ask of the pools, the likelier first: `GPU` may also be a tag, where a site gives GPUs its own way."""
    pools = {name.removeprefix(POOL): amount for name, amount in need if name.startswith(POOL)}
    if len(pools) > 1:
        raise NoPoolFits(f"a Dask task asks for {dict(need)}, but each worker is in one pool; name only one")
    tags = tuple((name, amount) for name, amount in need if not name.startswith(POOL))
    task = Resources(cores=math.ceil(max(pools.values(), default=1)), pool=tuple(pools), tags=tags)
    if gpus := dict(tags).get(GPU):
        counted = replace(task, gpus=Gpus(math.ceil(gpus)), tags=tuple(tag for tag in tags if tag[0] != GPU))
        return [counted, task] if gpu_is_a_tag else [counted]
    return [task]
