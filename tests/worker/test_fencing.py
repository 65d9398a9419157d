"""A task runs again only when every process of its last attempt is dead."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from distributed import Client

import teamster as tm

from support import PATIENCE, teamster, wait_until, write
from support.drivers import start_driver
from support.tasks import hold, is_running, lines, mark

SITE = {"cores": 2, "memory": "2GB", "reconnect_timeout": "3s"}
TERM = 3.9


def attempt():
    """The first attempt leaves a daemon and waits. A later one returns which processes of the first still exist."""
    if earlier := lines("processes"):
        return [pid for pid in earlier if is_running(pid)]
    subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $! >>processes", shell=True, check=True)
    mark("processes")
    mark("supervisor", os.getppid())
    return hold("started", "release", "first")


def watchdog_of(supervisor):
    return next(child for child in psutil.Process(supervisor).children() if "watchdog" in " ".join(child.cmdline()))


@pytest.fixture(autouse=True)
def _end_leftovers():
    yield
    for pid in lines("processes"):
        with suppress(psutil.Error):
            if psutil.Process(int(pid)).cwd() == os.getcwd():
                os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("frozen", ["the supervisor", "the whole job"])
def test_the_tasks_of_a_frozen_worker_are_killed_before_they_run_again(frozen):
    with tm.Cluster("local", site=SITE) as cluster:
        future = cluster.submit(attempt)
        wait_until(lambda: lines("started"))
        supervisor = int(lines("supervisor")[0])
        others = [watchdog_of(supervisor).pid, *map(int, lines("processes"))]
        for pid in [supervisor, *others] if frozen == "the whole job" else [supervisor]:
            os.kill(pid, signal.SIGSTOP)
        assert future.result(PATIENCE) == []


@pytest.mark.parametrize("killed", ["the supervisor", "the watchdog"])
def test_after_a_kill_the_task_runs_again_without_waiting_for_the_lease(killed):
    with tm.Cluster("local", site=SITE | {"reconnect_timeout": "1h"}) as cluster:
        future = cluster.submit(attempt)
        wait_until(lambda: lines("started"))
        supervisor = int(lines("supervisor")[0])
        os.kill(supervisor if killed == "the supervisor" else watchdog_of(supervisor).pid, signal.SIGKILL)
        assert future.result(PATIENCE) == []


PIPELINE = """
    import teamster as tm
    from support.tasks import hold

    pipeline = tm.Pipeline()
    pipeline.add("slow", hold, "started", "release", "done")
"""
RUN = [sys.executable, "-m", "teamster", "run"]


def test_a_target_outlasts_the_lease_while_its_driver_is_stopped_and_then_dead():
    write("teamster.toml", 'backend = "local"\n[site]\nreconnect_timeout = "3s"\n')
    write("pipeline.py", PIPELINE)
    with start_driver(RUN) as driver:
        (slot,) = wait_until(lambda: lines("started"))
        for number in (signal.SIGSTOP, signal.SIGKILL):
            driver.send_signal(number)
            time.sleep(1.3 * TERM)
            assert is_running(slot)
    with start_driver(RUN) as driver:
        Path("release").touch()
        assert driver.wait(PATIENCE) == 0
    assert len(lines("started")) == 1


@pytest.mark.slurm
def test_a_suspended_job_is_shown_so_and_is_waited_for_beyond_its_lease(slurm):
    write("teamster.toml", 'backend = "slurm"\n[site]\nreconnect_timeout = "12s"\n')
    write("pipeline.py", PIPELINE)
    with start_driver(RUN) as driver:
        wait_until(lambda: lines("started"))
        (job,) = slurm.queue()
        slurm.run("scontrol", "suspend", job)
        time.sleep(21)  # a worker that was only silent would have been given up by now
        assert "suspended by the batch system" in teamster("why").stdout
        slurm.run("scontrol", "resume", job)
        Path("release").touch()
        assert driver.wait(PATIENCE) == 0
    assert len(lines("started")) == 1 and len(slurm.calls("sbatch")) == 1


def test_a_killed_supervisor_is_noticed_though_a_fork_of_it_lives_on():
    def fork():
        if child := os.fork():
            return child
        try:
            for connection in psutil.Process().net_connections():  # so the driver need not wait for silence
                os.close(connection.fd)
            time.sleep(2 * PATIENCE)
        finally:
            os._exit(0)

    with tm.Cluster("local", site=SITE | {"reconnect_timeout": "1h"}) as cluster, Client(cluster) as client:
        child = client.submit(fork).result()
        try:
            future = cluster.submit(attempt)
            wait_until(lambda: lines("started"))
            os.kill(int(lines("supervisor")[0]), signal.SIGKILL)
            assert future.result(PATIENCE) == []
        finally:
            with suppress(ProcessLookupError):  # it may have been ended with its job
                os.kill(child, signal.SIGKILL)
