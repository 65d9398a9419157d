"""`teamster logs`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from teamster.cli.output import print_json, remark
from teamster.cli.runs import Runs, read_run, refresh
from teamster.display.text import harmless
from teamster.journal.folder import key_of
from teamster.journal.outputs import Stretch, names_run_in, stretches_of
from teamster.journal.state import BatchRecord, RunState
from teamster.journal.summary import summarize_targets
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.reading import branch_name, position_in, split_name

FOLLOW_INTERVAL = 0.3
_CHUNK = 2**20


def show_logs(runs: Runs, name: str, run_name: str | None, follow: bool, as_json: bool) -> None:
    if follow and as_json:
        raise ConfigError("--json prints what there is and ends; leave out either it or --follow")
    group, label = split_name(name)
    candidates = [read_run(runs.named(run_name))] if run_name else runs.live()
    live = [run for run in candidates if _will_run(run, group)]
    branch, doubt = (None, None) if label is None else _proper_name(runs, group, label)
    if follow and live and _follow(read_run(runs.named(live[0].name), True), group, branch):
        return

    found = [read_run(runs.named(run_name), keep_batches=True)] if run_name else runs.each(keep_batches=True)
    stretches = _search(runs, iter(found), group, branch, None if live else doubt)
    if as_json:
        print_json([_record(stretch) for stretch in stretches])
        return
    printer = Printer(headed=len({_source(stretch) for stretch in stretches}) > 1)
    if not sum(map(printer.show, stretches)):
        remark(f"`{branch or group}` wrote nothing to standard output or standard error{' so far' * bool(live)}")


def _proper_name(runs: Runs, target: str, label: str) -> tuple[str, ConfigError | None]:
    """A branch may be named by its position too. One that the store does not know may yet be in a journal."""
    try:
        if manifest := Store(Layout.under(runs.directory)).manifest(target):
            return branch_name(target, manifest.labels, position_in(manifest, target, label)), None
    except ConfigError as error:
        return f"{target}[{label}]", error
    return f"{target}[{label}]", None


def _will_run(run: RunState, group: str) -> bool:
    return any(target.is_due for target in summarize_targets(run, [group], time.time()))


def _search(
    runs: Runs, latest_first: Iterator[RunState], group: str, branch: str | None, doubt: ConfigError | None
) -> list[Stretch]:
    """For each branch, the output of the last run that ran it."""
    stretches: list[Stretch] = []
    groups: set[str] = set()
    seen: set[str] = set()
    has_run, total = False, None
    for run in latest_first:
        groups.update(run.groups)
        if group not in run.groups:
            continue
        batches = [batch for batch in run.batches if batch.start.group == group]
        own = [s for s in stretches_of(run, batches) if s.name not in seen and branch in (None, s.name)]
        stretches[:0] = [stretch for stretch in own if stretch.end != stretch.start]
        seen.update(name for batch in batches for name in names_run_in(batch))
        has_run |= bool(batches)
        progress = run.groups[group].progress
        total = total or (progress and progress.total)
        ran_all = batches and (progress is None or progress.built + progress.failed == progress.total)
        if ran_all or (branch in seen if branch else total and len(seen) >= total):
            break
    if not groups:
        raise TeamsterError(runs.none_yet)
    if group not in groups:
        raise ConfigError(f"no run has had a target or function {group!r}; {suggest(group, groups)}")
    if doubt and branch not in seen:
        raise doubt
    if not has_run:
        raise TeamsterError(f"no recorded run has started a task of `{group}`; `teamster why` may say more")
    return stretches


def _follow(run: RunState, group: str, branch: str | None) -> bool:
    """Returns whether this run ran it at all."""
    watched: list[BatchRecord] = []
    printer = Printer(headed=False)
    taken, has_run, sizes = 0, False, dict[Path, int]()
    while True:
        watched += [batch for batch in run.batches[taken:] if batch.start.group == group]
        taken = len(run.batches)
        stretches = [stretch for stretch in stretches_of(run, watched) if branch in (None, stretch.name)]
        for stretch in stretches:
            printer.headed |= stretch.rank is not None or (branch is None and stretch.name != group)
            # What was in the log before the journal was read cannot be the next call's.
            printer.show(stretch, up_to=sizes.get(stretch.file, 0) if stretch.is_running else None)
        own = [batch for batch in watched if branch is None or branch in names_run_in(batch)]
        has_run |= bool(own)
        ends = [batch.end for batch in own]
        succeeded = branch and all(ends) and any(end and end.done and not end.failed for end in ends)
        if succeeded or not run.is_live or not _will_run(run, group):
            return has_run
        watched = [batch for batch in watched if batch.end is None]
        time.sleep(FOLLOW_INTERVAL)
        sizes = {stretch.file: _size(stretch.file) for stretch in stretches if stretch.is_running}
        refresh(run)


class Printer:
    """Passes the bytes on as they are, each once, with a heading wherever their source changes."""

    def __init__(self, headed: bool) -> None:
        self.headed = headed
        """Whether the first source gets one too."""
        self._printed: dict[tuple[Path, int], int] = {}
        self._last: tuple[object, ...] | None = None
        self._ends_line = True

    def show(self, stretch: Stretch, up_to: int | None = None) -> int:
        """Returns how many bytes were new."""
        key, out = (stretch.file, stretch.start), sys.stdout.buffer
        position = before = self._printed.get(key, stretch.start)
        for chunk in _chunks(stretch, position, stretch.end if up_to is None else up_to):
            if _source(stretch) != self._last and (self._last or self.headed):
                attempt = f", attempt {stretch.attempt}" if stretch.attempt > 1 else ""
                rank = "" if stretch.rank is None else f", rank {stretch.rank}"
                heading = harmless(f"==> {stretch.name}{rank}{attempt} (run {key_of(stretch.run)}) <==\n")
                out.write(b"\n" * (not self._ends_line) + heading.encode())
            out.write(chunk)
            self._last, self._ends_line, position = _source(stretch), chunk.endswith(b"\n"), position + len(chunk)
        out.flush()
        self._printed[key] = position
        return position - before


def _source(stretch: Stretch) -> tuple[object, ...]:
    return stretch.name, stretch.run, stretch.attempt, stretch.rank, stretch.file


def _record(stretch: Stretch) -> dict[str, object]:
    text = b"".join(_chunks(stretch, stretch.start, stretch.end)).decode(errors="replace")
    return {
        "name": stretch.name,
        "run": stretch.run,
        "attempt": stretch.attempt,
        "rank": stretch.rank,
        "file": str(stretch.file),
        "text": text,
    }


def _chunks(stretch: Stretch, position: int, end: int | None) -> Iterator[bytes]:
    end = _size(stretch.file) if end is None else end
    if position >= end:
        return
    try:
        file = stretch.file.open("rb")
    except OSError as error:
        remark(f"the output of `{stretch.name}` in {stretch.file} cannot be read: {error.strerror}")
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
