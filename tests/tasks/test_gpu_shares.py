"""Shares of a GPU, and slots that are kept for the tasks of one initializer."""

import collections
import functools
import os
import time
from pathlib import Path

import psutil
import pytest

import teamster as tm
from teamster.model.fields import Gpus, GpuShare, gpus_of_task
from teamster.model.fitting import Fitter
from teamster.model.resources import Resources
from teamster.model.shape import Shape
from teamster.model.site import Site
from teamster.protocol.messages import Share
from teamster.scheduler.capacity import Capacity

from support import wait_until

MODEL = None


def load(name="model"):
    global MODEL
    MODEL = name
    with open("loads", "a") as file:
        print(name, file=file)


def loads():
    return Path("loads").read_text().split()


def place():
    return MODEL, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]


def meet_seven_others(number):
    Path(f"met-{number}").touch()
    while len(list(Path().glob("met-*"))) < 8:
        time.sleep(0.1)
    return place()


def share(fraction=1.0, initializer=""):
    return Share(1, None, 1, gpu_fraction=fraction, initializer=initializer)


@pytest.mark.quick
def test_a_share_is_less_than_one_gpu_and_only_for_single_tasks():
    assert [gpus_of_task(given) for given in (0.25, "a100:0.5", 2.0)] == [
        GpuShare(0.25),
        GpuShare(0.5, "a100"),
        Gpus(2),
    ]
    for wrong in (1.5, -0.5, float("nan"), float("inf"), True):
        with pytest.raises(tm.ConfigError):
            tm.task(gpus=wrong)
    with pytest.raises(tm.ConfigError, match="whole GPUs"):
        Resources(ranks=2, gpus=GpuShare(0.5))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("pool", "amount", "cores", "gpus", "at_once"),
    [
        ({}, 0.25, 4, 1, 4),
        ({"max_cores": 2, "max_gpus": 2}, 0.25, 2, 1, 2),
        ({"gpus": 2}, 0.4, 4, 2, 4),
        ({"cores": 8, "max_gpus": 4}, 0.25, 8, 2, 8),
        ({"cores": 16, "gpus": 1}, 0.1, 16, 1, 10),
    ],
)
def test_a_job_is_fitted_to_fill_its_gpus(pool, amount, cores, gpus, at_once):
    task = Resources(gpus=GpuShare(amount))
    shape = Fitter(Site({}), overhead=0).fit("p", tm.Pool(**pool), task)
    assert (shape.cores, shape.gpus, shape.tasks_at_once(task)) == (cores, Gpus(gpus), at_once)


@pytest.mark.quick
def test_shares_fill_one_device_before_the_next_and_are_never_split():
    capacity = Capacity(Shape("p", cores=8, gpus=Gpus(2)))
    first = capacity.reserve(share(0.6))
    assert capacity.has_room(share()) and not capacity.has_room(share(), "plain")
    assert capacity.reserve(share(0.6)).devices == (1,) and not capacity.has_room(share(0.5))
    capacity.release(first)
    assert capacity.reserve(share(0.4)).devices == (1,) and capacity.has_room(share())


def test_slots_are_kept_for_their_initializer_until_others_need_their_gpu(monkeypatch):
    from distributed import Client

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with tm.Cluster("local", initializer=os.getpid) as cluster:
        a, b = (cluster.using(gpus=1, initializer=functools.partial(load, name)) for name in "ab")
        places = [view.submit(place).result() for view in (a, b, a, b)]
        assert places[:2] == places[2:] and loads() == ["a", "b"]
        assert [(model, device) for model, _, device in places[:2]] == [("a", "3"), ("b", "5")]

        with pytest.warns(tm.TeamsterWarning, match="initializer runs again for each"):
            assert cluster.using(gpus=0.5).submit(place).result()[::2] == (None, "3")
        assert not psutil.pid_exists(places[0][1]) and psutil.pid_exists(places[1][1])
        with Client(cluster) as client:
            client.submit(abs, 1, resources={"GPU": 1}).result()
        wait_until(lambda: not psutil.pid_exists(places[1][1]))

        error = cluster.using(initializer="os:no_such").submit(abs, 1).exception()
        assert "raised by the task's initializer" in str(error.__notes__)


@pytest.mark.slurm
def test_quarters_run_eight_at_a_time_on_two_gpus_and_load_their_model_once_each(slurm):
    with tm.Cluster("slurm", pools={"gpu": tm.Pool(queue="gpu", gpus=2, max_jobs=1)}) as cluster:
        quarter = cluster.using(gpus=0.25, memory="200MB", initializer=load)
        places = set(quarter.map(meet_seven_others, range(24)))
        assert [job.gpus for job in cluster.jobs()] == [2]
    assert {model for model, _, _ in places} == {"model"} and len(loads()) == 8
    assert collections.Counter(device for _, _, device in places) == {"0": 4, "1": 4}
