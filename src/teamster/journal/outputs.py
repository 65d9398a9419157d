"""Where a task's own output is. A slot's log holds that of every call it ran, and the journal marks the ranges."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from teamster.journal.state import BatchRecord, RunState


class LogRange(Struct, frozen=True):
    """The bytes of a log file that one attempt wrote."""

    name: str
    run: str
    attempt: int
    rank: int | None
    file: Path
    start: int
    end: int | None
    """None if the call has not ended, or its run ended first."""
    is_running: bool


def names_run_in(batch: BatchRecord) -> list[str]:
    """The branches or functions that a batch started."""
    start = batch.start
    # Those after the last that ended were handed back.
    labels = start.labels[: batch.end.done + batch.end.failed] if batch.end else start.labels
    with_output = [output.label for output in (batch.outputs or {}).values()]
    return [start.label, *with_output] if start.label else [*labels, *with_output]


def log_ranges_of(run: RunState, batches: Iterable[BatchRecord]) -> Iterator[LogRange]:
    for batch in batches:
        for output in (batch.outputs or {}).values():
            end = output.start if output.end is None and batch.end else output.end  # it ended without output
            is_running = end is None and run.is_live
            attempt, rank, log = batch.start.attempt, batch.start.rank, _log(run, output.file)
            yield LogRange(output.label, run.name, attempt, rank, log, output.start, end, is_running)


def _log(run: RunState, recorded: str) -> Path:
    """The project may have moved since. A job that was taken over goes on writing in its first run's folder."""
    return run.journal.parent.parent.joinpath(*Path(recorded).parts[-3:])
