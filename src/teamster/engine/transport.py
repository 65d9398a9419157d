"""How batches and messages reach a worker through Dask."""

import asyncio
import contextvars
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future

from teamster.dask_compat import messages
from teamster.dask_compat.base_scheduler import BaseScheduler
from teamster.worker.connection import run_batch


@dataclass(slots=True)
class OpenBatch:
    address: str
    id: int
    group: str
    payload: bytes
    future: "Future[Any] | None" = None
    """None while its worker is not connected."""


class DaskTransport:
    """Owns the Dask task of each batch that has not ended. Runs on the driver's event loop."""

    def __init__(self) -> None:
        self.batches: dict[str, OpenBatch] = {}
        """By Dask key."""
        self._removals: set[asyncio.Task[None]] = set()

    def attach(self, scheduler: BaseScheduler, client: Client) -> None:
        """Called once Dask has started, which is before any worker can know its address."""
        self._scheduler, self._client = scheduler, client

    def send(self, address: str, data: bytes) -> None:
        messages.send_to_worker(self._scheduler, address, data)

    def is_connected(self, address: str) -> bool:
        return address in self._scheduler.workers

    def disconnect(self, address: str) -> None:
        if self.is_connected(address):
            removal = asyncio.create_task(self._scheduler.forget_worker(address))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    def add_batch(self, key: str, address: str, batch: int, group: str, payload: bytes, submit: bool) -> None:
        self.batches[key] = OpenBatch(address, batch, group, payload)
        if submit:
            self._submit(key, self.batches[key])

    def remove_batch(self, key: str) -> OpenBatch | None:
        batch = self.batches.pop(key, None)
        if batch and batch.future:
            batch.future.release()
        return batch

    def withdraw_batches(self, address: str) -> None:
        """Dask would count each lost connection against the worker's tasks, and in the end fail them."""
        for batch in self.batches.values():
            if batch.address == address and batch.future:
                batch.future.release()
                batch.future = None

    def resend_batches(self, address: str) -> None:
        for key, batch in self.batches.items():
            if batch.address == address and batch.future is None:
                self._submit(key, batch)

    def _submit(self, key: str, batch: OpenBatch) -> None:
        # Dask could take a `str` for the key of another task.
        arguments = (batch.payload, batch.group.encode())
        # The context that was current in the user's thread may be inside `dask.annotate`.
        batch.future = contextvars.Context().run(
            self._client.submit, run_batch, *arguments, key=key, workers=[batch.address], priority=10**9
        )
