"""Takes the snapshots of the project's modules that slots import from."""

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import resolve_name

from teamster.protocol.messages import Snapshot, encode
from teamster.scheduler.blobs import Blobs
from teamster.scheduler.chunks import PickledSnapshot
from teamster.values import project

# Finding too much is harmless, and this is fifty times as fast as parsing.
_IMPORT = re.compile(rb"(?:^|[:;])[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([^)]*\)|(?:\\\n|[^\n#;])*)", re.M)
_REST = 20
"""With no sign of a change, files are looked at again after so many times as long as the last look took."""


class Snapshots:
    """Owns the latest snapshot, and takes another when the code may have changed. Any thread may use it."""

    def __init__(self, blobs: Blobs) -> None:
        self.initializer: bytes | None = None
        self._blobs = blobs
        self._lock = threading.Lock()
        self._wanted: set[str] = set()
        """Imported inside functions that travel by value."""
        self._in_epoch: dict[str, tuple[str, bytes]] = {}
        self._snapshot: Snapshot | None = None
        self._taken: PickledSnapshot
        self._epoch = int.from_bytes(os.urandom(6))  # so that no slot of an earlier driver passes for one of ours
        self._signs: tuple[object, ...] = ()
        self._good_until = 0.0

    def current(self, imports: Iterable[str] = ()) -> PickledSnapshot:
        with self._lock:
            self._wanted.update(imports)
            signs = (project.ImportWatcher.changes, len(sys.modules), len(self._wanted), os.getcwd(), *sys.path)
            began = time.monotonic()
            if signs != self._signs or began > self._good_until:
                self._take()
                self._signs = signs
                self._good_until = began + (time.monotonic() - began) * _REST
            return self._taken

    def _take(self) -> None:
        modules = self._collect()
        namespaces = {
            name: list(getattr(sys.modules[name], "__path__", ()))
            for name in sorted({*with_parents(modules)} - modules.keys())
            if name in sys.modules and not getattr(sys.modules[name], "__file__", None)
        }
        snapshot = Snapshot(os.getcwd(), project.search_path(), modules, namespaces, self.initializer)
        if snapshot == self._snapshot:
            return
        if any(self._in_epoch.get(name, module) != module for name, module in modules.items()):
            self._epoch += 1
            self._in_epoch = {}
        self._in_epoch |= modules
        self._snapshot, self._taken = snapshot, PickledSnapshot(self._blobs.of(encode(snapshot)), self._epoch)

    def _collect(self) -> dict[str, tuple[str, bytes]]:
        """The project's modules that are imported, and those that they could still import."""
        files = {}
        for name, module in sys.modules.copy().items():
            if (path := project.file_of(module)) and not name.startswith("__"):  # scripts travel by value
                files[name] = path
        modules: dict[str, tuple[str, bytes]] = {}
        names, seen = [*files, *self._wanted], set()
        while names:
            name = names.pop()
            path = None if name in seen else files.get(name) or _unimported_file(name)
            seen.add(name)
            if not path:
                continue
            with suppress(OSError):
                modules[name] = path, project.source_of(path)
                package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
                names += _imports_in(modules[name][1], package)
        return modules


def _unimported_file(name: str) -> str | None:
    top = name.partition(".")[0]
    if name in sys.modules or top in sys.stdlib_module_names:
        return None
    for candidate in dict.fromkeys((top, name)):  # nothing is looked for inside an installed package
        spec = project.locate(candidate)
        if spec is None or (spec.has_location and not project.is_project_file(spec.origin)):
            return None
    return spec.origin if spec and spec.has_location else None


@functools.lru_cache(maxsize=4096)
def _imports_in(source: bytes, package: str) -> list[str]:
    names = []
    for origin, listed in _IMPORT.findall(source):
        imported = [name.decode() for name in re.findall(rb"(?:^|[,(])[\s\\]*([\w.]+)", re.sub(rb"#.*", b"", listed))]
        if origin:
            try:
                base = resolve_name(origin.decode(), package)
            except ImportError:
                continue
            imported = [base, *(f"{base}.{name}" for name in imported)]
        names += imported
    return with_parents(names)


def with_parents(names: Iterable[str]) -> list[str]:
    return list({name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)} - {""})
