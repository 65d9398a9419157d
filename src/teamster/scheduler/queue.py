"""The calls that are ready, in the order in which they are to run."""

import bisect
import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.demand import WORTH_A_JOB
from teamster.scheduler.limits import LimitClaim
from teamster.scheduler.ranking import coarse

BATCH_BYTES = 2**23
_ORDER = attrgetter("order")


@dataclass(slots=True)
class Timing:
    """What similar calls took, in seconds each."""

    mean: float | None = None
    recent: float | None = None
    longest: float = 0.0
    batch_limit: int | None = None
    """Set while results are so large that a slot can hold only a few."""

    def add(self, calls: int, seconds: float) -> None:
        each = self.recent = max(seconds / calls, 1e-7)
        weight = calls / (calls + 7)
        self.mean = each if self.mean is None else self.mean + weight * (each - self.mean)
        self.longest = max(each, self.longest * 0.95)


@dataclass(eq=False, slots=True)
class TaskQueue:
    """Calls that may share a batch: one function or kind of target, one request, one snapshot."""

    key: Hashable
    group: str
    """That of its first call. Others may belong to other targets of the same kind."""
    route: Route
    timing: Timing
    depth: int
    chunks: deque[TaskChunk] = field(default_factory=deque)
    """Cancelled ones stay here, with `is_queued` false, until they reach the front."""
    waiting: int = 0
    running: dict[int, float] = field(default_factory=dict)
    """When each of its batches started, by number."""
    order: tuple[float, ...] | None = None
    """What it is sorted by among the queues, while any call waits."""
    claims: tuple[LimitClaim, ...] = ()
    """What each of its running calls takes of the cluster's limits."""
    rank: float = 0.0
    """The `rank` of its calls. Higher ones go first."""
    seconds: float | None = None
    """What history expects of its first call. The others are within a factor of two, or all are very short."""
    can_wait: bool = False
    """Its calls will take so long that jobs of their own size are worth the wait."""

    @property
    def expected(self) -> float | None:
        """How long each call will take, if anything tells. What like calls have just taken outranks history."""
        if self.seconds is None:
            return self.route.task.stated_duration or self.timing.mean
        return self.timing.mean or self.seconds

    @property
    def time_needed(self) -> float:
        """How long a job must have left to take one of its calls."""
        task, longest = self.route.task, self.timing.longest or self.seconds or 0.0
        return (task.duration or 1.2 * longest) + (task.notice or 0) + 2

    def count_by_group(self, start: int, stop: int) -> dict[str, int]:
        """The groups of the calls that wait between these two positions."""
        if not (self.chunks and self.chunks[0].info.kind):
            return {self.group: stop - start}
        return Counter(islice((chunk.info.group for chunk in self.chunks if chunk.is_queued), start, stop))


class ReadyQueues:
    """Owns the queues that have waiting or running calls, and their order. It runs on the scheduler's thread."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, TaskQueue] = {}
        self._by_pool: defaultdict[str, dict[Shape, list[TaskQueue]]] = defaultdict(dict)
        self._timings: defaultdict[Hashable, Timing] = defaultdict(Timing)
        self._limited: dict[TaskQueue, None] = {}
        self._changed_pools: set[str] = set()
        self._last_pushed: TaskQueue | None = None

    def __iter__(self) -> Iterator[TaskQueue]:
        return iter(list(self._queues.values()))

    def find(self, chunk: TaskChunk) -> TaskQueue | None:
        """The queue that such calls are in, if any."""
        queue = self._last_pushed
        if queue and queue.waiting:  # most calls are like the one before, and a request is slow to hash
            last = queue.chunks[-1]
            if (
                last.resources is chunk.resources
                and last.function is chunk.function
                and last.info is chunk.info
                and last.rank == chunk.rank
                and last.seconds == chunk.seconds
            ):
                return queue
        return self._queues.get(_key_of(chunk))

    def create(self, chunk: TaskChunk, route: Route, claims: tuple[LimitClaim, ...] = ()) -> TaskQueue:
        """A queue for such calls, which have none."""
        key = _key_of(chunk)
        self._queues[key] = queue = TaskQueue(key, chunk.info.group, route, self._timings[key[0]], chunk.info.depth)
        queue.claims, queue.rank, queue.seconds = claims, chunk.rank or 0.0, chunk.seconds
        queue.can_wait = (chunk.seconds or 0.0) > WORTH_A_JOB  # until the next review
        if claims:
            self._limited[queue] = None
        return queue

    def push(self, queue: TaskQueue, chunk: TaskChunk, front: bool = False) -> None:
        chunk.is_queued = True
        self._last_pushed = queue
        queue.waiting += len(chunk.rows)
        if front:
            queue.chunks.appendleft(chunk)
        else:
            queue.chunks.append(chunk)
        if queue.order is None or front:
            self._changed_pools.update(shape.pool for shape in queue.route.shapes)
            self._sort(queue)

    def take(self, queue: TaskQueue, most: int) -> list[TaskChunk]:
        """The next calls, as far as they are still wanted."""
        taken: list[TaskChunk] = []
        count, size = 0, 0.0
        while queue.chunks and count < most and size < BATCH_BYTES:
            head = queue.chunks[0]
            if not head.is_queued:
                queue.chunks.popleft()
                continue
            if head.batch_limit:
                most = min(most, head.batch_limit)
                if count >= most:
                    break
            chunk = head
            if len(head.rows) > 1:
                rows_that_fit = int((BATCH_BYTES - size) / (head.row_size or 1)) + 1
                chunk = head.split(min(most - count, rows_that_fit))
            if chunk is head:
                queue.chunks.popleft()
            chunk.is_queued = False
            queue.waiting -= len(chunk.rows)
            if chunk.handler.begin(chunk):
                taken.append(chunk)
                count += len(chunk.rows)
                size += chunk.row_size * len(chunk.rows)
        self._sort(queue)
        return taken

    def remove(self, chunk: TaskChunk) -> None:
        if chunk.is_queued and (queue := self.find(chunk)):
            self._remove_from(queue, chunk)

    def remove_all(self, queue: TaskQueue, handler: ResultHandler | None = None) -> list[TaskChunk]:
        """Remove a queue's waiting calls, or only those of one handler."""
        chunks = [chunk for chunk in queue.chunks if chunk.is_queued and handler in (None, chunk.handler)]
        for chunk in chunks:
            self._remove_from(queue, chunk)
        return chunks

    def _remove_from(self, queue: TaskQueue, chunk: TaskChunk) -> None:
        chunk.is_queued = False
        queue.waiting -= len(chunk.rows)
        if not queue.waiting:
            self._sort(queue)
            self.forget_if_done(queue)

    def forget_if_done(self, queue: TaskQueue) -> None:
        if not queue.waiting and not queue.running and self._queues.get(queue.key) is queue:
            del self._queues[queue.key]
            self._limited.pop(queue, None)

    def limits_changed(self) -> None:
        """Calls that a limit held back may now start, on any worker that is idle."""
        for queue in self._limited:
            if queue.waiting:
                self._changed_pools.update(shape.pool for shape in queue.route.shapes)

    def take_changed_pools(self) -> set[str]:
        """The pools that have had calls of a new kind since this was last asked."""
        pools, self._changed_pools = self._changed_pools, set()
        return pools

    def has_calls_for(self, pool: str) -> bool:
        return bool(self._by_pool.get(pool))

    def in_order_for(self, shape: Shape) -> Iterator[TaskQueue]:
        """The queues that a job of this shape may serve. Any change to the queues ends the iterator's use."""
        lists = [queues for routed, queues in self._by_pool[shape.pool].items() if shape.serves(routed)]
        if len(lists) == 1:
            return iter(lists[0])

        def fitted_first(queue: TaskQueue) -> tuple[object, ...]:
            # Among equals, those that the job was fitted to go first: smaller ones have smaller jobs on the way.
            order = _ORDER(queue)
            return order[:3], shape not in queue.route.shapes, order[3:]

        return heapq.merge(*lists, key=fitted_first)

    def _sort(self, queue: TaskQueue) -> None:
        """By priority, rank and depth, and then the oldest: so a stream of small calls cannot starve a large one."""
        while queue.chunks and not queue.chunks[0].is_queued:
            queue.chunks.popleft()
        order = None
        if queue.waiting:
            order = (-queue.route.task.priority, -queue.rank, -queue.depth, queue.chunks[0].serial, id(queue))
        if order == queue.order:
            return
        for shape in queue.route.shapes:
            queues = self._by_pool[shape.pool].setdefault(shape, [])
            if queue.order is not None:
                del queues[bisect.bisect_left(queues, queue.order, key=_ORDER)]
            if order is not None:
                queues.insert(bisect.bisect_left(queues, order, key=_ORDER), queue)
            elif not queues:
                del self._by_pool[shape.pool][shape]
        queue.order = order


def _key_of(chunk: TaskChunk) -> tuple[Hashable, ...]:
    """Its first part is shared by the calls that are expected to take equally long.

    `ReadyQueues.find` must compare every field of the chunk that this reads.
    """
    function, info = chunk.function, chunk.info
    kind = info.group if info.label or function is None else function.identity
    if info.kind:  # one function may do very different work, which the requests then show
        kind = info.kind, chunk.resources
    # A limit counts a batch, and its output is shown, under the name of one group.
    only_for = info.group if chunk.resources.max_parallel or chunk.resources.echo else None
    length = None if chunk.seconds is None else coarse(chunk.seconds)
    return (kind, length), chunk.resources, function and function.snapshot, info.depth, only_for, chunk.rank
