"""Finding paths that a value holds as text. Unlike a `tm.File`, nothing else tells that it depends on them."""

import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

from teamster.store.pickling import Project
from teamster.values.files import File

_WITHOUT_TEXT = frozenset({int, float, bool, type(None)})
_FOLDER_NAME = re.compile(rb"[0-9a-f]{32}(?:\.[0-9a-f]{12})?")
_LONGEST_MATCH = 200
_BLOCK = 2**20


def root_named_in(value: object, project: Project) -> bytes:
    """The absolute path of the project's folder if the value spells it out, and otherwise nothing."""
    if type(value) in _WITHOUT_TEXT:
        return b""
    patterns = _spellings_of(project.root)
    found: list[bytes] = []

    def search(chunk: Any) -> None:
        found.extend(root for root, pattern in patterns if not found and pattern.search(chunk))

    if type(value) is str:
        search(value.encode(errors="surrogatepass"))
    else:
        scan(value, search, with_paths=False)
    return found[0] if found else b""


@lru_cache(maxsize=16)
def _spellings_of(root: Path) -> list[tuple[bytes, re.Pattern[bytes]]]:
    patterns = []
    for folder in sorted({os.path.abspath(root), os.path.realpath(root)} - {"/"}):
        patterns.append((folder.encode(), re.compile(re.escape(folder.encode()))))
        patterns.append((folder.encode(), re.compile(re.escape(folder.encode("utf-32-le")))))  # NumPy's text
    return patterns


class FolderNames:
    """Collects whatever looks like the name of a branch's folder. A false match only keeps a folder for longer."""

    def __init__(self) -> None:
        self.found: set[str] = set()

    def in_path(self, path: str | bytes) -> None:
        self.found.update(name.decode() for name in _FOLDER_NAME.findall(os.fsencode(path)))

    def in_stream(self, read: Callable[[int], bytes]) -> None:
        """A pickled `Path` is stored part by part, so all that follows the word `work` is searched."""
        tail, armed = b"", False
        while block := read(_BLOCK):
            block = tail + block
            if b"w\0\0\0o\0\0\0r\0\0\0k" in block:  # NumPy's text
                self.in_path(block.replace(b"\0", b""))
            armed = armed or b"work" in block
            if armed:
                self.in_path(block)
            tail = block[-_LONGEST_MATCH:]

    def in_value(self, value: object) -> None:
        scan(value, lambda chunk: self.in_path(bytes(chunk)), with_paths=True)


def scan(value: object, on_bytes: Callable[[Any], None], with_paths: bool) -> None:
    """Pass the value's data to `on_bytes`, as pickle writes it. Code is left out, since it names its source file."""
    with suppress(Exception):  # a value with a format of its own need not be picklable
        _DataPickler(on_bytes, with_paths).dump(value)


class _Sink:
    def __init__(self, on_bytes: Callable[[Any], None]) -> None:
        self.write = on_bytes


class _DataPickler(pickle.Pickler):
    def __init__(self, on_bytes: Callable[[Any], None], with_paths: bool) -> None:
        super().__init__(_Sink(on_bytes), 5, buffer_callback=lambda buffer: on_bytes(buffer.raw()))
        self._with_paths = with_paths

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, type | FunctionType):
            return tuple, ()
        if isinstance(value, File | Path):
            return tuple, ([str(value)] if self._with_paths else [],)
        return NotImplemented
