"""What dask-jobqueue's clusters tell of their scheduler, jobs and workers."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from distributed import Scheduler
from tornado.ioloop import IOLoop

from teamster.dask_compat import deploy
from teamster.dask_compat.worker_names import Naming, WorkerNames
from teamster.engine.engine import DaskEngine
from teamster.jobqueue.keywords import Time
from teamster.jobqueue.listing import JobsById, ListedJob, NamedJobInfo, list_jobs
from teamster.jobqueue.pools import PoolSettings
from teamster.jobqueue.settings import seconds
from teamster.tasks.dask_cluster import DaskClusterInterface


class ClusterState(DaskClusterInterface):
    """Owns the pools' settings and the numbers that `scale` has set. It is used from the user's threads."""

    def __init__(self) -> None:
        self._pools: dict[str, PoolSettings] = {}
        self._namings: dict[str, Naming] = {}
        self._names = WorkerNames(self._namings)
        self._held: dict[str, int | None] = {}
        """By pool, the number of jobs that `scale` has set, or None while it adapts."""

    @property
    def scheduler(self) -> Scheduler:
        return self._engine().scheduler

    @property
    def scheduler_info(self) -> dict[str, Any]:
        self._engine()
        return self.task_client.ask_engine(lambda engine: engine.scheduler.identity(n_workers=-1))

    @property
    def workers(self) -> dict[str, NamedJobInfo]:
        """The jobs that are pending or running, by id. Each has its `name` and `job_id`, and can be found by either."""
        named = [NamedJobInfo(**vars(job.info), name=job.name) for job in self._listed() if job.info]
        return JobsById({job.id: job for job in named if job.id})

    @property
    def worker_spec(self) -> Mapping[str, Mapping[str, Any]]:
        """The jobs that are wanted, by name, with their `pool` and `options`. It cannot be changed."""
        specs = {}
        for job in self._listed():
            if not job.is_retiring:
                spec: dict[str, Any] = {"pool": job.pool, "options": MappingProxyType(self._pools[job.pool].arguments)}
                if (processes := self._namings[job.pool].processes) > 1:
                    spec["group"] = [f"-{part}" for part in range(processes)]
                specs[job.name] = MappingProxyType(spec)
        return MappingProxyType(specs)

    @property
    def plan(self) -> set[str]:
        """The names of the workers that are wanted."""
        return self._workers_of([job for job in self._listed() if not job.is_retiring])

    @property
    def requested(self) -> set[str]:
        """Those of `plan` whose job has been submitted."""
        return self._workers_of([job for job in self._listed() if not job.is_retiring and (job.info or job.addresses)])

    @property
    def observed(self) -> set[str]:
        """The names of the workers that are connected."""
        if not self.task_client.worker_count():
            return set()
        return {worker["name"] for worker in self.scheduler_info["workers"].values()}

    def _listed(self) -> list[ListedJob]:
        if self.status.name != "running":
            return []
        jobs, held = self.task_client.jobs(), dict(self._held)
        return self.task_client.ask_engine(lambda engine: list_jobs(engine, self._names, jobs, held))

    def _workers_of(self, jobs: list[ListedJob]) -> set[str]:
        return {name for job in jobs for name in self._namings[job.pool].workers_of(job.name)}

    @property
    def loop(self) -> IOLoop:
        """The loop on which the scheduler runs."""
        if deploy.is_read_by_a_client():
            raise AttributeError("a client keeps a loop of its own, so that it cannot block the scheduler")
        return self.scheduler.loop

    @property
    def called_from_running_loop(self) -> bool:
        """Whether this thread runs a loop in which the cluster's methods are to be awaited."""
        try:
            return asyncio.get_running_loop() in (self._awaited_on or ())
        except RuntimeError:
            return False

    def sync(
        self,
        func: Callable[..., Any],
        *args: Any,
        asynchronous: bool | None = None,
        callback_timeout: Time | None = None,
        **kwargs: Any,
    ) -> Any:
        """Await `func(*args, **kwargs)` on the scheduler's loop, for at most `callback_timeout`.

        It returns the result or, if `asynchronous`, something to await.

            cluster.sync(cluster.scheduler.rebalance)
        """

        async def run() -> Any:
            async with asyncio.timeout(seconds(callback_timeout) if callback_timeout else None):
                result = func(*args, **kwargs)
                return await result if inspect.isawaitable(result) else result

        self._engine()
        outcome = asyncio.run_coroutine_threadsafe(run(), self.task_client.ask_engine(_running_loop))
        if self.called_from_running_loop if asynchronous is None else asynchronous:
            return asyncio.wrap_future(outcome)
        return outcome.result()


def _running_loop(engine: DaskEngine) -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()
