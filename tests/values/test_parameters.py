import json
import pickle
from pathlib import Path

import pytest

import teamster as tm
from teamster.values.overrides import Overrides, state

from support import teamster, write

DEFAULTS = {"n": 1, "rate": 0.5, "name": "x", "fast": False, "sizes": [1], "seed": None, "qc": {"depth": 3, "tag": ""}}


@pytest.fixture(autouse=True)
def _no_overrides_left():
    yield
    state.start(Overrides())


def load(*assignments, files=(), file=None):
    state.start(Overrides(files, assignments))
    values = tm.params(file, **DEFAULTS)
    state.refuse_unknown()
    return values


@pytest.mark.quick
@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("n=1e3", 1000),
        ("rate=2", 2.0),
        ("name=007", "007"),
        ("name=a=b", "a=b"),
        ("fast=Yes", True),
        ("sizes=2,3", [2, 3]),
        ("sizes=[4]", [4]),
        ("sizes=", []),
        ("seed=7", 7),
        ("seed=007", "007"),
        ("qc.depth=9", {"depth": 9, "tag": ""}),
    ],
)
def test_a_value_is_parsed_as_the_type_that_it_replaces(assignment, expected):
    assert repr(load(assignment)[assignment.partition("=")[0].partition(".")[0]]) == repr(expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("rat=1", "no parameter 'rat'; did you mean 'rate'"),
        ("depth=1", "did you mean 'qc.depth'"),
        ("qc.dept=1", "did you mean 'qc.depth'"),
        ("n=1.5", "--set n: '1.5' is not a whole number"),
        ("fast=maybe", "write true or false"),
        ("qc=3", "write a table"),
    ],
)
def test_a_wrong_override_is_refused(assignment, message):
    with pytest.raises(tm.ConfigError, match=message):
        load(assignment)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.toml", 'n = 2\nrate = 1\nlr = 1e-3\ntime = "12:00:00"\n[qc]\ndepth = 4\n'),
        ("p.JSON", '{"n": 2, "rate": 1, "lr": 1e-3, "time": "12:00:00",\n"qc": {"depth": 4}}'),
        ("p.yml", "n: 2\nrate: 1\nlr: 1e-3\ntime: 12:00:00\nqc:\n  depth: 4\n"),
    ],
)
def test_defaults_then_the_file_then_params_then_set(name, text):
    Path(name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    values = load("name=c", files=(("more.yaml", "name: b\nqc: {tag: t}"),), file=name)
    changed = {"n": 2, "rate": 1.0, "name": "c", "lr": 0.001, "time": "12:00:00", "qc": {"depth": 4, "tag": "t"}}
    assert json.dumps(values) == json.dumps(DEFAULTS | changed)
    with pytest.raises(TypeError, match="read-only"):
        pickle.loads(pickle.dumps(values))["qc"]["depth"] = 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.yaml", "n: 1\nn: 2", "'n' is given twice"),
        ("p.json", '{"n": 1, "n": 2}', "'n' is given twice"),
        ("p.yaml", "name: no", "name: False cannot replace 'x'; put it in quotes"),
        ("p.yaml", "n: [", "not valid YAML.*line 1"),
        ("p.yaml", "qc: {dept: 1}", "no parameter 'qc.dept'; did you mean 'qc.depth'"),
        ("p.json", "[1]", "must give each parameter a name"),
        ("p.ini", "", "must end in .toml"),
    ],
)
def test_a_wrong_file_is_refused(name, text, message):
    with pytest.raises(tm.ConfigError, match=message):
        load(files=((name, text),))


@pytest.mark.quick
def test_a_misspelt_key_in_the_pipelines_own_file_gets_a_warning():
    with pytest.warns(tm.TeamsterWarning, match="'size'.*'sizes' keeps its default"):
        load(file=write("p.toml", "size = [2]"))


SETTINGS = """
    import subprocess, sys
    import teamster as tm

    params = tm.params("params.toml", b=1)
    TWICE = 2 * params["b"]

    def uses_a():
        return params["a"]

    def uses_b():
        return TWICE

    def in_a_child():
        return int(subprocess.check_output([sys.executable, "-c", "import settings; print(settings.TWICE)"]))

    def in_a_task():
        return tm.params(b=1)["b"]
"""
PIPELINE = """
    import node
    import teamster as tm
    from settings import in_a_child, in_a_task, params, uses_a, uses_b

    def lazily():
        import settings
        return settings.TWICE

    pipeline = tm.Pipeline()
    pipeline.add("pid", node.pid)
    pipeline.add("a", uses_a)
    pipeline.add("b", uses_b)
    pipeline.add("lazy", lazily)
    pipeline.add("script", lambda: params["a"])
    pipeline.add("whole", dict, params)
    if params["b"] == 5:
        pipeline.add("only_then", in_a_child)
    if params["b"] == 6:
        pipeline.add("late", in_a_task)
"""


def outdated(*flags):
    explanations = json.loads(teamster("run", "-n", "--json", *flags).stdout)
    return [each["name"] for each in explanations if each["state"] != "current"]


def test_slots_see_the_drivers_parameters_and_later_commands_those_of_the_last_run():
    write("node.py", "import os, teamster as tm\nparams = tm.params(pid=os.getpid())\ndef pid(): return params['pid']")
    write("settings.py", SETTINGS), write("pipeline.py", PIPELINE), write("params.toml", "a = 1\nc = [1]")
    teamster("run", "--set", "b=5")
    assert [tm.read(name) for name in ("a", "b", "whole")] == [1, 10, {"b": 5, "a": 1, "c": [1]}]
    status = json.loads(teamster("status", "--json").stdout)
    assert status["parameters"] == {"pid": str(status["pid"]), "b": "5", "a": "1", "c": "[1]"}
    assert tm.read("pid") == status["pid"]
    assert outdated() == ["b", "lazy", "whole"]
    write("params.toml", "a = 1\nc = [2]")
    assert outdated("--set", "b=5") == ["lazy", "whole"]
    assert outdated("--set", "b=5", "--params", write("other.json", '{"a": 2}')) == ["a", "lazy", "script", "whole"]

    # The results of b=5 must not come to stand for b=1.
    assert "last run: --set b=5" in teamster("accept", "b").stderr
    teamster("clean", "--yes")
    assert outdated() == ["b", "lazy", "whole"]
    assert (tm.read("b"), tm.read("only_then")) == (10, 10)
    assert "a task called tm.params" in teamster("run", "late", "--set", "b=6", check=False).stderr
