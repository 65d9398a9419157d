"""The task that `teamster doctor` runs, and the judging of what it finds."""

import os
import resource
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from teamster.journal.events import Size
from teamster.journal.folder import RunFolder
from teamster.model.gpus import VisibleGpus
from teamster.model.units import counted, format_memory
from teamster.protocol import run_files
from teamster.worker.cgroup import ControlGroup
from teamster.worker.context import context
from teamster.worker.granted import granted_cores, granted_memory

_CONNECT_TIMEOUT = 5.0


@dataclass(frozen=True)
class ProbeResult:
    node: str
    python: str
    cores: int | None
    """The least that the batch system or the kernel grants; None if neither bounds it."""
    memory: int | None
    devices: list[str]
    store_error: str | None
    granted_cores: int | None = None
    """What the batch system says that the job has on this node."""
    silent_addresses: tuple[str, ...] = ()
    """Those of the driver's that do not answer from here."""


def probe(question: str, run_folder: str) -> ProbeResult:
    """Copy the driver's file `question` to one beside it, and report what this job has."""
    store_error = None
    try:
        Path(f"{question}.answer").write_bytes(Path(question).read_bytes())
    except OSError as error:
        store_error = str(error)
    granted = granted_cores()
    cores = [granted] if granted else []
    if hasattr(os, "sched_getaffinity") and (usable := len(os.sched_getaffinity(0))) < (os.cpu_count() or 0):
        cores.append(usable)
    limits = [ControlGroup().limit() or 0, resource.getrlimit(resource.RLIMIT_AS)[0]]
    limits.append(granted_memory() or 0)
    return ProbeResult(
        node=context().hosts[0],
        python=sys.executable,
        cores=min(cores, default=None),
        memory=min((limit for limit in limits if limit > 0), default=None),
        devices=VisibleGpus(os.environ).ids,
        store_error=store_error,
        granted_cores=granted,
        silent_addresses=tuple(address for address in driver_addresses(Path(run_folder)) if not answers(address)),
    )


def driver_addresses(run_folder: Path) -> list[str]:
    contact = run_files.load_if_readable(RunFolder(run_folder).contact, run_files.Contact)
    return contact.addresses if contact else []


def answers(address: str) -> bool:
    """Whether a connection to one of the run's own addresses, such as `tls://10.0.0.1:8786`, is accepted."""
    parts = urlsplit(address)
    try:
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT).close()
    except OSError:
        return False
    return True


def shortfall(asked: Size, found: ProbeResult, gives_gpu_ids: bool) -> tuple[str, str] | None:
    """What the job lacks, and the settings to look at."""
    overrides = "`options`, `skip_options` and `template`"
    if found.cores and found.cores < asked.cores:
        return f"asked for {counted(asked.cores, 'core')}, and may use {found.cores}", f"`cores`, {overrides}"
    if found.memory and asked.memory and found.memory < 0.95 * asked.memory:
        lack = f"asked for {format_memory(asked.memory)}, and may use {format_memory(found.memory)}"
        return lack, f"`memory`, {overrides}, and [site] memory_per"
    if asked.gpus and gives_gpu_ids and not found.devices:
        lack = f"asked for {counted(asked.gpus, 'GPU')}, and no variable such as CUDA_VISIBLE_DEVICES names any"
        return lack, f"`gpus`, {overrides}"
    return None


def summary(asked: Size, found: ProbeResult, gives_gpu_ids: bool) -> str:
    parts = [counted(asked.cores, "core"), format_memory(asked.memory) if asked.memory else "the site's default memory"]
    if asked.gpus:
        parts.append(counted(asked.gpus, "GPU"))
    if asked.gpus and not gives_gpu_ids:
        told = "; the job was told its devices, so set [site] gpu_ids = true" if found.devices else ""
        parts[-1] += f" (by count only{told})"
    return ", ".join(parts)
