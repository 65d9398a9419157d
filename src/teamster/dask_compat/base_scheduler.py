"""The little that tasks and pipelines need of Dask's scheduler."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

from distributed import Client, Scheduler, SchedulerPlugin

from teamster.dask_compat import value_store

OWN_CLIENT = "teamster-driver"
"""The name of the client that submits batches."""


class BaseScheduler(Scheduler):
    """Dask's scheduler with its own rules of placement, which is enough for batches: each is pinned to a worker.

    It runs on the driver's event loop, and is used by itself where `PoolScheduler` does not suit the installed Dask.
    """

    def __init__(
        self, more_plugins: Sequence[SchedulerPlugin] = (), forwarded_address: str | None = None, **options: Any
    ) -> None:
        self._forwarded = [forwarded_address] if forwarded_address else []
        self.expected_to_leave: set[str] = set()
        """Workers whose job is ending. Their loss is not held against the plain Dask tasks on them."""
        self.on_shutdown: Callable[[], None] = lambda: None
        self.before_removing_worker: Callable[[], None] = lambda: None
        self._jobs_are_gone = False
        super().__init__(plugins=[*options.pop("plugins", ()), *more_plugins], **options)
        self.no_workers_timeout = None  # having none is how every pool starts
        # Dask puts its scratch folder on the path, from where it would reach jobs on nodes that lack the folder.
        scratch = getattr(self, "local_directory", None)
        if scratch in sys.path:
            sys.path.remove(scratch)

    @property
    def tls_addresses(self) -> list[str]:
        """Where workers can try to connect: its own addresses, and then one that is forwarded to it."""
        own = [each.contact_address for each in self.listeners if each.contact_address.startswith("tls")]
        return own + self._forwarded

    @property
    def http_port(self) -> int:
        """Where the dashboard is served, or 0 if Dask does not say."""
        return getattr(getattr(self, "http_server", None), "port", 0)

    async def own_client(self) -> Client:
        """A client that reaches this scheduler without a socket."""
        await self.listen("inproc://")  # type: ignore[no-untyped-call]
        client = Client(self.listeners[-1].contact_address, asynchronous=True, set_as_default=False, name=OWN_CLIENT)
        await client
        return client

    def has_clients_or_tasks(self) -> bool:
        """Whether a user's client is connected, or any task is known."""
        ours = ("fire-and-forget", value_store.CLIENT, f"Client-{OWN_CLIENT}-")
        has_tasks = not all(map(value_store.is_held_value, self.tasks))
        return has_tasks or any(not client.startswith(ours) for client in self.clients)

    def request_remove_replicas(self, addr: str, keys: list[Any], *, stimulus_id: str) -> None:
        """Dask would thin out the copies of large results, on which a job that leaves relies."""
        if keys := [key for key in keys if not value_store.is_held_value(key)]:
            super().request_remove_replicas(addr, keys, stimulus_id=stimulus_id)

    def error_of(self, key: str) -> str:
        """Why a task has failed."""
        return getattr(self.tasks[key], "exception_text", None) or "Dask gives no reason"

    async def remove_worker(self, *args: Any, **kwargs: Any) -> Literal["OK", "already-removed"]:
        self.before_removing_worker()
        return await super().remove_worker(*args, **kwargs)

    async def forget_worker(self, address: str) -> None:
        await self.remove_worker(address, stimulus_id="teamster-job-ended")

    async def close(self, *args: Any, **kwargs: Any) -> None:
        """When a client or Dask itself asks for the end, the jobs must go first."""
        if self._jobs_are_gone or self.status.name != "running":
            await super().close(*args, **kwargs)
        else:
            self.on_shutdown()
            await self.finished()  # type: ignore[no-untyped-call]

    async def close_after_jobs(self) -> None:
        self._jobs_are_gone = True
        await self.close()
