"""A pipeline for the simulation. It submits each task once its inputs are there, and says what it has left.

The scheduler, its history and its estimates are real. Only the graph is played here.
"""

import asyncio
import itertools
import math
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from teamster.history.targets import History, Subject
from teamster.model.resources import Resources, check_request
from teamster.model.work import Stage, Tasks
from teamster.protocol.messages import CallInfo
from teamster.scheduler.blobs import Blob
from teamster.scheduler.chunks import PickledFunction, PickledSnapshot, TaskChunk

_BLOB = Blob("blob", b"")
_FUNCTION = PickledFunction("build", "build", _BLOB, PickledSnapshot(_BLOB, 0), True)


@dataclass
class Step:
    """A target."""

    name: str
    seconds: list[float]
    """What each branch takes."""
    request: dict = field(default_factory=dict)
    after: tuple[str, ...] = ()
    follows: str | None = None
    """The step whose branches it needs one by one, or a few at a time."""
    before: dict[int, float] | None = None
    """What branches took in the last run, by position. By default, each took what it takes now."""
    sizes: list[int] | None = None
    """Of each branch's inputs. With them, history knows a branch by its size alone."""
    is_skipped: bool = False
    """It turns out to need no task, once its inputs are there."""
    is_counted: bool = True
    is_temporary: bool = False


def chain(*steps):
    """Each step needs the whole of the one before."""
    for first, second in itertools.pairwise(steps):
        second.after = (first.name,)
    return list(steps)


class SimulatedPipeline:
    """Also the result handler of its tasks. A `blind` one gives the scheduler neither history nor what is left."""

    def __init__(self, world, steps, blind=False, is_alone=True):
        self._world, self._is_blind, self._is_alone = world, blind, is_alone
        self._steps = {step.name: step for step in steps}
        self._requests = {step.name: Resources(**check_request(step.request, step.name)) for step in steps}
        self._histories = _histories_of(steps)
        self._depths, self._calls, self._serials = {}, {}, itertools.count()
        self._unmet, self._users = Counter(), defaultdict(list)
        self._left, self._ready = Counter(), Counter()
        self._expected, self._guesses = defaultdict(Counter), {}
        self._ended = asyncio.Event()
        self.started, self.ended = defaultdict(dict), defaultdict(dict)
        """By step and position."""
        self.core_seconds = self.gpu_seconds = 0.0
        """What the tasks have held."""
        self.forecast = None
        """The scheduler's estimate at the start."""
        for step in steps:
            self._link(step)

    def _link(self, step):
        count, upstream = len(step.seconds), [*step.after, *filter(None, [step.follows])]
        self._depths[step.name] = max((self._depths[name] + 1 for name in upstream), default=0)
        self._left[step.name] = count
        for position in range(count):
            needs = list(step.after)
            if step.follows:
                share = len(self._steps[step.follows].seconds) / count
                first = int(position * share)
                needs += [(step.follows, each) for each in range(first, max(int((position + 1) * share), first + 1))]
            for need in needs:
                self._users[need].append((step.name, position))
            self._unmet[step.name, position] = len(needs)
            self._guess(step, position, is_ready=False)

    async def run(self):
        """Returns the seconds that it took."""
        began = self._world.now
        self._announce()
        for task in [task for task, unmet in self._unmet.items() if not unmet]:
            self._submit(*task)
        self._announce()
        self.forecast = self._world.scheduler.outlook.estimate(time.monotonic(), {})
        async with asyncio.timeout(10**6):
            await self._ended.wait()
        return self._world.now - began

    def _subject(self, step, position, is_ready=True):
        if step.sizes:
            return Subject(self._histories[step.name], step.sizes[position] if is_ready else None)
        return Subject(self._histories[step.name], 0, b"%d" % position)

    def _guess(self, step, position, is_ready):
        estimate = self._subject(step, position, is_ready).estimate()
        seconds = estimate and 1.05 ** round(math.log(max(estimate.seconds, 0.001), 1.05))
        if (step.name, position) in self._guesses:
            self._expected[step.name][self._guesses[step.name, position]] -= 1
        self._guesses[step.name, position] = seconds
        self._expected[step.name][seconds] += 1

    def _submit(self, name, position):
        step, serial = self._steps[name], next(self._serials)
        self._ready[name] += 1
        if step.is_skipped:
            return self._finish(name, position)
        self._guess(step, position, is_ready=True)
        info = CallInfo(name, f"{name}[{position}]", depth=self._depths[name])
        chunk = TaskChunk(_FUNCTION, [step.seconds[position]], self._requests[name], info, self, serial)
        chunk.subject = None if self._is_blind else self._subject(step, position)
        self._calls[serial] = name, position
        self._world.scheduler.submit(chunk)

    def _finish(self, name, position):
        self._left[name] -= 1
        self._ready[name] -= 1
        self._expected[name][self._guesses[name, position]] -= 1
        for user in self._users[name, position] + ([] if self._left[name] else self._users[name]):
            self._unmet[user] -= 1
            if not self._unmet[user]:
                self._submit(*user)

    def _announce(self):
        stages = [self._stage(step) for step in self._steps.values() if self._left[step.name]]
        if not self._is_blind:
            self._world.scheduler.expect(self, stages or None, self._is_alone)
        if not stages:
            self._ended.set()

    def _stage(self, step):
        request, expected = self._requests[step.name], self._expected[step.name]
        tasks = [Tasks(request, number, seconds) for seconds, number in expected.items() if number]
        return Stage(
            step.name,
            tuple(sorted(tasks, key=lambda each: -(each.seconds or 0))),
            self._ready[step.name],
            after=tuple(name for name in step.after if self._left[name]),
            follows=(step.follows,) if self._left[step.follows] else (),
            is_counted=step.is_counted,
            is_temporary=step.is_temporary,
        )

    # The result handler

    def begin(self, chunk):
        name, position = self._calls[chunk.serial]
        self.started[name][position] = self._world.now
        return True

    def postpone(self, chunk):
        return True

    def deliver(self, chunk, values):
        name, position = self._calls.pop(chunk.serial)
        self.ended[name][position] = self._world.now
        self.core_seconds += chunk.rows[0] * chunk.resources.cores
        self.gpu_seconds += chunk.rows[0] * chunk.resources.gpus.amount
        self._finish(name, position)
        self._announce()

    def fail(self, chunk, error):
        raise error


def _histories_of(steps):
    with tempfile.TemporaryDirectory() as folder:
        earlier, history = History(Path(folder, "history")), History(Path(folder, "history"))
        for step in steps:
            for position, seconds in enumerate(step.seconds) if step.before is None else step.before.items():
                size, branch = (step.sizes[position], None) if step.sizes else (0, b"%d" % position)
                earlier.of(step.name, b"").record(size, branch, seconds)
        earlier.save()
        return {step.name: history.of(step.name, b"") for step in steps}
