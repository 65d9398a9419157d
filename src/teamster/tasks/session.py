"""A cluster while it runs: starts and closes the scheduler, the engine and the run's leases, and connects them."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from teamster.backends.base import Backend
from teamster.fleet.fleets import describe_sites
from teamster.fleet.ownership import OwnedRuns
from teamster.fleet.threads import in_thread
from teamster.fleet.waiting import until
from teamster.journal.events import Notice
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import TeamsterError
from teamster.model.pool import Pool
from teamster.model.units import counted
from teamster.protocol import run_files
from teamster.protocol.link import Reachability
from teamster.protocol.messages import ToDriver, ToWorker
from teamster.scheduler.background import BackgroundTasks
from teamster.scheduler.blobs import Blobs
from teamster.scheduler.earlier_attempts import find_earlier_workers
from teamster.scheduler.interfaces import PlainTasks
from teamster.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from teamster.engine.engine import DaskEngine

CANCEL_INTERVAL = 2.0


class ClusterSession:
    """Owns the scheduler, the engine and the run's leases. It runs on the scheduler's thread.

    Dask takes a second to import, and the first jobs are submitted meanwhile. So the scheduler is built before the
    engine, and this class passes each one's calls on to the other.
    """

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
        self._runs = OwnedRuns(config, folder)
        self._background = BackgroundTasks(on_error)
        self._may_keep_jobs = True
        self._sent_blobs: set[str] = set()
        self.scheduler: Scheduler
        """It exists once the site is known."""
        self.engine: DaskEngine
        """It exists once Dask is imported."""
        self.plain: PlainTasks | None = None
        self.dask_is_imported = asyncio.Event()
        self.is_listening = asyncio.Event()
        self.has_submitted = threading.Event()
        """Set when `submit_first_jobs` has done so, or cannot before the engine has started."""

    def start(self, hosts: list[str], on_ready: Callable[[Scheduler], None]) -> None:
        """`on_ready` is called when the scheduler takes commands."""
        self._background.spawn(self._start(hosts, on_ready))

    async def _start(self, hosts: list[str], on_ready: Callable[[Scheduler], None]) -> None:
        self._runs.begin()
        sites = await describe_sites(self.backend, self._journal)
        self.scheduler = Scheduler(self.config, self.pools, sites, self, self._folder, self._journal, self._on_error)
        self._background.spawn(self._runs.keep())
        self._background.spawn(self._watch_for_cancel())
        self.scheduler.earlier_attempts.add_workers(await in_thread(find_earlier_workers, self.config))
        adopted = await self._runs.adopt(self.scheduler.fleets)
        on_ready(self.scheduler)
        if adopted:
            self.has_submitted.set()
            self._journal.write(Notice(text=f"took over {counted(adopted, 'job')} from an earlier run"))
            await self._start_engine(hosts)
            await self.scheduler.wait_for_adopted_jobs()
            self.scheduler.start()
        else:
            self.scheduler.start()
            await self._start_engine(hosts)

    def submit_first_jobs(self, scheduler: Scheduler) -> None:
        """For the calls that there are, without waiting for the engine."""

        async def watch() -> None:
            scheduler.order_jobs_now()
            await until(lambda: any(job.id for job in scheduler.fleets.jobs()), timeout=0.5, interval=0.002)
            self.has_submitted.set()

        self._background.spawn(watch())

    async def _start_engine(self, hosts: list[str]) -> None:
        await self.dask_is_imported.wait()
        from teamster.engine.engine import DaskEngine
        from teamster.engine.plain import open_plain_dask

        self.engine = DaskEngine(self._folder, self, self._on_error)
        await self.engine.start(hosts, self.config.dashboard)
        self.plain = open_plain_dask(self.engine, self.scheduler)
        self._runs.write_contact(addresses=self.engine.addresses)
        self.is_listening.set()
        self.scheduler.engine_started()

    async def _watch_for_cancel(self) -> None:
        while True:
            await asyncio.sleep(CANCEL_INTERVAL)
            contact = await in_thread(run_files.load_if_readable, self._folder.contact, run_files.Contact)
            if contact and contact.closed:
                self._may_keep_jobs = False
                raise TeamsterError("this run was cancelled with `teamster cancel`")

    def is_used_through_dask(self) -> bool:
        return self.is_listening.is_set() and self.engine.scheduler.has_clients_or_tasks()

    async def fetch_last_values(self, are_wanted: Callable[[], bool]) -> None:
        """Before `close`: fetch the large results that users still hold, from the workers that answer."""
        if hasattr(self, "scheduler"):
            values = self.scheduler.values
            values.stop_recomputing()
            try:
                await until(lambda: not (are_wanted() and any(each.is_expected for each in values.fetch_for_users())))
            finally:
                values.close()

    async def close(self) -> None:
        await self._background.cancel()
        jobs_are_gone = await self._end_or_keep_jobs()
        # The next driver looks for attempts that may still be running only in runs that have a lease.
        if hasattr(self, "scheduler") and self.scheduler.earlier_attempts.may_be_running:
            jobs_are_gone = False
        if hasattr(self, "engine"):
            jobs_are_gone = jobs_are_gone and not self.engine.links.has_missing_workers
            await self.engine.close()
        self._runs.release(jobs_are_gone)

    async def _end_or_keep_jobs(self) -> bool:
        """True if no job is left."""
        kept = 0
        if hasattr(self, "scheduler"):
            await self.scheduler.stop()
            if self._may_keep_jobs and self.config.keep:
                kept = len(self.scheduler.jobs(None))
        with suppress(OSError):
            self._runs.write_contact(closed=not kept)
        if kept:
            text = f"left {counted(kept, 'job')} for the next run; `teamster cancel` ends them"
            self._journal.write(Notice(text=text))
            return False
        if hasattr(self, "scheduler") and not await self.scheduler.end_jobs():
            text = (
                "some jobs may still be in the queue; they exit as soon as they start, and `teamster cancel` removes "
                "them now"
            )
            self._journal.write(Notice(text=text, level="warning"))
            return False
        return True

    # Large blobs, which workers fetch

    def blob(self, key: str) -> bytes | memoryview:
        if (value := self.scheduler.values.copy_of(key)) is not None:
            return value
        blob = self._blobs.find(key)
        if blob is None:
            raise KeyError(f"no call needs the blob {key} any more")
        self._sent_blobs.add(key)
        return blob.data

    def forget_blob(self, key: str) -> None:
        if key in self._sent_blobs and self._blobs.find(key) is None:
            self._sent_blobs.remove(key)
            self.scheduler.forget_blob(key)

    # From the scheduler to the engine

    def run_batch(self, address: str, name: str, batch: int, payload: bytes) -> str:
        return self.engine.run_batch(address, name, batch, payload)

    def release(self, key: str) -> None:
        self.engine.release(key)

    def tell(self, address: str, message: ToWorker) -> None:
        self.engine.tell(address, message)

    def expect_to_leave(self, address: str) -> None:
        self.engine.scheduler.expected_to_leave.add(address)

    def job_ended(self, address: str, node_has_failed: bool) -> None:
        self.engine.links.job_ended(address, node_has_failed)

    def set_suspended(self, address: str, suspended: bool) -> None:
        self.engine.links.set_suspended(address, suspended)

    def count_running_workers(self) -> int:
        return len(self.engine.scheduler.running)

    # From the engine to the scheduler

    def worker_said(self, address: str, message: ToDriver, large: bytes | None) -> None:
        self.scheduler.worker_said(address, message, large)

    def worker_reachability(self, address: str, reachability: Reachability) -> None:
        self.scheduler.worker_reachability(address, reachability)

    def worker_lost(self, address: str) -> None:
        self.scheduler.worker_lost(address)

    def batch_erred(self, address: str, batch: int, error: str) -> None:
        self.scheduler.batch_erred(address, batch, error)
