import random
from collections import OrderedDict, namedtuple
from itertools import count
from pathlib import Path

import numpy
import pandas
import pytest

import teamster as tm
from teamster.pipeline.definition import graph_of
from teamster.pipeline.digests import id_of
from teamster.pipeline.graph import MAX_BRANCHES
from teamster.pipeline.remote.seeds import seed_of
from teamster.store.pickling import Project

from support import write
from support.fingerprints import loaded
from support.pipelines import Bench, run

pytestmark = pytest.mark.quick

Pair = namedtuple("Pair", "left right")


def echo(value):
    return value


def together(*values, **named):
    return (*values, *named.values())


def length(file):
    return len(file.read_text())


def draw(_):
    return random.random(), numpy.random.random(), tm.context().seed


def over(elements, *functions):
    pipeline = tm.Pipeline()
    for name, function in zip("abc", functions, strict=False):
        elements = pipeline.add(name, function, tm.each(elements))
    return pipeline


def test_inserting_one_element_builds_one_branch_of_each_target():
    assert run(over([1, 3], str, len)) == ["a[0]", "a[1]", "b[0]", "b[1]"]
    pipeline = over([1, 2, 3], str, len)
    assert run(pipeline) == ["a[1]", "b[1]"]
    assert pipeline.read("a") == ["1", "2", "3"]
    pipeline = over([3, 1], str, len)
    assert run(pipeline) == []
    assert pipeline.read("a") == ["3", "1"]


def test_an_equal_result_stops_the_cascade_even_if_the_element_changed():
    run(over([1, 2], abs, str))
    pipeline = over([1, -2], abs, str)
    assert run(pipeline) == ["a[1]"]
    assert pipeline.read("b") == ["1", "2"]


def test_a_result_that_used_its_seed_is_not_passed_to_another_branch():
    run(over([1, 2], abs, draw))
    assert run(over([1, -2], abs, draw)) == ["a[1]", "b[1]"]


def test_a_branch_keeps_its_seed_when_its_file_changes():
    write("a.txt", "one")
    pipeline = over([tm.File("a.txt")], length, draw)
    run(pipeline)
    write("a.txt", "two")
    assert run(pipeline) == ["a[a.txt]"]


def test_seeds_are_distinct_for_equal_elements_and_the_same_in_any_order(tmp_path, monkeypatch):
    outcomes = []
    for seed in range(3):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        run(pipeline := over([1, 1, -1, 1], abs, draw, draw), seed=seed)
        outcomes.append(pipeline.read("b") + pipeline.read("c"))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert all(len(set(column)) == 8 for column in zip(*outcomes[0], strict=True))
    first, second, seed = outcomes[0][0]
    assert (first, second) == (random.Random(seed).random(), numpy.random.RandomState(seed).random())


def test_each_advances_together_and_cross_adds_an_axis_the_last_fastest():
    pipeline = tm.Pipeline()
    letters = pipeline.add("letters", echo, tm.each(["ab", "c"]))
    pipeline.add("grid", together, tm.each(letters), tm.each([1, 2]), tm.cross([0.1, 0.2]))
    pipeline.add("square", together, tm.cross([0, 1]), tm.cross(letters))
    run(pipeline, seed=1)
    assert pipeline.read("grid") == [("ab", 1, 0.1), ("ab", 1, 0.2), ("c", 2, 0.1), ("c", 2, 0.2)]
    assert pipeline.read("square") == [(0, "ab"), (0, "c"), (1, "ab"), (1, "c")]
    assert pipeline.read("grid[2]") == ("c", 2, 0.1)


def test_keys_are_kept_downstream_and_crossed_into_tuples():
    pipeline = tm.Pipeline()
    samples = pipeline.add("samples", str, tm.each({"S1": 1, "S2": 2}))
    fits = pipeline.add("fits", together, tm.each(samples), tm.cross({"low": 0, "high": 9}))
    pipeline.add("again", together, tm.each(fits), tm.cross([True]))
    pipeline.add("all", echo, samples)
    assert "fits[S2,high]" in run(pipeline)
    assert pipeline.read("all") == {"S1": "1", "S2": "2"}
    assert list(pipeline.read("fits")) == [("S1", "low"), ("S1", "high"), ("S2", "low"), ("S2", "high")]
    assert pipeline.read("again")["S2", "low", 0] == (("2", 0), True)
    assert pipeline.read("fits[S2, high]") == pipeline.read("fits[('S2', 'high')]") == ("2", 9)
    with pytest.raises(tm.ConfigError, match="did you mean 'S1'"):
        pipeline.read("samples[s1]")


def test_dicts_pair_up_by_key():
    pipeline = tm.Pipeline()
    second = pipeline.add("second", echo, tm.each({"b": 20, "c": 30, "a": 10}))
    pipeline.add("pairs", together, tm.each({"a": 1, "b": 2, "c": 3}), tm.each(second))
    run(pipeline, seed=2)
    assert pipeline.read("pairs") == {"a": (1, 10), "b": (2, 20), "c": (3, 30)}
    pipeline.add("odd", together, tm.each({"a": 1, "b": 2, "z": 3}), tm.each(second))
    with pytest.raises(tm.PipelineFailed, match="lacks the key 'z'"):
        run(pipeline)


def test_unequal_lengths_are_named():
    pipeline = tm.Pipeline()
    pipeline.add("sums", lambda x, y: x + y, tm.each([1, 2]), tm.each([1, 2, 3]))
    with pytest.raises(tm.PipelineFailed, match="`x` has 2 elements, `y` has 3 elements"):
        run(pipeline)


def test_zero_branches_read_as_empty_and_let_the_rest_run():
    pipeline = tm.Pipeline()
    none = pipeline.add("none", str, tm.each(pipeline.files("files", "*.nothing")))
    crossed = pipeline.add("crossed", together, tm.each(none), tm.cross([1, 2]))
    pipeline.add("all", together, crossed, pipeline.add("keyed", str, tm.each({})))
    bench = Bench()
    assert bench.run(pipeline) == ["all"]
    assert pipeline.read("all") == ([], {})
    assert "no file matches *.nothing" in bench.notices[0]


def test_a_branch_starts_as_soon_as_its_own_upstream_branch_ends():
    bench = Bench(choose=lambda calls: calls[-1])
    bench.run(over([1, 2], echo, echo, echo))
    assert [call.info.label for call in bench.ran] == ["a[1]", "b[1]", "c[1]", "a[0]", "b[0]", "c[0]"]


def blobs(sizes):
    return {f"n{size}": bytes(size) for size in sizes}


def test_a_branch_loads_only_its_own_element_of_a_value():
    def define(sizes):
        pipeline = tm.Pipeline()
        pipeline.add("sizes", len, tm.each(pipeline.add("blobs", blobs, sizes)))
        return pipeline

    run(define([10, 2_000_000]))

    def delete_the_whole(bench):
        for file in (graph_of(pipeline).root / ".teamster/store/values").iterdir() if bench.ran else ():
            file.unlink()

    pipeline = define([5000, 10, 2_000_000])
    assert run(pipeline, before_call=delete_the_whole) == ["blobs", "sizes[n5000]"]
    assert pipeline.read("sizes") == {"n5000": 5000, "n10": 10, "n2000000": 2_000_000}


@pytest.mark.parametrize("storage", ["worker", "driver"])
def test_branching_over_a_value_that_is_built_already_does_not_build_it_again(storage):
    pipeline = tm.Pipeline(storage=storage)
    made = pipeline.add("blobs", blobs, [1, 500])
    run(pipeline)
    pipeline.add("sizes", len, tm.each(made))
    assert pipeline.outdated() == ["sizes"]
    assert run(pipeline) == ["sizes[n1]", "sizes[n500]"]
    assert pipeline.outdated() == []


def test_a_value_without_elements_fails_the_target_that_branches_over_it():
    pipeline = tm.Pipeline()
    pipeline.add("each", str, tm.each(pipeline.add("one", echo, 1)))
    with pytest.raises(tm.PipelineFailed, match="`one`: a single int has no elements") as raised:
        run(pipeline)
    assert list(raised.value.failures) == ["each"]


@pytest.mark.parametrize(
    "elements", ["abc", range(10**12), 3, {1, 2}, tm.File("a"), pandas.DataFrame({"a": [1]}), numpy.array(1)]
)
def test_what_has_no_clear_elements_is_refused(elements):
    with pytest.raises(tm.ConfigError, match=r"tm\.each: "):
        tm.each(elements)


def test_targets_and_marks_are_found_inside_containers():
    pipeline = tm.Pipeline()
    one, two = pipeline.add("one", echo, 1), pipeline.add("two", echo, 2)
    pipeline.add("nested", echo, {"a": [one, (two, one)], "b": Pair(two, 0), "c": OrderedDict(x=tm.each(range(2)))})
    pipeline.add("among", echo, tm.each({"first": [one], "second": two}))
    run(pipeline)
    assert pipeline.read("nested[1]") == {"a": [1, (2, 1)], "b": Pair(2, 0), "c": OrderedDict(x=1)}
    assert pipeline.read("among") == {"first": [1], "second": 2}


def test_a_branch_that_changes_a_shared_argument_does_not_change_it_for_the_next():
    def append(item, written, upstream):
        written.append(item)
        upstream.append(item)
        return written + upstream

    pipeline = tm.Pipeline()
    pipeline.add("lists", append, tm.each([1, 2]), [], pipeline.add("empty", list))
    run(pipeline)
    assert pipeline.read("lists") == [[1, 1], [2, 2]]


def test_too_many_combinations_are_refused_before_they_are_made():
    pipeline = tm.Pipeline()
    pipeline.add("grid", together, *(tm.cross(range(1000)) for _ in range(4)))
    with pytest.raises(tm.PipelineFailed, match=f"{MAX_BRANCHES:,}"):
        run(pipeline)


def test_resources_may_be_functions_of_the_arguments_that_they_name():
    def align(reference, sample, threads=2):
        return sample

    pipeline = tm.Pipeline(cores=lambda threads=1: threads)
    sizes = pipeline.add("sizes", echo, tm.each({"a": 1, "b": 3}))
    target = pipeline.add("align", align, "genome", tm.each(sizes))
    target.using(memory=lambda sample: f"{sample}GB", priority=lambda first: len(first))
    (bench := Bench()).run(pipeline)
    asked = {call.info.label: call.resources for call in bench.ran}
    assert [(asked[name].memory >> 30, asked[name].cores, asked[name].priority) for name in bench.built[:2]] == [
        (1, 2, 6),
        (3, 2, 6),
    ]
    target.using(version="2", memory=lambda sample: sample)
    with pytest.raises(tm.PipelineFailed, match=r"`align\[a\]`: memory: 1 has no unit"):
        run(pipeline)


def test_branches_whose_seeds_would_collide_get_distinct_ones_in_any_order():
    project, seen = Project(Path.cwd()), {}
    pair = next([seen[seed], n] for n in count() if seen.setdefault(seed := seed_of("a", id_of(n, project)), n) != n)
    run(over(pair[:1], draw))
    run(pipeline := over(pair, draw))
    first, second = pipeline.read("a")
    assert first[2] != second[2]
    pipeline = over(pair[::-1], draw)
    assert run(pipeline) == []
    assert pipeline.read("a") == [second, first]


def test_no_branches_over_a_dict_read_as_a_dict():
    run(pipeline := over({}, abs))
    assert pipeline.read("a") == {}


def test_inserting_a_target_into_a_list_of_targets_builds_one_branch():
    def define(names):
        pipeline = tm.Pipeline()
        pipeline.add("each", draw, tm.each([pipeline.add(name, echo, name) for name in names]))
        return pipeline

    run(define("bc"))
    assert run(define("abc")) == ["a", "each[0]"]


def test_inserting_an_output_among_others_of_its_name_builds_one_branch():
    def save(text):
        (file := tm.File(tm.context().directory / "out.txt")).write_text(text)
        return file

    def define(texts):
        pipeline = over(texts, save)
        pipeline.add("lengths", length, tm.each(pipeline.add("gathered", echo, pipeline["a"])))
        return pipeline

    run(define(["bb", "ccc"]))
    pipeline = define(["a", "bb", "ccc"])
    assert run(pipeline) == ["a[0]", "gathered", "lengths[out.txt]"]
    assert pipeline.read("lengths") == [1, 2, 3]


def test_a_branch_over_a_function_is_the_same_whether_the_file_is_run_or_imported():
    def ids(name):
        with loaded(".", {"pipeline.py": "def f(): pass\ng = lambda: f()"}, name) as script:
            project = Project.of_script(Path.cwd(), vars(script))
            return id_of(script.f, project), id_of(script.g, project)

    assert ids("__pipeline__") == ids("pipeline")
