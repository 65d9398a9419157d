"""A large result, as a future or a map holds it."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from teamster.model.errors import TeamsterError
from teamster.scheduler.held.records import Claim, ValueRecord
from teamster.scheduler.unopened import Unopened
from teamster.values import buffers, wire

_LOOK_INTERVAL = 0.05


class HeldResult:
    """While it lives, a cluster that closes fetches its value. Any thread may use it, but for `wait` and `open`."""

    def __init__(self, claim: Claim, request: Callable[[ValueRecord], None]) -> None:
        self.claim, self._request = claim, request
        self._process = os.getpid()
        self.opening = threading.Lock()
        """For a holder that is to open it only once."""

    @property
    def record(self) -> ValueRecord:
        return self.claim.record

    def fetch(self) -> Future[None]:
        """Have the value brought to the driver. The future is done when it is there, or cannot be had."""
        if not self.record.arrival.done():
            if os.getpid() != self._process:
                raise TeamsterError("this large result is still on its worker; call result() before the process forks")
            self._request(self.record)
        return self.record.arrival

    def when_fetched(self, then: Callable[[], object]) -> None:
        """As `fetch`. `then` may be called on the scheduler's thread, and is let go of afterwards."""
        once = [then]  # a future keeps its callbacks, which would keep the value for good
        self.fetch().add_done_callback(lambda _: once.pop()())

    def wait(self, deadline: float | None) -> bool:
        """False if at the deadline the value must still be computed or its worker is silent. A transfer may go on."""
        arrival = self.fetch()
        while not wait([arrival], None if deadline is None else _LOOK_INTERVAL).done:
            if deadline is not None and time.monotonic() > deadline and not self.record.is_within_reach:
                return arrival.done()
        return True

    def open(self, is_last_use: bool = False) -> Any:
        """After `wait`: the value, or a `wire.Raised`. It runs the user's code, so never on the scheduler's thread."""
        record = self.record
        if isinstance(record.error, Unopened):
            return record.error.open()
        if record.error:
            return wire.Raised(record.error)
        assert record.copy is not None
        data = record.copy if is_last_use else _private_view(record)
        return Unopened(partial(wire.open_outcome, wire.PICKLED, data), is_failure=False).open()


def _private_view(record: ValueRecord) -> buffers.Bytes:
    """Later tasks must get the value as it was returned, whatever the user does to it. Both use the same memory."""
    assert record.copy is not None
    unchanged = memoryview(record.copy).toreadonly()
    if not buffers.has_buffers(unchanged):
        return unchanged
    try:
        descriptor = buffers.memory_file_with(unchanged)
    except OSError:
        return unchanged
    try:
        record.copy = buffers.map_privately(descriptor)
        return buffers.map_privately(descriptor)
    except MemoryError:  # a process can have only so many mappings
        return unchanged
    finally:
        os.close(descriptor)
