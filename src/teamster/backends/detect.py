"""Finding out which batch system a machine has, without ever running a submit command."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from teamster.backends.base import NoAnswer
from teamster.backends.commands import Commands, NotInstalled

_SUBMIT_COMMANDS = {"sbatch": "Slurm", "condor_submit": "HTCondor", "bsub": "LSF", "qsub": "PBS or Grid Engine"}
_PROBES = {"slurm": ("sinfo", "-h", "-o", "%R"), "htcondor": ("condor_q", "-totals"), "lsf": ("lsid",)}
_TIMEOUT = 20


def batch_system_on_path() -> str | None:
    """The display name of a batch system whose submit command is on PATH. Runs nothing."""
    return next((name for command, name in _SUBMIT_COMMANDS.items() if shutil.which(command)), None)


def installed(commands: Commands) -> dict[str, str | None]:
    """The backends whose commands are there, each with why it does not answer, or None if it does."""
    probes = {**_PROBES, **_qsub_family(commands)}
    with ThreadPoolExecutor() as threads:
        asked = {backend: threads.submit(commands.run, *probe, timeout=_TIMEOUT) for backend, probe in probes.items()}
    found = {}
    for backend, answer in asked.items():
        try:
            reply = answer.result()
            found[backend] = reply.excerpt if reply.status else None
        except NoAnswer as error:
            found[backend] = str(error)
        except NotInstalled:
            pass
    return found


def _qsub_family(commands: Commands) -> dict[str, tuple[str, ...]]:
    """Tells PBS from Grid Engine by qstat, since `qsub -help` submits a job on PBS. Slurm's qstat matches neither."""
    try:
        if re.search(r"^pbs_version = |^[Vv]ersion: ", commands.run("qstat", "--version", timeout=_TIMEOUT).text, re.M):
            return {"pbs": ("qstat", "-B")}
        if re.search(
            r"^(?:SGE|UGE|OCS|GCS|AGE|OGS/GE|GE) \d|SGE_ROOT",
            commands.run("qstat", "-help", timeout=_TIMEOUT).text,
            re.M,
        ):
            return {"sge": ("qstat", "-g", "c")}
    except (NoAnswer, NotInstalled):
        pass
    return {}
