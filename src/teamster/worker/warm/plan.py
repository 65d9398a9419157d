"""The imports of a task, and the conditions that a package may read as it is imported."""

import ctypes
import itertools
import os
import sys
from collections.abc import Callable
from importlib import _bootstrap
from typing import Any

from msgspec import Struct

from teamster.values.opens import working_directory
from teamster.values.variables import SLOT_VARIABLE

Importer = Callable[[str, Any], Any]
_C_VARIABLES = ctypes.POINTER(ctypes.c_char_p)


class Conditions(Struct):
    variables: dict[bytes, bytes]
    path: list[bytes]
    argv: list[bytes]
    directory: bytes
    cpus: list[int]

    @classmethod
    def now(cls) -> "Conditions":
        """The variables are the C library's, since `os.environ` misses what `putenv` sets."""
        table = _C_VARIABLES.in_dll(ctypes.CDLL(None), "environ")
        entries = itertools.takewhile(bool, map(table.__getitem__, itertools.count())) if table else ()
        variables = dict(entry.partition(b"=")[::2] for entry in entries)
        variables.pop(SLOT_VARIABLE.encode(), None)
        path, argv = ([os.fsencode(str(each)) for each in listed] for listed in (sys.path, sys.argv))
        return cls(variables, path, argv, os.fsencode(working_directory()), sorted(os.sched_getaffinity(0)))

    def establish(self) -> None:
        """All but the CPUs."""
        present = Conditions.now()
        for name in present.variables.keys() - self.variables.keys():
            os.environb.pop(name, None)
            os.unsetenv(name)
        os.environb.update(self.variables.items() - present.variables.items())
        if present.path != self.path:
            sys.path[:] = map(os.fsdecode, self.path)
        if present.argv != self.argv:
            sys.argv[:] = map(os.fsdecode, self.argv)
        if present.directory != self.directory:
            os.chdir(self.directory)


class Step(Struct):
    """The first import of an installed module, by code that is not itself being imported from an installed one."""

    module: str
    conditions: Conditions
    seconds: float


class Notes(Struct):
    """What a fresh slot leaves for its supervisor."""

    steps: list[Step] = []
    needs_new_process: str = ""
    """The module which its task imported under other conditions than its parent had, if the slot ended for that."""


def wrap_first_imports(wrapper: Callable[[Importer, str, Any], Any]) -> None:
    """`wrapper` gets the function through which all first imports pass, and that function's arguments."""
    find_and_load = vars(_bootstrap)["_find_and_load"]
    vars(_bootstrap)["_find_and_load"] = part_of_imports(lambda name, import_: wrapper(find_and_load, name, import_))


def part_of_imports(function: Any) -> Any:
    """Tracebacks and warnings skip the frames of the import system, which they know by this file name."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def package_of(module: str) -> str:
    return module.partition(".")[0]
