"""A worker tells the scheduler, when asked, whether it can connect to another."""

import asyncio
from urllib.parse import urlsplit

from distributed import Worker, WorkerPlugin

TRY_PEER = "teamster-try-peer"
"""Names both the question and its answer."""


class AnswersPeerChecks(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        async def try_peer(peer: str, seconds: float) -> None:
            failure = await try_to_connect(peer, seconds)
            worker.batched_send({"op": TRY_PEER, "peer": peer, "failure": failure})

        def start_trying(peer: str, seconds: float) -> None:
            worker.loop.add_callback(try_peer, peer, seconds)  # Dask would read no message until a coroutine returned

        worker.stream_handlers[TRY_PEER] = start_trying


async def try_to_connect(address: str, seconds: float) -> str | None:
    """Why no connection to a worker can be opened, or None if one can."""
    parts = urlsplit(address)
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(parts.hostname, parts.port), seconds)
    except OSError as error:
        return error.strerror or "no answer"
    writer.close()
    return None
