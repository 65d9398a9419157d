"""Brings calls and the workers that hold their inputs together. No worker waits for a call that suits it better."""

from itertools import islice

from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held.records import inputs_of
from teamster.scheduler.queue import TaskQueue
from teamster.scheduler.workers import WorkerState

LOOK_AHEAD = 64
"""So many of a queue's calls are considered."""


def bytes_to_move(chunk: TaskChunk, worker: WorkerState) -> int:
    return sum(record.size for record in inputs_of(chunk).values() if worker not in record.holders)


def holders_for(chunk: TaskChunk) -> list[WorkerState]:
    """The workers that have any of its inputs, those with the most first."""
    holders = {holder: None for record in inputs_of(chunk).values() for holder in record.holders}
    return sorted(holders, key=lambda worker: bytes_to_move(chunk, worker))


def put_nearest_first(queue: TaskQueue, worker: WorkerState) -> None:
    """If the queue's next call needs values from elsewhere, let one that needs less go before it."""
    if queue.chunks and queue.chunks[0].blobs and bytes_to_move(queue.chunks[0], worker):
        queued = (chunk for chunk in islice(queue.chunks, LOOK_AHEAD) if chunk.is_queued)
        if nearest := min(queued, key=lambda chunk: bytes_to_move(chunk, worker), default=None):
            queue.chunks.remove(nearest)
            queue.chunks.appendleft(nearest)
