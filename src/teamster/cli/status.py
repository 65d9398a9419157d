"""`teamster status` and `teamster history`."""

import sys
import time
from itertools import islice

from msgspec import Struct

from teamster.cli.output import print_json, print_lines, remark
from teamster.cli.runs import Runs
from teamster.display.tables import command_of, status_lines
from teamster.display.text import Line, Style, a_few, is_terminal, moment, shortened
from teamster.journal.folder import key_of
from teamster.journal.state import Outcome, RunState
from teamster.journal.summary import Summary, summarize
from teamster.model.units import format_time
from teamster.runs.liveness import refresh

WATCH_INTERVAL = 1.0
_NUMERIC_COLUMNS = ("took", "done", "skipped", "failed", "jobs")


class PastRun(Struct):
    """One entry of `teamster history --json`."""

    run: str
    state: Outcome
    backend: str
    command: list[str]
    started: float
    seconds: float
    done: int
    skipped: int
    failed: int
    jobs: int


def show_status(runs: Runs, name: str | None, watch: bool, as_json: bool) -> None:
    live = runs.live() if name is None else []
    run = live[0] if live else runs.current(name)
    if run is None:
        if as_json:
            print_json({"run": None, "state": "none", "targets": [], "pools": [], "waits": [], "failures": []})
        else:
            print(f"Nothing has run yet: {runs.none_yet}.")
        return
    if not run.start.pid and not as_json and not (watch and run.is_live):
        print(f"Run {run.name} has recorded nothing. It is only just starting, or {runs.directory} was full.")
        return
    if len(live) > 1:
        remark(f"also running: {a_few([key_of(other.name) for other in live[1:]], 10)}. Choose one with --run")
    follow_run(run, watch, as_json)


def follow_run(run: RunState, watch: bool, as_json: bool) -> None:
    if watch and is_terminal(sys.stdout) and not as_json:
        _watch_in_place(run)
        return
    shown = None
    while True:
        summary = summarize(run, time.time())
        counts = [(t.state, t.done, t.skipped, t.running, t.waiting, t.failed) for t in summary.targets]
        essentials = (summary.state, counts, summary.pools, summary.waits)
        if essentials != shown:
            if as_json:
                print_json(summary, one_line=watch)
            else:
                if shown:
                    print()
                print_lines(status_lines(summary, bars=is_terminal(sys.stdout)))
            shown = essentials
        if not (watch and run.is_live):
            return
        time.sleep(WATCH_INTERVAL)
        refresh(run)


def _watch_in_place(run: RunState) -> None:
    from teamster.display.screens import Terminal

    screen = Terminal(sys.stdout)
    try:
        while run.is_live:
            screen.draw(status_lines(summarize(run, time.time()), bars=True, most=screen.height))
            time.sleep(WATCH_INTERVAL)
            refresh(run)
    finally:
        screen.close(status_lines(summarize(run, time.time()), bars=True))


def show_history(runs: Runs, limit: int, as_json: bool) -> None:
    summaries = [summarize(run, time.time()) for run in islice(runs.each(), min(limit, len(runs.folders)))]
    if as_json:
        print_json([_past(summary) for summary in summaries])
    elif summaries:
        print_lines(_history_lines(summaries))
        if len(runs.folders) > limit:
            remark(f"these are the latest {limit:,} of {len(runs.folders):,} runs; --limit shows more")
    else:
        print(f"Nothing has run yet: {runs.none_yet}.")


def _past(summary: Summary) -> PastRun:
    # A pipeline's helper tasks, such as hashing files, are not among its results.
    targets = [target for target in summary.targets if target.kind == "target"] or summary.targets
    return PastRun(
        run=summary.run,
        state=summary.state,
        backend=summary.backend,
        command=summary.command,
        started=summary.started,
        seconds=summary.seconds,
        done=sum(target.done for target in targets),
        skipped=sum(target.skipped for target in targets),
        failed=sum(target.failed for target in targets),
        jobs=sum(pool.pending + pool.running + pool.ended for pool in summary.pools),
    )


def _history_lines(summaries: list[Summary]) -> list[Line]:
    rows = [["run", "started", "state", "backend", "took", "done", "skipped", "failed", "jobs", "command"]]
    for summary in summaries:
        past = _past(summary)
        texts = [key_of(past.run), moment(past.started), past.state, past.backend]
        counts = [f"{count:,}" for count in (past.done, past.skipped, past.failed, past.jobs)]
        rows.append([*texts, format_time(past.seconds), *counts, shortened(command_of(summary), 60)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    colours: dict[str, Style] = {"finished": "green", "running": "cyan"}
    lines: list[Line] = []
    for row in rows:
        cells = [
            (cell.rjust(width) if heading in _NUMERIC_COLUMNS else cell.ljust(width)) + "  "
            for cell, heading, width in zip(row, rows[0], widths, strict=True)
        ]
        if row is rows[0]:
            lines.append([("".join(cells).rstrip(), "dim")])
        else:
            state = (cells[2], colours.get(row[2], "red"))
            lines.append([("".join(cells[:2]), ""), state, ("".join(cells[3:]), "")])
    return lines
