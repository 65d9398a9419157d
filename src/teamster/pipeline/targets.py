"""Targets, and the marks that make one fan out."""

import copy
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, NoReturn, Self

from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.resources import RESOURCE_CHECKS, Request, check_request, name_of, refuse_misplaced_resources
from teamster.pipeline.remote.calls import Placeholder
from teamster.values.formats import PICKLE, Format, check_format

MAX_BRANCHES = 20_000_000

check_errors = fields.one_of("stop", "continue", "omit")
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def _check_watch(value: Any) -> object:
    try:
        inspect.signature(value).bind()
    except TypeError:
        raise ConfigError(f"{value!r} is not a function without arguments; write watch=lambda: ...") from None
    except ValueError:  # some builtins do not tell
        pass
    return value


def _check_version(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ConfigError(f'{value!r} is not a version; write text or a number, such as "2"')
    return str(value)


OPTION_CHECKS: dict[str, fields.Check] = {
    "rerun": fields.one_of("changed", "always", "never"),
    "watch": _check_watch,
    "version": _check_version,
    "format": check_format,
    "storage": fields.one_of("worker", "driver"),
    "errors": check_errors,
}


def check_settings(settings: Mapping[str, Any], where: str) -> tuple[Request, dict[str, Any]]:
    """Part what was passed to `using` into resources and options."""
    resources = {key: value for key, value in settings.items() if key in RESOURCE_CHECKS}
    others = {key: value for key, value in settings.items() if key not in RESOURCE_CHECKS}
    options = fields.checked(others, OPTION_CHECKS | RESOURCE_CHECKS, where)
    return check_request(resources, where, functions=True), options


class BranchAxis:
    """An argument that stands for one element in each branch."""

    def __init__(self, over: object, crossed: bool) -> None:
        self._crossed = crossed
        self._holes: list[Placeholder] = []
        self._over = over if isinstance(over, Target) else _capture(_elements_of(over, repr(self)), self._holes)
        if any(isinstance(hole.source, BranchAxis) for hole in self._holes):
            raise ConfigError(f"{self!r} cannot hold another tm.each or tm.cross; pass them as separate arguments")

    def __repr__(self) -> str:
        return "tm.cross" if self._crossed else "tm.each"

    def __str__(self) -> NoReturn:
        raise ConfigError(
            f"{self!r} has no value to put into text; pass it as an argument, and make the text in the task"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} works only among a target's arguments, or in lists, tuples and dicts there")


def each(over: "Target | Iterable[Any]", /) -> Any:
    """Make a branch for each element of a list, dict or target. All `each` arguments advance together."""
    return BranchAxis(over, crossed=False)


def cross(over: "Target | Iterable[Any]", /) -> Any:
    """Like `each`, but as a further axis: there is a branch for every combination."""
    return BranchAxis(over, crossed=True)


def refusal_to_branch(over: object) -> str | None:
    kind = type(over).__name__
    if isinstance(over, str | bytes | os.PathLike) or not isinstance(over, Iterable) or getattr(over, "ndim", 1) == 0:
        return f"a single {kind} has no elements; give a list or a dict"
    if hasattr(over, "columns"):
        return f"a {kind} could mean its rows or its columns; give a list or a dict of the parts that you mean"
    if isinstance(over, set | frozenset):
        return "a set has no order; give sorted(...) of it"
    return None


def _elements_of(over: Any, mark: str) -> list[Any] | dict[Any, Any]:
    if refusal := refusal_to_branch(over):
        raise ConfigError(f"{mark}: {refusal}")
    elements: Any = over if isinstance(over, Sized) else list(itertools.islice(over, MAX_BRANCHES + 1))
    if len(elements) > MAX_BRANCHES:
        raise ConfigError(f"{mark}: a target can have up to {MAX_BRANCHES:,} branches; group the elements")
    return dict(elements) if isinstance(elements, Mapping) else list(elements)


def _capture(value: Any, holes: list[Placeholder]) -> Any:
    """Copy containers, so that later changes to them do not count, with a `Placeholder` for each target and mark."""

    def mark(part: object) -> object:
        if not isinstance(part, Target | BranchAxis):
            return part
        holes.append(Placeholder(len(holes), part))
        return holes[-1]

    return substitute(value, mark)


def substitute(value: Any, replace: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """A copy of nested lists, tuples and dicts, with `replace` applied to all else that is in them."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if not isinstance(value, list | tuple | dict) or id(value) in within or len(within) > 100:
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


class Target:
    """A named, cached call in a pipeline. Pass it to another target to use its value."""

    def __init__(self, name: str, owner: object) -> None:
        self._name = name
        self._owner = owner
        self._patterns: tuple[str, ...] = ()
        self._request: Request = {}
        self._options: dict[str, Any] = {}
        self._define(None, (), {})

    @property
    def name(self) -> str:
        return self._name

    def using(self, **settings: Any) -> Self:
        """Set resources, or `rerun`, `watch`, `version`, `format`, `storage` and `errors`. Returns the target."""
        where = f"`{self._name}`: using()"
        if self._function is None:
            raise ConfigError(f"{where}: a list of files runs no task; put this on the targets that use it")
        request, options = check_settings(settings, where)
        self._request = {**self._request, **request}
        self._options |= options
        return self

    def __repr__(self) -> str:
        return f"<Target {self._name!r}>"

    def __iter__(self) -> NoReturn:
        raise ConfigError(f"`{self._name}` has no value until the pipeline runs; branch over it with tm.each(...)")

    def __getitem__(self, key: object) -> NoReturn:
        raise ConfigError(
            f"`{self._name}` has no value until the pipeline runs; pass it whole, or make the part a target: "
            f"pipeline.add(name, operator.getitem, target, {key!r})"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"the target `{self._name}` stands for its value only among another target's arguments, or in lists, "
            "tuples and dicts there"
        )

    def _define(self, function: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        holes: list[Placeholder] = []
        self._args, self._kwargs = _capture((args, kwargs), holes)
        self._holes = holes
        self._function = function

    def _upstream(self) -> list["Target"]:
        found = []
        for hole in self._holes:
            if isinstance(source := hole.source, Target):
                found.append(source)
            elif isinstance(source._over, Target):
                found.append(source._over)
            else:
                found += [inner.source for inner in source._holes]
        return list(dict.fromkeys(found))

    def _named_arguments(self) -> dict[str, Any]:
        """The arguments by parameter, where the function tells its parameters."""
        assert self._function is not None
        try:
            return dict(inspect.signature(self._function).bind(*self._args, **self._kwargs).arguments)
        except (TypeError, ValueError):
            return self._written_arguments()

    def _written_arguments(self) -> dict[str, Any]:
        return {f"#{number}": value for number, value in enumerate(self._args, 1)} | dict(self._kwargs)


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
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        misplaced = sorted(OPTION_CHECKS.keys() & kwargs.keys() - signature.parameters.keys())
        hint = f". If `{misplaced[0]}` is meant for the target, write .using({misplaced[0]}=...)" if misplaced else ""
        raise ConfigError(f"`{name}`: the arguments do not suit {name_of(function)}(): {error}{hint}") from None


DEFAULT_OPTIONS: dict[str, str | Format | None] = {
    "rerun": "changed",
    "watch": None,
    "version": None,
    "format": PICKLE,
    "storage": "worker",
    "errors": "stop",
}
