"""Large clusters: simulated ones, and as many real workers as one machine holds."""

import asyncio
import os
import sys
import time
from typing import Any
from unittest import mock

import psutil
from harness import HERE, apart, best_of, show

import teamster as tm
from teamster.backends.local import Local
from teamster.model.site import Site

sys.path.append(str(HERE.parent / "tests"))  # for the simulation

MB = 2**20
REAL_WORKERS = int(os.environ.get("BENCH_WORKERS", "150"))


def time_planning() -> dict[str, float]:
    from support.large_fleet import time_steps

    return time_steps(30_000)


def planning() -> None:
    """simulated fleet of 30,000 jobs in 10 pools, half of them connected"""
    for step, seconds in apart(time_planning).items():
        show(step, f"{seconds * 1000:.0f} ms", seconds < 0.1 if step == "plan" else None, "under 100 ms")


def time_dispatch(jobs: int) -> float:
    from support.large_fleet import with_large_fleet

    seconds = []

    async def story(world: Any) -> None:
        for _ in range(5):
            began = time.process_time()
            for _ in range(40):
                world.submit(1, 1000, pool="p0", duration="1m")
                await asyncio.sleep(0)
            seconds.append((time.process_time() - began) / 40)

    with_large_fleet(jobs, story)
    return min(seconds)


def dispatch() -> None:
    """cost of dispatching one task, by the size of a simulated cluster"""
    small, large = apart(time_dispatch, 6000), apart(time_dispatch, 30_000)
    measured = f"{small * 1e6:.0f} µs with 3,000 workers, {large * 1e6:.0f} µs with 15,000"
    show("driver", measured, large < 1.5 * small, "independent of the size")


class Crowd(Local):
    """This machine as a batch system that starts any number of jobs."""

    one_job = False

    def describe(self) -> Site:
        return Site()


def crowd(count: int) -> dict[str, float]:
    driver = psutil.Process()
    with mock.patch("teamster.tasks.driver.open_backend", lambda config: Crowd({})):
        cluster = tm.Cluster(pools={"crowd": tm.Pool(cores=1)})
    with cluster:
        cluster.scale(1)
        cluster.wait_for_jobs()
        memory = driver.memory_info().rss
        cluster.scale(count)
        found = {"connect": best_of(1, cluster.wait_for_jobs)}
        list(cluster.map(time.sleep, [5] * count))
        found["memory"] = (driver.memory_info().rss - memory) / count / MB
        found["job_memory"] = sum(child.memory_full_info().pss for child in driver.children(True)) / count / MB

        psutil.cpu_percent()
        cpu = time.process_time()
        time.sleep(20)
        found["idle"], found["machine"] = (time.process_time() - cpu) / 20, psutil.cpu_percent() / 100

        cpu = time.process_time()
        found["efficiency"] = 20 / best_of(1, lambda: list(cluster.map(time.sleep, [2] * 10 * count)))
        found["batch"] = (time.process_time() - cpu) / (10 * count)
        found["million"] = best_of(1, lambda: list(cluster.map(abs, range(10**6))))
        found["close"] = best_of(1, cluster.close)
    return found


def workers() -> None:
    """real workers of one core each under the real fleet, all on this machine (BENCH_WORKERS sets how many)"""
    found = apart(crowd, REAL_WORKERS)
    show(f"{REAL_WORKERS} workers", f"connected in {found['connect']:.0f} s, closed in {found['close']:.0f} s")
    show("memory for each", f"{found['memory']:.2f} MB in the driver, {found['job_memory']:.0f} MB in its job")
    show("while idle", f"the driver uses {found['idle']:.0%} of a core, the machine {found['machine']:.0%} of all")
    show("calls of 2 s", f"{found['efficiency']:.0%} of ideal, {found['batch'] * 1000:.1f} ms of the driver for each")
    show("1,000,000 trivial calls", f"{found['million']:.1f} s")
