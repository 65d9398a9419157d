"""Real slots import the project as the driver did, and prove it."""

import dataclasses
import importlib
import os
import sys
from pathlib import Path

import pytest

import teamster as tm

from support import python, write

pytestmark = pytest.mark.xdist_group("imports")
SECRET = "hunter2-4d1f"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAB_GONE", "inherited")
        directory = tmp_path_factory.mktemp("cluster")
        with tm.Cluster("local", site={"cores": 2}, directory=directory) as cluster:
            cluster.submit(int).result()
            patch.undo()
            yield cluster


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def make(source, name="lab"):
        write(f"{name}.py", source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


def build(cluster, function, *args, **options):
    """In the cluster's one slot, unless that is replaced."""
    pipeline = tm.Pipeline()
    pipeline.add("t", function, *args).using(**{"cores": 2} | options)
    pipeline.run(cluster=cluster)
    return pipeline.read("t")


def test_tasks_get_the_drivers_variables_but_keep_those_of_their_job(cluster, monkeypatch, tmp_path):
    names = ["LAB_NEW", "LAB_GONE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "TMPDIR"]
    own = list(cluster.map(os.getenv, names[2:]))
    for name in names:
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("LAB_GONE")
    assert list(cluster.map(os.getenv, names)) == [str(tmp_path), None, *own]
    monkeypatch.setenv("LAB_NEW", "odd \udcff bytes")
    assert cluster.submit(os.getenv, "LAB_NEW").result() == "odd \udcff bytes"


def test_an_import_sees_what_the_drivers_saw(cluster, module, monkeypatch):
    write("sub/k.txt", "old"), write("sub/gone.txt", "there")
    source = """
        import contextlib, os, pathlib, sys
        SEEN = [os.environ["LAB_A"], sys.argv[1], open("k.txt").read(), pathlib.Path("gone.txt").read_text()]
        with contextlib.suppress(FileNotFoundError): SEEN.append(open("new.txt").read())
        os.environ["LAB_A"] += "+"
        def f(): return SEEN, os.environ["LAB_A"]"""
    monkeypatch.setenv("LAB_A", "variable")
    write("lab.py", source)
    with monkeypatch.context() as during_import:
        during_import.setattr(sys, "argv", ["script", "argument"])
        during_import.chdir("sub")
        lab = importlib.import_module("lab")
    write("sub/k.txt", "new"), write("sub/new.txt", "new"), os.remove("sub/gone.txt")
    assert cluster.submit(lab.f).result() == build(cluster, lab.f) == lab.f()


def test_a_reload_reaches_slots_though_the_source_is_the_same(cluster, module, monkeypatch):
    write("k.txt", "0")
    monkeypatch.setenv("LAB_A", "0")
    lab = module("import os\nK = open('k.txt').read() + os.environ['LAB_A']\ndef f(_=0): return K")
    for file, variable in ["10", "11"]:
        write("k.txt", file)
        monkeypatch.setenv("LAB_A", variable)
        importlib.reload(lab)
        assert list(cluster.map(lab.f, [0])) == [build(cluster, lab.f)] == [file + variable]


def test_a_slot_whose_value_a_task_changed_is_replaced(cluster, module):
    lab = module(
        "import os\nK = [1]\ndef spoil(k): k.append(2)\ndef g(): return spoil(K) or os.getpid()\ndef f(): return K"
    )
    assert build(cluster, lab.f) == [1]
    spoiled = cluster.using(cores=2).submit(lab.g).result()
    assert build(cluster, lab.f, rerun="always") == [1]
    assert cluster.using(cores=2).submit(os.getpid).result() != spoiled


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("K = {'a': os.environ['LAB_TOKEN'] + str(vars(os)['getpid']())}\ndef f(): return K['a']", "`lab.K['a']`"),
        ("K = getattr(os, 'get' + 'pid'.lower())()\nclass f:\n def m(self): return K", "`lab.K`"),
        ("K = 1\ndef f(): return K", "`lab.K`"),
        (
            "class C:\n a = None\n def get(s, a=1):\n  if s.a is None: s.a = a\n  return s.a\n"
            "K = C()\ndef f(): return K.get()",
            "`lab.K`",
        ),
    ],
)
def test_a_value_that_still_differs_fails_the_target_and_no_secret_is_written(
    cluster, module, monkeypatch, source, name
):
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    lab = module(f"import os\n{source}")
    if lab.K == 1:
        lab.K = 2
    elif hasattr(lab, "C"):
        lab.K.get(2)
    with pytest.raises(tm.PipelineFailed) as raised:
        build(cluster, lab.f)
    assert f"{name}" in str(raised.value.__cause__) and "differs between the driver and a job" in str(raised.value)
    with pytest.raises(tm.TeamsterError, match="failed in the last run"):
        tm.read("t", root=".")
    written = [path for path in Path().absolute().parent.glob("cluster*/**/*") if path.is_file()]
    written += [path for path in Path(".teamster").rglob("*") if path.is_file()]
    assert any(path.name == "journal.jsonl" for path in written)
    assert not [path for path in written if SECRET.encode() in path.read_bytes()]


def test_ordinary_values_and_those_of_the_job_pass(cluster, module):
    module("STEPS = {}\ndef step(f): STEPS[f.__name__] = f", "registry")
    module("from registry import step\n@step\ndef double(x): return 2 * x", "plugin")
    write("k.ini", "[a]\nk = 1")
    lab = module("""
        import argparse, collections, configparser, enum, logging, os, pathlib, re, threading, jinja2, numpy, registry
        THREADS = int(os.environ.get("OMP_NUM_THREADS", 99))
        INI = configparser.ConfigParser(); INI.read("k.ini")
        OTHERS = [
            argparse.ArgumentParser(prog="lab"), collections.defaultdict(list), enum.Enum("E", "A"), re.compile("a"),
            logging.getLogger(), pathlib.Path(__file__).parent, threading.Lock(), jinja2.Template("{{ a }}"),
            numpy.arange(3), numpy.random.default_rng(0), lambda: 1, {"a", "b", "c"}, jinja2.Environment(),
        ]
        ENV = dict(os.environ, A="1")
        def f(): return THREADS, INI["a"]["k"], registry.STEPS["double"](len(OTHERS)), ENV["A"]""")
    assert build(cluster, lab.f) == (2, "1", 26, "1")


def test_values_of_the_moment_and_what_the_driver_loaded_on_first_use_pass(cluster, module):
    write("k.txt", "1")
    lab = module("""
        import dataclasses, datetime, multiprocessing, numpy, subprocess, time, timeit, teamster as tm
        class Sheet:
            def __init__(self): self._rows, self.tables = None, {}
            @property
            def rows(self):
                if self._rows is None: self._rows = open("k.txt").read()
                return self._rows
            def table(self, name):
                if name not in self.tables: self.tables[name] = open(name).read()
                return self.tables[name]
        class Timer:
            def __init__(self): self.began = time.time()
        @dataclasses.dataclass
        class Run: at: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)
        def name():
            now = datetime.datetime.now()
            return f"run-{now}"
        SHEET = Sheet(); A = Timer(); B = Run(); C = name(); D = timeit.default_timer(); E = tm.context().job_id
        F = numpy.datetime64("now", "ns"); G = subprocess.getoutput("date +%N")
        H = multiprocessing.current_process().pid
        def f(): return SHEET.rows + SHEET.table("k.txt"), len([A, B, C, D, E, F, G, H])""")
    assert lab.f() == build(cluster, lab.f) == ("11", 8)
    write("k.txt", "2")
    assert build(cluster, lab.f) == ("22", 8)


def test_a_slot_repeats_the_drivers_first_use_of_a_global(cluster, module):
    write("k.txt", "a b c d e f g h")
    lab = module("""
        import collections
        loaded, TABLE, GROUPS = False, {}, collections.defaultdict(list)
        NAMES = ",".join(set(open("k.txt").read().split()))
        def load():
            global loaded
            if not loaded:
                TABLE.update(k=open("k.txt").read()[0])
                loaded = True
        def f(): return TABLE.get("k"), list(GROUPS), len(NAMES)""")
    lab.load(), lab.GROUPS["x"], lab.GROUPS[1]
    assert build(cluster, lab.f) == lab.f() == ("a", ["x", 1], 15)
    lab.TABLE["k"] = "set by the driver"
    with pytest.raises(tm.PipelineFailed, match=r"`lab.TABLE` differs.*pass it as an argument"):
        build(cluster, lab.f)


def test_a_parquet_file_counts_though_the_task_is_the_first_to_import_pyarrow(cluster, module):
    pandas = pytest.importorskip("pandas")
    lab = module("def f():\n import pandas\n return pandas.read_parquet('k.parquet').a.tolist()")
    for value in 1, 2:
        pandas.DataFrame({"a": [value]}).to_parquet("k.parquet")
        assert build(cluster, lab.f) == [value]


def test_a_spawned_process_is_refused_an_output_folder(cluster, module):
    lab = module("""
        import multiprocessing, teamster as tm
        def child(): return tm.context().output
        def f():
            with multiprocessing.get_context("spawn").Pool(1) as pool: return pool.apply(child)""")
    with pytest.raises(tm.PipelineFailed, match="pass it to the process"):
        build(cluster, lab.f)
    assert not list(Path().glob("teamster-output.*"))


@pytest.mark.parametrize(
    "source",
    [
        "import functools\nf = functools.cache(lambda: open('k.txt').read())\ndef g(_): return f()",
        "def g(_):\n import late\n return late.K",
    ],
)
@pytest.mark.parametrize("first", ["target", "submit"])
def test_a_slot_that_holds_an_old_file_is_replaced(cluster, module, source, first):
    write("late.py", "K = open('k' + '.txt').read()"), write("k.txt", "1")
    lab = module(source.replace("f = functools.cache(lambda: ", "@functools.cache\ndef f(): return ("))
    if first == "submit":
        assert cluster.using(cores=2).submit(lab.g, 0).result() == "1"
    else:
        assert build(cluster, lab.g, tm.each([1, 2])) == ["1", "1"]
    write("k.txt", "2")
    assert build(cluster, lab.g, tm.each([1, 2])) == ["2", "2"]


def test_a_slot_whose_late_import_read_an_old_variable_is_replaced(cluster, module, monkeypatch):
    write("late.py", "import os\nK = os.environ.get('LAB_A')")
    lab = module("def f():\n import late\n return late.K")
    for value in ["1", "2", None]:
        monkeypatch.setenv("LAB_A", value) if value else monkeypatch.delenv("LAB_A")
        assert build(cluster, lab.f) == value


def test_what_its_programs_write_in_a_loop_does_not_outdate_a_task(cluster, module):
    lab = module("""
        import glob, subprocess
        def f():
            for step in "1", "22":
                subprocess.run(f"echo {step} > energy.out; touch part{step}.tmp", shell=True)
                energy = open("energy.out").read()
            return energy, len(glob.glob("*.tmp"))""")
    pipeline = tm.Pipeline()
    pipeline.add("t", lab.f)
    pipeline.run(cluster=cluster)
    os.remove("part1.tmp")
    assert pipeline.outdated() == []


def test_each_rank_of_a_gang_adds_its_reads(cluster, module):
    write("0.txt", "a"), write("1.txt", "b")
    lab = module("import teamster as tm\ndef f(): return open(f'{tm.context().rank}.txt').read()")
    assert build(cluster, lab.f, cores=1, ranks=2) == ["a", "b"]
    write("1.txt", "c")
    assert build(cluster, lab.f, cores=1, ranks=2) == ["a", "c"]


def test_a_late_import_gets_the_source_that_was_fingerprinted(cluster, module):
    write("late.py", "K = 'fingerprinted'")
    lab = module("""
        import importlib, subprocess
        def edit(): subprocess.run("echo K = 0 > late.py", shell=True)
        def f(_=None): return importlib.import_module("late").K""")
    pipeline = tm.Pipeline()
    pipeline.add("early", lab.f)
    pipeline.add("t", lab.f, pipeline.add("edit", lab.edit))
    pipeline.run(cluster=cluster)
    assert pipeline.read("t") == pipeline.read("early") == "fingerprinted"


def test_a_dataclass_that_is_pickled_by_value_keeps_its_missing_defaults(cluster):
    row = dataclasses.make_dataclass("Row", ["a"], namespace={"__module__": "__main__"})
    assert cluster.submit(lambda: dataclasses.fields(row)[0].default is dataclasses.MISSING).result()


def test_an_initializer_may_set_variables_and_the_files_that_it_reads_count():
    write("teamster.toml", 'backend = "local"\ninitializer = "lab:load"')
    write("lab.py", "MODEL = None\ndef load():\n global MODEL\n MODEL = open('model').read()\ndef f(): return MODEL")
    write("pipeline.py", "import teamster as tm, lab\npipeline = tm.Pipeline()\npipeline.add('t', lab.f)")
    write("model", "1")
    check = "from pipeline import pipeline as p; p.run(); print(p.read('t')); "
    check += "open('model', 'w').write('2'); print(p.why('t'))"
    assert python("-c", check).stdout.startswith("1\n`t` is outdated:\n  `model`, which it read, changed")


@pytest.mark.slurm
def test_what_a_pool_sets_stays_and_fails_a_target_that_counted_the_drivers_value(slurm, module, monkeypatch):
    names = ["LAB_ENV", "LAB_SETUP", "LAB_SOURCED", "LAB_OTHER"]
    for name, value in zip(names, ["pool", "pool", "first", "first"], strict=True):
        monkeypatch.setenv(name, value)
    script = write("setup.sh", "export LAB_SOURCED=pool").absolute()
    pool = tm.Pool(cores=1, memory="500MB", env={"LAB_ENV": "pool"}, setup=["export LAB_SETUP=pool", f". {script}"])
    with tm.Cluster("slurm", pools={"own": pool}, max_jobs=1) as cluster:
        job = cluster.submit(os.getenv, "SLURM_JOB_ID").result()
        for name in [*names, "SLURM_JOB_ID"]:
            monkeypatch.setenv(name, "second")
        assert list(cluster.map(os.getenv, [*names, "SLURM_JOB_ID"])) == ["pool", "pool", "pool", "second", job]
        lab = module("import os\nK = [os.environ['LAB_ENV'], os.cpu_count()]\ndef f(): return K")
        with pytest.raises(tm.PipelineFailed, match=r"the variable \$LAB_ENV, which lab reads on import, differs"):
            build(cluster, lab.f, cores=1)
