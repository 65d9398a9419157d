"""Partitions as real sites have them: whole nodes, minimum sizes, access lists, preemption, and other makers' GPUs."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import teamster as tm
from teamster.journal.state import RunState

from support import wait_until
from support.tasks import meet

pytestmark = pytest.mark.slurm


def test_eight_one_core_tasks_share_one_job_on_an_exclusive_partition(slurm, tmp_path):
    with tm.Cluster("slurm", pools={"p": tm.Pool(queue="exclusive")}) as cluster:
        jobs = cluster.using(memory="200MB").map(lambda _: meet(tmp_path / "met", 8, tm.context().job_id), range(8))
        assert len(set(jobs)) == 1 and len(cluster.jobs()) == 1


def test_a_job_has_as_many_nodes_as_its_partition_demands_and_uses_them(slurm, tmp_path):
    with tm.Cluster("slurm", pools={"p": tm.Pool(queue="wide", max_jobs=1)}) as cluster:
        nodes = cluster.map(lambda _: meet(tmp_path / "met", 2, os.environ["SLURMD_NODENAME"]), range(2))
        assert set(nodes) == {"x1", "x2"}


def test_a_partition_that_is_closed_to_the_user_fails_the_pool_unless_another_is_named_too(slurm):
    pools = {"theirs": tm.Pool(queue="restricted"), "either": tm.Pool(queue="restricted,cpu")}
    with tm.Cluster("slurm", pools=pools) as cluster:
        refused = cluster.using(pool="theirs").submit(int)
        assert cluster.using(pool="either").submit(os.getenv, "SLURM_JOB_PARTITION").result() == "cpu"
        with pytest.raises(tm.PoolFailed, match="not permitted to use this partition"):
            refused.result()


def test_the_site_is_asked_about_a_job_that_its_default_partition_cannot_hold(slurm):
    refusal = "node configuration is not available|BadConstraints"  # a busy Slurm queues the job first
    with tm.Cluster("slurm") as cluster, pytest.raises(tm.PoolFailed, match=refusal):
        cluster.using(memory="100GB").submit(int).result()
    slurm.replace("sbatch", 'exec "$real" --partition=bigmem "$@"')
    with tm.Cluster("slurm") as cluster:
        assert cluster.using(memory="100GB").submit(os.getenv, "SLURM_JOB_PARTITION").result() == "bigmem"


def test_a_short_task_asks_for_a_short_job(slurm):
    with tm.Cluster("slurm") as cluster:
        job = cluster.using(duration="1m").submit(lambda: tm.context().job_id).result()
        assert slurm.run("squeue", "-h", "-j", job, "-o", "%l").strip() == "30:00"


def train():
    checkpoint = tm.context().directory / "step"
    if checkpoint.exists():
        return f"resumed from {checkpoint.read_text()}"

    def save(*_):
        time.sleep(12)  # longer than Slurm waits between its last SIGTERM and SIGKILL
        checkpoint.write_text("7")
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    Path("started").touch()
    time.sleep(600)


@pytest.mark.slow
def test_a_preempted_task_has_the_whole_grace_for_its_checkpoint(slurm):
    with tm.Cluster("slurm", pools={"p": tm.Pool(queue="preemptible")}) as cluster:
        future = cluster.submit(train)
        wait_until(Path("started").exists)
        slurm.run("sbatch", "-p", "urgent", "-c", "8", "-o", os.devnull, "--wrap", "true")
        assert future.result() == "resumed from 7"
    (journal,) = Path(".teamster/runs").glob("*/journal.jsonl")
    assert "train was preempted" in journal.read_text()


def test_amd_gpus_are_shared_out(slurm, tmp_path):
    with tm.Cluster("slurm", pools={"p": tm.Pool(queue="amd", cores=2, gpus=2, max_jobs=1)}) as cluster:
        seen = cluster.using(gpus=1).map(lambda _: meet(tmp_path / "met", 2, os.getenv("ROCR_VISIBLE_DEVICES")), "ab")
        assert set(seen) == {"0", "1"}


def test_a_job_that_a_wrapper_makes_exclusive_is_filled_and_the_surplus_is_cancelled(slurm, tmp_path):
    # Only the first job of the array may start, and the site tells nothing of this beforehand.
    slurm.replace("sbatch", 'sed -i "/^#SBATCH --array/s/$/%1/" "$1"; exec "$real" --partition=exclusive "$@"')
    with tm.Cluster("slurm", pools={"p": tm.Pool(max_cores=4, idle_timeout="1s")}) as cluster:

        def hold(_):
            job = meet(tmp_path / "met", 4, tm.context().job_id)
            wait_until((tmp_path / "go").exists)
            return job

        futures = [cluster.using(duration="1m").submit(hold, number) for number in range(8)]
        # Eight jobs were asked for. One more of this size is enough for the four tasks that wait.
        wait_until(lambda: [(job.cores, job.tasks) for job in cluster.jobs()] == [(4, 4), (1, 0)])
        (tmp_path / "go").touch()
        assert len({future.result() for future in futures}) == 1
    (journal,) = Path(".teamster/runs").glob("*/journal.jsonl")
    state = RunState(journal)
    state.catch_up()
    assert sorted(job.cores for job in state.jobs.values()) == [1] * 7 + [4]
