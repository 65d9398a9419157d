"""How a run stands at one moment. `teamster status --json` prints these records, so their fields are public."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from teamster.journal.events import Notice, Wait
from teamster.journal.state import BranchNote, Group, LossRecord, Outcome, RunState

TargetState = Literal["waiting", "queued", "running", "built", "current", "failed", "blocked", "unfinished"]
"""`waiting` is for other targets, `queued` for a job. `unfinished` was cut short by the end of its run."""


class TargetSummary(Struct):
    name: str
    kind: Literal["target", "function"]
    state: TargetState
    total: int | None
    """None until a target's branches are known, and for a function."""
    done: int
    skipped: int
    running: int
    waiting: int
    failed: int
    blocked: int
    dependencies: list[str]
    waits_for: list[str]
    seconds_left: float | None
    no_value: int = 0
    """Branches skipped with `tm.Skip`. `skipped` counts those that were up to date."""
    not_asked: int = 0
    """Outdated branches that a run of only some does not need. They are not in `total`."""

    @property
    def is_due(self) -> bool:
        return self.state in ("waiting", "queued", "running")


class PoolSummary(Struct):
    name: str
    pending: int = 0
    running: int = 0
    ended: int = 0
    cores: int = 0
    busy_cores: int = 0
    gpus: int = 0
    busy_gpus: float = 0
    reasons: list[str] = field(default_factory=list)
    """Why jobs are pending, in the batch system's words."""
    expected_start: float | None = None


class Summary(Struct):
    run: str
    state: Outcome
    backend: str
    host: str
    pid: int
    command: list[str]
    started: float
    seconds: float
    targets: list[TargetSummary]
    pools: list[PoolSummary]
    waits: list[Wait]
    failures: list[LossRecord]
    warnings: list[str]
    notes: list[BranchNote] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    driver_job: str | None = None
    """The batch system's id of the job that holds the latest driver, if one does."""
    seconds_left: float | None = None
    """Until a pipeline's run is expected to end. None if that is not known."""


def summarize(run: RunState, now: float) -> Summary:
    start = run.start
    return Summary(
        run=run.name,
        state=run.outcome,
        backend=start.backend,
        host=start.host,
        pid=start.pid,
        command=start.command,
        started=start.time,
        seconds=max((now if run.is_live else run.last_heard) - start.time, 0.0),
        targets=summarize_targets(run, run.groups, now),
        pools=summarize_pools(run),
        waits=run.waits,
        failures=list(run.failures.values()),
        warnings=[*_warnings(run.notices), *run.standing_warnings],
        notes=list(run.notes.values()),
        parameters=run.parameters,
        driver_job=run.driver_job,
        seconds_left=expected_seconds_left(run, now),
    )


def expected_seconds_left(run: RunState, now: float, target: str | None = None) -> float | None:
    """By the driver's estimate: for the whole run, or for one target."""
    told = run.time_left
    seconds = told.seconds if target is None else told.targets.get(target)
    return max(told.time + seconds - now, 0.0) if run.is_live and seconds is not None else None


def summarize_targets(run: RunState, names: Iterable[str], now: float) -> list[TargetSummary]:
    queued = Counter[str]()
    for wait in run.waits:
        queued[wait.group] += wait.tasks
    return [_target(run, run.groups[name], queued[name], now) for name in names if name in run.groups]


def _target(run: RunState, group: Group, queued: int, now: float) -> TargetSummary:
    running, progress, live = len(group.running), group.progress, run.is_live
    no_value, not_asked = (progress.no_value, progress.not_asked) if progress else (0, 0)
    if progress is None:
        total, done, skipped, failed, blocked, upstream = None, group.done, 0, group.failed, 0, []
        waiting = queued + group.abandoned
        is_over = not (running or waiting)
    else:
        total, done, skipped, failed = progress.total, progress.built, progress.skipped, progress.failed
        blocked, upstream = progress.blocked, progress.upstream if live else []
        left = 0 if total is None else max(total - done - skipped - failed - blocked - no_value, 0)
        running = min(running, left) if total else running  # the ranks of a gang are one task
        waiting, is_over = max(left - running, 0), total is not None and not left

    state: TargetState
    if is_over:
        was_run = done or (progress and not total and group.done)
        if failed or blocked:
            state = "failed" if failed else "blocked"
        elif was_run:
            state = "built"
        else:
            state = "current" if progress else "unfinished"
    elif not live:
        state = "failed" if failed else "unfinished"
    elif running:
        state = "running"
    else:
        state = "waiting" if upstream and not queued else "queued"
        all_have_returned = group.done > 0 and group.done >= done + failed + no_value + waiting
        if state == "queued" and not queued and all_have_returned:
            state = "running"  # the driver waits to see their files
    time_left = None
    if progress and not is_over and (time_left := expected_seconds_left(run, now, group.name)) is None:
        time_left = seconds_left(group, waiting + running, now)
    kind: Literal["target", "function"] = "target" if progress else "function"
    counts = done, skipped, running, waiting, failed, blocked
    return TargetSummary(
        group.name, kind, state, total, *counts, group.dependencies, upstream, time_left, no_value, not_asked
    )


def seconds_left(group: Group, calls: int, now: float) -> float | None:
    """If the remaining `calls` take what the finished ones took, on as many slots as are busy now."""
    if not (group.running and group.done):
        return None
    each = group.seconds / (group.done + group.failed)
    spent = sum(min(now - batch.start.time, each * batch.start.calls) for batch in group.running.values())
    return max(calls * each - spent, 0.0) / len(group.running)


def summarize_pools(run: RunState) -> list[PoolSummary]:
    pools = {name: PoolSummary(name, ended=count) for name, count in Counter(j.pool for j in run.jobs.values()).items()}
    for job in run.open_jobs.values():
        if job.state == "ending":
            continue
        pool = pools[job.pool]
        pool.ended -= 1
        if job.started is not None:
            pool.running += 1
            pool.cores += job.cores
            pool.gpus += job.gpus
            continue
        pool.pending += 1
        if job.reason and job.reason not in pool.reasons:
            pool.reasons.append(job.reason)
        pool.expected_start = min(filter(None, (pool.expected_start, job.expected_start)), default=None)
    for batch in run.running.values():
        if busy := pools.get(batch.start.pool):
            busy.busy_cores += batch.start.size.cores
            busy.busy_gpus += batch.start.size.gpus
    return list(pools.values())


def _warnings(notices: Iterable[Notice]) -> list[str]:
    return list(dict.fromkeys(notice.text for notice in notices if notice.level != "info"))
