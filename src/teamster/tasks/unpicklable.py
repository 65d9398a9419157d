"""Finds the variable that keeps a function or an argument from being pickled."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType

from teamster.values.names import names_in

_MAX_TRIALS = 2000


def locate_unpicklable(value: object, can_pickle: Callable[[object], bool], name: str = "") -> str | None:
    """Such as "`settings['lock']` (a lock), which fit() uses". `name` is that of `value`, if it has one."""
    seen, user = {id(value)}, ""
    while True:
        for step, part in _parts(value):
            if id(part) in seen or len(seen) > _MAX_TRIALS:
                continue
            seen.add(id(part))
            if not can_pickle(part):
                if isinstance(value, FunctionType):
                    name, user = "", f", which {value.__name__}() uses"
                name, value = name + step, part
                break
        else:
            return f"`{name.lstrip('.')}` (a {type(value).__name__}){user}" if name else None


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield ".__self__", value.__self__
        yield "", value.__func__
    elif isinstance(value, functools.partial):
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif not type(value).__module__.startswith("teamster.") and not _refuses_by_itself(value):
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items() if name[:1] != "_")


def _refuses_by_itself(value: object) -> bool:
    """Whether its own way of pickling fails, so that its attributes are not the reason."""
    if isinstance(value, type):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name in sorted(names_in(code)):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a cell that is still empty
            yield name, cell.cell_contents
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
