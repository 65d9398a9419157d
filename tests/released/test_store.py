"""A store that release 0.1.0 wrote stays readable and up to date. Only public names and commands are used here.

A failure means that users would lose results on upgrading. Restore the stored spelling; do not write the fixture anew.
"""

import json
from pathlib import Path

import pytest

from support import python, teamster

pytestmark = pytest.mark.usefixtures("project")

READ_EVERYTHING = """
from pathlib import Path

import teamster as tm
from lab import kinds, steps
from pipeline import Note, pipeline

a, b = tm.File("data/a.txt"), tm.File("data/b.txt")
values = {name: pipeline.read(name) for name in pipeline}
expected = {
    "numbers": [1, 2, 2],
    "code": 2,
    "arguments": 4,
    "upstream": 3,
    "nested": {"in": [[1, 2, 2]]},
    "version": 3,
    "watch": "watched",
    "never": "kept",
    "ranks": [0, 1],
    "json": {"a": [1]},
    "own_format": "own",
    "by_driver": "x" * 200,
    "warns": None,
    "is_shell": "1 2\\n",
    "is_mpi": "rank\\nrank\\n",
    "calls_shell": "dotted\\nimported\\n",
    "calls_mpi": ["dotted\\ndotted\\nimported\\nimported\\n", ""],
    "uses_helpers": [1, "a\\n", "b\\n", True, "x"],
    "partial_shell": "bound\\n",
    "marked_shell": "marked\\n",
    "marked": 2,
    "marked_by_alias": 3,
    "public_names": steps.public_names(),
    "given_public_names": 15,
    "local": 6,
    "lambda": 1,
    "closure": 6,
    "method": 7,
    "wrapped": 8,
    "given_values": 8,
    "imported_values": [10, "cm", True, "header\\n"],
    "imports_late": "header!",
    "inputs": [a, b],
    "folder": tm.File("data/tree"),
    "consumed": "passing",
    "tables": [kinds.Table(a, [1, 2]), kinds.Table(b, [3, 4, 5])],
    "streamed": {
        ("data/a.txt", "once"): 3,
        ("data/a.txt", "twice"): 6,
        ("data/b.txt", "once"): 12,
        ("data/b.txt", "twice"): 24,
    },
    "over_list": [2, 2, 3],
    "over_dict": {"a": 2, ("b", 2): 3},
    "over_files": [b],
    "over_targets": [3, 2],
    "over_stored_list": [2, 3, 3],
    "over_stored_dict": {"a": [1]},
    "over_ranks": [1, 2],
    "zipped": [11, 22],
    "crossed": [11, 21, 12, 22],
    "seeds": {"a": [1776685778, 11], "b": [3384740646, 706]},
    "gathered": 10,
}
for name, value in expected.items():
    assert (found := values.pop(name)) == value, (name, found)

assert values.pop("npy").tolist() == [0, 1, 2]
assert values.pop("parquet").equals(steps.frame())
assert type(values.pop("note")) is Note
assert values.pop("output").read_text() == "written"
assert {key: file.read_text() for key, file in values.pop("outputs").items()} == {"left": "l", "right": "r"}
assert values.pop("temporary").temporary

plain = values.pop("plain_values")
assert plain["loop"][0] is plain["loop"]
assert plain["paths"].pop() == "cat /tmp/project/data/a.txt"  # paths follow the project, and text stays as it is
made = steps.plain_values()
made["paths"].pop()
assert plain | {"loop": None} == made | {"loop": None}, plain

context = values.pop("is_context")
assert type(context) is type(tm.context())
assert (context.pool, context.size, context.hosts, context.seed) == ("local", 1, ["localhost"], 3446435811)
own = values.pop("own_objects")
assert isinstance(own["error"], tm.TeamsterError) and own["error"].returncode == 3
assert own["pool"] == tm.Pool(cores=2, gpus=1)

assert not values, f"not checked: {list(values)}"
assert pipeline.read("streamed[data/b.txt,twice]") == 24
"""


def answer(*arguments):
    return json.loads(teamster(*arguments, "--json").stdout)


def reasons(file="pipeline.py"):
    """Why each target that is not up to date is not."""
    explanations = answer("why", "--file", file)["explanations"]
    return {each["name"]: each["reasons"] for each in explanations if each["state"] != "current"}


def last_run():
    return answer("history")[0]


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_nothing_is_outdated():
    assert reasons() == {}


def test_nothing_is_outdated_when_the_pipeline_is_imported():
    python("-c", "from pipeline import pipeline; assert not (names := pipeline.outdated()), names")


def test_every_value_reads_back():
    python("-c", READ_EVERYTHING)


def test_a_class_of_the_pipelines_file_reads_back_without_that_file():
    Path("pipeline.py").unlink()
    python("-c", "import teamster as tm; assert tm.read('note').kind == 'note'")


def test_a_run_builds_nothing():
    teamster("run")
    run = last_run()
    assert (run["state"], run["done"], run["jobs"]) == ("finished", 0, 0)
    assert run["skipped"] > 70


def test_results_that_are_built_again_have_the_digests_seeds_and_folders_that_they_had():
    names = ["plain_values", "public_names", "note", "tables", "output", "outputs", "npy", "parquet", "ranks", "seeds"]
    names += ["numbers", "json"]  # others branch over their elements
    folders = sorted(Path(".teamster/store/work").glob("*/*/output.txt"))
    edit("teamster.toml", "600MB", "4GB")
    teamster("invalidate", *names)
    teamster("run", *names)
    assert last_run()["done"] == 15
    assert reasons() == {}
    assert sorted(Path(".teamster/store/work").glob("*/*/output.txt")) == folders


def test_why_names_just_what_was_edited():
    """It compares stored labels with today's. One that is spelled otherwise shows as new, or as no longer used."""
    edit("pipeline.py", '"abc", start=1', '"abc", start=2')
    edit("pipeline.py", "version=1", "version=2")
    edit("pipeline.py", '"ranks", steps.rank).using(ranks=2)', '"ranks", steps.rank).using(ranks=3)')
    edit("pipeline.py", 'format="npy"', 'format="pickle"')
    edit("pipeline.py", '"high": 9', '"high": 8')
    edit("pipeline.py", "[1, 2, 2]", "[1, 2]")
    edit("lab/steps.py", "OFFSET = 1", "OFFSET = 2")
    edit("data/stamp", "monday", "tuesday")
    edit("data/settings.json", "10", "20")
    edit("data/a.txt", "1", "0")
    teamster("run", "numbers")
    expected = {
        "arguments": ["argument `start` changed"],
        "version": ["its `version` changed"],
        "ranks": ["its `ranks` changed"],
        "npy": ["its `format` changed"],
        "local": ["`LIMITS['high']` changed"],
        "upstream": ["the value of `numbers` changed"],
        "code": ["`lab.steps.OFFSET` changed"],
        "watch": ["the value of its `watch` changed"],
        "imported_values": ["`lab.settings.SETTINGS['scale']` changed"],
        "is_shell": ["`data/a.txt` changed"],
        "tables": ["tables[data/a.txt]: `data/a.txt` changed"],
    }
    found = reasons()
    assert {name: found.get(name) for name in expected} == expected


def test_why_knows_stored_warnings_and_failures():
    assert "mind the gap" in teamster("why", "warns").stdout
    found = reasons("failing.py")
    assert found.keys() >= {"inverses", "blocked", "omitted", "crashes"}
    assert "grows" not in found
    assert found["inverses"] == ["inverses[zero]: it failed in the last run: ZeroDivisionError: division by zero"]
    assert "status 7" in found["crashes"][0]


def test_what_a_failed_run_finished_reads_back_and_the_rest_does_not():
    assert [answer("read", name) for name in ("inverses[two]", "omitted", "rest")] == [0.5, [0.25], 0.25]
    failed = teamster("read", "inverses[zero]", check=False)
    assert failed.returncode == 1
    assert "ZeroDivisionError" in failed.stderr


def test_a_target_starts_with_the_memory_that_it_grew_to():
    edit("failing.py", "len(held) < 60", "False")
    assert "starts with 600MB" in teamster("run", "--file", "failing.py", "grows").stderr


def test_a_result_that_outlived_its_driver_is_found():
    assert answer("read", "orphan") == "outlived"
    assert reasons("killed.py") == {}
