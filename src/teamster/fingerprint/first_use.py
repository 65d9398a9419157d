"""Finds what ordinary use has done to a global in the driver, so that a slot can do the same before its proof."""

import ast
from collections import defaultdict

from teamster.fingerprint.modules import Module
from teamster.fingerprint.scopes import parameters_of
from teamster.values.names import globals_of

_MAX_KEYS = 1000
_DEFAULTS = (list, dict, set, int, float, str, defaultdict)


def loaders_that_ran(module: Module, name: str) -> tuple[str, ...]:
    """The functions without parameters that fill a variable once, behind a global flag which is now set."""
    variables = globals_of(module.name)
    functions = [writer.node for writer in module.writers(name) if isinstance(writer.node, ast.FunctionDef)]
    return tuple(
        function.name
        for function in functions
        if not list(parameters_of(function.args)) and any(variables.get(flag) is True for flag in _flags_of(function))
    )


def _flags_of(function: ast.FunctionDef) -> set[str]:
    """The globals that a function both tests and sets to True."""
    declared: set[str] = set()
    tested: set[str] = set()
    raised: set[str] = set()
    for node in ast.walk(function):
        match node:
            case ast.Global(names):
                declared.update(names)
            case ast.If(test):
                tested.update(each.id for each in ast.walk(test) if isinstance(each, ast.Name))
            case ast.Assign([ast.Name(name)], ast.Constant(True)):
                raised.add(name)
    return declared & tested & raised


def keys_looked_up(value: object) -> tuple[str | int, ...]:
    """The keys of a `defaultdict` whose entries are empty, as looking up a missing key leaves them."""
    if type(value) is not defaultdict:
        return ()
    empty = [key for key, entry in value.items() if type(entry) in _DEFAULTS and not entry]
    keys = [key for key in empty if _is_plain(key)]
    return tuple(keys) if len(keys) <= _MAX_KEYS else ()


def _is_plain(key: object) -> bool:
    """Whether it can be sent to a slot as it is."""
    return (type(key) is str and key.isprintable()) or (type(key) is int and abs(key) < 2**63)
