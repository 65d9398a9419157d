"""The joblib backend: each call of `joblib.Parallel` becomes a task."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

from joblib.parallel import FallbackToBackend, ParallelBackendBase

from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.resources import check_request, copy_name_and_request
from teamster.tasks.cluster import Cluster
from teamster.tasks.executor import View
from teamster.tasks.futures import TaskFuture
from teamster.tasks.large_arrays import LargeArrays

ALL_WORKERS = 256
"""What `n_jobs=-1` is to joblib, which keeps twice as many calls submitted. Jobs start only for submitted calls, so it
cannot be the number of slots that there are now."""


class _Backend(ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 would run nothing; give a number of calls to run at once, or -1")
        return ALL_WORKERS if n_jobs is None or n_jobs < 0 else n_jobs


class TeamsterBackend(_Backend):
    """What `joblib.parallel_config(backend="teamster", ...)` makes. It owns a cluster and a request for resources.

    A cluster that it has made itself closes as any other does, once nothing refers to it.
    """

    def __init__(self, cluster: Cluster | None = None, nesting_level: int | None = None, **resources: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        where = 'parallel_config(backend="teamster")'
        if cluster is not None and not isinstance(cluster, Cluster):
            raise ConfigError(f"{where}: cluster= must be a tm.Cluster, not {cluster!r}; give resources beside it")
        if "ranks" in check_request(resources, where):
            raise ConfigError(f"{where}: joblib expects one result from each call; leave out ranks=")
        self._cluster = cluster or Cluster()
        self._resources = resources

    def configure(self, n_jobs: int = 1, parallel: object = None, **options: Any) -> NoReturn:
        """Give each `Parallel` a backend of its own, so that its failure cancels no calls of another."""
        resources = self._resources
        if n_jobs == 1 and resources:
            text = "with n_jobs=1 joblib runs the calls in this process, without their resources; use max_parallel=1"
            warnings.warn(text, TeamsterWarning, stacklevel=4)
        if n_jobs > 0:
            resources = resources | {"max_parallel": min(n_jobs, resources.get("max_parallel") or n_jobs)}
        raise FallbackToBackend(_ParallelRunner(self._cluster, self._cluster.using(**resources), self.nesting_level))


class _ParallelRunner(_Backend):
    """Owns the unfinished tasks of one `Parallel`. joblib calls it from the user's thread and from callbacks."""

    def __init__(self, cluster: Cluster, view: View, nesting_level: int | None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._cluster, self._view = cluster, view
        self._arrays = LargeArrays()
        self._futures: set[TaskFuture[Any]] = set()
        self._aborted = threading.Event()

    def configure(self, n_jobs: int = 1, parallel: object = None, **options: Any) -> int:
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._aborted.clear()
        self._arrays = LargeArrays()  # they may have changed since the last call

    def stop_call(self) -> None:
        self._arrays = LargeArrays()

    def submit(self, batch: Any, callback: Callable[[Future[Any]], object]) -> Future[Any]:
        try:
            calls: Any = self._cluster.task_client.share_call(batch, self._arrays)
            future = self._view.submit(_RunBatch(batch.items[0][0]), calls)
        except Exception as error:  # raised in a callback, it would be lost, and joblib would wait for ever
            failed: Future[Any] = Future()
            failed.set_exception(error)
            callback(failed)
            return failed
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        future.add_done_callback(callback)
        if self._aborted.is_set():
            future.abort()
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._aborted.set()
        for future in list(self._futures):
            future.abort()


class _RunBatch:
    """The function of a task. It has the name and the `@tm.task` resources of the function that joblib was given."""

    def __init__(self, function: Callable[..., Any]) -> None:
        copy_name_and_request(function, self)

    def __call__(self, batch: Callable[[], list[Any]]) -> list[Any]:
        return batch()
