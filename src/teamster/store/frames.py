"""Checksummed frames in an append-only file. Whatever lies between them, values or torn frames, is passed over."""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO

from xxhash import xxh3_64_intdigest

_MARK = b"\xf7Tm\x1eRec\x9d"
_HEADER = struct.Struct("<8sQQ")
_SEARCH_BLOCK = 2**16


def append_frame(file: IO[bytes], body: bytes) -> None:
    append_frames(file, [body])


def append_frames(file: IO[bytes], bodies: Iterable[bytes]) -> None:
    position = file.tell()  # a system call
    for body in bodies:
        # The checksum covers the position, so a frame that is merely quoted in a value does not pass for one.
        position += file.write(_HEADER.pack(_MARK, len(body), xxh3_64_intdigest(body, position)) + body)


def read_frames(file: IO[bytes], position: int = 0) -> Iterator[tuple[bytes, int]]:
    """Each whole frame's body, and where the frame ends."""
    size = os.fstat(file.fileno()).st_size
    while position + _HEADER.size <= size:
        file.seek(position)
        mark, length, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        end = position + _HEADER.size + length
        if mark == _MARK and end <= size and xxh3_64_intdigest(body := file.read(length), position) == checksum:
            yield body, end
            position = end
        else:
            position = _next_mark(file, position + 1, size)


def _next_mark(file: IO[bytes], position: int, size: int) -> int:
    for start in range(position, size, _SEARCH_BLOCK):
        file.seek(start)
        if (found := file.read(_SEARCH_BLOCK + len(_MARK)).find(_MARK)) >= 0:
            return start + found
    return size
