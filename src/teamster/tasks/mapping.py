"""`map`: many calls of one function, with no future for each."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeGuard

from msgspec.msgpack import Ext

from teamster.model.errors import TaskDied
from teamster.model.resources import Resources
from teamster.protocol.messages import CallInfo
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held.results import HeldResult
from teamster.scheduler.unopened import Failure, Unopened, open_result
from teamster.tasks.checkpoints import checkpoint_of
from teamster.tasks.driver import Driver
from teamster.tasks.items import NOT_KEPT, name_item
from teamster.tasks.serialization import LARGEST_ROW, References, size_of_atoms
from teamster.values.wire import Atoms, Raised

Rows = list[Any] | range
LARGEST_CHUNK = 2**14
CHUNK_TIME = 0.02
"""A slow iterable is read in chunks that take about so long, so that its first items do not wait for its last."""
CHUNK_BYTES = 2**22
FETCHED_AHEAD = 2**25
"""So many bytes of large results are fetched before their turn, from among the next `LOOK_AHEAD` outcomes."""
LOOK_AHEAD = 32
_PICKLED = frozenset({Ext, Unopened, HeldResult})


class _FailedCalls(NamedTuple):
    error: Failure
    chunk: TaskChunk


def _travels_as_range(items: Iterable[Any]) -> TypeGuard[range]:
    """Its numbers are then made in the slots. With these limits, each slice of it can be encoded."""
    return type(items) is range and max(map(abs, (items.start, items.stop, items.step))) < 2**62


class MapCalls:
    """Owns the calls of one `map`, and the outcomes that have not been taken.

    The user's thread reads the items and unpickles the outcomes. The scheduler's thread uses it as a `ResultHandler`.
    """

    def __init__(
        self,
        driver: Driver,
        function: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        resources: Resources,
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        self._is_ordered, self._returns_exceptions = ordered, return_exceptions
        self._driver, self._function, self._resources = driver, function, resources
        self._code = driver.packer.code(function)
        self._info = CallInfo(self._code.name, holds_result=True)
        self._serial = driver.next_serial()
        self._items_are_tuples = len(iterables) != 1
        self._items: Iterator[Any] | None
        self._items = zip(*iterables, strict=False) if self._items_are_tuples else iter(iterables[0])
        self._has_items_at_hand = all(type(iterable) in (list, tuple, range) for iterable in iterables)
        """Any other iterable may wait for a call of the same cluster."""
        self._range = iterables[0] if len(iterables) == 1 and _travels_as_range(iterables[0]) else None
        self._chunk_size = 1
        self._submitted = self._unfinished = 0
        self._outcomes: dict[int, list[Any] | _FailedCalls] = {}
        """Those that have not been yielded, by the position of the first in each list."""
        self._changed = threading.Condition()
        self._ending: BaseException | None = None
        self._is_abandoned = False
        """No call runs or will run, though some have not finished."""
        driver.users.add(self)  # until it has read all its items

    def start(self, timeout: float | None, buffersize: int | None) -> Iterator[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            with self._driver.submitting_together() if self._has_items_at_hand else nullcontext():
                self._submit_items(buffersize)
        except BaseException as error:
            self._stop_reading()
            self._stop(kill=isinstance(error, KeyboardInterrupt))
            raise
        return self._results(deadline, buffersize)

    def _results(self, deadline: float | None, buffersize: int | None) -> Iterator[Any]:
        taken = 0
        try:
            while taken < self._submitted:
                first, values = self._wait_for_outcomes(taken, deadline)
                if isinstance(values, _FailedCalls):
                    values = self._errors_of(values)
                if type(values) is Atoms:
                    yield from values
                else:
                    for position, value in enumerate(values, first):
                        if type(value) not in _PICKLED:
                            yield value
                        elif type(value) is HeldResult:
                            del value
                            yield self._take_held(values, position - first, position, deadline)
                        else:
                            yield self._opened(value, position)
                taken += len(values)
                self._submit_items(buffersize and taken + buffersize)
        except KeyboardInterrupt:  # a notebook goes on, and would have no way to stop the calls
            self.abort()
            raise
        finally:
            self._stop_reading()  # here, so that the user's iterator is not freed on the scheduler's thread
            self.cancel()

    def _wait_for_outcomes(self, taken: int, deadline: float | None) -> tuple[int, list[Any] | _FailedCalls]:
        """The next outcomes, and the position of their first."""

        def are_there() -> bool:
            return taken in self._outcomes if self._is_ordered else bool(self._outcomes)

        with self._changed:
            timeout = None if deadline is None else deadline - time.monotonic()
            if not self._changed.wait_for(lambda: are_there() or self._is_abandoned, timeout):
                raise TimeoutError(f"result {taken} of map({self._code.name}) did not come in time")
            if not are_there():
                raise self._ending or CancelledError()
            first = taken if self._is_ordered else next(iter(self._outcomes))
            return first, self._outcomes.pop(first)

    def _errors_of(self, failed: _FailedCalls) -> list[Any]:
        error, chunk = failed
        is_own = isinstance(error, Unopened | TaskDied)  # any other may be shared with other calls
        if isinstance(error, Unopened):
            error = error.open().error
        if is_own and len(chunk.rows) == 1:
            name_item(error, self._code.name, chunk.first, chunk.rows[0])
        if not self._returns_exceptions:
            raise error
        return [error] * len(chunk.rows)

    def _take_held(self, outcomes: list[Any], index: int, position: int, deadline: float | None) -> Any:
        held, outcomes[index] = outcomes[index], None
        held.fetch()
        with self._changed:
            later = [each for each in islice(self._outcomes.values(), LOOK_AHEAD) if isinstance(each, list)]
        size = 0
        for outcome in islice(chain(outcomes[index + 1 : index + LOOK_AHEAD], *later), LOOK_AHEAD):
            if type(outcome) is HeldResult and size < FETCHED_AHEAD:
                outcome.fetch()
                size += outcome.record.size
        if not held.wait(deadline):
            raise TimeoutError(f"result {position} of map({self._code.name}) did not come in time")
        return self._opened(Unopened(partial(held.open, is_last_use=True), is_failure=False), position)

    def _opened(self, outcome: Any, position: int) -> Any:
        value = outcome.open() if type(outcome) is Unopened else open_result(outcome)
        if type(value) is not Raised:
            return value
        name_item(value.error, self._code.name, position, NOT_KEPT)
        if not self._returns_exceptions:
            raise value.error
        return value.error

    def _submit_items(self, up_to: int | None) -> None:
        while self._items is not None and (up_to is None or self._submitted < up_to):
            began = time.monotonic()
            wanted = self._chunk_size if up_to is None else min(self._chunk_size, up_to - self._submitted)
            items: Rows
            if self._range is None:
                items = list(islice(self._items, wanted))
            else:
                items = self._range[self._submitted : self._submitted + wanted]
            if len(items) < wanted:
                self._items = None
            size = self._submit(items) if items else 0
            if time.monotonic() - began < CHUNK_TIME and size < CHUNK_BYTES:
                self._chunk_size = min(self._chunk_size * 4, LARGEST_CHUNK)
            else:
                self._chunk_size = max(self._chunk_size // 2, 1)
        if self._items is None:
            self._stop_reading()

    def _stop_reading(self) -> None:
        self._items = None
        self._driver.users.discard(self)

    def _submit(self, items: Rows) -> int:
        """Returns their size in bytes."""
        if not self._resources.checkpoint:
            return self._submit_alike(items)
        size = 0
        for item in items:
            args: Any = item if self._items_are_tuples else (item,)
            checkpoint = checkpoint_of(self._resources, self._function, args, {})
            self._info = CallInfo(self._code.name, checkpoint=checkpoint, holds_result=True)
            size += self._submit_alike([item])
        return size

    def _submit_alike(self, items: Rows) -> int:
        if isinstance(items, range):
            self._enqueue(items, 0)
            return 0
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

    def _enqueue(self, rows: Rows, size: int, references: References | None = None) -> None:
        if not rows:
            return
        with self._changed:
            if self._ending:  # its view was shut down while there was more to read
                raise self._ending
            self._driver.opened(self)
            self._unfinished += len(rows)
        function, first = self._code.function, self._submitted
        given: Any = rows
        chunk = TaskChunk(function, given, self._resources, self._info, self, self._serial, first, size / len(rows))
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
        self._keep(chunk, _FailedCalls(error, chunk))

    def _keep(self, chunk: TaskChunk, outcomes: list[Any] | _FailedCalls) -> None:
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
