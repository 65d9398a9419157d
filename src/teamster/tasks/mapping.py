"""`map`: many calls of one function, with no future for each."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from itertools import islice
from typing import Any

from msgspec.msgpack import Ext

from teamster.model.resources import Resources
from teamster.protocol.messages import CallInfo
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.unopened import Failure, Unopened, open_result
from teamster.tasks.checkpoints import checkpoint_of
from teamster.tasks.driver import Driver
from teamster.tasks.serialization import LARGEST_ROW, References, size_of_atoms
from teamster.values.wire import Raised

LARGEST_CHUNK = 2**14
CHUNK_TIME = 0.02
"""A slow iterable is read in chunks that take about so long, so that its first items do not wait for its last."""
CHUNK_BYTES = 2**22
_PICKLED = frozenset({Ext, Unopened})


class MapCalls:
    """Owns the calls of one `map`, and the outcomes that have not been taken.

    The user's thread reads the items and unpickles the outcomes. The scheduler's thread uses it as a `ResultHandler`.
    """

    def __init__(
        self, driver: Driver, function: Callable[..., Any], iterables: tuple[Iterable[Any], ...], resources: Resources
    ) -> None:
        self._driver, self._function, self._resources = driver, function, resources
        self._code = driver.packer.code(function)
        self._info = CallInfo(self._code.name)
        self._serial = driver.next_serial()
        self._items_are_tuples = len(iterables) != 1
        self._items: Iterator[Any] | None
        self._items = zip(*iterables, strict=False) if self._items_are_tuples else iter(iterables[0])
        self._chunk_size = 1
        self._submitted = self._unfinished = 0
        self._outcomes: dict[int, list[Any] | Raised] = {}
        """Those that have not been yielded, by the position of the first in each list."""
        self._changed = threading.Condition()
        self._ending: BaseException | None = None
        self._is_abandoned = False
        """No call runs or will run, though some have not finished."""

    def start(self, timeout: float | None, buffersize: int | None) -> Iterator[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._submit_items(buffersize)
        except BaseException as error:
            self._items = None
            self._stop(kill=isinstance(error, KeyboardInterrupt))
            raise
        return self._results(deadline, buffersize)

    def _results(self, deadline: float | None, buffersize: int | None) -> Iterator[Any]:
        position = 0
        try:
            while position < self._submitted:
                values = self._wait_for_outcomes(position, deadline)
                for value in values:
                    yield _opened(value) if type(value) in _PICKLED else value
                position += len(values)
                self._submit_items(buffersize and position + buffersize)
        except KeyboardInterrupt:  # a notebook goes on, and would have no way to stop the calls
            self.abort()
            raise
        finally:
            self._items = None  # here, so that the user's iterator is not freed on the scheduler's thread
            self.cancel()

    def _wait_for_outcomes(self, position: int, deadline: float | None) -> list[Any]:
        with self._changed:
            timeout = None if deadline is None else deadline - time.monotonic()
            if not self._changed.wait_for(lambda: position in self._outcomes or self._is_abandoned, timeout):
                raise TimeoutError(f"result {position} of map({self._code.name}) did not come in time")
            outcomes = self._outcomes.pop(position, None) or Raised(self._ending or CancelledError())
        if isinstance(outcomes, Raised):
            raise outcomes.error
        return outcomes

    def _submit_items(self, up_to: int | None) -> None:
        while self._items is not None and (up_to is None or self._submitted < up_to):
            began = time.monotonic()
            wanted = self._chunk_size if up_to is None else min(self._chunk_size, up_to - self._submitted)
            items = list(islice(self._items, wanted))
            if len(items) < wanted:
                self._items = None
            size = self._submit(items) if items else 0
            if time.monotonic() - began < CHUNK_TIME and size < CHUNK_BYTES:
                self._chunk_size = min(self._chunk_size * 4, LARGEST_CHUNK)
            else:
                self._chunk_size = max(self._chunk_size // 2, 1)

    def _submit(self, items: list[Any]) -> int:
        """Returns their size in bytes."""
        if not self._resources.checkpoint:
            return self._submit_alike(items)
        size = 0
        for item in items:
            args = item if self._items_are_tuples else (item,)
            self._info = CallInfo(self._code.name, checkpoint=checkpoint_of(self._resources, self._function, args, {}))
            size += self._submit_alike([item])
        return size

    def _submit_alike(self, items: list[Any]) -> int:
        size = size_of_atoms(items, nested=self._items_are_tuples)
        if size is not None and size <= LARGEST_ROW * len(items):
            self._enqueue(items, size)
            return size
        rows: list[Any] = []
        size = total = 0
        for item in items:
            args = item if self._items_are_tuples else (item,)
            row, row_size, references = self._driver.packer.row(args, {}, self._code.name)
            total += row_size
            if references:  # it may wait for a future, which the others need not
                self._enqueue(rows, size)
                self._enqueue([row], row_size, references)
                rows, size = [], 0
            else:
                rows.append(row)
                size += row_size
        self._enqueue(rows, size)
        return total

    def _enqueue(self, rows: list[Any], size: int, references: References | None = None) -> None:
        if not rows:
            return
        with self._changed:
            if self._ending:  # its view was shut down while there was more to read
                raise self._ending
            self._driver.opened(self)
            self._unfinished += len(rows)
        function, first = self._code.function, self._submitted
        chunk = TaskChunk(function, rows, self._resources, self._info, self, self._serial, first, size / len(rows))
        self._submitted += len(rows)
        self._driver.enqueue(chunk, self._code, references)

    def progress(self) -> tuple[str, int, int | None]:
        """The function's name, how many calls have finished, and of how many if that is known."""
        return self._code.name, self._submitted - self._unfinished, self._submitted if self._items is None else None

    @property
    def calls_wanted(self) -> int:
        """How many have neither finished nor been cancelled."""
        return 0 if self._ending else self._unfinished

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
            had_ended = self._ending is not None
            self._ending = self._ending or CancelledError()
        if not self._unfinished:
            self._driver.settled(self)
        elif kill or not had_ended:
            self._driver.wind_down(self, kill)

    # As a `ResultHandler`

    def begin(self, chunk: TaskChunk) -> bool:
        return self._ending is None

    postpone = begin

    def deliver(self, chunk: TaskChunk, values: list[Any]) -> None:
        self._keep(chunk, values)

    def fail(self, chunk: TaskChunk, error: Failure) -> None:
        self._keep(chunk, [error] if isinstance(error, Unopened) else Raised(error))

    def _keep(self, chunk: TaskChunk, outcomes: list[Any] | Raised) -> None:
        with self._changed:
            self._outcomes[chunk.first] = outcomes
            self._unfinished -= len(chunk.rows)
            self._changed.notify_all()
            if not self._unfinished:
                self._driver.settled(self)

    def abandon(self, error: Failure | None) -> None:
        assert not isinstance(error, Unopened)  # only the calls of a gang are given up for another call's exception
        with self._changed:
            self._ending = self._ending or error or CancelledError()
            self._is_abandoned = True
            self._changed.notify_all()
        self._driver.settled(self)


def _opened(outcome: Any) -> Any:
    value = outcome.open() if type(outcome) is Unopened else open_result(outcome)
    if type(value) is Raised:
        raise value.error
    return value
