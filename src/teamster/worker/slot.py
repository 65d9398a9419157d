"""A slot: the child process that runs calls, one at a time, in its main thread."""

import faulthandler
import fcntl
import os
import pickle
import resource
import socket
import sys
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from teamster.model.errors import TeamsterError
from teamster.protocol.messages import Batch, Began, Finished, Snapshot, Span, Wrote, encode
from teamster.values import wire
from teamster.worker.context import Context, RankContext, acting_as
from teamster.worker.result_buffer import INTERRUPTED, OUTPUT_START, PROGRESS, SIZE, STOP, ResultBuffer
from teamster.worker.snapshot_import import SnapshotFinder

_SPANS = msgspec.msgpack.Decoder(list[Span])
_SMALL_VALUES = 64


class SlotConfig(msgspec.Struct):
    """What the supervisor tells a slot once, at its start."""

    name: str
    job_id: str
    node: str
    gpus: list[str]
    blob_folder: str
    task_folder: str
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
        self.channel = socket.socket(fileno=config.channel).makefile("rwb")
        self.buffer = ResultBuffer(config.buffer)
        self.log = os.dup(1)  # a task may close or redirect its own
        self.finder = SnapshotFinder()
        self.snapshot_key: str | None = None
        self.directory = "."
        self.initialized: dict[str, Any] | None = None
        """What the initializer assigned to the script's globals, once it has run."""
        self.shared: dict[str, Any] = {}
        self.small_values: dict[str, Any] = {}
        """Small values from `put`. The driver does not say when they are unused, so only the latest few are kept."""
        self.batch: Batch
        self.span: Span
        self.span_start = 0

    def serve(self) -> None:
        wire.blob_reader = self._value
        decode = msgspec.msgpack.Decoder(Batch).decode
        with acting_as(self._describe, self.config.name):
            while header := self.channel.read(8):
                self.batch = decode(self.channel.read(int.from_bytes(header, "big")))
                self._run_batch()

    def _run_batch(self) -> None:
        for key in [key for key in self.shared if not os.path.exists(os.path.join(self.config.blob_folder, key))]:
            del self.shared[key]
        self.span_start = 0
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
        self._send(encode(Finished(wall_now - wall, cpu_now - cpu, ending.large is not None, ending.refused_memory)))
        if ending.large is not None:
            self._send(ending.large)

    def _run_span(self) -> None:
        cells = self.buffer.cells
        if cells[STOP] and self.span_start:
            raise _BatchCutShort
        output_start = cells[OUTPUT_START]
        try:
            function = self._function()
            if self.began is None:
                self.began = _clocks()
                if self.batch.timeout:
                    self._send(encode(Began()))
            rows = self.span.rows
            self._call_each(function, rows[:1])
            # A check after every call would double its cost, so the first call decides if the function changes folder.
            if _working_directory() != self.directory:
                for row in rows[1:]:
                    self._restore_directory()
                    self._call_each(function, [row])
                self._restore_directory()
            elif len(rows) > 1:
                self._call_each(function, rows[1:])
        finally:
            _flush()
            if (output_end := os.lseek(self.log, 0, os.SEEK_CUR)) > output_start:
                self._send(encode(Wrote(self.span_start, output_start, output_end)))
                cells[OUTPUT_START] = output_end
        self.span_start += len(self.span.rows)

    def _call_each(self, function: Callable[..., Any], rows: list[Any]) -> None:
        """The inner loop. It can run a million times a second, so keep it free of system calls."""
        cells, memory, atoms = self.buffer.cells, self.buffer.memory, wire.ATOMS
        done, end = self.buffer.progress()
        for row in rows:
            if cells[STOP] and done:
                raise _BatchCutShort
            try:
                kind = type(row)
                if kind is list:
                    value = function(*row)
                elif kind is Ext:
                    args, kwargs = self._arguments(row)
                    value = function(*args, **kwargs)
                    del args, kwargs
                else:
                    value = function(row)
                try:
                    outcome = encode(value) if type(value) in atoms else None
                except wire.UNENCODABLE:
                    outcome = None
                if outcome is None or len(outcome) > SIZE - end:
                    outcome = _buffer_entry(wire.PICKLED, _pickle_result(value), end)
                del value
            except _BatchCutShort:
                raise
            except BaseException as error:
                outcome = _buffer_entry(wire.FAILED, self._failure(error), end)
            start, end = end, end + len(outcome)
            memory[start:end] = outcome
            done += 1
            cells[PROGRESS] = done << 32 | end

    def _restore_directory(self) -> None:
        with suppress(OSError):  # the next batch will say so
            os.chdir(self.directory)

    def _failure(self, error: BaseException) -> bytes:
        if os.getpid() != self.pid:  # a child that the task forked must not answer for it
            _end_child(error)
        if self.buffer.cells[INTERRUPTED]:
            traceback.print_exception(error)
            os._exit(1)
        if isinstance(error, MemoryError) and _address_space_is_limited():
            raise _BatchCutShort(refused_memory="".join(traceback.format_exception(error, limit=-3)))
        if isinstance(error, ModuleNotFoundError):
            error.add_note(f"The task ran {sys.executable} on {self.config.node}, with sys.path = {sys.path}")
        if self.span.info.key:  # the pipeline may want to start nothing new
            self.buffer.cells[STOP] = 1
        return wire.pickle_failure(error)

    def _function(self) -> Callable[..., Any]:
        """The span's function or, if it cannot be loaded, one that fails every call with the reason."""
        try:
            if self.span_start == 0 or self.initialized is None:
                self._prepare()
            function: Callable[..., Any] = self._load(self.span.function, self.span.reusable)
        except BaseException as error:
            reason, frames = error, error.__traceback__

            def function(*args: object, **kwargs: object) -> None:
                raise reason.with_traceback(frames)

        return function

    def _prepare(self) -> None:
        if self.snapshot_key != self.batch.snapshot:
            snapshot = msgspec.msgpack.decode(self._blob(self.batch.snapshot), type=Snapshot)
            self.finder.use(snapshot)
            self.directory = snapshot.directory
            self._enter_directory()
            if self.initialized is None:
                self.initialized = _initialize(snapshot.initializer)
            self.snapshot_key = self.batch.snapshot
        self._enter_directory()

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
            self.shared[key] = self._unpickle(self._blob(key))
        return self.shared[key]

    def _unpickle(self, data: bytes | bytearray | memoryview) -> Any:
        value = pickle.loads(data)
        while wire.script_namespaces:
            wire.script_namespaces.pop().update(self.initialized or {})
        return value

    def _blob(self, key: str) -> bytes:
        if key in self.batch.inline:
            return self.batch.inline[key]
        with open(os.path.join(self.config.blob_folder, key), "rb") as file:
            return file.read()

    def _describe(self) -> Context:
        batch, span, rank = self.batch, self.span, self.batch.rank
        index = span.first + self.buffer.progress()[0] - self.span_start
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
            "_directory": span.info.directory or os.path.join(self.config.task_folder, f"{span.serial}.{index}"),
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
            gpus_by_rank=rank.devices,
        )

    def _send(self, frame: bytes) -> None:
        self.channel.write(len(frame).to_bytes(8, "big"))
        self.channel.write(frame)
        self.channel.flush()


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return None


def _end_child(error: BaseException) -> None:
    """Exit from a forked child with the status that the interpreter would give."""
    status = (error.code or 0) if isinstance(error, SystemExit) else None
    try:
        if not isinstance(status, int):
            traceback.print_exception(error)
        _flush()
    finally:
        os._exit(status if isinstance(status, int) else 1)


def _buffer_entry(code: int, data: bytes, end: int) -> bytes:
    """An outcome for the buffer. One that does not fit ends the batch, and goes by the channel."""
    if len(data) + 8 > SIZE - end:
        raise _BatchCutShort(large=data + bytes([code]))
    return encode(Ext(code, data))


def _pickle_result(value: object) -> bytes:
    try:
        return wire.pickle_result(value)
    except Exception as error:
        error.add_note(f"The task finished, but its result (a {type(value).__name__}) cannot be pickled.")
        raise


def _initialize(pickled: bytes | None) -> dict[str, Any]:
    """Run the initializer. A script's functions each bring their own globals, so return what it assigned there."""
    if pickled is None:
        return {}
    try:
        initializer = pickle.loads(pickled)
        if isinstance(initializer, str):
            module, _, name = initializer.partition(":")
            initializer = import_module(module)
            for part in name.split("."):
                initializer = getattr(initializer, part)
        namespaces = [(names, dict(names)) for names in wire.script_namespaces]
        wire.script_namespaces.clear()
        initializer()
    except BaseException as error:
        error.add_note("This was raised by the cluster's initializer.")
        raise
    return {
        name: value
        for names, before in namespaces
        for name, value in names.items()
        if not name.startswith("__") and (before.get(name) is not value or isinstance(value, dict | list | set))
    }


def _address_space_is_limited() -> bool:
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


def _clocks() -> tuple[float, float]:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def main() -> None:
    config = msgspec.json.decode(sys.argv.pop(), type=SlotConfig)
    for descriptor in (config.channel, config.buffer, config.lifeline):
        os.set_inheritable(descriptor, False)
    # When the supervisor dies this pipe closes, and the kernel ends the whole process group with SIGIO.
    fcntl.fcntl(config.lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(config.lifeline, fcntl.F_SETFL, os.O_ASYNC)
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    Slot(config).serve()
