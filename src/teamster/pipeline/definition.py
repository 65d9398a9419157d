"""`Pipeline` and `read`: what users call. The machinery is imported when it is first used."""

from __future__ import annotations

import graphlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar

from teamster.model import fields
from teamster.model.config import Config, load_config
from teamster.model.errors import ConfigError
from teamster.pipeline.targets import Target, check_call, check_errors, check_settings
from teamster.store.layout import Layout
from teamster.store.reading import read_stored, split_name
from teamster.store.records import StoreError
from teamster.values.project import is_project_file

if TYPE_CHECKING:
    from teamster.pipeline.explain import Explanation
    from teamster.tasks.cluster import Cluster

_LONGEST_NAME = 200


class Pipeline:
    """A graph of named, cached calls.

    `defaults` are resources and options for all its targets. `track` names installed packages whose code counts as
    the project's does. `root` is the project's folder: relative paths start there, and the store is in it. It defaults
    to the folder of the pipeline's file, or to the working directory in a notebook.
    """

    _loading: ClassVar[Path | None] = None
    """The file that a command is loading."""

    def __init__(
        self, *, track: str | Iterable[str] = (), root: str | os.PathLike[str] | None = None, **defaults: Any
    ) -> None:
        self._request, self._options = check_settings(defaults, "Pipeline()")
        packages = list(track) if isinstance(track, Iterable) and not isinstance(track, str) else track
        own = fields.checked({"track": packages, "root": root}, _CHECKS, "Pipeline()")
        self._track: tuple[str, ...] = own.get("track", ())
        self._namespace = _script_of(sys._getframe(1))
        self._file = _file_in(self._namespace)
        self._root = Path(os.path.abspath(own.get("root") or (self._file.parent if self._file else ".")))
        if not self._root.is_dir():
            raise ConfigError(f"Pipeline(): root: {self._root} is not a folder")
        self._targets: dict[str, Target] = {}

    def add(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Target:
        """Add a target, whose value is `function(*args, **kwargs)`. Targets among the arguments stand for theirs."""
        check_call(_checked_name(name), function, args, kwargs)
        target = Target(name, self)
        target._define(function, args, kwargs)
        if foreign := [other.name for other in target._upstream() if other._owner is not self]:
            raise ConfigError(f"`{name}` uses `{foreign[0]}` of another Pipeline; add that target to this one first")
        return self._keep(target, sys._getframe(1))

    def files(self, name: str, *patterns: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Target:
        """Add a target whose value is a sorted list of `File`: all that match the glob patterns when it runs."""
        target = Target(_checked_name(name), self)
        given = [part for item in patterns for part in ([item] if _is_single(item) else item)]  # type: ignore[union-attr]
        if not patterns or not all(isinstance(part, str | os.PathLike) and os.fspath(part) for part in given):
            raise ConfigError(f'`{name}`: files() needs paths or patterns, such as "data/*.csv"')
        target._patterns = tuple(os.path.expanduser(fields.text(part)) for part in given)
        return self._keep(target, sys._getframe(1))

    def run(self, *names: str | Target, cluster: Cluster | None = None, errors: str | None = None) -> None:
        """Build what is outdated among the named targets, or all, and what they depend on.

        Raises `PipelineFailed` if any fails. `errors` applies to targets that do not set their own.
        """
        if Pipeline._loading:
            raise ConfigError(
                f"{Pipeline._loading} calls run() while it is being loaded. "
                'Remove the call, or put it under `if __name__ == "__main__":`'
            )
        from teamster.pipeline.run.loop import run_pipeline

        errors = fields.checked({"errors": errors}, {"errors": check_errors}, "run()").get("errors")
        run_pipeline(self, names, self._config(), cluster=cluster, errors=errors)

    def outdated(self, *names: str | Target) -> list[str]:
        """The targets that a run would build, or might once those before them are built, in the order of building."""
        from teamster.pipeline.explain import survey

        return [target.name for target in survey(self, names) if target.state != "current"]

    def why(self, name: str | Target) -> Explanation:
        """Why a target or branch is outdated, and what its fingerprint cannot follow. Print the result."""
        from teamster.pipeline.explain import explain

        return explain(self, _name_of(name))

    def read(self, name: str | Target) -> Any:
        """The value of a target or branch, as the last run left it."""
        self._target(split_name(_name_of(name))[0])
        return read_stored(Layout.under(self._config().directory), _name_of(name), self._namespace)

    def __getitem__(self, name: str) -> Target:
        return self._target(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets)

    def __repr__(self) -> str:
        return f"<Pipeline of {len(self._targets):,} targets in {self._root}>"

    def __reduce__(self) -> Any:
        raise TypeError("a task cannot use the pipeline itself; pass it the targets that it needs as arguments")

    def _config(self, arguments: dict[str, Any] | None = None, where: str = "Pipeline()") -> Config:
        return load_config(self._root, arguments, where)

    def _keep(self, target: Target, caller: FrameType) -> Target:
        existing = self._targets.setdefault(target.name, target)
        if existing is not target:
            if "__file__" in caller.f_globals:
                raise ConfigError(f"there is already a target called `{target.name}`; give each its own name")
            vars(existing).update(vars(target))  # a notebook's cell is run again; those who use it see the new one
        return existing

    def _target(self, name: str) -> Target:
        if name not in self._targets:
            if "[" in name and split_name(name)[0] in self._targets:
                raise ConfigError(f"{name!r} is a branch; name the whole target, `{split_name(name)[0]}`")
            raise ConfigError(f"there is no target {name!r}; {fields.suggest(name, self._targets)}")
        return self._targets[name]

    def _select(self, names: Iterable[str | Target]) -> list[Target]:
        """The named targets, or all, with what they depend on, each after its dependencies."""
        waiting = [self._target(_name_of(name)) for name in names] or list(self._targets.values())
        graph: dict[str, list[str]] = {}
        while waiting:
            if (target := waiting.pop()).name not in graph:
                upstream = target._upstream()
                graph[target.name] = [other.name for other in upstream]
                waiting += upstream
        order = [name for name in self._targets if name in graph]
        place = {name: index for index, name in enumerate(order)}
        if any(place[other] >= place[name] for name in order for other in graph[name]):  # one was replaced
            try:
                order = list(graphlib.TopologicalSorter(graph).static_order())
            except graphlib.CycleError as error:
                raise ConfigError(f"targets depend on each other in a circle: {' -> '.join(error.args[1])}") from None
        return [self._targets[name] for name in order]


_CHECKS: dict[str, fields.Check] = {"track": fields.several(fields.line), "root": fields.text}


def read(name: str | Target, root: str | os.PathLike[str] | None = None) -> Any:
    """The value of a target or branch, from the store alone.

    `root` is the project's folder. Without it, the store is the one beside the calling script, or else the nearest at
    or above the working directory.
    """
    script = _script_of(sys._getframe(1))
    if root is None:
        beside = [file.parent] if (file := _file_in(script)) else []
        layout = find_store([*beside, Path.cwd(), *Path.cwd().parents])
    else:
        layout = find_store([Path(root).expanduser()])
    return read_stored(layout, _name_of(name), script)


def find_store(folders: list[Path]) -> Layout:
    for folder in folders:
        if (layout := Layout.under(load_config(folder).directory)).check_format():
            return layout
    raise StoreError(f"there is no store in {folders[0].absolute()}. Run the pipeline first, or go to its folder")


def _script_of(frame: FrameType | None) -> dict[str, Any]:
    """The globals of the file or cell whose top level led to this call."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals if frame else {}


def _file_in(script: dict[str, Any]) -> Path | None:
    return Path(os.path.abspath(script["__file__"])) if is_project_file(script.get("__file__")) else None


def _is_single(pattern: object) -> bool:
    return isinstance(pattern, str | os.PathLike) or not isinstance(pattern, Iterable)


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
