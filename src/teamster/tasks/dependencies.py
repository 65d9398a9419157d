"""Futures among a call's arguments."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle
import msgspec

from teamster.scheduler.blobs import Blobs
from teamster.scheduler.chunks import TaskChunk
from teamster.tasks.futures import TaskFuture
from teamster.tasks.serialization import result_blob


def after_futures(
    awaited: set[Future[Any]],
    work: TaskChunk,
    deliver: Callable[[TaskChunk], None],
    post: Callable[..., None],
    blobs: Blobs,
) -> None:
    """Have `deliver(work)` called on the event loop when all have results. If one has none, the calls end as it did."""
    depth = 1 + max(getattr(future, "_depth", 0) for future in awaited)
    work.info = msgspec.structs.replace(work.info, depth=depth)
    if isinstance(work.sink, TaskFuture):
        work.sink._depth = depth

    def arrived(future: Future[Any]) -> None:
        if future not in awaited:  # another has failed
            return
        awaited.remove(future)
        try:
            blob = result_blob(future)
            blob.data = blob.data or cloudpickle.dumps(future.result())
            blobs.offer(blob)
        except BaseException as error:
            awaited.clear()
            if future.cancelled() and isinstance(work.sink, TaskFuture):
                work.sink.cancel()
            else:
                work.sink._fail(work, error)
        else:
            if not awaited and work.sink._postpone(work):
                deliver(work)

    for future in list(awaited):
        follow = future._follow if isinstance(future, TaskFuture) else future.add_done_callback
        follow(lambda done: post(arrived, done))
