"""Random edits to code, settings, variables and data, between runs and during them, with real slots and kept jobs.

After each, every value must equal what a new interpreter computes without Teamster. `TEAMSTER_EDITS=200:7` makes 200
rounds of edits with the seed 7.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from support import python, teamster, wait_until, write

ROUNDS, SEED = map(int, os.environ.get("TEAMSTER_EDITS", "8:1").split(":"))

# Each <name> is a number that an edit may change.
FILES = {
    "settings.py": """
        import json, os
        CONFIG = json.load(open("config.json"))
        LEVEL = int(os.environ["LAB_LEVEL"])
        MIXED = {"cores": os.cpu_count(), **json.load(open(CONFIG["include"]))}
        SCANNED = {"pid": os.getpid(), **{k: v for k, v in os.environ.items() if k.startswith("SCAN_")}}
        CONSTANT = <constant>""",
    "late.py": """
        import os
        TEXT = open("late" + ".txt").read()
        VARIABLE = os.environ["LAB_LATE"]
        def value(): return [TEXT, VARIABLE, <late_code>]""",
    "steps.py": """
        import dataclasses, functools, glob, os, time
        import settings

        def text(path):
            with open(path) as file: return file.read()
        @functools.cache
        def reference(): return text("reference.txt")
        _model = None
        def model():
            global _model
            if _model is None: _model = text("model.txt")
            return _model
        @dataclasses.dataclass
        class Inner:
            k: int = <inner>
        @dataclasses.dataclass
        class Outer:
            inner: "Inner"

        def helper(): return <helper>
        def gate(_):
            open("started", "w").close()
            while os.path.exists("hold"): time.sleep(0.02)
        def sample(name, _): return [text(f"data/{name}.txt"), reference(), model(), helper()]
        def configured(_): return [settings.CONFIG["alpha"], settings.LEVEL, settings.CONSTANT]
        def mixed(_): return [settings.MIXED["beta"], settings.SCANNED["SCAN_A"]]
        def lazily(_):
            import late
            return late.value()
        def quoted(_): return eval_type(Outer)().k
        def eval_type(cls):
            import typing
            return typing.get_type_hints(cls)["inner"]
        def searched(_): return [text(path) for path in sorted(glob.glob("extra/*.txt"))]""",
    "pipeline.py": """
        import os
        import teamster as tm
        import steps

        OFFSET = <offset>
        def local(_): return [OFFSET, steps.reference()]
        SIMPLE = [steps.configured, steps.mixed, steps.lazily, steps.quoted, steps.searched, local]

        pipeline = tm.Pipeline()
        # Everything is built twice: at once, and after the edits that are made during the run.
        for when, after in {"early": None, "late": pipeline.add("gate", steps.gate, os.environ["ROUND"])}.items():
            samples = pipeline.add(f"{when}_samples", steps.sample, tm.each(["a", "b", "c"]), after)
            pipeline.add(f"{when}_joined", repr, samples)
            for function in SIMPLE:
                pipeline.add(f"{when}_{function.__name__}", function, after)""",
    "config.json": '{"alpha": <alpha>, "unused": <unused>, "include": "more.json"}',
    "more.json": '{"beta": <beta>}',
    "late.txt": "<late_text>",
    "reference.txt": "<reference>",
    "model.txt": "<model>",
    "extra/0.txt": "<extra>",
    **{f"data/{name}.txt": f"<{name}>" for name in "abc"},
}
VARIABLES = ["LAB_LEVEL", "LAB_LATE", "SCAN_A"]
FROM_SCRATCH = """
import json, pipeline, steps
values = {function.__name__: function(None) for function in pipeline.SIMPLE}
values["samples"] = [steps.sample(name, None) for name in "abc"]
values["joined"] = repr(values["samples"])
print(json.dumps({f"{when}_{name}": value for when in ("early", "late") for name, value in values.items()}))
"""


class Project:
    def __init__(self, seed):
        self.random = random.Random(seed)
        in_files = [part.partition(">")[0] for text in FILES.values() for part in text.split("<")[1:]]
        self.numbers = dict.fromkeys([*in_files, *VARIABLES, "extra_file"], 0)
        self.written = {}
        self.save()

    def edit(self):
        """There are few values, so that edits are often undone."""
        edited = self.random.sample(sorted(self.numbers), self.random.randint(1, 5))
        for name in edited:
            self.numbers[name] = (self.numbers[name] + self.random.randint(1, 2)) % 3
        self.save()
        return edited

    def save(self):
        for path, text in FILES.items():
            for name, number in self.numbers.items():
                text = text.replace(f"<{name}>", str(number))
            if self.written.get(path) != text:
                write(".draft", text).replace(write(path, "") if path not in self.written else path)
                self.written[path] = text
        write("extra/1.txt", "more") if self.numbers["extra_file"] else Path("extra/1.txt").unlink(missing_ok=True)

    def variables(self, round):
        return {name: str(self.numbers[name]) for name in VARIABLES} | {"ROUND": str(round)}


@pytest.mark.timeout(100 * ROUNDS)
def test_every_value_equals_a_build_from_scratch(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write("teamster.toml", 'backend = "local"\nkeep = "5m"\n[site]\ncores = 2')
    project, history = Project(SEED), []
    try:
        for round in range(ROUNDS):
            history.append(project.edit())
            if project.random.random() < 0.5:
                history.append(edit_during_a_run(project, round))
            variables = project.variables(round)
            teamster("run", "-q", env=variables)
            expected = json.loads(python("-c", FROM_SCRATCH, env=variables).stdout)
            assert {name: stored(name) for name in expected} == expected, history
        assert "Everything is up to date" in teamster("run", "-n", env=variables).stdout
        assert len({path.name for path in Path(".teamster/runs").glob("*/logs/*slot0.log")}) == 1, "one job did it all"
    finally:
        Path("hold").unlink(missing_ok=True)
        teamster("cancel", check=False)


def stored(name):
    import teamster as tm

    return tm.read(name, root=".")


def edit_during_a_run(project, round):
    Path("started").unlink(missing_ok=True)
    Path("hold").touch()
    command = [sys.executable, "-m", "teamster", "run", "-q"]
    with subprocess.Popen(command, env=os.environ | project.variables(round), stderr=subprocess.PIPE) as run:
        try:
            wait_until(lambda: Path("started").exists() or run.poll() is not None)
            before = dict(project.numbers)
            edited = project.edit()
        finally:
            Path("hold").unlink()
        errors = run.communicate()[1].decode()
    assert run.returncode == 0, errors
    if undone := project.random.random() < 0.5:
        project.numbers = before
        project.save()
    return {"during": edited, "undone": undone}
