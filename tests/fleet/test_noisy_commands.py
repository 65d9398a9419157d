"""Sites whose wrappers mislead. The simulation asserts that no other job is cancelled, and no `max_jobs` passed."""

import random
from asyncio import sleep
from functools import partial
from unittest import mock

import pytest

from teamster import Pool, PoolFailed
from teamster.backends.base import NoAnswer, Refused

from support.fake_site import Habits
from support.noisy_site import Noise, NoisySite
from support.simulation import simulate


def simulate_noisy(story, noise, pools=None, habits=None, **settings):
    with mock.patch("support.simulation.FakeSite", partial(NoisySite, noise=noise)):
        return simulate(story, pools or {"p": Pool(cores=1, max_jobs=1)}, habits, **settings)


async def one_task(world):
    world.site.add_other_work(2, 10**6)
    world.submit(1, 1)
    await world.finish()


def run_random_story(seed):
    chance = random.Random(seed)

    def rate():
        return chance.choice([0, 0.3, 0.7, 1])

    noise = Noise(rate(), rate(), rate(), chance.choice([0, 0, 10, 30, 50]), 0.7 * rate(), rate(), seed % 3 > 0)
    habits = Habits(
        queue_delay=chance.choice([(0, 1), (5, 60), (100, 400)]),
        connect_delay=chance.choice([(1, 3), (5, 20)]),
        lists_ended=chance.random() < 0.5,
        failed_polls=chance.choice([0, 0.2]),
        failed_cancels=chance.choice([0, 0.2]),
    )
    pools = {name: Pool(cores=1, max_jobs=chance.choice([1, 3]), idle_timeout="20s") for name in "pq"}

    async def story(world):
        world.site.add_other_work(3, 10**6)
        for _ in range(chance.randint(1, 3)):
            world.submit(chance.choice([1, 6]), chance.choice([1, 30]), pool=chance.choice("pq"))
            await sleep(chance.choice([0, 3, 40]))
        if chance.random() < 0.7:  # otherwise it closes with jobs that it may not have seen yet
            await world.finish()

    return noise, simulate_noisy(story, noise, pools, habits, max_jobs=chance.choice([None, 2]), seed=seed)


@pytest.mark.parametrize("first_seed", [0, 20, 40])
def test_no_other_job_is_touched_max_jobs_holds_and_no_job_is_left(first_seed):
    for seed in range(first_seed, first_seed + 20):
        noise, world = run_random_story(seed)
        assert not world.site.ours(), (seed, noise)
        assert len(world.site.queue) == 3
        assert all(isinstance(error, PoolFailed) for error in world.errors)
        assert not world.errors or noise.failures_after_success, (seed, noise, world.errors[0])


@pytest.mark.parametrize(
    "noise",
    [
        Noise(banners=1, rewordings=1),
        Noise(failures_after_success=1),
        Noise(cache_seconds=30),
        Noise(cache_seconds=150),
        Noise(partial_listings=0.5),
        Noise(doubled_listings=1),
    ],
    ids=str,
)
def test_a_job_that_waits_long_is_submitted_once(noise):
    for seed in range(3):
        world = simulate_noisy(one_task, noise, habits=Habits(queue_delay=(400, 400)), seed=seed)
        assert world.done and world.site.arrays == [1] and not world.site.ours()


def test_a_listing_that_lags_by_more_than_expected_costs_few_submissions():
    world = simulate_noisy(one_task, Noise(cache_seconds=500), habits=Habits(queue_delay=(900, 900)))
    assert world.done and len(world.site.arrays) <= 3


def test_a_job_whose_tag_the_site_strips_is_used_and_is_not_submitted_again():
    async def story(world):
        rows = world.site._squeue
        world.site._squeue = lambda *_: (0, rows()[1].replace("|tm-", "|"), "")
        world.site.noise.cancels_by_tag = False
        await one_task(world)

    assert simulate_noisy(story, Noise()).done
    world = simulate_noisy(story, Noise(), habits=Habits(queue_delay=(9999, 9999)))
    assert world.site.arrays == [1] and "is listed with the tag" in str(world.errors[0])


def run_with_submit_raising(error, other_work=0):
    async def story(world):
        world.site.submit = mock.Mock(side_effect=error)
        world.site.add_other_work(other_work, 3000)
        world.submit(1, 1)
        await world.finish()

    return simulate_noisy(story, Noise())


def test_a_submit_command_that_always_hangs_stops_the_pool():
    world = run_with_submit_raising(NoAnswer("sbatch did not end within 1m", kind="unknown"))
    assert "did not end within" in str(world.errors[0]) and world.site.submit.call_count == 3


@pytest.mark.parametrize(("other_work", "least", "most"), [(0, 100, 400), (1, 3000, 3400)])
def test_what_only_looks_like_a_limit_is_waited_for_only_while_the_user_has_jobs(other_work, least, most):
    world = run_with_submit_raising(Refused("max jobs: 500\nname a project", "limit", is_guess=True), other_work)
    assert "name a project" in str(world.errors[0]) and least < world.lasted < most
