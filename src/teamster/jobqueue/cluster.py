"""dask-jobqueue's interface, on Teamster's driver."""

import asyncio
import math
import os
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, Self
from weakref import WeakSet, WeakValueDictionary

import dask
from distributed import Adaptive as DaskAdaptive
from distributed import Client, Scheduler, Security
from distributed.utils import Log, Logs

from teamster.backends import open_backend
from teamster.backends.base import JobRequest
from teamster.backends.batch import BatchBackend
from teamster.engine.engine import Engine
from teamster.jobqueue.pools import PoolSettings, recipe_for
from teamster.jobqueue.scheduler_args import CLUSTER_DEFAULTS, config_for
from teamster.jobqueue.settings import JOB_DEFAULTS, RENAMED, Settings, blaming, seconds, size
from teamster.jobqueue.systems import SYSTEMS
from teamster.jobqueue.worker_args import read_worker_args
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.routing import DEFAULT_POOL
from teamster.scheduler.demand import WORTH_A_JOB
from teamster.tasks.client import JobInfo, TaskClient
from teamster.tasks.dask_cluster import DaskClusterInterface, Done

_by_address: WeakValueDictionary[str, Engine] = WeakValueDictionary()
_LOADER = "distributed.client.security-loader"


def keys_for(client: dict[str, Any]) -> Security | None:
    """Dask calls this for `Client(cluster.scheduler_address)`, which would otherwise come without the run's keys."""
    engine = _by_address.get(client["address"])
    return engine.security if engine else None


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns. The bounds are in workers."""

    minimum: int
    maximum: float
    stop: Callable[[], None]
    """Hold the jobs that there are."""


class JobQueueCluster(DaskClusterInterface):
    """Takes the arguments of dask-jobqueue's class of the same name. It has no jobs until `scale` or `adapt`."""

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
        self.name = name or uuid.uuid4().hex[:8]
        self.asynchronous = asynchronous
        self._system, self._config_name = SYSTEMS[self._section], config_name or self._section
        self._recipes: dict[str, PoolSettings] = {}
        self._readied: set[str] = set()
        self._steered: set[str] = set()
        """The pools that `scale` or `adapt` has named."""
        self._has_mentioned_dashboard = False
        with blaming(f"{type(self).__name__}()"):
            _refuse_replacements(job_cls or getattr(self, "job_cls", None), scheduler_cls, arguments)
            if config_name and config_name not in (self._section, *(known := dask.config.get("jobqueue", None) or ())):
                raise ConfigError(f"Dask's config has no jobqueue.{config_name}; {fields.suggest(config_name, known)}")
            own = CLUSTER_DEFAULTS | dict(self._system.site_defaults)
            self._job_arguments = {key: value for key, value in arguments.items() if key not in own}
            settings = self._settings(arguments, own)
            interface = read_worker_args(settings.texts("worker_extra_args")).interface
            config = config_for(settings, self._system, interface)
            self._backend = open_backend(config)
            recipe = self._recipe(DEFAULT_POOL, settings, own_processes=True)
        self.task_client = TaskClient(replace(config, pools={DEFAULT_POOL: recipe.pool}))
        self._recipes[DEFAULT_POOL] = recipe
        if asynchronous:
            self._awaited_on = WeakSet([asyncio.get_running_loop()])
        if n_workers:
            self.scale(n_workers)

    def _settings(self, arguments: dict[str, Any], more: dict[str, Any]) -> Settings:
        defaults = JOB_DEFAULTS | dict(self._system.defaults) | more
        return Settings(self._config_name, arguments, defaults, RENAMED | dict(self._system.renamed))

    def _recipe(self, name: str, settings: Settings, own_processes: bool) -> PoolSettings:
        assert isinstance(self._backend, BatchBackend)
        recipe = recipe_for(name, settings, self._system, self._backend, own_processes)
        try:
            os.makedirs(recipe.logs or ".", exist_ok=True)
        except OSError as error:
            raise ConfigError(f"log_directory: {recipe.logs} cannot be made: {error.strerror}") from None
        return recipe

    def add_pool(self, name: str, /, **arguments: Any) -> None:
        """Another kind of job. It has the cluster's arguments except for those given here, and `gpus` and `tags`."""
        with blaming(f"add_pool({name!r})"):
            if name in self._recipes:
                raise ConfigError("there is such a pool already; choose another name")
            settings = self._settings(self._job_arguments | arguments, {})
            recipe = self._recipe(name, settings, own_processes="processes" in arguments)
            if recipe.workers.interface not in (None, self._backend.site.get("worker_interface")):
                raise ConfigError("all pools share one --interface; give it to the cluster")
        self.task_client.add_pool(name, recipe.pool)
        self._recipes[name] = recipe
        if self.task_client.is_started:
            self._engine()

    def _engine(self) -> Engine:
        """Start, if need be, with every pool held at no jobs."""
        engine = super()._engine()
        _by_address.update(dict.fromkeys(engine.addresses, engine))
        if not dask.config.get(_LOADER, None):
            dask.config.set({_LOADER: f"{__name__}.keys_for"})
        for name in self._recipes.keys() - self._readied:
            workers = self._recipes[name].workers
            if workers.lifetime:
                engine.options.lifetimes[name] = workers.lifetime, workers.stagger
            self.task_client.scale(name, 0)
            self._readied.add(name)
        return engine

    def _pool(self, name: str | None, where: str) -> str:
        return self.task_client.pool_named(name or DEFAULT_POOL, where)

    # Scaling

    def scale(
        self,
        n: int | None = None,
        jobs: int = 0,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        pool: str | None = None,
    ) -> Any:
        """Hold `n` workers or `jobs` jobs, and at least so much `memory` and so many `cores`, in whole jobs."""
        name = self._pool(pool, "scale()")
        with blaming("scale()"):
            counts = self._in_jobs(name, n, jobs if n is None else None, cores, memory)
        self._steered.add(name)
        self._hold(name, math.ceil(max(counts, default=0)))
        return Done() if self.asynchronous else None

    def _hold(self, name: str, jobs: int) -> None:
        self._engine()
        self.task_client.limit_pool(name, 0, None)
        self.task_client.scale(name, jobs)

    def _in_jobs(self, name: str, workers: Any, jobs: Any, cores: Any, memory: Any) -> list[float]:
        """How many jobs each of the amounts that are given comes to."""
        pool = self._recipes[name].pool
        memory = memory and size(memory)
        amounts = [(workers, pool.processes), (jobs, 1), (cores, pool.cores), (memory, pool.memory)]
        for amount, _ in amounts:
            if amount is not None and not (hasattr(amount, "__float__") and amount >= 0):
                raise ConfigError(f"{amount!r} is not an amount; give a number of 0 or more")
        return [amount / each for amount, each in amounts if amount is not None and amount < math.inf]

    def adapt(
        self,
        Adaptive: type = DaskAdaptive,
        minimum: float = 0,
        maximum: float = math.inf,
        *,
        minimum_jobs: int | None = None,
        maximum_jobs: int | None = None,
        minimum_cores: int | None = None,
        maximum_cores: int | None = None,
        minimum_memory: str | None = None,
        maximum_memory: str | None = None,
        interval: Any = None,
        wait_count: int | None = None,
        target_duration: Any = None,
        worker_key: object = None,
        pool: str | None = None,
    ) -> Adaptation:
        """Follow the demand, within bounds. With no `pool`, added pools that were never scaled follow it too."""
        name = self._pool(pool, "adapt()")
        with blaming("adapt()"):
            if Adaptive is not DaskAdaptive:
                raise ConfigError("Teamster plans jobs itself, so it takes no Adaptive class; give bounds by keyword")
            floors = self._in_jobs(
                name, minimum if minimum_jobs is None else None, minimum_jobs, minimum_cores, minimum_memory
            )
            # As in Dask, a number of workers is rounded up to whole jobs, and cores and memory down.
            tops = [
                *map(
                    math.ceil, self._in_jobs(name, maximum if maximum_jobs is None else None, maximum_jobs, None, None)
                )
            ]
            tops += map(math.floor, self._in_jobs(name, None, None, maximum_cores, maximum_memory))
            least, most = math.ceil(max(floors, default=0)), min(tops, default=None)
            if most is not None and least > most:
                raise ConfigError(f"the minimum comes to {least} jobs and the maximum to {most}; raise the maximum")
            looks = fields.at_least(0)(dask.config.get("distributed.adaptive.wait-count", override_with=wait_count))
            idle = looks * seconds(dask.config.get("distributed.adaptive.interval", override_with=interval))
            target = seconds(dask.config.get("distributed.adaptive.target-duration", override_with=target_duration))
        engine = self._engine()
        followers = [name, *(self._recipes.keys() - self._steered - {name} if pool is None else ())]
        if pool is not None:
            self._steered.add(name)
        for each in followers:
            engine.options.haste[each] = WORTH_A_JOB / max(target, 0.001)
            if most == 0:
                self._hold(each, 0)
            else:
                self.task_client.limit_pool(each, least if each == name else 0, most, idle)
                self.task_client.adapt(each)

        def stop() -> None:
            for each in followers:
                self._hold(each, len(self.jobs(each)))

        processes = self._recipes[name].pool.processes
        return Adaptation(least * processes, math.inf if most is None else most * processes, stop)

    def wait_for_workers(self, n_workers: int, timeout: Any = None) -> Any:
        """Block until so many workers are connected."""
        self._engine()
        return super().wait_for_workers(n_workers, timeout and seconds(timeout))

    # Looking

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
        return self._recipes[DEFAULT_POOL].pool.job_name

    @property
    def scheduler(self) -> Scheduler:
        return self._engine().scheduler

    @property
    def scheduler_info(self) -> dict[str, Any]:
        self._engine()
        return self.task_client.ask_engine(lambda engine: engine.scheduler.identity(n_workers=-1))

    @property
    def workers(self) -> dict[str, JobInfo]:
        """The jobs that are pending or running, by id."""
        return {job.id: job for job in self.jobs() if job.id}

    @property
    def dashboard_link(self) -> str:
        """It serves nothing unless `scheduler_options` turns the dashboard on."""
        link = self._engine().dashboard_link
        if not (self.task_client.config.dashboard or self._has_mentioned_dashboard):
            self._has_mentioned_dashboard = True
            text = "the dashboard is off; scheduler_options={'dashboard': True} turns it on, for all on this machine"
            self.task_client.notify(text)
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

        def read() -> Logs:
            self._engine()
            folder = self.task_client.folder
            files = {"Cluster": folder.journal} if cluster else {}
            files |= {"Scheduler": folder.logs / "dask.log"} if scheduler else {}
            for address, (tag, index) in self.task_client.jobs_of_workers().items():
                if workers is True or address in (workers or ()):
                    files[address] = self._backend.log_file(JobRequest(tag, (), Path(), folder.logs), index)
            return Logs(
                {name: Log(it.read_text(errors="replace") if it.exists() else "") for name, it in files.items()}
            )

        return self._blocking(read)

    def __enter__(self) -> Self:
        self.task_client.expect_signals()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.task_client.close(error)

    def __repr__(self) -> str:
        workers = self.task_client.worker_count()
        return f"{type(self).__name__}({self.name}, workers={workers}, pools: {', '.join(self._recipes)})"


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
