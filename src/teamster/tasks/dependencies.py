"""Futures among a call's arguments."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import cloudpickle
import msgspec

from teamster.scheduler.blobs import Blob, Blobs
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held.results import HeldResult
from teamster.scheduler.unopened import Failure
from teamster.tasks.futures import Owner, TaskHandle
from teamster.tasks.serialization import result_blob


def after_futures(
    awaited: set[Future[Any]], chunk: TaskChunk, on_ready: Callable[[], None], blobs: Blobs, owner: Owner
) -> None:
    """Call `on_ready` when all have results. If one has none, the chunk's calls end as it did.

    Each result is pickled in the thread that finished its future, which is the scheduler's only for an atom.
    A large one stays on its worker, unless it goes to another cluster or to a gang.
    """
    handler, threads = chunk.handler, owner.result_threads
    depth = 1 + max(future.depth if isinstance(future, TaskHandle) else 0 for future in awaited)
    chunk.info = msgspec.structs.replace(chunk.info, depth=depth)
    if isinstance(handler, TaskHandle):
        handler.depth = depth
    lock = threading.Lock()
    missing = len(awaited)  # it is set below zero once one has failed

    def arrived(future: Future[Any]) -> None:
        if missing < 0:
            return
        if (error := CancelledError() if future.cancelled() else future.exception()) is not None:
            count(future, error)
        elif not isinstance(future, TaskHandle) or (held := future.held) is None:
            count(future, _offer_result(future, blobs))
        elif future.belongs_to(owner) and not chunk.resources.ranks:
            blob = result_blob(future)
            with lock:
                if blob.claim is None:  # a batch is to have few such inputs, but may have one that many calls share
                    blob.claim = held.claim
                    chunk.row_size += held.record.size / len(chunk.rows)
            count(future, None)
        else:
            held.when_fetched(partial(threads.run, partial(fetched, future, held)))

    def fetched(future: Future[Any], held: HeldResult) -> None:
        if (data := held.record.copy) is not None:
            stand_in = result_blob(future)
            blob = blobs.offer(Blob(stand_in.key, data))
            with lock:
                chunk.blobs = tuple(blob if each.key == blob.key else each for each in chunk.blobs)
        count(future, held.record.error)

    def count(future: Future[Any], error: Failure | None) -> None:
        nonlocal missing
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

    def end(error: Failure, was_cancelled: bool) -> None:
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
