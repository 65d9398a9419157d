"""What the batch system says that it has given this job, which may be more than was asked for."""

import os
import resource

from teamster.model.gpus import VisibleGpus
from teamster.model.units import MIB
from teamster.protocol.messages import Grant
from teamster.protocol.run_files import JobSpec

_CORE_COUNTS = ("SLURM_CPUS_ON_NODE", "NSLOTS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC")


def grant_for(spec: JobSpec) -> Grant | None:
    """What the worker is to use, if the site has given it more cores than it asked for and its pool allows more."""
    limits, cores = spec.may_grow_to, granted_cores()
    if limits is None or not is_more(cores, spec.cores):
        return None
    grant = Grant(_grown(spec.cores, cores, limits.cores), spec.memory, spec.gpus)
    if spec.memory:
        grant.memory = _grown(spec.memory, granted_memory(), limits.memory)
    if spec.gpus and spec.gives_gpu_ids:
        grant.gpus = _grown(spec.gpus, len(VisibleGpus(os.environ).ids), limits.gpus)
    return None if grant == Grant(spec.cores, spec.memory, spec.gpus) else grant


def _grown(asked: int, granted: int | None, limit: int | None) -> int:
    if granted is None:
        return asked
    return max(asked, min(granted, limit or granted))


def granted_cores() -> int | None:
    """On this node. None if that is not known."""
    # Grid Engine and LSF count the slots of all of a job's hosts together. LSF lists each host with its number.
    if _number_in("NHOSTS") > 1 or len(os.environ.get("LSB_MCPU_HOSTS", "").split()) > 2:
        return None
    # Outside PBS, NCPUS is a variable of the user's own.
    names = (*_CORE_COUNTS, "NCPUS") if "PBS_JOBID" in os.environ else _CORE_COUNTS
    return min(filter(None, map(_number_in, names)), default=None)


def granted_memory() -> int | None:
    """In bytes. Only Slurm tells."""
    megabytes = _number_in("SLURM_MEM_PER_NODE") or _number_in("SLURM_MEM_PER_CPU") * (granted_cores() or 0)
    return megabytes * MIB or None


def limits_address_space(spec: JobSpec) -> bool:
    """A limit far above the job's memory is not the batch system's answer to that, but one that any job would have."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return any(limit != resource.RLIM_INFINITY and limit < 2 * (spec.memory or 0) for limit in limits)


def is_more(granted: int | None, asked: int) -> bool:
    """One more than was asked for is only the second thread of the last core."""
    return granted is not None and granted > asked + 1


def _number_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
