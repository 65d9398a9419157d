"""What `distributed.Client` looks for in a cluster."""

import asyncio
import html
import sys
from collections.abc import Callable, Generator
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from teamster.dask_compat import check
from teamster.model.units import parse_timeout
from teamster.tasks.client import TaskClient

if TYPE_CHECKING:
    from distributed import Security, Status

    from teamster.engine.engine import DaskEngine


class Done:
    """What a method returns that has done its work already, for callers that await it."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()

    def __repr__(self) -> str:
        return ""

    def _ipython_display_(self) -> None:
        """A notebook shows nothing, as for None."""


class DaskClusterInterface:
    """Lets `distributed.Client(cluster)` connect. It holds no state but the event loops that await it."""

    task_client: TaskClient
    _awaited_on: WeakSet[asyncio.AbstractEventLoop] | None = None
    """In these event loops, methods that would block return something to await."""

    @property
    def scheduler_address(self) -> str:
        """Where Dask's scheduler listens. Asking starts it, and keeps it open until `close`.

        Of several addresses, it is the one that workers on other hosts have reached, once there is such a worker.
        """
        check.require_for_plain_dask()
        engine = self._engine()
        # `Client(cluster)` refers to the cluster. Anyone else may keep only the address, and connect later.
        if sys._getframe(1).f_globals.get("__name__") != "distributed.client":
            self.task_client.stay_open()
        return engine.links.reached_at or engine.addresses[0]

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
        seconds = parse_timeout(timeout)
        return self._blocking(lambda: self.task_client.wait_for_workers(n_workers, seconds))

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

    def _engine(self) -> "DaskEngine":
        return self.task_client.engine()

    def _blocking(self, call: Callable[[], Any]) -> Any:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        return loop.run_in_executor(None, call) if loop and loop in (self._awaited_on or ()) else call()
