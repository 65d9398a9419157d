"""How arguments and outcomes travel between the driver and a slot.

Both are MessagePack values, so that a million of them are read in one call. A row of arguments is an atom (the only
argument), a list of atoms, or an `Ext` with a pickle of `(args, kwargs)`. An outcome is an atom or an `Ext`. Each
pickle stands alone: no two calls share an object, and one that cannot be read spoils only its own call.
"""

import dataclasses
import functools
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from functools import reduce
from types import CodeType
from typing import Any

import cloudpickle
from msgspec import EncodeError, ValidationError, msgpack

from teamster.model.errors import TeamsterError
from teamster.values import buffers
from teamster.values.tracebacks import format_error

ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
UNENCODABLE = (OverflowError, UnicodeEncodeError, EncodeError)
"""Raised for the few atoms that MessagePack cannot hold: huge numbers and strings, and lone surrogates."""
_USUAL_ATOMS = msgpack.Decoder(list[int | float | str | bool | None])  # it cannot take both `str` and `bytes`

PICKLED = 1
FAILED = 2
IN_BLOB = 3
"""The data is the key of a blob that has the pickle."""
HELD = 4
"""The result stays on its worker. The data is a `Held`."""
LONGEST_TRACEBACK = 50_000


# A dataclass that is pickled by value would get a copy of this marker, which libraries then take for a default.
cloudpickle.Pickler.dispatch_table[type(dataclasses.MISSING)] = lambda _: (getattr, (dataclasses, "MISSING"))


class RemoteTraceback(Exception):
    """Set as the cause of a task's exception, to show where it was raised."""


class NeedsNewSlot(TeamsterError):
    """Raised by a call that cannot run in a slot that earlier calls have used. It then runs in a new one.

    In a new slot, and in a gang's rank, it is an ordinary failure.
    """


def fetch_blob(key: str, shared: bool) -> Any:
    """Stands in a pickle for a `put` value or another task's result."""
    return blob_reader(key, shared)


def _outside_a_slot(key: str, shared: bool) -> Any:
    raise TeamsterError("a value from put() or a future can be unpickled only in a task of its own cluster")


blob_reader: Callable[[str, bool], Any] = _outside_a_slot

script_namespaces: list[dict[str, Any]] = []
"""The globals of the functions unpickled by value since this was last cleared."""


def new_script_namespace(names: dict[str, Any]) -> dict[str, Any]:
    script_namespaces.append(names)
    return names


def code_with_source(make: Callable[..., CodeType], parts: tuple[Any, ...], lines: list[str]) -> CodeType:
    """Rebuild code from a notebook's cell, and let tracebacks and `inspect` find its lines."""
    code = make(*parts)
    linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    """A script's function under `functools.lru_cache`. Its cache starts empty."""
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # Sent back by value, a class of the script would replace the driver's own methods with copies.
        if isinstance(value, type) and value.__module__.startswith("__") and "<locals>" not in value.__qualname__:
            return _script_class, (value.__module__, value.__qualname__, cloudpickle.dumps(value))
        return super().reducer_override(value)


def _script_class(module: str, name: str, definition: bytes) -> Any:
    try:
        return reduce(getattr, name.split("."), sys.modules[module])
    except (AttributeError, KeyError):
        return pickle.loads(definition)


def pickle_result(value: object, large: buffers.LargeBuffers | None = None) -> bytes:
    """With `large`, large buffers are left out of the pickle and put there."""
    buffer = io.BytesIO()
    _ResultPickler(buffer, buffer_callback=None if large is None else large.take).dump(value)
    return buffer.getvalue()


def pickle_failure(error: BaseException) -> bytes:
    # The first frame is the slot's own loop.
    text = format_error(error, error.__traceback__ and error.__traceback__.tb_next)
    if len(text) > LONGEST_TRACEBACK:
        text = f"{text[: LONGEST_TRACEBACK // 2]}\n[...]\n{text[-LONGEST_TRACEBACK // 2 :]}"
    return pickle.dumps((_pickle_exception(error), text))


def _pickle_exception(error: BaseException) -> bytes | None:
    for form in (error, _Rebuilt(error, vars(error)), _Rebuilt(error, {})):
        try:
            data = pickle_result(form)
            copy = pickle.loads(data)
            if type(copy) is type(error) and (form is not error or str(copy) == str(error)):
                return data
        except Exception:
            continue
    return None


class _Rebuilt:
    """Pickles an exception without calling its constructor, whose arguments are often not its `args`."""

    def __init__(self, error: BaseException, state: dict[str, Any]) -> None:
        self.parts = (type(error), error.args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def unpickle_failure(data: bytes | memoryview) -> BaseException:
    pickled, text = pickle.loads(data)
    error: BaseException
    try:
        error = pickle.loads(pickled)
    except Exception:
        summary = text.rstrip().rpartition("\n")[2]
        error = TeamsterError(f"the task raised an exception that cannot be sent to the driver: {summary}")
    error.__cause__ = RemoteTraceback(f"in the task:\n\n{text.rstrip()}")
    return error


class Atoms(list[Any]):
    """Outcomes of which none is pickled, so that nobody need look at each."""


def decode_outcomes(count: int, outcomes: bytes) -> list[Any]:
    """Outcomes are written one after another; with an array's header in front they are one list."""
    data = b"\xdd" + count.to_bytes(4, "big") + outcomes
    try:
        return Atoms(_USUAL_ATOMS.decode(data))
    except ValidationError:
        decoded: list[Any] = msgpack.decode(data)
        return decoded


class Raised:
    """An outcome that is an exception."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


def open_outcome(code: int, data: bytes | memoryview) -> Any:
    """The value in an `Ext` outcome, or `Raised`."""
    if code == FAILED:
        return Raised(unpickle_failure(data))
    try:
        return buffers.loads(data)
    except Exception as error:
        error.add_note("The task finished, but the driver could not unpickle its result.")
        return Raised(error)
