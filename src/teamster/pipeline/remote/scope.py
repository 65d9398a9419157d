"""Which of the files that a task reads are its dependencies."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import PurePath
from types import MethodType, ModuleType
from typing import Any

from teamster.model.config import CONFIG_NAME
from teamster.store.layout import Layout
from teamster.store.pickling import Project
from teamster.store.reads import matching_pattern
from teamster.values import opens
from teamster.values.files import File
from teamster.values.project import is_installed

_TOOL_FOLDERS = ("/.teamster/", "/.git/", "/__pycache__/", ".egg-info/", ".dist-info/")
_MAX_OBJECTS_SEARCHED = 100_000
_LONGEST_PATH = 4096


class Scope:
    """For one call: the project's folder and the paths among the arguments, without the store and environments."""

    def __init__(
        self,
        project: Project,
        layout: Layout,
        untracked: Sequence[str],
        arguments: Callable[[], object],
        checkpoint: str | None = None,
    ) -> None:
        """`arguments` gives None until they are loaded."""
        self.project = project
        self.layout = layout
        self._untracked = untracked
        self._arguments = arguments
        self._checkpoint = {checkpoint, os.path.realpath(checkpoint)} if checkpoint else set()
        self.used_patterns: set[str] = set()

    def name_of(self, path: str) -> bytes | None:
        """What the store calls a file, given its absolute path. None if it is no dependency."""
        name = self.project.relative(path)
        if name == path:
            if is_installed(path):
                return None
            name = self._name_outside(path)
        if not name or self.is_in_store(path) or any(folder in f"/{name}" for folder in _TOOL_FOLDERS):
            return None
        if self._checkpoint and not self._checkpoint.isdisjoint(folders_of(path)):
            return None
        if os.path.basename(path) == CONFIG_NAME:  # `tm.read` looks there for the store
            return None
        if _is_in_environment(os.path.dirname(path), str(self.project.root)):
            return None
        return self._unless_untracked(name)

    def name_in_a_given_folder(self, path: str) -> bytes | None:
        """The name of a file in the `directory` of another branch, if a plain path among the arguments leads to it.

        That branch may be rebuilt in the same folder and return the same path. Each `output` has a path of its own.
        """
        if not path.startswith(work := f"{self.layout.work}/") or self._arguments() is None:
            return None
        _, _, inside_target = path.removeprefix(work).partition("/")
        is_output = "." in inside_target.partition("/")[0]
        given = self._argument_paths.intersection(folders_of(path))
        if is_output or not any(each.startswith(work) for each in given):
            return None
        return self._unless_untracked(self.project.relative(path))

    def _unless_untracked(self, name: str) -> bytes | None:
        if pattern := matching_pattern(stored := os.fsencode(name), self._untracked):
            self.used_patterns.add(pattern)
            return None
        return stored

    def is_in_store(self, path: str) -> bool:
        return path.startswith(_store_folders(self.layout))

    def _name_outside(self, path: str) -> str:
        if path == str(self.project.root):
            return "."
        if self._arguments() is None:  # that is the store's reading, or unpickling
            return ""
        if not self._argument_paths.isdisjoint(folders_of(path)):
            return path
        real = os.path.realpath(path)  # a link from outside may lead into the project
        if (name := self.project.relative(real)) != real:
            return "" if self.is_in_store(real) else name
        if self._real_argument_paths.isdisjoint(folders_of(real)):
            return ""
        return path

    @cached_property
    def _argument_paths(self) -> set[str]:
        root = self.project.root
        paths = {opens.absolute(os.path.join(root, os.path.expanduser(text))) for text in _texts_in(self._arguments())}
        return {_without_pattern(path) for path in paths if path} - {"/"}

    @cached_property
    def _real_argument_paths(self) -> set[str]:
        return {os.path.realpath(path) for path in list(self._argument_paths)[:100]}


def folders_of(path: str) -> Iterator[str]:
    """An absolute path, and then each folder above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def _without_pattern(path: str) -> str:
    """`/data/{year}.csv` and `/data/*.csv` both stand for files under `/data`."""
    start = min((path.index(mark) for mark in "*{" if mark in path), default=None)
    return path if start is None else os.path.dirname(path[:start])


def _texts_in(arguments: object) -> Iterator[str]:
    """The paths in a value, and the texts that could be paths."""
    waiting: list[Any] = [arguments]
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_OBJECTS_SEARCHED:
        value = waiting.pop()
        if id(value) in seen or type(value) in (int, float):
            continue
        seen.add(id(value))
        kind = type(value)  # unlike `isinstance`, this runs none of a proxy's code
        if issubclass(kind, str | PurePath | File):
            text = str(value)
            if text.startswith(("/", "~", "..")) and len(text) < _LONGEST_PATH and "\0" not in text:
                yield text
        elif issubclass(kind, dict):
            waiting.extend([*dict.keys(value), *dict.values(value)])
        elif issubclass(kind, list | tuple | set | frozenset):
            waiting.extend(value)
        elif kind is partial:
            waiting.extend([value.args, value.keywords])
        elif issubclass(kind, MethodType):
            waiting.append(value.__self__)
        elif not issubclass(kind, type | ModuleType):
            with suppress(AttributeError):
                waiting.append(object.__getattribute__(value, "__dict__"))
            if is_dataclass(kind):
                waiting.extend(getattr(value, field.name, None) for field in fields(kind))


@functools.lru_cache(maxsize=16)
def _store_folders(layout: Layout) -> tuple[str, ...]:
    folders = [str(layout.path), str(layout.directory / "runs"), str(layout.directory / "projects")]
    return tuple({f"{spelling(folder)}/" for folder in folders for spelling in (str, os.path.realpath)})


@functools.lru_cache(maxsize=4096)
def _is_in_environment(folder: str, root: str) -> bool:
    """Whether a folder is in a virtual or conda environment, unless that holds the whole project."""
    if f"{root}/".startswith(f"{folder.rstrip('/')}/"):
        return False
    if any(os.path.exists(f"{folder}/{sign}") for sign in ("pyvenv.cfg", "conda-meta")):
        return True
    return _is_in_environment(os.path.dirname(folder), root)
