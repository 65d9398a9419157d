"""Matches a call's arguments with its function's parameters. Thousands of targets may have one function."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def bind(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], follow_wrapped: bool = True
) -> dict[str, Any] | None:
    """The arguments by parameter. None if the function does not tell its parameters; `TypeError` if they do not fit."""
    if (bound := _bind_plainly(function, args, kwargs)) is not None:
        return bound
    try:
        signature = inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None
    return dict(signature.bind(*args, **kwargs).arguments)


def _bind_plainly(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """For the usual call of the usual function, at a tenth of the cost of a signature. None for any other."""
    if type(function) is not FunctionType or vars(function).keys() - {"__teamster_request__"}:
        return None
    code = function.__code__
    if code.co_flags & _VARIADIC or code.co_posonlyargcount or code.co_kwonlyargcount:
        return None
    names = code.co_varnames[: code.co_argcount]
    bound = dict(zip(names, args, strict=False))
    bound.update((name, kwargs[name]) for name in names[len(args) :] if name in kwargs)
    required = names[: len(names) - len(function.__defaults__ or ())]
    fits = len(bound) == len(args) + len(kwargs) and all(name in bound for name in required)
    return bound if fits else None
