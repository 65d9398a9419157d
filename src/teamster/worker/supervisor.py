"""The life of one worker in a job: find a driver, serve it, outlive it for a while, and leave a record."""

import asyncio
import os
import signal
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from teamster.dask_compat.value_store import ValueStore
from teamster.journal.folder import RunFolder
from teamster.model.units import GIB, format_time
from teamster.protocol import run_files
from teamster.protocol.held_values import CopyValues, HandedOver, HandOver, SendValue
from teamster.protocol.link import Goodbye, Introduction
from teamster.protocol.messages import (
    Abort,
    Batch,
    Death,
    Forget,
    Grant,
    Hello,
    JobEnding,
    JobTimeLeft,
    Leave,
    Orphan,
    RanksReserved,
    ReleaseGpus,
    ReleaseRanks,
    Report,
    ReserveRanks,
    ToDriver,
    ToWorker,
    warning_time,
)
from teamster.protocol.run_files import Contact, ExitRecord, JobSpec
from teamster.protocol.worker_lease import LeaseTimes
from teamster.worker.connection import DriverConnection, DriverRoute, Unreachable, find_route
from teamster.worker.contact import ContactFile
from teamster.worker.granted import limits_address_space
from teamster.worker.held_values import HeldValues
from teamster.worker.link import DriverLink
from teamster.worker.memory_watch import SPILL_ABOVE
from teamster.worker.slot_pool import SlotPool, WorkerConfig
from teamster.worker.slot_starter import SlotStarter
from teamster.worker.watchdog_process import WatchdogProcess

DRIVER_START = 180.0
"""How long a driver may take to listen, after it has submitted its first jobs."""
SIGNAL_GRACE = 600.0
"""After SIGTERM, tasks have until the batch system kills the job, but no longer than this."""
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0
"""Between two looks for a driver."""


class Supervisor:
    """Owns a worker's slot pool, its watchdog, its link to the current driver, and the decision to leave.

    It runs on the event loop in the main thread of the job's process.
    """

    def __init__(
        self,
        job: str,
        spec: JobSpec,
        config: WorkerConfig,
        started: float,
        watchdog: WatchdogProcess,
        starter: SlotStarter,
        grant: Grant | None = None,
    ) -> None:
        self.job, self.spec, self.config, self.started = job, spec, config, started
        self._loop = asyncio.get_running_loop()
        self._watchdog = watchdog
        self._grant = grant
        self._times = LeaseTimes(spec.reconnect_timeout)
        self._contact_file = ContactFile(config.folder)
        most_held = int(SPILL_ABOVE * config.memory) if config.memory else config.cores * GIB
        self._values = HeldValues(ValueStore(config.memory), most_held, self._send, self._unconfirmed_bytes)
        self._handed_over = asyncio.Event()
        self._slots = SlotPool(config, starter, self._report, self._send, self._fetch, self._values)
        watchdog.remove_at_end(self._slots.scratch.path)
        self._link: DriverLink | None = None
        self._orphans: list[Orphan] = []
        self._orphan_reports: dict[int, tuple[Report, bytes | None]] = {}
        """The last reports of orphans, for the next driver."""
        self._exit: asyncio.Future[tuple[ExitRecord, float]] = self._loop.create_future()
        """Why the worker leaves, and how long its tasks have to end."""
        self._end_of_job: float | None = None
        self._walltime_timer: asyncio.TimerHandle | None = None

    async def run(self) -> ExitRecord:
        """Serve drivers until there is a reason to leave, and then end the tasks."""
        for name in ("SIGTERM", "SIGINT", "SIGHUP", *self.spec.warning_signals):
            record = ExitRecord(f"the job got {name}")
            self._loop.add_signal_handler(signal.Signals[name], self._leave, record, SIGNAL_GRACE)
        if self.spec.walltime:
            self._set_time_left(self.started + self.spec.walltime - time.time())
        duties = [asyncio.create_task(self._serve_drivers()), asyncio.create_task(self._follow_watchdog())]
        for duty in duties:
            duty.add_done_callback(self._duty_ended)
        record, grace = await self._exit
        deadline = self._loop.time() + grace

        self._send(JobEnding())
        interrupts_tasks = bool(self._slots.executions)
        await self._slots.end(Death(record.cause, record.reason, blameless=True), grace)
        await self._hand_over(deadline, duties)
        for duty in duties:
            duty.cancel()
        await self._watchdog.close(kill_leftovers=interrupts_tasks)
        try:
            if self._link:
                self._link.send(Goodbye())
                await self._link.connection.close()
        finally:
            self._slots.scratch.close()
        return record

    async def _hand_over(self, deadline: float, duties: list[asyncio.Task[ExitRecord]]) -> None:
        """Stay until the driver has saved the large results. It saves them before it dismisses a worker."""
        if self._values.store.sizes and self._link and deadline > self._loop.time():
            self._send(HandOver())
            answer = asyncio.ensure_future(self._handed_over.wait())
            ends: list[asyncio.Future[Any]] = [answer, *duties]
            await asyncio.wait(ends, timeout=deadline - self._loop.time(), return_when=asyncio.FIRST_COMPLETED)
            answer.cancel()
        self._values.store.clear()

    def _duty_ended(self, duty: asyncio.Task[ExitRecord]) -> None:
        if duty.cancelled() or self._exit.done():
            return
        if error := duty.exception():
            self._leave(ExitRecord(f"the worker failed: {error!r}", failed=True))
        else:
            self._leave(duty.result())

    def _leave(self, record: ExitRecord, grace: float = 0.0) -> None:
        if not self._exit.done():
            self._exit.set_result((record, grace))
        elif not grace:
            self._slots.kill_all()
        else:
            self._slots.notices.give_now(Death(record.cause, record.reason, blameless=True))

    async def _follow_watchdog(self) -> ExitRecord:
        await self._watchdog.exited()
        return ExitRecord("its watchdog process was killed", failed=True)

    # Finding drivers

    async def _serve_drivers(self) -> ExitRecord:
        file = self._contact_file
        tried: Contact | None = None
        failure: str | None = None
        idle_since: float | None = None  # None until a driver has been served
        pause = FIRST_PAUSE
        while not self._exit.done():
            await file.refresh()
            contact = file.contact
            if contact and contact.closed:
                return ExitRecord("its run is over")
            if contact and contact.addresses and contact != tried:
                try:
                    await self._serve(contact)
                except Unreachable as error:
                    tried, failure = contact, str(error)
                except _UnreadableKeys as error:
                    file.error = error
                else:
                    tried, idle_since, failure, pause = contact, time.time(), None, FIRST_PAUSE
                    continue
            if self._slots.executions:
                idle_since = time.time()
            if time.time() > self._last_moment(idle_since):
                break
            if failure and idle_since is None and contact == tried and await self._driver_is_alive():
                break  # waiting for the next driver would hide that there is no route
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, LONGEST_PAUSE)
        return _no_driver(failure, file.error)

    def _last_moment(self, idle_since: float | None) -> float:
        """Until when the worker waits for a driver."""
        contact, modified = self._contact_file.contact, self._contact_file.modified
        if contact is None or (self._contact_file.error and idle_since is None):
            return self.started + self._times.reconnect_timeout
        if idle_since is None:
            return modified + (DRIVER_START if contact.starting else contact.keep)
        if contact.starting:
            return max(idle_since + contact.keep, modified + DRIVER_START)
        return idle_since + (contact.keep or run_files.GRACE)

    async def _driver_is_alive(self) -> bool:
        """Whether the driver that the contact file names still touches it. This takes two of its heartbeats."""
        file = self._contact_file
        contact, modified = file.contact, file.modified
        for _ in range(int(2 * run_files.HEARTBEAT)):
            await asyncio.sleep(1)
            await file.refresh()
            if file.contact != contact:
                return False
        return file.modified != modified

    # Serving one

    async def _serve(self, contact: Contact) -> None:
        """Work for one driver until it is lost for good."""
        driver, config = RunFolder(Path(contact.driver)), self.config
        try:
            security = run_files.security(driver)
            tls = security.get_connection_args("worker")["ssl_context"]
        except FileNotFoundError as error:
            raise Unreachable(f"its keys are gone ({error})") from None
        except OSError as error:
            raise _UnreadableKeys(f"{driver.keys}: {error}") from None
        reached = run_files.reached_file(driver, self.spec.pool)
        route = await self._first_route(contact, tls, reached)
        gpus = self.spec.gpus // self.spec.processes
        connection = DriverConnection(
            route,
            self.spec.interface,
            security,
            name=config.name,
            threads=config.cores,
            memory=config.memory,
            resources=self.spec.resources | ({"GPU": gpus} if gpus else {}),
            values=self._values.store,
            scratch=self._slots.scratch.path,
        )
        link = DriverLink(connection, self._times, self._run_batch, self._obey, self._watchdog.confirm)
        await link.connect()
        await self._watchdog.ready()
        _log(f"{config.name} on {config.node} is connected to {route.driver_address}")
        self._link, self._slots.task_folder = link, driver.tasks
        self._greet(link, route)

        await link.ping_until_disconnected()
        while await self._reconnect(link, contact, route, tls):
            await link.ping_until_disconnected()
        link.abandon()
        self._link = None
        self._values.store.clear()
        _log("the driver is gone")
        if not self._exit.done():
            self._orphans = await self._slots.orphan()
            self._tell_orphans()

    async def _first_route(self, contact: Contact, tls: ssl.SSLContext, reached: Path) -> DriverRoute:
        """Where the pool's workers have got through before, silence is a network cut, and is waited out.

        Otherwise it is more likely a firewall, of which the user should hear at once.
        """
        deadline = time.monotonic() + self._times.reconnect_timeout
        has_told = False
        while True:
            try:
                route = await find_route(contact.addresses, tls)
                break
            except Unreachable as error:
                await self._contact_file.refresh()
                if error.refused or self._contact_file.contact != contact or time.monotonic() > deadline:
                    raise
                if not await asyncio.to_thread(os.path.exists, reached):
                    raise
                if not has_told:
                    has_told = True
                    _log(f"the driver does not answer yet ({error}), and is tried again")
            await asyncio.sleep(LONGEST_PAUSE)
        if not route.is_local:
            with suppress(OSError):
                await asyncio.to_thread(reached.touch)
        return route

    def _greet(self, link: DriverLink, route: DriverRoute) -> None:
        config = self.config
        record_file = str(self._watchdog.record_file)
        link.send(Introduction(record_file, self.spec.reconnect_timeout, route.driver_address, route.is_local))
        time_left = None if self._end_of_job is None else self._end_of_job - self._loop.time()
        knows_gpus = config.gpus is not None
        link.send(
            Hello(
                self.job,
                config.job_id,
                config.node,
                time_left,
                config.memory,
                knows_gpus,
                self._orphans,
                config.name,
                self._grant,
                limits_address_space(self.spec),
            )
        )
        for report, large in self._orphan_reports.values():
            link.send(report, large)
        self._orphans, self._orphan_reports = [], {}
        if self._exit.done():
            link.send(JobEnding())

    async def _reconnect(self, link: DriverLink, contact: Contact, route: DriverRoute, tls: ssl.SSLContext) -> bool:
        """False if the driver is dead, has been replaced, or stays out of reach for the term of the lease."""
        file = self._contact_file
        deadline = time.monotonic() + self._times.term
        last_sign_of_life, modified = time.monotonic(), file.modified
        pause = FIRST_PAUSE
        while time.monotonic() < deadline:
            await file.refresh()
            if file.contact != contact:
                return False
            if file.modified != modified or file.error:
                last_sign_of_life, modified = time.monotonic(), file.modified
            try:
                await find_route([route.driver_address], tls)
                await link.connect()
            except Unreachable as error:
                # A firewall may refuse too, so another host's driver must also have stopped touching the file.
                is_quiet = time.monotonic() - last_sign_of_life > 3 * run_files.HEARTBEAT
                if error.refused and (route.is_local or is_quiet):
                    return False
                problem = str(error)
            except Exception as error:  # such as a scheduler that has yet to notice that the old connection is gone
                problem = repr(error)
                pause = LONGEST_PAUSE
            else:
                _log("connected to the driver again")
                return True
            if pause == FIRST_PAUSE:
                _log(f"the connection to the driver is lost ({problem}); tasks go on while it is tried again")
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)
        return False

    def _run_batch(self, batch: Batch, group: str) -> asyncio.Task[None]:
        self._watchdog.add_targets(batch.targets or [group])
        return self._slots.spawn(self._slots.run(batch))

    def _tell_orphans(self) -> None:
        running = [orphan.info for orphan in self._orphans if orphan.batch not in self._orphan_reports]
        self._watchdog.set_targets(info.label or info.group for info in running)

    def _report(self, report: Report, large: bytes | None) -> None:
        if self._link:
            self._link.send(report, large)
        elif report.final and report.batch < 0:
            self._orphan_reports[report.batch] = report, large
            if self._orphans:
                self._tell_orphans()

    def _send(self, message: ToDriver, large: memoryview | None = None) -> None:
        if self._link:
            self._link.send(message, large)

    def _unconfirmed_bytes(self) -> int:
        return self._link.unconfirmed_bytes if self._link else 0

    async def _fetch(self, key: str) -> bytes:
        if self._link is None:
            raise Unreachable("the driver is gone")
        return await self._link.fetch(key)

    def _obey(self, order: ToWorker) -> None:
        match order:
            case Abort():
                self._slots.abort(order.batch, order.position)
            case Forget():
                self._slots.forget(order.blobs)
            case SendValue():
                self._slots.spawn(self._values.send_to_driver(order.key))
            case CopyValues():
                self._slots.spawn(self._values.obtain(order.inputs))
            case HandedOver():
                self._handed_over.set()
            case JobTimeLeft():
                self._set_time_left(order.seconds)
            case ReserveRanks() if self._link:
                devices = [self._slots.device_ids(positions) for positions in order.devices]
                self._link.send(RanksReserved(order.gang, self._link.connection.free_port(), devices))
            case ReleaseRanks():
                self._slots.release_ranks(order.gang)
            case ReleaseGpus():
                self._slots.release_gpus()
            case Leave():
                self._leave(ExitRecord("the driver dismissed it"))

    def _set_time_left(self, seconds: float) -> None:
        walltime = time.time() - self.started + seconds
        warning = warning_time(walltime)
        self._end_of_job = self._loop.time() + seconds
        self._slots.notices.set_end_of_job(self._end_of_job)
        if self._walltime_timer:
            self._walltime_timer.cancel()
        record = ExitRecord(f"the job neared its walltime of {format_time(walltime)}", "walltime")
        self._walltime_timer = self._loop.call_later(seconds - warning, self._leave, record, 0.9 * warning)


class _UnreadableKeys(OSError):
    """They may be readable at the next try."""


def _log(text: str) -> None:
    print(f"teamster: {text}", file=sys.stderr)


def _no_driver(failure: str | None, file_error: OSError | None) -> ExitRecord:
    node = os.uname().nodename
    if failure:
        return ExitRecord(
            f"cannot reach the driver from {node} ({failure}). If the driver is running, set `host` or "
            "`interface` to an address of its machine that compute nodes can reach, or run it inside a job",
            failed=True,
        )
    if file_error:
        return ExitRecord(f"cannot read the run's files on {node} ({file_error}); check its file system", failed=True)
    return ExitRecord("no driver came")
