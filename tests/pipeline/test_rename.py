import random

import pytest

import teamster as tm
from teamster.pipeline import maintenance

from support import write
from support.pipelines import layout_of, run

pytestmark = pytest.mark.quick


def make(number):
    return {"file": tm.File(write(tm.context().output / "x", str(number))), "drawn": number < 0 and random.random()}


def define(name="align", numbers=(1, 2), function=make):
    pipeline = tm.Pipeline()
    made = pipeline.add(name, function, tm.each({f"n{n}": n for n in numbers}))
    made.pick("file").publish("results/{key}")
    pipeline.add("count", len, made)
    pipeline.add("texts", tm.File.read_text, tm.each(made.pick("file")))
    return pipeline


def rename(pipeline, old, new):
    return maintenance.rename(layout_of(pipeline), pipeline, old, new)


def test_the_dry_run_suggests_it_and_then_nothing_is_built():
    run(define(numbers=(3,)))
    run(define())
    pipeline = define("bwa align")
    assert "teamster rename align 'bwa align'" in pipeline.why("bwa align")
    assert "rename" not in define("other", function=abs).why("other")

    assert rename(pipeline, "align", "bwa align") == (2, 0)
    assert tm.read("bwa align[n2]")["file"].read_text() == "2"
    assert pipeline.outdated() == []
    assert run(pipeline) == run(define("bwa align", numbers=(3,))) == []
    with pytest.raises(tm.TeamsterError, match="has not been built"):
        tm.read("align")


def test_results_outlast_a_second_rename_and_a_clean_before_any_run():
    run(define())
    rename(define("b"), "align", "b")
    rename(pipeline := define("c"), "b", "c")
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert run(pipeline) == []
    assert tm.read("c[n1]")["file"].read_text() == "1"


def test_a_result_that_used_its_seed_is_built_again_unless_it_is_accepted():
    run(define(numbers=(1, -1, -2)))
    drawn = {key: value["drawn"] for key, value in tm.read("align").items()}
    pipeline = define("new", numbers=(1, -1, -2))
    assert rename(pipeline, "align", "new") == (1, 2)
    assert "seed" in pipeline.why("new[n-1]")
    maintenance.accept(pipeline, ["new[n-2]"])
    assert run(pipeline) == ["count", "new[n-1]"]
    assert [value["drawn"] == drawn[key] for key, value in tm.read("new").items()] == [True, False, True]


def test_a_rename_does_not_hide_an_edit():
    run(define())
    pipeline = define("new", function=lambda number: make(number))
    rename(pipeline, "align", "new")
    assert {"new[n1]", "new[n2]"} <= set(run(pipeline))


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("aling", "count", "did you mean 'align'"), ("align", "bwa", "no target 'bwa'"), ("align", "count", "of its own")],
)
def test_a_wrong_name_changes_nothing(old, new, problem):
    run(pipeline := define())
    with pytest.raises(tm.ConfigError, match=problem):
        rename(pipeline, old, new)
    assert pipeline.outdated() == []


def test_results_that_the_new_name_had_long_ago_do_not_hide_the_renamed_ones():
    def named(name, number):
        pipeline = tm.Pipeline(rerun="never")
        pipeline.add(name, abs, number)
        return pipeline

    run(named("new", 1))
    run(named("old", 2))
    maintenance.rename(layout_of(pipeline := named("new", 2)), pipeline, "old", "new")
    assert (run(pipeline), tm.read("new")) == ([], 2)
