"""The cluster, as users see it."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from teamster.model import fields
from teamster.model.config import Config, anchored, find_config, load_config
from teamster.model.errors import ConfigError
from teamster.model.pool import Pool, read_pool
from teamster.model.resources import Resources, check_request
from teamster.model.units import parse_timeout
from teamster.tasks.client import JobInfo, TaskClient
from teamster.tasks.dask_cluster import DaskClusterInterface
from teamster.tasks.driver import Driver
from teamster.tasks.executor import Executor
from teamster.tasks.gang import Gang
from teamster.values import project


class Cluster(Executor, DaskClusterInterface):
    """A `concurrent.futures.Executor` that gets each task a job that fits it.

    Settings that are left out come from the nearest `teamster.toml`. It starts when it is first given something to do.
    """

    def __init__(
        self,
        backend: str | None = None,
        *,
        pools: Mapping[str, Pool | Mapping[str, Any]] | None = None,
        defaults: Mapping[str, Any] | None = None,
        max_jobs: int | None = None,
        host: str | list[str] | None = None,
        interface: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        keep: str | timedelta | None = None,
        site: Mapping[str, Any] | None = None,
        submit_via: str | None = None,
        initializer: Callable[[], object] | str | None = None,
        dashboard: bool | None = None,
        **unknown: Any,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name not in ("self", "unknown", "__class__")}
        self.task_client = TaskClient(load_config(_project_folder(), settings | unknown))
        super().__init__(self.task_client.driver, {})

    def put(self, value: Any) -> Any:
        """A stand-in for a large argument, which is sent to each worker once. Tasks must not change the value."""
        return self._driver.packer.share(value)

    def gang(self, n: int, /, *, wait: str | timedelta | float | None = None, **resources: Any) -> Gang:
        """`n` ranks in one job, each with `resources`. `wait` bounds the time until they are all there."""
        if resources.get("ranks", n) != n:
            raise ConfigError(f"gang(): its first argument, {n!r}, is the number of ranks; leave out ranks=")
        request = check_request({**resources, "ranks": n}, "gang()")
        task = Resources(**{**self._driver.config.defaults, **request})
        return Gang(self._driver, task, parse_timeout(wait))

    def add_pool(self, name: str, pool: Pool | None = None, /, **settings: Any) -> None:
        """Declare another pool, as a `Pool` or by its settings."""
        if name in self._driver.pools:
            raise ConfigError(f"add_pool(): there is a pool {name!r} already; choose another name")
        given = (vars(pool) if isinstance(pool, Pool) else fields.table(pool or {})) | settings
        self.task_client.add_pool(name, anchored(read_pool(name, given, f"add_pool({name!r})"), Path.cwd()))

    def scale(self, n: int, pool: str | None = None) -> None:
        """Hold `n` jobs in a pool, whatever the demand, until `adapt`."""
        jobs = fields.checked({"n": n}, {"n": fields.at_least(0)}, "scale()")["n"]
        self.task_client.scale(self.task_client.pool_named(pool, "scale()"), jobs)

    def adapt(self, pool: str | None = None) -> None:
        """Let a pool, or all of them, follow the demand again."""
        self.task_client.adapt(pool and self.task_client.pool_named(pool, "adapt()"))

    def wait_for_jobs(
        self, n: int | None = None, pool: str | None = None, timeout: str | timedelta | float | None = None
    ) -> None:
        """Block until `n` jobs are connected: by default as many as `scale` and `min_jobs` ask for."""
        name = pool and self.task_client.pool_named(pool, "wait_for_jobs()")
        count = fields.checked({"n": n}, {"n": fields.at_least(0)}, "wait_for_jobs()").get("n")
        self.task_client.wait_for_jobs(count, name, parse_timeout(timeout))

    def jobs(self, pool: str | None = None) -> list[JobInfo]:
        """The jobs that are pending or running."""
        return self.task_client.jobs(pool and self.task_client.pool_named(pool, "jobs()"))

    def why(self) -> str:
        """What waits, and for what."""
        return self.task_client.why()

    def script(self, pool: str | None = None, **resources: Any) -> str:
        """What would be submitted for one job of a pool; in a fitted one, for a task with `resources`."""
        name = self.task_client.pool_named(pool, "script()")
        return self.task_client.script(name, check_request(resources, "script()"))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and close once those that there are have finished."""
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


def cluster_for(config: Config) -> Cluster:
    cluster = Cluster.__new__(Cluster)
    cluster.task_client = TaskClient(config)
    Executor.__init__(cluster, cluster.task_client.driver, {})
    return cluster


def client_of(cluster: Cluster) -> TaskClient:
    return cluster.task_client


def driver_of(cluster: Cluster) -> Driver:
    return cluster.task_client.driver


def _project_folder() -> Path:
    """The working directory, unless only the running script has a `teamster.toml` at or above it."""
    script = project.file_of(sys.modules.get("__main__"))
    if script and not find_config(Path.cwd()) and find_config(Path(script).absolute().parent):
        return Path(script).absolute().parent
    return Path.cwd()
