"""Gangs inside the driver: ranks that hold their places together, and stand or fall together."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from teamster.model.errors import TaskDied, TeamsterError
from teamster.model.resources import Resources
from teamster.tasks import placement
from teamster.tasks.crews import Running, Worker
from teamster.tasks.deaths import Coroner
from teamster.tasks.dispatcher import Dispatcher
from teamster.tasks.ready import Line
from teamster.tasks.remedies import Autopsy, Remedy, describe
from teamster.tasks.work import HOLD, Sink, Work
from teamster.worker.messages import Abort, Death, Disband, FindPort, FreePort, Rank, Report, Share


@dataclass
class _Fault:
    rank: int
    error: BaseException | None = None
    death: tuple[Running, Death | None, Report | None] | None = None


@dataclass(eq=False)
class _Call:
    """One function on some ranks."""

    work: Work
    ranks: list[int]
    outcome: asyncio.Future[list[Any] | _Fault]
    results: dict[int, Any] = field(default_factory=dict)
    faults: list[_Fault] = field(default_factory=list)
    running: dict[int, Running] = field(default_factory=dict)
    stopping: bool = False


class _RankSink:
    def __init__(self, formation: "Formation", call: _Call, rank: int) -> None:
        self.formation, self.call, self.rank = formation, call, rank

    def cancel(self) -> bool:
        return False

    def _begin(self, work: Work) -> bool:
        return True

    def _postpone(self, work: Work) -> bool:
        """A rank's call is handed back only by a job that is ending, or when it was stopped before it began."""
        run = self.call.running[self.rank]
        self.formation.rank_died(run, Death(None, "its job ended before it began", blameless=True), None)
        return False

    def _deliver(self, work: Work, values: list[Any]) -> None:
        self.call.results[self.rank] = values[0]

    def _fail(self, work: Work, error: BaseException) -> None:
        self.formation.fault(self.call, _Fault(self.rank, error))

    def _abandon(self, error: BaseException | None) -> None:
        pass


class Formation:
    """The places of one gang."""

    def __init__(self, gangs: "Gangs", task: Resources, places: list[tuple[Worker, int, Share]]) -> None:
        self._gangs, self._dispatcher = gangs, gangs.dispatcher
        self.task, self.places = task, places
        self.crew = places[0][0].crew
        self.seats = [(worker, local, count) for worker, count, _ in places for local in range(count)]
        self.hosts = list(dict.fromkeys(worker.node for worker, _, _ in places))
        self.id = self.port = 0
        self.released = False
        self._calls: deque[_Call] = deque()
        self._on_rank: dict[int, _Call] = {}

    async def assemble(self) -> None:
        """Begin anew: the next call starts a new process for every rank."""
        self._disband()
        self.id = next(self._gangs.ids)
        self.port = await self._gangs.free_port(self.seats[0][0], self.id)
        self._advance()

    def _disband(self) -> None:
        for worker, _, _ in self.places if self.id else ():
            self._dispatcher.engine.tell(worker.address, Disband(self.id))
        self.port = 0

    async def call(self, work: Work, ranks: list[int]) -> list[Any] | _Fault:
        """Run on `ranks`, after their earlier calls. It returns only when none of them is still running."""
        call = _Call(work, ranks, asyncio.get_running_loop().create_future())
        self._calls.append(call)
        self._advance()
        return await call.outcome

    def _advance(self) -> None:
        taken = set(self._on_rank)
        for call in list(self._calls) if self.port or self.is_broken else ():
            if taken.isdisjoint(call.ranks):
                self._calls.remove(call)
                self._start(call)
            taken.update(call.ranks if not call.outcome.done() else ())

    @property
    def is_broken(self) -> bool:
        return self.released or any(worker.address not in self._dispatcher.workers for worker, _, _ in self.places)

    def _start(self, call: _Call) -> None:
        if self.is_broken or not call.work.sink._begin(call.work):
            why = "it has been released" if self.released else f"its job {self.crew.job.id} has ended"
            call.outcome.set_result(_Fault(-1, TeamsterError(f"this gang takes no more calls: {why}. Open another")))
            return
        size, most = len(self.seats), self.seats[0][2]
        master = (urlsplit(self.seats[0][0].address).hostname or "", self.port)
        launcher = self.crew.fleet.backend.mpi_launcher(size, most, self.task.cores)
        for rank in call.ranks:
            worker, local, count = self.seats[rank]
            place = Rank(self.id, rank, size, local, count, self.hosts, master, launcher)
            work = replace(call.work, sink=_RankSink(self, call, rank))
            run = self._dispatcher.launch(
                worker, [work], self.task, worker.share_for(self.task), placement.SLICE, place
            )
            run.formation, run.rank = self, rank
            call.running[rank], self._on_rank[rank] = run, call

    def rank_died(self, run: Running, death: Death | None, report: Report | None) -> None:
        call = self._on_rank.get(run.rank)
        stopped_by_us = call and call.stopping and death and (death.cause == "cancelled" or report is None)
        if call and not stopped_by_us:
            self.fault(call, _Fault(run.rank, death=(run, death, report)))

    def fault(self, call: _Call, fault: _Fault) -> None:
        call.faults.append(fault)
        whole_gang = fault.death is not None or len(call.ranks) == len(self.seats)
        for other in {*self._on_rank.values()} if whole_gang else [call]:
            if other is not call and not other.stopping:
                other.faults.append(fault)
            self.stop(other)
        if whole_gang:
            self.port = 0

    def stop(self, call: _Call) -> None:
        if not call.stopping:
            call.stopping = True
            for run in call.running.values():
                self._dispatcher.engine.tell(run.worker.address, Abort(run.id, 0))

    def abort(self, sink: Sink) -> None:
        for call in {*self._on_rank.values()}:
            if call.work.sink is sink:
                self.fault(call, _Fault(-1, TeamsterError("a call on this gang was aborted")))
                self.port = 0

    def review(self) -> None:
        """Conclude the calls whose ranks have all ended."""
        for call in {*self._on_rank.values()}:
            if not any(run.id in run.worker.batches for run in call.running.values()):
                for rank in call.ranks:
                    del self._on_rank[rank]
                # When one rank dies, the others may raise for want of it before its death is reported.
                first = min(call.faults, key=_suspicion, default=None)
                call.outcome.set_result(first or [call.results.get(rank) for rank in call.ranks])
                if not self.port and not self._on_rank and not self.is_broken:
                    self._dispatcher.spawn(self.assemble())
        self._advance()

    async def explain(self, fault: _Fault, label: str) -> BaseException | tuple[str, Autopsy]:
        """The exception of a rank that raised, or the name and autopsy of one that died."""
        name = f"rank {fault.rank} of {label}"
        if fault.death:
            return name, await self._gangs.coroner.examine(*fault.death)
        assert fault.error
        if fault.rank >= 0:
            fault.error.add_note(f"This was raised by {name}, on {self.seats[fault.rank][0].node}.")
        return fault.error

    async def serve(self, work: Work, ranks: list[int], pick: Callable[[list[Any]], Any]) -> None:
        """A call on a gang that the user holds. Its job is fixed, so a death is final but for `retries`."""
        while isinstance(outcome := await self.call(work, ranks), _Fault):
            found = await self.explain(outcome, work.label)
            if work.failures >= self.task.retries or self.is_broken or outcome.rank < 0:
                if isinstance(found, tuple):
                    advice = "Its job has ended; open another gang" if self.is_broken else "Every rank starts afresh"
                    found = TaskDied(describe(found[0], work, found[1], Remedy(None, advice)), found[1].cause)
                work.sink._fail(work, found)
                return
            work.failures, work.attempt = work.failures + 1, work.attempt + 1
        work.sink._deliver(work, [pick(outcome)])

    def release(self) -> None:
        if not self.released:
            self.released = True
            for call in {*self._on_rank.values()}:
                self.fault(call, _Fault(-1, TeamsterError("the gang was released while this call ran")))
            self._disband()
            self._advance()
            for worker, _, share in self.places:
                worker.give_back(share, time.monotonic())
                self._dispatcher.has_room(worker)
            self._dispatcher.on_demand()
            self._gangs.formations.discard(self)


def _suspicion(fault: _Fault) -> int:
    """Lowest for the likeliest first cause: a rank's own death, a lost worker, an exception, a job's ending."""
    if fault.death is None:
        return 2
    death = fault.death[1]
    return 1 if death is None else 0 if death.cause else 3


class Gangs:
    def __init__(self, dispatcher: Dispatcher, coroner: Coroner) -> None:
        self.dispatcher, self.coroner = dispatcher, coroner
        self.formations: set[Formation] = set()
        self.ids = itertools.count(1)
        self._ports: dict[int, tuple[Worker, asyncio.Future[int]]] = {}

    def form(self, line: Line, worker: Worker) -> None:
        """Take all of a gang's places in one step, so that no two gangs can each hold half."""
        places = placement.gang_shares(worker, line)
        works = self.dispatcher.ready.take(line, 1)
        if not works or not places:
            return
        held = works[0].rows[0] is HOLD
        if held and not worker.shape.dedicated:
            # The user may wait for other tasks while holding it, and there is no other job for those.
            places = [(member, count, Share(0, 0, share.gpus, share.tags)) for member, count, share in places]
        for member, _, share in places:
            member.take(share)
        if worker.crew.tasks_left:
            worker.crew.tasks_left -= 1
        formation = Formation(self, line.route.task, places)
        self.formations.add(formation)
        self.dispatcher.spawn(self._hold(formation, works[0]) if held else self._run_once(formation, works[0]))

    async def _hold(self, formation: Formation, work: Work) -> None:
        await formation.assemble()
        if work.sink._begin(work):
            work.sink._deliver(work, [formation])
        else:
            formation.release()

    async def _run_once(self, formation: Formation, work: Work) -> None:
        await formation.assemble()
        outcome = await formation.call(work, list(range(len(formation.seats))))
        found = await formation.explain(outcome, work.label) if isinstance(outcome, _Fault) else None
        formation.release()
        if isinstance(outcome, list):
            work.sink._deliver(work, [outcome[0] if work.code.speaks_for_all else outcome])
        elif isinstance(found, tuple):
            await self.coroner.apply_remedy(work, *found)
        elif outcome.rank < 0 or work.failures < work.task.retries:  # the first: its job ended before it began
            work.failures, work.attempt = work.failures + (outcome.rank >= 0), work.attempt + 1
            self.dispatcher.again([work])
        elif found:
            work.sink._fail(work, found)

    async def free_port(self, worker: Worker, gang: int) -> int:
        """0 if the worker is lost meanwhile."""
        if worker.address not in self.dispatcher.workers:
            return 0
        self._ports[gang] = worker, asyncio.get_running_loop().create_future()
        self.dispatcher.engine.tell(worker.address, FindPort(gang))
        return await self._ports[gang][1]

    def port_found(self, message: FreePort) -> None:
        self._ports.pop(message.gang)[1].set_result(message.port)

    def worker_lost(self, worker: Worker) -> None:
        for gang in [gang for gang, (asked, _) in self._ports.items() if asked is worker]:
            self.port_found(FreePort(gang, 0))
        for formation in list(self.formations):
            if formation.crew is worker.crew:
                formation.review()

    def abort(self, sink: Sink) -> None:
        for formation in list(self.formations):
            formation.abort(sink)
