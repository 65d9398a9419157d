"""Large results as Dask's data: it counts them, spills them, sends them between workers and shows them."""

import asyncio
import os
import tempfile
import time
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from distributed import Scheduler, Worker, WorkerPlugin
from distributed.spill import SpillBuffer
from distributed.utils_comm import gather_from_workers

from teamster.dask_compat.peer_check import try_to_connect

_PREFIX = "teamster-result-"
_HOLD, _RELEASE = "teamster-hold", "teamster-release"
_UNREADABLE = Exception
"""Dask raises errors of many kinds for a spilled file that is damaged."""
CLIENT = "teamster-results"
"""The name under which Dask's scheduler is told to keep them."""
CONNECT_TIMEOUT = 3.0
SILENT_FOR = 600.0
"""A host that has dropped an attempt to connect is not tried again for so long."""
TRANSFER_TIMEOUT, SLOWEST_RATE = 30.0, 5e6
"""A transfer is given up after so many seconds, and one more for so many bytes: its holder may have been stopped."""


def is_held_value(key: object) -> bool:
    return isinstance(key, str) and key.startswith(_PREFIX)


def track_held_values(scheduler: Scheduler) -> None:
    """Let workers tell Dask's scheduler what they hold. It would have them delete data that it does not know."""

    def hold(worker: str, key: str, size: int) -> None:
        if worker in scheduler.workers:  # a subclass would take this for a user's data
            Scheduler.update_data(scheduler, who_has={key: [worker]}, nbytes={key: size}, client=CLIENT)

    def release(worker: str, key: str) -> None:
        if CLIENT in scheduler.clients:
            scheduler.client_releases_keys(keys=[key], client=CLIENT, stimulus_id=_RELEASE)

    scheduler.stream_handlers.update({_HOLD: hold, _RELEASE: release})


class ValueStore(WorkerPlugin):
    """Owns the keys of one worker's values, and keeps the values in Dask's worker. On the supervisor's event loop.

    A Dask worker ends with its connection, so between two connections the values wait in a buffer of the same kind.
    """

    name = "teamster-results"

    def __init__(self, memory_limit: int | None) -> None:
        self.sizes: dict[str, int] = {}
        """By key."""
        self._memory_limit = memory_limit
        self._worker: Worker | None = None
        self._waiting: MutableMapping[Any, Any] | None = None
        self._parent_folder: str | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._reached: set[str] = set()
        self._silent_until: dict[str | None, float] = {}

    def attach(self, worker: Worker) -> None:
        """Called when the worker has connected."""
        waiting, self._worker = self._waiting or {}, worker
        self._parent_folder = os.path.dirname(worker.local_directory)
        for key, size in list(self.sizes.items()):
            with suppress(_UNREADABLE):
                self.put(key, _take(waiting, _PREFIX + key), size)
        self._stop_waiting()

    def teardown(self, worker: Worker) -> None:
        if worker is self._worker:
            self._worker = None
            for key in self.sizes:
                with suppress(_UNREADABLE):
                    self._data[_PREFIX + key] = _take(worker.data, _PREFIX + key)

    @property
    def _data(self) -> MutableMapping[Any, Any]:
        if self._worker:
            return self._worker.data
        if self._waiting is None:
            self._folder = tempfile.TemporaryDirectory(prefix="teamster-", dir=self._parent_folder)
            self._waiting = SpillBuffer(self._folder.name, self._memory_limit // 2) if self._memory_limit else {}
        return self._waiting

    def _stop_waiting(self) -> None:
        if self._folder:
            self._folder.cleanup()
        self._waiting = self._folder = None

    def has(self, key: str) -> bool:
        return key in self.sizes and _PREFIX + key in self._data

    def get(self, key: str) -> Any:
        """None if it is not here, or cannot be read back from the disk."""
        with suppress(_UNREADABLE):
            return self._data[_PREFIX + key] if key in self.sizes else None
        return None

    def put(self, key: str, value: object, size: int) -> None:
        self.sizes[key] = size
        if self._worker:
            self._worker.batched_send({"op": _HOLD, "key": _PREFIX + key, "size": size})
            self._worker.update_data({_PREFIX + key: value})
        else:
            self._data[_PREFIX + key] = value

    def release(self, key: str) -> None:
        """Dask then deletes it on every worker."""
        if self.sizes.pop(key, None) is None:
            return
        if self._worker:
            self._worker.batched_send({"op": _RELEASE, "key": _PREFIX + key})
        else:
            with suppress(KeyError):
                del self._data[_PREFIX + key]

    def clear(self) -> None:
        """The worker leaves, or its driver has. Other workers keep their copies."""
        self.sizes.clear()
        self._stop_waiting()

    def spill_one(self) -> bool:
        """Have Dask write what was used longest ago to the disk. False if it cannot."""
        data: Any = self._data
        return bool(getattr(data, "fast", None)) and data.evict() != -1

    async def copy_from(self, holders: list[str], key: str, size: int) -> bool:
        """False if none of these workers can be reached and has it."""
        for holder in holders:
            if await self._can_reach(holder) and (worker := self._worker):
                transfer = gather_from_workers({_PREFIX + key: [holder]}, worker.rpc, who=worker.address)
                with suppress(TimeoutError):
                    if found := (await asyncio.wait_for(transfer, TRANSFER_TIMEOUT + size / SLOWEST_RATE))[0]:
                        self.put(key, found[_PREFIX + key], size)
                        return True
                self._reached.discard(holder)
        return False

    async def _can_reach(self, address: str) -> bool:
        """Dask itself would try for minutes."""
        host, began = urlsplit(address).hostname, time.monotonic()
        if address not in self._reached and began >= self._silent_until.get(host, 0.0):
            if await try_to_connect(address, CONNECT_TIMEOUT) is None:
                self._reached.add(address)
            elif time.monotonic() - began >= CONNECT_TIMEOUT:
                self._silent_until[host] = began + SILENT_FOR
        return address in self._reached


def _take(data: MutableMapping[Any, Any], key: str) -> Any:
    """Dask's buffer has no `pop`."""
    value = data[key]
    del data[key]
    return value
