"""The files of history: one table each, replaced whole. Nothing here raises, since no result depends on them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, msgpack
from xxhash import xxh3_64_digest

from teamster.journal.folder import write_atomically

Row = TypeVar("Row")
_CHECKSUM_SIZE = 8


def read_table(path: Path, kind: type[dict[str, Row]]) -> dict[str, Row]:
    """Empty if the file is missing, closed to this user or damaged."""
    with suppress(OSError, DecodeError):
        content = path.read_bytes()
        if xxh3_64_digest(content[_CHECKSUM_SIZE:]) == content[:_CHECKSUM_SIZE]:
            return msgpack.decode(content[_CHECKSUM_SIZE:], type=kind)
    return {}


def write_table(path: Path, table: Mapping[str, object]) -> None:
    """Of two writers in the same moment, one's news is lost."""
    with suppress(OSError, UnicodeError):
        content = msgpack.encode(table)
        write_atomically(path, xxh3_64_digest(content) + content)
