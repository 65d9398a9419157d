"""The calls that are ready, in the order in which they are to run."""

import bisect
import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.tasks.snapshots import Taken

BATCH_BYTES = 2**23
_RANK = attrgetter("rank")


@dataclass(slots=True)
class Timing:
    """What like calls took, in seconds each."""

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
    """Calls that may share a batch: one function or target, one request, one snapshot."""

    key: Hashable
    group: str
    route: Route
    snapshot: Taken
    timing: Timing
    depth: int
    works: deque[TaskChunk] = field(default_factory=deque)
    waiting: int = 0
    running: dict[int, float] = field(default_factory=dict)
    """When each of its batches started, by number."""
    rank: tuple[int, ...] | None = None
    """Its place in the queue, while any call waits."""

    @property
    def time_needed(self) -> float:
        """How long a job must have left to take one of its calls."""
        return (self.route.task.duration or 1.2 * self.timing.longest) + 2


class ReadyQueues:
    def __init__(self) -> None:
        self.lines: dict[Hashable, TaskQueue] = {}
        """Those with calls that wait or run."""
        self.stirred: set[str] = set()
        """Pools that have a new line since this was last cleared."""
        self._queues: defaultdict[str, dict[Shape, list[TaskQueue]]] = defaultdict(dict)
        self._timings: defaultdict[Hashable, Timing] = defaultdict(Timing)
        self._last_pushed: TaskQueue | None = None

    @staticmethod
    def _key_of(work: TaskChunk) -> tuple[Hashable, ...]:
        like = work.info.group if work.info.label else work.code.identity
        return like, work.task, work.code.snapshot, work.info.depth

    def find(self, work: TaskChunk) -> TaskQueue | None:
        """The line that calls like this are in, if any."""
        line = self._last_pushed
        if line and line.waiting:  # most calls come in runs, and a request is slow to hash
            last = line.works[-1]
            if last.task is work.task and last.code is work.code and last.info is work.info:
                return line
        return self.lines.get(self._key_of(work))

    def line_for(self, work: TaskChunk, route: Route) -> TaskQueue:
        key = self._key_of(work)
        if key not in self.lines:
            timing = self._timings[key[0]]
            self.lines[key] = TaskQueue(key, work.info.group, route, work.code.snapshot, timing, work.info.depth)
        return self.lines[key]

    def push(self, line: TaskQueue, work: TaskChunk, front: bool = False) -> None:
        work.line = self._last_pushed = line
        line.waiting += len(work.rows)
        if front:
            line.works.appendleft(work)
        else:
            line.works.append(work)
        if line.rank is None or front:
            self.stirred.update(shape.pool for shape in line.route.shapes)
            self._place(line)

    def take(self, line: TaskQueue, most: int) -> list[TaskChunk]:
        """The next calls, as far as they are still wanted."""
        taken: list[TaskChunk] = []
        count, size = 0, 0.0
        while line.works and count < most and size < BATCH_BYTES:
            head = line.works[0]
            if head.line is None:
                line.works.popleft()
                continue
            if head.batch_limit and count >= (most := min(most, head.batch_limit)):
                break
            work = head
            if len(head.rows) > 1:
                work = head.split(min(most - count, int((BATCH_BYTES - size) / (head.row_size or 1)) + 1))
            if work is head:
                line.works.popleft()
            work.line = None
            line.waiting -= len(work.rows)
            if work.sink._begin(work):
                taken.append(work)
                count += len(work.rows)
                size += work.row_size * len(work.rows)
        self._place(line)
        return taken

    def remove(self, work: TaskChunk) -> None:
        if line := work.line:
            work.line = None
            line.waiting -= len(work.rows)
            if not line.waiting:
                self._place(line)
                self.forget_if_done(line)

    def remove_all(self, line: TaskQueue, sink: ResultHandler | None = None) -> list[TaskChunk]:
        works = [work for work in line.works if work.line and sink in (None, work.sink)]
        for work in works:
            self.remove(work)
        return works

    def forget_if_done(self, line: TaskQueue) -> None:
        if not line.waiting and not line.running and self.lines.get(line.key) is line:
            del self.lines[line.key]

    def has_work_for(self, pool: str) -> bool:
        return bool(self._queues.get(pool))

    def in_order_for(self, shape: Shape) -> Iterator[TaskQueue]:
        """The lines that a job of this shape may serve. Any change to the queue ends the iterator's use."""
        queues = [lines for routed, lines in self._queues[shape.pool].items() if shape.serves(routed)]
        if len(queues) == 1:
            return iter(queues[0])
        # Among equals, those that the job was fitted to go first: smaller ones have smaller jobs on the way.
        return heapq.merge(*queues, key=lambda line: (_RANK(line)[:2], shape not in line.route.shapes, _RANK(line)[2:]))

    def _place(self, line: TaskQueue) -> None:
        """Priority first, then the deepest, then the oldest: so a stream of small calls cannot starve a large one."""
        while line.works and line.works[0].line is None:
            line.works.popleft()
        rank = None
        if line.waiting:
            head = line.works[0]
            rank = (-line.route.task.priority, -line.depth, head.serial, id(line))
        if rank == line.rank:
            return
        for shape in line.route.shapes:
            lines = self._queues[shape.pool].setdefault(shape, [])
            if line.rank is not None:
                del lines[bisect.bisect_left(lines, line.rank, key=_RANK)]
            if rank is not None:
                lines.insert(bisect.bisect_left(lines, rank, key=_RANK), line)
            elif not lines:
                del self._queues[shape.pool][shape]
        line.rank = rank
