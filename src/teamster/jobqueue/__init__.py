"""The clusters of dask-jobqueue on Teamster: change `from dask_jobqueue import ...` to import from here."""

from typing import Unpack

from teamster.jobqueue import keywords
from teamster.jobqueue.cluster import JobQueueCluster
from teamster.jobqueue.settings import BadArgument

__all__ = [
    "HTCondorCluster",
    "JobQueueCluster",
    "LSFCluster",
    "MoabCluster",
    "OARCluster",
    "PBSCluster",
    "SGECluster",
    "SLURMCluster",
]


@keywords.lists_common_parameters
class SLURMCluster(JobQueueCluster):
    """Dask on Slurm.

        cluster = SLURMCluster(queue="regular", cores=8, memory="24GB")
        cluster.adapt(maximum_jobs=10)
        client = cluster.get_client()

    Parameters:
        queue, account: The partition, and who pays. `project` is the older name of `account`.
        walltime: Such as "02:00:00" or "1-12".
        job_cpu, job_mem: What to ask Slurm for, if that is not `cores` and `memory`.

    {common}
    """

    _section = "slurm"

    def __init__(
        self, n_workers: int = 0, job_cls: None = None, loop: object = None, **arguments: Unpack[keywords.SlurmKeys]
    ) -> None:
        super().__init__(n_workers, job_cls, loop, **arguments)


@keywords.lists_common_parameters
class SGECluster(JobQueueCluster):
    """Dask on Grid Engine. `cores` and `memory` size the workers, and ask Grid Engine for nothing.

        cluster = SGECluster(cores=8, memory="24GB", resource_spec="h_vmem=24G")
        cluster.adapt(maximum_jobs=10)
        client = cluster.get_client()

    Parameters:
        queue, project: Where jobs go, and who pays.
        walltime: Such as "02:00:00".
        resource_spec: The `-l` request.

    {common}
    """

    _section = "sge"

    def __init__(
        self, n_workers: int = 0, job_cls: None = None, loop: object = None, **arguments: Unpack[keywords.SgeKeys]
    ) -> None:
        super().__init__(n_workers, job_cls, loop, **arguments)


@keywords.lists_common_parameters
class PBSCluster(JobQueueCluster):
    """Dask on PBS.

        cluster = PBSCluster(queue="regular", cores=8, memory="24GB")
        cluster.adapt(maximum_jobs=10)
        client = cluster.get_client()

    Parameters:
        queue, account: Where jobs go, and who pays. `project` is the older name of `account`.
        walltime: Such as "02:00:00".
        resource_spec: The whole `-l` request, in place of the one made from `cores` and `memory`.

    {common}
    """

    _section = "pbs"

    def __init__(
        self, n_workers: int = 0, job_cls: None = None, loop: object = None, **arguments: Unpack[keywords.PbsKeys]
    ) -> None:
        super().__init__(n_workers, job_cls, loop, **arguments)


@keywords.lists_common_parameters
class MoabCluster(PBSCluster):
    """Dask on the Torque or PBS beneath Moab, with the settings of `jobqueue.moab`.

        cluster = MoabCluster(queue="batch", cores=8, memory="24GB")
        cluster.adapt(maximum_jobs=10)
        client = cluster.get_client()

    Parameters:
        queue, account: Where jobs go, and who pays. `project` is the older name of `account`.
        walltime: Such as "02:00:00".
        resource_spec: The whole `-l` request, in place of the one made from `cores` and `memory`.

    {common}
    """

    _section = "moab"


@keywords.lists_common_parameters
class LSFCluster(JobQueueCluster):
    """Dask on LSF.

        cluster = LSFCluster(queue="normal", cores=8, memory="24GB")
        cluster.adapt(maximum_jobs=10)
        client = cluster.get_client()

    Parameters:
        queue, project: Where jobs go, and who pays.
        walltime: Hours and minutes, such as "02:00".
        ncpus, mem: What to ask LSF for, if that is not `cores` and `memory`.
        use_stdin: Whether `bsub` reads the script from its standard input.
        lsf_units: Not needed, since sizes are written with their unit.

    {common}
    """

    _section = "lsf"

    def __init__(
        self, n_workers: int = 0, job_cls: None = None, loop: object = None, **arguments: Unpack[keywords.LsfKeys]
    ) -> None:
        super().__init__(n_workers, job_cls, loop, **arguments)


@keywords.lists_common_parameters
class HTCondorCluster(JobQueueCluster):
    """Dask on HTCondor. Here `job_extra_directives` is a dict of submit commands.

        cluster = HTCondorCluster(cores=8, memory="24GB", disk="1GB")
        cluster.adapt(maximum_jobs=10)
        client = cluster.get_client()

    Parameters:
        disk: How much disk a job asks for. It is needed.
        submit_command_extra, cancel_command_extra: Arguments for `condor_submit` and `condor_rm`.

    {common}
    """

    _section = "htcondor"

    def __init__(
        self, n_workers: int = 0, job_cls: None = None, loop: object = None, **arguments: Unpack[keywords.HTCondorKeys]
    ) -> None:
        super().__init__(n_workers, job_cls, loop, **arguments)


class OARCluster:
    """Always refused, whatever its arguments: Teamster has no backend for OAR."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise BadArgument(
            "OARCluster(): Teamster has no backend for OAR; keep dask-jobqueue there, or add one as a plug-in"
        )
