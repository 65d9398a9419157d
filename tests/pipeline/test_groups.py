"""`tm.group`, `tm.flatten`, shorter keys, `tm.Skip`, `pick` and `tm.context().key`."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import teamster as tm
from teamster.journal.events import BranchNoted, TargetProgress
from teamster.pipeline.definition import graph_of
from teamster.pipeline.dry_run import dry_run_table
from teamster.pipeline.explain import explain_plan, preview_run
from teamster.pipeline.plan import picking

from support import write
from support.pipelines import Bench, run

pytestmark = pytest.mark.quick

LANES = {("A", "L1"): "a1", ("A", "L2"): "a2", ("B", "L1"): "b1", ("B", "L2"): "b22"}


def align(lane):
    if lane == "corrupt":
        raise OSError("truncated gzip")
    return lane.upper()


def merge(bams):
    return "+".join(bams.values())


def check(sample, least):
    if len(sample) < least:
        raise tm.Skip(f"only {len(sample)} reads")
    return sample


def split(sample):
    return {"chr1": sample[:2], "chr2": sample[2:]}


def call(region, sample):
    return f"{region}/{len(sample)}"


def same(*values):
    return values[0] if len(values) == 1 else values


def own_key(*_):
    return tm.context().key


def study(lanes=LANES, least=0):
    pipeline = tm.Pipeline()
    bams = pipeline.add("align", align, tm.each(lanes))
    merged = pipeline.add("merge", merge, tm.group(bams, by=0))
    passed = pipeline.add("check", check, tm.each(merged), least)
    regions = pipeline.add("regions", split, tm.each(passed))
    calls = pipeline.add("call", call, tm.flatten(regions), tm.each(passed))
    pipeline.add("concat", merge, tm.group(calls, by=0))
    return pipeline


def of_sample(sample):
    names = ["call[{},chr1]", "call[{},chr2]", "check[{}]", "concat[{}]", "merge[{}]", "regions[{}]"]
    return [name.format(sample) for name in names]


def last_of(slow):
    """A bench that runs the branch `slow` only when nothing else waits."""
    return Bench(choose=lambda calls: min(calls, key=lambda call: call.info.label == slow))


def order_of(bench):
    return [call.info.label for call in bench.ran]


def test_a_sample_goes_through_to_the_end_while_a_lane_of_another_is_unfinished():
    (bench := last_of("align[A,L1]")).run(pipeline := study())
    assert order_of(bench).index("concat[B]") < order_of(bench).index("align[A,L1]")
    assert list(pipeline.read("call")) == [("A", "chr1"), ("A", "chr2"), ("B", "chr1"), ("B", "chr2")]
    assert pipeline.read("concat") == {"A": "A1/5++A2/5", "B": "B1/6++B22/6"}


def test_a_group_by_the_inner_key_waits_until_all_its_members_are_known():
    pipeline = study()
    pipeline.add("by region", merge, tm.group(pipeline["call"], by=1))
    last_of("regions[A]").run(pipeline)
    assert pipeline.read("by region") == {"chr1": "A1/5+B1/6", "chr2": "+A2/5++B22/6"}


def test_a_group_over_two_flattens_does_not_wait_for_other_outer_branches():
    pipeline = study()
    letters = pipeline.add("letters", list, tm.flatten(pipeline["regions"]))
    pipeline.add("joined", merge, tm.group(tm.flatten(letters), by=(0, 1)))
    (bench := last_of("letters[B,chr2]")).run(pipeline)
    assert order_of(bench)[-2:] == ["letters[B,chr2]", "joined[B,chr2]"]
    assert pipeline.read("joined[B,chr2]") == "++B+2+2"


def test_a_new_lane_rebuilds_one_sample():
    run(study())
    assert run(study({("B", "L0"): "b0", **LANES})) == ["align[B,L0]", *of_sample("B")]


def test_a_failure_holds_back_only_its_own_sample():
    with pytest.raises(tm.PipelineFailed) as failed:
        run(pipeline := study(LANES | {("B", "L2"): "corrupt"}), errors="continue")
    assert list(failed.value.failures) == ["align[B,L2]"]
    assert pipeline.read("concat[A]") == "A1/5++A2/5"
    for name in ("merge[B]", "call[B,chr1]", "call[*,chr1]", "concat[B]", "concat"):
        with pytest.raises(tm.TeamsterError, match="something that it depends on failed"):
            pipeline.read(name)
    assert run(study()) == ["align[B,L2]", *of_sample("B")]


def test_a_group_that_lacks_a_member_says_so_until_it_is_complete():
    bench, lacks = Bench(), r"its group lacks `align\[B,L2\]`"
    with pytest.raises(tm.PipelineFailed):
        bench.run(pipeline := study(LANES | {("B", "L2"): "corrupt"}), errors="omit")
    for name in ("merge", "merge[B]"):
        with pytest.warns(tm.TeamsterWarning, match=lacks) as warned:
            assert pipeline.read(name) in ("B1", {"A": "A1+A2", "B": "B1"})
        assert warned[0].filename == __file__
        assert "its group lacks `align[B,L2]`" in pipeline.why(name)
    assert "lacks" not in pipeline.why("merge[A]")
    assert [(e.label, e.kind) for e in bench.events if isinstance(e, BranchNoted)] == [("merge[B]", "incomplete")]
    run(pipeline := study())
    assert "lacks" not in pipeline.why("merge")


def test_a_skip_is_cached_with_its_reason_and_passes_downstream():
    run(study())
    assert run(study(least=6)) == ["check[A]", "check[B]"]
    bench, pipeline = Bench(), study(least=6)
    assert bench.run(pipeline) == pipeline.outdated() == []
    assert "`check[A]` was skipped: only 5 reads" in bench.notices
    progress = {event.target: event for event in bench.events if isinstance(event, TargetProgress)}
    assert (progress["concat"].total, progress["concat"].skipped, progress["concat"].no_value) == (2, 1, 1)
    assert list(pipeline.read("concat")) == ["B"] and pipeline.read("call[A,*]") == {}
    for name in ("check[A]", "call[A,chr1]", "concat[A]"):
        assert "only 5 reads" in pipeline.why(name)
        with pytest.raises(tm.TeamsterError, match=r"was skipped: .*only 5 reads"):
            pipeline.read(name)
    pipeline = study()
    assert run(pipeline) == [] and list(pipeline.read("concat")) == ["A", "B"]


def test_what_needs_a_skipped_target_is_skipped_and_loses_its_old_value():
    def define(least):
        pipeline = tm.Pipeline()
        word = pipeline.add("word", check, ["x"], least).using(format="json")
        pipeline.add("whole", same, word)
        pipeline.add("after", same, pipeline.add("elements", same, tm.each(word)))
        pipeline.add("count", len, pipeline.add("shared", same, tm.each([1, 2]), word))
        pipeline.add("listed", same, tm.each({"skipped": word, "kept": 1}))
        return pipeline

    run(define(0))
    pipeline = define(2)
    assert run(pipeline) == ["count", "word"] and pipeline.outdated() == []
    assert [pipeline.read(name) for name in ("shared", "count", "listed")] == [[], 0, {"kept": 1}]
    for name in ("word", "whole", "elements", "elements[0]", "after"):
        with pytest.raises(tm.TeamsterError, match=r"was skipped: .*only 1 reads"):
            pipeline.read(name)


def test_keys_are_those_of_dicts_paths_of_files_or_positions():
    pipeline = tm.Pipeline()
    write("data/a_1.txt", "1"), write("data/a_2.txt", "2"), write("data/b_1.txt", "3")
    files = pipeline.files("files", "data/*")
    pipeline.add("plain", own_key)
    pipeline.add("crossed", own_key, tm.each(["a", "b"]), tm.cross([7]))
    pipeline.add("paths", own_key, tm.each(files), tm.cross({"x": 1}))
    pipeline.add("grouped", len, tm.group(files, by=lambda path: Path(path).name[0]))
    pipeline.add("literal", same, tm.group(LANES, by=(1,)))
    run(pipeline)
    assert pipeline.read("plain") is None and pipeline.read("crossed") == [(0, 0), (1, 0)]
    assert pipeline.read("paths[data/b_1.txt,x]") == ("data/b_1.txt", "x")
    assert pipeline.read("grouped") == {"a": 2, "b": 1}
    assert pipeline.read("literal")["L2",] == {("A", "L2"): "a2", ("B", "L2"): "b22"}


def test_only_a_branch_that_read_its_key_is_rebuilt_when_the_key_changes():
    def define(elements):
        pipeline = tm.Pipeline()
        pipeline.add("read", own_key, tm.each(elements))
        pipeline.add("unread", same, tm.each(elements))
        return pipeline

    run(define(["x", "y", "z"]))
    assert "`tm.context().key`" in define(["y", "x", "z"]).why("read[0]")
    assert run(pipeline := define(["y", "x", "z"])) == ["read[0]", "read[1]"] and pipeline.read("read") == [0, 1, 2]
    run(define({"old": 1}))
    assert run(pipeline := define({"new": 1})) == ["read[new]"] and pipeline.read("read") == {"new": "new"}


def test_shorter_keys_are_matched_on_the_leading_parts():
    pipeline = tm.Pipeline()
    pipeline.add("dict", same, tm.each({"B": 2, "unused": 0, "A": 1}), tm.each(LANES))
    pairs = pipeline.add("pairs", same, tm.each(["x", "y"]), tm.cross([1, 2]))
    pipeline.add("list", same, tm.each(pairs), tm.each(["X", "Y"]))
    pipeline.add("none", same, tm.each(pipeline.add("empty", same, tm.each({"A": 1}), tm.cross([]))), tm.each({"A": 1}))
    run(pipeline)
    assert pipeline.read("none") == {}
    assert pipeline.read("dict[A,L2]") == (1, "a2") and pipeline.read("dict[B,L1]") == (2, "b1")
    assert [letter for _, letter in pipeline.read("list")] == ["X", "X", "Y", "Y"]


def test_a_flatten_that_is_added_later_rebuilds_nothing_upstream():
    pipeline = tm.Pipeline()
    parts = pipeline.add("parts", list, tm.each({"A": "xx", "B": ""}))
    run(pipeline)
    pipeline.add("flat", same, tm.flatten(parts))
    assert "a job will have to take" in pipeline.why("flat")
    assert run(pipeline) == ["flat[A,0]", "flat[A,1]"]


@dataclass
class Fit:
    slope: int
    notes: str


def fit(slope, notes):
    return Fit(slope, notes)


@pytest.mark.parametrize("on_driver", [True, False])
def test_what_uses_a_pick_reruns_only_if_that_entry_changes(on_driver, monkeypatch):
    def define(slopes, notes):
        pipeline = tm.Pipeline()
        fits = pipeline.add("fit", fit, tm.each(slopes), notes * 5000)
        pipeline.add("each", same, tm.each(fits.pick("slope")))
        pipeline.add("all", same, fits.pick("slope"), pipeline.add("one", dict, x=[notes, 3]).pick("x").pick(1))
        return pipeline

    def built(pipeline):
        names = run(pipeline)
        assert any("pick" in name for name in names) is not on_driver
        return [name for name in names if "pick" not in name]

    monkeypatch.setattr(picking, "LARGEST_LOADED", 2**20 if on_driver else 0)
    built(define({"A": 1, "B": 2}, "x"))
    assert built(define({"A": 1, "B": 2}, "y")) == ["fit[A]", "fit[B]", "one"]
    pipeline = define({"A": 1, "B": 5}, "y")
    assert pipeline.outdated() == ["fit", "each", "all"] and list(pipeline) == ["fit", "each", "one", "all"]
    assert built(pipeline) == ["all", "each[B]", "fit[B]"]
    assert pipeline.read("all") == ({"A": 1, "B": 5}, 3)
    assert pipeline.read(pipeline["fit"].pick("notes").pick(0)) == {"A": "y", "B": "y"}


def two_files(text):
    folder = tm.context().directory
    return {name: tm.File(write(folder / name, content)) for name, content in (("kept", "same"), ("other", text))}


def test_a_picked_file_counts_by_its_content_and_lies_where_its_branch_last_wrote_it():
    def define(text):
        pipeline = tm.Pipeline()
        pipeline.add("size", lambda file: len(file.read_text()), pipeline.add("files", two_files, text).pick("kept"))
        return pipeline

    run(define("1"))
    assert run(pipeline := define("2")) == ["files"]
    assert pipeline.read("files.pick('kept')") == pipeline.read("files")["kept"]


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        (lambda p: tm.group(p["align"], by="sample"), "`by` is a position"),
        (lambda p: tm.group([p["align"]], by=0), "one target that has branches"),
        (lambda p: tm.group(tm.group(p["align"], by=0), by=0), "another tm.group"),
        (lambda p: tm.flatten({"A": [1]}), "takes a target with branches, not a dict"),
        (lambda p: tm.flatten(p.add("one", list)), "use tm.each"),
        (lambda p: p["align"].pick(len), "takes a key"),
        (lambda p: p["align"].pick(0).using(cores=2), "put this on `align`"),
        (lambda p: tm.group(p["align"], by=2), r"the key \('A', 'L1'\) has no such position"),
        (lambda p: tm.group(p["call"], by=2), r"the key \('A', 'chr1'\) has no such position"),
        (lambda p: tm.group(p["call"], by=list), "returned a list, which cannot be a key"),
        (lambda p: tm.flatten(p["merge"]), r"tm.flatten over the value of `merge\[.\]`: a single str"),
        (lambda p: tm.group(tm.flatten(p["merge"]), by=0), "a single str"),
        (lambda p: [tm.each(p["align"]), tm.each({"A": 1})], r"has the key \('B', 'L1'\), but .* has no key"),
        (lambda p: [tm.each(p["call"]), tm.each({"A": 1})], r"has the key \('B', 'chr.'\), but .* has no key"),
        (lambda p: [tm.each(p.add("x", same, tm.each([1, 2]), tm.cross([3, 4]))), tm.each([3, 4])], "a later one"),
        (lambda p: [tm.each(p.add("x", same, tm.each([1, 2]), tm.cross([3, 4]))), tm.each([5, 6, 7])], "equally long"),
        (lambda p: [tm.flatten(p.add(f"x{n}", list, tm.each({"A": range(n)}))) for n in (2, 3)], r"\('A', 2\), which"),
        (lambda p: [tm.flatten(p.add(f"x{n}", list, tm.each({"A": range(n)}))) for n in (3, 2)], r"\('A', 2\), but"),
        (lambda p: p["regions"].pick("chr"), "no entry or attribute 'chr'; did you mean 'chr"),
        (lambda p: p["regions"].pick("items"), "no entry or attribute 'items'"),
        (
            lambda p: tm.flatten(p.add("x", same, tm.each({"A": {("B", "C"): 1}, ("A", "B"): {"C": 2}}))),
            "the key of another",
        ),
    ],
)
def test_a_mistake_is_named(argument, said):
    pipeline = study()
    with pytest.raises((tm.ConfigError, tm.PipelineFailed), match=said):
        pipeline.add("wrong", same, argument(pipeline))
        run(pipeline)


# Some branches


def test_a_pattern_builds_only_those_branches_and_what_they_need():
    pipeline = study()
    needed = ["align[A,L1]", "align[A,L2]", "check[A]", "merge[A]", "regions[A]"]
    assert run(pipeline, "call[A,*]") == sorted([*needed, "call[A,chr1]", "call[A,chr2]"])
    assert pipeline.read("call[A,*]") == {("A", "chr1"): "A1/5", ("A", "chr2"): "+A2/5"}
    assert pipeline.why("call[A,*]").state == "current"
    assert (pipeline.why("align").state, pipeline.why("align").outdated_branches) == ("outdated", 2)
    built = run(pipeline, "call[*,chr2]")
    assert built == ["align[B,L1]", "align[B,L2]", "call[B,chr2]", "check[B]", "merge[B]", "regions[B]"]
    assert run(pipeline, "concat[A]") == ["concat[A]"]
    assert run(pipeline) == ["call[B,chr1]", "concat[B]"]


@pytest.mark.parametrize(
    ("names", "first", "least", "calls"),
    [
        (["call"], 1, 0, ["call[A,chr1]"]),
        (["call"], 3, 0, ["call[A,chr1]", "call[A,chr2]", "call[B,chr1]"]),
        (["call"], 1, 6, ["call[B,chr1]"]),
        (["call[*,chr2]"], 1, 0, ["call[A,chr2]"]),
        ([], 1, 0, ["call[A,chr1]", "call[A,chr2]"]),
    ],
)
def test_first_takes_branches_in_the_order_of_the_value(names, first, least, calls):
    pipeline = study(least=least)
    pipeline.add("summary", len, pipeline["concat"])
    built = run(pipeline, *names, first=first, seed=1)
    assert [name for name in built if name.startswith("call")] == calls
    assert ("align[B,L1]" in built) == ("call[B,chr1]" in calls) and "summary" not in built


def test_a_branch_that_is_needed_whole_is_built_whole():
    pipeline = study()
    pipeline.add("scaled", same, tm.each(pipeline["merge"]), pipeline.add("total", len, pipeline["align"]))
    assert run(pipeline, "scaled[A]") == [
        *(f"align[{s},{lane}]" for s, lane in LANES),
        "merge[A]",
        "scaled[A]",
        "total",
    ]


def test_labels_with_stars_and_commas_stay_reachable():
    pipeline = tm.Pipeline()
    pipeline.add("x", same, tm.each({"*": 1, "a*": 2, "a,b": 3, "a, b": 4, "ab": 5}))
    assert run(pipeline, "x[*]", "x[a, b]") == ["x[*]", "x[a, b]"]
    assert run(pipeline, r"x[*a\*]") == ["x[a*]"]
    assert run(pipeline, "x[**]") == ["x[a,b]", "x[ab]"]
    assert [pipeline.read(name) for name in ("x[*]", "x[a*]", r"x[a\*]", "x[a,b]")] == [1, 2, 2, 3]
    assert pipeline.read("x[a*b]") == {"a,b": 3, "a, b": 4, "ab": 5}


@pytest.mark.parametrize("name", ["align[C,*]", "call[C,*]", "call[A,chr3]", "concat[C]"])
def test_a_pattern_that_matches_nothing_is_refused(name):
    with pytest.raises(tm.ConfigError, match="has no branch"):
        run(study(), name)


def test_a_partial_run_that_fails_lists_only_what_it_needed_as_not_built():
    with pytest.raises(tm.PipelineFailed, match="Not built: regions\n"):
        run(study(least=None), "regions[A]")


def amounts(pipeline, *names):
    table = dry_run_table(explain_plan(preview_run(graph_of(pipeline), names))).splitlines()
    start, end = table[0].index("to build"), table[0].index("why")
    return {row[:start].strip(): row[start:end].strip() for row in table[1:-2] if not row.startswith(" ")}


def test_the_dry_run_counts_the_branches_that_are_known_and_says_what_the_rest_depends_on():
    def define(lanes, genome="v1"):
        pipeline = tm.Pipeline()
        bams = pipeline.add("align", max, tm.each(lanes), pipeline.add("index", str.upper, genome))
        regions = pipeline.add("regions", split, tm.each(pipeline.add("merge", merge, tm.group(bams, by=0))))
        pipeline.add("total", len, pipeline.add("call", same, tm.flatten(regions)))
        return pipeline

    assert list(amounts(define(LANES)).values()) == ["1", "4 of 4", "2 of 2", "2 of 2", "?", "1"]
    assert amounts(define(LANES), "merge[B]") == {"index": "1", "align": "2 of 2", "merge": "1 of 1"}
    with pytest.raises(tm.ConfigError, match="has no branch 'C'"):
        amounts(define(LANES), "merge[C]")
    run(define(LANES))
    more = define(LANES | {("B", "L3"): "b3", ("C", "L1"): "c1"})
    assert list(amounts(more).values()) == ["0", "2 of 6", "1 to 2 of 3", "1 to 2 of 3", "?", "up to 1"]
    assert "call[B,*], call[C,*]: it depends on `regions`" in more.why("call")
    assert amounts(define(LANES, "v2"))["align"] == "up to 4 of 4"
