"""`map`: many calls of one function, with no future for each."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from itertools import islice
from typing import TYPE_CHECKING, Any

from teamster.model.resources import Resources
from teamster.protocol.messages import CallInfo
from teamster.scheduler.chunks import TaskChunk
from teamster.tasks.serialization import LARGEST_ROW, Parcel, size_of_atoms
from teamster.values.wire import Raised

if TYPE_CHECKING:
    from teamster.tasks.driver import Driver

LARGEST_CHUNK = 2**14
CHUNK_TIME = 0.02
"""A slow iterable is read in chunks that take about so long, so that its first items do not wait for its last."""
CHUNK_BYTES = 2**22


class Mapping:
    def __init__(
        self, driver: "Driver", function: Callable[..., Any], iterables: tuple[Iterable[Any], ...], task: Resources
    ) -> None:
        self._driver, self._task = driver, task
        self._code = driver.prepare(function)
        self._info = CallInfo(self._code.name)
        self._serial = driver.next_serial()
        self._several = len(iterables) != 1
        self._items: Iterator[Any] | None = zip(*iterables, strict=False) if self._several else iter(iterables[0])
        self._chunk = 1
        self._read = self._unfinished = 0
        self._stretches: dict[int, list[Any] | Raised] = {}
        """Outcomes that have not been yielded, by the position of their first."""
        self._changed = threading.Condition()
        self._ending: BaseException | None = None
        self._is_abandoned = False
        """No call runs or will run, though some have not finished."""

    def start(self, timeout: float | None, buffersize: int | None) -> Iterator[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._feed(buffersize)
        except BaseException as error:
            self._stop(kill=isinstance(error, KeyboardInterrupt))
            raise
        return self._results(deadline, buffersize)

    def _results(self, deadline: float | None, buffersize: int | None) -> Iterator[Any]:
        position = 0
        try:
            while position < self._read:
                with self._changed:
                    patience = None if deadline is None else deadline - time.monotonic()
                    if not self._changed.wait_for(lambda: position in self._stretches or self._is_abandoned, patience):  # noqa: B023
                        raise TimeoutError(f"result {position} of map({self._code.name}) did not come in time")
                    stretch = self._stretches.pop(position, None) or Raised(self._ending or CancelledError())
                if isinstance(stretch, Raised):
                    raise stretch.error
                yield from stretch
                position += len(stretch)
                self._feed(buffersize and position + buffersize)
        except KeyboardInterrupt:  # a notebook goes on, and would have no way to stop the calls
            self.abort()
            raise
        finally:
            self.cancel()

    def _feed(self, up_to: int | None) -> None:
        while self._items is not None and (up_to is None or self._read < up_to):
            began = time.monotonic()
            wanted = self._chunk if up_to is None else min(self._chunk, up_to - self._read)
            items = list(islice(self._items, wanted))
            if len(items) < wanted:
                self._items = None
            size = self._submit(items) if items else 0
            roomy = time.monotonic() - began < CHUNK_TIME and size < CHUNK_BYTES
            self._chunk = min(self._chunk * 4, LARGEST_CHUNK) if roomy else max(self._chunk // 2, 1)

    def _submit(self, items: list[Any]) -> int:
        size = size_of_atoms(items, nested=self._several)
        if size is not None and size <= LARGEST_ROW * len(items):
            self._enqueue(items, size)
            return size
        rows: list[Any] = []
        size = total = 0
        for item in items:
            row, row_size, parcel = self._driver.packer.row(item if self._several else (item,), {}, self._code.name)
            total += row_size
            if parcel:  # it may wait for a future, which the others need not
                self._enqueue(rows, size)
                self._enqueue([row], row_size, parcel)
                rows, size = [], 0
            else:
                rows.append(row)
                size += row_size
        self._enqueue(rows, size)
        return total

    def _enqueue(self, rows: list[Any], size: int, parcel: Parcel | None = None) -> None:
        if rows:
            with self._changed:
                if self._ending:  # its view was shut down while there was more to read
                    raise self._ending
                self._driver.opened(self)
                self._unfinished += len(rows)
            work = TaskChunk(self._code, rows, self._task, self._info, self, self._serial, self._read, size / len(rows))
            self._read += len(rows)
            self._driver.enqueue(work, parcel)

    def tally(self) -> tuple[str, int, int | None]:
        """The function's name, how many calls have finished, and of how many if that is known."""
        return self._code.name, self._read - self._unfinished, self._read if self._items is None else None

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_abandoned or not self._unfinished)

    def cancel(self) -> bool:
        """Drop the calls that have not begun."""
        self._stop(kill=False)
        return True

    def abort(self) -> None:
        """Also kill those that run."""
        self._stop(kill=True)

    def _stop(self, kill: bool) -> None:
        with self._changed:
            has_ended, self._ending = self._ending is not None, self._ending or CancelledError()
        if not self._unfinished:
            self._driver.settled(self)
        elif kill or not has_ended:
            self._driver.wind_down(self, kill)

    def _begin(self, work: TaskChunk) -> bool:
        return self._ending is None

    _postpone = _begin

    def _deliver(self, work: TaskChunk, values: list[Any]) -> None:
        self._keep(work, values)

    def _fail(self, work: TaskChunk, error: BaseException) -> None:
        self._keep(work, Raised(error))

    def _keep(self, work: TaskChunk, stretch: list[Any] | Raised) -> None:
        with self._changed:
            self._stretches[work.first] = stretch
            self._unfinished -= len(work.rows)
            self._changed.notify_all()
            if not self._unfinished:
                self._driver.settled(self)

    def _abandon(self, error: BaseException | None) -> None:
        with self._changed:
            self._ending, self._is_abandoned = self._ending or error or CancelledError(), True
            self._changed.notify_all()
        self._driver.settled(self)
