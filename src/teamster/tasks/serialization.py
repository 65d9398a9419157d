"""Pickles functions and arguments when they are submitted, so that later changes to them do not reach the call."""

import dis
import functools
import io
import os
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from msgspec.msgpack import Ext

from teamster.model.resources import name_of
from teamster.protocol.messages import encode
from teamster.scheduler.blobs import Blob, Blobs
from teamster.tasks.snapshots import Snapshots, Taken, with_parents
from teamster.values import wire
from teamster.values.names import SCRIPT, codes_in, is_script, names_in
from teamster.worker.shell import mpi

LARGEST_ROW = 256 * 1024
_CACHED_FUNCTIONS = 256


class Shared:
    """A value from `Cluster.put`. Among a task's arguments it arrives as the value, which must not be changed."""

    def __init__(self, parcel: "Parcel", blob: Blob) -> None:
        self._parcel, self._blob = parcel, blob

    def __repr__(self) -> str:
        return f"<a value of {len(self._blob.data):,} bytes for a cluster's tasks>"


@dataclass(slots=True)
class Parcel:
    """What a pickle refers to."""

    blobs: list[Blob]
    futures: list[Future[Any]]
    imports: set[str]


class _ScriptNamespace(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return wire.new_script_namespace, (dict(self),)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, parcel: Parcel) -> None:
        super().__init__(file)
        self.parcel = parcel

    def reducer_override(self, value: object) -> Any:
        parcel = self.parcel
        if isinstance(value, Shared):
            parcel.blobs += [value._blob, *value._parcel.blobs]
            parcel.futures += value._parcel.futures
            parcel.imports |= value._parcel.imports
            return wire.fetch_blob, (value._blob.key, True)
        if isinstance(value, Future):
            parcel.futures.append(value)
            parcel.blobs.append(blob := result_blob(value))
            return wire.fetch_blob, (blob.key, False)
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, and with it the lines of tracebacks
            make, parts = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)
        if isinstance(value, FunctionType) and not _is_importable(value):
            parcel.imports.update(_imports_in(value.__code__))
            if is_script(value.__module__ or SCRIPT):
                self.globals_ref.setdefault(id(value.__globals__), _ScriptNamespace())
        return super().reducer_override(value)


def result_blob(future: Future[Any]) -> Blob:
    """The blob that will have a future's result. It is empty until then."""
    blob: Blob = vars(future).setdefault("_teamster_blob", Blob(os.urandom(16).hex(), b""))
    return blob


def pack(value: object, parcel: Parcel, what: str) -> bytes:
    buffer = io.BytesIO()
    try:
        _CallPickler(buffer, parcel).dump(value)
    except Exception as error:
        error.add_note(f"{what} cannot be pickled, so it cannot be sent. Make such objects inside the task.")
        raise
    return buffer.getvalue()


@dataclass(eq=False, slots=True)
class Code:
    """A function, pickled, with the modules that it is to run against."""

    name: str
    identity: Hashable
    """Calls with the same one are expected to take alike."""
    blob: Blob
    parcel: Parcel
    snapshot: Taken
    reusable: bool
    speaks_for_all: bool = False
    """In a gang, its result is rank 0's rather than a list by rank."""


class Packer:
    def __init__(self, blobs: Blobs, snapshots: Snapshots) -> None:
        self._blobs, self._snapshots = blobs, snapshots
        self._cache: dict[FunctionType, tuple[Code, list[tuple[Callable[[], object], object]]]] = {}

    def share(self, value: object) -> Shared:
        parcel = Parcel([], [], set())
        return Shared(parcel, self._blobs.of(pack(value, parcel, "The value given to put()")))

    def code(self, function: Callable[..., Any], reusable: bool = True) -> Code:
        name, parcel = name_of(function), Parcel([], [], set())
        blob = self._blobs.of(pack(function, parcel, f"Something that {name} refers to"))
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        compiled = getattr(inner, "__code__", None)
        identity = (name, compiled.co_filename, compiled.co_firstlineno) if compiled else name
        return Code(name, identity, blob, parcel, self._snapshots.current(parcel.imports), reusable, inner is mpi)

    def code_for_one_call(self, function: Any) -> Code:
        """As `code`, but a function is pickled again only if something that it refers to may have changed."""
        if type(function) not in (FunctionType, BuiltinFunctionType, type):
            return self.code(function, reusable=False)
        if function in self._cache:
            code, witnesses = self._cache[function]
            if code.snapshot is self._snapshots.current() and all(look() is seen for look, seen in witnesses):
                return code
        looks: list[Callable[[], object]] = []
        steady = _is_steady(function, looks, set())
        code = self.code(function, reusable=steady)
        if steady:
            if len(self._cache) >= _CACHED_FUNCTIONS:
                self._cache.clear()
            self._cache[function] = code, [(look, look()) for look in looks]
        return code

    def row(self, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> tuple[Any, int, Parcel | None]:
        """One call's arguments as `values.wire` has them, their size, and what they refer to, if anything."""
        if not kwargs and (size := size_of_atoms(args)) is not None and size <= LARGEST_ROW:
            return args, size, None
        parcel = Parcel([], [], set())
        data = pack((args, kwargs), parcel, f"An argument of {name}")
        if len(data) > LARGEST_ROW:
            parcel.blobs.append(blob := self._blobs.of(data))
            return Ext(wire.IN_BLOB, blob.key.encode()), len(data), parcel
        return Ext(wire.PICKLED, data), len(data), parcel if parcel.blobs or parcel.imports else None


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


def _is_steady(value: Any, looks: list[Callable[[], object]], seen: set[object]) -> bool:
    """Whether the pickle of `value` stays the same for as long as each of `looks` returns the same object."""
    kind = type(value)
    if kind in wire.ATOMS or kind is ModuleType:
        return True
    if kind is tuple:
        return all(_is_steady(item, looks, seen) for item in value)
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
    looks += [*own, functools.partial(getattr, value, "__code__")]
    try:
        return all(_is_steady(look(), looks, seen) for look in own)
    except ValueError:  # a cell that is still empty
        return False


@functools.lru_cache(maxsize=1024)
def _imports_in(outermost: CodeType) -> list[str]:
    names, module = [], ""
    for instruction in chain.from_iterable(map(dis.get_instructions, codes_in(outermost))):
        if instruction.opname == "IMPORT_NAME":
            names.append(module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM" and module:
            names.append(f"{module}.{instruction.argval}")
    return with_parents(names)
