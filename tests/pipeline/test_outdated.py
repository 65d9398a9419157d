import functools
import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy
import pandas
import pytest
from msgspec.structs import replace

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.plan import file_cache
from teamster.store import tracking
from teamster.store.index import Store
from teamster.values.files import digest_file

from support import write
from support.fingerprints import loaded
from support.pipelines import Bench, files_in, layout_of, run

pytestmark = pytest.mark.quick


def echo(value):
    return value


def text_of(file):
    return file.read_text()


def save(text, path, temporary=False):
    Path(path).write_text(text)
    return tm.File(path, temporary=temporary)


def save_in_own_folder(text, _=None):
    return save(text, tm.context().directory / "out.txt")


def chain(first, **settings):
    pipeline = tm.Pipeline()
    pipeline.add("b", str, pipeline.add("a", abs, first).using(**settings))
    return pipeline


def over_files():
    pipeline = tm.Pipeline()
    texts = pipeline.add("texts", text_of, tm.each(pipeline.files("inputs", "data/*.csv")))
    pipeline.add("all", "".join, texts)
    return pipeline


def test_a_second_run_builds_nothing_and_writes_nothing_to_the_store():
    write("data/a.csv", "a")
    pipeline = over_files()
    assert pipeline.outdated() == ["inputs", "texts", "all"]
    assert not os.path.exists(".teamster")
    run(pipeline)
    assert run(over_files()) == pipeline.outdated() == []
    run(chain(1))
    before = layout_of(pipeline).index.read_bytes()
    assert run(chain(1)) == []
    assert layout_of(pipeline).index.read_bytes() == before


def test_a_changed_file_rebuilds_its_branch_and_is_named():
    write("data/a.csv", "a")
    times = write("data/b.csv", "b").stat()
    run(pipeline := over_files())
    os.utime(write("data/b.csv", "B"), ns=(times.st_atime_ns, times.st_mtime_ns))
    for name in ("inputs", "texts", "texts[data/b.csv]"):
        assert "`data/b.csv` changed" in str(pipeline.why(name))
    assert str(pipeline.why("texts[data/a.csv]")) == "`texts[data/a.csv]` is up to date."
    assert "depends on `texts`" in pipeline.why("all")
    assert run(pipeline) == ["all", "texts[data/b.csv]"]
    assert pipeline.read("all") == "aB"


def test_an_equal_upstream_result_stops_the_cascade_and_going_back_reuses_results():
    run(chain(1))
    assert "argument `x` changed" in chain(-1).why("a")
    assert run(chain(-1)) == ["a"]
    assert run(chain(2)) == ["a", "b"]
    pipeline = chain(1)
    assert run(pipeline) == []
    assert pipeline.read("b") == "1"


def test_only_ranks_among_the_resources_is_part_of_a_targets_identity():
    run(chain(1))
    assert chain(1, memory="3GB", cores=2, gpus=1, priority=3, storage="driver", errors="omit").outdated() == []
    assert "its `ranks` is new" in chain(1, ranks=2).why("a")


def test_how_arguments_are_written_does_not_count():
    def define(*args, **kwargs):
        (pipeline := tm.Pipeline()).add("sum", lambda x, y: x + y, *args, **kwargs)
        return pipeline

    run(define(1, 2))
    assert define(y=2, x=1).outdated() == []
    assert define(2, 1).outdated() == ["sum"]


def test_swapping_two_upstream_targets_is_a_change():
    def define(order):
        pipeline = tm.Pipeline()
        made = [pipeline.add(name, echo, name) for name in "ab"]
        pipeline.add("both", echo, [made[index] for index in order])
        return pipeline

    run(define([0, 1, 0]))
    assert "changed places" in define([0, 1, 1]).why("both")
    assert run(define([0, 1, 1])) == ["both"]


def test_always_reruns_but_an_equal_result_goes_no_further():
    run(chain(1, rerun="always"))
    assert run(chain(1, rerun="always")) == ["a"]


def test_never_keeps_the_result_until_it_is_lifted_or_invalidated():
    run(chain(1))
    pipeline = chain(2, rerun="never")
    assert pipeline.outdated() == run(pipeline) == []
    assert pipeline.read("b") == "1"
    assert chain(2).outdated() == ["a", "b"]
    maintenance.invalidate(layout_of(pipeline), ["a"])
    assert run(pipeline) == ["a", "b"]
    assert pipeline.read("b") == "2"


def test_never_still_builds_new_branches():
    def define(elements, function):
        (pipeline := tm.Pipeline(rerun="never")).add("a", function, tm.each(elements))
        return pipeline

    run(define([1, 2], str))
    pipeline = define([0, 1, 2], float)
    assert run(pipeline) == ["a[0]"]
    assert pipeline.read("a") == [0.0, "1", "2"]


def test_the_value_of_watch_is_part_of_the_fingerprint():
    run(chain(1, watch=lambda: "monday"))
    assert run(chain(1, watch=lambda: "mon" + "day")) == []
    assert "the value of its `watch` changed" in chain(1, watch=lambda: "tuesday").why("a")


def test_a_version_stands_in_for_the_code():
    def define(function, version):
        (pipeline := tm.Pipeline()).add("a", function, 1).using(version=version)
        return pipeline

    run(define(lambda x: x, 1))
    assert run(define(lambda renamed: renamed + 1, "1")) == []
    assert run(define(lambda x: x, 2)) == ["a"]


@pytest.mark.parametrize(("damage", "said"), [(os.remove, "is missing"), (lambda p: write(p, "x"), "was altered")])
def test_a_deleted_or_altered_output_is_rebuilt(damage, said):
    pipeline = tm.Pipeline()
    pipeline.add("text", text_of, pipeline.add("file", save, "hello", "out.txt"))
    run(pipeline)
    damage("out.txt")
    assert f"`out.txt`, which it returned, {said}" in pipeline.why("file")
    assert run(pipeline) == ["file"]


def test_an_equal_output_in_another_branch_folder_stops_the_cascade():
    def define(ignored):
        pipeline = tm.Pipeline()
        pipeline.add("text", text_of, pipeline.add("file", save_in_own_folder, "same", ignored))
        return pipeline

    run(pipeline := define(1))
    first = pipeline.read("file")
    pipeline = define(2)
    assert run(pipeline) == ["file"]
    assert pipeline.read("file") != first


def test_deleted_temporary_files_are_rebuilt_only_when_outdated_work_needs_them():
    def copy(file):
        return save(file.read_text(), f"{file}.copy", temporary=True)

    def define(suffixes):
        pipeline = tm.Pipeline()
        first = pipeline.add("first", save, tm.each(["x", "y"]), tm.each(["x.tmp", "y.tmp"]), temporary=True)
        second = pipeline.add("second", copy, tm.each(first))
        pipeline.add("last", lambda file, suffix: file.read_text() + suffix, tm.each(second), tm.each(suffixes))
        return pipeline

    run(define(["!", "!"]))
    for file in Path().glob("*.tmp*"):
        file.unlink()
    assert run(define(["!", "!"])) == []
    pipeline = define(["!", "?"])
    assert "`y.tmp` was deleted, and outdated work needs it" in pipeline.why("first")
    assert pipeline.outdated() == ["first", "second", "last"]
    assert run(pipeline) == ["first[1]", "last[1]", "second[1]"]
    assert pipeline.read("last") == ["x!", "y?"]


def test_a_directory_counts_by_what_is_in_it():
    write("folder/deep/a", "1")
    (pipeline := tm.Pipeline()).add("names", os.listdir, tm.File("folder"))
    run(pipeline)
    write("folder/deep/a", "2")
    assert run(pipeline) == ["names"]


def test_a_missing_input_fails_its_own_branch_with_a_remedy():
    write("here", "1")
    (pipeline := tm.Pipeline(errors="continue")).add("a", text_of, tm.each([tm.File("here"), tm.File("gone")]))
    assert "`gone` does not exist" in pipeline.why("a[gone]")
    with pytest.raises(tm.PipelineFailed, match=r"a\[gone\]: .*`gone` does not exist"):
        run(pipeline)
    assert pipeline.read("a[here]") == "1"


def test_a_result_made_from_a_file_that_changed_in_the_queue_is_not_kept_for_the_old_content():
    write("in.txt", "old")
    (pipeline := tm.Pipeline()).add("text", text_of, tm.File("in.txt"))

    (bench := Bench(before_call=lambda _: edit_later("in.txt", "newer"))).run(pipeline)
    assert "`in.txt` changed while it was being built" in bench.notices[0]
    write("in.txt", "old")
    assert run(pipeline) == ["text"]
    assert pipeline.read("text") == "old"


def test_large_files_are_hashed_by_workers_and_only_when_their_stamp_is_new(monkeypatch):
    monkeypatch.setattr(file_cache, "LARGEST_ON_DRIVER", 0)
    monkeypatch.setenv("TEAMSTER_BACKEND", "slurm")
    monkeypatch.setattr(file_cache, "track", lambda *_: pytest.fail("the driver read a large file"))
    Path("big").write_bytes(bytes(tracking.QUICK_TO_HASH + 1))
    pipeline = tm.Pipeline()
    pipeline.add("copy", lambda file: tm.File(shutil.copy(file, "copy")), tm.File("big"))

    def groups():
        (bench := Bench()).run(pipeline)
        return [call.info.group for call in bench.ran]

    assert groups() == ["hashing files", "copy"]
    assert groups() == []
    Path("big").touch()
    Path("copy").touch()
    assert "`big` may have changed" in pipeline.why("copy")
    assert groups() == ["hashing files", "hashing files"]
    assert groups() == pipeline.outdated() == []


def test_a_copied_project_with_every_file_touched_rebuilds_nothing(tmp_path):
    def define(root):
        pipeline = tm.Pipeline(root=root)
        texts = pipeline.add("texts", text_of, tm.each(pipeline.files("inputs", root / "data/*")))
        pipeline.add("saved", save_in_own_folder, tm.each(texts), root / "data")
        pipeline.add("absolute", save, "text", str(root / "out.txt"))
        return pipeline

    write("first [1]/data/a", "a")
    run(define(tmp_path / "first [1]"))
    shutil.copytree("first [1]", "second", copy_function=shutil.copy)
    shutil.rmtree("first [1]")
    for file in files_in(tmp_path / "second"):
        file.touch()
    pipeline = define(tmp_path / "second")
    assert run(pipeline) == []
    assert pipeline.read("absolute") == tm.File(tmp_path / "second/out.txt")
    assert [file.read_text() for file in tm.read("saved", "second") + tm.read("inputs", "second")] == ["a", "a"]


def write_lines(lines, file):
    with file:
        file.write("\n".join(lines).encode())


def read_lines(file):
    return file.read().decode().split("\n")


@pytest.mark.parametrize("storage", ["worker", "driver"])
@pytest.mark.parametrize("size", [1, 1000, 300_000])
@pytest.mark.parametrize(
    ("format", "make"),
    [
        ("pickle", lambda size: numpy.asfortranarray(numpy.ones((size, 2)))),
        ("json", lambda size: list(range(size))),
        ("npy", numpy.arange),
        ("parquet", lambda size: pandas.DataFrame({"a": range(size)})),
        (tm.Format(write=write_lines, read=read_lines), lambda size: ["line"] * size),
    ],
)
def test_every_format_gives_its_value_back_to_targets_and_readers(format, make, size, storage):
    pipeline = tm.Pipeline(storage=storage)
    pipeline.add("size", len, pipeline.add("value", make, size).using(format=format))
    run(pipeline)
    assert pipeline.read("size") == size
    assert type(tm.read("value")) is type(make(1))
    assert numpy.array_equal(tm.read("value"), make(size))
    assert not list(layout_of(pipeline).values.glob(".*"))


def test_a_new_format_rebuilds_and_downstream_follows_what_it_would_read():
    def define(value, format):
        pipeline = tm.Pipeline()
        pipeline.add("b", repr, pipeline.add("a", echo, value).using(format=format))
        return pipeline

    run(define([1], "pickle"))
    assert run(define([1], "json")) == ["a"]
    run(define((1,), "pickle"))
    run(pipeline := define((1,), "json"))
    assert pipeline.read("b") == "[1]"
    with pytest.raises(tm.PipelineFailed, match="a set, cannot be stored in the format 'json'"):
        run(define({1}, "json"))


def test_a_large_json_value_is_a_plain_json_file():
    (pipeline := tm.Pipeline(format="json")).add("a", functools.partial(list, range(300_000)))
    run(pipeline)
    assert [len(json.loads(file.read_bytes())) for file in files_in(layout_of(pipeline).values)] == [300_000]


REFERENCE = tm.File("reference")


class Model:
    def predict(self):
        return REFERENCE.read_text()


def test_a_file_that_a_results_class_reads_matters_to_those_who_use_the_result():
    pipeline = tm.Pipeline()
    pipeline.add("prediction", lambda model: model.predict(), pipeline.add("model", Model))
    for text in ("old", "new"):
        write("reference", text)
        run(pipeline)
        assert pipeline.read("prediction") == text


@dataclass
class Holder:
    inside: object


def test_a_target_hidden_in_an_object_is_an_error_that_says_where_targets_go():
    pipeline = tm.Pipeline()
    pipeline.add("b", echo, Holder(pipeline.add("a", echo, 1)))
    with pytest.raises(tm.PipelineFailed, match="`a` stands for its value only among"):
        run(pipeline)


def test_swapping_a_target_and_a_branchs_element_is_a_change():
    for order, expected in [(1, [9]), (-1, [-9])]:
        pipeline = tm.Pipeline()
        pipeline.add("difference", lambda x, y: x - y, *[pipeline.add("ten", echo, 10), tm.each([1])][::order])
        run(pipeline)
        assert pipeline.read("difference") == expected


def test_a_file_among_a_targets_keys_matters_to_those_who_use_it():
    pipeline = tm.Pipeline()
    by_file = pipeline.add("by_file", echo, tm.each({tm.File("key"): 1}))
    pipeline.add("texts", lambda values: [file.read_text() for file in values], by_file)
    for text in ("old", "new"):
        write("key", text)
        run(pipeline)
        assert pipeline.read("texts") == [text]


def test_a_temporary_file_that_is_deleted_too_early_is_built_again_but_only_once(monkeypatch):
    monkeypatch.setenv("TEAMSTER_FILE_LAG", "0s")

    def consume(file, before=""):
        text = file.read_text()
        os.remove(file)
        return before + text

    pipeline = tm.Pipeline()
    file = pipeline.add("file", save, "x", "x.tmp", temporary=True)
    second = pipeline.add("second", consume, file, pipeline.add("first", consume, file))
    pipeline.add("third", consume, file, second)
    with pytest.raises(tm.PipelineFailed, match=r"third: .*`x.tmp` is missing"):
        (bench := Bench()).run(pipeline)
    assert (bench.built.count("file"), pipeline.read("second")) == (2, "xx")
    assert run(pipeline) == ["file", "third"]


@pytest.mark.parametrize("argument", [lambda: tm.File("out"), lambda: tm.each([tm.File("out")])])
def test_naming_another_targets_output_by_its_path_gets_a_warning(argument):
    def notices(text):
        pipeline = tm.Pipeline()
        pipeline.add("reader", text_of, argument())
        pipeline.add("proper", text_of, pipeline.add("writer", save, text, "out"))
        (bench := Bench()).run(pipeline)
        return bench.notices

    write("out", "old")
    assert notices("old") == []
    (notice,) = notices("new")
    assert notice.startswith("`reader`: it took `out` as it was before `writer` wrote it")


def edit_later(path, text):
    now = time.time_ns()
    while write(path, text).stat().st_ctime_ns <= now:
        pass


@pytest.mark.parametrize(("then", "rebuilt"), [("1", ["k"]), ("1 ", [])])
def test_the_releases_doubt_about_settings_that_were_edited_during_its_run_still_holds(then, rebuilt):
    files = {"a.py": "K = int(open('k.txt').read())\ndef f(): return K", "k.txt": "1"}
    with loaded(".", files) as script:
        (pipeline := tm.Pipeline()).add("k", script.f)
        run(pipeline)
        with Store.leased(layout_of(pipeline)) as store:
            (result,) = store.results("k").values()
            store.add("k", replace(result, assumes=((b"k.txt", digest_file(write("k.txt", "1 "))),)))
        write("k.txt", then)
        assert pipeline.outdated() == rebuilt
        assert ("`k.txt` was edited during the run" in pipeline.why("k")) == bool(rebuilt)
        assert maintenance.accept(pipeline, ["k"]) == {"k": (len(rebuilt), 0)}
        assert pipeline.outdated() == []
