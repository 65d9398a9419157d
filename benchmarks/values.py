"""Large values that go from task to task."""

import resource
from typing import Any

import numpy as np
from calls import MB, executor
from harness import apart, best_of, compare, show

CHAINS = 12
LENGTH = 100 * 10**6 // 8


def make(number: int) -> Any:
    return np.full(LENGTH, float(number))


def add_one(array: Any) -> Any:
    return array + 1


def mean(array: Any) -> float:
    return float(array.mean())


def time_chains(tool: str) -> tuple[float, int]:
    """The seconds that they take, and the driver's peak memory."""
    options = {"pure": False} if tool == "dask" else {}
    with executor(tool) as pool:

        def chain(number: int) -> Any:
            made = pool.submit(make, number, **options)
            return pool.submit(mean, pool.submit(add_one, made, **options), **options)

        def run() -> None:
            means = [future.result() for future in [chain(number) for number in range(CHAINS)]]
            assert means == [number + 1 for number in range(CHAINS)]

        seconds = best_of(3, run)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def chains() -> None:
    """twelve chains of make, add one and mean, on arrays of 100 MB, warm"""
    ours, peak = apart(time_chains, "teamster")
    show("Teamster", f"{ours:.3g} s")
    show("its driver", f"{peak / MB:.0f} MB at most", peak < 250 * MB, "under 250 MB")
    compare("Dask", ours, apart(time_chains, "dask")[0], 0.4)
