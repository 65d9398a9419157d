"""`max_parallel` and `[limits]`."""

import time
from pathlib import Path

import pytest

import teamster as tm
from teamster.display.waits import explain_waits

from support import wait_until
from support.simulation import simulate


def running(world, *groups):
    batches = [batch for worker in world.workers.values() for batch in worker.batches.values()]
    return sum(batch.label in groups for batch in batches)


async def peaks(world, *groups):
    """The most tasks of these groups that ran at once, and the most jobs that there were."""
    seen = []

    def has_finished():
        seen.append((running(world, *groups), len(world.site.ours())))
        return len(world.done) == world.submitted

    await world.until(has_finished)
    return tuple(map(max, zip(*seen, strict=True)))


@pytest.mark.quick
@pytest.mark.parametrize("seconds", [2, 100])
def test_max_parallel_bounds_the_tasks_and_their_jobs(seconds):
    async def story(world):
        world.submit(600 // seconds, seconds, "f", max_parallel=3, duration=f"{seconds}s")
        await world.until(lambda: running(world, "f") == 3)
        assert "tasks wait for others to end: max_parallel is 3, with 3 running" in explain_waits(
            world.scheduler.waits()
        )
        assert await peaks(world, "f") == (3, 3)

    simulate(story, {"p": tm.Pool(cores=1)})


@pytest.mark.quick
def test_a_tag_is_counted_over_all_pools_and_none_needs_it():
    async def story(world):
        world.submit(4, 100, "a", tags={"matlab": 1}, pool="p")
        world.submit(4, 100, "b", tags={"matlab": 1}, pool="q")
        await world.until(lambda: running(world, "a") == 2)
        assert len(world.site.ours()) == 2
        assert "`b`: 4 tasks wait for others to end: [limits] has matlab = 2" in explain_waits(world.scheduler.waits())
        assert (await peaks(world, "a", "b"))[0] == 2
        world.submit(1, 1, "c", tags={"matlab": 3})

    world = simulate(story, {"p": tm.Pool(cores=1), "q": tm.Pool(cores=4)}, limits={"matlab": 2})
    assert "c asks for matlab=3 in all, and [limits] allows 2" in str(*world.errors)


@pytest.mark.quick
def test_other_tasks_pass_those_that_are_held_back_and_a_lost_task_gives_up_its_place():
    async def story(world):
        world.submit(2, 500, "f", max_parallel=1)
        await world.until(lambda: running(world, "f"))
        world.submit(1, 1, "other")
        await world.until(lambda: world.done, 100)
        world.site.end(world.site.ours()[0], "preempted")
        assert (await peaks(world, "f"))[0] == 1

    simulate(story, {"p": tm.Pool(cores=4)})


def held(path):
    while not Path(path).exists():
        time.sleep(0.05)


def test_a_view_shares_its_count_with_those_made_from_it_and_a_gang_counts_its_ranks(tmp_path):
    with tm.Cluster("local", site={"cores": 4}, limits={"seat": 2}) as cluster:
        view = cluster.using(max_parallel=1)
        first = view.using(tags={"seat": 1}).submit(held, tmp_path / "go")
        wait_until(first.running)
        second, gang = view.submit(abs, -1), cluster.using(ranks=2, tags={"seat": 1}).submit(abs, -2)
        assert cluster.using(max_parallel=1).submit(abs, -3).result() == 3
        assert "max_parallel is 1" in cluster.why() and "seat = 2 for the whole cluster, and 1 in use" in cluster.why()
        (tmp_path / "go").touch()
        assert (second.result(), gang.result()) == (1, [2, 2])
