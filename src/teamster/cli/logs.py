"""`teamster logs`."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from teamster.cli.output import print_json, remark
from teamster.cli.runs import Runs
from teamster.display.text import a_few, harmless
from teamster.journal.folder import cannot_read, key_of
from teamster.journal.outputs import LogRange, log_ranges_of, names_run_in
from teamster.journal.state import BatchRecord, LossRecord, RunState
from teamster.journal.summary import summarize_targets
from teamster.model.config import load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.runs.liveness import read_run, refresh
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.patterns import BranchPattern
from teamster.store.projects import layout_for
from teamster.store.reading import branch_name, latest_manifest, positions_in, split_name
from teamster.store.records import State

FOLLOW_INTERVAL = 0.3
_CHUNK = 2**20
_MAX_FAILURES = 10


def show_logs(runs: Runs, name: str, run_name: str | None, follow: bool, as_json: bool) -> None:
    if follow and as_json:
        raise ConfigError("--json prints what there is and ends; leave out either it or --follow")
    candidates = [read_run(runs.named(run_name))] if run_name else runs.live()
    wanted = _Wanted(runs, name)
    live = [run for run in candidates if _will_run(run, wanted.group)]
    if follow and live and _follow(followed := read_run(runs.named(live[0].name), keep_batches=True), wanted):
        show_failures(_failures_in(followed, wanted.group, wanted))
        return

    found = [read_run(runs.named(run_name), keep_batches=True)] if run_name else runs.each(keep_batches=True)
    ranges, ran, failures = _search(runs, found, wanted)
    if not run_name:
        _check_for_lost_logs(runs, wanted, ran, is_live=bool(live))
    elif not ran:
        raise wanted.unknown or TeamsterError(f"run {run_name} has not started a task of `{wanted.name}`")
    if as_json:
        print_json([_record(log) for log in ranges])
        return
    printer = Printer(headed=len({_source(log) for log in ranges}) > 1)
    if not sum(map(printer.show, ranges)) and all(os.access(log.file, os.R_OK) for log in ranges):
        so_far = " so far" if live else ""
        remark(f"`{wanted.name}` wrote nothing to standard output or standard error{so_far}")
    show_failures(failures)


def show_failures(failures: Sequence[LossRecord]) -> None:
    """On standard error, since standard output holds only what the tasks wrote."""
    for failure in failures[:_MAX_FAILURES]:
        text = (failure.traceback or failure.error).rstrip()
        print(harmless(f"`{failure.name}` failed:\n{text}"), file=sys.stderr)
    if len(failures) > _MAX_FAILURES:
        remark(f"{len(failures) - _MAX_FAILURES:,} more failed; name one to see its error")


class _Wanted:
    """The tasks that a name stands for. A branch that the store does not know may yet be in a journal."""

    def __init__(self, runs: Runs, name: str) -> None:
        self.group, label = split_name(name)
        self.name = self.group if label is None else f"{self.group}[{label}]"
        self.is_one_branch = label is not None
        self.unknown: ConfigError | None = None
        """Why the store finds no such branch."""
        self.stored: set[str] = set()
        """Those that have a stored result."""
        self._pattern: BranchPattern | None = None
        store = Store(_layout_of(runs))
        self.groups = [self.group, *store.former_names(self.group)]
        if label is not None and (pattern := BranchPattern(label)).has_wildcard:
            self._pattern, self.is_one_branch = pattern, False
        manifest = latest_manifest(store, self.group)
        if manifest is None:
            return
        positions: Sequence[int] = range(len(manifest.states))
        if label is not None:
            try:
                positions, by_pattern = positions_in(manifest, self.group, label)
            except ConfigError as error:
                self.unknown = error
                return
            if not by_pattern:  # it may have been named by its position
                self.name = branch_name(self.group, manifest.labels, positions[0])
                self._pattern, self.is_one_branch = None, True
        self.stored = {
            branch_name(self.group, manifest.labels, position) if manifest.branched else self.group
            for position in positions
            if manifest.states[position] == State.DONE
        }

    def present_name(self, name: str) -> str:
        """That of a task which may have run before its target was renamed."""
        group, bracket, rest = name.partition("[")
        return self.group + bracket + rest if group in self.groups else name

    def includes(self, name: str) -> bool:
        if self._pattern is not None:
            return self._pattern.matches(name.partition("[")[2][:-1])
        return not self.is_one_branch or self.present_name(name) == self.name


def _layout_of(runs: Runs) -> Layout:
    return layout_for(replace(load_config(runs.project), directory=runs.directory))


def _will_run(run: RunState, group: str) -> bool:
    return any(target.is_due for target in summarize_targets(run, [group], time.time()))


def _failures_in(run: RunState, group: str, wanted: _Wanted) -> list[LossRecord]:
    return [failure for failure in run.failures.values() if failure.target == group and wanted.includes(failure.name)]


def _search(
    runs: Runs, latest_first: Iterable[RunState], wanted: _Wanted
) -> tuple[list[LogRange], set[str], list[LossRecord]]:
    """For each branch, the output and any failure of the last run that ran it. Also the names that some run has run."""
    ranges: list[LogRange] = []
    failures: list[LossRecord] = []
    groups: set[str] = set()
    ran: set[str] = set()
    total = None
    for run in latest_first:
        groups.update(run.groups)
        group = next((name for name in wanted.groups if name in run.groups), None)
        if group is None:
            continue
        batches = [batch for batch in run.batches if batch.start.group == group]
        new = [log for log in log_ranges_of(run, batches) if wanted.present_name(log.name) not in ran]
        ranges[:0] = [log for log in new if wanted.includes(log.name) and log.end != log.start]
        names = [name for batch in batches for name in names_run_in(batch) or [group]]
        ran_here = {wanted.present_name(name) for name in names if wanted.includes(name)} - ran
        failures[:0] = [each for each in _failures_in(run, group, wanted) if wanted.present_name(each.name) in ran_here]
        ran |= ran_here
        progress = run.groups[group].progress
        total = 1 if wanted.is_one_branch else total or (progress and progress.total)
        ran_all = batches and (progress is None or progress.built + progress.failed == progress.total)
        if ran_all or (total and len(ran) >= total):
            break
    if not groups and not wanted.stored:
        raise TeamsterError(runs.none_yet)
    if groups.isdisjoint(wanted.groups) and not wanted.stored:
        raise ConfigError(f"no run has had a target or function {wanted.group!r}; {suggest(wanted.group, groups)}")
    return ranges, ran, failures


def _check_for_lost_logs(runs: Runs, wanted: _Wanted, ran: set[str], is_live: bool) -> None:
    """A task that no journal knows is never said to have written nothing."""
    lost = sorted(wanted.stored - ran)
    gone = f"its run's folder is no longer in {runs.directory / 'runs'}"
    if any(folder.is_closed for folder in runs.folders):
        gone += ", or you may not read it"
    if ran:
        if lost:
            remark(f"there is no log of {a_few(lost)}: {gone}")
    elif wanted.unknown and not is_live:
        raise wanted.unknown
    elif lost:
        raise TeamsterError(f"there is no log of `{wanted.name}`: it needed no task, or {gone}")
    else:
        raise TeamsterError(f"no recorded run has started a task of `{wanted.name}`; `teamster why` may say more")


def _follow(run: RunState, wanted: _Wanted) -> bool:
    """Returns whether this run ran it at all."""
    watched: list[BatchRecord] = []
    printer = Printer(headed=False)
    sizes: dict[Path, int] = {}
    taken, has_run = 0, False
    while True:
        watched += [batch for batch in run.batches[taken:] if batch.start.group == wanted.group]
        taken = len(run.batches)
        ranges = [log for log in log_ranges_of(run, watched) if wanted.includes(log.name)]
        for log in ranges:
            printer.headed |= log.rank is not None or log.name != wanted.name
            # What was in the log before the journal was read cannot be the next call's.
            printer.show(log, up_to=sizes.get(log.file, 0) if log.is_running else None)
        own = [batch for batch in watched if any(map(wanted.includes, names_run_in(batch) or [wanted.group]))]
        has_run |= bool(own)
        ends = [batch.end for batch in own]
        succeeded = wanted.is_one_branch and all(ends) and any(end and end.done and not end.failed for end in ends)
        if succeeded or not run.is_live or not _will_run(run, wanted.group):
            return has_run
        watched = [batch for batch in watched if batch.end is None]
        time.sleep(FOLLOW_INTERVAL)
        sizes = {log.file: _size(log.file) for log in ranges if log.is_running}
        refresh(run)


class Printer:
    """Passes the bytes on as they are, each once, with a heading wherever their source changes."""

    def __init__(self, headed: bool) -> None:
        self.headed = headed
        """Whether the first source gets one too."""
        self._printed: dict[tuple[Path, int], int] = {}
        self._last: tuple[object, ...] | None = None
        self._ends_line = True

    def show(self, log: LogRange, up_to: int | None = None) -> int:
        """Returns how many bytes were new."""
        key, out = (log.file, log.start), sys.stdout.buffer
        position = before = self._printed.get(key, log.start)
        for chunk in _chunks(log, position, log.end if up_to is None else up_to):
            if _source(log) != self._last and (self._last or self.headed):
                attempt = f", attempt {log.attempt}" if log.attempt > 1 else ""
                rank = "" if log.rank is None else f", rank {log.rank}"
                heading = harmless(f"==> {log.name}{rank}{attempt} (run {key_of(log.run)}) <==\n")
                out.write(heading.encode() if self._ends_line else b"\n" + heading.encode())
            out.write(chunk)
            self._last, self._ends_line, position = _source(log), chunk.endswith(b"\n"), position + len(chunk)
        out.flush()
        self._printed[key] = position
        return position - before


def _source(log: LogRange) -> tuple[object, ...]:
    return log.name, log.run, log.attempt, log.rank, log.file


def _record(log: LogRange) -> dict[str, object]:
    text = b"".join(_chunks(log, log.start, log.end)).decode(errors="replace")
    return {
        "name": log.name,
        "run": log.run,
        "attempt": log.attempt,
        "rank": log.rank,
        "file": str(log.file),
        "text": text,
    }


def _chunks(log: LogRange, position: int, end: int | None) -> Iterator[bytes]:
    end = _size(log.file) if end is None else end
    if position >= end:
        return
    try:
        file = log.file.open("rb")
    except OSError as error:
        remark(f"the output of `{log.name}` is missing here: {cannot_read(log.file, error)}")
        return
    with file:
        file.seek(position)
        while chunk := file.read(min(end - file.tell(), _CHUNK)):
            yield chunk


def _size(file: Path) -> int:
    try:
        with file.open("rb") as opened:  # opening it makes NFS ask for its present size
            return opened.seek(0, 2)
    except OSError:
        return 0
