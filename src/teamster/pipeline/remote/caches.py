"""Finds the variables in which a slot keeps what an earlier call read, such as an `lru_cache` or a lazy global.

A call that uses such a cache opens no file, and yet depends on it. So the state that a function can reach is compared
before and after a call that reads files. Whatever changed is taken to hold them, and later calls that reach it inherit
the dependency.
"""

import functools
import gc
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from contextvars import ContextVar
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from teamster.pipeline.remote.recording import Found, Recording
from teamster.values import opens
from teamster.values.names import is_script, names_in
from teamster.values.project import file_of, is_installed

_MAX_OBJECTS = 5000
_MAX_MEMBERS = 200
_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
_CONTAINERS = (list, tuple, set, frozenset, deque)
_WRAPPERS = (functools.partial, MethodType, property, staticmethod, classmethod, SimpleNamespace)
# Other objects of libraries fill caches of their own all the time, which hold none of the project's files.
_LIBRARY_HOLDERS = frozenset({"Namespace", "_local", "Environment", "cached_property"})
_LRU_CACHE = type(functools.cache(len))
_EMPTY_LRU = (0, 0)
_names_in = functools.lru_cache(maxsize=4096)(names_in)


class CacheHolder(NamedTuple):
    """A variable or an object that could keep a value from one call to the next."""

    content: Hashable
    """Differs after any assignment to it."""
    variable: str
    """The global through which it was reached."""
    cached_code: CodeType | None = None
    hits: int = 0


Holders = dict[Hashable, CacheHolder]


class _Kept:
    def __init__(self, empty: Hashable) -> None:
        self.empty = empty
        self.reads: Found = {}
        self.calls = 0


class Caches:
    """Owns, for a whole slot, what each holder has kept. Holders go by id, so that this keeps none of them alive."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def reachable(self, holders: Holders) -> list[tuple[Hashable, Found, int]]:
        """Each holder that has kept something, with what that is and how many calls have added to it."""
        found = []
        for key in self._kept.keys() & holders.keys():
            kept = self._kept[key]
            if holders[key].content == kept.empty:  # it was cleared, or it is another object with the same id
                del self._kept[key]
            else:
                found.append((key, kept.reads, kept.calls))
        return found

    def inherited(self, before: Holders, after: Holders) -> Found:
        found: Found = {}
        for key, reads, _ in self.reachable(before):
            holder = before[key]
            if holder.cached_code is None or key not in after or after[key].hits != holder.hits:
                found |= reads
        return found

    def update(self, before: Holders, after: Holders, recording: Recording, own: Found, inherited: Found) -> None:
        for key, holder in after.items():
            # An `lru_cache` counts its miss before the first read, which is when `before` may have been taken.
            if key not in before or (
                before[key].content == holder.content and holder.cached_code not in recording.read_under
            ):
                continue
            reads = inherited | {name: own[name] for name in _read_for(holder, recording, own) if name in own}
            if not reads:
                continue
            kept = self._kept.setdefault(key, _Kept(before[key].content if holder.cached_code is None else _EMPTY_LRU))
            if not reads.keys() <= kept.reads.keys():
                kept.calls += 1
            kept.reads = reads | kept.reads


def _read_for(holder: CacheHolder, recording: Recording, own: Found) -> Iterable[str]:
    """The reads that may have gone into a holder: those of the function that fills it, if that can be told."""
    if holder.cached_code is not None:
        return recording.read_under.get(holder.cached_code, set()) | recording.read_in_threads
    fillers = [code for code in list(recording.read_under) if holder.variable in code.co_names]
    if not fillers or not recording.given_objects.isdisjoint(fillers):
        return own
    return recording.read_in_threads.union(*(recording.read_under[code] for code in fillers))


def find_holders(function: object, arguments: object, every_module: bool) -> Holders:
    search = _Search()
    search.visit(function)
    if every_module:
        for name in list(opens.imports):
            search.visit(sys.modules.get(name))
    search.visit(arguments, lasting=False)
    return search.holders


class _Search:
    def __init__(self) -> None:
        self.holders: Holders = {}
        self._seen: dict[int, object] = {}
        self._waiting: deque[tuple[Any, str, bool]] = deque()

    def visit(self, start: object, lasting: bool = True) -> None:
        """Arguments do not outlast their call, but the functions and classes among them do."""
        self._waiting = deque([(start, "", lasting)])
        limit = len(self._seen) + _MAX_OBJECTS
        while self._waiting and len(self._seen) < limit:
            value, variable, lasting = self._waiting.popleft()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            kind = type(value)
            if kind is _LRU_CACHE:
                self._lru_cache(value, variable)
            elif kind is FunctionType:
                self._function(value, variable)
            elif issubclass(kind, ModuleType):
                self._module(value, None)
            elif issubclass(kind, type):
                self._class(value, variable)
            else:
                self._object(value, variable, lasting)

    def _hold(self, key: Hashable, members: list[Any], variable: str, size: int = 0, lasting: bool = True) -> None:
        if lasting:
            self.holders[key] = CacheHolder((size, *map(id, members)), variable)
        self._waiting.extend((member, variable, lasting) for member in members if type(member) not in _ATOMS)

    def _lru_cache(self, wrapper: Any, variable: str) -> None:
        info, inner = wrapper.cache_info(), wrapper.__wrapped__
        code = getattr(inner, "__code__", None)
        if code is not None and is_installed(code.co_filename):
            code = None  # then it is not known which reads were its own
        self.holders[id(wrapper)] = CacheHolder((info.currsize, info.misses), variable, code, info.hits)
        self._waiting.append((inner, variable, True))

    def _function(self, function: FunctionType, variable: str) -> None:
        members = [*vars(function).values(), function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            members += gc.get_referents(cell)
        self._hold(id(function), members, variable)
        if is_installed(function.__code__.co_filename):
            return
        names = _names_in(function.__code__)
        self._variables(function.__globals__, names, names)
        if "globals" in names:
            self._hold(id(function.__globals__), [], "globals", len(function.__globals__))
        package = f"{function.__globals__.get('__package__') or ''}."
        for name in names:  # those that it imports
            prefixes = ["", *(package[: at + 1] for at, letter in enumerate(package) if letter == "." and at)]
            for prefix in prefixes:
                if prefix + name in opens.imports:
                    self._module(sys.modules.get(prefix + name), names)

    def _module(self, module: object, names: list[str] | None) -> None:
        if file_of(module) or (isinstance(module, ModuleType) and "__file__" not in vars(module)):
            is_searched = names is None or "getattr" in names
            if not is_searched or file_of(module):
                self._variables(vars(module), list(vars(module)) if is_searched else names or [], names)

    def _variables(self, variables: Mapping[str, Any], wanted: list[str], names: list[str] | None) -> None:
        for name in wanted:
            key = (id(variables), name)
            if _is_special(name):
                continue
            value = variables.get(name)
            if not issubclass(type(value), ModuleType):
                if key not in self.holders:
                    self._hold(key, [value], name)
            elif (visit := hash((id(value), id(names)))) not in self._seen:
                self._seen[visit] = names
                self._module(value, names)

    def _class(self, cls: type, variable: str) -> None:
        if _is_the_projects(cls):
            members = [value for name, value in vars(cls).items() if not _is_special(name) or callable(value)]
            self._hold(id(cls), [*members, *cls.__bases__, type(cls)], variable)

    def _object(self, value: Any, variable: str, lasting: bool) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            last = list(islice(reversed(dict.values(value)), _MAX_MEMBERS))
            self._hold(id(value), last, variable, dict.__len__(value), lasting)
        elif kind in _CONTAINERS:
            self._hold(id(value), list(islice(value, _MAX_MEMBERS)), variable, len(value), lasting)
        elif kind is ContextVar:
            # Its referents include its default.
            self._hold(id(value), [value.get(None), *gc.get_referents(value)], variable, 0, lasting)
        elif _may_hold_reads(kind):
            try:
                attributes = [object.__getattribute__(value, "__dict__")]
            except AttributeError:
                attributes = []
            self._hold(id(value), attributes + gc.get_referents(value)[:_MAX_MEMBERS], variable, 0, lasting)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _may_hold_reads(kind: type) -> bool:
    if issubclass(kind, _WRAPPERS) or kind.__name__ in _LIBRARY_HOLDERS or _is_the_projects(kind):
        return True
    is_cache = issubclass(kind, MutableMapping) or "cache" in kind.__name__.lower()
    return is_cache and kind.__module__ != "os"


def _is_the_projects(cls: type) -> bool:
    module = str(cls.__module__)
    return module in opens.imports or is_script(module)
