"""What a run tells the journal, and what it says when it has failed."""

import re
import shlex
import subprocess
import traceback
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from teamster.display.text import a_few
from teamster.journal.events import BranchNoted, Notice, TargetFailed, TargetProgress, TargetsPlanned
from teamster.journal.log import Journal
from teamster.model.errors import NoPoolFits, PipelineFailed, TaskDied
from teamster.model.units import counted
from teamster.pipeline.plan.selection import Demand
from teamster.pipeline.plan.state import UP_TO_DATE, TargetState, describe_error, shown_names
from teamster.store.records import State, storable
from teamster.values.wire import RemoteTraceback

_MAX_NOTICES = 5
_MAX_FAILURE_EVENTS = 200
_MAX_NOTE_EVENTS = 200
MAX_LISTED = 10
_LONGEST_TRACEBACK = 20_000
_OWN_FRAME = re.compile(rf'^  File "{re.escape(str(Path(__file__).parents[2]))}/.*\n(?:    .*\n)*', re.MULTILINE)


class Unplaceable(NoPoolFits, PipelineFailed):
    """A run whose only failures are targets that fit no pool."""


class Reporter:
    """Writes progress and messages to the journal. It limits how many messages each target can give."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._notices: Counter[tuple[str, str]] = Counter()
        self._warnings: set[tuple[str, str]] = set()
        self._failed: set[str] = set()
        self._failure_events: Counter[str] = Counter()
        self._notes: dict[tuple[str, str], set[str]] = {}

    def planned(self, targets: Iterable[TargetState]) -> None:
        listed = [target for target in targets if target.definition.picked_from is None]
        self._journal.write(TargetsPlanned(targets={target.name: shown_names(target.upstream) for target in listed}))

    def progress(self, targets: Iterable[TargetState], demand: Demand | None) -> None:
        listed = [target for target in targets if target.definition.picked_from is None]
        if listed:
            self._journal.write_all([_progress_of(each, demand.needed(each) if demand else None) for each in listed])

    def noted(self, target: TargetState, position: int) -> None:
        """Report that a branch raised `tm.Skip`, or that its group lacks members."""
        name = target.name_at(position)
        if position in target.skips and self._note(target.name, name, "skipped", target.why_skipped(position)):
            self.say(target.name, f"`{name}` was skipped: {target.why_skipped(position)}")
        if position in target.gaps and self._note(target.name, name, "incomplete", target.gaps[position]):
            self.say(target.name, f"`{name}`: {target.gaps[position]}", "warning")

    def _note(self, target: str, name: str, kind: Literal["skipped", "incomplete"], text: str) -> bool:
        said = self._notes.setdefault((target, kind), set())
        if name in said or len(said) >= _MAX_NOTE_EVENTS:
            return False
        said.add(name)
        self._journal.write(BranchNoted(target=target, label=name, kind=kind, text=storable(text)))
        return True

    def left_outdated(self, targets: Iterable[TargetState]) -> None:
        names = shown_names(target for target in targets if any(state not in UP_TO_DATE for state in target.states))
        if names:
            listed = a_few([f"`{name}`" for name in names], MAX_LISTED)
            self._journal.write(Notice(text=f"Branches that were not asked for are still outdated in {listed}"))

    def say(self, target: str, text: str, level: Literal["info", "warning"] = "info") -> None:
        self._notices[target, level] += 1
        if self._notices[target, level] <= _MAX_NOTICES:
            self._journal.write(Notice(text=storable(text), level=level))
        elif self._notices[target, level] == _MAX_NOTICES + 1:
            self._journal.write(
                Notice(text=f"`{target}` has more messages like this, which are not shown", level=level)
            )

    def warned(self, target: str, name: str, warning: str) -> None:
        if self._notices[target, "warning"] <= _MAX_NOTICES and (target, warning) not in self._warnings:
            self._warnings.add((target, warning))
            self.say(target, f"`{name}`: {warning}", "warning")

    def failed(self, target: str, name: str, error: BaseException) -> None:
        if self._failure_events[target] < _MAX_FAILURE_EVENTS and name not in self._failed:
            self._failure_events[target] += 1
            self._failed.add(name)
            cause = error.cause if isinstance(error, TaskDied) else None
            event = TargetFailed(
                target=target, label=name, error=describe_error(error), traceback=traceback_of(error), cause=cause
            )
            self._journal.write(event)


def _progress_of(target: TargetState, needed: set[int] | None) -> TargetProgress:
    """`needed` has the branches that count, if the run was asked for only some."""
    states = target.states
    if needed is not None and target.branched:
        states = bytearray(states[position] for position in needed | target.errors.keys() if states)
    count = states.count
    unsettled = count(State.WAITING) + count(State.OUTDATED)
    failed = len(target.errors)
    total = None
    if target.expanded:
        total = len(states) - count(State.REPLACED)
    elif target.outcome or not target.branched:
        total = 1
    unbuilt = count(State.FAILED) + count(State.BLOCKED) + count(State.LEFT_OUT)
    no_value = count(State.SKIPPED)
    if target.outcome is State.SKIPPED:
        no_value += 1
    elif target.outcome:
        unbuilt += 1
    awaited = [] if target.finished else [other for other in target.upstream if not other.finished]
    return TargetProgress(
        target=target.name,
        total=total,
        built=target.built,
        skipped=max(count(State.DONE) - target.built, 0),
        failed=failed,
        blocked=unbuilt - failed,
        upstream=shown_names(awaited) if awaited else [],
        no_value=no_value,
        not_asked=target.unsettled - unsettled,
    )


def traceback_of(error: BaseException) -> str:
    """Without the frames that lead to the user's code. Empty if that leaves none."""
    remote = error.__cause__ if isinstance(error.__cause__, RemoteTraceback) else None
    whole = str(remote).partition("\n\n")[2] if remote else "".join(traceback.format_exception(error))
    text = _OWN_FRAME.sub("", "\n".join(storable(line) for line in whole.splitlines()))
    if '\n  File "' not in text:
        return ""
    return text if len(text) <= _LONGEST_TRACEBACK else f"...{text[-_LONGEST_TRACEBACK:]}"


def without_command_output(trace: str, error: BaseException) -> str:
    """For a traceback that `failure_of`'s message follows, since that repeats a failed command and its output."""
    is_repeated = isinstance(error, subprocess.CalledProcessError) and str(error) in describe_error(error)
    return trace.replace(f": {error}", "") if is_repeated else trace


def failure_of(
    targets: Collection[TargetState], failures: dict[str, BaseException], demand: Demand | None
) -> PipelineFailed:
    failure = _failure_by_name(targets, failures, demand)
    reword = next(iter(targets)).definition.graph.reword_failure
    return reword(failure) if reword else failure


def _failure_by_name(
    targets: Iterable[TargetState], failures: dict[str, BaseException], demand: Demand | None
) -> PipelineFailed:
    first = next(iter(failures))
    lines = [f"{counted(len(failures), 'task')} failed:"]
    for name in list(failures)[:MAX_LISTED]:
        lines.append(f"  {name}: " + describe_error(failures[name]).replace("\n", "\n    "))
    if len(failures) > MAX_LISTED:
        lines.append(f"  and {len(failures) - MAX_LISTED:,} more")
    left_out, unbuilt = [], []
    for target in targets:
        if target.definition.picked_from is not None:
            continue
        left_out += [
            target.name_at(position) for position, state in enumerate(target.states) if state == State.LEFT_OUT
        ]
        if demand is not None and target.expanded:
            is_built = all(
                target.states[position] in (*UP_TO_DATE, State.LEFT_OUT) for position in demand.needed(target)
            )
        else:
            is_built = target.finished and target.usable
        if not target.errors and not is_built:
            unbuilt.append(target.name)
    if left_out:
        lines.append(f"Left out: {a_few(left_out, MAX_LISTED)}")
    if unbuilt:
        lines.append(f"Not built: {a_few(unbuilt, MAX_LISTED)}")
    if all(isinstance(error, NoPoolFits) for error in failures.values()):
        return Unplaceable("\n".join(lines), failures)
    lines.append(f"Finished work is stored. To replay a failure under pdb: teamster debug {shlex.quote(first)}")
    return PipelineFailed("\n".join(lines), failures)
