"""Branches that could be taken for each other are refused."""

from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline.run import loop

from support import write
from support.pipelines import run

pytestmark = pytest.mark.quick


def write_one_path(text, after=None):
    return tm.File(write("x.txt", text))


@pytest.mark.parametrize("errors", ["stop", "omit"])
def test_the_branch_whose_file_was_overwritten_is_neither_read_nor_published(errors, monkeypatch):
    monkeypatch.setattr(loop, "_TICK_SECONDS", 0)
    pipeline = tm.Pipeline(errors=errors)
    pipeline.add("both", write_one_path, tm.each(["one", "two"])).publish("results/{key}.txt")
    with pytest.raises(tm.PipelineFailed, match="both return"):
        run(pipeline)
    with pytest.raises(tm.TeamsterError, match="both return"):
        tm.read("both[0]")
    assert not Path("results/0.txt").exists()


def test_a_finished_target_whose_file_was_overwritten_is_not_read(monkeypatch):
    monkeypatch.setattr(loop, "_TICK_SECONDS", 0)
    pipeline = tm.Pipeline()
    first = pipeline.add("first", write_one_path, "one").publish("first.txt")
    pipeline.add("second", write_one_path, "two", pipeline.add("between", lambda file: 1, first))
    with pytest.raises(tm.PipelineFailed, match="both return"):
        run(pipeline)
    with pytest.raises(tm.TeamsterError, match="both return"):
        tm.read("first")
    assert not Path("first.txt").exists()


def test_a_label_that_two_branches_have_names_neither():
    pipeline = tm.Pipeline()
    pipeline.add("x", str.upper, tm.each({1: "a", "1": "b", 2: "c"}))
    run(pipeline)
    with pytest.raises(tm.ConfigError, match="2 branches called '1'"):
        tm.read("x[1]")
    assert tm.read("x[2]") == "C" and tm.read("x[1*]") == {1: "A", "1": "B"}


@pytest.mark.parametrize("through_a_target", [False, True])
def test_flattened_targets_that_advance_together_need_the_same_outer_branches(through_a_target):
    pipeline = tm.Pipeline()
    x = tm.flatten(pipeline.add("x", list, tm.each({"A": "ab"})))
    y = tm.flatten(pipeline.add("y", list, tm.each({"A": "cd", "B": "ef"})))
    if through_a_target:
        y = tm.each(pipeline.add("upper", str.upper, y))
    pipeline.add("pairs", lambda x, y: x + y, x, y)
    for _ in range(2):
        with pytest.raises(tm.PipelineFailed, match="`y` has the key 'B', which `x` lacks"):
            run(pipeline)


def pairs_with_an_empty_branch(other, through_a_target):
    pipeline = tm.Pipeline()
    x = tm.flatten(pipeline.add("x", list, tm.each({"A": "ab", "B": ""})))
    y = tm.flatten(pipeline.add("y", tuple, tm.each({"A": "cd", "B": other})))
    if through_a_target:
        y = tm.each(pipeline.add("upper", str.lower, y))
    pipeline.add("all", lambda pairs: "".join(pairs.values()), pipeline.add("pairs", lambda x, y: x + y, x, y))
    return pipeline


@pytest.mark.parametrize("through_a_target", [False, True])
@pytest.mark.parametrize("built_before", [None, "x", "y"])
@pytest.mark.parametrize("wanted", ["all", "pairs[*]"])
def test_where_one_flattened_target_is_empty_the_other_must_be_too(wanted, built_before, through_a_target):
    pipeline = pairs_with_an_empty_branch("ef", through_a_target)
    if built_before:
        run(pipeline, built_before)
    for seed in range(2):
        with pytest.raises(tm.PipelineFailed, match=r"`y` has the key \('B', 0\), which `x` lacks"):
            run(pipeline, wanted, seed=seed)
    run(pipeline := pairs_with_an_empty_branch("", through_a_target), wanted)
    run(pipeline)
    assert (pipeline.read("all"), pipeline.outdated()) == ("acbd", [])
