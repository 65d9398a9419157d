"""Follows live objects: to their module's source if a slot imports them, or else through their globals."""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from teamster.fingerprint.graph import CodeGraph, CodeNode, combine
from teamster.fingerprint.import_values import ImportValueHasher
from teamster.fingerprint.imported import Imported, note_external
from teamster.fingerprint.live import LiveHasher
from teamster.fingerprint.lookup import Lookup, Symbol
from teamster.fingerprint.modules import Module
from teamster.fingerprint.objects import narrow, unmarked
from teamster.fingerprint.scopes import Chain, spelled, without_get
from teamster.fingerprint.sources import Sources
from teamster.fingerprint.syntax import Reading, Use, read
from teamster.model.resources import task
from teamster.values.hashing import hash_value
from teamster.values.imports import imports_in_code
from teamster.values.names import bytecode, code_name, is_script, is_standard, names_in
from teamster.values.project import file_of

Namespace = dict[str, Any]
_ABOUT_THE_MODULE = frozenset({"__name__", "__file__", "__doc__", "__package__", "__spec__", "__builtins__"})


class Follower:
    """Owns the graph of one `Fingerprinter`."""

    def __init__(self, root: Path, track: Sequence[str], as_released: bool) -> None:
        self.root = root
        self.lookup = Lookup(track, as_released)
        self._graph = CodeGraph()
        self.imported = Imported(self._graph, self.lookup, self._add_import_value)
        self._sources = Sources()
        self._bodies: dict[tuple[int, int], tuple[bytes, CodeNode, FunctionType]] = {}
        self._is_script: dict[str, bool] = {}
        self._variables: dict[int, object] = {}
        self.scripts: dict[int, Namespace] = {}

    # What kind of code it is

    def is_script(self, name: object) -> bool:
        """A module that holds a pipeline is a script even when imported, so that how it is started does not count."""
        if not isinstance(name, str):
            return True
        if name not in self._is_script:
            self._is_script[name] = is_script(name) or self.is_pipeline_module(name)
        return self._is_script[name]

    @staticmethod
    def is_pipeline_module(name: str) -> bool:
        module = sys.modules.get(name)
        return file_of(module) is not None and any(map(is_pipeline, list(vars(module).values())))

    def is_followed(self, code: FunctionType | type) -> bool:
        name = code.__module__ if isinstance(code, type) else code.__globals__.get("__name__")
        return self.is_script(name) or self.lookup.module(str(name)) is not None

    def label(self, code: Any) -> str:
        """`analysis.normalise`; in a script, just `normalise`."""
        is_function = type(code) is FunctionType
        module = code.__globals__.get("__name__") if is_function else getattr(code, "__module__", None)
        name = code.__code__.co_qualname if is_function else getattr(code, "__qualname__", type(code).__qualname__)
        name = str(name).replace(".<locals>", "")
        return name if self.is_script(module) else f"{module}.{name}"

    def by_name(self, code: Any, node: CodeNode) -> str | None:
        """The name by which a slot would import something; None if it is pickled by value."""
        module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", None)
        if not isinstance(name, str) or self.is_script(module):
            return None
        home = self.lookup.module(str(module))
        if home is None:
            if isinstance(code, type) or _found_as(str(module), name) is code:
                note_external(node, "The code", code_name(code).replace(":", "."))
                return code_name(code)
            return None
        if _found_as(str(module), name) is not code:
            return None
        top = name.partition(".")[0]
        if isinstance(home, Module):
            node.edges.add(self.imported.symbol(home, top, live=True))
        else:
            self.imported.visit(node, name, home, live=True)
        return f"{module}:{name}"

    def module(self, module: ModuleType, node: CodeNode, label: str, chain: Chain = ()) -> list[str]:
        places = self.lookup.places(None, Use(chain, module.__name__))
        return sorted(filter(None, (self.imported.visit(node, label, place, live=True) for place in places)))

    def _add_import_value(self, node: CodeNode, symbol: Symbol, value: object) -> None:
        ImportValueHasher(self, node, symbol).add(value)

    def import_value(self, module: str, name: str, steps: Chain) -> bytes | None:
        """The digest of an `ImportValue` in this process; None if it has no such value."""
        home, variables = self.lookup.module(module), vars(sys.modules[module])
        if not isinstance(home, Module) or name not in variables:
            return None
        taken, value = narrow(variables[name], steps)
        self._add_import_value(node := CodeNode(), Symbol(home, name, taken), value)
        return next((each.digest for each in node.import_values if (each.name, each.steps) == (name, steps)), None)

    # Code that is pickled by value

    def by_value(self, function: FunctionType, node: CodeNode) -> bytes:
        """Lead a node to a function's body and what that uses; returns the digest of the body alone."""
        key = (id(function.__code__), id(function.__globals__))
        if key not in self._bodies:
            label, body = self.label(function), CodeNode()
            reading = self._read(function, label, body)
            body.build = partial(self._build_body, function, label, reading)
            self._bodies[key] = (reading.digest, body, function)
        digest, body, _ = self._bodies[key]
        node.edges.add(body)
        return digest

    def _read(self, function: FunctionType, label: str, node: CodeNode) -> Reading:
        code, variables = function.__code__, function.__globals__
        if syntax := self._sources.syntax_of(code):
            return read(
                [syntax], variables.get("__package__") or "", partial(self._is_task, variables), code.co_freevars
            )
        node.untracked.add(
            f"{label} has no source file, so its bytecode is compared. Another version of Python will outdate it."
        )
        uses = {Use((name,)) for name in names_in(code) if name in variables}
        return Reading(hash_value(bytecode(code)), uses | {Use((), module) for module in imports_in_code(code)})

    def _is_task(self, variables: Namespace, use: Use) -> bool:
        if use.module is not None:
            return self.lookup.is_task(None, use)
        if use.chain[0] not in variables:  # a name of the function around it, which has returned
            return use.chain[-1] == "task"
        value = variables[use.chain[0]]
        for step in use.chain[1:]:
            if not isinstance(value, ModuleType):
                return False
            value = task if (value.__name__, step) == ("teamster", "task") else vars(value).get(step)
        while isinstance(value, functools.partial):
            value = value.func
        inner = type(value) is FunctionType and value.__code__ in task.__code__.co_consts
        return value is task or inner

    def _build_body(self, function: FunctionType, label: str, reading: Reading, node: CodeNode) -> None:
        variables = function.__globals__
        name = variables.get("__name__")
        home = None if self.is_script(name) else self.lookup.module(str(name))
        if isinstance(home, Module):
            meanings = self.imported.link(node, label, home, reading.uses, live=True)
        else:
            self.scripts[id(variables)] = variables
            meanings = self.imported.link(node, label, None, [use for use in reading.uses if use.module], live=False)
            found = (self._link_global(node, label, variables, use) for use in reading.uses if not use.module)
            meanings += sorted({meaning for each in found for meaning in each})
        self.imported.follow_imports(node, reading)
        node.parts.append((label, combine([reading.digest, *meanings])))

    def _link_global(self, node: CodeNode, label: str, variables: Namespace, use: Use) -> list[str]:
        name = use.chain[0]
        if name in _ABOUT_THE_MODULE:
            return []
        if name not in variables:
            if name == "globals":
                node.untracked.add(f"{label} uses globals(): what it finds there is not followed.")
            elif hasattr(builtins, name):
                note_external(node, label, f"builtins.{name}")
            return []
        value = variables[name]
        if issubclass(type(value), ModuleType):
            return [f"{'.'.join(use.chain)}={each}" for each in self.module(value, node, label, use.chain[1:])]
        if use.write_only and type(value) in (dict, list, set):
            return []
        steps, value = narrow(value, without_get(use.chain[1:]))
        node.edges.add(self.variable(spelled((name, *steps)), value))
        return []

    def variable(self, name: str, value: object, opened: bool = False) -> CodeNode:
        def build(node: CodeNode) -> None:
            node.parts.append((name, LiveHasher(self, node, name, opened=value if opened else None).digest(value)))

        self._variables[id(value)] = value  # so that no other object gets its id
        return self._graph.node(("variable", name, id(value), opened), build)


def is_pipeline(value: object) -> bool:
    return type(value).__name__ == "Pipeline" and is_standard(type(value).__module__)


def _found_as(module: str, qualified_name: str) -> object:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = unmarked(getattr(found, "__dict__", {}).get(name))
        found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return found
