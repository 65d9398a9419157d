"""Finds the syntax that a live function was compiled from."""

from __future__ import annotations
import __future__

import ast
import linecache
import warnings
from pathlib import Path
from types import CodeType

from teamster.fingerprint.lookup import parse
from teamster.fingerprint.scopes import Function
from teamster.values.names import bytecode, codes_in
from teamster.values.project import source_of

Syntax = Function | ast.Lambda


class _Source:
    def __init__(self, text: str | bytes, file: str, flags: int | None) -> None:
        """With `flags`, the text is compiled to check functions against it, since a file can change."""
        tree = parse(text, file)
        self._nodes: dict[tuple[str, int], list[Syntax]] = {}
        for node in ast.walk(tree):
            if isinstance(node, Syntax):
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
                self._nodes.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
        self._compiled: set[CodeType] | None = None
        if flags is not None:
            with warnings.catch_warnings(action="ignore"):
                self._compiled = set(codes_in(compile(text, file, "exec", flags, dont_inherit=True)))

    def find(self, code: CodeType) -> Syntax | None:
        if self._compiled is not None and code not in self._compiled:
            return None
        nodes = self._nodes.get((code.co_name, code.co_firstlineno), [])
        if len(nodes) < 2:
            return nodes[0] if nodes else None
        spans = [
            ((line, column), (end_line, end_column))
            for line, end_line, column, end_column in code.co_positions()
            if line and end_line and column is not None and end_column
        ]

        def fit(node: Syntax) -> tuple[int, tuple[int, int]]:
            """Of several lambdas on a line, it is the innermost whose body holds the most of its instructions."""
            body = node.body if isinstance(node, ast.Lambda) else node
            start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
            return sum(start <= first and last <= end for first, last in spans), start

        best = max(nodes, key=fit)
        # Python 3.12 gives no position to a lambda that only returns a constant.
        return best if fit(best)[0] else next((node for node in nodes if _compiles_to(node, code)), None)


def _compiles_to(node: Syntax, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return False
    made = compile(ast.Expression(node), code.co_filename, "eval").co_consts
    return any(isinstance(each, CodeType) and repr(bytecode(each)) == repr(bytecode(code)) for each in made)


class Sources:
    def __init__(self) -> None:
        self._sources: dict[tuple[str, int, str], _Source | None] = {}

    def syntax_of(self, code: CodeType) -> Syntax | None:
        flags = code.co_flags & __future__.annotations.compiler_flag
        for where in ("imported", "disk", "cell"):
            key = (code.co_filename, flags, where)
            if key not in self._sources:
                self._sources[key] = _load(*key)
            if (source := self._sources[key]) and (node := source.find(code)):
                return node
        return None


def _load(file: str, flags: int, where: str) -> _Source | None:
    try:
        if where == "cell":  # IPython registers each cell under a name of its own, with no modification time
            entry = linecache.cache.get(file, ())
            is_cell = len(entry) == 4 and entry[1] is None and file not in ("<string>", "<stdin>")
            return _Source("".join(linecache.getlines(file)), file, None) if is_cell else None
        return _Source(source_of(file) if where == "imported" else Path(file).read_bytes(), file, flags)
    except (OSError, SyntaxError, ValueError):
        return None
