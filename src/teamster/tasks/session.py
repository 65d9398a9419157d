"""A cluster while it runs: everything here lives on the driver's event loop."""

import asyncio
import shutil
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from teamster.backends.base import Backend, NoAnswer
from teamster.backends.local import Local
from teamster.fleet import adoption, leases, timing
from teamster.fleet.fleet import Fleet
from teamster.fleet.requests import JobRequestFactory
from teamster.fleet.state import FleetState
from teamster.fleet.threads import in_thread
from teamster.journal.events import Notice, Wait, Waiting
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import NoPoolFits, TeamsterError
from teamster.model.pool import Pool
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.routing import MachineRouter, Router
from teamster.model.site import Site
from teamster.model.units import counted
from teamster.protocol import run_files
from teamster.protocol.link import Reachability
from teamster.protocol.messages import Death, Echo, Forget, Hello, JobEnding, RanksReserved, Report, ToDriver
from teamster.scheduler import outcomes, recovery
from teamster.scheduler.autoscaler import Autoscaler
from teamster.scheduler.blobs import Blobs
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.scheduler.dispatch import Dispatcher
from teamster.scheduler.explain import waits_of
from teamster.scheduler.failures import FailureHandler
from teamster.scheduler.gangs.manager import GangManager
from teamster.scheduler.routes import Routes

WAITS_INTERVAL = 1.0
CANCEL_INTERVAL = 2.0
WIND_DOWN_INTERVAL = 0.05


def router_for(backend: Backend, pools: dict[str, Pool], site: Site) -> Router:
    if backend.one_job:
        return MachineRouter(backend.name, pools, site, cuts_down=backend.name == "local")
    return Router(pools, site, backend.site.get("worker_overhead", backend.worker_overhead), backend.spans_nodes)


class ClusterSession:
    def __init__(
        self,
        config: Config,
        backend: Backend,
        pools: dict[str, Pool],
        folder: RunFolder,
        journal: Journal,
        blobs: Blobs,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.config, self.backend, self.pools = config, backend, pools
        self._folder, self._journal, self._blobs, self._on_error = folder, journal, blobs, on_error
        self._local = None if backend.name == "local" else Local({})
        self._recipes = {each: JobRequestFactory(each, config.base) for each in (backend, self._local) if each}
        self._leases: list[leases.Lease] = []
        self._errands: set[asyncio.Task[None]] = set()
        self._fleets: list[Fleet] = []
        self._early: list[tuple[Callable[[TaskChunk], None], TaskChunk]] | None = []
        """Calls that wait for the start to end, and what is to be done with each."""
        self._routable: set[Resources] = set()
        self._may_keep = True
        self._sent_blobs: set[str] = set()
        self._waits: list[Wait] = []
        self.is_planned = asyncio.Event()
        """Set once the site is known: `dispatcher`, `staffing` and `gangs` exist from then on."""
        self.is_listening = asyncio.Event()
        self.dask_is_imported = asyncio.Event()

    def spawn(self, errand: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errand_done)

    def _errand_done(self, task: asyncio.Task[None]) -> None:
        self._errands.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    async def start(self, hosts: list[str]) -> None:
        for folder in (self._folder.jobs, self._folder.logs):
            folder.mkdir()
        adoption.note_access(self._folder, self.config)
        self._leases.append(leases.Lease(self._folder))
        self._leases[0].take_new()
        self._write_contact(starting=True)
        self._plan(await self._describe(), await in_thread(self._local.describe) if self._local else Site())
        self.spawn(self._keep_leases())
        self.spawn(self._heed_cancel())
        adopted = await self._adopt()
        self.is_planned.set()
        if not adopted:
            self._open_doors()

        await self.dask_is_imported.wait()
        from teamster.engine.engine import Engine
        from teamster.engine.plain import open_plain_dask

        self.dispatcher.engine = self.engine = Engine(self._folder, self, self._on_error)
        await self.engine.start(hosts, self.config.dashboard)
        self.staffing.plain = open_plain_dask(self.engine)
        self._write_contact(addresses=self.engine.addresses)
        self.is_listening.set()
        self.staffing.wake()
        if adopted:
            await recovery.reunion(self.staffing)
            self._open_doors()

    async def _describe(self) -> Site:
        try:
            return await in_thread(self.backend.describe)
        except NoAnswer as error:
            text = f"{self.backend.name} did not tell its queues and limits, so requests go unchecked: {error}"
            self._journal.write(Notice(text=text, level="warning"))
            return Site()

    def _plan(self, site: Site, machine: Site) -> None:
        main = router_for(self.backend, self.pools, site)
        own = MachineRouter(DRIVER_POOL, self.pools, machine) if self._local else None
        for backend, router, most in ((self.backend, main, self.config.max_jobs), (self._local, own, None)):
            if backend and router:
                ledger = FleetState(self._folder.key, router.pools, router.site, most)
                ledger.start_timeout = backend.site.get("start_timeout", timing.START_TIMEOUT)
                if self._fleets:
                    ledger.serials = self._fleets[0].ledger.serials
                self._fleets.append(Fleet(backend, ledger, self._recipes[backend], self._folder, self._journal))
        dispatcher = self.dispatcher = Dispatcher(Routes(main, own), self._journal, self.spawn)
        self.staffing = Autoscaler(dispatcher, self._fleets, Resources(**self.config.defaults))
        coroner = FailureHandler(dispatcher, self._folder)
        self.gangs = GangManager(dispatcher, coroner, self.staffing)
        dispatcher.on_demand, dispatcher.on_death, dispatcher.on_gang = (
            self.staffing.wake,
            coroner.on_death,
            self.gangs.form,
        )
        dispatcher.on_line = lambda line: self.staffing.refusal(line.route.shapes, revive=True)

    async def _adopt(self) -> bool:
        adopted = await recovery.take_over(self.config, self._fleets, self._leases)
        self._write_contact(starting=True)
        if adopted:
            self._journal.write(Notice(text=f"took over {counted(adopted, 'job')} from an earlier run"))
        return bool(adopted)

    def _open_doors(self) -> None:
        early, self._early = self._early or [], None
        self.dispatcher.paused = False
        for step, work in early:
            if work.sink._postpone(work):
                step(work)
        self.dispatcher.dispatch_soon()
        self.spawn(self.staffing.run())
        self.spawn(self._record_waits())
        for fleet in self._fleets:
            self.spawn(fleet.run())

    def _write_contact(self, **state: Any) -> None:
        for lease in self._leases:
            run_files.save(
                lease.folder.contact, run_files.Contact(str(self._folder.path), keep=self.config.keep, **state)
            )

    async def _keep_leases(self) -> None:
        while True:
            await asyncio.sleep(run_files.HEARTBEAT)
            for lease in self._leases:
                await in_thread(lease.renew)

    async def _heed_cancel(self) -> None:
        while True:
            await asyncio.sleep(CANCEL_INTERVAL)
            contact = await in_thread(run_files.load_if_readable, self._folder.contact, run_files.Contact)
            if contact and contact.closed:
                self._may_keep = False
                raise TeamsterError("this run was cancelled with `teamster cancel`")

    async def _record_waits(self) -> None:
        while True:
            await asyncio.sleep(WAITS_INTERVAL)
            self.waits()

    def waits(self) -> list[Wait]:
        if (waits := waits_of(self.staffing)) != self._waits:
            self._waits = waits
            self._journal.write(Waiting(waits=waits))
        return waits

    # What the driver passes on

    def submit(self, work: TaskChunk) -> None:
        if self._early is not None:
            self._early.append((self.submit, work))
        else:
            self.dispatcher.submit(work)

    def recall(self, sink: ResultHandler, works: list[TaskChunk], running: bool) -> None:
        if self._early is None:
            self.dispatcher.recall(sink, works, running)
            if running:
                self.gangs.abort(sink)

    def vet(self, work: TaskChunk) -> None:
        """A call that fits no pool fails now, rather than when the tasks that it waits for have run."""
        if self._early is not None:
            self._early.append((self.vet, work))
        elif work.task not in self._routable:
            try:
                self.dispatcher.routes.route(work.task, work.label)
                self._routable.add(work.task)
            except NoPoolFits as error:
                work.sink._fail(work, error)

    def wind_down(self, sink: ResultHandler, kill: bool) -> None:
        """Drop a sink's waiting calls, and tell it when the others have ended."""

        async def watch() -> None:
            while self._early is None and self.dispatcher.is_running(sink):
                await asyncio.sleep(WIND_DOWN_INTERVAL)
                if kill:  # a batch may have gone on to its next call
                    self.dispatcher.recall(sink, [], running=True)
            sink._abandon(None)

        self.recall(sink, [], kill)
        self.spawn(watch())

    def forget(self, key: str) -> None:
        if key in self._sent_blobs and self._blobs.find(key) is None:
            self._sent_blobs.remove(key)
            for address in self.dispatcher.workers:
                self.engine.tell(address, Forget([key]))

    # What the engine passes on

    def blob(self, key: str) -> bytes:
        blob = self._blobs.find(key)
        if blob is None:
            raise KeyError(f"no call needs the blob {key} any more")
        self._sent_blobs.add(key)
        return blob.data

    def worker_said(self, address: str, message: ToDriver, large: bytes | None) -> None:
        worker = self.dispatcher.workers.get(address)
        match message:
            case Hello():
                self.staffing.welcome(address, message)
            case Report() if worker and (run := worker.batches.get(message.batch)):
                self.dispatcher.take_report(run, message, large)
                if message.final and run.done:
                    self.staffing.task_ended(worker.shape, run.done + run.failed, message.seconds)
                if run.formation:
                    run.formation.review()
            case Echo() if worker and (run := worker.batches.get(message.batch)):
                outcomes.echo(run, message)
            case RanksReserved() if worker:
                self.gangs.answered(worker, message)
            case JobEnding() if worker:
                worker.crew.leaving_by_signal |= not worker.crew.leaving
                worker.crew.leaving = True
                self.engine.scheduler.expected_to_leave.add(address)
                self.staffing.wake()

    def worker_reachability(self, address: str, reachability: Reachability) -> None:
        if worker := self.dispatcher.workers.get(address):
            worker.crew.fleet.hurry()

    def worker_lost(self, address: str) -> None:
        if worker := self.dispatcher.workers.get(address):
            self.staffing.worker_lost(worker)
            self.gangs.worker_lost(worker)

    def batch_erred(self, address: str, batch: int, error: str) -> None:
        if (worker := self.dispatcher.workers.get(address)) and (run := worker.batches.get(batch)):
            self.dispatcher.lose(run, Death("unknown", f"its worker failed: {error}", blameless=True))
            if run.formation:
                run.formation.review()

    async def close(self) -> None:
        for errand in list(self._errands):
            errand.cancel()
        await asyncio.gather(*self._errands, return_exceptions=True)
        await asyncio.gather(*(fleet.settle() for fleet in self._fleets), return_exceptions=True)
        if self._fleets:
            self.dispatcher.paused = True
            self.dispatcher.on_death = lambda *_: None
        queued = sum(job.state != "ending" for fleet in self._fleets for job in fleet.ledger.jobs.values())
        keeping = bool(self._may_keep and self.config.keep and queued)
        with suppress(OSError):
            self._write_contact(closed=not keeping)
        if keeping:
            self._journal.write(
                Notice(text=f"left {counted(queued, 'job')} for the next run; `teamster cancel` ends them")
            )
            gone = False
        else:
            for crew in list(self.staffing.crews.values()) if self._fleets else ():
                self.staffing.dismiss(crew)
            gone = all(await asyncio.gather(*(fleet.empty() for fleet in self._fleets)))
            if not gone:
                text = "some jobs may still be in the queue; they leave when they start, or with `teamster cancel`"
                self._journal.write(Notice(text=text, level="warning"))
        if hasattr(self, "engine"):
            self.dispatcher.workers.clear()
            await self.engine.close()
        for lease in self._leases:
            shutil.rmtree(lease.folder.keys, ignore_errors=True)
            lease.end() if gone else lease.hand_on()
