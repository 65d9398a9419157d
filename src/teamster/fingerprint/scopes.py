"""Which names a piece of syntax binds, and which dotted names it spells."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Chain = tuple[str, ...]  # `config.PARAMS["alpha"]` is ("config", "PARAMS", "['alpha']")
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Import(NamedTuple):
    """What an import statement binds a name to: a module, or something in it."""

    module: str
    chain: Chain = ()


Scope = dict[str, list[Import]]  # every name bound, with the imports among its bindings


def chain_of(node: ast.AST) -> Chain | None:
    """The name, attributes and fixed keys that make up an expression, if that is all there is to it."""
    steps: list[str] = []
    while not isinstance(node, ast.Name):
        match node:
            case ast.Attribute(value=inner, attr=attribute):
                steps.append(attribute)
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                steps.append(f"[{key!r}]")
            case ast.Call(func=ast.Name(id="getattr"), args=[inner, ast.Constant(value=str(attribute))]):
                steps.append(attribute)
            case _:
                return None
        node = inner
    return (node.id, *reversed(steps))


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`. Empty if the expression is more than a dotted name."""
    chain = chain_of(node)
    return chain[-1] if chain else ""


def spelled(chain: Chain) -> str:
    return ".".join(chain).replace(".[", "[")


def without_get(steps: Chain) -> Chain:
    """Of a dict, `.get("alpha")` needs no more than `["alpha"]` does."""
    return steps[:-2] + steps[-1:] if steps[-2:-1] == ("get",) and steps[-1].startswith("[") else steps


def base_of(node: ast.AST) -> Chain | None:
    """The dotted name that an expression starts with: `a.b` for `a.b[i].c()`."""
    while (chain := chain_of(node)) is None:
        if not isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            return None
        node = node.func if isinstance(node, ast.Call) else node.value
    return chain


def imports_of(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, Import]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = absolute(node.module or "", node.level, package)
            yield alias.asname or alias.name, Import(module, () if alias.name == "*" else (alias.name,))
        elif alias.asname:
            yield alias.asname, Import(alias.name)
        else:
            top = alias.name.partition(".")[0]
            yield top, Import(top)


def modules_run_by(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    """The modules that a statement imports, among them names that may turn out not to be modules."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    else:
        yield (module := absolute(node.module or "", node.level, package))
        yield from (f"{module}.{alias.name}" for alias in node.names if alias.name != "*")


def absolute(module: str, level: int, package: str) -> str:
    if not level:
        return module
    return ".".join(filter(None, [package.rsplit(".", level - 1)[0], module]))


def imported_by_call(call: ast.Call, package: str) -> str:
    """The module in `import_module("a.b")`, the package in `import_module(f"a.{name}")`, or nothing."""
    if last_name(call.func) not in ("import_module", "__import__"):
        return ""
    match call.args[:1]:
        case [ast.Constant(str(module))]:
            pass
        case [ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start)))]:
            module = start.rpartition(".")[0] or ("." if start.startswith(".") else "")
        case _:
            return ""
    return absolute(module.lstrip("."), len(module) - len(module.lstrip(".")), package)


def names_in_text(call: ast.Call) -> Iterator[str]:
    """Names that a library looks up in its caller's globals: `query("a > @LIMIT")`, `ols("y ~ scale(x)")`."""
    called = getattr(call.func, "attr", getattr(call.func, "id", ""))
    for argument in (*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "formula")):
        for piece in argument.values if isinstance(argument, ast.JoinedStr) else [argument]:
            if not isinstance(piece, ast.Constant) or not isinstance(text := piece.value, str):
                continue
            if called == "evaluate" or (called == "eval" and isinstance(call.func, ast.Name)):
                yield from re.findall(r"(?<![\w.])[^\W\d]\w*", text)
            elif called in ("query", "eval"):
                yield from re.findall(r"@(\w+)", text)
            elif "~" in text:
                yield from re.findall(r"(?<![\w.])(\w+)\(", text)


def quoted_types(hint: ast.expr | None) -> Iterator[Chain]:
    """The dotted names inside the quoted parts of a type hint."""
    match hint:
        case ast.Constant(str(text)):
            yield from (tuple(name.split(".")) for name in re.findall(r"[^\W\d][\w.]*", text))
        case ast.Subscript(generic, inner) if last_name(generic) != "Literal":
            yield from quoted_types(inner)
        case ast.Tuple(parts) | ast.List(parts):
            for part in parts:
                yield from quoted_types(part)
        case ast.BinOp(left, _, right):
            yield from quoted_types(left)
            yield from quoted_types(right)


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node, in order, short of what has a scope of its own."""
    waiting = list(nodes)[::-1]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, ast.comprehension):
            waiting += [*node.ifs, node.iter]
        elif not isinstance(node, Definition | ast.Lambda):
            waiting += reversed(list(ast.iter_child_nodes(node)))


def scope_of(nodes: Iterable[ast.AST], package: str) -> tuple[Scope, set[str]]:
    """The names that statements bind, and those that they declare global."""
    scope: Scope = {}
    declared: set[str] = set()
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                scope.setdefault(node.id, [])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name, imported in imports_of(node, package):
                scope.setdefault(name, []).append(imported)
        elif isinstance(node, ast.Global):
            declared.update(node.names)
        elif isinstance(node, Definition | ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            scope.setdefault(node.name, [])
        elif isinstance(node, ast.MatchMapping) and node.rest:
            scope.setdefault(node.rest, [])
    return scope, declared


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [parameter for parameter in every if parameter]


def does_nothing(statement: ast.AST) -> bool:
    """A docstring, `...` or `pass`."""
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )
