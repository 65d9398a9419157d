"""Sees which files this process opens, and notes what each of the project's modules was imported with.

There is one audit hook, since a hook cannot be removed and each one slows every audited call. It sees what Python
opens, and not what another process or a C library does, apart from `arrow_reads`. This file imports nothing slow.
"""

from __future__ import annotations

import os
import stat
import sys
from _thread import get_ident
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from teamster.values import arrow_reads

OPEN = "open"
COMMAND = "teamster.command"
"""Announced with the text of a shell command that is about to run."""
LISTINGS = frozenset({"os.listdir", "os.scandir"})
SEARCHES = frozenset({"glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"})
NEW_PROCESSES = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"})
_CHANGES = frozenset({"os.remove", "os.rename", "os.link", "shutil.rmtree"})
_EVENTS = frozenset({OPEN, "sqlite3.connect"}) | LISTINGS | SEARCHES | NEW_PROCESSES | _CHANGES
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/pts/", "/etc/", "/run/")
_MOUNTED_DISKS = "/run/media/"
_CODE_SUFFIXES = (".py", ".pyc", ".pyw", ".pyx", ".so", ".zip", ".egg", ".whl")
# These open source files to import them or to show their lines. Code counts through its fingerprint.
_SOURCE_READERS = ("importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize", "teamster.values.project")
_LARGEST_KEPT = 256 * 1024
_MAX_KEPT_FOR_A_MODULE = 2**20


class Version(NamedTuple):
    """Tells whether a file was written to between two moments, even if it was then restored."""

    size: int
    modified_ns: int
    inode: int
    changed_ns: int
    links: int

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, status.st_nlink)

    def still_holds(self, path: str) -> bool:
        try:
            now = Version.of(os.stat(path))
        except OSError:
            return False
        # A new hard link moves the change time too.
        return now == self or (now[:3] == self[:3] and now.links != self.links)


class FileOnImport(NamedTuple):
    """A file as an import found it. A missing file has no version, and only a small one has its content."""

    version: Version | None
    content: bytes | None = None


class ImportRecord:
    """What one import of a module started with, and the files that it has read."""

    def __init__(self, earlier: ImportRecord | None) -> None:
        self.reloads: int = earlier.reloads + 1 if earlier else 0
        self.variables = dict(os.environb)
        self.argv = [str(argument) for argument in getattr(sys, "argv", ())]
        self.directory = working_directory()
        self.files: dict[str, FileOnImport] = {}
        self.repeats_the_driver = False
        """In a slot: whether it was given the variables of the driver's own import."""
        self.from_the_driver: set[str] = set()
        """In a slot: the files that it was given as the driver's import read them, whatever they hold by now."""
        self._written: set[str] = set()
        self._room = _MAX_KEPT_FOR_A_MODULE

    def variable(self, name: str) -> str | None:
        value = self.variables.get(os.fsencode(name))
        return None if value is None else os.fsdecode(value)

    def note(self, path: str, writes: bool) -> None:
        if writes:
            self._written.add(path)
            self.files.pop(path, None)
        if path in self._written or path in self.files:
            return
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            self.files[path] = FileOnImport(None)
            return
        if not stat.S_ISREG(status.st_mode):
            return
        content = None
        if status.st_size <= min(_LARGEST_KEPT, self._room):
            with open(path, "rb") as file:
                content = file.read()
            self._room -= len(content)
        self.files[path] = FileOnImport(Version.of(status), content)


Listener = Callable[[str, tuple[Any, ...]], None]

imports: dict[str, ImportRecord] = {}
"""The latest import of each of the project's modules, in the order in which they began."""
_listeners: list[Listener] = []
_unobserved_threads: set[int] = set()
_is_library: Callable[[str], bool] | None = None


def start(is_library: Callable[[str], bool]) -> None:
    """Begin to observe. Files for which `is_library` is true are left out."""
    global _is_library
    if _is_library is None:
        _is_library = is_library
        sys.addaudithook(_hook)
        arrow_reads.watch()


def begin_import(module: str) -> ImportRecord:
    record = imports[module] = ImportRecord(imports.pop(module, None))
    return record


def add_listener(listener: Listener) -> None:
    """The latest listener gets the audit events of all threads, except for files that an import opens."""
    _listeners.append(listener)


def remove_listener(listener: Listener) -> None:
    _listeners.remove(listener)


class unobserved:
    """A context in which this thread's opens are Teamster's own. It is a class because each branch enters one."""

    def __enter__(self) -> None:
        self._nested = get_ident() in _unobserved_threads
        _unobserved_threads.add(get_ident())

    def __exit__(self, *_: object) -> None:
        if not self._nested:
            _unobserved_threads.discard(get_ident())


def announce(event: str, arguments: Callable[[], tuple[Any, ...]]) -> None:
    """Tell the listener, if there is one, of something that Python has no audit event for."""
    if _listeners:
        with unobserved():
            _listeners[-1](event, arguments())


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (thread := get_ident()) in _unobserved_threads:
        return
    _unobserved_threads.add(thread)
    try:
        _dispatch(event, arguments, sys._getframe().f_back)
    except (OSError, ValueError, TypeError):  # the call itself will meet the same fault, and report it
        pass
    finally:
        _unobserved_threads.discard(thread)


def _dispatch(event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    if event != OPEN:
        if _listeners and not (event in LISTINGS and (_reads_source(caller) or _is_searching(caller))):
            _listeners[-1](event, arguments)
        return
    path = absolute(arguments[0])
    if path is None or _is_of_the_machine(path) or (_is_library and _is_library(path)):
        return
    # `linecache.getline` and `pkgutil.get_data` also read data.
    if _reads_source(caller) and (path.endswith(_CODE_SUFFIXES) or "/__pycache__/" in path):
        return
    flags = arguments[2]
    if record := _import_under_way(caller):
        record.note(path, writes=is_for_writing(flags))
    elif _listeners:
        _listeners[-1](OPEN, (path, arguments[1], flags))


def is_for_writing(flags: int) -> bool:
    return bool(flags & _WRITING)


def absolute(given: object) -> str | None:
    """The path as it was named, through the same symbolic links. None for a file descriptor."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(given)
    if ".." in path.split("/"):  # after a symbolic link, `..` leads elsewhere than its spelling suggests
        before, _, after = f"/{path}/".rpartition("/../")
        path = os.path.join(os.path.realpath(f"{before}/.."[1:]), after)
    return os.path.abspath(path)


def working_directory() -> str:
    """Empty if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def _is_of_the_machine(path: str) -> bool:
    return path.startswith(_OF_THE_MACHINE) and not path.startswith(_MOUNTED_DISKS)


def _is_searching(caller: FrameType | None) -> bool:
    """Whether a folder is listed for a `glob`, whose own event tells which names matter."""
    if caller is None:
        return False
    module = str(caller.f_globals.get("__name__"))
    if module == "pathlib" and caller.f_code.co_name == "_scandir":  # before Python 3.13
        return caller.f_back is not None and caller.f_back.f_code.co_name != "walk"
    return module == "glob"


def _reads_source(caller: FrameType | None) -> bool:
    module = str(caller.f_globals.get("__name__")) if caller else ""
    return module.startswith(_SOURCE_READERS) and not module.startswith("importlib.resources")


def _import_under_way(frame: FrameType | None) -> ImportRecord | None:
    """The record of the innermost module that is being run, if that is one of the project's."""
    while frame is not None:
        if (code := frame.f_code).co_name == "<module>" and code.co_filename == frame.f_globals.get("__file__"):
            return imports.get(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return None
