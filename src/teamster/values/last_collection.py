"""Spares a process Python's last garbage collections, which take a fifth of a second once Dask is imported.

All that they do for a program is to finalize what is left, such as a file that was never closed. So they are skipped
only if no object is left that could need that. Exit handlers, of Python and of C, run in any case.
"""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from itertools import compress, filterfalse
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType

from teamster.values.project import file_of

_WITH_IDLE_FINALIZERS = frozenset(
    {"teamster", "dask", "distributed", "locket", "tornado", "asyncio", "_asyncio", "_socket", "concurrent"}
)
"""The `__del__` methods of these packages warn, or free what the system frees anyway."""
_HOLDING_ONLY_MEMORY = (sys.stdlib_module_names - {"sqlite3", "_sqlite3", "_dbm", "_gdbm"}) | {
    *("cryptography", "_cffi_backend", "markupsafe", "msgpack", "msgspec", "psutil", "pydantic_core"),
    *("tornado", "xxhash", "yaml"),
    *("numpy", "pandas", "scipy", "sklearn", "Token"),  # the last is how `contextvars` names one of its own
}
"""A compiled class of any other package may flush or close something as it is freed, without having a `__del__`."""
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.BufferedRWPair, io.TextIOWrapper)
_IMMUTABLE_TYPE = 1 << 8
_libraries: list[ModuleType] = []


def skip_if_needless() -> None:
    """Arrange for that. It may be called more than once."""
    atexit.unregister(_watch_collections)
    atexit.register(_watch_collections)


def _watch_collections() -> None:
    gc.callbacks.append(_before_collection)


def _before_collection(phase: str, details: object) -> None:
    """The first collection of a finalizing interpreter comes after all exit handlers, and no other thread runs."""
    if phase != "start" or not sys.is_finalizing():
        return
    gc.callbacks[gc.callbacks.index(_before_collection)] = lambda phase, details: None  # Python is going through them
    is_needed = True
    with suppress(Exception):  # a class may be odd in any way
        is_needed = any(map(_may_need_finalizing, _suspects()))
    if is_needed:
        gc.unfreeze()  # a frozen module could keep that object alive
    else:
        _keep_libraries()
        gc.freeze()


def _keep_libraries() -> None:
    """Python takes apart each module that it finds in `sys.modules`, which makes a forked process copy its memory."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith("_") and not file_of(module):
            _libraries.append(sys.modules.pop(name))


def _suspects() -> Iterator[object]:
    """The objects whose class does not rule out a finalizer. There are very many to look at, so C does the loops."""
    objects, untracked_too = gc.get_objects(), any(map(_is_unknown_extension, list(sys.modules.values())))
    while objects:
        kinds = {kind for kind in set(map(type, objects)) if not all(map(_is_plain, kind.__mro__))}
        if kinds:
            yield from compress(objects, map(kinds.__contains__, map(type, objects)))
        objects = list(filterfalse(gc.is_tracked, gc.get_referents(*objects))) if untracked_too else []


def _is_unknown_extension(module: object) -> bool:
    """Only a compiled class can have instances that the collector does not list."""
    members = vars(module) if type(module) is ModuleType else {}
    is_compiled = isinstance(members.get("__loader__"), ExtensionFileLoader) or members.get("__name__") == "_sqlite3"
    return is_compiled and str(members.get("__name__")).partition(".")[0] not in _HOLDING_ONLY_MEMORY


def _is_plain(kind: type) -> bool:
    package, members = str(kind.__module__).partition(".")[0], vars(kind)
    if "__del__" in members:
        return package in _WITH_IDLE_FINALIZERS
    if package in _HOLDING_ONLY_MEMORY or "_cython_" in package:
        return True
    is_compiled = kind.__flags__ & _IMMUTABLE_TYPE or getattr(members.get("__new__"), "__self__", None) is kind
    return not is_compiled


def _may_need_finalizing(suspect: object) -> bool:
    if type(suspect) is GeneratorType:
        frame = suspect.gi_frame
    elif type(suspect) is CoroutineType:
        frame = suspect.cr_frame
    elif type(suspect) is AsyncGeneratorType:
        frame = suspect.ag_frame
    else:
        return not _is_idle_file(suspect)
    return frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] not in _WITH_IDLE_FINALIZERS


def _is_idle_file(suspect: object) -> bool:
    """Closed, or a layer of a standard stream, which Python flushes by itself."""
    if type(suspect) not in _FILES and (type(suspect).__module__, type(suspect).__name__) != ("socket", "SocketIO"):
        return False
    for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        if any(suspect is layer for layer in (stream, buffer, getattr(buffer, "raw", None))):
            return sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
    try:
        return bool(suspect.closed)  # type: ignore[attr-defined]
    except ValueError:  # detached
        return True
