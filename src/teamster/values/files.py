"""Files and directories that count by their content."""

from __future__ import annotations

import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from teamster.model.errors import TeamsterError
from teamster.values.mounts import fresh_stat

# Tools leave these in directories without anyone changing the data.
_IGNORED_NAMES = frozenset({".teamster", "__pycache__", ".ipynb_checkpoints", ".DS_Store"})
_FINE_TICK_NS = 20_000_000  # file times follow the kernel's clock tick, 10 ms at most
_COARSE_TICK_NS = 2_000_000_000  # Lustre keeps whole seconds, FAT every other one
_QUICK_TO_READ = 4 * 2**20
_BLOCK = 2**20


_on_path_use: Callable[[], None] | None = None


@contextmanager
def watching_paths(callback: Callable[[], None]) -> Iterator[None]:
    """Call back whenever a `File` is made or gives its path away. Code that does neither only passes files along."""
    global _on_path_use
    before, _on_path_use = _on_path_use, callback
    try:
        yield
    finally:
        _on_path_use = before


@functools.total_ordering
class File(os.PathLike[str]):
    """A file or directory that a pipeline tracks by content, wherever it is among arguments or results.

    Among a target's arguments it is an input, and a change to it makes the target outdated. In a result it is an
    output, which is built again if it is deleted or altered. It works wherever a path does.

    Args:
        path: Where it is. A relative path starts from the project's folder.
        temporary: For an output: it may be deleted, and is then built again only when outdated work needs it.

    Example:
        def sort_lines(table):
            path = tm.context().output / "sorted.txt"
            path.write_text("".join(sorted(table.open())))
            return tm.File(path)

        pipeline.add("sorted", sort_lines, tm.File("table.txt"))
    """

    # STORED SPELLING: pickles name this class and its module.

    __slots__ = ("_given", "_temporary")

    def __init__(self, path: str | os.PathLike[str], temporary: bool = False) -> None:
        given = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not isinstance(given, str) or not given or "\0" in given:
            raise TeamsterError(f"tm.File needs the path of one file or directory, as text or a Path, not {path!r}.")
        self._given = str(given)
        self._temporary = bool(temporary)
        self._used_path()

    def _used_path(self) -> str:
        if _on_path_use is not None:
            _on_path_use()
        return self._given

    @property
    def path(self) -> Path:
        """Its path, as it was given."""
        return Path(self._used_path())

    @property
    def temporary(self) -> bool:
        """Whether it may be deleted once it has been used."""
        return self._temporary

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.path.name

    @property
    def stem(self) -> str:
        """The name without its suffix."""
        return self.path.stem

    @property
    def suffix(self) -> str:
        """The name's last extension, with the dot."""
        return self.path.suffix

    @property
    def parent(self) -> Path:
        """The folder that it is in."""
        return self.path.parent

    def with_suffix(self, suffix: str) -> Path:
        """A plain path with another suffix, which is not tracked."""
        return self.path.with_suffix(suffix)

    def with_name(self, name: str) -> Path:
        """A plain path in the same folder, which is not tracked."""
        return self.path.with_name(name)

    def exists(self) -> bool:
        """Whether it is there."""
        return self.path.exists()

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Open it, as `open` does."""
        return self.path.open(mode, buffering, encoding, errors, newline)

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        """Its content, as text."""
        return self.path.read_text(encoding, errors)

    def read_bytes(self) -> bytes:
        """Its content."""
        return self.path.read_bytes()

    def write_text(self, text: str, encoding: str | None = None) -> int:
        """Replace its content, and return the number of characters written."""
        return self.path.write_text(text, encoding)

    def write_bytes(self, data: bytes) -> int:
        """Replace its content, and return the number of bytes written."""
        return self.path.write_bytes(data)

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name

    def __fspath__(self) -> str:
        return self._used_path()

    def __str__(self) -> str:
        return self._used_path()

    def __format__(self, specification: str) -> str:
        return format(self._used_path(), specification)

    def __repr__(self) -> str:
        return f"File({self._used_path()!r}{', temporary=True' if self._temporary else ''})"

    def __reduce__(self) -> tuple[type[File], tuple[str, bool]]:
        return type(self), (self._used_path(), self._temporary)

    def _parts(self) -> tuple[bool, list[str]]:
        return self._given.startswith("/"), [part for part in self._given.split("/") if part not in ("", ".")]

    def __eq__(self, other: object) -> bool:
        return self._parts() == other._parts() if isinstance(other, File) else NotImplemented

    def __lt__(self, other: File) -> bool:
        return self._parts() < other._parts() if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._parts()[1]))


class Stamp(NamedTuple):
    """Equal stamps mean equal content. Unequal ones mean only that the content must be read again."""

    size: int
    marks: bytes


def stamp(path: str | os.PathLike[str]) -> Stamp | None:
    """Summarise a file or a tree from its metadata; None if it is missing. Take the stamp before the digest.

    The change time and the inode give away an edit that restores the size and the modification time. An edit in the
    clock tick of the last one would leave them all alone, so the stamp of a file that fresh includes its content or,
    if it is large, waits for the tick to pass.
    """
    try:
        entries = list(_entries(os.fspath(path)))
        marks = xxhash.xxh3_128()
        size = 0
        fresh = []
        for name, place, status in entries:
            marks.update(os.fsencode(name) + b"\0")
            if stat.S_ISREG(status.st_mode):
                size += status.st_size
                marks.update(b"%d %d %d %d\0" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
                if (left := _rest_of_tick(status)) > 0:
                    fresh.append((place, status.st_size, left))
            else:
                marks.update(_content(place, status))
        if sum(size for _, size, _ in fresh) > _QUICK_TO_READ:
            time.sleep(max(left for _, _, left in fresh) / 1e9)
        else:
            for place, _, _ in fresh:
                marks.update(_read_through(place))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(size, marks.digest())


def digest_file(path: str | os.PathLike[str]) -> bytes:
    """Hash a file's bytes, or the relative names and the bytes of everything in a directory."""
    tree = xxhash.xxh3_128(seed=1)  # so that no file's bytes stand for a directory
    for name, place, status in _entries(os.fspath(path)):
        if not name and stat.S_ISREG(status.st_mode):
            return _read_through(place)
        tree.update(os.fsencode(name) + b"\0" + _content(place, status))
    return tree.digest()


def _rest_of_tick(status: os.stat_result) -> int:
    tick = _FINE_TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    return min(tick, status.st_ctime_ns + tick - time.time_ns())


def _entries(top: str) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each relative name with its path and status, in a fixed order, through symbolic links."""
    waiting: list[tuple[str, str, os.stat_result, tuple[tuple[int, int], ...]]] = [("", top, fresh_stat(top), ())]
    while waiting:
        name, place, status, above = waiting.pop()
        yield name, place, status
        identity = (status.st_dev, status.st_ino)
        if not stat.S_ISDIR(status.st_mode) or identity in above:
            continue
        for child in sorted(os.listdir(place), key=os.fsencode, reverse=True):
            if child in _IGNORED_NAMES or child.startswith(".nfs0"):
                continue
            below = os.path.join(place, child)
            try:
                found = fresh_stat(below)
            except OSError:
                if not os.path.lexists(below):  # deleted since the listing
                    continue
                found = os.lstat(below)
            waiting.append((f"{name}/{child}", below, found, (*above, identity)))


def _content(place: str, status: os.stat_result) -> bytes:
    if stat.S_ISREG(status.st_mode):
        return b"f" + _read_through(place)
    if stat.S_ISLNK(status.st_mode):  # it leads nowhere
        return b"l" + os.fsencode(os.readlink(place)) + b"\0"
    return b"d" if stat.S_ISDIR(status.st_mode) else b"s"  # reading a pipe or a device might never end


def _read_through(place: str) -> bytes:
    digest = xxhash.xxh3_128()
    with open(place, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.digest()
