"""Takes live classes, wrappers and settings apart, leaving out what Python and libraries generate."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any

from teamster.fingerprint.scopes import Chain

_GENERATED = frozenset(
    {"__module__", "__doc__", "__qualname__", "__firstlineno__", "__static_attributes__", "__match_args__"}
    | {"_abc_impl", "_is_protocol", "_is_runtime_protocol", "__callable_proto_members_only__", "__slotnames__"}
    | {"__weakref__", "__dict__"}
)
# Where libraries keep the fields that a class declares.
_DECLARED = ("__slots__", "__pydantic_fields__", "__attrs_attrs__", "__struct_fields__", "__struct_defaults__")


def members_of(cls: type, is_written: Callable[[FunctionType], bool]) -> dict[str, object]:
    """`is_written` tells the user's functions from a library's."""
    members: dict[str, object] = {"__bases__": cls.__bases__, "__class__": type(cls)}
    choices = cls.__members__ if issubclass(cls, enum.Enum) else {}
    if choices:
        members["__members__"] = {name: choice.value for name, choice in choices.items()}
    if "__dataclass_fields__" in vars(cls):
        options = vars(cls)["__dataclass_params__"]
        members["__dataclass_params__"] = (options.init, options.repr, options.eq, options.order, options.frozen)
        members["__dataclass_fields__"] = [_field(field) for field in vars(cls)["__dataclass_fields__"].values()]
    members |= {name: getattr(cls, name) for name in _DECLARED if name in dir(cls) or name in dir(type(cls))}
    for name, value in sorted(vars(cls).items()):
        if name in _GENERATED or name in choices or isinstance(value, MemberDescriptorType | GetSetDescriptorType):
            continue
        functions = functions_in(value)
        inner = [inspect.unwrap(each) for each in functions]
        written = any(isinstance(each, FunctionType) and is_written(each) for each in inner)
        if written or (functions and not name.startswith("_")):
            members[name] = (type(value).__name__, *functions)
        elif name.startswith("_") and name.endswith("_"):
            if name.startswith("__") and type(value) in (int, float, str) and name not in _DECLARED:
                members[name] = value
        elif not functions and type(value).__name__ != "_tuplegetter":
            members[name] = value
    return members


def functions_in(member: Any) -> list[Any]:
    """The functions that a method or a property is made of."""
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset, member.fdel) if function]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, functools.singledispatchmethod):
        return [member.func, member.dispatcher]
    return [member] if isinstance(member, FunctionType) or wrapped_by(member) is not None else []


def wrapped_by(value: object) -> object | None:
    """What a decorator's wrapper stands in for. It asks no `__getattr__`, which proxies answer for any name."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    if "__wrapped__" in attributes:
        return attributes["__wrapped__"]  # type: ignore[no-any-return]
    compiled = not isinstance(value, type) and callable(value) and "__wrapped__" in dir(type(value))
    return getattr(value, "__wrapped__", None) if compiled else None


def unmarked(value: Any) -> Any:
    """`tm.task` marks what is not a plain function by putting an empty partial around it."""
    while type(value) is functools.partial and not value.args and not value.keywords:
        value = value.func
    return value


def narrow(value: Any, steps: Chain) -> tuple[Chain, object]:
    """Of plain settings, take only the entry that code spells out, as in `CONFIG["alpha"]` or `args.alpha`."""
    for taken, step in enumerate(steps):
        kind = type(value)
        entries: Mapping[str, Any]
        if step.startswith("["):
            key, entries = ast.literal_eval(step[1:-1]), value if kind is dict else {}
        elif kind is type:
            key, entries = step, {} if step[:2] == "__" or hasattr(vars(value).get(step), "__get__") else vars(value)
        else:
            plain = kind in (SimpleNamespace, argparse.Namespace) or hasattr(kind, "__dataclass_fields__")
            declared = getattr(kind, "__dataclass_fields__", (step,))
            computed = hasattr(inspect.getattr_static(kind, step, None), "__set__")
            key, entries = step, getattr(value, "__dict__", {}) if plain and step in declared and not computed else {}
        if key not in entries:
            return steps[:taken], value
        value = entries[key]
    return steps, value


def _field(field: dataclasses.Field[Any]) -> tuple[object, ...]:
    defaults = [() if each is dataclasses.MISSING else (each,) for each in (field.default, field.default_factory)]
    return (field.name, *defaults, field.init, field.repr, field.compare, field.kw_only is True, dict(field.metadata))
