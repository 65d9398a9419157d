"""`clean`, copies and neighbours damage no data."""

import errno
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import teamster as tm
from teamster.journal.folder import RunFolder
from teamster.pipeline import maintenance
from teamster.pipeline.definition import graph_of
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.value_files import Writer

from support import teamster, write
from support.pipelines import Bench, files_in, layout_of, run

quick = pytest.mark.quick


def clean(pipeline):
    return maintenance.clean(layout_of(pipeline), pipeline, True)


def save(text):
    return tm.File(write(tm.context().directory / "model.txt", text))


def project(folder, text=None, name="model", **settings):
    os.makedirs(folder, exist_ok=True)
    pipeline = tm.Pipeline(root=folder, **settings)
    graph_of(pipeline).file = write(Path(folder, "pipeline.py").absolute(), "")
    pipeline.add(name, save, text or folder)
    return pipeline


@quick
@pytest.mark.parametrize("name", ["model", "other"])
def test_projects_that_share_a_directory_keep_apart(name):
    write("teamster.toml", 'directory = "scratch"')
    run(one := project("one", rerun="never"))
    two = project("two", name=name, rerun="never")
    with pytest.raises(tm.TeamsterError, match="there is no store"):
        tm.read(name, "two")
    assert run(two) == [name]
    assert not clean(one) and not clean(two)
    assert [tm.read("model", "one").read_text(), tm.read(name, "two").read_text()] == ["one", "two"]

    os.rename("two", "renamed")
    assert run(project("three")) == ["model"]
    assert run(project("renamed", "two", name)) == run(one) == []


@quick
@pytest.mark.parametrize(("link", "directory"), [(".teamster", ".teamster"), ("big", "big/tm")])
def test_a_copy_of_a_project_whose_store_is_behind_a_link_gets_a_store_of_its_own(link, directory, tmp_path):
    os.mkdir("scratch")
    write("one/teamster.toml", f'directory = "{directory}"')
    os.symlink(tmp_path / "scratch", f"one/{link}")
    run(one := project("one"))
    shutil.copytree("one", "two", symlinks=True)
    run(two := project("two"))
    clean(two)
    assert run(one) == []
    assert [tm.read("model", folder).read_text() for folder in ("one", "two")] == ["one", "two"]

    shutil.copytree("one", "moved", symlinks=True)
    shutil.rmtree("one")
    assert run(project("moved", "one")) == []


@quick
def test_projects_that_shared_a_store_in_the_release_go_on_with_it(monkeypatch):
    write("teamster.toml", 'directory = "scratch"')
    with monkeypatch.context() as patch:
        patch.setattr("support.pipelines.leased_store", lambda config: Store.leased(Layout.under(config.directory)))
        run(one := project("one"))
        run(two := project("two"))
    assert tm.read("model", "one").read_text() == "one"
    assert not clean(two) and not clean(one)
    two = project("two", "new")
    assert run(two) == ["model"]
    assert clean(two).results == {"model": 1}
    assert run(one) == run(two) == []
    assert [tm.read("model", folder).read_text() for folder in ("one", "two")] == ["one", "new"]


@quick
def test_a_store_that_is_moved_to_scratch_is_still_the_projects(tmp_path, monkeypatch):
    def pipeline():
        made = tm.Pipeline(root="study")
        made.add("value", bytes, 1000)
        return made

    os.mkdir("study")
    run(pipeline())
    os.renames("study/.teamster", "scratch/tm")
    write("study/teamster.toml", 'directory = "$SCRATCH/tm"')
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.raises(tm.ConfigError, match="SCRATCH, which is not set"):
        run(pipeline())
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    assert run(pipeline()) == []
    os.mkdir("study/notebooks")
    assert tm.read("value", "study/notebooks") == bytes(1000)


@quick
def test_a_store_in_a_folder_named_for_the_variable_stays_in_use(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/nowhere")
    write("teamster.toml", 'directory = "$$SCRATCH/tm"')
    run(pipeline := project("."))
    write("teamster.toml", 'directory = "$SCRATCH/tm"')
    with pytest.warns(tm.TeamsterWarning, match="literally named"):
        assert run(pipeline) == []


@quick
def test_the_run_folders_of_a_copy_are_known_as_copies_and_those_of_a_move_are_not():
    RunFolder.create(Path("old").absolute(), Path.cwd()).journal.touch()
    shutil.copytree("old", "new")
    assert [RunFolder.all_in(Path(name))[0].is_copy for name in ("old", "new")] == [False, True]
    shutil.rmtree("old")
    assert not RunFolder.all_in(Path("new"))[0].is_copy


def link_to(file):
    (link := tm.context().output / "link").symlink_to(file)
    return tm.File(link)


HOLDERS = {
    "path": (lambda file: {"bam": file.path}, "pickle"),
    "text": (lambda file: f"samtools view {file}", "pickle"),
    "large": (lambda file: [bytes(2**21), str(file)], "pickle"),
    "array": (lambda file: np.array([str(file)]), "npy"),
    "table": (lambda file: pd.DataFrame({"bam": [str(file)] * 9}), "parquet"),
    "list of files": (lambda file: tm.File(write("bams.txt", str(file))), "pickle"),
    "link": (link_to, "pickle"),
}


def chain(holder, version):
    pipeline = tm.Pipeline()
    function, format = HOLDERS[holder]
    pipeline.add("holder", function, pipeline.add("made", save, "same").using(version=version)).using(format=format)
    return pipeline


@quick
@pytest.mark.parametrize("holder", HOLDERS)
def test_clean_keeps_a_file_that_a_current_result_names_in_any_form(holder):
    run(chain(holder, 1))
    named = tm.read("made")
    run(chain(holder, 2))
    pipeline = chain(holder, 3)
    assert run(pipeline) == ["made"]
    assert clean(pipeline).work_folders == 1
    assert named.exists()
    maintenance.invalidate(layout_of(pipeline), ["made"])
    assert run(pipeline) == ["holder", "made"]


@quick
@pytest.mark.parametrize("holder", ["text", "large", "array", "table", "path"])
def test_a_copy_builds_again_just_what_holds_the_originals_folder_as_text(holder, tmp_path, monkeypatch):
    os.mkdir("old")
    monkeypatch.chdir("old")
    run(chain(holder, 1))
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert run(chain(holder, 1)) == []
    monkeypatch.chdir(tmp_path / "new")
    if holder != "path":
        with pytest.warns(tm.TeamsterWarning, match="as text"):
            tm.read("holder")
        assert str(tmp_path / "old") in chain(holder, 1).why("holder")
    assert run(chain(holder, 1)) == ([] if holder == "path" else ["holder"])
    tm.read("holder")


@quick
def test_paths_as_text_can_be_accepted_after_a_move(tmp_path, monkeypatch):
    os.mkdir("old")
    monkeypatch.chdir("old")
    run(chain("text", 1))
    os.rename(tmp_path / "old", tmp_path / "new")
    assert maintenance.accept(chain("text", 1), ["holder"]) == {"holder": (1, 0)}
    assert run(chain("text", 1)) == []


@quick
def test_clean_frees_old_values_when_there_is_no_room_to_move_the_current_ones(monkeypatch):
    def define(version):
        pipeline = tm.Pipeline(version=version)
        pipeline.add("noise", os.urandom, tm.each([200_000] * 3))
        return pipeline

    def full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(define(1))
    run(pipeline := define(2))
    values = tm.read("noise")
    monkeypatch.setattr(Writer, "_opened", full)
    assert clean(pipeline).results == {"noise": 3}
    assert sum(file.stat().st_size for file in files_in(layout_of(pipeline).segments)) < 700_000
    assert tm.read("noise") == values and not clean(pipeline)


def write_to(name, text):
    return tm.File(write(name, text))


@quick
@pytest.mark.parametrize("errors", ["stop", "continue", "omit"])
def test_two_results_with_one_path_and_different_content_are_an_error_in_every_run(errors):
    pipeline = tm.Pipeline(errors=errors)
    pipeline.add("merge", len, pipeline.add("align", write_to, tm.each(["A.bam", "./A.bam"]), tm.each(["L1", "L2"])))
    for _ in range(3):
        bench = Bench()
        with pytest.raises(tm.PipelineFailed, match=r"`align\[.\]` and `align\[.\]` both return `A.bam`"):
            bench.run(pipeline)
        assert "merge" not in bench.built


@quick
def test_a_file_may_be_passed_on_but_not_changed_in_place():
    pipeline = tm.Pipeline()
    made = pipeline.add("made", write_to, "a.txt", "1")
    pipeline.add("passed", lambda file: file, made)
    assert run(pipeline) == ["made", "passed"]
    pipeline.add("again", lambda _: write_to("a.txt", "2"), pipeline.add("size", lambda file: 1, made))
    with pytest.raises(tm.PipelineFailed, match="`made` and `again` both return"):
        run(pipeline)


def run_at_the_same_time(pipeline):
    """The second branch runs after the first has written its file, and before the first has returned it."""
    bench = Bench()
    with mock.patch.object(os, "in_between", lambda: bench.waiting and bench.run_one(), create=True):
        return bench.run(pipeline)


def write_slowly(text):
    file = write_to("A.bam", text)
    getattr(os, "in_between", int)()
    return file


@quick
@pytest.mark.parametrize("texts", [("L1", "L2"), ("same", "same")])
def test_tasks_that_write_one_path_at_the_same_time_are_an_error_until_one_is_built_alone(texts):
    pipeline = tm.Pipeline()
    pipeline.add("merge", len, pipeline.add("align", write_slowly, tm.each(texts)))
    for _ in range(2):
        with pytest.raises(tm.PipelineFailed, match=r"`align\[.\]` and `align\[.\]` both return `A.bam`, and it was"):
            run_at_the_same_time(pipeline)
    maintenance.invalidate(layout_of(pipeline), ["align[0]"])
    if texts[0] == texts[1]:
        assert run(pipeline) == ["align[0]", "merge"]
    else:
        with pytest.raises(tm.PipelineFailed, match="different content"):
            run(pipeline)


@quick
def test_tasks_may_name_one_file_at_the_same_time_if_it_was_there_before():
    write("reference.fa", "ACGT")
    while time.time() < os.stat("reference.fa").st_ctime + 0.01:
        time.sleep(0.005)
    pipeline = tm.Pipeline()
    pipeline.add("names", lambda _: [os.in_between(), tm.File("reference.fa")], tm.each([1, 2]))
    assert len(run_at_the_same_time(pipeline)) == 2


@quick
def test_clean_after_a_partial_run_keeps_results_that_may_come_out_current():
    def define(version):
        pipeline = tm.Pipeline()
        first = pipeline.add("first", list, tm.each({"A": [1], "B": [2]})).using(version=version)
        pipeline.add("each", len, tm.each(first))
        pipeline.add("flat", abs, tm.flatten(first))
        return pipeline

    run(define(1))
    run(pipeline := define(2), "each[B]", "flat[B,*]")
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert run(pipeline) == ["first[A]"]


def test_clean_keeps_the_logs_of_current_results_and_of_other_projects(monkeypatch):
    def run_in(folder, *samples):
        source = """
            import teamster as tm
            pipeline = tm.Pipeline()
            pipeline.add("call", print, "calling", tm.each({name: name for name in SAMPLES}))
        """
        write(f"{folder}/pipeline.py", source.replace("SAMPLES", repr(samples)))
        teamster("run", cwd=folder)
        return max(Path("scratch/runs").iterdir())

    write("teamster.toml", 'directory = "scratch"')
    superseded, with_a, of_two, last = run_in("one", "X"), run_in("one", "A"), run_in("two", "T"), run_in("one", "A")
    teamster("clean", "--yes", cwd="one")
    assert set(Path("scratch/runs").iterdir()) == {with_a, of_two, last} and not superseded.exists()
    assert teamster("logs", "call[*]", cwd="one").stdout == "calling A\n"
    assert of_two.name[-8:] in teamster("status", "--json", cwd="two").stdout
    shutil.rmtree(with_a)
    assert "there is no log of `call[A]`" in teamster("logs", "call[A]", cwd="one", check=False).stderr
