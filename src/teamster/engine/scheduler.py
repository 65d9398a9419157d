"""Where Teamster leans on the inside of Dask's scheduler."""

from typing import Any, Literal

from distributed import Scheduler


class PoolScheduler(Scheduler):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.expected_to_leave: set[str] = set()
        """Workers whose job is ending. Their loss is not held against the plain Dask tasks on them."""

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Literal["OK", "already-removed"]:
        expected |= address in self.expected_to_leave
        self.expected_to_leave.discard(address)
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)
