"""Plain Dask on the pools of a real Slurm."""

import os

import dask
import dask.bag as db
import pytest
from distributed import Client, wait

import teamster as tm
from teamster.dask_compat.pool_scheduler import WALLTIME_ENDS
from teamster.scheduler.workers import ConnectedJob
from teamster.tasks.cluster import client_of

from support import wait_until
from support.plain import counted, holders, job, job_after_meeting, pool
from support.tasks import hold, lines

pytestmark = pytest.mark.slurm

CPU = {"queue": "cpu", "cores": 1, "memory": "1GB"}
GPU = {"queue": "gpu", "cores": 4, "memory": "1GB", "gpus": 1}


@pytest.fixture(autouse=True)
def _dask_checks_itself():
    with dask.config.set({"distributed.scheduler.validate": True}):
        yield


def on_scheduler(cluster, look):
    return client_of(cluster).ask_engine(lambda engine: look(engine.scheduler))


def test_gpu_tasks_spread_over_late_jobs_and_start_no_cpu_job(slurm, tmp_path):
    with tm.Cluster("slurm", pools={"cpu": CPU, "gpu": GPU | {"max_jobs": 4}}) as cluster, Client(cluster) as client:
        cluster.scale(1, "gpu")
        client.wait_for_workers(1)
        cluster.adapt()
        data = dask.delayed({"in the": "graph"}, traverse=False)
        with dask.annotate(resources={"GPU": 1}):
            calls = [dask.delayed(job_after_meeting)(tmp_path / "met", 3, data, n) for n in range(8)]
            bag = db.from_sequence(range(4), npartitions=4).map(pool)
        assert len(set(dask.compute(*calls))) >= 3
        assert client.compute(bag).result() == ["gpu"] * 4
        assert {each.pool for each in cluster.jobs()} == {"gpu"}
    assert all("--partition=gpu" in script.read_text() for script in client_of(cluster).folder.jobs.glob("*.sh"))
    assert slurm.queue() == {}


def test_tasks_that_ask_for_nothing_keep_dasks_queue_and_stay_off_special_workers(slurm, tmp_path):
    import dask.array as da

    pools = {"big": CPU | {"memory": "2GB"}, "cpu": CPU, "disk": CPU | {"memory": "500MB", "tags": {"scratch": 1}}}
    with tm.Cluster("slurm", pools=pools) as cluster, Client(cluster) as client:
        tagged = client.submit(pool, resources={"scratch": 1})
        assert tagged.result() == "disk"
        cluster.scale(1, "cpu")
        held = client.map(hold, [tmp_path / "started"] * 50, [tmp_path / "go"] * 50, range(50))
        wait_until(lambda: lines(tmp_path / "started") and on_scheduler(cluster, lambda it: len(it.queued)) == 48)
        assert "49 tasks" in cluster.why()
        (tmp_path / "go").touch()
        assert client.gather(held) == list(range(50))
        assert set(client.gather(client.map(pool, [tagged] * 10, range(10)))) == {"cpu"}
        shuffled = da.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p").persist()
        wait(shuffled)
        assert holders(client, shuffled) == holders(client, held)
        assert sorted(each.pool for each in cluster.jobs()) == ["cpu", "disk"]


def test_what_no_pool_can_run_fails_with_all_that_depends_on_it(slurm):
    pools = {"cpu": CPU | {"setup": "module-that-is-missing"}, "gpu": GPU}
    with tm.Cluster("slurm", pools=pools) as cluster, Client(cluster) as client:
        for resources, words in [
            ({"TPU": 1}, "has no tag 'TPU'"),
            ({"GPU": 2}, "at most 1 GPU"),
            ({"pool-gpus": 1}, "did you mean 'gpu'"),
            ({"pool-cpu": 1, "pool-gpu": 1}, "name only one"),
        ]:
            with pytest.raises(tm.NoPoolFits, match=words):
                client.submit(str, client.submit(int, resources=resources, pure=False)).result()
        assert slurm.calls("sbatch") == []
        for attempt in (lambda: client.gather(client.map(abs, range(20))), lambda: client.scatter(1)):
            with pytest.raises(tm.PoolFailed, match="module-that-is-missing"):
                attempt()


def test_demand_follows_the_durations_that_dask_knows(slurm):
    durations = {"distributed.scheduler.default-task-durations": {"abs": "1ms", "hex": "1h"}}
    pools = {name: CPU | {"queue": "closed"} for name in ("cpu", "other")}
    with dask.config.set(durations), tm.Cluster("slurm", pools=pools) as cluster, Client(cluster) as client:
        short, long = client.map(abs, range(500)), client.map(hex, range(20), resources={"pool-other": 1})
        wait_until(lambda: len(slurm.queue()) >= 21)
        assert (len(cluster.jobs("cpu")), len(cluster.jobs("other"))) == (1, 20)
        client.cancel([*short, *long])
        wait_until(lambda: "Dask tasks" not in cluster.why())
    assert slurm.queue() == {}


def test_idle_jobs_leave_their_results_to_the_last_which_stays(slurm, tmp_path):
    with tm.Cluster("slurm", pools={"cpu": CPU | {"idle_timeout": "0s"}}) as cluster, Client(cluster) as client:
        cluster.scale(2)
        client.wait_for_workers(2)
        data = [client.scatter(f"on {address}", workers=[address]) for address in client.nthreads()]
        results = [client.submit(counted, tmp_path / "log", each) for each in data]
        values = client.gather(results)
        cluster.adapt()
        wait_until(lambda: len(slurm.queue()) == 1)
        assert client.gather(results) == client.gather(data) == values
        wait_until(lambda: [each.state for each in cluster.jobs()] == ["running"])
        assert len(lines(tmp_path / "log")) == 2
        del data, results
        wait_until(lambda: not slurm.queue())
    assert len(slurm.calls("sbatch")) == 1
    assert client_of(cluster).folder.journal.read_text().count('"draining"') <= 4  # no going to and fro


@pytest.fixture
def ageing(monkeypatch):
    """By id, the seconds that jobs are to seem to have left."""
    left, real = {}, ConnectedJob.time_left
    monkeypatch.setattr(
        ConnectedJob,
        "time_left",
        lambda self, now: (now > self.joined and left.get(self.job.id)) or real(self, now),
    )
    return left


def test_a_job_near_its_walltime_hands_over_its_results_and_unstarted_tasks(slurm, tmp_path, ageing):
    with tm.Cluster("slurm", pools={"cpu": CPU | {"max_jobs": 2}}) as cluster, Client(cluster) as client:
        data = client.scatter("only here")
        old = client.submit(job, data).result()
        cluster.scale(1)
        running = client.submit(hold, tmp_path / "started", tmp_path / "go", "whole")
        wait_until(lambda: lines(tmp_path / "started"))
        next_up = client.submit(job, "after")
        wait_until(lambda: sum(map(len, client.processing().values())) == 2)
        (first_holder,) = holders(client, [data])
        ageing[old] = 1
        assert next_up.result() != old
        wait_until(lambda: first_holder not in holders(client, [data]))
        (tmp_path / "go").touch()
        wait_until(lambda: old not in slurm.queue())
        assert client.gather([data, running]) == ["only here", "whole"] and len(lines(tmp_path / "started")) == 1
        cluster.scale(0)
        wait_until(lambda: not slurm.queue())


def test_a_job_with_no_successor_works_on_and_a_task_that_outlasts_every_job_fails(slurm, tmp_path, ageing):
    with tm.Cluster("slurm", pools={"cpu": CPU | {"max_jobs": 1}}) as cluster, Client(cluster) as client:
        data = client.scatter("nowhere to go")
        only = client.submit(job, data).result()
        ageing[only] = 100
        wait_until(lambda: "max_jobs of 1" in cluster.why())
        assert client.submit(job, data, "again").result() == only
        endless = client.submit(hold, tmp_path / "started", tmp_path / "never")
        for attempt in range(1, WALLTIME_ENDS + 1):
            wait_until(lambda attempt=attempt: len(lines(tmp_path / "started")) == attempt)
            (current,) = cluster.jobs()
            ageing[current.id] = 1
            wait_until(lambda: on_scheduler(cluster, lambda it: bool(it.out_of_time)))
            slurm.run("scancel", current.id)
        with pytest.raises(tm.TaskDied, match="longer `walltime`") as death:
            endless.result()
        assert death.value.cause == "walltime"


def test_processes_split_a_jobs_cores_memory_and_gpus_and_come_back_after_a_restart(slurm):
    pools = {"gpu": GPU | {"gpus": 2, "processes": 2, "tags": {"scratch": 1}}}
    with tm.Cluster("slurm", pools=pools) as cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        for worker in client.scheduler_info()["workers"].values():
            assert (worker["nthreads"], worker["memory_limit"]) == (2, 2**29)
            assert worker["resources"] == {"GPU": 1, "scratch": 1, "pool-gpu": 2}
        assert sorted(client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).values()) == ["0", "1"]
        assert client.submit(pool).result() == "gpu"  # the only pool takes any task
        (old,) = slurm.queue()
        cluster.scale(1)
        client.restart()
        assert len(client.nthreads()) == 2 and client.submit(job).result() != old
        wait_until(lambda: len(slurm.queue()) == 1)
