"""Where each large result is, who waits for it, and when workers may forget it."""

import asyncio
import copy
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from teamster.journal.events import Notice
from teamster.journal.log import Journal
from teamster.model.errors import TeamsterError
from teamster.protocol.held_values import Held, Holding, Lacking, SendValue, ValueSent
from teamster.protocol.messages import Forget
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held import lineage
from teamster.scheduler.held.recomputation import Recomputations
from teamster.scheduler.held.records import SLOWEST_RATE, Claim, ResultBlob, ValueRecord, inputs_of
from teamster.scheduler.held.results import HeldResult
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.registry import WorkerRegistry
from teamster.scheduler.unopened import Failure
from teamster.scheduler.workers import RunningBatch, WorkerState
from teamster.values import wire
from teamster.values.buffers import Bytes


class ValueTable:
    """Owns the records of large results, and the calls that wait for them. It runs on the scheduler's thread.

    `submit` queues calls, if they are still wanted.
    """

    def __init__(
        self, engine: Engine, registry: WorkerRegistry, journal: Journal, submit: Callable[[list[TaskChunk]], None]
    ) -> None:
        self._engine, self._journal, self._submit = engine, journal, submit
        self._loop = asyncio.get_running_loop()
        self._claimed: dict[str, ValueRecord] = {}
        """By key, those that something holds a claim to."""
        self._being_saved: dict[ValueRecord, Claim] = {}
        """Those that are fetched to cut a lineage short. A loop may drop their futures before they arrive."""
        self._held: defaultdict[WorkerState, set[ValueRecord]] = defaultdict(set)
        self._results: weakref.WeakSet[HeldResult] = weakref.WeakSet()
        self._recomputations = Recomputations(self, registry, journal)
        self._is_closing = self._is_closed = self._has_mentioned_relay = False

    def __bool__(self) -> bool:
        return bool(self._claimed)

    def held_by(self, worker: WorkerState) -> set[ValueRecord]:
        return self._held.get(worker) or set()

    def copy_of(self, key: str) -> Bytes | None:
        return self._claimed[key].copy if key in self._claimed else None

    # Calls

    def batch_reported(self, batch: RunningBatch, outcomes: list[Any]) -> None:
        """Put a `HeldResult` in place of each outcome that stays on the worker. Before they are taken off the batch."""
        position, are_atoms = 0, type(outcomes) is wire.Atoms
        for chunk in batch.chunks:
            inputs, count = inputs_of(chunk), min(len(chunk.rows), len(outcomes) - position)
            has_reached_driver = are_atoms and count > 0
            for offset, outcome in enumerate(() if are_atoms else outcomes[position : position + count]):
                if type(outcome) is Ext and outcome.code == wire.HELD:
                    held = msgspec.msgpack.decode(outcome.data, type=Held)
                    outcomes[position + offset] = self._add(held, batch.worker, _one_call(chunk, offset), inputs)
                else:
                    has_reached_driver = True
            for record in inputs.values():
                if has_reached_driver:
                    record.mark_seen()
                record.note_users(chunk)
            position += count

    def _add(self, held: Held, worker: WorkerState, call: TaskChunk, inputs: dict[str, ValueRecord]) -> HeldResult:
        record = ValueRecord(held.key, held.size, held.digest, call.label, call, inputs)
        call.handler = self._recomputations
        for each in inputs.values():
            each.derived.add(record)
        result = HeldResult(self.claim(record), self._request)
        self._results.add(result)
        self._add_holder(record, worker)
        if self._is_closed:
            self.fail(record, _closed(record))
        elif lineage.is_too_heavy(record):
            record.weight = 0  # or the results that follow it would be fetched too
            self._being_saved[record] = result.claim
            self.fetch(record)
        return result

    def hold_back(self, chunk: TaskChunk) -> bool:
        """True if a large input is not available yet. The calls are submitted again when it is, or else they fail."""
        missing = [record for record in inputs_of(chunk).values() if not record.is_available]
        if not missing:
            return False
        if error := next((record.error for record in missing if record.error), None):
            chunk.handler.fail(chunk, error)
            return True
        missing[0].waiting.append(chunk)
        for record in missing:
            self.advance(record)
        return True

    # Claims

    def claim(self, record: ValueRecord) -> Claim:
        claim = record.claim() if record.claim else None
        if claim is None:
            claim = Claim(record)
            record.claim = weakref.ref(claim)
            self._claimed[record.key] = record
            weakref.finalize(claim, self._call_soon, self._release, record).atexit = False
        return claim

    def _release(self, record: ValueRecord) -> None:
        if record.claim and record.claim():  # it has been claimed again, to compute another from
            return
        if self._claimed.get(record.key) is record:
            del self._claimed[record.key]
        self._recomputations.drop(record)
        record.is_wanted_on_driver, record.lost_with = False, ""
        self._remove_from_workers(record)

    def _remove_from_workers(self, record: ValueRecord) -> None:
        self.remove_from_holders(record)
        for address in record.told:
            self._engine.tell(address, Forget([record.key]))
        record.told.clear()

    def remove_from_holders(self, record: ValueRecord) -> None:
        """Workers that have fetched the driver's copy keep that."""
        for holder in record.holders:
            self._engine.tell(holder.address, Forget([record.key]))
            record.told.discard(holder.address)
            self._remove_holder(record, holder)

    def replace(self, record: ValueRecord, new: ValueRecord) -> None:
        """A value that was computed again takes the place of the lost one."""
        self._remove_from_workers(record)
        del self._claimed[record.key]
        record.key, record.size, record.digest = new.key, new.size, new.digest
        self._claimed[record.key] = record
        for holder in new.holders:
            self._remove_holder(new, holder)
            self._add_holder(record, holder)
        new.told.clear()
        if self._being_saved.pop(new, None):
            self.fetch(record)
        self.advance(record)

    # Bringing values to the driver

    def _request(self, record: ValueRecord) -> None:
        self._call_soon(self.fetch, record)

    def _call_soon(self, method: Callable[[ValueRecord], None], record: ValueRecord) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(method, record)

    def fetch(self, record: ValueRecord) -> None:
        if self._claimed.get(record.key) is record:
            record.is_wanted_on_driver = True
            self.advance(record)

    def advance(self, record: ValueRecord) -> None:
        """Do whatever is needed next by those who wait for it."""
        if record.error:
            return
        if record.waiting and record.is_available:
            chunks, record.waiting = record.waiting, []
            self._submit(chunks)
        if record.copy is not None or not (record.waiting or record.is_wanted_on_driver):
            return
        reachable = record.reachable_holders()
        if not record.holders and self._is_closing:
            self.fail(record, _closed(record))
        elif not record.holders:
            if call := self._recomputations.call_for(record):
                self._loop.call_soon(self._submit, [call])  # a long chain would otherwise be followed by recursion
        elif reachable and (record.is_wanted_on_driver or record.is_relayed) and record.asked_of not in reachable:
            record.asked_of = reachable[0]
            self._engine.tell(reachable[0].address, SendValue(record.key))

    def arrived(self, record: ValueRecord, data: Bytes) -> None:
        if record.arrival.done():
            return
        record.copy, record.asked_of = data, None
        record.mark_seen()
        record.call, record.inputs = None, {}
        self._being_saved.pop(record, None)
        if record.is_relayed and not self._has_mentioned_relay:
            self._has_mentioned_relay = True
            text = "a worker could not get a large result from another, so such results go through the driver"
            self._journal.write(Notice(text=text))
        record.arrival.set_result(None)
        self.advance(record)

    def fail(self, record: ValueRecord, error: Failure) -> None:
        if record.arrival.done():
            return
        record.error, record.call, record.inputs = error, None, {}
        self._being_saved.pop(record, None)
        self._remove_from_workers(record)
        record.arrival.set_result(None)
        chunks, record.waiting = record.waiting, []
        self._loop.call_soon(self._submit, chunks)

    # News from workers

    def worker_said(self, worker: WorkerState, news: ValueSent | Holding | Lacking, data: Bytes | None) -> None:
        record = self._claimed.get(news.key)
        if record is None or record.error:
            self._engine.tell(worker.address, Forget([news.key]))
            return
        if isinstance(news, Holding):
            self._add_holder(record, worker)
        elif data is not None:
            self.arrived(record, data)
        else:
            if worker in record.holders:
                self._remove_holder(record, worker)
                record.lost_with = f"could not be read back on {worker.node}"
            elif isinstance(news, Lacking) and record.copy is None:
                record.told.discard(worker.address)
            # A worker that cannot get or use another's copy would otherwise be sent to it again and again.
            record.is_relayed = bool(record.holders)
        self.advance(record)

    def reachability_changed(self, worker: WorkerState) -> None:
        for record in list(self.held_by(worker)):
            if record.asked_of is worker:
                record.due = time.monotonic() + record.size / SLOWEST_RATE
            self.advance(record)

    def worker_lost(self, worker: WorkerState) -> None:
        job = worker.connected.job
        for chunk in (chunk for batch in worker.batches.values() for chunk in batch.chunks):
            for record in inputs_of(chunk).values():
                record.note_users(chunk)
        for record in list(self.held_by(worker)):
            self._remove_holder(record, worker)
            record.lost_with = f"was lost with job {job.label} on {worker.node}"
            if not record.holders:
                self._being_saved.pop(record, None)
            self.advance(record)

    def _add_holder(self, record: ValueRecord, worker: WorkerState) -> None:
        if worker not in record.holders:
            record.holders += (worker,)
            record.told.add(worker.address)
            self._held[worker].add(record)

    def _remove_holder(self, record: ValueRecord, worker: WorkerState) -> None:
        record.holders = tuple(holder for holder in record.holders if holder is not worker)
        if record.asked_of is worker:
            record.asked_of = None
        if not record.holders:  # the fault was perhaps with that worker, and not with the network
            record.is_relayed = False
        self._held[worker].discard(record)
        if not self._held[worker]:
            del self._held[worker]

    # Closing

    def fetch_for_users(self) -> list[ValueRecord]:
        """Ask for the values that futures and maps still stand for. Returns those that have yet to come."""
        awaited = [result.record for result in self._results if not result.record.arrival.done()]
        for record in awaited:
            self.fetch(record)
        return [record for record in awaited if not record.arrival.done()]

    def stop_recomputing(self) -> None:
        self._is_closing = True

    def close(self) -> None:
        self._is_closing = self._is_closed = True
        for result in list(self._results):
            if not result.record.arrival.done():
                result.record.error = _closed(result.record)
                result.record.arrival.set_result(None)


def _one_call(chunk: TaskChunk, offset: int) -> TaskChunk:
    """It claims no large result, so that those are kept no longer than they are needed."""
    call = copy.copy(chunk)
    call.rows, call.first = [chunk.rows[offset]], chunk.first + offset
    call.blobs = tuple(blob for blob in chunk.blobs if not (type(blob) is ResultBlob and blob.claim))
    return call


def _closed(record: ValueRecord) -> TeamsterError:
    what = record.lost_with if record.lost_with and not record.holders else "was still on its worker"
    return TeamsterError(
        f"the large result of {record.label} {what} when the cluster was closed. "
        "Call result() earlier, or end the cluster with shutdown() or its `with` block, which wait for such results"
    )
