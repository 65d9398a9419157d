"""What the batch system says that it has given this job, which may be more than was asked for."""

import os

from teamster.model.units import MIB

_CORE_COUNTS = ("SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC")


def granted_cores() -> int | None:
    return min(filter(None, map(_number_in, _CORE_COUNTS)), default=None)


def granted_memory() -> int | None:
    """In bytes. Only Slurm tells."""
    megabytes = _number_in("SLURM_MEM_PER_NODE") or _number_in("SLURM_MEM_PER_CPU") * (granted_cores() or 0)
    return megabytes * MIB or None


def is_more(granted: int | None, asked: int) -> bool:
    """One more than was asked for is only the second thread of the last core."""
    return granted is not None and granted > asked + 1


def _number_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
