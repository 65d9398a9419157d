"""The clusters of dask-jobqueue on Teamster: change `from dask_jobqueue import ...` to import from here."""

from typing import Any

from teamster.jobqueue.cluster import JobQueueCluster
from teamster.jobqueue.settings import BadArgument

__all__ = ["HTCondorCluster", "LSFCluster", "MoabCluster", "OARCluster", "PBSCluster", "SGECluster", "SLURMCluster"]


class SLURMCluster(JobQueueCluster):
    """Dask on Slurm. Its own arguments are `queue`, `account`, `walltime`, `job_cpu` and `job_mem`."""

    _section = "slurm"


class SGECluster(JobQueueCluster):
    """Dask on Grid Engine. Its own arguments are `queue`, `project`, `walltime` and `resource_spec`."""

    _section = "sge"


class PBSCluster(JobQueueCluster):
    """Dask on PBS. Its own arguments are `queue`, `account`, `walltime` and `resource_spec`."""

    _section = "pbs"


class MoabCluster(PBSCluster):
    """Dask on the Torque or PBS beneath Moab, with the settings of `jobqueue.moab`."""

    _section = "moab"


class LSFCluster(JobQueueCluster):
    """Dask on LSF. Its own arguments are `queue`, `project`, `walltime`, `ncpus`, `mem`, `lsf_units`, `use_stdin`."""

    _section = "lsf"


class HTCondorCluster(JobQueueCluster):
    """Dask on HTCondor. Its own arguments are `disk`, `submit_command_extra` and `cancel_command_extra`."""

    _section = "htcondor"


class OARCluster:
    """Always refused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise BadArgument(
            "OARCluster(): Teamster has no backend for OAR; keep dask-jobqueue there, or add one as a plug-in"
        )
