"""Dask sends a `NannyPlugin` to nannies only. Our workers have none, so they run it themselves."""

import inspect
import os
import pickle
from typing import Any

from distributed import Environ, Worker, WorkerPlugin

from teamster.dask_compat.reachability import ConnectionCheckingScheduler
from teamster.model.errors import ConfigError


class SchedulerWithoutNannies(ConnectionCheckingScheduler):
    """Turns what is meant for nannies to the workers, or refuses it."""

    async def register_nanny_plugin(self, comm: None, plugin: bytes, name: str, idempotent: bool) -> dict[str, Any]:
        loaded = pickle.loads(plugin)
        if getattr(loaded, "restart", False) and not isinstance(loaded, Environ):
            raise ConfigError(
                f"the plugin {name!r} restarts workers, but Teamster's have no nanny to do that. "
                "Turn its restart off, or prepare the workers in the pool's `setup`"
            )
        wrapped = pickle.dumps(_InWorker(plugin))
        return await self.register_worker_plugin(comm, wrapped, f"nanny-{name}", idempotent=bool(idempotent))

    async def unregister_nanny_plugin(self, comm: None, name: str) -> dict[str, Any]:
        return await self.unregister_worker_plugin(comm, f"nanny-{name}")

    async def broadcast(self, *, nanny: bool = False, **details: Any) -> dict[str, Any]:
        if nanny:
            raise ConfigError("Teamster's workers have no nanny; leave out nanny=True")
        return await super().broadcast(**details)


class _InWorker(WorkerPlugin):
    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    async def setup(self, worker: Worker) -> None:
        self._plugin = pickle.loads(self._pickled)
        await self._call("setup", worker)

    async def teardown(self, worker: Worker) -> None:
        await self._call("teardown", worker)

    async def _call(self, method: str, worker: Worker) -> None:
        if hasattr(self._plugin, method):
            nanny = _AsNanny(worker)
            result = getattr(self._plugin, method)(nanny=nanny)
            if inspect.isawaitable(result):
                await result
            os.environ.update(nanny.env)


class _AsNanny:
    """A worker, with the `env` in which a plugin gives variables to a nanny's worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.env: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)
