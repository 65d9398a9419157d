"""Gives ready calls to workers that have room, in batches, and keeps account of the room."""

import asyncio
import itertools
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from teamster.journal.events import BatchEnded, BatchStarted, Notice, Size
from teamster.journal.log import Journal
from teamster.model.errors import NoPoolFits
from teamster.model.resources import Resources
from teamster.protocol.messages import (
    Abort,
    Batch,
    CallInfo,
    Death,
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
from teamster.scheduler.blobs import LARGEST_INLINE
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.orphans import Orphans
from teamster.scheduler.queue import ReadyQueues, TaskQueue
from teamster.scheduler.routes import Routes
from teamster.scheduler.workers import RunningBatch, WorkerState

if TYPE_CHECKING:
    from teamster.engine.engine import Engine


class Dispatcher:
    def __init__(self, routes: Routes, journal: Journal, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self.routes, self.journal, self.spawn = routes, journal, spawn
        self.ready = ReadyQueues()
        self.workers: dict[str, WorkerState] = {}
        self.engine: Engine
        self.on_demand: Callable[[], None]
        """Called when there may be call for other jobs."""
        self.on_line: Callable[[TaskQueue], BaseException | None]
        """Called for each new line. Returns why none of its pools can run it, if that is so."""
        self.on_death: Callable[[RunningBatch, Death | None, Report | None], None]
        self.on_gang: Callable[[TaskQueue, WorkerState], None]
        self.paused = True
        """Until the jobs of an earlier run have told what they are still running."""
        self._open: defaultdict[str, dict[WorkerState, None]] = defaultdict(dict)
        """By pool: the workers with a free core, the last to have had a batch at the end."""
        self._cores: defaultdict[str, int] = defaultdict(int)
        self._holders: dict[TaskQueue, int] = {}
        self._freed: dict[WorkerState, None] = {}
        self._due = False
        self._numbers = itertools.count()
        self._warned: set[str] = set()
        self._orphans = Orphans(journal, lambda run: self.engine.tell(run.worker.address, Abort(run.id, 0)))

    # Calls

    def submit(self, work: TaskChunk, front: bool = False) -> None:
        if work.info.key and self._orphans.claim(work):
            return
        line = self.ready.find(work) or self._new_line(work)
        if line:
            if not line.waiting:
                self.on_demand()
            self.ready.push(line, work, front)
            self.dispatch_soon()

    def _new_line(self, work: TaskChunk) -> TaskQueue | None:
        try:
            route = self.routes.route(work.task, work.label)
        except NoPoolFits as error:
            work.sink._fail(work, error)
            return None
        if route.warning and work.info.group not in self._warned:
            self._warned.add(work.info.group)
            self.journal.write(Notice(text=route.warning, level="warning"))
        line = self.ready.line_for(work, route)
        if refusal := self.on_line(line):
            self.ready.forget_if_done(line)
            work.sink._fail(work, refusal)
            return None
        return line

    def again(self, works: list[TaskChunk]) -> None:
        """Put calls back at the front of the queue, in their order."""
        for work in reversed(works):
            if work.sink._postpone(work):
                self.submit(work, front=True)

    def recall(self, sink: ResultHandler, works: list[TaskChunk], running: bool) -> None:
        """Drop these waiting calls, or all of the sink's if none is named. With `running`, kill them too."""
        for work in works:
            self.ready.remove(work)
        for line in [] if works else list(self.ready.lines.values()):
            self.ready.remove_all(line, sink)
        for worker in self.workers.values() if running else ():
            for run in worker.batches.values():
                position = run.done + run.failed
                for work in run.works:
                    if work.sink is sink:
                        self.engine.tell(worker.address, Abort(run.id, position))
                    position += len(work.rows)
        self._release_holders()
        self.on_demand()

    def is_running(self, sink: ResultHandler) -> bool:
        runs = (run for worker in self.workers.values() for run in worker.batches.values())
        return any(work.sink is sink for run in runs for work in run.works)

    # Workers

    def add_worker(self, worker: WorkerState, orphans: list[Orphan]) -> None:
        self.workers[worker.address] = worker
        self._cores[worker.shape.pool] += worker.shape.worker_cores
        for orphan in orphans:
            run = RunningBatch(
                next(self._numbers), worker, orphan.share, time.monotonic(), id=orphan.batch, orphan=orphan
            )
            run.label, run.calls = orphan.info.label or orphan.info.group, 1
            worker.take(orphan.share)
            worker.batches[run.id] = self._orphans.running[orphan.info.key or ""] = run
            self._journal_start(run, Resources(cores=orphan.share.cores), [orphan.info], 1)
        self.has_room(worker)

    def remove_worker(self, worker: WorkerState) -> None:
        del self.workers[worker.address]
        self._cores[worker.shape.pool] -= worker.shape.worker_cores
        self._open[worker.shape.pool].pop(worker, None)
        self._freed.pop(worker, None)
        self._hold(worker, None)
        for run in list(worker.batches.values()):
            self.lose(run, None)

    def lose(self, run: RunningBatch, death: Death | None) -> None:
        """A batch will send no last report."""
        self._end(run, Report(run.id, 0, b"", 0, final=True, seconds=time.monotonic() - run.started))
        self.on_death(run, death, None)

    def has_room(self, worker: WorkerState) -> None:
        if worker.address in self.workers:
            self._freed[worker] = None
            self.dispatch_soon()

    # Placing

    def dispatch_soon(self) -> None:
        if not self._due and not self.paused:
            self._due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due = False
        now = time.monotonic()
        freed, self._freed = self._freed, {}
        stirred, self.ready.stirred = self.ready.stirred, set()
        for worker in freed:
            self._open[worker.shape.pool].pop(worker, None)
            self._open[worker.shape.pool][worker] = None
            self._fill(worker, now)
        for pool in stirred:
            # The last used go first, so that the others can idle out. A full one leaves the dict, so it is not copied.
            candidates, visited = self._open[pool], []
            while candidates and self.ready.has_work_for(pool):
                worker = next(reversed(candidates))
                self._fill(worker, now)
                if worker in candidates:
                    del candidates[worker]
                    visited.append(worker)
            candidates.update(dict.fromkeys(reversed(visited)))

    def _fill(self, worker: WorkerState, now: float) -> None:
        held_for = None
        while worker.cores > 0 and worker.crew.takes_tasks:
            line, held_for = placement.choose(worker, self.ready.in_order_for(worker.shape), self._holders, now)
            if line is None:
                break
            if line.route.task.ranks:
                self.on_gang(line, worker)
            else:
                self._start_next(worker, line)
            self.ready.forget_if_done(line)
        else:
            self._open[worker.shape.pool].pop(worker, None)
        self._hold(worker, held_for)

    def _hold(self, worker: WorkerState, line: TaskQueue | None) -> None:
        if before := worker.held_for:
            self._holders[before] -= 1
            if not self._holders[before]:
                del self._holders[before]
        if line:
            self._holders[line] = self._holders.get(line, 0) + 1
        worker.held_for = line

    def _release_holders(self) -> None:
        """Let workers go on that were making room for calls that no longer wait."""
        if any(not line.waiting for line in self._holders):
            for worker in self.workers.values():
                if worker.held_for and not worker.held_for.waiting:
                    self._hold(worker, None)
                    self.has_room(worker)

    def _start_next(self, worker: WorkerState, line: TaskQueue) -> None:
        crew, task = worker.crew, line.route.task
        lanes = sum(self._cores[shape.pool] for shape in line.route.shapes) // task.cores
        patience = placement.patience(line, lanes)
        works = self.ready.take(line, min(placement.batch_size(line, lanes), crew.tasks_left or sys.maxsize))
        self._release_holders()
        if works:
            share = worker.share_for(task)
            worker.take(share)
            run = self.launch(worker, works, task, share, patience)
            run.line, line.running[run.number] = line, run.started
            if crew.tasks_left is not None:
                crew.tasks_left -= run.calls
                self.on_demand()

    def launch(
        self,
        worker: WorkerState,
        works: list[TaskChunk],
        task: Resources,
        share: Share,
        patience: Timeouts,
        rank: Rank | None = None,
        attempt_id: str | None = None,
    ) -> RunningBatch:
        first, now = works[0], time.monotonic()
        run = RunningBatch(next(self._numbers), worker, share, now, works=deque(works), label=first.label)
        run.id, run.calls = run.number, sum(len(work.rows) for work in works)
        run.on_new_job, worker.crew.untouched = worker.crew.is_new(now), False
        run.attempt_id = attempt_id or new_attempt_id()
        snapshot = first.code.snapshot
        blobs = {snapshot.blob}
        spans = []
        for work in works:
            code = work.code
            blobs.add(code.blob)
            blobs.update(work.blobs)
            spans.append(
                Span(work.serial, work.first, code.blob.key, code.reusable, work.rows, work.info, work.attempt)
            )
        batch = Batch(
            run.id,
            run.calls,
            Raw(encode(spans)),
            inline={blob.key: blob.data for blob in blobs if len(blob.data) <= LARGEST_INLINE},
            blobs=[blob.key for blob in blobs if len(blob.data) > LARGEST_INLINE],
            snapshot=snapshot.blob.key,
            epoch=snapshot.epoch,
            share=share,
            pool=self._pool_name(worker, task),
            patience=patience,
            timeout=task.timeout,
            fresh=task.needs_new_process,
            echo=bool(rank) if task.echo is None else task.echo,
            rank=rank,
            attempt_id=run.attempt_id,
        )
        worker.batches[run.id] = run
        run.dask_key = self.engine.run_batch(worker.address, first.info.group, run.id, encode(batch))
        self._journal_start(run, task, [work.info for work in works], first.attempt, rank.rank if rank else None)
        return run

    @staticmethod
    def _pool_name(worker: WorkerState, task: Resources) -> str:
        stands_for_all = worker.crew.fleet.backend.one_job and worker.shape.pool not in task.pool
        return task.pool[0] if task.pool and stands_for_all else worker.shape.pool

    def _journal_start(
        self, run: RunningBatch, task: Resources, infos: list[CallInfo], attempt: int, rank: int | None = None
    ) -> None:
        labels = [info.label for info in infos if info.label]
        size = Size(task.cores, task.memory, task.gpus.number, task.duration)
        job, pool = run.worker.crew.job.token, run.worker.shape.pool
        self.journal.write(
            BatchStarted(
                batch=run.number,
                group=infos[0].group,
                calls=run.calls,
                pool=pool,
                job=job,
                size=size,
                label=infos[0].label if run.calls == 1 else None,
                labels=labels if run.calls > 1 else [],
                attempt=attempt,
                rank=rank,
            )
        )

    # Outcomes

    def take_report(self, run: RunningBatch, report: Report, large: bytes | None) -> None:
        if report.outputs:
            self.journal.write(outcomes.outputs_of(run, report))
        values, plain = outcomes.values_in(report, large)
        if run.orphan and not run.works:
            if report.final:
                self._orphans.keep_result(run, report, values if plain else [])
                self._end(run, report)
            return
        retries = outcomes.settle(run, values, plain)
        unstarted = outcomes.take_back(run, run.calls - report.kept) if report.kept < run.calls else []
        if report.final:
            self._end(run, report)
        self.again(retries + unstarted)
        if report.death:
            self.on_death(run, report.death, report)

    def _end(self, run: RunningBatch, report: Report) -> None:
        worker, finished = run.worker, run.done + run.failed
        del worker.batches[run.id]
        self.engine.release(run.dask_key)
        if run.orphan:
            self._orphans.running.pop(run.orphan.info.key or "", None)
        if not run.formation:
            worker.give_back(run.share, time.monotonic())
            self.has_room(worker)
        if line := run.line:
            del line.running[run.number]
            timing = line.timing
            if run.done and report.time and not report.death:
                if timing.mean is None:
                    self.on_demand()
                timing.add(finished, report.seconds)
                timing.batch_limit = 2 * finished if report.crowded else timing.batch_limit and 2 * timing.batch_limit
            self.ready.forget_if_done(line)
        self.journal.write(
            BatchEnded(
                batch=run.number,
                done=run.done,
                failed=run.failed,
                seconds=report.seconds,
                cpu_seconds=report.cpu_seconds,
                peak_memory=report.peak_memory,
            )
        )
        if not worker.crew.takes_tasks:
            self.on_demand()
