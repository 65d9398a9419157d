"""Settings that are functions of a call's arguments, such as `checkpoint=lambda name: f"runs/{name}"`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from teamster.model import fields
from teamster.model.config import expand_path
from teamster.model.errors import ConfigError
from teamster.model.resources import name_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def arguments_for(
    key: str, setting: Callable[..., Any], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call of `function` that `setting` gets: those that it names, or else the leading ones."""
    arguments = _by_name(function, args, kwargs)
    parameters = inspect.signature(setting).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        named = {p.name for p in parameters}
        everything = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return list(args), {name: value for name, value in kwargs.items() if everything or name in named}
    required = [p for p in parameters if p.default is p.empty]
    if all(p.name in arguments and p.kind is not p.POSITIONAL_ONLY for p in required):
        return [], {p.name: arguments[p.name] for p in parameters if p.name in arguments}
    given = [*args, *kwargs.values()]
    if len(required) <= len(given) and all(p.kind in _POSITIONAL and p.name not in arguments for p in required):
        return given[: len(required)], {}
    raise ConfigError(
        f"the function given for `{key}` takes ({', '.join(p.name for p in required)}). "
        f"Name its parameters after those of {name_of(function)}(): {', '.join(arguments) or 'none'}"
    )


def _by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some builtins do not tell
        return dict(kwargs)
    arguments = {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty} | dict(kwargs)
    with suppress(TypeError):  # the call itself will say what is wrong
        arguments |= signature.bind(*args, **kwargs).arguments
    return arguments


def checkpoint_path(given: object, start: str | Path, is_computed: bool) -> str | None:
    """As an absolute path. A computed path may come from data, so its variables are not filled in."""
    path = fields.checked_value("checkpoint", given, fields.path, "the task")
    if path is None:
        return None
    return os.path.abspath(os.path.join(start, expand_path(Path(path) if is_computed else path, "checkpoint")))
