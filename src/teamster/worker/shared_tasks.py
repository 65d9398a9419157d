"""The Dask tasks that stay open for further quick batches. `engine/transport.py` decides which do."""

import asyncio
from collections.abc import Awaitable, Callable


class SharedTasks:
    """Owns the end of each such task of one connection. Runs on the supervisor's event loop."""

    def __init__(self, run: Callable[[bytes, bytes], Awaitable[None]]) -> None:
        self._run = run
        self._ends: dict[str, asyncio.Future[Exception | None]] = {}
        self._running: set[asyncio.Task[None]] = set()

    async def stay_open(self, task: str) -> None:
        """Until the driver ends the task. It fails if one of its batches cannot be run."""
        try:
            if error := await self._end_of(task):
                raise error
        finally:
            del self._ends[task]

    def receive(self, task: str, batch: tuple[bytes, bytes] | None) -> None:
        """A batch's payload and group, or None for the task's end."""
        if batch is None:
            _finish(self._end_of(task), None)
            return
        running = asyncio.create_task(self._run_for(self._end_of(task), *batch))
        self._running.add(running)
        running.add_done_callback(self._running.discard)

    async def _run_for(self, end: asyncio.Future[Exception | None], payload: bytes, group: bytes) -> None:
        try:
            await self._run(payload, group)
        except Exception as error:  # if the task has ended, the batch has one of its own, which fails too
            _finish(end, error)

    def _end_of(self, task: str) -> asyncio.Future[Exception | None]:
        """The driver may end a task before it has begun."""
        if task not in self._ends:
            self._ends[task] = asyncio.get_running_loop().create_future()
        return self._ends[task]


def _finish(end: asyncio.Future[Exception | None], error: Exception | None) -> None:
    if not end.done():
        end.set_result(error)
