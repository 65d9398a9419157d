"""Gangs inside the driver: giving each its places, seeing it through, and freeing its job."""

import asyncio
import time
from collections import Counter
from weakref import WeakSet

from teamster.fleet import timing
from teamster.model.errors import NoPoolFits
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.protocol.messages import RanksReserved, Share
from teamster.scheduler import placement
from teamster.scheduler.autoscaler import Autoscaler
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.dispatch import Dispatcher
from teamster.scheduler.failures import FailureHandler
from teamster.scheduler.gangs.calls import GangCallQueue
from teamster.scheduler.gangs.reservation import GangReservation
from teamster.scheduler.queue import TaskQueue
from teamster.scheduler.workers import ConnectedJob, WorkerState


class GangManager:
    def __init__(self, dispatcher: Dispatcher, coroner: FailureHandler, staffing: Autoscaler) -> None:
        self._dispatcher, self._coroner, self._staffing = dispatcher, coroner, staffing
        self._formations: dict[GangReservation, GangCallQueue | None] = {}
        self._broken: WeakSet[ConnectedJob] = WeakSet()
        self._failed_assemblies: Counter[Shape] = Counter()

    def form(self, line: TaskQueue, worker: WorkerState) -> None:
        """Take all of a gang's places in one step, so that no two gangs can each hold half."""
        crew, places = worker.crew, placement.gang_shares(worker, line)
        for member in crew.workers:  # they may have been making room for it
            self._dispatcher.has_room(member)
        works = self._dispatcher.ready.take(line, 1)
        if not works or not places:
            return
        turns = row if isinstance(row := works[0].rows[0], GangCallQueue) else None
        if turns and not worker.shape.dedicated:
            # The user may wait for other tasks while holding it, and there is no other job for those.
            places = [(member, count, Share(0, 0, share.gpus, share.tags)) for member, count, share in places]
        if crew.tasks_left:
            crew.tasks_left -= 1
        del self._failed_assemblies[worker.shape]
        formation = GangReservation(self._dispatcher, self._coroner, line.route.task, places)
        self._formations[formation] = turns
        self._dispatcher.spawn(self._lead(formation, works[0], turns))

    async def _lead(self, formation: GangReservation, work: TaskChunk, turns: GangCallQueue | None) -> None:
        await formation.renew()
        if formation.is_lost:
            self._dispatcher.again([work])
        elif work.sink._begin(work):
            await (turns.serve(formation, work) if turns else self._run_once(formation, work))
        formation.release()
        del self._formations[formation]
        if turns and turns.formation:
            turns.has_ended.set()

    async def _run_once(self, formation: GangReservation, work: TaskChunk) -> None:
        while True:
            began, call = time.monotonic(), formation.start(work, range(len(formation.seats)))
            while call.is_running and not formation.has_failed:
                await formation.change()
            await formation.stop()
            if call.succeeded:
                return work.sink._deliver(work, [call.result(by_rank=True)])
            if formation.aborted:
                return None
            if formation.losses or formation.is_lost or not call.error:
                rank, autopsy = await formation.examine(work)
                return await self._coroner.apply_remedy(work, f"rank {rank} of {work.label}", autopsy)
            if work.failures >= work.task.retries:
                return work.sink._fail(work, call.error)
            work.failures, work.attempt = work.failures + 1, work.attempt + 1
            await formation.renew()
            # A large job may have waited for days, so a retry stays in it if there is time.
            now = time.monotonic()
            if formation.is_lost or formation.crew.time_left(now) < (work.task.duration or 2 * (now - began)):
                return self._dispatcher.again([work])
            if not work.sink._begin(work):
                return None

    async def close(self, turns: GangCallQueue, task: Resources) -> None:
        """Free what a held gang has or has asked for, and wait until that is done."""
        turns.close()
        formation = next((each for each, its_turns in self._formations.items() if its_turns is turns), None)
        if formation and formation.crew.job.shape.dedicated:
            self._staffing.dismiss(formation.crew)
        elif turns.formation:
            await turns.has_ended.wait()
        try:
            shapes = [shape for shape in self._dispatcher.routes.route(task, "").shapes if shape.dedicated]
        except NoPoolFits:
            return
        self._staffing.review()
        for shape in shapes:
            self._dismiss_surplus(shape)
        fleet, deadline = self._staffing.fleets[0], time.monotonic() + timing.CLOSE_PATIENCE
        going = [job for job in fleet.ledger.jobs.values() if job.shape in shapes and job.state == "ending"]
        if (
            turns.formation and turns.formation.crew.job.shape.dedicated
        ):  # a job that has lost a node is only draining as yet
            going.append(turns.formation.crew.job)
        while any(job.state != "ended" for job in going) and not fleet.silence and time.monotonic() < deadline:
            fleet.hurry()
            await asyncio.sleep(0.05)

    def _dismiss_surplus(self, shape: Shape) -> None:
        """Gangs of one size share their place in the queue: those that still wait keep the jobs that are furthest."""
        ledger, crews = self._staffing.fleet_of(shape.pool).ledger, self._staffing.crews
        jobs = [job for job in ledger.jobs.values() if job.shape == shape and job.state not in ("draining", "ending")]
        unused = sorted(
            (job for job in jobs if job not in crews or crews[job].tasks_left), key=lambda job: job.started is None
        )
        for job in unused[sum(load.waiting for _, load in self._staffing.loads.get(shape, ())) :]:
            if job in crews:
                self._staffing.dismiss(crews[job])
            else:
                ledger.dismiss(job, time.monotonic())

    def answered(self, worker: WorkerState, present: RanksReserved) -> None:
        for formation in self._formations:
            formation.answered(worker, present)

    def abort(self, sink: ResultHandler) -> None:
        for formation, turns in self._formations.items():
            (turns or formation).abort(sink)

    def worker_lost(self, worker: WorkerState) -> None:
        crew = worker.crew
        for formation in self._formations:
            if formation.crew is crew:
                formation.review()
        if crew not in self._broken:
            self._broken.add(crew)
            was_assembling = len(crew.workers) + 1 < worker.shape.workers
            if was_assembling and (crew.leaving_by_signal or not crew.leaving):
                self._count_failed_assembly(crew)

    def _count_failed_assembly(self, crew: ConnectedJob) -> None:
        """The fleet takes a job with one connected worker for a success, and would replace it for ever."""
        job, shape, ledger = crew.job, crew.job.shape, crew.fleet.ledger
        last = f"job {job.id}, with {len(crew.workers) + 1} of {shape.workers}"

        async def give_up() -> None:
            why = "several jobs in a row ended before all their workers connected"
            ledger.stop(shape, f"{why}. The last: {last}; {await crew.fleet.ending_of(job)}", time.monotonic())

        if any(load.task.ranks for _, load in self._staffing.loads.get(shape, ())):
            self._failed_assemblies[shape] += 1
            if self._failed_assemblies[shape] >= timing.START_FAILURES:
                del self._failed_assemblies[shape]
                ledger.health[shape].not_before = time.monotonic() + timing.DOUBT  # none while the log is read
                self._dispatcher.spawn(give_up())
