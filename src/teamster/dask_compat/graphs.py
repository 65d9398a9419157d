"""The inside of Dask's graphs and tasks."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from dask._expr import HLGExpr
from dask._task_spec import Alias, DataNode, NestedContainer
from dask.core import flatten, literal
from dask.highlevelgraph import HighLevelGraph
from distributed.protocol.pickle import dumps
from distributed.protocol.serialize import Serialized, deserialize, register_serialization_family
from distributed.scheduler import TaskState

from teamster.dask_compat.task_loading import load_task
from teamster.dask_compat.value_store import is_held_value

_UNPICKLED = "teamster-unpickled"
register_serialization_family(_UNPICKLED, None, lambda header, frames: header["graph"])


def is_batch(task: TaskState) -> bool:
    """Whether it carries Teamster's own tasks, and so is no plain Dask task."""
    function: Any = getattr(task.run_spec, "func", None)
    return getattr(function, "__name__", None) == "run_batch" and function.__module__ == "teamster.worker.connection"


def is_ours(task: TaskState) -> bool:
    """Whether it is a batch, or the large result of a call in one."""
    return is_held_value(task.key) or is_batch(task)


def is_bookkeeping(task: TaskState) -> bool:
    """Whether Dask made the task itself, to hold, rename or gather values."""
    return (
        isinstance(task.run_spec, Alias | DataNode | NestedContainer)
        or isinstance(getattr(task.run_spec, "func", None), literal)
        or task.prefix.name.startswith("finalize-hlg")
    )


class PickledTask:
    """A plain task on its way to a worker, which unpickles it with `load_task`."""

    def __init__(self, task: TaskState) -> None:
        self._key, self._run_spec = task.key, task.run_spec

    @cached_property
    def _contents(self) -> tuple[Any, ...]:
        buffers: list[Any] = []
        return self._key, dumps(self._run_spec, buffer_callback=buffers.append), *buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return load_task, self._contents


def send_data_with_its_users(tasks: Iterable[TaskState]) -> None:
    """Data in a graph is a task to Dask. If only tasks with resources use it, it must not wait for another pool."""
    for task in tasks:
        if not task.resource_restrictions and is_bookkeeping(task) and not task.dependencies:
            task.resource_restrictions = _resources_of_users(task)


def _resources_of_users(data: TaskState) -> dict[str, float] | None:
    """The resources of one task that uses the data, or None if any of them asks for none."""
    resources = None
    to_visit = list(data.dependents)
    while to_visit:
        user = to_visit.pop()
        if user.resource_restrictions:
            resources = user.resource_restrictions
        elif is_bookkeeping(user) and user.dependents:
            to_visit += user.dependents
        else:
            return None
    return resources


def keeping_annotations(graph: Serialized) -> Serialized:
    """Fusing the tasks of an array or a bag drops their annotations, so a graph that has resources is only culled."""
    try:
        expression = deserialize(graph.header, graph.frames)
    except Exception:  # Dask will meet the same error, and tell the client
        return graph
    for part in expression.walk():
        if isinstance(part, HLGExpr) and part.low_level_optimizer and _has_resources(part.hlg):
            part.low_level_optimizer = _cull
            vars(part).pop("_optimized_dsk", None)
    return Serialized({"serializer": _UNPICKLED, "graph": expression}, [])


def _has_resources(graph: HighLevelGraph) -> bool:
    return any(layer.annotations and layer.annotations.get("resources") for layer in graph.layers.values())


def _cull(graph: HighLevelGraph, keys: list[Any]) -> HighLevelGraph:
    return graph.cull(set(flatten(keys)))
