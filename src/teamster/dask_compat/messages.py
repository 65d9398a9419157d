"""Teamster's own messages, on the connections between Dask's scheduler and its workers."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Client, Scheduler, Worker
from distributed.protocol import deserialize, to_serialize  # type: ignore[attr-defined]

from teamster.dask_compat.needs import GPU
from teamster.dask_compat.value_store import track_held_values
from teamster.protocol.messages import OPERATION

_FETCH = "teamster_blob"
_TO_TASK = "teamster-task"


def serve_workers(
    scheduler: Scheduler, on_message: Callable[[str, bytes, bytes | None], None], blob: Callable[[str], Any]
) -> None:
    """Pass each message to `on_message` with its worker's address, and answer `fetch_blob` from `blob`."""

    def receive(worker: str, data: bytes, large: Any = None) -> None:
        on_message(worker, data, None if large is None else deserialize(large.header, large.frames))

    scheduler.stream_handlers[OPERATION] = receive
    track_held_values(scheduler)
    scheduler.handlers[_FETCH] = lambda key: to_serialize(blob(key))


def send_to_worker(scheduler: Scheduler, address: str, data: bytes) -> None:
    """A message to a worker that has gone is dropped."""
    if address in scheduler.workers:
        scheduler.worker_send(address, {"op": OPERATION, "data": data})


def send_to_task(scheduler: Scheduler, address: str, task: str, batch: tuple[bytes, bytes] | None) -> None:
    """Give an open task another batch, or end it. Like the task itself, this is lost with the connection."""
    if address in scheduler.workers:
        scheduler.worker_send(address, {"op": _TO_TASK, "task": task, "batch": batch})


def connection_failed(stimulus_id: str) -> bool:
    """Whether Dask removes a worker because it has lost touch with it, and not because it was asked to."""
    return any(word in stimulus_id for word in ("handle-worker-cleanup", "comm-fail", "worker-ttl"))


def listen_to_scheduler(worker: Worker, on_message: Callable[[bytes], None]) -> None:
    worker.stream_handlers[OPERATION] = lambda data: on_message(data)


def listen_for_tasks(worker: Worker, receive: Callable[[str, tuple[bytes, bytes] | None], None]) -> None:
    worker.stream_handlers[_TO_TASK] = lambda task, batch: receive(task, batch)


def send_to_scheduler(worker: Worker, data: bytes, large: bytes | memoryview | None = None) -> None:
    """`large` travels in a frame of its own, so it is not copied."""
    attached = {} if large is None else {"large": to_serialize(large)}
    worker.batched_send({"op": OPERATION, "data": data, **attached})


async def fetch_blob(worker: Worker, key: str) -> bytes:
    blob: bytes = await getattr(worker.scheduler, _FETCH)(key=key)
    return blob


# Tasks run without the rest, so it is left out where Dask has changed.


def send_without_delay(sender: Scheduler | Worker | Client, to_worker: str = "") -> None:
    """Dask gathers messages for some milliseconds and keeps copies. Ours are waited for, and may be large."""
    with suppress(AttributeError, KeyError):
        stream: Any
        if isinstance(sender, Scheduler):
            stream = sender.stream_comms[to_worker]
        elif isinstance(sender, Worker):
            stream = sender.batched_stream
        else:
            stream = sender.scheduler_comm
        stream.interval = 0
        stream.recent_message_log = deque(maxlen=0)


def memory_limit_of(worker: Worker) -> int | None:
    """In bytes, as Dask has worked it out."""
    return getattr(getattr(worker, "memory_manager", None), "memory_limit", None)


def name_in_process_addresses_locally() -> None:
    """To name an in-process address, Dask would ask for the route to a public one."""
    with suppress(ImportError, AttributeError):
        from distributed.comm.inproc import global_manager

        global_manager._ip = global_manager._ip or "127.0.0.1"


def plain_task_has_a_gpu(worker: Worker) -> bool:
    """Also true for one that was cancelled, since Dask cannot stop its thread."""
    state = getattr(worker, "state", None)
    free, total = getattr(state, "available_resources", {}), getattr(state, "total_resources", {})
    return bool(free.get(GPU, 0) < total.get(GPU, 0) - 1e-9)
