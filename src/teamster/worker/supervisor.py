"""The life of one worker in a job: find a driver, serve it, outlive it for a while, and leave a record."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

from teamster.journal.folder import RunFolder
from teamster.model.units import format_time
from teamster.protocol import run_files
from teamster.protocol.messages import (
    Abort,
    Death,
    Forget,
    Hello,
    JobEnding,
    Leave,
    Orphan,
    RanksReserved,
    ReleaseRanks,
    Report,
    ReserveRanks,
    TimeLeft,
    ToDriver,
    ToWorker,
    warning_time,
)
from teamster.protocol.run_files import Contact, ExitRecord, JobSpec
from teamster.worker.connection import DriverConnection, Unreachable, find_route
from teamster.worker.slot_pool import SlotPool, WorkerConfig

DRIVER_START = 180.0
"""How long a driver may take to listen, after it has submitted its first jobs."""
SIGNAL_GRACE = 600.0
"""After SIGTERM, tasks have until the batch system kills the job, but no longer than this."""


class Supervisor:
    def __init__(self, job: str, spec: JobSpec, premises: WorkerConfig, started: float) -> None:
        self.job, self.spec, self.premises, self.started = job, spec, premises, started
        self._loop = asyncio.get_running_loop()
        self._runner = SlotPool(premises, self._report, self._send, self._fetch)
        self._link: DriverConnection | None = None
        self._orphans: list[Orphan] = []
        self._held: dict[int, tuple[Report, bytes | None]] = {}
        """The last reports of orphans, for the next driver."""
        self._exit: asyncio.Future[tuple[ExitRecord, float]] = self._loop.create_future()
        self._end_of_job: float | None = None
        self._alarm: asyncio.TimerHandle | None = None

    async def run(self) -> ExitRecord:
        for name in ("SIGTERM", "SIGINT", "SIGHUP", *self.spec.warning_signals):
            record = ExitRecord(f"the job got {name}")
            self._loop.add_signal_handler(signal.Signals[name], self._leave, record, SIGNAL_GRACE)
        if self.spec.walltime:
            self._set_time_left(self.started + self.spec.walltime - time.time())
        serving = asyncio.create_task(self._serve_drivers())
        serving.add_done_callback(self._served)
        record, grace = await self._exit
        serving.cancel()
        self._send(JobEnding())
        await self._runner.end(Death(record.cause, record.reason, blameless=True), grace)
        if self._link:
            await self._link.close()
        return record

    def _served(self, serving: asyncio.Task[ExitRecord]) -> None:
        if not serving.cancelled():
            error = serving.exception()
            self._leave(ExitRecord(f"the worker failed: {error!r}", failed=True) if error else serving.result())

    def _leave(self, record: ExitRecord, grace: float = 0.0) -> None:
        if not self._exit.done():
            self._exit.set_result((record, grace))
        elif not grace:
            self._runner.kill_all()

    async def _serve_drivers(self) -> ExitRecord:
        path = self.premises.folder.contact
        tried: Contact | None = None
        failure: str | None = None
        idle_since: float | None = None  # None until a driver has been served
        pause = 0.02
        while True:
            contact = run_files.load(path, Contact)
            if contact is None or contact.closed:
                return ExitRecord("its run is over")
            if contact.addresses and contact != tried:
                tried = contact
                try:
                    await self._serve(contact)
                except Unreachable as error:
                    failure = str(error)
                else:
                    idle_since, failure, pause = time.time(), None, 0.02
                continue
            last_sign_of_life = path.stat().st_mtime
            if self._runner.executions:
                idle_since = time.time()
            if idle_since is None:
                waits_until = last_sign_of_life + (DRIVER_START if contact.starting else contact.keep)
                if failure and contact.keep and await self._is_touched(path):
                    waits_until = 0.0  # the driver lives, so waiting for the next one would hide a missing route
            elif contact.starting:
                waits_until = max(idle_since + contact.keep, last_sign_of_life + DRIVER_START)
            else:
                waits_until = idle_since + (contact.keep or run_files.GRACE)
            if time.time() > waits_until:
                return _given_up(failure)
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, 1.0)

    async def _is_touched(self, path: Path) -> bool:
        before = run_files.load(path, Contact), path.stat().st_mtime
        for _ in range(int(2 * run_files.HEARTBEAT)):
            await asyncio.sleep(1)
            if run_files.load(path, Contact) != before[0]:
                return False
        return path.stat().st_mtime != before[1]

    async def _serve(self, contact: Contact) -> None:
        """Work for one driver until it is lost."""
        driver, premises = RunFolder(Path(contact.driver)), self.premises
        try:
            security = run_files.security(driver)
            address, own_address = await find_route(contact.addresses, security)
        except FileNotFoundError as error:
            raise Unreachable(f"its keys are gone ({error})") from None
        gpus = self.spec.gpus // self.spec.processes
        link = DriverConnection(lambda batch: self._runner.spawn(self._runner.run(batch)), self._obey)
        await link.open(
            address,
            own_address,
            self.spec.interface,
            security,
            name=premises.name,
            threads=premises.cores,
            memory=premises.memory,
            resources=self.spec.resources | ({"GPU": gpus} if gpus else {}),
        )
        print(f"teamster: {premises.name} on {premises.node} is connected to {address}", file=sys.stderr)
        self._link, self._runner.task_folder = link, driver.tasks
        time_left = None if self._end_of_job is None else self._end_of_job - self._loop.time()
        knows_gpus = premises.gpus is not None
        facts = (premises.job_id, premises.node, time_left, premises.memory, knows_gpus)
        link.send(Hello(self.job, *facts, self._orphans))
        for held in self._held.values():
            link.send(*held)
        self._orphans, self._held = [], {}
        await link.closed()
        self._link = None
        print("teamster: the driver is gone", file=sys.stderr)
        self._orphans = await self._runner.orphan()

    def _report(self, report: Report, large: bytes | None) -> None:
        if self._link:
            self._link.send(report, large)
        elif report.final and report.batch < 0:
            self._held[report.batch] = report, large

    def _send(self, message: ToDriver) -> None:
        if self._link:
            self._link.send(message)

    async def _fetch(self, key: str) -> bytes:
        if self._link is None:
            raise Unreachable("the driver is gone")
        return await self._link.fetch(key)

    def _obey(self, order: ToWorker) -> None:
        match order:
            case Abort():
                self._runner.abort(order.batch, order.position)
            case Forget():
                self._runner.forget(order.blobs)
            case TimeLeft():
                self._set_time_left(order.seconds)
            case ReserveRanks() if self._link:
                ranks = range(order.first_rank, order.first_rank + order.ranks)
                devices = [self._runner.gpus_for((order.gang, rank), order.gpus) for rank in ranks]
                self._link.send(RanksReserved(order.gang, self._link.free_port(), devices))
            case ReleaseRanks():
                self._runner.release_ranks(order.gang)
            case Leave():
                self._leave(ExitRecord("the driver dismissed it"))

    def _set_time_left(self, seconds: float) -> None:
        walltime = time.time() - self.started + seconds
        warning = warning_time(walltime)
        self._end_of_job = self._loop.time() + seconds
        if self._alarm:
            self._alarm.cancel()
        record = ExitRecord(f"the job neared its walltime of {format_time(walltime)}", "walltime")
        self._alarm = self._loop.call_later(seconds - warning, self._leave, record, 0.9 * warning)


def _given_up(failure: str | None) -> ExitRecord:
    if failure is None:
        return ExitRecord("no driver came")
    return ExitRecord(
        f"cannot reach the driver from {os.uname().nodename} ({failure}). If the driver is running, set `host` or "
        "`interface` to an address of its machine that compute nodes can reach, or run it inside a job",
        failed=True,
    )
