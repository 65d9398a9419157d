"""Maps and submits that are large or plain enough to take the quickest ways, and must give what the others do."""

import os
from concurrent.futures import as_completed, wait

import pytest

import teamster as tm

from support import wait_until

pytestmark = pytest.mark.xdist_group("many_calls")


@pytest.mark.parametrize(
    "numbers",
    [
        range(0),
        range(7, 8),
        range(50_000, -50_000, -3),
        range(-(2**62) + 1, 2**62 - 1, 2**62 - 1),
        range(2**63 - 3, 2**63 + 3),
        range(0, 2**80, 2**78),
    ],
)
@pytest.mark.parametrize("buffersize", [None, 5000])
def test_a_range_arrives_as_its_numbers(cluster, numbers, buffersize):
    assert list(cluster.map(repr, numbers, buffersize=buffersize)) == list(map(repr, numbers))


def test_an_error_or_a_crash_in_a_range_is_that_of_its_own_item(cluster):
    def check(number):
        if number == 40_010:
            raise ValueError
        return os._exit(3) if number == 70_010 else number

    numbers = range(10, 100_000, 10)
    results = list(cluster.map(check, numbers, return_exceptions=True))
    errors = {position: result for position, result in enumerate(results) if result != numbers[position]}
    assert {position: type(error) for position, error in errors.items()} == {4000: ValueError, 7000: tm.TaskDied}
    assert errors[4000].__notes__[-1].endswith("check(40010)") and errors[7000].__notes__[-1].endswith("check(70010)")


@pytest.mark.parametrize(
    "odd_one",
    [1.0, True, None, "é", b"x", 2**64 - 1, 2**64, "\ud800", [1], "x" * 900_000],
    ids=lambda value: type(value).__name__,
)
def test_a_result_keeps_its_type_among_many_numbers(cluster, odd_one):
    results = list(cluster.map(lambda number: odd_one if number == 2500 else number, range(3000)))
    assert type(results[2500]) is type(odd_one) and results == [*range(2500), odd_one, *range(2501, 3000)]


def test_numbers_follow_results_that_have_filled_the_slots_memory(cluster):
    def result(number):
        return "x" * 65_000 if 3000 <= number < 3064 else 2**60 + number

    assert list(cluster.map(result, range(60_000))) == list(map(result, range(60_000)))


def test_a_stream_of_futures_can_be_waited_for_in_every_way(cluster):
    futures, called = [cluster.submit(abs, -number) for number in range(3000)], []
    for future in futures[::3]:
        future.add_done_callback(called.append)
    assert not wait(futures[1::3]).not_done and set(as_completed(futures[2::3])) == set(futures[2::3])
    assert [future.result() for future in futures] == list(range(3000))
    wait_until(lambda: len(called) == 1000)
