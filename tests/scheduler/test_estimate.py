"""The estimate over a run's remaining work, on cases that can be worked out by hand."""

import random
from unittest import mock

import pytest

from teamster.model.pool import Pool
from teamster.model.resources import Resources, check_request
from teamster.model.routing import Router
from teamster.model.site import Site
from teamster.model.work import Stage, Tasks, critical_paths
from teamster.scheduler.forecast.estimate import estimate
from teamster.scheduler.forecast.supply import PoolTerms, PresentJobs, ShapeAccount, Supply
from teamster.scheduler.routes import Routes

pytestmark = pytest.mark.quick

POOLS = {"cpu": Pool(cores=2), "big": Pool(cores=8), "gpu": Pool(cores=2, gpus=1)}


def request(**keys):
    return Resources(**check_request(keys, "test"))


def stage(name, number, seconds, after="", follows="", **keys):
    ready = 0 if after or follows else number
    return Stage(name, (Tasks(request(**keys), number, seconds),), ready, tuple(after.split()), tuple(follows.split()))


def supply(max_jobs=4, overall=None, limits=None, present=None, **terms):
    routes = Routes(Router(POOLS, Site(), 0), None, limits or {})
    pool = PoolTerms(max_jobs, **terms)
    return Supply(lambda task: routes.route(task, ""), lambda name: pool, overall, limits or {}, present or {})


def test_stages_follow_each_other_and_each_pool_pays_for_whole_jobs():
    stages = [stage("a", 16, 10), stage("b", 1, 30, "a", cores=6), stage("c", 2, 20, "b", gpus=1)]
    found = estimate(stages, supply(wait=5, overhead=1))
    assert found.seconds == 5 + 20 + 30 + 20
    assert {name: (span.ready, span.end) for name, span in found.stages.items()} == {
        "a": (0, 25),
        "b": (25, 55),
        "c": (55, 75),
    }
    used = {name: (each.tasks, each.jobs, each.core_seconds, each.gpu_seconds) for name, each in found.pools.items()}
    assert used == {"cpu": (16, 4, 8 * 21, 0), "big": (1, 1, 8 * 31, 0), "gpu": (2, 2, 4 * 21, 2 * 21)}


@pytest.mark.parametrize(
    ("terms", "jobs", "job_seconds"),
    [
        ({"wait": 5}, 2, 20),
        ({"wait": 60}, 1, 50),
        ({"wait": 5, "idle_timeout": 8}, 2, 28),
        ({"wait": 5, "idle_timeout": 40}, 1, 50),
    ],
)
def test_a_job_is_kept_over_a_gap_that_is_shorter_than_the_queue_or_its_idle_timeout(terms, jobs, job_seconds):
    stages = [stage("a", 2, 10), stage("b", 1, 30, "a", gpus=1), stage("c", 2, 10, "b")]
    used = estimate(stages, supply(**terms)).pools["cpu"]
    assert (used.jobs, used.core_seconds) == (jobs, 2 * job_seconds)


def test_many_jobs_are_not_kept_for_little_work():
    stages = [stage("a", 8, 10), stage("b", 1, 30, "a", gpus=1), stage("c", 8, 10, "b")]
    used = estimate(stages, supply(wait=60)).pools["cpu"]
    assert (used.jobs, used.core_seconds) == (4 + 2, 2 * (4 * 20 + 2 * 30))


def test_a_stage_that_needs_new_jobs_starts_as_late_as_they_come():
    stages = [stage("a", 2, 200), stage("b", 2, 200, "a"), stage("c", 1, 200, "b", gpus=1)]
    assert estimate(stages, supply(wait=60, lateness=25)).seconds == 60 + 3 * 200 + 25


def test_a_stage_that_branches_over_another_overlaps_with_it():
    first = stage("a", 80, 10)
    assert estimate([first, stage("b", 80, 5, after="a", gpus=1)], supply()).seconds == 200
    assert estimate([first, stage("b", 80, 5, follows="a", gpus=1)], supply()).seconds == pytest.approx(110, abs=10)


@pytest.mark.parametrize(
    ("keys", "settings", "seconds"),
    [
        ({"max_parallel": 3}, {}, 80),
        ({"tags": {"matlab": 2}}, {"limits": {"matlab": 4}}, 120),
        ({}, {"overall": 1}, 120),
        ({"pool": ["cpu", "big"]}, {"max_jobs": 1}, 30),
        ({"ranks": 2}, {}, 60),
    ],
)
def test_limits_bound_how_many_run_at_once(keys, settings, seconds):
    assert estimate([stage("a", 24, 10, **keys)], supply(**settings)).seconds == seconds


@pytest.mark.parametrize(("keys", "terms", "jobs"), [({"dedicated": True}, {}, 24), ({}, {"max_tasks": 3}, 8)])
def test_jobs_that_are_used_up_are_counted(keys, terms, jobs):
    assert estimate([stage("a", 24, 10, **keys)], supply(**terms)).pools["cpu"].jobs == jobs


def test_little_work_gets_few_jobs():
    assert estimate([stage("a", 1000, 0.001)], supply(100)).pools["cpu"].jobs == 1


def test_what_rests_on_nothing_is_marked_down_the_graph():
    stages = [stage("a", 1, 10), stage("b", 5, None, "a"), stage("c", 1, 10, "b"), stage("d", 1, 10, "a", cores=99)]
    found = estimate(stages, supply())
    assert [name for name, span in found.stages.items() if span.is_known] == ["a"]
    assert (found.seconds, found.unplaceable) == (20, ["d"])


def test_a_run_under_way_counts_on_its_jobs_and_on_what_its_tasks_have_done():
    work = stage("a", 4, 100)
    (shape,) = supply().route(request()).shapes
    found = estimate([work], supply(wait=1000, present={shape: PresentJobs(running=1)}), {"a": [90, 90]})
    assert found.seconds == 110


def test_the_critical_path_is_the_longest_way_to_the_end():
    stages = [stage("a", 1, 1), stage("b", 9, 20, "a"), stage("c", 1, 5, "a"), stage("d", 1, 7, "b", "c")]
    assert critical_paths(stages) == {"a": 27, "b": 7, "c": 7, "d": 0}


def test_a_million_branches_take_few_steps():
    stages = [stage("a", 10**6, 10), stage("b", 10**6, 3, follows="a"), stage("c", 10**6, 7, follows="b", gpus=1)]
    with mock.patch.object(ShapeAccount, "use", autospec=True, side_effect=ShapeAccount.use) as use:
        found = estimate(stages, supply(100))
    assert use.call_count < 3000
    assert found.pools["cpu"].core_seconds == pytest.approx(13e6, rel=0.03)
    assert found.pools["gpu"].gpu_seconds == pytest.approx(7e6, rel=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_is_played_to_its_end_and_the_shares_add_up(seed):
    chance, stages = random.Random(seed), []
    for number in range(8):
        earlier = chance.sample([each.name for each in stages], min(number, chance.randrange(3)))
        cut = chance.randrange(3)
        keys = chance.choice([{}, {"cores": 3}, {"gpus": 1}, {"gpus": 0.5}, {"max_parallel": 2}, {"dedicated": True}])
        size, seconds = chance.choice([1, 3, 40]), chance.choice([0.0, 0.01, 7, 300, None])
        stages.append(stage(str(number), size, seconds, " ".join(earlier[:cut]), " ".join(earlier[cut:]), **keys))
    found = estimate(stages, supply(chance.choice([1, 5]), chance.choice([None, 2]), wait=chance.choice([0, 50])))
    for each in stages:
        assert sum(share.tasks for share in found.shares_of(each.name).values()) == each.number
        assert all(found.stages[name].end <= found.stages[each.name].end for name in each.after + each.follows)
    for name, used in found.pools.items():
        shares = [found.shares_of(each.name).get(name) for each in stages]
        assert sum(share.core_seconds for share in shares if share) == pytest.approx(used.core_seconds)
    work = sum(each.number * (each.tasks[0].seconds or 0) * each.tasks[0].request.cores for each in stages)
    assert sum(used.core_seconds for used in found.pools.values()) >= work * 0.999
