"""What `autosize` chose, in words."""

from collections.abc import Callable
from typing import Any

from teamster.journal.events import SizesChosen
from teamster.model.units import counted, format_memory, format_time

_SOURCES = {
    "this run": "in this run",
    "this code": "of the same code",
    "before an edit": "from before an edit",
}


def describe_sizes(sizes: SizesChosen) -> str:
    if sizes.basis is None:
        return f"autosize left `{sizes.group}` as it was asked for, since it had no history."
    source = f"{counted(sizes.calls, 'call')} {_SOURCES[sizes.basis]}"
    chosen = []
    if sizes.memory:
        chosen.append(_amount("memory", sizes.memory, sizes.asked.memory, format_memory))
    if sizes.seconds:
        chosen.append(_amount("duration", sizes.seconds, sizes.asked.seconds, format_time))
    if not chosen:
        return f"autosize left `{sizes.group}` as it was asked for, after looking at {source}."
    text = f"autosize chose {' and '.join(chosen)} for `{sizes.group}`, as a guess from {source}."
    if sizes.retried:
        text += f" {counted(sizes.retried, 'call')} failed with the guess and ran again with more."
    return text


def _amount(name: str, bounds: tuple[float, float], asked: float | None, show: Callable[[Any], str]) -> str:
    amounts = " to ".join(dict.fromkeys(map(show, bounds)))
    return f"{name} {amounts} ({show(asked) if asked else 'none'} was asked)"
