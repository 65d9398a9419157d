"""The Dask scheduler in the driver, and the client through which batches become Dask tasks."""

import asyncio
import contextvars
import getpass
import logging
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Protocol

import dask
import msgspec
from distributed import Future, Scheduler, SchedulerPlugin

from teamster.backends.base import Backend
from teamster.dask_compat import check, messages
from teamster.dask_compat.base_scheduler import BaseScheduler
from teamster.engine.dask_log import logging_to
from teamster.engine.keys import make_keys
from teamster.engine.options import dask_options
from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.pool import Pool
from teamster.protocol.messages import ToDriver, ToWorker, encode
from teamster.protocol.run_files import security
from teamster.worker.connection import run_batch

_MESSAGES: msgspec.msgpack.Decoder[ToDriver] = msgspec.msgpack.Decoder(ToDriver)
DASHBOARD_PORT = 8787
OPEN_FILES = 65_536


class Listener(Protocol):
    """Workers are known by their Dask address."""

    config: Config
    backend: Backend
    pools: dict[str, Pool]

    def worker_said(self, address: str, message: ToDriver, large: bytes | None) -> None: ...
    def worker_lost(self, address: str) -> None: ...
    def batch_erred(self, address: str, batch: int, error: str) -> None: ...
    def blob(self, key: str) -> bytes: ...


class Engine:
    """Owns Dask's scheduler, the client that submits batches, and their futures. It runs on the driver's loop."""

    def __init__(self, folder: RunFolder, listener: Listener, on_error: Callable[[BaseException], None]) -> None:
        self._folder, self._listener, self._on_error = folder, listener, on_error
        self._log = logging_to(folder.logs / "dask.log")
        self.backend, self.pools, self.options = listener.backend, listener.pools, dask_options(listener.config)
        self.notices: list[tuple[str, Literal["info", "warning"]]] = []
        """For the user, until they are taken."""
        self.scheduler: BaseScheduler
        self.batches: dict[str, tuple[str, int, Future[Any]]] = {}
        """By Dask key: the worker and id of each batch that Dask has."""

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
                plugins=[_Watcher(self._worker_lost, self._task_erred)],
                **self.options.scheduler,
            )
        self.scheduler.on_shutdown = lambda: self._on_error(TeamsterError("the cluster was shut down through Dask"))
        messages.serve_workers(self.scheduler, self._receive, self._listener.blob)
        try:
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
        self._client = await self.scheduler.own_client()
        messages.send_without_delay(self._client)

    def _receive(self, worker: str, data: bytes, large: bytes | None) -> None:
        try:
            self._listener.worker_said(worker, _MESSAGES.decode(data), large)
        except Exception as error:  # Dask would only drop the connection, and the run would hang
            self._on_error(error)

    def _worker_lost(self, address: str) -> None:
        try:
            self._listener.worker_lost(address)
        except Exception as error:
            self._on_error(error)

    def _task_erred(self, key: str) -> None:
        if key in self.batches:
            address, batch, _ = self.batches[key]
            error = self.scheduler.error_of(key)
            asyncio.get_running_loop().call_soon(self._listener.batch_erred, address, batch, error)

    def run_batch(self, address: str, name: str, batch: int, payload: bytes) -> str:
        """Returns the task's key, which is to be released when the batch is over."""
        key = f"{name}-{self._folder.key}{batch:08x}"
        # The context that was current in the user's thread may be inside `dask.annotate`.
        future = contextvars.Context().run(
            self._client.submit, run_batch, payload, key=key, workers=[address], priority=10**9
        )
        self.batches[key] = address, batch, future
        return key

    def release(self, key: str) -> None:
        if held := self.batches.pop(key, None):
            held[2].release()

    def tell(self, address: str, message: ToWorker) -> None:
        messages.send_to_worker(self.scheduler, address, encode(message))

    async def drop(self, address: str) -> None:
        """Forget a worker whose job has ended, though its connection has not."""
        await self.scheduler.forget_worker(address)

    async def close(self) -> None:
        try:
            await asyncio.gather(self._starting, return_exceptions=True)
            for key in list(self.batches):
                self.release(key)
            if hasattr(self, "_client"):
                await self._client.close()
            if hasattr(self, "scheduler"):
                async with asyncio.timeout(30):
                    await self.scheduler.close_after_jobs()
        finally:
            self._log.__exit__(None, None, None)


class _Watcher(SchedulerPlugin):
    name = "teamster"

    def __init__(self, worker_lost: Callable[[str], None], task_erred: Callable[[str], None]) -> None:
        self._worker_lost, self._task_erred = worker_lost, task_erred

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        messages.send_without_delay(scheduler, to_worker=worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._worker_lost(worker)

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
    except (LookupError, ValueError, AttributeError):
        return "{scheme}://{host}:{port}/status".format_map(values)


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
