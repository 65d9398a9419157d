"""`autosize`: gives calls the memory and duration that their history suggests, and more when that was too little."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from teamster.history.queue_waits import QueueWaits
from teamster.history.sizing import Guess, SizePlan, after_running_out
from teamster.history.targets import History, Subject, TargetHistory
from teamster.journal.events import Notice, Size, SizesChosen, TaskLost
from teamster.journal.log import Journal
from teamster.model.resources import Resources
from teamster.model.units import format_memory, format_time
from teamster.model.work import Stage
from teamster.scheduler.chunks import Autosized, TaskChunk
from teamster.scheduler.guessed_requests import GuessedRequests, PoolRules, as_guessed
from teamster.scheduler.held.records import inputs_of
from teamster.scheduler.queue import TaskQueue
from teamster.scheduler.retries import Diagnosis, RetryDecision
from teamster.scheduler.workers import RunningBatch

_FORGIVEN_MISSES = 2
_MAX_MISS_RATE = 0.1
"""While more of a target's calls than this have had too little, the others get no less than was asked."""
_REST_AFTER_RESIZING = 20
"""As a multiple of the time that it took, so that a long queue of short calls cannot occupy the driver."""
_FEW_WAITING = 200
"""A look at no more calls than this needs no rest."""
_WAIT_ELSEWHERE = 600.0
"""Calls that a guess has moved wait there for so long, and for twice the usual wait of their own pool."""
_LOOK_INTERVAL = 10.0
_SLACK = 1.25
"""A peak below this multiple of the reservation is recorded as the reservation."""
_NO_GUESS = Guess(None, None)


@dataclass(eq=False, slots=True)
class _Target:
    """How the guesses for one target or function have fared in this run."""

    group: str
    history: TargetHistory
    asked: Resources
    had_history: bool
    plan: SizePlan | None = None
    succeeded: int = 0
    missed: int = 0
    unexplained: int = 0
    """Calls that failed with a guess and passed with more, though their peak was below the guess."""
    sizes: set[tuple[int | None, float | None]] = field(default_factory=set)
    """The guesses that calls have run with."""
    planned: set[tuple[int | None, float | None]] = field(default_factory=set)
    """Those that the present plan has made."""

    def misses_more_than(self, part: float) -> bool:
        return self.missed > max(_FORGIVEN_MISSES, part * self.succeeded)


class Autosizer:
    """Owns the plans for the targets that are autosized, and the history of functions. On the scheduler's thread."""

    def __init__(self, directory: Path, rules: PoolRules, waits: QueueWaits, journal: Journal) -> None:
        self._functions = History(directory / "task-history")
        self._rules, self._waits, self._journal = rules, waits, journal
        self._targets: dict[TargetHistory, _Target] = {}
        self._requests: dict[Resources, GuessedRequests] = {}
        self._last: tuple[Resources, GuessedRequests] | None = None
        self._outdated: set[TargetHistory] = set()
        """Those whose waiting calls may now deserve other sizes."""
        self._unreported: dict[_Target, None] = {}
        self._stalled_since: dict[TaskQueue, float] = {}
        """For the queues that a guess has moved to another pool, and of which no call runs."""
        self._rested_at = self._next_look = 0.0
        self._guesses_memory = True
        self._has_told_why_not = False

    # Choosing

    def size(self, chunk: TaskChunk) -> None:
        """For a call that is about to wait. One that has had an attempt keeps what it was given after that."""
        if chunk.function is None or chunk.attempt > 1 or (chunk.autosized and chunk.autosized.misses):
            if chunk.autosized and self._requests_for(chunk.autosized.asked).is_moved_in_vain(chunk.resources):
                self.give_up_guess(chunk)
            return
        asked = chunk.autosized.asked if chunk.autosized else chunk.resources
        if chunk.subject is None:
            # One function, such as `tm.shell`, may do very different work, which the requests then show.
            history = self._functions.of(f"{chunk.function.name} {asked.cores} {asked.memory}", b"")
            held = sum(record.size for record in inputs_of(chunk).values())
            chunk.subject = Subject(history, int(chunk.row_size) + sum(len(blob.data) for blob in chunk.blobs) + held)
        chunk.resources, chunk.autosized = self._choose(chunk.info.group, chunk.subject, asked)

    def adopt(self, chunk: TaskChunk) -> None:
        """An earlier driver has started the call, perhaps with a guess."""
        asked = chunk.own_resources
        self.size(chunk)
        chunk.resources, chunk.autosized = asked, Autosized(asked, is_guess=True, may_cause_errors=True)

    def _choose(self, group: str, subject: Subject, asked: Resources) -> tuple[Resources, Autosized]:
        history = subject.history
        if (target := self._targets.get(history)) is None:
            target = self._targets[history] = _Target(group, history, asked, history.evidence() is not None)
            self._unreported[target] = None
        guess = _NO_GUESS
        if evidence := history.evidence():
            if target.plan is None or target.plan.evidence is not evidence:
                target.plan, target.planned = SizePlan(evidence), set()
            if target.misses_more_than(_MAX_MISS_RATE / 2):  # the branches no longer take what they took
                subject = Subject(history, subject.input_size)
            guess = target.plan.guess(subject, asked)
            if target.misses_more_than(_MAX_MISS_RATE):
                guess = Guess(guess.memory if (guess.memory or 0) > (asked.memory or 0) > 0 else None, None)
        if not self._guesses_memory:
            guess = Guess(None, guess.duration)
            self._tell_why_memory_is_as_asked()
        resources, autosized = self._requests_for(asked).with_guess(guess, is_midway=not target.had_history)
        if autosized.is_guess and (size := (resources.memory, resources.duration)) not in target.planned:
            target.planned.add(size)
            self._unreported[target] = None
        return resources, autosized

    def as_expected(self, stages: Sequence[Stage]) -> list[Stage]:
        """With the requests that their tasks are likely to get, since jobs are ordered ahead for those."""
        begun = {target.group: target for target in self._targets.values()}
        expected = []
        for stage in stages:
            target = begun.get(stage.name)
            if target and target.misses_more_than(_MAX_MISS_RATE):
                expected.append(stage)
            else:
                is_midway = target is not None and not target.had_history
                expected.append(as_guessed(stage, self._requests_for, is_midway, self._guesses_memory))
        return expected

    def stop_guessing_memory(self) -> None:
        """Jobs limit address space. No peak tells how much of that a call needs, and a refusal leaves no trace."""
        if self._guesses_memory:
            self._guesses_memory, self._rested_at = False, 0.0
            self._outdated.update(self._targets)

    def _tell_why_memory_is_as_asked(self) -> None:
        if not self._has_told_why_not:
            self._has_told_why_not = True
            self._journal.write(Notice(text="autosize leaves memory as asked, because jobs here limit address space"))

    def _requests_for(self, asked: Resources) -> GuessedRequests:
        if self._last is None or self._last[0] is not asked:  # a request is slow to hash
            if asked not in self._requests:
                self._requests[asked] = GuessedRequests(asked, self._rules)
            self._last = asked, self._requests[asked]
        return self._last[1]

    def queues_to_resize(self, queues: Iterable[TaskQueue]) -> list[TaskQueue]:
        """Those with calls that would get another size if they were submitted again."""
        began = time.monotonic()
        if began >= self._next_look and (stalled := self._end_stalled_moves(queues, began)):
            return stalled
        if not self._outdated or began < self._rested_at:
            return []
        outdated, self._outdated = self._outdated, set()

        def would_change(chunk: TaskChunk) -> bool:
            state, subject = chunk.autosized, chunk.subject
            if not (state and subject and subject.history in outdated and chunk.is_queued):
                return False
            if state.misses or chunk.attempt > 1:
                return False
            return self._choose(chunk.info.group, subject, state.asked)[0] is not chunk.resources

        autosized = [queue for queue in queues if queue.route.task.autosize]
        found = [queue for queue in autosized if any(map(would_change, queue.chunks))]
        if sum(len(queue.chunks) for queue in autosized) > _FEW_WAITING:
            self._rested_at = time.monotonic() + _REST_AFTER_RESIZING * (time.monotonic() - began)
        return found

    def _end_stalled_moves(self, queues: Iterable[TaskQueue], now: float) -> list[TaskQueue]:
        """The other pool's queue may be down or crowded, and the user's own request would not have waited for it."""
        before, self._stalled_since, self._next_look = self._stalled_since, {}, now + _LOOK_INTERVAL
        stalled = []
        for queue in queues:
            state = queue.chunks[0].autosized if queue.chunks and not queue.running else None
            if not (state and state.is_guess and (requests := self._requests_for(state.asked)).is_moved(queue.route)):
                continue
            since = self._stalled_since[queue] = before.get(queue, now)
            usual = min(self._waits.typical(pool) or 0.0 for pool in requests.pools)
            if requests.may_move and now - since > _WAIT_ELSEWHERE + 2 * usual:
                requests.stop_moving()
                waited = f"{queue.group} has waited for {format_time(round(now - since))}"
                text = f"{waited} in pool {queue.route.shapes[0].pool!r}, which autosize chose, so it goes back"
                self._journal.write(Notice(text=f"{text} to pool {requests.pools[0]!r}"))
            if not requests.may_move:
                stalled.append(queue)
        return stalled

    # Learning

    def note_success(self, chunk: TaskChunk, calls: int) -> None:
        state = chunk.autosized
        assert state and chunk.subject
        target = self._targets[chunk.subject.history]
        target.succeeded += calls
        if chunk.subject.branch != b"":  # a target without branches has no other call to resize
            self._outdated.add(target.history)
        if state.is_guess and (size := (chunk.resources.memory, chunk.resources.duration)) not in target.sizes:
            target.sizes.add(size)
            self._unreported[target] = None

    def need_of(self, chunk: TaskChunk, batch: RunningBatch, peak: int) -> int:
        """The memory that history should have for a call that has succeeded in a batch with this peak, or 0."""
        state, reserved = chunk.autosized, batch.share.memory or batch.worker.memory_limit or 0
        assert state and chunk.subject
        if not self._guesses_memory:
            return 0
        target = self._targets[chunk.subject.history]
        if peak < state.too_little:  # such as under a limit on address space
            target.unexplained += 1
            if target.unexplained > _MAX_MISS_RATE * target.succeeded:
                target.history.raise_memory_floor(reserved or 2 * state.too_little)
        if reserved < (state.asked.memory or 0) or not reserved:
            return peak
        # Otherwise a task that fills whatever it is given, or that maps a large file, would get more in every run.
        return min(peak, reserved) if peak < _SLACK * reserved or peak > (batch.worker.memory_limit or peak) else peak

    # After a miss

    def retries_as_asked(self, chunk: TaskChunk, batch: RunningBatch) -> bool:
        """A call has raised. A program that was refused memory can fail in any way, so a guess gets the blame."""
        if not (chunk.autosized and chunk.autosized.may_cause_errors):
            return False
        given = format_memory(chunk.resources.memory) if chunk.resources.memory else "the size"
        self._miss(chunk, None, lacked_memory=True)
        chunk.attempt += 1
        job = batch.worker.connected.job
        self._journal.write(
            TaskLost(
                group=chunk.info.group,
                label=chunk.label,
                pool=batch.worker.shape.pool,
                job=job.label,
                cause="unknown",
                message=f"{chunk.label} raised an exception with {given} that autosize chose",
                remedy="in case that was too little, it runs again as it was asked for",
            )
        )
        return True

    def decide_retry(self, chunk: TaskChunk, diagnosis: Diagnosis) -> RetryDecision | None:
        """None if no guess can be the cause of a death. The usual rules then apply, to the call as this leaves it."""
        state, had, cause = chunk.autosized, chunk.resources, diagnosis.cause
        if not (state and state.is_guess) or cause in ("preempted", "node", "cancelled"):
            return None
        asked = state.asked
        if cause == "memory" and asked.memory and (had.memory or 0) > asked.memory:
            self._miss(chunk, None, lacked_memory=True)
            chunk.resources = replace(asked, memory=had.memory)
            return None
        if cause == "memory" and had.memory and had.memory != asked.memory:
            memory = after_running_out(had.memory, diagnosis.peak_memory, state.misses, asked.memory)
            duration = had.duration if had.duration_is_learnt else None
            self._miss(chunk, Guess(memory, duration) if memory else None, lacked_memory=True)
        elif cause in ("walltime", "unknown") or state.may_cause_errors:
            self._miss(chunk, None, lacked_memory=cause != "walltime")
        else:
            self._miss(chunk, None, lacked_memory=False, counts=False)
            return None
        larger, chunk.resources = chunk.resources, had  # the death is told with what the call had
        remedy = "as it was asked for" if larger is asked else f"with {format_memory(larger.memory or 0)}"
        return RetryDecision(larger, f"autosize had chosen its size, so it runs again {remedy}")

    def give_up_guess(self, chunk: TaskChunk) -> bool:
        """Jobs of its size cannot be had. False if that is the size that was asked for."""
        if not (chunk.autosized and chunk.autosized.is_guess):
            return False
        self._miss(chunk, None, lacked_memory=False, counts=False)
        return True

    def _miss(self, chunk: TaskChunk, guess: Guess | None, lacked_memory: bool, counts: bool = True) -> None:
        before = chunk.autosized
        assert before and chunk.subject
        too_little = max(before.too_little, (chunk.resources.memory or 0) if lacked_memory else 0)
        if counts and not before.misses:
            target = self._targets[chunk.subject.history]
            target.missed += 1
            target.sizes.add((chunk.resources.memory, chunk.resources.duration))
            self._outdated.add(target.history)
            self._unreported[target] = None
        chunk.resources, state = self._requests_for(before.asked).with_guess(guess or _NO_GUESS, is_midway=False)
        chunk.autosized = state._replace(misses=before.misses + 1, too_little=too_little)

    # Telling and keeping

    def report(self) -> None:
        targets, self._unreported = self._unreported, {}
        if targets:
            self._journal.write_all([_event_for(target) for target in targets])

    def close(self) -> None:
        self.report()
        self._functions.save()


def _event_for(target: _Target) -> SizesChosen:
    asked, sizes = target.asked, target.sizes | target.planned
    memory = sorted({memory for memory, _ in sizes if memory and memory != asked.memory})
    seconds = sorted({seconds for _, seconds in sizes if seconds and seconds != asked.duration})
    evidence = target.plan and target.plan.evidence
    return SizesChosen(
        group=target.group,
        asked=Size.of(asked),
        memory=(memory[0], memory[-1]) if memory else None,
        seconds=(seconds[0], seconds[-1]) if seconds else None,
        basis=evidence.basis if evidence else None,
        calls=len(evidence.samples) if evidence else 0,
        retried=target.missed,
    )
