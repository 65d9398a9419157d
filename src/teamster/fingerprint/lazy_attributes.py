"""Finds the attributes that an object fills on first use. The driver may have used it, and a slot not yet."""

import ast
import functools
from collections.abc import Iterator

from teamster.fingerprint.lookup import Lookup
from teamster.fingerprint.modules import Module
from teamster.fingerprint.scopes import parameters_of

_CONSTRUCTORS = ("__init__", "__post_init__")


def is_filled_on_first_use(cls: type, attribute: str, lookup: Lookup) -> bool:
    """Whether some method fills it if it is empty and returns it, and no other but a constructor assigns to it."""
    filled: set[str] = set()
    assigned: set[str] = set()
    for base in cls.__mro__:
        module = lookup.module(str(base.__module__))
        if not isinstance(module, Module):
            continue
        for statement in module.bindings.get(base.__qualname__, ()):
            if isinstance(statement.node, ast.ClassDef):
                lazily, otherwise = _assigned_in(statement.node)
                filled |= lazily
                assigned |= otherwise
    return attribute in filled - assigned


@functools.lru_cache(maxsize=256)
def _assigned_in(definition: ast.ClassDef) -> tuple[set[str], set[str]]:
    """The attributes that the methods fill on first use, and those that they assign in any other way."""
    lazily: set[str] = set()
    otherwise: set[str] = set()
    for method in definition.body:
        if not isinstance(method, ast.FunctionDef) or method.name in _CONSTRUCTORS or not method.args.args:
            continue
        own, *given = (parameter.arg for parameter in parameters_of(method.args))
        tested: set[str] = set()
        returned: set[str] = set()
        for node in ast.walk(method):
            if isinstance(node, ast.If):
                tested.update(_attributes_in(node.test, own))
            elif isinstance(node, ast.Return):
                returned.update(_attributes_in(node, own))
        for node in ast.walk(method):
            match node:
                case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner == own:
                    key: set[str] = set()
                case ast.Subscript(ast.Attribute(ast.Name(owner), name), index, ast.Store()) if owner == own:
                    key = {each.id for each in ast.walk(index) if isinstance(each, ast.Name)}
                case _:
                    continue
            # With an argument that is not part of the key, the first caller would decide the value.
            is_lazy = name in tested and name in returned and key.issuperset(given)
            (lazily if is_lazy else otherwise).add(name)
    return lazily, otherwise


def _attributes_in(code: ast.AST, own: str) -> Iterator[str]:
    for node in ast.walk(code):
        match node:
            case ast.Attribute(ast.Name(owner), name) if owner == own:
                yield name
            case ast.Call(ast.Name("hasattr" | "getattr"), [ast.Name(owner), ast.Constant(str(name)), *_]):
                if owner == own:
                    yield name
