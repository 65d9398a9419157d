"""The cluster, as users see it."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Never, Self, Unpack

from teamster.model import fields
from teamster.model.config import Config, anchored, find_config, load_config
from teamster.model.errors import ConfigError
from teamster.model.keywords import FixedResourceKeys, KeysBesidesPool, PoolKeys, lists_keys
from teamster.model.pool import Pool, read_pool
from teamster.model.resources import Resources, check_request, layered
from teamster.model.units import parse_timeout
from teamster.tasks.client import JobInfo, TaskClient
from teamster.tasks.dask_cluster import DaskClusterInterface
from teamster.tasks.executor import Executor
from teamster.tasks.gang import Gang
from teamster.values import project


class Cluster(Executor, DaskClusterInterface):
    """A `concurrent.futures.Executor` that gets each task a job that fits it.

    It starts when it is first given something to do. Leaving its `with` block waits for the tasks and ends the jobs.
    It also closes once nothing refers to it or its views, and it has no work.
    Any thread may use it; its scheduler runs in a background thread. Settings that are left out come from the nearest
    `teamster.toml`.

    Args:
        backend: "slurm", "sge", "pbs", "lsf", "htcondor", "allocation" or "local" (the default).
        pools: The kinds of job, each a `tm.Pool` or a dict of its settings, by name.
        defaults: Resources for all tasks, with the keys of `using`.
        max_jobs: The most jobs in all pools together.
        limits: How much of each tag all running tasks may have together, such as {"matlab": 4}.
        host: The name or address at which workers reach this process, or several to try in order.
        interface: The same by network interface, such as "ib0".
        directory: Where run folders and the store are kept (".teamster"). Jobs must see it.
        keep: How long jobs wait for the next run after this one has ended, such as "30m".
        site: Settings of the batch system. On "local", `cores` and `memory` set the machine's size.
        submit_via: A prefix for batch commands, such as "ssh login1".
        initializer: A function, or "module:function", that runs once in each process that runs tasks.
        dashboard: Whether to serve Dask's dashboard on this machine.
        software_cache: Where conda environments and images are kept ("~/.cache/teamster/software"). Jobs must see it.

    Example:
        with tm.Cluster("slurm", pools={"gpu": tm.Pool(queue="gpu", gpus=1)}) as cluster:
            model = cluster.using(gpus=1).submit(train, data)
            print(model.result())
    """

    def __init__(
        self,
        backend: str | None = None,
        *,
        pools: Mapping[str, Pool | Mapping[str, Any]] | None = None,
        defaults: FixedResourceKeys | Mapping[str, Any] | None = None,
        max_jobs: int | None = None,
        limits: Mapping[str, float] | None = None,
        host: str | list[str] | None = None,
        interface: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        keep: str | timedelta | None = None,
        site: Mapping[str, Any] | None = None,
        submit_via: str | None = None,
        initializer: Callable[[], object] | str | None = None,
        dashboard: bool | None = None,
        software_cache: str | os.PathLike[str] | None = None,
        **unknown: Never,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name not in ("self", "unknown", "__class__")}
        self.task_client = TaskClient(load_config(_project_folder(), settings | unknown))
        super().__init__(self.task_client.driver, {})

    def put(self, value: Any) -> Any:
        """A stand-in for a large argument, which is sent to each worker once. Tasks must not change the value.

        Args:
            value: It is pickled at once, and arrives in place of the stand-in.

        Example:
            index = cluster.put(load_index())
            futures = [cluster.submit(align, sample, index) for sample in samples]
        """
        return self._driver.packer.share(value)

    @lists_keys
    def gang(
        self, n: int, /, *, wait: str | timedelta | float | None = None, **resources: Unpack[FixedResourceKeys]
    ) -> Gang:
        """Processes that run at the same time in one job, and keep their state between calls.

        Args:
            n: The number of ranks. The resources are for each of them.
            wait: Raise `TimeoutError` if they are not all there after so long.
            {resources}

        Example:
            with cluster.gang(4, gpus=1, wait="2h") as gang:
                losses = gang.run(train)
        """
        if resources.get("ranks", n) != n:
            raise ConfigError(f"gang(): its first argument, {n!r}, is the number of ranks; leave out ranks=")
        request = check_request({**resources, "ranks": n}, "gang()")
        task = Resources(**layered(self._driver.config.defaults, request))
        return Gang(self._driver, self._driver.ready(task), parse_timeout(wait))

    @lists_keys
    def add_pool(self, name: str, pool: Pool | None = None, /, **settings: Unpack[PoolKeys]) -> None:
        """Declare another pool, as a `Pool` or by its settings.

        Args:
            name: A name that no pool of this cluster has.
            pool: Its settings, which those given by keyword override.
            {pool}

        Example:
            cluster.add_pool("big", queue="bigmem", memory="500GB")
        """
        if name in self._driver.pools:
            raise ConfigError(f"add_pool(): there is a pool {name!r} already; choose another name")
        given = (vars(pool) if isinstance(pool, Pool) else fields.table(pool or {})) | dict(settings)
        self.task_client.add_pool(name, anchored(read_pool(name, given, f"add_pool({name!r})"), Path.cwd()))

    def scale(self, n: int, pool: str | None = None) -> None:
        """Hold a number of jobs in a pool, whatever the demand, until `adapt`.

        Args:
            n: How many.
            pool: Which pool. It may be left out if there is only one.

        Example:
            cluster.scale(10, pool="cpu")
        """
        jobs = fields.checked_value("n", n, fields.at_least(0), "scale()")
        if jobs is None:
            raise ConfigError("scale(): give a number of jobs. To follow the demand again, call adapt()")
        self.task_client.scale(self.task_client.pool_named(pool, "scale()"), jobs)

    def adapt(self, pool: str | None = None) -> None:
        """Let the number of jobs follow the demand again, after `scale`.

        Args:
            pool: Which pool; by default all of them.

        Example:
            cluster.adapt("cpu")
        """
        self.task_client.adapt(pool and self.task_client.pool_named(pool, "adapt()"))

    def wait_for_jobs(
        self, n: int | None = None, pool: str | None = None, timeout: str | timedelta | float | None = None
    ) -> None:
        """Block until jobs are connected.

        Args:
            n: How many; by default as many as `scale` and `min_jobs` ask for.
            pool: Count only this pool's.
            timeout: Raise `TimeoutError`, with the reason for the wait, after so long.

        Example:
            cluster.scale(4)
            cluster.wait_for_jobs(timeout="10m")
        """
        name = pool and self.task_client.pool_named(pool, "wait_for_jobs()")
        count = fields.checked_value("n", n, fields.at_least(0), "wait_for_jobs()")
        self.task_client.wait_for_jobs(count, name, parse_timeout(timeout))

    def jobs(self, pool: str | None = None) -> list[JobInfo]:
        """The jobs that are pending or running.

        Args:
            pool: List only this pool's.

        Returns:
            For each job its `id`, `pool`, `state`, `reason`, `cores`, `memory`, `gpus`, `nodes` and `tasks`.

        Example:
            pending = [job.id for job in cluster.jobs() if job.state == "pending"]
        """
        return self.task_client.jobs(pool and self.task_client.pool_named(pool, "jobs()"))

    def why(self) -> str:
        """Which tasks wait, and for what, as text.

        Example:
            print(cluster.why())
        """
        return self.task_client.why()

    @lists_keys
    def script(self, pool: str | None = None, **resources: Unpack[KeysBesidesPool[Never]]) -> str:
        """The script that would be submitted for one job. A fitted pool's job is sized for a task with the resources.

        Args:
            {resources}

        Example:
            print(cluster.script("gpu", gpus=2, memory="64GB"))
        """
        name = self.task_client.pool_named(pool, "script()")
        return self.task_client.script(name, check_request(resources, "script()"))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the jobs once the tasks that there are have finished.

        Args:
            wait: Whether to block until then. If not, the program still waits for them before it exits.
            cancel_futures: Whether to cancel the tasks that have not started.

        Example:
            cluster.shutdown(cancel_futures=True)
        """
        driver = self._driver
        driver.refuse_new(cancel_futures)
        if wait:
            self._finish()
        else:
            driver.finish_at_exit = True
            threading.Thread(target=self._finish, name="teamster-shutdown", daemon=True).start()

    def _finish(self) -> None:
        try:
            self._driver.wait_for_tasks()
            self._driver.wait_for_values()
        except BaseException as error:
            self._driver.close(error)
            raise
        self._driver.close()

    def __enter__(self) -> Self:
        self._driver.expect_signals()
        if any(pool.min_jobs for pool in self._driver.pools.values()) and self._driver.provider.scales:
            self._driver.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self._finish()
        else:
            self._driver.close(error)

    def __repr__(self) -> str:
        return f"<Cluster on {self._driver.backend.name}, pools: {', '.join(self._driver.pools)}>"

    def _repr_html_(self) -> str:
        from teamster.display.waits import NOTHING
        from teamster.tasks.cluster_html import cluster_html

        driver = self._driver
        state, dashboard = "closed" if driver.has_ended else "not started", None
        if driver.is_running:
            state, dashboard = f"running, as {driver.folder.name}", self.dashboard_link
        pools = [driver.provider.sole_pool] if driver.provider.sole_pool else list(driver.pools)
        why = self.why().removeprefix(NOTHING)
        return cluster_html(f"Cluster on {driver.backend.name}: {state}", pools, self.jobs(), why, dashboard)


def cluster_for(config: Config) -> Cluster:
    cluster = Cluster.__new__(Cluster)
    cluster.task_client = TaskClient(config)
    Executor.__init__(cluster, cluster.task_client.driver, {})
    return cluster


def client_of(cluster: Cluster) -> TaskClient:
    return cluster.task_client


def _project_folder() -> Path:
    """The working directory, unless only the running script has a `teamster.toml` at or above it."""
    script = project.file_of(sys.modules.get("__main__"))
    if script and not find_config(Path.cwd()) and find_config(Path(script).absolute().parent):
        return Path(script).absolute().parent
    return Path.cwd()
