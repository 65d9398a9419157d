"""The site testbed: real Slurm on a login host and four nodes, used by ordinary users."""

import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from support import PATIENCE, ROOT, write

STATE = Path(os.environ.get("TESTBED_SITE_DIR", "/var/tmp/testbed-site"))
NODES = ("c1", "c2", "c3", "c4")


def _testbed(*arguments):
    return [str(ROOT / "testbed" / "site"), *arguments]


def is_up():
    return STATE.is_dir() and subprocess.run(_testbed("on", "login", "true"), capture_output=True).returncode == 0


@contextmanager
def borrow_site():
    """The whole site for one test, which may cut and crash its hosts. It is put back in order afterwards."""
    with open(STATE / "tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        site = Site()
        try:
            yield site
        finally:
            site.clean_up()


class Site:
    """A new project of alice's, set to use Slurm, and the hosts around it.

    `project` is its path on the hosts. `disk` is the same folder as the test sees it, with no lag.
    """

    def __init__(self):
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.project = Path("/srv/alice", name)
        self.disk = STATE / "disk/shared/alice" / name
        self._processes = []
        self._cut = set()
        self._needs_up = False
        self.run(f"mkdir {self.project}", folder="/")
        self.write("teamster.toml", 'backend = "slurm"\n')

    def write(self, name, text):
        self._give_to_alice(write(self.disk / name, text))

    def copy(self, *files):
        for file in files:
            self._give_to_alice(Path(shutil.copy(file, self.disk)))

    def _give_to_alice(self, path):
        owner = self.disk.stat()
        while path != self.disk:
            os.chown(path, owner.st_uid, owner.st_gid)
            path = path.parent

    def start(self, command, *, host="login", user="alice", folder=None, env=None):
        """Start a shell command in the project. Its output and errors are both on the process's `stdout`."""
        exports = "".join(f"export {name}={shlex.quote(str(value))}; " for name, value in (env or {}).items())
        script = f"cd {shlex.quote(str(folder or self.project))} || exit; {exports}{command}"
        process = subprocess.Popen(
            _testbed("on", host, user, "bash", "-c", script),
            env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def finish(self, process, check=True):
        """Wait for a command that was started, and return what it printed."""
        output, _ = process.communicate(timeout=2 * PATIENCE)
        assert not check or process.returncode == 0, f"{process.args[-1]} exited with {process.returncode}:\n{output}"
        return output

    def run(self, command, *, check=True, **where):
        return self.finish(self.start(command, **where), check)

    def queue(self):
        """The state of each job that was submitted from the project, by id."""
        rows = (line.split("|", 2) for line in self.run("squeue -h -r -o '%i|%T|%Z'", folder="/").splitlines())
        return {job: state for job, state, directory in rows if Path(directory).is_relative_to(self.project)}

    def cut(self, host):
        self._cut.add(host)
        self._control("cut", host)

    def mend(self, host):
        self._cut.discard(host)
        self._control("mend", host)

    def crash(self, host):
        self._cut.discard(host)
        self._needs_up = True
        self._control("crash", host)

    def boot(self, host):
        self._control("boot", host)

    def raise_firewall(self):
        """From the nodes, the login host then accepts only ssh and Slurm."""
        self._needs_up = True
        self._control("up", "--firewall")

    def _control(self, *arguments):
        done = subprocess.run(_testbed(*arguments), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def clean_up(self):
        for process in self._processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            process.stdout.close()
        for host in list(self._cut):
            self.mend(host)
        if self._needs_up:
            self._control("up")
        if jobs := self.queue():
            self.run(f"scancel {' '.join(jobs)}", user="root", folder="/")
