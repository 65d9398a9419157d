"""The places of one gang: starting a call on its ranks, stopping them, and finding which was at fault."""

import asyncio
import itertools
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from teamster.model.errors import TaskDied
from teamster.model.resources import Resources
from teamster.protocol.messages import (
    Abort,
    Death,
    Rank,
    RanksReserved,
    ReleaseRanks,
    Report,
    ReserveRanks,
    Share,
    Timeouts,
)
from teamster.protocol.task_folders import new_attempt_id
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.dispatch import Dispatcher
from teamster.scheduler.failures import FailureHandler
from teamster.scheduler.retries import Diagnosis
from teamster.scheduler.workers import RunningBatch, WorkerState

GRACE = 0.5
"""How long the others run on after a rank raises. It may have raised for want of one whose death is not yet known."""
NOTICE = 5.0
"""The same when the job is ending, and they may be saving their work."""
SILENCE = 30.0
"""A worker that has not stopped its ranks after so long counts as lost: its node may have died without a word."""

_PATIENCE = Timeouts(0.1, 0.1)  # its first report tells where its output is
_ids = itertools.count(1)


@dataclass(eq=False)
class GangCall:
    """One attempt at a function on some ranks."""

    work: TaskChunk
    ranks: range
    runs: list[RunningBatch] = field(default_factory=list)
    results: dict[int, Any] = field(default_factory=dict)
    error: BaseException | None = None
    """The first exception of any of its ranks."""
    attempt_id: str = field(default_factory=new_attempt_id)
    """Names the output folder that its ranks share."""

    @property
    def is_running(self) -> bool:
        return any(run.id in run.worker.batches for run in self.runs)

    @property
    def succeeded(self) -> bool:
        return len(self.results) == len(self.ranks) and not self.is_running

    def result(self, by_rank: bool) -> Any:
        if by_rank and not self.work.code.speaks_for_all:
            return [self.results[rank] for rank in self.ranks]
        return self.results[self.ranks[0]]


class RankLoss(NamedTuple):
    """A rank's process is gone. Without a `death`, so is its worker."""

    run: RunningBatch
    death: Death | None
    report: Report | None

    @property
    def innocence(self) -> int:
        """Lowest for the likeliest first cause: a death of its own, then a lost worker, then its job's ending."""
        if self.death is None:
            return 2
        return self.death.blameless if self.death.cause else 3


class RankPlacement(NamedTuple):
    worker: WorkerState
    local_rank: int
    local_size: int


class GangReservation:
    """One coroutine leads it, from `renew` to `release`. Workers' messages only leave notes, and wake that one."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        coroner: FailureHandler,
        task: Resources,
        places: list[tuple[WorkerState, int, Share]],
    ) -> None:
        self._dispatcher, self._coroner, self.task, self._places = dispatcher, coroner, task, places
        self.crew = places[0][0].crew
        self.seats = [RankPlacement(worker, local, count) for worker, count, _ in places for local in range(count)]
        self.hosts = list(dict.fromkeys(worker.node for worker, _, _ in places))
        self.calls: list[GangCall] = []
        self.raised: list[GangCall] = []
        self.losses: list[RankLoss] = []
        self.aborted = False
        """These four go back to the last `renew`."""
        self._id = 0
        self._present: dict[WorkerState, RanksReserved] = {}
        self._started: set[int] = set()
        self._stirred = asyncio.Event()
        for worker, _, share in places:
            worker.take(share)

    @property
    def is_lost(self) -> bool:
        """Whether its job, or a part of it, has ended or is about to."""
        return self.crew.leaving or any(worker not in self.crew.workers for worker, _, _ in self._places)

    @property
    def is_running(self) -> bool:
        return any(call.is_running for call in self.calls)

    @property
    def has_failed(self) -> bool:
        return bool(self.raised or self.losses or self.aborted)

    # Leading

    async def change(self) -> None:
        await self._stirred.wait()
        self._stirred.clear()

    async def renew(self) -> None:
        """Call the roll, unless the job is lost meanwhile. From here on every rank is a new process."""
        self._disband()
        self._id, self._present, self._started = next(_ids), {}, set()
        self.calls, self.raised, self.losses, self.aborted = [], [], [], False
        first = 0
        for worker, count, _ in self._places:
            self._dispatcher.engine.tell(worker.address, ReserveRanks(self._id, first, count, self.task.gpus.number))
            first += count
        while len(self._present) < len(self._places) and not self.is_lost:
            await self.change()

    def start(self, work: TaskChunk, ranks: range) -> GangCall:
        self.calls.append(call := GangCall(work, ranks))
        size, head = len(self.seats), self.seats[0]
        master = (urlsplit(head.worker.address).hostname or "", self._present[head.worker].port)
        for rank in ranks:
            worker, local_rank, local_size = self.seats[rank]
            place = Rank(self._id, rank, size, local_rank, local_size, self.hosts, master, rank in self._started)
            if rank == 0:
                place.launcher = self.crew.fleet.backend.mpi_launcher(size, local_size, self.task.cores)
                place.devices = [ids for member, _, _ in self._places for ids in self._present[member].devices]
            own = replace(work, sink=(sink := _RankSink(self, call, rank)))
            share = worker.share_for(self.task)
            run = self._dispatcher.launch(worker, [own], self.task, share, _PATIENCE, place, call.attempt_id)
            run.formation, run.rank, sink.run = self, rank, run
            call.runs.append(run)
            run.on_new_job = call.runs[0].on_new_job
        self._started.update(ranks)
        return call

    async def stop(self) -> bool:
        """After a failure, see to it that no rank is running. True if any had to be killed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(NOTICE if self.crew.leaving else GRACE):
                while self.is_running and (self.crew.leaving or not self.losses) and not self.aborted:
                    await self.change()
        running = [run for call in self.calls for run in call.runs if run.id in run.worker.batches]
        for run in running:
            self._dispatcher.engine.tell(run.worker.address, Abort(run.id, 0))
        with suppress(TimeoutError):
            async with asyncio.timeout(SILENCE):
                while self.is_running:
                    await self.change()
        for worker in {run.worker for run in running if run.id in run.worker.batches}:
            await self._dispatcher.engine.drop(worker.address)
        for call in [call for call in self.calls if not call.succeeded]:
            await self._coroner.remove_outputs([call.work], call.attempt_id)
        return bool(running)

    async def examine(self, work: TaskChunk) -> tuple[int, Diagnosis]:
        """The rank that was lost first, and how."""
        gone = (rank for rank, seat in enumerate(self.seats) if seat.worker not in self.crew.workers)
        rank = next(gone, 0)
        idle = RunningBatch(0, self.seats[rank].worker, Share(0, None, 0), time.monotonic(), formation=self, rank=rank)
        run, death, report = min(self.losses, key=lambda loss: loss.innocence, default=RankLoss(idle, None, None))
        run.works = deque([work])
        if death and death.cause == "crash" and death.blameless:
            # A signal from outside is the job's ending, or else meant for this rank, and fails the call.
            death = Death(None if self.crew.leaving else "crash", death.evidence, death.log)
        return run.rank, await self._coroner.examine(run, death, report)

    def release(self) -> None:
        if not self.crew.job.shape.dedicated:  # otherwise the job ends, and gives its slots time to exit
            self._disband()
        for worker, _, share in self._places:
            worker.give_back(share, time.monotonic())
            self._dispatcher.has_room(worker)
        self._dispatcher.on_demand()

    def _disband(self) -> None:
        for worker, _, _ in self._places if self._id else ():
            self._dispatcher.engine.tell(worker.address, ReleaseRanks(self._id))

    # Notes

    def review(self) -> None:
        self._stirred.set()

    def answered(self, worker: WorkerState, present: RanksReserved) -> None:
        if present.gang == self._id:
            self._present[worker] = present
            self.review()

    def rank_died(self, run: RunningBatch, death: Death | None, report: Report | None) -> None:
        if not (death and death.cause == "cancelled"):  # that is `stop` at work
            self.losses.append(RankLoss(run, death, report))
        self.review()

    def rank_raised(self, call: GangCall, rank: int, error: BaseException) -> None:
        if call.error is None:
            name, node = f"rank {rank} of {call.work.label}", self.seats[rank].worker.node
            if isinstance(error, SystemExit):  # as itself, it would end the driver without a word
                error, cause = TaskDied(f"{name} called sys.exit({error.code!r}), on {node}", "crash"), error
                error.__cause__ = cause
            else:
                error.add_note(f"This was raised by {name}, on {node}.")
            call.error = error
            self.raised.append(call)

    def abort(self, sink: ResultHandler) -> bool:
        """True if `sink` has a call running here."""
        if found := any(call.work.sink is sink and call.is_running for call in self.calls):
            self.aborted = True
            self.review()
        return found


class _RankSink:
    """Takes one rank's outcome of a call."""

    run: RunningBatch

    def __init__(self, formation: GangReservation, call: GangCall, rank: int) -> None:
        self._formation, self._call, self._rank = formation, call, rank

    def cancel(self) -> bool:
        return False

    def _begin(self, work: TaskChunk) -> bool:
        return True

    def _postpone(self, work: TaskChunk) -> bool:
        """A rank's call is handed back by a job that is ending, or when it was stopped before it began."""
        if not self._formation.has_failed:
            self._formation.rank_died(self.run, Death(None, "its job ended before it began", blameless=True), None)
        return False

    def _deliver(self, work: TaskChunk, values: list[Any]) -> None:
        self._call.results[self._rank] = values[0]

    def _fail(self, work: TaskChunk, error: BaseException) -> None:
        self._formation.rank_raised(self._call, self._rank, error)

    def _abandon(self, error: BaseException | None) -> None:
        pass
