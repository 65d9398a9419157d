"""What a task was seen to read. Like those in `records`, these are arrays to which fields may only be added."""

import bisect
import os
import re
from collections.abc import Iterable, Iterator, Sequence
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
WILDCARD = re.compile(rb"[*?[]")
_LITTER = frozenset({b"__pycache__"})


class Listing(Record, frozen=True):
    """The names in a folder that mattered to a task."""

    path: bytes
    suffixes: tuple[bytes, ...]
    """Those of the files that it read after it had listed the whole folder."""
    digest: bytes
    patterns: tuple[bytes, ...] = ()
    """What it searched the folder for. One that ends in a slash matches only folders."""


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
    """Sorted. Folders end in a slash. Hidden names are left out, since editors and file systems add those."""
    try:
        with os.scandir(os.fsencode(folder)) as entries:
            shown = [entry for entry in entries if not entry.name.startswith(b".") and entry.name not in _LITTER]
            return sorted([entry.name + FOLDER_SUFFIX if entry.is_dir() else entry.name for entry in shown])
    except OSError:
        return []


def suffix_of(name: bytes) -> bytes:
    return FOLDER_SUFFIX if name.endswith(FOLDER_SUFFIX) else os.path.splitext(name)[1]


def names_matching(names: Sequence[bytes], pattern: bytes) -> Iterator[bytes]:
    """The names are sorted, so that each of many branches can look for its own few in a large folder."""
    prefix = WILDCARD.split(pattern)[0]
    for position in range(bisect.bisect_left(names, prefix), len(names)):
        name = names[position]
        if not name.startswith(prefix):
            return
        if fnmatchcase(name if pattern.endswith(FOLDER_SUFFIX) else name.rstrip(FOLDER_SUFFIX), pattern):
            yield name


def listing_digest(names: Sequence[bytes], suffixes: Sequence[bytes], patterns: Sequence[bytes]) -> bytes:
    """Of those among the sorted names that have one of the suffixes, or match one of the patterns."""
    counted = {name for pattern in patterns for name in names_matching(names, pattern)}
    if suffixes:
        counted.update(name for name in names if suffix_of(name) in suffixes)
    return xxh3_128_digest(encode(sorted(counted)))


def matching_pattern(path: bytes, patterns: Iterable[str]) -> str | None:
    """The first `untracked` pattern that matches a path, as the store knows it, or a folder above it."""
    for pattern in patterns:
        plain = os.fsencode(os.path.normpath(pattern))
        # `**/` may stand for no folder at all.
        for spelling in {plain, plain.replace(b"**/", b"")}:
            if path == spelling or fnmatchcase(path, spelling) or fnmatchcase(path, spelling + b"/*"):
                return pattern
    return None
