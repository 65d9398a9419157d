"""A slot: the child process that runs calls, one at a time, in its main thread."""

import faulthandler
import fcntl
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn

import msgspec
from msgspec.msgpack import Ext

from teamster.model.errors import TeamsterError
from teamster.protocol.messages import Batch, Began, Finished, Numbers, Span, Wrote, encode
from teamster.protocol.snapshot import Snapshot
from teamster.protocol.task_folders import output_folder, remove_folder, task_directory
from teamster.software.activation import active
from teamster.values import buffers, last_collection, opens, wire
from teamster.worker.child_peaks import ChildPeaks
from teamster.worker.context import Context, RankContext, acting_as
from teamster.worker.guess_guard import guess_guard
from teamster.worker.history import history
from teamster.worker.initializers import run_initializer
from teamster.worker.isolation import Isolation, end_forked_child, notify_of_changes
from teamster.worker.process_pools import support_script_functions
from teamster.worker.process_state import flush_streams
from teamster.worker.result_buffer import (
    ALWAYS_FITS,
    INTERRUPTED,
    OUTPUT_START,
    PROGRESS,
    SIZE,
    STOP,
    USED_SCRATCH,
    ResultBuffer,
)
from teamster.worker.snapshot_import import SnapshotFinder
from teamster.worker.value_channel import ValueChannel

_SPANS = msgspec.msgpack.Decoder(list[Span])
_encode = msgspec.msgpack.Encoder().encode
_SMALL_VALUES = 64
_ROOM_FOR_HELD = 100
_HELD_BY_A_BATCH = 2**24
"""A batch ends once its results take so many bytes, so that the calls that need them can follow it."""
# Looking at what a call has left behind costs as much as fifty trivial calls. So a function that has left nothing in
# `_TRUSTED_AFTER` calls is looked at only every `_CLEAN_UP_INTERVAL` seconds, before another function runs,
# and after a call for which Python reports a change.
_TRUSTED_AFTER = 1000
_CLEAN_UP_INTERVAL = 0.002
# Reading the clock is a fifth of a trivial call. So while two readings are less than `_QUICK_CALLS` seconds apart,
# `_UNTIMED_CALLS` calls go without one. That number is used as a bit mask.
_QUICK_CALLS = 50e-6
_UNTIMED_CALLS = 15
_COPIES_BETWEEN_COLLECTIONS = 2**24
"""In bytes. A script's functions and globals refer to each other, so only the garbage collector frees a copy."""

after_preparing: list[Callable[[], None]] = []
"""These are called when a batch's variables, directory and initializers are in place."""


class SlotConfig(msgspec.Struct):
    """What the supervisor tells a slot once, at its start."""

    name: str
    job_id: str
    node: str
    gpus: list[str]
    blob_folder: str
    task_folder: str
    scratch: str
    """A folder for this slot alone, not made yet. Empty if the worker has none, and `scratch_problem` says why."""
    scratch_problem: str
    is_rank: bool
    warning_signals: list[str]
    channel: int
    buffer: int
    lifeline: int


class _BatchCutShort(Exception):
    """Ends a batch before its last call."""

    def __init__(self, large: bytes | None = None, refused_memory: str | None = None) -> None:
        self.large, self.refused_memory = large, refused_memory


class Slot:
    """Owns the functions and shared values that its process has loaded. Runs in that process's main thread."""

    def __init__(self, config: SlotConfig) -> None:
        self.config, self.pid = config, os.getpid()
        self.socket = channel = socket.socket(fileno=config.channel)
        self.channel = channel.makefile("rwb")
        self.values = ValueChannel(channel, self._send, lambda: self._retire(None))
        self.input_keys: dict[str, tuple[str, bool]] = {}
        """For the blobs that stand for the batch's large inputs: each one's key, and whether it is in a file."""
        self.held_bytes = 0
        self.copied_bytes = 0
        """Of the functions that were unpickled for one call each, since the last garbage collection."""
        self.buffer = ResultBuffer(config.buffer)
        self.log = os.dup(1)  # a task may close or redirect its own
        self.finder = SnapshotFinder()
        self.snapshot_key: str | None = None
        self.directory = "."
        self.initialized: dict[str, Any] = {}
        """What the initializers assigned to the script's globals."""
        self.ran_cluster_initializer = self.ran_own_initializer = False
        self.shared: dict[str, Any] = {}
        self.small_values: dict[str, Any] = {}
        """Small values from `put`. The driver does not say when they are unused, so only the latest few are kept."""
        self.batch: Batch
        self.span: Span
        self.span_start = 0
        self.isolation = None if config.is_rank else Isolation()
        """A rank's calls build on each other, so they keep whatever they change."""
        self.group = ""
        """The name of the current function or target."""
        self.clean_calls: Counter[str] = Counter()
        """For each group, how many of its latest calls were found to have left nothing behind."""
        self.clean_up_at = 0.0
        self.hears_of_changes = False
        self.stdout = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        self.child_peaks = ChildPeaks()
        self.is_new = True
        self.must_retire = False

    def serve(self) -> None:
        wire.blob_reader = self._value
        history.can_be_replaced = self._can_be_replaced
        decode = msgspec.msgpack.Decoder(Batch).decode
        os.register_at_fork(after_in_child=self._clean_up_after_this_call)
        if self.isolation:
            self.isolation.keep_effects_of_imports()
        with acting_as(
            self._describe,
            self.config.name,
            self._make_scratch,
            lambda: (self.batch.id, self.span.attempt),
            self.buffer.note_new_directory,
        ):
            while header := self.channel.read(8):
                self.batch = decode(self.channel.read(int.from_bytes(header, "big")))
                self._run_batch()
                self.is_new = False

    def _run_batch(self) -> None:
        for key in [key for key in self.shared if not os.path.exists(os.path.join(self.config.blob_folder, key))]:
            del self.shared[key]
        self.span_start = 0
        self.input_keys = {each.name: (each.key, each.is_from_driver) for each in self.batch.inputs}
        self.held_bytes = 0
        self.began: tuple[float, float] | None = None
        ending = _BatchCutShort()
        try:
            for span in _SPANS.decode(self.batch.spans):
                self.span = span
                self._run_span()
        except _BatchCutShort as cut:
            ending = cut
        wall, cpu = self.began or _clocks()
        wall_now, cpu_now = _clocks()
        self._clean_up()
        is_large = ending.large is not None
        guess_guard.stop()
        finished = Finished(wall_now - wall, cpu_now - cpu, is_large, ending.refused_memory, self.must_retire)
        finished.child_peak = self.child_peaks.of_batch(self.group, finished.seconds)
        self._send(encode(finished))
        if ending.large is not None:
            self._send(ending.large)

    def _run_span(self) -> None:
        cells = self.buffer.cells
        if self.span.info.group != self.group:
            if self.span_start and self.clean_calls[self.group] > _TRUSTED_AFTER:  # else its last call was looked at
                self._clean_up()
            self.group, self.clean_up_at = self.span.info.group, 0.0
        if cells[STOP] and self.span_start:
            raise _BatchCutShort
        output_start = cells[OUTPUT_START]
        try:
            function = self._function()
            if self.began is None:
                self.began = _clocks()
                if self.batch.timeout:
                    self._send(encode(Began()))
            self._call_each(guess_guard.guarded(function, self.batch, self.buffer), self.span.rows)
        finally:
            flush_streams()
            if (output_end := os.lseek(self.log, 0, os.SEEK_CUR)) > output_start:
                self._send(encode(Wrote(self.span_start, output_start, output_end)))
                cells[OUTPUT_START] = output_end
        self.span_start += len(self.span.rows)

    def _call_each(self, function: Callable[..., Any], rows: Iterable[Any]) -> None:
        """The inner loop. It can run a million times a second, so keep it free of system calls."""
        cells, ends, memory, now = self.buffer.cells, self.buffer.ends, self.buffer.memory, time.perf_counter
        done, end = self.buffer.progress()
        stdout, atoms, room = self.stdout, wire.ATOMS, buffers.LARGE
        untimed, moment, are_numbers = 0, 0.0, type(rows) is Numbers
        for row in rows:
            if cells[STOP] and done:
                raise _BatchCutShort
            try:
                if are_numbers:
                    value = function(row)
                elif (kind := type(row)) is list:
                    value = function(*row)
                elif kind is Ext:
                    args, kwargs = self._arguments(row)
                    value = function(*args, **kwargs)
                    del args, kwargs
                else:
                    value = function(row)
                try:
                    outcome = _encode(value) if type(value) in atoms else None
                except wire.UNENCODABLE:
                    outcome = None
                if outcome is None or ((size := len(outcome)) > ALWAYS_FITS and (size > room or size > SIZE - end)):
                    outcome = None
                    outcome = self._pickled_outcome(value, done, end)
                    size = len(outcome)
                del value
            except _BatchCutShort:
                raise
            except BaseException as error:
                outcome = _buffer_entry(wire.FAILED, self._failure(error), end)
                size = len(outcome)
            if not (done & untimed and self.clean_up_at) or stdout.closed:
                earlier, moment = moment, now()
                untimed = _UNTIMED_CALLS if moment - earlier < _QUICK_CALLS else 0
                if moment >= self.clean_up_at or stdout.closed:
                    self._clean_up()
            start, end = end, end + size
            memory[start:end] = outcome
            done += 1
            ends[done] = end
            cells[PROGRESS] = done

    def _pickled_outcome(self, value: object, position: int, end: int) -> bytes:
        large = buffers.LargeBuffers() if self.span.info.holds_result and not self.batch.rank else None
        pickled = _pickle_result(value, large)
        if large is None or not (large or len(pickled) >= buffers.LARGE):
            return _buffer_entry(wire.PICKLED, pickled, end)
        parts = large.parts_with(pickled)
        held = self.values.leave(parts, position) if SIZE - end > _ROOM_FOR_HELD else None
        if held is None:
            return _buffer_entry(wire.PICKLED, b"".join(parts), end)
        self.held_bytes += held.size
        if self.held_bytes >= _HELD_BY_A_BATCH:
            self.buffer.cells[STOP] = 1
        return encode(Ext(wire.HELD, encode(held)))

    def _clean_up(self) -> None:
        """Undo what the calls since the last time have done to this process. Retire the slot if that is impossible."""
        if os.getpid() != self.pid:
            end_forked_child(None)
        self.clean_calls[self.group] += 1
        if _working_directory() != self.directory:
            self.clean_calls[self.group] = 0
            with suppress(OSError):  # the next batch will say so
                os.chdir(self.directory)
        if self.isolation and not self.must_retire and (damage := self._undo_changes(self.isolation)):
            self._retire(f"a call of `{self.group}` {damage}")
        if self.buffer.cells[USED_SCRATCH]:
            self.buffer.cells[USED_SCRATCH] = 0
            remove_folder(self.config.scratch)
        is_trusted = self.clean_calls[self.group] > _TRUSTED_AFTER
        if is_trusted and not self.hears_of_changes:
            self.hears_of_changes = True
            notify_of_changes(self._clean_up_after_this_call)
        self.clean_up_at = time.perf_counter() + _CLEAN_UP_INTERVAL if is_trusted else 0.0

    def _undo_changes(self, isolation: Isolation) -> str | None:
        try:
            if isolation.settings_changed():
                self.clean_calls[self.group] = 0
                if damage := isolation.restore_settings():
                    return damage
            return isolation.left_running()
        except Exception as error:
            return f"left its process in a state that cannot be examined ({error!r})"

    def _clean_up_after_this_call(self) -> None:
        self.clean_up_at = 0.0

    def _retire(self, reason: str | None) -> None:
        self.must_retire = True
        self.buffer.cells[STOP] = 1
        if reason:
            os.write(self.log, f"teamster: {reason}, so this slot is replaced\n".encode(errors="replace"))

    def _can_be_replaced(self) -> bool:
        is_first_call = self.is_new and self.buffer.progress()[0] == 0
        return not self.batch.rank and not is_first_call

    def _keeping_changes(self) -> AbstractContextManager[None]:
        return self.isolation.keeping_changes() if self.isolation else nullcontext()

    def _failure(self, error: BaseException) -> bytes:
        if os.getpid() != self.pid:
            end_forked_child(error)
        self._clean_up_after_this_call()
        if self.buffer.cells[INTERRUPTED]:
            if not isinstance(error, SystemExit):  # exiting is what a task should do once it has saved
                traceback.print_exception(error)
            elif isinstance(error.code, str):
                print(error.code, file=sys.stderr)
            flush_streams()
            os._exit(1)
        if not self.batch.rank:  # other ranks may still be writing there, so the driver removes a gang's
            remove_folder(output_folder(self._task_directory(), self.batch.attempt_id))
        if guess_guard.take_kill() and self.buffer.has_new_directory():
            remove_folder(self._task_directory())
        if isinstance(error, wire.NeedsNewSlot) and self._can_be_replaced():
            self._retire(None)
            raise _BatchCutShort
        if isinstance(error, MemoryError) and _address_space_is_limited():
            raise _BatchCutShort(refused_memory="".join(traceback.format_exception(error, limit=-3)))
        if isinstance(error, ModuleNotFoundError):
            error.add_note(f"The task ran {sys.executable} on {self.config.node}, with sys.path = {sys.path}")
        if self.span.stops:
            self.buffer.cells[STOP] = 1
        return wire.pickle_failure(error)

    def _function(self) -> Callable[..., Any]:
        """The span's function or, if it cannot be loaded, one that fails every call with the reason."""
        try:
            if self.snapshot_key != self.batch.snapshot:
                with self._keeping_changes():
                    self._prepare()
            elif self.span_start == 0:
                self._prepare()
            function: Callable[..., Any] = self._load_function()
        except BaseException as error:
            reason, frames = error, error.__traceback__

            def function(*args: object, **kwargs: object) -> None:
                raise reason.with_traceback(frames)

        if os.getpid() != self.pid:  # the initializer or an import has forked
            end_forked_child(None)
        return function

    def _load_function(self) -> Any:
        if self.span.reusable:
            return self._load(self.span.function, True)
        if self.copied_bytes >= _COPIES_BETWEEN_COLLECTIONS:
            self.copied_bytes = 0
            gc.collect()
        data = self._blob(self.span.function)
        self.copied_bytes += len(data)
        return self._unpickle(data)

    def _prepare(self) -> None:
        active.use(self.batch.software, bool(self.batch.share.gpus), [self.config.scratch])
        if self.snapshot_key != self.batch.snapshot:
            snapshot = msgspec.msgpack.decode(self._blob(self.batch.snapshot), type=Snapshot)
            active.restore_variables()  # the software's come on top of the driver's
            self.finder.use(snapshot)
            self.directory = snapshot.directory
            self._enter_directory()
            active.set_variables()
            self._initialize(snapshot.initializer)
            self.snapshot_key = self.batch.snapshot
        self._enter_directory()
        for listener in after_preparing:
            listener()

    def _initialize(self, of_cluster: bytes | None) -> None:
        """One that fails is tried again for the next batch."""
        if of_cluster and not self.ran_cluster_initializer:
            self.initialized = run_initializer(lambda: pickle.loads(of_cluster), {}, "the cluster's")
            self.ran_cluster_initializer = True
        if (key := self.batch.share.initializer) and not self.ran_own_initializer:
            history.has_initializer = True
            self.initialized = run_initializer(lambda: pickle.loads(self._blob(key)), self.initialized, "the task's")
            self.ran_own_initializer = True

    def _enter_directory(self) -> None:
        try:
            os.chdir(self.directory)
        except OSError as error:
            raise TeamsterError(
                f"the task was submitted in {self.directory}, which cannot be entered on {self.config.node} "
                f"({error.strerror}); submit it from a folder that the jobs can see"
            ) from None

    def _arguments(self, row: Ext) -> Any:
        if row.code == wire.IN_BLOB:
            return self._load(bytes(row.data).decode(), False)
        return self._unpickle(memoryview(row.data))

    def _value(self, key: str, shared: bool) -> Any:
        if not shared or key not in self.batch.inline:
            return self._load(key, shared)
        if key not in self.small_values:
            if len(self.small_values) >= _SMALL_VALUES:
                del self.small_values[next(iter(self.small_values))]
            self.small_values[key] = self._load(key, False)
        return self.small_values[key]

    def _load(self, key: str, shared: bool) -> Any:
        if not shared:
            return self._unpickle(self._blob(key))
        if key not in self.shared:
            with self._keeping_changes():  # later calls get the same object, and need what unpickling it set up
                self.shared[key] = self._unpickle(self._blob(key))
        return self.shared[key]

    def _unpickle(self, data: buffers.Bytes) -> Any:
        value = buffers.loads(data)
        while wire.script_namespaces:
            wire.script_namespaces.pop().update(self.initialized)
        return value

    def _blob(self, key: str) -> buffers.Bytes:
        """A large one is mapped, and copied only where a task writes to it."""
        if key in self.input_keys:
            key, is_in_file = self.input_keys[key]
            if not is_in_file:
                return self.values.read(key) or self._hand_back()
        if key in self.batch.inline:
            return self.batch.inline[key]
        with opens.unobserved(), open(os.path.join(self.config.blob_folder, key), "rb") as file:
            is_large = os.fstat(file.fileno()).st_size >= buffers.LARGE
            return buffers.map_privately(file.fileno()) if is_large else file.read()

    def _hand_back(self) -> NoReturn:
        """The worker has lost an input. The driver has it computed again, and the call then runs."""
        raise _BatchCutShort

    def _index(self) -> int:
        """The running call's position in its `map`."""
        return self.span.first + self.buffer.progress()[0] - self.span_start

    def _task_directory(self) -> str:
        return task_directory(self.span.info.directory, self.config.task_folder, self.span.serial, self._index())

    def _make_scratch(self) -> str:
        if not self.config.scratch:
            raise TeamsterError(
                f"there is no scratch folder on {self.config.node}: {self.config.scratch_problem}. "
                "Set `scratch` in [site] to a folder that jobs can write"
            )
        self.buffer.cells[USED_SCRATCH] = 1
        self._clean_up_after_this_call()
        folder = os.path.join(self.config.scratch, f"{self.batch.attempt_id}.{self.buffer.progress()[0]}")
        os.makedirs(folder, exist_ok=True)
        return folder

    def _describe(self) -> Context:
        batch, span, rank = self.batch, self.span, self.batch.rank
        index, directory = self._index(), self._task_directory()
        seed = span.info.seed
        if seed is None:  # an odd multiplier gives every call of a map a seed of its own
            seed = (zlib.crc32(span.serial.to_bytes(8, "big")) + index * 2654435761) % 2**32
        fields: dict[str, Any] = {
            "pool": batch.pool,
            "job_id": self.config.job_id,
            "cores": batch.share.cores,
            "memory": batch.share.memory,
            "gpus": list(self.config.gpus),
            "attempt": span.attempt,
            "_directory": directory,
            "_output": output_folder(directory, batch.attempt_id),
        }
        if rank is None:
            return Context(**fields, _seed=seed, hosts=[self.config.node])
        return RankContext(
            **fields,
            _seed=(seed + rank.rank) % 2**32,
            rank=rank.rank,
            size=rank.size,
            local_rank=rank.local_rank,
            hosts=list(rank.hosts),
            launcher=rank.launcher,
            local_size=rank.local_size,
            gpus_by_rank=rank.devices,
        )

    def _send(self, frame: bytes) -> None:
        if os.getpid() != self.pid:
            end_forked_child(None)
        self.channel.write(len(frame).to_bytes(8, "big"))
        self.channel.write(frame)
        self.channel.flush()


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return None


def _buffer_entry(code: int, data: bytes, end: int) -> bytes:
    """An outcome for the buffer. One that does not fit ends the batch, and goes by the channel."""
    if len(data) + 8 > SIZE - end:
        raise _BatchCutShort(large=data + bytes([code]))
    return encode(Ext(code, data))


def _pickle_result(value: object, large: buffers.LargeBuffers | None) -> bytes:
    try:
        return wire.pickle_result(value, large)
    except Exception as error:
        error.add_note(f"The task finished, but its result (a {type(value).__name__}) cannot be pickled.")
        raise


def _address_space_is_limited() -> bool:
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


def _clocks() -> tuple[float, float]:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def main() -> None:
    config = msgspec.json.decode(sys.argv.pop(), type=SlotConfig)
    # LSF sends these to every process of a job. The supervisor acts on them, and gives the task SIGTERM. Programs that
    # a task starts inherit this, so they do not fail before that either.
    for name in config.warning_signals:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    for descriptor in (config.channel, config.buffer, config.lifeline):
        os.set_inheritable(descriptor, False)
    # When the supervisor dies this pipe closes, and the kernel ends the whole process group with SIGIO.
    fcntl.fcntl(config.lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(config.lifeline, fcntl.F_SETFL, os.O_ASYNC)
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    support_script_functions()
    last_collection.skip_if_needless()
    slot = Slot(config)
    slot.serve()
    slot.channel.close()
    slot.socket.close()
