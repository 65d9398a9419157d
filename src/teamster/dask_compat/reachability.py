"""Plain Dask opens connections to workers. Where a firewall drops them, Dask would try again for ever, in silence."""

import asyncio
import pickle
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import dask
from dask.typing import Key
from dask.utils import parse_timedelta
from distributed.scheduler import Recs, TaskState, WorkerState

from teamster.dask_compat import peer_check
from teamster.dask_compat.many_workers import ManyWorkersScheduler
from teamster.model.errors import TeamsterError
from teamster.model.units import format_time

ATTEMPT = 5.0
"""The longest that one attempt to connect may take."""
DRIVER = "the driver"
_STIMULUS = "teamster"

Link = tuple[str, str]
"""Who connects, which is `DRIVER` or a worker's host, and to which host."""


class ConnectionCheckingScheduler(ManyWorkersScheduler):
    """Tries each link before plain Dask waits on it. Owns what is known of the links; runs on the driver's loop."""

    def __init__(self, **options: Any) -> None:
        self.on_warning: Callable[[str], None] = lambda text: None
        self._waits: dict[Link, str] = {}
        """The warning that each link's latest check has given."""
        self._open_links: set[Link] = set()
        self._closed_links: set[Link] = set()
        self._checks: dict[Link, asyncio.Task[None]] = {}
        self._answers: dict[tuple[str, str], asyncio.Future[str | None]] = {}
        """By the addresses of a worker and its peer, the outcome of the worker's attempt to connect."""
        self._transfers: dict[Link, asyncio.Task[None]] = {}
        self._timeout: float = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        super().__init__(**options)
        self.stream_handlers[peer_check.TRY_PEER] = self._peer_answered
        self.worker_plugins[peer_check.TRY_PEER] = pickle.dumps(peer_check.AnswersPeerChecks())
        asyncio.get_running_loop().call_soon(self._watch_transfers)

    def waits_for_links(self) -> list[str]:
        """The warnings of the checks that are still going on."""
        return [text for link, text in self._waits.items() if not self._checks[link].done()]

    # From the driver to workers

    async def gather(self, keys: Collection[Key], *args: Any, **kwargs: Any) -> Any:
        holders = [self.tasks[key].who_has for key in keys if key in self.tasks]
        await self._require_links({next(iter(workers)) for workers in holders if workers})
        answer = await super().gather(keys, *args, **kwargs)
        if answer["status"] != "OK":  # the client will ask again
            self._open_links = {link for link in self._open_links if link[0] != DRIVER}
        return answer

    async def scatter(self, data: Any, workers: Any, **details: Any) -> list[Key]:  # type: ignore[override]
        await self._require_links(self.workers[each] for each in workers or () if each in self.workers)
        return await super().scatter(data, workers, **details)

    async def broadcast(self, **details: Any) -> dict[str, Any]:
        if details.get("on_error") != "ignore" and not details.get("hosts"):
            addresses = self.workers if details.get("workers") is None else details["workers"]
            await self._require_links(self.workers[each] for each in addresses if each in self.workers)
        return await super().broadcast(**details)

    async def _require_links(self, targets: Iterable[WorkerState], source: WorkerState | None = None) -> None:
        """Raise if the source, by default the driver, cannot connect to one of the targets."""
        checks = set()
        for target in targets:
            link = (source.host if source else DRIVER, target.host)
            if link not in self._open_links:
                if link not in self._checks or self._checks[link].done():
                    self._waits.pop(link, None)
                    self._checks[link] = asyncio.create_task(self._check(link, source, target))
                checks.add(self._checks[link])
        await asyncio.gather(*map(asyncio.shield, checks))

    async def _check(self, link: Link, source: WorkerState | None, target: WorkerState) -> None:
        """A worker that has gone silent is not behind a firewall: it comes back, or Dask removes it."""
        involved = [worker for worker in (source, target) if worker]
        deadline = time.monotonic() + (0 if link in self._closed_links else self._timeout)
        while all(self.workers.get(worker.address) is worker for worker in involved):
            seen_before = [worker.last_seen for worker in involved]
            failure = await self._try(source, target.address)
            if failure is None:
                self._open_links.add(link)
                self._closed_links.discard(link)
                return
            await asyncio.sleep(min(1.0, self._timeout))
            if any(worker.last_seen == seen for worker, seen in zip(involved, seen_before, strict=True)):
                continue
            who = f"the worker on {source.host}" if source else DRIVER
            what = f"{who} cannot connect to {target.address} ({failure})"
            if link not in self._waits and link not in self._closed_links:
                self._waits[link] = f"plain Dask waits, for up to {format_time(self._timeout)}: {what}"
                self.on_warning(self._waits[link])
            if time.monotonic() > deadline:
                self._closed_links.add(link)
                raise TeamsterError(
                    f"{what}, though that worker is alive. Plain Dask needs connections to workers, and a firewall "
                    "may drop them. Run the driver inside a job, or set [site] worker_interface to a network that is "
                    "open. Teamster's own tasks and pipelines need no such connection"
                )

    async def _try(self, source: WorkerState | None, address: str) -> str | None:
        seconds = min(ATTEMPT, self._timeout)
        if source is None:
            return await peer_check.try_to_connect(address, seconds)
        answer = self._answers[source.address, address] = asyncio.get_running_loop().create_future()
        self.worker_send(source.address, {"op": peer_check.TRY_PEER, "peer": address, "seconds": seconds})
        try:
            while not answer.done() and source.address in self.workers:  # a busy worker answers late
                await asyncio.wait([answer], timeout=ATTEMPT)
            return answer.result() if answer.done() else "it has gone"
        finally:
            del self._answers[source.address, address]

    def _peer_answered(self, worker: str, peer: str, failure: str | None) -> None:
        if (answer := self._answers.get((worker, peer))) and not answer.done():
            answer.set_result(failure)

    # Between workers

    def _watch_transfers(self) -> None:
        """Each worker that lacks an input has one link checked in a round, so a large cluster makes few attempts."""
        if self.status.name in ("closing", "closed", "failed"):
            for check in (*self._checks.values(), *self._transfers.values()):
                check.cancel()
            return
        asyncio.get_running_loop().call_later(min(ATTEMPT, self._timeout), self._watch_transfers)
        for worker in self.workers.values():
            for task in worker.needs_what:
                holder = next(iter(task.who_has or ()), worker)
                link = (worker.host, holder.host)
                if holder is not worker and link not in self._open_links and link not in self._transfers:
                    self._transfers[link] = asyncio.create_task(self._check_transfer(link, worker, holder))
                    break

    async def _check_transfer(self, link: Link, worker: WorkerState, holder: WorkerState) -> None:
        try:
            await self._require_links([holder], source=worker)
        except TeamsterError as error:
            for each in [each for each in self.workers.values() if each.host == worker.host]:
                stuck = [task for task in each.processing if _needs_input_from(holder.host, task)]
                if stuck:
                    keys = [task.key for task in stuck]
                    self.worker_send(each.address, {"op": "free-keys", "keys": keys, "stimulus_id": _STIMULUS})
                    self.fail_tasks(stuck, error)
        finally:
            del self._transfers[link]

    def fail_tasks(self, tasks: Iterable[TaskState], error: Exception) -> None:
        pickled = pickle.dumps(error)
        consequences: Recs = {}
        for task in tasks:
            details = {"exception": pickled, "exception_text": repr(error), "cause": task.key}
            consequences |= self.transition(task.key, "erred", _STIMULUS, **details)
        self.transitions(consequences, _STIMULUS)


def _needs_input_from(host: str, task: TaskState) -> bool:
    """Whether it lacks an input that only workers on that host have."""
    return any(
        task.processing_on not in each.who_has and all(holder.host == host for holder in each.who_has)
        for each in task.dependencies
        if each.who_has
    )
