"""Pickles that outlive the process, the script and the project's location that they were made in.

STORED SPELLINGS: pickles name this module and its functions `rooted`, `script_class` and `hole`. Never move or rename
them.
"""

import copy
import io
import os
import pickle
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Self
from weakref import WeakKeyDictionary

import cloudpickle

from teamster.store.layout import is_same_folder
from teamster.values.files import File
from teamster.values.names import is_part_of_cloudpickle, is_script
from teamster.values.project import is_project_file

_PROTOCOL = 5
_ATOMS = frozenset({int, float, bool, str, type(None)})
_PATH = type(Path())
_definitions: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()


def rooted(path: str, temporary: bool | None, absolute: bool) -> File | Path:
    """A `File` or, if `temporary` is None, a `Path`. Plain `pickle.load` gives it relative to the project."""
    return Path(path) if temporary is None else File(path, temporary)


def script_class(name: str, definition: bytes) -> Any:
    """A class from a script or notebook, which cannot be imported."""
    return pickle.loads(definition)


def hole(index: int) -> Any:
    """A placeholder for another target's value, or a branch's element, among a call's arguments."""
    raise pickle.UnpicklingError("only a pipeline can fill in its arguments")


class Project:
    """What stored values are relative to: the project's folder, and the script's classes as they are now."""

    def __init__(self, root: Path, classes: dict[str, type] | None = None, home: str | None = None) -> None:
        """`home` names the pipeline's module if it was imported. Its classes are stored as if it had been run."""
        self.home = home
        self.root = root
        self.classes = classes or {}
        self._prefixes = tuple(os.path.join(form(root), "") for form in (os.path.abspath, os.path.realpath))

    @classmethod
    def of_script(cls, root: Path, namespace: dict[str, Any]) -> Self:
        """For the process whose script, notebook or module has these globals."""
        classes = {value.__qualname__: value for value in list(namespace.values()) if _is_script_class(value)}
        name = namespace.get("__name__", "__main__")
        return cls(root, classes, name if is_project_file(namespace.get("__file__")) and not is_script(name) else None)

    def with_classes(self, classes: dict[str, type]) -> Self:
        """The same folder, for a function that brings these classes along."""
        project = copy.copy(self)
        project.classes = classes
        return project

    def owns(self, value: type) -> bool:
        return _is_script_class(value) or (value.__module__ == self.home and "<" not in value.__qualname__)

    def is_at(self, folder: bytes) -> bool:
        """Whether that path leads to the project's folder."""
        return is_same_folder(folder, self.root)

    def relative(self, path: str) -> str:
        for prefix in self._prefixes:
            if path.startswith(prefix):
                return path[len(prefix) :].lstrip("/") or "."
        return path

    def absolute(self, path: str | bytes) -> str:
        return os.path.join(self.root, os.fsdecode(path))

    def dump(self, value: object, file: Any) -> None:
        _Pickler(file, self).dump(value)

    def dumps(self, value: object) -> bytes:
        if type(value) in _ATOMS:
            return pickle.dumps(value, _PROTOCOL)
        file = io.BytesIO()
        self.dump(value, file)
        return file.getvalue()

    def load(self, file: IO[bytes], fill: Callable[[int], Any] = hole) -> Any:
        return _Unpickler(file, self, fill).load()

    def loads(self, data: bytes, fill: Callable[[int], Any] = hole) -> Any:
        return self.load(io.BytesIO(data), fill) if b"teamster" in data else pickle.loads(data)

    def load_path(self, path: str, temporary: bool | None, absolute: bool) -> File | Path:
        here = not absolute and os.path.join(os.getcwd(), "") in self._prefixes
        return rooted(path if here else self.absolute(path), temporary, absolute)

    def load_class(self, name: str, definition: bytes) -> Any:
        if name not in self.classes:
            found: Any = self.home and import_module(self.home)
            for part in name.split("."):
                found = getattr(found, part, None)
            self.classes[name] = found if isinstance(found, type) else script_class(name, definition)
        return self.classes[name]


def _is_script_class(value: object) -> bool:
    return isinstance(value, type) and is_script(str(value.__module__)) and "<" not in value.__qualname__


def classes_reached_by(code: object) -> dict[str, type]:
    """The script's classes that travel with a function."""
    finder = _ClassFinder()
    finder.dump(code)
    return finder.found


class _Discarded:
    def write(self, data: object) -> None:
        pass


class _ClassFinder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(_Discarded(), _PROTOCOL)
        self.found: dict[str, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if is_part_of_cloudpickle(value):
            return NotImplemented
        if _is_script_class(value):
            self.found[value.__qualname__] = value
        return super().reducer_override(value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, project: Project) -> None:
        super().__init__(file, _PROTOCOL)
        self._project = project

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is File or kind is _PATH:
            path = str(value)
            relative = self._project.relative(path)
            if relative != path or (kind is File and not os.path.isabs(path)):
                return rooted, (relative, value.temporary if kind is File else None, relative != path)
        elif issubclass(kind, type) and self._project.owns(value):
            if value not in _definitions:
                _definitions[value] = cloudpickle.dumps(value, _PROTOCOL)
            return script_class, (value.__qualname__, _definitions[value])
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], project: Project, fill: Callable[[int], Any]) -> None:
        super().__init__(file)
        self._own = {"rooted": project.load_path, "script_class": project.load_class, "hole": fill}

    def find_class(self, module: str, name: str) -> Any:
        return self._own[name] if module == __name__ else super().find_class(module, name)
