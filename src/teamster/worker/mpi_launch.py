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
    is_srun = os.path.basename(argv[0]) == "srun"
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
