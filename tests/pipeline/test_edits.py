"""Edits to one project, each followed by a run in a fresh process, which must build exactly what the edit affects.

A real cluster builds the project once, and each case edits a copy. So every case also moves the project, gives each
file a new time, and changes the hash seed.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from support import ROOT, python, teamster, write

PROJECT = {
    "pipeline.py": """
        from functools import partial

        import teamster as tm

        import analysis
        from lab import models, report
        from settings import OPTIONS

        OFFSET = 10
        GROUPS = {"control", "low", "high"}


        def shift(value, by=1):
            return value + by + OFFSET


        def scaler(factor):
            return lambda value: value * factor


        def apply(function, value):
            return function(value)


        pipeline = tm.Pipeline(memory="100MB")
        samples = pipeline.files("samples", "data/*.csv")
        tables = pipeline.add("tables", analysis.clean, tm.each(samples))
        total = pipeline.add("total", analysis.total, tables)
        model = pipeline.add("model", models.fit, total, alpha=0.5)
        pipeline.add("forecast", models.forecast, model)
        pipeline.add("report", report.write, total)
        pipeline.add("shifted", shift, 1)
        pipeline.add("scaled", scaler(2), 3)
        pipeline.add("rounded", partial(round, ndigits=1), 1.2345)
        pipeline.add("applied", apply, analysis.square, 3)
        first, second = (lambda: "first"), (lambda: "second")
        pipeline.add("first", first)
        pipeline.add("second", second)
        pipeline.add("groups", sorted, GROUPS)
        pipeline.add("columns", list, {"x": 1, "y": 2})
        pipeline.add("sweep", analysis.square, tm.each({"a": 1, "b": 2}))
        pipeline.add("steps", analysis.run_steps, 1)
        pipeline.add("reference", analysis.look_up)
        pipeline.add("option", lambda: OPTIONS["depth"])
        pipeline.add("level", analysis.level)
        pipeline.add("images", analysis.count, tm.File("images"))
        pipeline.add("pinned", analysis.cube, 2).using(version=1)
        """,
    "analysis.py": '''
        """Cleans samples."""

        import functools
        import logging
        import os
        import time
        from pathlib import Path

        import teamster as tm

        import helpers
        import settings

        log = logging.getLogger(__name__)
        STARTED = time.time()
        THRESHOLD = 100
        CORES = 1
        LEVEL = int(os.environ.get("LAB_LEVEL", "1"))
        REFERENCE = tm.File(Path(__file__).parent / "reference.txt")
        STEPS = {}


        def normalise(value, scale=1):
            return helpers.clip(value * scale, THRESHOLD)


        @tm.task(cores=CORES)
        def clean(file):
            """Read one sample."""
            log.debug("after %s s", time.time() - STARTED)
            return [normalise(int(word)) for word in file.read_text().split(",")]


        def weighted(function):
            @functools.wraps(function)
            def wrapper(tables):
                return function(tables) * settings.OPTIONS["weight"]

            return wrapper


        @weighted
        def total(tables):
            return sum(map(sum, tables))


        def step(function):
            STEPS[function.__name__] = function
            return function


        @step
        def increment(value):
            return value + 1


        def run_steps(value):
            return [function(value) for function in STEPS.values()]


        def square(value):
            return value**2


        def cube(value):
            return value**3


        def look_up():
            return REFERENCE.read_text()


        def level():
            return LEVEL


        def count(folder):
            return sorted(file.read_text() for file in folder.path.rglob("*.txt"))


        def unused():
            return "unused"
        ''',
    "helpers.py": """
        def clip(value, limit):
            return min(value, limit)


        def spare():
            return 0
        """,
    "settings.py": """
        import json
        from pathlib import Path

        OPTIONS = json.loads((Path(__file__).parent / "options.json").read_text())
        """,
    "lab/__init__.py": "",
    "lab/models.py": """
        from dataclasses import dataclass


        class Base:
            def bias(self):
                return 0


        @dataclass
        class Model(Base):
            slope: float
            horizon: int = 2

            def predict(self):
                return self.slope * self.horizon + self.bias()


        def fit(total, alpha):
            return Model(total * alpha)


        def forecast(model):
            return model.predict()
        """,
    "lab/report.py": """
        import teamster as tm


        def write(total):
            from .style import heading

            with open("report.txt", "w") as file:
                file.write(f"{heading()}: {total}")
            return tm.File("report.txt")
        """,
    "lab/style.py": """
        TITLE = "Total"


        def heading():
            return TITLE.upper()


        def footer():
            return "The end"
        """,
    "options.json": '{"weight": 1, "depth": 3, "colour": "red"}',
    "reference.txt": "hg38",
    "data/a.csv": "1,2",
    "data/c.csv": "3,200",
    "images/day1/one.txt": "one",
}

A, B, C = (f"tables[data/{name}.csv]" for name in "abc")
AFTER_TABLES = ["total", "model", "forecast", "report"]
SQUARES = ["applied", "sweep[a]", "sweep[b]"]
CLIP = "def clip(value, limit):\n    return min(value, limit)\n"
SPARE = "def spare():\n    return 0\n"
REORDERED = 'pipeline.add("first", first)\npipeline.add("second", second)\n'


def swap(file, old, new):
    def edit():
        text = Path(file).read_text()
        assert text.count(old) == 1
        Path(file).write_text(text.replace(old, new))

    return edit


def append(file, text):
    return lambda: write(file, Path(file).read_text() + text)


def setting(**variables):
    return lambda: variables


MATTER = {
    "a function's body": (swap("analysis.py", "sum(map(sum", "max(map(sum"), AFTER_TABLES),
    "a function two calls deep": (swap("helpers.py", "min(", "max("), [A, C, *AFTER_TABLES]),
    "a constant": (swap("analysis.py", "THRESHOLD = 100", "THRESHOLD = 150"), [A, C, *AFTER_TABLES]),
    "a constant, with equal results": (swap("analysis.py", "THRESHOLD = 100", "THRESHOLD = 50 * 2"), [A, C]),
    "a helper, with equal results": (swap("helpers.py", "min(value, limit)", "min(limit, value)"), [A, C]),
    "a helper's default": (swap("analysis.py", "scale=1", "scale=2"), [A, C, *AFTER_TABLES]),
    "a decorator": (swap("analysis.py", "function(tables) *", "function(tables) +"), AFTER_TABLES),
    "a method of a result": (swap("lab/models.py", "slope * self", "slope + self"), ["model", "forecast"]),
    "an inherited method": (swap("lab/models.py", "return 0", "return 1"), ["model", "forecast"]),
    "a field's default": (swap("lab/models.py", "int = 2", "int = 3"), ["model", "forecast"]),
    "a producer, with an equal instance": (swap("lab/models.py", "total * alpha", "alpha * total"), ["model"]),
    "the last function of a chain": (swap("lab/models.py", "return model.", "return -model."), ["forecast"]),
    "a function imported inside one": (swap("lab/style.py", "upper", "lower"), ["report"]),
    "a constant imported inside one": (swap("lab/style.py", "Total", "Grand"), ["report"]),
    "a registered function": (swap("analysis.py", "value + 1", "value + 2"), ["steps"]),
    "another registered function": (append("analysis.py", "@step\ndef zero(value): return 0\n"), ["steps"]),
    "a function given as an argument": (swap("analysis.py", "value**2", "value**4"), SQUARES),
    "another function as the argument": (swap("pipeline.py", "square, 3", "cube, 3"), ["applied"]),
    "a function of the pipeline file": (swap("pipeline.py", "value + by", "value - by"), ["shifted"]),
    "a constant of the pipeline file": (swap("pipeline.py", "OFFSET = 10", "OFFSET = 11"), ["shifted"]),
    "a default in the pipeline file": (swap("pipeline.py", "by=1", "by=2"), ["shifted"]),
    "a closure's variable": (swap("pipeline.py", "scaler(2)", "scaler(3)"), ["scaled"]),
    "a closure's body": (swap("pipeline.py", "value * factor", "value / factor"), ["scaled"]),
    "a partial's argument": (swap("pipeline.py", "ndigits=1", "ndigits=2"), ["rounded"]),
    "one of two lambdas on a line": (swap("pipeline.py", 'lambda: "second"', 'lambda: "other"'), ["second"]),
    "an argument": (swap("pipeline.py", "alpha=0.5", "alpha=0.6"), ["model", "forecast"]),
    "an argument's type": (swap("pipeline.py", "shift, 1)", "shift, 1.0)"), ["shifted"]),
    "a member of a set": (swap("pipeline.py", '"low"', '"mid"'), ["groups"]),
    "the order of a dict": (swap("pipeline.py", '"x": 1, "y": 2', '"y": 2, "x": 1'), ["columns"]),
    "an inserted element": (swap("pipeline.py", '{"a": 1,', '{"z": 9, "a": 1,'), ["sweep[z]"]),
    "a changed element": (swap("pipeline.py", '"b": 2', '"b": 3'), ["sweep[b]"]),
    "a new target": (append("pipeline.py", 'pipeline.add("new", lambda: OFFSET)\n'), ["new"]),
    "a version": (swap("pipeline.py", "version=1", "version=2"), ["pinned"]),
    "a format": (swap("pipeline.py", "GROUPS)", 'GROUPS).using(format="json")'), ["groups"]),
    "a sample, at the same size": (swap("data/a.csv", "1", "7"), [A, *AFTER_TABLES]),
    "a sample, with an equal result": (swap("data/c.csv", "200", "300"), [C]),
    "a new sample": (lambda: write("data/b.csv", "5"), [B, *AFTER_TABLES]),
    "a deleted sample": (lambda: os.remove("data/a.csv"), AFTER_TABLES),
    "a file held by a constant": (swap("reference.txt", "38", "19"), ["reference"]),
    "a file in a directory": (swap("images/day1/one.txt", "one", "two"), ["images"]),
    "an option read on import": (swap("options.json", '"weight": 1', '"weight": 2'), AFTER_TABLES),
    "an option that the pipeline file uses": (swap("options.json", "3", "4"), ["option"]),
    "a variable read on import": (setting(LAB_LEVEL="2"), ["level"]),
    "a deleted output": (lambda: os.remove("report.txt"), ["report"]),
    "an altered output": (swap("report.txt", "TOTAL", "total"), ["report"]),
}
HARMLESS = {
    "nothing but the move": lambda: None,
    "a comment": swap("helpers.py", "limit)\n\n", "limit)  # no lower bound\n\n"),
    "lines above everything": swap("analysis.py", "import functools\n", "\n\n# Imports\n\nimport functools\n"),
    "lines in the pipeline file": swap("pipeline.py", "OFFSET = 10\n", "\n\n# Tuned\nOFFSET = 10\n\n"),
    "a function's docstring": swap("analysis.py", "Read one sample.", "Read a sample.\n\n    And clip it."),
    "a class's docstring": swap("lab/models.py", "class Model(Base):\n", 'class Model(Base):\n    """A line."""\n'),
    "formatting": swap("helpers.py", "min(value, limit)", "(min(\n        value,\n        limit,\n    ))"),
    "quotes": swap("pipeline.py", 'lambda: "second"', "lambda: 'second'"),
    "line endings": lambda: Path("helpers.py").write_text(Path("helpers.py").read_text(), newline="\r\n"),
    "type hints": swap("helpers.py", "clip(value, limit)", "clip(value: int, limit: int) -> int"),
    "the order of definitions": lambda: write("helpers.py", SPARE + CLIP),
    "the order of targets": swap("pipeline.py", REORDERED, "".join(REORDERED.splitlines(keepends=True)[::-1])),
    "the order of a set": swap("pipeline.py", '"control", "low", "high"', '"high", "control", "low"'),
    "an unused function": swap("analysis.py", '"unused"', '"still unused"'),
    "an unused function of a used module": swap("helpers.py", "return 0", "return 1"),
    "an unused function, imported inside one": swap("lab/style.py", "The end", "Fin"),
    "a new function and constant": append("analysis.py", "EXTRA = 1\ndef extra(): return EXTRA\n"),
    "a new import": swap("analysis.py", "import os\n", "import os\nimport re\n"),
    "a main block": append("analysis.py", 'if __name__ == "__main__":\n    THRESHOLD = 0\n'),
    "a constant used only for resources": swap("analysis.py", "CORES = 1", "CORES = 2"),
    "resources on a function": swap("analysis.py", "cores=CORES", 'memory="2GB", retries=1'),
    "a first tm.task": swap("pipeline.py", "def shift", '@tm.task(duration="1h")\ndef shift'),
    "resources on a target": swap("pipeline.py", "alpha=0.5)", "alpha=0.5).using(cores=2)"),
    "the pipeline's resources": swap("pipeline.py", "100MB", "200MB"),
    "an argument by position": swap("pipeline.py", "alpha=0.5", "0.5"),
    "code under a version": swap("analysis.py", "value**3", "value * value * value"),
    "a removed target": swap("pipeline.py", 'pipeline.add("first", first)\n', ""),
    "a removed element": swap("pipeline.py", '"a": 1, ', ""),
    "an option that nothing uses": swap("options.json", "red", "blue"),
    "the layout of the options": swap("options.json", '"weight": 1, ', '\n  "weight": 1,\n  '),
    "a variable set to its default": setting(LAB_LEVEL="1"),
    "a file that no pattern matches": lambda: write("data/notes.txt", "Calibrated on Monday"),
}
EDITS = MATTER | {name: (edit, []) for name, edit in HARMLESS.items()}

# Runs the pipeline in this process, then again into an empty store. The two must end with the same values.
CHECK = """
import json, pathlib, shutil, sys
from support.pipelines import run
from teamster.pipeline.loading import load_pipeline

def values():
    return [repr(pipeline.read(name)) for name in pipeline], pathlib.Path("report.txt").read_text()

pipeline = load_pipeline(pathlib.Path("pipeline.py"))
built = run(pipeline)
assert pipeline.outdated() == []
kept = values()
shutil.rmtree(".teamster")
run(pipeline)
assert kept == values(), (kept, values())
print(json.dumps(built))
"""


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in PROJECT.items():
        write(folder / name, text)
    teamster("run", cwd=folder, env={"PYTHONHASHSEED": "1"})
    return folder


@pytest.fixture
def project(built_project):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(built_project, ".", ignore=ignore, copy_function=shutil.copy, dirs_exist_ok=True)


def built_by_a_run(**variables):
    return json.loads(python("-c", CHECK, env={"PYTHONPATH": str(ROOT / "tests"), **variables}).stdout)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_rebuilds_exactly_what_it_affects(project, name):
    edit, expected = EDITS[name]
    variables = outcome if isinstance(outcome := edit(), dict) else {}
    assert built_by_a_run(PYTHONHASHSEED=str(2 + list(EDITS).index(name)), **variables) == sorted(expected)


def test_a_real_cluster_builds_the_edited_code_and_why_names_it(project):
    reasons = {
        "a function two calls deep": ("tables", "`helpers.clip` changed"),
        "a constant imported inside one": ("report", "`lab.style.TITLE` changed"),
        "a method of a result": ("model", "`lab.models.Model.predict` changed"),
        "a constant of the pipeline file": ("shifted", "`OFFSET` changed"),
    }
    for name in reasons:
        MATTER[name][0]()
    script = "import sys; from pipeline import pipeline; print(*map(pipeline.why, sys.argv[1:]))"
    told = python("-c", script, *(target for target, _ in reasons.values())).stdout
    assert [reason for _, reason in reasons.values() if reason not in told] == []
    teamster("run")
    assert built_by_a_run() == []


@pytest.mark.parametrize("start", [["pipeline.py"], ["-m", "pipeline"], ["-c", "import pipeline"]])
def test_how_the_pipeline_is_started_changes_nothing(project, start):
    append("pipeline.py", "print(pipeline.outdated())\n")()
    assert python(*start).stdout == "[]\n"
