"""Proves that a slot's modules have the values that the driver's fingerprint counted."""

import functools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from teamster.model.errors import TeamsterError
from teamster.values import opens, project
from teamster.values.expected import VARIABLE, ImportValue, variable_digest
from teamster.values.names import globals_of
from teamster.values.wire import NeedsNewSlot
from teamster.worker.history import history
from teamster.worker.snapshot_import import driver_imports

if TYPE_CHECKING:
    from teamster.fingerprint import Fingerprinter

_MUTABLE = object()
_SLOW_PROOF_SECONDS = 1.0
_IMMUTABLE = (int, float, str, bool, type(None))
_proven: dict[ImportValue, object] = {}
"""With the object that the name was bound to, if that cannot change in place."""
_too_large_to_repeat: set[ImportValue] = set()
_initialized: set[ImportValue] = set()


class DifferentValue(TeamsterError):
    """Even a new slot does not come to the value that the driver has."""


def prove(values: frozenset[ImportValue], root: Path, track: Sequence[str], again: bool = False) -> set[str]:
    """Raise unless each value is the driver's. Returns the modules in which an initializer has changed one.

    With `again`, values that an earlier call may have changed since their proof are compared once more.
    """
    unproven = sorted(
        value for value in values - _initialized if value not in _proven or (again and _may_differ(value))
    )
    for variable in [value for value in unproven if value.name.startswith(VARIABLE)]:
        unproven.remove(variable)
        if not _variable_agrees(variable):
            _refuse(f"the variable {variable.name}, which {variable.module} reads on import,", _ABOUT_A_VARIABLE)
    for module in dict.fromkeys(value.module for value in unproven):
        import_module(module)

    different = _different_among(unproven, root, track)
    if history.has_initializer:
        _initialized.update(value for value in different if value.may_be_initialized)
        different = [value for value in different if not value.may_be_initialized]
    if different:
        _import_the_drivers_other_modules(root, track)
        different = _different_among(different, root, track)
    if not history.can_be_replaced() and any(value.loaders or value.keys_looked_up for value in different):
        for value in different:
            _repeat_first_use(value)
        # A loader may also have changed a value that agreed before.
        different = _different_among(sorted(values - _initialized - _variables_among(values)), root, track)
    if different:
        first = different[0]
        name = ".".join((first.module, first.name, *first.steps)).replace(".[", "[")
        _refuse(f"`{name}`", _ABOUT_A_VALUE.format(module=first.module))
    for value in unproven:
        bound = _bound_to(value)
        _proven[value] = bound if type(bound) in _IMMUTABLE else _MUTABLE
    return {value.module for value in values & _initialized}


def _variables_among(values: frozenset[ImportValue]) -> set[ImportValue]:
    return {value for value in values if value.name.startswith(VARIABLE)}


def _repeat_first_use(value: ImportValue) -> None:
    """Use a global as the driver seems to have. Only the comparison that follows decides whether that was so."""
    for loader in value.loaders:
        getattr(sys.modules[value.module], loader)()
    if type(bound := _bound_to(value)) is defaultdict and bound.default_factory is not None:
        for key in value.keys_looked_up:
            if key not in bound:
                bound[key] = bound.default_factory()


def _bound_to(value: ImportValue) -> object:
    return globals_of(value.module).get(value.name, _MUTABLE)


def _may_differ(value: ImportValue) -> bool:
    if _proven[value] is _MUTABLE:
        return value not in _too_large_to_repeat
    return _proven[value] is not _bound_to(value)


_ABOUT_A_VALUE = (
    "Jobs import {module} afresh. If the driver changed the value after that import, or advanced it as a counter, "
    "pass it as an argument instead. If its order comes from a set, use `sorted`. If a file that it reads was "
    "edited, reload the module or run again. If it is meant to differ, because of its software, a pool's `env` or "
    "`setup`, the node or chance, work it out inside the function, or give the target a `version`"
)
_ABOUT_A_VARIABLE = (
    "If the target's software or a pool's `env` or `setup` sets it, read it inside the function, or give the driver "
    "the same value"
)


def _refuse(what: str, advice: str) -> None:
    message = f"{what} differs between the driver and a job on {os.uname().nodename}, so nothing was built. {advice}"
    raise NeedsNewSlot(message) if history.can_be_replaced() else DifferentValue(message)


def _different_among(values: list[ImportValue], root: Path, track: Sequence[str]) -> list[ImportValue]:
    if not values:
        return []
    with opens.unobserved():
        fingerprinter = _fingerprinter(root, tuple(track), project.ImportWatcher.changes)
        different = []
        for value in values:
            began = time.process_time()
            if not fingerprinter.agrees_with(value):
                different.append(value)
            elif time.process_time() - began > _SLOW_PROOF_SECONDS:
                _too_large_to_repeat.add(value)
        return different


@functools.lru_cache(maxsize=1)
def _fingerprinter(root: Path, track: tuple[str, ...], _imports_so_far: int) -> "Fingerprinter":
    """It keeps the modules that it has parsed, until the next import."""
    from teamster.fingerprint import Fingerprinter  # many slots never need it

    return Fingerprinter(root, track)


def _variable_agrees(expected: ImportValue) -> bool:
    name = expected.name.removeprefix(VARIABLE)
    record, now = opens.imports.get(expected.module), os.environ.get(name)
    if record and not record.repeats_the_driver and history.can_be_replaced():
        on_import = record.variable(name)
        if on_import != now and variable_digest(on_import) != expected.digest:
            return False
    # A variable that the driver lacks is no part of the fingerprint, and so the job may set it.
    return expected.digest in (variable_digest(now), variable_digest(None))


def _import_the_drivers_other_modules(root: Path, track: Sequence[str]) -> None:
    """In the driver, a module that the task never imports may have filled a registry or changed a setting."""
    with opens.unobserved():
        fingerprinter = _fingerprinter(root, tuple(track), project.ImportWatcher.changes)
        names = [name for name in _not_imported(driver_imports) if fingerprinter.changes_other_modules(name)]
    for name in names:
        import_module(name)


def _not_imported(names: Iterable[str]) -> list[str]:
    """Without the modules that define a pipeline, which count as scripts."""
    found = []
    for name in names:
        loader = None if name in sys.modules else getattr(project.locate(name), "loader", None)
        if loader is not None and "Pipeline(" not in loader.get_source(name):
            found.append(name)
    return found
