"""The calls on a gang that the user holds: each rank takes them in the order in which they were made."""

import asyncio
from dataclasses import dataclass

from teamster.model.errors import TaskDied, TeamsterError
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.gangs.reservation import GangCall, GangReservation
from teamster.scheduler.retries import RetryDecision, describe
from teamster.tasks.futures import TaskFuture


@dataclass(eq=False)
class QueuedGangCall:
    future: TaskFuture[object]
    work: TaskChunk
    ranks: range
    by_rank: bool
    has_arguments: bool = False
    """False while a future among them is unfinished."""
    call: GangCall | None = None


class GangCallQueue:
    """Made in the user's thread, and used on the driver's event loop."""

    def __init__(self) -> None:
        self.formation: GangReservation | None = None
        self.is_closed = False
        self.has_ended = asyncio.Event()
        self._turns: list[QueuedGangCall] = []
        self._refusal: BaseException | None = None

    def add(self, turn: QueuedGangCall) -> None:
        if self._refusal:
            turn.future._abandon(self._refusal)
        else:
            self._turns.append(turn)

    def admit(self, turn: QueuedGangCall) -> None:
        turn.has_arguments = True
        self.review()

    def review(self) -> None:
        if self.formation:
            self.formation.review()

    def abort(self, sink: ResultHandler) -> None:
        if self.formation and self.formation.abort(sink):
            # At once, since what is submitted after an abort is meant for the new processes.
            self._fail_all(TeamsterError("another call on this gang was aborted, so every rank starts afresh"))

    def close(self) -> None:
        self.is_closed = True
        self._refusal = self._refusal or TeamsterError("the gang is closed")
        for turn in self._turns:
            turn.future._abandon(None)
        if self.formation:
            self.formation.aborted = True
            self.review()

    async def serve(self, formation: GangReservation, opening: TaskChunk) -> None:
        """Until the gang is closed or its job is lost."""
        self.formation = formation
        opening.sink._deliver(opening, [None])
        while not self.is_closed and not formation.is_lost:
            self._start_due(formation)
            await formation.change()
            if formation.has_failed and not formation.is_lost:
                await self._recover(formation)
            self._deliver(formation)
        while formation.is_running and not formation.has_failed and formation.crew.is_complete:
            await formation.change()  # the job has given notice, and the calls may yet finish
        await formation.stop()
        self._deliver(formation)
        if not self.is_closed:
            work = next((turn.work for turn in self._turns if turn.call), opening)
            self._refusal = await _death(formation, work, "Its job has ended; open another gang")
            self._fail_all(self._refusal)

    def _start_due(self, formation: GangReservation) -> None:
        taken: set[int] = set()
        for turn in self._turns:
            if len(taken) == len(formation.seats):
                break
            due = not turn.call and turn.has_arguments and taken.isdisjoint(turn.ranks)
            if due and turn.future._begin(turn.work):
                turn.call = formation.start(turn.work, turn.ranks)
            if not turn.future.done():
                taken.update(turn.ranks)

    def _deliver(self, formation: GangReservation) -> None:
        for turn in self._turns:
            if turn.call and turn.call.succeeded and not turn.future.done():
                turn.future._deliver(turn.work, [turn.call.result(turn.by_rank)])
        self._turns = [turn for turn in self._turns if not turn.future.done()]
        formation.calls = [call for call in formation.calls if not call.succeeded]

    async def _recover(self, formation: GangReservation) -> None:
        had_to_kill = await formation.stop()
        self._deliver(formation)
        if self.is_closed or formation.is_lost:
            return
        cut_short = [turn for turn in self._turns if turn.call]
        # Only an exception in a call on one rank, with nothing else running, leaves the processes as they are.
        afresh = had_to_kill or formation.aborted or formation.losses or any(turn.by_rank for turn in cut_short)
        if all(turn.work.failures < formation.task.retries for turn in cut_short):
            for turn in cut_short:
                turn.call, turn.work.failures, turn.work.attempt = None, turn.work.failures + 1, turn.work.attempt + 1
        else:
            await self._give_up(formation, cut_short, bool(afresh))
        if afresh and not formation.is_lost:
            await formation.renew()
        else:
            formation.calls, formation.raised = [], []
        formation.review()

    async def _give_up(self, formation: GangReservation, cut_short: list[QueuedGangCall], afresh: bool) -> None:
        if formation.losses:
            culprit = min(formation.losses, key=lambda loss: loss.innocence).run.rank
            work = next((turn for turn in cut_short if culprit in turn.ranks), cut_short[0]).work
            self._fail_all(await _death(formation, work, "Every rank starts afresh"))
            return
        for turn in cut_short:
            if turn.call and turn.call.error:
                turn.future._abandon(turn.call.error)
        if afresh and formation.raised:
            first = formation.raised[0]
            name = f"{first.work.label} raised {first.error!r}"
            where = f" on rank {first.ranks[0]}" if len(first.ranks) == 1 else ""
            error = TeamsterError(f"this call was given up, and every rank starts afresh, because {name}{where}")
            error.__cause__ = first.error
            self._fail_all(error)

    def _fail_all(self, error: BaseException) -> None:
        """Calls that wait count on what the ranks held, and on their fellows on other ranks."""
        turns, self._turns = self._turns, []
        for turn in turns:
            turn.future._abandon(error)


async def _death(formation: GangReservation, work: TaskChunk, advice: str) -> TaskDied:
    rank, autopsy = await formation.examine(work)
    return TaskDied(describe(f"rank {rank} of {work.label}", work, autopsy, RetryDecision(None, advice)), autopsy.cause)
