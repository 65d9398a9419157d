"""Computes lost results again, and refuses one that would give its future a second value."""

import copy
import os
import pickle
from typing import Any, Protocol

from msgspec.msgpack import Ext

from teamster.journal.events import Notice
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.errors import TaskDied
from teamster.protocol.task_folders import task_directory
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held.records import Claim, ResultBlob, Users, ValueRecord, inputs_of
from teamster.scheduler.held.results import HeldResult
from teamster.scheduler.registry import WorkerRegistry
from teamster.scheduler.unopened import Failure, Unopened
from teamster.values.buffers import Bytes, digest_of

MAX_LOSSES = 5


class Table(Protocol):
    def claim(self, record: ValueRecord) -> Claim: ...
    def replace(self, record: ValueRecord, new: ValueRecord) -> None: ...
    def arrived(self, record: ValueRecord, data: Bytes) -> None: ...
    def fail(self, record: ValueRecord, error: Failure) -> None: ...


class Recomputations:
    """Owns the calls that compute values again, and is their `ResultHandler`. It runs on the scheduler's thread."""

    def __init__(self, table: Table, registry: WorkerRegistry, journal: Journal) -> None:
        self._table, self._registry, self._journal = table, registry, journal
        self._records: dict[TaskChunk, ValueRecord] = {}
        self._calls: dict[ValueRecord, TaskChunk] = {}
        self._unwanted: set[ValueRecord] = set()
        """Their calls are kept until they end, since one that is running must not be started again beside itself."""

    def call_for(self, record: ValueRecord) -> TaskChunk | None:
        """The call to submit for a value that nobody has. None if there is one already, or if it is given up."""
        if record in self._calls:
            self._unwanted.discard(record)
            return None
        assert record.call is not None
        what = f"the large result of {record.label}"
        if record.lost_with:
            record.losses += 1
        if record.losses > MAX_LOSSES:
            text = f"{what} {record.lost_with}, after {MAX_LOSSES} earlier losses"
            self._table.fail(record, TaskDied(f"{text}. Look for a cause in the job's log, or try another pool"))
            return None
        if record.lost_with:
            self._journal.write(Notice(text=f"{what} {record.lost_with}, and is computed again", level="warning"))
        else:
            self._journal.write(Notice(text=f"{what} is computed again, since a lost result was made from it"))
        record.call.attempt += 1
        call = copy.copy(record.call)
        call.failures = call.losses = 0
        call.blobs += tuple(ResultBlob(name, self._table.claim(each)) for name, each in record.inputs.items())
        self._records[call], self._calls[record] = record, call
        return call

    def drop(self, record: ValueRecord) -> None:
        """Nothing needs the value for now. Its call is not started, and the outcome of one that runs is ignored."""
        if record in self._calls:
            self._unwanted.add(record)

    def _end(self, call: TaskChunk) -> ValueRecord | None:
        """Forget a call that will not run again. Returns its record if that is still wanted."""
        record = self._records.pop(call, None)
        if record is None:
            return None
        del self._calls[record]
        if record in self._unwanted:
            self._unwanted.remove(record)
            return None
        return record

    def _has_been_used(self, record: ValueRecord) -> bool:
        """Whether anything that is left, or that a running call will give, comes from the lost value."""
        batches = (batch for worker in self._registry.workers.values() for batch in worker.batches.values())
        in_use = {each for batch in batches for chunk in batch.chunks for each in inputs_of(chunk).values()}
        # A worker that was told to copy one may have it, although the driver has not heard so yet.
        in_use.update(each for each in record.with_derived() if not each.told.isdisjoint(self._registry.workers))
        return any(
            each.is_seen or each.holders or each in in_use or any(map(self._may_resume, each.users))
            for each in record.with_derived()
        )

    def _may_resume(self, users: Users) -> bool:
        """Whether another attempt could go on from a checkpoint that was made from the lost value."""
        tasks = RunFolder(self._journal.path.parent).tasks
        directories = (task_directory(None, tasks, users.serial, position) for position in users.positions)
        return bool(users.checkpoint and os.path.exists(users.checkpoint)) or any(map(os.path.exists, directories))

    # As a `ResultHandler`

    def cancel(self) -> bool:
        return False

    def begin(self, chunk: TaskChunk) -> bool:
        if self._records.get(chunk) in self._unwanted:
            self._end(chunk)
        return chunk in self._records

    postpone = begin

    def deliver(self, chunk: TaskChunk, values: list[Any]) -> None:
        record, (value,) = self._end(chunk), values
        if record is None:
            return
        if record.holders or record.arrival.done():  # a copy was on its way
            return
        pickled = b"" if type(value) is HeldResult else _pickle_of(value)
        digest = value.record.digest if type(value) is HeldResult else digest_of(pickled)
        if digest != record.digest and self._has_been_used(record):
            text = (
                f"{_lost(record)}. Computed again it came out differently, and other tasks have used the first. Make "
                "the task repeatable, as with tm.context().seed, or call result() early so that the driver has it"
            )
            self._journal.write(Notice(text=text, level="warning"))
            self._table.fail(record, TaskDied(text))
        elif type(value) is HeldResult:
            self._table.replace(record, value.record)
        else:
            self._table.arrived(record, pickled)

    def fail(self, chunk: TaskChunk, error: Failure) -> None:
        if (record := self._end(chunk)) and not record.holders:
            self._table.fail(record, error)

    def abandon(self, error: Failure | None) -> None:
        """When the cluster closes, `ValueTable.close` fails those who wait."""


def _pickle_of(outcome: Any) -> Bytes:
    """For one that is now small, or for which its worker had no room."""
    if type(outcome) is Unopened:
        return outcome.pickled
    return bytes(outcome.data) if type(outcome) is Ext else pickle.dumps(outcome)


def _lost(record: ValueRecord) -> str:
    return f"the large result of {record.label} {record.lost_with or 'was needed again for a lost result'}"
