"""The commands, and pipelines as scripts, in processes of their own on the `local` backend."""

import json
import shutil
from pathlib import Path

import pytest

from support import python, teamster, write

ANALYSIS = """
    from dataclasses import dataclass

    @dataclass
    class Table:
        rows: int

    def normalise(text):
        return text.split()

    def clean(file):
        return Table(len(normalise(file.read_text())))
"""
PIPELINE = """
    import enum
    from dataclasses import dataclass
    import teamster as tm
    from analysis import clean

    class Size(enum.Enum):
        SMALL, LARGE = 1, 2

    @dataclass
    class Model:
        size: Size

        def describe(self):
            return self.size.name.lower()

    def fit(table):
        import random, sys
        assert not {"distributed", "numpy", "rich", "typer"} & sys.modules.keys()
        assert random.random() == random.Random(tm.context().seed).random()
        return Model(Size.LARGE if table.rows > 1 else Size.SMALL)

    def compare(models):
        return [model == Model(Size.LARGE) for model in models]

    pipeline = tm.Pipeline()
    tables = pipeline.add("tables", clean, tm.each(pipeline.files("samples", "data/*.csv")))
    models = pipeline.add("models", fit, tm.each(tables))
    pipeline.add("large", compare, models)
    pipeline.add("words", lambda model: model.describe(), tm.each(models))

    if __name__ == "__main__":
        pipeline.run()
        assert pipeline.read("models[1]") == tm.read("models")[1] == Model(Size.LARGE)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    for name, text in {
        "analysis.py": ANALYSIS,
        "pipeline.py": PIPELINE,
        "data/a.csv": "1",
        "data/b.csv": "1 2",
    }.items():
        write(folder / name, text)
    teamster("run", "-f", folder / "pipeline.py", cwd=folder.parent)
    return folder


@pytest.fixture
def project(built, tmp_path):
    shutil.copytree(built, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def outdated():
    targets = json.loads(teamster("run", "--dry-run", "--json").stdout)
    return {target["name"]: target["reasons"] for target in targets if target["state"] != "current"}


def test_a_run_with_nothing_to_do_imports_no_engine_or_scheduler_however_it_is_started(project):
    for command in (["-m", "teamster", "run"], ["pipeline.py"]):
        imports = python("-X", "importtime", *command).stderr
        assert "teamster.pipeline.plan.planner" in imports
        assert "distributed" not in imports
        assert "teamster.scheduler.workers" not in imports


def test_values_are_read_without_the_pipeline_and_from_a_folder_below(project):
    Path("pipeline.py").unlink()
    assert teamster("read", "models[data/a.csv]").stdout == "Model(size=<Size.SMALL: 1>)\n"
    assert json.loads(teamster("read", "tables", "--json", cwd="data").stdout) == [{"rows": 1}, {"rows": 2}]
    failed = teamster("read", "table", check=False)
    assert failed.returncode == 1
    assert "did you mean 'tables'" in failed.stderr


def test_a_dry_run_says_what_changed_and_accept_keeps_the_results(project):
    edit("analysis.py", "text.split()", "text.split(None)")
    shown = teamster("run", "--dry-run").stdout
    rows = [" ".join(line.split()) for line in shown.splitlines()]
    assert rows[0] == "target to build why" and "tables 2 of 2 `analysis.normalise` changed" in rows
    assert "large up to 1 it depends on `models`, which is not up to date" in rows
    assert teamster("accept", "tables").stdout == "`tables`: 2 results accepted.\n"
    assert outdated() == {}

    assert "teamster clean --yes" in teamster("clean", input="").stdout
    assert json.loads(teamster("clean", "--yes", "--json").stdout)["results"] == {"tables": 2}
    assert json.loads(teamster("invalidate", "words[data/b.csv]", "--json").stdout) == {"words[data/b.csv]": 1}
    assert outdated() == {"words": ["words[data/b.csv]: it was invalidated"]}


def test_stored_instances_of_the_scripts_classes_belong_to_its_classes_as_they_are_now(project):
    edit("pipeline.py", "model == Model(Size.LARGE)", "model == Model(Size.LARGE) and model.size is Size.LARGE")
    python("pipeline.py")
    assert teamster("read", "large").stdout == "[False, True]\n"
    edit("pipeline.py", ".lower()", ".title()")
    teamster("run", "--quiet")
    assert teamster("read", "words").stdout == "['Small', 'Large']\n"


def test_importing_the_pipeline_is_as_good_as_running_it(project):
    edit("pipeline.py", "model == Model(Size.LARGE)", "Model(Size.LARGE) == model")
    edit("pipeline.py", "table.rows > 1", "table.rows >= 2")
    write("data/a.csv", "2")
    script = "from pipeline import *; assert pipeline.read('models[1]') == Model(Size.LARGE); pipeline.run('models')"
    python("-c", script)
    assert list(outdated()) == ["large"]
    teamster("run")
    assert teamster("read", "large").stdout == "[False, True]\n"


def test_a_failed_command_is_printed_once_and_a_dry_run_names_missing_published_files():
    write(
        "pipeline.py",
        """
        import teamster as tm

        def check():
            tm.shell("echo problem-$((1 + 1)) >&2; exit 3")

        pipeline = tm.Pipeline(errors="continue")
        pipeline.files("sources", "pipeline.py").publish("results/")
        pipeline.add("check", check)
        """,
    )
    said = teamster("run", check=False).stderr
    assert "in check" in said
    assert (said.count("problem-2"), said.count("non-zero exit status 3")) == (1, 1)

    assert "Everything is up to date" in teamster("run", "-n", "sources").stdout
    shutil.rmtree("results")
    said = teamster("run", "-n", "sources").stdout
    assert said == "Nothing needs building. A run would publish 1 missing file: results/pipeline.py\n"


def test_an_edit_to_a_class_outdates_a_target_that_got_an_instance_from_tm_read():
    write("scales.py", "class Scale:\n    def factor(self):\n        return 1\n")
    write(
        "pipeline.py",
        """
        import scales
        import teamster as tm

        pipeline = tm.Pipeline()
        is_built = pipeline.add("is_built", bool, pipeline.add("scale", scales.Scale))
        pipeline.add("factor", lambda _: tm.read("scale").factor(), is_built)
        """,
    )
    teamster("run")
    assert "Everything is up to date" in teamster("run", "-n").stdout
    edit("scales.py", "return 1", "return 22")
    teamster("run")
    assert teamster("read", "factor").stdout == "22\n"


def test_a_failure_exits_with_1_and_debug_replays_it_under_pdb():
    write(
        "pipeline.py",
        """
        import teamster as tm

        def divide(number):
            seed = tm.context().seed
            raise ValueError(f"seed {seed}") if number == 2 else SystemExit(3)

        pipeline = tm.Pipeline()
        pipeline.add("parts", divide, tm.each(pipeline.add("numbers", dict, one=1, two=2)))
        """,
    )
    failed = teamster("run", "--errors", "continue", check=False)
    assert failed.returncode == 1
    assert "parts[one]: SystemExit: 3" in failed.stderr
    assert 'pipeline.py", line 5, in divide' in failed.stderr
    assert "building.py" not in failed.stderr
    replayed = teamster("debug", "parts[two]", input="p f'ValueError: seed {seed}', number\nq\n", check=False)
    error, number = eval(replayed.stdout.split("(Pdb) ")[1])
    assert f"parts[two]: {error}" in failed.stderr
    assert (number, replayed.returncode) == (2, 1)


@pytest.mark.parametrize(
    ("text", "arguments", "said"),
    [
        (None, [], "name its file with -f"),
        ("x = 1", [], "defines no pipeline"),
        ("import teamster as tm\na, b = tm.Pipeline(), tm.Pipeline()", [], "several pipelines (`a`, `b`)"),
        ("import teamster as tm\np = tm.Pipeline()\np.run()", [], 'under `if __name__ == "__main__":`'),
        ("\ufeffimport teamster as tm\r\np = tm.Pipeline(memory=1)\r\n", [], "line 2: Pipeline(): memory"),
        ("def f(:", [], "SyntaxError"),
        ("import teamster as tm\np = tm.Pipeline()", ["--keep", "30"], "has no unit"),
    ],
)
def test_a_wrong_file_or_flag_exits_with_2_and_names_the_cause(text, arguments, said):
    if text:
        Path("pipeline.py").write_bytes(text.encode())
    failed = teamster("run", *arguments, check=False)
    assert failed.returncode == 2
    assert said in failed.stderr
    assert not Path(".teamster").exists()


@pytest.mark.parametrize(
    ("argument", "advice"),
    [("-j4", "`max_jobs`"), ("--config", "--set"), ("all", "give no name"), ("results/a.csv", "instead of a file")],
)
def test_what_snakemake_takes_is_refused_with_what_to_use(built, argument, advice):
    refused = teamster("run", argument, cwd=built, check=False)
    assert refused.returncode == 2 and advice in refused.stderr
