"""The calls on a gang that the user holds: each rank takes them in the order in which they were made."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from teamster.model.errors import TaskDied, TeamsterError
from teamster.scheduler import unopened
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.gangs.reservation import GangCall, GangReservation
from teamster.scheduler.retries import RetryDecision, describe
from teamster.scheduler.unopened import Failure


class CallFuture(Protocol):
    def done(self) -> bool: ...


@dataclass(eq=False)
class QueuedGangCall:
    future: CallFuture
    chunk: TaskChunk
    ranks: range
    by_rank: bool
    """Whether its result is a list with an entry for each rank."""
    has_arguments: bool = False
    """False while a future among them is unfinished."""
    attempt: GangCall | None = None


class GangCallQueue:
    """Owns the unfinished calls of one gang that a user holds. It runs on the scheduler's thread."""

    def __init__(self, request: TaskChunk) -> None:
        self.request = request
        """It waits for the ranks. Its result is the list of their hosts."""
        self.reservation: GangReservation | None = None
        self.has_ended = asyncio.Event()
        self._is_closed = False
        self._calls: list[QueuedGangCall] = []
        self._refusal: BaseException | None = None

    def add(self, call: QueuedGangCall) -> None:
        """It has its place in the order at once, and runs after `admit`."""
        if self._refusal:
            call.chunk.handler.abandon(self._refusal)
        else:
            self._calls.append(call)

    def admit(self, call: QueuedGangCall) -> None:
        """The call has all its arguments."""
        call.has_arguments = True
        self.wake()

    def wake(self) -> None:
        if self.reservation:
            self.reservation.wake()

    def abort(self, handler: ResultHandler) -> None:
        if self.reservation and self.reservation.abort(handler):
            # At once, since what is submitted after an abort is meant for the new processes.
            self._fail_all(TeamsterError("another call on this gang was aborted, so every rank starts afresh"))

    def close(self) -> None:
        self._is_closed = True
        self._refusal = self._refusal or TeamsterError("the gang is closed")
        for call in self._calls:
            call.chunk.handler.abandon(None)
        if self.reservation:
            self.reservation.aborted = True
            self.wake()

    async def serve(self, reservation: GangReservation) -> None:
        """Until the gang is closed or its job is lost."""
        self.reservation = reservation
        self.request.handler.deliver(self.request, [list(reservation.hosts)])
        while not self._is_closed and not reservation.is_lost:
            self._start_due(reservation)
            await reservation.next_change()
            if reservation.has_failed and not reservation.is_lost:
                await self._recover(reservation)
            self._deliver(reservation)
        # The job has given notice, and the calls may yet finish.
        await reservation.wait_while(
            lambda: reservation.is_running and not reservation.has_failed and reservation.connected.is_complete
        )
        await reservation.stop()
        self._deliver(reservation)
        if not self._is_closed:
            chunk = next((call.chunk for call in self._calls if call.attempt), self.request)
            self._refusal = await _death(reservation, chunk, "Its job has ended; open another gang")
            self._fail_all(self._refusal)

    def _start_due(self, reservation: GangReservation) -> None:
        taken: set[int] = set()
        for call in self._calls:
            if len(taken) == len(reservation.ranks):
                break
            is_due = not call.attempt and call.has_arguments and taken.isdisjoint(call.ranks)
            if is_due and call.chunk.handler.begin(call.chunk):
                call.attempt = reservation.start(call.chunk, call.ranks)
            if not call.future.done():
                taken.update(call.ranks)

    def _deliver(self, reservation: GangReservation) -> None:
        unfinished = []
        for call in self._calls:
            if call.attempt and call.attempt.succeeded:
                call.chunk.handler.deliver(call.chunk, [call.attempt.result(call.by_rank)])
            elif not call.future.done():
                unfinished.append(call)
        self._calls = unfinished
        reservation.calls = [attempt for attempt in reservation.calls if not attempt.succeeded]

    async def _recover(self, reservation: GangReservation) -> None:
        had_to_kill = await reservation.stop()
        self._deliver(reservation)
        if self._is_closed or reservation.is_lost:
            return
        cut_short = [call for call in self._calls if call.attempt]
        # Only an exception in a call on one rank, with nothing else running, leaves the processes as they are.
        afresh = had_to_kill or reservation.aborted or bool(reservation.losses)
        afresh = afresh or any(call.by_rank for call in cut_short)
        if all(call.chunk.has_retry_left for call in cut_short):
            for call in cut_short:
                call.attempt = None
                call.chunk.use_retry()
        else:
            await self._give_up(reservation, cut_short, afresh)
        if afresh and not reservation.is_lost:
            await reservation.renew()
        else:
            reservation.calls, reservation.raised = [], []
        reservation.wake()

    async def _give_up(self, reservation: GangReservation, cut_short: list[QueuedGangCall], afresh: bool) -> None:
        if loss := reservation.first_loss:
            chunk = next((call for call in cut_short if loss.rank in call.ranks), cut_short[0]).chunk
            self._fail_all(await _death(reservation, chunk, "Every rank starts afresh"))
            return
        for call in cut_short:
            if call.attempt and call.attempt.error:
                self._calls.remove(call)
                call.chunk.handler.abandon(call.attempt.error)
        if afresh and reservation.raised:
            first = reservation.raised[0]
            assert first.error is not None
            where = f" on rank {first.ranks[0]}" if len(first.ranks) == 1 else ""
            self._fail_all(unopened.amended(first.error, partial(_given_up, first.chunk.label, where)))

    def _fail_all(self, error: Failure) -> None:
        """Calls that wait count on what the ranks held, and on the calls made on other ranks."""
        calls, self._calls = self._calls, []
        for call in calls:
            call.chunk.handler.abandon(error)


def _given_up(label: str, where: str, cause: BaseException) -> TeamsterError:
    reason = f"{label} raised {cause!r}{where}"
    error = TeamsterError(f"this call was given up, and every rank starts afresh, because {reason}")
    error.__cause__ = cause
    return error


async def _death(reservation: GangReservation, chunk: TaskChunk, advice: str) -> TaskDied:
    label, diagnosis = await reservation.diagnose(chunk)
    return TaskDied(describe(label, chunk, diagnosis, RetryDecision(None, advice)), diagnosis.cause)
