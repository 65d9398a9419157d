"""Simulates the rest of a run. Similar tasks move together, so the cost depends on the number of stages."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from teamster.model.errors import NoPoolFits
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.model.work import Stage, critical_paths
from teamster.scheduler.demand import WORTH_A_JOB
from teamster.scheduler.forecast.supply import PoolAccount, PresentJobs, ShapeAccount, Supply, Usage

_ROUNDS = 4
"""One step runs at most this part of what is left of some tasks, unless that is a single task for each slot."""
_EXACT_STEPS = 300
_PRECISION = 0.01
"""After so many steps, tasks that end within this part of the time so far are taken to end together."""
_RUNNING_GROUPS = 8
_OVERDUE = 0.1
"""A running task is expected to go on for at least this part of the time that it has taken."""


class StageTimes(NamedTuple):
    """In seconds from now."""

    ready: float
    """When its first task has its inputs."""
    end: float
    is_known: bool
    """False if it has, or waits for, tasks of unknown duration. These count as taking no time."""


def _by_pool() -> defaultdict[str, Usage]:
    return defaultdict(Usage)


@dataclass
class RunEstimate:
    seconds: float = 0.0
    stages: dict[str, StageTimes] = field(default_factory=dict)
    pools: dict[str, Usage] = field(default_factory=dict)
    unplaceable: list[str] = field(default_factory=list)
    """The stages with tasks that fit no pool. These count as taking no time and no job."""
    held: defaultdict[str, defaultdict[str, Usage]] = field(default_factory=lambda: defaultdict(_by_pool))
    """By stage and pool: the part of their jobs that its tasks take while they run, and the jobs started for them."""
    held_in_all: defaultdict[str, Usage] = field(default_factory=_by_pool)

    def shares_of(self, stage: str) -> dict[str, Usage]:
        """A stage's part of what each pool is charged for."""
        return {name: self.pools[name].share(own, self.held_in_all[name]) for name, own in self.held[stage].items()}


class Change(NamedTuple):
    """Like tasks of a stage become ready or end."""

    time: float
    stage: Stage
    shape: Shape
    jobs: float
    """How many jobs of that shape they fill. It is negative if they end."""
    seconds: float | None
    most_jobs: float
    """How many the stage can use at once."""


def estimate(
    stages: Sequence[Stage],
    supply: Supply,
    running: Mapping[str, Sequence[float]] | None = None,
    until: float = math.inf,
    watch: Callable[[Change], None] | None = None,
) -> RunEstimate:
    """`running` has, for some stages, how long each of their running tasks has run. It stops soon after `until`."""
    return _Projection(stages, supply, watch).run(running or {}, until)


@dataclass(eq=False)
class _Kind:
    """Where the tasks with one request can run."""

    request: Resources
    met: Resources
    shares: dict[ShapeAccount, float]
    """For each shape that it may use, how much of a job a task takes."""
    tags: dict[str, float]
    """What a task takes of `[limits]`."""
    most_at_once: float
    queue: list[tuple[tuple[float, ...], _StagePart]]
    """A heap of the parts that have ready tasks. Kinds that compete for the same room share it."""


@dataclass(eq=False, slots=True)
class _Progress:
    stage: Stage
    total: int
    unmet: int
    is_known: bool = True
    parts: list[_StagePart] = field(default_factory=list)
    followed: list[_Progress] = field(default_factory=list)
    followers: list[_Progress] = field(default_factory=list)
    successors: list[_Progress] = field(default_factory=list)
    released: int = 0
    running: int = 0
    done: int = 0
    first_ready: float | None = None
    has_ended: bool = False


@dataclass(eq=False, slots=True)
class _StagePart:
    """One `Tasks` of a stage."""

    progress: _Progress
    kind: _Kind
    seconds: float | None
    order: tuple[float, ...]
    unready: int
    ready: int = 0
    is_queued: bool = False


class _Started(NamedTuple):
    """So many slots, each of which runs `rounds` tasks."""

    end: float
    serial: int
    part: _StagePart
    account: ShapeAccount
    slots: int
    rounds: int


class _Projection:
    def __init__(self, stages: Sequence[Stage], supply: Supply, watch: Callable[[Change], None] | None) -> None:
        self._supply, self._watch = supply, watch
        self._result = RunEstimate()
        self._now = 0.0
        self._serials = itertools.count()
        self._pools: dict[str, PoolAccount] = {}
        self._accounts: dict[Shape, ShapeAccount] = {}
        self._kinds: dict[Resources, _Kind | None] = {}
        self._queues: defaultdict[Hashable, list[tuple[tuple[float, ...], _StagePart]]] = defaultdict(list)
        self._tags_in_use: defaultdict[str, float] = defaultdict(float)
        self._started: list[_Started] = []
        self._stages: dict[str, _Progress] = {}
        paths = critical_paths(stages)
        for stage in stages:
            self._add(stage, paths[stage.name])

    def _add(self, stage: Stage, path: float) -> None:
        progress = self._stages[stage.name] = _Progress(stage, 0, len(stage.after))
        for name in stage.after:
            self._stages[name].successors.append(progress)
        for name in stage.follows:
            self._stages[name].followers.append(progress)
            progress.followed.append(self._stages[name])
        progress.is_known = all(self._stages[name].is_known for name in (*stage.after, *stage.follows))
        for request, number, seconds in stage.tasks:
            if kind := self._kind_of(request):
                order = (-request.priority, -path - (seconds or 0.0), next(self._serials))
                progress.parts.append(_StagePart(progress, kind, seconds, order, number))
                progress.total += number
            elif stage.name not in self._result.unplaceable[-1:]:
                self._result.unplaceable.append(stage.name)
            progress.is_known &= kind is not None and seconds is not None

    def _kind_of(self, request: Resources) -> _Kind | None:
        try:
            return self._kinds[request]
        except KeyError:
            kind = self._kinds[request] = self._new_kind(request)
            return kind

    def _new_kind(self, request: Resources) -> _Kind | None:
        try:
            route = self._supply.route(request)
        except NoPoolFits:
            return None
        limits, ranks = self._supply.limits, request.ranks or 1
        tags = {tag: amount * ranks for tag, amount in request.tags if tag in limits}
        if any(amount > limits[tag] + 1e-9 for tag, amount in tags.items()):
            return None
        shares = {self._account(shape): min(ranks / shape.tasks_at_once(route.task), 1) for shape in route.shapes}
        overall = self._supply.max_jobs or math.inf
        most = min(
            sum(min(account.pool.terms.max_jobs, overall) / share for account, share in shares.items()),
            request.max_parallel or math.inf,
            *(limits[tag] / amount for tag, amount in tags.items()),
        )
        return _Kind(request, route.task, shares, tags, most, self._queues[*shares.items(), *tags.items()])

    def _account(self, shape: Shape) -> ShapeAccount:
        if shape.pool not in self._pools:
            self._pools[shape.pool] = PoolAccount(self._supply.terms(shape.pool))
        if shape not in self._accounts:
            present = self._supply.present.get(shape, PresentJobs())
            self._accounts[shape] = ShapeAccount(shape, self._pools[shape.pool], present)
        return self._accounts[shape]

    def run(self, running: Mapping[str, Sequence[float]], until: float) -> RunEstimate:
        for name, progress in self._stages.items():
            self._release(progress, min(max(progress.stage.ready, len(running.get(name, ()))), progress.total))
            if name in running:
                self._resume(progress, running[name])
        self._pass_on(list(reversed(self._stages.values())))
        for step in itertools.count():
            self._start_what_fits()
            if self._now > until or not self._wait(_PRECISION * self._now if step > _EXACT_STEPS else 0.0):
                break
        return self._close()

    # Inputs

    def _release(self, progress: _Progress, ready: int) -> None:
        """So many of a stage's tasks have their inputs, counting those that had them before."""
        if ready and progress.first_ready is None:
            progress.first_ready = self._now
        for part in progress.parts:
            if (number := min(ready - progress.released, part.unready)) > 0:
                part.unready -= number
                part.ready += number
                progress.released += number
                self._add_backlog(part, number)
                self._enqueue(part)

    def _enqueue(self, part: _StagePart) -> None:
        if part.ready and not part.is_queued:
            part.is_queued = True
            heapq.heappush(part.kind.queue, (part.order, part))

    def _add_backlog(self, part: _StagePart, tasks: int) -> None:
        for account, share in part.kind.shares.items():
            account.backlog += tasks * share * (WORTH_A_JOB if part.seconds is None else part.seconds)
            if self._watch:
                stage, most = part.progress.stage, part.kind.most_at_once * share
                self._watch(Change(self._now, stage, account.shape, tasks * share, part.seconds, most))

    def _pass_on(self, changed: list[_Progress]) -> None:
        """Release what these stages can now start, and end those that are done."""
        while changed:
            progress = changed.pop()
            if progress.has_ended:
                continue
            is_free = not progress.unmet and all(each.has_ended for each in progress.followed)
            if is_free:
                self._release(progress, progress.total)
            elif not progress.unmet:
                part_done = min(each.done / (each.total or 1) for each in progress.followed if not each.has_ended)
                at_first = min(progress.stage.ready, progress.total)
                self._release(progress, at_first + int(part_done * (progress.total - at_first) + 1e-9))
            if is_free and progress.done == progress.total:
                progress.has_ended = True
                ready = self._now if progress.first_ready is None else progress.first_ready
                self._result.stages[progress.stage.name] = StageTimes(ready, self._now, progress.is_known)
                for successor in progress.successors:
                    successor.unmet -= 1
                changed += [*progress.followers, *(each for each in progress.successors if not each.unmet)]

    # Starting

    def _resume(self, progress: _Progress, ages: Sequence[float]) -> None:
        """The longest tasks start first, so those that have run longest are taken to be these."""
        ages = sorted(ages)
        size = math.ceil(len(ages) / _RUNNING_GROUPS)
        for part in progress.parts:
            while ages and part.ready:
                slots = min(size, len(ages), part.ready)
                age = sum(ages[-slots:]) / slots
                del ages[-slots:]
                left = 0.0 if part.seconds is None else max(part.seconds - age, _OVERDUE * age)
                account = max(part.kind.shares, key=lambda account: account.present.running - account.used)
                self._start(part, account, slots, 1, left)

    def _start_what_fits(self) -> None:
        for queue in sorted(filter(None, self._queues.values()), key=lambda queue: queue[0][0]):
            while queue and self._start_some(queue[0][1]):
                heapq.heappop(queue)[1].is_queued = False

    def _start_some(self, part: _StagePart) -> bool:
        """False if tasks are left for want of room, which those behind them would not find either."""
        kind, progress, limits = part.kind, part.progress, self._supply.limits
        allowed = (kind.request.max_parallel or math.inf) - progress.running
        for account, share in kind.shares.items():
            jobs = account.room(self._now, min(part.ready, allowed) * share, self._jobs_allowed(account.pool))
            room = [jobs / share, part.ready, allowed]
            room += [(limits[tag] - self._tags_in_use[tag]) / amount + 1e-6 for tag, amount in kind.tags.items()]
            if (slots := int(min(room))) > 0:
                left = part.ready + part.unready
                rounds = max(min(part.ready // slots, int(left / (_ROUNDS * kind.most_at_once))), 1)
                rounds = part.ready // slots if not part.seconds else rounds
                self._start(part, account, slots, rounds, rounds * (part.seconds or 0.0))
                allowed -= slots
        return not part.ready or allowed <= 0

    def _jobs_allowed(self, pool: PoolAccount) -> float:
        if pool.terms.is_shared or self._supply.max_jobs is None:
            return math.inf
        return self._supply.max_jobs - sum(each.busy for each in self._pools.values() if not each.terms.is_shared)

    def _start(self, part: _StagePart, account: ShapeAccount, slots: int, rounds: int, seconds: float) -> None:
        part.ready -= slots * rounds
        pool, jobs_before = account.pool, account.pool.usage.jobs
        self._hold(part, account, slots)
        account.count_tasks(slots * rounds)
        held = Usage(slots * rounds, pool.usage.jobs - jobs_before)
        if pool.terms.is_shared:
            met = part.kind.met
            held.core_seconds = slots * seconds * met.cores * (met.ranks or 1)
            held.gpu_seconds = slots * seconds * met.gpus.amount * (met.ranks or 1)
        else:
            held.add_job_time(account.shape, slots * seconds * part.kind.shares[account])
        self._result.held[part.progress.stage.name][account.shape.pool].add(held)
        self._result.held_in_all[account.shape.pool].add(held)
        heapq.heappush(self._started, _Started(self._now + seconds, next(self._serials), part, account, slots, rounds))

    def _hold(self, part: _StagePart, account: ShapeAccount, slots: int) -> None:
        part.progress.running += slots
        account.use(slots * part.kind.shares[account], self._now)
        for tag, amount in part.kind.tags.items():
            self._tags_in_use[tag] += slots * amount

    # Ending

    def _wait(self, precision: float) -> bool:
        """Go on to the next time at which something may start. False if there is none."""
        then = self._started[0].end if self._started else math.inf
        if any(self._queues.values()):
            then = min(then, self._next_jobs())
        if then == math.inf:
            return False
        ended = []
        while self._started and self._started[0].end <= then + precision:
            ended.append(heapq.heappop(self._started))
        self._now = max(then, ended[-1].end) if ended else then
        changed: Counter[_Progress] = Counter()
        for _, _, part, account, slots, rounds in ended:
            self._hold(part, account, -slots)
            self._add_backlog(part, -slots * rounds)
            changed[part.progress] += slots * rounds
        for progress, tasks in changed.items():
            progress.done += tasks
            for part in progress.parts:  # `max_parallel` may have held them back
                self._enqueue(part)
        self._pass_on([*(follower for progress in changed for follower in progress.followers), *changed])
        return True

    def _next_jobs(self) -> float:
        """When jobs next come, or may be replaced by others."""
        times = [pool.next_room(self._now) for pool in self._pools.values()]
        times += [pool.terms.wait for pool in self._pools.values()]
        times += [account.next_jobs for account in self._accounts.values()]
        times += [jobs.due for jobs in self._supply.present.values() if jobs.pending]
        return min((each for each in times if each > self._now), default=math.inf)

    def _close(self) -> RunEstimate:
        result = self._result
        result.seconds = self._now
        for account in self._accounts.values():
            account.close(self._now)
        for name, pool in self._pools.items():
            pool.close(self._now, result.held_in_all[name])
            result.pools[name] = pool.usage
        return result
