"""Hashes of values by content, the same in every process and every version of Python.

Each value becomes a token. Numbers, text and None are their MessagePack form; anything else is a digest of its kind and
of its parts' tokens, so it does not matter whether equal parts are shared or copied. Stores keep these hashes: a change
to the method makes every target outdated.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

from teamster.model.errors import TeamsterError
from teamster.values.arrays import CONTENT, UNUSUAL_LEVELS
from teamster.values.files import File
from teamster.values.names import bytecode, code_name, is_script, is_standard, names_in
from teamster.values.project import file_of

_encode = msgspec.msgpack.Encoder().encode
_ATOMS = frozenset({int, float, str, bool, type(None)})
_FLAT: dict[type, bytes] = {tuple: b"\xc1(", list: b"\xc1[", dict: b"\xc1{"}  # MessagePack never uses the byte C1
_DIGEST = b"\xc1#"
# `random.gauss` and SciPy's distributions hold these, whose state is different in every process.
_SHARED_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
# Attributes that libraries fill in as a value is used: sparse matrices, and `numpy.vectorize`.
_SCRATCH = frozenset({"_has_sorted_indices", "_has_canonical_format", "_ufunc"})
_DEEPEST = 1_000_000
_MAX_REVISITS = 20_000


class UnhashableValue(TeamsterError):
    """Part of a value has no content that could be compared with a later run's."""


def hash_value(value: object, root: Path | None = None) -> bytes:
    """Hash a value into 16 bytes.

    Types count (1, 1.0 and True differ), and so does the order of a dict, which any code that loops over it can see.
    Absolute paths under `root` count as relative to it. Files, functions and classes count by name.
    """
    token = _plain_token(value, _prefixes(root))
    if token is None:
        return Hasher(root).digest(value)
    return xxh3_128_digest(token)


@functools.lru_cache(maxsize=16)
def _prefixes(root: Path | None) -> tuple[str, ...]:
    if root is None:
        return ()
    return tuple({f"{form(root)}/" for form in (os.path.abspath, os.path.realpath)} - {"//"})


@functools.lru_cache(maxsize=16)
def _pattern(prefixes: tuple[str, ...]) -> re.Pattern[str]:
    """The project's folder, where a path starts with it: also inside a command line or a URL."""
    folders = "|".join(re.escape(prefix[:-1]) for prefix in sorted(prefixes, key=len, reverse=True))
    return re.compile(rf"(?<![\w.~-])(?:{folders or '(?!)'})(?![\w.~-])")


def _mentions(text: str, prefixes: tuple[str, ...]) -> bool:
    return any(prefix[:-1] in text for prefix in prefixes) and _pattern(prefixes).search(text) is not None


def _plain_token(value: Any, prefixes: tuple[str, ...]) -> bytes | None:
    """The quick way, for a number, a text, or a flat collection of them."""
    kind = type(value)
    try:
        if kind in _ATOMS:
            return None if kind is str and "/" in value and _mentions(value, prefixes) else _encode(value)
        if kind not in _FLAT:
            return None
        items = [*value, *value.values()] if kind is dict else value
        if _ATOMS.issuperset(map(type, items)):
            token = _FLAT[kind] + _encode(value)
            if 47 in token and any(type(item) is str and _mentions(item, prefixes) for item in items):  # a slash
                return None
            return token if len(token) < 64 else _DIGEST + xxh3_128_digest(token)
    except (OverflowError, UnicodeEncodeError):
        pass
    return None


class Parts(NamedTuple):
    """What a value consists of. `names` are how to get at each part, for messages."""

    kind: str
    values: Iterable[object]
    names: Sequence[str] | None = None
    ordered: bool = True


def named_parts(kind: str, parts: dict[str, Any]) -> Parts:
    return Parts(f"{kind} {' '.join(parts)}", parts.values(), list(parts))


class _Frame:
    """A value whose parts are being hashed."""

    __slots__ = ("cyclic_before", "parts", "reaches", "rest", "tokens", "value")

    def __init__(self, value: object, parts: Parts, depth: int, cyclic_before: int) -> None:
        self.value = value
        self.parts = parts
        self.rest = iter(parts.values)
        self.tokens: list[bytes] = []
        self.reaches = depth  # the outermost frame that anything inside refers back to
        self.cyclic_before = cyclic_before


class Hasher:
    """Hashes one value. It keeps a stack of its own, so depth is no obstacle.

    A `File` counts as its path and what `on_file` returns. Functions and classes, those of instances too, count as what
    `on_code` returns. Without it they count by name, and `on_name` is told the names that belong to neither Python nor
    Teamster.
    """

    as_released = False
    """Whether to give the digests of release 0.1.0, in order to recognise what that stored."""

    def __init__(
        self,
        root: Path | None = None,
        on_file: Callable[[File], bytes] | None = None,
        on_code: Callable[[object], bytes] | None = None,
        on_name: Callable[[str], object] | None = None,
    ) -> None:
        self._prefixes = _prefixes(root)
        self._on_file = on_file
        self._on_code = on_code
        self._on_name = on_name
        self._stack: list[_Frame] = []
        self._depths: dict[int, int] = {}
        self._done: dict[int, tuple[bytes, object]] = {}  # holding the value keeps its id from being used again
        self._cyclic: dict[int, tuple[bytes, object]] = {}  # done, but valid only along this path through the cycle
        self._forgotten: dict[int, object] = {}
        self._revisits = 0

    def digest(self, value: object) -> bytes:
        stack = self._stack
        outside = _Frame(None, Parts("", [value]), 0, 0)
        stack.append(outside)
        while not outside.tokens:
            frame = stack[-1]
            for part in frame.rest:
                if not frame.parts.ordered:
                    self._forget_cycles(frame)
                token = self.plain_token(part) or self._enter(part, frame)
                if token is None:
                    break
                frame.tokens.append(token)
            else:
                if frame is not outside:
                    self._leave()
        stack.clear()
        return xxh3_128_digest(outside.tokens[0])

    def plain_token(self, value: object) -> bytes | None:
        """None for a value that has to go through `parts_of`."""
        return _plain_token(value, self._prefixes)

    def _enter(self, value: object, outer: _Frame) -> bytes | None:
        """The token of a value that was met before; else start on it."""
        key, depth = id(value), len(self._stack)
        if key in self._done:
            return self._done[key][0]
        if key in self._depths:
            outer.reaches = min(outer.reaches, self._depths[key])
            return b"\xc1^" + _encode(depth - self._depths[key])
        if key in self._cyclic:
            outer.reaches = 0
            return self._cyclic[key][0]
        self._revisits += key in self._forgotten
        if depth > _DEEPEST:
            raise UnhashableValue(f"Cannot hash a {type(value).__qualname__} that is nested over {_DEEPEST:,} deep.")
        self._stack.append(_Frame(value, self.parts_of(value), depth, len(self._cyclic)))
        self._depths[key] = depth
        return None

    def _leave(self) -> None:
        frame = self._stack.pop()
        outer, key = self._stack[-1], id(frame.value)
        if not frame.parts.ordered:
            self._forget_cycles(frame)
            frame.tokens.sort()
        kind = frame.parts.kind.encode(errors="surrogatepass")
        token = _DIGEST + xxh3_128_digest(b"".join([_encode(kind), *frame.tokens]))
        outer.tokens.append(token)
        if frame.reaches < self._depths.pop(key):
            outer.reaches = min(outer.reaches, frame.reaches)
            self._cyclic[key] = (b"\xc1@" + _encode(len(self._cyclic)), frame.value)
        else:
            self._done[key] = (token, frame.value)

    def _forget_cycles(self, frame: _Frame) -> None:
        """Let each member of a set see a cycle afresh, since their order is chance.

        In a dense web that takes exponential time. There the hash may differ for equal values, never the reverse.
        """
        while len(self._cyclic) > frame.cyclic_before and self._revisits < _MAX_REVISITS:
            key, (_, value) = self._cyclic.popitem()
            self._forgotten[key] = value

    def parts_of(self, value: Any) -> Parts:
        kind = type(value)
        if kind is dict:
            return Parts("dict", chain.from_iterable(value.items()))
        if kind is list or kind is tuple:
            return Parts(kind.__name__, value)
        if kind is set or kind is frozenset:
            return Parts(kind.__name__, value, ordered=False)
        if kind is int:
            return Parts(f"int {value:x}", ())
        if kind is str:
            pieces = _pattern(self._prefixes).split(value)
            return Parts("rooted", pieces) if len(pieces) > 1 else Parts(f"str {value}", ())
        if kind in (bytes, bytearray, memoryview):
            layout = (value.format, value.shape) if kind is memoryview else ()
            data = value.tobytes() if kind is memoryview and not value.c_contiguous else value
            return Parts(f"{kind.__name__} {xxh3_128(data).hexdigest()}", layout)
        if issubclass(kind, File):
            path = os.path.normpath(self._relative(str(value)))
            return Parts("File", (path, self._on_file(value).hex() if self._on_file else ""))
        if issubclass(kind, PurePath):
            return Parts("Path", [self._relative(str(value)) or "."])
        if issubclass(kind, type | FunctionType):
            return Parts("code", [self._on_code(value).hex()]) if self._on_code else self._by_name(value)
        if issubclass(kind, ModuleType):
            return Parts("module", [value.__name__])
        if kind is CodeType:
            return Parts("bytecode", bytecode(value))
        if issubclass(kind, enum.Enum):
            return named_parts("enum", {"__class__": kind, "name": value.name, "value": value.value})
        if issubclass(kind, set | frozenset):
            return Parts("set of a subclass", (kind, frozenset(value), getattr(value, "__dict__", None)))
        if issubclass(kind, tuple) and hasattr(kind, "_fields") and not getattr(value, "__dict__", None):
            return named_parts("namedtuple", {"__class__": kind, **dict(zip(kind._fields, value, strict=False))})
        for module, name in _SHARED_GENERATORS:
            if value is getattr(sys.modules.get(module), name, self):
                return Parts("generator of", [module])
        return self._array_parts(value) or self._reduced(value)

    def _relative(self, path: str) -> str:
        for prefix in self._prefixes:
            if f"{path}/".startswith(prefix):
                return path[len(prefix) :] if path != prefix else "./"
        return path

    def _note_name(self, name: str) -> None:
        if self._on_name and not is_standard(name):
            self._on_name(name)

    def name_of(self, code: Any) -> str:
        return code_name(code)

    def _by_name(self, code: Any) -> Parts:
        name = self.name_of(code)
        self._note_name(name)
        if isinstance(code, type) or "<" not in name:
            return Parts("name", [name])
        # The name of a lambda or a closure does not tell it from its siblings.
        parts = {"__name__": name, "__defaults__": code.__defaults__, "__kwdefaults__": code.__kwdefaults__}
        parts |= captured_by(code)
        module = str(code.__globals__.get("__name__"))
        if is_script(module) or file_of(sys.modules.get(module)):
            names = names_in(code.__code__)
            used = {name: code.__globals__[name] for name in names if name in code.__globals__ and name[:2] != "__"}
            parts |= {"__code__": code.__code__, **used}
            for imported in filter(file_of, used.values()):
                for attribute in vars(imported).keys() & names:
                    self._note_name(f"{imported.__name__}:{attribute}")
        return named_parts("closure", parts)

    def _array_parts(self, value: object) -> Parts | None:
        if (package := _array_package(cast(Hashable, type(value)))) is None:
            return None
        content = CONTENT[package](value)
        if content and self.as_released:
            content.pop(UNUSUAL_LEVELS, None)
        return None if content is None else named_parts(package, content)

    def _reduced(self, value: Any) -> Parts:
        """Take an object apart as pickle would."""
        try:
            reduced = _reduce(value)
        except Exception as error:
            return self.unhashable(value, error)
        if isinstance(reduced, str):  # pickled by name
            owner = getattr(value, "__module__", None)
            owner = owner if isinstance(owner, str) else type(value).__module__
            if self._on_code and hasattr(value, "__wrapped__"):
                return Parts("code", [self._on_code(value).hex()])
            if hasattr(value, "__wrapped__"):
                self._note_name(self.name_of(value))
            return Parts("global", ["" if is_script(owner) else owner.partition("._")[0], reduced])
        padded: list[Any] = [*reduced, None, None, None]
        maker, arguments, state, items, pairs = padded[:5]
        parts: dict[str, Any] = {"": (maker, *arguments)}
        if isinstance(state, tuple) and len(state) == 2 and all(_is_attributes(half or {}) for half in state):
            state = {**(state[0] or {}), **(state[1] or {})}  # a __dict__ and __slots__
        if _is_attributes(state):
            # The order in which attributes were set is not content; a __getstate__ may return a dict whose order is.
            own = getattr(type(value), "__getstate__", None) is object.__getstate__
            names = sorted(state) if own else state
            parts |= {name: state[name] for name in names if self.counts(value, name, state[name])}
        elif state is not None:
            parts["__getstate__()"] = state
        if items is not None:
            parts["[]"] = list(items)
        if pairs is not None:
            parts["{}"] = [tuple(pair) for pair in pairs]
        return named_parts("object", parts)

    def counts(self, owner: object, name: str, value: object) -> bool:
        """Whether an attribute is part of its owner's content."""
        return name not in _SCRATCH

    def unhashable(self, value: object, error: Exception) -> Parts:
        where = self.where()
        raise UnhashableValue(
            f"Cannot hash the {type(value).__qualname__}{f' at value{where}' if where else ''} ({error}). "
            "Arguments and results are compared by content, so they must be picklable: pass what it is made from, "
            "such as a path or settings, and make it inside the task."
        ) from error

    def where(self) -> str:
        """The way from the whole value to the part at hand."""
        steps = []
        for frame in self._stack[1:]:
            index, parts = len(frame.tokens), frame.parts
            if parts.names is not None:
                steps.append(f".{parts.names[index]}" if parts.names[index][:1].isidentifier() else "")
            elif type(frame.value) is dict:
                steps.append(f"[{list(frame.value)[index // 2]!r}]" if index % 2 else ".keys()")
            else:
                steps.append(f"[{index}]" if parts.ordered else "{...}")
        return "".join(steps if len(steps) <= 12 else [*steps[:6], " ... ", *steps[-6:]])


def captured_by(function: FunctionType) -> dict[str, object]:
    """The variables of a closure that have a value."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:
            continue
    return captured


@functools.lru_cache(maxsize=1024)
def _array_package(kind: type) -> str | None:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return next((package for package in ("torch", "pandas", "numpy") if package in packages), None)


def _is_attributes(state: Any) -> bool:
    return type(state) is dict and all(type(name) is str and name.isidentifier() for name in state)


def _reduce(value: Any) -> Any:
    # Importing Dask registers reducers for exceptions, which would give a driver other hashes than its slots.
    if not isinstance(value, BaseException) and (reducer := copyreg.dispatch_table.get(type(value))):
        return reducer(value)
    try:
        return value.__reduce_ex__(4)
    except Exception:
        import cloudpickle  # it knows dict views, mapping proxies and more

        if reducer := cloudpickle.Pickler.dispatch_table.get(type(value)):
            return reducer(value)
        raise
