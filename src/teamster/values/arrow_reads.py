"""Raises Python's audit event for the files that PyArrow opens in C++, as it does for `pandas.read_parquet`.

Only methods and private names are wrapped. A public function must stay the same object, since fingerprints and
pickles find it by its name.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_READ, _WRITE = os.O_RDONLY, os.O_WRONLY
# For each module: a class (or none), the function in it, the position and name of the path, and how that is opened.
_ENTRY_POINTS = {
    "pyarrow.parquet.core": [
        ("ParquetDataset", "__init__", 1, "path_or_paths", _READ),
        ("ParquetFile", "__init__", 1, "source", _READ),
        ("ParquetWriter", "__init__", 1, "where", _WRITE),
        ("", "_resolve_filesystem_and_path", 0, "path", _READ),
    ],
    "pyarrow.dataset": [("", "_filesystem_dataset", 0, "source", _READ)],
    "pyarrow._feather": [("", "FeatherReader", 0, "source", _READ), ("", "write_feather", 1, "dest", _WRITE)],
    "pyarrow.ipc": [("RecordBatchFileReader", "__init__", 1, "source", _READ)],
    "pandas.io.parquet": [("PyArrowImpl", "write", 2, "path", _WRITE)],
}


def watch() -> None:
    """Wrap the modules that are imported already, and the others as they are imported. Call this once."""
    for name in _ENTRY_POINTS:
        if module := sys.modules.get(name):
            _wrap_entry_points(module)
    # An earlier finder may be calling this. Inserting ahead of it would have the import ask that one twice.
    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder) if PathFinder in finders else len(finders), _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ENTRY_POINTS else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                _wrap_entry_points(module)

        loader.exec_module = execute_and_wrap
        return spec


def _wrap_entry_points(module: ModuleType) -> None:
    for class_name, name, position, parameter, flags in _ENTRY_POINTS[module.__name__]:
        owner = getattr(module, class_name, None) if class_name else module
        if owner is not None and name in vars(owner):  # another version may lack it
            setattr(owner, name, _announcing(vars(owner)[name], position, parameter, flags))


def _announcing(function: Callable[..., Any], position: int, parameter: str, flags: int) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = args[position] if len(args) > position else kwargs.get(parameter)
        for source in given if isinstance(given, list | tuple) else [given]:
            if isinstance(source, str | os.PathLike) and "://" not in (path := os.fsdecode(source)):
                _announce(os.path.expanduser(path), flags)
        return function(*args, **kwargs)

    return call


def _announce(path: str, flags: int) -> None:
    if not os.path.isdir(path):
        sys.audit("open", path, "r" if flags == _READ else "w", flags)
        return
    if flags == _WRITE:
        return
    # A dataset is all the files in a folder, except those whose names start like these.
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        for name in names:
            if not name.startswith((".", "_")):
                _announce(os.path.join(folder, name), flags)
