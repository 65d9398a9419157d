"""Plain Dask tasks in the journal and the report."""

import json
import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client, wait

import teamster as tm
from teamster.jobqueue import SLURMCluster
from teamster.journal import events
from teamster.model.shape import Shape
from teamster.scheduler.interfaces import PlainActivity
from teamster.scheduler.plain_usage import PlainUsageRecorder

from support.journals import Script, command


def report(capfd):
    capfd.readouterr()
    return json.loads(command(capfd, "report", "--json").out)


def run_plain_tasks(cluster, **options):
    with Client(cluster) as client:
        wait([*client.map(time.sleep, [0.5] * 4, pure=False, **options), client.submit(math.sqrt, -1)])


def assert_recorded(found):
    (pool,) = found["pools"]
    assert 1 < pool["dask_core_hours"] * 3600 <= pool["used_core_hours"] * 3600 <= pool["core_hours"] * 3600
    (plain,) = [target for target in found["status"]["targets"] if target["name"] == "Dask tasks"]
    assert (plain["done"], plain["failed"]) == (4, 1)


def test_their_cores_and_gpus_count_as_used_and_batches_are_not_counted_twice(capfd, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-4")
    with tm.Cluster("local", site={"cores": 2}) as cluster:
        assert cluster.submit(abs, -1).result() == 1
        run_plain_tasks(cluster, resources={"GPU": 1})
    found = report(capfd)
    assert_recorded(found)
    assert found["pools"][0]["used_gpu_hours"] * 3600 > 1


@pytest.mark.slurm
def test_a_jobqueue_cluster_records_them_too(capfd, slurm):
    with SLURMCluster(queue="cpu", cores=1, memory="1GB") as cluster:
        cluster.scale(1)
        run_plain_tasks(cluster)
    assert_recorded(report(capfd))


def test_a_long_run_takes_few_events_and_loses_no_time():
    written = []
    job = SimpleNamespace(job=SimpleNamespace(token="job"))
    workers = {"worker": SimpleNamespace(connected=job, granted=Shape("cpu", cores=4))}
    recorder = PlainUsageRecorder(SimpleNamespace(write=written.append), workers)
    for second in range(3601):
        held = {"worker": (1000, 0.0), "gone": (1, 0.0)} if second < 1800 else {}
        plain = SimpleNamespace(is_in_use=True, take_activity=lambda held=held: PlainActivity(held, len(held) * 500, 0))
        recorder.look(plain, second)
    recorder.write()
    assert len(written) < 300
    assert sum(event.done for event in written) == 1800 * 1000
    assert sum(use.core_seconds for event in written for use in event.jobs.values()) == 4 * 1800


def test_the_page_draws_them_and_does_not_call_them_idle(capfd):
    run = Script()
    job = run.running_job(cores=4)
    run.wait(3600)
    run.write(events.PlainTasksRan, seconds=3600, done=9, jobs={job: events.PlainUse(1800, 3600, 3 * 1800)})
    run.end()
    (pool,) = report(capfd)["pools"]
    assert (pool["used_core_hours"], pool["idle_core_hours"]) == pytest.approx((1.5, 2.5))
    command(capfd, "report", "--output", "report.html")
    page = Path("report.html").read_text()
    assert '<i class="c0"></i>Dask tasks' in page and "V0H500V-3H1000" in page and "which held 1.50 core-hours" in page
