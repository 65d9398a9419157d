"""The Dask worker that a supervisor hosts: its one connection to one driver."""

import asyncio
import json
import logging
import os
import pickle
import socket
import ssl
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import dask
import msgspec
from dask.task_spec import Task
from dask.typing import Key
from distributed import Security, Worker
from distributed.batched import BatchedSend
from distributed.comm.addressing import get_address_host_port
from distributed.protocol.serialize import to_serialize
from distributed.utils import get_ip_interface

from teamster.model.errors import TeamsterError
from teamster.model.units import GIB
from teamster.protocol.messages import OPERATION, Batch, ToDriver, ToWorker, encode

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


def load_task(key: Key, pickled: bytes, *buffers: Any) -> Any:
    """A plain task that cannot be unpickled here fails. Left to Dask, it would end the worker, and then the next."""
    try:
        return pickle.loads(pickled, buffers=buffers)
    except Exception as error:
        text = (
            f"the Dask task {key!r} cannot be loaded on {socket.gethostname()}: {error!r}. The worker runs "
            f"{sys.executable} with the path {sys.path}; install the module there, or put it beside your script"
        )
        return Task(key, _raise, text)


def _raise(text: str) -> None:
    raise TeamsterError(text)


def hurry(stream: BatchedSend) -> None:
    """Each message ends somebody's wait, and may be large: send it at once, and keep no copy for debugging."""
    stream.interval = 0
    stream.recent_message_log = deque(maxlen=0)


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
    with socket.create_connection(get_address_host_port(address), CONNECT_TIMEOUT) as connection:
        own_address: str = connection.getsockname()[0]
        connection.settimeout(HANDSHAKE_TIMEOUT)
        context.wrap_socket(connection).close()
    return own_address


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
            "distributed.worker.http.routes": [],
            "distributed.comm.timeouts.connect": HANDSHAKE_TIMEOUT,
            "distributed.worker.profile.enabled": False,
            "distributed.admin.tick.interval": "500ms",
            "distributed.admin.system-monitor.gil.enabled": False,
            "distributed.worker.memory.monitor-interval": "500ms",
        }
        if memory and memory < GIB:  # the worker's own size could pause it for good
            settings["distributed.worker.memory.pause"] = False
        dask.config.set(settings)
        host = get_ip_interface(interface) if interface else own_address
        self._worker = Worker(
            address,
            host=f"tls://[{host}]" if ":" in host else f"tls://{host}",
            protocol="tls",
            security=security,
            name=name,
            resources=resources,
            dashboard_address="127.0.0.1:0",
            death_timeout=HANDSHAKE_TIMEOUT,
            **{"nthreads": threads, "memory_limit": memory or 0} | json.loads(os.environ.get(WORKER_OPTIONS, "{}")),
        )
        self._worker.stream_handlers[OPERATION] = lambda data: self._obey(_ORDERS.decode(data))
        await self._worker
        hurry(self._worker.batched_stream)

    def send(self, message: ToDriver, large: bytes | None = None) -> None:
        attached = {} if large is None else {"large": to_serialize(large)}
        self._worker.batched_send({"op": OPERATION, "data": encode(message), **attached})

    async def fetch(self, key: str) -> bytes:
        blob: bytes = await self._worker.scheduler.teamster_blob(key=key)
        return blob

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
