"""One suite for every backend: on the live testbeds, and on the stand-ins for PBS and LSF."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT, python, write
from support.sites import LIVE, job_user, queue

SYSTEMS = [*LIVE, "pbs", "lsf"]


def conform(system, pools, *checks, env=None):
    lines = [f'backend = "{system}"']
    for name, settings in pools.items():
        lines += [f"[pools.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items() if value)]
    write("teamster.toml", "\n".join(lines))
    # If it hangs, it shows where before the test's own time is up.
    command = ["timeout", "-s", "ABRT", "270", sys.executable, "-X", "faulthandler", "-m", "teamster.conformance"]
    done = subprocess.run([*command, *checks], env=env, capture_output=True, text=True, **job_user(system))
    expected = sorted(f"ok      {check}" for check in (*checks, "empty queue"))
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, expected), done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_the_backend_conforms(system, folder):
    pools = {
        "cpu": {"queue": queue(system, "cpu"), "cores": 1, "memory": "400MB"},
        "gpu": {"queue": queue(system, "gpu"), "cores": 2, "memory": "400MB", "gpus": 1},
        "waiting": {"queue": queue(system, "closed"), "options": system == "htcondor" and "requirements = false"},
    }
    conform(system, pools, "routing", "array", "memory", "walltime", "setup")


@pytest.mark.xdist_group("limited")
@pytest.mark.parametrize("system", SYSTEMS)
def test_the_backend_stays_within_a_submit_limit(system, folder):
    if system in ("sge", "htcondor"):
        with limited_instance(system) as env:
            conform(system, {"limited": {"max_jobs": 3, "max_memory": "1GB"}}, "limit", env=env)
    else:
        conform(system, {"limited": {"queue": "limited", "max_jobs": 5 if system == "slurm" else 3}}, "limit")


@contextlib.contextmanager
def limited_instance(system):
    """The variables for a second testbed that takes two jobs from a user, since the limit binds all of its queues."""
    if os.geteuid():
        pytest.skip("only root can start a second testbed")
    state = Path(tempfile.mkdtemp(prefix=f"limited-{system}-", dir="/var/tmp"))
    state.chmod(0o755)
    if system == "htcondor":
        (state / "prefix").symlink_to(Path(os.environ["CONDOR_CONFIG"]).with_name("prefix"))
    own = {f"TESTBED_{system.upper()}_DIR": str(state), f"TESTBED_{system.upper()}_PORT": str(two_free_ports())}

    def testbed(line):
        command = ["bash", "-c", line, ROOT / "testbed" / system]
        env = os.environ | own | {"MAX_JOBS_PER_OWNER": "2"}
        return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    try:
        testbed('"$0" up' + ' && "$0" limit max_u_jobs 2' * (system == "sge"))
        yield dict(entry.split("=", 1) for entry in testbed('eval "$("$0" env)" && env -0').split("\0") if entry)
    finally:
        testbed('"$0" down')
        shutil.rmtree(state)


def two_free_ports():
    """Below those that the kernel hands out, so that no connection takes them first."""
    for port in range(21000 + os.getpid() % 4000 * 2, 32000, 2):
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port
    raise AssertionError("no ports are free")


@pytest.mark.parametrize("system", ["lsf"])
def test_a_backend_from_an_entry_point_is_found_and_its_fault_is_shown(system, folder):
    write(
        "theirs.py",
        """
        from teamster.backends.lsf import Lsf

        class Theirs(Lsf):
            name = "theirs"

            def cancel(self, ids):
                super().cancel([job.id for job in self.poll()])
        """,
    )
    write("theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1\n")
    write("theirs-1.dist-info/entry_points.txt", "[teamster.backends]\ntheirs = theirs:Theirs\n")
    write("teamster.toml", 'backend = "theirs"\n[pools.waiting]\nqueue = "closed"\n')
    done = python("-m", "teamster.conformance", check=False)
    assert done.returncode == 1
    assert "skipped routing: there is no pool cpu or gpu" in done.stdout
    assert "FAILED  array: Violation: set() are left" in done.stdout
