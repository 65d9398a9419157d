"""The room that one gang holds: starting a call on its ranks, stopping them, and finding which was at fault."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import structs

from teamster.model.errors import TaskDied
from teamster.model.resources import Resources
from teamster.protocol.messages import (
    Abort,
    Death,
    Leave,
    Rank,
    RanksReserved,
    ReleaseRanks,
    Report,
    ReserveRanks,
    Share,
    Timeouts,
)
from teamster.protocol.task_folders import new_attempt_id
from teamster.scheduler import unopened
from teamster.scheduler.batches import BatchLauncher
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.failures import FailureHandler, diagnose
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.placement import RankGroup
from teamster.scheduler.retries import Diagnosis
from teamster.scheduler.unopened import Failure, Unopened
from teamster.scheduler.workers import RunningBatch, WorkerState

GRACE = 0.5
"""How long the other ranks run on after one raises. It may have raised because of a death that is not yet known."""
NOTICE = 5.0
"""The same when the job is ending, and they may be saving their work."""
SILENCE = 30.0
"""A worker that has not stopped its ranks after so long is dismissed, and lost once they must have ended."""

_TIMEOUTS = Timeouts(0.1, 0.1)  # short, since a rank's first report tells where its output is
_ids = itertools.count(1)


@dataclass(eq=False)
class GangCall:
    """One attempt at a function on some ranks."""

    chunk: TaskChunk
    ranks: range
    batches: dict[int, RunningBatch] = field(default_factory=dict)
    """By rank."""
    results: dict[int, Any] = field(default_factory=dict)
    error: Unopened | None = None
    """The first exception of any of its ranks."""
    attempt_id: str = field(default_factory=new_attempt_id)
    """Names the output folder that its ranks share."""

    @property
    def is_running(self) -> bool:
        return any(batch.is_running for batch in self.batches.values())

    @property
    def succeeded(self) -> bool:
        return len(self.results) == len(self.ranks) and not self.is_running

    def result(self, by_rank: bool) -> Any:
        assert self.chunk.function is not None
        if by_rank and not self.chunk.function.result_is_rank_zeros:
            return unopened.as_one_list([self.results[rank] for rank in self.ranks])
        return self.results[self.ranks[0]]


class RankLoss(NamedTuple):
    """A rank's process is gone. Without a `death`, so is its worker."""

    batch: RunningBatch
    death: Death | None
    report: Report | None

    @property
    def rank(self) -> int:
        return self.batch.rank or 0

    @property
    def order_of_blame(self) -> int:
        """Lowest for the likeliest first cause: a death of its own, then a lost worker, then its job's ending."""
        if self.death is None:
            return 2
        if not self.death.cause:
            return 3
        return 1 if self.death.blameless else 0


class RankPlacement(NamedTuple):
    worker: WorkerState
    local_rank: int
    local_size: int
    devices: tuple[int, ...]


class GangReservation:
    """Owns a gang's share of each of its workers, and its calls. It runs on the scheduler's thread.

    One coroutine drives it, from `renew` to `release`. Workers' messages are only noted, and wake that coroutine.
    """

    def __init__(
        self,
        engine: Engine,
        launcher: BatchLauncher,
        failures: FailureHandler,
        task: Resources,
        groups: list[RankGroup],
    ) -> None:
        self._engine, self._launcher, self._failures = engine, launcher, failures
        self.task = task
        self._groups = [RankGroup(worker, ranks, worker.capacity.reserve(share)) for worker, ranks, share in groups]
        self.workers = [group.worker for group in groups]
        self.connected = self.workers[0].connected
        self.hosts = list(dict.fromkeys(worker.node for worker in self.workers))
        self.ranks: list[RankPlacement] = []
        each = task.gpus.number
        for worker, count, share in self._groups:
            for local_rank in range(count):
                devices = share.devices[local_rank * each : (local_rank + 1) * each]
                self.ranks.append(RankPlacement(worker, local_rank, count, devices))
        self._changed = asyncio.Event()
        # The rest goes back to the last `renew`.
        self.calls: list[GangCall] = []
        self.raised: list[GangCall] = []
        self.losses: list[RankLoss] = []
        self.aborted = False
        self._id = 0
        self._answers: dict[WorkerState, RanksReserved] = {}
        self._started_ranks: set[int] = set()

    @property
    def is_lost(self) -> bool:
        """Whether its job, or a part of it, has ended or is about to."""
        return self.connected.is_leaving or any(worker not in self.connected.workers for worker in self.workers)

    @property
    def is_running(self) -> bool:
        return any(call.is_running for call in self.calls)

    @property
    def has_failed(self) -> bool:
        return bool(self.raised or self.losses or self.aborted)

    @property
    def first_loss(self) -> RankLoss | None:
        """The one that likely caused the others."""
        return min(self.losses, key=lambda loss: loss.order_of_blame, default=None)

    # For the coroutine that drives it

    async def next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def wait_while(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while condition():
                    await self.next_change()

    async def renew(self) -> None:
        """Have every worker set its ranks up, unless the job is lost meanwhile. Every rank is then a new process."""
        self._end_ranks()
        self._id, self._answers, self._started_ranks = next(_ids), {}, set()
        self.calls, self.raised, self.losses, self.aborted = [], [], [], False
        for worker in self.workers:
            devices = [place.devices for place in self.ranks if place.worker is worker]
            self._engine.tell(worker.address, ReserveRanks(self._id, devices))
        await self.wait_while(lambda: len(self._answers) < len(self.workers) and not self.is_lost)

    def start(self, chunk: TaskChunk, ranks: range) -> GangCall:
        call = GangCall(chunk, ranks)
        self.calls.append(call)
        on_new_job = self.connected.is_new(time.monotonic())
        chunk.job_id, chunk.outputs = self.connected.job.id, {}
        for rank in ranks:
            worker = self.ranks[rank].worker
            own = replace(chunk, handler=_RankHandler(self, call, rank))
            share = structs.replace(worker.share_for(self.task), devices=self.ranks[rank].devices)
            message = self._describe(rank)
            batch = self._launcher.launch(worker, [own], self.task, share, _TIMEOUTS, message, call.attempt_id)
            batch.on_new_job = on_new_job
            call.batches[rank] = batch
        self._started_ranks.update(ranks)
        return call

    def _describe(self, rank: int) -> Rank:
        size, head = len(self.ranks), self.workers[0]
        master = (urlsplit(head.address).hostname or "", self._answers[head].port)
        _, local_rank, local_size, _ = self.ranks[rank]
        message = Rank(self._id, rank, size, local_rank, local_size, self.hosts, master, rank in self._started_ranks)
        if rank == 0:
            message.launcher = self.connected.fleet.backend.mpi_launcher(size, local_size, self.task.cores)
            message.devices = [ids for worker in self.workers for ids in self._answers[worker].devices]
        return message

    async def stop(self) -> bool:
        """After a failure, see to it that no rank is running. True if any had to be killed."""

        def may_end_by_itself() -> bool:
            return self.is_running and (self.connected.is_leaving or not self.losses) and not self.aborted

        await self.wait_while(may_end_by_itself, NOTICE if self.connected.is_leaving else GRACE)
        running = [batch for call in self.calls for batch in call.batches.values() if batch.is_running]
        for batch in running:
            self._engine.tell(batch.worker.address, Abort(batch.id, 0))
        await self.wait_while(lambda: self.is_running, SILENCE)
        for worker in {batch.worker for batch in running if batch.is_running}:
            self._engine.tell(worker.address, Leave())
        await self.wait_while(lambda: self.is_running)
        for call in [call for call in self.calls if not call.succeeded]:
            await self._failures.remove_outputs([call.chunk], call.attempt_id)
        return bool(running)

    async def diagnose(self, chunk: TaskChunk) -> tuple[str, Diagnosis]:
        """Which rank of a call was lost first, as a label, and how."""
        loss = self.first_loss or self._loss_while_idle()
        death = loss.death
        if death and death.cause == "crash" and death.blameless:
            # A signal from outside is the job's ending, or else meant for this rank, and fails the call.
            death = Death(None if self.connected.is_leaving else "crash", death.evidence, death.log)
        return f"rank {loss.rank} of {chunk.label}", await diagnose(loss.batch, chunk.resources, death, loss.report)

    def _loss_while_idle(self) -> RankLoss:
        gone = (rank for rank, place in enumerate(self.ranks) if place.worker not in self.connected.workers)
        rank = next(gone, 0)
        idle = RunningBatch(0, 0, self.ranks[rank].worker, Share(0, None, 0), time.monotonic(), rank=rank)
        return RankLoss(idle, None, None)

    def release(self) -> None:
        if not self.connected.job.shape.dedicated:  # otherwise the job ends, and gives its slots time to exit
            self._end_ranks()
        for worker, _, share in self._groups:
            worker.release(share, time.monotonic())

    def _end_ranks(self) -> None:
        if self._id:
            for worker in self.workers:
                self._engine.tell(worker.address, ReleaseRanks(self._id))

    # Events

    def wake(self) -> None:
        self._changed.set()

    def ranks_reserved(self, worker: WorkerState, answer: RanksReserved) -> None:
        if answer.gang == self._id:
            self._answers[worker] = answer
            self.wake()

    def rank_died(self, batch: RunningBatch, death: Death | None, report: Report | None) -> None:
        if not (death and death.cause == "cancelled"):  # `stop` did that
            self.losses.append(RankLoss(batch, death, report))
        self.wake()

    def rank_raised(self, call: GangCall, rank: int, error: Unopened) -> None:
        if call.error is None:
            name, node = f"rank {rank} of {call.chunk.label}", self.ranks[rank].worker.node
            call.error = unopened.amended(error, partial(_name_the_rank, name, node))
            self.raised.append(call)

    def abort(self, handler: ResultHandler) -> bool:
        """True if the handler has a call running here."""
        if not any(call.chunk.handler is handler and call.is_running for call in self.calls):
            return False
        self.aborted = True
        self.wake()
        return True


def _name_the_rank(name: str, node: str, error: BaseException) -> BaseException:
    if isinstance(error, SystemExit):  # as itself, it would end the driver without a word
        died = TaskDied(f"{name} called sys.exit({error.code!r}), on {node}", "crash")
        died.__cause__ = error
        return died
    error.add_note(f"This was raised by {name}, on {node}.")
    return error


class _RankHandler:
    """Takes one rank's outcome of a call."""

    def __init__(self, reservation: GangReservation, call: GangCall, rank: int) -> None:
        self._reservation, self._call, self._rank = reservation, call, rank

    def cancel(self) -> bool:
        return False

    def begin(self, chunk: TaskChunk) -> bool:
        return True

    def postpone(self, chunk: TaskChunk) -> bool:
        """A rank's call is handed back by a job that is ending, or when it was stopped before it began."""
        if not self._reservation.has_failed:
            death = Death(None, "its job ended before it began", blameless=True)
            self._reservation.rank_died(self._call.batches[self._rank], death, None)
        return False

    def deliver(self, chunk: TaskChunk, values: list[Any]) -> None:
        self._call.results[self._rank] = unopened.wrapped(values[0])

    def fail(self, chunk: TaskChunk, error: Failure) -> None:
        assert isinstance(error, Unopened)  # a rank's call is never queued, so only its own code can fail it
        self._reservation.rank_raised(self._call, self._rank, error)

    def abandon(self, error: Failure | None) -> None:
        pass
