"""The resources of each branch: what was asked for, what functions of its arguments say, and what it needed before."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from teamster.model.errors import ConfigError
from teamster.model.resources import Request, Resources, check_request, name_of
from teamster.model.units import format_memory, format_time
from teamster.pipeline.graph import Placeholder, TargetDefinition, substitute
from teamster.pipeline.plan.state import TargetState
from teamster.store.records import Need

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class BranchResources:
    """For one target. Like branches get the very same object."""

    def __init__(self, target: TargetState, defaults: Request) -> None:
        self._target = target
        request = {**defaults, **target.context.request(target.definition)}
        self._late = {key: value for key, value in request.items() if callable(value)}
        self._fixed = {key: value for key, value in request.items() if key not in self._late}
        self.common = None if self._late else Resources(**self._fixed)
        self._shared: dict[Resources, Resources] = {}
        self._whole: dict[str, Any] = {}
        self._wanted = {key: self._arguments_for(key, function) for key, function in self._late.items()}

    def asked_by(self, position: int) -> Resources:
        if self.common is not None:
            return self.common
        values = {}
        for key, function in self._late.items():
            args, kwargs = substitute(self._wanted[key], lambda part: self._fill(part, position))
            with self._target.context.in_project():
                values[key] = function(*args, **kwargs)
        resources = Resources(**self._fixed, **check_request(values, f"`{self._target.name_at(position)}`"))
        return self._shared.setdefault(resources, resources)

    def remembered(self, position: int, asked: Resources) -> Resources:
        """Start where the last attempt ended, unless the user has since asked for less than they did then."""
        need = self._target.context.store.needs(self._target.name).get(self._target.branch_at(position))
        if need is None or not asked.grow:
            return asked
        resources = asked
        if (need.asked_memory or 0) <= (asked.memory or 0) < (need.memory or 0):
            resources = replace(resources, memory=need.memory)
        if (need.asked_duration or 0) <= (asked.duration or 0) < (need.duration or 0):
            resources = replace(resources, duration=need.duration)
        return asked if resources is asked else self._shared.setdefault(resources, resources)

    def _arguments_for(self, key: str, function: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
        """Those that it names, or else the leading ones. No others are loaded."""
        definition = self._target.definition
        assert definition.function is not None
        arguments = _defaults_of(definition.function) | definition.kwargs | definition.named_arguments()
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            named = {p.name for p in parameters}
            everything = any(p.kind is p.VAR_KEYWORD for p in parameters)
            kwargs = {name: value for name, value in definition.kwargs.items() if everything or name in named}
            return list(definition.args), kwargs
        required = [p for p in parameters if p.default is p.empty]
        if all(p.name in arguments and p.kind is not p.POSITIONAL_ONLY for p in required):
            return [], {p.name: arguments[p.name] for p in parameters if p.name in arguments}
        given = [*definition.args, *definition.kwargs.values()]
        if len(required) <= len(given) and all(p.kind in _POSITIONAL and p.name not in arguments for p in required):
            return given[: len(required)], {}
        raise ConfigError(
            f"the function given for `{key}` takes ({', '.join(p.name for p in required)}). "
            f"Name its parameters after those of {name_of(definition.function)}(): {', '.join(arguments) or 'none'}"
        )

    def _fill(self, part: object, position: int) -> object:
        if type(part) is not Placeholder:
            return part
        target = self._target
        if not isinstance(part.source, TargetDefinition):
            source = next(source for source in target.sources if source.placeholder is part)
            return source.load(source.element_for(position))
        if part.source.name not in self._whole:
            upstream = next(upstream for upstream in target.upstream if upstream.name == part.source.name)
            self._whole[upstream.name] = upstream.argument_ref().load(target.context.loader)
        return self._whole[part.source.name]


def _defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def need_of(branch: bytes, asked: Resources, used: Resources) -> Need | None:
    if (used.memory or 0) <= (asked.memory or 0) and (used.duration or 0) <= (asked.duration or 0):
        return None
    memory, duration = used.memory and int(used.memory), used.duration and float(used.duration)
    asked_memory, asked_duration = asked.memory and int(asked.memory), asked.duration and float(asked.duration)
    return Need(branch, asked_memory, memory, asked_duration, duration)


def describe_raised_request(name: str, asked: Resources, given: Resources) -> str:
    more = []
    if given.memory != asked.memory:
        more.append(("memory", format_memory(given.memory or 0)))
    if given.duration != asked.duration:
        more.append(("duration", format_time(given.duration or 0)))
    amounts = " and ".join(amount for _, amount in more)
    request = ", ".join(f'{key}="{amount}"' for key, amount in more)
    return f"`{name}` starts with {amounts}, which it needed last time. To make that its request, write {request}"
