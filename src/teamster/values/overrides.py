"""What `--set` and `--params` gave this process. Every slot imports this file, so it imports nothing slow."""

import os
import shlex
from typing import Any

from msgspec import Struct, json

from teamster.model.errors import ConfigError
from teamster.model.fields import suggest

_FOR_CHILDREN = "TEAMSTER_PARAMETERS"
"""A slot sets this, since a process that a task spawns imports the project's modules afresh."""
_LARGEST_VARIABLE = 100_000


Plain = bool | int | float | str


class Overrides(Struct, frozen=True, array_like=True):
    """What `--params` and `--set` gave. Stores keep this, so fields may only be added at the end, with defaults."""

    files: tuple[tuple[str, str], ...] = ()
    """The name and the text of each."""
    assignments: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.files or self.assignments)

    def flags(self) -> list[str]:
        flags = [word for name, _ in self.files for word in ("--params", name)]
        return flags + [word for assignment in self.assignments for word in ("--set", assignment)]

    def __str__(self) -> str:
        return shlex.join(self.flags())


class DriverParameters(Struct, frozen=True, array_like=True):
    """What a slot needs in order to come to the driver's parameters when it imports a module."""

    overrides: Overrides = Overrides()
    folders: dict[str, str] = {}
    """For each module that called `tm.params` on import, the folder that its relative path started from."""
    defaults: dict[str, dict[str, Plain]] = {}
    """The plain defaults of each call, by its place. A node might work out others, from its clock or its cores."""


class ParameterState:
    """Owns this process's overrides, and what the calls of `tm.params` made of them. Imports change it."""

    def __init__(self) -> None:
        self.overrides = Overrides()
        self.folders: dict[str, str] = {}
        self.defaults: dict[str, dict[str, Plain]] = {}
        self.is_slot = False
        self.values: dict[str, Any] = {}
        """Of all calls, by dotted name."""
        self.changed: dict[str, dict[str, Any]] = {}
        """For each module, the values that the overrides have changed in its calls."""
        self.given: dict[tuple[str, str], bool] = {}
        """For the flag and the name of each override, whether any call has such a parameter."""

    def start(self, overrides: Overrides) -> None:
        """Before a pipeline's file is loaded."""
        self.overrides, self.values, self.changed, self.given = overrides, {}, {}, {}
        os.environ.pop(_FOR_CHILDREN, None)  # a task may run a pipeline of its own

    def for_slots(self) -> DriverParameters:
        return DriverParameters(self.overrides, dict(self.folders), dict(self.defaults))

    def follow(self, driver: DriverParameters) -> None:
        self.overrides, self.folders, self.is_slot = driver.overrides, driver.folders, True
        self.defaults = driver.defaults
        if driver.overrides:
            text = json.encode(driver)
            os.environb[_FOR_CHILDREN.encode()] = text if len(text) <= _LARGEST_VARIABLE else b""

    def inherited_by(self, module: str) -> DriverParameters | None:
        """In a process that a task has started, the driver's parameters if they are for this module."""
        text = os.environb.get(_FOR_CHILDREN.encode())
        if text is None or module.startswith("__"):
            return None
        if not text:
            raise ConfigError("--params is too large to reach a process that a task starts; pass it the values")
        driver = json.decode(text, type=DriverParameters)
        return driver if module in driver.folders else None

    def with_drivers_defaults(self, place: str, defaults: dict[str, Any]) -> dict[str, Any]:
        if self.is_slot:
            return defaults | self.defaults.get(place, {})
        plain = {name: value for name, value in defaults.items() if _is_plain(value)}
        # Calls in a loop share their place, so only what they agree on can be sent.
        before = self.defaults.get(place, plain)
        self.defaults[place] = {name: value for name, value in plain.items() if repr(before.get(name)) == repr(value)}
        return defaults

    def note_given(self, flag: str, name: str, is_known: bool) -> None:
        self.given[flag, name] = self.given.get((flag, name), False) or is_known

    def refuse_unknown(self) -> None:
        """After the file is loaded, since each of its modules may have parameters of its own."""
        if self.overrides and not self.values:
            raise ConfigError(f"{self.overrides}: the pipeline has no parameters. Declare them with tm.params(...)")
        for (flag, name), is_known in self.given.items():
            if not is_known:
                raise ConfigError(f"{flag}: there is no parameter {name!r}; {self._suggest(name)}")

    def _suggest(self, name: str) -> str:
        in_a_table = [known for known in self.values if known.endswith(f".{name}")]
        return f"did you mean {in_a_table[0]!r}?" if in_a_table else suggest(name, self.values)


def _is_plain(value: object) -> bool:
    """Whether JSON and MessagePack give it back unchanged."""
    if type(value) is str:
        return value.isprintable()
    return isinstance(value, int | float) and type(value) in (bool, int, float) and abs(value) < 2**63


state = ParameterState()
