"""Follows code in modules that a slot imports. The source says what runs; live values add what import read.

`live` is False beyond an import inside a function. Whether the driver happens to have loaded such a module must not
change a fingerprint, so there only the source counts.
"""

from __future__ import annotations

import ast
import copy
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from teamster.fingerprint.effects import OPTIONS, Effects
from teamster.fingerprint.graph import CodeGraph, CodeNode, combine
from teamster.fingerprint.lookup import External, Lookup, Opaque, Place, Symbol
from teamster.fingerprint.modules import Module, Statement
from teamster.fingerprint.objects import narrow
from teamster.fingerprint.origins import Origins, is_environment, origins_of
from teamster.fingerprint.scopes import Chain, Function, without_get
from teamster.fingerprint.syntax import Reading, Use
from teamster.values import opens
from teamster.values.expected import VARIABLE, ImportValue, variable_digest
from teamster.values.files import File, digest_file
from teamster.values.names import globals_of, is_standard
from teamster.values.variables import belongs_to_the_job

_DYNAMIC = re.compile(
    r"builtins\.(eval|exec|__import__|__subclasses__)|importlib\.(import_module|util\..*)|runpy\..*|sys\.modules.*|ctypes\..*DLL"
)
_RUNS_PROGRAMS = re.compile(r"subprocess\.(run|call|check_.*|Popen)|os\.(system|popen)|teamster\.(shell|mpi)")


class Imported:
    """Builds the nodes for the names and modules of the project."""

    def __init__(self, graph: CodeGraph, lookup: Lookup, add_value: Callable[[CodeNode, Symbol, object], None]) -> None:
        self._graph = graph
        self._lookup = lookup
        self._add_value = add_value
        self._effects = Effects(lookup)

    def link(self, node: CodeNode, label: str, home: Module | None, uses: Iterable[Use], live: bool) -> list[str]:
        """Lead a node to all that it uses, and tell what each name stands for."""
        meanings = set()
        for use in uses:
            for place in self._lookup.places(home, use):
                if use.write_only and isinstance(place, Symbol) and place.module.is_container(place.name):
                    continue
                if use.write_only and isinstance(place, External) and is_standard(place.dotted):
                    meanings.add(place.dotted)
                elif meaning := self.visit(node, label, place, live and use.module is None, home):
                    meanings.add(f"{use.module or ''}:{'.'.join(use.chain)}={meaning}")
        return sorted(meanings)

    def visit(self, node: CodeNode, label: str, place: Place, live: bool, home: Module | None = None) -> str | None:
        """Lead a node to one place. Returns the place's name, unless it is only an import on the way."""
        if isinstance(place, Symbol):
            if not self._has_own_meaning(place):
                return None
            node.edges.add(self.symbol(place.module, place.name, live, place.rest))
            passing = place.module.imports.get(place.name)
            return None if passing else f"{place.module.name}.{place.name}"
        if isinstance(place, Module):
            node.edges.add(self._graph.node(("module", place, live), partial(self._build_module, place, live)))
            return place.name
        if isinstance(place, Opaque):
            node.edges.add(self._graph.node(place, partial(_build_opaque, place)))
            return place.name if place.file else None
        note_external(node, label, place.dotted)
        if home and place.dotted in ("builtins.globals", "sys.modules"):
            self.visit(node, label, home, live)
        elif home and not place.dotted.startswith("builtins."):
            node.edges.add(self._on_import(home, place.dotted.partition(".")[0], live))
        return place.dotted

    def _has_own_meaning(self, symbol: Symbol) -> bool:
        """An import has none, unless statements choose between imports or change the project's module."""
        module, name = symbol.module, symbol.name
        if not module.imports.get(name):
            return True
        if not all(statement.is_plain_import for statement in module.bindings[name]):
            return True
        places = self._lookup.places(module, Use((name,)))
        return bool(module.definers(name)) and not any(isinstance(place, External) for place in places)

    def symbol(self, module: Module, name: str, live: bool, steps: Chain = ()) -> CodeNode:
        """A top-level name. Of settings that no function changes, just the entry that `steps` lead to."""
        steps = without_get(steps)
        if not steps or module.imports.get(name) or module.writers(name):
            steps = ()
        elif live and name in (variables := globals_of(module.name)) and not module.is_definition(name):
            steps = narrow(variables[name], steps)[0]
        else:
            steps = module.entry(name, steps)[0]
        symbol = Symbol(module, name, steps)
        return self._graph.node((symbol, live), partial(self._build_symbol, symbol, live))

    def _build_symbol(self, symbol: Symbol, live: bool, node: CodeNode) -> None:
        module, name, label = symbol.module, symbol.name, symbol.label
        digests: dict[str, list[bytes | str]] = {label: []}
        changers = [] if live else module.possible_changers(name)
        for statement in symbol.statements + changers:
            for part, reading in _pieces(statement, name, label):
                meanings = self.link(node, part, module, reading.uses, live)
                self.follow_imports(node, reading)
                self._follow_quoted_types(node, module, reading, live)
                digests.setdefault(part, []).extend([reading.digest, *meanings])
        node.parts += [(part, combine(pieces)) for part, pieces in digests.items() if pieces]
        if not self._lookup.as_released:
            node.edges.add(self._on_import(module, OPTIONS, live))
        for writer in module.writers(name):
            node.edges.update(self.symbol(module, bound, live) for bound in writer.binds)
        if name.startswith("__") and name not in module.bindings:
            return
        if live and name in globals_of(module.name):
            self._add_value(node, symbol, narrow(globals_of(module.name)[name], symbol.rest)[1])
        elif not live:
            origins = origins_of(_computing(symbol), self._lookup)
            node.guessed = not origins.self_contained or module.is_container(name) or bool(module.writers(name))
            if origins.may_read_settings or origins_of(changers, self._lookup).may_read_settings:
                node.unproven.add(module)
            add_named_files(node, module, origins)
            add_named_variables(node, module, origins, self._lookup)
            if origins.variables:
                node.untracked.add(
                    f"{label} is worked out when a function imports {module.name}, so only the environment variables "
                    "that its definition names are tracked. Import the module at the top to track its value."
                )

    def _follow_quoted_types(self, node: CodeNode, module: Module, reading: Reading, live: bool) -> None:
        """Libraries resolve an annotation such as `"Options"` in the module's globals."""
        if self._lookup.as_released:
            return
        for chain in reading.quoted_types:
            for place in self._lookup.places(module, Use(chain)):
                if isinstance(place, Symbol) and place.name in place.module.bindings:
                    self.visit(node, place.label, place, live)

    def changes_other_modules(self, name: str) -> bool:
        module = self._lookup.module(name)
        return isinstance(module, Module) and bool(self._effects.on_others(module))

    def reached_live(self, module: str, name: str) -> CodeNode | None:
        """A name's node with its live values, if some target has led there through imports at the top."""
        home = self._lookup.module(module)
        if isinstance(home, Module) and (Symbol(home, name), True) in self._graph:
            return self.symbol(home, name, live=True)
        return None

    def _build_module(self, module: Module, live: bool, node: CodeNode) -> None:
        """A module that is passed around, or searched with `getattr`, counts with all that it holds."""
        uses = [Use((name,)) for name in module.bindings if not name.startswith("__") or name == "__getattr__"]
        inside = [f"{module.name}.{found.name}" for found in pkgutil.iter_modules(module.folders)]
        inside = [name for name in inside if not name.endswith(".__main__")]
        meanings = self.link(node, module.name, module, uses, live)
        for name in module.stars:
            self.visit(node, module.name, self._lookup.module(name) or External(name), live)
        self.link(node, module.name, None, [Use((), name) for name in inside], False)
        node.parts.append((module.name, combine(meanings)))

    def follow_imports(self, node: CodeNode, reading: Reading) -> None:
        """An import inside a function may fill a registry or change a setting, which no live value then shows."""
        modules = (self._lookup.module(name) for name in reading.imports)
        node.edges.update(self._on_import(module, None, False) for module in modules if isinstance(module, Module))

    def _on_import(self, module: Module, package: str | None, live: bool) -> CodeNode:
        """What importing a module sets up in a library or, without one, in the project's other modules."""

        def build(node: CodeNode) -> None:
            label = f"{module.name} (its settings for {package or 'other modules'})"
            statements = self._effects.on_library(module, package) if package else self._effects.on_others(module)
            pieces: list[bytes | str] = []
            for statement in statements:
                pieces += [statement.reading.digest, *self.link(node, label, module, statement.reading.uses, live)]
            if pieces:
                node.parts.append((label, combine(pieces)))
            if (origins := origins_of(statements, self._lookup)).reads_outside:
                node.unproven.add(module)
                if not self._lookup.as_released:
                    add_named_variables(node, module, origins, self._lookup)
            node.edges.update(self._on_import(other, package, live) for other in self._lookup.imported_by(module))

        return self._graph.node(("import", module, package, live), build)


def note_external(node: CodeNode, label: str, dotted: str) -> None:
    if not is_standard(dotted):
        node.packages.add(dotted.partition(".")[0])
    elif _DYNAMIC.fullmatch(dotted):
        node.picks_code_at_run_time = True
        node.untracked.add(
            f"{label} uses {dotted.removeprefix('builtins.')}: code that it picks as it runs is not followed."
        )
    elif _RUNS_PROGRAMS.fullmatch(dotted):
        node.untracked.add(f"{label} runs other programs, which are not followed. Pass what they read as a tm.File.")
    elif is_environment(dotted):
        node.untracked.add(f"{label} uses environment variables: those read while a task runs are not tracked.")


def _pieces(statement: Statement, name: str, label: str) -> Iterator[tuple[str, Reading]]:
    """A class gives a piece for each method, so that their order does not count and `why` can name one."""
    node = statement.node
    if not isinstance(node, ast.ClassDef) or node.name != name:
        yield label, statement.reading
        return
    rest = copy.copy(node)
    rest.body = [member for member in node.body if not isinstance(member, Function)]
    yield label, statement.module.read([*statement.guards, rest])
    for member in node.body:
        if isinstance(member, Function):
            yield f"{label}.{member.name}", statement.module.read([member])


def _computing(symbol: Symbol) -> Iterator[Statement]:
    """The statements that work out a value on import, as opposed to defining code."""
    for statement in symbol.statements:
        if isinstance(statement.node, ast.ClassDef):
            yield from statement.members()
        elif not any(statement.binds.values()):
            yield statement


def add_named_files(node: CodeNode, module: Module, origins: Origins) -> bool:
    """With no value to go by, count the files that the statements spell out. Returns whether there are any.

    Slots observe these files too, unless a C library reads them. They are part of the keys of stored results.
    """
    if not origins.reads_files:
        return False
    texts = [text for text in origins.texts if text and "\0" not in text]
    paths = [os.path.join(folder, text) for text in texts for folder in ("", os.path.dirname(module.file))]
    files = [File(os.path.abspath(path)) for path in paths if os.path.isfile(path)]
    node.files.update(files)
    return bool(files)


def add_named_variables(node: CodeNode, module: Module, origins: Origins, lookup: Lookup) -> None:
    """With no value to go by, count the environment variables that the statements spell out."""
    record = opens.imports.get(module.name) if module.name in sys.modules else None
    for name in origins.variables:
        value = os.environ.get(name)
        if value is not None:
            node.parts.append((VARIABLE + name, combine([value])))
        if lookup.as_released or not name.isidentifier() or belongs_to_the_job(name):
            continue
        node.import_values.add(ImportValue(module.name, VARIABLE + name, (), variable_digest(value)))
        # A slot repeats the driver's import with the variables that this had.
        if record and (on_import := record.variable(name)) != value:
            node.parts.append((f"{VARIABLE}{name} on import", variable_digest(on_import)))


def _build_opaque(opaque: Opaque, node: CodeNode) -> None:
    if opaque.file and os.path.isfile(opaque.file):
        node.parts.append((opaque.name, digest_file(opaque.file)))
        node.untracked.add(f"The module {opaque.name} {opaque.reason}: it counts as a whole, without what it uses.")
    else:
        node.untracked.add(f"The module {opaque.name} {opaque.reason}, so it is not followed.")
