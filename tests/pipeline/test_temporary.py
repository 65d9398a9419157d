"""`using(temporary=True)`."""

import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline.debug import debug
from teamster.pipeline.run import loop, temporary_files

from support import write
from support.pipelines import Bench, run

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _delete_at_once(monkeypatch):
    monkeypatch.setattr(loop, "_TICK_SECONDS", 0)
    monkeypatch.setattr(temporary_files, "_REST_BETWEEN_PASSES", 0)


def align(text):
    if text == "fail":
        raise ValueError(text)
    return tm.File(write(tm.context().output / "lane.bam", text))


def merge(bams, separator=""):
    return separator.join(bam.read_text() for bam in bams.values())


def by_sample(bams):
    groups = {}
    for key, bam in bams.items():
        groups.setdefault(key[0], {})[key] = bam
    return groups


def define(lanes, glue=None, separator="", make=align):
    lanes = {(name[0], name[1:]): name for name in lanes.split()} if isinstance(lanes, str) else lanes
    pipeline = tm.Pipeline(errors="continue")
    bams = pipeline.add("align", make, tm.each(lanes)).using(temporary=True)
    groups = tm.each(pipeline.add("glue", glue, bams)) if glue else tm.group(bams, by=0)
    pipeline.add("merge", merge, groups, separator)
    return pipeline


def left():
    return sorted(path.read_text() for path in Path().rglob("lane.bam"))


def test_files_go_as_soon_as_their_users_are_built_and_come_back_only_for_those_that_need_them():
    seen = []
    bench = Bench(choose=lambda calls: max(calls, key=lambda call: call.info.depth))
    bench.before_call = lambda _: seen.append(left())
    bench.run(define("A1 A2 B1"))
    assert ["A1", "A2"] in seen and seen[-1] == ["B1"] and left() == []
    assert run(define("A1 A2 B1")) == []
    assert run(define("A1 A2 B1 C1")) == ["align[C,1]", "merge[C]"]

    pipeline = define("A1 A2 B1 B2 C1")
    assert [pipeline.why(name).outdated_branches for name in pipeline] == [2, 0]
    assert run(pipeline) == ["align[B,1]", "align[B,2]", "merge[B]"]
    assert (tm.read("merge[B]"), left()) == ("B1B2", [])


def test_files_stay_for_users_that_failed_or_are_not_in_the_run():
    lanes = {("A", 1): "a", ("B", 1): "b", ("B", 2): "fail"}
    run(define(lanes), "align[A,*]")
    assert left() == ["a"]
    with pytest.raises(tm.PipelineFailed):
        run(define(lanes))
    assert left() == ["b"]
    assert run(define(lanes | {("B", 2): "c"})) == ["align[B,2]", "merge[B]"]


def test_passing_a_file_along_is_not_needing_it():
    run(define("A1 A2 B1", by_sample))
    assert run(define("A1 A2 B1", by_sample)) == [] and left() == []
    assert run(define("A1 A2 B1 C1", by_sample)) == ["align[C,1]", "glue", "merge[C]"]
    assert "align[A,1]" not in run(define("A1 A2 B1 B2 C1", by_sample))
    assert (tm.read("merge[B]"), left()) == ("B1B2", [])


def test_a_function_that_looks_at_a_file_after_all_never_finds_it_missing():
    def those_that_exist(bams):
        with suppress(Exception):
            return by_sample({key: bam for key, bam in bams.items() if bam.exists()})
        return {}

    run(define("A1 B1", by_sample))
    run(define("A1 B1", those_that_exist))
    assert tm.read("merge") == {"A": "A1", "B": "B1"}


def test_why_and_debug_tell_of_files_that_were_deleted():
    def with_total(lanes):
        pipeline = define(lanes)
        pipeline.add("total", merge, pipeline["align"])
        return pipeline

    run(with_total("A1 B1"))
    assert "the temporary files of `align` are made again first" in with_total("A1 B1 C1").why("total")
    with pytest.raises(tm.TeamsterError, match=r"`merge\[A\]` takes temporary files of `align`, which were deleted"):
        debug(with_total("A1 B1"), "merge[A]", step=False)


def elsewhere(how):
    raw = Path("raw/lane.bam")
    if how == "written":
        return tm.File(write("mine/lane.bam", how))
    if how == "found":
        return tm.File(raw)
    link = tm.context().output / "link"
    link.symlink_to((raw if how == "link" else raw.parent).absolute())
    return tm.File(link / raw.name if how == "through a link" else link)


@pytest.mark.parametrize("how", ["written", "found", "link", "through a link", "given"])
def test_only_what_the_task_wrote_is_deleted(how):
    os.utime(write("raw/lane.bam", "raw"), (0, 0))
    lane, make = (tm.File("raw/lane.bam"), lambda file: file) if how == "given" else (how, elsewhere)
    (bench := Bench()).run(define({("A", 1): lane}, make=make))
    assert Path("raw/lane.bam").exists() and not Path("mine/lane.bam").exists()
    assert ("is kept" in str(bench.notices)) == (how in ("found", "through a link"))


def link_to(bam):
    (tm.context().output / "link").symlink_to(bam)
    return tm.File(tm.context().output / "link")


@pytest.mark.parametrize("user", [str, link_to])
def test_a_file_stays_if_a_result_leads_to_it_by_other_means(user):
    pipeline = define("A1")
    pipeline.add("user", user, tm.each(pipeline["align"]))
    (bench := Bench()).run(pipeline)
    assert left() == ["A1"] and "`user[A,1]` links to it or holds its path" in str(bench.notices)


def test_a_file_is_made_again_to_be_published_and_then_stays():
    run(pipeline := define("A1"))
    pipeline["align"].publish("results/{key[0]}.bam", mode="symlink")
    assert run(pipeline) == ["align[A,1]"]
    assert Path("results/A.bam").read_text() == "A1"


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_give_the_right_values_and_leave_no_file(seed):
    def checked(bams):
        assert all(bam.read_text() for bam in bams.values())
        return by_sample(bams)

    chance = random.Random(seed)
    for _ in range(8):
        names = sorted(chance.sample(["A1", "A2", "A3", "B1", "B2", "C1"], chance.randint(3, 6)))
        separator = chance.choice("--+")
        pipeline = define(" ".join(names), [None, by_sample, checked][seed % 3], separator)
        if chance.random() < 0.5:
            pipeline.add("sizes", lambda bam, _: len(bam.read_text()), tm.each(pipeline["align"]), chance.random())
        run(pipeline, seed=chance.random())
        samples = {name[0] for name in names}
        assert tm.read("merge") == {s: separator.join(name for name in names if name[0] == s) for s in samples}
        assert left() == [] and pipeline.outdated() == []
