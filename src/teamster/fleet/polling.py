"""Listing the queue: when to, and what its failures mean."""

import math
import time
from collections.abc import Awaitable, Callable

from teamster.backends.base import JobStatus, NoAnswer
from teamster.fleet import timing
from teamster.fleet.pace import TokenBucket
from teamster.model.errors import ConfigError


class Poller:
    """Owns the pace of one fleet's polls, and their outcome. It runs on the driver's event loop.

    Polls follow each other closely while things happen, and ever more slowly while nothing does.
    """

    def __init__(self, list_jobs: Callable[[], Awaitable[list[JobStatus]]]) -> None:
        self.error: NoAnswer | ConfigError | None = None
        """How the last poll failed, if it did."""
        self.failures = 0
        """In a row."""
        self._list_jobs = list_jobs
        self._last = -math.inf
        self._has_listed = False
        self._interval = self._rest = timing.FIRST_POLL
        self._rate = TokenBucket(timing.POLLS_AT_ONCE, timing.POLL_INTERVAL)

    async def poll(self) -> list[JobStatus] | None:
        began, listing = time.monotonic(), None
        try:
            listing = await self._list_jobs()
        except (NoAnswer, ConfigError) as error:
            self.error, self.failures = error, self.failures + 1
        else:
            self.error, self.failures, self._has_listed = None, 0, True
        self._last = time.monotonic()
        self._interval = min(self._interval * timing.POLL_BACKOFF, timing.SLOWEST_POLL)
        rest = timing.REST_PER_POLL_SECOND * (self._last - began)
        self._rest = min(max(rest, timing.FIRST_POLL), timing.SLOWEST_POLL)
        self._rate.spend(began)
        return listing

    @property
    def is_down(self) -> bool:
        return self.failures >= timing.SILENT_POLLS

    @property
    def can_never_work(self) -> bool:
        """A command that has worked once is having an outage, whatever it says now."""
        is_misused = self.error.kind == "misuse" if isinstance(self.error, NoAnswer) else self.error is not None
        return self.is_down and is_misused and not self._has_listed

    def hurry(self) -> None:
        if not self.is_down:
            self._interval = timing.FIRST_POLL

    def delay(self, now: float) -> None:
        """The first jobs need a moment before there is anything to see."""
        self._last = max(self._last, now - timing.FIRST_POLL / 2)

    def may_poll(self, now: float) -> bool:
        return now - self._last >= self._rest and self._rate.left(now) >= 1

    def is_due(self, now: float, watching: bool) -> bool:
        if watching and not self.is_down:
            return now - self._last >= min(self._interval, timing.SLOWEST_POLL_WHILE_WATCHING)
        return now - self._last >= self._interval
