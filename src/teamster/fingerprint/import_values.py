"""The live values of a module that a slot imports, where they tell more than its source does."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

from teamster.fingerprint.first_use import keys_looked_up, loaders_that_ran
from teamster.fingerprint.graph import CodeNode, combine
from teamster.fingerprint.imported import add_named_files, add_named_variables
from teamster.fingerprint.live import CodeFollower, LiveHasher, defaults_of
from teamster.fingerprint.lookup import Symbol
from teamster.fingerprint.modules import Module, Statement
from teamster.fingerprint.objects import functions_in, unmarked
from teamster.fingerprint.origins import Origins, origins_of, origins_of_expressions, volatile_keys
from teamster.fingerprint.scopes import Definition, Function
from teamster.values.expected import ImportValue
from teamster.values.hashing import Parts, hash_value

_DEEPEST_SETTINGS = 10


class ImportValueHasher:
    """Adds to one name's node what its import read from files or variables, and what other modules put there.

    The driver and a slot both run this, and compare the `ImportValue` that it leaves in the node.
    """

    def __init__(self, follower: CodeFollower, node: CodeNode, symbol: Symbol) -> None:
        self._follower = follower
        self._lookup = follower.lookup
        self._node = node
        self._symbol = symbol
        self._module = symbol.module
        self._comparable: list[bytes | str] = []
        self._from_outside = False

    def add(self, value: Any) -> None:
        module, name = self._module, self._symbol.name
        value = unmarked(value)
        guards = [guard for statement in module.bindings.get(name, ()) for guard in statement.guards]
        choice = origins_of_expressions(module, guards, self._lookup)
        if not _reads_settings(choice):
            self._rely_on_inputs(choice)

        if isinstance(value, ModuleType):
            if not module.imports.get(name):
                self._count(self._symbol.label, value, origins_of(self._symbol.statements, self._lookup))
            elif _reads_settings(choice):
                self._count(self._symbol.label, value.__name__, choice)
        elif module.is_definition(name) and not self._symbol.rest:
            self._add_code(value, choice)
        else:
            self._add_variable(value)

        if self._comparable:
            may_be_initialized = not self._from_outside or bool(module.writers(name))
            steps, digest = self._symbol.rest, combine(self._comparable)
            loaders, keys = loaders_that_ran(module, name), () if steps else keys_looked_up(value)
            expected = ImportValue(module.name, name, steps, digest, may_be_initialized, loaders, keys)
            self._node.import_values.add(expected)

    def _count(self, label: str, value: object, origins: Origins) -> None:
        opened = value if _is_named(value, label) else None
        hasher = LiveHasher(self._follower, self._node, label, reimported=True, opened=opened)
        digest = hasher.digest(value)
        self._node.parts.append((label, digest))
        self._from_outside |= not origins.self_contained
        if hasher.left_something_out:
            self._rely_on_inputs(origins)
        if origins.volatile or origins.varies_by_node or hasher.met_the_environment:
            self._rely_on_files(origins)
            return
        if hasher.met_a_lazy_attribute:
            self._rely_on_files(origins)
            hasher = LiveHasher(self._follower, CodeNode(), label, reimported=True, opened=opened)
            hasher.skips_lazy_attributes = True
            digest = hasher.digest(value)
        if type(value) is str and (separator := _separator_of_a_joined_set(self._symbol.statements)) is not None:
            # Each process has its own order, and any of them is right.
            digest = hash_value(sorted(value.split(separator) if separator else value))
        self._comparable += [label, digest]

    def _rely_on_files(self, origins: Origins) -> None:
        if origins.may_read_settings:
            self._node.unproven.add(self._module)

    def _rely_on_inputs(self, origins: Origins) -> None:
        """For a value that does not count in full: what it was made from counts instead."""
        self._rely_on_files(origins)
        if not self._lookup.as_released:
            add_named_variables(self._node, self._module, origins, self._lookup)

    # Variables

    def _add_variable(self, value: Any) -> None:
        module, name, label, statements = self._module, self._symbol.name, self._symbol.label, self._symbol.statements
        origins = origins_of(statements, self._lookup)
        if origins.volatile:
            self._add_volatile(value, origins)
        elif origins.self_contained and _is_cache(module, name):
            self._node.untracked.add(
                f"{label} is filled as functions are called, so only its definition is tracked, not its content."
            )
            self._follow_registered_code(value)
        elif origins.self_contained and origins.makes_sets and not isinstance(value, set | frozenset):
            self._follow_registered_code(value)  # it may have the order of a set, which differs between processes
        else:
            if type(value) in (list, tuple, dict) and any(map(_has_the_order_of_a_set, statements)):
                value = Parts("in no order", value.items() if type(value) is dict else value, ordered=False)
            self._count(label, value, origins)
            if _was_reassigned(statements, value) and not module.writers(name) and not module.stars:
                self._node.untracked.add(
                    f"{label} was changed after import. Tasks import {module.name} afresh, so the target fails "
                    "unless one of the project's modules makes the change."
                )

    def _add_volatile(self, value: Any, origins: Origins) -> None:
        """A value that is made, at least in part, from the time, the process or the machine."""
        label = self._symbol.label
        add_named_variables(self._node, self._module, origins, self._lookup)
        self._rely_on_files(origins)
        names_files = add_named_files(self._node, self._module, origins)
        # A C library may be the one that reads a file, so a value from a file that it does not name counts as it is.
        counts = origins.reads_files and not names_files
        if counts and self._lookup.as_released:
            self._count(label, value, origins)
            return
        if (counts or origins.has_unnamed_inputs) and not self._lookup.as_released:
            keys = volatile_keys(origins, self._lookup)
            if keys.isdisjoint(step.strip("[]'\"") for step in self._symbol.rest):
                self._count(label, _without(keys, value), origins)
                return
        causes = ", ".join(sorted(origins.volatile)).replace("builtins.", "")
        self._node.untracked.add(
            f"{label} differs from run to run ({causes}), so only its definition and what that reads are tracked."
        )
        self._follow_registered_code(value)

    # Functions and classes

    def _add_code(self, value: Any, choice: Origins) -> None:
        label = self._symbol.label
        for statement in self._module.bindings[self._symbol.name]:
            self._add_definition(label, statement, value)
        changes = [statement for statement in self._symbol.statements if not isinstance(statement.node, Definition)]
        changed = origins_of(changes, self._lookup)
        if _reads_settings(choice):
            self._count(label, value, choice)
        elif _reads_settings(changed):
            self._count(label, value, changed)
        else:
            self._rely_on_inputs(changed)
        self._follow_registered_code(value)

    def _add_definition(self, label: str, statement: Statement, value: Any) -> None:
        """Add what a `def` or a `class` took from outside the source, or what has been put in its place."""
        syntax = statement.node
        if not isinstance(syntax, Definition):
            return
        if syntax.decorator_list:
            calls = [ast.Call(decorator, [ast.Constant(None)], []) for decorator in syntax.decorator_list]
            origins = origins_of_expressions(self._module, calls, self._lookup)
            if isinstance(syntax, Function) and _reads_settings(origins):
                self._count(label, value, origins)
            elif origins.reads_outside:
                self._rely_on_inputs(origins)
        elif not _is_named(value, label) and isinstance(value, FunctionType) and self._follower.is_followed(value):
            self._count(label, value, Origins())

        if isinstance(syntax, ast.ClassDef):
            if isinstance(value, type):
                self._add_members(label, statement, value)
        elif defaults := [each for each in (*syntax.args.defaults, *syntax.args.kw_defaults) if each]:
            origins = origins_of_expressions(self._module, defaults, self._lookup)
            if origins.volatile:
                self._rely_on_inputs(origins)
            elif not origins.self_contained:
                functions = [inspect.unwrap(each) for each in functions_in(value)]
                self._count(label, [defaults_of(each) for each in functions if type(each) is FunctionType], origins)

    def _add_members(self, label: str, statement: Statement, cls: type) -> None:
        fields = vars(cls).get("__dataclass_fields__", {})
        for member in statement.members():
            for name in member.binds:
                value = fields[name].default if name in fields else vars(cls).get(name)
                if isinstance(member.node, Definition):
                    self._add_definition(f"{label}.{name}", member, value)
                    continue
                origins = origins_of([member], self._lookup)
                is_setting = type(value) in (bool, int, float, str) and not self._module.stores_attribute(name)
                if _reads_settings(origins) and (name not in vars(cls) or hasattr(value, "__get__")):
                    self._count(label, cls, origins)  # a library has moved the default elsewhere
                elif origins.volatile or value is dataclasses.MISSING:
                    if origins.reads_outside:
                        self._rely_on_inputs(origins)
                elif is_setting or not origins.self_contained:
                    self._count(f"{label}.{name}", value, origins)

    def _follow_registered_code(self, value: Any) -> None:
        """Follow the functions and classes that were registered in a value, wherever that was done."""
        if isinstance(value, type):
            value = [each for name, each in vars(value).items() if type(each) in (dict, list) and name[:2] != "__"]
        elif callable(value):
            value = dict(getattr(value, "__dict__", {}).get("registry", {}))
        found = CodeNode()
        LiveHasher(self._follower, found, self._symbol.label, reimported=True).digest(value)
        self._node.edges |= found.edges


def _reads_settings(origins: Origins) -> bool:
    return origins.reads_outside and not origins.volatile


def _without(keys: set[str], value: Any, depth: int = 0) -> object:
    """Settings without some entries or attributes, however they are nested."""
    if depth > _DEEPEST_SETTINGS or callable(value) or isinstance(value, ModuleType):
        return value
    if isinstance(value, dict):
        return {key: _without(keys, entry, depth + 1) for key, entry in value.items() if key not in keys}
    attributes = getattr(value, "__dict__", {})
    return value if keys.isdisjoint(attributes) else (type(value), _without(keys, attributes, depth + 1))


def _is_named(value: object, label: str) -> bool:
    """Whether it is a function or class whose own name is the one that it is bound to."""
    return callable(value) and label == f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _is_set(node: ast.expr, module: Module) -> bool:
    match node:
        case ast.Name(name):
            return isinstance(vars(sys.modules[module.name]).get(name), set | frozenset)
        case ast.BinOp(left=inner) | ast.Call(ast.Attribute(inner, "union" | "intersection" | "difference")):
            return _is_set(inner, module)
        case ast.Call(ast.Name("set" | "frozenset")) | ast.Set() | ast.SetComp():
            return True
    return False


def _has_the_order_of_a_set(statement: Statement) -> bool:
    match getattr(statement.node, "value", None):
        case ast.Call(ast.Name("list" | "tuple"), [source]):
            return _is_set(source, statement.module)
        case ast.ListComp(generators=loops) | ast.DictComp(generators=loops):
            return _is_set(loops[0].iter, statement.module)
    return False


def _separator_of_a_joined_set(statements: list[Statement]) -> str | None:
    """The comma, if a value is made only by a statement such as `NAMES = ",".join(set(names))`."""
    match [getattr(statement.node, "value", None) for statement in statements]:
        case [ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [source])]:
            if isinstance(source, ast.GeneratorExp | ast.ListComp):
                source = source.generators[0].iter
            if _is_set(source, statements[0].module):
                return separator
    return None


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
