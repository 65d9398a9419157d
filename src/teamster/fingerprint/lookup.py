"""Where dotted names lead across the project's modules, found without importing any."""

from __future__ import annotations

import ast
import builtins
import os
import pkgutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec

from teamster.fingerprint.modules import Module, Statement
from teamster.fingerprint.scopes import Chain, chain_of, last_name, modules_run_by, spelled, walk_scope
from teamster.fingerprint.syntax import Use
from teamster.model.errors import ConfigError
from teamster.values.names import is_standard
from teamster.values.project import is_project_file, locate, note_followed, source_of

# A stored spelling: `tm.task` is left out of fingerprints under these names, so it must stay importable by both.
_TASK = ("teamster.task", "teamster.model.resources.task")


@dataclass(frozen=True)
class Symbol:
    """A name at the top of a followed module, and what is left of the dotted name."""

    module: Module
    name: str
    rest: Chain = ()

    @property
    def label(self) -> str:
        return spelled((self.module.name, self.name, *self.rest))

    @property
    def statements(self) -> list[Statement]:
        return self.module.entry(self.name, self.rest)[1]


@dataclass(frozen=True)
class External:
    """Something in Python itself or in an installed package."""

    dotted: str


@dataclass(frozen=True)
class Opaque:
    """A module of the project that cannot be read. `file` has its bytes, if there is one."""

    name: str
    reason: str
    file: str | None = None


Place = Module | Symbol | External | Opaque


class Lookup:
    """Owns the parsed modules of one `Fingerprinter`."""

    def __init__(self, track: Sequence[str], as_released: bool = False) -> None:
        self.as_released = as_released
        self._imported_by: dict[Module, list[Module]] = {}
        self._track = [track] if isinstance(track, str) else list(track)
        for name in self._track:
            if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))) or not locate(name):
                raise ConfigError(
                    f"Cannot track {name!r}: no such module is installed. "
                    "Give `track` the names that you import, such as 'sklearn' for scikit-learn."
                )
        self._modules: dict[str, Module | Opaque | None] = {}
        self._places: dict[tuple[Module | None, str | None, Chain], list[Place]] = {}

    def module(self, name: str) -> Module | Opaque | None:
        """None for a module that is not to be followed."""
        if name not in self._modules:
            self._modules[name] = self._load(name)
        return self._modules[name]

    def _load(self, name: str) -> Module | Opaque | None:
        parent = name.rpartition(".")[0]
        tracked = any(f"{name}.".startswith(f"{package}.") for package in self._track)
        if not tracked and parent and not self.module(parent) and not self._is_namespace(parent):
            return None
        above = self._modules.get(parent)
        spec = None if isinstance(above, Module) and not above.folders else self._locate(name)
        if spec is None:
            return None if is_standard(name) else Opaque(name, "was not found")
        folders = list(spec.submodule_search_locations or ())
        if not spec.has_location or not spec.origin:
            followed = any(tracked or is_project_file(f"{folder}/__init__.py") for folder in folders)
            return Module(name, "", folders, ast.Module([], []), self.is_task) if followed else None
        if not tracked and not is_project_file(f"{spec.origin}.py"):
            return None
        if not spec.origin.endswith(".py"):
            return Opaque(name, "is compiled", spec.origin)
        note_followed(name)
        try:
            return Module(name, spec.origin, folders, parse(_source(spec), spec.origin), self.is_task)
        except (OSError, SyntaxError, ValueError) as error:
            return Opaque(name, f"cannot be read ({type(error).__name__})", spec.origin)

    def _locate(self, name: str) -> ModuleSpec | None:
        if spec := name and locate(name):
            return spec
        # Python cannot look for a namespace package inside one that is not imported.
        parent, _, last = name.rpartition(".")
        above = self.module(parent) if parent else None
        if not isinstance(above, Module):
            return None
        folders = [os.path.join(folder, last) for folder in above.folders]
        if folders := list(filter(os.path.isdir, folders)):
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = folders
            return spec
        finders = map(pkgutil.get_importer, above.folders)
        return next(filter(None, (finder.find_spec(name) for finder in finders if finder)), None)

    @staticmethod
    def _is_namespace(name: str) -> bool:
        """An installed namespace package may have a part that is the project's."""
        spec = locate(name)
        return spec is not None and spec.origin is None

    def places(self, home: Module | None, use: Use) -> list[Place]:
        """All that a name may stand for, each import on the way included."""
        key = (home if use.module is None else None, use.module, use.chain)
        if key not in self._places:
            if use.module is not None:
                found = self._inside(use.module, use.chain, set())
            elif home is not None:
                found = self._global(home, use.chain)
            self._places[key] = list(dict.fromkeys(found))
        return self._places[key]

    def _global(self, home: Module, chain: Chain) -> Iterator[Place]:
        found = list(self._bound(home, chain, set()))
        if found:
            yield from found
        elif hasattr(builtins, chain[0]) or chain[0] in ("__file__", "__path__"):
            yield External(f"builtins.{chain[0]}")
        else:  # a function may bind it, or it comes with `from library import *`
            yield Symbol(home, chain[0], chain[1:])
            yield from (External(".".join((star, *chain))) for star in home.stars if not self.module(star))

    def _bound(self, module: Module, chain: Chain, seen: set[tuple[str, str]]) -> Iterator[Place]:
        name, rest = chain[0], chain[1:]
        if (module.name, name) in seen:
            return
        seen = {*seen, (module.name, name)}
        if name in module.bindings:
            yield Symbol(module, name, rest)
            for imported in module.imports[name]:
                yield from self._inside(imported.module, (*imported.chain, *rest), seen)
        for star in module.stars:
            if isinstance(source := self.module(star), Module):
                yield from self._bound(source, chain, seen)

    def _inside(self, name: str, chain: Chain, seen: set[tuple[str, str]]) -> Iterator[Place]:
        module = self.module(name)
        if module is None or (isinstance(module, Opaque) and not module.file):
            if module:  # it counts as it would where it is installed
                yield module
            if chain and any(f"{package}.".startswith(f"{name}.{chain[0]}.") for package in self._track):
                yield from self._inside(f"{name}.{chain[0]}", chain[1:], seen)
            else:
                yield External(".".join((name, *chain)).partition(".[")[0])
        elif isinstance(module, Opaque) or not chain or chain[0] == "__dict__":
            yield module
        elif found := list(self._bound(module, chain, seen)):
            yield from found
        elif module.folders and chain[0].isidentifier() and self._locate(f"{name}.{chain[0]}"):
            yield from self._inside(f"{name}.{chain[0]}", chain[1:], seen)
        else:
            yield Symbol(module, chain[0], chain[1:])
            if "__getattr__" in module.bindings and not chain[0].startswith("__"):
                yield Symbol(module, "__getattr__")

    def is_task(self, home: Module | None, use: Use, seen: tuple[Symbol, ...] = ()) -> bool:
        """Whether a name is `tm.task` or an alias, such as `gpu = tm.task(gpus=1)` or a partial."""
        for place in self.places(home, use):
            if isinstance(place, External) and place.dotted in _TASK:
                return True
            if isinstance(place, Symbol) and place not in seen:
                for statement in place.module.bindings.get(place.name, ()):
                    value = getattr(statement.node, "value", None)
                    if isinstance(value, ast.Call) and last_name(value.func) == "partial" and value.args:
                        value = value.args[0]
                    elif isinstance(value, ast.Call) and not value.args:
                        value = value.func
                    chain = chain_of(value) if value else None
                    if chain and self.is_task(place.module, Use(chain), (*seen, place)):
                        return True
        return False

    def imported_by(self, module: Module) -> list[Module]:
        """The followed modules that importing one imports in turn."""
        if module in self._imported_by:
            return self._imported_by[module]
        names = [module.name.rpartition(".")[0]] if "." in module.name else []
        for node in walk_scope(statement.node for statement in module.statements):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names += modules_run_by(node, module.package)
        found = [self.module(name) for name in dict.fromkeys(names)]
        self._imported_by[module] = [each for each in found if isinstance(each, Module)]
        return self._imported_by[module]


def _source(spec: ModuleSpec) -> bytes:
    assert spec.origin
    try:
        return source_of(spec.origin)
    except NotADirectoryError:  # in a zip archive
        data: bytes = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
        return data


def parse(source: str | bytes, file: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # the import has given them already
        return ast.parse(source, os.path.basename(file))
