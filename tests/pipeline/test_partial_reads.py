"""Finished branches can be read during a run, after a kill, and beside failed ones."""

import pytest

import teamster as tm
from teamster.pipeline.run import intents, loop

from support import write
from support.pipelines import Killed, run

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def record_at_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_TICK_SECONDS", 0)
    monkeypatch.setattr(intents, "_REST_BETWEEN_PASSES", 0)


def define(numbers):
    pipeline = tm.Pipeline()
    pairs = pipeline.add("pairs", lambda number: {"x": 1 / number, "y": -number}, tm.each(numbers))
    pipeline.add("sizes", lambda pair: pair["y"], tm.each(pairs))
    pipeline.add("parts", abs, tm.flatten(pairs))
    return pipeline


@pytest.mark.parametrize("seed", range(3))
def test_at_every_step_of_a_run_just_the_finished_branches_read(seed):
    run(define({"a": 8, "b": 2, "gone": 5}))
    whole = {"sizes": {"a": -1, "b": -2, "c": -4}}
    whole["parts"] = {("a", "x"): 1, ("a", "y"): 1, ("b", "x"): 0.5, ("b", "y"): 2, ("c", "x"): 0.25, ("c", "y"): 4}

    def look(bench):
        if not bench.ran:
            return
        for target, values in whole.items():
            names = {key: f"{target}[{','.join(key)}]" for key in values}
            finished = {key: values[key] for key in values if key[0] == "b" or names[key] in bench.built}
            assert tm.read(target, partial=True) == finished
            assert {key: tm.read(names[key]) for key in finished} == finished

    assert len(run(define({"a": 1, "b": 2, "c": 4}), seed=seed, before_call=look)) == 8


def test_after_a_kill_a_result_that_was_to_be_replaced_does_not_count():
    def die(bench):
        if bench.ran:
            raise Killed

    pipeline = tm.Pipeline(rerun="always")
    pipeline.add("texts", lambda number: str(write("text", str(number)).read_text()), tm.each([1, 2]))
    with pytest.raises(Killed):
        run(pipeline, before_call=die)
    with pytest.raises(tm.TeamsterError, match=r"`texts\[1\]` has not been built to its end.*--partial"):
        tm.read("texts")
    run(pipeline)
    with pytest.raises(Killed):
        run(pipeline, before_call=die)
    assert pipeline.read("texts", partial=True) == {0: "1"}
    with pytest.warns(tm.TeamsterWarning, match="still going on or was killed"):
        assert pipeline.read("texts") == ["1", "2"]


@pytest.mark.filterwarnings("error::teamster.TeamsterWarning")
@pytest.mark.parametrize("errors", ["stop", "continue"])
def test_an_earlier_value_is_read_with_a_warning_after_a_run_that_could_not_build_it(errors):
    def with_total(numbers):
        pipeline = define(numbers)
        pipeline.add("total", len, pipeline["sizes"])
        return pipeline

    run(with_total({"a": 1, "b": 2}))
    with pytest.raises(tm.PipelineFailed):
        run(with_total({"a": 0, "b": 2}), errors=errors)
    for name, value in [("total", 2), ("sizes", {"a": -1, "b": -2}), ("sizes[a]", -1), ("parts[a,x]", 1)]:
        with pytest.warns(tm.TeamsterWarning, match="an earlier run left it.*depends on failed") as caught:
            assert tm.read(name) == value
        assert caught[0].filename == __file__
    assert tm.read("sizes[b]") == -2
    assert run(with_total({"a": 1, "b": 2})) == []
    assert tm.read("total") == 2


def test_beside_a_failure():
    with pytest.raises(tm.PipelineFailed):
        run(pipeline := define({"a": 0, "b": 2}), errors="continue")
    assert tm.read("sizes", partial=True) == {"b": -2}
    assert tm.read(pipeline["pairs"].pick("x"), partial=True) == {"b": 0.5}
    with pytest.raises(tm.TeamsterError, match="ZeroDivisionError"):
        tm.read("pairs[a]", partial=True)


def test_a_value_whose_input_changed_under_it_is_read_with_a_warning():
    pipeline = tm.Pipeline()
    pipeline.add("edits", lambda file: write(file.path, "edited").read_text(), tm.File(write("input", "as it was")))
    run(pipeline)
    with pytest.warns(tm.TeamsterWarning, match="`edits` may be wrong.*`input` changed"):
        tm.read("edits")
