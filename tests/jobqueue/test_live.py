"""Scripts written for dask-jobqueue, on the real Slurm and Grid Engine."""

import asyncio
import getpass
import os
import re
import socket
import subprocess
import textwrap

import dask
import dask.bag as db
import pytest
from distributed import Client, SchedulerPlugin

import teamster as tm
from teamster.jobqueue import SGECluster, SLURMCluster

from support import python, sites, wait_until, write
from support.plain import job

QUEUES = {"SLURMCluster": "cpu", "SGECluster": "cpu.q"}
SCRIPTS = {
    "fixed scale, with a dataframe": """
        import dask.dataframe as dd, pandas as pd

        cluster = CLUSTER(queue="QUEUE", cores=2, processes=2, memory="2GB", walltime="00:10:00")
        cluster.scale(2)
        client = Client(cluster)
        client.wait_for_workers(2)
        for worker in client.scheduler_info()["workers"].values():
            assert worker["nthreads"] == 1 and abs(worker["memory_limit"] - 10**9) < 2**20
        table = dd.from_pandas(pd.DataFrame({"key": [n % 3 for n in range(99)], "one": 1}), npartitions=4)
        assert table.shuffle("key").groupby("key").one.sum().compute().tolist() == [33] * 3
        client.close()
        cluster.close()
    """,
    "adaptive, with an array": """
        import time
        import dask.array as da

        with CLUSTER(queue="QUEUE", cores=1, memory="1GB") as cluster, Client(cluster) as client:
            cluster.adapt(minimum=0, maximum=2, interval="100ms")
            x = da.ones((200, 200), chunks=50)
            assert (x + x.T).mean().compute() == 2
            while cluster.workers:
                time.sleep(0.1)
    """,
    "YAML only": """
        import os

        cluster = CLUSTER()
        cluster.scale(jobs=1)
        client = cluster.get_client()
        assert client.submit(os.getenv, "FROM_YAML").result() == "yes"
        assert client.submit(abs, -1, resources={"licence": 1}).result() == 1
        assert client.run(lambda dask_worker: dask_worker.local_directory).popitem()[1].startswith(os.getcwd())
        assert os.listdir("logs")
    """,
}
YAML = """
    jobqueue:
      {section}:
        cores: 1
        memory: 1 GB
        queue: {queue}
        walltime: '00:10:00'
        local-directory: $PWD/spill
        log-directory: logs
        job-script-prologue: ['export FROM_YAML=yes']
        worker-extra-args: ['--resources', 'licence=1']
"""


def sge_jobs(folder):
    """Those of the runs in this folder."""
    keys = [run.name.rpartition("-")[2] for run in folder.glob(".teamster/runs/*")]
    listing = subprocess.run(["qstat", "-xml", "-u", getpass.getuser()], capture_output=True, text=True, check=True)
    return [name for name in re.findall(r"<JB_name>(.*?)<", listing.stdout) if any(key in name for key in keys)]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    "name", [pytest.param("SLURMCluster", marks=pytest.mark.slurm), pytest.param("SGECluster", marks=pytest.mark.sge)]
)
def test_a_script_runs_with_only_its_import_changed(name, script, request, tmp_path):
    spy = request.getfixturevalue("slurm") if name == "SLURMCluster" else None
    body = textwrap.dedent(SCRIPTS[script]).replace("CLUSTER", name).replace("QUEUE", QUEUES[name])
    write("script.py", f"from dask.distributed import Client\nfrom teamster.jobqueue import {name}\n{body}")
    if "YAML" in script:
        write("dask/jobqueue.yaml", YAML.format(section=name.removesuffix("Cluster").lower(), queue=QUEUES[name]))
    assert python("script.py", env={"DASK_CONFIG": str(tmp_path / "dask")}).stderr == ""
    assert not (spy.queue() if spy else sge_jobs(tmp_path))


@pytest.mark.parametrize("system", ["pbs", "lsf", pytest.param("htcondor", marks=pytest.mark.htcondor)])
def test_the_other_systems_take_the_script_and_shutdown_ends_it(system, tmp_path, monkeypatch):
    folder = sites.set_up(system, tmp_path, monkeypatch)
    name, more = {
        "pbs": ("PBS", ""),
        "lsf": ("LSF", ""),
        "htcondor": ("HTCondor", "disk='10MB', log_directory='logs'"),
    }[system]
    script = f"""
        from teamster.jobqueue import {name}Cluster
        cluster = {name}Cluster(cores=1, memory="1GB", n_workers=1, {more})
        client = cluster.get_client()
        print(client.submit(abs, -7).result())
        client.shutdown()
        print(cluster.status.name)
    """
    done = python("-c", textwrap.dedent(script), env={"HOME": str(folder)}, **sites.job_user(system))
    assert (done.stdout, done.stderr) == ("7\nclosed\n", "")


@pytest.mark.sge
def test_a_bag_goes_to_one_queue_and_annotated_calls_to_another_and_each_scales_alone(tmp_path):
    def queue(*ignored):
        return os.environ["QUEUE"]

    with SGECluster(queue="cpu.q", cores=1, memory="1GB") as cluster, Client(cluster) as client:
        cluster.add_pool("gpu", queue="gpu.q", gpus=1)
        cluster.scale(jobs=1, pool="gpu")
        with dask.annotate(resources={"GPU": 1}):
            calls = [dask.delayed(queue)(n) for n in range(4)]
        bag = client.compute(db.range(8, npartitions=8).map(queue))
        assert dask.compute(*calls) == ("gpu.q",) * 4
        assert [each.pool for each in cluster.jobs()] == ["gpu"] and not bag.done()
        cluster.scale(jobs=1)
        assert bag.result() == ["cpu.q"] * 8
        cluster.scale(0, pool="gpu")
        wait_until(lambda: [each.pool for each in cluster.jobs()] == ["default"])
    assert not sge_jobs(tmp_path)


@pytest.mark.slurm
def test_amounts_come_to_whole_jobs_in_one_array(slurm):
    with SLURMCluster(queue="closed", cores=4, processes=2, memory="2GB", n_workers=11) as cluster:
        wait_until(lambda: len(slurm.queue()) == 6)
        for amount, jobs in [({"jobs": 5}, 5), ({"cores": 13}, 4), ({"memory": "4.1GB"}, 3), ({"n": 3}, 2)]:
            cluster.scale(**amount)
            wait_until(lambda jobs=jobs: len(slurm.queue()) == len(cluster.workers) == jobs)
        assert len(slurm.calls("sbatch")) == 1
        with pytest.raises(TimeoutError, match="0 of 1 worker connected"):
            cluster.wait_for_workers(1, timeout="100ms")
        bounds = cluster.adapt(minimum_jobs=1, maximum_cores=14, interval="100ms")
        assert (bounds.minimum, bounds.maximum) == (2, 6)
        wait_until(lambda: len(slurm.queue()) == 1)
        with Client(cluster.scheduler_address) as client:
            waiting = client.map(abs, range(100))
            wait_until(lambda: "max_jobs of 3" in cluster.why() and len(slurm.queue()) == 3)
            client.cancel(waiting)
        for wrong in (lambda: cluster.scale(-1), lambda: cluster.adapt(memory_ratio=2)):
            with pytest.raises(tm.ConfigError):
                wrong()
        with pytest.warns(tm.TeamsterWarning, match="so it holds 2"):
            bounds = cluster.adapt(minimum=4, maximum=None, maximum_memory="3GB")
        assert (bounds.minimum, bounds.maximum, bounds.interval) == (4, 4, 0.1)
        wait_until(lambda: len(slurm.queue()) == 2)
        wait_until(lambda: cluster.plan == {f"SLURMCluster-{job}-{part}" for job in (0, 1) for part in (0, 1)})
    assert slurm.queue() == {}


@pytest.mark.slurm
def test_a_pool_that_is_added_during_adapt_follows_its_tasks(slurm):
    with SLURMCluster(queue="closed", cores=1, memory="1GB") as cluster, Client(cluster) as client:
        cluster.adapt(maximum_jobs=1)
        cluster.add_pool("during", tags={"during": 1})
        cluster.scale(0)
        cluster.add_pool("after", tags={"after": 1})
        waiting = [client.submit(abs, n, resources={tag: 1}) for n, tag in enumerate(["during", "after"])]
        wait_until(lambda: cluster.jobs() and "pool after: scale() holds the pool at 0 jobs" in cluster.why())
        assert [each.pool for each in cluster.jobs()] == ["during"]
        client.cancel(waiting)


@pytest.mark.slurm
def test_a_worker_is_replaced_after_its_lifetime_and_its_results_survive(slurm):
    async def main():
        arguments = {"cores": 1, "memory": "1GB", "worker_extra_args": ["--lifetime", "1h", "--nthreads=3"]}
        async with SLURMCluster(asynchronous=True, **arguments) as cluster, cluster.get_client() as client:
            await cluster.scale(1)
            await client.wait_for_workers(1)
            data, first = await client.scatter("only here"), await client.submit(job, pure=False)
            ((address, threads),) = (await client.nthreads()).items()
            logs = await cluster.get_logs()
            assert threads == 3 and "is connected to" in logs[address] and address in logs["Scheduler"]
            wait_until(lambda: address in cluster.task_client.driver.session.plain._due)
            cluster.task_client.driver.session.plain._due[address] -= 3600
            await asyncio.to_thread(wait_until, lambda: first not in slurm.queue())
            assert await client.submit(job, pure=False) != first and await data == "only here"

    asyncio.run(main())
    assert slurm.queue() == {}


@pytest.mark.slurm
def test_workers_are_named_and_listed_as_in_dask_jobqueue_and_can_be_ended_by_name(slurm):
    async def loop_of_caller():
        return asyncio.get_running_loop()

    class Arrivals(SchedulerPlugin):
        def add_worker(self, scheduler, worker):
            arrived.append(scheduler.workers[worker].name)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arrived, options = [], {"plugins": [Arrivals()], "port": port, "contact_address": "tcp://localhost"}
    cluster = SLURMCluster(cores=1, memory="1GB", name="mine", scheduler_options=options)
    with cluster, Client(cluster) as client:
        cluster.scale_up(2)
        assert cluster.plan == set(cluster.worker_spec) == {"mine-0", "mine-1"}
        wait_until(lambda: cluster.observed == cluster.requested == cluster.plan)
        assert set(client.run(lambda dask_worker: dask_worker.name).values()) == cluster.plan
        assert sorted(arrived) == ["mine-0", "mine-1"]
        assert f"tls://localhost:{port}" in cluster.task_client.folder.contact.read_text()
        first, second = (client.submit(job, workers=[name], pure=False).result() for name in ("mine-0", "mine-1"))
        assert cluster.workers["mine-0"].job_id == first and cluster.workers[second].name == "mine-1"

        data = client.scatter("moves", workers=["mine-0"])
        cluster.sync(cluster.scale_down, ["mine-0", "unknown"])
        assert cluster.plan == {"mine-1"}
        wait_until(lambda: list(slurm.queue()) == [second])
        assert cluster.observed == {"mine-1"} and data.result() == "moves"

        assert cluster.sync(loop_of_caller) is cluster.loop.asyncio_loop is not client.loop.asyncio_loop
        with pytest.raises(TimeoutError):
            cluster.sync(asyncio.sleep, 60, callback_timeout="10ms")
