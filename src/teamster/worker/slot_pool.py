"""A worker's slots: starting them for batches, and ending them."""

import asyncio
import itertools
import os
import signal
import tempfile
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from teamster.journal.folder import RunFolder
from teamster.model.gpus import VisibleGpus
from teamster.model.software import Software
from teamster.protocol.messages import Batch, Death, Echo, Orphan, Rank, Span
from teamster.values.variables import KEPT
from teamster.worker import environment
from teamster.worker.echo import EchoedLog
from teamster.worker.execution import Execution, Reporter, SlotFate
from teamster.worker.held_values import HeldValues, SlotExchange
from teamster.worker.memory_watch import MemoryWatch
from teamster.worker.notices import Notices
from teamster.worker.scratch import ScratchSpace
from teamster.worker.slot_process import SlotKind, SlotProcess
from teamster.worker.slot_starter import SlotStarter

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
)
ECHO_INTERVAL = 0.1
EXIT_GRACE = 2.0


@dataclass(frozen=True)
class WorkerConfig:
    """What one worker has to share out."""

    name: str
    job_id: str
    node: str
    folder: RunFolder
    cores: int
    memory: int | None
    gpus: list[str] | None
    """Device ids; None where the batch system does not tell them."""
    own_variables: list[str]
    warning_signals: Sequence[str] = ()
    scratch: str | None = None
    """`[site] scratch`."""


def _fixed_at_start(software: Software | None) -> Software | None:
    """A slot outside its container enters that for each command, and so can serve calls with other inputs."""
    if software is None or software.container is None or software.python:
        return software
    return replace(software, container=replace(software.container, binds=()))


def _name_of(batch: Batch) -> str:
    """That of its first function or target."""
    return msgspec.msgpack.decode(batch.spans, type=list[Span])[0].info.group


def slot_environment(
    config: WorkerConfig, cores: int, gpus: list[str] | None = None, rank: Rank | None = None
) -> dict[str, str]:
    of_job = environment.of_job()
    ours = dict.fromkeys(THREAD_VARIABLES, str(cores))
    if "OMP_NUM_THREADS" in config.own_variables:  # the other libraries fall back on it
        ours = {}
    ours["LOKY_MAX_CPU_COUNT"] = str(cores)  # what `n_jobs=-1` means to joblib
    if config.gpus is not None:
        ours |= VisibleGpus(of_job).variables_for(gpus or [])
    if rank:
        ours |= {
            "RANK": str(rank.rank),
            "WORLD_SIZE": str(rank.size),
            "LOCAL_RANK": str(rank.local_rank),
            "LOCAL_WORLD_SIZE": str(rank.local_size),
            "MASTER_ADDR": rank.master[0],
            "MASTER_PORT": str(rank.master[1]),
        }
    own = {name: of_job[name] for name in config.own_variables if name in of_job}
    inherited = {name: value for name, value in of_job.items() if name not in THREAD_VARIABLES}
    return inherited | ours | own | {KEPT: " ".join(config.own_variables)}


class SlotPool:
    """Owns a worker's slots, the batches that run in them and its copies of large blobs.

    Runs on the supervisor's event loop.
    """

    def __init__(
        self,
        config: WorkerConfig,
        starter: SlotStarter,
        report: Reporter,
        echo: Callable[[Echo], None],
        fetch: Callable[[str], Awaitable[bytes]],
        values: HeldValues,
    ) -> None:
        self.config, self._starter = config, starter
        self.executions: dict[int, Execution] = {}
        self.task_folder = config.folder.tasks
        self._report, self._echo, self._fetch = report, echo, fetch
        self._values = values
        self._idle: list[SlotProcess] = []
        self._numbers: set[int] = set()
        self._closing_ranks: set[asyncio.Task[None]] = set()
        self._freeing_gpus = asyncio.Lock()
        """Held while idle slots end to make room on a GPU, so that no other batch starts before that room is free."""
        self.scratch = ScratchSpace(config.scratch)
        """The supervisor closes it, since results are spilled there until they have been handed over."""
        self._blob_folder = tempfile.TemporaryDirectory(prefix="teamster-", dir=self.scratch.path or None)
        self._blobs: dict[str, asyncio.Task[None]] = {}
        self._aborted_early: set[int] = set()
        self._orphan_ids = itertools.count(-1, -1)
        self._ending = False
        self.notices = Notices()
        self._background: set[asyncio.Task[Any]] = set()
        self._memory = MemoryWatch(
            config.memory, self.executions, self._idle, self._close_idle, values, starter.parents
        )
        self.spawn(self._memory.run())
        self.spawn(asyncio.to_thread(self.scratch.remove_abandoned))

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `coroutine` in the background. The event loop itself keeps only a weak reference to it."""
        task = asyncio.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def run(self, batch: Batch) -> None:
        execution = Execution(batch, self._report, SlotExchange(self._values))
        if self._ending or batch.id in self._aborted_early:
            execution.end_unstarted(None)
            return
        if refusal := self.notices.refusal(batch.notice):
            execution.end_unstarted(refusal)
            return
        self.executions[batch.id] = execution
        try:
            with self.notices.watching(execution):
                await self._run(execution, self.device_ids(batch.share.devices))
        finally:
            del self.executions[batch.id]

    def device_ids(self, positions: Sequence[int]) -> list[str]:
        """The ids of the GPUs that the driver has reserved. There are none if the batch system does not tell them."""
        return [self.config.gpus[position] for position in positions] if self.config.gpus else []

    def release_ranks(self, gang: int | None = None) -> None:
        """End the slots of a gang's ranks, or of all gangs'."""
        slots = [slot for slot in self._idle if slot.kind.rank and gang in (slot.kind.rank[0], None)]
        closing = self.spawn(self._close_idle(slots, EXIT_GRACE))
        self._closing_ranks.add(closing)
        closing.add_done_callback(self._closing_ranks.discard)

    def release_gpus(self) -> None:
        """End the idle slots that have GPUs. There is no time for them to exit by themselves."""
        self.spawn(self._close_idle([slot for slot in self._idle if slot.kind.devices and not slot.kind.rank], 0.0))

    def _death_between_calls(self, execution: Execution) -> Death | None:
        """Why a rank cannot go on, if its slot has ended. A new slot would lack the state of its earlier calls."""
        rank = execution.batch.rank
        if not rank or not rank.resumes:
            return None
        slot = next((slot for slot in self._idle if slot.kind.rank == (rank.gang, rank.rank)), None)
        if slot is None:
            return Death("crash", "its process ended, between two calls")
        if (status := slot.process.returncode) is None:
            return None
        death = self._explain(execution, status)
        return Death(death.cause, f"{death.evidence}, between two calls", blameless=death.blameless)

    async def _run(self, execution: Execution, gpus: list[str]) -> None:
        batch = execution.batch
        try:
            for key in (*batch.blobs, *(each.key for each in batch.inputs if each.is_from_driver)):
                await self._have_blob(key)
            if batch.inputs and not await self._values.obtain(batch.inputs):
                execution.end_unstarted(None)
                return
            if batch.asked_memory:
                await self._memory.spill_for_requests()
            if self._closing_ranks and (gpus or batch.rank):  # the old ranks still hold their devices and ports
                await asyncio.wait(self._closing_ranks)
            if death := self._death_between_calls(execution):
                execution.end_unstarted(death)
                return
            slot = await self._slot_for(batch, gpus)
            if in_the_way := self._memory.idle_slots_in_the_way():
                await self._close_idle(in_the_way, EXIT_GRACE)
        except Exception as error:
            execution.end_unstarted(Death("unknown", f"the worker could not start it: {error!r}", blameless=True))
            return
        if execution.kill_reason:
            execution.end_unstarted(None)
            self._idle.append(slot)
            return
        relay = self.spawn(self._echo_output(slot, batch, slot.log_end())) if batch.echo else None

        async def before_last_report(fate: SlotFate) -> None:
            if relay:
                relay.cancel()
                await asyncio.wait([relay])
            if fate == "reuse" and (batch.rank or not batch.fresh):
                self._memory.note_idle(slot)
                self._idle.append(slot)
            else:  # its memory and devices must be free before the driver hears that they are
                await self._close(slot, 0.0 if fate == "kill" else EXIT_GRACE)

        await execution.run(slot, self._explain, before_last_report)

    async def _have_blob(self, key: str) -> None:
        async def download() -> None:
            await asyncio.to_thread(Path(self._blob_folder.name, key).write_bytes, await self._fetch(key))

        if key not in self._blobs:
            self._blobs[key] = asyncio.create_task(download())
        try:
            await asyncio.shield(self._blobs[key])
        except Exception:
            self.forget([key])
            raise

    def forget(self, keys: list[str]) -> None:
        for key in keys:
            self._values.store.release(key)
            if self._blobs.pop(key, None):
                Path(self._blob_folder.name, key).unlink(missing_ok=True)

    async def _slot_for(self, batch: Batch, gpus: list[str]) -> SlotProcess:
        rank = batch.rank
        kind = SlotKind(
            0 if rank else batch.epoch,
            batch.share.cores,
            batch.share.devices,
            (rank.gang, rank.rank) if rank else None,
            _fixed_at_start(batch.software),
            batch.share.gpu_fraction,
            batch.share.initializer,
        )
        for slot in reversed(self._idle):
            if slot.kind == kind and slot.alive and (rank or not batch.fresh):
                self._idle.remove(slot)
                return slot
        if kind.devices:
            async with self._freeing_gpus:
                await self._close_idle(self._slots_in_the_way_on(kind.devices), EXIT_GRACE)
        await self._close_idle(self._surplus_slots(), EXIT_GRACE)

        number = next(number for number in itertools.count() if number not in self._numbers)
        self._numbers.add(number)
        name = f"{self.config.name}.slot{number}"
        slot = SlotProcess(number, kind, self.config.folder.logs / f"{name}.log")
        await slot.start(
            slot_environment(self.config, batch.share.cores, gpus, rank),
            self._starter,
            (_name_of(batch), batch.snapshot, kind.software, kind.initializer) if batch.fresh and not rank else None,
            has_gpus=bool(batch.share.gpus),
            name=name,
            job_id=self.config.job_id,
            node=self.config.node,
            gpus=gpus,
            blob_folder=self._blob_folder.name,
            task_folder=str(self.task_folder),
            scratch=self.scratch.path and os.path.join(self.scratch.path, f"slot{number}"),
            scratch_problem=self.scratch.problem,
            is_rank=rank is not None,
            warning_signals=list(self.config.warning_signals),
        )
        return slot

    def _slots_in_the_way_on(self, devices: Sequence[int]) -> list[SlotProcess]:
        """An idle slot still holds what its tasks took on their devices. Those that were idle longest go first."""
        in_the_way = []
        for device in devices:
            shares = [execution.batch.share for execution in self.executions.values()]
            held = sum(share.gpu_fraction for share in shares if device in share.devices)
            for slot in reversed(self._idle):
                if device in slot.kind.devices and slot not in in_the_way:
                    if held + slot.kind.gpu_fraction > 1 + 1e-9:
                        in_the_way.append(slot)
                    else:
                        held += slot.kind.gpu_fraction
        return in_the_way

    def _surplus_slots(self) -> list[SlotProcess]:
        """The dead, and those beyond one for each core. Slots that have run their tasks' initializer go last."""
        dead = [slot for slot in self._idle if not slot.alive]
        surplus = len(self._idle) - len(dead) + len(self.executions) - self.config.cores
        others = [slot for slot in self._idle if slot.alive and not slot.kind.rank]
        others.sort(key=lambda slot: bool(slot.kind.initializer))
        return dead + others[: max(surplus, 0)]

    async def _close_idle(self, slots: list[SlotProcess], grace: float) -> None:
        slots = [slot for slot in slots if slot in self._idle]
        self._idle[:] = [slot for slot in self._idle if slot not in slots]
        await asyncio.gather(*(self._close(slot, grace) for slot in slots))

    async def _close(self, slot: SlotProcess, grace: float) -> None:
        await slot.close(grace)
        self._numbers.discard(slot.number)

    async def _echo_output(self, slot: SlotProcess, batch: Batch, start: int) -> None:
        """Send a batch's output to the driver while it runs, and to its end when cancelled."""
        log = EchoedLog(batch.id, start, self._echo)
        try:
            while True:
                await asyncio.sleep(ECHO_INTERVAL)
                log.take(slot.read_log(log.position, slot.log_end()))
        finally:
            log.finish(slot.read_log(log.position, slot.log_end()))

    def _explain(self, execution: Execution, status: int) -> Death:
        """Why a slot died that the supervisor did not kill."""
        if module := execution.slot and execution.slot.needs_new_process:
            evidence = f"it changed its variables, folder or path before importing {module}, which was imported ahead"
            return Death("crash", f"{evidence}, so it needs a new process", blameless=True)
        if status >= 0:
            return Death("crash", f"its process exited with status {status}")
        name = signal.strsignal(-status) or "an unknown signal"
        if -status in signal.Signals.__members__.values():
            name = f"{signal.Signals(-status).name} ({name})"
        if status not in (-signal.SIGKILL, -signal.SIGTERM):
            return Death("crash", f"its process was ended by {name}")
        if status == -signal.SIGKILL and (death := self._memory.explain_kill(execution)):
            return death
        return Death("crash", f"its process was ended by {name}, from an unknown sender", blameless=True)

    def abort(self, batch: int, position: int) -> None:
        if batch in self.executions:
            self.spawn(self.executions[batch].abort(position))
        else:  # the batch comes by way of Dask's scheduler, so the abort can arrive first
            self._aborted_early.add(batch)

    async def orphan(self) -> list[Orphan]:
        """The driver is lost: let calls that store their own results finish, and end everything else."""
        await asyncio.gather(*(execution.check_in() for execution in list(self.executions.values())))
        orphans = []
        for execution in list(self.executions.values()):
            batch, info = execution.batch, execution.keep_current_call()
            # The next driver counts its batches from 0 too.
            del self.executions[batch.id]
            batch.id = next(self._orphan_ids)
            self.executions[batch.id] = execution
            if info and info.key and not batch.rank:
                orphans.append(Orphan(batch.id, info, batch.share))
            else:
                execution.kill(Death("cancelled", "its driver was lost"))
        self._aborted_early.clear()
        self.release_ranks()
        self.spawn(self._close_idle(self._idle, EXIT_GRACE))
        return orphans

    async def end(self, death: Death, grace: float) -> None:
        """Send running calls SIGTERM, and kill those that are left after `grace`."""
        self._ending = True
        self._starter.parents.retire()
        for execution in self.executions.values():
            if execution not in self.notices:
                execution.kill(death, signal.SIGTERM)
        if death.cause == "walltime":  # each of those has its own time
            grace = max(grace, self.notices.time_needed())
        else:
            self.notices.give_now(death)
        asyncio.get_running_loop().call_later(grace, self.kill_all)
        while self.executions:
            await asyncio.sleep(0.02)
        await self._close_idle(self._idle, EXIT_GRACE)
        await self._starter.close()
        self._blob_folder.cleanup()

    def kill_all(self) -> None:
        for execution in self.executions.values():
            execution.kill(Death("cancelled", "its job was ended"))
