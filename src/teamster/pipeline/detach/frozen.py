"""A pipeline as it was when it was launched, in a form that each of its drivers can load.

The graph is pickled with the script's functions, and the project's modules go as the snapshot that slots get. A driver
makes its own fingerprints from what it has loaded, so a result is always stored under what it was made from.
"""

import ast
import copyreg
import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import msgspec

from teamster.display.text import a_few
from teamster.fingerprint import Fingerprinter
from teamster.fingerprint.sources import Sources
from teamster.model.errors import ConfigError
from teamster.pipeline.graph import BranchAxis, Graph, Placeholder, TargetDefinition, substitute
from teamster.pipeline.provenance.git import git_state
from teamster.protocol.snapshot import Snapshot
from teamster.scheduler.blobs import Blobs
from teamster.store.pickling import Project
from teamster.tasks.snapshots import Snapshots
from teamster.values import overrides, project
from teamster.values.imports import imports_in_code
from teamster.values.names import is_script
from teamster.worker.snapshot_import import SnapshotFinder


class CodeDigests(NamedTuple):
    """What a driver must come to, if it has loaded what was launched."""

    targets: dict[str, list[bytes]]
    module_values: dict[str, bytes]
    """By dotted name."""


@dataclass
class FrozenPipeline:
    """It holds the user's variables, which may be secret."""

    graph: bytes
    snapshot: bytes
    scripts: dict[str, bytes]
    """The source of each file that has pickled code."""
    cells: dict[str, Any]
    """The same for a notebook, as entries of `linecache`."""
    parameters: bytes
    """Their values, and which of them `--set` and `--params` changed in each module."""
    digests: CodeDigests


def freeze(graph: Graph, targets: list[TargetDefinition], modules: list[str]) -> FrozenPipeline:
    """`modules` are those that the run needs besides what the targets import."""
    with project.unchanging():
        digests = _digests(graph, targets)
        pickler = _GraphPickler(file := io.BytesIO(), graph)
        try:
            pickler.dump_all(graph)
        except Exception as error:
            raise ConfigError(
                f"{_unpicklable_part(graph)} cannot be handed to a detached driver: {error}. "
                "Make what it uses inside the function"
            ) from error
        snapshot = bytes(Snapshots(Blobs(lambda key: None)).current([*pickler.imports, *modules]).blob.data)
        scripts, cells = {}, {}
        for name in pickler.files:
            if project.is_project_file(name):
                with suppress(OSError):
                    scripts[name] = project.source_of(name)
            if name not in scripts and len(linecache.cache.get(name, ())) == 4:
                cells[name] = linecache.cache[name]
    parameters = cloudpickle.dumps((overrides.state.values, overrides.state.changed))
    return FrozenPipeline(file.getvalue(), snapshot, scripts, cells, parameters, digests)


def thaw(frozen: FrozenPipeline) -> Graph:
    """Make this process stand in for the one that launched the run. Call it once, in a process of Teamster's own."""
    snapshot = msgspec.msgpack.decode(frozen.snapshot, type=Snapshot)
    os.chdir(snapshot.directory)
    SnapshotFinder().use(snapshot)
    for path, source in [*snapshot.modules.values(), *frozen.scripts.items()]:
        project.remember(path, source)
    linecache.cache.update(frozen.cells)
    try:
        unpickler = pickle.Unpickler(io.BytesIO(frozen.graph))
        graph: Graph = unpickler.load()
        while more_globals := unpickler.load():
            for function, names in more_globals:
                function.__globals__.update(names)
        # Fingerprints count the changes, also in modules that only a task will import.
        overrides.state.values, overrides.state.changed = pickle.loads(frozen.parameters)
    except Exception as error:
        raise ConfigError(f"the detached driver cannot load the pipeline: {type(error).__name__}: {error}") from error
    # The classes and functions in stored results are looked up by name in the script.
    for target in graph.targets.values():
        if type(target.function) is FunctionType and is_script(target.function.__module__):
            graph.namespace = target.function.__globals__ | graph.namespace
    sys.modules["__main__"] = script = ModuleType("__main__")
    vars(script).update(graph.namespace, __name__="__main__")
    # One that no target imports may fill a registry or change a setting.
    fingerprinter = Fingerprinter(graph.root, graph.track)
    for name in snapshot.imports:
        has_pipeline = b"Pipeline(" in snapshot.modules[name][1]
        if name not in sys.modules and not has_pipeline and fingerprinter.changes_other_modules(name):
            importlib.import_module(name)
    return graph


def check_unchanged(frozen: FrozenPipeline, graph: Graph, targets: list[TargetDefinition]) -> list[str]:
    """Raise if a module does not come to the values that it had at the launch.

    Returns the targets whose code has another fingerprint here for any other reason.
    """
    then, now = frozen.digests, _digests(graph, targets)
    if changed := [name for name, digest in then.module_values.items() if now.module_values.get(name) != digest]:
        raise ConfigError(
            f"{a_few([f'`{name}`' for name in changed])} is not what it was when the run was launched. A detached "
            "driver imports modules afresh. If the value was changed after the import, pass it as an argument. If it "
            "comes from a large file that has been edited since, run again. If it is meant to differ, work it out "
            "inside the function, or give the target a `version`"
        )
    return [name for name, digests in then.targets.items() if now.targets.get(name) != digests]


def _digests(graph: Graph, targets: list[TargetDefinition]) -> CodeDigests:
    fingerprinter, found = Fingerprinter(graph.root, graph.track), CodeDigests({}, {})
    for target in targets:
        if target.function is None or (graph.options | target.options).get("version") is not None:
            continue
        fingerprints = [fingerprinter.of(code) for code in _code_in(target)]
        found.targets[target.name] = [fingerprint.digest for fingerprint in fingerprints]
        for fingerprint in fingerprints:
            for value in fingerprint.expectations.values:
                found.module_values[".".join((value.module, value.name, *value.steps))] = value.digest
    return found


def _code_in(target: TargetDefinition) -> list[object]:
    """Its function, and the functions and classes among its arguments."""
    found: dict[int, object] = {id(target.function): target.function}

    def note(value: Any) -> Any:
        if not isinstance(value, Placeholder):
            code = value if callable(value) else type(value)
            found.setdefault(id(code), code)
        return value

    literal = [axis.over for axis in target.axes() if not isinstance(axis.over, TargetDefinition)]
    substitute((target.args, target.kwargs, literal), note)
    return list(found.values())


class _GraphPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes where the code that it pickles comes from, and what that imports."""

    def __init__(self, file: Any, graph: Graph | None) -> None:
        """Without a `graph`, a target is pickled without the rest of its pipeline."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._graph = graph
        self.files: set[str] = set()
        self.imports: set[str] = set()
        self._functions: list[FunctionType] = []

    def dump_all(self, graph: Graph) -> None:
        """The graph, and then lists of functions with further globals of theirs, the last of which is empty."""
        self.dump(graph)
        sources = Sources()
        while True:
            functions, self._functions = self._functions, []
            more_globals = [(each, names) for each in functions if (names := _globals_in_header(each, sources))]
            self.dump(more_globals)
            if not more_globals:
                return

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            self.files.add(value.co_filename)
            self.imports.update(imports_in_code(value))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the name of its file
        elif kind is FunctionType and is_script(str(value.__globals__.get("__name__"))):
            self._functions.append(value)
        elif kind is Placeholder:
            return Placeholder, (value.index, value.source if self._graph else None)
        elif kind is BranchAxis:
            return _with_state(BranchAxis, vars(value))
        elif self._graph is not None and value is self._graph:
            frozen = {"namespace": _script_names(self._graph), "git_at_launch": git_state(value.root, value.file)}
            return _with_state(Graph, vars(value) | frozen)
        elif kind is Graph:
            # Of another pipeline in the script, only the names of its targets matter.
            bare = replace(value, namespace={}, request={}, options={}, targets=dict.fromkeys(value.targets))
            return _with_state(Graph, vars(bare))
        return super().reducer_override(value)


def _globals_in_header(function: FunctionType, sources: Sources) -> dict[str, Any]:
    """Those that decorators, defaults and annotations name. Fingerprints count them, and cloudpickle drops them."""
    syntax = sources.syntax_of(function.__code__)
    if syntax is None:
        return {}
    parts: list[ast.AST | None] = [
        syntax.args,
        *getattr(syntax, "decorator_list", ()),
        getattr(syntax, "returns", None),
    ]
    parts += [node.annotation for node in ast.walk(syntax) if isinstance(node, ast.AnnAssign)]
    names = {node.id for part in parts if part for node in ast.walk(part) if isinstance(node, ast.Name)}
    found = {}
    for name in sorted(names & function.__globals__.keys()):
        with suppress(Exception):  # no task can need one that does not pickle
            cloudpickle.dumps(function.__globals__[name])
            found[name] = function.__globals__[name]
    return found


def _with_state(kind: type, state: dict[str, Any]) -> tuple[Any, ...]:
    return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]


def _script_names(graph: Graph) -> dict[str, Any]:
    """What a run looks up among the script's globals. The rest may be large, or may not pickle."""
    names: dict[str, Any] = {
        name: graph.namespace[name] for name in ("__name__", "__file__") if name in graph.namespace
    }
    for name, kind in Project.of_script(graph.root, graph.namespace).classes.items():
        with suppress(Exception):  # then no result can hold it
            cloudpickle.dumps(kind)
            names[name] = kind
    for name, value in list(graph.namespace.items()):
        other = inspect.getattr_static(value, "__teamster_graph__", None)
        if isinstance(other, Graph) and other is not graph:
            names[name] = SimpleNamespace(__teamster_graph__=other)
    return names


def _unpicklable_part(graph: Graph) -> str:
    for target in graph.targets.values():
        try:
            _GraphPickler(io.BytesIO(), None).dump((target, [axis.over for axis in target.axes()]))
        except Exception:
            return f"`{target.name}`"
    return "a setting of the pipeline"
