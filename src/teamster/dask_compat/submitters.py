"""Two ways in which the driver gives its own tasks to the Dask scheduler in its process."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from typing import Any, Protocol

from distributed import Client, Future

from teamster.dask_compat import check, messages
from teamster.dask_compat.base_scheduler import OWN_CLIENT, BaseScheduler

PRIORITY = 10**9
RELEASE_DELAY = 0.1
"""Tasks that are over are released together, after so many seconds, so that one message frees many."""


class Submitter(Protocol):
    """Runs on the driver's event loop."""

    def submit(self, key: str, address: str, function: Callable[..., Any], *args: bytes) -> None:
        """Run `function(*args)` on that worker alone, ahead of plain tasks."""

    def release(self, key: str) -> None:
        """The task is over, or soon will be. Its key is not used again."""

    def withdraw(self, key: str) -> None:
        """Forget the task now. It may be submitted again."""

    async def close(self) -> None: ...


async def open_submitter(scheduler: BaseScheduler) -> Submitter:
    """A release of Dask whose internals differ from those that we know still has its `Client`."""
    if check.plain_dask_refusal():
        return _ThroughClient(await scheduler.own_client())
    return _Direct(scheduler)


class _Direct:
    """Owns the keys that are due for release.

    A `Client` pickles each task as a graph, which the scheduler unpickles, culls and orders in other threads. For a
    single task that is most of the driver's time, so this enters it where that work ends.
    """

    _CLIENT = f"Client-{OWN_CLIENT}-direct"

    def __init__(self, scheduler: BaseScheduler) -> None:
        self._scheduler = scheduler
        self._over: list[str] = []
        # Dask would keep a finished task whose result was on that worker, and run it on the next one at that address.
        scheduler.before_removing_worker = self._release_now

    def submit(self, key: str, address: str, function: Callable[..., Any], *args: bytes) -> None:
        from dask.task_spec import Task

        now = time.time()
        self._scheduler._create_taskstate_from_graph(
            start=now,
            dsk={key: Task(key, function, *args)},
            keys={key},
            ordered={key: 0},
            client=self._CLIENT,
            annotations_by_type={"workers": {key: [address]}},
            global_annotations=None,
            stimulus_id=f"teamster-{now}",
            submitting_task=None,
            span_metadata={"collections": []},
            user_priority=PRIORITY,
        )

    def release(self, key: str) -> None:
        if not self._over:
            asyncio.get_running_loop().call_later(RELEASE_DELAY, self._release_now)
        self._over.append(key)

    def withdraw(self, key: str) -> None:
        self._over.append(key)
        self._release_now()

    def _release_now(self) -> None:
        keys, self._over = self._over, []
        if keys and self._CLIENT in self._scheduler.clients:  # a scheduler that has closed has none
            self._scheduler.client_releases_keys(keys=keys, client=self._CLIENT, stimulus_id="teamster-release")

    async def close(self) -> None:
        self._release_now()


class _ThroughClient:
    """Owns the client, and the future of each task."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._futures: dict[str, Future[Any]] = {}
        messages.send_without_delay(client)

    def submit(self, key: str, address: str, function: Callable[..., Any], *args: bytes) -> None:
        # The context that was current in the user's thread may be inside `dask.annotate`.
        self._futures[key] = contextvars.Context().run(
            self._client.submit, function, *args, key=key, workers=[address], priority=PRIORITY
        )

    def release(self, key: str) -> None:
        self._futures.pop(key).release()

    withdraw = release

    async def close(self) -> None:
        await self._client.close()
