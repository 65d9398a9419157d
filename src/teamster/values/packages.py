"""The versions of the installed packages that this process has imported.

`importlib.metadata` would read a file of every installed package, which is too slow for each new slot on a shared file
system. The names of the metadata folders tell most of it.
"""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from teamster.values.project import is_installed

_METADATA_FOLDER = re.compile(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info")


class Package(NamedTuple):
    name: str
    version: str
    metadata: str
    """The path of its metadata folder."""


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def packages_in(folders: Iterable[str]) -> dict[str, Package]:
    """By name. As on `sys.path`, the first folder wins."""
    found: dict[str, Package] = {}
    for folder in folders:
        with suppress(OSError):
            for entry in sorted(os.listdir(folder)):
                if match := _METADATA_FOLDER.fullmatch(entry):
                    name = _normalized(match[1])
                    found.setdefault(name, Package(name, match[2], os.path.join(folder, entry)))
    return found


class ImportedPackages:
    """Owns the versions as they were when each module was first seen. One thread uses it."""

    def __init__(self) -> None:
        self.by_folder: dict[str, dict[str, str]] = {}
        self._seen: set[str] = set(sys.stdlib_module_names)
        self._module_count = 0
        self._top_level: dict[str, set[str]] = {}

    def update(self) -> bool:
        """Returns whether there are new ones. It costs nothing unless something has been imported."""
        if len(sys.modules) == self._module_count:
            return False
        self._module_count = len(sys.modules)
        new: dict[str, list[str]] = {}
        for name, module in list(sys.modules.items()):
            # Those with a leading underscore belong to another module, or are an installer's hooks.
            if "." not in name and not name.startswith("_") and name not in self._seen:
                self._seen.add(name)
                if folder := _installed_in(module):
                    new.setdefault(folder, []).append(name)
        for folder, modules in new.items():
            installed = packages_in([folder])
            for name in modules:
                for package in self._providers(name, installed):
                    self.by_folder.setdefault(folder, {}).setdefault(package.name, package.version)
        return bool(new)

    def _providers(self, module: str, installed: dict[str, Package]) -> list[Package]:
        if package := installed.get(_normalized(module)):
            return [package]
        for package in installed.values():
            if package.metadata not in self._top_level:
                self._top_level[package.metadata] = _top_level_names(package.metadata)
        return [package for package in installed.values() if module in self._top_level[package.metadata]]


def _installed_in(module: object) -> str | None:
    try:
        variables = object.__getattribute__(module, "__dict__")  # wakes no lazy module
        path = next(iter(variables.get("__path__") or ()), None) or variables.get("__file__")
    except Exception:  # anything can be put into `sys.modules`
        return None
    return os.path.dirname(path) if isinstance(path, str) and is_installed(path) and path.isprintable() else None


def _top_level_names(metadata: str) -> set[str]:
    for name in ("top_level.txt", "RECORD"):
        with suppress(OSError), open(os.path.join(metadata, name), errors="replace") as file:
            return set(re.findall(r"^\w+", file.read(), re.MULTILINE))
    return set()
