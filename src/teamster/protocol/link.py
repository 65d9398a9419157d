"""The link between a driver and a worker, which outlasts the connections that carry it.

Each side numbers its messages and keeps them until the other confirms them, so after a reconnection none is lost or
doubled. The worker pings, and the driver answers.
"""

from collections import deque
from typing import NamedTuple

from msgspec import Struct

from teamster.protocol.messages import ToDriver, ToWorker

UNNUMBERED = 0
"""The number of a frame that is never sent again."""


class Introduction(Struct, tag=True):
    """A worker's first message."""

    record_file: str
    reconnect_timeout: float
    driver_address: str
    """The one at which it has reached the driver."""
    is_on_drivers_host: bool


class Ping(Struct, tag=True):
    time: float
    """On the worker's clock."""
    received: int


class Pong(Struct, tag=True):
    time: float
    """That of the ping."""
    received: int
    last_batch: int
    open_batches: list[int]
    """Of the batches up to `last_batch`, those whose last report the driver has not had."""


class Goodbye(Struct, tag=True):
    """The worker leaves, and all of its tasks have ended."""


class FrameToDriver(Struct, array_like=True):
    link: int
    """A random number, which tells apart two workers that have had the same address."""
    number: int
    message: ToDriver | Introduction | Ping | Goodbye


class FrameToWorker(Struct, array_like=True):
    number: int
    message: ToWorker | Pong


class Reachability(NamedTuple):
    """How a worker appears to the driver."""

    connected: bool = True
    silent: bool = False
    """Several pings are overdue. A frozen worker is silent but connected, while a cut soon ends the connection too."""
    quiet: float = 0.0
    """Seconds since it was last heard."""
    reconnect_timeout: float = 0.0

    @property
    def is_normal(self) -> bool:
        return self.connected and not self.silent


class SentFrame(NamedTuple):
    number: int
    data: bytes
    large: bytes | memoryview | None = None


class Numbering:
    """One side's count of the frames in both directions, and its frames that are not confirmed yet."""

    def __init__(self) -> None:
        self.sent = 0
        self.received = 0
        self.unconfirmed: deque[SentFrame] = deque()

    def keep(self, data: bytes, large: bytes | memoryview | None = None) -> None:
        """Keep the frame that is numbered `sent + 1`."""
        self.sent += 1
        self.unconfirmed.append(SentFrame(self.sent, data, large))

    def confirm(self, number: int) -> None:
        while self.unconfirmed and self.unconfirmed[0].number <= number:
            self.unconfirmed.popleft()

    def accept(self, number: int) -> bool:
        """Whether to act on a frame. One that is out of turn has come before, or will come again."""
        if number == self.received + 1:
            self.received = number
            return True
        return number == UNNUMBERED
