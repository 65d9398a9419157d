"""The Dask scheduler in the driver, and the client through which batches become Dask tasks."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Protocol

import dask
import msgspec
from distributed import Client, Future, Scheduler, SchedulerPlugin
from distributed.protocol.serialize import Serialized, deserialize, to_serialize

from teamster.engine.dask_log import logging_to
from teamster.engine.keys import make_keys
from teamster.engine.scheduler import PoolScheduler
from teamster.journal.folder import RunFolder
from teamster.model.errors import ConfigError
from teamster.worker.contact import security
from teamster.worker.link import run_batch
from teamster.worker.messages import OPERATION, ToDriver, ToWorker, encode

_MESSAGES: msgspec.msgpack.Decoder[ToDriver] = msgspec.msgpack.Decoder(ToDriver)
DASHBOARD_PORT = 8787


class Listener(Protocol):
    """Workers are known by their Dask address."""

    def worker_said(self, address: str, message: ToDriver, large: bytes | None) -> None: ...
    def worker_lost(self, address: str) -> None: ...
    def batch_erred(self, address: str, batch: int, error: str) -> None: ...
    def blob(self, key: str) -> bytes: ...


class Engine:
    """Lives on the driver's event loop."""

    def __init__(self, folder: RunFolder, listener: Listener, on_error: Callable[[BaseException], None]) -> None:
        self._folder, self._listener, self._on_error = folder, listener, on_error
        self._log = logging_to(folder.logs / "dask.log")
        self.scheduler: PoolScheduler
        self.batches: dict[str, tuple[str, int, Future[Any]]] = {}
        """By Dask key: the worker and id of each batch that Dask has."""

    async def start(self, hosts: list[str], dashboard: bool) -> None:
        self._log.__enter__()
        make_keys(self._folder)
        self.security = security(self._folder)
        if dashboard:
            _require_bokeh()
        quiet: dict[str, object] = {} if dashboard else {"distributed.scheduler.http.routes": []}
        with dask.config.set(quiet):
            self.scheduler = PoolScheduler(
                host=[f"tls://[{host}]:0" if ":" in host else f"tls://{host}:0" for host in hosts],
                security=self.security,
                dashboard=dashboard,
                dashboard_address=f"127.0.0.1:{_free_dashboard_port() if dashboard else 0}",
                plugins=[_Watcher(self)],
            )
        self.scheduler.handlers["teamster_blob"] = lambda key: to_serialize(self._listener.blob(key))
        self.scheduler.stream_handlers[OPERATION] = self._receive
        await self.scheduler
        self.addresses = [listener.contact_address for listener in self.scheduler.listeners]
        await self.scheduler.listen("inproc://")  # type: ignore[no-untyped-call]
        in_process = self.scheduler.listeners[-1].contact_address
        self._client = await Client(in_process, asynchronous=True, set_as_default=False, name="teamster")
        self._client.scheduler_comm.interval = 0  # each batch is sent to a slot that is waiting for it

    def _receive(self, worker: str, data: bytes, large: Serialized | None = None) -> None:
        try:
            attached = None if large is None else deserialize(large.header, large.frames)
            self._listener.worker_said(worker, _MESSAGES.decode(data), attached)
        except Exception as error:  # Dask would only drop the connection, and the run would hang
            self._on_error(error)

    def run_batch(self, address: str, name: str, batch: int, payload: bytes) -> str:
        """Returns the task's key, which is to be released when the batch is over."""
        key = f"{name}-{self._folder.key}{batch:08x}"
        future = self._client.submit(run_batch, payload, key=key, workers=[address], priority=10**9)
        self.batches[key] = address, batch, future
        return key

    def release(self, key: str) -> None:
        if held := self.batches.pop(key, None):
            held[2].release()

    def tell(self, address: str, message: ToWorker) -> None:
        if address in self.scheduler.workers:
            self.scheduler.worker_send(address, {"op": OPERATION, "data": encode(message)})

    async def drop(self, address: str) -> None:
        """Forget a worker whose job has ended, though its connection has not."""
        await self.scheduler.remove_worker(address, stimulus_id="teamster-job-ended")

    async def close(self) -> None:
        try:
            for key in list(self.batches):
                self.release(key)
            if hasattr(self, "_client"):
                await self._client.close()
            if hasattr(self, "scheduler"):
                await asyncio.wait_for(self.scheduler.close(reason="teamster"), 30)
        finally:
            self._log.__exit__(None, None, None)


class _Watcher(SchedulerPlugin):
    name = "teamster"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        scheduler.stream_comms[worker].interval = 0

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        try:
            self._engine._listener.worker_lost(worker)
        except Exception as error:
            self._engine._on_error(error)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "erred" and key in self._engine.batches:
            address, batch, _ = self._engine.batches[key]
            text = self._engine.scheduler.tasks[key].exception_text or ""
            asyncio.get_running_loop().call_soon(self._engine._listener.batch_erred, address, batch, text)


def _require_bokeh() -> None:
    from importlib.util import find_spec

    if find_spec("bokeh") is None:
        raise ConfigError("the dashboard needs Bokeh; install Teamster with its `dashboard` extra, or turn it off")
    logging.getLogger("bokeh").setLevel(logging.ERROR)


def _free_dashboard_port() -> int:
    """Dask's usual port if it is free, else any."""
    import socket

    try:
        socket.create_server(("127.0.0.1", DASHBOARD_PORT)).close()
    except OSError:
        return 0
    return DASHBOARD_PORT
