"""What a task was seen to read. Like those in `records`, these are arrays to which fields may only be added."""

import os
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from msgspec import msgpack
from xxhash import xxh3_128_digest

from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.pickling import Project
from teamster.store.records import Record, TargetRead, TrackedFile, Value, encode
from teamster.store.value_files import Writer

UNKNOWN_DIGEST = b"?"
"""For a file that changed while it was in use. It equals no file's digest."""
FOLDER_SUFFIX = b"/"
_LARGEST_IN_THE_INDEX = 512
_LITTER = frozenset({b"__pycache__"})


class Listing(Record, frozen=True):
    """A folder that a task listed, and then read files from. Only names with the suffixes of those files count."""

    path: bytes
    suffixes: tuple[bytes, ...]
    digest: bytes


class Reads(Record, frozen=True):
    files: tuple[TrackedFile, ...] = ()
    """A file that the task tried to open and did not find has no digest."""
    listings: tuple[Listing, ...] = ()
    untracked: tuple[str, ...] = ()
    """The patterns that left out something which it read."""
    outputs: tuple[bytes, ...] = ()
    """Some of the files in other targets' folders that it read. They are no dependencies."""


decode_reads = msgpack.Decoder(Reads).decode


def keep_reads(encoded: bytes, writer: Writer | None) -> Value:
    """A long list goes where large values go, so that the index stays short."""
    digest = xxh3_128_digest(encoded)
    if writer is None or len(encoded) <= _LARGEST_IN_THE_INDEX:
        return Value(digest, encoded)
    return Value(digest, *writer.keep(encoded))


def store_of(read: TargetRead, project: Project) -> Store:
    path = project.root / os.fsdecode(read.store)
    return Store(Layout(path, path.parent))


def names_in_folder(folder: str) -> list[bytes]:
    """Folders end in a slash. Hidden names are left out, since editors and file systems add those."""
    try:
        with os.scandir(os.fsencode(folder)) as entries:
            shown = [entry for entry in entries if not entry.name.startswith(b".") and entry.name not in _LITTER]
            return [entry.name + FOLDER_SUFFIX if entry.is_dir() else entry.name for entry in shown]
    except OSError:
        return []


def suffix_of(name: bytes) -> bytes:
    return FOLDER_SUFFIX if name.endswith(FOLDER_SUFFIX) else os.path.splitext(name)[1]


def listing_digest(names: Iterable[bytes], suffixes: Collection[bytes]) -> bytes:
    return xxh3_128_digest(encode(sorted({name for name in names if suffix_of(name) in suffixes})))


def matching_pattern(path: bytes, patterns: Iterable[str]) -> str | None:
    """The first `untracked` pattern that matches a path, as the store knows it, or a folder above it."""
    for pattern in patterns:
        plain = os.fsencode(os.path.normpath(pattern))
        # `**/` may stand for no folder at all.
        for spelling in {plain, plain.replace(b"**/", b"")}:
            if path == spelling or fnmatchcase(path, spelling) or fnmatchcase(path, spelling + b"/*"):
                return pattern
    return None
