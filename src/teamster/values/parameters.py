"""`tm.params`: defaults, a file, and the overrides of the command, merged."""

import difflib
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from teamster.model.config import expand_path
from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.fields import suggest
from teamster.values.overrides import Overrides, state
from teamster.values.parameter_files import converted, parse_file, parsed, read_text
from teamster.values.project import is_project_file


class Params(dict[str, Any]):
    """What `tm.params` returns: a dict that cannot be changed. Its tables are `Params` too."""

    # STORED SPELLING: fingerprints name this class and its module.

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("parameters are read-only; change a copy, such as dict(params)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __missing__(self, key: object) -> NoReturn:
        raise KeyError(f"there is no parameter {key!r}; {suggest(str(key), map(str, self))}")

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Params, (dict(self),)


def params(file: str | os.PathLike[str] | None = None, **defaults: Any) -> Params:
    """A pipeline's parameters, as a read-only mapping. Call it at the top level of the pipeline's file or a module.

    The values come from the defaults, then the file, then `--params FILE`, then `--set a.b=3`. Each is parsed as the
    type that it replaces. A target is rebuilt only when a parameter that it uses changes.

    Args:
        file: A TOML, JSON or YAML file. A relative path starts from the project's folder.
        **defaults: Parameters, with the values that they have unless something sets them. A dict is a table.

    Example:
        params = tm.params("params.toml", min_reads=1000)
        pipeline.add("check", check, tm.each(samples), params["min_reads"])
    """
    if not isinstance(file, str | os.PathLike | None):
        raise ConfigError("tm.params takes a file's path first; give defaults as keywords, as in tm.params(**table)")
    frames = list(_module_frames())
    module = str(frames[0].f_globals.get("__name__")) if frames else ""
    folder, overrides = _folder_and_overrides(module, frames)
    place = f"{module}:{frames[0].f_lasti if frames else 0}"
    values = _copied(state.with_drivers_defaults(place, defaults))
    if file is not None:
        path = Path(folder, expand_path(os.fspath(file), "tm.params"))
        from_file = parse_file(str(path), read_text(path))
        _warn_of_misspellings(from_file, defaults, path)
        _merge(values, from_file, str(path), may_add=True)
    before = dict(_by_dotted_name(_copied(values)))
    for name, text in overrides.files:
        _merge(values, parse_file(name, text), f"--params {name}", may_add=False)
    for assignment in overrides.assignments:
        name, _, text = assignment.partition("=")
        _assign(values, name.strip(), text)
    after = dict(_by_dotted_name(values))
    state.values.update(after)
    for name in before | after:
        if name not in before or name not in after or repr(before[name]) != repr(after[name]):
            state.changed.setdefault(module, {})[name] = after.get(name)
    return _read_only(values)


def _folder_and_overrides(module: str, frames: list[FrameType]) -> tuple[str, Overrides]:
    """`module` is the one being imported. It is noted, since a slot may make only the calls that the driver made."""
    if state.is_slot:
        if module.startswith("__") or module not in state.folders:
            raise ConfigError(
                "a task called tm.params, so a change of a parameter would not rebuild it. Call it at the top level "
                "of the pipeline's file, or of a module that this file imports, or pass the value as an argument"
            )
        return state.folders[module], state.overrides
    if driver := state.inherited_by(module):
        return driver.folders[module], driver.overrides
    files = [frame.f_globals.get("__file__") for frame in frames if "Pipeline" in frame.f_code.co_names]
    file = next(filter(is_project_file, files), None)
    state.folders[module] = os.path.dirname(os.path.abspath(file)) if file else os.getcwd()
    return state.folders[module], state.overrides


def _module_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            yield frame
        frame = frame.f_back


def _warn_of_misspellings(from_file: Mapping[Any, Any], defaults: Mapping[str, Any], path: Path) -> None:
    """A file may add parameters, so a misspelt one would leave the default in force."""
    unset = [key for key in defaults if key not in from_file]
    for key in from_file:
        if key not in defaults and (nearest := difflib.get_close_matches(str(key).lower(), unset, 1, 0.85)):
            text = f"{path} adds the parameter {key!r}, and {nearest[0]!r} keeps its default. Is it misspelt?"
            warnings.warn(text, TeamsterWarning, stacklevel=3)


def _merge(values: dict[Any, Any], new: Mapping[Any, Any], where: str, may_add: bool, prefix: str = "") -> None:
    for key, value in new.items():
        name, old = f"{prefix}{key}", values.get(key)
        if isinstance(value, dict) and value and (isinstance(old, dict) or (key not in values and not may_add)):
            # An empty table is there to be filled.
            _merge({} if old is None else old, value, where, may_add or old == {}, f"{name}.")
            continue
        if not may_add:
            state.note_given(where, name, key in values)
        if key in values or may_add:
            try:
                values[key] = _copied(converted(value, old))
            except ConfigError as error:
                raise ConfigError(f"{where}: {name}: {error}") from None


def _assign(values: dict[Any, Any], name: str, text: str) -> None:
    place = _find(values, name)
    state.note_given("--set", name, place is not None)
    if place is not None:
        table, key = place
        try:
            table[key] = parsed(text, table.get(key))
        except ConfigError as error:
            raise ConfigError(f"--set {name}: {error}") from None


def _find(table: dict[Any, Any], name: str) -> tuple[dict[Any, Any], Any] | None:
    """The table and the key that a dotted name leads to. A key may itself hold dots, or be a number."""
    for key, value in table.items():
        if str(key) == name:
            return table, key
        if isinstance(value, dict) and name.startswith(f"{key}."):
            rest = name.removeprefix(f"{key}.")
            if place := _find(value, rest) if value else (value, rest):
                return place
    return None


def _by_dotted_name(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _by_dotted_name(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _copied(value: Any) -> Any:
    """YAML may give two names to one table, and the caller's defaults must stay as they are."""
    return {key: _copied(inner) for key, inner in value.items()} if isinstance(value, Mapping) else value


def _read_only(table: dict[Any, Any]) -> Params:
    return Params({key: _read_only(value) if isinstance(value, dict) else value for key, value in table.items()})
