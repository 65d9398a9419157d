"""A pipeline on a Slurm of its own, while everything that can go wrong does.

TEAMSTER_CHAOS="2000:1" runs the long form: so many branches, with that seed.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import teamster as tm

from support import PATIENCE, ROOT, wait_until, write
from support.drivers import start_driver
from support.tasks import lines

BRANCHES, SEED = map(int, os.environ.get("TEAMSTER_CHAOS", "300:0").split(":"))
ROUNDS = max(BRANCHES // 400, 1)

PIPELINE = f"""
    import os, time
    import teamster as tm

    def square(n):
        with open("started", "a") as log:
            print(n, os.getpid(), os.getppid(), tm.context().job_id, file=log)
        while n >= int(os.readlink("allowed")):
            time.sleep(0.05)
        time.sleep(0.02)
        return n * n

    pipeline = tm.Pipeline()
    squares = pipeline.add("squares", square, tm.each(list(range({BRANCHES}))))
    pipeline.add("total", sum, squares)
"""


@pytest.fixture
def own_slurm(monkeypatch):
    """Returns a function that runs the testbed's script."""
    if os.geteuid() != 0:
        pytest.skip("starting a second Slurm testbed needs root")
    state = tempfile.mkdtemp(prefix="testbed-chaos-", dir="/var/tmp")
    os.chmod(state, 0o755)
    monkeypatch.setenv("TESTBED_SLURM_DIR", state)
    monkeypatch.setenv("TESTBED_SLURM_PORT", "16870")
    monkeypatch.setenv("SLURM_CONF", f"{state}/etc/slurm.conf")

    def testbed(verb):
        subprocess.run([ROOT / "testbed/slurm", verb], check=True, stdout=subprocess.DEVNULL)

    try:
        testbed("up")
        yield testbed
    finally:
        testbed("down")
        shutil.rmtree(state)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def allow(count):
    """Branches from `count` on wait. So the run lasts exactly as long as the faults do, on any machine."""
    os.symlink(str(count), "allowed.new")
    os.replace("allowed.new", "allowed")


def kill(pid):
    with suppress(psutil.Error):
        process = psutil.Process(int(pid))
        if Path(process.cwd()) == Path.cwd():  # the pid still belongs to this run
            process.send_signal(signal.SIGKILL)


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.timeout(600 * ROUNDS)
def test_every_value_is_right_and_the_queue_empty_whatever_is_killed(own_slurm):
    write("teamster.toml", 'backend = "slurm"\n[pools.cpu]\ncores = 2\nmemory = "600MB"\nmax_jobs = 3')
    write("pipeline.py", PIPELINE)
    chance = random.Random(SEED)
    faults = ["slot", "worker", "cancel", "requeue", "controller", "driver"] * ROUNDS
    chance.shuffle(faults)
    allow(0)

    with ExitStack() as drivers, open("output", "w") as output:

        def run():
            command = [sys.executable, "-m", "teamster", "run"]
            return drivers.enter_context(start_driver(command, stdout=output, stderr=output))

        driver = run()
        for turn, fault in enumerate(faults):
            floor = BRANCHES * turn // len(faults)
            allow(BRANCHES * (turn + 1) // len(faults) - 6)

            def victims(floor=floor, driver=driver):
                assert driver.poll() is None, Path("output").read_text()
                return [line.split() for line in lines("started") if int(line.split()[0]) >= floor + 10]

            _, slot, worker, job = chance.choice(wait_until(victims, 2 * PATIENCE)[-4:])
            if fault in ("slot", "worker"):
                kill(slot if fault == "slot" else worker)
            elif fault == "cancel":
                slurm("scancel", job)
            elif fault == "requeue":
                slurm("scontrol", "update", f"JobId={job}", "Requeue=1")
                slurm("scontrol", "requeue", job)
            elif fault == "controller":
                own_slurm("stop-controller")
                kill(worker)
                time.sleep(12)  # the length of the outage: a command gives up after nine seconds
                own_slurm("up")
            else:
                driver.kill()
                driver.wait()
                driver = run()
        allow(BRANCHES)
        assert driver.wait(3 * PATIENCE) == 0, Path("output").read_text()

    assert tm.read("squares") == [n * n for n in range(BRANCHES)]
    assert tm.read("total") == sum(n * n for n in range(BRANCHES))
    assert slurm("squeue", "-h") == ""
    repeats = len(lines("started")) - BRANCHES
    print(f"{len(faults)} faults, {repeats} calls repeated")
    assert 0 < repeats < BRANCHES / 2
