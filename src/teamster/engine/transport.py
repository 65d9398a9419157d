"""How batches and messages reach a worker through Dask.

A Dask task costs more than a quick batch does. Calls that wait for each other cannot share a batch, so quick batches
that follow each other on a worker share a Dask task instead.
"""

import asyncio
import time
from dataclasses import dataclass, field

from teamster.dask_compat import messages
from teamster.dask_compat.base_scheduler import BaseScheduler
from teamster.dask_compat.submitters import Submitter
from teamster.worker.connection import run_batch

QUICK = 0.02
"""The next batch of a function or target is expected to be quick if its last one was over within so many seconds."""
SHARED_FOR = 0.1
"""How long a Dask task takes further batches. One that still runs then gets a task of its own, under its own name."""
_MAX_QUICK_GROUPS = 1000
_QUICK_CHAIN = 2
"""Each target of a chain has one batch. After so many quick ones in a row, the next is expected to be quick too."""


@dataclass(slots=True)
class OpenBatch:
    key: str
    address: str
    id: int
    group: str
    payload: bytes
    task: str | None = None
    """The key of the Dask task that runs it. None while its worker is not connected."""
    began: float = field(default_factory=time.monotonic)


class DaskTransport:
    """Owns the Dask task of each batch that has not ended. Runs on the driver's event loop."""

    def __init__(self) -> None:
        self.batches: dict[str, OpenBatch] = {}
        """By their own keys."""
        self._shared: dict[str, dict[str, OpenBatch | None]] = {}
        """For each worker, the keys of the tasks that take further batches, and the batch that each runs now."""
        self._quick_groups: set[str] = set()
        self._quick_in_a_row = 0
        """Counts the latest batches that were the first quick ones of their groups."""
        self._removals: set[asyncio.Task[None]] = set()

    def attach(self, scheduler: BaseScheduler, submitter: Submitter) -> None:
        """Called once Dask has started, which is before any worker can know its address."""
        self._scheduler, self._submitter = scheduler, submitter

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
        self.batches[key] = added = OpenBatch(key, address, batch, group, payload)
        if not submit:
            return
        idle = [task for task, running in self._shared.get(address, {}).items() if running is None]
        if group not in self._quick_groups and self._quick_in_a_row < _QUICK_CHAIN:
            for task in idle:  # each holds one of the worker's threads
                self._stop_sharing(address, task)
            self._submit(added)
        elif idle:
            added.task, self._shared[address][idle[0]] = idle[0], added
            messages.send_to_task(self._scheduler, address, idle[0], (payload, group.encode()))
        else:
            self._shared.setdefault(address, {})[key] = added
            self._submit(added, is_shared=True)
            asyncio.get_running_loop().call_later(SHARED_FOR, self._stop_sharing, address, key)

    def remove_batch(self, key: str) -> OpenBatch | None:
        batch = self.batches.pop(key, None)
        if batch and batch.task:
            self._note_duration(batch)
            if batch.task in self._shared.get(batch.address, ()):
                self._shared[batch.address][batch.task] = None
            else:
                self._submitter.release(batch.task)
        return batch

    def _note_duration(self, batch: OpenBatch) -> None:
        if time.monotonic() - batch.began > QUICK:
            self._quick_groups.discard(batch.group)
            self._quick_in_a_row = 0
            return
        self._quick_in_a_row = 0 if batch.group in self._quick_groups else self._quick_in_a_row + 1
        if len(self._quick_groups) >= _MAX_QUICK_GROUPS:
            self._quick_groups.clear()
        self._quick_groups.add(batch.group)

    def _stop_sharing(self, address: str, task: str) -> None:
        if task not in self._shared.get(address, ()):
            return
        running = self._shared[address].pop(task)
        messages.send_to_task(self._scheduler, address, task, None)
        if running and running.key == task:
            return
        self._submitter.release(task)
        if running:  # the worker knows it by its id, and does not run it twice
            self._submit(running)

    def batch_of_failed_task(self, task: str) -> OpenBatch | None:
        """The batch that the task ran, if any. The task is given no other."""
        for shared in self._shared.values():
            if task in shared:
                if (running := shared.pop(task)) is None:
                    self._submitter.release(task)
                return running
        return self.batches.get(task)

    def withdraw_batches(self, address: str) -> None:
        """Dask would count each lost connection against the worker's tasks, and in the end fail them."""
        tasks = set(self._shared.pop(address, ()))
        for batch in self.batches.values():
            if batch.address == address and batch.task:
                tasks.add(batch.task)
                batch.task = None
        for task in tasks:
            self._submitter.withdraw(task)

    def resend_batches(self, address: str) -> None:
        for batch in self.batches.values():
            if batch.address == address and batch.task is None:
                self._submit(batch)

    def withdraw_all(self) -> None:
        for address in {*self._shared, *(batch.address for batch in self.batches.values())}:
            self.withdraw_batches(address)

    def _submit(self, batch: OpenBatch, is_shared: bool = False) -> None:
        batch.task = batch.key
        # Dask could take a `str` for the key of another task.
        arguments = (batch.payload, batch.group.encode(), batch.key.encode() if is_shared else b"")
        self._submitter.submit(batch.key, batch.address, run_batch, *arguments)
