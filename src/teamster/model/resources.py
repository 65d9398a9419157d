"""What one task asks for, and how requests from several places merge."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, Unpack, cast, overload

from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.fields import Gpus, GpuShare
from teamster.model.initializer import Initializer, check_initializer
from teamster.model.keywords import ComputedResourceKeys, lists_keys
from teamster.model.software import SOFTWARE_CHECKS, Software, SoftwareRequest, Variables
from teamster.model.units import counted, format_memory, format_time, parse_memory

Request = Mapping[str, Any]
"""The fields of `Resources` that one place sets, already checked. Requests merge as dicts do."""

Function = TypeVar("Function", bound=Callable[..., Any])

DRIVER_POOL = "driver"


def _check_checkpoint(value: object) -> object:
    if isinstance(value, bool):
        raise ConfigError(
            f"{value} is not a path; name where the task saves, or leave it out and use tm.context().directory"
        )
    return value if callable(value) else fields.path(value)


RESOURCE_CHECKS: dict[str, fields.Check] = {
    "cores": fields.at_least(1),
    "memory": parse_memory,
    "gpus": fields.gpus_of_task,
    "duration": fields.positive_time,
    "timeout": fields.positive_time,
    "tags": lambda value: tuple(sorted(fields.tags(value).items())),
    "pool": fields.several(fields.line),
    "ranks": fields.at_least(1),
    "retries": fields.at_least(0),
    "grow": fields.flag,
    "autosize": fields.flag,
    "priority": fields.integer,
    "max_parallel": fields.at_least(1),
    "fresh": fields.flag,
    "initializer": check_initializer,
    "dedicated": fields.flag,
    "job_name": fields.line,
    "options": fields.several(fields.line),
    "echo": fields.flag,
    "checkpoint": _check_checkpoint,
    "notice": fields.positive_time,
    **SOFTWARE_CHECKS,
}
_ATTRIBUTE = "__teamster_request__"


@dataclass(frozen=True, slots=True)
class Resources:
    """A task's settled request. Memory is in bytes and times are in seconds."""

    cores: int = 1
    memory: int | None = None
    gpus: Gpus | GpuShare = field(default_factory=Gpus)
    duration: float | None = None
    timeout: float | None = None
    tags: tuple[tuple[str, float], ...] = ()
    pool: tuple[str, ...] = ()
    ranks: int | None = None
    retries: int = 0
    grow: bool = True
    priority: int = 0
    fresh: bool | None = None
    dedicated: bool = False
    job_name: str | None = None
    options: tuple[str, ...] = ()
    echo: bool | None = None
    """Whether output also goes to the driver. Unless set, that of ranks does."""
    max_parallel: int | None = None
    view: int = 0
    """The number of the view that set `max_parallel`. With 0, the tasks of one target or function count together."""
    checkpoint: str | Path | Callable[..., Any] | None = None
    """As it was given. Each call has its own path in its `CallInfo`."""
    notice: float | None = None
    initializer: Initializer | None = None
    conda: str | Path = ""
    container: str | Path = ""
    modules: tuple[str, ...] = ()
    env: Variables = field(default=(), repr=False)
    python: str | Path = ""
    software: Software | None = None
    """What the five keys above come to, once the driver has made it ready."""
    autosize: bool = False
    memory_is_guess: bool = False
    """Whether `autosize` may have made `memory` less than the task would have had."""
    duration_is_learnt: bool = False
    """Then `duration` is a generous bound, which suits a walltime and not a forecast."""

    def __post_init__(self) -> None:
        for name, plain in (("memory", int), ("duration", float), ("timeout", float), ("notice", float)):
            if (amount := getattr(self, name)) is not None:  # `Bytes` and `Seconds` cannot be encoded
                object.__setattr__(self, name, plain(amount))
        if self.ranks and isinstance(self.gpus, GpuShare):
            raise ConfigError(f"gpus = {self.gpus} is a share, but each rank needs whole GPUs; write gpus=1")

    @property
    def software_request(self) -> SoftwareRequest | None:
        if not (self.conda or self.container or self.modules or self.env or self.python):
            return None
        return SoftwareRequest(self.conda, self.container, self.modules, self.env, self.python)

    @property
    def stated_duration(self) -> float | None:
        return None if self.duration_is_learnt else self.duration

    @property
    def needs_new_process(self) -> bool:
        if self.fresh is not None:
            return self.fresh
        # A process keeps the memory that it took on its devices. With an initializer, that is the purpose.
        return bool(self.gpus) and self.initializer is None

    def __str__(self) -> str:
        parts = [counted(self.cores, "core")]
        if self.memory:
            parts.append(format_memory(self.memory))
        if self.gpus:
            parts.append(counted(self.gpus.amount, f"{self.gpus.model or ''} GPU".lstrip()))
        if self.duration:
            parts.append(format_time(self.duration))
        if self.notice:
            parts.append(f"a notice of {format_time(self.notice)}")
        parts += [f"{name}={amount:g}" for name, amount in self.tags]
        return (f"{counted(self.ranks, 'rank')} of " if self.ranks else "") + ", ".join(parts)


def check_request(values: Mapping[str, Any], where: str, *, functions: bool = False) -> Request:
    """Check what a user wrote. With `functions`, a callable stands for a value that each branch works out."""
    computed = {}
    if functions:
        computed = {key: value for key, value in values.items() if key in RESOURCE_CHECKS and callable(value)}
        computed.pop("initializer", None)
    if software := sorted(computed.keys() & SOFTWARE_CHECKS.keys()):
        raise ConfigError(
            f"{where}: {software[0]}: software is the same for all branches, so it cannot be a function. "
            "Add a target for each kind"
        )
    fixed = {key: value for key, value in values.items() if key not in computed}
    return fields.checked(fixed, RESOURCE_CHECKS, where) | computed


def layered(*requests: Mapping[str, Any]) -> Request:
    """One request from several, of which the later win. In `env`, they win for each variable alone."""
    merged: dict[str, Any] = {}
    for request in requests:
        variables = dict(merged.get("env", ())) | dict(request.get("env", ()))
        merged.update(request)
        if variables:
            merged["env"] = tuple(sorted(variables.items()))
    return merged


def request_of(function: Callable[..., Any]) -> Request:
    """What `@task` put on a function, seen through partials."""
    request: Request = getattr(function, _ATTRIBUTE, {})
    if isinstance(function, functools.partial):
        return layered(request_of(function.func), request)
    return request


# Stored spelling: fingerprints recognise this function by its module and name, so it must not move.
@overload
def task(function: Function, /, **resources: Unpack[ComputedResourceKeys]) -> Function: ...
@overload
def task(**resources: Unpack[ComputedResourceKeys]) -> Callable[[Function], Function]: ...
@lists_keys
def task(
    function: Function | None = None, /, **resources: Unpack[ComputedResourceKeys]
) -> Function | Callable[[Function], Function]:
    """Say what a function needs whenever it runs as a task. The function stays callable as it was.

    In a pipeline, each value may also be a function of the target's arguments.

    Args:
        function: The function to mark. Without it, `task` returns a decorator.
        {resources}

    Example:
        @tm.task(cores=4, memory="16GB")
        def fit(table): ...
    """
    request = check_request(resources, "task()", functions=True)

    def mark(marked: Function) -> Function:
        # Builtins and bound methods take no attributes. What a decorator made is pickled by name, so it must stay.
        if inspect.ismethod(marked) or not (inspect.isfunction(marked) or hasattr(marked, "__wrapped__")):
            marked = cast(Function, functools.partial(marked))
        setattr(marked, _ATTRIBUTE, layered(request_of(marked), request))
        return marked

    return mark if function is None else mark(function)


def name_of(function: Callable[..., Any]) -> str:
    """What to call a function in messages."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def copy_name_and_request(function: Callable[..., Any], wrapper: Any) -> None:
    """Make a task that calls `function` through `wrapper` have the name and the `@task` resources of `function`."""
    wrapper.__name__ = wrapper.__qualname__ = name_of(function)
    setattr(wrapper, _ATTRIBUTE, request_of(function))


def refuse_misplaced_resources(function: Callable[..., Any], keywords: Mapping[str, Any], remedy: str) -> None:
    """Catch `submit(f, memory="8GB")`. `remedy` shows the right call, with `{}` where the resources go."""
    suspects = RESOURCE_CHECKS.keys() & keywords.keys()
    if not suspects:
        return
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # some builtins do not tell
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    if misplaced := sorted(suspects - parameters.keys()):
        given = ", ".join(f"{key}={keywords[key]!r}" for key in misplaced)
        raise MisplacedResource(
            f"{name_of(function)}() has no parameter {misplaced[0]!r}. "
            f"To ask for resources, write {remedy.replace('{}', given)}"
        )


class MisplacedResource(ConfigError, TypeError):
    """Also a `TypeError`, which is what the call itself would have raised."""
