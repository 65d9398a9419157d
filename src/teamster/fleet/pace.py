"""How often the batch system may be troubled."""

import math

from teamster.fleet import timing


class TokenBucket:
    """Allows a burst of commands, and then a steady rate."""

    def __init__(self, burst: int, interval: float) -> None:
        self._burst, self._interval = burst, interval
        self._repaid_at = -math.inf

    def left(self, now: float) -> float:
        return self._burst - max(self._repaid_at - now, 0) / self._interval

    def spend(self, now: float) -> None:
        self._repaid_at = max(self._repaid_at, now) + self._interval


class PollClock:
    """Polls follow each other closely while things happen, and ever more slowly while nothing does."""

    def __init__(self) -> None:
        self.last = -math.inf
        self.failures = 0
        """In a row."""
        self._interval = self._rest = timing.FIRST_POLL
        self._credit = TokenBucket(timing.POLLS_AT_ONCE, timing.POLL_INTERVAL)

    def hurry(self) -> None:
        if self.failures < timing.SILENT_POLLS:
            self._interval = timing.FIRST_POLL

    def polled(self, began: float, now: float, answered: bool) -> None:
        self.last, self.failures = now, 0 if answered else self.failures + 1
        self._interval = min(self._interval * timing.POLL_BACKOFF, timing.SLOWEST_POLL)
        self._rest = min(max(timing.REST_PER_POLL_SECOND * (now - began), timing.FIRST_POLL), timing.SLOWEST_POLL)
        self._credit.spend(began)

    def may_poll(self, now: float) -> bool:
        return now - self.last >= self._rest and self._credit.left(now) >= 1

    def is_due(self, now: float, watching: bool) -> bool:
        closely = watching and self.failures < timing.SILENT_POLLS
        return now - self.last >= min(self._interval, timing.SLOWEST_POLL_WHILE_WATCHING if closely else math.inf)
