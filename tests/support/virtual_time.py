"""An event loop whose clock jumps over every pause."""

import asyncio
import selectors
from unittest import mock


class _Jumping(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could happen"
        self.now += max(timeout, 1e-6)
        return []


def run_in_virtual_time(coroutine):
    """`time.monotonic` follows the loop. An error in any callback ends the run."""
    clock = _Jumping()

    async def guarded():
        loop, main = asyncio.get_running_loop(), asyncio.ensure_future(coroutine)
        failed = loop.create_future()
        loop.set_exception_handler(lambda _, context: failed.done() or failed.set_exception(context["exception"]))
        await asyncio.wait([main, failed], return_when=asyncio.FIRST_COMPLETED)
        return (failed if failed.done() else main).result()

    with (
        mock.patch("time.monotonic", lambda: clock.now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        return runner.run(guarded())
