"""Progress, as it happens. Its modules are imported when they are needed, since `teamster status` uses few of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from teamster.journal.log import Journal

Result = TypeVar("Result")


@contextmanager
def progress(journal: Journal, quiet: bool = False) -> Iterator[None]:
    """Show a run on standard error for as long as the block lasts. With `quiet`, show only its warnings."""
    from teamster.display.live import DISPLAY
    from teamster.display.views import PipelineView

    DISPLAY.add(view := PipelineView(journal, quiet))
    try:
        yield
    finally:
        DISPLAY.remove(view)


def map_progress(
    journal: Journal, start: Callable[[], Iterator[Result]], counts: Callable[[], tuple[str, int, int | None]]
) -> Iterator[Result]:
    """Start a `map`, and show its progress until its calls have finished or its results are abandoned."""
    from teamster.display.live import DISPLAY
    from teamster.display.views import MapView

    DISPLAY.add(view := MapView(journal, counts))
    try:
        results = start()
    except BaseException:
        DISPLAY.remove(view)
        raise
    view.is_submitted = True

    def shown() -> Iterator[Result]:
        try:
            yield from results
        finally:
            DISPLAY.remove(view)

    return shown()
