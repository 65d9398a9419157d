"""Starts batches on workers, and records their start and end."""

import itertools
import time
from collections import deque
from typing import Any

from teamster.journal.events import BatchEnded, BatchStarted, Size
from teamster.journal.log import Journal
from teamster.model.resources import Resources
from teamster.protocol.messages import (
    LARGEST_BATCH,
    Batch,
    CallInfo,
    Numbers,
    Orphan,
    Rank,
    Report,
    Share,
    Span,
    Timeouts,
    encode,
)
from teamster.protocol.task_folders import new_attempt_id
from teamster.scheduler import outcomes, placement
from teamster.scheduler.batch_parts import BatchParts
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held import locality
from teamster.scheduler.held.records import inputs_of
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.queue import ReadyQueues, TaskQueue
from teamster.scheduler.workers import RunningBatch, WorkerState


class BatchLauncher:
    """Owns the numbering of batches, and keeps each worker's table of them. It runs on the scheduler's thread."""

    def __init__(self, engine: Engine, journal: Journal) -> None:
        self._engine, self._journal = engine, journal
        self._numbers = itertools.count()

    def start_next(self, worker: WorkerState, queues: ReadyQueues, queue: TaskQueue, cores: int) -> RunningBatch | None:
        """Start a batch of a queue's calls on a worker that has room. `cores` is how many could serve the queue."""
        connected, task = worker.connected, queue.route.task
        slots = cores // task.cores
        timeouts = placement.timeouts(queue, slots)
        locality.put_nearest_first(queue, worker)
        chunks = queues.take(
            queue, min(placement.batch_size(queue, slots), connected.tasks_left or LARGEST_BATCH, LARGEST_BATCH)
        )
        if not chunks:
            return None
        batch = self.launch(worker, chunks, task, worker.capacity.reserve(worker.share_for(task)), timeouts)
        batch.queue = queue
        queue.running[batch.number] = batch.started
        if connected.tasks_left is not None:
            connected.tasks_left -= batch.calls
        return batch

    def launch(
        self,
        worker: WorkerState,
        chunks: list[TaskChunk],
        task: Resources,
        share: Share,
        timeouts: Timeouts,
        rank: Rank | None = None,
        attempt_id: str | None = None,
    ) -> RunningBatch:
        """`share` is reserved already. The chunks have one snapshot."""
        first, number, now = chunks[0], next(self._numbers), time.monotonic()
        batch = RunningBatch(number, number, worker, share, now, first.label, chunks=deque(chunks))
        batch.calls = sum(len(chunk.rows) for chunk in chunks)
        batch.rank = rank.rank if rank else None
        if rank is None:  # the ranks of a gang share theirs
            for chunk in chunks:
                chunk.job_id, chunk.outputs = worker.connected.job.id, None
        batch.attempt_id = attempt_id or new_attempt_id()
        batch.on_new_job = worker.connected.is_new(now)
        worker.connected.has_run_nothing = False
        worker.batches[batch.id] = batch
        message = _message_for(batch, task, timeouts, rank)
        start = _start_of(batch, task, [chunk.info for chunk in chunks], first.attempt)
        if first.info.kind and len(targets := {chunk.info.group for chunk in chunks}) > 1:
            message.targets = list(targets)
            batch.parts = BatchParts(start, chunks, self._numbers)
            start = batch.parts.start()
        batch.engine_key = self._engine.run_batch(worker.address, first.info.group, batch.id, encode(message))
        self._journal.write(start)
        return batch

    def adopt(self, worker: WorkerState, orphan: Orphan) -> RunningBatch:
        """Enter a call that an earlier driver left running."""
        share = worker.capacity.reserve(orphan.share)
        label = orphan.info.label or orphan.info.group
        batch = RunningBatch(next(self._numbers), orphan.batch, worker, share, time.monotonic(), label)
        batch.calls, batch.orphan = 1, orphan
        worker.batches[batch.id] = batch
        self._journal.write(_start_of(batch, Resources(cores=share.cores), [orphan.info], attempt=1))
        return batch

    def record_report(self, batch: RunningBatch, report: Report, values: list[Any]) -> None:
        """Call it before the outcomes are taken off the batch."""
        written = outcomes.outputs_of(batch, report) if report.outputs else None
        if batch.parts and batch.queue:
            failed, outputs = list(map(outcomes.is_failure, values)), written.outputs if written else []
            self._journal.write_all(batch.parts.advance(report, failed, outputs, batch.queue.timing.mean or 0.0))
        elif written:
            self._journal.write(written)

    def end(self, batch: RunningBatch, report: Report) -> None:
        del batch.worker.batches[batch.id]
        self._engine.release(batch.engine_key)
        if batch.queue:
            del batch.queue.running[batch.number]
        if batch.rank is None:
            batch.worker.release(batch.share, time.monotonic())
        self._journal.write(
            batch.parts.end(report)
            if batch.parts
            else BatchEnded(
                batch=batch.number,
                done=batch.done,
                failed=batch.failed,
                seconds=report.seconds,
                cpu_seconds=report.cpu_seconds,
                peak_memory=report.peak_memory,
            )
        )


def _start_of(batch: RunningBatch, task: Resources, infos: list[CallInfo], attempt: int) -> BatchStarted:
    is_single = batch.calls == 1
    return BatchStarted(
        batch=batch.number,
        group=infos[0].group,
        calls=batch.calls,
        pool=batch.worker.shape.pool,
        job=batch.worker.connected.job.token,
        size=Size.of(task),
        label=infos[0].label if is_single else None,
        labels=[] if is_single else [info.label for info in infos if info.label],
        attempt=attempt,
        rank=batch.rank,
    )


def _message_for(batch: RunningBatch, task: Resources, timeouts: Timeouts, rank: Rank | None) -> Batch:
    spans, blobs, inputs = [], set(), {}
    for chunk in batch.chunks:
        function = chunk.function
        assert function is not None
        blobs.add(function.blob)
        if chunk.blobs:
            blobs.update(chunk.blobs)
            inputs.update(inputs_of(chunk))
        info, key = chunk.info, function.blob.key
        stops = info.stops and not chunk.has_retry_left
        rows: Any = chunk.rows
        if isinstance(rows, range):
            rows = Numbers(rows.start, rows.stop, rows.step)
        spans.append(Span(chunk.serial, chunk.first, key, function.reusable, rows, info, chunk.attempt, stops))
        snapshot = function.snapshot
    blobs.add(snapshot.blob)
    if task.initializer:
        blobs.update(task.initializer.blobs)
    return Batch(
        batch.id,
        batch.calls,
        encode(spans),
        inline={blob.key: bytes(blob.data) for blob in blobs if blob.is_inline},
        blobs=[blob.key for blob in blobs if not blob.is_inline],
        snapshot=snapshot.blob.key,
        epoch=snapshot.epoch,
        share=batch.share,
        pool=_pool_name(batch.worker, task),
        check_in=timeouts,
        timeout=task.timeout,
        fresh=task.needs_new_process,
        echo=bool(rank) if task.echo is None else task.echo,
        rank=rank,
        notice=task.notice,
        memory_is_guess=task.memory_is_guess,
        duration_is_guess=task.duration_is_learnt,
        software=task.software,
        attempt_id=batch.attempt_id,
        inputs=[record.send_to(batch.worker, name) for name, record in inputs.items()],
        asked_memory=task.memory,
    )


def _pool_name(worker: WorkerState, task: Resources) -> str:
    """Where one job stands for every pool, a task is told that it is in the pool that it asked for."""
    if worker.connected.fleet.provider.sole_pool and task.pool and worker.shape.pool not in task.pool:
        return task.pool[0]
    return worker.shape.pool
