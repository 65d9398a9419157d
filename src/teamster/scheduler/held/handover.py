"""Saves the large results of a job that leaves: on another worker if one has room, and otherwise on the driver."""

import math
import time

from teamster.fleet.waiting import until
from teamster.model.resources import DRIVER_POOL
from teamster.model.units import GIB
from teamster.protocol.held_values import CopyValues
from teamster.scheduler.held.records import ValueRecord
from teamster.scheduler.held.table import ValueTable
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.registry import WorkerRegistry
from teamster.scheduler.workers import ConnectedJob, WorkerState

FULL = 0.5
"""Values are not moved to a worker whose memory they would fill beyond this."""
ASSUMED_RATE = 20e6
"""Bytes a second, by which a job that nears its walltime begins in time."""


class Handover:
    """Owns the record of which value is on its way to which worker. It runs on the scheduler's thread."""

    def __init__(self, table: ValueTable, registry: WorkerRegistry, engine: Engine) -> None:
        self._table, self._registry, self._engine = table, registry, engine
        self._receivers: dict[ValueRecord, WorkerState] = {}

    async def finish(self, connected: ConnectedJob) -> None:
        """Returns once nothing would be lost with the job, which is also when its workers are lost."""
        await until(lambda: not self._move(connected))
        for worker in connected.workers:
            for record in list(self._table.held_by(worker)):
                if all(holder.connected is connected for holder in record.holders) and not worker.batches:
                    self._table.remove_from_holders(record)  # or Dask's log would call it lost

    def review(self, now: float) -> None:
        """Begin for the jobs that are ending, or soon will be, while their last tasks still run."""
        self._receivers = {
            record: receiver
            for record, receiver in self._receivers.items()
            if record.holders and receiver not in record.holders and record.copy is None
        }
        if self._table:
            for connected in self._registry.jobs.values():
                if connected.departure == "signalled" or self._is_out_of_time(connected, now):
                    self._move(connected)

    def _is_out_of_time(self, connected: ConnectedJob, now: float) -> bool:
        left = connected.time_left(now)
        if left == math.inf or left > connected.time_left(connected.joined) / 4:
            return False
        return left < sum(map(self._bytes_on, connected.workers)) / ASSUMED_RATE

    def _move(self, connected: ConnectedJob) -> bool:
        """Send on what only leaving workers have. False if there is nothing of the kind."""
        now = time.monotonic()
        held = {record for worker in connected.workers for record in self._table.held_by(worker)}
        unsafe = [record for record in held if record.copy is None]
        if not unsafe:
            return False
        staying = {
            worker
            for job in self._registry.jobs.values()
            if job is not connected and job.takes_tasks and not job.is_retiring and not self._is_out_of_time(job, now)
            for worker in job.workers
            if worker.reachability.is_normal
        }
        unsafe = [record for record in unsafe if staying.isdisjoint(record.holders)]
        room = {worker: self._room_on(worker) for worker in staying if worker.shape.pool != DRIVER_POOL}
        for record in unsafe:
            if record.is_wanted_on_driver or not record.is_within_reach:
                continue
            if self._receivers.get(record) in staying and not record.is_relayed:
                continue
            # A busy worker is the least likely to leave next.
            fitting = [worker for worker, free in room.items() if free >= record.size and not record.is_relayed]
            if receiver := max(fitting, key=lambda worker: (bool(worker.batches), room[worker]), default=None):
                room[receiver] -= record.size
                self._receivers[record] = receiver
                self._engine.tell(receiver.address, CopyValues([record.send_to(receiver)]))
            else:
                self._table.fetch(record)
        return bool(unsafe)

    def _bytes_on(self, worker: WorkerState) -> int:
        return sum(record.size for record in self._table.held_by(worker))

    def _room_on(self, worker: WorkerState) -> float:
        """A worker with no known limit counts as having a gigabyte for each core."""
        coming = sum(record.size for record, receiver in self._receivers.items() if receiver is worker)
        return FULL * (worker.memory_limit or worker.shape.worker_cores * GIB) - self._bytes_on(worker) - coming
