"""Large values that go from task to task."""

import resource
from typing import Any

import numpy as np
from calls import MB, executor
from harness import apart, best_in_turn, best_of, compare, show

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
    peaks = []

    def time_ours() -> float:
        seconds, peak = apart(time_chains, "teamster")
        peaks.append(peak)
        return seconds

    ours, theirs = best_in_turn(time_ours, lambda: apart(time_chains, "dask")[0])
    show("Teamster", f"{ours:.3g} s")
    show("its driver", f"{max(peaks) / MB:.0f} MB at most", max(peaks) < 250 * MB, "under 250 MB")
    compare("Dask", ours, theirs, 0.4)
