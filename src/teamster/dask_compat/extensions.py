"""Changes to the extensions of Dask's scheduler: work stealing, shuffles and spans."""

from collections.abc import Iterable
from typing import Any

import dask
from distributed.scheduler import DEFAULT_EXTENSIONS, TaskState
from distributed.shuffle._core import barrier_key
from distributed.shuffle._scheduler_plugin import ShuffleSchedulerPlugin
from distributed.spans import SpansSchedulerExtension
from distributed.stealing import WorkStealing

from teamster.dask_compat.base_scheduler import OWN_CLIENT
from teamster.dask_compat.graphs import is_batch


class _Stealing(WorkStealing):
    def steal_time_ratio(self, ts: TaskState) -> tuple[float, int] | tuple[None, None]:
        """A task with resources is never stolen: they are reserved for it on the worker where it is."""
        return (None, None) if ts.resource_restrictions else super().steal_time_ratio(ts)


class _Shuffles(ShuffleSchedulerPlugin):
    def _calculate_worker_for(self, spec: Any) -> dict[Any, str]:
        """Dask would spread a shuffle over all workers, also those that are reserved or leaving."""
        barrier = self.scheduler.tasks[barrier_key(spec.id)]
        own = barrier.worker_restrictions
        barrier.worker_restrictions = own or {worker.address for worker in self.scheduler.valid_workers(barrier) or ()}
        try:
            return super()._calculate_worker_for(spec)
        finally:
            barrier.worker_restrictions = own


class _Spans(SpansSchedulerExtension):
    def observe_tasks(self, tss: Iterable[TaskState], *args: Any, **kwargs: Any) -> dict[Any, Any]:
        """Dask keeps a span for every burst of tasks, for good. All batches share one, which does not list them."""
        plain = []
        for task in tss:
            if not is_batch(task):
                plain.append(task)
            elif not task.group.span_id:
                task.group.span_id = self._ensure_span((OWN_CLIENT,), (OWN_CLIENT,)).id
        return super().observe_tasks(plain, *args, **kwargs)


def extensions() -> dict[str, Any]:
    chosen = DEFAULT_EXTENSIONS | {"shuffle": _Shuffles, "spans": _Spans, "stealing": _Stealing}
    if not dask.config.get("distributed.scheduler.work-stealing"):
        del chosen["stealing"]
    return chosen
