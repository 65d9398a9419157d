"""Tells of modules that a slot's parent has imported ahead, when a task imports them. No import hook sees those."""

from collections.abc import Callable, Mapping
from types import ModuleType

listeners: list[Callable[[Mapping[str, ModuleType]], None]] = []


def announce(modules: Mapping[str, ModuleType]) -> None:
    for listener in listeners:
        listener(modules)
