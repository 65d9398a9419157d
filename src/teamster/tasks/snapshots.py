"""Takes the snapshots of the project's modules that slots import from."""

import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from teamster.protocol.messages import encode
from teamster.protocol.snapshot import DriverImport, Snapshot
from teamster.scheduler.blobs import Blobs
from teamster.scheduler.chunks import PickledSnapshot
from teamster.values import opens, project
from teamster.values.imports import imports_in_source, with_parents
from teamster.values.opens import ImportRecord
from teamster.values.variables import transferable

_REST = 20
"""With no sign of a change, files are looked at again after so many times as long as the last look took."""

# Unlike `os.getcwd`, this does not release the GIL. Handing that to the scheduler's thread costs a fifth of a `submit`.
_getcwd = ctypes.PyDLL(None).getcwd
_getcwd.restype = ctypes.c_char_p
_LONGEST_PATH = 4096


class Snapshots:
    """Owns the latest snapshot, and takes another when the code may have changed. Any thread may use it."""

    def __init__(self, blobs: Blobs) -> None:
        self.initializer: bytes | None = None
        self._blobs = blobs
        self._lock = threading.Lock()
        self._wanted: set[str] = set()
        """Imported inside functions that travel by value."""
        self._in_epoch: dict[str, object] = {}
        """What slots of this epoch may have imported each module from."""
        self._environment: dict[bytes, bytes] = {}
        self._variables: dict[bytes, bytes] = {}
        self._imports: dict[str, tuple[ImportRecord, int, DriverImport]] = {}
        self._snapshot: Snapshot | None = None
        self._taken: PickledSnapshot
        self._epoch = int.from_bytes(os.urandom(6))  # so that no slot of an earlier driver passes for one of ours
        self._signs: tuple[object, ...] = ()
        self._good_until = 0.0
        self._path_buffer = ctypes.create_string_buffer(_LONGEST_PATH)

    def current(self, imports: Iterable[str] = ()) -> PickledSnapshot:
        with self._lock:
            if imports:
                self._wanted.update(imports)
            changes, level = project.ImportWatcher.changes, logging.root.level
            directory = _getcwd(self._path_buffer, _LONGEST_PATH)
            signs = (changes, len(sys.modules), len(self._wanted), directory, level, sys.path)
            began = time.monotonic()
            if self._variables_changed() or signs != self._signs or began > self._good_until:
                signs = (*signs[:-1], list(sys.path))
                self._take()
                self._signs = signs
                self._good_until = began + (time.monotonic() - began) * _REST
            return self._taken

    def _variables_changed(self) -> bool:
        # This runs for each `submit`, and comparing through the public mapping would take longer than the rest of it.
        if vars(os.environ).get("_data", os.environb) == self._environment:
            return False
        self._environment = dict(os.environb)
        self._variables = transferable(self._environment)
        self._imports.clear()
        return True

    def _driver_import(self, name: str, record: ImportRecord) -> DriverImport:
        known = self._imports.get(name)
        if known is None or known[:2] != (record, len(record.files)):
            then, now = record.variables, self._environment
            differing = {key: b"" for key in {*then, *now} if then.get(key) != now.get(key)}
            variables = {key: then.get(key) for key in sorted(transferable(differing))}
            files = {
                os.fsencode(path): file.content
                for path, file in list(record.files.items())
                if file.content is not None or file.version is None
            }
            made = DriverImport(variables, list(map(os.fsencode, record.argv)), os.fsencode(record.directory), files)
            known = self._imports[name] = record, len(record.files), made
        return known[2]

    def _take(self) -> None:
        modules = self._collect()
        namespaces = {
            name: list(getattr(sys.modules[name], "__path__", ()))
            for name in sorted({*with_parents(modules)} - modules.keys())
            if name in sys.modules and not getattr(sys.modules[name], "__file__", None)
        }
        records = {
            name: record for name, record in opens.imports.copy().items() if name in modules and name in sys.modules
        }
        imports = {name: self._driver_import(name, record) for name, record in records.items()}
        path = project.search_path()
        snapshot = Snapshot(os.getcwd(), path, modules, namespaces, self.initializer, imports, self._variables)
        # A reload may give other values from the same source, and so may the driver's first import.
        versions = {name: (module, _import_version(records.get(name))) for name, module in modules.items()}
        if any(self._in_epoch.get(name, version) != version for name, version in versions.items()):
            self._epoch += 1
            self._in_epoch = {}
        elif snapshot == self._snapshot:
            return
        self._in_epoch |= versions
        self._snapshot, self._taken = (
            snapshot,
            PickledSnapshot(self._blobs.of(encode(snapshot), is_secret=True), self._epoch),
        )

    def _collect(self) -> dict[str, tuple[str, bytes]]:
        """The project's modules that are imported, and those that they could still import."""
        files = {}
        for name, module in sys.modules.copy().items():
            if (path := project.file_of(module)) and not name.startswith("__"):  # scripts travel by value
                files[name] = path
        modules: dict[str, tuple[str, bytes]] = {}
        names, seen = [*files, *self._wanted, *project.followed], set()
        while names:
            name = names.pop()
            path = None if name in seen else files.get(name) or _unimported_file(name)
            seen.add(name)
            if not path:
                continue
            with suppress(OSError):
                modules[name] = path, project.source_of(path)
                package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
                names += imports_in_source(modules[name][1], package)
        return modules


def _import_version(record: ImportRecord | None) -> tuple[int, bool]:
    return (record.reloads, bool(record.files)) if record else (0, False)


def _unimported_file(name: str) -> str | None:
    top = name.partition(".")[0]
    if name in sys.modules or top in sys.stdlib_module_names:
        return None
    for candidate in dict.fromkeys((top, name)):  # nothing is looked for inside an installed package
        spec = project.locate(candidate)
        if spec is None or (spec.has_location and not project.is_project_file(spec.origin)):
            return None
    return spec.origin if spec and spec.has_location else None
