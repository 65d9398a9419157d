"""A slot's part in a result's provenance: where the call ran, what it used, and its commands."""

import inspect
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from teamster.pipeline.remote.calls import ProvenanceSpec
from teamster.store.provenance import Call, Placement, call_of, with_call
from teamster.store.records import Result, encode, shared_id, storable
from teamster.values import opens
from teamster.values.packages import ImportedPackages
from teamster.values.redaction import Redactor, secrets_in
from teamster.worker.commands import command_log
from teamster.worker.context import batch_identity, context

SHORTEST_MEASURED = 0.05
"""Measuring a shorter call would cost more time and bytes than the figures are worth."""
_CPU_CLOCK_STEP = 0.005
_LONGEST_COMMAND = 20_000
_MAX_COMMAND_BYTES = 200_000
_MAX_REMEMBERED = 1000


class Meter:
    """Measures one call, from its own creation. It runs in the slot's main thread."""

    def __init__(self, spec: ProvenanceSpec) -> None:
        self._spec = spec
        command_log.take()  # forget those of earlier calls
        self._began = time.perf_counter()
        self._cpu = _recent_cpu_seconds(int(self._began / _CPU_CLOCK_STEP))
        self._call = Call(spec.elements)

    def finish(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        commands, left_out, secrets = command_log.take()
        if not commands and time.perf_counter() - self._began < SHORTEST_MEASURED:
            return
        cpu_seconds = round(_cpu_seconds() - self._cpu, 3)
        peak_memory = max([_own_peak_memory(), *(command.peak_memory for command in commands)])
        kept: list[tuple[str, int]] = []
        if commands:
            secrets |= secrets_in(os.environ) | _secret_arguments(function, args, kwargs)
            redactor = Redactor(secrets.union(self._spec.secrets))
            room = _MAX_COMMAND_BYTES
            for command in commands:
                line = storable(redactor.text(command.line), _LONGEST_COMMAND)
                room -= len(line)
                if room >= 0:
                    kept.append((line, command.status))
        more = left_out + len(commands) - len(kept)
        self._call = Call(self._spec.elements, cpu_seconds, peak_memory or None, tuple(kept), more)

    def record(self) -> tuple[bytes, tuple[bytes, ...]]:
        """A result's `provenance` and `shared`."""
        identity, shared = placements.current(self._spec)
        return identity + encode(self._call), shared


def _secret_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[str]:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return secrets_in(args) | secrets_in(kwargs)
    bound.apply_defaults()
    return secrets_in(bound.arguments)


@lru_cache(maxsize=1)
def _recent_cpu_seconds(_step: int) -> float:
    """Reading the clocks takes system calls, so calls that start in the same moment share one reading."""
    return _cpu_seconds()


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _own_peak_memory() -> int:
    """The supervisor resets this figure before each batch."""
    with suppress(OSError), opens.unobserved(), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"VmHWM:\s*(\d+)", status.read()):
            return int(found[1]) * 1024
    return 0


class Placements:
    """Owns the shared records that this slot has made. Only its main thread uses it."""

    def __init__(self) -> None:
        self._imported = ImportedPackages()
        self._packages = encode({})
        self._known: dict[tuple[object, ...], tuple[bytes, tuple[bytes, ...]]] = {}
        self._last_call: tuple[object, ...] | None = None
        self._last: tuple[bytes, tuple[bytes, ...]] = b"", ()
        self.last_written: tuple[str, str, tuple[bytes, ...]] | None = None
        """The run, the slot's name and the records of the last result that went into a segment."""

    def current(self, spec: ProvenanceSpec) -> tuple[bytes, tuple[bytes, ...]]:
        """The id of the running call's placement, and the records that the store needs for it."""
        if self._imported.update():
            self._packages = msgpack.encode(self._imported.by_folder, order="sorted")
            self._known.clear()
            self._last_call = None
        # Asking for the context would take a tenth of a trivial call's time.
        batch = batch_identity()
        this_call = batch, spec.run, spec.target, spec.asked
        if batch is None or this_call != self._last_call:
            self._last_call, self._last = this_call, self._look_up(spec)
        return self._last

    def _look_up(self, spec: ProvenanceSpec) -> tuple[bytes, tuple[bytes, ...]]:
        here = context()
        key = (spec.run, spec.target, spec.asked, here.pool, here.attempt, here.cores, here.memory, *here.gpus)
        key += (here.job_id, *here.hosts)
        if key not in self._known:
            if len(self._known) > _MAX_REMEMBERED:
                self._known.clear()
            placement = Placement(
                run=spec.run,
                target=spec.target,
                packages=shared_id(self._packages),
                asked=msgpack.decode(spec.asked),
                python=sys.version.split()[0],
                pool=here.pool,
                job=here.job_id,
                hosts=here.hosts,
                attempt=here.attempt,
                cores=here.cores,
                memory=here.memory,
                gpus=here.gpus,
            )
            record = encode(placement)
            self._known[key] = shared_id(record), (record, self._packages)
        return self._known[key]


placements = Placements()


def with_all_ranks(joined: Result, by_rank: list[Result]) -> Result:
    """Give a gang's result the commands of all ranks, their total CPU time and the largest one's memory."""
    if not joined.provenance:
        return joined
    calls = [call_of(result) for result in by_rank]
    call = replace(
        calls[0],
        cpu_seconds=sum(call.cpu_seconds or 0 for call in calls) or None,
        peak_memory=max(call.peak_memory or 0 for call in calls) or None,
        commands=calls[0].commands + _of_other_ranks(calls),
        more_commands=sum(call.more_commands for call in calls),
    )
    return with_call(joined, call)


def _of_other_ranks(calls: list[Call]) -> tuple[tuple[str, int], ...]:
    """Ranks often run the same commands, and those are kept once."""
    others = dict.fromkeys(command for call in calls[1:] for command in call.commands)
    return tuple([command for command in others if command not in calls[0].commands])
