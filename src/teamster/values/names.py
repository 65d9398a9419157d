"""Names for functions and classes that stay the same from one process to the next."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from teamster.values.project import file_of

SCRIPT = "__main__"
# Installed code is never run under a name that is missing from `sys.modules`, save for these oddities of Python's own.
_STANDARD = sys.stdlib_module_names | {"teamster"}


def is_script(module: str) -> bool:
    """Whether a module's code travels by value: `__main__`, a notebook, or a file run under a made-up name."""
    if module.partition(".")[0] in _STANDARD:
        return False
    if module.startswith("__") or module.partition(".")[0] not in sys.modules:
        return True
    cloudpickle = sys.modules.get("cloudpickle")
    return cloudpickle is not None and module in cloudpickle.list_registry_pickle_by_value()


def is_part_of_cloudpickle(value: object) -> bool:
    """Each function that travels by value is rebuilt by several of these, which cloudpickle is slow to recognise."""
    return (
        type(value) is FunctionType
        and value.__globals__.get("__name__") == "cloudpickle.cloudpickle"
        and ("<" not in value.__qualname__)
    )


def globals_of(module: str) -> dict[str, Any]:
    """Empty if the module is not imported."""
    return getattr(sys.modules.get(module), "__dict__", {})


def code_name(code: object) -> str:
    """`module:qualified.name`, with `__main__` for any script, and without the private modules of a library."""
    name = str(getattr(code, "__qualname__", None) or getattr(code, "__name__", type(code).__qualname__))
    module = getattr(code, "__module__", None)
    if not isinstance(module, str):
        return f":{name}"
    if is_script(module):
        return f"{SCRIPT}:{name}"
    if "._" in module and not file_of(sys.modules.get(module)):
        public = module.partition("._")[0]
        owner = name.partition(".")[0]
        original = globals_of(module).get(owner, code)
        if globals_of(public).get(owner) is original:
            module = public
    return f"{module}:{name}"


def is_standard(name: str) -> bool:
    """Whether a module, a dotted name or a `code_name` is part of Python or of Teamster."""
    return name.partition(":")[0].partition(".")[0] in _STANDARD


def bytecode(code: CodeType) -> tuple[object, ...]:
    """What a code object does, without its file and lines. It differs between versions of Python."""
    arguments = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & 0x2AC)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return (code.co_code, code.co_exceptiontable, code.co_consts, arguments, names)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """A code object, and all that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> list[str]:
    """Every global and attribute name that a code object or one inside it uses."""
    return sorted({name for each in codes_in(code) for name in each.co_names})
