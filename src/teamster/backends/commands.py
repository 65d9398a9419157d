"""Running a batch system's commands: here or through `submit_via`, in a clean environment, within a time limit."""

import contextlib
import functools
import os
import pwd
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from teamster.backends.base import SHELL_COMPLAINT, Failure, NoAnswer
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.units import format_time
from teamster.values.variables import inheritance

# These describe the driver's own job, or change what a command does or prints. Jobs would inherit them.
_DROPPED = (
    "SLURM_* SLURMD_* SRUN_* SBATCH_* SALLOC_* SQUEUE_* SCANCEL_* SINFO_* SACCT_* SCONTROL_* "
    "PBS_O_* PBS_JOB* PBS_ARRAY* PBS_NODE* PBS_NUM_* PBS_NP PBS_GPUFILE PBS_QUEUE PBS_TASKNUM PBS_VNODENUM "
    "PBS_ENVIRONMENT PBS_MOMPORT PBS_WALLTIME PBS_DPREFIX NCPUS "
    "JOB_ID JOB_NAME JOB_SCRIPT NSLOTS NHOSTS NQUEUES PE PE_HOSTFILE QUEUE RESTARTED SGE_TASK_* SGE_O_* SGE_HGR_* "
    "SGE_STD*_PATH SGE_JOB_SPOOL_DIR SGE_BINDING SGE_CWD_PATH "
    "LSB_JOB* LSB_HOSTS LSB_MCPU_HOSTS LSB_DJOB_* LSB_QUEUE LSB_SUB_* LSB_AFFINITY_HOSTFILE LSB_BJOBS_FORMAT "
    "LS_JOBPID LS_SUBCWD BSUB_QUIET* "
    "_CONDOR_JOB_* _CONDOR_MACHINE_AD _CONDOR_SCRATCH_DIR _CONDOR_SLOT* _CONDOR_Assigned* _CONDOR_ANCESTOR_* "
    "_CONDOR_CHIRP_CONFIG _CONDOR_WRAPPER_ERROR_FILE BATCH_SYSTEM "
    "PMI_* PMIX_* OMPI_COMM_WORLD_* OMPI_MCA_orte_* OMPI_MCA_ess* OMPI_UNIVERSE_SIZE MPI_LOCAL* HYDI_* "
    "CUDA_VISIBLE_DEVICES* ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK "
    "*_NUM_THREADS OMP_THREAD_LIMIT VECLIB_MAXIMUM_THREADS "
    "TEAMSTER_INDEX TEAMSTER_JOB_ID TEAMSTER_STARTED"
)
# These say where the batch system is, or how the site has set it up.
_KEPT = (
    "SLURM_CONF SLURM_CONF_SERVER SLURM_CLUSTERS SLURM_JWT SLURM_MPI_TYPE SLURM_ROOT SLURM_HOME SLURM_DIR "
    "LSB_JOB_REPORT_MAIL"
)
# The variables that show that a process runs inside a job. Slurm's is first, since its wrappers for other systems'
# commands set their variables too.
SIGNS = {
    "slurm": "SLURM_JOB_ID",
    "lsf": "LSB_JOBID",
    "pbs": "PBS_JOBID",
    "sge": "SGE_TASK_ID",
    "htcondor": "_CONDOR_JOB_AD",
}
_BEGIN = "teamster: the command begins"
_END = "teamster: the command has ended"
_LONGEST_QUOTE = 2000
_JOB_DETAILS = re.compile(r"^(?:Job Id: |job_number: )", re.M)
"""How the full listings of PBS and Grid Engine begin. They hold the jobs' variables, which may be secret."""
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B)")


class NotInstalled(ConfigError):
    """A command is not there to be run."""


@dataclass
class Reply:
    """What a command printed, without the colours and line ends that a wrapper made for a terminal."""

    name: str
    status: int
    out: str
    err: str

    def __post_init__(self) -> None:
        self.out, self.err = (_TERMINAL_CODE.sub("", text).replace("\r\n", "\n") for text in (self.out, self.err))

    @property
    def text(self) -> str:
        return "\n".join(part for part in (self.out.strip(), self.err.strip()) if part)

    @property
    def excerpt(self) -> str:
        """What it printed, short enough for a message, and without the details of jobs."""
        parts = []
        for stream in (self.out, self.err):
            before, *details = _JOB_DETAILS.split(stream, maxsplit=1)
            parts += [before.strip(), "(a listing of jobs, not shown)" if details else ""]
        return "\n".join(filter(None, parts))[-_LONGEST_QUOTE:] or f"{self.name} printed nothing"

    def no_answer(self, kind: Failure | None = None) -> NoAnswer:
        outcome = f"exited with status {self.status}" if self.status else "printed something that Teamster cannot read"
        return NoAnswer(f"{self.name} {outcome}: {self.excerpt}", kind=kind or self._kind_of_failure())

    def _kind_of_failure(self) -> Failure:
        if self.status in (126, 127) or SHELL_COMPLAINT.search(self.text):
            return "misuse"
        return "unknown" if self.status and self.text else "unreadable"

    def output(self) -> str:
        """The standard output of a command that succeeded."""
        if self.status:
            raise self.no_answer()
        return self.out


def command_line(value: object) -> tuple[str, ...]:
    """Check a command, given as a list of words or as one line with the shell's quoting."""
    try:
        split = fields.several(fields.text)(
            value if isinstance(value, list | tuple) else shlex.split(fields.line(value))
        )
    except ValueError as error:
        raise ConfigError(f"{value!r} is not a command: {error}") from None
    if not split:
        raise ConfigError("the command is empty; name a program, or leave the setting out")
    return (os.path.expanduser(split[0]), *split[1:])


def clean_environment(keep: Collection[str] = ()) -> dict[str, str]:
    kept, dropped = {*_KEPT.split(), *keep}, _DROPPED.split()
    if any(sign in os.environ for sign in SIGNS.values()):
        dropped += ["TMPDIR", "TMP", "TEMP"]  # they vanish with that job
    return {
        name: value
        for name, value in os.environ.items()
        if name in kept or not any(fnmatchcase(name, pattern) for pattern in dropped)
    } | inheritance(os.environb)


class Commands:
    """Runs the commands of one batch system. Its methods block, and any thread may call them."""

    def __init__(self, replaced: Mapping[str, Sequence[str]], via: Sequence[str], timeout: float) -> None:
        self.replaced = replaced
        self.via = via
        self.timeout = timeout

    @functools.cached_property
    def user(self) -> str:
        """Whose jobs these are."""
        return self.run("id", "-un").output().strip() if self.via else pwd.getpwuid(os.geteuid()).pw_name

    def run(
        self,
        name: str,
        *arguments: str,
        stdin: Path | None = None,
        folder: Path | None = None,
        env: Mapping[str, str] | None = None,
        keep: Collection[str] = (),
        timeout: float | None = None,
    ) -> Reply:
        """Run a command to its end, whatever its status. `keep` names variables to spare from the cleaning.

        Raises `NoAnswer` if it hangs or cannot be reached, and `NotInstalled` if there is no such command.
        """
        command = [*self.replaced.get(name, [name]), *arguments]
        limit = min(timeout or self.timeout, self.timeout)
        if not self.via:
            return _run(
                name,
                command,
                stdin.read_bytes() if stdin else b"",
                folder,
                clean_environment(keep) | dict(env or {}),
                limit,
            )

        # ssh hands its arguments to a shell and other prefixes do not, so only standard input is safe with both.
        script = _remote_script(command, stdin, folder, env or {}, keep)
        reply = _run(name, [*self.via, "sh", "-s", name], os.fsencode(script), None, clean_environment(keep), limit)
        _, began, out = reply.out.partition(f"{_BEGIN}\n")
        if not began:
            raise NoAnswer(f"submit_via = {shlex.join(self.via)!r} did not get to run {name}: {reply.excerpt}")
        out, ended, _ = out.rpartition(_END)
        if not ended:
            raise NoAnswer(f"submit_via = {shlex.join(self.via)!r} broke off while {name} ran: {reply.excerpt}")
        reply = Reply(name, reply.status, out, reply.err.rpartition(f"{_BEGIN}\n")[2])
        if reply.status == 127:
            raise NotInstalled(
                f"{name} was not found through submit_via ({reply.excerpt}); give its path in [site] commands"
            )
        return reply

    def optional(self, name: str, *arguments: str, timeout: float = 10) -> str:
        """The output of a command that a site may lack or forbid; nothing if it fails."""
        try:
            return self.run(name, *arguments, timeout=timeout).output()
        except (NoAnswer, NotInstalled):
            return ""


def _remote_script(
    command: Sequence[str], stdin: Path | None, folder: Path | None, env: Mapping[str, str], keep: Collection[str]
) -> str:
    return "\n".join(
        [
            "{",
            f"command -v {shlex.quote(command[0])} >/dev/null || . /etc/profile >/dev/null 2>&1",
            r"for name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p'); do",
            f"case $name in {'|'.join([*_KEPT.split(), *keep])}) ;;",
            f'{"|".join(_DROPPED.split())}) unset "$name" ;; esac',
            "done",
            *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
            f"cd {shlex.quote(str(folder))} || exit" if folder else "",
            f"echo {_BEGIN}; echo {_BEGIN} >&2",
            f"(exec {shlex.join(command)}) <{shlex.quote(str(stdin or os.devnull))}",
            f"status=$?; echo {_END}; exit $status",
            "} </dev/null\n",
        ]
    )


def _run(
    name: str, command: Sequence[str], given: bytes, folder: Path | None, env: Mapping[str, str], timeout: float
) -> Reply:
    # Files, since a pipe stays open for as long as any daemon that the command leaves behind.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        stdin.write(given)
        stdin.seek(0)
        try:
            # In a session of its own, Ctrl-C cannot stop it between submitting a job and telling us the id.
            process = subprocess.Popen(
                command, stdin=stdin, stdout=out, stderr=err, cwd=folder, env=env, start_new_session=True
            )
        except OSError as error:
            if (
                isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
                and error.filename == command[0]
            ):
                raise NotInstalled(
                    f"{command[0]} cannot be run ({error.strerror}). Run Teamster where the batch system's commands "
                    'are on PATH, give their paths in [site] commands, or set submit_via = "ssh HOST"'
                ) from None
            raise NoAnswer(f"{name} could not be started: {error}") from None
        hung = False
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            hung = True
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        reply = Reply(name, process.returncode, _text_of(out), _text_of(err))
    if hung:
        message = f"{name} did not end within {format_time(timeout)} ([site] command_timeout): {reply.excerpt}"
        raise NoAnswer(message, kind="unknown")
    return reply


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
