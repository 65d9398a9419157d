"""The Cluster's own promises on a real Slurm: routing, arrays, keys and an empty queue."""

import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import teamster as tm

from support import PATIENCE, wait_until, write
from support.drivers import start_driver
from support.tasks import lines, meet

pytestmark = pytest.mark.slurm

POOLS = {
    "cpu": tm.Pool(queue="cpu", cores=1, memory="500MB"),
    "big": tm.Pool(queue="bigmem", max_memory="256GB"),
    "gpu": tm.Pool(queue="gpu", cores=2, memory="1GB", gpus=1),
}


def place():
    return os.environ.get("SLURM_JOB_PARTITION"), tm.context().pool, len(tm.context().gpus)


def test_each_task_lands_in_its_own_queue_and_ready_ones_share_an_array(slurm, tmp_path):
    with tm.Cluster("slurm", pools=POOLS) as cluster:
        assert len(set(cluster.map(lambda _: meet(tmp_path / "met", 3, tm.context().job_id), range(3)))) == 3
        assert len(slurm.calls("sbatch")) == 1
        assert cluster.using(memory="100GB").submit(place).result() == ("bigmem", "big", 0)
        assert cluster.using(gpus=1).submit(place).result() == ("gpu", "gpu", 1)
        assert cluster.using(pool="driver").submit(place).result() == (None, "driver", 0)
        assert set(cluster.map(lambda _: place(), range(50))) == {("cpu", "cpu", 0)}
        assert not [call for call in slurm.calls("squeue") if re.search(r" (-j|--jobs)", call)]
    assert slurm.queue() == {}


def test_a_task_that_fits_no_pool_fails_before_any_job(slurm):
    with tm.Cluster("slurm", pools=POOLS) as cluster:
        with pytest.raises(tm.NoPoolFits, match="'big' has at most 256GB"):
            cluster.using(memory="1TB").submit(int).result()
        with pytest.raises(tm.NoPoolFits, match="at most 8 cores in queue 'bigmem'"):
            list(cluster.using(cores=9).map(abs, [1]))
    assert slurm.calls("sbatch") == []


def test_a_task_that_names_several_pools_runs_where_there_is_room_first(slurm):
    pools = {"shut": tm.Pool(queue="closed", cores=1), "open": tm.Pool(queue="cpu", cores=1)}
    with tm.Cluster("slurm", pools=pools) as cluster:
        assert cluster.using(pool=["shut", "open"]).submit(place).result() == ("cpu", "open", 0)
    assert slurm.queue() == {}


def test_keys_are_the_users_alone_in_no_script_and_gone_at_the_end(slurm):
    with tm.Cluster("slurm") as cluster:
        command_line = cluster.submit(lambda: Path(f"/proc/{os.getppid()}/cmdline").read_text()).result()
        (run,) = Path(".teamster/runs").iterdir()
        secret = (run / "keys/key.pem").read_text().splitlines()[1]
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (run / "keys", run / "keys/key.pem")]
    assert modes == [0o700, 0o600] and not (run / "keys").exists()
    others = [path.read_text() for path in run.rglob("*") if path.is_file()]
    assert len(others) > 5 and not any(secret in text for text in (command_line, *others))


DRIVER = """
    import sys, teamster as tm
    from support.tasks import hold

    cluster = tm.Cluster("slurm", pools={"open": tm.Pool(cores=1), "shut": tm.Pool(queue="closed", cores=1)})
    def work():
        cluster.scale(3, pool="shut")
        running = cluster.submit(hold, "started", "never")
        sys.stdin.readline()
        raise KeyError("the user's own mistake")
    if sys.argv[1] == "with":
        with cluster:
            work()
    else:
        work()
"""


@pytest.mark.parametrize(
    ("style", "ending"), [("with", signal.SIGINT), ("with", None), ("bare", signal.SIGTERM), ("with", signal.SIGHUP)]
)
def test_the_queue_is_empty_however_the_program_ends(slurm, style, ending):
    command = [sys.executable, write("driver.py", DRIVER), style]
    with start_driver(command, stdin=subprocess.PIPE) as driver:
        wait_until(lambda: lines("started") and len(slurm.queue()) == 4)
        if ending:
            os.killpg(driver.pid, ending)
            driver.wait(PATIENCE)
        errors = driver.communicate("\n", PATIENCE)[1]
    assert slurm.queue() == {}
    assert driver.returncode == {None: 1, signal.SIGINT: -signal.SIGINT}.get(ending, 128 + (ending or 0))
    assert "distributed" not in errors and "asyncio" not in errors
