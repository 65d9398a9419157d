"""What the progress display can show: a pipeline's run, or a `map`."""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from teamster.display.tables import by_state, pool_words, table, target_words, time_left_words
from teamster.display.text import Line, first_line
from teamster.journal.events import Event, Notice, TaskLost
from teamster.journal.log import Journal
from teamster.journal.state import RunState
from teamster.journal.summary import (
    TargetState,
    TargetSummary,
    expected_seconds_left,
    seconds_left,
    summarize_pools,
    summarize_targets,
)
from teamster.model.units import counted, format_time

Counts = Callable[[], tuple[str, int, int | None]]

_MAX_RETRY_MESSAGES = 5
"""For each target and cause: a lost job may take a hundred tasks with it."""


class JournalFeed:
    """One for each journal, so that it is read once and each notice is said once, whatever runs on its cluster."""

    def __init__(self, journal: Journal) -> None:
        self.run = RunState(journal.path)
        self._events: deque[Notice | TaskLost] = deque()
        self._retries = Counter[tuple[str, str]]()

    def on_event(self, event: Event) -> None:
        """This alone is called on the driver's event loop."""
        if isinstance(event, Notice | TaskLost):
            self._events.append(event)

    def messages(self, quiet: bool) -> list[Line]:
        lines: list[Line] = []
        while self._events:
            event = self._events.popleft()
            if isinstance(event, Notice):
                if event.level != "info" or not quiet:
                    lines.append([("teamster: ", "dim" if event.level == "info" else "yellow"), (event.text, "")])
            elif event.remedy and not quiet:
                self._retries[event.group, event.cause] += 1
                count, text = self._retries[event.group, event.cause], f"{first_line(event.message)}; {event.remedy}"
                if count > _MAX_RETRY_MESSAGES:
                    text = f"more tasks of `{event.group}` are tried again like this; `teamster report` lists them"
                if count <= _MAX_RETRY_MESSAGES + 1:
                    lines.append([("teamster: ", "yellow"), (text, "")])
        return lines


_FEEDS: WeakKeyDictionary[Journal, JournalFeed] = WeakKeyDictionary()


class ProgressView:
    """The lines that show one run or one `map`, made from the journal. It is used under the display's lock."""

    def __init__(self, journal: Journal, quiet: bool) -> None:
        self.journal, self.quiet = journal, quiet
        self.began = time.time()
        self.targets: list[TargetSummary] = []
        self.feed = _FEEDS.setdefault(journal, JournalFeed(journal))
        self._run = self.feed.run

    def refresh(self) -> None:
        if not self.quiet:
            with suppress(OSError):  # a run goes on even if its folder was deleted
                self._run.catch_up()
            self.targets = self._targets(time.time())

    def _targets(self, now: float) -> list[TargetSummary]:
        raise NotImplementedError

    def closing_lines(self) -> list[Line]:
        raise NotImplementedError

    @property
    def is_over(self) -> bool:
        return False

    @property
    def is_active(self) -> bool:
        """Until then nothing is drawn, so a run with nothing to do stays quick."""
        return bool(self.targets and (self._run.jobs or self._run.waits))

    def table(self, most: int, final: bool = False) -> list[Line]:
        pools = [pool for pool in summarize_pools(self._run) if (pool.pending or pool.running) and not final]
        return table([_stopped(target) for target in self.targets] if final else self.targets, pools, True, most)

    def finished_lines(self) -> list[Line]:
        """For a log: what has finished since it was last asked."""
        return []

    def summary_lines(self) -> list[Line]:
        """For a log: what is going on."""
        lines = [_named(target) for target in self.targets if target.state in ("running", "queued")][:20]
        pools = [pool for pool in summarize_pools(self._run) if pool.pending or pool.running]
        return lines + [[(f"pool {pool.name}: ", ""), *pool_words(pool)] for pool in pools]

    def _took(self) -> str:
        return format_time(time.time() - self.began)


class PipelineView(ProgressView):
    def __init__(self, journal: Journal, quiet: bool) -> None:
        super().__init__(journal, quiet)
        self._reported: set[str] = set()

    def _targets(self, now: float) -> list[TargetSummary]:
        run = self._run
        plan = run.plan if run.planned_at >= self.began else []
        busy = {batch.start.group for batch in run.running.values()} | {wait.group for wait in run.waits}
        return summarize_targets(run, [*plan, *sorted(busy.difference(plan))], now)

    @property
    def is_active(self) -> bool:
        return super().is_active and any(target.state != "current" for target in self.targets)

    def table(self, most: int, final: bool = False) -> list[Line]:
        lines = [] if final else self._time_left_lines()
        return super().table(max(most - len(lines), 1), final) + lines

    def summary_lines(self) -> list[Line]:
        return super().summary_lines() + self._time_left_lines()

    def _time_left_lines(self) -> list[Line]:
        words = time_left_words(expected_seconds_left(self._run, time.time()))
        return [[("in all: ", "dim"), *words]] if words else []

    def finished_lines(self) -> list[Line]:
        over = [t for t in self.targets if t.state in ("built", "failed") and t.name not in self._reported]
        self._reported.update(target.name for target in over)
        return [_named(target) for target in over]

    def closing_lines(self) -> list[Line]:
        targets = [_stopped(target) for target in self.targets if target.kind == "target"]
        if not targets:
            return []
        if all(target.state == "current" for target in targets):
            return [[(f"Everything is up to date ({counted(len(targets), 'target')}).", "green")]]
        is_whole = all(target.state in ("built", "current") for target in targets)
        verb = "Finished in" if is_whole else "Failed after" if any(t.failed for t in targets) else "Stopped after"
        return [[(f"{verb} {self._took()}", "green" if is_whole else "red"), (f". Targets: {by_state(targets)}.", "")]]


class MapView(ProgressView):
    def __init__(self, journal: Journal, counts: Counts) -> None:
        super().__init__(journal, quiet=False)
        self._counts = counts
        self.is_submitted = False
        """Until then, the counts may be complete for a moment."""

    def _targets(self, now: float) -> list[TargetSummary]:
        name, finished, total = self._counts()
        group = self._run.groups.get(name)
        running = len(group.running) if group else 0
        running = running if total is None else min(running, total - finished)
        waiting = 0 if total is None else total - finished - running
        left = seconds_left(group, total - finished, now) if group and total else None
        state: TargetState = "built" if finished == total else "running" if running else "queued"
        return [TargetSummary(name, "function", state, total, finished, 0, running, waiting, 0, 0, [], [], left)]

    @property
    def is_over(self) -> bool:
        _, finished, total = self._counts()
        return not self._run.is_live or (self.is_submitted and finished == total)

    def table(self, most: int, final: bool = False) -> list[Line]:
        return [] if final else super().table(most)

    def closing_lines(self) -> list[Line]:
        name, finished, total = self._counts()
        calls = counted(finished, "call") if total in (None, finished) else f"{finished:,} of {total:,} calls"
        return [[(f"{name}: ", "bold"), (f"{calls} in {self._took()}", "")]]


def _named(target: TargetSummary) -> Line:
    return [(f"{target.name}: ", "bold"), *target_words(target)]


def _stopped(target: TargetSummary) -> TargetSummary:
    """As it stands once the pipeline has stopped, which is before its cluster closes."""
    if not target.is_due:
        return target
    state = "failed" if target.failed else "unfinished"
    return replace(target, state=state, running=0, waiting=target.waiting + target.running, seconds_left=None)
