"""A limit on how often a command is run."""

import math


class TokenBucket:
    """Allows a burst of commands, and then a steady rate."""

    def __init__(self, burst: int, interval: float) -> None:
        self._burst, self._interval = burst, interval
        self._full_at = -math.inf

    def left(self, now: float) -> float:
        return self._burst - max(self._full_at - now, 0) / self._interval

    def spend(self, now: float) -> None:
        self._full_at = max(self._full_at, now) + self._interval
