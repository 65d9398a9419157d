"""What the jobs are doing and why tasks wait, in plain words."""

import time
from collections import Counter, defaultdict

from teamster.backends.base import Backend
from teamster.fleet.fleets import Fleets
from teamster.fleet.jobs import Job
from teamster.journal.events import PLAIN_GROUP, Size, Wait
from teamster.model.pool import Pool
from teamster.model.shape import Shape
from teamster.model.site import Site
from teamster.model.units import counted
from teamster.scheduler.autoscaler import Autoscaler
from teamster.scheduler.job_info import JobInfo
from teamster.scheduler.registry import WorkerRegistry

MAX_WAITS = 100


class Explainer:
    """Reads the jobs and the demand, and changes nothing. It runs on the scheduler's thread."""

    def __init__(self, fleets: Fleets, registry: WorkerRegistry, autoscaler: Autoscaler) -> None:
        self._fleets, self._registry, self._autoscaler = fleets, registry, autoscaler

    def jobs(self, pool: str | None) -> list[JobInfo]:
        """Those that are pending or running."""
        found = []
        for job in self._fleets.jobs():
            shape, connected = job.shape, self._registry.jobs.get(job)
            if pool in (None, shape.pool) and job.state != "ending":
                tasks = sum(len(worker.batches) for worker in connected.workers) if connected else 0
                if connected:
                    shape = connected.workers[0].granted
                sizes = (shape.cores, shape.memory, shape.gpus.number, shape.nodes)
                found.append(JobInfo(job.id, shape.pool, job.state, job.reason, *sizes, tasks))
        return found

    def waits(self) -> list[Wait]:
        """As of the autoscaler's last review."""
        waits: dict[tuple[str, Size], Wait] = {}
        jobs = self._jobs_by_shape() if self._autoscaler.loads else {}
        for shape, loads in self._autoscaler.loads.items():
            reason, tasks = None, Counter[tuple[str, Size]]()
            for queue, load in loads:
                if load.waiting:
                    size = Size.of(load.task)
                    groups = queue.count_by_group(0, load.waiting) if queue else {PLAIN_GROUP: load.waiting}
                    tasks.update({(group, size): count for group, count in groups.items()})
            for (group, size), count in tasks.items():
                if (group, size) in waits or len(waits) < MAX_WAITS:
                    reason = reason or self._reason(shape, jobs.get(shape, []))
                    waits.setdefault((group, size), Wait(group, count, size, {})).pools[shape.pool] = reason
        return [*waits.values(), *self._held_by_limits()]

    def _held_by_limits(self) -> list[Wait]:
        tasks = Counter[tuple[str, Size, str]]()
        for queue, (held, limit) in self._autoscaler.limited.items():
            size, first = Size.of(queue.route.task), max(queue.waiting - held, 0)
            for group, count in queue.count_by_group(first, first + held).items():
                tasks[group, size, limit] += count
        return [Wait(group, count, size, {}, limit) for (group, size, limit), count in tasks.most_common(MAX_WAITS)]

    def why_missing(self, shapes: list[Shape]) -> str:
        """Why there are not more jobs of these shapes."""
        jobs = self._jobs_by_shape()
        reasons = [f"pool {shape.pool}: {self._reason(shape, jobs[shape])}" for shape in shapes]
        return "; ".join(reasons) or "none is asked for: call scale() first"

    def _jobs_by_shape(self) -> defaultdict[Shape, list[Job]]:
        jobs = defaultdict(list)
        for job in self._fleets.jobs():
            jobs[job.shape].append(job)
        return jobs

    def _reason(self, shape: Shape, jobs: list[Job]) -> str:
        fleet, connected, held = self._fleets.of(shape.pool), self._registry.jobs, self._autoscaler.held
        states = Counter(job.state for job in jobs)
        parts = []
        if states["running"]:
            assembling = any(not connected[job].is_complete for job in jobs if job in connected)
            remark = "still assembling" if assembling else "with no room"
            if spared := sum(connected[job].is_passed_over for job in jobs if job in connected):
                remark = f"and the last tasks wait briefly for the fuller ones, so that {spared} can be released"
            parts.append(f"{counted(states['running'], 'job')} running, {remark}")
        if self._has_larger_jobs_with_room(shape):
            parts.append("larger jobs have room, but these long tasks would leave them partly empty")
        if states["starting"]:
            parts.append(f"{counted(states['starting'], 'job')} started and not yet connected")
        if pending := [job for job in jobs if job.state == "pending"]:
            parts.append(_why_pending(pending, fleet.backend.name))
            if about_queue := _about_queue(fleet.state.site, fleet.pools[shape.pool], shape, fleet.backend):
                parts.append(about_queue)
        if states["submitting"]:
            doubt = next((job.submission.doubt for job in jobs if job.state == "submitting"), None)
            unclear = f" with no clear answer ({doubt}), so the queue is being searched" if doubt else ""
            parts.append(f"{counted(states['submitting'], 'job')} being submitted{unclear}")
        if shape.pool in held:
            parts.append(f"scale() holds the pool at {counted(held[shape.pool], 'job')}")
        if held_back := fleet.why_held_back(shape):
            parts.append(held_back)
        if fleet.poll_error:
            parts.append(f"{fleet.backend.name} does not answer ({fleet.poll_error})")
        return "; ".join(parts) or "a job is about to be submitted"

    def _has_larger_jobs_with_room(self, shape: Shape) -> bool:
        loads = self._autoscaler.loads.get(shape, ())
        task = next((load.task for queue, load in loads if queue and queue.can_wait and load.waiting), None)
        return task is not None and any(
            worker.shape != shape and worker.shape.serves(shape) and worker.capacity.has_room(worker.share_for(task))
            for worker in self._registry.workers.values()
            if worker.connected.takes_tasks
        )


def _about_queue(site: Site, pool: Pool, shape: Shape, backend: Backend) -> str | None:
    """What the site has told of the jobs' queue, if that may be why they are pending."""
    effects = backend.option_effects((*pool.options, *shape.options))
    name = pool.queue or site.default_queue
    if pool.template or effects.changes_queue or (site.routes_jobs and not pool.queue):  # they may be in another
        return None
    queue, place = site.queue(name), f"queue {name!r}" if name else "the site"
    if not queue.open:
        return f"{place} was starting no jobs when this run began"
    if queue.access == "denied":
        return f"the access list of {place} leaves you out"
    if queue.access == "restricted":
        return f"{place} is kept for some users, and you may not be one"
    if queue.whole_nodes or effects.whole_nodes:
        return "each job needs a whole node to be free"
    return None


def _why_pending(jobs: list[Job], backend: str) -> str:
    reasons = Counter(job.reason for job in jobs if job.reason)
    commonest = ", ".join(reason for reason, _ in reasons.most_common(3)) or "no reason given yet"
    text = f"{counted(len(jobs), 'job')} pending in {backend} ({commonest})"
    if starts := [job.expected_start for job in jobs if job.expected_start]:
        text += time.strftime(", expected to start at %Y-%m-%d %H:%M", time.localtime(min(starts)))
    return text
