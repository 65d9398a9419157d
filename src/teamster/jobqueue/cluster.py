"""dask-jobqueue's interface, on Teamster's driver."""

import asyncio
import math
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Never, Self, Unpack
from weakref import WeakSet, WeakValueDictionary

import dask
from distributed import Adaptive as DaskAdaptive
from distributed import Client, Scheduler, Security

from teamster.backends import open_backend
from teamster.backends.base import JobRequest
from teamster.backends.batch import BatchBackend
from teamster.dask_compat import check, deploy
from teamster.dask_compat.worker_names import Naming
from teamster.engine.engine import DaskEngine
from teamster.jobqueue import bounds
from teamster.jobqueue.keywords import AddedPoolKeys, Size, Time
from teamster.jobqueue.listing import ListedJob
from teamster.jobqueue.pools import PoolSettings, read_pool_settings
from teamster.jobqueue.scheduler_args import CLUSTER_DEFAULTS, config_for
from teamster.jobqueue.settings import JOB_DEFAULTS, RENAMED, BadArgument, Settings, blaming, seconds, warn, whole
from teamster.jobqueue.state import ClusterState
from teamster.jobqueue.systems import SYSTEMS
from teamster.jobqueue.worker_args import read_worker_args
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.routing import DEFAULT_POOL
from teamster.scheduler.demand import WORTH_A_JOB
from teamster.tasks.client import JobInfo, TaskClient
from teamster.tasks.dask_cluster import Done

_by_address: WeakValueDictionary[str, DaskEngine] = WeakValueDictionary()
_LOADER = "distributed.client.security-loader"
_NOT_OFFERED = {
    "job_cls": "use job_extra_directives, or [site] commands in teamster.toml to replace a command",
    "new_spec": "use add_pool() for jobs of another kind",
    "new_worker_spec": "use add_pool() for jobs of another kind",
    "scheduler_spec": "use scheduler_options",
    "scheduler_comm": "use the `scheduler` attribute of a client",
    "from_name": "use Client(address, security=...) to reach a cluster from elsewhere",
    "periodic_callbacks": "use `loop`",
    "shutdown_on_close": "closing always ends the jobs",
    "shutdown_scheduler": "closing always ends the scheduler",
    "logs": "use get_logs()",
    "quiet": "it prints only warnings",
}


def keys_for(client: dict[str, Any]) -> Security | None:
    """Dask calls this for `Client(cluster.scheduler_address)`, which would otherwise come without the run's keys."""
    engine = _by_address.get(client["address"])
    return engine.security if engine else None


class JobQueueCluster(ClusterState):
    """What `SLURMCluster` and the others share. It has no jobs until `scale` or `adapt`."""

    _section: ClassVar[str]

    def __init__(
        self,
        n_workers: int = 0,
        job_cls: type | None = None,
        loop: object = None,
        *,
        silence_logs: object = None,
        name: str | None = None,
        asynchronous: bool = False,
        scheduler_cls: type = Scheduler,
        config_name: str | None = None,
        **arguments: Any,
    ) -> None:
        check.require_for_plain_dask()
        if not hasattr(self, "_section"):
            raise BadArgument("JobQueueCluster(): use the class of your batch system, such as SLURMCluster")
        arguments = _without_iterators(arguments)
        self.name = name or uuid.uuid4().hex[:8]
        self.asynchronous = asynchronous
        self._system, self._config_name = SYSTEMS[self._section], config_name or self._section
        self._prefix = str(name or type(self).__name__)
        super().__init__()
        self._adapt_options: dict[str, Any] = {}
        self._started_pools: set[str] = set()
        self._scaled_pools: set[str] = set()
        """The pools that `scale` or `adapt` has named."""
        self._adapt_added_pool: Callable[[str], None] | None = None
        """While an `adapt` without `pool` lasts, this extends it to a new pool."""
        self._has_mentioned_dashboard = False
        with blaming(f"{type(self).__name__}()"):
            _refuse_replacements(job_cls or getattr(self, "job_cls", None), scheduler_cls, arguments)
            if self._config_name != self._section and dask.config.get(f"jobqueue.{config_name}", None) is None:
                known = dask.config.get("jobqueue", None) or ()
                hint = fields.suggest(str(config_name), known)
                raise ConfigError(f"Dask's config has no jobqueue.{config_name}; {hint}")
            own = CLUSTER_DEFAULTS | dict(self._system.site_defaults)
            self._job_arguments = {key: value for key, value in arguments.items() if key not in own}
            settings = self._settings(arguments, own)
            interface = read_worker_args(settings.texts("worker_extra_args")).interface
            config = config_for(settings, self._system, interface, self._names)
            self.shared_temp_directory = settings.get("shared_temp_directory", fields.text)
            self._backend = open_backend(config)
            made = self._read_pool(DEFAULT_POOL, settings, own_processes=True)
        self.task_client = TaskClient(replace(config, pools={DEFAULT_POOL: made.pool}))
        self.task_client.stay_open()  # scripts also reach it through `scheduler.address` or a scheduler file
        self._remember(DEFAULT_POOL, made)
        if asynchronous:
            self._awaited_on = WeakSet([asyncio.get_running_loop()])
        if n_workers:
            self.scale(n_workers)

    def _settings(self, arguments: dict[str, Any], more: dict[str, Any]) -> Settings:
        defaults = JOB_DEFAULTS | dict(self._system.defaults) | more
        return Settings(self._config_name, arguments, defaults, RENAMED | dict(self._system.renamed))

    def _read_pool(self, name: str, settings: Settings, own_processes: bool) -> PoolSettings:
        assert isinstance(self._backend, BatchBackend)
        made = read_pool_settings(name, settings, self._system, self._backend, own_processes)
        try:
            os.makedirs(made.logs or ".", exist_ok=True)
        except OSError as error:
            raise ConfigError(f"log_directory: {made.logs} cannot be made: {error.strerror}") from None
        return made

    def _remember(self, name: str, made: PoolSettings) -> None:
        prefix = self._prefix if name == DEFAULT_POOL else f"{self._prefix}-{name}"
        self._namings[name] = Naming(prefix, made.pool.processes)
        self._pools[name], self._held[name] = made, 0

    def add_pool(self, name: str, /, **arguments: Unpack[AddedPoolKeys]) -> None:
        """Add another kind of job, called `name`. It has the cluster's arguments, except for those given here.

        cluster.add_pool("gpu", queue="q_gpu", cores=4, gpus=1)
        cluster.scale(jobs=2, pool="gpu")
        """
        with blaming(f"add_pool({name!r})"):
            if name in self._pools:
                raise ConfigError("there is such a pool already; choose another name")
            settings = self._settings(self._job_arguments | _without_iterators(arguments), {})
            made = self._read_pool(name, settings, own_processes="processes" in arguments)
            if made.workers.interface not in (None, self._backend.site.get("worker_interface")):
                raise ConfigError("all pools share one --interface; give it to the cluster")
        self.task_client.add_pool(name, made.pool)
        self._remember(name, made)
        if self.task_client.is_started:
            self._engine()
        if self._adapt_added_pool:
            self._adapt_added_pool(name)

    def _engine(self) -> DaskEngine:
        """Start, if need be, with every pool held at no jobs."""
        engine = super()._engine()
        _by_address.update(dict.fromkeys(engine.addresses, engine))
        if not dask.config.get(_LOADER, None):
            dask.config.set({_LOADER: f"{__name__}.keys_for"})
        for name in self._pools.keys() - self._started_pools:
            workers = self._pools[name].workers
            if workers.lifetime:
                engine.options.lifetimes[name] = workers.lifetime, workers.stagger
            self.task_client.scale(name, 0)
            self._started_pools.add(name)
        return engine

    def _pool(self, name: str | None, where: str) -> str:
        return self.task_client.pool_named(name or DEFAULT_POOL, where)

    # Scaling

    def scale(
        self,
        n: int | None = None,
        jobs: int = 0,
        memory: Size | None = None,
        cores: int | None = None,
        *,
        pool: str | None = None,
    ) -> Any:
        """Hold `n` workers or `jobs` jobs, and at least so much `memory` and so many `cores`, in whole jobs.

        This ends `adapt`. `pool` names an added pool.

            cluster.scale(jobs=10)
        """
        name = self._pool(pool, "scale()")
        with blaming("scale()"):
            count = bounds.at_least(self._pools[name].pool, n, jobs if n is None else None, cores, memory)
        self._scaled_pools.add(name)
        if name == DEFAULT_POOL:
            self._adapt_added_pool = None
        self._hold(name, count)
        return Done() if self.asynchronous else None

    scale_up = scale

    async def scale_down(self, workers: Collection[str]) -> None:
        """End the jobs of these workers, once their tasks have finished and their results have moved.

        `workers` are names or addresses of workers, or names of jobs. Unknown ones count as gone already.

            cluster.sync(cluster.scale_down, ["SLURMCluster-1"])
        """
        await asyncio.to_thread(self._scale_down, {workers} if isinstance(workers, str) else set(workers))

    def _scale_down(self, workers: set[str]) -> None:
        for job in self._listed():
            if job.is_retiring or workers.isdisjoint([job.name, *job.addresses, *self._workers_of([job])]):
                continue
            self.task_client.ask_engine(partial(_retire, job))
            if held := self._held[job.pool]:
                self._hold(job.pool, held - 1)

    def _hold(self, name: str, jobs: int) -> None:
        self._engine()
        self.task_client.limit_pool(name, 0, None)
        self.task_client.scale(name, jobs)
        self._held[name] = jobs

    def adapt(
        self,
        Adaptive: type = DaskAdaptive,
        minimum: float | None = 0,
        maximum: float | None = math.inf,
        *,
        minimum_jobs: int | None = None,
        maximum_jobs: int | None = None,
        minimum_cores: int | None = None,
        maximum_cores: int | None = None,
        minimum_memory: Size | None = None,
        maximum_memory: Size | None = None,
        interval: Time | None = None,
        wait_count: int | None = None,
        target_duration: Time | None = None,
        worker_key: object = None,
        pool: str | None = None,
        **refused: Never,
    ) -> bounds.Adaptation:
        """Follow the demand, between a minimum and a maximum of workers, jobs, cores or memory.

        As in Dask, the minimum wins over a lower maximum. A job goes after `interval` times `wait_count` of idling,
        and there are enough jobs to finish the work in `target_duration`. These three last until they are given anew.
        Without `pool`, added pools that were never scaled follow their demand too, as do those that are added later.

            cluster.adapt(minimum_jobs=1, maximum_jobs=20)
        """
        name = self._pool(pool, "adapt()")
        given = {"interval": interval, "wait-count": wait_count, "target-duration": target_duration}
        options = self._adapt_options | {key: value for key, value in given.items() if value is not None}

        def option(key: str, value: object = None) -> Any:
            return dask.config.get(f"distributed.adaptive.{key}", override_with=options.get(key, value))

        with blaming("adapt()"):
            if Adaptive is not DaskAdaptive or refused:
                what = next(iter(refused), "Adaptive class")
                raise ConfigError(f"Teamster plans jobs itself, so it takes no {what}; give bounds, or call scale()")
            sizes = self._pools[name].pool
            least = bounds.at_least(sizes, option("minimum", minimum), minimum_jobs, minimum_cores, minimum_memory)
            most = bounds.at_most(sizes, option("maximum", maximum), maximum_jobs, maximum_cores, maximum_memory)
            if most is not None and least > most:
                warn(f"adapt(): the minimum comes to {least} jobs and the maximum to {most}, so it holds {least}")
                most = least
            pause, target = seconds(option("interval")), seconds(option("target-duration"))
            idle_checks = whole(0)(option("wait-count"))
        self._adapt_options = options
        engine = self._engine()
        followers: list[str] = []

        def follow(each: str) -> None:
            followers.append(each)
            engine.options.haste[each] = WORTH_A_JOB / max(target, 0.001)
            if most == 0:
                self._hold(each, 0)
            else:
                self.task_client.limit_pool(each, least if each == name else 0, most, idle_checks * pause)
                self.task_client.adapt(each)
                self._held[each] = None

        follow(name)
        if pool is None:
            self._adapt_added_pool = follow
            for each in self._pools.keys() - self._scaled_pools - {name}:
                follow(each)
        else:
            self._scaled_pools.add(name)

        def stop() -> None:
            if self._adapt_added_pool is follow:
                self._adapt_added_pool = None
            for each in followers:
                self._hold(each, len(self.jobs(each)))

        processes = self._pools[name].pool.processes
        most_workers = math.inf if most is None else most * processes
        return bounds.Adaptation(least * processes, most_workers, pause, idle_checks, target, stop)

    def wait_for_workers(self, n_workers: int, timeout: Time | None = None) -> Any:
        """Block until `n_workers` workers are connected, or raise `TimeoutError` with the reason after `timeout`."""
        self._engine()
        return super().wait_for_workers(n_workers, seconds(timeout) if timeout else None)

    def close(self, timeout: Time | None = None) -> Any:
        """Cancel all tasks and jobs. It returns when the batch system has been told, whatever the `timeout`."""
        return super().close()

    # Inspecting

    def job_script(self, pool: str | None = None) -> str:
        """What would be submitted for one job."""
        return self.task_client.script(self._pool(pool, "job_script()"), {})

    @property
    def job_header(self) -> str:
        """The directives of `job_script()`."""
        assert isinstance(self._backend, BatchBackend)
        prefix = "" if self._backend.name == "htcondor" else f"{self._backend.prefix} "
        return "\n".join(prefix + line for line in self._backend.directives_in(self.job_script()))

    @property
    def job_name(self) -> str | None:
        return self._pools[DEFAULT_POOL].pool.job_name

    @property
    def dashboard_link(self) -> str:
        """It serves nothing unless `scheduler_options` turns the dashboard on."""
        link = self._engine().dashboard_link
        if not (self.task_client.config.dashboard or self._has_mentioned_dashboard):
            self._has_mentioned_dashboard = True
            remedy = "scheduler_options={'dashboard': True} turns it on, for all on this machine"
            needs = "" if find_spec("bokeh") else "it needs Bokeh (pip install bokeh), and then "
            self.task_client.notify(f"the dashboard is off; {needs}{remedy}")
        return link

    def jobs(self, pool: str | None = None) -> list[JobInfo]:
        """The jobs that are pending or running."""
        return self.task_client.jobs(pool and self._pool(pool, "jobs()"))

    def why(self) -> str:
        """What waits, and for what."""
        return self.task_client.why()

    def get_client(self) -> Client:
        """The current client if it is this cluster's, or else a new one."""
        with suppress(ValueError):
            if (current := Client.current()).cluster is self:
                return current  # type: ignore[no-any-return]
        return Client(self, asynchronous=self.asynchronous)

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: bool | Collection[str] = True) -> Any:
        """The run's journal, the scheduler's log, and for each worker's address the log of its job."""

        def read() -> Any:
            self._engine()
            folder = self.task_client.folder
            files = {"Cluster": folder.journal} if cluster else {}
            files |= {"Scheduler": folder.logs / "dask.log"} if scheduler else {}
            for address, (tag, index) in self.task_client.jobs_of_workers().items():
                if workers is True or address in (workers or ()):
                    files[address] = self._backend.log_file(JobRequest(tag, (), Path(), folder.logs), index)
            return deploy.as_logs({name: _read_log(file) for name, file in files.items()})

        return self._blocking(read)

    if not TYPE_CHECKING:  # or a type checker would accept every attribute

        def __getattr__(self, name: str) -> Any:
            if name in _NOT_OFFERED:
                raise AttributeError(f"teamster.jobqueue has no {name}; {_NOT_OFFERED[name]}")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def __enter__(self) -> Self:
        self.task_client.expect_signals()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.task_client.close(error)

    def __repr__(self) -> str:
        workers = self.task_client.worker_count()
        return f"{type(self).__name__}({self.name}, workers={workers}, pools: {', '.join(self._pools)})"


def _without_iterators(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are read more than once."""
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in arguments.items()}


def _retire(job: ListedJob, engine: DaskEngine) -> None:
    engine.options.to_retire.update(job.addresses)


def _read_log(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""


def _refuse_replacements(job_cls: type | None, scheduler_cls: type, arguments: dict[str, Any]) -> None:
    if job_cls is not None:
        raise ConfigError(
            "job_cls: Teamster writes and submits the jobs itself. Use job_extra_directives and job_directives_skip, "
            "[site] commands in teamster.toml to replace a command, or a pool's `template` in teamster.Cluster"
        )
    if scheduler_cls is not Scheduler:
        raise ConfigError("scheduler_cls: Teamster has its own; add to it with a SchedulerPlugin")
    for name in {"host", "dashboard_address"} & arguments.keys():
        if (value := arguments.pop(name)) is not None:
            raise ConfigError(f"{name} belongs to the scheduler; write scheduler_options={{{name!r}: {value!r}}}")
