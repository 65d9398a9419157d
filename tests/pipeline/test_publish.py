import os
import shutil
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.definition import graph_of
from teamster.pipeline.explain import preview_run
from teamster.pipeline.run import published_files

from support import write
from support.pipelines import Bench, Killed, layout_of, run

pytestmark = pytest.mark.quick


def make(text, folder="output"):
    if text == "skip":
        raise tm.Skip("too few")
    if text == "fail":
        raise ValueError(text)
    place = Path("fixed") if folder == "fixed" else getattr(tm.context(), folder)
    return tm.File(write(place / "x.txt", text))


def define(texts, pattern="results/{key}.txt", mode="link", folder="output", **settings):
    pipeline = tm.Pipeline()
    pipeline.add("make", make, tm.each(texts), folder).using(**settings).publish(pattern, mode=mode)
    return pipeline


def published(folder="results"):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def notices(pipeline, *names, **options):
    bench = Bench()
    bench.run(pipeline, *names, **options)
    return "\n".join(bench.notices)


@pytest.mark.parametrize("mode", ["link", "copy", "symlink"])
def test_files_follow_their_branches_and_survive_clean(mode):
    pattern = "results/{key}/{target}-{name}"
    assert "Published 3 files of `make`" in notices(define({"a": "1", "b": "2", "c": "3"}, pattern, mode))
    first = Path("results/a/make-x.txt")
    assert (first.is_symlink(), first.samefile(tm.read("make[a]"))) == (mode == "symlink", mode != "copy")

    said = notices(pipeline := define({"a": "4", "b": "skip"}, pattern, mode))
    assert "Replaced `results/a/make-x.txt`" in said
    assert "Removed `results/b/make-x.txt`, since `make[b]` was skipped" in said
    assert "Removed `results/c/make-x.txt`, since `make[c]` is gone" in said
    assert os.listdir("results") == ["a"]
    assert "results" not in notices(pipeline)

    assert run(define({"a": "1", "b": "2"}, pattern, mode)) == []
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert published() == {"a/make-x.txt": "1", "b/make-x.txt": "2"}


def test_clean_keeps_what_a_link_points_to_when_its_result_is_freed():
    run(define({"a": "1"}, mode="symlink"))
    pipeline = tm.Pipeline()
    pipeline.add("make", make, tm.each({"a": "2"}))
    graph_of(pipeline).file = Path("other.py").absolute()
    run(pipeline)
    assert maintenance.clean(layout_of(pipeline), pipeline, True).results == {"make": 1}
    assert published() == {"a.txt": "1"}


def test_a_new_pattern_moves_the_files_and_builds_nothing():
    run(define({"a": "1"}))
    assert run(define({"a": "1"}, "results/new/")) == []
    assert published() == {"new/x.txt": "1"}
    os.unlink("results/new/x.txt")
    run(define({"a": "1"}, "results/new/", "symlink"))
    assert Path("results/new/x.txt").is_symlink()
    pipeline = tm.Pipeline()
    pipeline.add("make", make, tm.each({"a": "1"}), "output")
    assert "is no longer published" in notices(pipeline)
    assert published() == {}


def test_a_failed_branch_is_withdrawn_and_one_that_was_not_asked_for_stays():
    run(define({"a": "1", "b": "2", "c": "3"}))
    run(define({"a": "4", "b": "5", "c": "3"}), "make[a]")
    assert published() == {"a.txt": "4", "b.txt": "2", "c.txt": "3"}
    with pytest.raises(tm.PipelineFailed):
        run(define({"a": "fail", "b": "5", "c": "3"}), errors="continue")
    assert published() == {"b.txt": "5", "c.txt": "3"}


def test_a_file_of_the_users_is_neither_overwritten_nor_removed():
    write("results/a.txt", "mine")
    write("results/b.txt", "2")
    with pytest.raises(tm.PipelineFailed, match=r"`results/a.txt` was not published: it exists"):
        run(define({"a": "1", "b": "2", "c": "3"}))
    assert published() == {"a.txt": "mine", "b.txt": "2", "c.txt": "3"}
    run(define({}))
    assert published() == {"a.txt": "mine", "b.txt": "2"}


@pytest.mark.parametrize("folder", ["output", "directory"])
@pytest.mark.parametrize("mode", ["link", "copy", "symlink"])
def test_an_edit_is_kept_and_never_becomes_the_result(mode, folder):
    run(pipeline := define({"a": "1"}, mode=mode, folder=folder))
    Path("results/a.txt").write_text("edited")
    assert "was edited, and is left as it is" in notices(pipeline)
    assert tm.read("make[a]").read_text() == "1"
    with pytest.raises(tm.PipelineFailed, match="it was edited"):
        run(define({"a": "2"}, mode=mode, folder=folder))
    run(define({}, mode=mode))
    assert published() == {"a.txt": "edited"}


@pytest.mark.parametrize("folder", ["directory", "fixed"])
def test_a_task_that_writes_over_its_old_file_does_not_reach_the_published_one(folder):
    run(pipeline := define({"a": "1"}, folder=folder, rerun="always"))
    stored = tm.read("make[a]")

    def half_written(bench):
        stored.write_text("half")
        assert published() == {"a.txt": "1"}

    assert run(pipeline, before_call=half_written) == ["make[a]"]


def test_a_run_that_is_killed_while_publishing_still_knows_its_files(monkeypatch):
    def die(path):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(published_files, "marks_of", die)
        run(define({"a": "1"}))
    assert published() == {"a.txt": "1"}
    run(define({"a": "2"}))
    assert published() == {"a.txt": "2"}


def test_one_destination_for_two_branches_is_refused_before_anything_runs():
    bench = Bench()
    with pytest.raises(tm.ConfigError, match=r"`make\[A,1\]` and `make\[A,2\]` would both be .* `results/A`"):
        bench.run(define({("A", 1): "1", ("A", 2): "2"}, "results/{key[0]}"))
    assert bench.built == []
    with pytest.raises(tm.ConfigError, match="would both be"):
        preview_run(graph_of(define({"a": "1", "b": "2"}, "results/x")))
    with pytest.raises(tm.PipelineFailed, match=r"`make\[a\]` and `make\[b\]` would both be"):
        run(define({"a": "1", "b": "2"}, "results/{name}"))


def test_branches_with_one_name_are_told_apart():
    for pattern in ("results/{key}", "results/{key}/{name}"):
        with pytest.raises(tm.TeamsterError, match="would both be published"):
            run(define({1: "1", "1": "2"}, pattern))
    run(define({("a,b", "c"): "1", ("a", "b,c"): "skip"}, "results/{key[0]}"))
    assert published() == {"a,b": "1"}


@pytest.mark.parametrize("patterns", [("results/a", "results/a/{name}"), ("results/tree/x", "results/{name}")])
def test_nothing_is_published_inside_something_else_that_is(patterns):
    pipeline = tm.Pipeline()
    tree = pipeline.add("several", several, 0).pick("tree")
    for pattern in patterns:
        tree.publish(pattern, mode="symlink")
    with pytest.raises(tm.TeamsterError, match="neither is inside the other"):
        run(pipeline)
    assert os.listdir(tm.read(tree)) == ["deep"]


def test_a_new_pattern_may_put_a_folder_where_a_file_was_and_the_reverse():
    for pattern, name in [("results/{key}", "a"), ("results/{key}/{name}", "a/x.txt"), ("results/{key}", "a")]:
        run(define({"a": "1"}, pattern))
        assert published() == {name: "1"}


@pytest.mark.parametrize("pattern", [None, "results/a.txt"])
def test_a_file_that_a_task_has_come_to_write_itself_is_left_alone(pattern):
    run(define({"a": "1"}, mode="copy"))
    pipeline = tm.Pipeline()
    target = pipeline.add("make", lambda: tm.File(write("results/a.txt", "1")))
    if pattern:
        target.publish(pattern, mode="symlink")
    run(pipeline)
    assert published() == {"a.txt": "1"} and run(pipeline) == []


@pytest.mark.parametrize("argument", [tm.File, str])
def test_a_target_that_takes_a_published_file_is_told_and_keeps_it_when_the_maker_stops_publishing(argument):
    def with_user(pipeline):
        pipeline.add("user", lambda file: Path(file).read_text(), argument("results/a.txt"))
        return pipeline

    run(define({"a": "1"}, mode="symlink"))
    assert "takes" not in notices(with_user(define({"a": "1"}, mode="symlink")))
    assert "`user` takes `results/a.txt`" in notices(with_user(define({"a": "2"}, mode="symlink")))
    pipeline = tm.Pipeline()
    pipeline.add("make", int)
    run(with_user(pipeline))
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert published() == {"a.txt": "2"}


def test_an_edit_made_through_a_link_outlasts_its_branch_and_clean():
    run(define({"a": "1"}, mode="symlink"))
    write("results/a.txt", "edited")
    run(pipeline := define({}, mode="symlink"))
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert published() == {"a.txt": "edited"}


def test_files_of_branches_that_the_run_did_not_get_to_are_named():
    run(define({"a": "1", "b": "2"}))
    assert "may be out of date: results/b.txt" in notices(define({"a": "3", "b": "4"}), "make[a]")


def test_a_target_without_branches_has_no_key():
    pipeline = tm.Pipeline()
    pipeline.add("make", make, "1").publish("results/{key}")
    with pytest.raises(tm.ConfigError, match="has no branches"):
        run(pipeline)


def test_keys_stay_text_and_inside_the_folder(tmp_path):
    keys = ["..", "../up", "/etc/x", "", "{name}", "$HOME", "~", "a b;'c'", ("x", 1)]
    run(define(dict.fromkeys(keys, "1"), "results/{key}/f"))
    names = ["_..", ".._up", "_etc_x", "_", "{name}", "$HOME", "~", "a b;'c'", "x,1"]
    assert published() == {f"{name}/f": "1" for name in names}
    assert sorted(os.listdir(tmp_path)) == [".teamster", "results"]


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("{sample}", "can hold only"),
        ("{key.__class__}", "can hold only"),
        ("{key", "for a brace"),
        ("", "is empty"),
        ("$NO_SUCH_VARIABLE/{key}", "not set"),
        ("{key[1]}", "has no part 1"),
        ("{key:03d}", "does not suit the key 'a'"),
        (".teamster/store/{key}", "choose another folder"),
    ],
)
def test_a_wrong_pattern_is_refused(pattern, problem):
    with pytest.raises(tm.ConfigError, match=problem):
        run(define({"a": "1"}, pattern))


def several(number):
    folder = tm.context().output
    write(folder / "tree/deep/leaf", str(number))
    return {"tree": tm.File(folder / "tree"), "parts": [tm.File(write(folder / name, name)) for name in "pq"[:number]]}


def test_picks_lists_and_folders(monkeypatch, tmp_path):
    def pipeline_for(number):
        pipeline = tm.Pipeline()
        target = pipeline.add("several", several, number)
        target.pick("tree").publish("${OUT}/{target}")
        target.pick("parts").publish("results/parts/")
        return pipeline

    monkeypatch.setenv("OUT", str(tmp_path / "results"))
    run(pipeline_for(2))
    assert published() == {"several/deep/leaf": "2", "parts/p": "p", "parts/q": "q"}
    run(pipeline_for(0), "several")
    assert published() == {"several/deep/leaf": "0"}


def test_a_value_without_a_file_is_refused():
    pipeline = tm.Pipeline()
    pipeline.add("path", str, "x.txt").publish("results/x")
    with pytest.raises(tm.PipelineFailed, match=r"holds no tm\.File"):
        run(pipeline)


def test_branches_behind_an_unfinished_flatten_are_not_taken_for_gone():
    def pipeline_for(texts):
        pipeline = tm.Pipeline()
        parts = pipeline.add("parts", lambda text: {"x": text}, tm.each(texts))
        pipeline.add("make", make, tm.flatten(parts)).publish("results/{key[0]}-{key[1]}")
        return pipeline

    run(pipeline_for({"a": "1", "b": "2", "c": "3"}))
    run(pipeline_for({"a": "4", "b": "5"}), "make[a,*]")
    assert published() == {"a-x": "4", "b-x": "2"}


def test_a_copied_project_leaves_what_the_original_published_elsewhere(tmp_path, monkeypatch):
    os.mkdir("old")
    monkeypatch.chdir("old")
    pattern = f"{tmp_path}/results/{{key}}"
    run(define({"a": "1", "b": "2"}, pattern))
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    monkeypatch.chdir(tmp_path / "new")
    with pytest.raises(tm.PipelineFailed, match="did not publish it"):
        run(define({"a": "3"}, pattern))
    assert published(tmp_path / "results") == {"a": "1", "b": "2"}
