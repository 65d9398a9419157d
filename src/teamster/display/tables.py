"""Targets and pools in words: what live progress and `teamster status` both show."""

import os
import shlex
import time
from collections import Counter

from teamster.display.text import Line, Style, a_few, first_line, joined, moment, shortened
from teamster.journal.summary import PoolSummary, Summary, TargetState, TargetSummary
from teamster.model.units import counted, format_time

STATE_WORDS: dict[str, str] = {"current": "up to date", "unfinished": "not finished"}
_STYLES: dict[TargetState, Style] = {
    "running": "cyan",
    "failed": "red",
    "queued": "yellow",
    "blocked": "yellow",
    "unfinished": "yellow",
    "waiting": "dim",
    "built": "green",
    "current": "dim",
}
"""In the order in which they get a place on a screen that cannot hold them all."""
_BAR = 20
_WIDEST_NAME = 32
_MAX_FAILURES = 10


def target_words(target: TargetSummary) -> Line:
    if target.state == "waiting" and not (target.done or target.skipped or target.failed):
        return [(f"waits for {a_few(target.waits_for)}", "dim")]
    if target.kind == "target" and target.state == "queued" and target.total is None:
        return [("being checked", "dim")]
    if (
        target.kind == "target"
        and target.total in (None, 1)
        and not (target.running > 1 or target.no_value or target.not_asked)
    ):
        words = {"queued": "waits for a job", "blocked": "not tried, after a failure"} | STATE_WORDS
        state: Line = [(words.get(target.state, target.state), _STYLES[target.state])]
        return joined(state + time_left_words(target.seconds_left if target.running else None))
    done = "built" if target.kind == "target" else "done"
    counts: list[tuple[int, str, Style]] = [
        (target.done, done, "green"),
        (target.skipped, "up to date", "dim"),
        (target.no_value, "skipped", "dim"),
        (target.running, "running", "cyan"),
        (target.waiting, "waiting" if target.is_due else f"not {done}", "yellow"),
        (target.failed, "failed", "red"),
        (target.blocked, "not tried", "yellow"),
        (target.not_asked, "left outdated", "dim"),
    ]
    parts: Line = [(f"{count:,} {words}", style) for count, words, style in counts if count]
    parts += time_left_words(target.seconds_left)
    return joined(parts) or [("no branches" if target.kind == "target" else "none finished", "dim")]


def time_left_words(seconds: float | None) -> Line:
    return [(f"about {format_time(round(seconds))} left", "")] if seconds and seconds >= 1 else []


def pool_words(pool: PoolSummary) -> Line:
    parts: Line = []
    if pool.running:
        parts.append((f"{counted(pool.running, 'job')} running", "cyan"))
        parts.append((f"{pool.busy_cores:,} of {counted(pool.cores, 'core')} busy", ""))
    if pool.gpus:
        parts.append((f"{round(pool.busy_gpus, 3):,g} of {counted(pool.gpus, 'GPU')} busy", ""))
    if pool.pending:
        words = f"{counted(pool.pending, 'job')} pending" + (f" ({a_few(pool.reasons)})" if pool.reasons else "")
        if pool.expected_start:
            words += time.strftime(", expected %a %H:%M", time.localtime(pool.expected_start))
        parts.append((words, "yellow"))
    return joined(parts) or [(f"{counted(pool.ended, 'job')} used", "dim")]


def _bar(target: TargetSummary) -> Line:
    counts: list[tuple[int, Style]] = [
        (target.done + target.skipped + target.no_value, "green"),
        (target.failed, "red"),
    ]
    total = target.total or sum(count for count, _ in counts) + target.running + target.waiting
    if not total and target.state in ("built", "current"):
        return [("━" * _BAR, "green")]
    line: Line = []
    filled = so_far = 0
    for count, style in counts:
        so_far += count
        least = filled + 1 if style == "red" and count else filled  # even one failure must show
        reach = min(max(_BAR * so_far // max(total, 1), least), _BAR)
        line.append(("━" * (reach - filled), style))
        filled = reach
    return [*line, ("─" * (_BAR - filled), "dim")]


def table(targets: list[TargetSummary], pools: list[PoolSummary], bars: bool, most: int | None = None) -> list[Line]:
    """To fit in `most` lines, it only counts the targets whose states come last in `_STYLES`."""
    if most is not None:
        pools = pools[: max(most // 3, 1)]
    shown, rest = targets, []
    if most is not None and len(targets) + len(pools) > most:
        ranked = sorted(targets, key=lambda target: list(_STYLES).index(target.state))
        rest = ranked[max(most - len(pools) - 1, 1) :]
        hidden = {target.name for target in rest}
        shown = [target for target in targets if target.name not in hidden]
    names = [target.name for target in shown] + [f"pool {pool.name}" for pool in pools]
    width = min(max(map(len, names), default=0), _WIDEST_NAME)

    def cell(name: str) -> str:
        return f"{shortened(name, width) if most else name:{width}}  "

    lines: list[Line] = []
    for target in shown:
        bar: Line = [*_bar(target), ("  ", "")] if bars else []
        lines.append([(cell(target.name), "bold"), *bar, *target_words(target)])
    if rest:
        lines.append([(f"and {counted(len(rest), 'more target')}: {by_state(rest)}", "dim")])
    return lines + [[(cell(f"pool {pool.name}"), "dim"), *pool_words(pool)] for pool in pools]


def by_state(targets: list[TargetSummary]) -> str:
    counts = Counter(target.state for target in targets)
    return ", ".join(f"{counts[state]:,} {STATE_WORDS.get(state, state)}" for state in _STYLES if counts[state])


def command_of(summary: Summary) -> str:
    program, *arguments = summary.command or [""]
    folder, name = os.path.split(program)
    return shlex.join([os.path.basename(folder) if name == "__main__.py" else name or "python", *arguments])


def headline(summary: Summary) -> str:
    took = format_time(summary.seconds)
    left = "".join(f", {text}" for text, _ in time_left_words(summary.seconds_left))
    return {
        "running": f"running for {took}{left}",
        "finished": f"finished in {took}",
        "failed": f"failed after {took}",
        "interrupted": f"interrupted after {took}",
        "died": f"its driver died; the journal stops at {moment(summary.started + summary.seconds)}",
    }[summary.state]


def status_lines(summary: Summary, bars: bool, most: int | None = None) -> list[Line]:
    styles: dict[str, Style] = {"running": "cyan", "finished": "green"}
    style = styles.get(summary.state, "red")
    where = f"on {summary.backend}, started {moment(summary.started)} by process {summary.pid} on {summary.host}"
    if summary.driver_job:
        where = f"on {summary.backend}, started {moment(summary.started)}, driven by job {summary.driver_job}"
    head: list[Line] = [
        [(f"{shortened(command_of(summary), 80)}: ", "bold"), (headline(summary), style)],
        [(f"Run {summary.run} {where}", "dim")],
        [],
    ]
    foot: list[Line] = [
        [(f"{failure.name}: ", "red"), (first_line(failure.error), "")] for failure in summary.failures[:_MAX_FAILURES]
    ]
    if len(summary.failures) > _MAX_FAILURES:
        foot.append([("and more failures, which `teamster report` shows", "red")])
    if traced := next((failure for failure in summary.failures if failure.traceback), None):
        foot.append([(f"`teamster logs {shlex.quote(traced.name)}` shows its output and traceback.", "dim")])
    skips = [note for note in summary.notes if note.kind == "skipped"]
    foot += [[(f"{note.name} was skipped: ", "dim"), (first_line(note.text), "")] for note in skips[:_MAX_FAILURES]]
    if len(skips) > _MAX_FAILURES:
        foot.append([("and more skips, which `teamster report` shows", "dim")])
    # The error that ends a run lists its failures again, under a first line that says nothing more.
    listed = [f"\n  {failure.name}: " for failure in summary.failures[:_MAX_FAILURES]]
    warnings = [text for text in summary.warnings if not any(line in text for line in listed)]
    foot += [[("warning: ", "yellow"), (first_line(text), "")] for text in warnings[-3:]]
    if summary.waits:
        foot.append([("`teamster why` explains what waits.", "dim")])
    if summary.state == "died" and summary.pools:
        foot.append([("A new run takes over any jobs that are left; `teamster cancel` ends them.", "dim")])
    foot = [[], *foot] if foot else []
    room = most and max(most - len(head) - len(foot), 4)
    return head + (table(summary.targets, summary.pools, bars, room) or [[("No task was submitted.", "dim")]]) + foot
