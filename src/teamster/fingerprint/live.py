"""Hashes live values, and notes the code and the files inside them."""

from __future__ import annotations

import functools
import inspect
import io
import os
import re
import sys
from pathlib import Path
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, Protocol

from teamster.fingerprint.graph import CodeNode
from teamster.fingerprint.lazy_attributes import is_filled_on_first_use
from teamster.fingerprint.lookup import Lookup
from teamster.fingerprint.objects import declarations_of, members_of, wrapped_by
from teamster.values.files import File
from teamster.values.hashing import Hasher, Parts, captured_by, named_parts
from teamster.values.names import code_name, is_standard

# `functools.wraps` copies these onto a wrapper.
_COPIED = frozenset({"__module__", "__doc__", "__annotations__", "__type_params__", "__signature__"})
_SETTINGS = (bool, int, float, str, type(None))
# No result depends on the state of these.
_STATELESS = frozenset({"_thread", "threading", "logging", "loguru", "structlog", "tqdm", "rich"})
_CACHE = re.compile(r"_.*(cache|memo)")
_GENERATORS = frozenset({"Random", "RandomState", "Generator", "SeedSequence"})


class CodeFollower(Protocol):
    """What the hasher asks about the code that it meets."""

    root: Path
    lookup: Lookup

    def by_name(self, code: object, node: CodeNode) -> str | None: ...
    def by_value(self, function: FunctionType, node: CodeNode) -> bytes: ...
    def module(self, module: ModuleType, node: CodeNode, label: str) -> object: ...
    def variable(self, name: str, value: object, opened: bool = False) -> CodeNode: ...
    def is_followed(self, code: FunctionType | type) -> bool: ...


class LiveHasher(Hasher):
    """Hashes one value on behalf of `node`, which it leads to all that is inside.

    A `reimported` value is one that a slot makes again by importing its module: what calls in this process have done to
    it does not count. `opened` is looked into even if it has a name to go by.
    """

    def __init__(
        self, follower: CodeFollower, node: CodeNode, label: str, reimported: bool = False, opened: object = None
    ) -> None:
        super().__init__(follower.root, self._note_file)
        self._follower = follower
        self._node = node
        self._label = label
        self._reimported = reimported
        self._opened = opened
        self.as_released = follower.lookup.as_released
        self.left_something_out = False
        self.met_the_environment = False
        self.met_a_lazy_attribute = False
        self.skips_lazy_attributes = False
        self._lazy: dict[tuple[type, str], bool] = {}

    def _note_file(self, file: File) -> bytes:
        self._node.files.add(file)
        return b""

    def plain_token(self, value: object) -> bytes | None:
        return None if _is_environment(value) else super().plain_token(value)

    def parts_of(self, value: Any) -> Parts:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if type(value) is Parts:  # taken apart by the caller
            return value
        if issubclass(kind, ModuleType):
            self._follower.module(value, self._node, self._label)
            return Parts("module", [value.__name__])
        if kind is functools.partial:
            bound = {"func": value.func, "args": value.args, "keywords": value.keywords}
            return named_parts("partial", bound) if value.args or value.keywords else self.parts_of(value.func)
        if callable(value) and (parts := self._code(value)):
            return parts
        if package in _STATELESS or (issubclass(kind, io.IOBase) and value in (sys.stdout, sys.stderr)):
            return Parts("plumbing", ())
        if _is_environment(value):
            self.met_the_environment = True
            self._node.untracked.add(f"{self._label} holds the whole environment, which is not tracked.")
            return Parts("environment", [{name: text for name, text in value.items() if os.getenv(name) != text}])
        if self._reimported and package in ("random", "numpy") and kind.__name__ in _GENERATORS:
            return self._leave_out("generator")  # the statement that seeds it counts
        if not self.as_released and (parts := self._same_in_every_python(value, package)):
            return parts
        if package == "teamster" and kind.__name__ in ("Pipeline", "Target", "Cluster"):
            self._node.untracked.add(
                f"{self._label} is or holds a {kind.__name__}, which is not followed. Pass targets as arguments."
            )
            return Parts(kind.__name__, ())
        return super().parts_of(value)

    def _leave_out(self, kind: str) -> Parts:
        self.left_something_out = True
        return Parts(kind, ())

    def _same_in_every_python(self, value: Any, package: str) -> Parts | None:
        """For common settings objects whose insides differ between versions of Python."""
        if self._reimported and package == "jinja2" and type(value).__name__ in ("Template", "LRUCache"):
            return self._leave_out("template")  # it keeps only the bytecode that it was compiled to
        configparser = sys.modules.get("configparser")
        if configparser is None or not issubclass(type(value), configparser.RawConfigParser):
            return None
        sections = {name: value.items(name, raw=True) for name in value.sections()}
        state = vars(value)
        options = [state.get("_interpolation"), state.get("optionxform"), list(value.converters)]
        own = {name: state[name] for name in sorted(state) if not name.startswith(("_", "get"))}
        return Parts("ConfigParser", [type(value), dict(value.defaults()), sections, options, own])

    def _code(self, code: Any) -> Parts | None:
        is_class, is_function = issubclass(type(code), type), type(code) is FunctionType
        wrapped = None if is_class else wrapped_by(code)
        if not is_class and not is_function and wrapped is None:
            return None
        if code is not self._opened and (name := self._follower.by_name(code, self._node)):
            return Parts("name", [name])
        if is_class and code is not self._opened and "<" not in code.__qualname__:
            self._node.edges.add(self._follower.variable(code.__qualname__, code, opened=True))
            return Parts("name", [code.__qualname__])
        if is_class:
            members = members_of(code, self._is_written)
            if not self.as_released:
                members = declarations_of(code) | members
                members.pop("__annotate_func__", None)  # since Python 3.14, it makes the declared types
            return named_parts("class", {"__qualname__": code.__qualname__, **members})
        if is_function and self._follower.is_followed(code):
            return named_parts("function", {"": self._follower.by_value(code, self._node), **bound_to(code)})
        if not is_function and self._follower.is_followed(type(code)):
            return None
        return self._made_by_library(code, wrapped)

    def _is_written(self, function: FunctionType) -> bool:
        """Whether the user wrote a method, as opposed to dataclasses, attrs or namedtuple."""
        generated = (
            "__create_fn__" in function.__code__.co_qualname
            or function.__code__.co_filename.startswith("<attrs")
            or str(function.__globals__.get("__name__")).startswith("namedtuple_")
        )
        return not generated and self._follower.is_followed(function)

    def _made_by_library(self, code: Any, wrapped: object) -> Parts:
        """A library's closure or wrapper. A wrapper's caches and compiled forms are left out."""
        is_function = type(code) is FunctionType
        maker = f"{code.__globals__.get('__name__')}:" if is_function else code_name(type(code))
        if not is_standard(maker):
            self._node.packages.add(maker.partition(":")[0].partition(".")[0])
        inside = captured_by(code) if is_function else dict(sorted(getattr(code, "__dict__", {}).items()))
        if wrapped is None:
            return named_parts("closure", {"": (maker, code.__code__.co_qualname), **inside})
        kept = {
            name: value
            for name, value in inside.items()
            if _is_setting(value) and not name.startswith("_") and "time" not in name and not is_standard(maker)
        }
        if isinstance(registry := getattr(code, "__dict__", {}).get("registry"), MappingProxyType):  # singledispatch
            kept["registry"] = frozenset(registry.items())
        return named_parts("wrapper", {"": maker.partition("._")[0], "__wrapped__": wrapped, **kept})

    def counts(self, owner: object, name: str, value: object) -> bool:
        if name in _COPIED or not super().counts(owner, name, value):
            return False
        if not self._reimported:
            return True
        if isinstance(inspect.getattr_static(type(owner), name, None), functools.cached_property):
            self.left_something_out = True
            return False
        if _CACHE.fullmatch(name) and isinstance(value, dict | None):
            self.left_something_out |= bool(value)
            return False
        if (key := (type(owner), name)) not in self._lazy:
            self._lazy[key] = is_filled_on_first_use(type(owner), name, self._follower.lookup)
        if self._lazy[key]:
            self.met_a_lazy_attribute = True
            return not self.skips_lazy_attributes
        return True

    def unhashable(self, value: object, error: Exception) -> Parts:
        self.left_something_out = True
        kind = type(value).__qualname__
        self._node.untracked.add(f"{self._label}{self.where()} is a {kind}, whose content cannot be hashed.")
        return Parts("unhashable", [type(value)])


def bound_to(function: FunctionType) -> dict[str, object]:
    """A function's closure variables, defaults and attributes."""
    bound = captured_by(function)
    bound.pop("__class__", None)
    attributes = {name: value for name, value in vars(function).items() if not name.startswith(("__", "_teamster"))}
    return (
        dict(sorted(bound.items()))
        | {f"{name}=": value for name, value in defaults_of(function).items()}
        | {f".{name}": attributes[name] for name in sorted(attributes)}
    )


def defaults_of(function: FunctionType) -> dict[str, object]:
    code, defaults = function.__code__, function.__defaults__ or ()
    positional = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _is_environment(value: object) -> bool:
    """`os.environ`, or a copy with a few changes such as one makes for a subprocess."""
    if type(value) is not dict or "PATH" not in value or not all(type(text) is str for text in value.values()):
        return value is os.environ
    return len(value.items() & os.environ.items()) > len(os.environ) / 2


def _is_setting(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_setting, value))
    return type(value) in _SETTINGS or type(value) is FunctionType
