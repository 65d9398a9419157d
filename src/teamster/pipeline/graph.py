"""A pipeline as plain data. `tm.Pipeline` and `tm.Target` fill it in, and everything else only reads it."""

import copy
import graphlib
import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from teamster.model import fields
from teamster.model.config import Config, load_config
from teamster.model.errors import ConfigError, PipelineFailed
from teamster.model.resources import Request
from teamster.pipeline import spellings
from teamster.pipeline.binding import bind
from teamster.pipeline.picks import pick_entry
from teamster.pipeline.publication import Publication
from teamster.store import pickling
from teamster.store.reading import split_name

MAX_BRANCHES = 20_000_000
_MAX_NESTING = 100
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})

GroupBy = int | tuple[int, ...] | Callable[[Any], Hashable]


class Placeholder:
    """The place of a target or a `tm.each` among arguments."""

    __slots__ = ("index", "source")

    def __init__(self, index: int, source: Any) -> None:
        self.index = index
        self.source = source

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return pickling.hole, (self.index,)


@dataclass(eq=False, repr=False)
class TargetDefinition:
    """A call, or the patterns of `pipeline.files`. Its arguments hold a `Placeholder` for each target and axis."""

    name: str
    graph: "Graph"
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    placeholders: list[Placeholder] = field(default_factory=list)
    patterns: tuple[str, ...] = ()
    request: Request = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    picked_from: "TargetDefinition | None" = None
    """Set for the targets that `Target.pick` makes. They are built only for others, and progress does not list them."""
    publications: list[Publication] = field(default_factory=list)

    @property
    def shown(self) -> "TargetDefinition":
        """The target that the user added: this one, or the one that it is picked from."""
        return self.picked_from.shown if self.picked_from else self

    def define_pick(self, entry: object) -> None:
        whole = self.picked_from
        assert whole is not None
        self.function = pick_entry
        self.placeholders = [Placeholder(0, BranchAxis(whole) if whole.axes() else whole)]
        self.args = (self.placeholders[0], entry)

    def axes(self) -> list["BranchAxis"]:
        return [each.source for each in self.placeholders if isinstance(each.source, BranchAxis)]

    def upstream(self) -> list["TargetDefinition"]:
        """The targets among its arguments, each once."""
        found = []
        for placeholder in self.placeholders:
            source = placeholder.source
            if isinstance(source, TargetDefinition):
                found.append(source)
            elif isinstance(source.over, TargetDefinition):
                found.append(source.over)
            else:
                found += [inner.source for inner in source.placeholders]
        return list(dict.fromkeys(found))

    def needed_whole(self) -> set[str]:
        """The upstream targets whose whole values it takes, as opposed to those that it only branches over."""
        names: set[str] = set()
        for placeholder in self.placeholders:
            if isinstance(placeholder.source, BranchAxis):
                names.update(inner.source.name for inner in placeholder.source.placeholders)
            else:
                names.add(placeholder.source.name)
        return names

    def named_arguments(self) -> dict[str, Any]:
        """The arguments by parameter, where the function tells its parameters."""
        assert self.function is not None
        try:
            bound = bind(self.function, self.args, self.kwargs)
        except TypeError:
            bound = None
        return self.written_arguments() if bound is None else bound

    def written_arguments(self) -> dict[str, Any]:
        positional = {spellings.positional_name(number): value for number, value in enumerate(self.args, 1)}
        return positional | self.kwargs


@dataclass(eq=False, repr=False)
class BranchAxis:
    """An argument that stands for one element in each branch."""

    over: TargetDefinition | list[Any] | dict[Any, Any]
    crossed: bool = False
    placeholders: list[Placeholder] = field(default_factory=list)
    """For the targets inside a list or dict."""
    flattened: bool = False
    by: GroupBy | None = None
    """Set if the elements are grouped, which comes after flattening."""

    def __repr__(self) -> str:
        if self.by is not None:
            return "tm.group"
        if self.flattened:
            return "tm.flatten"
        return "tm.cross" if self.crossed else "tm.each"

    def __str__(self) -> NoReturn:
        raise ConfigError(
            f"{self!r} has no value to put into text; pass it as an argument, and make the text in the task"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} works only among a target's arguments, or in lists, tuples and dicts there")


@dataclass(eq=False, repr=False)
class Graph:
    """A pipeline's targets, and what they share."""

    root: Path
    file: Path | None
    namespace: dict[str, Any]
    """The globals of the file or notebook that defines it."""
    track: tuple[str, ...]
    request: Request
    options: dict[str, Any]
    targets: dict[str, TargetDefinition] = field(default_factory=dict)
    git_at_launch: tuple[str, bool | None] | None = None
    """In a detached driver, the commit that its code came from, and whether the tree was dirty."""
    reword_failure: Callable[[PipelineFailed], PipelineFailed] | None = None
    """For a graph that the user did not write as one, and whose branches they know by other names."""

    def config(self, arguments: dict[str, Any] | None = None, where: str = "Pipeline()") -> Config:
        return load_config(self.root, arguments, where)

    def target(self, name: str) -> TargetDefinition:
        if name not in self.targets:
            if "[" in name and split_name(name)[0] in self.targets:
                raise ConfigError(f"{name!r} is a branch; name the whole target, `{split_name(name)[0]}`")
            raise ConfigError(f"there is no target {name!r}; {fields.suggest(name, self.targets)}")
        return self.targets[name]

    def pick(self, whole: TargetDefinition, entry: object) -> TargetDefinition:
        name = spellings.pick_name(whole.name, entry)
        if name not in self.targets:
            self.targets[name] = TargetDefinition(name, self, picked_from=whole)
            self.targets[name].define_pick(entry)
        elif self.targets[name].picked_from is not whole:
            raise ConfigError(f"there is already a target called `{name}`; give it another name")
        return self.targets[name]

    def redefine(self, definition: TargetDefinition) -> None:
        """A notebook's cell is run again. The targets that use the old definition must see the new one."""
        vars(self.targets[definition.name]).update(vars(definition))
        for target in self.targets.values():
            if target.picked_from is not None:  # it may have gained or lost its branches
                target.define_pick(target.args[1])
                if target.shown.name == definition.name:
                    target.publications = []

    def split_targets(self) -> set[str]:
        """Those whose values are stored with their elements, since another target branches over these."""
        names = set()
        for definition in self.targets.values():
            for axis in definition.axes():
                if isinstance(axis.over, TargetDefinition) and (axis.flattened or not axis.over.axes()):
                    names.add(axis.over.name)
        return names

    def select(self, names: Iterable[str]) -> list[TargetDefinition]:
        """The named targets, or all, with what they depend on, each after its dependencies."""
        waiting = [self.target(name) for name in names]
        waiting = waiting or [target for target in self.targets.values() if target.picked_from is None]
        published_picks: dict[str, list[TargetDefinition]] = {}
        for target in self.targets.values():
            if target.publications and target.picked_from is not None:
                published_picks.setdefault(target.shown.name, []).append(target)
        needs: dict[str, list[str]] = {}
        while waiting:
            target = waiting.pop()
            if target.name not in needs:
                upstream = target.upstream()
                needs[target.name] = [other.name for other in upstream]
                waiting += upstream
                waiting += published_picks.get(target.name, ())
        order = [name for name in self.targets if name in needs]
        place = {name: index for index, name in enumerate(order)}
        # The order of definition will do, unless a notebook has redefined a target.
        if any(place[other] >= place[name] for name in order for other in needs[name]):
            try:
                order = list(graphlib.TopologicalSorter(needs).static_order())
            except graphlib.CycleError as error:
                raise ConfigError(f"targets depend on each other in a cycle: {' -> '.join(error.args[1])}") from None
        return [self.targets[name] for name in order]


def check_flattenable(definition: TargetDefinition) -> None:
    if not definition.axes():
        raise ConfigError(
            f"tm.flatten: `{definition.name}` has no branches; for the elements of its value, use tm.each"
        )


def refusal_to_branch(over: object) -> str | None:
    kind = type(over).__name__
    if isinstance(over, str | bytes | os.PathLike) or not isinstance(over, Iterable) or getattr(over, "ndim", 1) == 0:
        return f"a single {kind} has no elements; give a list or a dict"
    if hasattr(over, "columns"):
        return f"a {kind} could mean its rows or its columns; give a list or a dict of the parts that you mean"
    if isinstance(over, set | frozenset):
        return "a set has no order; give sorted(...) of it"
    return None


def substitute(value: Any, replace: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """A copy of nested lists, tuples and dicts, with `replace` applied to all else that is in them."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if not isinstance(value, list | tuple | dict) or id(value) in within or len(within) > _MAX_NESTING:
        return replace(value)
    within = (*within, id(value))
    before = value.values() if isinstance(value, dict) else value
    after = [part if type(part) in _PLAIN else substitute(part, replace, within) for part in before]
    if kind is list:
        return after
    if kind is dict:
        return dict(zip(value, after, strict=True))
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if isinstance(value, tuple):
        return getattr(kind, "_make", kind)(after)
    changed = copy.copy(value)
    for place, part in zip(value if isinstance(value, dict) else range(len(value)), after, strict=True):
        changed[place] = part
    return changed
