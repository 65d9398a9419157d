"""Targets that write to `tm.context().output`."""

import os
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.debug import debug

from support import write
from support.pipelines import files_in, layout_of, run


def make(number):
    with (path := tm.context().output / "made.txt").open("a") as file:
        file.write(str(number))
    return tm.File(path)


def make_untracked():
    return str(write(tm.context().output / "untracked.txt", "text"))


def define(**settings):
    pipeline = tm.Pipeline()
    made = pipeline.add("made", make, tm.each({"a": 1, "b": 2})).using(**settings)
    pipeline.add("text", tm.File.read_text, tm.each(made))
    pipeline.add("passed_on", dict, made)
    pipeline.add("untracked", make_untracked)
    return pipeline


def outputs(pipeline, target):
    return set(Path(layout_of(pipeline).work_of(target)).iterdir())


@pytest.mark.quick
def test_the_same_content_from_another_attempt_rebuilds_nothing_downstream():
    run(pipeline := define())
    first = outputs(pipeline, "made")
    maintenance.invalidate(layout_of(pipeline), ["made"])
    assert run(pipeline) == ["made[a]", "made[b]"]
    assert run(define(version=2)) == ["made[a]", "made[b]"]
    assert len(outputs(pipeline, "made") - first) == 4
    assert tm.read("text") == {"a": "1", "b": "2"}


@pytest.mark.quick
def test_clean_frees_the_outputs_that_no_current_result_names():
    run(pipeline := define())
    first = outputs(pipeline, "made")
    for _ in range(2):
        maintenance.invalidate(layout_of(pipeline), ["made[a]", "untracked"])
        run(pipeline)
    write(f"{str(min(first)).rpartition('.')[0]}.0123456789ab/partial", "left by a node that died")
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert outputs(pipeline, "made") == first | {tm.read("made")["a"].parent}  # `passed_on` names the first ones
    assert outputs(pipeline, "untracked") == {Path(tm.read("untracked")).parent}
    assert run(pipeline) == []


@pytest.mark.quick
def test_clean_spares_an_output_that_a_job_may_still_be_writing():
    run(pipeline := define())
    partial = write(f"{str(min(outputs(pipeline, 'made'))).rpartition('.')[0]}.0123456789ab/partial", "so far")
    for name in ("journal.jsonl", "lease.0123abcd"):
        write(layout_of(pipeline).path.parent / "runs" / "20260101-000000.000-0123abcd" / name, "")
    maintenance.clean(layout_of(pipeline), pipeline, True)
    assert Path(partial).exists()


@pytest.mark.quick
def test_debug_writes_to_a_folder_of_its_own_that_stays_only_on_success(monkeypatch):
    run(pipeline := define())
    assert debug(pipeline, "made[a]", step=False)
    assert sorted(file.read_text() for folder in outputs(pipeline, "made") for file in folder.iterdir()) == list("112")
    monkeypatch.setattr("pdb.post_mortem", lambda frames: None)
    pipeline.add("fails", lambda: make(1) and 1 / 0)
    assert not debug(pipeline, "fails", step=False)
    assert not files_in(Path(layout_of(pipeline).work_of("fails")))


def test_a_forked_child_stores_no_result():
    def fork(skip):
        if child := os.fork():
            os.waitpid(child, 0)
            raise ValueError("the parent fails")
        if skip:
            raise tm.Skip("the child")
        return "the child"

    pipeline = tm.Pipeline()
    pipeline.add("forks", fork, tm.each({"returns": False, "skips": True}))
    with tm.Cluster("local", site={"cores": 1}) as cluster, pytest.raises(tm.PipelineFailed):
        pipeline.run(cluster=cluster, errors="continue")
    assert "forks" in str(pipeline.outdated())
    assert not any(b"the child" in Path(file).read_bytes() for file in layout_of(pipeline).segments.iterdir())
