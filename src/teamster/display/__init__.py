"""Progress, as it happens."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from teamster.journal.events import Event, Notice, TargetProgress, TaskLost, Wait
from teamster.journal.log import Journal
from teamster.model.units import counted

Result = TypeVar("Result")


@contextmanager
def progress(journal: Journal, quiet: bool = False) -> Iterator[None]:
    """Show a run on standard error for as long as the block lasts."""

    def show(event: Event) -> None:
        if isinstance(event, Notice) and (event.level != "info" or not quiet):
            print(f"teamster: {event.text}", file=sys.stderr)
        elif isinstance(event, TaskLost) and event.remedy and not quiet:
            print(f"teamster: {event.message.splitlines()[0]}; {event.remedy}", file=sys.stderr)
        elif isinstance(event, TargetProgress) and event.total == event.built + event.skipped and not quiet:
            print(f"{event.target}: {event.built} built, {event.skipped} up to date", file=sys.stderr)

    journal.listeners.append(show)
    try:
        yield
    finally:
        journal.listeners.remove(show)


def map_progress(
    journal: Journal, start: Callable[[], Iterator[Result]], tally: Callable[[], tuple[str, int, int | None]]
) -> Iterator[Result]:
    """Start a `map`, and show its progress while its results are taken."""
    results = start()

    def shown() -> Iterator[Result]:
        with progress(journal):
            yield from results
            name, finished, _ = tally()
            print(f"{name}: {counted(finished, 'call')}", file=sys.stderr)

    return shown()


def explain_waits(waits: list[Wait]) -> str:
    lines = [
        f"{wait.group}: {counted(wait.tasks, 'task')} waiting for pool {pool}: {reason}"
        for wait in waits
        for pool, reason in wait.pools.items()
    ]
    return "\n".join(lines) or "Nothing is waiting."
