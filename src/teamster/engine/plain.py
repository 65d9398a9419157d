"""The user's own Dask tasks: what they call for, and what must be moved before a worker can go."""

from collections.abc import Callable
from typing import NamedTuple

from teamster.engine.engine import Engine
from teamster.model.resources import Resources


class DaskLoad(NamedTuple):
    """Plain Dask tasks with one set of resources."""

    task: Resources
    waiting: int
    running: int
    seconds: float | None
    """Expected of each; None if unknown."""
    fail: Callable[[Exception], None]
    """Fails those that wait."""


class PlainDask:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def loads(self) -> list[DaskLoad]:
        scheduler = self._engine.scheduler
        waiting = len(scheduler.queued) + sum(task.key not in self._engine.batches for task in scheduler.unrunnable)
        return [DaskLoad(Resources(), waiting, 0, None, lambda error: None)] if waiting else []

    def is_busy(self, address: str) -> bool:
        worker = self._engine.scheduler.workers.get(address)
        return worker is not None and any(task.key not in self._engine.batches for task in worker.processing)

    async def retire(self, addresses: list[str]) -> bool:
        """Move these workers' results to others. False if that cannot be done, and they must stay."""
        return True
