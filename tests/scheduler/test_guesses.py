"""Where the guesses of `autosize` may go, and what follows when their jobs are too short or cannot be had."""

import pytest

from teamster.history.sizing import Guess
from teamster.model.fields import Gpus
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.routing import Router
from teamster.model.site import Site
from teamster.model.units import GIB
from teamster.model.work import Stage, Tasks
from teamster.scheduler import guessed_requests
from teamster.scheduler.guessed_requests import GuessedRequests, PoolRules
from teamster.scheduler.routes import Routes

from support.fake_site import Habits
from support.simulated_pipeline import SimulatedPipeline, Step
from support.simulation import simulate

HOUR = 3600


def guessed(guess, small=None, fixed=(), is_midway=False, **asked):
    """The memory and the pools that a call gets."""
    pools = {"small": Pool(max_memory="16GB", **(small or {})), "large": Pool(max_memory="256GB")}
    routes = Routes(Router(pools, Site(), overhead=0), None)
    requests = GuessedRequests(Resources(**asked), PoolRules(routes, pools, fixed.__contains__))
    task, _ = requests.with_guess(Guess(guess * GIB, None), is_midway)
    return task.memory / GIB, " ".join(shape.pool for shape in routes.route(task, "it").shapes)


@pytest.mark.quick
def test_a_guess_moves_a_call_only_to_a_pool_that_is_set_up_alike():
    assert guessed(5, memory=60 * GIB) == (5, "small")
    assert guessed(5, memory=60 * GIB, pool=("large",)) == (5, "large")
    assert guessed(5, {"setup": "module load old"}, memory=60 * GIB) == (5, "large")
    assert guessed(40, {"setup": "module load old"}, memory=8 * GIB) == (8, "small")


@pytest.mark.quick
def test_a_guess_moves_no_call_to_other_gpus():
    pools = {"small": Pool(max_memory="16GB", max_gpus=1), "large": Pool(max_memory="256GB", max_gpus=1)}
    rules = PoolRules(Routes(Router(pools, Site(), overhead=0), None), pools, lambda _: False)
    task, _ = GuessedRequests(Resources(memory=60 * GIB, gpus=Gpus(1)), rules).with_guess(Guess(GIB, None), False)
    assert (task.memory, task.pool) == (GIB, ("large",))


@pytest.mark.quick
def test_within_a_run_the_jobs_of_the_first_pool_stay_of_use():
    assert guessed(5, is_midway=True, memory=60 * GIB) == (5, "small large")


@pytest.mark.quick
def test_a_guess_is_dropped_if_it_fits_no_pool_or_goes_against_what_the_user_has_set():
    assert guessed(40, memory=8 * GIB) == (40, "large")
    assert guessed(400, memory=8 * GIB) == (8, "small")
    assert guessed(40, memory=8 * GIB, grow=False) == (8, "small")
    assert guessed(5, fixed={"large"}, memory=60 * GIB) == (60, "large")


@pytest.mark.quick
def test_jobs_of_their_own_come_in_few_sizes():
    assert {guessed(size, memory=60 * GIB, dedicated=True)[0] for size in range(9, 17)} == {12, 16}


def short_then(seconds, autosize, prepare=lambda world: None):
    """The walltimes of the jobs that a second lot of calls gets, after a first that took a minute each."""
    walltimes = []

    async def story(world):
        request = {"kind": "work", "duration": "10h", "autosize": autosize}
        world.submit(5, 60, **request)
        await world.finish()
        await world.until(lambda: not world.site.queue)
        entered = world.site.on_enter
        world.site.on_enter = lambda job: (walltimes.append(job.request.walltime / HOUR), entered(job))
        prepare(world)
        world.submit(1, seconds, **request)
        await world.finish(patience=4 * HOUR)

    assert simulate(story, {"cpu": Pool()}).errors == []
    return walltimes


def test_history_shortens_a_walltime_only_under_autosize():
    assert short_then(60, autosize=False) == [16]
    assert short_then(60, autosize=True) == [0.5]


def test_a_call_that_outlasts_its_guess_runs_again_as_asked():
    assert short_then(HOUR, autosize=True) == [0.5, 16]


def test_if_jobs_of_the_guessed_size_never_start_the_call_runs_as_asked():
    def break_short_jobs(world):
        world.start_failure = lambda job: "too short for this site" if job.request.walltime < HOUR else None

    assert short_then(60, autosize=True, prepare=break_short_jobs)[-2:] == [0.5, 16]


def test_a_call_goes_back_to_its_own_pool_if_the_one_that_a_guess_chose_starts_no_job(monkeypatch):
    monkeypatch.setattr(guessed_requests, "_SURROUNDINGS", ())  # the simulation gives each pool its own `env`

    async def story(world):
        entered = world.site.on_enter
        world.site.on_enter = lambda job: (entered(job), reopen(world))
        assert await SimulatedPipeline(world, [Step("work", [60], {"duration": "10h", "autosize": True})]).run() < HOUR

    def reopen(world):
        world.site.habits.queue_delay = (1, 5)

    pools = {"short": Pool(walltime="1h"), "long": Pool(walltime="24h")}
    world = simulate(story, pools, Habits(queue_delay=(2 * HOUR, 2 * HOUR)))
    assert [(job.pool, job.started is None) for job in world.jobs] == [("short", True), ("long", False)]
    assert any("goes back to pool 'long'" in notice for notice in world.notices)


def test_calls_that_are_resized_overtake_no_earlier_call():
    async def story(world):
        for kind, count in (("resized", 1), ("earlier", 1), ("resized", 2)):
            world.submit(count, 60, kind=kind, duration="10h", autosize=kind == "resized")
        await world.finish()

    world = simulate(story, {"cpu": Pool(cores=1, max_jobs=1)})
    assert list(world.done) == sorted(world.done)


def test_a_job_is_ordered_ahead_in_the_size_that_its_task_will_get():
    ordered = []

    async def story(world):
        for pool in ("small", "large"):
            world.scheduler.queue_waits.record(pool, 600)
        entered = world.site.on_enter
        world.site.on_enter = lambda job: (ordered.append(job.request.memory), entered(job))
        first = Stage("first", (Tasks(Resources(), 1, 1000),), ready=1)
        request = Resources(memory=60 * GIB, autosize=True)
        last = Stage("last", (Tasks(request, 1, 1000),), after=("first",), guesses=((5 * GIB, None),))
        world.scheduler.expect("run", [first, last], True)
        world.submit(1, 1000, kind="first")
        await world.until(lambda: len(ordered) == 2)

    assert simulate(story, {"small": Pool(max_memory="16GB"), "large": Pool(max_memory="256GB")}).errors == []
    assert ordered[1] == 6 * GIB
