"""What the driver, a supervisor and a slot say to each other. Both ends always run the same version."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from teamster.model.errors import Cause
from teamster.model.software import Software
from teamster.protocol.held_values import Input, ValueNews, ValueOrder, ValueRequest
from teamster.protocol.task_folders import new_attempt_id

LARGEST_BATCH = 100_000
"""In calls. A slot has room for no more outcomes."""


class CallInfo(Struct, frozen=True, array_like=True, gc=False):
    """What describes a call, apart from its function and arguments."""

    group: str
    """The target, or else the function's name."""
    label: str | None = None
    key: str | None = None
    """Set on calls that store their own result: they outlive a lost driver, and the next one finds them by it."""
    seed: int | None = None
    directory: str | None = None
    depth: int = 0
    """How many calls lead up to this one. Deeper ones go first, which finishes the chains that were started."""
    checkpoint: str | None = None
    """An absolute path. A change there is progress, as one in its directory is."""
    kind: str | None = None
    """Targets of one kind share batches, and are expected to take equally long. None if its target is like no other."""
    stops: bool = False
    """Whether its failure ends the run, so that nothing more is to start."""
    holds_result: bool = False
    """Whether a large result is to stay on the worker."""


class Numbers(Struct, gc=False):
    """Rows that are a `range`."""

    start: int
    stop: int
    step: int

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))

    def __len__(self) -> int:
        return len(range(self.start, self.stop, self.step))


class Span(Struct, array_like=True, gc=False):
    """Consecutive calls of one function. `values.wire` describes the rows."""

    serial: int
    """Numbers the driver's `submit` and `map` calls."""
    first: int
    """The first row's position in its `map`."""
    function: str
    reusable: bool
    """Whether one unpickled copy of the function may serve many calls."""
    rows: list[Any] | Numbers
    info: CallInfo
    attempt: int
    stops: bool = False
    """Whether a failure ends the batch."""


class Share(Struct, array_like=True):
    """The part of a worker that a batch holds."""

    cores: int
    memory: int | None
    gpus: int
    tags: tuple[tuple[str, float], ...] = ()
    devices: tuple[int, ...] = ()
    """Once it is reserved: the positions of its GPUs among the worker's."""
    gpu_fraction: float = 1.0
    """How much of each of those GPUs it holds."""
    initializer: str = ""
    """The blob of its tasks' own initializer. Slots that have run one are kept, and the same GPUs are chosen again."""


class Timeouts(Struct, array_like=True):
    """When a batch reports what it has, and hands back the calls that have not started. Both are seconds."""

    in_all: float
    stalled: float
    """The longest time in which no call finishes."""


class Rank(Struct):
    """A batch's place in a gang. Its slot is kept for that rank alone."""

    gang: int
    rank: int
    size: int
    local_rank: int
    local_size: int
    hosts: list[str]
    master: tuple[str, int]
    resumes: bool
    """Whether it has had a call, so that it must use the process which ran that call."""
    launcher: list[str] = []
    devices: list[list[str]] = []
    """The GPUs of every rank. Only rank 0, which starts MPI programs, gets these two."""


class Batch(Struct, tag=True):
    """Calls to run one after another in one slot."""

    id: int
    calls: int
    spans: bytes
    """An encoded list of `Span`, which the supervisor passes on unread."""
    inline: dict[str, bytes]
    """Small blobs, by key."""
    blobs: list[str]
    """The keys of large ones, which a worker fetches once."""
    snapshot: str
    epoch: int
    """Snapshots of one epoch only add modules to each other, so a slot can go from one to the next."""
    share: Share
    pool: str
    check_in: Timeouts
    timeout: float | None = None
    fresh: bool = False
    echo: bool = False
    rank: Rank | None = None
    software: Software | None = None
    notice: float | None = None
    attempt_id: str = msgspec.field(default_factory=new_attempt_id)
    """Names the output folders of these calls. New for each batch, but the same for all ranks of one call."""
    inputs: list[Input] = []
    """The large results of earlier calls that these need."""
    asked_memory: int | None = None
    """What its tasks state that they need. Without that, the share's memory is only their part of the job's."""
    targets: list[str] = []
    """Those that its calls belong to, if there are several."""
    memory_is_guess: bool = False
    duration_is_guess: bool = False


class Death(Struct):
    """Why a call ended with neither a result nor an exception."""

    cause: Cause | None
    """None if the job itself is ending, which only the batch system can explain."""
    evidence: str
    log: str = ""
    blameless: bool = False
    """The call did not cause its own death, as far as the worker can tell."""


class Report(Struct, tag=True):
    """A batch's progress: outcomes since the last report, and how many of its calls this worker keeps."""

    batch: int
    count: int
    outcomes: bytes
    kept: int
    """Calls from this position on have not started, and never will here."""
    final: bool
    log: str = ""
    outputs: list[tuple[int, int, int | None]] = []
    """A call's position, and the start and end of its output in `log`."""
    death: Death | None = None
    """The death of the call after the last outcome."""
    crowded: bool = False
    """The batch ended early because its results were large."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    time: float = 0.0
    holds_results: bool = False
    """Some of the batch's results stay on the worker."""


class Orphan(Struct):
    """A call that a lost driver left running."""

    batch: int
    info: CallInfo
    share: Share


class Grant(Struct):
    """The size of a job that was given more than it asked for, as far as its pool lets it use that."""

    cores: int
    memory: int | None
    gpus: int


class Hello(Struct, tag=True):
    """A worker's first message to a driver."""

    job: str
    job_id: str
    node: str
    time_left: float | None
    memory: int | None
    """The worker's limit, also where the site's default set it."""
    knows_gpus: bool
    orphans: list[Orphan]
    name: str = ""
    grant: Grant | None = None
    limits_address_space: bool = False
    """Whether the memory that its job asked for is enforced as a limit on address space."""


class JobEnding(Struct, tag=True):
    """The job is about to end, and takes no more calls."""


class Echo(Struct, tag=True):
    """Lines that a batch has written."""

    batch: int
    text: str
    is_unfinished: bool = False
    """It is one line that will be drawn over, as a progress bar is."""


class Abort(Struct, tag=True):
    """Hand back a batch's unstarted calls, and kill the one at `position` if it runs. With -1, none is killed."""

    batch: int
    position: int


class Forget(Struct, tag=True):
    """Delete these blobs or large results, which no call needs any more."""

    blobs: list[str]


class JobTimeLeft(Struct, tag=True):
    """How long the job has until its walltime, according to the batch system."""

    seconds: float


class ReserveRanks(Struct, tag=True):
    """A gang has ranks on this worker, which is to answer."""

    gang: int
    devices: list[tuple[int, ...]]
    """For each of those ranks, as in `Share`."""


class RanksReserved(Struct, tag=True):
    """The answer to `ReserveRanks`."""

    gang: int
    port: int
    """One that is free on this node."""
    devices: list[list[str]]


class ReleaseRanks(Struct, tag=True):
    """End the slots of a gang's ranks."""

    gang: int


class ReleaseGpus(Struct, tag=True):
    """End the idle slots that have GPUs, since a plain Dask task is about to use them."""


class Leave(Struct, tag=True):
    """End the worker."""


class Began(Struct, tag=True):
    """The slot has its function, and starts the first call."""


class Wrote(Struct, tag=True):
    """Where in the slot's log the output of the span at `position` starts and ends."""

    position: int
    start: int
    end: int


class Finished(Struct, tag=True):
    """The slot's last message about a batch. A result too large for the shared buffer follows as its own frame."""

    seconds: float
    cpu_seconds: float
    large: bool = False
    refused_memory: str | None = None
    """The traceback of a `MemoryError` under an address-space limit."""
    retire: bool = False
    """The slot must run no further call."""
    child_peak: int = 0
    """The bytes of the largest program that the calls ran, if that is known."""


ToDriver = Hello | Report | JobEnding | Echo | RanksReserved | ValueNews
ToWorker = Abort | Forget | JobTimeLeft | ReserveRanks | ReleaseRanks | ReleaseGpus | Leave | ValueOrder
FromSlot = Began | Wrote | Finished | ValueRequest

OPERATION = "teamster"
"""The name of these messages on Dask's stream between the scheduler and a worker."""

encode = msgspec.msgpack.encode


def warning_time(walltime: float) -> float:
    """How long before its job's end a task without `notice` gets SIGTERM."""
    return min(120.0, walltime / 10)
