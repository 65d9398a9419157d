"""Demand and what the ledger knows go in; what to submit, cancel and drain comes out. It changes nothing."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from teamster.fleet import timing
from teamster.fleet.jobs import Job, Submission
from teamster.fleet.state import FleetState, JobTarget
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


@dataclass(eq=False)
class _Group:
    """The jobs of one shape."""

    shape: Shape
    want: JobTarget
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
    arrays: list[Submission] = field(default_factory=list)
    caps: list["_Cap"] = field(default_factory=list)
    granted: int = 0

    @property
    def share(self) -> int:
        """The places that it has for its tasks."""
        return self.supply + self.finishing + self.granted

    @property
    def missing(self) -> int:
        return self.want.jobs - self.supply - self.granted


@dataclass(eq=False)
class _Cap:
    """A bound on the jobs of some groups together."""

    groups: list[_Group]
    room: int
    words: str
    counts: str = "jobs"
    rivals: list[_Group] | None = None
    """The groups that may be using up the room, if there are more than those that it bounds."""


def plan(ledger: FleetState, now: float) -> Plan:
    result = Plan()
    groups = _gather(ledger, now, result)
    for group in groups:
        _shrink(group, ledger.pools[group.shape.pool].idle_timeout, now, result)
    for cap in _caps(ledger, groups, now):
        for group in cap.groups:
            group.caps.append(cap)

    short = []
    for group in groups:
        if group.missing > 0:
            health = ledger.health[group.shape]
            if now >= health.not_before and group.shape not in ledger.suspicions:
                short.append(group)
            elif health.trouble:
                result.held_back[group.shape] = f"backing off, because {health.trouble}"
    # Among equals, those with tasks are first, and then the one that has gone longest without a submission.
    short.sort(key=lambda it: (it.share, not it.want.for_tasks, ledger.health[it.shape].accepted_at or -math.inf))
    _share_out(short, ledger)

    relieved: set[_Cap] = set()
    for group in short:
        if group.granted and len(result.submit) + 1 <= ledger.credit.left(now):
            result.submit.append((group.shape, group.granted))
        if group.missing and (full := next((cap for cap in group.caps if cap.room <= 0), None)):
            result.held_back[group.shape] = full.words
            if group.want.for_tasks and not group.granted and full not in relieved:
                relieved.add(full)
                _give_way(full, group, now, result)
                if full.rivals and not group.share and any(rival.leaving for rival in full.rivals):
                    break  # or another queue would take the place before it is seen to be free
    return result


def _gather(ledger: FleetState, now: float, result: Plan) -> list[_Group]:
    groups = {shape: _Group(shape, want) for shape, want in ledger.wants.items()}
    for submission in ledger.submissions.values():
        if submission.shape not in groups:
            groups[submission.shape] = _Group(submission.shape, JobTarget())
        group = groups[submission.shape]
        group.queued += len(submission.jobs)
        group.arrays.append(submission)
        for job in submission.jobs:
            state = job.state
            group.unstarted += job.started is None
            if state == "pending":
                group.pending.append(job)
            elif state == "running" and job.spent:
                if job.idle_since is not None:
                    result.drain.append(job)
                    group.leaving += 1
                else:
                    group.finishing += 1
                continue
            elif state == "running":
                (group.busy if job.idle_since is None else group.idle).append(job)
            elif state in ("draining", "ending"):
                if state == "ending" or job.idle_since is not None:
                    group.leaving += now - job.since < timing.WATCHING  # one may hang on a sick node for hours
                else:
                    group.finishing += 1
                continue
            group.supply += 1
    return list(groups.values())


def _shrink(group: _Group, idle_timeout: float, now: float, result: Plan) -> None:
    """Pending jobs go first, the newest first; then idle ones, the longest idle first."""
    want = group.want

    def has_idled(job: Job) -> bool:
        return want.held or (now - (job.idle_since or 0) >= idle_timeout and now >= job.spared_until)

    surplus = group.supply - want.peak
    result.cancel += _take(group, group.pending, surplus, lambda job: want.held or now >= job.spared_until)
    # A job that runs is worth more than one that does not yet, so those are no reason to let it go.
    if (surplus := len(group.idle) + len(group.busy) - want.jobs) > 0:
        group.idle.sort(key=lambda job: -(job.idle_since or 0))
        result.drain += (idle := _take(group, group.idle, surplus, has_idled))
        if want.held:  # steady work would never leave a job idle, so the surplus finishes what it has and goes
            result.drain += _take(group, group.busy, surplus - len(idle))


def _take(group: _Group, jobs: list[Job], most: int, may_go: Callable[[Job], bool] | None = None) -> list[Job]:
    """Take jobs out of the group's supply, from the end of one of its lists."""
    going = dict.fromkeys(islice(filter(may_go, reversed(jobs)), max(most, 0)))
    if going:
        jobs[:] = [job for job in jobs if job not in going]
        group.supply -= len(going)
        if jobs is group.busy:
            group.finishing += len(going)
        else:
            group.leaving += len(going)
    return list(going)


def _caps(ledger: FleetState, groups: list[_Group], now: float) -> list[_Cap]:
    def cap_on(members: list[_Group], most: int, words: str) -> _Cap:
        return _Cap(members, most - sum(group.queued for group in members), words)

    by_pool, by_queue, by_limit = defaultdict(list), defaultdict(list), defaultdict(list)
    for group in groups:
        by_pool[group.shape.pool].append(group)
        by_queue[ledger.queue_of(group.shape)].append(group)
        for limit in ledger.limits_on(group.shape):
            by_limit[limit].append(group)

    caps = []
    for name, members in by_pool.items():
        most = ledger.pools[name].max_jobs
        if most is None:
            held = sum(group.want.jobs for group in members if group.want.held)
            most = ledger.max_jobs or max(DEFAULT_MAX_JOBS, ledger.pools[name].min_jobs, held)
        caps.append(cap_on(members, most, f"it is at its max_jobs of {most}"))
    if ledger.max_jobs:
        caps.append(cap_on(groups, ledger.max_jobs, f"all pools together are at the max_jobs of {ledger.max_jobs}"))
    # A limit of none is left for the batch system to put into words.
    caps += [_site_cap(limit, members, ledger) for limit, members in by_limit.items() if limit.most]
    for queue, throttle in ledger.throttles.items():
        words = f"the site's limit refuses more jobs for now, so submissions back off: {throttle.words}"
        rivals = groups if throttle.may_be_shared else None
        caps.append(
            _Cap(by_queue[queue], throttle.allowance(now), words, "arrays" if throttle.by_array else "jobs", rivals)
        )
    return caps


def _site_cap(limit: Limit, members: list[_Group], ledger: FleetState) -> _Cap:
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


def _share_out(groups: list[_Group], ledger: FleetState) -> None:
    """Grant the room that there is, always to the group with the fewest jobs."""
    turns = [(group.share, place) for place, group in enumerate(groups)]
    heapq.heapify(turns)
    while turns:
        _, place = heapq.heappop(turns)
        group = groups[place]
        by_job = [cap for cap in group.caps if cap.counts != "arrays"]
        by_array = [] if group.granted else [cap for cap in group.caps if cap.counts == "arrays"]
        room = min(cap.room for cap in by_job)
        missing = min(group.missing, ledger.max_array[group.shape.pool] - group.granted)
        if min(room, missing, *(cap.room for cap in by_array)) <= 0:
            continue
        step = min(missing, max(1, room // (2 * len(turns) + 1)))
        group.granted += step
        for cap in by_job:
            cap.room -= step
        for cap in by_array:
            cap.room -= 1
        heapq.heappush(turns, (group.share, place))


def _give_way(cap: _Cap, needy: _Group, now: float, result: Plan) -> None:
    """Make room under a full cap for a group whose tasks wait."""
    rivals = cap.rivals or cap.groups
    donors = sorted((group for group in rivals if group is not needy), key=lambda group: -group.share)
    if cap.counts == "arrays":
        if not needy.share:
            _give_up_an_array(donors, result)
        return
    leaving = sum(group.leaving for group in rivals)
    lacking = needy.missing - leaving
    # Any group that is short gets the places of jobs that have had nothing to do for a while.
    for group in donors if cap.counts == "jobs" else ():
        most = min(lacking, group.supply - group.want.peak)
        spare = _take(group, group.idle, most, lambda job: now - (job.idle_since or 0) >= timing.SHRINK_DELAY)
        result.drain += spare
        lacking, leaving = lacking - len(spare), leaving + len(spare)
    if not needy.share and not leaving:
        _give_up_a_job(donors, cap.counts == "pending", result)


def _give_up_a_job(donors: list[_Group], pending_only: bool, result: Plan) -> None:
    """An idle job goes, or else a pending one; or else a busy one, once its tasks have ended."""
    able = [group for group in donors if group.supply > 1 or not group.want.for_tasks]
    if not pending_only and (group := next((group for group in able if group.idle), None)):
        result.drain += _take(group, group.idle, 1)
    elif group := next((group for group in able if group.pending), None):
        result.cancel += _take(group, group.pending, 1)
    elif not pending_only and able and not able[0].finishing:
        result.drain += _take(able[0], able[0].busy, 1)


def _give_up_an_array(donors: list[_Group], result: Plan) -> None:
    """Only the last job of a submission frees its place, so the smallest goes whole."""
    able = [array for group in donors if len(group.arrays) > 1 or not group.want.for_tasks for array in group.arrays]
    # Counting only the jobs that stay keeps the choice on the one that is going already.
    staying = ([job for job in array.jobs if job.state not in ("draining", "ending")] for array in able)
    decided = {*result.cancel, *result.drain}
    for job in min(staying, key=len, default=[]):
        if job.state in ("pending", "running") and job not in decided:
            (result.cancel if job.state == "pending" else result.drain).append(job)
