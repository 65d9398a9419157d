"""The scheduler: the one entry for the commands of users and the events of workers and jobs."""

import asyncio
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress

from teamster.fleet.fleets import Fleets
from teamster.fleet.jobs import Job
from teamster.fleet.providers import Provider
from teamster.fleet.waiting import until
from teamster.history.queue_waits import QueueWaits
from teamster.journal.events import Notice, Wait
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import NoPoolFits, PoolFailed
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.site import Site
from teamster.model.units import Seconds
from teamster.model.work import Stage
from teamster.protocol.held_values import HandedOver, HandOver, Holding, Lacking, ValueSent
from teamster.protocol.link import Reachability
from teamster.protocol.messages import Abort, Death, Echo, Forget, Hello, JobEnding, RanksReserved, Report, ToDriver
from teamster.scheduler import outcomes, placement, recovery
from teamster.scheduler.autoscaler import Autoscaler
from teamster.scheduler.autosize import Autosizer
from teamster.scheduler.background import BackgroundTasks
from teamster.scheduler.batches import BatchLauncher
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.dispatch import Dispatcher
from teamster.scheduler.earlier_attempts import EarlierAttempts
from teamster.scheduler.explain import Explainer
from teamster.scheduler.failures import FailureHandler
from teamster.scheduler.forecast.near_future import NearFuture
from teamster.scheduler.forecast.outlook import Outlook
from teamster.scheduler.gangs.calls import GangCallQueue
from teamster.scheduler.gangs.manager import GangManager, RankDied
from teamster.scheduler.gangs.reservation import GangReservation
from teamster.scheduler.guessed_requests import PoolRules
from teamster.scheduler.held import locality
from teamster.scheduler.held.handover import Handover
from teamster.scheduler.held.table import ValueTable
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.job_info import JobInfo
from teamster.scheduler.limits import Limits
from teamster.scheduler.look_ahead import LookAhead
from teamster.scheduler.pacing import DispatchTimer, review_regularly
from teamster.scheduler.plain_usage import PlainUsageRecorder
from teamster.scheduler.queue import ReadyQueues, TaskQueue
from teamster.scheduler.ranking import Ranking
from teamster.scheduler.registry import WorkerRegistry
from teamster.scheduler.routes import Routes
from teamster.scheduler.silence import SilentWorkers
from teamster.scheduler.status import StatusRecorder
from teamster.scheduler.usage import UsageRecorder
from teamster.scheduler.waiting import JobWaiter
from teamster.scheduler.workers import ConnectedJob, RunningBatch, WorkerState

WAITS_INTERVAL = 1.0


class Scheduler:
    """Owns a cluster's queues, workers, batches, gangs and fleets, and carries out what its parts decide.

    Every method runs on one event loop, and none runs a user's code. Calls are held back until `start`. An error in a
    coroutine of its own goes to `on_error`, which is to end the run.
    """

    def __init__(
        self,
        config: Config,
        pools: dict[str, Pool],
        sites: Mapping[Provider, Site],
        engine: Engine,
        folder: RunFolder,
        journal: Journal,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._pools, self._engine, self._journal = pools, engine, journal
        self.fleets = Fleets(sites, pools, config.max_jobs, config.base, folder, journal, self._jobs_changed)
        self.registry = WorkerRegistry(self.fleets, engine)
        self.queue_waits = QueueWaits(config)
        self._routes = Routes(self.fleets.router, self.fleets.driver_router, config.limits)
        self._limits = Limits(config.limits)
        self._queues = ReadyQueues()
        self.outlook = Outlook(config, self.fleets, self._routes, self.registry.workers, self.queue_waits, journal)
        self._plain_usage = PlainUsageRecorder(journal, self.registry.workers)
        self._dispatcher = Dispatcher(self._queues, self._limits)
        self._launcher = BatchLauncher(engine, journal)
        self._ranking = Ranking()
        self._look_ahead = LookAhead(NearFuture(self.outlook, self.queue_waits), keeps_jobs=bool(config.keep))
        defaults = Resources(**config.defaults)
        self._autoscaler = Autoscaler(self.fleets, self._routes, defaults, self._limits, self._look_ahead)
        rules = PoolRules(self._routes, pools, self._autoscaler.is_fixed)
        self._autosizer = Autosizer(config.directory, rules, self.queue_waits, journal)
        self._usage = UsageRecorder(self._autosizer)
        self._failures = FailureHandler(self._routes, folder, journal, self._autosizer)
        self._orphans = recovery.Orphans(journal)
        self.earlier_attempts = EarlierAttempts(self.fleets)
        self._silent = SilentWorkers(engine)
        self.values = ValueTable(engine, self.registry, journal, self._queue_again)
        self._handover = Handover(self.values, self.registry, engine)
        self._gangs = GangManager(engine, self._launcher, self._failures, self.fleets, self.registry)
        self._explainer = Explainer(self.fleets, self.registry, self._autoscaler)
        self._waiter = JobWaiter(self.fleets, self.registry, self._autoscaler, engine)
        self._status = StatusRecorder(journal)
        self._background = BackgroundTasks(on_error)
        self._held_back: list[TaskChunk] | None = []
        """The calls that came before `start`."""
        self._is_closing = False
        self._dispatch_timer = DispatchTimer(self._dispatch)
        self._demand_changed = asyncio.Event()
        self._routable: set[Resources] = set()

    # Starting and closing

    async def wait_for_adopted_jobs(self) -> None:
        """Before `start`, so that no call is started that one of them is still running."""
        await recovery.wait_for_adopted_jobs(self.fleets, self.registry)

    def start(self) -> None:
        chunks, self._held_back = self._held_back or [], None
        for chunk in chunks:
            if chunk.handler.postpone(chunk):
                self.submit(chunk)
        self._dispatch_timer.soon()
        self._background.spawn(review_regularly(self.review, self._demand_changed))
        self._background.spawn(self._record_waits_regularly())
        self._background.spawn(self._follow_earlier_attempts())
        self._background.spawn(self.fleets.run())

    def order_jobs_now(self) -> None:
        """The calls that came together are all here."""
        self._autoscaler.has_whole_burst = True
        if self._held_back is None:
            self.review()

    async def stop(self) -> None:
        """Start no more calls and submit no more jobs. The jobs that there are stay."""
        self._is_closing = True
        self._plain_usage.look(self._engine.plain, time.monotonic())
        self._plain_usage.write()
        await self._background.cancel()
        await self.fleets.settle()
        self.queue_waits.save()
        self._autosizer.close()

    async def end_jobs(self) -> bool:
        """After `stop`: end every job. False if any may be left."""
        if await self.fleets.have_lost_lease():  # the jobs are another driver's now
            return False
        for connected in list(self.registry.jobs.values()):
            self.registry.dismiss(connected)
        are_gone = await self.fleets.empty()
        await self._background.cancel()
        return are_gone

    # Commands: tasks

    def check(self, resources: Resources, what: str) -> None:
        """Raises `NoPoolFits`, naming `what`, if no pool can run such a task."""
        if resources not in self._routable:
            self._limits.check(resources, what)
            self._routes.route(resources, what)
            self._routable.add(resources)

    def fail_if_unfit(self, chunk: TaskChunk) -> None:
        """For a call that waits for others: if it fits no pool it fails now, rather than when those have run."""
        try:
            self.check(chunk.resources, chunk.label)
        except NoPoolFits as error:
            chunk.handler.fail(chunk, error)

    def submit(self, chunk: TaskChunk, front: bool = False) -> None:
        if self._held_back is not None:
            self._held_back.append(chunk)
            return
        if chunk.info.key:
            if self._orphans.claim(chunk):
                if chunk.resources.autosize:
                    self._autosizer.adopt(chunk)
                for batch, _ in self.registry.running_calls_of(chunk.handler):
                    self._limits.acquire(batch.number, self._limits.claims_of(chunk))
                return
            if self.earlier_attempts.hold_back(chunk):
                return
            for batch in self._orphans.superseded_by(chunk):
                self._engine.tell(batch.worker.address, Abort(batch.id, 0))
        if self.values and chunk.blobs:
            if self.values.hold_back(chunk):
                return
            for holder in locality.holders_for(chunk):
                self._dispatcher.give_first_choice(holder)
                self._visit(holder)
        if chunk.subject:
            self._ranking.rank(chunk, self.outlook.stages)
        if chunk.resources.autosize:
            self._autosizer.size(chunk)
        if queue := self._queues.find(chunk) or self._new_queue(chunk):
            if not queue.waiting:
                self._demand_changed.set()
            self._queues.push(queue, chunk, front)
            self._dispatch_timer.soon()

    def cancel(self, handler: ResultHandler, chunk: TaskChunk | None, kill: bool) -> None:
        """Drop a waiting call, or all of the handler's if none is named. With `kill`, also end those that run."""
        if chunk:
            self._queues.remove(chunk)
        else:
            for queue in self._queues:
                self._queues.remove_all(queue, handler)
        if kill:
            for batch, position in self.registry.running_calls_of(handler):
                self._engine.tell(batch.worker.address, Abort(batch.id, position))
            self._gangs.abort(handler)
        self._dispatcher.release_holders()
        self._dispatch_timer.soon()
        self._demand_changed.set()

    def interrupt_batches(self) -> None:
        for worker in self.registry.workers.values():
            for batch in worker.batches.values():
                if len(batch.chunks) > 1 and batch.chunks[0].info.key:
                    self._engine.tell(worker.address, Abort(batch.id, position=-1))

    def wind_down(self, handler: ResultHandler, kill: bool) -> None:
        """Cancel all of a handler's calls, and tell it when none is running any more."""

        def have_ended() -> bool:
            if kill:  # each time, since a batch may have gone on to its next call
                self.cancel(handler, None, kill=True)
            batches = [batch for batch, _ in self.registry.running_calls_of(handler)]
            if kill and all(batch.worker.reachability.silent for batch in batches):
                self.earlier_attempts.add_batches(batches)
                return True
            return not batches

        async def watch() -> None:
            await until(have_ended)
            handler.abandon(None)

        self.cancel(handler, None, kill=False)
        self._background.spawn(watch())

    def pause(self, reason: Hashable, timeout: float) -> None:
        """Start no call until `resume`, or for `timeout` at most: an outcome may be about to change what is wanted."""
        self._dispatch_timer.pause(reason, timeout)

    def resume(self, reason: Hashable) -> None:
        self._dispatch_timer.resume(reason)

    def expect(self, owner: Hashable, stages: Sequence[Stage] | None, is_alone: bool) -> None:
        """What a pipeline's run has left, or None when it is over. If it `is_alone`, no other work will come."""
        self.outlook.expect(owner, stages and self._autosizer.as_expected(stages), is_alone)
        if stages is None:
            self._ranking.forget()
        self._demand_changed.set()

    def forget_blob(self, key: str) -> None:
        for address in self.registry.workers:
            self._engine.tell(address, Forget([key]))

    # Commands: gangs that users hold

    def open_gang(self, gang: GangCallQueue) -> None:
        self._gangs.open(gang)
        self.submit(gang.request)

    async def close_gang(self, gang: GangCallQueue) -> None:
        """Free what a gang has or has asked for, and wait until that is done."""
        await self._gangs.close(gang)
        with suppress(NoPoolFits):
            shapes = [shape for shape in self._routes.route(gang.request.resources, "").shapes if shape.dedicated]
            self.review()
            await self._gangs.free_jobs(gang, {shape: self._autoscaler.count_waiting(shape) for shape in shapes})

    # Commands: jobs

    def add_pool(self, name: str, pool: Pool) -> None:
        self._pools[name] = pool

    def limit_pool(self, name: str, min_jobs: int, max_jobs: int | None, idle_timeout: float | None) -> None:
        pool = self._pools[name]
        pool.min_jobs, pool.max_jobs = min_jobs, max_jobs
        if idle_timeout is not None:
            pool.idle_timeout = Seconds(idle_timeout)

    def scale(self, pool: str, jobs: int) -> None:
        if warning := self._autoscaler.hold(pool, jobs):
            self._journal.write(Notice(text=warning, level="warning"))
        self._demand_changed.set()

    def adapt(self, pool: str | None) -> None:
        self._autoscaler.stop_holding(pool)
        self._demand_changed.set()

    async def wait_for_jobs(self, count: int | None, pool: str | None, timeout: float | None) -> None:
        await self._waiter.for_jobs(count, pool, timeout)

    async def wait_for_workers(self, count: int, timeout: float | None) -> None:
        """The engine must have started."""
        assert self._engine.plain is not None
        self._demand_changed.set()
        await self._waiter.for_workers(count, self._engine.plain.usual_pool(self._routes.route), timeout)

    def jobs(self, pool: str | None) -> list[JobInfo]:
        return self._explainer.jobs(pool)

    def waits(self) -> list[Wait]:
        """What waits just now, and why."""
        self.review()
        waits = self._explainer.waits()
        self._status.record_waits(waits, self._look_ahead.ahead)
        return waits

    # Events

    def engine_started(self) -> None:
        self._demand_changed.set()

    def worker_said(self, address: str, message: ToDriver, large: bytes | None) -> None:
        worker = self.registry.workers.get(address)
        match message:
            case Hello():
                self._worker_joined(address, message)
            case Report() if worker and (batch := worker.batches.get(message.batch)):
                self._batch_reported(batch, message, large)
            case Echo() if worker and (batch := worker.batches.get(message.batch)):
                outcomes.echo(batch, message)
            case RanksReserved() if worker:
                self._gangs.ranks_reserved(worker, message)
            case ValueSent() | Holding() | Lacking() if worker:
                self.values.worker_said(worker, message, large)
            case HandOver() if worker:
                self._background.spawn(self._hand_over(worker))
            case JobEnding() if worker:
                self.registry.mark_leaving(worker.connected, "signalled")
                self._demand_changed.set()

    def worker_reachability(self, address: str, reachability: Reachability) -> None:
        if worker := self.registry.workers.get(address):
            self._silent.changed(worker, reachability, time.monotonic())
            self.values.reachability_changed(worker)
            self._gangs.wake(worker)
            self._visit(worker)
            self._demand_changed.set()

    def worker_lost(self, address: str) -> None:
        worker = self.registry.workers.get(address)
        if worker is None:
            return
        connected = worker.connected
        was_assembling = not connected.is_complete and not connected.workers_lost
        # The fleet takes a job with one connected worker for a success, and would replace it for ever.
        # This is spawned first so that it runs before the fleet, which the removal wakes.
        if was_assembling and connected.departure != "dismissed" and self._autoscaler.has_gangs(worker.shape):
            self._background.spawn(connected.fleet.failed_to_assemble(connected.job, len(connected.workers)))
        self._silent.forget(worker)
        self.registry.remove(worker)
        self._dispatcher.forget(worker)
        self.values.worker_lost(worker)
        for batch in list(worker.batches.values()):
            self._batch_lost(batch, None)
        self._gangs.wake(worker)
        self._demand_changed.set()

    def batch_erred(self, address: str, batch_id: int, error: str) -> None:
        """The engine could not run a batch."""
        if (worker := self.registry.workers.get(address)) and (batch := worker.batches.get(batch_id)):
            self._batch_lost(batch, Death("unknown", f"its worker failed: {error}", blameless=True))

    def capacity_changed(self, worker: WorkerState) -> None:
        """Plain Dask tasks have reserved or freed some of a worker, or have begun or ceased to wait for it."""
        self._visit(worker)

    def _jobs_changed(self, jobs: list[Job]) -> None:
        self.registry.jobs_changed(jobs)
        self._demand_changed.set()

    def _worker_joined(self, address: str, hello: Hello) -> None:
        worker = self.registry.add(address, hello)
        if worker is None:
            return
        if len(worker.connected.workers) == 1:
            job, now = worker.connected.job, time.monotonic()
            self._autoscaler.job_connected(job, worker.granted, now)
            if not job.spared_until:  # an adopted job was submitted at an unknown time
                self.queue_waits.record(job.shape.pool, now - job.submission.made, now - (job.started or now))
        self._status.record_worker(worker, hello)
        if hello.limits_address_space and worker.connected.fleet.provider.replaces_jobs:
            self._autosizer.stop_guessing_memory()
            self._resize_waiting_calls()
        for orphan in hello.orphans:
            self._orphans.add(self._launcher.adopt(worker, orphan))
        self.earlier_attempts.worker_connected(hello.name)
        self._visit(worker)

    # Starting calls

    def _new_queue(self, chunk: TaskChunk) -> TaskQueue | None:
        """None if the calls cannot run, in which case they have been failed."""
        try:
            self._limits.check(chunk.resources, chunk.label)
            route = self._routes.route(chunk.resources, chunk.label)
        except NoPoolFits as error:
            chunk.handler.fail(chunk, error)
            return None
        if route.warning:
            self._status.warn_once(route.warning, about=chunk.info.group)
        if refusal := self._autoscaler.refusal(route.shapes, revive=True):
            self._refuse(chunk, refusal)
            return None
        return self._queues.create(chunk, route, self._limits.claims_of(chunk))

    def _refuse(self, chunk: TaskChunk, refusal: PoolFailed) -> None:
        if self._autosizer.give_up_guess(chunk):
            self.submit(chunk)
        else:
            chunk.handler.fail(chunk, refusal)

    def _resize_waiting_calls(self) -> None:
        for queue in self._autosizer.queues_to_resize(self._queues):
            for chunk in self._queues.remove_all(queue):
                self.submit(chunk)
            self._dispatcher.release_holders()

    def _queue_again(self, chunks: list[TaskChunk]) -> None:
        """Put calls back at the front of the queue, in their order."""
        for chunk in reversed(chunks):
            if chunk.handler.postpone(chunk):
                self.submit(chunk, front=True)

    def _visit(self, worker: WorkerState) -> None:
        if self.registry.workers.get(worker.address) is worker:
            self._dispatcher.visit(worker)
            self._dispatch_timer.soon()

    def _dispatch(self) -> None:
        if self._engine.plain:
            self._engine.plain.capacity_changed()
        if self._dispatch_timer.pauses or self._is_closing or self._held_back is not None:
            return
        for worker, queue in self._dispatcher.assignments(time.monotonic()):
            if queue.route.task.ranks:
                self._start_gang(worker, queue)
            else:
                cores = self.registry.cores_for(queue.route.shapes)
                if batch := self._launcher.start_next(worker, self._queues, queue, cores):
                    self._limits.acquire(batch.number, queue.claims)
                if worker.connected.tasks_left is not None:
                    self._demand_changed.set()
            self._queues.forget_if_done(queue)
        if (delay := self._dispatcher.next_due(time.monotonic())) is not None:
            self._dispatch_timer.after(delay)

    def _start_gang(self, worker: WorkerState, queue: TaskQueue) -> None:
        groups = placement.place_ranks(worker, queue)
        for member in worker.connected.workers:  # they may have been making room for it
            self._visit(member)
        chunks = self._queues.take(queue, 1)
        if chunks and groups:
            reservation = self._gangs.reserve(chunks[0], queue.route.task, groups)
            self._limits.acquire(reservation, queue.claims)
            self._background.spawn(self._run_gang(reservation, chunks[0]))

    async def _run_gang(self, reservation: GangReservation, chunk: TaskChunk) -> None:
        began = time.monotonic()
        end = await self._gangs.run(reservation, chunk)
        if end == "succeeded":
            self._usage.gang_succeeded(chunk, time.monotonic() - began)
        if isinstance(end, RankDied):
            self._queue_again(await self._failures.call_died(chunk, end.label, end.diagnosis))
        elif end == "queue again":
            self._queue_again([chunk])
        self._gangs.release(reservation)
        self._release_limits(reservation)
        for worker in reservation.workers:
            self._visit(worker)
        self._demand_changed.set()

    # Ending calls

    def _batch_reported(self, batch: RunningBatch, report: Report, large: bytes | None) -> None:
        values, any_failed = outcomes.values_in(report, large)
        self._launcher.record_report(batch, report, values)
        again = []
        if batch.orphan and not batch.chunks:
            if report.final:
                self._orphans.keep_result(batch, report, [] if any_failed else values)
        else:
            self._usage.batch_reported(batch, report, values)
            if report.holds_results or self.values:
                self.values.batch_reported(batch, values)
            again = outcomes.settle(batch, values, any_failed, self._autosizer.retries_as_asked)
            if report.kept < batch.calls:
                again += outcomes.take_back(batch, batch.calls - report.kept)
        if report.final:
            self._end_batch(batch, report)
        else:
            outcomes.doubt_timing(batch)
        self._queue_again(again)
        self._resize_waiting_calls()
        if report.death:
            self._batch_died(batch, report.death, report)
        if batch.rank is not None:
            self._gangs.wake(batch.worker)

    def _batch_lost(self, batch: RunningBatch, death: Death | None) -> None:
        """The batch will send no last report."""
        self._end_batch(batch, Report(batch.id, 0, b"", 0, final=True, seconds=time.monotonic() - batch.started))
        self._batch_died(batch, death, None)

    def _end_batch(self, batch: RunningBatch, report: Report) -> None:
        self._launcher.end(batch, report)
        self._usage.forget(batch)
        self._release_limits(batch.number)
        if batch.orphan:
            self._orphans.remove(batch)
        if batch.queue:
            self._queues.forget_if_done(batch.queue)
        if batch.rank is None:
            self._visit(batch.worker)
        if batch.done and report.time:
            self._autoscaler.tasks_ended(batch.worker.shape, batch.done + batch.failed, report.seconds)
        self._look_ahead.tasks_ended(batch.worker.shape, report.seconds)
        if outcomes.learn_timing(batch, report) or not batch.worker.connected.takes_tasks:
            self._demand_changed.set()

    def _release_limits(self, holder: Hashable) -> None:
        if self._limits.release(holder):
            self._queues.limits_changed()
            self._dispatch_timer.soon()
            self._demand_changed.set()

    def _batch_died(self, batch: RunningBatch, death: Death | None, report: Report | None) -> None:
        async def retry_or_fail() -> None:
            self._queue_again(await self._failures.batch_died(batch, death, report))

        if self._is_closing:
            return
        if batch.rank is not None:
            self._gangs.rank_died(batch, death, report)
        elif batch.chunks:
            self._background.spawn(retry_or_fail())

    # Reviewing the jobs

    def review(self) -> None:
        """Bring the fleets' targets up to date with the demand, and let drained jobs go."""
        now, plain = time.monotonic(), self._engine.plain
        for queue in self._queues:
            if queue.waiting and (refusal := self._autoscaler.refusal(queue.route.shapes)):
                for chunk in self._queues.remove_all(queue):
                    self._refuse(chunk, refusal)
                self._dispatcher.release_holders()
                self._dispatch_timer.soon()
        self._resize_waiting_calls()
        self._autosizer.report()
        self.registry.follow_walltimes(now)
        self._silent.review(now)
        self._handover.review(now)
        self._plain_usage.look(plain, now)
        review = self._autoscaler.review(list(self._queues), self.registry.jobs.values(), plain, now)
        for worker in review.to_visit:
            self._visit(worker)
        for connected in review.to_retire:
            connected.is_retiring = True
            self._background.spawn(self._retire(connected))
        for warning in review.warnings:
            self._status.warn_once(warning)
        if plain:
            for text, level in plain.take_notices():
                self._journal.write(Notice(text=text, level=level))

    async def _hand_over(self, worker: WorkerState) -> None:
        if not self._is_closing:
            await self._handover.finish(worker.connected)
        self._engine.tell(worker.address, HandedOver())

    async def _retire(self, connected: ConnectedJob) -> None:
        await self._handover.finish(connected)
        if not await self.registry.retire(connected, self._autoscaler.held.get(connected.job.shape.pool)):
            for worker in connected.workers:
                self._visit(worker)

    async def _record_waits_regularly(self) -> None:
        while True:
            await asyncio.sleep(WAITS_INTERVAL)
            self._status.record_waits(self._explainer.waits(), self._look_ahead.ahead)
            self.outlook.record(time.monotonic(), self._autoscaler.held)
            warnings = self._silent.warnings(time.monotonic()) + self.earlier_attempts.warnings()
            plain = self._engine.plain
            self._status.record_standing_warnings(warnings, plain.standing_warnings() if plain else [])

    async def _follow_earlier_attempts(self) -> None:
        while True:
            await asyncio.sleep(WAITS_INTERVAL)
            self._queue_again(await self.earlier_attempts.review())
