from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamster import NoPoolFits, Pool
from teamster.model.fields import Gpus
from teamster.model.resources import Resources, check_request
from teamster.model.routing import MachineRouter, Router
from teamster.model.site import Node, Queue, Site
from teamster.model.units import GIB, MIB

pytestmark = pytest.mark.quick

OVERHEAD = 256 * MIB
DAY = 86400
SITE = Site(
    {
        "cpu": Queue((Node(8, 16 * GIB, 0, number=4),), DAY, 3600),
        "bigmem": Queue((Node(8, 256 * GIB, 0, number=1),), DAY, 3600),
        "gpu": Queue((Node(8, 16 * GIB, 2, ("a100",), number=2),), DAY, 3600),
    },
    default_queue="cpu",
)
POOLS = {
    "big": Pool(queue="bigmem", max_memory="256GB"),
    "gpu": Pool(queue="gpu", cores=4, memory="2GB", gpus=1),
    "cpu": Pool(queue="cpu", cores=8, memory="16GB", walltime="4h"),
    "disk": Pool(queue="cpu", cores=2, memory="1GB", tags={"scratch": 2}),
}


def ask(**request):
    return Resources(**check_request(request, "test"))


def shape(pools=POOLS, site=SITE, **request):
    (only,) = Router(pools, site, OVERHEAD).route(ask(**request)).shapes
    return only


@pytest.mark.parametrize(
    ("request_", "pool"),
    [
        ({}, "cpu"),
        ({"memory": "16GB"}, "cpu"),
        ({"memory": "17GB"}, "big"),
        ({"duration": "5h"}, "big"),
        ({"gpus": 1}, "gpu"),
        ({"gpus": "a100:1"}, "gpu"),
        ({"tags": {"scratch": 1}}, "disk"),
        ({"pool": "gpu"}, "gpu"),
    ],
    ids=str,
)
def test_a_task_goes_to_the_cheapest_pool_that_holds_it_and_is_not_kept_for_others(request_, pool):
    assert shape(**request_).pool == pool


def test_equal_memory_goes_by_cores_then_by_order_and_unset_bounds_come_last():
    pools = {"open": Pool(), "a": Pool(memory="4GB", cores=4), "b": Pool(memory="4GB", cores=2)}
    assert shape(pools).pool == "b"
    assert shape(pools | {"b": Pool(memory="4GB", cores=4)}).pool == "a"


def test_a_task_that_names_several_pools_gets_those_that_fit():
    route = Router(POOLS, SITE, OVERHEAD).route(ask(pool=["gpu", "cpu", "big"], memory="8GB"))
    assert [each.pool for each in route.shapes] == ["cpu", "big"]


@pytest.mark.parametrize(
    ("request_", "lacks"),
    [
        ({"memory": "1TB"}, ["'cpu' has at most 16GB", "'big' has at most 256GB", "'gpu' has at most 2GB"]),
        ({"cores": 9}, ["'big' has nodes with at most 8 cores in queue 'bigmem'"]),
        ({"gpus": 2}, ["'gpu' has at most 1 GPU", "'cpu' has no GPUs", "'big' has nodes with no GPUs"]),
        ({"gpus": "h100:1"}, ["'gpu' has nodes with only a100 GPUs"]),
        ({"duration": "2d"}, ["'cpu' has jobs of at most 4h", "'big' has jobs of at most 1d"]),
        ({"tags": {"scratch": 3}}, ["'disk' has only scratch=2", "'cpu' has no tag 'scratch'"]),
        ({"pool": "gpus"}, ["did you mean 'gpu'?"]),
    ],
    ids=str,
)
def test_a_task_that_fits_nowhere_is_told_what_each_pool_lacks(request_, lacks):
    with pytest.raises(NoPoolFits) as caught:
        shape(**request_)
    for lack in lacks:
        assert lack in str(caught.value)


def test_a_pool_that_no_node_could_hold_is_refused_rather_than_left_pending():
    with pytest.raises(NoPoolFits, match="asks for jobs of 64 cores, but has nodes with at most 8 cores"):
        shape({"wide": Pool(cores=64)})
    with pytest.raises(NoPoolFits, match="walltime of 5d, but its queue allows 1d"):
        shape({"long": Pool(walltime="5d")})
    assert shape({"long": Pool(walltime="5d", options=["--qos=long"])}).walltime == 5 * DAY


def test_the_default_pool_is_fitted_and_may_ask_for_gpus():
    pools = {"default": Pool()}
    assert shape(pools, Site()).memory is None
    assert shape(pools, Site(), gpus="a100:2").gpus == Gpus(2, "a100")
    assert shape(pools, memory="1000MB").memory == 1536 * MIB
    assert shape(pools, memory="16GB").memory == 16 * GIB
    assert (shape(pools, duration="10m").walltime, shape(pools, duration="1h").walltime) == (1800, 7200)
    assert shape(pools, duration="23h").walltime == DAY


def test_fitted_requests_fall_into_few_shapes():
    shapes = {shape({"default": Pool()}, memory=f"{size}MB") for size in range(1000, 16000, 10)}
    assert len(shapes) <= 8


def test_a_dedicated_job_is_exactly_the_tasks_size_and_the_overhead():
    exact = shape(cores=3, memory="1100MB", dedicated=True)
    assert (exact.pool, exact.cores, exact.memory) == ("cpu", 3, 1100 * MIB + OVERHEAD)


def test_growing_takes_what_the_largest_pool_has_and_then_stops():
    router, task = Router(POOLS, SITE, OVERHEAD), ask(memory="200GB")
    assert router.stretch(task, "memory", 200 * GIB, 400 * GIB).task.memory == 256 * GIB
    assert router.stretch(replace(task, memory=256 * GIB), "memory", 256 * GIB, 512 * GIB) is None


def test_this_machine_accepts_names_and_tags_cuts_down_sizes_and_refuses_gpus_that_it_lacks():
    router = MachineRouter("local", POOLS, Site({"": Queue((Node(2, 4 * GIB, 0),))}))
    assert router.route(ask(pool="anything", tags={"licence": 1, "scratch": 1})).task.tags == (("scratch", 1),)
    route = router.route(ask(cores=64, memory="100GB"))
    assert (route.task.cores, route.task.memory) == (2, 4 * GIB) and "2 cores and 4GB" in route.warning
    with pytest.raises(NoPoolFits, match="this machine has no GPUs"):
        router.route(ask(gpus=1))


sizes = st.integers(1, 20_000).map("{}MB".format)
pools = st.fixed_dictionaries(
    {"queue": st.sampled_from(["cpu", "gpu", "unknown"])},
    optional={"cores": st.integers(2, 9), "memory": sizes, "gpus": st.sampled_from([0, 2, 4])},
).flatmap(lambda pool: st.sampled_from([pool, pool | {"processes": 2}] if "cores" in pool else [pool]))
requests = st.fixed_dictionaries(
    {}, optional={"cores": st.integers(1, 8), "memory": sizes, "gpus": st.integers(0, 2), "dedicated": st.booleans()}
)


@given(pools, requests)
def test_a_request_is_honoured_or_refused(pool, request_):
    task = ask(pool="only", **request_)
    try:
        job = shape({"only": Pool(**pool)}, pool="only", **request_)
    except NoPoolFits:
        return
    assert job.worker_cores >= task.cores and job.worker_gpus >= task.gpus.number
    assert (job.worker_memory or 0) >= (task.memory or 0)
    for node in SITE.queue(pool["queue"]).nodes:
        assert job.cores <= node.cores and (job.memory or 0) <= node.memory and job.gpus.number <= node.gpus
