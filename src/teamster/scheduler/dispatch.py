"""Matches workers that have room with queues that have calls."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice

from teamster.scheduler import placement
from teamster.scheduler.limits import Limits
from teamster.scheduler.queue import ReadyQueues, TaskQueue
from teamster.scheduler.workers import WorkerState

SHORT_SEARCH = 100
"""So many queues are always considered for a worker. A search through the rest may have to wait its turn."""
REST_AFTER_LONG_SEARCH = 10
"""As a multiple of the time that it took, so that thousands of queues that fit nowhere cannot occupy the driver."""
SAVED_REST = 1.0
"""Up to so many seconds in which there was no long search count as rest for later ones."""


class Dispatcher:
    """Owns the record of which workers may have room, and what they make room for. On the scheduler's thread."""

    def __init__(self, queues: ReadyQueues, limits: Limits) -> None:
        self._queues = queues
        self._limits = limits
        self._with_free_cores: defaultdict[str, dict[WorkerState, None]] = defaultdict(dict)
        """By pool. The last to have had a batch is at the end."""
        self._to_visit: dict[WorkerState, None] = {}
        self._with_first_choice: dict[WorkerState, None] = {}
        self._awaiting_long_search: dict[WorkerState, None] = {}
        self._rested_at = -math.inf
        self._holders: dict[TaskQueue, set[WorkerState]] = {}
        """The workers that are making room for each queue."""

    def visit(self, worker: WorkerState) -> None:
        """The worker may have room, or may now be allowed to use it."""
        self._to_visit[worker] = None

    def give_first_choice(self, worker: WorkerState) -> None:
        """When it is next visited, it chooses before the workers that have only just become free."""
        self._with_first_choice[worker] = None

    def forget(self, worker: WorkerState) -> None:
        self._with_free_cores[worker.shape.pool].pop(worker, None)
        self._to_visit.pop(worker, None)
        self._awaiting_long_search.pop(worker, None)
        self._hold(worker, None)

    def next_due(self, now: float) -> float | None:
        """In how many seconds `assignments` may have more to give, if nothing else happens."""
        if self._to_visit:
            return 0.0
        return max(self._rested_at - now, 0.0) if self._awaiting_long_search else None

    def assignments(self, now: float) -> Iterator[tuple[WorkerState, TaskQueue]]:
        """Workers, each with the queue whose next calls it is to start. The caller starts them before it asks again."""
        first = {worker: None for worker in self._with_first_choice if worker in self._to_visit}
        workers, self._to_visit, self._with_first_choice = self._to_visit, {}, {}
        if now >= self._rested_at:
            workers, self._awaiting_long_search = self._awaiting_long_search | workers, {}
        for worker in first | workers:
            candidates = self._with_free_cores[worker.shape.pool]
            candidates.pop(worker, None)
            candidates[worker] = None
            yield from self._fill(worker, now)
        for pool in self._queues.take_changed_pools():
            yield from self._fill_pool(pool, now)

    def _fill_pool(self, pool: str, now: float) -> Iterator[tuple[WorkerState, TaskQueue]]:
        """The most recently used workers go first, so that the others can reach their idle timeout."""
        candidates, not_full = self._with_free_cores[pool], []
        while candidates and self._queues.has_calls_for(pool):
            worker = next(reversed(candidates))
            yield from self._fill(worker, now)
            if worker in candidates:
                del candidates[worker]
                not_full.append(worker)
        candidates.update(dict.fromkeys(reversed(not_full)))

    def _fill(self, worker: WorkerState, now: float) -> Iterator[tuple[WorkerState, TaskQueue]]:
        held_for = None
        while _may_take_tasks(worker):
            queue, held_for = self._choose(worker, now)
            if queue is None:
                self._hold(worker, held_for)
                return
            yield worker, queue
            self.release_holders()
        self._with_free_cores[worker.shape.pool].pop(worker, None)
        self._hold(worker, held_for)

    def _choose(self, worker: WorkerState, now: float) -> placement.Choice:
        queues = (queue for queue in self._queues.in_order_for(worker.shape) if self._limits.allows(queue.claims))
        choice = placement.choose(worker, islice(queues, SHORT_SEARCH), self._holders, now)
        if choice.queue or (following := next(queues, None)) is None:
            return choice
        began = time.monotonic()
        if began < self._rested_at:
            self._awaiting_long_search[worker] = None
            return choice
        choice = placement.choose(worker, chain([following], queues), self._holders, now, choice.held_for)
        rest = REST_AFTER_LONG_SEARCH * (time.monotonic() - began)
        self._rested_at = max(self._rested_at, began - SAVED_REST) + rest
        return choice

    def release_holders(self) -> None:
        """Let workers go on that were making room for calls that no longer wait, or that a limit holds back."""
        for queue in [queue for queue in self._holders if not queue.waiting or not self._limits.allows(queue.claims)]:
            for worker in list(self._holders[queue]):
                self._hold(worker, None)
                self.visit(worker)

    def _hold(self, worker: WorkerState, queue: TaskQueue | None) -> None:
        if before := worker.held_for:
            self._holders[before].remove(worker)
            if not self._holders[before]:
                del self._holders[before]
        if queue:
            self._holders.setdefault(queue, set()).add(worker)
        worker.held_for = queue
        worker.capacity.set_waiting(worker.share_for(queue.route.task) if queue else None, "ours")


def _may_take_tasks(worker: WorkerState) -> bool:
    """One whose cores plain tasks hold is considered too, so that ours can wait for their turn."""
    has_cores = worker.capacity.free_cores > 0 or worker.capacity.plain_reservations > 0
    connected = worker.connected
    return has_cores and connected.takes_tasks and not connected.is_passed_over and worker.reachability.is_normal
