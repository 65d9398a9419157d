"""The work that a run has left. Its size depends on the number of targets, and not on that of their branches."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from teamster.model.resources import Resources

Basis = Literal["history", "older history", "duration", "nothing"]
"""What an expected duration rests on: runs of this code, runs from before an edit, or the `duration` that was asked."""


class Tasks(NamedTuple):
    """Unfinished tasks that ask for the same and take about as long."""

    request: Resources
    number: int
    seconds: float | None
    """Expected of each; None if unknown."""


class Stage(NamedTuple):
    """The unfinished tasks of one target. A run's stages are listed so that each comes after those that it needs."""

    name: str
    tasks: tuple[Tasks, ...]
    """The longest first. It is empty for a target that takes no task, but that others wait for."""
    ready: int = 0
    """How many of them have their inputs, including those that are running."""
    after: tuple[str, ...] = ()
    """The stages that must end before the others can start."""
    follows: tuple[str, ...] = ()
    """The stages that it branches over. Its tasks become ready as theirs end."""
    basis: Basis = "history"
    is_counted: bool = True
    """False if its branches are not all known yet, so that their number is a guess."""
    has_request: bool = True
    """False if it asks for a function of arguments that are not built yet, so that its requests are a guess."""
    is_temporary: bool = False
    """Its files are deleted once they have been used."""
    guesses: tuple[tuple[int | None, float | None], ...] = ()
    """Under `autosize`, the memory and duration that history suggests for each entry of `tasks`."""

    @property
    def number(self) -> int:
        return sum(each.number for each in self.tasks)


def critical_paths(stages: Sequence[Stage]) -> dict[str, float]:
    """For each stage, the seconds that the run needs after it has ended, if jobs are plenty.

    A task of unknown duration counts as taking no time.
    """
    remaining = dict.fromkeys((stage.name for stage in stages), 0.0)
    for stage in reversed(stages):
        longest = max((each.seconds or 0.0 for each in stage.tasks), default=0.0)
        for name in (*stage.after, *stage.follows):
            remaining[name] = max(remaining[name], longest + remaining[stage.name])
    return remaining
