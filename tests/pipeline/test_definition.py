import asyncio

import pytest

import teamster as tm
from teamster.pipeline.definition import graph_of

from support.pipelines import run

pytestmark = pytest.mark.quick


def add(x, y=0):
    return x + y


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda p: p.add("one", add, 2), "already a target called `one`"),
        (lambda p: p.add(add, add), "needs a name first"),
        (lambda p: p.add("a[1]", add, 1), "square brackets"),
        (lambda p: p.add("", add, 1), "cannot name a target"),
        (lambda p: p.add("b", add(1)), "without calling the function"),
        (lambda p: p.add("b", lambda: (yield)), "return a list"),
        (lambda p: p.add("b", asyncio.sleep, 0), "with asyncio.run"),
        (lambda p: p.add("b", add), "missing a required argument: 'x'"),
        (lambda p: p.add("b", add, 1, memory="1GB"), r"\.using\(memory='1GB'\)"),
        (lambda p: p.add("b", add, 1, rerun="always"), r"\.using\(rerun=\.\.\.\)"),
        (lambda p: p.add("b", add, tm.Pipeline().add("c", add, 1)), "another Pipeline"),
        (lambda p: p["one"].using(memroy="1GB"), "did you mean 'memory'"),
        (lambda p: p["one"].using(rerun="allways"), "did you mean 'always'"),
        (lambda p: p["one"].using(format="csv"), "choose from json, npy, parquet, pickle"),
        (lambda p: p["one"].using(watch=3), "not a function without arguments"),
        (lambda p: p.files("f"), "needs paths or patterns"),
        (lambda p: p.files("f", "*").using(cores=2), "runs no task"),
        (lambda p: list(p["one"]), "tm.each"),
        (lambda p: p["one"]["column"], r"target.pick\('column'\)"),
        (lambda p: f"out/{tm.each([1])}.txt", "tm.each has no value to put into text"),
        (lambda p: tm.each([tm.cross([1])]), "separate arguments"),
        (lambda p: p.outdated("on"), "did you mean 'one'"),
        (lambda p: p.outdated("one[0]"), "has no branches"),
        (lambda p: p.outdated(["one"]), "an argument of its own"),
        (lambda p: p.why("one[0]"), "has no branches"),
        (lambda p: p.run(errors="ignore"), "choose from continue, omit, stop"),
        (lambda p: tm.Pipeline(memory=4), "has no unit"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_remedy(mistake, said):
    (pipeline := tm.Pipeline()).add("one", add, 1)
    with pytest.raises(tm.ConfigError, match=said):
        mistake(pipeline)
    assert pipeline.outdated("one") == ["one"]


def test_in_a_notebook_a_name_is_replaced_and_those_who_use_it_follow():
    cells = {"pipeline": tm.Pipeline(), "add": add}
    exec("a = pipeline.add('a', add, 1); b = pipeline.add('b', add, a, 10)", cells)
    exec("z = pipeline.add('z', add, 2); pipeline.add('a', add, z)", cells)
    assert cells["pipeline"].outdated() == ["z", "a", "b"]
    run(cells["pipeline"])
    assert cells["pipeline"].read(cells["b"]) == 12
    exec("pipeline.add('z', add, b)", cells)
    with pytest.raises(tm.ConfigError, match="in a cycle"):
        cells["pipeline"].outdated()


def test_arguments_are_taken_as_they_are_when_the_target_is_added():
    pipeline, settings = tm.Pipeline(), {}
    for number in range(2):
        settings["number"] = number
        pipeline.add(f"n{number}", dict, settings)
    run(pipeline)
    assert [pipeline.read(name) for name in pipeline] == [{"number": 0}, {"number": 1}]


def test_naming_targets_builds_them_and_what_they_need():
    pipeline = tm.Pipeline()
    pipeline.add("b", add, pipeline.add("a", add, 1))
    pipeline.add("c", add, 1)
    assert run(pipeline, "b") == ["a", "b"]
    with pytest.raises(tm.TeamsterError, match="`c` has not been built"):
        pipeline.read("c")


def test_odd_names_stay_text():
    def folder(_):
        return tm.context().directory

    pipeline = tm.Pipeline()
    pipeline.add("../é $x", folder, tm.each({"a]b": 1, "\udcff": 2, "x, y": 3}))
    run(pipeline)
    assert all(
        path.is_relative_to(graph_of(pipeline).root / ".teamster/store/work") for path in tm.read("../é $x").values()
    )
    assert len({tm.read("../é $x[a]b]"), tm.read("../é $x[x, y]")}) == 2


def test_a_long_chain_needs_no_recursion():
    pipeline = tm.Pipeline()
    last = 0
    for number in range(1200):
        last = pipeline.add(f"n{number}", add, last, 1)
    run(pipeline, last)
    assert pipeline.read(last) == 1200
    assert pipeline.outdated() == []
