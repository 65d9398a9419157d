"""The large results that a worker holds: taking them from slots, lending them to slots, and passing them on."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from teamster.protocol.held_values import (
    Holding,
    Input,
    Lacking,
    ValueNews,
    ValueRequest,
    ValueSent,
    WantsMemory,
    WantsValue,
    WroteValue,
)
from teamster.values import buffers
from teamster.worker.segments import Segment

if TYPE_CHECKING:
    from teamster.dask_compat.value_store import ValueStore

SENT_AHEAD = 2**26
"""No further value is sent to the driver while it has yet to confirm so many bytes."""


class HeldValues:
    """Owns a worker's transfers of large results. The results themselves are Dask's. On the supervisor's event loop."""

    def __init__(
        self,
        store: "ValueStore",
        most: int,
        send: Callable[[ValueNews, memoryview | None], None],
        unconfirmed: Callable[[], int],
    ) -> None:
        """While `most` bytes are in memory, because they cannot be spilled, further results go to the driver."""
        self.store, self._most = store, most
        self._send, self._unconfirmed = send, unconfirmed
        self._copying: dict[str, asyncio.Task[bool]] = {}
        self._sending = asyncio.Lock()

    async def obtain(self, inputs: Iterable[Input]) -> bool:
        """Get those that are not here from other workers. False if any cannot be had, of which the driver is told."""
        have_all = True
        for each in inputs:
            if not (each.is_from_driver or self.store.has(each.key)):
                if each.key not in self._copying:
                    self._copying[each.key] = asyncio.create_task(self._copy(each))
                have_all &= await asyncio.shield(self._copying[each.key])
        return have_all

    async def _copy(self, wanted: Input) -> bool:
        try:
            has_come = await self.store.copy_from(wanted.holders, wanted.key, wanted.size)
        finally:
            del self._copying[wanted.key]
        self._send(Holding(wanted.key) if has_come else Lacking(wanted.key), None)
        return has_come

    async def send_to_driver(self, key: str) -> None:
        async with self._sending:  # or all that is spilled would be read back at once
            while self._unconfirmed() > SENT_AHEAD:
                await asyncio.sleep(0.01)
            segment, view = self.store.get(key), None
            with suppress(MemoryError):
                view = segment and segment.view()
            self._send(ValueSent(key), view)

    @property
    def has_room(self) -> bool:
        return self.bytes_in_memory(lent=()) < self._most

    def report_loss(self, key: str) -> None:
        self._send(ValueSent(key), None)

    def bytes_in_memory(self, lent: Collection[str], shared_only: bool = False) -> int:
        """Without those that running tasks have mapped. Shared memory is no part of the worker's own size."""
        segments = (each for each in Segment.in_memory() if each.key not in lent)
        return sum(each.size for each in segments if each.is_shared or not shared_only)

    async def spill(self, amount: float, lent: Collection[str]) -> int:
        """Free about so many bytes, as far as can be done. Returns how many were freed."""
        before = now = self.bytes_in_memory(lent)
        while now and before - now < amount and self.store.spill_one():
            await asyncio.sleep(0)
            now = self.bytes_in_memory(lent)
        return before - now


class SlotExchange:
    """Answers the requests of one batch. Owns the memory that its slot is writing to."""

    def __init__(self, values: HeldValues) -> None:
        self._values = values
        self.lent: dict[str, int] = {}
        """The sizes of the inputs that the slot has been given, by key."""
        self.results: dict[str, int] = {}
        """The positions of the calls whose results the worker has taken, by key."""
        self._unfinished: int | None = None

    async def answer(self, request: ValueRequest) -> int | None:
        """The descriptor to send, if any, which the caller is to close."""
        match request:
            case WantsValue():
                return await self._lend(request.key)
            case WantsMemory() if self._values.has_room:
                self._close_unfinished()
                with suppress(OSError):  # the result then goes to the driver
                    self._unfinished = buffers.new_memory_file()
                    return os.dup(self._unfinished)
            case WroteValue() if self._unfinished is not None:
                with suppress(OSError, MemoryError):
                    segment = Segment.in_file(request.key, self._unfinished)
                    self._values.store.put(request.key, segment, segment.size)
                    self.results[request.key] = request.position
                    descriptor, self._unfinished = self._unfinished, None
                    return descriptor
        return None

    async def _lend(self, key: str) -> int | None:
        segment: Segment | None = self._values.store.get(key)
        if segment:
            self.lent[key] = segment.size
            with suppress(OSError, MemoryError):
                return await segment.open()
        self._values.report_loss(key)
        return None

    def close(self, calls_finished: int) -> None:
        """The driver will never hear of the result of a call that died a moment after leaving it."""
        self._close_unfinished()
        self.lent.clear()
        for key, position in self.results.items():
            if position >= calls_finished:
                self._values.store.release(key)

    def _close_unfinished(self) -> None:
        if self._unfinished is not None:
            os.close(self._unfinished)
            self._unfinished = None
