"""The user's own modules, and their source as it was when this process imported them.

Slots run that source and fingerprints are made from it, so neither follows a file that was edited but not reloaded.
`import teamster` loads this file: it imports nothing slow.
"""

from __future__ import annotations

import os
import site
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from types import ModuleType

    from teamster.values.opens import ImportRecord

_NOT_PROJECT = tuple(
    os.path.join(folder, "")
    for folder in (
        os.path.dirname(os.__file__),
        os.path.dirname(os.path.dirname(__file__)),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
_imported_source: dict[str, bytes] = {}
_first_read: dict[str, bytes] = {}
_pins: list[None] = []
followed: set[str] = set()
"""The modules that a fingerprint has read, which every snapshot must therefore hold."""


def is_project_file(path: object) -> bool:
    """Python source outside the standard library, installed packages and Teamster. Editable installs count."""
    return isinstance(path, str) and path.endswith(".py") and not is_installed(path)


def is_installed(path: str) -> bool:
    return path.startswith(_NOT_PROJECT) or "/site-packages/" in path or "/dist-packages/" in path


def file_of(module: object) -> str | None:
    """A project module's file; None for any other module."""
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")  # wakes no lazy module
    except AttributeError:
        return None
    return path if is_project_file(path) else None


def source_of(path: str) -> bytes:
    """The file as it was last imported or, if it never was, as it is now."""
    if _is_autoreloaded(path) and (source := _read(path)) != _imported_source.get(path):
        remember(path, source)
    if path in _imported_source:
        return _imported_source[path]
    if not _pins:
        return _read(path)
    return _first_read.get(path) or _first_read.setdefault(path, _read(path))


@contextmanager
def unchanging() -> Iterator[None]:
    """During a run, a module that was never imported stays as it was first read, so jobs run what was fingerprinted."""
    _pins.append(None)
    ImportWatcher.changes += 1  # an earlier snapshot may hold other sources
    try:
        yield
    finally:
        _pins.pop()
        if not _pins:
            _first_read.clear()
            followed.clear()
            ImportWatcher.changes += 1


def _is_autoreloaded(path: str) -> bool:
    """IPython's autoreload may patch a module without importing it. It notes the time of each file that it applies."""
    shell = "IPython.extensions.autoreload" in sys.modules and sys.modules["IPython"].get_ipython()
    reloader = shell and getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)
    if not reloader or path in reloader.failed or not os.path.exists(path):
        return False
    return os.stat(path).st_mtime in reloader.modules_mtimes.values()


def remember(path: str, source: bytes | None = None) -> None:
    """Note that this process runs the file as it is now, or else `source` in its place."""
    try:
        _imported_source[path] = _read(path) if source is None else source
    except OSError:  # the import will say so, or it comes from an archive
        _imported_source.pop(path, None)
    ImportWatcher.changes += 1


def note_followed(name: str) -> None:
    if _pins and name not in followed:
        followed.add(name)
        ImportWatcher.changes += 1


def begin_import(name: str) -> ImportRecord:
    """Note what a module is about to be imported with, and observe which files it reads."""
    from teamster.values import opens

    opens.start(is_installed)
    return opens.begin_import(name)


def locate(name: str) -> ModuleSpec | None:
    """Find a module without running it or its packages."""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        return spec if isinstance(spec, ModuleSpec) else None
    package, _, _ = name.rpartition(".")
    parent = locate(package) if package else None
    if package and (parent is None or parent.submodule_search_locations is None):
        return None
    folders = list(parent.submodule_search_locations or ()) if parent else None
    for finder in sys.meta_path:
        try:
            if finder is not ImportWatcher and (found := finder.find_spec(name, folders)):
                return found
        except (ImportError, AttributeError, KeyError):  # KeyError: a namespace package's parent is not imported
            continue
    return None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _drop_stale_bytecode(source: str, cached: str | None) -> None:
    """Python misses an edit that keeps the size and the second, and would run other code than the slots do."""
    try:
        if cached and os.stat(cached).st_mtime_ns <= os.stat(source).st_mtime_ns:
            os.unlink(cached)
    except OSError:
        return


class ImportWatcher:
    """Notes each import and reload of a project module. It finds nothing itself: the next finders do."""

    changes = 0

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in sys.stdlib_module_names or (path and all(is_installed(f"{folder}/") for folder in path)):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and is_project_file(spec.origin):
            remember(spec.origin)
            if target is not None or name not in sys.modules:
                begin_import(name)
            _drop_stale_bytecode(spec.origin, spec.cached)
        return None


def watch_imports() -> None:
    if ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, ImportWatcher)
        for name, module in list(sys.modules.items()):
            if path := file_of(module):
                remember(path)
                if not name.startswith(("__", "_distutils")) and name not in ("sitecustomize", "usercustomize"):
                    begin_import(name)


def search_path() -> list[str]:
    """The folders on `sys.path` that are the project's."""
    folders = (os.path.abspath(folder) for folder in sys.path if isinstance(folder, str))
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder) and not is_installed(f"{folder}/")]
