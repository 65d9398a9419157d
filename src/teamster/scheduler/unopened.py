"""Results and exceptions that are still pickled.

Unpickling runs the user's code, which may block, exit or raise anything. So the scheduler passes outcomes on unopened,
and whoever waits for them opens them in another thread.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.msgpack import Ext

from teamster.model.errors import TeamsterError
from teamster.values import wire


class Unopened:
    """One outcome. `read` gives its value, or else a `wire.Raised`."""

    __slots__ = ("_read", "is_failure", "pickled")

    def __init__(self, read: Callable[[], Any], is_failure: bool, pickled: bytes | memoryview = b"") -> None:
        self._read, self.pickled = read, pickled
        self.is_failure = is_failure

    def open(self) -> Any:
        """The value, or a `wire.Raised`. Never call this on the scheduler's thread."""
        try:
            return self._read()
        except BaseException as cause:
            return _unreadable(cause)


Failure = BaseException | Unopened
"""An error of Teamster's own, or a task's exception."""


def open_result(value: Ext) -> Any:
    """As `Unopened.open`, for a result as it came from the worker."""
    try:
        return wire.open_outcome(value.code, memoryview(value.data))
    except BaseException as cause:
        return _unreadable(cause)


def _unreadable(cause: BaseException) -> wire.Raised:
    """As itself, a SystemExit would end the user's program without a word."""
    if isinstance(cause, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise cause
    error = TeamsterError(
        f"the task ended, but unpickling its outcome on the driver raised {type(cause).__name__}. "
        'If a module does that on import, put its script part under `if __name__ == "__main__":`'
    )
    error.__cause__ = cause
    return wire.Raised(error)


def wrapped(value: Any) -> Any:
    """An outcome from `ResultHandler.deliver` as an atom or `Unopened`."""
    return Unopened(partial(open_result, value), is_failure=False) if type(value) is Ext else value


def from_wire(code: int, data: bytes | memoryview) -> Unopened:
    return Unopened(partial(wire.open_outcome, code, data), code == wire.FAILED, data)


def as_one_list(values: list[Any]) -> Any:
    """One outcome whose value is the list of these values."""

    def read() -> Any:
        opened = [value.open() if type(value) is Unopened else value for value in values]
        return next((value for value in opened if type(value) is wire.Raised), opened)

    return Unopened(read, is_failure=False) if Unopened in map(type, values) else values


def amended(failure: Unopened, amend: Callable[[BaseException], BaseException]) -> Unopened:
    """The failure that `amend` makes of this one's exception, once that is opened."""
    return Unopened(lambda: wire.Raised(amend(failure.open().error)), is_failure=True)
