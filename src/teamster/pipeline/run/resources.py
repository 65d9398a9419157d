"""The resources of each branch: what was asked for, what functions of its arguments say, and what it needed before."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from teamster.model.arguments import arguments_for, checkpoint_path
from teamster.model.errors import ConfigError
from teamster.model.resources import Resources, check_request
from teamster.model.units import format_memory, format_time
from teamster.pipeline.graph import Placeholder, TargetDefinition, substitute
from teamster.pipeline.plan.state import TargetState
from teamster.store.records import Need


class BranchResources:
    """For one target. Branches with equal requests get the same `Resources` object."""

    def __init__(self, target: TargetState) -> None:
        self._target = target
        request = target.context.full_request(target.definition)
        self._checkpoint = request.pop("checkpoint", None)
        self._functions = {key: value for key, value in request.items() if callable(value)}
        self._fixed = {key: value for key, value in request.items() if key not in self._functions}
        self.common = None if self._functions else target.context.resources(self._fixed)
        self._shared: dict[Resources, Resources] = {}
        self._whole: dict[str, Any] = {}
        self._wanted = {key: self._arguments_for(key, function) for key, function in self._functions.items()}
        if callable(self._checkpoint):
            self._wanted["checkpoint"] = self._arguments_for("checkpoint", self._checkpoint)

    def asked_by(self, position: int) -> Resources:
        if self.common is not None:
            return self.common
        values = {key: self._computed(key, function, position) for key, function in self._functions.items()}
        resources = Resources(**self._fixed, **check_request(values, f"`{self._target.name_at(position)}`"))
        return self._shared.setdefault(resources, resources)

    def checkpoint_of(self, position: int) -> str | None:
        if self._checkpoint is None:
            return None
        is_computed = callable(self._checkpoint)
        given = self._computed("checkpoint", self._checkpoint, position) if is_computed else self._checkpoint
        root = self._target.context.project.root
        path = checkpoint_path(given, root, is_computed)
        if path and root.resolve().is_relative_to(os.path.realpath(path)):
            raise ConfigError(
                f"checkpoint: {path} holds the whole project, whose files would then be no dependencies. "
                "Name a folder that has only this target's checkpoints"
            )
        return path

    def _computed(self, key: str, function: Callable[..., Any], position: int) -> Any:
        args, kwargs = substitute(self._wanted[key], lambda part: self._fill(part, position))
        with self._target.context.in_project():
            return function(*args, **kwargs)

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
        """The task's arguments that a resource's function takes. Only these are loaded."""
        definition = self._target.definition
        assert definition.function is not None
        return arguments_for(key, function, definition.function, definition.args, definition.kwargs)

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
