"""A detached run whose driver is a process of this host."""

import json
import os
import signal
from pathlib import Path

import pytest

import teamster as tm

from support import PATIENCE, python, teamster, wait_until, write

PIPELINE = """
    import abc, dataclasses, enum, pathlib, time
    import teamster as tm
    import scaling

    class Kind(enum.Enum):
        SMALL = 1

    class Sized(abc.ABC):
        @abc.abstractmethod
        def size(self): ...

    @dataclasses.dataclass
    class Box(Sized):
        value: int
        kind: Kind = Kind.SMALL

        def size(self):
            return self.value

    def make(number: int, place: pathlib.Path = pathlib.Path("go")):
        print("making", number)
        while number and not place.exists():
            time.sleep(0.05)
        return Box(scaling.scaled(number))

    def total(boxes):
        import late
        return late.OFFSET + sum(box.size() for box in boxes)

    pipeline = tm.Pipeline(untracked="go")
    boxes = pipeline.add("boxes", make, tm.each(range(tm.params(count=1)["count"])))
    pipeline.add("total", total, boxes)
"""
SCALING = "FACTOR = int(open('factor.txt').read())\ndef scaled(x):\n    return x * FACTOR\n"


def write_project():
    write("pipeline.py", PIPELINE)
    write("scaling.py", SCALING)
    write("factor.txt", "10")
    write("late.py", "OFFSET = 1000\n")
    write("teamster.toml", "notify = 'echo $TEAMSTER_EVENT $TEAMSTER_STATE >> notified'\n")


def status():
    return json.loads(teamster("status", "--json").stdout)


def test_a_launch_says_that_it_leaves_the_batch_system_unused():
    write("bin/sbatch", "#!/bin/sh\n")
    Path("bin/sbatch").chmod(0o755)
    write("pipeline.py", "import teamster as tm\npipeline = tm.Pipeline()\npipeline.add('one', int)")
    launched = teamster("run", "--detach", env={"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"})
    assert tm.Run().wait(PATIENCE) == "finished"
    assert "using this machine, though Slurm is installed" in launched.stderr


def test_a_run_keeps_what_it_was_launched_with_and_stores_it_under_that():
    write_project()
    said = teamster("run", "--detach", "--set", "count=3", env={"API_TOKEN": "a-secret-value"}).stdout
    run = tm.Run()
    assert run.id.rpartition("-")[2] in said
    for name in ("pipeline.py", "scaling.py", "late.py"):
        write(name, "raise SystemExit('edited')\n")
    write("factor.txt", "7")

    with pytest.raises(TimeoutError):
        run.wait(0.1)
    with pytest.raises(tm.TeamsterError, match=r"detached run .* `teamster attach`"):
        tm.Pipeline().run()
    assert "is live" in teamster("cancel").stdout
    folder = Path(".teamster/runs", run.id)
    holders = [path for path in folder.rglob("*") if path.is_file() and b"a-secret-value" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in holders] == [("launch.pickle", 0o600)]

    write("go", "")
    assert "finished" in teamster("attach", timeout=PATIENCE).stdout
    assert (run.state, tm.read("total"), status()["warnings"]) == ("finished", 1030, [])
    assert Path("notified").read_text() == "end finished\n"
    wait_until(lambda: not holders[0].exists())

    write_project()
    assert "Everything is up to date" in teamster("run", "-n", "--set", "count=3").stdout


def test_a_parameter_of_a_module_that_only_the_task_imports_is_in_the_key():
    write("settings.py", "import teamster as tm\nRATE = tm.params(rate=1)['rate']\n")
    source = """
        import teamster as tm
        import settings

        def fit():
            import settings
            return settings.RATE

        pipeline = tm.Pipeline()
        pipeline.add("fit", fit)
    """
    write("pipeline.py", source)
    teamster("run", "--detach", "--set", "rate=7")
    assert (tm.Run().wait(PATIENCE), tm.read("fit")) == ("finished", 7)
    assert "Everything is up to date" not in teamster("run", "-n").stdout
    assert "Everything is up to date" in teamster("run", "-n", "--set", "rate=7").stdout


def test_a_notebook_launches_a_sweep_and_a_new_kernel_reads_and_cancels_it():
    cell = """
import time
import teamster as tm

def fit(rate):
    while rate > 1:
        time.sleep(0.05)
    return rate * FACTOR

FACTOR = 5
pipeline = tm.Pipeline()
pipeline.add("sweep", fit, tm.each({"slow": 1, "fast": 2}))
run = pipeline.run(detach=True)
"""
    kernel = """
import linecache, os, sys
linecache.cache["<cell-1>"] = (len(sys.argv[1]), None, sys.argv[1].splitlines(True), "<cell-1>")  # as IPython does
exec(compile(sys.argv[1], "<cell-1>", "exec"))
os.kill(os.getpid(), 9)
"""
    done = python("-c", kernel, cell, check=False, timeout=PATIENCE)
    assert done.returncode == -signal.SIGKILL, done.stdout + done.stderr

    def finished_branches():
        try:
            return tm.read("sweep", partial=True)
        except tm.TeamsterError:
            return None

    assert wait_until(finished_branches) == {"slow": 5}
    run = tm.Run()
    assert (run.state, status()["warnings"]) == ("running", [])
    run.cancel()
    assert run.state == "interrupted"
    assert not list(Path(".teamster/runs", run.id).glob("lease.*"))
    done = teamster("attach", check=False)
    assert (done.returncode, done.stderr) == (1, "teamster: this run was cancelled\n")


def test_a_killed_driver_is_told_and_blocks_nothing():
    write_project()
    teamster("run", "--detach", "--set", "count=2")
    os.kill(status()["pid"], signal.SIGKILL)
    assert tm.Run().wait(PATIENCE) == "died"
    teamster("cancel")
    assert [*Path(".teamster/runs").glob("*/lease.*"), *Path(".teamster/runs").glob("*/jobs/launch.pickle")] == []


def test_errors_come_back_at_once():
    write("settings.py", "SCALE = 1\ndef scaled(x):\n    return x * SCALE\n")
    script = """
        import threading
        import teamster as tm
        import settings

        def attempt(function, *arguments, **resources):
            pipeline = tm.Pipeline(**resources)
            pipeline.add("step", function, *arguments)
            try:
                pipeline.run(detach=True)
            except tm.TeamsterError as error:
                print(isinstance(error, tm.NoPoolFits), str(error).replace("\\n", " "))

        attempt(abs, 1, gpus=64)
        attempt(abs, 1, gpus=64, errors="continue")
        attempt(repr, threading.Lock())
        settings.SCALE = 2
        attempt(settings.scaled, 1)
    """
    *unfit, unpicklable, changed = python(write("script.py", script), "--password=hunter22").stdout.splitlines()
    assert "hunter22" not in teamster("history", "--json").stdout
    assert [line.startswith("True") and "GPU" in line for line in unfit] == [True, True]
    assert "`step` cannot be handed to a detached driver" in unpicklable
    assert "`settings.SCALE` is not what it was" in changed


@pytest.mark.quick
def test_settings_that_cannot_apply_are_refused():
    with pytest.raises(tm.ConfigError, match="cannot use `cluster`"):
        tm.Pipeline().run(detach=True, cluster=tm.Cluster())
    with pytest.raises(tm.TeamsterError, match="no run has been recorded"):
        tm.Run(root=".")
    write("teamster.toml", "[driver]\nmax_jobs = 2\n")
    with pytest.raises(tm.ConfigError, match=r"\[driver\]: max_jobs has no meaning"):
        tm.Pipeline().run(detach=True)
