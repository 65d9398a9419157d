"""Two things that Dask does for all its workers each time that one comes or goes, which is too much with thousands."""

from collections.abc import Mapping
from typing import Any, Literal

from distributed import versions

from teamster.dask_compat.base_scheduler import BaseScheduler

_compare_versions: Any = versions.error_message


def _compare_distinct_versions(scheduler: Any, workers: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """The message is the same, since it lists each version once."""
    distinct, last = {}, object()
    for address, found in workers.items():
        if (packages := found and found.get("packages")) != last:
            distinct[address], last = found, packages
    return _compare_versions(scheduler, distinct, *args, **kwargs)


class ManyWorkersScheduler(BaseScheduler):
    """Tells the other workers that one has gone only if they may be waiting for its data."""

    def __init__(self, **options: Any) -> None:
        self._unannounced: set[str] = set()
        versions.error_message = _compare_distinct_versions
        super().__init__(**options)

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Literal["OK", "already-removed"]:
        if expected and address in self.workers and not self.workers[address].has_what:
            self._unannounced.add(address)
        try:
            return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)
        finally:
            self._unannounced.discard(address)

    def worker_send(self, worker: str, msg: dict[str, Any]) -> None:
        if msg.get("op") != "remove-worker" or not self._has_no_interest(worker, msg["worker"]):
            super().worker_send(worker, msg)

    def _has_no_interest(self, worker: str, gone: str) -> bool:
        return gone in self._unannounced or (worker in self.expected_to_leave and not self.workers[worker].processing)
