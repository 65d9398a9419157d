"""Jobs that outlive their driver: orphans, `keep`, and `teamster cancel`."""

import json
import sys
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline.loading import load_pipeline

from support import PATIENCE, teamster, wait_until, write
from support.drivers import start_driver
from support.tasks import is_running, lines

pytestmark = pytest.mark.slurm

CONFIG = """
    backend = "slurm"
    [pools.open]
    cores = 2
    memory = "1GB"
    max_jobs = 1
    [pools.shut]
    queue = "closed"
    cores = 1
    memory = "2GB"
"""
PIPELINE = """
    import os, time
    import teamster as tm

    def slow(name):
        with open(f"{name}.ran", "a") as log:
            print(os.getpid(), file=log)
        while not os.path.exists(f"{name}.go"):
            time.sleep(0.02)
        return name, tm.context().job_id

    pipeline = tm.Pipeline()
    pipeline.add("first", slow, "first")
    pipeline.add("second", slow, "second")
"""
RUN = [sys.executable, "-m", "teamster", "run"]
PENDING_TOO = """
    import teamster as tm
    from support.tasks import hold

    with tm.Cluster() as cluster:
        cluster.scale(2, pool="shut")
        cluster.submit(hold, "started", "never").result()
"""


@pytest.fixture(autouse=True)
def _project():
    write("teamster.toml", CONFIG)
    write("pipeline.py", PIPELINE)
    write("driver.py", PENDING_TOO)


def ids(cluster):
    return {job.id for job in cluster.jobs()}


def test_after_a_run_with_keep_the_next_has_the_same_jobs_fresh_slots_and_submits_nothing(slurm):
    with tm.Cluster(keep="30m") as cluster:
        cluster.scale(2, pool="shut")
        job, pid = cluster.submit(lambda: (tm.context().job_id, __import__("os").getpid())).result()
        kept = wait_until(lambda: len(ids(cluster) - {None}) == 3 and ids(cluster))
    assert set(slurm.queue()) == kept
    submissions = len(slurm.calls("sbatch"))

    with tm.Cluster() as cluster:
        assert cluster.submit(lambda: tm.context().job_id).result() == job
        assert ids(cluster) == kept
        wait_until(lambda: not is_running(pid))
    assert len(slurm.calls("sbatch")) == submissions and slurm.queue() == {}
    assert not list(Path(".teamster").glob("runs/*/lease.*"))


def test_a_pipeline_keeps_its_jobs_for_new_code_but_not_for_a_changed_pool(slurm):
    Path("first.go").touch()
    teamster("run", "first", "--keep", "30m")
    (job,) = slurm.queue()
    write("pipeline.py", PIPELINE.replace("return name,", "return name.upper(),"))
    teamster("run", "first", "--keep", "30m")
    assert tm.read("first") == ("FIRST", job) and len(slurm.calls("sbatch")) == 1

    write("pipeline.py", PIPELINE.replace("return name,", "return name.title(),"))
    write("teamster.toml", CONFIG.replace('"1GB"', '"900MB"'))
    teamster("run", "first")
    assert tm.read("first")[1] != job and slurm.queue() == {}


def test_kept_jobs_leave_when_their_time_is_up(slurm):
    with tm.Cluster(keep="2s") as cluster:
        cluster.submit(int).result()
    wait_until(lambda: not slurm.queue())
    assert slurm.calls("scancel") == []


def test_after_a_crash_targets_that_finished_or_still_run_are_not_computed_again(slurm):
    with start_driver([*RUN, "--keep", "30m"]):
        wait_until(lambda: lines("first.ran") and lines("second.ran"))
    Path("first.go").touch()
    wait_until(lambda: load_pipeline(Path("pipeline.py")).outdated() == ["second"])
    with start_driver(RUN) as successor:
        wait_until(
            lambda: any("still running" in path.read_text() for path in Path(".teamster").glob("runs/*/journal*"))
        )
        Path("second.go").touch()
        assert successor.wait(PATIENCE) == 0
    assert (len(lines("first.ran")), len(lines("second.ran")), len(slurm.calls("sbatch"))) == (1, 1, 1)
    assert tm.read("second")[0] == "second" and slurm.queue() == {}


@pytest.mark.slow
def test_the_jobs_of_a_killed_driver_store_their_targets_and_end_by_themselves(slurm):
    with start_driver([sys.executable, "driver.py"]) as plain, start_driver([*RUN, "first"]):
        wait_until(lambda: lines("started") and lines("first.ran") and len(slurm.queue()) == 4)
        assert plain.poll() is None
    wait_until(lambda: not is_running(lines("started")[0]))
    Path("first.go").touch()
    for job in [job for job, state in slurm.queue().items() if state == "PENDING"]:
        slurm.run("scontrol", "update", f"JobId={job}", "Partition=cpu")
    wait_until(lambda: not slurm.queue(), patience=2 * PATIENCE)
    submissions = len(slurm.calls("sbatch"))
    teamster("run", "first")
    assert tm.read("first")[0] == "first" and len(lines("first.ran")) == 1
    assert len(slurm.calls("sbatch")) == submissions and slurm.calls("scancel") == []


def test_cancel_takes_a_dead_runs_jobs_a_live_ones_only_by_name_and_never_anothers(slurm):
    stranger = slurm.run("sbatch", "--parsable", "-p", "closed", "-J", "tm-00000000-1", "--wrap", "true").strip()
    with start_driver([sys.executable, "driver.py"]) as live:
        living = wait_until(lambda: len(slurm.queue()) == 4 and lines("started") and set(slurm.queue()))
        with start_driver([sys.executable, "driver.py"]):
            everything = wait_until(lambda: len(slurm.queue()) == 7 and lines("started")[1:] and set(slurm.queue()))

        answer = json.loads(teamster("cancel", "--json").stdout)
        assert [set(jobs) for jobs in answer["cancelled"].values()] == [everything - living]
        assert set(slurm.queue()) == living

        assert "Cancelled 3 jobs" in teamster("cancel", *answer["live"]).stdout
        assert "cancelled with `teamster cancel`" in live.communicate(timeout=PATIENCE)[1]
    assert set(slurm.queue()) == {stranger}
    assert teamster("cancel").stdout == "No jobs were left.\n"
    assert teamster("cancel", "nonsense", check=False).returncode == 2
