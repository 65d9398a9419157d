"""What users write among a pipeline's arguments: targets, and the marks that make branches."""

import inspect
import itertools
import os
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any, NoReturn, Self, Unpack

from teamster.model.errors import ConfigError
from teamster.model.keywords import lists_keys
from teamster.model.resources import layered, name_of, refuse_misplaced_resources
from teamster.pipeline.binding import bind
from teamster.pipeline.graph import (
    MAX_BRANCHES,
    BranchAxis,
    GroupBy,
    Placeholder,
    TargetDefinition,
    check_flattenable,
    refusal_to_branch,
    substitute,
)
from teamster.pipeline.options import OPTION_CHECKS, TargetKeys, check_settings
from teamster.pipeline.publication import PublishMode, parse_publication


class Target:
    """A named, cached call in a pipeline, as `Pipeline.add` returns it. Pass it to another target to use its value.

    Example:
        table = pipeline.add("table", load, tm.File("data.csv"))
        pipeline.add("model", fit, table).using(cores=8)
    """

    def __init__(self, definition: TargetDefinition) -> None:
        self.__teamster_definition__ = definition

    @property
    def name(self) -> str:
        """The name that it was added under."""
        return definition_of(self).name

    @lists_keys
    def using(self, **settings: Unpack[TargetKeys]) -> Self:
        """Set the target's resources and options, and return the target.

        A resource may also be a function of the task's arguments, which is called for each branch.

        Example:
            pipeline.add("align", align, tm.each(reads)).using(cores=8, memory="16GB", errors="continue")

        Resources:
            {resources}

        Options:
            rerun: "changed" (the default), "always", or "never", which keeps a result through any edit.
            watch: A function without arguments, called once a run. Its value is part of the fingerprint.
            version: Text or a number that stands in for the fingerprint of the code.
            format: How the value is stored: "pickle" (the default), "json", "npy", "parquet" or a `tm.Format`.
            storage: Who reads and writes the store: "worker" (the default) or "driver".
            temporary: Delete its files once their last user is built. They are made again if they are needed.
            untracked: Patterns of files, such as "logs" or "*.lock", whose reading is no dependency.
            errors: What a failure does. "stop" (the default) ends the run, "continue" builds all that does not need
                the failed branch, and "omit" also leaves that branch out of the target's value.
        """
        definition = definition_of(self)
        where = f"`{definition.name}`: using()"
        if definition.function is None:
            raise ConfigError(f"{where}: a list of files runs no task; put this on the targets that use it")
        if definition.picked_from is not None:
            raise ConfigError(f"{where}: a pick has no settings of its own; put this on `{definition.shown.name}`")
        request, options = check_settings(settings, where)
        definition.request = layered(definition.request, request)
        definition.options |= options
        return self

    def pick(self, entry: str | int | tuple[str | int, ...]) -> "Target":
        """The same branches, with one entry or attribute of each value. What uses it reruns only if that changes.

        Args:
            entry: A key of a dict, a position in a list or tuple, or the name of an attribute.

        Example:
            pipeline.add("plot", plot, fits.pick("residuals"))
        """
        if not all(type(part) in (str, int) for part in (entry if isinstance(entry, tuple) else [entry])):
            raise ConfigError(f"`{self.name}`: pick() takes a key, a position or an attribute's name, not {entry!r}")
        definition = definition_of(self)
        return Target(definition.graph.pick(definition, entry))

    def publish(self, pattern: str | os.PathLike[str], mode: PublishMode = "link") -> Self:
        """Keep the target's files under readable names, and return the target. This is no part of its fingerprint.

        A run replaces a published file when its branch is rebuilt, and removes it when the branch is gone, skipped or
        cannot be built. It never touches a file that it did not publish, or that has been edited.

        Args:
            pattern: The path for each `tm.File` in the value, from the project's folder. It may hold `{key}`,
                `{key[0]}`, `{target}` and the file's `{name}`. One that ends in a slash gets `{name}` added.
            mode: "link" makes a hard link to a file in the branch's own folders where it can, and else a copy.
                The others are "copy" and "symlink".

        Example:
            vcfs.pick("vcf").publish("results/{key}/calls.vcf.gz")
        """
        definition = definition_of(self)
        publication = parse_publication(pattern, mode, f"`{definition.shown.name}`: publish()")
        # A notebook's cell may be run again.
        others = [other for other in definition.publications if other.parts != publication.parts]
        definition.publications = [*others, publication]
        return self

    def __repr__(self) -> str:
        return f"<Target {self.name!r}>"

    def __iter__(self) -> NoReturn:
        raise ConfigError(f"`{self.name}` has no value until the pipeline runs; branch over it with tm.each(...)")

    def __getitem__(self, key: object) -> NoReturn:
        raise ConfigError(
            f"`{self.name}` has no value until the pipeline runs; pass it whole, or write target.pick({key!r})"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"the target `{self.name}` stands for its value only among another target's arguments, or in lists, "
            "tuples and dicts there"
        )


def definition_of(target: Target) -> TargetDefinition:
    """For Teamster's own use. The attribute has a special name, so that users do not take it for theirs."""
    return target.__teamster_definition__


def each(over: Target | Iterable[Any], /) -> Any:
    """Make a branch for each element. All `each` arguments of a target advance together.

    Args:
        over: A list, a dict, a target whose value is one of those, or a target with branches. Lists are paired by
            position and dicts by key. Beside longer keys, a key is matched on their leading parts.

    Example:
        bams = pipeline.add("align", align, tm.each({"A": tm.File("a.fq"), "B": tm.File("b.fq")}))
        pipeline.add("count", count, tm.each(bams))  # count[A] starts as soon as align[A] is built
    """
    return _axis(over, "tm.each", crossed=False)


def cross(over: Target | Iterable[Any], /) -> Any:
    """Like `each`, but as a further axis: there is a branch for every combination.

    Args:
        over: Anything that `each` takes, or a `group` or `flatten`.

    Example:
        pipeline.add("fit", fit, tm.each(tables), penalty=tm.cross([0.1, 1, 10]))
    """
    return _axis(over, "tm.cross", crossed=True)


def group(over: Target | Iterable[Any], /, by: GroupBy) -> Any:
    """Make a branch for each group of a target's branches. A group starts as soon as its own members are built.

    The task gets the members as the whole target would read: a dict by their keys, or a list. Skipped members are left
    out, and a group with no other members is skipped.

    Args:
        over: Anything that `each` takes, or a `flatten`.
        by: What the members share: a position in their keys, a tuple of positions, or a function of the key. That
            becomes the key of the group.

    Example:
        bams = pipeline.add("align", align, tm.each({("A", "L1"): a1, ("A", "L2"): a2, ("B", "L1"): b1}))
        pipeline.add("merge", merge, tm.group(bams, by=0))  # merge[A] and merge[B]
    """
    positions = by if isinstance(by, tuple) else (by,)
    if not callable(by) and not (positions and all(type(position) is int for position in positions)):
        raise ConfigError(
            f"tm.group: `by` is a position in the key, a tuple of positions, or a function of the key; not {by!r}"
        )
    axis = _axis(over, "tm.group", crossed=False)
    if axis.by is not None:
        raise ConfigError("tm.group cannot hold another tm.group; add a target for the inner one")
    if axis.placeholders:
        raise ConfigError("tm.group cannot take a list or dict of targets; give it one target that has branches")
    return replace(axis, by=by)


def flatten(target: Target, /) -> Any:
    """Make a branch for each element of each branch's list or dict. They start as soon as their outer branch is built.

    The key of each is the outer key and then the inner. The new target reads as a dict by those keys.

    Args:
        target: A target with branches.

    Example:
        regions = pipeline.add("regions", split, tm.each(bams))  # each returns {"chr1": ..., "chr2": ...}
        pipeline.add("call", call, tm.flatten(regions), tm.each(bams))  # call[A,chr1] also gets bams[A]
    """
    if not isinstance(target, Target):
        given = repr(target) if isinstance(target, BranchAxis) else f"a {type(target).__name__}"
        raise ConfigError(f"tm.flatten takes a target with branches, not {given}")
    check_flattenable(definition_of(target))
    return BranchAxis(definition_of(target), flattened=True)


def _axis(over: object, mark: str, crossed: bool) -> BranchAxis:
    if isinstance(over, BranchAxis):
        if over.crossed or not (over.flattened or over.by is not None):
            raise ConfigError(f"{mark} cannot hold another tm.each or tm.cross; pass them as separate arguments")
        return replace(over, crossed=crossed)
    if isinstance(over, Target):
        return BranchAxis(definition_of(over), crossed)
    elements, placeholders = capture(_elements_of(over, mark))
    if any(isinstance(placeholder.source, BranchAxis) for placeholder in placeholders):
        raise ConfigError(f"{mark} cannot hold another tm.each or tm.cross; pass them as separate arguments")
    return BranchAxis(elements, crossed, placeholders)


def _elements_of(over: Any, mark: str) -> list[Any] | dict[Any, Any]:
    if refusal := refusal_to_branch(over):
        raise ConfigError(f"{mark}: {refusal}")
    elements: Any = over if isinstance(over, Sized) else list(itertools.islice(over, MAX_BRANCHES + 1))
    if len(elements) > MAX_BRANCHES:
        raise ConfigError(f"{mark}: a target can have up to {MAX_BRANCHES:,} branches; group the elements")
    return dict(elements) if isinstance(elements, Mapping) else list(elements)


def capture(value: Any) -> tuple[Any, list[Placeholder]]:
    """Copy containers, so that later changes to them do not count, with a `Placeholder` for each target and mark."""
    placeholders: list[Placeholder] = []

    def mark(part: object) -> object:
        if not isinstance(part, Target | BranchAxis):
            return part
        source = definition_of(part) if isinstance(part, Target) else part
        placeholders.append(Placeholder(len(placeholders), source))
        return placeholders[-1]

    return substitute(value, mark), placeholders


def check_call(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse now what would fail only once a job has come."""
    if not callable(function):
        raise ConfigError(
            f"`{name}`: a {type(function).__name__} is not a function. "
            "Write pipeline.add(name, function, arguments...), without calling the function"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"`{name}`: {name_of(function)}() yields, and a generator cannot be stored; return a list")
    if inspect.iscoroutinefunction(function):
        raise ConfigError(f"`{name}`: {name_of(function)}() is async; call it from a plain function, with asyncio.run")
    refuse_misplaced_resources(function, kwargs, f"pipeline.add({name!r}, ...).using({{}})")
    try:
        bind(function, args, kwargs, follow_wrapped=False)
    except TypeError as error:
        signature = inspect.signature(function, follow_wrapped=False)
        misplaced = sorted(OPTION_CHECKS.keys() & kwargs.keys() - signature.parameters.keys())
        hint = f". If `{misplaced[0]}` is meant for the target, write .using({misplaced[0]}=...)" if misplaced else ""
        raise ConfigError(f"`{name}`: the arguments do not suit {name_of(function)}(): {error}{hint}") from None
