"""The whole scheduler, in virtual time."""

import asyncio

import pytest

from teamster import Pool, TaskDied
from teamster.scheduler import dispatch
from teamster.scheduler.retries import MAX_LOSSES

from support.simulation import simulate

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("rest", [0, 30], ids=["at once", "after a rest"])
@pytest.mark.parametrize("queues", [dispatch.SHORT_SEARCH, 250])
def test_a_task_runs_on_free_cores_behind_any_number_of_queues_that_wait_for_a_tag(queues, rest):
    async def story(world):
        world.submit(1, 5000, tags={"licence": 1})
        await world.until(lambda: any(worker.batches for worker in world.workers.values()))
        for number in range(queues):
            world.submit(1, 1, kind=f"waits {number}", tags={"licence": 1})
        world.scheduler._dispatcher._rested_at = dispatch.time.monotonic() + rest
        world.submit(1, 1, kind="plain", pool="p")
        await world.until(lambda: world.done, 100)

    world = simulate(story, {"p": Pool(cores=4, tags={"licence": 1}, max_jobs=1)})
    assert list(world.done) == [(queues + 1, 0)]


def test_a_task_whose_jobs_are_all_preempted_is_given_up_with_the_cause():
    async def story(world):
        world.submit(1, 1000)
        while not world.errors:
            await world.until(lambda: world.errors or any(worker.batches for worker in world.workers.values()))
            for job in [] if world.errors else world.site.ours():
                world.site.end(job, "preempted")

    world = simulate(story, {"p": Pool(cores=1)})
    (error,) = world.errors
    assert isinstance(error, TaskDied) and error.cause == "preempted"
    assert world.interrupted["preempted"] == MAX_LOSSES + 1


def test_waits_for_workers_that_overlap_leave_no_job_behind():
    async def story(world):
        world.count_running_workers = lambda: len(world.workers)
        waits = [world.scheduler._waiter.for_workers(count, "p", 600) for count in (1, 120)]
        await asyncio.gather(*waits)
        await world.until(lambda: not world.workers, 600)

    pool = Pool(cores=1)
    assert simulate(story, {"p": pool}).most_connected == 120 and pool.min_jobs == 0
