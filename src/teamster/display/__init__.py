"""Progress, as it happens. Its modules are imported when they are needed, since `teamster status` uses few of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from teamster.journal.events import Wait
from teamster.journal.log import Journal

Result = TypeVar("Result")


@contextmanager
def progress(journal: Journal, quiet: bool = False) -> Iterator[None]:
    """Show a run on standard error for as long as the block lasts. With `quiet`, show only its warnings."""
    from teamster.display.board import BOARD
    from teamster.display.subjects import PipelineSubject

    BOARD.add(subject := PipelineSubject(journal, quiet))
    try:
        yield
    finally:
        BOARD.remove(subject)


def map_progress(
    journal: Journal, start: Callable[[], Iterator[Result]], tally: Callable[[], tuple[str, int, int | None]]
) -> Iterator[Result]:
    """Start a `map`, and show its progress until its calls have finished or its results are abandoned."""
    from teamster.display.board import BOARD
    from teamster.display.subjects import MapSubject

    BOARD.add(subject := MapSubject(journal, tally))
    try:
        results = start()
    except BaseException:
        BOARD.remove(subject)
        raise
    subject.is_submitted = True

    def shown() -> Iterator[Result]:
        try:
            yield from results
        finally:
            BOARD.remove(subject)

    return shown()


def explain_waits(waits: list[Wait]) -> str:
    from teamster.display.waits import explain

    return explain(waits)
