"""Which targets are alike enough that their calls share batches and an estimate of their duration."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from teamster.model.resources import name_of
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.state import TargetState

MANY_WITH_ONE_FUNCTION = 16
MANY_WITH_THEIR_OWN = 100
"""Fewer targets cost little in batches of their own, and one of them says little about how long the next will take."""


class TargetKinds:
    """Counts the targets that have each function. Closures and partials of one function count as that function."""

    def __init__(self, definitions: Collection[TargetDefinition]) -> None:
        self._functions = {each.name: _identity(each.function) for each in definitions if each.function is not None}
        self._uses = Counter(self._functions.values())
        self._with_their_own = sum(uses for uses in self._uses.values() if uses < MANY_WITH_ONE_FUNCTION)

    def of(self, target: TargetState) -> str | None:
        """None if the target's calls stay among themselves, as those of a target with many branches do."""
        function = self._functions[target.name]
        if self._uses[function] >= max(MANY_WITH_ONE_FUNCTION, len(target.states)):
            return f"{function} at depth {target.depth}"
        if self._with_their_own >= MANY_WITH_THEIR_OWN and not target.branched:
            return f"any at depth {target.depth}"
        return None


def _identity(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return f"{name_of(function)}:{code.co_firstlineno}" if code else name_of(function)
