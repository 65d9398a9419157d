"""Pickles functions and arguments when they are submitted, so that later changes to them do not reach the call."""

import functools
import io
import linecache
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from msgspec.msgpack import Ext

from teamster.model.errors import ConfigError
from teamster.model.initializer import Initializer
from teamster.model.resources import name_of
from teamster.protocol.messages import encode
from teamster.scheduler.blobs import Blob, Blobs
from teamster.scheduler.chunks import PickledFunction
from teamster.scheduler.held.records import ResultBlob
from teamster.tasks.large_arrays import LargeArrays
from teamster.tasks.snapshots import Snapshots
from teamster.tasks.unpicklable import locate_unpicklable
from teamster.values import wire
from teamster.values.buffers import LargeBuffers
from teamster.values.imports import modules_imported_by
from teamster.values.names import SCRIPT, is_part_of_cloudpickle, is_script, names_in
from teamster.worker.shell import mpi

LARGEST_ROW = 256 * 1024
_CACHED_FUNCTIONS = 256
_LRU_WRAPPER: type = type(functools.cache(abs))

Variables = list[tuple[str, object]]


class Shared:
    """A value from `Cluster.put`. Among a task's arguments it arrives as the value, which must not be changed."""

    def __init__(self, references: "References", blob: Blob, is_copied: bool = False) -> None:
        self.references, self.blob = references, blob
        self.is_copied = is_copied
        """Whether each call unpickles a copy of its own, which it may change."""

    def __repr__(self) -> str:
        return f"<a value of {len(self.blob.data):,} bytes for a cluster's tasks>"


@dataclass(slots=True)
class References:
    """What a pickle refers to."""

    blobs: list[Blob]
    futures: list[Future[Any]]
    imports: set[str]


StandIn = Callable[[object], Shared | None]
"""Gives what is to be pickled in place of an object, if anything."""


class _ScriptNamespace(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return wire.new_script_namespace, (dict(self),)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        references: References,
        stand_in: StandIn | None = None,
        large: LargeBuffers | None = None,
    ) -> None:
        super().__init__(file, buffer_callback=None if large is None else large.take)
        self.references, self._stand_in = references, stand_in

    def reducer_override(self, value: object) -> Any:
        if is_part_of_cloudpickle(value):
            return NotImplemented
        references = self.references
        if self._stand_in:
            value = self._stand_in(value) or value
        if isinstance(value, Shared):
            references.blobs += [value.blob, *value.references.blobs]
            references.futures += value.references.futures
            references.imports |= value.references.imports
            return wire.fetch_blob, (value.blob.key, not value.is_copied)
        if isinstance(value, Future):
            references.futures.append(value)
            references.blobs.append(blob := result_blob(value))
            return wire.fetch_blob, (blob.key, False)
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, and with it the lines of tracebacks
            make, parts = self.dispatch_table[CodeType](value)
            parts = tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)
            if lines := _lines_of_cell(value.co_filename):
                return wire.code_with_source, (make, parts, lines)
            return make, parts
        if isinstance(value, _LRU_WRAPPER) and is_script(value.__module__ or SCRIPT):  # else it is pickled by name
            cached: Any = value
            return wire.with_cache, (cached.__wrapped__, cached.cache_parameters())
        if isinstance(value, FunctionType) and not _is_importable(value):
            references.imports.update(modules_imported_by(value.__code__))
            if is_script(value.__module__ or SCRIPT):
                self.globals_ref.setdefault(id(value.__globals__), _ScriptNamespace())
        return super().reducer_override(value)


def _lines_of_cell(file: str) -> list[str] | None:
    """A notebook's cell has no file. IPython keeps its lines in `linecache`, with no time stamp."""
    match linecache.cache.get(file):
        case (_, None, list(lines), _):
            return lines
    return None


def result_blob(future: Future[Any]) -> ResultBlob:
    """The blob that will have a future's result. It is empty until then."""
    blob: ResultBlob = vars(future).setdefault("_teamster_blob", ResultBlob(os.urandom(16).hex()))
    return blob


def pack(
    value: object,
    references: References,
    what: str,
    variables: Callable[[], Variables] | None = None,
    stand_in: StandIn | None = None,
    large: LargeBuffers | None = None,
) -> bytes:
    """`what` describes the value for an error. If it holds several of the user's, `variables` gives them with names.

    With `large`, which is to be empty, the result is for `buffers.loads`, and a slot can map its large arrays.
    """
    buffer = io.BytesIO()
    try:
        _CallPickler(buffer, references, stand_in, large).dump(value)
    except Exception as error:
        error.add_note(f"{what} cannot be pickled, so it cannot be sent. Make such objects inside the task.")
        for name, part in variables() if variables else [("", value)]:
            if not _can_pickle(part) and (place := locate_unpicklable(part, _can_pickle, name)):
                error.add_note(f"It is {place}.")
                break
        raise
    return b"".join(large.parts_with(buffer.getvalue())) if large else buffer.getvalue()


def _can_pickle(value: object) -> bool:
    try:
        _CallPickler(io.BytesIO(), References([], [], set())).dump(value)
    except Exception:
        return False
    return True


def _named_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variables:
    return [*((f"args[{position}]", value) for position, value in enumerate(args)), *kwargs.items()]


@dataclass(eq=False, slots=True)
class Code:
    """A pickled function, and what its pickle refers to."""

    name: str
    function: PickledFunction
    references: References


class Packer:
    """Pickles functions and arguments in the user's threads. It owns a cache of the functions that cannot change."""

    def __init__(self, blobs: Blobs, snapshots: Snapshots) -> None:
        self._blobs, self._snapshots = blobs, snapshots
        self._cache: dict[FunctionType, tuple[Code, list[tuple[Callable[[], object], object]]]] = {}

    def share(self, value: object) -> Shared:
        references = References([], [], set())
        data = pack(value, references, "The value given to put()", large=LargeBuffers())
        return Shared(references, self._blobs.of(data))

    def share_call(self, call: object, arrays: LargeArrays) -> Shared:
        """A stand-in for one call's data. The large arrays in it travel apart, once to each worker."""

        def share(value: object, stand_in: StandIn | None = None) -> Shared:
            references = References([], [], set())
            data = pack(value, references, "A function or one of its arguments", None, stand_in, LargeBuffers())
            return Shared(references, self._blobs.of(data), is_copied=True)

        return share(call, lambda value: arrays.stand_in(value, share))

    def code(self, function: Callable[..., Any], reusable: bool = True) -> Code:
        name, references = name_of(function), References([], [], set())
        blob = self._blobs.of(pack(function, references, f"Something that {name} refers to"))
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        compiled = getattr(inner, "__code__", None)
        identity = (name, compiled.co_filename, compiled.co_firstlineno) if compiled else name
        snapshot = self._snapshots.current(references.imports)
        return Code(name, PickledFunction(name, identity, blob, snapshot, reusable, inner is mpi), references)

    def code_for_one_call(self, function: Any) -> Code:
        """As `code`, but a function is pickled again only if something that it refers to may have changed."""
        if type(function) not in (FunctionType, BuiltinFunctionType, type):
            return self.code(function, reusable=False)
        if cached := self._cache.get(function):
            code, seen = cached
            is_unchanged = not seen or all(get() is value for get, value in seen)
            if is_unchanged and code.function.snapshot is self._snapshots.current():
                return code
        getters: list[Callable[[], object]] = []
        is_constant = _is_constant(function, getters, set())
        code = self.code(function, reusable=is_constant)
        if is_constant:
            if len(self._cache) >= _CACHED_FUNCTIONS:
                self._cache.clear()
            self._cache[function] = code, [(get, get()) for get in getters]
        return code

    def initializer(self, given: Initializer) -> Initializer:
        """The same, pickled as it is now. If something that it refers to has changed, its tasks get new slots."""
        if isinstance(given.function, str):
            self._snapshots.current([given.function.partition(":")[0]])
            blob = self._blobs.of(cloudpickle.dumps(given.function))
            return Initializer(given.function, blob.key, (blob,))
        code = self.code_for_one_call(given.function)
        if code.references.futures:
            raise ConfigError(f"the initializer {code.name} refers to a future; give it the future's result() instead")
        blob = code.function.blob
        return Initializer(given.function, blob.key, (blob, *map(self._blobs.offer, code.references.blobs)))

    def row(self, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> tuple[Any, int, References | None]:
        """One call's arguments as `values.wire` has them, their size, and what they refer to, if anything."""
        if not kwargs and (size := size_of_atoms(args)) is not None and size <= LARGEST_ROW:
            return args, size, None
        return self._pickled_row(args, kwargs, name)

    def _pickled_row(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
    ) -> tuple[Ext, int, References | None]:
        references = References([], [], set())
        what = f"An argument of {name}"
        data = pack((args, kwargs), references, what, lambda: _named_arguments(args, kwargs), None, LargeBuffers())
        if len(data) > LARGEST_ROW:
            references.blobs.append(blob := self._blobs.of(data))
            return Ext(wire.IN_BLOB, blob.key.encode()), len(data), references
        return Ext(wire.PICKLED, data), len(data), references if references.blobs or references.imports else None


def size_of_atoms(rows: tuple[Any, ...] | list[Any], nested: bool = False) -> int | None:
    """The encoded size of values that need no pickling, and cannot change. None if any of them is not such."""
    if not wire.ATOMS.issuperset(map(type, chain.from_iterable(rows) if nested else rows)):
        return None
    try:
        return len(encode(rows))
    except wire.UNENCODABLE:
        return None


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", None) or SCRIPT
    return getattr(sys.modules.get(module), value.__qualname__, None) is value and not is_script(module)


def _is_constant(value: Any, getters: list[Callable[[], object]], seen: set[object]) -> bool:
    """Whether the pickle of `value` stays the same for as long as each of `getters` returns the same object."""
    kind = type(value)
    if kind in wire.ATOMS or kind is ModuleType:
        return True
    if kind is tuple:
        return all(_is_constant(item, getters, seen) for item in value)
    if kind not in (FunctionType, BuiltinFunctionType, type):
        return False
    if _is_importable(value) or value in seen:
        return True
    if kind is not FunctionType or value.__kwdefaults__ or vars(value).keys() - {"__teamster_request__"}:
        return False
    seen.add(value)
    names = names_in(value.__code__)
    own: list[Callable[[], object]] = [functools.partial(value.__globals__.get, name) for name in names]
    own += [functools.partial(getattr, value, "__defaults__")]
    own += [functools.partial(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
    getters += [*own, functools.partial(getattr, value, "__code__")]
    try:
        return all(_is_constant(get(), getters, seen) for get in own)
    except ValueError:  # a cell that is still empty
        return False
