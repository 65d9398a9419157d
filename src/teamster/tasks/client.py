"""The one way in which pipelines, site checks and the dask-jobqueue classes reach a cluster's tasks and jobs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from teamster.backends.base import Backend, NoAnswer
from teamster.fleet.requests import JobRequestFactory
from teamster.history.targets import Subject
from teamster.journal.events import Notice
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.fields import suggest
from teamster.model.pool import Pool
from teamster.model.resources import Request, Resources
from teamster.model.site import Site
from teamster.model.work import Stage
from teamster.protocol.messages import CallInfo
from teamster.scheduler.job_info import JobInfo
from teamster.scheduler.routes import without_limited_tags
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskHandle
from teamster.tasks.joined_record import JoinedRecord
from teamster.tasks.large_arrays import LargeArrays
from teamster.tasks.serialization import Code, Shared

if TYPE_CHECKING:
    from teamster.engine.engine import DaskEngine
    from teamster.scheduler.scheduler import Scheduler

__all__ = ["Code", "JobInfo", "TaskClient", "TaskHandle"]

Result = TypeVar("Result")


class TaskClient:
    """Submits tasks to one cluster, and steers its jobs. Any thread but the scheduler's may use it.

    It holds no state of its own. Nothing starts until a method needs the scheduler.
    """

    def __init__(self, config: Config) -> None:
        self.driver = Driver(config)
        """For use inside `teamster.tasks` only."""
        self.driver.users.add(self)

    # The run

    @property
    def config(self) -> Config:
        return self.driver.config

    @property
    def backend(self) -> Backend:
        return self.driver.backend

    @property
    def pools(self) -> Mapping[str, Pool]:
        return self.driver.pools

    @property
    def folder(self) -> RunFolder:
        """The run's folder, which is made on first use."""
        return self.driver.folder

    @property
    def journal(self) -> Journal:
        return self.driver.journal

    @property
    def is_started(self) -> bool:
        return self.driver.is_started

    def join_run(self, folder: RunFolder, journal: Journal) -> None:
        """Work in a detached run's folder and journal, and leave its end to the caller. Call this first."""
        self.driver.record = JoinedRecord(self.config, folder, journal)

    def wait_for_adopted_jobs(self) -> None:
        """Start the cluster, and wait until the jobs of earlier drivers have told what they are running."""
        self.engine()
        self.driver.wait_for(lambda scheduler: scheduler.wait_for_adopted_jobs())

    def submitting_together(self) -> AbstractContextManager[None]:
        """The first calls get their jobs sooner if they are submitted in such a block. It must not wait for any."""
        return self.driver.submitting_together()

    def raise_if_closed(self) -> None:
        """Raise the reason for which the cluster takes no more tasks, if there is one."""
        self.driver.raise_if_closed()

    def stay_open(self) -> None:
        """Stay open until `close` or the program's end, even when nothing refers to the cluster."""
        self.driver.stay_open()

    def expect_signals(self) -> None:
        """From now until `close`, SIGTERM unwinds the program. Only the main thread can arrange that."""
        self.driver.expect_signals()

    def notify(self, text: str) -> None:
        """Tell the user something through the journal of a cluster that has started."""
        self.driver.loop.call_soon(lambda: self.journal.write(Notice(text=text)))

    def close(self, error: BaseException | None = None) -> None:
        """Cancel all tasks and jobs. `error` is what ended the run, for its record."""
        self.driver.close(error)

    # Tasks

    def prepare(self, function: Callable[..., Any], isolated: bool = False) -> Code:
        """Pickle a function once for many calls, and pin the modules that they run against.

        If it is `isolated`, each call gets a copy of its own.
        """
        return self.driver.packer.code(function, reusable=not isolated)

    def share_call(self, call: object, arrays: LargeArrays) -> Shared:
        """An argument that arrives as `call`. Large arrays that several calls have are pickled and sent once."""
        return self.driver.packer.share_call(call, arrays)

    def check(self, resources: Resources, what: str = "the task") -> None:
        """Raise `NoPoolFits`, naming `what`, if a task with these resources would fail with it."""
        self.driver.ask(lambda scheduler: scheduler.check(resources, what))

    def submit(
        self,
        code: Code,
        args: tuple[Any, ...],
        resources: Resources,
        info: CallInfo,
        on_done: Callable[[TaskHandle[Any]], None] | None = None,
        subject: Subject | None = None,
    ) -> TaskHandle[Any]:
        """Run a prepared function. What it takes goes into the history of `subject`.

        `on_done` is called once, however the task ends. That may be on the scheduler's thread, so it must be quick and
        must run none of the user's code. After a failure it is called before any other task is started.
        """
        return self.driver.submit(code, args, {}, resources, info, on_done, subject)

    def interrupt_batches(self) -> None:
        """Have workers hand back the targets' calls that they have not begun. Those that were withdrawn then end."""
        if self.driver.is_running:
            self.driver.post(lambda scheduler: scheduler.interrupt_batches())

    def expect(self, owner: Hashable, stages: Sequence[Stage] | None, is_alone: bool = False) -> None:
        """Tell what a run has left, or with None that it has ended. If it `is_alone`, no other work will come."""
        if stages is not None:
            self.driver.start()
        if self.driver.is_running:
            self.driver.post(lambda scheduler: scheduler.expect(owner, stages, is_alone))

    # Jobs

    def pool_named(self, name: str | None, where: str) -> str:
        """The pool that a user means by `name`. `where` names the user's call, for the error."""
        pools = self.driver.pools
        if self.driver.provider.sole_pool:
            return self.driver.provider.sole_pool
        if name is None and len(pools) == 1:
            return next(iter(pools))
        if name is None:
            raise ConfigError(f"{where}: there are several pools; say which, with pool= one of {', '.join(pools)}")
        if name not in pools:
            raise ConfigError(f"{where}: there is no pool {name!r}; {suggest(name, pools)}")
        return name

    def add_pool(self, name: str, pool: Pool) -> None:
        if self.driver.is_started or (pool.min_jobs and self.driver.provider.scales):
            self.driver.ask(lambda scheduler: scheduler.add_pool(name, pool))
        else:
            self.driver.pools[name] = pool

    def scale(self, pool: str, jobs: int) -> None:
        """Hold so many jobs in a pool, whatever the demand."""
        self.driver.ask(lambda scheduler: scheduler.scale(pool, jobs))

    def adapt(self, pool: str | None) -> None:
        """Let a pool, or all of them, follow the demand."""
        if self.driver.is_started:
            self.driver.ask(lambda scheduler: scheduler.adapt(pool))

    def limit_pool(self, pool: str, min_jobs: int, max_jobs: int | None, idle_timeout: float | None = None) -> None:
        """Change the bounds within which a pool follows the demand and, if given, how long its jobs may idle."""
        self.driver.ask(lambda scheduler: scheduler.limit_pool(pool, min_jobs, max_jobs, idle_timeout))

    def wait_for_jobs(self, count: int | None, pool: str | None, timeout: float | None) -> None:
        """Block until so many jobs are connected: by default as many as the pools keep."""
        self.driver.wait_for(lambda scheduler: scheduler.wait_for_jobs(count, pool, timeout))

    def wait_for_workers(self, count: int, timeout: float | None) -> None:
        """Block until so many Dask workers are connected."""
        self.engine()
        self.driver.wait_for(lambda scheduler: scheduler.wait_for_workers(count, timeout))

    def jobs(self, pool: str | None = None) -> list[JobInfo]:
        """The jobs that are pending or running."""
        return self.driver.ask(lambda scheduler: scheduler.jobs(pool)) if self.driver.is_running else []

    def why(self) -> str:
        """What waits, and for what."""
        from teamster.display.waits import explain_waits

        return explain_waits(self.driver.ask(lambda scheduler: scheduler.waits()) if self.driver.is_running else [])

    def script(self, pool: str, request: Request) -> str:
        """What would be submitted for one job of a pool."""
        backend, config = self.backend, self.config
        try:
            site = backend.describe()
        except (NoAnswer, ConfigError):  # a script can be written where it cannot be submitted
            site = Site()
        router = self.driver.provider.router(self.driver.pools, site)
        task = Resources(**{**config.defaults, **request, "pool": (pool,)})
        task = without_limited_tags(task, config.limits, router.pools.values())
        shape = router.route(task).shapes[0] if request else router.plain_shape(pool, task)
        folder = self.folder if self.is_started else RunFolder(config.directory / "runs" / "RUN-00000000")
        requests = JobRequestFactory(backend, config.base)
        return backend.script(requests.request(router.pools[pool], shape, folder, f"tm-{folder.key}-0", 1))

    # Dask

    def engine(self) -> "DaskEngine":
        """Dask's side of the cluster. This starts it, and waits until it listens."""
        driver = self.driver
        if not (driver.is_started and driver.session.is_listening.is_set()):
            driver.wait_for(lambda _: driver.session.is_listening.wait())
        return driver.session.engine

    def ask_engine(self, question: Callable[["DaskEngine"], Result]) -> Result:
        """Call `question` on the scheduler's thread, where Dask's state can be read safely."""
        engine = self.engine()
        return self.driver.ask(lambda _: question(engine))

    def worker_count(self) -> int:
        """How many Dask workers are connected. This starts nothing."""
        driver = self.driver
        listening = driver.is_running and driver.session.is_listening.is_set()
        return len(driver.session.engine.scheduler.workers) if listening else 0

    def jobs_of_workers(self) -> dict[str, tuple[str, int]]:
        """For each worker's address, the tag of its job's submission and the job's index in it."""

        def look(scheduler: "Scheduler") -> dict[str, tuple[str, int]]:
            connected = scheduler.registry.jobs
            return {
                worker.address: (job.submission.tag, job.index)
                for job, each in connected.items()
                for worker in each.workers
            }

        return self.driver.ask(look)
