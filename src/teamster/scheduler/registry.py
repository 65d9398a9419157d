"""Which workers are connected, which job each belongs to, and which jobs are leaving."""

import time
from collections import Counter

from teamster.fleet.fleets import Fleets
from teamster.fleet.jobs import Job
from teamster.model.shape import Shape
from teamster.protocol.messages import Hello, JobTimeLeft, Leave
from teamster.scheduler.chunks import ResultHandler
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.workers import ConnectedJob, Departure, RunningBatch, WorkerState

CLOCK_TOLERANCE = 5.0


class WorkerRegistry:
    """Owns the connected jobs and workers, and tells the fleets when they come and go. On the scheduler's thread."""

    def __init__(self, fleets: Fleets, engine: Engine) -> None:
        self._fleets, self._engine = fleets, engine
        self.jobs: dict[Job, ConnectedJob] = {}
        self.workers: dict[str, WorkerState] = {}
        """By address."""
        self._cores: Counter[str] = Counter()

    def cores_for(self, shapes: tuple[Shape, ...]) -> int:
        """How many cores are connected in the pools of these shapes."""
        return sum(self._cores[shape.pool] for shape in shapes)

    def running_calls_of(self, handler: ResultHandler) -> list[tuple[RunningBatch, int]]:
        """For each of a handler's chunks that a worker holds, its batch and its position in that."""
        found = []
        for worker in self.workers.values():
            for batch in worker.batches.values():
                position = batch.done + batch.failed
                for chunk in batch.chunks:
                    if chunk.handler is handler:
                        found.append((batch, position))
                    position += len(chunk.rows)
        return found

    def add(self, address: str, hello: Hello) -> WorkerState | None:
        """None if its job is unknown or on its way out. The worker is then told to leave."""
        job = self._fleets.find(hello.job)
        if job is None or not self._fleets.of(job.shape.pool).connected(job, hello.job_id):
            self._engine.tell(address, Leave())
            return None
        now = time.monotonic()
        if job not in self.jobs:
            self.jobs[job] = self._connect(job, hello, now)
        connected = self.jobs[job]
        worker = WorkerState(address, connected, hello.node, hello.memory, hello.knows_gpus, hello.grant)
        self.workers[address] = worker
        connected.workers.append(worker)
        self._cores[job.shape.pool] += worker.granted.worker_cores
        if connected.ends_at is not None and hello.time_left is None:
            self._engine.tell(address, JobTimeLeft(connected.ends_at - now))
        return worker

    def _connect(self, job: Job, hello: Hello, now: float) -> ConnectedJob:
        fleet = self._fleets.of(job.shape.pool)
        max_tasks = 1 if job.shape.dedicated else fleet.pools[job.shape.pool].max_tasks
        ends_at = None if hello.time_left is None else now + hello.time_left
        connected = ConnectedJob(job, fleet, now, max_tasks, ends_at)
        if job.spared_until:  # it was adopted from an earlier run
            connected.has_run_nothing = False
            if job.shape.dedicated and hello.orphans:
                connected.tasks_left = 0
        return connected

    def remove(self, worker: WorkerState) -> None:
        """The worker is lost, and none of its tasks runs any more."""
        connected = worker.connected
        del self.workers[worker.address]
        self._cores[worker.shape.pool] -= worker.granted.worker_cores
        connected.workers.remove(worker)
        connected.workers_lost += 1
        connected.batches_lost += len(worker.batches)
        if not connected.workers:
            del self.jobs[connected.job]
        plain, is_unexplained = self._engine.plain, not (connected.departure or worker.reachability.silent)
        # A lost batch gets a diagnosis of its own. For plain tasks, Dask's `KilledWorker` names no cause.
        if is_unexplained and not worker.batches and plain and plain.is_in_use:
            connected.fleet.explain_death(connected.job)
        connected.fleet.worker_lost(
            connected.job, worker.node, was_last=not connected.workers, silent=worker.reachability.silent
        )

    def jobs_changed(self, jobs: list[Job]) -> None:
        """Tell the engine of the workers whose jobs the batch system has ended."""
        for job in jobs:
            has_ended = job.state == "ended" or (job.state == "ending" and job.cause)
            if has_ended and job in self.jobs:
                for worker in self.jobs[job].workers:
                    self._engine.job_ended(worker.address, node_has_failed=job.cause == "node")

    def mark_leaving(self, connected: ConnectedJob, why: Departure) -> None:
        """From now on the job takes no tasks, and its loss is expected. The first reason stands."""
        connected.departure = connected.departure or why
        for worker in connected.workers:
            self._engine.expect_to_leave(worker.address)

    def dismiss(self, connected: ConnectedJob) -> None:
        """Tell a job's workers to leave. The fleet cancels the job if they do not."""
        self.mark_leaving(connected, "dismissed")
        for worker in connected.workers:
            self._engine.tell(worker.address, Leave())
        connected.fleet.dismiss(connected.job)

    async def retire(self, connected: ConnectedJob, held: int | None) -> bool:
        """Dismiss a drained job once its plain Dask results are safe. False if it must stay for them.

        `held` is the number of jobs at which `scale` holds its pool, if it does.
        """
        addresses = [worker.address for worker in connected.workers]
        plain, is_urgent = self._engine.plain, connected.job.spent or held is not None
        may_go = plain is None or await plain.retire(addresses, is_urgent, abandon=held == 0)
        connected.is_retiring = False
        if may_go:
            self.dismiss(connected)
        else:
            connected.fleet.undrain(connected.job)
            for worker in connected.workers:
                worker.last_active = time.monotonic()
        return may_go

    def follow_walltimes(self, now: float) -> None:
        """The batch system knows best when a job ends: it applies its default, rounds up, and may extend a job."""
        for job, connected in self.jobs.items():
            if job.ends_at is None:
                continue
            if connected.ends_at is None or abs(job.ends_at - connected.ends_at) > CLOCK_TOLERANCE:
                connected.ends_at = job.ends_at
                for worker in connected.workers:
                    self._engine.tell(worker.address, JobTimeLeft(job.ends_at - now))
