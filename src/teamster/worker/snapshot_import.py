"""Imports the project's modules from the driver's snapshot, whatever their files hold by now."""

import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType

from teamster.protocol.messages import Snapshot
from teamster.values import project


class SnapshotFinder:
    """An import hook that owns the sources of all snapshots that its slot has been given."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[str, bytes]] = {}
        self.namespaces: dict[str, list[str]] = {}

    def use(self, snapshot: Snapshot) -> None:
        self.modules |= snapshot.modules
        self.namespaces |= snapshot.namespaces
        sys.path[:0] = [folder for folder in snapshot.path if folder not in sys.path]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.namespaces:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = self.namespaces[name]
            return spec
        if name not in self.modules:
            return None
        file, source = self.modules[name]
        folders = [os.path.dirname(file)] if os.path.basename(file) == "__init__.py" else None
        loader = _SnapshotLoader(name, file, source)
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self.source = source

    def get_source(self, fullname: str) -> str:
        return decode_source(self.source)

    def get_code(self, fullname: str) -> CodeType:
        project.remember(self.path, self.source)
        # With no time stamp, tracebacks keep these lines and never look at the file.
        linecache.cache[self.path] = (len(self.source), None, self.get_source(fullname).splitlines(True), self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)
