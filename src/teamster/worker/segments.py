"""A large value as a worker holds it: bytes that are never unpickled there."""

import asyncio
import os
import pickle
import weakref
from typing import Any, ClassVar, SupportsIndex

from teamster.values import buffers

MOST_DESCRIPTORS = 256
"""Segments beyond so many keep no descriptor, and are copied for each task. A job may have only 1,024 open files."""


class Segment:
    """Owns the memory of one value. That is shared memory, or the worker's own if Dask has brought or unspilled it.

    Dask counts it by its size, and sends and spills it by its pickle.
    """

    _alive: ClassVar["weakref.WeakValueDictionary[int, Segment]"] = weakref.WeakValueDictionary()
    _descriptors: ClassVar[set[int]] = set()

    def __init__(self, key: str, data: Any, is_shared: bool = False) -> None:
        self.key, self.is_shared = key, is_shared
        self.view = memoryview(data).cast("B")
        self._descriptor: int | None = None
        self._alive[id(self)] = self

    @classmethod
    def in_memory(cls) -> list["Segment"]:
        """All of this process. Dask makes some in another thread, so the references are copied in one step."""
        return [segment for reference in cls._alive.valuerefs() if (segment := reference())]

    @classmethod
    def in_file(cls, key: str, descriptor: int) -> "Segment":
        """It takes over the descriptor."""
        try:
            segment = cls(key, buffers.map_privately(descriptor), is_shared=True)
            segment._keep(descriptor)
            return segment
        finally:
            os.close(descriptor)

    async def open(self) -> int:
        """A descriptor for a slot to map, which the caller is to close."""
        if self._descriptor is not None:
            return os.dup(self._descriptor)
        descriptor = await asyncio.to_thread(buffers.memory_file_with, self.view)
        if self._descriptor is None and self._keep(descriptor):
            self.view, self.is_shared = buffers.map_privately(descriptor), True
        return descriptor

    def _keep(self, descriptor: int) -> bool:
        if len(self._descriptors) >= MOST_DESCRIPTORS:
            return False
        self._descriptor = os.dup(descriptor)
        self._descriptors.add(self._descriptor)
        return True

    def __del__(self) -> None:
        if self._descriptor is not None:
            self._descriptors.discard(self._descriptor)
            os.close(self._descriptor)

    def __sizeof__(self) -> int:
        return len(self.view)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Segment, (self.key, pickle.PickleBuffer(self.view))
