"""Which environment variables a slot takes from its driver.

A job inherits the variables of the driver that submitted it, which may be another than the one that it serves now.
The slot replaces those that are still as they were inherited, and keeps all that the job itself has set.
"""

import base64
import re
import zlib
from collections.abc import Collection, Mapping

INHERITED = "TEAMSTER_INHERITED"
"""A checksum of each variable that a job was submitted with. It travels with them, and is in no file of ours."""
KEPT = "TEAMSTER_KEPT"
"""The names that a pool sets, separated by spaces."""
SLOT_VARIABLE = "TEAMSTER_SLOT"
"""Has a value of its own in each slot. A daemon leaves the slot's process group and tree, but keeps the variable."""

_OF_THE_JOB = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|SALLOC|PBS|SGE|LSB|LSF|_CONDOR|PMI|PMIX|OMPI|HYDI|TEAMSTER|SSH|XDG_SESSION)_.*"
    r"|JOB_ID|JOB_NAME|JOB_SCRIPT|NSLOTS|NHOSTS|NQUEUES|NCPUS|PE|PE_HOSTFILE|QUEUE|RESTARTED|LS_JOBPID|LS_SUBCWD"
    r"|.*_VISIBLE_DEVICES.*|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|.*_(NUM|MAX|MAXIMUM)_THREADS|OMP_THREAD_LIMIT"
    r"|RANK|WORLD_SIZE|LOCAL_RANK|LOCAL_WORLD_SIZE|MASTER_ADDR|MASTER_PORT|MPI_LOCAL.*|BATCH_SYSTEM|LOKY_MAX_CPU_COUNT"
    r"|TMPDIR|TMP|TEMP|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|_|XDG_RUNTIME_DIR|KRB5CCNAME|PYTHONHASHSEED"
)


def belongs_to_the_job(name: str) -> bool:
    """Whether a variable describes a job, its node or its share of that, and so differs from the driver's."""
    return _OF_THE_JOB.fullmatch(name) is not None


def transferable(variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {name: value for name, value in variables.items() if not belongs_to_the_job(name.decode("latin-1"))}


def inheritance(variables: Mapping[bytes, bytes]) -> dict[str, str]:
    """The variable to add when a job is submitted with these."""
    pairs = [_checksum(name) + _checksum(value) for name, value in transferable(variables).items()]
    return {INHERITED: base64.b32encode(b"".join(sorted(pairs))).decode().rstrip("=")}


class JobVariables:
    """The variables that a slot was started with."""

    def __init__(self, variables: Mapping[bytes, bytes]) -> None:
        self._variables = dict(variables)
        self._kept = variables.get(KEPT.encode(), b"").split()
        self._inherited: dict[bytes, bytes] | None = None
        if (text := variables.get(INHERITED.encode())) is not None:
            pairs = base64.b32decode(text + b"=" * (-len(text) % 8))
            self._inherited = {pairs[at : at + 4]: pairs[at + 4 : at + 8] for at in range(0, len(pairs), 8)}

    @property
    def has_inherited(self) -> bool:
        """False if the batch system did not pass on the variables that the job was submitted with."""
        return self._inherited is not None

    def names(self) -> list[bytes]:
        return list(transferable(self._variables))

    def follows_the_driver(self, name: bytes, sources: Collection[bytes]) -> bool:
        """`sources` are those of the project's modules."""
        if name in self._kept:
            return False
        value = self._variables.get(name)
        if self._inherited is None:
            # The job was meant to start clean, so it gets only what it lacks and the project asks for by name.
            quoted = (b'"%b"' % name, b"'%b'" % name)
            return value is None and any(each in source for source in sources for each in quoted)
        return self._inherited.get(_checksum(name)) == (None if value is None else _checksum(value))


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
