"""A new driver takes over the jobs that earlier ones have left."""

import asyncio
import itertools
import time

from teamster.fleet import adoption, leases
from teamster.fleet.fleet import Fleet
from teamster.fleet.threads import in_thread
from teamster.model.config import Config
from teamster.scheduler.autoscaler import Autoscaler

REUNION_PATIENCE = 20.0
"""How long adopted jobs that are running have to connect, before tasks that they may be running go elsewhere."""


async def take_over(config: Config, fleets: list[Fleet], held: list[leases.Lease]) -> int:
    """Add the leases of abandoned runs to `held`, and their jobs to the fleets. Counts the jobs that are of use."""
    by_backend = {fleet.backend.name: fleet for fleet in fleets}
    claimed = await in_thread(adoption.claim_abandoned, config.directory, by_backend)
    try:
        return await _adopt(claimed, by_backend, held, config.keep)
    finally:
        for lease in claimed:
            if lease not in held:  # the queue could not be listed, or this run has ended already
                lease.hand_on()


async def _adopt(claimed: list[leases.Lease], fleets: dict[str, Fleet], held: list[leases.Lease], keep: float) -> int:
    records = {lease: leases.submissions_of(lease.folder) for lease in claimed}
    everything = [record for each in records.values() for record in each]
    listings = {}
    for name in {record.backend for record in everything}:
        fleets[name].backend.watch([job for record in everything if record.backend == name for job in record.ids])
        if (listing := await fleets[name].list_jobs()) is not None:
            listings[name] = listing
    adopted = 0
    for lease, its_records in records.items():
        if all(record.backend in listings for record in its_records):
            held.append(lease)
            for name, listing in listings.items():
                there = [record for record in its_records if record.backend == name]
                adopted += adoption.adopt(fleets[name], lease.folder, there, listing, keep)
    for name, listing in listings.items():
        fleets[name].ledger.observe(listing, time.monotonic())
        fleets[name].publish()
    return adopted


async def reunion(staffing: Autoscaler) -> None:
    """Wait for the adopted jobs that are running to connect."""
    deadline = time.monotonic() + REUNION_PATIENCE
    for look in itertools.count(1):
        awaited = [f for f in staffing.fleets if any(job.state == "starting" for job in f.ledger.jobs.values())]
        assembling = any(not crew.is_complete for crew in staffing.crews.values())
        if not (awaited or assembling) or time.monotonic() > deadline:
            return
        await asyncio.sleep(0.05)
        for fleet in awaited if look % 40 == 0 else ():
            await fleet.poll()
