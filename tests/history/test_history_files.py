"""What is kept of calls and queues, and what becomes of it when the files are not as they should be."""

import random
from pathlib import Path

import pytest

from teamster.history.queue_waits import QueueWaits
from teamster.history.targets import History
from teamster.model.config import Config

PATH = Path("history")


def branch(number):
    return number.to_bytes(8, "big")


def run(durations, name="align", code=b"v1", size=lambda number: 100):
    history = History(PATH)
    target = history.of(name, code)
    for number, seconds in enumerate(durations):
        target.record(size(number), branch(number), seconds, 1000)
    target.note_branches(len(durations))
    history.save()
    return target


def stored(name="align", code=b"v1"):
    return History(PATH).of(name, code)


@pytest.mark.quick
def test_an_estimate_follows_the_size_of_the_inputs_and_tells_its_basis():
    assert stored().estimate() is None
    assert run([1, 2, 3, 4, 5, 6], size=lambda number: 10**6 * (number + 1)).evidence().basis == "this run"
    estimate = stored().estimate(10**7)
    assert (estimate.seconds, stored().evidence().basis) == (pytest.approx(10), "this code")
    edited = stored(code=b"v2")
    assert (edited.estimate(10**7), edited.evidence().basis) == (estimate, "before an edit")
    run([50] * 6, code=b"v2")
    assert stored(code=b"v2").estimate(10**7).seconds == 50


def test_it_stays_small_and_still_knows_the_few_long_branches_among_very_many():
    generator = random.Random(0)
    durations = [generator.uniform(3, 5) for _ in range(100_000)]
    durations[77] = durations[99_000] = 30
    run(durations)
    assert PATH.stat().st_size < 40_000
    edited = stored(code=b"v2")
    assert [edited.estimate(100, branch(number)).seconds for number in (77, 99_000)] == [30, 30]
    assert edited.estimate(100, branch(10**7)).seconds == pytest.approx(4, abs=0.2)
    assert (edited.branches, edited.longest_seconds) == (100_000, 30)
    assert edited.total_seconds == pytest.approx(sum(durations))

    durations[77] = 4
    run(durations)
    assert stored().estimate(100, branch(77)).seconds < 5


@pytest.mark.quick
def test_the_targets_that_ran_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr("teamster.history.targets.MAX_SAMPLES_IN_FILE", 25)
    for name in "abac":
        run([1] * 5, name)
    run([1] * 5, "d")
    assert [name for name in "abcd" if stored(name).estimate()] == ["a", "c", "d"]


@pytest.mark.quick
def test_a_damaged_file_counts_as_none_and_is_replaced():
    run([1, 2, 3])
    whole = PATH.read_bytes()
    flipped = whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:]
    for content in (b"", whole[: len(whole) // 2], flipped, b"\0" * 100):
        PATH.write_bytes(content)
        assert stored().estimate() is None
        run([7])
        assert stored().estimate().seconds == 7


@pytest.mark.quick
def test_a_file_that_can_be_neither_read_nor_written_raises_nothing_and_leaves_nothing():
    PATH.mkdir()
    assert run([7]).estimate().seconds == 7
    assert stored().estimate() is None
    assert list(Path().iterdir()) == [PATH]


@pytest.mark.quick
def test_runs_side_by_side_keep_each_others_news(tmp_path):
    config = Config(tmp_path, tmp_path)
    histories, waits = [History(PATH), History(PATH)], [QueueWaits(config), QueueWaits(config)]
    for number in (0, 1):
        histories[number].of(f"target {number}", b"v1").record(0, b"", 1 + number)
        waits[number].record("cpu", 10 + 10 * number)
    for each in histories + waits:
        each.save()
    assert [stored(f"target {number}").estimate().seconds for number in (0, 1)] == [1, 2]
    assert (QueueWaits(config).typical("cpu"), QueueWaits(config).typical("gpu")) == (15, None)
