"""A project module as its source tells it: which statements give each name its value."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from teamster.fingerprint.scopes import (
    Chain,
    Comprehension,
    Definition,
    Function,
    Import,
    base_of,
    chain_of,
    does_nothing,
    last_name,
    scope_of,
    walk_scope,
)
from teamster.fingerprint.syntax import NOTHING, Reading, Use, read

# Calls that leave what they are given as it was, as far as any result goes.
_REPORTING = frozenset(
    {"print", "pprint", "debug", "info", "warn", "warning", "error", "exception", "critical", "log"}
    | {"addHandler", "makedirs", "mkdir", "setFormatter", "setLevel"}
)
_LOOKING_UP = frozenset({"copy", "get", "items", "keys", "values"})
_CONTAINERS = frozenset({"Counter", "OrderedDict", "defaultdict", "deque", "dict", "list", "set"})
_NAMESPACES = frozenset({"types.SimpleNamespace", "argparse.Namespace"})


class Statement:
    """A statement at the top of a module, with the conditions of the `if`s around it."""

    def __init__(self, module: Module, node: ast.stmt, guards: Sequence[ast.expr] = ()) -> None:
        self.module = module
        self.node = node
        self.guards = guards
        self.binds = scope_of([node], module.package)[0]

    @cached_property
    def reading(self) -> Reading:
        reading = self.module.read([*self.guards, self.node])
        if own := _own_variables(self.node):
            reading.uses = {use for use in reading.uses if use.deferred or use.module or use.chain[0] not in own}
        return reading

    @cached_property
    def eager(self) -> Reading:
        """Enough to tell what runs on import, without the cost of reading a function's body."""
        if not isinstance(self.node, Function):
            return self.reading
        head = copy.copy(self.node)
        head.body = []
        return self.module.read([head])

    @property
    def is_plain_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom) and not self.guards

    @cached_property
    def actions(self) -> list[Chain]:
        """What it calls without keeping the result, or stores into: all done for some effect."""
        found: list[Chain | None] = []
        for node in walk_scope([self.node]):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not _reports(node.value):
                found.append(base_of(node.value))
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                found.append(base_of(node))
        return [chain for chain in found if chain] if found and self.reading.digest != NOTHING else []

    def touches(self) -> Iterator[str]:
        """Names whose values it may change in place."""
        for chain in self.actions:
            if len(chain) > 1 or not isinstance(self.node, ast.Expr):
                yield chain[0]
        if self.actions:
            for node in walk_scope([self.node]):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not _reports(node.value):
                    yield from (argument.id for argument in node.value.args if isinstance(argument, ast.Name))
        for decorator in getattr(self.node, "decorator_list", ()):  # as `@area.register`
            if len(chain := base_of(decorator) or ()) > 1 and not self.module.imports.get(chain[0]):
                yield chain[0]

    def members(self) -> Iterator[Statement]:
        """What a class statement holds."""
        body = self.node.body if isinstance(self.node, ast.ClassDef) else []
        return (Statement(self.module, node) for node in body if not does_nothing(node))


class Module:
    """Owns the top-level statements of one module, indexed by the names that they bind or change."""

    def __init__(
        self, name: str, file: str, folders: Sequence[str], tree: ast.Module, is_task: Callable[[Module, Use], bool]
    ) -> None:
        self.name = name
        self.file = file
        self.folders = folders  # empty unless it is a package
        self.package = name if folders else name.rpartition(".")[0]
        self._is_task = is_task
        self.statements = list(self._flatten(tree.body, ()))
        self.bindings: dict[str, list[Statement]] = {}
        self.imports: dict[str, list[Import]] = {}
        for statement in self.statements:
            for bound, imports in statement.binds.items():
                self.bindings.setdefault(bound, []).append(statement)
                self.imports.setdefault(bound, []).extend(imports)
        self.bindings.pop("*", None)
        self.stars = [imported.module for imported in self.imports.pop("*", ())]
        self._definers: dict[str, list[Statement]] = {}

    def _flatten(self, body: list[ast.stmt], guards: tuple[ast.expr, ...]) -> Iterator[Statement]:
        for node in body:
            if isinstance(node, ast.If) and _is_never_true(node.test):
                yield from self._flatten(node.orelse, guards)
            elif isinstance(node, ast.If):
                yield from self._flatten(node.body, (*guards, node.test))
                yield from self._flatten(node.orelse, (*guards, ast.UnaryOp(ast.Not(), node.test)))
            elif not does_nothing(node):
                yield from (Statement(self, each, guards) for each in _one_by_one(node))

    def read(self, nodes: Sequence[ast.AST]) -> Reading:
        return read(nodes, self.package, lambda use: self._is_task(self, use))

    def definers(self, name: str) -> list[Statement]:
        """The statements that bind a name or change its value on import, in order, plain imports aside."""
        if name not in self._definers:
            found = {*self.bindings.get(name, ()), *self._touchers.get(name, ()), *self.fillers(name)}
            kept = [each for each in found if not each.is_plain_import and each.reading.digest != NOTHING]
            self._definers[name] = sorted(kept, key=lambda each: (each.node.lineno, each.node.col_offset))
        return self._definers[name]

    def entry(self, name: str, steps: Chain) -> tuple[Chain, list[Statement]]:
        """As `definers`, but without what concerns only other entries than the one that the steps lead to."""
        statements = [each for each in self.definers(name) if not _stores_elsewhere(each.node, (name, *steps))]
        if len(statements) != 1:
            return (), statements
        value: ast.AST = statements[0].node
        if isinstance(value, ast.AnnAssign | ast.Assign) and list(map(chain_of, _targets(value))) == [(name,)]:
            value = value.value or value
        taken = 0
        while taken < len(steps) and (inner := (self._fields(value) or _entries(value)).get(steps[taken])):
            if not steps[taken].startswith("[") and self.stores_attribute(steps[taken]):
                break
            value, taken = inner, taken + 1
        if not taken or not isinstance(value, ast.expr):
            return (), statements
        return steps[:taken], [Statement(self, ast.Assign([ast.Name(name, ast.Store())], value), statements[0].guards)]

    def _fields(self, value: ast.AST) -> dict[str, ast.expr]:
        """What a call sets by keyword or default, if it makes a namespace or a dataclass that only holds them."""
        if not isinstance(value, ast.Call) or value.args or not all(keyword.arg for keyword in value.keywords):
            return {}
        given = {str(keyword.arg): keyword.value for keyword in value.keywords}
        if self._imported_as(value.func) in _NAMESPACES:
            return given
        match self.definers(value.func.id) if isinstance(value.func, ast.Name) else None:
            case [Statement(guards=(), node=ast.ClassDef(bases=[], keywords=[], decorator_list=[mark], body=body))]:
                declared = [each for each in body if not does_nothing(each) or isinstance(each, ast.AnnAssign)]
                fields = [each for each in declared if isinstance(each, ast.AnnAssign)]
                is_dataclass = self._imported_as(getattr(mark, "func", mark)) == "dataclasses.dataclass"
                if is_dataclass and len(fields) == len(declared):
                    plain = [each for each in fields if each.value is None or _is_literal(each.value)]
                    values = {(name := ast.unparse(each.target)): given.get(name, each.value) for each in plain}
                    return {name: found for name, found in values.items() if found}
        return {}

    def _imported_as(self, node: ast.AST) -> str | None:
        chain = chain_of(node) or ("",)
        imports = self.imports.get(chain[0], [])
        if len(imports) != 1 or len(self.bindings[chain[0]]) != 1:
            return None
        return ".".join((imports[0].module, *imports[0].chain, *chain[1:]))

    def possible_changers(self, name: str) -> list[Statement]:
        """Further statements that may change a value on import, for when there is no live value to show if they did."""
        bindings = self.bindings.get(name, [])
        if not bindings:
            return [each for each in self.statements if _mentions(each.eager, {"globals", "exec"}, deferred=False)]
        if self.is_definition(name):
            if not any("__init_subclass__" in member.binds for each in bindings for member in each.members()):
                return []
        elif self.imports[name] or all(isinstance(getattr(each.node, "value", 0), ast.Constant) for each in bindings):
            return []
        found: list[Statement] = []
        for statement in self._mentioning.get(name, ()):
            node = statement.node
            if isinstance(node, ast.Assign | ast.AnnAssign):
                changed = [each for alias in statement.binds for each in self._touchers.get(alias, ())]
                called = [use for use in statement.eager.uses if use.arguments is not None and not use.module]
                called = [use for use in called if _LOOKING_UP.isdisjoint(use.chain[1:])]
                ours = any(use.chain[0] in self.bindings and not self.imports[use.chain[0]] for use in called)
                if changed or ours:
                    found += [statement, *changed]
            elif isinstance(node, Definition):
                heads = [*node.decorator_list, *getattr(node, "bases", ())]
                if _mentions(self.read(heads), {name}):
                    found.append(statement)
            elif statement.actions or statement.binds or isinstance(getattr(node, "value", 0), Comprehension):
                found.append(statement)
        return [each for each in dict.fromkeys(found) if each not in self.definers(name)]

    def is_definition(self, name: str) -> bool:
        """Whether only `def` and `class` bind a name."""
        others = (each for each in self.bindings.get(name, ()) if not isinstance(each.node, Definition))
        return name in self.bindings and not any(
            each.is_plain_import or each.reading.digest != NOTHING for each in others
        )

    def stores_attribute(self, name: str) -> bool:
        """Whether some function assigns to an attribute of that name, of anything but `self`."""
        return any(name in statement.reading.stored_attributes for statement in self._definitions)

    def is_container(self, name: str) -> bool:
        """Whether it starts out as one of Python's own collections, which have no code of the project's."""
        values = [getattr(statement.node, "value", None) for statement in self.bindings.get(name, ())]
        return bool(values) and all(
            isinstance(value, ast.Dict | ast.List | ast.Set)
            or (isinstance(value, ast.Call) and last_name(value.func) in _CONTAINERS)
            for value in values
        )

    def writers(self, name: str) -> list[Statement]:
        """The functions and classes that change a variable when they are called."""
        if self.imports.get(name) or self.is_definition(name):
            return []
        return self._writers.get(name, [])

    def fillers(self, name: str) -> list[Statement]:
        """The statements that call one of those on import, such as a definition with a registering decorator."""
        callers = set(writers := self.writers(name))
        names: set[str] = set()
        while more := {bound for statement in callers for bound in statement.binds} - names:
            names |= more
            callers = {each for each in self._definitions if _mentions(each.reading, more)}
        return [each for each in self.statements if writers and _mentions(each.eager, names, deferred=False)]

    @cached_property
    def _definitions(self) -> list[Statement]:
        return [statement for statement in self.statements if isinstance(statement.node, Definition)]

    @cached_property
    def _writers(self) -> dict[str, list[Statement]]:
        writers: dict[str, list[Statement]] = {}
        for statement in self._definitions:
            for name in statement.reading.changes:
                writers.setdefault(name, []).append(statement)
        return writers

    @cached_property
    def _mentioning(self) -> dict[str, list[Statement]]:
        mentioning: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in {use.chain[0] for use in statement.eager.uses if not use.module and not use.deferred}:
                mentioning.setdefault(name, []).append(statement)
        return mentioning

    @cached_property
    def _touchers(self) -> dict[str, list[Statement]]:
        touchers: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in statement.touches():
                touchers.setdefault(name, []).append(statement)
        return touchers


def _own_variables(node: ast.stmt) -> set[str]:
    """`file` in `with ... as file`, `i` in `for i in ...`: other statements that reuse the name are unrelated."""
    if isinstance(node, ast.For):
        pairs = [(node.target, node.iter)]
    elif isinstance(node, ast.With):
        pairs = [(item.optional_vars, item.context_expr) for item in node.items if item.optional_vars]
    else:
        return set()
    bound = scope_of([target for target, _ in pairs], "")[0].keys()
    return bound - {each.id for _, source in pairs for each in ast.walk(source) if isinstance(each, ast.Name)}


def _one_by_one(node: ast.stmt) -> Iterator[ast.stmt]:
    """`ROWS, COLUMNS = 10, 20` as two statements."""
    match node:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values) and all(
            isinstance(name, ast.Name) and isinstance(value, ast.Constant | ast.UnaryOp)
            for name, value in zip(names, values, strict=True)
        ):
            for name, value in zip(names, values, strict=True):
                yield ast.copy_location(ast.Assign([name], value), name)
        case _:
            yield node


def _targets(node: ast.Assign | ast.AnnAssign) -> Sequence[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _stores_elsewhere(node: ast.stmt, chain: Chain) -> bool:
    """As `CONFIG["b"] = 1` does, when it is `CONFIG["a"]` that matters."""
    match node:
        case ast.Assign([ast.Subscript() as target]) if (stored := chain_of(target)) and stored[0] == chain[0]:
            return any(one != other and one[0] == other[0] == "[" for one, other in zip(stored, chain, strict=False))
    return False


def _entries(value: ast.AST) -> dict[str, ast.expr]:
    match value:
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {f"[{getattr(key, 'value', None)!r}]": inner for key, inner in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return {f"[{keyword.arg!r}]": keyword.value for keyword in keywords}
        case ast.ClassDef(bases=[], keywords=[], decorator_list=[], body=body):  # a class of settings
            assignments = [each for each in body if isinstance(each, ast.Assign | ast.AnnAssign)]
            named = [each.id for each in walk_scope(body) if isinstance(each, ast.Name)]
            own = scope_of(body, "")[0].keys()
            return {
                target.id: each.value
                for each in assignments
                if isinstance(target := _targets(each)[0], ast.Name) and each.value and named.count(target.id) == 1
                if not any(
                    getattr(node, "id", "") in own or isinstance(node, ast.Lambda) for node in ast.walk(each.value)
                )
            }
    return {}


def _is_literal(value: ast.expr) -> bool:
    return not any(isinstance(node, ast.Name | ast.Lambda) for node in ast.walk(value))


def _mentions(reading: Reading, names: set[str], deferred: bool = True) -> bool:
    return any(not use.module and use.chain[0] in names and (deferred or not use.deferred) for use in reading.uses)


def _reports(call: ast.Call) -> bool:
    return last_name(call.func) in _REPORTING


def _is_never_true(test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
        case ast.Compare(ast.Constant("__main__"), [ast.Eq()], [ast.Name("__name__")]):
            return True
    return last_name(test) == "TYPE_CHECKING"
