"""The one way to wait for a condition on the event loop."""

import asyncio
import time
from collections.abc import Callable

INTERVAL = 0.05


async def until(condition: Callable[[], object], timeout: float | None = None, interval: float = INTERVAL) -> bool:
    """Test `condition` until it holds. Returns False if it still does not after `timeout`. It may raise to give up."""
    began = time.monotonic()
    while True:
        tested = time.monotonic()
        if condition():
            return True
        now = time.monotonic()
        if timeout is not None and now - began >= timeout:
            return False
        await asyncio.sleep(max(interval, 10 * (now - tested)))  # a slow test must leave most of the time to tasks
