"""The Dask scheduler in the driver, on which batches become Dask tasks."""

import asyncio
import getpass
import logging
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Protocol

import dask
from distributed import Scheduler, SchedulerPlugin

from teamster.backends.base import Backend
from teamster.dask_compat import check, messages
from teamster.dask_compat.base_scheduler import BaseScheduler
from teamster.dask_compat.submitters import open_submitter
from teamster.engine.dask_log import logging_to
from teamster.engine.keys import make_keys
from teamster.engine.links import LinkListener, WorkerLinks
from teamster.engine.options import dask_options
from teamster.engine.transport import DaskTransport
from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.pool import Pool
from teamster.protocol.messages import ToWorker
from teamster.protocol.run_files import security

DASHBOARD_PORT = 8787
_PLAIN_LINK = "{scheme}://{host}:{port}/status"
OPEN_FILES = 65_536


class Listener(LinkListener, Protocol):
    """Workers are known by their Dask address."""

    config: Config
    backend: Backend
    pools: dict[str, Pool]

    def batch_erred(self, address: str, batch: int, error: str) -> None: ...
    def blob(self, key: str) -> bytes | memoryview: ...


class DaskEngine:
    """Owns Dask's scheduler, what submits batches to it, and the links. It runs on the driver's loop."""

    def __init__(self, folder: RunFolder, listener: Listener, on_error: Callable[[BaseException], None]) -> None:
        self._folder, self._listener, self._on_error = folder, listener, on_error
        self._log = logging_to(folder.logs / "dask.log")
        self.backend, self.pools, self.options = listener.backend, listener.pools, dask_options(listener.config)
        self.notices: list[tuple[str, Literal["info", "warning"]]] = []
        """For the user, until they are taken."""
        self.scheduler: BaseScheduler
        self._transport = DaskTransport()
        self.links = WorkerLinks(self._transport, listener, on_error)

    async def start(self, hosts: list[str], dashboard: bool) -> None:
        """Dask cannot close what it has half started, so this runs to its end even if the cluster closes meanwhile."""
        self._log.__enter__()
        self._starting = asyncio.create_task(self._start(hosts, dashboard))
        await asyncio.shield(self._starting)

    async def _start(self, hosts: list[str], dashboard: bool) -> None:
        check.require_for_tasks()
        messages.name_in_process_addresses_locally()
        _allow_many_connections()
        make_keys(self._folder)
        self.security = security(self._folder)
        if dashboard:
            _require_bokeh()
        quiet: dict[str, object] = {} if dashboard else {"distributed.scheduler.http.routes": []}
        port, http_port = self.options.port, _free_port(self.options.dashboard_port) if dashboard else 0
        with dask.config.set(quiet):
            self.scheduler = _scheduler_class()(
                host=[f"tls://[{host}]:{port}" if ":" in host else f"tls://{host}:{port}" for host in hosts],
                security=self.security,
                dashboard=dashboard,
                dashboard_address=f"127.0.0.1:{http_port}",
                plugins=[_Watcher(self._worker_removed, self._task_erred)],
                **self.options.scheduler,
            )
        self.scheduler.on_shutdown = lambda: self._on_error(TeamsterError("the cluster was shut down through Dask"))
        messages.serve_workers(self.scheduler, self._receive, lambda key: self._listener.blob(key))
        try:
            # Dask logs the dashboard's link, and a malformed template would stop its start.
            with dask.config.set({"distributed.dashboard.link": _PLAIN_LINK} if dashboard else {}):
                await self.scheduler
        except RuntimeError as error:
            if not (port and isinstance(error.__cause__, OSError)):
                raise
            raise ConfigError(f"cannot listen on port {port} ({error.__cause__}); choose another, or none") from None
        http_port = self.scheduler.http_port
        self.dashboard_link: str = _dashboard_link(http_port)
        if dashboard:
            text = (
                f"Dask's dashboard is at {self.dashboard_link}, open to everyone on this machine. From your own, run: "
                f"ssh -N -L {http_port}:127.0.0.1:{http_port} {getpass.getuser()}@{socket.gethostname()}"
            )
            self.notices.append((text, "info"))
        self.addresses = self.scheduler.tls_addresses
        self._submitter = await open_submitter(self.scheduler)
        self._transport.attach(self.scheduler, self._submitter)

    def _receive(self, worker: str, data: bytes, large: bytes | None) -> None:
        try:
            self.links.receive(worker, data, large)
        except Exception as error:  # Dask would only drop the connection, and the run would hang
            self._on_error(error)

    def _worker_removed(self, address: str, on_purpose: bool) -> None:
        try:
            self._transport.withdraw_batches(address)
            self.links.disconnected(address, on_purpose)
        except Exception as error:
            self._on_error(error)

    def _task_erred(self, key: str) -> None:
        if batch := self._transport.batch_of_failed_task(key):
            error = self.scheduler.error_of(key)
            # These two mean only that the connection has ended. The batch runs on in its slot.
            if not error.startswith(("KilledWorker", "CancelledError")):
                asyncio.get_running_loop().call_soon(self._listener.batch_erred, batch.address, batch.id, error)

    def run_batch(self, address: str, name: str, batch: int, payload: bytes) -> str:
        """Returns the batch's key, which is to be released when the batch is over."""
        key = f"{name}-{self._folder.key}{batch:08x}"
        self.links.batch_opened(address, batch)
        self._transport.add_batch(key, address, batch, name, payload, submit=self.links.is_connected(address))
        return key

    def release(self, key: str) -> None:
        if batch := self._transport.remove_batch(key):
            self.links.batch_closed(batch.address, batch.id)

    def tell(self, address: str, message: ToWorker) -> None:
        self.links.tell(address, message)

    async def close(self) -> None:
        try:
            await asyncio.gather(self._starting, return_exceptions=True)
            self.links.close()
            self._transport.withdraw_all()
            if hasattr(self, "_submitter"):
                await self._submitter.close()
            if hasattr(self, "scheduler"):
                async with asyncio.timeout(30):
                    await self.scheduler.close_after_jobs()
        finally:
            self._log.__exit__(None, None, None)


class _Watcher(SchedulerPlugin):
    name = "teamster"

    def __init__(self, worker_removed: Callable[[str, bool], None], task_erred: Callable[[str], None]) -> None:
        self._worker_removed, self._task_erred = worker_removed, task_erred

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        messages.send_without_delay(scheduler, to_worker=worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._worker_removed(worker, not messages.connection_failed(kwargs.get("stimulus_id", "")))

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "erred":
            self._task_erred(key)


def _scheduler_class() -> type[BaseScheduler]:
    if check.plain_dask_refusal():
        return BaseScheduler
    from teamster.dask_compat.pool_scheduler import PoolScheduler

    return PoolScheduler


def _dashboard_link(port: int) -> str:
    """By the template in Dask's configuration. One meant for JupyterHub names variables that a terminal lacks."""
    values = {**os.environ, "scheme": "http", "host": "127.0.0.1", "port": port}
    if dask.config.get("distributed.scheduler.dashboard.tls.cert", None):
        values["scheme"] = "https"
    try:
        return str(dask.config.get("distributed.dashboard.link").format_map(values))
    except (LookupError, ValueError, AttributeError, TypeError):
        return _PLAIN_LINK.format_map(values)


def _allow_many_connections() -> None:
    """A worker takes two sockets, so the usual soft limit of 1,024 open files would stop a cluster at 500."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _require_bokeh() -> None:
    from importlib.util import find_spec

    if find_spec("bokeh") is None:
        raise ConfigError("the dashboard needs Bokeh; install Teamster with its `dashboard` extra, or turn it off")
    logging.getLogger("bokeh").setLevel(logging.ERROR)


def _free_port(wanted: int | None) -> int:
    """That port, or Dask's usual one, if it is free; else any."""
    port = DASHBOARD_PORT if wanted is None else wanted
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port
