"""Gives each gang its ranks, runs it to its end, and frees its job."""

import time
from typing import Literal, NamedTuple

from teamster.fleet.fleets import Fleets
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.protocol.messages import Death, RanksReserved, Report, Share
from teamster.scheduler.batches import BatchLauncher
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.failures import FailureHandler
from teamster.scheduler.gangs.calls import GangCallQueue
from teamster.scheduler.gangs.reservation import GangReservation
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.placement import RankGroup
from teamster.scheduler.registry import WorkerRegistry
from teamster.scheduler.retries import Diagnosis
from teamster.scheduler.workers import RunningBatch, WorkerState


class RankDied(NamedTuple):
    label: str
    diagnosis: Diagnosis


GangEnd = Literal["succeeded", "finished", "queue again"] | RankDied


class GangManager:
    """Owns the gangs that hold ranks, and those that users have open. It runs on the scheduler's thread."""

    def __init__(
        self,
        engine: Engine,
        launcher: BatchLauncher,
        failures: FailureHandler,
        fleets: Fleets,
        registry: WorkerRegistry,
    ) -> None:
        self._engine, self._launcher, self._failures = engine, launcher, failures
        self._fleets, self._registry = fleets, registry
        self._open: dict[TaskChunk, GangCallQueue] = {}
        """The gangs that users hold or wait for, by their request."""
        self._reservations: dict[GangReservation, GangCallQueue | None] = {}

    def open(self, gang: GangCallQueue) -> None:
        self._open[gang.request] = gang

    def reserve(self, chunk: TaskChunk, task: Resources, groups: list[RankGroup]) -> GangReservation:
        """Take the room for all of a gang's ranks in one step, so that no two gangs can each hold half."""
        gang, connected = self._open.get(chunk), groups[0].worker.connected
        if gang and not connected.job.shape.dedicated:
            # The user may wait for other tasks while holding it, and there is no other job for those.
            groups = [RankGroup(worker, ranks, Share(0, 0, share.gpus, share.tags)) for worker, ranks, share in groups]
        if connected.tasks_left:
            connected.tasks_left -= 1
        connected.fleet.assembled(connected.job.shape)
        reservation = GangReservation(self._engine, self._launcher, self._failures, task, groups)
        self._reservations[reservation] = gang
        return reservation

    async def run(self, reservation: GangReservation, chunk: TaskChunk) -> GangEnd:
        """Run one call on all ranks or, for a gang that a user holds, its calls until it is closed."""
        await reservation.renew()
        if reservation.is_lost:
            return "queue again"
        if not chunk.handler.begin(chunk):
            return "finished"
        if gang := self._reservations[reservation]:
            await gang.serve(reservation)
            return "finished"
        return await _run_one_call(reservation, chunk)

    def release(self, reservation: GangReservation) -> None:
        reservation.release()
        gang = self._reservations.pop(reservation)
        if gang and gang.reservation:
            gang.has_ended.set()

    # Closing a gang that a user holds

    async def close(self, gang: GangCallQueue) -> None:
        """End its calls, and free its ranks or dismiss its job."""
        gang.close()
        self._open.pop(gang.request, None)
        reservation = next((each for each, holder in self._reservations.items() if holder is gang), None)
        if reservation and reservation.connected.job.shape.dedicated:
            self._registry.dismiss(reservation.connected)
        elif gang.reservation:
            await gang.has_ended.wait()

    async def free_jobs(self, gang: GangCallQueue, still_waiting: dict[Shape, int]) -> None:
        """Dismiss the jobs that were asked for on behalf of a closed gang, and wait until they have gone.

        `still_waiting` has its dedicated shapes, each with the number of other gangs that wait for such a job.
        """
        for shape, gangs in still_waiting.items():
            self._dismiss_surplus(shape, gangs)
        for shape in still_waiting:
            fleet = self._fleets.of(shape.pool)
            going = [job for job in fleet.jobs.values() if job.shape == shape and job.state == "ending"]
            if gang.reservation and gang.reservation.connected.job.shape == shape:
                going.append(gang.reservation.connected.job)  # if it has lost a node, it is only draining as yet
            await fleet.wait_until_gone(going)

    def _dismiss_surplus(self, shape: Shape, wanted: int) -> None:
        """Gangs of one size share their jobs' places in the queue. Those that still wait keep the furthest."""
        fleet, connected = self._fleets.of(shape.pool), self._registry.jobs
        jobs = [job for job in fleet.jobs.values() if job.shape == shape and job.state not in ("draining", "ending")]
        unused = [job for job in jobs if job not in connected or connected[job].tasks_left]
        unused.sort(key=lambda job: job.started is None)
        for job in unused[wanted:]:
            if job in connected:
                self._registry.dismiss(connected[job])
            else:
                fleet.dismiss(job)

    # Events

    def ranks_reserved(self, worker: WorkerState, answer: RanksReserved) -> None:
        for reservation in self._reservations:
            reservation.ranks_reserved(worker, answer)

    def rank_died(self, batch: RunningBatch, death: Death | None, report: Report | None) -> None:
        for reservation in self._reservations:
            if any(call.batches.get(batch.rank or 0) is batch for call in reservation.calls):
                reservation.rank_died(batch, death, report)

    def wake(self, worker: WorkerState) -> None:
        """Something has happened to this worker, or to a rank on it."""
        for reservation in self._reservations:
            if reservation.connected is worker.connected:
                reservation.wake()

    def abort(self, handler: ResultHandler) -> None:
        for reservation, gang in self._reservations.items():
            (gang or reservation).abort(handler)


def _has_lost_a_node(reservation: GangReservation) -> bool:
    """This ends a call even if that node's ranks have returned, since rank 0 may have started an MPI program there."""
    present = reservation.connected.workers
    return any(worker.reachability.silent and worker not in present for worker in reservation.workers)


def _has_a_worker_out_of_reach(reservation: GangReservation) -> bool:
    """Such a program may still be running on its node, so no other attempt may start yet."""
    present = reservation.connected.workers
    return any(not worker.reachability.is_normal and worker in present for worker in reservation.workers)


async def _run_one_call(reservation: GangReservation, chunk: TaskChunk) -> GangEnd:
    while True:
        began = time.monotonic()
        call = reservation.start(chunk, range(len(reservation.ranks)))
        await reservation.wait_while(
            lambda: reservation.is_running and not reservation.has_failed and not _has_lost_a_node(reservation)
        )
        await reservation.stop()
        if call.succeeded:
            chunk.handler.deliver(chunk, [call.result(by_rank=True)])
            return "succeeded"
        if reservation.aborted:
            return "finished"
        await reservation.wait_while(lambda: _has_a_worker_out_of_reach(reservation))
        if reservation.losses or reservation.is_lost or not call.error:
            return RankDied(*await reservation.diagnose(chunk))
        if not chunk.has_retry_left:
            chunk.handler.fail(chunk, call.error)
            return "finished"
        chunk.use_retry()
        await reservation.renew()
        # A large job may have waited for days, so a retry stays in it if there is time.
        now = time.monotonic()
        time_needed = (chunk.resources.duration or 2 * (now - began)) + (chunk.resources.notice or 0)
        if reservation.is_lost or reservation.connected.time_left(now) < time_needed:
            return "queue again"
        if not chunk.handler.begin(chunk):
            return "finished"
