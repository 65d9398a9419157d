"""Pickles whose large buffers lie beside them (protocol 5), so that arrays can be used where they are mapped.

The layout is `_MARK`, the number of parts, the size of each, and then the parts: the pickle and its buffers. A pickle
with no such buffer stays a plain one.
"""

import mmap
import os
import pickle
import struct
import sys
import tempfile
import weakref
from functools import cache
from typing import Any

import xxhash

LARGE = 2**20
"""A buffer of so many bytes lies beside its pickle, and a result of so many stays on its worker."""
_MARK = b"buffers\0"
_ALIGNMENT = 64
_PIECE = 2**19
"""So many bytes are still in the processor's cache after they have been hashed."""
_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25

Bytes = bytes | memoryview


class LargeBuffers(list[memoryview]):
    """Collects the large buffers of one pickle. They are the object's own memory, and not copies."""

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`."""
        view = buffer.raw()
        if view.nbytes >= LARGE:
            self.append(view)
        return view.nbytes < LARGE

    def parts_with(self, pickled: bytes) -> list[Bytes]:
        """What is to be written, one after another."""
        if not self:
            return [pickled]
        contents: list[Bytes] = [pickled, *self]
        parts: list[Bytes] = [_MARK + struct.pack(f"<{len(contents) + 1}Q", len(contents), *map(len, contents))]
        end = len(parts[0])
        for content in contents:
            padding = bytes(-end % _ALIGNMENT)
            parts += [padding, content]
            end += len(padding) + len(content)
        return parts


def has_buffers(data: Bytes) -> bool:
    return data[: len(_MARK)] == _MARK


def loads(data: Bytes) -> Any:
    """The value takes its buffers from `data` if that is writable, so nothing else may use it then."""
    if not has_buffers(data):
        return pickle.loads(data)
    view = memoryview(data)
    (count,) = struct.unpack_from("<Q", view, len(_MARK))
    contents, end = [], len(_MARK) + 8 * (count + 1)
    for size in struct.unpack_from(f"<{count}Q", view, len(_MARK) + 8):
        start = end + -end % _ALIGNMENT
        end = start + size
        contents.append(view[start:end])
    return pickle.loads(contents[0], buffers=[bytearray(each) if view.readonly else each for each in contents[1:]])


def digest_of(data: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


def new_memory_file() -> int:
    """A descriptor of memory with no name. It is not limited by /dev/shm, and ends with its last user."""
    if hasattr(os, "memfd_create"):  # Pythons that were built for old systems lack it
        return os.memfd_create("teamster-value")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write(descriptor: int, parts: list[Bytes]) -> bytes:
    """Fill a new memory file. Returns the digest of its content."""
    size = sum(map(len, parts))
    if size >= 2 * _HUGE_PAGE and sys.platform == "linux":
        _ask_for_huge_pages(descriptor, size - size % _HUGE_PAGE)
    digest = xxhash.xxh3_128()
    with open(descriptor, "wb", closefd=False) as file:
        for part in (memoryview(each) for each in parts):
            for start in range(0, len(part), _PIECE):
                digest.update(part[start : start + _PIECE])
                file.write(part[start : start + _PIECE])
    return digest.digest()


def _ask_for_huge_pages(descriptor: int, size: int) -> None:
    """Small pages cost three times as much to fill, map and free. A kernel before 6.1 refuses, and gives those."""
    os.ftruncate(descriptor, size)
    for offset in range(0, size, _HUGE_PAGE):  # the kernel enlarges only pages that exist
        os.pwrite(descriptor, b"\0", offset)
    if address := _map(size, descriptor, mmap.MAP_SHARED):
        _libc().madvise(address, size, _MADV_COLLAPSE)
        _libc().munmap(address, size)


def memory_file_with(data: Bytes) -> int:
    descriptor = new_memory_file()
    try:
        write(descriptor, [data])
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def map_privately(descriptor: int) -> memoryview:
    """A file's content, copied only where it is written to. The descriptor may then be closed.

    Python's own `mmap` keeps a descriptor open, so a task could not have a thousand such arguments.
    """
    import ctypes

    size = os.fstat(descriptor).st_size
    address = _map(size, descriptor, mmap.MAP_PRIVATE)
    if address is None:
        raise MemoryError(f"cannot map a value of {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


def _map(size: int, descriptor: int, flags: int) -> int | None:
    """Huge pages are mapped whole only at an address that is a multiple of their size, so look for one."""
    libc, near = _libc(), None
    if size >= 2 * _HUGE_PAGE and (free := libc.mmap(None, size + _HUGE_PAGE, 0, flags, descriptor, 0)) != -1:
        libc.munmap(free, size + _HUGE_PAGE)
        near = free + -free % _HUGE_PAGE
    address: int = libc.mmap(near, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    return None if address == -1 else address


@cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
