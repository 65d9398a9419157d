"""Futures among a call's arguments."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import cloudpickle
import msgspec

from teamster.scheduler.blobs import Blobs
from teamster.scheduler.chunks import TaskChunk
from teamster.tasks.futures import TaskHandle
from teamster.tasks.serialization import result_blob
from teamster.tasks.user_code import ResultThreads


def after_futures(
    awaited: set[Future[Any]], chunk: TaskChunk, on_ready: Callable[[], None], blobs: Blobs, threads: ResultThreads
) -> None:
    """Call `on_ready` when all have results. If one has none, the chunk's calls end as it did.

    Each result is pickled in the thread that finished its future, which is the scheduler's only for an atom.
    """
    handler = chunk.handler
    depth = 1 + max(future.depth if isinstance(future, TaskHandle) else 0 for future in awaited)
    chunk.info = msgspec.structs.replace(chunk.info, depth=depth)
    if isinstance(handler, TaskHandle):
        handler.depth = depth
    lock = threading.Lock()
    missing = len(awaited)  # it is set below zero once one has failed

    def arrived(future: Future[Any]) -> None:
        nonlocal missing
        if missing < 0:
            return
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None:
            error = _offer_result(future, blobs)
        if error is not None:
            with lock:
                is_first, missing = missing > 0, -1
            if is_first:  # not from here, or a long chain of tasks would fail by recursion
                threads.run(partial(end, error, future.cancelled()))
            return
        with lock:
            missing -= 1
            was_last = missing == 0
        if was_last and handler.postpone(chunk):
            on_ready()

    def end(error: BaseException, was_cancelled: bool) -> None:
        if was_cancelled and isinstance(handler, TaskHandle):
            handler.cancel()
        else:
            handler.fail(chunk, error)

    for future in awaited:
        if isinstance(future, TaskHandle):
            future.follow(arrived)
        else:
            future.add_done_callback(arrived)


def _offer_result(future: Future[Any], blobs: Blobs) -> BaseException | None:
    """Pickle a result for workers to fetch. Returns the error, if that fails."""
    try:
        blob = result_blob(future)
        blob.data = blob.data or cloudpickle.dumps(future.result())
        blobs.offer(blob)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        return error
    return None
