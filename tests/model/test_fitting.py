"""Jobs are fitted to what a site tells of its queues, and to what raw options fix."""

from dataclasses import replace

import pytest

import teamster as tm
from teamster.backends.batch import mebibytes
from teamster.backends.slurm_options import effects_of
from teamster.model.pool import read_pool
from teamster.model.resources import Resources, check_request
from teamster.model.routing import Router
from teamster.model.site import Minimum, Node, Queue, Site
from teamster.model.units import GIB, MIB

pytestmark = pytest.mark.quick

MINUTE, HOUR, DAY = 60, 3600, 86400
OVERHEAD = 256 * MIB
SMALL, LARGE = Node(8, 16 * GIB, 0, number=4), Node(32, 512 * GIB, 0, number=1)
SITE = Site(
    {
        "cpu": Queue((SMALL,), max_walltime=7 * DAY, default_walltime=7 * DAY),
        "short": Queue((SMALL,), max_walltime=HOUR, default_walltime=20 * MINUTE),
        "big": Queue((LARGE,), max_walltime=DAY),
        "whole": Queue((LARGE, SMALL), whole_nodes=True),
        "whole-gpu": Queue((Node(16, 64 * GIB, 4),), whole_nodes=True),
        "unmeasured": Queue((Node(8),), whole_nodes=True, schedules_memory=False),
        "wide": Queue((SMALL,), minimum=Minimum(nodes=2, cores=4, memory=2 * GIB, walltime=2 * HOUR)),
        "theirs": Queue((Node(256, 4096 * GIB, 0),), access="denied"),
        "route": Queue(routes_to=("short", "onward")),
        "onward": Queue(routes_to=("route", "big")),
    },
    default_queue="cpu",
)


def ask(**request):
    return Resources(**check_request(request, "test"))


def router(site=SITE, **pools):
    return Router(pools, site, OVERHEAD, read_options=effects_of)


def shape(pool, **request):
    (only,) = router(p=pool).route(ask(**request)).shapes
    return only


@pytest.mark.parametrize(
    ("queue", "duration", "walltime"),
    [
        ("cpu", None, None),
        ("cpu", "1m", 30 * MINUTE),
        ("cpu", "1h", 2 * HOUR),
        ("cpu", "10h", 16 * HOUR),
        ("cpu", "6d", 7 * DAY),
        ("short", "1m", 20 * MINUTE),
        ("short", "50m", HOUR),
    ],
)
def test_a_known_duration_is_always_asked_for_with_a_margin(queue, duration, walltime):
    assert shape(tm.Pool(queue=queue), duration=duration).walltime == walltime


def test_a_task_of_unknown_duration_is_kept_off_a_job_that_was_cut_short_for_another():
    pool = tm.Pool(cores=2, memory="4GB")
    unknown, brief, endless = shape(pool), shape(pool, duration="1m"), shape(pool, duration="6d")
    assert not brief.serves(unknown)
    assert unknown.serves(brief) and endless.serves(unknown) and brief.serves(shape(pool, duration="2m"))


@pytest.mark.parametrize(
    ("pool", "asked", "size", "at_once"),
    [
        (tm.Pool(queue="whole"), {}, "8 cores, 16GB", 8),
        (tm.Pool(queue="whole"), {"memory": "1GB"}, "8 cores, 16GB", 8),
        (tm.Pool(queue="whole"), {"memory": "16GB"}, "32 cores, 512GB", 31),
        (tm.Pool(queue="whole", cores=1, memory="1GB"), {}, "8 cores, 16GB", 8),
        (tm.Pool(queue="whole", max_cores=4, max_memory="8GB"), {}, "4 cores, 8GB", 4),
        (tm.Pool(queue="whole-gpu"), {"gpus": 1}, "16 cores, 64GB, 4 GPUs", 4),
        (tm.Pool(queue="unmeasured"), {"memory": "1GB"}, "8 cores, 10.2GB", 8),
        (tm.Pool(queue="cpu", options="--exclusive"), {}, "8 cores, 16GB", 8),
        (tm.Pool(queue="cpu", options="--exclusive=user"), {}, "1 core", 1),
        (tm.Pool(queue="whole,cpu"), {}, "1 core", 1),
        (read_pool("p", {"queue": "whole", "cores": 2, "memory": "1GB"}, "test", exact=True), {}, "2 cores, 1GB", 2),
    ],
    ids=str,
)
def test_a_job_that_holds_a_whole_node_is_filled(pool, asked, size, at_once):
    job = shape(pool, **asked)
    assert (str(job), job.tasks_at_once(ask(**asked))) == (size, at_once)


def test_a_job_is_never_smaller_than_its_queue_takes():
    job = shape(tm.Pool(queue="wide"), duration="1m", memory="100MB")
    assert (str(job), job.walltime, job.tasks_at_once(ask())) == ("2 nodes of 4 cores, 2GB", 2 * HOUR, 8)
    with pytest.raises(tm.NoPoolFits, match="max_cores = 2, but its queue takes no job under 4"):
        shape(tm.Pool(queue="wide", max_cores=2))


def test_a_pool_without_a_queue_leaves_it_to_the_site_unless_no_queue_could_do():
    assert shape(tm.Pool(), memory="100GB").memory >= 100 * GIB
    with pytest.raises(tm.NoPoolFits, match="at most 32 cores in the site"):
        shape(tm.Pool(), cores=64)
    sure = router(anywhere=tm.Pool(), big=tm.Pool(queue="big")).route(ask(memory="100GB"))
    assert [job.pool for job in sure.shapes] == ["big"]


def test_a_retry_leaves_the_default_queue_only_where_the_site_is_known_to_route():
    task = ask(memory="16GB")
    assert router(p=tm.Pool()).stretch(task, "memory", 16 * GIB, 32 * GIB) is None
    routed = router(replace(SITE, routes_jobs=True), p=tm.Pool())
    assert routed.stretch(task, "memory", 16 * GIB, 32 * GIB).task.memory == 32 * GIB


@pytest.mark.parametrize("queue", ["short,big", "short, big", "route"])
def test_several_queues_and_routing_queues_allow_what_any_destination_does(queue):
    assert shape(tm.Pool(queue=queue), memory="100GB", duration="10h").walltime == 16 * HOUR
    with pytest.raises(tm.NoPoolFits, match=f"at most 512GB in .*{queue!r}"):
        shape(tm.Pool(queue=queue), memory="1TB")


@pytest.mark.parametrize("option", ["--time=10", "-t 0:10:00", "--time 0-0:10", "-t10"])
def test_no_longer_job_is_promised_where_options_fix_the_time(option):
    fixed = tm.Pool(options=option)
    assert shape(fixed, duration="5m").walltime == 10 * MINUTE
    assert router(fixed=fixed).stretch(ask(), "duration", 10 * MINUTE, 20 * MINUTE) is None
    assert router(p=tm.Pool()).stretch(ask(options=option), "duration", 10 * MINUTE, 20 * MINUTE) is None
    longer = router(fixed=fixed, free=tm.Pool()).stretch(ask(), "duration", 10 * MINUTE, 20 * MINUTE)
    assert [job.pool for job in longer.shapes] == ["free"]
    with pytest.raises(tm.NoPoolFits, match="jobs of 10m, as set in its `options`"):
        shape(fixed, duration="1h")


@pytest.mark.parametrize("option", ["--mem=2G", "--mem 2048", "--mem-per-cpu=2g", "--mem-per-c=2097152K"])
def test_no_more_memory_is_promised_than_options_fix(option):
    alone, beside = router(fixed=tm.Pool(options=option)), router(fixed=tm.Pool(options=option), free=tm.Pool())
    assert alone.stretch(ask(), "memory", GIB, 4 * GIB).task.memory == 2 * GIB
    assert alone.stretch(ask(), "memory", 2 * GIB, 4 * GIB) is None
    assert "`options` fix the memory of its jobs at 2GB" in alone.route(ask(memory="4GB")).warning
    assert [job.pool for job in beside.route(ask(memory="4GB")).shapes] == ["free"]


def test_filling_a_node_leaves_each_task_the_memory_that_its_pool_gives_it():
    job = shape(tm.Pool(queue="whole", cores=1, memory="8GB"))
    assert job.tasks_at_once(ask()) == 2 and job.memory_for(ask()) > 7.5 * GIB
    assert shape(tm.Pool(queue="whole", cores=1, memory="8GB"), memory="1GB").tasks_at_once(ask(memory="1GB")) == 8


@pytest.mark.parametrize("option", ["--mem=4G", "--mem-per-cpu=512M"])
def test_a_node_is_not_filled_beyond_the_memory_that_options_fix(option):
    assert shape(tm.Pool(queue="whole", options=option), memory="1GB").tasks_at_once(ask(memory="1GB")) == 3


def test_a_whole_nodes_memory_can_be_asked_for_by_the_core():
    site = Site({"": Queue((Node(48, 191000 * MIB),), whole_nodes=True)})
    (job,) = router(site, p=tm.Pool()).route(ask()).shapes
    assert 190000 < mebibytes(job.memory, job.cores) * job.cores <= 191000


def test_a_queues_minimum_does_not_replace_a_default_that_may_be_larger():
    site = Site({"": Queue((SMALL,), minimum=Minimum(memory=MIB, walltime=MINUTE))})
    (job,) = router(site, p=tm.Pool()).route(ask()).shapes
    assert (job.memory, job.walltime) == (None, None)


@pytest.mark.parametrize(
    ("pool", "duration", "walltime"),
    [
        (tm.Pool(), "40h", 2 * DAY),
        (tm.Pool(), "48h", 2 * DAY),
        (tm.Pool(), "50h", 4 * DAY),
        (tm.Pool(), "20h", 32 * HOUR),
        (tm.Pool(options="--partition=big"), "20h", DAY),
    ],
)
def test_the_margin_alone_takes_no_job_over_a_limit_that_may_apply(pool, duration, walltime):
    (job,) = router(replace(SITE, walltime_limits=(2 * DAY,)), p=pool).route(ask(duration=duration)).shapes
    assert job.walltime == walltime
