"""In a forked slot: keeps the parent's modules out of sight until the task imports them."""

import builtins
import os
import random
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from teamster.values import preloading
from teamster.values.project import is_installed
from teamster.worker.warm.plan import Conditions, Importer, Notes, package_of, part_of_imports, wrap_first_imports
from teamster.worker.warm.recording import write_notes


@dataclass
class LoadedStep:
    """One import that the parent has done, and its effects."""

    name: str
    before: Conditions
    after: Conditions
    modules: dict[str, ModuleType]
    warning_filters: list[Any]
    draws: int
    """From Python's global generator. They are repeated, so that a target's seed gives the numbers that it would."""
    generators: list[Any]
    """The bit generators that NumPy has seeded from the system. Each slot seeds its own."""
    is_compiled: bool
    """If so, it cannot be imported a second time."""

    def hide(self) -> None:
        for name, module in self.modules.items():
            del sys.modules[name]
            if (place := self._place_in_package(name)) and place[0].get(place[1]) is module:
                del place[0][place[1]]

    def reveal(self) -> None:
        sys.modules.update(self.modules)
        for name, module in self.modules.items():
            if place := self._place_in_package(name):
                place[0].setdefault(place[1], module)
        self.after.establish()
        filters = self.warning_filters + [each for each in warnings.filters if each not in self.warning_filters]
        warnings.resetwarnings()  # which tells Python that they have changed
        warnings.filters[:] = filters  # type: ignore[index]
        random.getrandbits(32 * self.draws)
        if numpy_random := self.modules.get("numpy.random"):
            numpy_random.seed()
        for generator in self.generators:
            generator.state = type(generator)().state
        preloading.announce(self.modules)

    def _place_in_package(self, name: str) -> tuple[dict[str, Any], str] | None:
        """Where a package that was imported earlier holds this module."""
        package, _, attribute = name.rpartition(".")
        if package in self.modules or package not in sys.modules:
            return None
        return vars(sys.modules[package]), attribute

    def suits(self) -> bool:
        """Whether importing it now would do what it did in the parent."""
        return self.before == Conditions.now() and self.modules.keys().isdisjoint(list(sys.modules))


class PreloadedModules:
    """Owns the steps that the task has not reached yet. Any thread may import."""

    def __init__(self, steps: list[LoadedStep], notes_file: str) -> None:
        self._hidden, self._notes_file, self._slot = deque(steps), notes_file, os.getpid()
        self._has_diverged = False
        self._unasked: dict[str, Conditions] = {}
        """Packages that came into sight only because a later step did, with the conditions after that."""
        self._lock = threading.RLock()
        self._builtin_import = builtins.__import__
        wrap_first_imports(self._import)

    @part_of_imports
    def _import(self, load: Importer, name: str, import_: Any) -> Any:
        if name in sys.modules:
            self._check_unasked(name)
        elif self._hidden:
            if (package := name.rpartition(".")[0]) and package not in sys.modules:
                import_(package)
            with self._lock:
                self._reveal(name)
        return load(name, import_)

    def _reveal(self, name: str) -> None:
        wanted = next((step for step in self._hidden if name in step.modules), None)
        while wanted and name not in sys.modules:
            step = self._hidden[0]
            if self._has_diverged or not step.suits():
                self._has_diverged = True
                if wanted.is_compiled:
                    self._give_up(name)
                self._hidden.remove(wanted)
                return
            package = package_of(step.name)
            is_unasked = package not in sys.modules and package != package_of(name)
            self._hidden.popleft().reveal()
            self._unasked = dict.fromkeys([*self._unasked, *[package] * is_unasked], step.after)
            if is_unasked:
                builtins.__import__ = self._import_statement

    @part_of_imports
    def _import_statement(self, name: str, globals: Mapping[str, Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if not is_installed(str((globals or {}).get("__file__"))):
            self._check_unasked(name)
        return self._builtin_import(name, globals, *args, **kwargs)

    def _check_unasked(self, name: str) -> None:
        if (conditions := self._unasked.pop(package_of(name), None)) and conditions != Conditions.now():
            self._give_up(name)

    def _give_up(self, name: str) -> None:
        """Only a new process can import it as the task wants. This one may be a child that the task has forked."""
        write_notes(self._notes_file, Notes(needs_new_process=name))
        os.kill(self._slot, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
