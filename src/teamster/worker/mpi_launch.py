"""The command line that starts an MPI program on a gang's ranks, as rank 0 works it out in the job."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from teamster.model.gpus import VisibleGpus
from teamster.worker.context import RankContext

# The variables describe rank 0 alone, but the launcher would apply them to every process. The subshell waits for a
# pipe to close, which happens when the slot dies, and then ends the launcher.
_GUARD = "unset RANK LOCAL_RANK SLURM_NTASKS_PER_NODE; (read -r -u {lifeline} || kill -TERM 0) >/dev/null 2>&1 & "
# Its arguments are every rank's GPUs, the variables to put them in, and the program. An inner launcher's variables
# outrank those that it inherits from srun.
_PICK_DEVICES = (
    'IFS=";" read -ra devices <<<"$1"; '
    "rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${PMIX_RANK:-${SLURM_PROCID:?}}}}; "
    'for name in $2; do export "$name=${devices[rank]}"; done; shift 2; exec "$@"'
)
NO_PLUGIN = re.compile(r"srun: error: .*(Invalid MPI type|(create context|plugin name) for mpi/)")
NO_PLUGIN_ADVICE = (
    "This site's srun cannot load that MPI plugin. "
    'Use the MPI library\'s own launcher: set [site] mpi_launcher = "mpirun -n {ranks}"'
)
# Open MPI 4 and 5 have different names for each setting.
_NO_BINDING = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
_OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
}


@contextmanager
def guarded() -> Iterator[tuple[str, dict[str, Any]]]:
    """Shell text to put first, and options for `Popen`, by which the launcher gets SIGTERM when this process dies.

    In the slot's process group it would get SIGKILL, and leave the program running on every node.
    """
    lifeline, ours = os.pipe()
    try:
        yield _GUARD.format(lifeline=lifeline), {"pass_fds": [lifeline], "process_group": 0}
    finally:
        os.close(ours)
        os.close(lifeline)


def launcher_argv(here: RankContext) -> list[str]:
    """What goes before the user's program on the command line."""
    argv = list(here.launcher)
    is_srun = _is_srun(here)
    if is_srun and not any(re.match(r"-w|--nodelist", argument) for argument in argv):
        argv.insert(1, f"--nodelist={','.join(here.hosts)}")
    if is_srun and not any(argument.startswith("--mpi") for argument in argv) and (plugin := _plugin()):
        argv.insert(1, f"--mpi={plugin}")
    if not here.gpus:
        return argv
    visible = VisibleGpus(os.environ)
    own = visible.variables_for(here.gpus)
    if not is_srun and len(here.hosts) > 1:  # it is not known where this launcher puts a rank
        return ["env", *(f"-u{name}" for name in own), *argv]  # so each sees all of its node's GPUs
    with_ids = [name for name in own if name not in visible.stacked and own[name] == own[visible.main]]
    positions = [f"{name}={own[name]}" for name in visible.stacked]
    devices = ";".join(",".join(ids) for ids in here.gpus_by_rank)
    return [*argv, "env", *positions, "bash", "-c", _PICK_DEVICES, "mpi", devices, " ".join(with_ids)]


def launcher_environment(here: RankContext) -> dict[str, str]:
    """The variables of the launcher. `srun` needs no changes, since its arguments say it all."""
    variables = dict(os.environ)
    if _is_srun(here):
        return variables
    # Open MPI would bind a rank to one core, whatever its threads and whoever else uses that core.
    settings = [_NO_BINDING]
    if len(here.hosts) == 1:  # it counts physical cores there, and the gang may hold hardware threads
        settings.append(_OVERSUBSCRIBE)
    for setting in settings:
        if variables.keys().isdisjoint(setting):  # otherwise the user or the site has chosen
            variables |= setting
    if variables.get("SLURMD_NODENAME") in here.hosts:
        variables |= _slurm_layout(here)
    return variables


def _slurm_layout(here: RankContext) -> dict[str, str]:
    """The gang, as `mpirun` reads it from Slurm. The job's own variables describe one task, a worker, on each node."""
    nodes, hosts = len(here.hosts), ",".join(here.hosts)
    full_nodes = [here.local_size] * (nodes - 1)
    ranks_by_node = [*full_nodes, here.size - sum(full_nodes)]
    return {
        "SLURM_NODELIST": hosts,
        "SLURM_JOB_NODELIST": hosts,
        "SLURM_NNODES": str(nodes),
        "SLURM_TASKS_PER_NODE": ",".join(map(str, ranks_by_node)),
        "SLURM_OVERLAP": "1",  # it starts its daemons with srun, on cores that the workers' step holds
    }


def _is_srun(here: RankContext) -> bool:
    return os.path.basename(here.launcher[0]) == "srun"


def _plugin() -> str | None:
    """The MPI plugin that srun should use, or None if the site or the user has chosen one.

    Slurm's default is no plugin. Each process then silently runs as rank 0 of 1.
    """
    if os.environ.get("SLURM_MPI_TYPE", "none") != "none":
        return None
    if re.search(r"^MpiDefault *= *(?!none|\(null\))\S", _output("scontrol", "show", "config"), re.M):
        return None
    version = _output("mpirun", "--version")
    return "pmix" if re.search("Open MPI|OpenRTE", version) else "pmi2"


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60).stdout
    return ""
