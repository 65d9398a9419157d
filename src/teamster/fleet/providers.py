"""Providers: a backend, together with the policy by which its jobs are used."""

from teamster.backends.base import Backend
from teamster.backends.local import Local
from teamster.model.pool import Pool
from teamster.model.resources import DRIVER_POOL
from teamster.model.routing import MachineRouter, Router
from teamster.model.site import Site


class Provider:
    """A batch system with a queue: each pool has its own jobs, as many as there is work for.

    A provider has no state of its own, so any thread may use it.
    """

    scales = True
    """Whether the number of jobs can be chosen, so that `min_jobs`, `max_jobs` and `scale` apply."""
    replaces_jobs = True
    """Whether a job that is short of time can have a successor, which long tasks then wait for."""
    sole_pool: str | None = None
    """The pool that runs the tasks of every pool, if there is one."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def is_driver_machine(self) -> bool:
        """Whether its jobs are processes of the driver's own machine."""
        return isinstance(self.backend, Local)

    def router(self, pools: dict[str, Pool], site: Site) -> Router:
        overhead = self.backend.site.get("worker_overhead", self.backend.worker_overhead)
        return Router(pools, site, overhead, self.backend.spans_nodes, self.backend.option_effects)


class OneJobProvider(Provider):
    """This machine, or an allocation that the user holds: one job has all of it, and stands for every pool."""

    scales = False
    replaces_jobs = False
    sole_pool: str

    def __init__(self, backend: Backend, pool: str) -> None:
        super().__init__(backend)
        self.sole_pool = pool

    def router(self, pools: dict[str, Pool], site: Site) -> Router:
        # A script that was written for a cluster is tried on a laptop, so large requests are cut down there.
        cuts_down = self.is_driver_machine and self.sole_pool != DRIVER_POOL
        return MachineRouter(self.sole_pool, pools, site, cuts_down=cuts_down)


def provider_of(backend: Backend) -> Provider:
    """The provider of the pools that the user declares."""
    return OneJobProvider(backend, backend.name) if backend.one_job else Provider(backend)


def providers_of(backend: Backend) -> list[Provider]:
    """That one, and then the provider of the driver's pool unless it is the same."""
    main = provider_of(backend)
    return [main] if main.is_driver_machine else [main, OneJobProvider(Local({}), DRIVER_POOL)]
