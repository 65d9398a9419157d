"""Finds the modules that code could import, without running it. `fingerprint.scopes` does so exactly, from syntax."""

import dis
import functools
import re
from collections.abc import Iterable
from importlib.util import resolve_name
from types import CodeType

from teamster.values.names import codes_in

# Finding too much is harmless, and this is fifty times as fast as parsing.
_IMPORT = re.compile(rb"(?:^|[:;])[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([^)]*\)|(?:\\\n|[^\n#;])*)", re.M)
_LISTED_NAME = re.compile(rb"(?:^|[,(])[\s\\]*([\w.]+)")
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


@functools.lru_cache(maxsize=4096)
def imports_in_source(source: bytes, package: str) -> list[str]:
    """With their packages, and with names that may turn out not to be modules."""
    names = []
    for origin, listed in _IMPORT.findall(source):
        imported = [name.decode() for name in _LISTED_NAME.findall(re.sub(rb"#.*", b"", listed))]
        if origin:
            try:
                base = resolve_name(origin.decode(), package)
            except ImportError:
                continue
            imported = [base, *(f"{base}.{name}" for name in imported)]
        names += imported
    return with_parents(names)


@functools.lru_cache(maxsize=1024)
def imports_in_code(code: CodeType) -> dict[str, list[str]]:
    """Each module that an import statement names, with the names that are taken from it."""
    found: dict[str, list[str]] = {}
    taken: list[str] = []
    for inner in codes_in(code):
        if _IMPORT_NAME not in inner.co_code[::2]:  # most import nothing, and disassembling is slow
            continue
        for instruction in dis.get_instructions(inner):
            if instruction.opname == "IMPORT_NAME":
                taken = found.setdefault(instruction.argval, [])
            elif instruction.opname == "IMPORT_FROM":
                taken.append(instruction.argval)
    found.pop("", None)  # from . import name
    return found


@functools.lru_cache(maxsize=1024)
def modules_imported_by(code: CodeType) -> list[str]:
    """As `imports_in_source`, for a function that travels by value."""
    found = imports_in_code(code)
    return with_parents([*found, *(f"{module}.{name}" for module, names in found.items() for name in names)])


def with_parents(names: Iterable[str]) -> list[str]:
    return list({name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)} - {""})
