"""What a sweep needs of `map` and of futures."""

import asyncio
import os
import time
from pathlib import Path

import pytest

import teamster as tm

from support import wait_until

pytestmark = pytest.mark.xdist_group("sweeps")


def test_an_error_from_map_names_its_item(cluster):
    with pytest.raises(ZeroDivisionError, match=r"item 2 of the map: divmod\(7, 0\)"):
        list(cluster.map(divmod, [5, 6, 7], [1, 2, 0]))
    with pytest.raises(TypeError, match=r"item 0 of the map: abs\(\{'rate': PosixPath\('a'\)\}\)"):
        list(cluster.map(abs, [{"rate": Path("a")}]))
    with pytest.raises(TypeError) as caught:
        list(cluster.map(abs, [1, ValueError()]))
    assert caught.value.__notes__ == ["This came from item 1 of the map"]


def test_errors_can_take_the_place_of_results(cluster):
    def trial(number):
        return os._exit(1) if number == 150 else 1 // (number % 100)

    outcomes = list(cluster.map(trial, range(300), return_exceptions=True))
    errors = {position: type(value) for position, value in enumerate(outcomes) if isinstance(value, Exception)}
    assert len(outcomes) == 300
    assert errors == dict.fromkeys([0, 100, 200], ZeroDivisionError) | {150: tm.TaskDied}
    unfit = cluster.using(gpus=99).map(abs, range(30), return_exceptions=True, ordered=False)
    assert [type(error) for error in unfit] == [tm.NoPoolFits] * 30


def test_unordered_results_do_not_wait_for_a_slow_call(cluster, tmp_path):
    def slow_at_first(number):
        while number == 0 and not (tmp_path / "go").exists():
            time.sleep(0.02)
        return number

    results = cluster.map(slow_at_first, range(50), ordered=False, buffersize=5, timeout=60)
    assert sorted(next(results) for _ in range(49)) == list(range(1, 50))
    (tmp_path / "go").touch()
    assert list(results) == [0]


def test_a_future_can_be_awaited_and_has_its_own_job_and_output(cluster):
    def speak(number):
        print(f"line {number}")
        return tm.context().job_id

    async def main():
        return await asyncio.gather(*futures)

    futures = [cluster.submit(speak, number) for number in range(40)]
    assert asyncio.run(main()) == [future.job_id for future in futures]
    assert [future.output() for future in futures] == [f"line {number}\n" for number in range(40)]

    running = cluster.submit(lambda: print("begun") or time.sleep(1000))
    wait_until(lambda: running.output() == "begun\n")
    assert running.abort() and running.output() == "begun\n"

    ranks = cluster.using(ranks=2, echo=False).submit(speak, 1)
    assert ranks.result() == [ranks.job_id] * 2 and ranks.output() == "line 1\n" * 2
