"""Reading parameters from TOML, JSON and YAML, and from the text after `--set`."""

import datetime
import functools
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any

from teamster.model.errors import ConfigError
from teamster.values.files import File

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9_]*)")
_WITH_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,3}$")
_KINDS: list[tuple[Any, str]] = [
    (bool, "true or false"),
    (int, "a whole number"),
    (float, "a number"),
    (str, "text"),
    (PurePath | File, "a path"),
    (list | tuple, "a list"),
    (Mapping, "a table"),
    (datetime.datetime, "a date and time such as 2024-01-31T12:00"),
    (datetime.date, "a date such as 2024-01-31"),
]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}); save it with that encoding") from None
    except OSError as error:
        raise ConfigError(f"the parameters in {path} cannot be read: {error.strerror}. Check that path") from None


def parse_file(name: str, text: str) -> dict[Any, Any]:
    parsers: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": _json, ".yaml": _yaml, ".yml": _yaml}
    suffix = os.path.splitext(name)[1].lower()
    if suffix not in parsers:
        raise ConfigError(f"{name}: the name of a parameter file must end in .toml, .json, .yaml or .yml")
    try:
        values = parsers[suffix](text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid {suffix[1:].upper()}: {error}. Correct it there") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{name} must give each parameter a name, and holds only {_kind_of(values)}")
    return values or {}


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is given twice")
        table[key] = value
    return table


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, _yaml_loader())
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from None


@functools.cache
def _yaml_loader() -> Any:
    """PyYAML alone reads 1e-3 as text, 010 as 8 and 12:00:00 as 43200, and takes the last of two equal keys."""
    import yaml

    def whole_number(loader: Any, node: Any) -> Any:
        if ":" in node.value or re.fullmatch(r"[-+]?0[0-9_]+", node.value):
            return node.value
        return loader.construct_yaml_int(node)

    def table(loader: Any, node: Any) -> Any:
        _without_duplicates((key.value, None) for key, _ in node.value if isinstance(key.value, str))
        return loader.construct_mapping(node, deep=True)

    loader: Any = type("ParameterLoader", (yaml.SafeLoader,), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", _WITH_EXPONENT, list("-+.0123456789"))
    loader.add_constructor("tag:yaml.org,2002:int", whole_number)
    loader.add_constructor("tag:yaml.org,2002:map", table)
    return loader


def converted(value: Any, old: Any) -> Any:
    """A value from a file, as the type of the one that it replaces."""
    if value is None or old is None or type(value) is type(old):
        return value
    if isinstance(value, str) and not isinstance(old, list | tuple | Mapping):
        return parsed(value, old)
    if type(old) is float and type(value) is int:
        return float(value)
    if type(old) is int and type(value) is float and value.is_integer():
        return int(value)
    if type(old) is tuple and type(value) is list:
        return tuple(value)
    if isinstance(old, Mapping) and isinstance(value, Mapping):
        return value
    remedy = "put it in quotes" if isinstance(old, str) else f"write {_kind_of(old)}"
    if type(old) is int and type(value) is float:
        remedy += f", or make the value that it replaces {old}.0"
    raise ConfigError(f"{value!r} cannot replace {old!r}; {remedy}")


def parsed(text: str, old: Any) -> Any:
    """Text from the command line, as the type of the value that it replaces."""
    if isinstance(old, str):
        return text
    if old is None:
        return _guessed(text)
    if isinstance(old, list | tuple):
        return _parsed_list(text.strip(), old)
    with suppress(ValueError, KeyError, ArithmeticError):
        if isinstance(old, bool):
            return _TRUTH[text.strip().lower()]
        if isinstance(old, int):
            number = Decimal(text)
            if number.adjusted() < 100 and number == int(number):
                return int(number)
            raise ConfigError(f"{text!r} is not a whole number; write one, or make the value that it replaces {old}.0")
        if isinstance(old, float):
            return float(text)
        if isinstance(old, PurePath | File) and text:
            return type(old)(text)
        if isinstance(old, datetime.date | datetime.time):
            return type(old).fromisoformat(text)
        if isinstance(old, Mapping) and isinstance(table := _guessed(text), dict):
            return table
    raise ConfigError(f"{text!r} cannot replace {old!r}; write {_kind_of(old)}")


def _parsed_list(text: str, old: list[Any] | tuple[Any, ...]) -> Any:
    """Both `[1, 2]` and `1,2` are lists. The elements get the type of the old ones, if those have one."""
    example = old[0] if len({type(element) for element in old}) == 1 else None
    if not text.startswith("["):
        elements = [parsed(part.strip(), example) for part in text.split(",")] if text else []
    elif not isinstance(elements := _guessed(text), list):
        raise ConfigError(f"{text!r} is not a list; write [a, b] or a,b")
    elif isinstance(example, str) and not set(text[1:-1]) & set("[{\"'"):
        elements = _parsed_list(text[1:-1].strip(), old)  # so that [1, no] stays text
    else:
        elements = [converted(element, example) for element in elements]
    return tuple(elements) if isinstance(old, tuple) else list(elements)


def _guessed(text: str) -> Any:
    """For a value that replaces one without a type: a number, true, false, null, a list, a table, or else text."""
    with suppress(ValueError):
        return _json(text)
    if text.startswith(("[", "{")):
        with suppress(ValueError):
            return tomllib.loads(f"value = {text}")["value"]
        with suppress(ValueError):
            return _yaml(text)
    if _WHOLE_NUMBER.fullmatch(text) or re.fullmatch(r"[-+]?[0-9]*\.[0-9]*", text) or _WITH_EXPONENT.match(text):
        with suppress(ValueError):
            return int(text) if _WHOLE_NUMBER.fullmatch(text) else float(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def _kind_of(value: object) -> str:
    return next((words for kind, words in _KINDS if isinstance(value, kind)), f"a {type(value).__name__}")
