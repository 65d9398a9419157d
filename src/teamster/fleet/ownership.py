"""The runs whose jobs a driver answers for: its own, and those that it has taken over."""

import asyncio
import shutil
from typing import Any

from teamster.fleet import adoption, leases
from teamster.fleet.fleets import Fleets
from teamster.fleet.threads import in_thread
from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.protocol import run_files


class OwnedRuns:
    """Owns the leases of those runs, and writes their contact files. It runs on the driver's event loop."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._leases: list[leases.Lease] = []

    def begin(self) -> None:
        """Prepare the run's folder for jobs, and take its lease."""
        self._folder.jobs.mkdir()
        self._folder.logs.mkdir()
        adoption.note_access(self._folder, self._config)
        lease = leases.Lease(self._folder)
        self._leases.append(lease)
        lease.take_new()
        self.write_contact(starting=True)

    async def adopt(self, fleets: Fleets) -> int:
        """Take over the runs that have no driver, and enter their jobs in the fleets. Counts those that are of use."""
        by_backend = {fleet.backend.name: fleet for fleet in fleets}
        claimed = await in_thread(adoption.claim_abandoned, self._config.directory, by_backend)
        adopted = 0
        try:
            records = {lease: leases.submissions_of(lease.folder) for lease in claimed}
            everything = [record for each in records.values() for record in each]
            listings = {}
            for name in {record.backend for record in everything}:
                ids = [job_id for record in everything if record.backend == name for job_id in record.ids]
                by_backend[name].backend.watch(ids)
                if (listing := await by_backend[name].list_jobs()) is not None:
                    listings[name] = listing
            for lease, its_records in records.items():
                if all(record.backend in listings for record in its_records):
                    self._leases.append(lease)
                    for name, listing in listings.items():
                        there = [record for record in its_records if record.backend == name]
                        adopted += adoption.adopt(by_backend[name], lease.folder, there, listing, self._config.keep)
            for name, listing in listings.items():
                by_backend[name].observe(listing)
        finally:
            for lease in claimed:
                if lease not in self._leases:  # the queue could not be listed, or this run has ended already
                    lease.hand_on()
        self.write_contact(starting=True)
        return adopted

    def write_contact(self, **state: Any) -> None:
        """Tell the jobs of every owned run how to reach this driver. `state` has fields of `Contact`."""
        contact = run_files.Contact(str(self._folder.path), keep=self._config.keep, **state)
        for lease in self._leases:
            run_files.save(lease.folder.contact, contact)

    async def keep(self) -> None:
        """Renew the leases, until this is cancelled."""
        while True:
            await asyncio.sleep(run_files.HEARTBEAT)
            for lease in self._leases:
                await in_thread(lease.renew)

    def release(self, jobs_are_gone: bool) -> None:
        """Delete the keys, and end the leases. Where jobs may be left, they are freed for the next driver."""
        for lease in self._leases:
            shutil.rmtree(lease.folder.keys, ignore_errors=True)
            if jobs_are_gone:
                lease.end()
            else:
                lease.hand_on()
