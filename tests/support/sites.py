"""The five batch systems, as tests of the backends meet them."""

import os
import pwd
import time
from pathlib import Path

import pytest

from teamster.backends.base import JobRequest

from support import stand_ins, wait_until

LIVE = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("slurm", "sge", "htcondor")]
EVERY = [*LIVE, "pbs", "torque", "lsf"]
QUEUES = {"sge": {name: f"{name}.q" for name in ("cpu", "gpu", "closed")}, "htcondor": {}}


def queue(system, name):
    return QUEUES[system].get(name) if system in QUEUES else name


def backend_name(system):
    return "pbs" if system == "torque" else system


def set_up(system, tmp_path, monkeypatch):
    """Make `system` the only one that answers, and return a folder that its jobs can use."""
    if system != "sge":
        monkeypatch.setenv("SGE_ROOT", str(tmp_path / "no-grid-engine"))
    if system in ("pbs", "torque", "lsf"):
        monkeypatch.setenv("PATH", f"{stand_ins.install(system, tmp_path / system)}:{os.environ['PATH']}")
    folder = tmp_path / "work"
    if system == "htcondor":
        folder = Path(os.environ["TESTBED_HTCONDOR_JOBS"]) / os.urandom(4).hex()
    folder.mkdir()
    if user := job_user(system):
        os.chown(folder, user["user"], user["group"])
    monkeypatch.chdir(folder)
    return folder


def job_user(system):
    """Arguments for `subprocess` to run as the jobs' user: HTCondor takes none from root."""
    if system != "htcondor" or os.geteuid():
        return {}
    user = pwd.getpwnam("condortest")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def request(folder=Path("/work"), **settings):
    settings = {"tag": "tm-0123abcd-7", "command": ("worker",), "directory": folder, "log_folder": folder} | settings
    return JobRequest(**settings)


class Jobs:
    """Shell commands as jobs, straight through a backend."""

    def __init__(self, backend, folder):
        self.backend, self.folder, self.requests = backend, folder, {}

    def submit(self, shell="true", folder=None, **settings):
        folder = folder or self.folder
        settings.setdefault("tag", f"tm-{os.urandom(4).hex()}-1")
        made = request(folder, command=("/bin/sh", "-c", shell), **settings)
        script = folder / f"{made.tag}.sh"
        script.write_text(self.backend.script(made))
        ids = self.backend.submit(made, script)
        self.requests |= {job: (made, index) for index, job in enumerate(ids)}
        return ids

    def log(self, job):
        file = self.backend.log_file(*self.requests[job])
        return file.read_text() if file.exists() else ""

    def wait_for_log(self, job, text):
        wait_until(lambda: text in self.log(job))
        return self.log(job)

    def alive(self):
        return {job.id: job for job in self.backend.poll() if job.id in self.requests and job.state != "ended"}

    def wait_for(self, condition):
        """Poll until `condition` holds for the jobs that are alive, and return them."""
        return wait_slowly(lambda: condition(alive := self.alive()) and [alive])[0]


def wait_slowly(condition):
    """For conditions that cost a command to test."""
    return wait_until(lambda: condition() or time.sleep(0.5))
