"""Takes live classes, wrappers and settings apart, leaving out what Python and libraries generate."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any

from teamster.fingerprint.scopes import Chain
from teamster.values.names import globals_of
from teamster.values.parameters import Params

_GENERATED = frozenset(
    {"__module__", "__doc__", "__qualname__", "__firstlineno__", "__static_attributes__", "__match_args__"}
    | {"_abc_impl", "_is_protocol", "_is_runtime_protocol", "__callable_proto_members_only__", "__slotnames__"}
    | {"__weakref__", "__dict__"}
)
# Where libraries keep the fields that a class declares.
_DECLARED = ("__slots__", "__pydantic_fields__", "__attrs_attrs__", "__struct_fields__", "__struct_defaults__")
_BOOKKEEPING = re.compile(
    r"__(annotat|dataclass_|pydantic_|attrs_|struct_|orig_|protocol_|non_callable_).*"
    r"|__(parameters|type_params|abstractmethods|class_vars|hash|readonly_keys|mutable_keys|closed)__"
)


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


def declarations_of(cls: type) -> dict[str, object]:
    """What a class declares besides its `members_of`: the types of its fields, and data under special names."""
    found: dict[str, object] = {}
    if hints := inspect.get_annotations(cls):
        variables = globals_of(cls.__module__)
        found["__annotations__"] = {name: _type_of(hint, variables, ()) for name, hint in hints.items()}
    if issubclass(cls, enum.Enum):
        return found
    for name, value in sorted(vars(cls).items()):
        if name in _GENERATED or name in _DECLARED or _BOOKKEEPING.fullmatch(name) or not name.startswith("_"):
            continue
        if name.endswith("_") and (_is_data(value) or name == "__private_attributes__"):
            found[name] = value
        elif not name.endswith("_") and isinstance(value, staticmethod):
            found[name] = value.__func__
    return found


def _type_of(hint: Any, variables: Mapping[str, object], resolving: tuple[str, ...]) -> object:
    """A type hint as plain data and classes, since the objects of `typing` differ between versions of Python."""
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        names = [name for name in re.findall(r"(?<![\w.])\w+", hint) if name in variables and name not in resolving]
        types = [name for name in names if isinstance(variables[name], type) or typing.get_origin(variables[name])]
        return hint, [_type_of(variables[name], variables, (*resolving, name)) for name in types]
    if isinstance(hint, list):
        return [_type_of(each, variables, resolving) for each in hint]
    if isinstance(hint, dataclasses.InitVar):
        return "InitVar", _type_of(hint.type, variables, resolving)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "Literal", arguments
    if origin is not None:
        return _type_of(origin, variables, resolving), _type_of(list(arguments), variables, resolving)
    return repr(hint) if type(hint).__module__ == "typing" and not isinstance(hint, type) else hint


def _is_data(value: Any, depth: int = 0) -> bool:
    if depth < 10 and type(value) in (list, tuple, set, frozenset, dict):
        members = [*value, *value.values()] if type(value) is dict else value
        return all(_is_data(member, depth + 1) for member in members)
    return value is None or isinstance(value, int | float | str | bytes | type | PurePath | enum.Enum)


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
        key = step
        entries: Mapping[str, Any] = {}
        if step.startswith("["):
            key = ast.literal_eval(step[1:-1])
            if kind is dict or kind is Params:
                entries = value
        elif kind is type:
            if not step.startswith("__") and not hasattr(vars(value).get(step), "__get__"):
                entries = vars(value)
        else:
            plain = kind in (SimpleNamespace, argparse.Namespace) or hasattr(kind, "__dataclass_fields__")
            declared = getattr(kind, "__dataclass_fields__", (step,))
            computed = hasattr(inspect.getattr_static(kind, step, None), "__set__")
            if plain and step in declared and not computed:
                entries = getattr(value, "__dict__", {})
        if key not in entries:
            return steps[:taken], value
        value = entries[key]
    return steps, value


def _field(field: dataclasses.Field[Any]) -> tuple[object, ...]:
    defaults = [() if each is dataclasses.MISSING else (each,) for each in (field.default, field.default_factory)]
    return (field.name, *defaults, field.init, field.repr, field.compare, field.kw_only is True, dict(field.metadata))
