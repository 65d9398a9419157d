"""The sizes of `autosize` on made-up workloads, in the replay that the benchmark uses for real ones."""

import importlib
import math
import random

import pytest

from teamster.history.sizing import MAX_LEVELS, SizePlan
from teamster.history.targets import History, Subject
from teamster.model.resources import Resources
from teamster.model.units import GIB

from support import ROOT

PEAKS = {
    "level": lambda r, size, place: r.gauss(8, 0.3),
    "linear": lambda r, size, place: (1 + 2 * size) * r.gauss(1, 0.02),
    "quadratic": lambda r, size, place: (1 + size**2 / 3) * r.gauss(1, 0.02),
    "bimodal by size": lambda r, size, place: r.gauss(20 if size > 7 else 2, 0.1),
    "bimodal by chance": lambda r, size, place: r.gauss(r.choice([4, 12]), 0.2),
    "heavy tail": lambda r, size, place: min(2 * r.paretovariate(3), 60),
    "drifting": lambda r, size, place: (2 + 20 * place) * r.gauss(1, 0.02),
    "as asked": lambda r, size, place: r.uniform(58, 64),
}
"""In GiB, from a generator, the input's GiB, and how far along the run is."""


@pytest.fixture
def sizes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("sizes")


def workload(sizes, kind, seed, count=400):
    r = random.Random(seed)
    inputs = [r.uniform(1, 10) for _ in range(count)]
    return [
        sizes.Task("step", 10 * n, 64 * GIB, int(size * GIB), 100, int(PEAKS[kind](r, size, n / count) * GIB))
        for n, size in enumerate(inputs)
    ]


@pytest.mark.parametrize(
    ("kind", "least"),
    [
        ("level", 0.87),
        ("linear", 0.83),
        ("quadratic", 0.65),
        ("bimodal by size", 0.55),
        ("bimodal by chance", 0.6),
        ("heavy tail", 0.33),
        ("drifting", 0.5),
        ("as asked", 0.94),
    ],
)
def test_with_history_little_is_wasted_and_few_are_retried(sizes, kind, least):
    outcomes = [sizes.with_half_as_history(workload(sizes, kind, seed), seed) for seed in range(5)]
    assert sum(outcome.used for outcome in outcomes) / 5 >= least
    assert sum(outcome.retried for outcome in outcomes) / 5 <= 0.04


@pytest.mark.parametrize("kind", PEAKS)
def test_with_no_history_it_is_no_worse_than_as_asked(sizes, kind):
    for seed in range(2):
        tasks = workload(sizes, kind, seed, count=200)
        assert sizes.replay([], tasks, learns=True).used >= sizes.replay([], tasks).used


def guesses(history, inputs, branch=None, **asked):
    plan = SizePlan(history.evidence())
    return [plan.guess(Subject(history, size, branch), Resources(**asked)) for size in inputs]


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "history").of("step", b"")


def test_inputs_of_all_sizes_share_few_amounts(history):
    inputs = [int(GIB * math.exp(step / 100)) for step in range(400)]
    for size in inputs:
        history.record(size, None, size / GIB, 2 * size)
    chosen = guesses(history, inputs)
    assert all(guess.memory >= 2 * size for guess, size in zip(chosen, inputs, strict=True))
    assert len({guess.memory for guess in chosen}) <= 2 * MAX_LEVELS


@pytest.mark.quick
def test_an_input_far_larger_than_any_before_gets_more(history):
    for _ in range(20):
        history.record(GIB, None, 600, GIB)
    usual, huge = guesses(history, [GIB, 10 * GIB])
    assert usual.memory < 1.1 * GIB
    assert huge.memory >= 10 * GIB
    assert huge.duration >= 6000


@pytest.mark.quick
def test_a_trial_on_tiny_inputs_is_no_reason_to_ask_for_more_than_the_user_did(history):
    for size in range(1, 6):
        history.record(size * 10_000, None, size / 10, GIB // 16)
    assert guesses(history, [GIB]) == guesses(history, [GIB], memory=GIB, duration=3600) == [(None, None)]


@pytest.mark.quick
def test_a_branch_that_stood_out_gets_its_own_size(history):
    for number in range(100):
        history.record(0, bytes([number]), 10, GIB)
    history.record(0, b"large", 5000, 20 * GIB)
    (usual,), (large,) = guesses(history, [0], b"\1"), guesses(history, [0], b"large")
    assert usual.memory <= 1.25 * GIB
    assert 20 * GIB < large.memory <= 25 * GIB
    assert large.duration > 5000


@pytest.mark.quick
def test_more_than_was_asked_is_chosen_for_a_need_and_not_for_a_margin(history):
    history.record(0, None, 3000, 4 * GIB - 1000)
    assert guesses(history, [0], memory=4 * GIB, duration=3600) == [(None, None)]
    (more,) = guesses(history, [0], memory=GIB, duration=600)
    assert more.memory > 4 * GIB
    assert more.duration > 3000
