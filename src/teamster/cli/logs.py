"""`teamster logs`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from teamster.cli.output import print_json, remark
from teamster.cli.runs import Runs, read_run, refresh
from teamster.display.text import harmless
from teamster.journal.outputs import Stretch, names_run_in, stretches_of
from teamster.journal.state import Batch, RunState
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
    printer = Printer(headed=branch is None)
    if follow and live and _follow(read_run(runs.named(live[0].name), True), group, branch, printer):
        return

    found = [read_run(runs.named(run_name), keep_batches=True)] if run_name else runs.each(keep_batches=True)
    stretches = _search(runs, iter(found), group, branch, None if live else doubt)
    if as_json:
        print_json([_record(stretch) for stretch in stretches])
    elif not [stretch for stretch in stretches if printer.show(stretch, is_alone=len(stretches) == 1)]:
        so_far = " so far" if live else ""
        remark(f"`{branch or group}` wrote nothing to standard output or standard error{so_far}")


def _proper_name(runs: Runs, target: str, label: str) -> tuple[str, ConfigError | None]:
    """A branch may be named by its position too. One that the store does not know may yet be in a journal."""
    try:
        if manifest := Store(Layout.under(runs.directory)).manifest(target):
            return branch_name(target, manifest.labels, position_in(manifest, target, label)), None
    except ConfigError as error:
        return f"{target}[{label}]", error
    return f"{target}[{label}]", None


def _will_run(run: RunState, group: str) -> bool:
    return any(t.state in ("waiting", "queued", "running") for t in summarize_targets(run, [group], time.time()))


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


def _follow(run: RunState, group: str, branch: str | None, printer: "Printer") -> bool:
    """Returns whether this run ran it at all."""
    watched: list[Batch] = []
    taken, has_run, sizes = 0, False, dict[Path, int]()
    while True:
        watched += [batch for batch in run.batches[taken:] if batch.start.group == group]
        taken = len(run.batches)
        stretches = [stretch for stretch in stretches_of(run, watched) if branch in (None, stretch.name)]
        for stretch in stretches:
            # What was in the log before the journal was read cannot be the next call's.
            printer.show(stretch, up_to=sizes.get(stretch.file, 0) if stretch.is_running else None, is_alone=True)
        own = [batch for batch in watched if branch is None or branch in names_run_in(batch)]
        has_run |= bool(own)
        succeeded = branch and any(batch.end and batch.end.done and not batch.end.failed for batch in own)
        if succeeded or not run.is_live or not _will_run(run, group):
            return has_run
        watched = [batch for batch in watched if batch.end is None]
        time.sleep(FOLLOW_INTERVAL)
        sizes = {stretch.file: _size(stretch.file) for stretch in stretches if stretch.is_running}
        refresh(run)


class Printer:
    """Passes the bytes on as they are, each once, under a heading where they could be another task's."""

    def __init__(self, headed: bool) -> None:
        self._headed = headed
        self._printed: dict[tuple[Path, int], int] = {}
        self._last: tuple[Path, int] | None = None
        self._ends_line = True

    def show(self, stretch: Stretch, is_alone: bool, up_to: int | None = None) -> bool:
        key, out = (stretch.file, stretch.start), sys.stdout.buffer
        position = before = self._printed.get(key, stretch.start)
        for chunk in _chunks(stretch, position, stretch.end if up_to is None else up_to):
            needs_heading = self._last or not is_alone or (self._headed and "[" in stretch.name)
            if key != self._last and needs_heading:
                attempt = f", attempt {stretch.attempt}" if stretch.attempt > 1 else ""
                heading = harmless(f"==> {stretch.name}{attempt} (run {stretch.run[-8:]}) <==\n")
                out.write(b"\n" * (not self._ends_line) + heading.encode())
            out.write(chunk)
            self._last, self._ends_line, position = key, chunk.endswith(b"\n"), position + len(chunk)
        out.flush()
        self._printed[key] = position
        return position > before


def _record(stretch: Stretch) -> dict[str, object]:
    text = b"".join(_chunks(stretch, stretch.start, stretch.end)).decode(errors="replace")
    return {
        "name": stretch.name,
        "run": stretch.run,
        "attempt": stretch.attempt,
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
