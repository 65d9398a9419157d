"""Spares a process Python's last garbage collections, which take a fifth of a second once Dask is imported.

All that they do for a program is to finalize what is left, such as a file that was never closed. So they are skipped
only if no object is left that could need that. Exit handlers, of Python and of C, run in any case.
"""

import atexit
import gc
import io
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from itertools import compress
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType

_WITH_IDLE_FINALIZERS = frozenset(
    {"teamster", "dask", "distributed", "locket", "tornado", "asyncio", "_asyncio", "_socket", "concurrent"}
)
"""The `__del__` methods of these packages warn, or free what the system frees anyway."""
_DATABASES = frozenset({"_sqlite3", "_dbm", "_gdbm"})
_HOLDING_ONLY_MEMORY = sys.stdlib_module_names | {
    *("cryptography", "_cffi_backend", "markupsafe", "msgpack", "msgspec", "psutil", "pydantic_core"),
    *("tornado", "xxhash", "yaml", "numpy", "pandas", "scipy", "sklearn"),
}
"""Compiled code of any other package may flush or close something as it is freed, without having a `__del__`."""
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.BufferedRWPair, io.TextIOWrapper)


class _Marker:
    """Made after a fork. If the collector does not list it, the task has frozen objects of its own."""


_markers: list[_Marker] = []
_instead: list[Callable[[], None]] = []


def skip_if_needless() -> None:
    """Arrange for that. It may be called more than once."""
    _markers[:] = _markers or [_Marker()]
    atexit.unregister(_watch_collections)
    atexit.register(_watch_collections)


def end_forked_process(inherited: Set[str], leave: Callable[[], None]) -> None:
    """Call `leave` in their place. The `inherited` modules and the objects frozen before the fork are not examined."""

    def leave_if_needless() -> None:
        if not _is_needed(sys.modules.keys() - inherited):
            leave()
        gc.unfreeze()  # a frozen module could keep an object of the task alive

    _instead.append(leave_if_needless)


def _watch_collections() -> None:
    gc.callbacks.append(_before_collection)


def _before_collection(phase: str, details: object) -> None:
    """The first collection of a finalizing interpreter comes after all exit handlers, and no other thread runs."""
    if phase != "start" or not sys.is_finalizing():
        return
    gc.callbacks[gc.callbacks.index(_before_collection)] = lambda phase, details: None  # Python is going through them
    if _instead:
        _instead[0]()
    elif not gc.get_freeze_count() and not _is_needed(set(sys.modules)):
        gc.freeze()


def _is_needed(modules: Set[str]) -> bool:
    with suppress(Exception):  # a class may be odd in any way
        if modules & _DATABASES or any(_is_unknown_extension(sys.modules[name]) for name in modules):
            return True
        objects = gc.get_objects()
        kinds = set(map(type, objects))
        return _Marker not in kinds or any(map(_may_need_finalizing, _suspects(objects, kinds)))
    return True


def _suspects(objects: list[object], kinds: set[type]) -> Iterator[object]:
    """The objects that have a finalizer. There are very many to look at, so C does the loops."""
    finalized = {kind for kind in kinds if any(map(_has_finalizer, kind.__mro__))}
    return compress(objects, map(finalized.__contains__, map(type, objects)))


def _is_unknown_extension(module: object) -> bool:
    members = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    is_compiled = isinstance(members.get("__loader__"), ExtensionFileLoader)
    return is_compiled and _package_of(members.get("__name__")) not in _HOLDING_ONLY_MEMORY


def _has_finalizer(kind: type) -> bool:
    return "__del__" in vars(kind) and _package_of(kind.__module__) not in _WITH_IDLE_FINALIZERS


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _may_need_finalizing(suspect: object) -> bool:
    if type(suspect) is GeneratorType:
        frame = suspect.gi_frame
    elif type(suspect) is CoroutineType:
        frame = suspect.cr_frame
    elif type(suspect) is AsyncGeneratorType:
        frame = suspect.ag_frame
    else:
        return not _is_idle_file(suspect)
    return frame is not None and _package_of(frame.f_globals.get("__name__")) not in _WITH_IDLE_FINALIZERS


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
