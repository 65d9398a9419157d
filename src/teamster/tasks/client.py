"""The one way in which pipelines, site checks and the dask-jobqueue classes reach a cluster's tasks and jobs."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from teamster.backends.base import Backend
from teamster.journal.events import Notice
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.pool import Pool
from teamster.model.resources import Request, Resources
from teamster.model.units import Seconds
from teamster.protocol.messages import CallInfo
from teamster.tasks import control
from teamster.tasks.control import JobInfo
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskHandle
from teamster.tasks.serialization import Code

if TYPE_CHECKING:
    from teamster.engine.engine import Engine

__all__ = ["Code", "JobInfo", "TaskClient", "TaskHandle"]

Result = TypeVar("Result")


class TaskClient:
    """Submits tasks to one cluster, and steers its jobs. Any thread but the scheduler's may use it.

    It holds no state of its own. Nothing starts until a method needs the scheduler.
    """

    def __init__(self, config: Config) -> None:
        self.driver = Driver(config)
        """For use inside `teamster.tasks` only."""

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

    def raise_if_closed(self) -> None:
        """Raise the reason for which the cluster takes no more tasks, if there is one."""
        if self.driver.refusal:
            raise self.driver.refusal.with_traceback(None)

    def expect_signals(self) -> None:
        """From now until `close`, SIGTERM unwinds the program. Only the main thread can arrange that."""
        self.driver.expect_signals()

    def notify(self, text: str) -> None:
        """Tell the user something through the journal of a cluster that has started."""
        self.driver.post(self.journal.write, Notice(text=text))

    def close(self, error: BaseException | None = None) -> None:
        """Cancel all tasks and jobs. `error` is what ended the run, for its record."""
        self.driver.close(error)

    # Tasks

    def prepare(self, function: Callable[..., Any]) -> Code:
        """Pickle a function once for many calls, and pin the modules that they run against."""
        return self.driver.prepare(function)

    def check(self, resources: Resources, what: str = "the task") -> None:
        """Raise `NoPoolFits`, naming `what`, if a task with these resources would fail with it."""
        self.driver.check(resources, what)

    def submit(
        self,
        code: Code,
        args: tuple[Any, ...],
        resources: Resources,
        info: CallInfo,
        on_done: Callable[[TaskHandle[Any]], None] | None = None,
    ) -> TaskHandle[Any]:
        """Run a prepared function.

        `on_done` is called once, however the task ends. That is usually on the scheduler's thread, before it starts
        any other task, so it must be quick and must run none of the user's code.
        """
        return self.driver.submit(code, args, {}, resources, info, on_done)

    # Jobs

    def pool_named(self, name: str | None, where: str) -> str:
        """The pool that a user means by `name`. `where` names the user's call, for the error."""
        return control.pool_named(self.driver, name, where)

    def add_pool(self, name: str, pool: Pool) -> None:
        control.add_pool(self.driver, name, pool)

    def scale(self, pool: str, jobs: int) -> None:
        """Hold so many jobs in a pool, whatever the demand."""
        control.scale(self.driver, pool, jobs)

    def adapt(self, pool: str | None) -> None:
        """Let a pool, or all of them, follow the demand."""
        control.adapt(self.driver, pool)

    def limit_pool(self, pool: str, min_jobs: int, max_jobs: int | None, idle_timeout: float | None = None) -> None:
        """Change the bounds within which a pool follows the demand and, if given, how long its jobs may idle."""

        async def change() -> None:
            settings = self.driver.pools[pool]
            settings.min_jobs, settings.max_jobs = min_jobs, max_jobs
            if idle_timeout is not None:
                settings.idle_timeout = Seconds(idle_timeout)

        self.driver.call(change)

    def jobs(self, pool: str | None = None) -> list[JobInfo]:
        """The jobs that are pending or running."""
        return control.jobs(self.driver, pool)

    def why(self) -> str:
        """What waits, and for what."""
        return control.why(self.driver)

    def script(self, pool: str, request: Request) -> str:
        """What would be submitted for one job of a pool."""
        return control.script(self.driver, pool, request)

    # Dask

    def engine(self) -> "Engine":
        """Dask's side of the cluster. This starts it, and waits until it listens."""
        driver = self.driver
        if not (driver.is_started and driver.session.is_listening.is_set()):
            driver.call(lambda: driver.session.is_listening.wait())
        return driver.session.engine

    def ask_engine(self, question: Callable[["Engine"], Result]) -> Result:
        """Call `question` on the scheduler's thread, where Dask's state can be read safely."""
        engine = self.engine()

        async def ask() -> Result:
            return question(engine)

        return self.driver.call(ask)

    def worker_count(self) -> int:
        """How many Dask workers are connected. This starts nothing."""
        driver = self.driver
        listening = driver.is_started and not driver.has_ended and driver.session.is_listening.is_set()
        return len(driver.session.engine.scheduler.workers) if listening else 0

    def jobs_of_workers(self) -> dict[str, tuple[str, int]]:
        """For each worker's address, the tag of its job's submission and the job's index in it."""

        async def look() -> dict[str, tuple[str, int]]:
            connected = self.driver.session.staffing.crews
            return {
                worker.address: (job.submission.tag, job.index)
                for job, each in connected.items()
                for worker in each.workers
            }

        return self.driver.call(look)
