"""Finding the real schedulers that `testbed/NAME up` has started."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from support import ROOT, shim

_PROBES = {"slurm": "scontrol ping", "sge": "qconf -sh", "htcondor": "condor_q"}


@functools.cache
def environment_of(name):
    """The variables that the testbed's clients need, or None if it is not running."""
    state = Path(os.environ.get(f"TESTBED_{name.upper()}_DIR", f"/var/tmp/testbed-{name}"))
    if not state.is_dir():
        return None
    script = f'eval "$("$0" env)" && timeout 60 {_PROBES[name]} >/dev/null 2>&1 && env -0'
    done = subprocess.run(["bash", "-c", script, ROOT / "testbed" / name], capture_output=True, text=True)
    if done.returncode:
        return None
    variables = dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
    return {key: value for key, value in variables.items() if os.environ.get(key) != value}


class SlurmSpy:
    """The testbed as one test sees it: only the jobs started from its folder, and every command that it ran."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.shims = folder / "shims"
        self._log = folder / "slurm-commands.log"
        self._log.touch()
        self.real = {
            name: shutil.which(name)
            for name in ["sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol", "sacctmgr"]
        }
        for name in self.real:
            self.replace(name, 'exec "$real" "$@"')
        monkeypatch.setenv("PATH", f"{self.shims}:{os.environ['PATH']}")

    def replace(self, name, body):
        """Stand in for a command with a shell script, in which `$real` is the command itself."""
        draft = shim(self.shims, f".{name}", f'real={self.real[name]}\necho "{name} $*" >>"{self._log}"\n{body}\n')
        draft.replace(self.shims / name)

    def calls(self, name=""):
        return [line for line in self._log.read_text().splitlines() if line.startswith(name)]

    def run(self, name, *arguments):
        return subprocess.run([self.real[name], *arguments], capture_output=True, text=True, check=True).stdout

    def queue(self):
        """The state of each job by id."""
        # The folder of another test's job may have a line break in its name.
        rows = re.findall(r"^(\d[\d_]*)\|(\w+)\|(.*)", self.run("squeue", "-h", "-r", "-o", "%i|%T|%Z"), re.M)
        return {job: state for job, state, directory in rows if Path(directory).is_relative_to(self.folder)}

    def cancel_all(self):
        if left := self.queue():
            self.run("scancel", *left)
