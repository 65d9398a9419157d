"""What `distributed.Client` looks for in a cluster."""

import asyncio
import html
import math
import time
from collections.abc import Callable, Generator
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from teamster.dask_compat import check
from teamster.model.errors import ConfigError
from teamster.model.units import counted, format_time, parse_timeout
from teamster.tasks.client import TaskClient
from teamster.tasks.driver import Driver

if TYPE_CHECKING:
    from distributed import Security, Status

    from teamster.engine.engine import Engine


class Done:
    """What a method returns that has done its work already, for callers that await it."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()

    def __repr__(self) -> str:
        return ""

    def _ipython_display_(self) -> None:
        """A notebook shows nothing, as for None."""


class DaskClusterInterface:
    task_client: TaskClient
    _awaited_on: WeakSet[asyncio.AbstractEventLoop] | None = None
    """In these event loops, methods that would block return something to await."""

    @property
    def scheduler_address(self) -> str:
        """Where Dask's scheduler listens. Asking starts it."""
        check.require_for_plain_dask()
        return self._engine().addresses[0]

    @property
    def security(self) -> "Security":
        """The run's keys, without which no client is let in."""
        check.require_for_plain_dask()
        return self._engine().security

    @property
    def status(self) -> "Status":
        from distributed import Status

        if self.task_client.driver.has_ended:
            return Status.closed
        return Status.running if self.task_client.is_started else Status.created

    @property
    def dashboard_link(self) -> str | None:
        """None unless the cluster was made with `dashboard=True`."""
        return self._engine().dashboard_link if self.task_client.driver.config.dashboard else None

    def wait_for_workers(self, n_workers: int, timeout: str | timedelta | float | None = None) -> Any:
        """Block until so many Dask workers are connected. Jobs are started for them, unless `scale` sets the number."""
        patience = parse_timeout(timeout)
        driver = self.task_client.driver
        return self._blocking(lambda: driver.call(lambda: _wait_for_workers(driver, n_workers, patience)))

    def close(self) -> Any:
        """Cancel all tasks and jobs."""
        return self._blocking(self.task_client.driver.close) or Done()

    def __await__(self) -> Generator[Any, None, Self]:
        async def start() -> Self:
            self._awaited_on = self._awaited_on or WeakSet()
            self._awaited_on.add(asyncio.get_running_loop())
            self.task_client.driver.start()  # here, since only the main thread can arrange for signals
            await asyncio.to_thread(self._engine)
            return self

        return start().__await__()

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                await asyncio.to_thread(self.task_client.driver.wait_for_tasks)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            await asyncio.to_thread(self.task_client.driver.close, error)
            self.task_client.driver.close()  # only the main thread can give the signals back

    def _repr_html_(self) -> str:
        return f"<code>{html.escape(repr(self))}</code>"

    def _engine(self) -> "Engine":
        return self.task_client.engine()

    def _blocking(self, errand: Callable[[], Any]) -> Any:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        return loop.run_in_executor(None, errand) if loop and loop in (self._awaited_on or ()) else errand()


async def _wait_for_workers(driver: Driver, count: int, patience: float | None) -> None:
    from teamster.scheduler.explain import reason_for

    began, session = time.monotonic(), driver.session
    await session.is_listening.wait()
    staffing, running = session.staffing, session.engine.scheduler.running
    assert staffing.plain is not None
    ledger = staffing.fleets[0].ledger
    shapes = [staffing.plain_shape(name) for name, jobs in staffing.held.items() if jobs]
    usual = staffing.plain_shape(staffing.plain.usual_pool(session.dispatcher.routes.route))
    pool = ledger.pools[usual.pool]
    least = pool.min_jobs
    try:
        if not shapes and usual.pool not in staffing.held and len(running) < count:
            others = sum(
                staffing.plain_shape(name).workers * each.min_jobs
                for name, each in ledger.pools.items()
                if each.min_jobs and name != usual.pool
            )
            jobs = math.ceil((count - others) / usual.workers)
            if jobs > (most := min(filter(None, (pool.max_jobs, ledger.max_jobs)), default=jobs)):
                raise ConfigError(
                    f"wait_for_workers({count}) would wait for ever: pool {usual.pool!r} has at most "
                    f"{counted(most * usual.workers, 'worker')}. Wait for fewer, or scale() other pools first"
                )
            pool.min_jobs, shapes = max(least, jobs), [usual]
            staffing.wake()
        while len(running) < count:
            if shapes and (refusal := staffing.refusal(shapes)):
                raise refusal
            if patience and time.monotonic() - began > patience:
                reasons = [
                    f"pool {shape.pool}: "
                    + reason_for(staffing, shape, [job for job in ledger.jobs.values() if job.shape == shape])
                    for shape in shapes
                ]
                raise TimeoutError(
                    f"{len(running)} of {counted(count, 'worker')} connected after {format_time(patience)}; "
                    + ("; ".join(reasons) or "none is asked for: call scale() first")
                )
            await asyncio.sleep(0.05)
    finally:
        if shapes == [usual] and usual.pool not in staffing.held:
            pool.min_jobs = least
