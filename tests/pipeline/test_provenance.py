"""What is recorded about each result, and how it is found again."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.provenance import tracing
from teamster.pipeline.provenance.git import git_state
from teamster.store.index import Store
from teamster.values import overrides

from support import write
from support.pipelines import Killed, files_in, layout_of, run

quick = pytest.mark.quick


def align(reads, index, flags):
    out = tm.context().output / "aligned.txt"
    tm.shell("cat {index} {reads} > {out}", index=index, reads=reads, out=out)
    return tm.File(out)


def merge(parts):
    text = Path("header.txt").read_text() + "".join(part.read_text() for part in parts.values())
    return {"file": tm.File(write(tm.context().output / "merged.txt", text)), "lanes": len(parts)}


def copy(file):
    return tm.File(write(tm.context().output / "copy.txt", file.read_text()))


def take(*values, **named):
    return 1


def same(value):
    return value


def lanes_pipeline(flags="-q"):
    lanes = {(sample, lane): tm.File(f"{sample}{lane}.fq") for sample in "AB" for lane in (1, 2)}
    pipeline = tm.Pipeline()
    index = pipeline.add("index", copy, tm.File("genome.fa"))
    aligned = pipeline.add("align", align, tm.each(lanes), index, flags).using(cores=2, memory="1GB")
    merged = pipeline.add("merge", merge, tm.group(aligned, by=0))
    pipeline.add("call", copy, tm.each(merged.pick("file"))).publish("results/{key}.txt")
    return pipeline


@pytest.fixture
def inputs():
    for name in ("A1.fq", "A2.fq", "B1.fq", "B2.fq", "genome.fa", "header.txt"):
        write(name, name)


def names(results):
    return [result.name for result in results]


def only(name):
    (result,) = tm.provenance(name).results
    return result


def clean(pipeline):
    maintenance.clean(layout_of(pipeline), pipeline, delete=True)


def test_the_chain_of_a_published_file_outlives_clean(inputs):
    run(lanes_pipeline("-old"))
    write("A2.fq", "edited")
    before = time.time()
    run(pipeline := lanes_pipeline())
    shared = len(Store(layout_of(pipeline)).names("shared"))
    clean(pipeline)
    assert len(Store(layout_of(pipeline)).names("shared")) < shared

    found = tm.provenance("results/A.txt")
    assert names(found.results + found.upstream) == ["call[A]", "merge[A]", "align[A,1]", "align[A,2]", "index"]
    assert [(file.path, file.observed) for file in found.raw_inputs] == [
        ("A1.fq", False),
        ("A2.fq", False),
        ("genome.fa", False),
        ("header.txt", True),
    ]
    aligned = found.upstream[2]
    assert aligned.arguments == {"reads": "File('A2.fq')", "index": "<index>", "flags": "'-q'"}
    assert aligned.function.endswith(".align") and len(aligned.code) == 32
    assert [command.line.split()[2] for command in aligned.commands] == ["A2.fq"]
    assert aligned.asked == {"cores": 2, "memory": tm.Pool(memory="1GB").memory}
    assert aligned.used["peak_memory"] > 2**20 and aligned.used["cpu_seconds"] >= 0
    assert aligned.hosts == [os.uname().nodename]
    assert aligned.packages["pytest"] == pytest.__version__
    assert tracing._moment(before - 1) < aligned.started <= aligned.finished
    assert "$ cat " in str(found) and not aligned.notes
    # B's lanes were aligned again and came out the same, so they were not merged again.
    assert "`align` has been built again since" in only("merge[B]").notes[0]


def test_a_file_leads_to_its_maker(inputs):
    pipeline = lanes_pipeline()
    pipeline.add("passed_on", same, pipeline["index"])
    run(pipeline)
    assert only(tm.read("passed_on")).name == "index"
    assert pipeline.why(Path("results/B.txt")).name == pipeline.why("results/B.txt").name == "call[B]"
    shutil.copy(tm.read("align[B,1]"), "mailed.txt")
    assert (only("mailed.txt").name, "may be a copy" in only("mailed.txt").notes[0]) == ("align[B,1]", True)
    os.unlink("results/A.txt")
    assert "deleted since" in only("results/A.txt").notes[0]
    write("results/A.txt", "by hand")
    assert "changed since" in only("results/A.txt").notes[0]
    write("stray.txt", "stray")
    for name, message in {
        "A1.fq": r"input of `align\[A,1\]`",
        "stray.txt": "no stored result",
        "alin": "align",
    }.items():
        with pytest.raises(tm.ConfigError, match=message):
            tm.provenance(name)


@quick
def test_each_kind_of_branch_tells_its_own_arguments():
    pipeline = tm.Pipeline()
    letters = pipeline.add("letters", same, {"x": ["a", "b"], "y": ["a"]})
    lists = pipeline.add("lists", same, tm.each(letters))
    pipeline.add("flat", take, tm.flatten(lists))
    one, two = pipeline.add("one", int, "1"), pipeline.add("two", int, "2")
    pipeline.add("mixed", same, tm.each([(one, 5), (two, 6)]))
    pipeline.add("crossed", take, {"z": tm.cross([0.5, 1.5]), "a": tm.cross(["p", "q"])})
    equal = pipeline.add("equal", take, tm.each({"x": 1, "y": 2}))
    pipeline.add("paired", take, first=tm.each([7, 8]), second=tm.each(equal))
    pipeline.add("grouped", same, tm.group({("x", 1): 3, ("x", 2): 4}, by=0))
    pipeline.add("total", len, equal)
    run(pipeline)
    expected = {
        "lists[y]": (["['a']"], ["letters"]),
        "flat[x,1]": (["('b')"], ["lists[x]"]),
        "mixed[1]": (["(<two>, 6)"], ["two"]),
        "crossed[1]": (["({'z': 0.5, 'a': 'q'})"], []),
        "paired[y]": (["{'first': 8, 'second': <equal[y]>}"], ["equal[y]"]),
        "grouped[x]": (["{('x', 1): 3, ('x', 2): 4}"], []),
        "total": (["<equal>"], ["equal[x]", "equal[y]"]),
    }
    assert {name: (list(only(name).arguments.values()), list(only(name).made_from)) for name in expected} == expected
    assert names(tm.provenance("flat[x,*]").results) == ["flat[x,0]", "flat[x,1]"]


def read_sheet():
    return [tm.File("A1.fq")]


def read_other():
    return tm.read("total")


@quick
def test_the_chain_passes_listings_sample_sheets_and_reads_of_targets(inputs, monkeypatch):
    monkeypatch.setattr(tracing, "_CLOCK_SLACK", 0)
    pipeline = tm.Pipeline()
    copies = pipeline.add("copies", copy, tm.each(pipeline.add("sheet", read_sheet)))
    pipeline.add("total", take, copies, pipeline.files("lanes", "B*.fq"))
    run(pipeline)
    pipeline.add("last", read_other)
    run(pipeline)
    found = tm.provenance("last")
    assert names(found.upstream) == ["total", "copies[A1.fq]", "sheet"]
    assert [file.path for file in found.raw_inputs] == ["A1.fq", "B1.fq", "B2.fq"]
    assert [file.path for file in only("lanes").inputs] == ["B1.fq", "B2.fq"]


@quick
def test_it_stays_true_after_accept_rename_and_a_lost_input(inputs):
    def define(first="copied", number=1):
        pipeline = tm.Pipeline()
        copied = pipeline.add(first, copy, tm.each({"a": tm.File("A1.fq")}))
        pipeline.add("last", take, tm.each(copied), pipeline.add("number", same, number))
        return pipeline

    run(pipeline := define())
    original = only("copied[a]").inputs
    write("A1.fq", "edited")
    maintenance.accept(pipeline, ["copied"])
    assert only("copied[a]").inputs == original and "accept" in only("copied[a]").notes[0]

    maintenance.rename(layout_of(pipeline), pipeline := define("renamed"), "copied", "renamed")
    assert run(pipeline) == []
    assert set(only("last[a]").made_from) == {"renamed[a]", "number"}

    run(pipeline := define("renamed", 2), "number")
    (used,) = [result for result in tm.provenance("last").upstream if result.name == "number"]
    assert used.arguments == {"value": "1"}
    clean(pipeline)
    assert "`number` that the store no longer has" in only("last[a]").notes[0]


@quick
def test_results_that_outlive_their_driver_have_it_too():
    pipeline = tm.Pipeline()
    pipeline.add("same", same, tm.each(range(9)))

    def build_all_and_die(bench):
        bench.before_call = None
        while bench.waiting:
            bench.run_one()
        raise Killed

    def after_the_first(bench):
        if bench.ran and Store(layout_of(pipeline)).names("shared"):
            build_all_and_die(bench)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr("teamster.pipeline.run.loop._TICK_SECONDS", 0)
        run(pipeline, before_call=after_the_first)
    assert run(pipeline) == []
    assert [result.arguments["value"] for result in tm.provenance("same").results] == list("012345678")


@quick
def test_branches_share_their_records():
    pipeline = tm.Pipeline()
    first = pipeline.add("first", take, tm.each(range(100)), "x" * 1000)
    pipeline.add("second", take, tm.each(first), tm.cross(["y" * 1000, "z" * 1000]))
    run(pipeline)
    store = Store(layout_of(pipeline))
    sizes = [len(result.provenance) for name in ("first", "second") for result in store.results(name).values()]
    assert min(sizes) < 40 and max(sizes) < 80  # a call that happens to be slow also records its CPU time and memory
    assert store.layout.index.read_bytes().count(b"y" * 1000) == 1
    assert "`first` has 90 more branches" in str(tm.provenance("first"))


@dataclass
class Login:
    user: str
    password: str


def fetch(url, login, api_key, phrase):
    tm.shell("true {a} {b} {c} {d}", a=login.password, b=api_key, c=phrase, d=os.environ["SITE_TOKEN"])
    tm.shell("true {token}", token="hidden0")
    tm.shell('true "{e}" --token hidden5 --threads 4; DB_PASS=hidden6 true "$SITE_TOKEN"', e=os.environ["SITE_TOKEN"])


def test_secrets_reach_no_file_of_the_store(monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "it's $hidden1\\")
    monkeypatch.setattr(overrides.state, "values", {"db.secret": "hidden2", "min_reads": 5})
    pipeline = tm.Pipeline()
    pipeline.add("fetch", fetch, "https://me:hidden7@host/x", tm.each([Login("me", "hidden3")]), "hidden4", "hidden2")
    pool = {"env": {"LICENCE_KEY": "hidden8", "MODE": "fast"}, "setup": ["export MY_PASSWORD='hidden9'"]}
    run(pipeline, backend="slurm", pools={"cpu": pool})
    assert not [path for path in files_in(Path(".teamster")) if b"hidden" in path.read_bytes()]
    result = only("fetch")
    assert result.parameters == {"db.secret": "<secret>", "min_reads": "5"}
    assert result.arguments["login"] == "Login(user='me', password=<secret>)"
    assert result.commands[2].line.endswith('--token <secret> --threads 4; DB_PASS=<secret> true "$SITE_TOKEN"')


@quick
def test_results_of_the_release_say_what_is_known(tmp_path):
    fixtures = Path(__file__).parents[1] / "store" / "fixtures"
    shutil.copytree(fixtures / "project", tmp_path, dirs_exist_ok=True)
    shutil.copytree(fixtures / "format-1", ".teamster/store")
    result = only("tables[data/b.txt]")
    assert "only this much is known" in result.notes[0] and result.code and not result.commit
    assert "data/b.txt" in [file.path for file in result.inputs]
    assert json.dumps(asdict(tm.provenance("report"))) and "`report`" in str(tm.provenance("report"))


PIPELINE = """
import teamster as tm

params = tm.params(word="hello", api_token="hidden1")

def greet(word):
    out = tm.context().output / "greeting.txt"
    tm.shell("echo {word} > {out}; echo greeted >&2", word=word, out=out)
    return tm.File(out)

def of_rank():
    tm.shell("true {rank}", rank=tm.context().rank)

pipeline = tm.Pipeline(memory="200MB")
greeting = pipeline.add("greet", greet, params["word"]).using(env={"LC_ALL": "C", "KEY": "hidden1"})
greeting.publish("results/greeting.txt")
pipeline.add("ranks", of_rank).using(ranks=2)
"""


def test_the_commands_after_a_real_run():
    def output_of(*command, cwd="."):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    def teamster(*arguments, cwd="."):
        return output_of(sys.executable, "-m", "teamster", *arguments, cwd=cwd)

    write("pipeline.py", PIPELINE)
    write("teamster.toml", "[site]\ncores = 2\n")
    output_of("git", "init", "-q")
    output_of("git", "add", "pipeline.py")
    output_of("git", "-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "-qm", "Start")
    teamster("run", "-q", "--set", "word=two words")
    teamster("clean", "--yes")

    (result,) = json.loads(teamster("provenance", "greeting.txt", "--json", cwd="results"))["results"]
    assert (result["commit"], result["dirty"]) == (output_of("git", "rev-parse", "HEAD").strip(), False)
    assert result["parameters"] == {"word": "'two words'", "api_token": "<secret>"}
    assert result["software"] == {"env": {"KEY": "<secret>", "LC_ALL": "C"}}
    assert result["commands"][0]["line"].startswith("echo 'two words' > ")
    assert (result["function"], result["backend"], result["job"].isdecimal()) == ("greet", "local", True)
    assert [command.line for command in only("ranks").commands] == ["true 0", "true 1"]
    assert "comes from `greet`.\n\n`greet` is up to date" in teamster("why", "greeting.txt", cwd="results")
    assert not [path for path in files_in(Path(".teamster")) if b"hidden1" in path.read_bytes()]

    write("pipeline.py", PIPELINE + "# edited\n")
    assert git_state(Path.cwd(), Path("pipeline.py"))[1] is True
    output_of("git", "checkout", "pipeline.py")
    assert git_state(Path.cwd(), write("new.py", ""))[1] is True
