"""Stand-ins for PBS and LSF, which cannot be installed for tests.

They print what `tests/transcripts/` records or documents, and really run the scripts: with the batch system's
variables and signals, and within their time and memory. Like the Slurm testbed they have the queues `cpu`, `gpu`,
`closed` (never starts a job) and `limited` (two jobs). PBS also has the routing queue `route`, which leads to `small`
and `long`, and notes each connection to its server in the file `connections`.
"""

import shlex
import sys
from pathlib import Path

from support import shim

_COMMANDS = {
    "pbs": "qsub qstat qselect qdel pbsnodes pbsdsh",
    "torque": "qsub qstat qselect qdel pbsnodes pbsdsh",
    "lsf": "bsub bjobs bkill bhist bqueues bhosts lshosts bmgroup bparams busers lsid blaunch",
}


def install(system, folder):
    """Make an idle batch system in `folder`, and return the folder of its commands."""
    (folder / "jobs").mkdir(parents=True)
    program = Path(__file__).with_name("lsf.py" if system == "lsf" else "pbs.py")
    for command in _COMMANDS[system].split():
        words = shlex.join([sys.executable, "-S", "-E", "-B", str(program), str(folder), system, command])
        shim(folder / "bin", command, f'exec {words} "$@"\n')
    return folder / "bin"
