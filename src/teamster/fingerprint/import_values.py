"""The live values of a module that a slot imports, where they tell more than its source does."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

from teamster.fingerprint.graph import CodeNode
from teamster.fingerprint.imported import add_named_inputs, files_named, note_files_named
from teamster.fingerprint.live import CodeFollower, LiveHasher, defaults_of
from teamster.fingerprint.lookup import Symbol
from teamster.fingerprint.modules import Module, Statement
from teamster.fingerprint.objects import functions_in, unmarked
from teamster.fingerprint.origins import Origins, origins_of
from teamster.fingerprint.scopes import Definition, Function
from teamster.values.hashing import Parts


def add_remade(follower: CodeFollower, node: CodeNode, symbol: Symbol, value: Any) -> None:
    """Add what import read from files or the environment, and what other modules put there."""
    module, name, label, statements = symbol.module, symbol.name, symbol.label, symbol.statements
    value = unmarked(value)
    guards = [guard for statement in module.bindings.get(name, ()) for guard in statement.guards]
    chosen = bool(guards) and _is_read_in(_origins(follower, module, guards))
    if isinstance(value, ModuleType):
        if not module.imports.get(name):
            _add_value(follower, node, label, value)
        elif chosen:
            _add_value(follower, node, label, value.__name__)
        return
    if module.is_definition(name) and not symbol.rest:
        for statement in module.bindings[name]:
            _add_definition(follower, node, label, statement, value)
        changes = [statement for statement in statements if not isinstance(statement.node, Definition)]
        if chosen or _is_read_in(origins_of(changes, follower.lookup)):
            _add_value(follower, node, label, value)
        _add_code_in(follower, node, label, value)
        return
    origins = origins_of(statements, follower.lookup)
    if origins.volatile:
        causes = ", ".join(sorted(origins.volatile)).replace("builtins.", "")
        if not add_named_inputs(node, module, origins) and origins.reads_files:
            _add_value(
                follower, node, label, value
            )  # better to rerun than to miss an edit to a file that we cannot name
            return
        node.untracked.add(f"{label} differs from run to run ({causes}), so only its definition counts.")
    elif origins.self_contained and _is_cache(module, name):
        node.untracked.add(f"{label} is filled by calls, so only its definition counts.")
    elif origins.self_contained and origins.makes_sets and not isinstance(value, set | frozenset):
        pass  # it may have the order of a set, which differs between processes
    else:
        if type(value) in (list, tuple, dict) and any(map(_has_the_order_of_a_set, statements)):
            value = Parts("in no order", value.items() if type(value) is dict else value, ordered=False)
        _add_value(follower, node, label, value)
        node.read_on_import.update(files_named(module, origins))
        note_files_named(node, label, [value])
        if _was_reassigned(statements, value) and not module.writers(name) and not module.stars:
            node.untracked.add(
                f"{label} was changed after import. Tasks import {module.name} afresh, and see the change only "
                "if a module that they import makes it."
            )
        return
    _add_code_in(follower, node, label, value)


def _origins(follower: CodeFollower, module: Module, expressions: list[ast.expr]) -> Origins:
    return origins_of([Statement(module, ast.Expr(ast.Tuple(expressions, ast.Load())))], follower.lookup)


def _is_read_in(origins: Origins) -> bool:
    return origins.reads_outside and not origins.volatile


def _add_value(follower: CodeFollower, node: CodeNode, label: str, value: object) -> None:
    opened = value if _goes_by(value, label) else None
    node.parts.append((label, LiveHasher(follower, node, label, remade=True, opened=opened).digest(value)))


def _add_definition(follower: CodeFollower, node: CodeNode, label: str, statement: Statement, value: Any) -> None:
    """Add what a `def` or a `class` took from outside the source, or what has been put in its place."""
    syntax, module = statement.node, statement.module
    if not isinstance(syntax, Definition):
        return
    if syntax.decorator_list:
        calls: list[ast.expr] = [ast.Call(decorator, [ast.Constant(None)], []) for decorator in syntax.decorator_list]
        if isinstance(syntax, Function) and _is_read_in(_origins(follower, module, calls)):
            _add_value(follower, node, label, value)
    elif not _goes_by(value, label) and isinstance(value, FunctionType) and follower.is_followed(value):
        _add_value(follower, node, label, value)
    if isinstance(syntax, ast.ClassDef):
        if isinstance(value, type):
            _add_members(follower, node, label, statement, value)
    elif defaults := [each for each in (*syntax.args.defaults, *syntax.args.kw_defaults) if each]:
        found = _origins(follower, module, defaults)
        if not found.self_contained and not found.volatile:
            functions = [inspect.unwrap(each) for each in functions_in(value)]
            _add_value(follower, node, label, [defaults_of(each) for each in functions if type(each) is FunctionType])


def _add_members(follower: CodeFollower, node: CodeNode, label: str, statement: Statement, cls: type) -> None:
    fields = vars(cls).get("__dataclass_fields__", {})
    for member in statement.members():
        for name in member.binds:
            value = fields[name].default if name in fields else vars(cls).get(name)
            if isinstance(member.node, Definition):
                _add_definition(follower, node, f"{label}.{name}", member, value)
                continue
            origins = origins_of([member], follower.lookup)
            if _is_read_in(origins) and (name not in vars(cls) or hasattr(value, "__get__")):
                _add_value(follower, node, label, cls)  # a library has moved the default elsewhere
                continue
            is_setting = type(value) in (bool, int, float, str) and not statement.module.stores_attribute(name)
            if (is_setting or not origins.self_contained) and not origins.volatile and value is not dataclasses.MISSING:
                _add_value(follower, node, f"{label}.{name}", value)


def _add_code_in(follower: CodeFollower, node: CodeNode, label: str, value: Any) -> None:
    """Follow the functions and classes that were registered in a value, wherever that was done."""
    if isinstance(value, type):
        value = [each for name, each in vars(value).items() if type(each) in (dict, list) and name[:2] != "__"]
    elif callable(value):
        value = dict(getattr(value, "__dict__", {}).get("registry", {}))
    found = CodeNode()
    LiveHasher(follower, found, label, remade=True).digest(value)
    node.edges |= found.edges


def _goes_by(value: object, label: str) -> bool:
    """Whether it is code that bears the very name that it is bound to."""
    return callable(value) and label == f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _has_the_order_of_a_set(statement: Statement) -> bool:
    def is_set(node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return isinstance(vars(sys.modules[statement.module.name]).get(name), set | frozenset)
            case ast.BinOp(left=inner) | ast.Call(ast.Attribute(inner, "union" | "intersection" | "difference")):
                return is_set(inner)
            case ast.Call(ast.Name("set" | "frozenset")) | ast.Set() | ast.SetComp():
                return True
        return False

    match getattr(statement.node, "value", None):
        case ast.Call(ast.Name("list" | "tuple"), [source]):
            return is_set(source)
        case ast.ListComp(generators=loops) | ast.DictComp(generators=loops):
            return is_set(loops[0].iter)
    return False


def _is_cache(module: Module, name: str) -> bool:
    """A variable that a function both fills and reads, and that nothing fills on import."""
    readings = [writer.reading for writer in module.writers(name)]
    reads = any(
        use.chain[:1] == (name,) and not use.write_only and not use.searched
        for reading in readings
        for use in reading.uses
    )
    return reads and not module.fillers(name)


def _was_reassigned(statements: list[Statement], value: object) -> bool:
    match statements:
        case [Statement(node=ast.Assign([ast.Name()], ast.Constant(value=written)))]:
            return type(written) is not type(value) or written != value
    return False
