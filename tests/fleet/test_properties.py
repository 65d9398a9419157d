"""Random demand on random sites. The simulation itself asserts what must never happen."""

import asyncio
import random

import pytest

from teamster import Pool
from teamster.fleet import timing
from teamster.model.site import Limit

from support.fake_site import Habits
from support.simulation import simulate


def random_habits(chance, counts, tells, faulty):
    def rate(most):
        return chance.choice([0, most / 3, most]) if faulty else 0

    queues = chance.choice([None, None, frozenset(["a"])])
    return Habits(
        limit=counts and Limit(chance.choice([1, 2, 4, 7]), counts, queues),
        max_array=chance.choice([None, 1, 3, 5]),
        tells=tells,
        queue_delay=chance.choice([(0, 1), (1, 10), (10, 60)]),
        command_delay=chance.choice([(0.01, 0.1), (0.1, 4)]),
        lists_ended=chance.random() < 0.5,
        unanswered_submits=rate(0.4),
        failed_polls=rate(0.5),
        empty_polls=rate(0.3),
        failed_cancels=rate(0.4),
        deaths=rate(0.4),
    )


def random_pool(chance):
    return Pool(
        queue=chance.choice("ab"),
        cores=chance.choice([None, 2, 4]),
        min_jobs=chance.choice([0, 0, 0, 1]),
        max_jobs=chance.choice([None, 1, 3, 10]),
        max_tasks=chance.choice([None, None, None, 5]),
        walltime=chance.choice([None, "3m", "1h"]),
        idle_timeout=chance.choice(["0s", "20s", "1m"]),
    )


def run_random_story(seed, counts, tells, faulty):
    chance = random.Random(f"{seed} {counts} {tells} {faulty}")
    habits = random_habits(chance, counts, tells, faulty)
    pools = {name: random_pool(chance) for name in "pqr"[: chance.randint(1, 3)]}

    async def story(world):
        if counts and chance.random() < 0.4:
            world.site.add_other_work(chance.randint(1, habits.limit.most), chance.uniform(5, 100), "a")
        for _ in range(chance.randint(1, 4)):
            seconds = chance.choice([0.001, 2, 15, 40])
            special = chance.choice([{}, {}, {}, {"cores": 2}, {"dedicated": True}])
            count = chance.choice([1, 4] if "dedicated" in special else [1, 6, 20])
            named = chance.sample(list(pools), chance.choice([1, 1, len(pools)]))
            world.submit(count, seconds, pool=named, duration=f"{seconds + 1}s" if seconds > 2 else None, **special)
            await asyncio.sleep(chance.choice([0, 3, 15, 70]))
        await world.finish()
        if faulty:  # a submission that got no answer may still arrive
            habits.unanswered_submits = 0
            await asyncio.sleep(30)
        if chance.random() < 0.3:
            kept = {name: pool.min_jobs for name, pool in pools.items() if not pool.walltime or not pool.min_jobs}
            await world.until(lambda: all(len(world.site.ours(name)) <= kept[name] for name in kept), patience=600)

    return simulate(story, pools, habits, chance.choice([None, None, 1, 5]), seed)


@pytest.mark.parametrize("faulty", [False, True], ids=["sound", "faulty"])
@pytest.mark.parametrize("tells", [True, False], ids=["told", "untold"])
@pytest.mark.parametrize("counts", [None, "jobs", "pending", "arrays"])
def test_all_work_finishes_within_the_limits_and_leaves_the_queue_empty(counts, tells, faulty):
    for seed in range(8):
        world = run_random_story(seed, counts, tells, faulty)
        check(world, tells, faulty)


def check(world, tells, faulty):
    site = world.site
    assert not world.errors and len(world.done) == world.submitted
    assert not site.ours()
    assert not world.interrupted["walltime"]
    assert not world.fleet.state.submissions or faulty
    if not faulty:
        assert world.is_empty and not world.notices
        assert not (tells and site.refusals)
    assert len(site.calls["submit"]) <= timing.SUBMISSIONS_AT_ONCE + world.lasted / timing.SUBMISSION_INTERVAL
