"""A large value as a worker holds it: bytes that are never unpickled there."""

import asyncio
import os
import pickle
import resource
import weakref
from typing import Any, ClassVar, SupportsIndex

from teamster.values import buffers

MAX_DESCRIPTORS = 256
"""Segments beyond so many, or beyond a quarter of the limit on open files, keep none and are copied for each task."""


class Segment:
    """Owns the memory of one value. That is shared memory, or the worker's own if Dask has brought or unspilled it.

    Dask counts it by its size, and sends and spills it by its pickle.
    """

    _alive: ClassVar["weakref.WeakValueDictionary[int, Segment]"] = weakref.WeakValueDictionary()
    _descriptors: ClassVar[set[int]] = set()

    def __init__(self, key: str, data: Any) -> None:
        self._descriptor: int | None = None
        self._data = memoryview(data).cast("B")
        """Empty while there is a descriptor, since a job's limit may be on address space."""
        self.key, self.size, self.is_shared = key, len(self._data), False
        self._alive[id(self)] = self

    @classmethod
    def in_memory(cls) -> list["Segment"]:
        """All of this process. Dask makes some in another thread, so the references are copied in one step."""
        return [segment for reference in cls._alive.valuerefs() if (segment := reference())]

    @classmethod
    def in_file(cls, key: str, descriptor: int) -> "Segment":
        segment = cls(key, b"")
        if not segment._keep(descriptor):
            segment._data = buffers.map_privately(descriptor)
        segment.size, segment.is_shared = os.fstat(descriptor).st_size, True
        return segment

    def view(self) -> memoryview:
        data = self._data  # first, since Dask may call this in another thread while `open` moves the value
        return (data if self._descriptor is None else buffers.map_privately(self._descriptor)).toreadonly()

    async def open(self) -> int:
        """A descriptor for a slot to map, which the caller is to close."""
        if self._descriptor is not None:
            return os.dup(self._descriptor)
        descriptor = await asyncio.to_thread(buffers.memory_file_with, self._data)
        if self._descriptor is None and self._keep(descriptor):
            self._data, self.is_shared = memoryview(b""), True
        return descriptor

    def _keep(self, descriptor: int) -> bool:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self._descriptors) >= (MAX_DESCRIPTORS if limit < 0 else min(MAX_DESCRIPTORS, limit // 4)):
            return False
        self._descriptor = os.dup(descriptor)
        self._descriptors.add(self._descriptor)
        return True

    def __del__(self) -> None:
        if self._descriptor is not None:
            self._descriptors.discard(self._descriptor)
            os.close(self._descriptor)

    def __sizeof__(self) -> int:
        return self.size

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Segment, (self.key, pickle.PickleBuffer(self.view()))
