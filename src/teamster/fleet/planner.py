"""Demand and what the fleet knows go in; what to submit, cancel and drain comes out. It changes nothing."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from teamster.fleet import timing
from teamster.fleet.jobs import Job, JobTarget, Submission
from teamster.fleet.state import FleetState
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
class _ShapeJobs:
    """The jobs of one shape."""

    shape: Shape
    target: JobTarget
    pending: list[Job] = field(default_factory=list)
    idle: list[Job] = field(default_factory=list)
    busy: list[Job] = field(default_factory=list)
    unstarted: int = 0
    supply: int = 0
    queued: int = 0
    """All that are in the queue, those on their way out too."""
    unreachable: int = 0
    """Those of them whose nodes may be dead. They count for the site's limits, but not for `max_jobs`."""
    has_returned: bool = False
    """Whether one that was unreachable is back, and so may have been replaced."""
    leaving: int = 0
    """Those whose place will be free in a moment."""
    finishing: int = 0
    """Those that leave when their tasks end."""
    arrays: list[Submission] = field(default_factory=list)
    caps: list["_Cap"] = field(default_factory=list)
    granted: int = 0
    ahead: int = 0
    """How many it wants beyond its target, for tasks that are not ready yet."""

    @property
    def share(self) -> int:
        """The places that it has for its tasks."""
        return self.supply + self.finishing + self.granted

    @property
    def missing(self) -> int:
        return self.target.jobs + self.ahead - self.supply - self.granted


@dataclass(eq=False)
class _Cap:
    """A bound on the jobs of some groups together."""

    groups: list[_ShapeJobs]
    room: int
    message: str
    counts: str = "jobs"
    rivals: list[_ShapeJobs] | None = None
    """The groups that may be using up the room, if there are more than those that it bounds."""


def plan(state: FleetState, now: float, waits_for_room: Callable[[str], bool] = lambda reason: False) -> Plan:
    """`waits_for_room` tells from the batch system's reason whether a pending job lacks only free resources."""
    result = Plan()
    groups = _gather(state, now, result)
    for group in groups:
        _shrink(group, state.pools[group.shape.pool].idle_timeout, now, result)
    _free_nodes(groups, state, waits_for_room, now, result)
    for cap in _max_jobs_caps(state, groups):
        _remove_excess(cap, result)
        for group in cap.groups:
            group.caps.append(cap)
    for cap in _site_caps(state, groups, now):
        for group in cap.groups:
            group.caps.append(cap)

    short = []
    for group in groups:
        if group.missing > 0:
            if _may_submit(group.shape, state, now):
                short.append(group)
            elif trouble := state.health[group.shape].trouble:
                result.held_back[group.shape] = f"backing off, because {trouble}"
    # Among equals, those with tasks are first, and then the one that has gone longest without a submission.
    short.sort(key=lambda it: (it.share, not it.target.for_tasks, state.health[it.shape].accepted_at or -math.inf))
    _share_out(short, state)

    relieved: set[_Cap] = set()
    for group in short:
        if group.granted and len(result.submit) + 1 <= state.submit_rate.left(now):
            result.submit.append((group.shape, group.granted))
        if group.missing and (full := next((cap for cap in group.caps if cap.room <= 0), None)):
            result.held_back[group.shape] = full.message
            if group.target.for_tasks and not group.granted and full not in relieved:
                relieved.add(full)
                _give_way(full, group, now, result)
                if full.rivals and not group.share and any(rival.leaving for rival in full.rivals):
                    break  # or another queue would take the place before it is seen to be free
    _order_ahead(groups, state, now, result)
    return result


def _may_submit(shape: Shape, state: FleetState, now: float) -> bool:
    return now >= state.health[shape].not_before and shape not in state.start_failures


def _order_ahead(groups: list[_ShapeJobs], state: FleetState, now: float, result: Plan) -> None:
    """Jobs for later tasks get only the room that no ready task asks for."""
    early = [group for group in groups if group.target.later.order > max(group.supply, group.target.jobs)]
    if not early or result.submit or state.submit_rate.left(now) < 1:
        return
    contested = {cap for group in groups if group.missing > 0 for cap in group.caps}
    if any(cap.rivals for cap in contested):  # that limit may count the jobs of any queue
        return
    early = [group for group in early if contested.isdisjoint(group.caps) and _may_submit(group.shape, state, now)]
    for group in early:
        group.ahead = group.target.later.order - group.target.jobs
    _share_out(early, state)
    result.submit += [(group.shape, group.granted) for group in early if group.granted]


def _gather(state: FleetState, now: float, result: Plan) -> list[_ShapeJobs]:
    groups = {shape: _ShapeJobs(shape, target) for shape, target in state.targets.items()}
    for submission in state.submissions.values():
        if submission.shape not in groups:
            groups[submission.shape] = _ShapeJobs(submission.shape, JobTarget())
        group = groups[submission.shape]
        group.queued += len(submission.jobs)
        group.arrays.append(submission)
        for job in submission.jobs:
            if job.started is None:
                group.unstarted += 1
            if job.is_unreachable:
                group.unreachable += 1
                continue
            if job.was_unreachable:
                group.has_returned = True
            if job.state == "pending":
                group.pending.append(job)
            elif job.state == "running" and job.spent:
                if job.idle_since is not None:
                    result.drain.append(job)
                    group.leaving += 1
                else:
                    group.finishing += 1
                continue
            elif job.state == "running":
                (group.busy if job.idle_since is None else group.idle).append(job)
            elif job.state in ("draining", "ending"):
                if job.state == "ending" or job.idle_since is not None:
                    if now - job.since < timing.WATCHING:  # one may hang on a faulty node for hours
                        group.leaving += 1
                else:
                    group.finishing += 1
                continue
            group.supply += 1
    return list(groups.values())


def _shrink(group: _ShapeJobs, idle_timeout: float, now: float, result: Plan) -> None:
    """Pending jobs go first, the newest first; then idle ones, the longest idle first."""
    target = group.target

    def may_leave(job: Job) -> bool:
        timeout = idle_timeout if job.idle_timeout is None else job.idle_timeout
        return target.held or (_has_idled(timeout, now, job) and now >= job.spared_until)

    surplus = group.supply - max(target.peak, *target.later)
    result.cancel += _take(group, group.pending, surplus, lambda job: target.held or now >= job.spared_until)
    # A job that runs is worth more than one that does not yet, so those are no reason to let it go.
    if (surplus := len(group.idle) + len(group.busy) - target.jobs) > 0:
        group.idle.sort(key=lambda job: -(job.idle_since or 0))
        idle = _take(group, group.idle, surplus, may_leave)
        result.drain += idle
        if target.held:  # steady work would never leave a job idle, so the surplus finishes what it has and goes
            result.drain += _take(group, group.busy, surplus - len(idle))


def _free_nodes(
    groups: list[_ShapeJobs], state: FleetState, waits_for_room: Callable[[str], bool], now: float, result: Plan
) -> None:
    """Idle jobs that nothing asks for leave early, if a job that tasks wait for is pending in their queue."""
    delays: dict[str, float] = {}
    for group in groups:
        has_waiting_tasks = group.target.for_tasks and group.target.jobs > len(group.busy) + len(group.idle)
        if has_waiting_tasks and group.pending:
            oldest = group.pending[0]
            if oldest.was_listed and now - oldest.since >= timing.GIVE_WAY and waits_for_room(oldest.reason):
                delay = timing.SHRINK_DELAY if group.busy else timing.GIVE_WAY
                for queue in state.queue_of(group.shape).split(","):
                    delays[queue] = min(delay, delays.get(queue, delay))
    if not delays:
        return
    for group in groups:
        delay = min(delays.get(queue, math.inf) for queue in state.queue_of(group.shape).split(","))
        surplus = len(group.idle) + len(group.busy) - group.target.jobs
        result.drain += _take(group, group.idle, surplus, partial(_has_idled, delay, now))


def _has_idled(seconds: float, now: float, job: Job) -> bool:
    return job.idle_since is not None and now - job.idle_since >= seconds


def _take(group: _ShapeJobs, jobs: list[Job], most: int, may_go: Callable[[Job], bool] | None = None) -> list[Job]:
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


def _max_jobs_caps(state: FleetState, groups: list[_ShapeJobs]) -> list[_Cap]:
    def cap_on(members: list[_ShapeJobs], most: int, message: str) -> _Cap:
        return _Cap(members, most - sum(group.queued - group.unreachable for group in members), message)

    by_pool = defaultdict(list)
    for group in groups:
        by_pool[group.shape.pool].append(group)
    caps = []
    for name, members in by_pool.items():
        most = state.pools[name].max_jobs
        if most is None:
            # The default bounds what tasks call for, not a number that the user has asked for.
            asked = sum(group.target.jobs for group in members if group.target.held or not group.target.for_tasks)
            most = state.max_jobs or max(DEFAULT_MAX_JOBS, state.pools[name].min_jobs, asked)
        caps.append(cap_on(members, most, f"it is at its max_jobs of {most}"))
    if state.max_jobs:
        caps.append(cap_on(groups, state.max_jobs, f"all pools together are at the max_jobs of {state.max_jobs}"))
    return caps


def _remove_excess(cap: _Cap, result: Plan) -> None:
    """A job that was unreachable has come back after it was replaced, so one too many is in the queue."""
    if any(group.has_returned for group in cap.groups):
        excess = -cap.room - sum(group.leaving + group.finishing for group in cap.groups)
        for group in cap.groups:
            pending = _take(group, group.pending, excess)
            idle = _take(group, group.idle, excess - len(pending))
            result.cancel += pending
            result.drain += idle
            excess -= len(pending) + len(idle)
        for group in cap.groups:
            busy = _take(group, group.busy, excess)
            result.drain += busy
            excess -= len(busy)


def _site_caps(state: FleetState, groups: list[_ShapeJobs], now: float) -> list[_Cap]:
    by_queue, by_limit = defaultdict(list), defaultdict(list)
    for group in groups:
        by_queue[state.queue_of(group.shape)].append(group)
        for limit in state.limits_on(group.shape):
            by_limit[limit].append(group)
    # A limit of none is left for the batch system to put into words.
    caps = [_site_cap(limit, members, state) for limit, members in by_limit.items() if limit.most]
    for queue, throttle in state.throttles.items():
        message = f"the site's limit refuses more jobs for now, so submissions back off: {throttle.message}"
        rivals = groups if throttle.may_be_shared else None
        caps.append(
            _Cap(by_queue[queue], throttle.allowance(now), message, "arrays" if throttle.by_array else "jobs", rivals)
        )
    return caps


def _site_cap(limit: Limit, members: list[_ShapeJobs], state: FleetState) -> _Cap:
    others = [
        status
        for status in state.others
        if limit.queues is None or not limit.queues.isdisjoint(status.queue.split(","))
    ]
    if limit.counts == "arrays":
        ours, theirs = sum(len(group.arrays) for group in members), len({job.array or job.id for job in others})
    elif limit.counts == "pending":
        ours, theirs = sum(group.unstarted for group in members), sum(job.state == "pending" for job in others)
    else:
        ours, theirs = sum(group.queued for group in members), len(others)
    noun = {"jobs": "job", "pending": "pending job", "arrays": "submission"}[limit.counts]
    message = f"the site's limit of {counted(limit.most, noun)} per user is reached"
    message += f", {theirs} of them by your other work" if theirs else ""
    return _Cap(members, limit.most - ours - theirs, message, limit.counts)


def _share_out(groups: list[_ShapeJobs], state: FleetState) -> None:
    """Grant the room that there is, always to the group with the fewest jobs."""
    turns = [(group.share, place) for place, group in enumerate(groups)]
    heapq.heapify(turns)
    while turns:
        _, place = heapq.heappop(turns)
        group = groups[place]
        by_job = [cap for cap in group.caps if cap.counts != "arrays"]
        by_array = [] if group.granted else [cap for cap in group.caps if cap.counts == "arrays"]
        room = min(cap.room for cap in by_job)
        missing = min(group.missing, state.max_array[group.shape.pool] - group.granted)
        if min(room, missing, *(cap.room for cap in by_array)) <= 0:
            continue
        step = min(missing, max(1, room // (2 * len(turns) + 1)))
        group.granted += step
        for cap in by_job:
            cap.room -= step
        for cap in by_array:
            cap.room -= 1
        heapq.heappush(turns, (group.share, place))


def _give_way(cap: _Cap, waiting: _ShapeJobs, now: float, result: Plan) -> None:
    """Make room under a full cap for a group whose tasks wait."""
    rivals = cap.rivals or cap.groups
    donors = sorted((group for group in rivals if group is not waiting), key=lambda group: -group.share)
    if cap.counts == "arrays":
        if not waiting.share:
            _give_up_an_array(donors, result)
        return
    leaving = sum(group.leaving for group in rivals)
    lacking = waiting.missing - leaving
    for group in donors:  # jobs that were ordered for later tasks
        if any(group.target.later):
            early = _take(group, group.pending, min(lacking, group.supply - group.target.peak))
            result.cancel += early
            lacking, leaving = lacking - len(early), leaving + len(early)
    # Any group that is short gets the places of jobs that have had nothing to do for a while.
    if cap.counts == "jobs":
        for group in donors:
            most = min(lacking, group.supply - group.target.peak)
            spare = _take(group, group.idle, most, partial(_has_idled, timing.SHRINK_DELAY, now))
            result.drain += spare
            lacking, leaving = lacking - len(spare), leaving + len(spare)
    if not waiting.share and not leaving:
        _give_up_a_job(donors, cap.counts == "pending", result)


def _give_up_a_job(donors: list[_ShapeJobs], pending_only: bool, result: Plan) -> None:
    """An idle job goes, or else a pending one; or else a busy one, once its tasks have ended."""
    able = [group for group in donors if group.supply > 1 or not group.target.for_tasks]
    if not pending_only and (group := next((group for group in able if group.idle), None)):
        result.drain += _take(group, group.idle, 1)
    elif group := next((group for group in able if group.pending), None):
        result.cancel += _take(group, group.pending, 1)
    elif not pending_only and able and not able[0].finishing:
        result.drain += _take(able[0], able[0].busy, 1)


def _give_up_an_array(donors: list[_ShapeJobs], result: Plan) -> None:
    """Only the last job of a submission frees its place, so the smallest goes whole."""
    able = [array for group in donors if len(group.arrays) > 1 or not group.target.for_tasks for array in group.arrays]
    # Counting only the jobs that stay keeps the choice on the one that is going already.
    staying = ([job for job in array.jobs if job.state not in ("draining", "ending")] for array in able)
    decided = {*result.cancel, *result.drain}
    for job in min(staying, key=len, default=[]):
        if job.state in ("pending", "running") and job not in decided:
            (result.cancel if job.state == "pending" else result.drain).append(job)
