"""All the fleets of one run, and which of them serves a pool."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from teamster.backends.base import Backend, NoAnswer
from teamster.fleet import timing
from teamster.fleet.client import QueueClient
from teamster.fleet.fleet import Fleet
from teamster.fleet.jobs import Job
from teamster.fleet.providers import Provider, providers_of
from teamster.fleet.records import next_serial
from teamster.fleet.state import FleetState
from teamster.fleet.threads import in_thread
from teamster.journal.events import Notice
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.pool import Pool
from teamster.model.resources import DRIVER_POOL
from teamster.model.routing import MachineRouter, Router
from teamster.model.site import Site


async def describe_sites(backend: Backend, journal: Journal) -> dict[Provider, Site]:
    """Ask each provider of a run what it has to offer."""
    sites = {}
    for provider in providers_of(backend):
        try:
            sites[provider] = await in_thread(provider.backend.describe)
        except NoAnswer as error:
            text = (
                f"{provider.backend.name} did not report its queues and limits, so requests are not checked against "
                f"them: {error}"
            )
            journal.write(Notice(text=text, level="warning"))
            sites[provider] = Site()
    return sites


class Fleets:
    """Owns one fleet for each provider. It runs on the driver's event loop.

    `on_change` is called with the jobs that have changed state, and with none when only a pool's health has.
    """

    def __init__(
        self,
        sites: Mapping[Provider, Site],
        pools: dict[str, Pool],
        max_jobs: int | None,
        directory: Path,
        folder: RunFolder,
        journal: Journal,
        on_change: Callable[[list[Job]], None],
    ) -> None:
        serials = itertools.count(next_serial(folder))  # shared, since a tag names files in the run's folder

        def build(provider: Provider, router: Router, most: int | None) -> Fleet:
            backend = provider.backend
            start_timeout = backend.site.get("start_timeout", timing.START_TIMEOUT)
            state = FleetState(folder.key, router.pools, router.site, most, start_timeout, serials, backend.may_mislead)
            return Fleet(provider, state, QueueClient(backend, router.pools, directory, folder), journal, on_change)

        self.driver_router: MachineRouter | None = None
        """Routes to the driver's pool. None where the declared pools are on the driver's machine already."""
        self._driver: Fleet | None = None
        for provider, site in sites.items():
            router = provider.router(pools, site)
            if provider.sole_pool == DRIVER_POOL:
                assert isinstance(router, MachineRouter)
                self.driver_router, self._driver = router, build(provider, router, None)
            else:
                self.router, self._declared = router, build(provider, router, max_jobs)

    def __iter__(self) -> Iterator[Fleet]:
        return filter(None, (self._declared, self._driver))

    def of(self, pool: str) -> Fleet:
        return self._driver if self._driver and pool == DRIVER_POOL else self._declared

    @property
    def pools(self) -> Mapping[str, Pool]:
        """The declared pools, or the one that stands for them."""
        return self._declared.pools

    def max_jobs(self, pool: str | None = None) -> int:
        """The most jobs that the settings allow in a pool, or in all declared ones. `sys.maxsize` if they set none."""
        return self.of(pool).max_jobs(pool) if pool else self._declared.max_jobs()

    def jobs(self) -> list[Job]:
        """Those that have not left the queue."""
        return [job for fleet in self for job in fleet.jobs.values()]

    def find(self, token: str) -> Job | None:
        return next((fleet.jobs[token] for fleet in self if token in fleet.jobs), None)

    async def run(self) -> None:
        """Submit, poll and cancel, until this is cancelled."""
        loops = [asyncio.create_task(fleet.run()) for fleet in self]
        try:
            await asyncio.gather(*loops)
        finally:
            for loop in loops:
                loop.cancel()

    async def have_lost_lease(self) -> bool:
        return any([await fleet.has_lost_lease() for fleet in self])

    async def settle(self) -> None:
        """Wait for the submissions in flight. `run` must have been cancelled."""
        await asyncio.gather(*(fleet.settle() for fleet in self), return_exceptions=True)

    async def empty(self) -> bool:
        """Cancel every job, and see that they have gone. False if any may be left."""
        return all(await asyncio.gather(*(fleet.empty() for fleet in self)))
