"""The driver's side of its links to workers: which are connected, which are silent, and when one is lost."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec

from teamster.fleet.lease_watch import LeaseWatch
from teamster.protocol.link import (
    UNNUMBERED,
    FrameToDriver,
    FrameToWorker,
    Goodbye,
    Introduction,
    Numbering,
    Ping,
    Pong,
    Reachability,
)
from teamster.protocol.messages import Leave, ToDriver, ToWorker, encode
from teamster.protocol.worker_lease import LeaseTimes

TICK = 0.25
_FRAMES = msgspec.msgpack.Decoder(FrameToDriver)


class Transport(Protocol):
    """What the links need of Dask."""

    def send(self, address: str, data: bytes) -> None: ...
    def is_connected(self, address: str) -> bool: ...
    def resend_batches(self, address: str) -> None: ...
    def disconnect(self, address: str) -> None: ...


class LinkListener(Protocol):
    def worker_said(self, address: str, message: ToDriver, large: bytes | None) -> None: ...
    def worker_reachability(self, address: str, reachability: Reachability) -> None: ...

    def worker_lost(self, address: str) -> None:
        """None of the worker's tasks runs any more."""


@dataclass(eq=False)
class _Link:
    id: int
    address: str
    lease: LeaseWatch
    numbering: Numbering = field(default_factory=Numbering)
    open_batches: set[int] = field(default_factory=set)
    last_batch: int = -1
    connected: bool = True
    quiet: float = 0.0
    """Seconds since its last frame, without those in which the driver itself was held up."""
    told: Reachability = field(default_factory=Reachability)
    closed_by_its_node: bool = False
    """The connection ended too soon after a frame to have timed out, so the node was up."""
    dismissed: bool = False
    suspended: bool = False
    job_has_ended: bool = False
    node_has_failed: bool = False
    watching: asyncio.Task[None] | None = None

    @property
    def is_silent(self) -> bool:
        return self.quiet > self.lease.times.silence

    @property
    def should_revoke(self) -> bool:
        if self.dismissed or self.job_has_ended:
            return self.is_silent
        return self.quiet > self.lease.times.term and not self.suspended

    @property
    def ended_with_its_job(self) -> bool:
        """A batch system also ends the jobs of a node that it cannot reach, and those may well be running."""
        return self.job_has_ended and not self.node_has_failed and not self.connected and self.closed_by_its_node


class WorkerLinks:
    """Owns the link to each worker, by its Dask address. Runs on the driver's event loop.

    A broken connection loses no worker. One is lost only when its tasks are known to have ended: by its goodbye, by its
    record in the run folder, by the end of its job on a node that is up, or by the end of its lease.
    """

    def __init__(self, transport: Transport, listener: LinkListener, on_error: Callable[[BaseException], None]) -> None:
        self._transport, self._listener, self._on_error = transport, listener, on_error
        self._links: dict[str, _Link] = {}
        self._clock: asyncio.Task[None] | None = None
        self.reached_at: str | None = None
        """The driver's address by which the first worker from another host came."""

    # Messages

    def receive(self, address: str, data: bytes, large: bytes | None) -> None:
        frame = _FRAMES.decode(data)
        message = frame.message
        if isinstance(message, Introduction) and address not in self._links:
            self._add(address, frame.link, message)
        link = self._links.get(address)
        if link is None or link.id != frame.link:  # it has been given up for lost
            self._transport.send(address, encode(FrameToWorker(UNNUMBERED, Leave())))
            return
        link.quiet = 0.0
        if not link.numbering.accept(frame.number) or isinstance(message, Introduction):
            return
        if isinstance(message, Ping):
            self._answer(link, message)
        elif isinstance(message, Goodbye):
            self._lose(link)
        else:
            self._listener.worker_said(address, message, large)

    def _add(self, address: str, link_id: int, worker: Introduction) -> None:
        lease = LeaseWatch(Path(worker.record_file), LeaseTimes(worker.reconnect_timeout), time.monotonic())
        self._links[address] = _Link(link_id, address, lease)
        if self.reached_at is None and not worker.is_on_drivers_host:
            self.reached_at = worker.driver_address
        if self._clock is None:
            self._clock = asyncio.create_task(self._keep_time())
            self._clock.add_done_callback(self._report_error)

    def _answer(self, link: _Link, ping: Ping) -> None:
        link.numbering.confirm(ping.received)
        if not link.connected and self._transport.is_connected(link.address):
            link.connected = True
            for frame in link.numbering.unconfirmed:
                self._transport.send(link.address, frame.data)
            self._transport.resend_batches(link.address)
        link.lease.renewed(time.monotonic())
        pong = Pong(ping.time, link.numbering.received, link.last_batch, list(link.open_batches))
        self._transport.send(link.address, encode(FrameToWorker(UNNUMBERED, pong)))
        self._review(link)

    def tell(self, address: str, message: ToWorker) -> None:
        """A worker that is not connected gets the message when it is again. `Leave` revokes a silent one's lease."""
        if link := self._links.get(address):
            link.dismissed = link.dismissed or isinstance(message, Leave)
            data = encode(FrameToWorker(link.numbering.sent + 1, message))
            link.numbering.keep(data)
            if link.connected:
                self._transport.send(address, data)

    def batch_opened(self, address: str, batch: int) -> None:
        """A worker's batches must have rising ids."""
        if link := self._links.get(address):
            link.open_batches.add(batch)
            link.last_batch = batch

    def batch_closed(self, address: str, batch: int) -> None:
        if link := self._links.get(address):
            link.open_batches.discard(batch)

    def is_connected(self, address: str) -> bool:
        return address in self._links and self._links[address].connected

    # News of workers

    def disconnected(self, address: str, on_purpose: bool) -> None:
        """Dask has removed the worker: `on_purpose` if a client asked for that."""
        if link := self._links.get(address):
            link.connected, link.closed_by_its_node = False, not link.is_silent
            if on_purpose:
                self.tell(address, Leave())
            self._review(link)

    def job_ended(self, address: str, node_has_failed: bool) -> None:
        if link := self._links.get(address):
            link.job_has_ended, link.node_has_failed = True, node_has_failed

    def set_suspended(self, address: str, suspended: bool) -> None:
        """The worker of a suspended job is waited for, however long."""
        if link := self._links.get(address):
            link.suspended = suspended

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for link in list(self._links.values()):
                link.quiet += TICK
                if link.suspended:  # once it is resumed, it has its full time to come back
                    link.quiet = min(link.quiet, link.lease.times.silence + TICK)
                self._review(link)

    def _review(self, link: _Link) -> None:
        if link.ended_with_its_job:
            self._lose(link)
            return
        if link.job_has_ended and not link.open_batches and not link.dismissed:
            self.tell(link.address, Leave())
        silent = link.is_silent and (link.connected or not link.closed_by_its_node)
        if (link.connected, silent) != (link.told.connected, link.told.silent):
            link.told = Reachability(link.connected, silent, link.quiet, link.lease.times.reconnect_timeout)
            self._listener.worker_reachability(link.address, link.told)
        if not link.told.is_normal and link.watching is None:
            link.watching = asyncio.create_task(self._watch_lease(link))
            link.watching.add_done_callback(self._report_error)

    async def _watch_lease(self, link: _Link) -> None:
        pause = 0.05
        while not link.told.is_normal:
            revoke = link.should_revoke
            if revoke and not link.dismissed:
                self.tell(link.address, Leave())
            if await link.lease.has_ended(revoke) and not link.told.is_normal:
                self._lose(link)
                return
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, link.lease.times.ping)
        link.watching = None

    def _lose(self, link: _Link) -> None:
        del self._links[link.address]
        if link.watching:
            link.watching.cancel()
        self._listener.worker_lost(link.address)
        if not link.told.is_normal:
            self._transport.disconnect(link.address)

    def _report_error(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    @property
    def has_missing_workers(self) -> bool:
        """Whether a worker that cannot be reached may be running tasks."""
        return any(link.open_batches and not link.told.is_normal for link in self._links.values())

    def close(self) -> None:
        for task in (self._clock, *(link.watching for link in self._links.values())):
            if task:
                task.cancel()
        self._links.clear()
