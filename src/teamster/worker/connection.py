"""The Dask worker that a supervisor hosts, whose connection carries the link to the driver."""

import asyncio
import json
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import dask
import msgspec
import psutil
from distributed import Security, Worker

from teamster.dask_compat import messages
from teamster.dask_compat.value_store import ValueStore
from teamster.model.errors import TeamsterError
from teamster.model.units import GIB
from teamster.protocol.messages import Batch
from teamster.worker import nanny
from teamster.worker.shared_tasks import SharedTasks

WORKER_OPTIONS = "TEAMSTER_DASK_WORKER"
"""The variable in which a pool may give arguments of Dask's `Worker`, as JSON."""
CONNECT_TIMEOUT = 5.0
HANDSHAKE_TIMEOUT = 120.0
"""A driver that is busy in the user's code accepts a connection at once, but answers late."""
GPU_INTERVAL = 0.05
HEAD_START = 0.25
"""How long an address is tried before the next one joins in, so that an earlier one wins if both work."""

BatchRunner = Callable[[Batch, str], Awaitable[None]]
"""Takes a batch, and the name of its target or function."""

_BATCHES = msgspec.msgpack.Decoder(Batch)
_run: BatchRunner
_shared_tasks: SharedTasks


async def run_batch(payload: bytes, group: bytes, shared_as: bytes = b"") -> None:
    """The Dask task for a batch. Outcomes leave as they come, by the worker's stream, so it returns nothing.

    `shared_as` is its key, if further batches may follow in it.
    """
    shared_tasks = _shared_tasks
    await _run_payload(payload, group)
    if shared_as:
        await shared_tasks.stay_open(shared_as.decode())


async def _run_payload(payload: bytes, group: bytes) -> None:
    await _run(_BATCHES.decode(payload), group.decode())


class Unreachable(Exception):
    """The driver does not answer. `refused` means that its host does, and that nothing listens at its port."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


class DriverRoute(NamedTuple):
    driver_address: str
    own_host: str
    """This node's IP address on the way to the driver."""

    @property
    def is_local(self) -> bool:
        return urlsplit(self.driver_address).hostname == self.own_host


async def find_route(addresses: list[str], context: ssl.SSLContext) -> DriverRoute:
    """The address at which the driver answers first. Raises `Unreachable`."""
    attempts: dict[asyncio.Task[DriverRoute], str] = {}
    untried = list(addresses)
    try:
        while True:
            if untried:
                address = untried.pop(0)
                attempts[asyncio.create_task(_try_address(address, context))] = address
            pending = [attempt for attempt in attempts if not attempt.done()]
            if not pending:
                break
            await asyncio.wait(pending, timeout=HEAD_START if untried else None, return_when=asyncio.FIRST_COMPLETED)
            for attempt in attempts:
                if attempt.done() and not attempt.exception():
                    return attempt.result()
    finally:
        for attempt in attempts:
            attempt.cancel()
    errors = {address: attempt.exception() for attempt, address in attempts.items()}
    raise Unreachable(
        "; ".join(f"{address}: {_describe(error)}" for address, error in errors.items()),
        refused=all(isinstance(error, ConnectionRefusedError) for error in errors.values()),
    )


def _describe(error: BaseException | None) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "Connection refused"
    return str(error) or "timed out"


async def _try_address(address: str, context: ssl.SSLContext) -> DriverRoute:
    parts = urlsplit(address)
    async with asyncio.timeout(CONNECT_TIMEOUT):
        _, writer = await asyncio.open_connection(parts.hostname, parts.port)
    try:
        route = DriverRoute(address, writer.get_extra_info("sockname")[0])
        await writer.start_tls(context, ssl_handshake_timeout=HANDSHAKE_TIMEOUT)
    finally:
        writer.close()
    return route


def _address_on(interface: str) -> str:
    interfaces = psutil.net_if_addrs()
    for each in interfaces.get(interface, []):
        if each.family == socket.AF_INET:
            return each.address
    raise TeamsterError(
        f"this node has no IPv4 address on {interface!r}; set [site] worker_interface to one of {', '.join(interfaces)}"
    )


class DriverConnection:
    """Owns the Dask worker. Runs on the supervisor's event loop.

    Dask's workers cannot reconnect, so `open` makes a new one each time. It listens at the address of the one before,
    by which the driver knows this worker.
    """

    def __init__(
        self,
        route: DriverRoute,
        interface: str | None,
        security: Security,
        *,
        name: str,
        threads: int,
        memory: int | None,
        resources: dict[str, float],
        values: ValueStore,
        scratch: str = "",
    ) -> None:
        logging.getLogger("distributed").setLevel(logging.WARNING)
        settings: dict[str, object] = {
            "distributed.comm.timeouts.connect": HANDSHAKE_TIMEOUT,
            "distributed.worker.profile.enabled": False,
            "distributed.admin.tick.interval": "500ms",
            "distributed.admin.system-monitor.gil.enabled": False,
            "distributed.worker.memory.monitor-interval": "500ms",
        }
        if memory and memory < GIB:  # the worker's own size could pause or end it
            settings["distributed.worker.memory.pause"] = settings["distributed.worker.memory.terminate"] = False
        if scratch:  # it is removed even if the worker is killed, and with it what Dask has spilled
            settings["temporary-directory"] = scratch
        nanny.set_unless_configured(settings)
        dask.config.set({"distributed.worker.http.routes": []})
        options = {"nthreads": threads, "memory_limit": memory or 0} | json.loads(os.environ.get(WORKER_OPTIONS, "{}"))
        self._options = {"security": security, "name": name, "resources": resources, **options}
        self._route, self._values = route, values
        self._host = _address_on(interface) if interface else route.own_host
        self._worker: Worker | None = None

    async def open(self, run: BatchRunner, on_message: Callable[[bytes], None]) -> None:
        async def run_when_gpus_are_free(batch: Batch, group: str) -> None:
            # The driver frees a plain task's GPUs when it is cancelled, but the task runs on to its end.
            while batch.share.gpus and messages.plain_task_has_a_gpu(worker):
                await asyncio.sleep(GPU_INTERVAL)
            await run(batch, group)

        global _run, _shared_tasks
        _run, _shared_tasks = run_when_gpus_are_free, SharedTasks(_run_payload)
        options = nanny.with_nanny_preloads(self._options)
        if self._worker:
            options["port"] = urlsplit(self._worker.address).port
        worker = Worker(
            self._route.driver_address,
            host=f"tls://[{self._host}]" if ":" in self._host else f"tls://{self._host}",
            protocol="tls",
            dashboard_address="127.0.0.1:0",
            death_timeout=HANDSHAKE_TIMEOUT,
            plugins=(self._values,),
            **options,
        )
        messages.listen_to_scheduler(worker, on_message)
        messages.listen_for_tasks(worker, _shared_tasks.receive)
        await worker
        self._worker = worker
        self._values.attach(worker)
        messages.send_without_delay(worker)
        nanny.watch_memory(messages.memory_limit_of(worker))

    def send(self, data: bytes, large: bytes | memoryview | None = None) -> None:
        """Without a connection, the message is dropped."""
        if self._worker:
            messages.send_to_scheduler(self._worker, data, large)

    async def fetch(self, key: str) -> bytes:
        """Raises `Unreachable` if the connection fails."""
        assert self._worker
        fetching = asyncio.create_task(messages.fetch_blob(self._worker, key))
        closed = asyncio.create_task(self.closed())
        try:
            await asyncio.wait([fetching, closed], return_when=asyncio.FIRST_COMPLETED)
            # Dask raises the second while it closes its connections.
            if not fetching.done() or fetching.cancelled() or isinstance(fetching.exception(), OSError | RuntimeError):
                raise Unreachable("the connection to the driver was lost")
            return fetching.result()
        finally:
            fetching.cancel()
            closed.cancel()

    def free_port(self) -> int:
        with socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET) as probe:
            probe.bind((self._host, 0))
            return int(probe.getsockname()[1])

    async def closed(self) -> None:
        if self._worker:
            await self._worker.finished()

    async def close(self) -> None:
        """Send what is left to send, and leave."""
        if self._worker:
            with suppress(TimeoutError):
                async with asyncio.timeout(30):
                    await self._worker.close(timeout=2, executor_wait=False, reason="teamster")
