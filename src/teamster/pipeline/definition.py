"""`Pipeline` and `read`: what users call. The machinery is imported when it is first used."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Unpack

from teamster.model import fields
from teamster.model.config import absolute_folder, folders_to_search, load_config
from teamster.model.errors import ConfigError
from teamster.model.keywords import lists_keys
from teamster.pipeline.graph import Graph, TargetDefinition
from teamster.pipeline.options import ErrorPolicy, TargetKeys, check_errors, check_settings
from teamster.pipeline.picks import pick_entry
from teamster.pipeline.targets import Target, capture, check_call, definition_of
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.projects import layout_for, layout_to_read
from teamster.store.reading import read_stored, split_name
from teamster.store.records import StoreError
from teamster.values.project import is_project_file

if TYPE_CHECKING:
    from teamster.pipeline.explain import Explanation
    from teamster.pipeline.provenance.report import Provenance
    from teamster.runs.handle import Run
    from teamster.tasks.cluster import Cluster

_LONGEST_NAME = 200
_CHECKS: dict[str, fields.Check] = {"track": fields.several(fields.line), "root": fields.text}

file_being_loaded: ContextVar[Path | None] = ContextVar("file_being_loaded", default=None)
"""Set while a command runs a pipeline's file."""


@lists_keys
class Pipeline:
    """A graph of named, cached calls.

    Example:
        pipeline = tm.Pipeline(memory="4GB")
        tables = pipeline.add("tables", clean, tm.each(pipeline.files("raw", "data/*.csv")))
        pipeline.add("summary", summarize, tables)
        pipeline.run()

    Args:
        track: Installed packages whose code counts as the project's does.
        root: The project's folder: relative paths start there, and the store is in it. It defaults to the folder of
            the pipeline's file, or to the working directory in a notebook.
        **defaults: For all targets, any resource, and the options `rerun`, `watch`, `version`, `format`, `storage`,
            `errors` and `untracked`, which `Target.using` describes.

    Resources:
        {resources}
    """

    def __init__(
        self,
        *,
        track: str | Iterable[str] = (),
        root: str | os.PathLike[str] | None = None,
        **defaults: Unpack[TargetKeys],
    ) -> None:
        request, options = check_settings(defaults, "Pipeline()")
        packages = list(track) if isinstance(track, Iterable) and not isinstance(track, str) else track
        own = fields.checked({"track": packages, "root": root}, _CHECKS, "Pipeline()")
        namespace = _script_of(_caller())
        file = _file_in(namespace)
        folder = Path(os.path.abspath(file.parent if file else "."))
        if root:
            folder = absolute_folder(root, "Pipeline(): root")
        if not folder.is_dir():
            raise ConfigError(f"Pipeline(): root: {folder} is not a folder")
        self.__teamster_graph__ = Graph(folder, file, namespace, own.get("track", ()), request, options)
        self._targets: dict[str, Target] = {}

    def add(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Target:
        """Add a target, whose value is `function(*args, **kwargs)`. Nothing runs yet.

        Args:
            name: What commands, messages and the store call it.
            function: What to call.
            *args, **kwargs: Its arguments. A target among them stands for its value, a `tm.File` is an input whose
                content counts, and `tm.each` makes branches.

        Example:
            model = pipeline.add("model", fit, table, penalty=0.1)
        """
        check_call(_checked_name(name), function, args, kwargs)
        graph = graph_of(self)
        (args, kwargs), placeholders = capture((args, kwargs))
        definition = TargetDefinition(name, graph, function, args, kwargs, placeholders)
        for other in definition.upstream():
            if other.graph is not graph:
                raise ConfigError(
                    f"`{name}` uses `{other.name}` of another Pipeline; add that target to this one first"
                )
        return self._register(definition, _caller())

    def files(self, name: str, *patterns: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Target:
        """Add a target whose value is a sorted list of `File`: all that match when the pipeline runs.

        Args:
            name: The target's name.
            *patterns: Paths or glob patterns, or lists of them. Relative ones start from the project's folder.

        Example:
            reads = pipeline.files("reads", "data/**/*.fastq.gz")
        """
        definition = TargetDefinition(_checked_name(name), graph_of(self))
        given: list[Any] = []
        for item in patterns:
            if isinstance(item, str | os.PathLike) or not isinstance(item, Iterable):
                given.append(item)
            else:
                given.extend(item)
        if not patterns or not all(isinstance(part, str | os.PathLike) and os.fspath(part) for part in given):
            raise ConfigError(f'`{name}`: files() needs paths or patterns, such as "data/*.csv"')
        definition.patterns = tuple(os.path.expanduser(fields.text(part)) for part in given)
        return self._register(definition, _caller())

    def run(
        self,
        *names: str | Target,
        cluster: Cluster | None = None,
        errors: ErrorPolicy | None = None,
        first: int | None = None,
        detach: bool = False,
    ) -> Run | None:
        """Build what is outdated. Raises `PipelineFailed` if anything fails.

        Args:
            *names: The targets to build, or branches such as "call[A,*]", with what they need. Without names, all.
            cluster: An open `tm.Cluster` to run on. Without it, one is opened for this run.
            errors: "stop", "continue" or "omit", for the targets that do not set their own.
            first: Build only so many branches of each of those targets, and what they need.
            detach: Leave the run to a driver of its own, and return a `tm.Run` once it is under way.

        Example:
            pipeline.run("summary", errors="continue")
            pipeline.run("call", first=2)
        """
        if file := file_being_loaded.get():
            raise ConfigError(
                f"{file} calls run() while it is being loaded. "
                'Remove the call, or put it under `if __name__ == "__main__":`'
            )
        from teamster.pipeline.plan.selection import select
        from teamster.pipeline.run.loop import run_pipeline

        checks = {"errors": check_errors, "first": fields.at_least(1), "detach": fields.flag}
        given = fields.checked({"errors": errors, "first": first, "detach": detach}, checks, "run()")
        graph = graph_of(self)
        selection = select(graph, map(_name_of, names), given.get("first"))
        if not detach:
            run_pipeline(graph, selection, graph.config(), cluster=cluster, errors=given.get("errors"))
            return None
        if cluster is not None:
            raise ConfigError(
                "run(): a detached run cannot use `cluster`, which ends with this process. "
                "Leave it out, and put its settings in teamster.toml"
            )
        from teamster.pipeline.detach.launch import launch

        return launch(graph, selection, graph.config(), given.get("errors"))

    def outdated(self, *names: str | Target) -> list[str]:
        """The targets that a run would build, or might once those before them are built, in the order of building.

        Args:
            *names: The targets to look at, with what they depend on. Without names, all.

        Example:
            assert pipeline.outdated() == ["model", "summary"]
        """
        from teamster.pipeline.explain import explain_all

        explanations = explain_all(graph_of(self), [_name_of(name) for name in names])
        return [explanation.name for explanation in explanations if explanation.state != "current"]

    def why(self, name: str | os.PathLike[str] | Target) -> Explanation:
        """Why a target or branch is outdated, and what its fingerprint cannot follow.

        Args:
            name: A target, a branch such as "align[A]", or a pattern such as "call[A,*]". A file's path stands for
                the branch that made it.

        Example:
            print(pipeline.why("model"))
        """
        from teamster.pipeline.explain import explain
        from teamster.pipeline.provenance.lookup import name_for

        graph = graph_of(self)
        return explain(graph, name_for(graph, name if isinstance(name, os.PathLike) else _name_of(name)))

    def read(self, name: str | Target, *, partial: bool = False) -> Any:
        """The value of a target or branch, as the last run left it.

        Args:
            name: A target, a branch such as "align[A]", or a pattern such as "call[A,*]".
            partial: Give a dict of the finished branches, by position if they have no keys. It works during a run too.

        Example:
            summary = pipeline.read("summary")
        """
        graph = graph_of(self)
        graph.target(split_name(_name_of(name))[0])
        return _read(layout_for(graph.config()), name, graph.namespace, partial)

    def __getitem__(self, name: str) -> Target:
        """The target of that name, as in `pipeline["align"].using(cores=8)`."""
        return self._targets.get(name) or Target(graph_of(self).target(name))

    def __iter__(self) -> Iterator[str]:
        """The names of the targets, in the order in which they were added."""
        return iter(self._targets)

    def __repr__(self) -> str:
        return f"<Pipeline of {len(self._targets):,} targets in {graph_of(self).root}>"

    def __reduce__(self) -> Any:
        raise TypeError("a task cannot use the pipeline itself; pass it the targets that it needs as arguments")

    def _register(self, definition: TargetDefinition, caller: FrameType) -> Target:
        name, definitions = definition.name, graph_of(self).targets
        if name not in definitions:
            definitions[name] = definition
            self._targets[name] = Target(definition)
        elif "__file__" in caller.f_globals or name not in self._targets:
            raise ConfigError(f"there is already a target called `{name}`; give each its own name")
        else:
            graph_of(self).redefine(definition)
        return self._targets[name]


def graph_of(pipeline: Pipeline) -> Graph:
    """For Teamster's own use. The attribute has a special name, so that users do not take it for theirs."""
    return pipeline.__teamster_graph__


def read(name: str | Target, root: str | os.PathLike[str] | None = None, *, partial: bool = False) -> Any:
    """The value of a target or branch, from the store alone.

    Args:
        name: A target, a branch such as "align[A]", or a pattern such as "call[A,*]".
        root: The project's folder. Without it, the store is the one beside the calling script, or else the nearest at
            or above the working directory.
        partial: Give a dict of the finished branches, by position if they have no keys. It works during a run too.

    Example:
        summary = tm.read("summary", root="~/study")
    """
    script = _script_of(_caller())
    return _read(find_store(folders_to_search(root, _file_in(script), "tm.read: root")), name, script, partial)


def provenance(name: str | os.PathLike[str] | Target, root: str | os.PathLike[str] | None = None) -> Provenance:
    """How a result was made, and all that it was made from. It needs only the store.

    Args:
        name: A target, a branch such as "align[A]", a pattern, or the path of a file that was returned or published.
        root: The project's folder, as in `tm.read`.

    Example:
        print(tm.provenance("results/A/calls.vcf.gz"))
    """
    from teamster.pipeline.provenance.lookup import ResultFinder
    from teamster.pipeline.provenance.tracing import trace

    layout = find_store(folders_to_search(root, _file_in(_script_of(_caller())), "tm.provenance: root"))
    if isinstance(name, Target):
        name = definition_of(name).shown.name
    return trace(ResultFinder(Store(layout)), name if isinstance(name, os.PathLike) else _name_of(name))


def _read(layout: Layout, name: str | Target, script: dict[str, Any], partial: bool) -> Any:
    definition = definition_of(name) if isinstance(name, Target) else None
    if definition is None or definition.picked_from is None:
        return read_stored(layout, _name_of(name), script, partial).value
    # A pick is stored only if a target uses it.
    whole, entry = _read(layout, Target(definition.picked_from), script, partial), definition.args[1]
    if not definition.axes():
        return pick_entry(whole, entry)
    if isinstance(whole, dict):
        return {key: pick_entry(value, entry) for key, value in whole.items()}
    return [pick_entry(value, entry) for value in whole]


def find_store(folders: list[Path]) -> Layout:
    for folder in folders:
        if layout := layout_to_read(load_config(folder)):
            return layout
    raise StoreError(f"there is no store in {folders[0].absolute()}. Run the pipeline first, or go to its folder")


def _caller() -> FrameType:
    """The frame that called the function which asks."""
    frame = inspect.currentframe()
    assert frame and frame.f_back and frame.f_back.f_back
    return frame.f_back.f_back


def _script_of(frame: FrameType | None) -> dict[str, Any]:
    """The globals of the file or cell whose top level led to this call."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals if frame else {}


def _file_in(script: dict[str, Any]) -> Path | None:
    return Path(os.path.abspath(script["__file__"])) if is_project_file(script.get("__file__")) else None


def _name_of(target: str | Target) -> str:
    if not isinstance(target, str | Target):
        raise ConfigError(f"a {type(target).__name__} does not name a target; give each name as an argument of its own")
    return target.name if isinstance(target, Target) else target


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise ConfigError(f'a target needs a name first, as in pipeline.add("tables", clean), not {name!r}')
    if not name or name != name.strip() or not name.isprintable() or {"[", "]"} & {*name} or len(name) > _LONGEST_NAME:
        raise ConfigError(
            f"{name[:_LONGEST_NAME]!r} cannot name a target. Use one line of up to {_LONGEST_NAME} characters, "
            "without spaces at its ends or square brackets, which name branches"
        )
    return str(name)
