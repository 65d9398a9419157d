"""Matches a call's arguments with its function's parameters. Thousands of targets may have one function."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

_MAX_REMEMBERED = 256
_signatures: dict[tuple[object, ...], inspect.Signature] = {}


def signature_to_bind(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """As `inspect.signature`, but the defaults and annotations may be those of another function with its parameters."""
    if type(function) is not FunctionType or vars(function).keys() - {"__teamster_request__"}:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    code = function.__code__
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    key = code.co_varnames, counts, len(function.__defaults__ or ()), tuple(function.__kwdefaults__ or ())
    if (signature := _signatures.get(key)) is None:
        if len(_signatures) >= _MAX_REMEMBERED:
            _signatures.clear()
        signature = _signatures[key] = inspect.signature(function)
    return signature
