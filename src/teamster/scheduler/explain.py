"""Why tasks wait, in plain words."""

import time
from collections import Counter, defaultdict

from teamster.fleet.jobs import Job
from teamster.journal.events import Size, Wait
from teamster.model.shape import Shape
from teamster.model.units import counted
from teamster.scheduler.autoscaler import Autoscaler

MAX_WAITS = 100


def waits_of(staffing: Autoscaler) -> list[Wait]:
    jobs: defaultdict[Shape, list[Job]] = defaultdict(list)
    for fleet in staffing.fleets:
        for submission in fleet.ledger.submissions.values():
            jobs[submission.shape] += submission.jobs
    waits: dict[tuple[str, Size], Wait] = {}
    for shape, loads in staffing.loads.items():
        reason, tasks = None, Counter[tuple[str, Size]]()
        for group, load in loads:
            task = load.task
            tasks[group, Size(task.cores, task.memory, task.gpus.number, task.duration)] += load.waiting
        for key, count in (+tasks).items():
            if key in waits or len(waits) < MAX_WAITS:
                reason = reason or reason_for(staffing, shape, jobs[shape])
                waits.setdefault(key, Wait(key[0], count, key[1], {})).pools[shape.pool] = reason
    return list(waits.values())


def reason_for(staffing: Autoscaler, shape: Shape, jobs: list[Job]) -> str:
    fleet = staffing.fleet_of(shape.pool)
    states = Counter(job.state for job in jobs)
    parts = []
    if states["running"]:
        assembling = any(not staffing.crews[job].is_complete for job in jobs if job in staffing.crews)
        parts.append(
            f"{counted(states['running'], 'job')} running, {'still assembling' if assembling else 'with no room'}"
        )
    if states["starting"]:
        parts.append(f"{counted(states['starting'], 'job')} started and not yet connected")
    if pending := [job for job in jobs if job.state == "pending"]:
        reasons = Counter(job.reason for job in pending if job.reason)
        words = ", ".join(reason for reason, _ in reasons.most_common(3)) or "no reason given yet"
        part = f"{counted(len(pending), 'job')} pending in {fleet.backend.name} ({words})"
        if start := min(filter(None, (job.expected_start for job in pending)), default=None):
            part += time.strftime(", expected to start at %Y-%m-%d %H:%M", time.localtime(start))
        parts.append(part)
    if states["submitting"]:
        doubt = next((job.submission.doubt for job in jobs if job.state == "submitting"), None)
        unclear = f" with no clear answer ({doubt}), so the queue is being searched" if doubt else ""
        parts.append(f"{counted(states['submitting'], 'job')} being submitted{unclear}")
    if shape.pool in staffing.held:
        parts.append(f"scale() holds the pool at {counted(staffing.held[shape.pool], 'job')}")
    if shape in fleet.held_back and not fleet.backend.one_job:
        parts.append(fleet.held_back[shape])
    if fleet.silence:
        parts.append(f"{fleet.backend.name} does not answer ({fleet.silence})")
    return "; ".join(parts) or "a job is about to be submitted"
