"""A simulated fleet of many jobs, to count and to time."""

import time

from teamster import Pool
from teamster.fleet.planner import plan
from teamster.model.site import Limit

from support.fake_site import Habits
from support.simulation import simulate

POOLS = 10


def with_large_fleet(jobs, story):
    """Run `await story(world)` once `jobs` are in the queue, in ten pools, and about half of them have connected."""
    pools = {f"p{number}": Pool(cores=1, walltime="1d") for number in range(POOLS)}

    async def grow(world):
        for name in pools:
            world.scale(jobs // POOLS, name)
        await world.until(lambda: len(world.workers) >= jobs / 2 and len(world.site.queue) == jobs)
        await story(world)

    return simulate(grow, pools, Habits(Limit(2 * jobs), max_array=jobs // 30, queue_delay=(30, 70)), gathering=10)


def time_steps(jobs=30_000):
    """The seconds of CPU that each recurring step takes, at best of five."""
    seconds = {}

    async def story(world):
        listing = world.site.poll()
        steps = {
            "plan": lambda: plan(world.fleet.state, time.monotonic()),
            "take in a poll": lambda: world.fleet.state.observe(listing, time.monotonic()),
            "review": world.scheduler.review,
        }
        for name, step in steps.items():
            for _ in range(5):
                began = time.process_time()
                step()
                seconds[name] = min(seconds.get(name, 999), time.process_time() - began)

    with_large_fleet(jobs, story)
    return seconds


if __name__ == "__main__":
    for name, taken in time_steps().items():
        print(f"{name}: {1000 * taken:.0f} ms")
