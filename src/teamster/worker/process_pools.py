"""Lets a task hand the script's own functions and classes to `multiprocessing`.

`multiprocessing` pickles them by name, but they came to the slot by value, and its `__main__` is not the script.
So they go on by value. In a child, all functions of one script share their globals, as they would in a module:
a pool's own initializer may set some for the calls. A forked child uses the globals that it has inherited.
"""

import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FrameType, FunctionType
from typing import Any

import cloudpickle

from teamster.values.names import is_script

Namespace = dict[str, Any]

_slot_pid: int | None = None
_namespaces: dict[int, Namespace] = {}
"""In a child: the script's globals, by the id that they have in the parent."""
_before_fork: dict[int, Namespace] = {}
_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
"""Those that were sent or received. Unpickling one again would replace its methods with copies."""


def support_script_functions() -> None:
    """Call this once in a slot."""
    global _slot_pid
    _slot_pid = os.getpid()
    _install()
    os.register_at_fork(before=_find_namespaces, after_in_parent=_before_fork.clear, after_in_child=_inherit_namespaces)


def _install() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]


def _is_script(namespace: Namespace) -> bool:
    name = namespace.get("__name__")
    return isinstance(name, str) and is_script(name)


def _find_namespaces() -> None:
    # A pool replaces its processes from another thread than the task's.
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame:
            if _is_script(frame.f_globals):
                _before_fork[id(frame.f_globals)] = frame.f_globals
            frame = frame.f_back


def _inherit_namespaces() -> None:
    _namespaces.update(_before_fork)
    _before_fork.clear()


class _ScriptPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the globals of the script's functions, so that the receiver can choose them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._ids: dict[int, int] = {}
        """From the id of what stands for a function's globals, to the id of those."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, FunctionType) and _is_script(value.__globals__):
            stand_in = self.globals_ref.setdefault(id(value.__globals__), {"__name__": value.__globals__["__name__"]})
            self._ids[id(stand_in)] = id(value.__globals__)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> tuple[int, str] | None:
        return (self._ids[id(value)], value["__name__"]) if id(value) in self._ids else None


class _ScriptUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        # The slot outlives its children, and the ids that they send mean nothing later.
        self._known = {} if os.getpid() == _slot_pid else _namespaces
        self._before: dict[int, Namespace] = {}

    def persistent_load(self, reference: tuple[int, str]) -> Namespace:
        number, name = reference
        namespace = self._known.setdefault(number, {"__name__": name})
        self._before.setdefault(number, dict(namespace))
        return namespace

    def load(self) -> Any:
        value = super().load()
        for number, before in self._before.items():  # what this process has assigned stays
            self._known[number].update(before)
        return value


def _reduce(pickler: ForkingPickler, value: object) -> Any:
    if not isinstance(value, FunctionType | type) or not is_script(value.__module__ or "__main__"):
        return NotImplemented
    if type(value) in getattr(pickler, "dispatch_table", ()):  # a reducer was registered for its metaclass
        return NotImplemented
    if getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value:
        return NotImplemented
    if isinstance(value, type):
        key = next((key for key, known in _classes.items() if known is value), None) or os.urandom(16)
        _classes[key] = value
        return _load_class, (key, _definition_of(value))
    is_global = value.__globals__.get(value.__qualname__) is value
    return _load_function, (id(value.__globals__), value.__qualname__ if is_global else None, _definition_of(value))


def _definition_of(value: FunctionType | type) -> bytes | str:
    """Its pickle, or else why it has none. A forked child needs none, and only the child knows that it is one."""
    file = io.BytesIO()
    try:
        _ScriptPickler(file).dump(value)
    except Exception as error:
        return f"{value.__qualname__} cannot be sent to another process, since it uses what cannot be pickled: {error}"
    return file.getvalue()


def _load_function(namespace: int, name: str | None, definition: bytes | str) -> Any:
    _install()
    known = _namespaces.get(namespace, {})
    if name is not None and name in known:
        return known[name]
    if isinstance(definition, str):
        return _failing(definition)
    return _ScriptUnpickler(definition).load()


def _failing(message: str) -> Callable[..., None]:
    """An error while a pool's process unpickles its call would make the pool wait forever, so the call raises it."""

    def fail(*args: object, **kwargs: object) -> None:
        raise pickle.PicklingError(message)

    return fail


def _load_class(key: bytes, definition: bytes | str) -> Any:
    _install()
    if known := _classes.get(key):
        return known
    if isinstance(definition, str):
        raise pickle.PicklingError(definition)
    loaded = _classes[key] = _ScriptUnpickler(definition).load()
    return loaded
