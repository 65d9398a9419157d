"""When the scheduler next starts calls, and when it next reviews its jobs. Many requests for either share one turn."""

import asyncio
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

REVIEW_INTERVAL = 0.25
GATHERING = 0.05
"""New demand is left to grow for so long, so that one array meets it."""
_REST_AFTER_REVIEW = 10
"""As a multiple of the time that it took, so that most time is left for tasks however large the cluster is."""


class DispatchTimer:
    """Owns the next call of `dispatch`, and the reasons to start no call for now. It runs on the scheduler's thread."""

    def __init__(self, dispatch: Callable[[], None]) -> None:
        self._dispatch = dispatch
        self._is_due = False
        self._later: asyncio.TimerHandle | None = None
        self.pauses: set[Hashable] = set()

    def soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._run)

    def after(self, delay: float) -> None:
        """Replaces any earlier delay."""
        if self._later:
            self._later.cancel()
        self._later = asyncio.get_running_loop().call_later(delay, self.soon)

    def pause(self, reason: Hashable, timeout: float) -> None:
        self.pauses.add(reason)
        asyncio.get_running_loop().call_later(timeout, self.resume, reason)

    def resume(self, reason: Hashable) -> None:
        if reason in self.pauses:
            self.pauses.remove(reason)
            self.soon()

    def _run(self) -> None:
        self._is_due = False
        self._dispatch()


async def review_regularly(review: Callable[[], None], demand_changed: asyncio.Event) -> None:
    """Call `review` every `REVIEW_INTERVAL` seconds, and sooner when the demand has changed."""
    while True:
        began = time.monotonic()
        review()
        demand_changed.clear()
        await asyncio.sleep(_REST_AFTER_REVIEW * (time.monotonic() - began))
        with suppress(TimeoutError):
            async with asyncio.timeout(REVIEW_INTERVAL):
                await demand_changed.wait()
        await asyncio.sleep(GATHERING)
