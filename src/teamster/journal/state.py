"""A run as its journal tells it. Progress, `status`, `why`, `logs` and the report all read this state."""

from collections import deque
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, structs

from teamster.journal import events
from teamster.journal.events import JobState, Output, Size, TargetProgress, Wait
from teamster.journal.log import JournalReader
from teamster.model.errors import Cause

Outcome = Literal["running", "finished", "failed", "interrupted", "died"]
_MAX_NOTICES = 50
_MAX_LOSSES = 1000


class JobRecord(Struct, eq=False):
    id: str
    pool: str
    size: Size
    nodes: int
    submitted: float
    state: JobState = "pending"
    reason: str = ""
    expected_start: float | None = None
    started: float | None = None
    ended: float | None = None

    @property
    def cores(self) -> int:
        return self.size.cores * self.nodes

    @property
    def gpus(self) -> int:
        return int(self.size.gpus) * self.nodes


class BatchRecord(Struct, eq=False, gc=False):
    start: events.BatchStarted
    end: events.BatchEnded | None = None
    """None while it runs, and for ever if the run ended first."""
    outputs: dict[int, Output] | None = None
    """By where each starts in the log."""


class PlainRecord(Struct, gc=False):
    """A stretch of time in which plain Dask tasks held some of a job."""

    job: str
    start: float
    end: float
    core_seconds: float
    gpu_seconds: float


class Group(Struct, eq=False):
    """The calls of one target, or of one function."""

    name: str
    dependencies: list[str] = field(default_factory=list)
    progress: TargetProgress | None = None
    """None for a function."""
    running: dict[int, BatchRecord] = field(default_factory=dict)
    done: int = 0
    failed: int = 0
    seconds: float = 0.0
    """For how long the calls that are done or failed held their slots."""
    abandoned: int = 0
    """Calls that were running or waiting when the run ended."""
    sizes: events.SizesChosen | None = None


class LossRecord(Struct, omit_defaults=True):
    """A task that failed, or an attempt that died and has a `remedy`."""

    target: str
    name: str
    error: str
    cause: Cause | None = None
    traceback: str = ""
    remedy: str | None = None


class BranchNote(Struct):
    """Why a branch was skipped, or which members its group lacks."""

    target: str
    name: str
    kind: Literal["skipped", "incomplete"]
    text: str


class RunState:
    """Owns what one journal has said so far. One thread uses it.

    Only with `keep_batches` does it grow with the number of calls.
    """

    def __init__(self, journal: Path, keep_batches: bool = False) -> None:
        self.journal = journal
        self.start = events.RunStarted(backend="", host="", pid=0, command=[])
        self.outcome: Outcome = "running"
        self.is_detached = False
        self.driver_job: str | None = None
        self.last_heard = self.start.time
        self.groups: dict[str, Group] = {}
        self.plan: list[str] = []
        """The targets of the latest pipeline: one cluster may run several in turn."""
        self.planned_at = 0.0
        self.time_left = events.TimeLeft()
        self.parameters: dict[str, str] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.open_jobs: dict[str, JobRecord] = {}
        self.running: dict[int, BatchRecord] = {}
        self.batches: list[BatchRecord] = []
        self.plain: list[PlainRecord] = []
        self.waits: list[Wait] = []
        self.ahead: list[events.JobsAhead] = []
        self.standing_warnings: list[str] = []
        self.failures: dict[str, LossRecord] = {}
        self.notes: dict[tuple[str, str], BranchNote] = {}
        self.retries: deque[LossRecord] = deque(maxlen=_MAX_LOSSES)
        self.notices: deque[events.Notice] = deque(maxlen=_MAX_NOTICES)
        self._keep_batches = keep_batches
        self._reader = JournalReader(journal)

    @property
    def name(self) -> str:
        return self.journal.parent.name

    @property
    def is_live(self) -> bool:
        return self.outcome == "running"

    def catch_up(self) -> None:
        for event in self._reader.new_events():
            self._apply(event)

    def end(self, outcome: Outcome) -> None:
        """Nothing is known of jobs and calls after the last event, so that is where they end."""
        if outcome != "finished":  # else the waits are only a second out of date
            for wait in self.waits:
                self.groups[wait.group].abandoned += wait.tasks
        self.outcome, self.waits, self.ahead, self.standing_warnings = outcome, [], [], []
        for job in self.open_jobs.values():
            job.ended = self.last_heard
        self.open_jobs.clear()
        self.running.clear()
        for group in self.groups.values():
            group.abandoned += len(group.running)
            group.running.clear()

    def _apply(self, event: events.Event) -> None:
        self.last_heard = event.time
        match event:
            case events.BatchStarted():
                batch = self.running[event.batch] = self._group(event.group).running[event.batch] = BatchRecord(event)
                if self._keep_batches:
                    self.batches.append(batch)
            case events.BatchEnded() if event.batch in self.running:
                self._end_batch(self.running.pop(event.batch), event)
            case events.OutputWritten() if event.batch in self.running:
                batch = self.running[event.batch]
                batch.outputs = (batch.outputs or {}) | {output.start: output for output in event.outputs}
            case events.PlainTasksRan():
                self._add_plain(event)
            case events.TargetProgress():
                self._group(event.target).progress = event
            case events.TimeLeft():
                self.time_left = event
            case events.SizesChosen():
                self._group(event.group).sizes = event
            case events.StandingWarnings():
                self.standing_warnings = event.texts
            case events.Waiting():
                self.waits, self.ahead = event.waits, event.ahead
                for wait in event.waits:
                    self._group(wait.group)
            case events.JobsSubmitted():
                for index, id in event.jobs.items():
                    token = f"{event.tag}.{index}"
                    if token not in self.jobs or not event.adopted:
                        self.jobs[token] = JobRecord(id, event.pool, event.size, event.nodes, event.time)
                    self.open_jobs[token] = self.jobs[token]
                    self.jobs[token].ended = None
            case events.JobGrew() if event.job in self.jobs:
                self.jobs[event.job].size = event.size
            case events.JobsChanged():
                self._change_jobs(event)
            case events.TaskLost():
                self._record_loss(event)
            case events.TargetFailed():
                self.failures[event.label] = LossRecord(
                    event.target, event.label, event.error, event.cause, event.traceback
                )
            case events.BranchNoted():
                self.notes[event.label, event.kind] = BranchNote(event.target, event.label, event.kind, event.text)
            case events.TargetsPlanned():
                self._plan(event.targets)
            case events.ParametersUsed():
                self.parameters = event.values
            case events.Notice():
                self.notices.append(event)
            case events.RunStarted():
                self.start = event
            case events.DriverChanged():
                self._change_driver(event)
            case events.RunEnded():
                self.end(event.outcome)

    def _change_driver(self, event: events.DriverChanged) -> None:
        self.start = structs.replace(self.start, host=event.host, pid=event.pid)
        self.is_detached, self.driver_job = True, event.job
        self.waits, self.ahead, self.standing_warnings = [], [], []
        for batch in self.running.values():
            self._end_batch(batch, events.BatchEnded(batch=batch.start.batch, done=0, time=event.time))
        self.running.clear()
        for job in self.open_jobs.values():
            job.ended = event.time
        self.open_jobs.clear()

    def _group(self, name: str) -> Group:
        if name not in self.groups:
            self.groups[name] = Group(name)
        return self.groups[name]

    def _end_batch(self, batch: BatchRecord, end: events.BatchEnded) -> None:
        batch.end, group = end, self.groups[batch.start.group]
        group.running.pop(end.batch, None)
        group.done += end.done
        group.failed += end.failed
        if end.done or end.failed:
            group.seconds += end.time - batch.start.time

    def _add_plain(self, event: events.PlainTasksRan) -> None:
        group, began = self._group(events.PLAIN_GROUP), event.time - event.seconds
        group.done += event.done
        group.failed += event.failed
        if self._keep_batches:
            for job, use in event.jobs.items():
                self.plain.append(
                    PlainRecord(job, began + use.start, began + use.end, use.core_seconds, use.gpu_seconds)
                )

    def _change_jobs(self, event: events.JobsChanged) -> None:
        for token in event.jobs:
            if job := self.open_jobs.get(token):
                job.state, job.reason, job.expected_start = event.state, event.reason, event.expected_start
                if job.started is None and event.state in ("starting", "running", "draining"):
                    job.started = event.time
                if event.state == "ended":
                    job.ended = event.time
                    del self.open_jobs[token]

    def _record_loss(self, event: events.TaskLost) -> None:
        loss = LossRecord(event.group, event.label, event.message, event.cause, remedy=event.remedy)
        if event.remedy:
            self.retries.append(loss)
            return
        self._group(event.group).failed += 1
        if len(self.failures) < _MAX_LOSSES:
            self.failures[event.label] = loss

    def _plan(self, targets: dict[str, list[str]]) -> None:
        if self.is_detached and self.plan:  # each of its drivers plans the same targets
            return
        self.plan, self.planned_at = list(targets), self.last_heard
        self.time_left = events.TimeLeft()
        self.failures = {name: failure for name, failure in self.failures.items() if failure.target not in targets}
        self.notes = {key: note for key, note in self.notes.items() if note.target not in targets}
        for name, dependencies in targets.items():
            self.groups[name] = Group(name, dependencies, TargetProgress(target=name))
