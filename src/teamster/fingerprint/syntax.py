"""Reads syntax into a digest of what it does and a list of the names that it takes from outside.

The digest leaves out positions, docstrings, type hints that nothing acts on, and `tm.task`. It is spelled out here
because `ast.dump` and the trees themselves differ between versions of Python.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from teamster.fingerprint.scopes import (
    Chain,
    Comprehension,
    Function,
    Scope,
    base_of,
    chain_of,
    does_nothing,
    imported_by_call,
    imports_of,
    last_name,
    modules_run_by,
    names_in_text,
    parameters_of,
    quoted_types,
    scope_of,
)
from teamster.model.resources import RESOURCE_CHECKS

_UNSEEN_FIELDS = frozenset({"ctx", "type_comment", "type_params"})
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse"}
    | {"move_to_end", "setdefault", "sort", "update"}
)
# Any other decorator may act on type hints, as `singledispatch` and validators do.
_BLIND_TO_HINTS = frozenset(
    {"abstractmethod", "cache", "cached_property", "classmethod", "contextmanager", "jit", "lru_cache", "njit"}
    | {"property", "setter", "staticmethod", "wraps"}
)
_GENERIC_TYPES = frozenset(
    {"Annotated", "Dict", "List", "Mapping", "Optional", "RootModel", "Sequence", "Set", "Tuple", "Type", "Union"}
    | {"dict", "frozenset", "list", "set", "tuple", "type"}
)
_READS_FILES = re.compile(
    r"open.*|load.*|(im)?read.*|r?glob|iterdir|exists|is_file|is_dir|stat|fromfile|genfromtxt|File"
)
_DEEPEST_CALLS = 30_000  # generated formulas nest as deep as the parser allows


class Use(NamedTuple):
    """A dotted name that code takes from its globals or, if `module` is given, from an import inside a function."""

    chain: Chain
    module: str | None = None
    write_only: bool = False  # as `cache` in `cache[key] = value`
    deferred: bool = False  # not evaluated until a function is called
    returned: bool = False
    searched: bool = False  # as `known` in `key in known`
    arguments: int | None = None  # how many it is called with


@dataclass
class Reading:
    """What was found in one piece of syntax."""

    digest: bytes = b""
    uses: set[Use] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)  # globals that it rebinds or changes in place
    imports: set[str] = field(default_factory=set)  # inside functions
    texts: set[str] = field(default_factory=set)
    stored_attributes: set[str] = field(default_factory=set)  # of anything but `self`
    makes_sets: bool = False
    reads_files: bool = False
    builds_variable_names: bool = False  # as `os.getenv(prefix + name)`
    quoted_types: set[Chain] = field(default_factory=set)  # as `Options` in `list["Options"]`


def read(
    nodes: Sequence[ast.AST],
    package: str,
    is_task: Callable[[Use], bool],
    captured: Iterable[str] | None = None,
) -> Reading:
    """Read statements or expressions. With `captured`, they are a live function with those closure variables."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEEPEST_CALLS))
    try:
        return _Reader(package, is_task).read(nodes, captured)
    finally:
        sys.setrecursionlimit(limit)


class _Reader:
    """Turns syntax into tokens, which are stored spellings: their digest is part of the key of every result."""

    def __init__(self, package: str, is_task: Callable[[Use], bool]) -> None:
        self._package = package
        self._is_task = is_task
        self._reading = Reading()
        self._tokens: list[str] = []
        self._scopes: list[tuple[Scope, set[str], bool]] = []  # names, those declared global, whether of a class
        self._live: ast.AST | None = None
        self._depth = 0  # of functions
        self._returning = False

    def read(self, nodes: Sequence[ast.AST], captured: Iterable[str] | None) -> Reading:
        if captured is not None:
            self._live = nodes[0]
            self._scopes.append(({name: [] for name in captured}, set(), False))
        self._emit(list(nodes))
        self._reading.digest = xxh3_128_digest("\0".join(self._tokens).encode())
        return self._reading

    def _emit(self, node: Any) -> None:
        if isinstance(node, list):
            self._tokens.append("[")
            self._sequence(node)
            self._tokens.append("]")
        elif not isinstance(node, ast.AST):
            self._tokens.append(hex(node) if type(node) is int else ascii(node))
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) and (chain := chain_of(node)):
            self._note_type_alias(node)
            self._name(node, chain)
        elif isinstance(node, Comprehension):
            targets = [generator.target for generator in node.generators]
            self._emit(node.generators[0].iter)  # the first iterable belongs to the scope outside
            self._scopes.append((scope_of(targets, self._package)[0], set(), False))
            self.read_fields(node)
            self._scopes.pop()
        else:
            special = _SPECIAL.get(type(node), _Reader.read_fields)
            special(self, node)

    def read_fields(self, node: ast.AST) -> None:
        self._reading.makes_sets |= isinstance(node, ast.SetComp)
        self._tokens.append(type(node).__name__)
        for name in sorted(node._fields):
            value = getattr(node, name, None)
            if value is not None and value != [] and name not in _UNSEEN_FIELDS:
                self._tokens.append(name)
                self._emit(value)
        self._tokens.append(")")

    def _sequence(self, nodes: list[Any]) -> None:
        kept = [node for node in nodes if not does_nothing(node) and not self._only_marks_a_task(node)]
        for importing, run in groupby(kept, lambda node: isinstance(node, ast.Import | ast.ImportFrom)):
            if importing:
                self._imports(list(run))
                continue
            for node in run:
                self._emit(node)

    def _imports(self, statements: list[ast.Import | ast.ImportFrom]) -> None:
        bound = {pair for statement in statements for pair in imports_of(statement, self._package)}
        self._tokens += sorted(f"{name}={tuple(to)}" for name, to in bound)  # formatters sort, merge and split these
        if self._depth:
            for statement in statements:
                self._reading.imports.update(modules_run_by(statement, self._package))
        for _, declared, of_class in self._scopes[-1:]:  # there is no telling how other code uses these
            escaping = (to for name, to in bound if of_class or name in declared)
            self._reading.uses.update(Use(to.chain, to.module, deferred=self._depth > 0) for to in escaping)

    # Names

    def _uses(self, chain: Chain) -> list[Use]:
        """Where a dotted name leads: nowhere if it is a plain local."""
        for depth, (scope, declared, of_class) in enumerate(reversed(self._scopes)):
            if of_class and depth:
                continue
            if chain[0] in declared:
                return [Use(chain), *(Use((*to.chain, *chain[1:]), to.module) for to in scope.get(chain[0], ()))]
            if chain[0] in scope:
                return [Use((*to.chain, *chain[1:]), to.module) for to in scope[chain[0]]]
        return [Use(chain)]

    def _use(
        self, chain: Chain, *, changes: bool = False, write_only: bool = False, arguments: int | None = None
    ) -> None:
        for use in self._uses(chain):
            self._reading.uses.add(
                Use(use.chain, use.module, write_only, self._depth > 0, self._returning, arguments=arguments)
            )
            if changes and use.module is None:
                self._reading.changes.add(chain[0])

    def _name(self, node: ast.AST, chain: Chain, *, write_only: bool = False, arguments: int | None = None) -> None:
        self._tokens.append(f"name {chain!a}")
        self._reading.texts.update(step[2:-2] for step in chain if step.startswith("["))
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            if len(chain) > 1:
                if chain[:-1] != ("self",):
                    self._reading.stored_attributes.add(chain[-1])
                self._use(chain[:-1], changes=True, write_only=True)
            elif self._depth and any(use.module is None for use in self._uses(chain)):
                self._reading.changes.add(chain[0])
        else:
            self._use(chain, write_only=write_only, arguments=arguments)

    def _note_type_alias(self, node: ast.expr) -> None:
        if isinstance(node, ast.Subscript) and last_name(node.value) in _GENERIC_TYPES:
            self._reading.quoted_types.update(quoted_types(node))

    def read_part(self, node: ast.Attribute | ast.Subscript) -> None:
        self._note_type_alias(node)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            self._reading.stored_attributes.add(node.attr)  # as in `type(self).count += 1`
        if isinstance(node.ctx, ast.Load) or not (base := base_of(node)):
            self.read_fields(node)
            return
        self._use(base, changes=True, write_only=True)
        if isinstance(node, ast.Subscript) and chain_of(node.value):
            self._tokens.append(f"store {base!a}")
            self._emit(node.slice)
        else:
            self.read_fields(node)

    def read_augmented(self, node: ast.AugAssign) -> None:
        if base := base_of(node.target):
            self._use(base)
        self.read_fields(node)

    def read_compare(self, node: ast.Compare) -> None:
        match node:
            case ast.Compare(left, [ast.In() | ast.NotIn() as operator], [ast.Name(name)]):
                self._emit([left, operator, name])
                for use in self._uses((name,)):
                    self._reading.uses.add(use._replace(deferred=self._depth > 0, searched=True))
            case _:
                self.read_fields(node)

    def read_constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self._reading.texts.add(node.value)
        self._emit(node.value)

    def read_set(self, node: ast.Set) -> None:
        self._reading.makes_sets = True
        fixed = all(isinstance(member, ast.Constant) for member in node.elts)
        self.read_fields(ast.Set(sorted(node.elts, key=lambda member: ascii(vars(member)["value"]))) if fixed else node)

    def read_formatted(self, node: ast.JoinedStr) -> None:
        pieces: list[ast.expr] = []
        for fixed, run in groupby(node.values, lambda piece: isinstance(piece, ast.Constant)):
            if not fixed:
                pieces += run
            elif text := "".join(str(piece.value) for piece in run if isinstance(piece, ast.Constant)):
                pieces.append(ast.Constant(text))
        if all(isinstance(piece, ast.Constant) for piece in pieces):
            self._emit(pieces[0] if pieces else ast.Constant(""))
        else:
            self.read_fields(ast.JoinedStr(pieces))

    def read_annotated(self, node: ast.AnnAssign) -> None:
        if self._scopes and self._scopes[-1][2]:  # in a class it may declare a field
            self._reading.quoted_types.update(quoted_types(node.annotation))
            self.read_fields(node)
        elif node.value:
            self.read_fields(ast.Assign([node.target], node.value))

    def read_return(self, node: ast.Return) -> None:
        before, self._returning = self._returning, True
        self.read_fields(node)
        self._returning = before

    # Calls

    def read_expression(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Call):
            self.read_call(node.value, discarded=True)
        else:
            self.read_fields(node)

    def read_call(self, node: ast.Call, discarded: bool = False) -> None:
        if self._calls_task(node):
            marked = node.args[:1]
            self._emit(marked[0] if marked else "task")
            return
        self._tokens.append("call")
        for name in names_in_text(node):
            self._use((name,))
        if getattr(node.func, "attr", "") == "__subclasses__":
            self._reading.uses.add(Use(("__subclasses__",), "builtins", deferred=True))
        self._reading.reads_files |= bool(
            _READS_FILES.fullmatch(getattr(node.func, "attr", getattr(node.func, "id", "")))
        )
        if chain := chain_of(node.func):
            if chain[-1] == "getenv" and node.args and not isinstance(node.args[0], ast.Constant):
                self._reading.builds_variable_names = True
            if chain[1:][-1:] == ("get",) and node.args and isinstance(key := getattr(node.args[0], "value", 0), str):
                chain = (*chain, f"[{key!r}]")
            changes = len(chain) > 1 and chain[-1] in _CHANGING_METHODS
            arguments = len(node.args) + len(node.keywords)
            self._name(node.func, chain, write_only=changes and discarded, arguments=arguments)
            if changes:
                self._use(chain, changes=True, write_only=discarded, arguments=arguments)
            self._reading.makes_sets |= chain in (("set",), ("frozenset",))
            if module := imported_by_call(node, self._package):
                self._reading.uses.add(Use((), module, deferred=self._depth > 0))
        else:
            if isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING_METHODS:
                self._reading.changes.update(
                    use.chain[0] for use in self._uses(base_of(node.func) or ("",)) if use.module is None
                )
            self._emit(node.func)
        self._emit(node.args)
        self._emit(node.keywords)

    def _names_task(self, node: ast.expr) -> bool:
        chain = chain_of(node)
        return chain is not None and any(self._is_task(use) for use in self._uses(chain))

    def _calls_task(self, node: ast.Call) -> bool:
        """`tm.task(...)` or `tm.task(...)(function)`. Looking a name up may parse a module, so most are ruled out."""
        if isinstance(node.func, ast.Call):
            return not node.func.args and self._calls_task(node.func)
        likely = any(keyword.arg is None or keyword.arg in RESOURCE_CHECKS for keyword in node.keywords)
        return (likely or last_name(node.func) == "task") and self._names_task(node.func)

    def _only_marks_a_task(self, statement: object) -> bool:
        """`f = tm.task(...)(f)`, or the same without the assignment."""
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(args=[ast.Name(marked)]) as call) if name == marked:
                return self._calls_task(call)
            case ast.Expr(ast.Call(args=[ast.Name()]) as call):
                return self._calls_task(call)
        return False

    # Definitions

    def _decorators(self, node: Function | ast.ClassDef) -> list[ast.expr]:
        return [
            decorator
            for decorator in node.decorator_list
            if not self._names_task(decorator.func if isinstance(decorator, ast.Call) else decorator)
        ]

    def _decorate(self, decorators: list[ast.expr]) -> None:
        self._emit([ast.Call(decorator, [ast.Constant(None)], []) for decorator in decorators])

    def read_function(self, node: Function | ast.Lambda) -> None:
        arguments, parameters = node.args, parameters_of(node.args)
        self._tokens += [type(node).__name__, getattr(node, "name", ""), *(parameter.arg for parameter in parameters)]
        self._emit([len(arguments.posonlyargs), len(arguments.args), bool(arguments.vararg), bool(arguments.kwarg)])
        if node is not self._live:  # a live function has the values of its defaults
            self._emit([arguments.defaults, arguments.kw_defaults])
        if not isinstance(node, ast.Lambda):
            decorators = self._decorators(node)
            self._decorate(decorators)
            if any((base_of(decorator) or ("",))[-1] not in _BLIND_TO_HINTS for decorator in decorators):
                hints = [*(parameter.annotation for parameter in parameters), node.returns]
                self._reading.quoted_types.update(chain for hint in hints for chain in quoted_types(hint))
                self._emit(hints)
        body: list[Any] = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        scope, declared = scope_of(body, self._package)
        self._scopes.append(({parameter.arg: [] for parameter in parameters} | scope, declared, False))
        before, self._returning = self._returning, False
        self._depth += 1
        self._emit(body)
        self._depth -= 1
        self._returning = before
        self._scopes.pop()

    def read_class(self, node: ast.ClassDef) -> None:
        self._tokens += ["class", node.name]
        self._decorate(self._decorators(node))
        self._emit([node.bases, node.keywords])
        scope: Scope = {}
        self._scopes.append((scope, set(), True))
        for statement in node.body:
            self._sequence([statement])
            scope |= scope_of([statement], self._package)[0]
        self._scopes.pop()
        self._tokens.append(")")


_SPECIAL: dict[type, Callable[[_Reader, Any], None]] = {
    ast.AnnAssign: _Reader.read_annotated,
    ast.AsyncFunctionDef: _Reader.read_function,
    ast.Attribute: _Reader.read_part,
    ast.AugAssign: _Reader.read_augmented,
    ast.Call: _Reader.read_call,
    ast.ClassDef: _Reader.read_class,
    ast.Compare: _Reader.read_compare,
    ast.Constant: _Reader.read_constant,
    ast.Expr: _Reader.read_expression,
    ast.FunctionDef: _Reader.read_function,
    ast.JoinedStr: _Reader.read_formatted,
    ast.Lambda: _Reader.read_function,
    ast.Return: _Reader.read_return,
    ast.Set: _Reader.read_set,
    ast.Subscript: _Reader.read_part,
}
NOTHING = read([], "", lambda use: False).digest
