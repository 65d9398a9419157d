"""A pipeline's history and graph decide the order of its tasks, and when its jobs come and go. In virtual time."""

import asyncio
import random

import pytest

from teamster import Pool
from teamster.model.site import Limit

from support.fake_site import Habits
from support.simulated_pipeline import SimulatedPipeline, Step, chain
from support.simulation import simulate

WAIT = 100
LAG = 8
"""The simulation's loops wake only every few seconds."""
GPU, BIG = {"gpus": 1, "pool": "gpu"}, {"cores": 4, "pool": "big"}


def pools_with(**cpu):
    """In queues of their own, since an idle job gives way to one that is pending in the same."""
    others = {"big": Pool(queue="big", cores=4), "gpu": Pool(queue="gpu", cores=1, gpus=1)}
    return {"cpu": Pool(**{"queue": "cpu", "cores": 1, **cpu}), **others}


def play(steps, wait=WAIT, cpu=None, before=None, limit=None, pipeline=None, **settings):
    """The world, with its `pipeline` and the `seconds` that this took. Every job waits equally long."""
    pools = pools_with(**cpu or {})
    for step in steps:
        step.request = {"pool": "cpu", **step.request}
    habits = Habits(limit, queue_delay=(wait - 1, wait - 1), connect_delay=(1, 1))

    async def story(world):
        for pool in pools:
            world.scheduler.queue_waits.record(pool, wait)
        world.pipeline = SimulatedPipeline(world, steps, **(pipeline or {}))
        if before:
            before(world)
        world.seconds = await world.pipeline.run()

    return simulate(story, pools, habits, **settings)


def jobs_of(world, pool):
    return [job for job in world.jobs if job.pool == pool]


def first_start(world, step):
    return min(world.pipeline.started[step].values())


def last_end(world, step):
    return max(world.pipeline.ended[step].values())


def gap(world, first, second):
    return first_start(world, second) - last_end(world, first)


def a_then_b(**b):
    return chain(Step("a", [50] * 2), Step("b", [400], BIG, **b))


# The order of tasks


def test_the_longest_branches_start_first():
    world = play([Step("a", [4] * 94 + [30] * 2)], wait=3, cpu={"cores": 2, "max_jobs": 4})
    started = world.pipeline.started["a"]
    assert max(started[94], started[95]) <= min(started.values()) + 1


def test_a_branch_with_larger_inputs_starts_first_though_history_has_not_seen_it():
    sizes = [1, 2, 3, 4, 5, 6, 7, 8, 40]
    step = Step("a", [10 * size for size in sizes], sizes=sizes, before={i: 10 * sizes[i] for i in range(8)})
    started = play([step], cpu={"max_jobs": 1}).pipeline.started["a"]
    assert min(started, key=started.get) == 8


@pytest.mark.parametrize(("priority", "first"), [(0, "short"), (1, "long")])
def test_the_critical_path_goes_first_within_priority(priority, first):
    steps = [Step("long", [30] * 3, {"priority": priority}), *chain(Step("short", [5]), Step("last", [500], BIG))]
    world = play(steps, cpu={"max_jobs": 1})
    assert min(("long", "short"), key=lambda step: first_start(world, step)) == first


def test_temporary_files_are_used_up_before_more_are_made():
    steps = [Step("make", [20] * 6, is_temporary=True), Step("use", [5] * 6, follows="make")]
    started = play(steps, cpu={"max_jobs": 1}).pipeline.started
    assert all(started["use"][position] < started["make"][position + 1] for position in range(5))


def test_without_history_the_order_is_that_of_submission_even_once_some_tasks_have_ended():
    steps = [Step("a", [9] * 6, before={}), Step("b", [2, 40, 2, 40, 2, 40], BIG, follows="a", before={})]
    started = play(steps, cpu={"max_jobs": 1}).pipeline.started["b"]
    assert sorted(started, key=started.get) == list(range(6))


# Scaling


@pytest.mark.parametrize(("seconds", "jobs"), [(0.01, 1), (600, 40)])
def test_history_decides_the_size_of_the_first_array(seconds, jobs):
    assert play([Step("a", [seconds] * 40)]).site.arrays == [jobs]


def test_history_outranks_a_generous_duration_but_leaves_the_walltime_alone():
    world = play([Step("a", [0.01] * 40, {"duration": "2h"})])
    assert [job.walltime for job in world.jobs] == [4 * 3600]


def test_a_job_takes_no_task_that_history_says_it_has_no_time_for():
    world = play(chain(Step("a", [2000]), Step("b", [2000])), cpu={"walltime": "1h"})
    assert not world.interrupted.total()
    assert len(world.jobs) == 2


# Releasing and holding


@pytest.mark.parametrize("before", [None, {}], ids=["with history", "without"])
def test_a_job_leaves_at_once_when_nothing_left_can_use_it(before):
    world = play(a_then_b(before=before))
    assert max(job.ended for job in jobs_of(world, "cpu")) < last_end(world, "a") + LAG


def test_a_job_leaves_at_once_if_a_new_one_would_start_in_time_and_that_one_does():
    world = play(chain(*a_then_b(), Step("c", [50] * 2)))
    first, second = jobs_of(world, "cpu")[:2], jobs_of(world, "cpu")[2:]
    assert max(job.ended for job in first) < last_end(world, "a") + LAG
    assert len(second) == 2
    assert gap(world, "b", "c") < LAG


def test_jobs_are_held_beyond_the_usual_timeout_if_new_ones_would_be_late():
    world = play(chain(Step("a", [400] * 4), Step("b", [200]), Step("c", [400] * 3)), wait=600)
    assert world.site.arrays == [4]
    assert max(world.pipeline.started["c"].values()) - last_end(world, "b") < 1
    assert min(job.ended for job in world.jobs) < last_end(world, "a") + LAG


def test_many_jobs_are_not_held_for_little_work():
    world = play(chain(Step("a", [400] * 20), Step("b", [200]), Step("c", [10] * 20)), wait=600)
    assert sum(job.ended > last_end(world, "a") + LAG for job in world.jobs if job.started) <= 3


@pytest.mark.parametrize("unknown", [{"before": {}}, {"is_counted": False}])
def test_a_job_keeps_the_usual_timeout_while_its_next_use_is_in_doubt(unknown):
    middle = Step("b", [30], before=unknown.get("before"))
    last = Step("c", [50] * (4 if "before" in unknown else 1), is_counted=unknown.get("is_counted", True))
    world = play(chain(Step("a", [50] * 4), middle, last))
    assert min(job.ended for job in world.jobs) > last_end(world, "b")


@pytest.mark.parametrize("timeout", [60, 200])
def test_an_idle_timeout_that_was_set_holds_even_if_it_is_the_default(timeout):
    world = play(a_then_b(), cpu={"idle_timeout": f"{timeout}s"})
    assert all(timeout <= job.ended - last_end(world, "a") < timeout + LAG for job in jobs_of(world, "cpu"))


def test_no_job_is_held_beyond_an_idle_timeout_that_was_set():
    world = play(chain(Step("a", [400] * 2), Step("b", [200]), Step("c", [400] * 2)), 600, {"idle_timeout": "20s"})
    assert min(job.ended for job in world.jobs if job.started) < last_end(world, "a") + 20 + LAG


@pytest.mark.parametrize("how", [{"cpu": {"min_jobs": 2}}, {"before": lambda world: world.scale(2, "cpu")}])
def test_min_jobs_and_scale_hold(how):
    world = play(a_then_b(), **how)
    assert [job.ended >= world.seconds for job in jobs_of(world, "cpu")] == [True, True]


def use_plain_dask(world):
    world.plain.is_in_use = True


@pytest.mark.parametrize("how", [{"keep": 600}, {"pipeline": {"is_alone": False}}, {"before": use_plain_dask}])
def test_no_job_leaves_early_where_other_work_may_come(how):
    world = play(a_then_b(), **how)
    assert min(job.ended for job in jobs_of(world, "cpu")) >= last_end(world, "a") + 60


# Ordering ahead


@pytest.mark.parametrize("request_", [BIG, GPU], ids=["cores", "gpu"])
def test_the_next_stages_jobs_arrive_with_their_work(request_):
    world = play(chain(Step("a", [300] * 2), Step("b", [50] * 3, request_)))
    assert world.site.arrays == [2, 3]
    assert all(-1 <= job.started - last_end(world, "a") < LAG for job in jobs_of(world, request_["pool"]))


@pytest.mark.parametrize("seed", range(3))
def test_a_gpu_is_never_early_however_the_waits_vary(seed):
    async def story(world):
        for pool in ("cpu", "gpu"):
            for wait in (60, 200, 300, 400, 500, 600):
                world.scheduler.queue_waits.record(pool, wait)
        world.pipeline = SimulatedPipeline(world, chain(Step("a", [200]), Step("b", [500] * 8, GPU)))
        await world.pipeline.run()

    world = simulate(story, pools_with(), Habits(queue_delay=(60, 600)), seed=seed, tick=5)
    assert min(job.submitted for job in jobs_of(world, "gpu")) < last_end(world, "a") - 45
    assert min(job.started for job in jobs_of(world, "gpu") if job.started) >= last_end(world, "a")


def test_jobs_that_come_sooner_than_expected_stay_for_the_work_that_they_were_ordered_for():
    async def story(world):
        world.scheduler.queue_waits.record("gpu", 100)
        await SimulatedPipeline(world, chain(Step("a", [300], {"pool": "cpu"}), Step("b", [50] * 2, GPU))).run()

    world = simulate(story, pools_with(), Habits(queue_delay=(42, 42), connect_delay=(1, 1)))
    assert len(jobs_of(world, "gpu")) == 2


def test_nothing_is_ordered_behind_a_task_of_unknown_duration():
    world = play(chain(Step("a", [300], before={}), Step("b", [50], GPU)))
    assert jobs_of(world, "gpu")[0].submitted >= last_end(world, "a")


def test_no_more_is_ordered_than_max_parallel_lets_run():
    world = play(chain(Step("a", [300]), Step("b", [50] * 9, {**BIG, "max_parallel": 2})))
    assert len(jobs_of(world, "big")) == 2


@pytest.mark.parametrize("limits", [{"max_jobs": 4}, {"limit": Limit(4)}])
def test_jobs_ordered_ahead_take_no_place_from_ready_tasks(limits):
    def steps():  # history knows nothing of how soon the fan starts
        fan = chain(Step("gate", [30], before={0: 5000}), Step("fan", [200] * 3))
        return [*fan, *chain(Step("a", [110]), Step("b", [50] * 4, BIG))]

    world, blind = play(steps(), **limits), play(steps(), pipeline={"blind": True}, **limits)
    assert min(job.submitted for job in jobs_of(world, "big")) < last_end(world, "gate")
    assert last_end(world, "fan") < last_end(blind, "fan") + LAG


def test_the_journal_says_what_a_job_is_held_or_ordered_for():
    steps = chain(Step("a", [400] * 2), Step("b", [200]), Step("c", [400] * 2), Step("d", [50] * 3, GPU))
    told = {(each.target, each.pool, each.held, each.ordered) for each in play(steps, wait=600).ahead}
    assert told == {("c", "cpu", 1, 0), ("d", "gpu", 0, 3)}


# Packing


def test_the_last_wave_of_a_stage_goes_to_few_jobs():
    jitter = random.Random(0)
    seconds = [200 + jitter.uniform(0, 8) for _ in range(4 * 8 + 8)]
    world = play([Step("a", seconds, before=dict.fromkeys(range(40), 204))], cpu={"cores": 8, "max_jobs": 4})
    assert sum(job.ended > WAIT + 208 + 2 * LAG for job in world.jobs) == 1
    assert world.seconds < WAIT + 2 * 208 + LAG


def test_the_last_wave_does_not_wait_long_for_a_job_whose_tasks_overrun():
    for slow in (range(8), range(24, 32)):
        seconds = [2000 if position in slow else 200 for position in range(40)]
        world = play([Step("a", seconds, before=dict.fromkeys(range(40), 200))], cpu={"cores": 8, "max_jobs": 4})
        assert max(world.pipeline.started["a"].values()) < WAIT + 200 * 1.3


def reasons_at(seconds, steps, **cpu):
    """Why tasks wait, so long after the start."""
    reasons = []

    def ask(world):
        reasons.extend(reason for wait in world.scheduler.waits() for reason in wait.pools.values())

    play(steps, cpu=cpu, before=lambda world: asyncio.get_running_loop().call_later(seconds, ask, world))
    return reasons


def test_why_says_that_the_last_wave_waits_for_a_fuller_job():
    step = Step("a", [190, 205, 205, 205, 200, 200], before=dict.fromkeys(range(6), 200))
    (reason,) = reasons_at(WAIT + 196, [step], cores=2, max_jobs=2)
    assert "wait briefly for the fuller ones" in reason


def large_then_small(*beside):
    return [*chain(Step("large", [50], {"cores": 8}, before={}), Step("small", [400])), *beside]


def test_a_long_task_waits_for_a_job_of_its_own_size_if_the_run_ends_no_later():
    world = play(large_then_small(Step("other", [2000], BIG)), cpu={"cores": None})
    assert [job.seconds < 50 + LAG for job in jobs_of(world, "cpu") if job.cores == 8] == [True]


def test_a_task_that_the_run_waits_for_takes_a_larger_job():
    assert gap(play(large_then_small(), cpu={"cores": None}), "large", "small") < LAG


def test_why_says_that_a_larger_job_is_passed_over():
    steps = large_then_small(Step("other", [2000], BIG))
    (reason,) = reasons_at(WAIT + 50.4, steps, cores=None)
    assert "larger jobs have room" in reason


# Wrong history


@pytest.mark.parametrize("believed", [0.01, 20, 150, 100_000])
def test_wrong_history_orders_the_next_stage_at_most_once_in_vain(believed):
    steps = chain(Step("a", [3000] * 4, before=dict.fromkeys(range(4), believed)), Step("b", [50] * 2, GPU))
    world = play(steps, tick=5)
    assert len(jobs_of(world, "cpu")) == 4
    assert len(jobs_of(world, "gpu")) <= 4
    assert sum(job.seconds for job in jobs_of(world, "gpu")) < 2 * (50 + 2 * WAIT + 3 * LAG)
    assert world.seconds < 3000 + 50 + 4 * WAIT


def test_jobs_for_a_stage_that_turns_out_to_need_no_task_go():
    world = play(chain(Step("a", [300]), Step("b", [50] * 2, GPU, is_skipped=True), Step("c", [300])))
    assert len(jobs_of(world, "gpu")) == 2
    assert max(job.ended for job in jobs_of(world, "gpu")) < last_end(world, "a") + 2 * LAG


def test_jobs_that_were_ordered_ahead_are_cancelled_when_the_run_stops():
    async def story(world):
        for pool in ("cpu", "gpu"):
            world.scheduler.queue_waits.record(pool, 600)
        pipeline = SimulatedPipeline(world, chain(Step("a", [900]), Step("b", [50], GPU)))
        running = asyncio.ensure_future(pipeline.run())
        await world.until(lambda: world.site.ours("gpu"))
        running.cancel()
        world.scheduler.expect(pipeline, None, True)
        await world.until(lambda: not world.site.ours("gpu"), patience=LAG)

    simulate(story, pools_with(), Habits(queue_delay=(600, 600)))


@pytest.mark.parametrize("seed", range(6))
def test_any_graph_ends_with_few_jobs_whatever_its_history(seed):
    chance, steps = random.Random(seed), []
    for number in range(6):
        seconds = [chance.choice([0.1, 20, 90]) for _ in range(chance.choice([1, 3, 12]))]
        error, names = chance.choice([None, 0.001, 0.3, 1, 3, 1000]), [step.name for step in steps]
        before = {position: each * error for position, each in enumerate(seconds)} if error else {}
        step = Step(f"s{number}", seconds, chance.choice([{}, {}, BIG, GPU]), before=before)
        step.after = tuple(chance.sample(names, min(len(names), chance.randrange(2))))
        step.follows = chance.choice([None, *(name for name in names if name not in step.after)])
        step.is_skipped, step.is_counted = number and chance.random() < 0.15, chance.random() < 0.8
        steps.append(step)
    settings = {"wait": 40, "cpu": {"cores": 1 + seed % 3}, "max_jobs": chance.choice([None, 2, 5])}
    world, blind = play(steps, **settings), play(steps, pipeline={"blind": True}, **settings)
    assert len(world.jobs) <= 2 * len(blind.jobs) + 2
    assert world.seconds < 1.5 * blind.seconds


def test_a_job_that_was_ordered_ahead_and_has_idled_out_is_not_replaced_again_and_again():
    def believe_in_long_waits(world):
        for _ in range(30):
            world.scheduler.queue_waits.record("cpu", 600)

    steps = chain(Step("a", [300], BIG), Step("b", [50]))
    # Reviews are so rare, as on a large cluster, that the fleet replaces the job between two of them.
    world = play(steps, wait=10, cpu={"idle_timeout": "10s"}, before=believe_in_long_waits, gathering=1, tick=5)
    assert len(jobs_of(world, "cpu")) <= 3
