"""How long each pool's jobs took from their submission until they could run a task."""

import statistics

from teamster.history.files import read_table, write_table
from teamster.model.config import Config

_KEPT = 30
"""For each pool. Queues change, so only the latest count."""
_MAX_POOLS = 200
_STARTING = "starting "
_Table = dict[str, list[float]]


class QueueWaits:
    """Those of earlier runs and of this one. One thread records; any may read."""

    def __init__(self, config: Config) -> None:
        self._path = config.directory / "queue-waits"
        self._backend = config.backend
        self._waits = read_table(self._path, _Table)
        self._unsaved: _Table = {}

    def record(self, pool: str, seconds: float, starting: float | None = None) -> None:
        """For `starting` of those seconds the job was running already, and so was charged for."""
        self._add(self._key(pool), seconds)
        if starting is not None:
            self._add(_STARTING + self._key(pool), starting)

    def _add(self, key: str, seconds: float) -> None:
        for table in (self._waits, self._unsaved):
            table[key] = [*table.get(key, ()), seconds][-_KEPT:]

    def latest(self, pool: str) -> list[float]:
        """In seconds, the newest last."""
        return self._waits.get(self._key(pool), [])

    def typical(self, pool: str) -> float | None:
        """The median, or None if no job of the pool has been seen to start."""
        waits = self.latest(pool)
        return statistics.median(waits) if waits else None

    def typical_start(self, pool: str) -> float:
        """How long a running job takes until it can run a task. It is too low where its start is noticed late."""
        return statistics.median(self._waits.get(_STARTING + self._key(pool)) or [0.0])

    def save(self) -> None:
        """Adds to what other runs have written meanwhile."""
        unsaved, self._unsaved = self._unsaved, {}
        if unsaved:
            table = read_table(self._path, _Table)
            for key, waits in unsaved.items():
                table[key] = (table.pop(key, []) + waits)[-_KEPT:]
            write_table(self._path, dict(list(table.items())[-_MAX_POOLS:]))

    def _key(self, pool: str) -> str:
        return f"{self._backend} {pool}"
