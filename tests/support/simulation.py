"""A cluster in virtual time. The scheduler and its fleet are real; the site, workers and Dask are played here.

What must never happen is asserted as it goes: a busy job told to leave or cancelled, another's job cancelled, a task
finished twice, a `max_jobs` passed.
"""

import asyncio
import functools
import itertools
import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import msgspec

from teamster.fleet.providers import Provider
from teamster.journal.events import Notice, Waiting
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.resources import Resources, check_request
from teamster.protocol import run_files
from teamster.protocol.messages import CallInfo, Hello, Leave, Report, warning_time
from teamster.scheduler.blobs import Blob
from teamster.scheduler.chunks import PickledFunction, PickledSnapshot, TaskChunk
from teamster.scheduler.interfaces import PlainActivity
from teamster.scheduler.pacing import GATHERING
from teamster.scheduler.scheduler import Scheduler

from support.fake_site import FakeSite, Habits
from support.virtual_time import run_in_virtual_time

TICK = 2.0
"""How often the loops wake when nothing happens. Their real pace would only make the runs slower."""
_BLOB = Blob("blob", b"")
_SNAPSHOT = PickledSnapshot(_BLOB, 0)
_versions = functools.cache(run_files.versions)


def simulate(story, pools, habits=None, max_jobs=None, seed=0, gathering=GATHERING, limits=None, keep=0, tick=TICK):
    """Run `await story(world)`, then close the cluster. Returns the world.

    Reviews take no virtual time, so many jobs need a longer `gathering`, and long runs a longer `tick`.
    """

    async def run(directory):
        world = World(directory, pools, habits or Habits(), max_jobs, seed, limits, keep)
        with mock.patch("teamster.fleet.fleet.in_thread", world.in_thread):
            await story(world)
            await world.close()
        return world

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("teamster.fleet.requests.versions", _versions),
        mock.patch("teamster.fleet.fleet.STEP_INTERVAL", tick),
        mock.patch("teamster.scheduler.pacing.REVIEW_INTERVAL", tick),
        mock.patch("teamster.scheduler.scheduler.WAITS_INTERVAL", 30 * tick),
        mock.patch("teamster.scheduler.failures.in_thread", _at_once),
        mock.patch("teamster.scheduler.pacing.GATHERING", gathering),
    ):
        return run_in_virtual_time(run(Path(directory)))


async def _at_once(call, *arguments):
    return call(*arguments)


def _raise(error):
    raise error


class _NoPlainDask:
    is_in_use = False

    def loads(self, *_):
        return []

    take_notices = standing_warnings = capacity_changed = loads

    def take_activity(self):
        return PlainActivity({}, 0, 0)

    def review(self, *_, **__):
        return False, False, False

    async def retire(self, *_, **__):
        return True


@dataclass
class JobAccount:
    """What the site charges for. Times are the world's."""

    pool: str
    cores: int
    gpus: int
    walltime: float | None
    submitted: float
    started: float | None = None
    ended: float | None = None

    @property
    def seconds(self):
        return 0.0 if self.started is None else self.ended - self.started


class World:
    """Also the engine of its scheduler, and the result handler of its tasks."""

    def __init__(self, directory, pools, habits, max_jobs, seed, limits=None, keep=0):
        self.plain = _NoPlainDask()
        self.site = site = FakeSite(habits, random.Random(seed))
        site.on_enter, site.on_start, site.on_end, site.on_cancel = self._entered, self._boot, self._lose, self._check
        self.submitted, self.done, self.errors, self.interrupted = 0, Counter(), [], Counter()
        self.notices, self.most_connected, self.is_closing, self.is_empty = [], 0, False, None
        self.ahead, self._accounts = [], {}
        self.start_failure = lambda job: None
        """What a job prints before it exits without connecting, if it does."""
        self._serials, self._began = itertools.count(), time.monotonic()

        for name, pool in pools.items():
            pool.env = {"POOL": name}
        folder = RunFolder.create(directory)
        folder.jobs.mkdir()
        folder.logs.mkdir()
        self._journal = Journal(folder.journal)
        self._journal.listeners.append(self._heard)
        site.worker_overhead = 0
        config = Config(directory, directory, max_jobs=max_jobs, limits=limits or {}, keep=keep)
        sites = {Provider(site): site.describe()}
        self.scheduler = Scheduler(config, pools, sites, self, folder, self._journal, _raise)
        self.workers = self.scheduler.registry.workers
        (self.fleet,) = self.scheduler.fleets
        self.state = self.fleet.state
        self.scheduler.start()

    # For stories

    @property
    def now(self):
        return time.monotonic() - self._began

    @property
    def jobs(self):
        """The account of each job that has been submitted."""
        return list(self._accounts.values())

    def submit(self, count, seconds, kind=None, **resources):
        """Tasks of one `kind` are expected to take alike."""
        kind = kind or f"takes {seconds}"
        function = PickledFunction(kind, kind, _BLOB, _SNAPSHOT, True)
        task = Resources(**check_request(resources, "submit()"))
        self.submitted += count
        self.scheduler.submit(TaskChunk(function, [seconds] * count, task, CallInfo(kind), self, next(self._serials)))

    def scale(self, count, pool):
        self.scheduler.scale(pool, count)

    async def until(self, condition, patience=20_000):
        deadline = time.monotonic() + patience
        while not condition():
            assert time.monotonic() < deadline, f"stuck with {self.site.queue}"
            await asyncio.sleep(TICK)

    async def finish(self, patience=20_000):
        await self.until(lambda: len(self.done) + len(self.errors) == self.submitted, patience)

    async def close(self):
        self.is_closing = True
        await self.scheduler.stop()
        self.is_empty = await self.scheduler.end_jobs()
        self.lasted = self.now
        self._journal.close()

    async def in_thread(self, call, *arguments):
        pause = self.site.random.uniform(*self.site.habits.command_delay) / 2
        await asyncio.sleep(pause)
        try:
            return call(*arguments)
        finally:
            await asyncio.sleep(pause)

    def _heard(self, event):
        if isinstance(event, Notice):
            self.notices.append(event.text)
        elif isinstance(event, Waiting):
            self.ahead += event.ahead

    # The site's jobs

    def _entered(self, job):
        request = job.request
        for member in self.site.queue.values():
            if member.request is request:
                sizes = request.cores * request.nodes, request.gpus.number * request.nodes, request.walltime
                self._accounts[member] = JobAccount(request.env["POOL"], *sizes, submitted=self.now)
        pool = job.request.env["POOL"]
        for name, most in ((pool, self.state.pools[pool].max_jobs), (None, self.state.max_jobs)):
            if most:
                assert sum(not job.is_late for job in self.site.ours(name)) <= most

    def _check(self, job):
        assert job.request, "a job that is not the fleet's was cancelled"
        worker = self.workers.get(job.id)
        assert self.is_closing or not (worker and worker.batches), "a busy job was ended"

    def _boot(self, job):
        self._accounts[job].started = self.now
        if words := self.start_failure(job):
            self.site.log_file(job.request, job.index).write_text(words)
            self.site.after((0.1, 0.2), self.site.end, job)
            return
        self.site.after(self.site.habits.connect_delay, self._connect, job)
        if walltime := job.request.walltime:
            self.site.after((walltime - warning_time(walltime),) * 2, self.site.end, job, "walltime")

    def _connect(self, job):
        if job.state == "running":
            hello = Hello(f"{job.request.tag}.{job.index}", job.id, "node", job.time_left, None, True, [])
            self.scheduler.worker_said(job.id, hello, None)
            self.most_connected = max(self.most_connected, len(self.workers))

    def _lose(self, job):
        if job.request:
            self._accounts[job].ended = self.now
        if worker := self.workers.get(job.id):
            self.interrupted[job.cause] += len(worker.batches)
            self.scheduler.worker_lost(job.id)

    # The engine

    def run_batch(self, address, group, number, payload):
        worker = self.workers[address]
        batch = worker.batches[number]
        seconds = sum(row for chunk in batch.chunks for row in chunk.rows)

        def report():
            if number in worker.batches:
                outcomes = msgspec.msgpack.encode(None) * batch.calls
                final = Report(number, batch.calls, outcomes, batch.calls, True, seconds=seconds, time=1.0)
                self.scheduler.worker_said(address, final, None)

        self.site.after((seconds, seconds), report)
        return ""

    def release(self, key):
        pass

    def tell(self, address, message):
        if isinstance(message, Leave) and (job := self.site.queue.get(address)):
            self._check(job)
            self.site.after((0.1, 1), self.site.end, job)

    def expect_to_leave(self, address):
        pass

    def job_ended(self, address, node_has_failed):
        assert address not in self.site.queue, "a live job was taken for ended"

    # The result handler

    def begin(self, chunk):
        return True

    postpone = begin

    def deliver(self, chunk, values):
        for call in ((chunk.serial, chunk.first + place) for place in range(len(values))):
            assert call not in self.done
            self.done[call] = self.now

    def fail(self, chunk, error):
        self.errors += [error] * len(chunk.rows)
