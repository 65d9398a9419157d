"""Reserves for plain Dask tasks from the scheduler's account of each worker."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from teamster.dask_compat.needs import GPU, POOL, Need
from teamster.protocol.messages import ReleaseGpus, Share, ToWorker
from teamster.scheduler.scheduler import Scheduler
from teamster.scheduler.workers import WorkerState


class PlainRoom:
    """Owns the reservations of the plain tasks that ask for resources. It runs on the driver's event loop."""

    def __init__(self, scheduler: Scheduler, tell: Callable[[str, ToWorker], None]) -> None:
        self._tell = tell
        self._scheduler, self._workers = scheduler, scheduler.registry.workers
        self._reserved: dict[object, tuple[WorkerState, Share]] = {}
        self._awaited: set[WorkerState] = set()

    def has_room(self, address: str, need: Need) -> bool:
        """A worker has none until it has told what it is still running for an earlier driver."""
        worker = self._workers.get(address)
        return worker is not None and worker.capacity.has_room(_share_of(need, worker), "plain")

    def reserve(self, task: object, address: str, need: Need) -> None:
        worker = self._workers[address]
        share = worker.capacity.reserve(_share_of(need, worker), "plain")
        self._reserved[task] = worker, share
        if share.gpus and worker.capacity.forget_kept_slots():
            self._tell(address, ReleaseGpus())
        self._scheduler.capacity_changed(worker)

    def release_cores(self, task: object) -> None:
        """The task has left the worker's threads, so as to wait for other tasks."""
        if task in self._reserved and self._reserved[task][1].cores:
            worker, share = self._reserved[task]
            self.release(task)
            self._reserved[task] = worker, worker.capacity.reserve(replace(share, cores=0), "plain")

    def release(self, task: object) -> None:
        if task in self._reserved:
            worker, share = self._reserved.pop(task)
            worker.capacity.release(share, "plain")
            self._scheduler.capacity_changed(worker)

    def set_waiting(self, needs: Mapping[str, Need]) -> None:
        """Say, by address, which workers plain tasks wait for, and what the first of them needs."""
        awaited = {self._workers[address]: need for address, need in needs.items() if address in self._workers}
        for worker in self._awaited | awaited.keys():
            share = _share_of(awaited[worker], worker) if worker in awaited else None
            if worker.capacity.set_waiting(share, "plain"):
                self._scheduler.capacity_changed(worker)
        self._awaited = set(awaited)


def _share_of(need: Need, worker: WorkerState) -> Share:
    """Resources that the pool does not declare are left to Dask's own count."""
    shape, amounts = worker.granted, dict(need)
    cores = math.ceil(amounts.get(POOL + shape.pool, 1))
    gpus = math.ceil(amounts.get(GPU, 0)) if shape.worker_gpus else 0
    tags = tuple((tag, min(amounts[tag], most)) for tag, most in shape.tags if tag in amounts)
    return Share(min(cores, shape.worker_cores), None, gpus, tags)
