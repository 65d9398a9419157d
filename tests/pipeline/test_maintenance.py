import pytest

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.definition import graph_of

from support import write
from support.pipelines import Killed, files_in, layout_of, run

pytestmark = pytest.mark.quick


def work(number, size):
    write(tm.context().directory / "checkpoint", "state")
    return bytes(size + number), tm.File(write(f"mine-{number}-{size}.txt", "the user's"))


def define(size=1000, numbers=(1, 2), **settings):
    pipeline = tm.Pipeline()
    made = pipeline.add("made", work, tm.each({f"n{n}": n for n in numbers}), size).using(**settings)
    pipeline.add("count", len, made)
    return pipeline


def clean(pipeline, delete=True):
    return maintenance.clean(layout_of(pipeline), pipeline, delete)


def test_invalidate_rebuilds_a_branch_in_every_version_and_removes_its_checkpoints():
    run(define(1))
    run(pipeline := define(2))
    assert maintenance.invalidate(layout_of(pipeline), ["made[n2]"]) == {"made[n2]": 1}
    assert len(files_in(layout_of(pipeline).work)) == 2
    assert "it was invalidated" in pipeline.why("made[n2]")
    assert run(pipeline) == run(define(1)) == ["made[n2]"]


def test_invalidate_changes_nothing_if_one_name_is_wrong():
    run(pipeline := define())
    with pytest.raises(tm.ConfigError, match="did you mean 'count'"):
        maintenance.invalidate(layout_of(pipeline), ["made", "cuont"])
    assert pipeline.outdated() == []


def test_accept_keeps_results_after_an_edit_and_leaves_new_branches_to_be_built():
    run(define())
    assert maintenance.accept(define(version=2), ["made[n1]"]) == {"made[n1]": (1, 0)}
    with pytest.raises(tm.TeamsterError, match="depends on `made`"):
        maintenance.accept(define(version=2), ["count"])
    pipeline = define(numbers=(1, 2, 3), version=2)
    assert maintenance.accept(pipeline, ["made"]) == {"made": (1, 1)}
    assert run(pipeline) == ["count", "made[n3]"]
    clean(pipeline)
    assert len(files_in(layout_of(pipeline).work)) == 3


@pytest.mark.parametrize("size", [1000, 2_000_000])
def test_clean_frees_earlier_versions_and_nothing_else(size, tmp_path):
    run(define(size + 10))
    run(pipeline := define(size))
    store = layout_of(pipeline).path
    before = {file: file.read_bytes() for file in files_in(store)}
    shown = clean(pipeline, delete=False)
    assert (shown.results, shown.work_folders) == ({"made": 2, "count": 1}, 2)
    assert shown.value_bytes > 2 * size
    assert {file: file.read_bytes() for file in files_in(store)} == before

    assert clean(pipeline) == shown
    assert sum(map(len, before.values())) - sum(file.stat().st_size for file in files_in(store)) > 2 * size
    assert not clean(pipeline, delete=False)
    assert len(list(tmp_path.glob("mine-*"))) == 4
    assert pipeline.read("made[n2]")[0] == bytes(size + 2)
    assert run(pipeline) == []
    assert run(define(size + 10)) == ["count", "made[n1]", "made[n2]"]


def test_clean_keeps_what_the_pipeline_has_gone_back_to_and_what_a_killed_run_built():
    def die(bench):
        if bench.ran:
            raise Killed

    run(define(1))
    run(define(2))
    clean(define(1))
    assert run(define(1)) == []
    with pytest.raises(Killed):
        run(define(3), before_call=die)
    clean(define(3))
    assert run(define(3)) == ["count", "made[n2]"]


def test_clean_keeps_the_checkpoints_of_a_target_whose_inputs_are_not_known_yet():
    def train(_):
        write(tm.context().directory / "checkpoint", "three days")
        raise RuntimeError

    pipeline = tm.Pipeline()
    pipeline.add("train", train, pipeline.add("data", int).using(rerun="always"))
    with pytest.raises(tm.PipelineFailed):
        run(pipeline)
    layout_of(pipeline).index.unlink()
    clean(pipeline)
    assert len(files_in(layout_of(pipeline).work)) == 1


def test_clean_frees_removed_targets_but_not_those_of_another_file(tmp_path):
    first, second = define(), tm.Pipeline()
    second.add("other", str, 1)
    graph_of(first).file, graph_of(second).file = tmp_path / "first.py", tmp_path / "second.py"
    run(first)
    run(second)
    del graph_of(first).targets["count"]
    assert clean(first).results == {"count": 1}
    assert tm.read("other") == "1"
    with pytest.raises(tm.TeamsterError, match="has not been built"):
        tm.read("count")


def test_clean_frees_old_run_folders_without_a_lease_save_the_last(tmp_path):
    run(pipeline := define())
    for name in "1234":
        write(f".teamster/runs/{name}/journal.jsonl", "{}")
    write(".teamster/runs/2/lease.1", "")
    check = write(".teamster/doctor/runs/5/journal.jsonl", "{}")
    assert clean(pipeline).run_folders == 3
    assert sorted(path.name for path in (tmp_path / ".teamster/runs").iterdir()) == ["2", "4"]
    assert not check.exists()
