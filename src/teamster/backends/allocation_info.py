"""What the allocation holds that this process runs in, as each batch system tells it."""

import os
import re
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from teamster.backends.base import NoAnswer
from teamster.backends.batch import BatchBackend
from teamster.backends.commands import SIGNS
from teamster.backends.slurm_site import read_time
from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.gpus import VisibleGpus
from teamster.model.units import MIB, counted


class AllocationInfo(NamedTuple):
    """Sizes are per node."""

    id: str
    nodes: int
    cores: int
    memory: int | None
    gpus: int
    time_left: float | None
    slots: int = 1
    """How many of the batch system's slots make one node."""


def system_around() -> str | None:
    return next((name for name, variable in SIGNS.items() if os.environ.get(variable)), None)


def read_allocation(system: BatchBackend, most_cores: int | None) -> AllocationInfo:
    """Raises `NoAnswer`, and `ConfigError` if the allocation is over."""
    if system.name == "slurm":
        job = os.environ["SLURM_JOB_ID"]
        reply = system.commands.run("scontrol", "-d", "show", "job", job)
        allocation = read_slurm_job(job, "" if "Invalid job id" in reply.text else reply.output())
        return allocation._replace(cores=min(allocation.cores, most_cores or allocation.cores))

    job, hosts, memory = _read_variables(system.name)
    slots = cores = min(hosts.values())
    if system.name == "pbs" and "NCPUS" in os.environ:  # PBS Pro lists a host once for each MPI process
        cores = max(cores, int(os.environ["NCPUS"]))
    elif most_cores:
        slots = min(slots, most_cores)
    # The launchers make several nodes of a host that has the slots for them.
    nodes = sum(count // slots for count in hosts.values())
    _warn_of_unused(sum(hosts.values()), nodes * slots)
    time_left = None
    with suppress(NoAnswer, ConfigError):  # compute nodes may be barred from asking
        time_left = next((status.time_left for status in system.poll() if status.id == job), None)
    return AllocationInfo(job, nodes, min(cores, most_cores or cores), memory, _gpus(len(hosts)), time_left, slots)


def read_slurm_job(job: str, text: str) -> AllocationInfo:
    """From `scontrol -d show job`, which lists all of an array's jobs when asked for the last."""
    text = next((record for record in re.split(r"(?m)^(?=JobId=)", text) if record.startswith(f"JobId={job} ")), "")
    fields = dict(re.findall(r"\b(JobState|RunTime|TimeLimit|NumNodes|NumCPUs)=(\S+)", text))
    kinds = re.findall(r"(?m)^\s+Nodes=\S+ CPU_IDs=(\S+) Mem=(\d+) GRES(?:_IDX)?=(.*)", text)
    if fields.get("JobState") != "RUNNING" or not kinds:
        raise ConfigError(
            f'backend = "allocation": the Slurm job {job} that SLURM_JOB_ID names is '
            f"{fields.get('JobState', 'over').lower()}; get a new one with salloc or sbatch"
        )
    nodes = int(fields["NumNodes"].partition("-")[0])
    cores = min(_count(cpus) for cpus, _, _ in kinds)
    _warn_of_unused(int(fields["NumCPUs"]), nodes * cores)
    gpus = min(sum(map(_count, re.findall(r"\bgpu\b[^(,]*\(IDX:([\d,-]+)\)", gres))) for _, _, gres in kinds)
    limit, used = read_time(fields["TimeLimit"]), read_time(fields["RunTime"]) or 0.0
    return AllocationInfo(
        job, nodes, cores, min(int(size) for _, size, _ in kinds) * MIB or None, gpus, limit and limit - used
    )


def slurm_nodes(system: BatchBackend, job: str) -> list[str]:
    """The names of the nodes that a job has now. Raises `NoAnswer`."""
    text = system.commands.run("scontrol", "show", "job", job).output()
    listed = re.search(rf"(?ms)^JobId={job} .*?\sNodeList=(\S+)", text)
    return system.commands.run("scontrol", "show", "hostnames", listed[1]).output().split() if listed else []


def _count(ranges: str) -> int:
    """How many numbers a list such as `0-3,8` stands for."""
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))


def _read_variables(system: str) -> tuple[str, Counter[str], int | None]:
    """The job's id, its slots by host, and its memory if that is told."""
    variables, hosts = os.environ, Counter[str]()
    if system == "htcondor":
        machine = dict(re.findall(r"(?m)^(\w+) = (\d+)$", _text("_CONDOR_MACHINE_AD")))
        job = dict(re.findall(r"(?m)^(\w+) = (\d+)$", _text("_CONDOR_JOB_AD")))
        memory = int(machine.get("Memory", 0)) * MIB or None
        return f"{job.get('ClusterId')}.{job.get('ProcId')}", Counter(here=int(machine.get("Cpus", 1))), memory
    if system == "pbs":
        return variables["PBS_JOBID"], Counter(_text("PBS_NODEFILE").split() or ["here"]), None
    if system == "lsf":
        index = variables.get("LSB_JOBINDEX", "0")
        job_id = variables["LSB_JOBID"] + (f"[{index}]" if index != "0" else "")
        listed = re.findall(r"(\S+) (\d+)", variables.get("LSB_MCPU_HOSTS", ""))
    else:
        index = variables["SGE_TASK_ID"]
        job_id = variables.get("JOB_ID", "") + (f".{index}" if index.isdigit() else "")
        listed = re.findall(r"(?m)^(\S+) (\d+)", _text("PE_HOSTFILE"))
    for host, slots in listed or [("here", "1")]:
        hosts[host] += int(slots)
    return job_id, hosts, None


def _gpus(hosts: int) -> int:
    devices = VisibleGpus(os.environ).ids
    return len(devices) or len(os.environ.get("SGE_HGR_gpu", "").split()) or len(_text("PBS_GPUFILE").split()) // hosts  # noqa: SIM112


def _text(variable: str) -> str:
    """The text of the file that a variable names. Empty if the variable is not set."""
    try:
        return Path(os.environ[variable]).read_text() if os.environ.get(variable) else ""
    except OSError as error:
        raise ConfigError(f'backend = "allocation": {variable} cannot be read ({error}); is the job over?') from None


def _warn_of_unused(held: int, used: int) -> None:
    if used < held:
        text = (
            f"only {used} of the allocation's {counted(held, 'core')} are used, because every node counts as the "
            "smallest; ask for nodes of one size"
        )
        with suppress(TeamsterWarning):  # where warnings are errors, this thread is no place to raise one
            warnings.warn(text, TeamsterWarning, stacklevel=1)
