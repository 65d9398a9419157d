"""What imported modules hold, so that two imports of them can be compared.

A package that keeps a random seed, the time or its process id gives another digest at each import. Children of one
parent would all share that value, so such a package is never imported ahead.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from xxhash import xxh3_64

from teamster.worker.warm.plan import package_of

KNOWN = frozenset(
    {
        *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "psutil", "yaml", "markupsafe", "charset_normalizer"),
        *("dateutil", "joblib", "narwhals", "rich", "threadpoolctl", "xarray"),
    }
)
"""These are not examined. They keep nothing random that a result could depend on, but for NumPy's global generator.

Compiled code hides its state, so none is imported ahead from any other package.
"""
_STANDARD_PREFIXES = ("teamster.", "_sysconfigdata", "__mp_main__", "_cython_", "cython_runtime")
_DEPTH = 8
_ATOMS = (bool, int, float, complex, str, bytes, bytearray, type(None))
_SHOWN_BY_REPR = frozenset({"datetime", "decimal", "itertools", "pathlib", "uuid"})
_OF_THE_IMPORT_SYSTEM = frozenset({"__builtins__", "__spec__", "__loader__", "__warningregistry__"})


def is_compiled(module: object) -> bool:
    return isinstance(_members(module).get("__loader__"), ExtensionFileLoader)


def is_standard(name: str) -> bool:
    """Whether it is Python's or Teamster's, or holds what all Cython modules of a process share."""
    return package_of(name) in sys.stdlib_module_names or name.startswith(_STANDARD_PREFIXES)


def file_of_module(module: object) -> str | None:
    path = _members(module).get("__file__")
    return path if isinstance(path, str) else None


def unknown(names: Iterable[str]) -> list[str]:
    """Those of the loaded modules that are neither Python's, Teamster's nor known. Some have a second name."""
    found = []
    for name in names:
        names_of_it = name, str(_members(sys.modules.get(name)).get("__name__", name))
        if not any(package_of(each) in KNOWN or is_standard(each) for each in names_of_it):
            found.append(name)
    return found


def digest_of(names: Iterable[str]) -> int:
    digest, seen = xxh3_64(), {}
    queue: deque[tuple[object, int]] = deque((_members(sys.modules.get(name)), 0) for name in sorted(names))
    packages = {package_of(name) for name in names}
    while queue:
        value, depth = queue.popleft()
        kind = type(value)
        if issubclass(kind, _ATOMS):
            digest.update(_spelled(value))
        elif id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value
            queue += [(part, depth + 1) for part in _parts(value, kind, packages)]
    return digest.intdigest()


def _spelled(atom: Any) -> bytes:
    base: Any = next(base for base in _ATOMS if issubclass(type(atom), base))
    return (hex(atom) if base is int else base.__repr__(atom)).encode(errors="backslashreplace") + b"\0"


def _members(value: object) -> dict[Any, Any]:
    """This runs none of the object's own code, which could wake a lazy module."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _parts(value: Any, kind: type, packages: set[str]) -> list[Any]:
    """In an order that depends neither on the process's hash seed nor on addresses."""
    home = package_of(str(kind.__module__))
    if issubclass(kind, dict):
        named = {key: each for key, each in dict.items(value) if type(key) is str and key not in _OF_THE_IMPORT_SYSTEM}
        return [len(named), *(named[key] for key in sorted(named))]
    if kind in (list, tuple, deque, set, frozenset):
        texts = sorted(each for each in value if type(each) is str)
        return [len(value), *texts, *(() if kind in (set, frozenset) else (e for e in value if type(e) is not str))]
    if issubclass(kind, type):
        return [dict(vars(value))] if package_of(str(vars(value).get("__module__"))) in packages else []
    if kind is FunctionType:
        is_own = package_of(str(value.__module__)) in packages
        return [value.__defaults__, value.__kwdefaults__, value.__closure__] if is_own else []
    if kind is CellType:
        return [value.cell_contents] if value != CellType() else []
    if kind in (MethodType, BuiltinMethodType):
        return [value.__self__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, random.Random):
        is_shared = value is getattr(random.random, "__self__", None) or issubclass(kind, random.SystemRandom)
        return [] if is_shared else [hash(random.Random.getstate(value)[1])]
    if home == "numpy":
        return _numpy_parts(value)
    if home in _SHOWN_BY_REPR:
        return [repr(value)]
    if issubclass(kind, ModuleType) or home in ("logging", "threading", "typing", "weakref", "_weakrefset"):
        return []
    with_slots = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    slots = [member for members in with_slots for member in members.values() if type(member) is MemberDescriptorType]
    return [_members(value), *(_in_slot(slot, value) for slot in slots), *(value if issubclass(kind, tuple) else ())]


def _in_slot(slot: Any, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return None


def _numpy_parts(value: Any) -> list[Any]:
    numpy, generators = sys.modules["numpy"], sys.modules.get("numpy.random")
    if isinstance(value, numpy.ndarray | numpy.generic):
        return [] if value.dtype.hasobject else [xxh3_64(value.tobytes()).intdigest()]
    if generators is None or value is generators.random.__self__:
        return []
    if isinstance(value, generators.RandomState):
        return [value.get_state(legacy=False)]
    if isinstance(value, generators.Generator):
        return [value.bit_generator]
    return [value.state] if isinstance(value, generators.BitGenerator | generators.SeedSequence) else []
