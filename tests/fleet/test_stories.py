"""What takes minutes or days, in virtual time."""

from asyncio import sleep
from itertools import pairwise

import pytest

from teamster import Pool, PoolFailed
from teamster.backends.base import NoAnswer, Refused
from teamster.backends.script import STOP_ON_FAILURE, STOPS
from teamster.model.site import Limit

from support.fake_site import Habits
from support.simulation import simulate

pytestmark = pytest.mark.quick


def one_pool(**settings):
    return {"p": Pool(**{"cores": 1} | settings)}


def run_tasks(count, seconds, pools, habits=None, prepare=lambda world: None, **resources):
    async def story(world):
        prepare(world)
        world.submit(count, seconds, **resources)
        await world.finish()

    return simulate(story, pools, habits)


# Demand


def test_many_short_tasks_ask_for_few_jobs_even_after_long_ones():
    async def story(world):
        world.submit(1, 60)
        await world.finish()
        await world.until(lambda: not world.site.queue)
        world.submit(10_000, 0.001)
        await world.finish()

    assert simulate(story, one_pool(max_jobs=1000)).site.arrays == [1, 8]


def test_tasks_of_a_stated_duration_get_their_jobs_at_once():
    assert run_tasks(100, 5, one_pool(), duration="1h").site.arrays == [100]


def test_jobs_for_tasks_of_unknown_length_double_while_none_ends():
    world = run_tasks(200, 130, one_pool())
    assert world.site.arrays == [8, 8, 16, 32, 36]
    assert all(28 < after - before < 34 for before, after in pairwise(world.site.calls["submit"]))


def test_the_doubling_starts_when_tasks_begin_to_wait():
    async def story(world):
        world.submit(1, 400)
        await sleep(300)
        world.submit(10_000, 0.001)
        await world.finish()

    assert sum(simulate(story, one_pool()).site.arrays) <= 9


def test_one_task_on_a_slow_queue_makes_one_submission():
    world = run_tasks(1, 1, one_pool(cores=4), Habits(queue_delay=(300, 300)))
    assert world.site.arrays == [1]


def test_a_fitted_pool_rounds_many_requests_into_few_arrays():
    async def story(world):
        for megabytes in range(1100, 2000, 10):
            world.submit(1, 5, memory=f"{megabytes}MB", duration="10m")
        await world.finish()

    assert sorted(simulate(story, {"p": Pool()}).site.arrays[:2]) == [44, 46]


def test_jobs_that_max_tasks_will_use_up_are_asked_for_together():
    assert run_tasks(60, 0.1, one_pool(max_tasks=2), duration="1s").site.arrays == [30]


def test_min_jobs_stay_and_the_rest_idle_out():
    async def story(world):
        world.submit(10, 20, duration="20s")
        await world.finish()
        await sleep(20)
        assert len(world.site.queue) == 10
        await sleep(600)
        assert len(world.site.queue) == 2

    assert simulate(story, one_pool(min_jobs=2, walltime="1d")).site.arrays == [10]


def test_bursts_timed_to_the_idle_timeout_never_meet_a_cancel():
    async def story(world):
        for burst in range(40):
            world.submit(3, 1)
            await world.finish()
            await sleep(8 + burst / 10)

    world = simulate(story, one_pool(idle_timeout="10s"), Habits(command_delay=(3, 6)))
    assert len(world.done) == 120 and not +world.interrupted and len(world.site.arrays) > 5


# Manners


def test_polls_back_off_to_a_minute_while_nothing_changes_and_stop_with_the_last_job():
    async def story(world):
        world.scale(5, "p")
        await sleep(1200)
        gaps = [after - before for before, after in pairwise(world.site.calls["poll"])]
        assert gaps[0] < 5 and 60 <= gaps[-1] < 65 and len(gaps) < 32
        world.scale(0, "p")
        await sleep(30)
        world.site.calls.clear()
        await sleep(600)
        assert not world.site.calls

    simulate(story, one_pool(), Habits(queue_delay=(9999, 9999)))


def test_submissions_are_rate_limited_however_much_happens():
    async def story(world):
        for number in range(100):
            world.submit(1, 1, job_name=f"task{number}")
        await world.finish()

    world = simulate(story, {"p": Pool(idle_timeout="0s")}, gathering=0.5)
    submits = world.site.calls["submit"]
    assert len(submits) == 100 and submits[-1] - submits[0] >= 89
    assert {serial for serial, _ in list(world.done)[:10]} <= set(range(20)), "the oldest tasks get jobs first"


def test_polls_are_rate_limited_however_much_happens():
    world = run_tasks(200, 1, one_pool(max_tasks=1, max_jobs=3))
    assert len(world.site.calls["poll"]) <= 60 + world.lasted / 5 + 10  # a few more on closing


# Limits


@pytest.mark.parametrize(
    ("limit", "most_connected"), [(Limit(25), 25), (Limit(25, "pending"), 100), (Limit(1, "arrays"), 100)]
)
def test_an_untold_limit_is_filled_at_the_cost_of_few_refusals(limit, most_connected):
    habits = Habits(limit, tells=False, queue_delay=(5, 20))
    world = run_tasks(100, 200, one_pool(), habits, duration="4m")
    assert world.most_connected == most_connected
    assert len(world.site.refusals) <= 15


@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize("counts", ["jobs", "pending"])
@pytest.mark.parametrize("rival", ["busy", "held"])
def test_no_pool_starves_under_a_limit_that_its_queues_share(tells, counts, rival):
    async def story(world):
        world.submit(2000, 20, pool="p") if rival == "busy" else world.scale(9, "p")
        await sleep(100)
        world.submit(1, 1, pool="q")
        await world.until(lambda: any(serial == (rival == "busy") for serial, _ in world.done), patience=200)

    pools = {"p": Pool(cores=1, queue="a"), "q": Pool(cores=1, queue="b")}
    simulate(story, pools, Habits(Limit(4, counts), tells=tells, queue_delay=(20, 40)))


def test_a_queue_that_other_work_has_filled_does_not_wear_down_the_pools_on_others():
    async def story(world):
        world.site.add_other_work(2, 1800, "b")
        world.scale(2, "p")
        world.submit(1, 1, pool="q")
        await world.finish(patience=2000)

    pools = {"p": Pool(cores=1, queue="a"), "q": Pool(cores=1, queue="b")}
    world = simulate(story, pools, Habits(Limit(2, queues=frozenset("b")), tells=False))
    assert sum(world.site.arrays) <= 15 and len(world.site.refusals) <= 30


def test_a_limit_in_unknown_words_does_not_stop_a_pool_that_has_jobs():
    async def story(world):
        world.submit(2, 30)
        await sleep(10)
        refusal = world.site._refusal
        world.site._refusal = lambda request: refusal(request) and Refused("ask the help desk", "never")
        world.submit(20, 30)
        await world.finish()

    world = simulate(story, one_pool(), Habits(Limit(3), tells=False))
    assert len(world.done) == 22 and world.site.refusals


def test_a_limit_of_no_jobs_fails_in_the_batch_systems_words():
    (error,) = run_tasks(1, 1, one_pool(), Habits(Limit(0))).errors
    assert isinstance(error, PoolFailed) and "too many jobs" in str(error)


# Walltime


def test_work_of_many_walltimes_ends_with_no_task_interrupted():
    world = run_tasks(300, 10, one_pool(walltime="1m", max_jobs=4))
    assert len(world.done) == 300 and not +world.interrupted


def test_tasks_that_need_the_whole_walltime_still_fill_their_jobs():
    assert run_tasks(16, 500, one_pool(cores=8, walltime="10m"), duration="10m").site.arrays == [2]


def test_a_held_job_has_its_successor_before_it_ends():
    async def story(world):
        world.scale(2, "p")
        await world.until(lambda: len(world.workers) == 2)
        await world.until(lambda: len(world.workers) < 2 or world.now > 2000)
        assert world.now > 2000

    assert sum(simulate(story, one_pool(walltime="10m"), Habits(queue_delay=(60, 70))).site.arrays) <= 10


# Faults


def test_time_in_the_queue_never_counts_toward_the_start_timeout():
    world = run_tasks(1, 1, one_pool(), Habits(queue_delay=(3000, 3000)))
    assert world.done and world.site.arrays == [1]


def test_an_outage_of_an_hour_loses_nothing():
    async def story(world):
        world.submit(4, 100)
        await sleep(20)
        world.site.is_down = True
        world.submit(1, 1, pool="q")
        await sleep(3600)
        assert len(world.done) == 4 and sum(map(len, world.site.calls.values())) < 150
        world.site.is_down = False
        await world.finish(patience=120)

    world = simulate(story, one_pool() | {"q": Pool(cores=2)})
    assert len(world.done) == 5 and not world.site.queue and len(world.notices) == 1


def test_a_batch_system_that_says_it_is_busy_for_an_hour_does_not_stop_the_pool():
    def prepare(world):
        def submit(request, script, real=world.site.submit):
            if world.now < 3600:
                raise NoAnswer("Socket timed out", kind="unavailable")
            return real(request, script)

        world.site.submit = submit

    world = run_tasks(1, 1, one_pool(), prepare=prepare)
    assert world.done and world.lasted < 3800


def test_a_run_keeps_its_record_while_a_lost_submission_may_still_arrive():
    async def story(world):
        world.site.is_down = True
        world.submit(1, 1)
        await sleep(2)
        world.site.is_down = False
        await world.finish()

    world = simulate(story, one_pool())
    assert not world.site.queue and not world.is_empty


def test_twenty_connected_jobs_cancelled_in_turn_do_not_stop_the_pool():
    async def story(world):
        for _ in range(2):  # one task would be given up after ten losses
            world.submit(1, 100)
            for _ in range(10):
                await world.until(lambda: any(worker.batches for worker in world.workers.values()))
                world.site.end(*world.site.ours(), "cancelled")
            await world.finish()

    world = simulate(story, one_pool())
    assert len(world.done) == 2 and world.interrupted["cancelled"] == 20


def test_a_bad_node_that_fails_jobs_quickly_does_not_stop_the_pool():
    def prepare(world):
        world.start_failure = lambda job: job.index < 5 and "this node has no home folders"

    world = run_tasks(8, 60, one_pool(), Habits(queue_delay=(1, 1), connect_delay=(40, 40)), prepare)
    assert len(world.done) == 8


def test_a_bad_setup_stops_a_pool_whose_tasks_each_have_a_job_name():
    async def story(world):
        world.start_failure = lambda job: "module: command not found"
        for number in range(200):
            world.submit(1, 1, job_name=f"task{number}")
        await world.finish()

    world = simulate(story, one_pool())
    assert len(world.errors) == 200 and "module: command not found" in str(world.errors[-1])
    assert len(world.site.arrays) < 30


def test_where_ended_jobs_are_not_listed_a_failed_setup_line_is_believed_at_once():
    def polls_until_it_fails(words):
        async def story(world):
            world.start_failure = lambda job: words
            world.submit(1, 1)
            await world.finish()

        world = simulate(story, one_pool(), Habits(lists_ended=False, queue_delay=(0.1, 0.1)))
        assert words in str(world.errors[0]) and world.site.arrays == [1] * 3
        return len(world.site.calls["poll"])

    assert STOPS in STOP_ON_FAILURE
    assert polls_until_it_fails(f"{STOPS}, because this failed") <= polls_until_it_fails("a banner") - 3 * 2


def test_a_stopped_pool_is_tried_again_for_later_tasks():
    async def story(world):
        world.start_failure = lambda job: "the licence server is down"
        world.submit(1, 1)
        await world.finish()
        world.start_failure = lambda job: None
        await sleep(61)
        world.submit(1, 1)
        await world.finish()

    world = simulate(story, one_pool())
    assert (len(world.errors), len(world.done), world.site.arrays) == (1, 1, [1] * 4)


def test_a_pool_that_stops_with_no_task_to_fail_says_so():
    async def story(world):
        world.start_failure = lambda job: "module: command not found"
        await sleep(300)

    world = simulate(story, one_pool(min_jobs=1))
    (notice,) = world.notices
    assert "module: command not found" in notice and world.site.arrays == [1] * 3
