"""Files and values that a task reads without being given them. The calls run in this process."""

import glob
import json
import linecache
import os
import shutil
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy
import pandas
import pytest
from pyarrow import dataset, feather, ipc, parquet

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.plan import file_cache
from teamster.pipeline.remote import recording

from support import write
from support.fingerprints import loaded
from support.pipelines import Bench, layout_of, run

pytestmark = pytest.mark.quick


def one(function, *args, **options):
    pipeline = tm.Pipeline()
    pipeline.add("t", function, *args).using(**options)
    return pipeline


def text(path):
    return Path(path).read_text()


def with_pandas():
    return int(pandas.read_csv(f"data/{2000 + 24}.csv", header=None)[0][0])


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return int(pool.submit(text, "data/2024.csv").result())


def after_chdir():
    os.chdir("data")
    return int(text("2024.csv"))


def by_descriptor():
    with os.fdopen(os.open(b"data/../data/2024.csv", os.O_RDONLY)) as file:
        return int(file.read())


def for_update():
    with open("data/2024.csv", "r+") as file:
        return int(file.read())


def for_appending():
    with open("data/2024.csv", "a+") as file:
        file.seek(0)
        return int(file.read())


def through_a_copy():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return int(text(shutil.copy("data/2024.csv", folder)))


def by_line_number():
    linecache.clearcache()
    return int(linecache.getline("data/2024.csv", 1))


def through_a_link_in_its_folder():
    (link := tm.context().output / "input").symlink_to(Path("data/2024.csv").absolute())
    return int(text(link))


READERS = [with_pandas, in_a_thread, after_chdir, by_descriptor, for_update, through_a_copy, by_line_number]


@pytest.mark.parametrize("storage", ["worker", "driver"])
@pytest.mark.parametrize("reader", [*READERS, for_appending, through_a_link_in_its_folder])
def test_a_file_that_was_read_counts_by_its_content(reader, storage):
    write("data/2024.csv", "1")
    pipeline = one(reader, storage=storage)
    assert run(pipeline) == ["t"]
    write("data/2024.csv", "1")
    write("data/2023.csv", "5")
    assert run(pipeline) == []
    write("data/2024.csv", "2")
    assert pipeline.why("t").reasons == ["`data/2024.csv`, which it read, changed"]
    assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["t"], 2, [])


def test_only_the_branch_that_read_a_file_is_rebuilt():
    pipeline = tm.Pipeline()
    pipeline.add("all", "".join, pipeline.add("t", text, tm.each([str(write(name, name)) for name in "abc"])))
    run(pipeline)
    write("b", "B")
    assert (run(pipeline), pipeline.read("all")) == (["all", "t[1]"], "aBc")


ARROW_READERS = {
    "read_parquet": lambda: pandas.read_parquet("data/k.parquet"),
    "a folder": lambda: pandas.read_parquet(Path("data")),
    "read_feather": lambda: pandas.read_feather("k.feather"),
    "ParquetFile": lambda: parquet.ParquetFile(source="data/k.parquet").read(),
    "read_metadata": lambda: range(parquet.read_metadata("data/k.parquet").num_rows),
    "dataset": lambda: dataset.dataset(["data/k.parquet"]).to_table(),
    "feather": lambda: feather.read_table("k.feather"),
    "ipc": lambda: ipc.open_file("k.feather").read_all(),
}


@pytest.mark.filterwarnings("ignore:.*feather.*deprecated")
@pytest.mark.parametrize("reader", ARROW_READERS)
def test_a_file_that_pyarrow_opens_counts(reader):
    read = ARROW_READERS[reader]
    pipeline = one(lambda: len(read()))
    os.mkdir("data")
    for rows in 1, 2:
        frame = pandas.DataFrame({"a": range(rows)})
        frame.to_parquet("data/k.parquet"), frame.to_feather("k.feather")
        assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["t"], rows, [])


def appends_and_writes_parquet(number):
    with open("log", "a+") as log:
        log.write("line")
    pandas.DataFrame({"a": [number]}).to_parquet("own.parquet")
    return len(pandas.read_parquet("own.parquet"))


def test_files_that_branches_append_to_or_write_with_pyarrow_do_not_count():
    run(pipeline := one(appends_and_writes_parquet, tm.each([1, 2, 3])))
    assert pipeline.outdated() == []


def test_a_cache_in_a_context_variable_passes_on_its_reads():
    source = """
        import contextvars
        KEPT = contextvars.ContextVar("kept", default=None)
        def f(_):
            if KEPT.get() is None: KEPT.set(open("k.txt").read())
            return KEPT.get()"""
    for content in "1", "22":
        with loaded(".", {"a.py": source, "k.txt": content}) as module:
            run(pipeline := one(module.f, tm.each([1, 2])))
            assert pipeline.read("t") == [content, content]


def optional():
    try:
        return text("override.txt")
    except FileNotFoundError:
        return "default"


def test_a_file_that_comes_and_goes():
    run(pipeline := one(optional))
    write("override.txt", "own")
    assert "`override.txt`, which it looked for, now exists" in pipeline.why("t")
    assert (run(pipeline), pipeline.read("t")) == (["t"], "own")
    os.remove("override.txt")
    assert "`override.txt`, which it read, is missing" in pipeline.why("t")
    assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["t"], "default", [])


def test_a_link_counts_by_what_it_leads_to(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    write(outside / "one/x", "1"), write(outside / "two/x", "2")
    Path("data").symlink_to(outside / "one")
    run(pipeline := one(text, "data/x"))
    Path("data").unlink()
    Path("data").symlink_to(outside / "two")
    assert (run(pipeline), pipeline.read("t")) == (["t"], "2")
    write(outside / "two/x", "3")
    assert (run(pipeline), pipeline.read("t")) == (["t"], "3")


def two_files(settings):
    return text(f"{settings['folders'][0]}/in/x") + text(os.environ["ELSEWHERE"])


@pytest.mark.parametrize("spelling", [str, Path, os.path.relpath])
def test_outside_the_project_only_paths_among_the_arguments_count(tmp_path_factory, monkeypatch, spelling):
    given, other = tmp_path_factory.mktemp("given"), tmp_path_factory.mktemp("other")
    write(given / "in/x", "1")
    monkeypatch.setenv("ELSEWHERE", str(write(other / "y", "1")))
    run(
        pipeline := one(
            two_files, {"folders": [spelling(given)], "levels": pandas.MultiIndex.from_tuples([(1, 2)]).levels}
        )
    )
    write(other / "y", "2")
    assert pipeline.outdated() == []
    write(given / "in/x", "2")
    assert pipeline.outdated() == ["t"]


def uses_its_own_files():
    try:
        text("memo")
    except FileNotFoundError:
        write("memo", "1")
    write("draft", "1").rename("final")
    write(tm.context().directory / "state", "1")
    return [text(path) for path in ("memo", "final", tm.context().directory / "state", "env/lib/x", ".git/HEAD")]


def test_its_own_files_the_store_and_environments_do_not_count():
    write("env/pyvenv.cfg", ""), write("env/lib/x", "1"), write(".git/HEAD", "1")
    run(pipeline := one(uses_its_own_files))
    for path in ["memo", "final", "env/lib/x", ".git/HEAD", *Path(".teamster").rglob("state")]:
        write(path, "2")
    assert pipeline.outdated() == []


@pytest.mark.parametrize("pattern", ["*.log", "logs", "logs/", "./logs/**/*.log", ["other", "logs/a.log"]])
def test_untracked_files_do_not_count_until_the_pattern_goes(pattern):
    write("logs/a.log", "1")
    run(one(text, "logs/a.log", untracked=pattern))
    write("logs/a.log", "2")
    assert one(text, "logs/a.log", untracked=pattern).outdated() == []
    assert "no longer untracked" in one(text, "logs/a.log").why("t")


def test_untracked_can_be_set_later_and_in_the_configuration():
    write("a.log", "1")
    run(one(text, "a.log"))
    write("a.log", "2")
    write("teamster.toml", '[defaults]\nuntracked = ["*.log"]')
    assert one(text, "a.log").outdated() == []
    with pytest.raises(tm.ConfigError, match="untracked"):
        one(text, "a.log", untracked=3)


def edit_from_outside(path, *contents):
    """Teamster takes what a task's process writes for the task's own."""
    from teamster.values.opens import unobserved

    with unobserved():
        for content in contents:
            before = os.stat(path).st_ctime_ns
            while write(path, content).stat().st_ctime_ns == before:
                pass


def read_while_edited(file, contents):
    with open(file) as opened:
        edit_from_outside(file, *contents[:1])
        found = opened.read()
        edit_from_outside(file, *contents[1:])
    return found


@pytest.mark.parametrize("kind", [str, tm.File])
@pytest.mark.parametrize("contents", [["2"], ["2", "1"]])
def test_a_file_that_is_edited_during_the_task_spoils_it_even_if_restored(kind, contents):
    write("x", "1")
    (bench := Bench()).run(pipeline := one(read_while_edited, kind("x"), contents))
    assert "`x` changed while it was being built" in bench.notices[0]
    write("x", "1")
    assert pipeline.outdated() == ["t"]


def total(pattern):
    write("data/summary.csv.tmp", "")
    return sum(int(text(path)) for path in Path().glob(pattern))


@pytest.mark.parametrize(("pattern", "new"), [("data/a/*.csv", "data/a/2.csv"), ("data/*/*.csv", "data/b/1.csv")])
def test_a_folder_that_was_searched_counts_by_its_files_of_the_same_kind(pattern, new):
    write("data/a/1.csv", "1")
    run(pipeline := one(total, pattern))
    write("data/a/notes.txt", ""), write("data/a/.1.csv.swp", "")
    assert pipeline.outdated() == []
    write(new, "2")
    assert "which it listed" in pipeline.why("t")
    assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["t"], 3, [])


def lanes_of(sample):
    return [text(path) for path in sorted(glob.glob(f"data/{sample}_*.fq"))]


def test_a_search_counts_only_by_the_names_that_match_it():
    write("data/a_1.fq", "1"), write("data/b_1.fq", "2")
    pipeline = tm.Pipeline()
    lanes = pipeline.add("t", lanes_of, tm.each({"a": "a", "b": "b", "c": "c"}))
    pipeline.add("merged", lambda every: tm.File(write("data/merged.fq", str(every))), lanes)
    run(pipeline)
    write("data/d_1.fq", "3"), write("data/a_1.fq~", "")
    assert run(pipeline) == []
    write("data/b_2.fq", "4"), write("data/c_1.fq", "5")
    assert run(pipeline) == ["merged", "t[b]", "t[c]"]


SEARCHES = {
    "glob": lambda: glob.glob("data/*/x.nc"),
    "recursive glob": lambda: glob.glob("**/*.nc", root_dir="data", recursive=True),
    "absolute glob": lambda: glob.glob(os.path.abspath("data/[ab]/?.nc")),
    "Path.glob": lambda: Path("data").glob("*/*.nc"),
    "Path.rglob": lambda: Path().rglob("*.nc"),
}


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_counts_though_it_finds_nothing_or_nothing_is_read(search):
    find = SEARCHES[search]
    run(pipeline := one(lambda: len(list(find()))))
    for count, path in enumerate(["data/a/x.nc", "data/b/x.nc"], 1):
        write(path, "")
        assert (run(pipeline), pipeline.read("t")) == (["t"], count)
        write("data/a/notes.txt", "")
        assert run(pipeline) == []


def writes_the_next(pattern, _):
    write(f"runs/{len(glob.glob(pattern))}/log.txt", "")


@pytest.mark.parametrize("pattern", ["runs/*", "runs/*/log.txt"])
def test_a_search_that_only_counts_the_outputs_of_all_branches_outdates_none(pattern):
    run(pipeline := one(writes_the_next, pattern, tm.each([1, 2, 3])))
    assert len(os.listdir("runs")) == 3 and pipeline.outdated() == []


def test_a_walk_counts_by_the_kinds_of_files_that_were_read():
    write("data/a/1.csv", "1"), write("data/b/notes.txt", "")
    found = lambda: [f"{folder}/{name}" for folder, _, names in os.walk("data") for name in names]  # noqa: E731
    run(pipeline := one(lambda: sum(int(text(path)) for path in found() if path.endswith(".csv"))))
    write("data/a/run.log", "")
    assert pipeline.outdated() == []
    write("data/b/2.csv", "2")
    assert (run(pipeline), pipeline.read("t")) == (["t"], 3)


def copies(kind):
    return kind(write(tm.context().directory / "copy", text("x")))


@pytest.mark.parametrize("kind", [str, Path])
def test_a_plain_path_into_the_directory_of_a_rebuilt_target_counts_by_its_content(kind):
    write("x", "1")
    pipeline = tm.Pipeline()
    pipeline.add("t", text, pipeline.add("copy", copies, kind))
    run(pipeline)
    write("x", "2")
    assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["copy", "t"], "2", [])


def query(statement):
    with closing(sqlite3.connect("lab.db")) as database, database:
        return database.execute(statement).fetchall()


def test_an_sqlite_database_counts_unless_the_task_changes_it():
    query("create table t as select 1 as n")
    pipeline = one(query, "select n from t")
    pipeline.add("writes", query, "insert into t values (2)")
    run(pipeline, "t"), run(pipeline, "writes")
    assert pipeline.outdated() == ["t"]


def resumes():
    checkpoint = tm.context().directory / "checkpoint"
    if not checkpoint.exists():
        checkpoint.write_text(text("x"))
    assert not os.path.exists("fail")
    return checkpoint.read_text()


def test_checkpoints_from_the_old_content_are_removed_once():
    write("x", "1")
    run(pipeline := one(resumes))
    write("x", "2"), write("fail", "")
    with pytest.raises(tm.PipelineFailed):
        run(pipeline)
    (checkpoint,) = Path(".teamster").rglob("checkpoint")
    assert checkpoint.read_text() == "2"
    checkpoint.write_text("2, resumed")
    os.remove("fail")
    run(pipeline)
    assert pipeline.read("t") == "2, resumed"


def many(count, branch=0):
    return sum(len(text(f"many/{number}")) for number in range(count))


def test_long_lists_stay_out_of_the_index_and_survive_a_move_accept_and_clean(monkeypatch, tmp_path):
    def build():
        pipeline = tm.Pipeline()
        pipeline.add("t", many, 1200, tm.each([1, 2, 3]))
        return pipeline

    Path("first").mkdir()
    monkeypatch.chdir("first")
    for number in range(1200):
        write(f"many/{number}", "x")
    run(build())
    shutil.copytree(".", tmp_path / "second")
    monkeypatch.chdir(tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    pipeline = build()
    assert run(pipeline) == []
    write("many/700", "xx")
    assert "`many/700`, which it read, changed" in pipeline.why("t")
    assert maintenance.accept(pipeline, ["t"]) == {"t": (3, 0)}
    maintenance.clean(layout_of(pipeline), pipeline, delete=True)
    assert run(pipeline) == [] and layout_of(pipeline).index.stat().st_size < 4000
    write("many/3", "xx")
    assert (len(run(pipeline)), pipeline.read("t")) == (3, [1202] * 3)


def first_byte(path, branch):
    with open(path, "rb") as file:
        return file.read(1)


def test_a_large_file_is_hashed_once_and_never_on_the_login_node(monkeypatch):
    write("big", "x" * 5 * 2**20)
    monkeypatch.setattr(file_cache, "LARGEST_ON_DRIVER", 0)
    monkeypatch.setattr(recording, "_HUGE", 0)
    hashed, track = [], recording.track
    monkeypatch.setattr(recording, "track", lambda path, *rest: hashed.append(path) or track(path, *rest))
    pipeline = one(first_byte, "big", tm.each([1, 2, 3]))
    bench = Bench(before_call=lambda _: recording._large_files.clear(), backend="slurm")  # each in a new slot
    assert len(bench.run(pipeline)) == 3 and hashed == [b"big"]
    os.utime("big")
    assert bench.run(pipeline) == [] and [call.info.group for call in bench.ran] == ["hashing files"]
    write("big", "y" * 5 * 2**20)
    bench.run(pipeline)
    maintenance.clean(layout := layout_of(pipeline), pipeline, delete=True)
    assert not layout.digests.exists() and bench.run(pipeline) == []


def report(name):
    return f"it is {tm.read(name, root='.')}"


@pytest.mark.parametrize("name", ["count", "count[b]"])
def test_a_value_from_tm_read_is_a_dependency_that_later_runs_wait_for(name):
    def build(b):
        pipeline = tm.Pipeline()
        pipeline.add("report", report, name)
        pipeline.add("count", abs, tm.each({"a": 0, "b": b}))
        return pipeline

    run(build(1), "count")
    (bench := Bench()).run(build(1))
    assert f"it read `{name}` with tm.read without depending on it" in bench.notices[0]
    assert run(build(-1)) == ["count[b]"]
    assert "it depends on `count`" in build(2).why("report")
    pipeline = build(2)
    assert run(pipeline) == ["count[b]", "report"]
    assert "2" in pipeline.read("report") and pipeline.outdated() == []
    run(pipeline := build(3), "count")
    assert f"the value of `{name}`, which it read with tm.read, changed" in pipeline.why("report")


def read_or_none(name, *_):
    try:
        return bool(tm.read(name, root="."))
    except tm.TeamsterError:
        return False


def test_targets_that_read_each_other_do_not_wait_forever():
    pipeline = tm.Pipeline()
    pipeline.add("second", read_or_none, "first", pipeline.add("first", read_or_none, "second"))
    assert run(pipeline) == ["first", "second"]
    assert "first" in run(pipeline)


def writes(in_its_folder):
    return tm.File(write(tm.context().directory / "out.txt" if in_its_folder else "out.txt", "1"))


def finds(*_):
    return text(next(Path().rglob("out.txt")))


@pytest.mark.parametrize("in_its_folder", [False, True])
def test_reading_the_output_of_another_target_is_told_unless_that_is_upstream(in_its_folder):
    pipeline = tm.Pipeline()
    made = pipeline.add("maker", writes, in_its_folder)
    pipeline.add("careless", finds)
    pipeline.add("careful", finds, pipeline.add("between", bool, made))
    run(pipeline, "maker")
    (bench := Bench()).run(pipeline)
    (notice,) = bench.notices
    assert "careless" in notice and "out.txt`, an output of `maker`, without depending on it" in notice


CACHES = {
    "lru_cache": "@functools.lru_cache\ndef shared(): return text('shared')",
    "nested caches": "inner = functools.cache(lambda: text('shared'))\nshared = functools.cache(lambda: inner())",
    "lazy global": "_it = None\ndef shared():\n global _it\n _it = _it or text('shared')\n return _it",
    "dict": "_known = {}\ndef shared(p='shared'):\n if p not in _known: _known[p] = text(p)\n return _known[p]",
    "lazy import": "def shared():\n import late\n return late.IT",
    "cache in a lazy import": "def shared():\n from later import it\n return it()",
    "cached_property": "class C:\n it = functools.cached_property(lambda s: text('shared'))\n"
    "O = C()\nshared = lambda: O.it",
    "class attribute": "class C: it = None\ndef shared():\n C.it = C.it or text('shared')\n return C.it",
    "private name": "__it = None\ndef shared():\n global __it\n __it = __it or text('shared')\n return __it",
    "globals": "def shared():\n if 'IT' not in globals(): globals()['IT'] = text('shared')\n return globals()['IT']",
    "metaclass": "class Once(type):\n made = []\n def __call__(c):\n  if not c.made: c.made.append(text('shared'))\n"
    "  return c.made[0]\nclass shared(metaclass=Once): pass",
    "in a thread": "from concurrent.futures import ThreadPoolExecutor\nit = functools.cache(lambda: text('shared'))\n"
    "def shared():\n with ThreadPoolExecutor(1) as pool: return pool.submit(it).result()",
    "default": "def shared(known=[]):\n if not known: known.append(text('shared'))\n return known[0]",
    "closure": "def make():\n k = []\n return lambda: k[0] if k else k.append(text('shared')) or k[0]\nshared = make()",
}
PRECISE = ["lru_cache", "nested caches", "lazy global", "dict", "lazy import", "cache in a lazy import"]


@pytest.mark.parametrize("cache", CACHES)
def test_a_file_that_an_earlier_branch_cached_counts_for_later_ones(cache):
    files = {
        "a.py": f"import functools\ntext = lambda p: open(p).read()\n"
        f"{CACHES[cache]}\ndef f(p): return text(p) + shared()",
        "late.py": "IT = open('sha' + 'red').read()",
        "later.py": "import functools\nit = functools.cache(lambda: open('shared').read())",
    }
    with loaded(".", files | dict.fromkeys(["shared", "x", "y", "z"], "1")) as script:
        pipeline = one(script.f, tm.each(["x", "y", "z"]))
        pipeline.add("unrelated", text, "z")
        run(pipeline)
        write("shared", "2")
        assert pipeline.why("t").outdated_branches == 3 and pipeline.outdated() == ["t"]
        write("shared", "1"), write("x", "2")
        assert pipeline.why("t").outdated_branches == 1 or cache not in PRECISE


def test_a_cache_by_file_does_not_tie_branches_that_miss_it():
    files = {"a.py": "import functools\n@functools.cache\ndef f(p): return open(p).read()", "x": "1", "y": "1"}
    with loaded(".", files) as script:
        run(pipeline := one(script.f, tm.each(["x", "y"])))
        write("x", "2")
        assert pipeline.why("t").outdated_branches == 1


ON_IMPORT = {
    "beside the number of cores": "K = {'n': os.cpu_count(), **json.load(open(os.environ['FILE']))}\ndef f(): return K",
    "named by another file": "K = json.load(open('base.json'))\nK['t'] = os.getpid()\n"
    "K |= json.load(open(K['more']))\ndef f(): return K",
    "in a private attribute": "class C:\n def __init__(s): s._cache = json.load(open('k.json'))\n"
    "K = C()\ndef f(): return K",
    "as a seed": "K = random.Random(json.load(open('k.json'))['a'])\ndef f(): return K.random()",
    "in a template": "import jinja2\nK = jinja2.Template(open('k.json').read())\ndef f(): return K.render()",
    "by another module": "from b import SEED\nimport time\nK = [SEED, time.time()]\ndef f(): return K[0]",
}


@pytest.mark.parametrize("how", ON_IMPORT)
def test_a_file_counts_if_an_import_made_a_value_from_it_that_cannot_be_compared(how, monkeypatch):
    monkeypatch.setenv("FILE", "k.json")
    files = {"a.py": f"import json, os, random\n{ON_IMPORT[how]}", "b.py": "SEED = open('k.json').read()"}
    files["base.json"] = json.dumps({"more": "k.json"})
    for content, built in [("1", ["t"]), ("1", []), ("2", ["t"])]:
        with loaded(".", files | {"k.json": f'{{"a": {content}}}'}) as script:
            assert run(one(script.f)) == built


def test_an_archive_of_arrays_that_an_import_leaves_open_counts():
    source = "import configparser, numpy\nK = numpy.load('k.npz')\ndef f(): return K['a'].tolist()"
    for value in [1], [1, 2]:
        numpy.savez("k.npz", a=value)
        with loaded(".", {"a.py": source}) as script, script.f.__globals__["K"]:
            pipeline = one(script.f)
            assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["t"], value, [])


@pytest.mark.parametrize(
    "source",
    [
        "K = {'n': os.cpu_count(), **{k: v for k, v in os.environ.items() if k.startswith('LAB_')}}",
        "K = types.SimpleNamespace(at=time.time(), a=os.getenv('_'.join(['LAB', 'A'])))",
        "K = random.Random(int(os.environ['LAB_A']))",
        "K = {'at': time.time(), 'a': sys.argv[1]}",
    ],
)
def test_so_do_variables_and_arguments(source, monkeypatch):
    for value, built in [("1", ["t"]), ("1", []), ("2", ["t"])]:
        monkeypatch.setenv("LAB_A", value)
        monkeypatch.setattr("sys.argv", ["script", value])
        with loaded(".", {"a.py": f"import os, random, sys, time, types\n{source}\ndef f(): return bool(K)"}) as script:
            assert run(one(script.f)) == built
