"""Imports the project's modules as the driver did: from its sources, with its variables, arguments and files."""

import builtins
import io
import linecache
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

from teamster.protocol.snapshot import DriverImport, Snapshot
from teamster.values import log_levels, opens, overrides, project
from teamster.values.opens import FileOnImport, ImportRecord
from teamster.values.variables import JobVariables
from teamster.worker.history import history

driver_imports: dict[str, DriverImport] = {}
"""The modules that the driver has imported, in its order."""


class SnapshotFinder:
    """An import hook that owns the sources of all snapshots that its slot has been given."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[str, bytes]] = {}
        self.namespaces: dict[str, list[str]] = {}
        self._job = JobVariables(os.environb)
        self._driver_variables: dict[bytes, bytes] | None = None
        self._log_levels: dict[str, int] = {}

    def use(self, snapshot: Snapshot) -> None:
        self.modules |= snapshot.modules
        self.namespaces |= snapshot.namespaces
        driver_imports.update(snapshot.imports)
        history.has_initializer |= snapshot.initializer is not None
        overrides.state.follow(snapshot.parameters)
        self._take_variables(snapshot.variables)
        log_levels.follow(self._log_levels, snapshot.log_levels)
        self._log_levels = snapshot.log_levels
        sys.path[:0] = [folder for folder in snapshot.path if folder not in sys.path]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            opens.start(project.is_installed)
            opens.add_listener(history.listen)

    def _take_variables(self, variables: dict[bytes, bytes]) -> None:
        before, self._driver_variables = self._driver_variables, variables
        if before is None:
            names = {*self._job.names(), *variables}
        else:  # only the driver's changes, so that those of an initializer stay
            names = {name for name in {*before, *variables} if before.get(name) != variables.get(name)}
        if not self._job.has_inherited:  # a further module may name further variables
            names |= variables.keys() - os.environb.keys()
        _set_variables(self.following_the_driver({name: variables.get(name) for name in names}))

    def following_the_driver(self, variables: Mapping[bytes, bytes | None]) -> dict[bytes, bytes | None]:
        sources = [source for _, source in self.modules.values()]
        return {name: value for name, value in variables.items() if self._job.follows_the_driver(name, sources)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.namespaces:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = self.namespaces[name]
            return spec
        if name not in self.modules:
            return None
        file, source = self.modules[name]
        folders = [os.path.dirname(file)] if os.path.basename(file) == "__init__.py" else None
        loader = _SnapshotLoader(self, name, file, source)
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, finder: SnapshotFinder, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self.source = source
        self._finder = finder

    def get_source(self, fullname: str) -> str:
        return decode_source(self.source)

    def get_code(self, fullname: str) -> CodeType:
        project.remember(self.path, self.source)
        # With no time stamp, tracebacks keep these lines and never look at the file.
        linecache.cache[self.path] = (len(self.source), None, self.get_source(fullname).splitlines(True), self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        # A task that reloads a module wants to read its files anew.
        as_driver = None if self.name in opens.imports else driver_imports.get(self.name)
        with ExitStack() as stack:
            if as_driver:
                stack.enter_context(_with_variables(self._finder.following_the_driver(as_driver.variables)))
                stack.enter_context(_with_arguments_and_directory(as_driver))
            record = project.begin_import(self.name)
            if as_driver:
                record.repeats_the_driver = True
                stack.enter_context(_with_files(as_driver.files, record))
            try:
                super().exec_module(module)
            except BaseException:
                del opens.imports[self.name]
                raise


def _set_variables(variables: Mapping[bytes, bytes | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environb.pop(name, None)
        elif os.environb.get(name) != value:
            os.environb[name] = value


@contextmanager
def _with_variables(variables: Mapping[bytes, bytes | None]) -> Iterator[None]:
    """Afterwards each is as it was before, unless the import has set it."""
    before = {name: os.environb.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables({name: before[name] for name in variables if os.environb.get(name) == variables[name]})


@contextmanager
def _with_arguments_and_directory(as_driver: DriverImport) -> Iterator[None]:
    argv, directory = sys.argv, opens.working_directory()
    sys.argv = [os.fsdecode(argument) for argument in as_driver.argv]
    with suppress(OSError):  # if that matters, the values will differ from the driver's
        os.chdir(as_driver.directory)
    entered = opens.working_directory()
    try:
        yield
    finally:
        sys.argv = argv
        if opens.working_directory() == entered:
            with suppress(OSError):
                os.chdir(directory)


@contextmanager
def _with_files(files: Mapping[bytes, bytes | None], record: ImportRecord) -> Iterator[None]:
    """Have `open` give the content that the driver's import read, for each file that has changed since."""
    contents = {os.fsdecode(path): content for path, content in files.items()}
    record.from_the_driver.update(contents)
    with opens.unobserved():
        changed = {path: content for path, content in contents.items() if _content_of(path) != content}
    if not changed:
        yield
        return
    real_open = io.open

    def open_as_it_was(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = opens.absolute(file)
        if path not in changed or not set(mode) <= set("rbt"):
            return real_open(file, mode, *args, **kwargs)
        record.files[path] = FileOnImport(None, content := changed[path])
        if content is None:
            raise FileNotFoundError(2, os.strerror(2), file)
        with opens.unobserved(), tempfile.NamedTemporaryFile() as copy:
            copy.write(content)
            copy.flush()
            return real_open(copy.name, mode, *args, **kwargs)

    builtins.open = io.open = open_as_it_was
    try:
        yield
    finally:
        builtins.open = io.open = real_open
        changed.clear()  # a library that was imported meanwhile may have kept the function


def _content_of(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
