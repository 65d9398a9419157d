"""A worker's side of its link to one driver."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from teamster.protocol.link import (
    UNNUMBERED,
    FrameToDriver,
    FrameToWorker,
    Goodbye,
    Introduction,
    Numbering,
    Ping,
    Pong,
)
from teamster.protocol.messages import Batch, ToDriver, ToWorker, encode
from teamster.protocol.worker_lease import LeaseTimes
from teamster.worker.connection import DriverConnection, Unreachable
from teamster.worker.watchdog import lease_clock

CONFIRM_AFTER_BYTES = 2**20
"""Results stay in memory until the driver confirms them, so it is asked to after so much."""

_FRAMES = msgspec.msgpack.Decoder(FrameToWorker)


class DriverLink:
    """Owns the numbering of messages to and from one driver, and the ids of the batches that it has sent.

    It outlasts connections: what is sent while there is none goes out on the next. Runs on the supervisor's event loop.
    """

    def __init__(
        self,
        connection: DriverConnection,
        times: LeaseTimes,
        run: Callable[[Batch, str], Awaitable[None]],
        obey: Callable[[ToWorker], None],
        on_confirmed: Callable[[float], None],
    ) -> None:
        self.connection = connection
        self._times, self._run, self._obey, self._on_confirmed = times, run, obey, on_confirmed
        self._id = int.from_bytes(os.urandom(7))
        self._numbering = Numbering()
        self._bytes_since_ping = 0
        self._batches: dict[int, Awaitable[None]] = {}
        self._last_pong = Pong(0.0, 0, last_batch=-1, open_batches=[])
        self._is_abandoned = False

    async def connect(self) -> None:
        """Open a connection, and send all that the driver may have missed."""
        await self.connection.open(self._run_once, self._receive)
        for frame in self._numbering.unconfirmed:
            self.connection.send(frame.data, frame.large)

    async def ping_until_disconnected(self) -> None:
        closed = asyncio.ensure_future(self.connection.closed())
        try:
            while not closed.done():
                self._ping()
                await asyncio.wait([closed], timeout=self._times.ping)
        finally:
            closed.cancel()

    def abandon(self) -> None:
        """There will be no other connection to this driver."""
        self._is_abandoned = True

    def send(self, message: ToDriver | Introduction | Goodbye, large: bytes | memoryview | None = None) -> None:
        data = encode(FrameToDriver(self._id, self._numbering.sent + 1, message))
        self._numbering.keep(data, large)
        self.connection.send(data, large)
        self._bytes_since_ping += len(data) + len(large or b"")
        if self._bytes_since_ping > CONFIRM_AFTER_BYTES:
            self._ping()

    @property
    def unconfirmed_bytes(self) -> int:
        return sum(len(frame.large or b"") for frame in self._numbering.unconfirmed)

    async def fetch(self, key: str) -> bytes:
        """A large blob from the driver. A cut only delays it."""
        while not self._is_abandoned:
            with suppress(Unreachable):
                return await self.connection.fetch(key)
            await asyncio.sleep(self._times.ping / 5)
        raise Unreachable("the driver is gone")

    def _ping(self) -> None:
        self._bytes_since_ping = 0
        ping = Ping(lease_clock(), self._numbering.received)
        self.connection.send(encode(FrameToDriver(self._id, UNNUMBERED, ping)))

    def _receive(self, data: bytes) -> None:
        frame = _FRAMES.decode(data)
        if isinstance(frame.message, Pong):
            self._take_pong(frame.message)
        elif self._numbering.accept(frame.number):
            self._obey(frame.message)

    def _take_pong(self, pong: Pong) -> None:
        self._last_pong = pong
        self._numbering.confirm(pong.received)
        self._batches = {batch: running for batch, running in self._batches.items() if self._is_open(batch)}
        self._on_confirmed(pong.time)

    def _is_open(self, batch: int) -> bool:
        return batch > self._last_pong.last_batch or batch in self._last_pong.open_batches

    async def _run_once(self, batch: Batch, group: str) -> None:
        """After a reconnection the driver sends its open batches again, since it cannot know which had arrived."""
        batch_id = batch.id
        if self._is_open(batch_id) and not self._is_abandoned:
            if batch_id not in self._batches:
                self._batches[batch_id] = self._run(batch, group)
            await asyncio.shield(self._batches[batch_id])
