"""Jobs on nodes that stop answering, and idle jobs that stand in the way of others."""

from asyncio import sleep

import pytest

from teamster import Pool

from support.fake_site import Habits
from support.simulation import simulate

pytestmark = pytest.mark.quick


async def job_on_a_node_that_dies(world):
    """The batch system accepts its cancelling, and goes on listing it."""
    world.scale(1, "p")
    await world.until(lambda: world.workers)
    (job,), (listed,) = world.fleet.jobs.values(), world.site.ours()
    end = world.site.end
    world.site.end = lambda it, *cause: setattr(it, "state", "unknown") if it is listed else end(it, *cause)
    listed.is_late = True  # exempts it from the simulation's count against max_jobs
    return job, listed


def one_job():
    return {"p": Pool(cores=1, max_jobs=1)}


def test_the_job_of_a_dead_node_is_replaced_at_once_and_closing_does_not_wait_for_it():
    async def story(world):
        job, listed = await job_on_a_node_that_dies(world)
        world.fleet.set_unreachable(job, True, "c2")
        await world.until(lambda: len(world.workers) == 2, patience=15)
        assert listed.state == "running", "it may only be cut off"
        world.fleet.worker_lost(job, "c2", was_last=True, silent=True)
        await world.until(lambda: listed.state == "unknown", patience=5)
        ending = await world.fleet.ending_of(job)
        assert ending.verdict.cause == "node" and "c2" in ending.verdict.words
        assert job.state == "ending" and not job.cause, "only the batch system can tell that it has ended"
        world.closed_at = world.now

    world = simulate(story, one_job())
    assert world.lasted - world.closed_at < 5 and len(world.site.queue) == 1
    assert any("c2" in notice for notice in world.notices)


def test_closing_does_not_wait_for_a_dead_node_that_nobody_has_noticed():
    async def story(world):
        await job_on_a_node_that_dies(world)
        world.closed_at = world.now

    world = simulate(story, one_job())
    assert world.lasted - world.closed_at < 12 and world.is_empty


def test_max_jobs_holds_again_when_an_unreachable_job_comes_back():
    async def story(world):
        world.submit(2, 100, duration="100s")
        await world.until(lambda: world.workers)
        (job,), (listed,) = world.fleet.jobs.values(), world.site.ours()
        listed.is_late, world.site.habits.queue_delay = True, (500, 500)
        world.fleet.set_unreachable(job, True, "c2")
        await world.until(lambda: len(world.site.queue) == 2, patience=15)
        world.fleet.set_unreachable(job, False)
        await world.until(lambda: world.site.ours() == [listed], patience=6)
        await world.finish()

    assert len(simulate(story, one_job()).done) == 2


@pytest.mark.parametrize(
    ("reason", "queue", "min_jobs", "leaving"),
    [
        ("Resources", "a", 0, 3),
        ("QOSMaxCpuPerUserLimit", "a,b", 0, 3),
        ("Not Running: Insufficient amount of resource: mem", "a", 1, 2),
        ("", "a", 0, 3),
        ("Resources", "b", 0, 0),
        ("Priority", "a", 0, 0),
        ("BeginTime", "a", 0, 0),
    ],
)
def test_idle_jobs_leave_for_a_pending_one_only_where_that_may_help(reason, queue, min_jobs, leaving):
    async def story(world):
        world.submit(3, 20, pool="p", duration="1h")
        await world.finish()
        world.site.habits.queue_delay, world.site.pending_reason = (999, 999), reason
        world.submit(1, 1, pool="q")
        await sleep(12)
        assert len(world.site.ours("p")) == 3 - leaving and len(world.site.ours("q")) == 1

    idle = Pool(cores=1, queue="a", idle_timeout="1h", min_jobs=min_jobs)
    simulate(story, {"p": idle, "q": Pool(cores=2, queue=queue)}, Habits(queue_delay=(1, 1)))
