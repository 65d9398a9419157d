"""The statements by which importing a module changes something outside it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from teamster.fingerprint.lookup import External, Lookup, Symbol
from teamster.fingerprint.modules import Module, Statement
from teamster.fingerprint.scopes import Chain, Function, base_of
from teamster.fingerprint.syntax import Use
from teamster.values.names import is_standard

# Of what a module may set up in Python itself, only these can change a result.
_STANDARD_SETTINGS = re.compile(r"os\.(environ|putenv|chdir).*|(random|decimal|locale|csv|time)\..*")
_NOT_BY_LIBRARY = re.compile(r"matplotlib\.use|pandas\.options\.display\..*")

OPTIONS = "library options"
"""In place of a library's name: settings that also act on code which never names the library."""
_OPTIONS = re.compile(
    r"pandas\.(options\..*|(re)?set_option)|numpy\.(seterr|set_printoptions)|polars\.Config\b.*|xarray\.set_options"
    r"|torch\.(set_default_.*|set_float32_.*|use_deterministic_.*|backends\..*)|jax\.config\..*|sklearn\.set_config"
    r"|sys\.set_int_max_str_digits|calendar\.setfirstweekday|mimetypes\..*|(codecs|sqlite3)\.register.*|copyreg\..*"
)
_WARNING_FILTERS = re.compile(r"warnings\.(filterwarnings|simplefilter|resetwarnings)")


class Effects:
    """Owns, for each module, its statements by the library that they change."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._settings: dict[Module, dict[str, list[Statement]]] = {}

    def on_library(self, module: Module, package: str) -> list[Statement]:
        """Such as `numpy.random.seed(0)`. `package` may be `OPTIONS`."""
        if module not in self._settings:
            self._settings[module] = self._find_settings(module)
        return self._settings[module].get(package, [])

    def _find_settings(self, module: Module) -> dict[str, list[Statement]]:
        settings: dict[str, list[Statement]] = {}
        changes = {statement: list(self._set_by(statement, set())) for statement in module.statements}
        # Filters can change a result only if one of them turns warnings into errors.
        raises_warnings = any(
            _WARNING_FILTERS.fullmatch(dotted) and "error" in source.reading.texts
            for found in changes.values()
            for dotted, source in found
        )
        for statement, found in changes.items():
            packages = set()
            for dotted, _ in found:
                if _OPTIONS.fullmatch(dotted) or (raises_warnings and _WARNING_FILTERS.fullmatch(dotted)):
                    packages.add(OPTIONS)
                if _NOT_BY_LIBRARY.fullmatch(dotted):
                    continue
                if not is_standard(dotted) or _STANDARD_SETTINGS.fullmatch(dotted):
                    packages.add(dotted.partition(".")[0])
            for package in packages:
                settings.setdefault(package, []).append(statement)
        return settings

    def _set_by(self, statement: Statement, seen: set[Statement]) -> Iterator[tuple[str, Statement]]:
        """What a statement changes in libraries, also through the functions that it calls, and where that is done."""
        for chain in statement.actions:
            for place in self._lookup.places(statement.module, Use(chain)):
                if isinstance(place, External):
                    yield place.dotted, statement
                elif isinstance(place, Symbol):
                    for called in set(place.module.bindings.get(place.name, ())) - seen:
                        seen.add(called)
                        if isinstance(called.node, Function):
                            for node in called.node.body:
                                yield from self._set_by(Statement(place.module, node), seen)

    def on_others(self, module: Module) -> list[Statement]:
        """Such as `config.LEVEL = 2`, or a definition that registers itself in another module."""
        return [statement for statement in module.statements if self._changes_others(statement)]

    def _changes_others(self, statement: Statement) -> bool:
        node = statement.node
        applied = [chain for decorator in getattr(node, "decorator_list", ()) if (chain := base_of(decorator))]
        bases = [chain for base in getattr(node, "bases", ()) if (chain := base_of(base))]

        def elsewhere(chains: list[Chain]) -> Iterator[Symbol]:
            places = (place for chain in chains for place in self._lookup.places(statement.module, Use(chain)))
            found = (place for place in places if isinstance(place, Symbol) and place.module is not statement.module)
            return (symbol for symbol in found if not symbol.module.imports.get(symbol.name))

        changing = [chain for chain in applied if not self._lookup.is_task(statement.module, Use(chain))]
        return any(map(_keeps_state, elsewhere(statement.actions + changing))) or any(
            "__init_subclass__" in member.binds
            for base in elsewhere(bases)
            for definition in base.module.bindings.get(base.name, ())
            for member in definition.members()
        )


def _keeps_state(symbol: Symbol) -> bool:
    """Anything but a function that changes none of its module's variables."""
    statements = symbol.module.bindings.get(symbol.name, ())
    return not statements or any(
        not isinstance(each.node, ast.FunctionDef) or each.reading.changes for each in statements
    )
