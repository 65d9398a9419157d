"""Demand and what the ledger knows go in; what to submit, cancel and drain comes out. It changes nothing."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from teamster.fleet.jobs import Job
from teamster.fleet.ledger import Health, Ledger, Want
from teamster.model.pool import DEFAULT_MAX_JOBS
from teamster.model.shape import Shape
from teamster.model.site import Limit
from teamster.model.units import counted


@dataclass
class Plan:
    submit: list[tuple[Shape, int]] = field(default_factory=list)
    """Arrays, the most needed first."""
    cancel: list[Job] = field(default_factory=list)
    """Jobs that have not started."""
    drain: list[Job] = field(default_factory=list)
    """Jobs that are to take no more tasks, and leave when they have none."""
    held_back: dict[Shape, str] = field(default_factory=dict)
    """Why a shape gets fewer jobs than it wants."""


@dataclass
class _Group:
    """The jobs of one shape."""

    shape: Shape
    want: Want
    pending: list[Job] = field(default_factory=list)
    idle: list[Job] = field(default_factory=list)
    busy: list[Job] = field(default_factory=list)
    unstarted: int = 0
    supply: int = 0
    queued: int = 0
    """All that are in the queue, those on their way out too."""
    leaving: int = 0
    """Those whose place will be free in a moment."""
    finishing: int = 0
    """Those that leave when their tasks end."""
    arrays: set[str] = field(default_factory=set)
    granted: int = 0


@dataclass
class _Cap:
    """A bound on the jobs of some groups together."""

    groups: list[_Group]
    room: int
    words: str
    counts: str = "jobs"
    rivals: list[_Group] = field(default_factory=list)
    """Other groups whose idle jobs may be using up the room."""


def plan(ledger: Ledger, now: float) -> Plan:
    result = Plan()
    groups = _gather(ledger, result)
    for group in groups:
        _shrink(group, ledger.pools[group.shape.pool].idle_timeout, now, result)
    caps = _caps(ledger, groups, now)
    caps_of = defaultdict(list)
    for cap in caps:
        for group in cap.groups:
            caps_of[group.shape].append(cap)

    short = []
    for group in groups:
        if group.supply < group.want.jobs:
            health = ledger.health.get(group.shape, Health())
            if now >= health.not_before:
                short.append(group)
            elif health.trouble:
                result.held_back[group.shape] = f"backing off, because {health.trouble}"
    _share_out(short, caps_of, ledger.max_array)

    relieved: set[int] = set()
    for group in sorted(short, key=lambda group: group.supply):
        if group.granted and len(result.submit) + 1 <= ledger.submit_credit(now):
            result.submit.append((group.shape, group.granted))
        full = [cap for cap in caps_of[group.shape] if cap.room <= 0]
        if full and group.supply + group.granted < group.want.jobs:
            result.held_back[group.shape] = full[0].words
            if not group.supply + group.granted and id(full[0]) not in relieved:
                relieved.add(id(full[0]))
                _give_way(full[0], group, result)
    return result


def _gather(ledger: Ledger, result: Plan) -> list[_Group]:
    groups = {shape: _Group(shape, want) for shape, want in ledger.wants.items()}
    for submission in ledger.submissions.values():
        if not submission.jobs:
            continue
        if submission.shape not in groups:
            groups[submission.shape] = _Group(submission.shape, Want())
        group = groups[submission.shape]
        group.queued += len(submission.jobs)
        group.arrays.add(submission.tag)
        for job in submission.jobs:
            state = job.state
            group.unstarted += job.started is None
            if state == "pending":
                group.pending.append(job)
            elif state == "running" and job.spent:
                if job.idle_since is not None:
                    result.drain.append(job)
                    group.leaving += 1
                continue
            elif state == "running":
                (group.busy if job.idle_since is None else group.idle).append(job)
            elif state in ("draining", "ending"):
                if state == "ending" or job.idle_since is not None:
                    group.leaving += 1
                else:
                    group.finishing += 1
                continue
            group.supply += 1
    return list(groups.values())


def _shrink(group: _Group, idle_timeout: float, now: float, result: Plan) -> None:
    """Pending jobs go first, the newest first; then idle ones, the longest idle first."""
    before, want = group.supply, group.want

    def take(jobs: list[Job], down_to: int, may_go: Callable[[Job], bool]) -> list[Job]:
        going = dict.fromkeys(islice(filter(may_go, reversed(jobs)), max(group.supply - down_to, 0)))
        if going:
            jobs[:] = [job for job in jobs if job not in going]
            group.supply -= len(going)
        return list(going)

    def has_idled(job: Job) -> bool:
        return now - (job.idle_since or 0) >= idle_timeout and now >= job.spared_until

    result.cancel += take(group.pending, want.peak, lambda job: want.held or now >= job.spared_until)
    # A job that runs is worth more than one that waits, so pending ones are no reason to let it go.
    running_wanted = want.jobs + len(group.pending)
    if group.supply > running_wanted:
        group.idle.sort(key=lambda job: -(job.idle_since or 0))
        result.drain += take(group.idle, running_wanted, lambda job: want.held or has_idled(job))
        if want.held:  # steady work would never leave a job idle, so the surplus finishes what it has and goes
            result.drain += take(group.busy, running_wanted, lambda job: True)
    group.leaving += before - group.supply


def _caps(ledger: Ledger, groups: list[_Group], now: float) -> list[_Cap]:
    def cap_on(members: list[_Group], most: int, words: str) -> _Cap:
        return _Cap(members, most - sum(group.queued for group in members), words)

    caps = []
    for name in {group.shape.pool for group in groups}:
        members = [group for group in groups if group.shape.pool == name]
        most = ledger.pools[name].max_jobs
        if most is None:
            held = sum(group.want.jobs for group in members if group.want.held)
            most = ledger.max_jobs or max(DEFAULT_MAX_JOBS, ledger.pools[name].min_jobs, held)
        caps.append(cap_on(members, most, f"it is at its max_jobs of {most}"))
    if ledger.max_jobs:
        caps.append(cap_on(groups, ledger.max_jobs, f"all pools together are at the max_jobs of {ledger.max_jobs}"))
    for limit in ledger.site.limits:
        members = [g for g in groups if limit.queues is None or ledger.queue_of(g.shape) in limit.queues]
        caps.append(_site_cap(limit, members, ledger))
    for queue, throttle in ledger.throttles.items():
        members = [group for group in groups if ledger.queue_of(group.shape) == queue]
        words = f"the site's limit refuses more jobs for now, so submissions back off: {throttle.words}"
        caps.append(_Cap(members, throttle.allowance(now), words, rivals=groups))
    return caps


def _site_cap(limit: Limit, members: list[_Group], ledger: Ledger) -> _Cap:
    others = [
        status
        for status in ledger.others
        if limit.queues is None or not limit.queues.isdisjoint(status.queue.split(","))
    ]
    if limit.counts == "arrays":
        ours, theirs = sum(len(group.arrays) for group in members), len({job.array or job.id for job in others})
    elif limit.counts == "pending":
        ours, theirs = sum(group.unstarted for group in members), sum(job.state == "pending" for job in others)
    else:
        ours, theirs = sum(group.queued for group in members), len(others)
    noun = {"jobs": "job", "pending": "pending job", "arrays": "submission"}[limit.counts]
    words = f"the site's limit of {counted(limit.most, noun)} per user is reached"
    words += f", {theirs} of them by your other work" if theirs else ""
    return _Cap(members, limit.most - ours - theirs, words, limit.counts)


def _share_out(groups: list[_Group], caps_of: dict[Shape, list[_Cap]], max_array: int) -> None:
    """Grant the room that there is, always to the group with the fewest jobs."""
    turns = [(group.supply, place) for place, group in enumerate(groups)]
    heapq.heapify(turns)
    while turns:
        _, place = heapq.heappop(turns)
        group = groups[place]
        by_job = [cap for cap in caps_of[group.shape] if cap.counts != "arrays"]
        by_array = [] if group.granted else [cap for cap in caps_of[group.shape] if cap.counts == "arrays"]
        room = min(cap.room for cap in by_job)
        missing = min(group.want.jobs - group.supply, max_array) - group.granted
        if min(room, missing, *(cap.room for cap in by_array)) <= 0:
            continue
        step = min(missing, max(1, room // (2 * len(turns) + 1)))
        group.granted += step
        for cap in by_job:
            cap.room -= step
        for cap in by_array:
            cap.room -= 1
        heapq.heappush(turns, (group.supply + group.granted, place))


def _give_way(cap: _Cap, starving: _Group, result: Plan) -> None:
    """Free one place under `cap` for a group that has no job at all."""
    others = [group for group in cap.groups if group is not starving]
    if any(group.leaving for group in cap.rivals or cap.groups):
        return
    richest = sorted(others, key=lambda group: -group.supply)
    if cap.counts != "pending":
        for group in richest + [group for group in cap.rivals if group is not starving]:
            if group.idle and not (group.want.held and group.supply == 1):
                result.drain.append(group.idle.pop())
                return
    for group in richest:
        if group.pending and (group.supply > 1 or not group.want.jobs):
            result.cancel.append(group.pending.pop())
            return
    can_spare = richest and richest[0].supply > 1 and richest[0].busy
    if can_spare and cap.counts != "pending" and not any(group.finishing for group in cap.groups):
        result.drain.append(richest[0].busy.pop())
