"""The runs whose jobs a driver is responsible for: its own, and those that it has taken over."""

import asyncio
import shutil
from collections.abc import Collection
from typing import Any

from teamster.fleet import leases, timing
from teamster.fleet.cancelling import cancel_unlisted, note_access
from teamster.fleet.fleets import Fleets
from teamster.fleet.leases import RunLease
from teamster.fleet.records import SubmissionRecord, submissions_of
from teamster.fleet.threads import in_thread
from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.model.errors import TeamsterError
from teamster.protocol import run_files

SUCCESSOR_WAIT = 1800.0
"""How long a worker with nothing to do waits for the next driver job of a detached run."""


class OwnedRuns:
    """Owns the leases of those runs, and writes their contact files. It runs on the driver's event loop."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._leases: list[RunLease] = []

    def begin(self) -> None:
        """Prepare the run's folder for jobs, and take its lease."""
        self._folder.jobs.mkdir(mode=0o700, exist_ok=True)  # a job's script may hold the values of secret variables
        self._folder.logs.mkdir(exist_ok=True)
        note_access(self._folder, self._config)
        if self._awaits_own_jobs():
            run_files.save(self._folder.contact, self._contact(starting=True))
            return
        lease = RunLease(self._folder)
        self._leases.append(lease)
        lease.take_new()
        self.write_contact(starting=True)

    async def adopt(self, fleets: Fleets) -> int:
        """Take over the runs that have no driver, and enter their jobs in the fleets. Counts those that are of use."""
        adopted = await self._adopt_once(fleets)
        while self._awaits_own_jobs():  # the queue could not be listed
            await asyncio.sleep(timing.POLL_INTERVAL)
            adopted += await self._adopt_once(fleets)
        return adopted

    def _awaits_own_jobs(self) -> bool:
        """Whether an earlier driver of this same run has left its lease, so that its jobs are to be adopted."""
        return not self._leases_own_run() and (self._folder.path / leases.FREE).exists()

    def _leases_own_run(self) -> bool:
        return any(lease.folder == self._folder for lease in self._leases)

    async def _adopt_once(self, fleets: Fleets) -> int:
        claimed = await in_thread(self._claim_abandoned, {fleet.backend.name for fleet in fleets})
        adopted = 0
        try:
            listings = {}
            for fleet in fleets:
                its_records = [it for each in claimed.values() for it in each if it.backend == fleet.backend.name]
                if its_records:
                    fleet.backend.watch([job_id for record in its_records for job_id in record.ids])
                    if (listing := await fleet.list_jobs()) is not None:
                        listings[fleet] = listing
            listed = {fleet.backend.name for fleet in listings}
            taken = [lease for lease, records in claimed.items() if all(it.backend in listed for it in records)]
            self._leases += taken
            for fleet, listing in listings.items():
                name = fleet.backend.name
                records = {lease.folder: [it for it in claimed[lease] if it.backend == name] for lease in taken}
                adopted += fleet.adopt(records, listing, self._config.keep)
                for folder, its_records in records.items():
                    await in_thread(cancel_unlisted, fleet.backend, folder, its_records, listing)
        finally:
            for lease in claimed:
                if lease not in self._leases:  # the queue could not be listed, or this run has ended already
                    lease.hand_on()
        self.write_contact(starting=True)
        return adopted

    def _claim_abandoned(self, backends: Collection[str]) -> dict[RunLease, list[SubmissionRecord]]:
        """Take the leases of the user's runs in this project that have no driver, and jobs on these backends only."""
        claimed = {}
        for folder, held in leases.leases_in(self._config.directory):
            if not folder.is_mine or folder.is_copy or folder.is_of_another_project(self._config.base):
                continue
            if not leases.is_live(held):
                lease, records = RunLease(folder), submissions_of(folder)
                if all(record.backend in backends for record in records) and lease.take_over(held):
                    claimed[lease] = records
        return claimed

    def are_lost(self) -> bool:
        """Whether another driver has taken over. The jobs and their workers are then no longer this one's to end."""
        return any(lease.is_lost() for lease in self._leases)

    def write_contact(self, **state: Any) -> None:
        """Tell the jobs of every owned run how to reach this driver. `state` has fields of `Contact`."""
        contact = self._contact(**state)
        for lease in self._leases:
            if not lease.is_lost():
                run_files.save(lease.folder.contact, contact)

    def _contact(self, **state: Any) -> run_files.Contact:
        keep = self._config.keep
        if self._folder.has_driver_jobs and "closed" not in state:
            keep = max(keep, SUCCESSOR_WAIT)
        return run_files.Contact(str(self._folder.path), keep=keep, **state)

    async def keep(self) -> None:
        """Renew the leases, until this is cancelled. Raises `TeamsterError` if one is lost."""
        while True:
            await asyncio.sleep(run_files.HEARTBEAT)
            for lease in self._leases:
                await in_thread(lease.renew)
            if await in_thread(self.are_lost):
                raise TeamsterError(
                    "another run or `teamster cancel` has taken over this run's jobs, because this run seemed dead. "
                    "It was probably suspended. It now stops, and leaves the jobs alone. `teamster status` shows "
                    "what is running"
                )

    def release(self, jobs_are_gone: bool) -> None:
        """Delete the keys, and end the leases. Where jobs may be left, they are freed for the next driver."""
        for lease in self._leases:
            if lease.is_lost():
                continue
            shutil.rmtree(lease.folder.keys, ignore_errors=True)
            if jobs_are_gone:
                lease.end()
            else:
                lease.hand_on()
