"""The Dask worker that a supervisor hosts: its one connection to one driver."""

import asyncio
import json
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

import dask
import msgspec
import psutil
from distributed import Security, Worker

from teamster.dask_compat import messages
from teamster.model.errors import TeamsterError
from teamster.model.units import GIB
from teamster.protocol.messages import Batch, ToDriver, ToWorker, encode
from teamster.worker import nanny

WORKER_OPTIONS = "TEAMSTER_DASK_WORKER"
"""The variable in which a pool may give arguments of Dask's `Worker`, as JSON."""
CONNECT_TIMEOUT = 5.0
HANDSHAKE_TIMEOUT = 120.0
"""A driver that is busy in the user's code accepts a connection at once, but answers late."""

_BATCHES = msgspec.msgpack.Decoder(Batch)
_ORDERS: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
_run: Callable[[Batch], Awaitable[None]]


async def run_batch(payload: bytes) -> None:
    """The Dask task for a batch. Outcomes leave as they come, by the worker's stream, so it returns nothing."""
    await asyncio.shield(_run(_BATCHES.decode(payload)))


class Unreachable(Exception):
    pass


async def find_route(addresses: list[str], security: Security) -> tuple[str, str]:
    """The first of the driver's addresses at which it answers, and this node's own address on that route."""
    context = security.get_connection_args("worker")["ssl_context"]
    attempts = [asyncio.ensure_future(asyncio.to_thread(_knock, address, context)) for address in addresses]
    for attempt in attempts:
        attempt.add_done_callback(asyncio.Future.exception)  # those after the first success are never awaited
    failures = []
    for address, attempt in zip(addresses, attempts, strict=True):
        try:
            return address, await attempt
        except OSError as error:
            failures.append(f"{address}: {error}")
    raise Unreachable("; ".join(failures))


def _knock(address: str, context: ssl.SSLContext) -> str:
    parts = urlsplit(address)
    with socket.create_connection((parts.hostname, parts.port or 0), CONNECT_TIMEOUT) as connection:
        own_address: str = connection.getsockname()[0]
        connection.settimeout(HANDSHAKE_TIMEOUT)
        context.wrap_socket(connection).close()
    return own_address


def _address_on(interface: str) -> str:
    interfaces = psutil.net_if_addrs()
    for each in interfaces.get(interface, []):
        if each.family == socket.AF_INET:
            return each.address
    raise TeamsterError(
        f"this node has no IPv4 address on {interface!r}; set [site] worker_interface to one of {', '.join(interfaces)}"
    )


class DriverConnection:
    def __init__(self, run: Callable[[Batch], Awaitable[None]], obey: Callable[[ToWorker], None]) -> None:
        global _run
        _run = run
        self._obey = obey
        self._worker: Worker

    async def open(
        self,
        address: str,
        own_address: str,
        interface: str | None,
        security: Security,
        *,
        name: str,
        threads: int,
        memory: int | None,
        resources: dict[str, float],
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
        nanny.set_unless_configured(settings)
        dask.config.set({"distributed.worker.http.routes": []})
        options = {"nthreads": threads, "memory_limit": memory or 0} | json.loads(os.environ.get(WORKER_OPTIONS, "{}"))
        host = _address_on(interface) if interface else own_address
        self._worker = Worker(
            address,
            host=f"tls://[{host}]" if ":" in host else f"tls://{host}",
            protocol="tls",
            security=security,
            name=name,
            resources=resources,
            dashboard_address="127.0.0.1:0",
            death_timeout=HANDSHAKE_TIMEOUT,
            **nanny.with_nanny_preloads(options),
        )
        messages.listen_to_scheduler(self._worker, lambda data: self._obey(_ORDERS.decode(data)))
        await self._worker
        messages.send_without_delay(self._worker)
        nanny.watch_memory(messages.memory_limit_of(self._worker))

    def send(self, message: ToDriver, large: bytes | None = None) -> None:
        messages.send_to_scheduler(self._worker, encode(message), large)

    async def fetch(self, key: str) -> bytes:
        return await messages.fetch_blob(self._worker, key)

    def free_port(self) -> int:
        with socket.socket(socket.AF_INET6 if ":" in self._worker.ip else socket.AF_INET) as probe:
            probe.bind((self._worker.ip, 0))
            return int(probe.getsockname()[1])

    async def closed(self) -> None:
        await self._worker.finished()

    async def close(self) -> None:
        """Send what is left to send, and leave."""
        with suppress(TimeoutError):
            async with asyncio.timeout(30):
                await self._worker.close(timeout=2, executor_wait=False, reason="teamster")
