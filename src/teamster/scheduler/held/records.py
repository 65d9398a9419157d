"""What the driver knows of one large result, and of the results that it was computed from."""

import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from teamster.protocol.held_values import Input
from teamster.scheduler.blobs import Blob
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.unopened import Failure
from teamster.values.buffers import Bytes

if TYPE_CHECKING:
    from teamster.scheduler.workers import WorkerState

SLOWEST_RATE = 1e7
"""Bytes a second, by which a transfer to the driver is judged to be overdue."""


class Users(NamedTuple):
    """Consecutive calls that were given a value, and where they may have saved checkpoints."""

    serial: int
    positions: range
    checkpoint: str | None


@dataclass(eq=False)
class ValueRecord:
    """It outlives the value for as long as another may have to be computed from it. The scheduler's thread owns it."""

    key: str
    size: int
    digest: bytes
    label: str
    call: TaskChunk | None
    """What computes it again, without its large inputs. None once the driver has a copy."""
    inputs: dict[str, "ValueRecord"]
    """By the key of the blob that stands for each."""
    weight: int = 0
    """About how many bytes the driver keeps in order to compute it again."""
    derived: "weakref.WeakSet[ValueRecord]" = field(default_factory=weakref.WeakSet)
    is_seen: bool = False
    """Something that cannot be taken back depends on this very value."""
    users: set[Users] = field(default_factory=set)
    """Kept only until it is seen."""
    holders: tuple["WorkerState", ...] = ()
    copy: Bytes | None = None
    """The driver's. Nothing writes to it."""
    told: set[str] = field(default_factory=set)
    """The addresses of all workers that may have it in any form, and must be told to forget it."""
    error: Failure | None = None
    """Why it is gone for good."""
    lost_with: str = ""
    losses: int = 0
    is_wanted_on_driver: bool = False
    is_relayed: bool = False
    """A worker could not get it from another, so it goes through the driver."""
    asked_of: "WorkerState | None" = None
    due: float = 0.0
    """If that worker has fallen silent: by when the value should have come."""
    waiting: list[TaskChunk] = field(default_factory=list)
    arrival: Future[None] = field(default_factory=Future)
    """Done once there is a `copy` or an `error`."""
    claim: "weakref.ref[Claim] | None" = None

    @property
    def is_available(self) -> bool:
        """Whether a task that needs it can start."""
        return self.copy is not None or (self.is_within_reach and not self.is_relayed)

    @property
    def is_within_reach(self) -> bool:
        return self.copy is not None or bool(self.reachable_holders())

    @property
    def is_expected(self) -> bool:
        """Whether the driver can count on it. A worker seems silent while it sends a very large value."""
        is_being_sent = self.asked_of is not None and self.asked_of.reachability.connected
        return self.is_within_reach or (is_being_sent and time.monotonic() < self.due)

    def reachable_holders(self) -> list["WorkerState"]:
        """The latest go first, which spreads the sending of a value that many need."""
        return [holder for holder in reversed(self.holders) if holder.reachability.is_normal]

    def send_to(self, worker: "WorkerState", name: str = "") -> Input:
        """Say where a worker is to get it."""
        self.told.add(worker.address)
        holders = [holder.address for holder in self.reachable_holders()]
        is_from_driver = self.copy is not None and worker not in self.holders and (self.is_relayed or not holders)
        return Input(name, self.key, self.size, holders, is_from_driver)

    def note_users(self, chunk: TaskChunk) -> None:
        if not self.is_seen:
            positions = range(chunk.first, chunk.first + len(chunk.rows))
            self.users.add(Users(chunk.serial, positions, chunk.info.checkpoint))

    def mark_seen(self) -> None:
        unmarked = [self]
        while unmarked:
            record = unmarked.pop()
            if not record.is_seen:
                record.is_seen = True
                record.users.clear()
                unmarked += record.inputs.values()

    def with_derived(self) -> Iterator["ValueRecord"]:
        """This one, and all that were computed from it in any number of steps."""
        found, unvisited = {self}, [self]
        while unvisited:
            record = unvisited.pop()
            yield record
            unvisited += [each for each in record.derived if each not in found]
            found.update(record.derived)


class Claim:
    """Workers keep a value for as long as something holds its claim: a future, or a call that has yet to end."""

    __slots__ = ("__weakref__", "record")

    def __init__(self, record: ValueRecord) -> None:
        self.record = record


class ResultBlob(Blob):
    """Stands in pickles for a future's result. It gets `data` if that is small, and a `claim` if a worker holds it."""

    __slots__ = ("claim",)

    def __init__(self, key: str, claim: Claim | None = None) -> None:
        super().__init__(key, b"")
        self.claim = claim


def inputs_of(chunk: TaskChunk) -> dict[str, ValueRecord]:
    """The large results that these calls need, by the keys of their blobs."""
    return {blob.key: blob.claim.record for blob in chunk.blobs if type(blob) is ResultBlob and blob.claim}
