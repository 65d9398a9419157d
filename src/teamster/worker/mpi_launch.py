"""The command line that starts an MPI program on a gang's ranks, as rank 0 works it out in the job."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from teamster.worker.context import Context

# These describe rank 0 and its worker alone, and the launcher would apply them to every process.
_GUARD = "unset RANK LOCAL_RANK SLURM_NTASKS_PER_NODE; (read -r -u {lifeline} || kill -TERM 0) >/dev/null 2>&1 & "
# Its first argument has every rank's devices. An inner launcher's variables outrank those that it inherits from srun.
_PICK_DEVICES = (
    'IFS=";" read -ra devices <<<"$1"; shift; '
    "rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${PMIX_RANK:-${SLURM_PROCID:?}}}}; "
    'CUDA_VISIBLE_DEVICES=${devices[rank]} exec "$@"'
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


def launch_words(here: Context) -> list[str]:
    words = list(here._launcher)
    is_srun = os.path.basename(words[0]) == "srun"
    if is_srun and not any(re.match(r"-w|--nodelist", word) for word in words):
        words.insert(1, f"--nodelist={','.join(here.hosts)}")
    if is_srun and not any(word.startswith("--mpi") for word in words) and (plugin := _plugin()):
        words.insert(1, f"--mpi={plugin}")
    if here.gpus and (is_srun or len(here.hosts) == 1):
        words += ["bash", "-c", _PICK_DEVICES, "mpi", ";".join(",".join(ids) for ids in here._devices)]
    elif here.gpus:  # it is not known where this launcher puts a rank, so each sees its node's GPUs
        words = ["env", "-u", "CUDA_VISIBLE_DEVICES", *words]
    return words


def _plugin() -> str | None:
    """Slurm's own default is no plugin, under which each process runs, without complaint, as a world of one."""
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
