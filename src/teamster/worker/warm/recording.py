"""In a fresh slot that is a new process: notes the imports that a parent could do ahead."""

import os
import sys
import threading
import time
from importlib.machinery import PathFinder
from typing import Any

import msgspec

from teamster.values import opens
from teamster.values.project import is_installed
from teamster.worker import slot
from teamster.worker.warm import known
from teamster.worker.warm.plan import (
    Conditions,
    Importer,
    Notes,
    Step,
    package_of,
    part_of_imports,
    wrap_first_imports,
)

MAX_STEPS = 50
LATEST = 5.0
"""Imports are noted until the task has spent so long on other things."""


def write_notes(path: str, notes: Notes) -> None:
    with opens.unobserved(), open(path, "wb") as file:
        file.write(msgspec.msgpack.encode(notes))


class ImportRecorder:
    """Owns the steps so far. It stops at the first import that another call of the task might do differently."""

    def __init__(self, notes_file: str) -> None:
        self._file, self._pid = notes_file, os.getpid()
        self._steps: list[Step] = []
        self._expected: Conditions | None = None
        """What no argument can have influenced: the conditions after the initializers, or after the last import."""
        self._is_recording, self._is_in_library, self._depth = True, False, 0
        self._deadline = float("inf")
        wrap_first_imports(self._import)
        slot.after_preparing.append(self._task_begins)

    def _task_begins(self) -> None:
        self._expected, self._deadline = Conditions.now(), time.monotonic() + LATEST

    @part_of_imports
    def _import(self, load: Importer, name: str, import_: Any) -> Any:
        if not self._is_recording or self._is_in_library or name in sys.modules:
            return load(name, import_)
        if package_of(name) in sys.stdlib_module_names:
            return load(name, import_)
        is_main_thread = threading.current_thread() is threading.main_thread() and os.getpid() == self._pid
        is_as_expected = self._depth or self._expected in (None, Conditions.now())
        if not (is_main_thread and is_as_expected and time.monotonic() < self._deadline):
            self._is_recording = False
            return load(name, import_)
        self._depth += 1
        try:
            return self._import_library(load, name, import_) if _is_library(name) else load(name, import_)
        finally:
            self._depth -= 1
            self._expected = self._expected and Conditions.now()

    @part_of_imports
    def _import_library(self, load: Importer, name: str, import_: Any) -> Any:
        if (package := name.rpartition(".")[0]) and package not in sys.modules:
            self._import_library(load, package, import_)
        if name in sys.modules or not self._is_recording:
            return load(name, import_)
        conditions, before, began = Conditions.now(), set(sys.modules), time.monotonic()
        self._is_in_library = True
        try:
            module = load(name, import_)
        except BaseException:
            self._is_recording = sys.modules.keys() == before
            raise
        finally:
            self._is_in_library = False
        try:
            self._note(name, conditions, [each for each in list(sys.modules) if each not in before], began)
        except Exception:  # a package may hold anything, and the task must not fail for that
            self._is_recording = False
        return module

    def _note(self, name: str, conditions: Conditions, added: list[str], began: float) -> None:
        seconds = time.monotonic() - began
        self._deadline += seconds
        if unknown := known.unknown(added):
            # Later imports can still be done ahead, unless that would change the order of compiled libraries.
            has_known = any(package_of(each) in known.KNOWN for each in added)
            self._is_recording = not has_known and not any(known.is_compiled(sys.modules[each]) for each in unknown)
            return
        self._steps.append(Step(name, conditions, seconds))
        self._is_recording = len(self._steps) < MAX_STEPS
        write_notes(self._file, Notes(self._steps))


def _is_library(name: str) -> bool:
    package = package_of(name)
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else PathFinder.find_spec(package)
    places = spec and ([spec.origin] if spec.origin else [f"{each}/" for each in spec.submodule_search_locations or ()])
    return package != "teamster" and bool(places) and all(map(is_installed, places or ()))
