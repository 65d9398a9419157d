"""A detached run whose drivers are jobs of the Slurm testbed."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import teamster as tm

from support import PATIENCE, python, teamster, wait_until, write

pytestmark = pytest.mark.slurm

SCRIPT = """
    import os, time
    import teamster as tm

    def step(name, *_):
        with open("attempts", "a") as file:
            print(name, file=file)
        print("in", name, flush=True)
        if name == "bad":
            raise ValueError("no good")
        while name == "long" and not os.path.exists("go"):
            time.sleep(0.1)
        return name

    pipeline = tm.Pipeline(errors="continue", memory="200MB")
    always = pipeline.add("always", step, "always").using(rerun="always")
    pipeline.add("bad", step, "bad")
    long = pipeline.add("long", step, "long", always)
    pipeline.add("last", step, "last", long)
    pipeline.run(detach=True)
"""


def launch(driver="", pool=""):
    settings = 'backend = "slurm"\nmax_jobs = 1\nnotify = "echo $TEAMSTER_EVENT $TEAMSTER_STATE >> notified"\n'
    write("teamster.toml", f'{settings}[driver]\nmemory = "500MB"\n{driver}\n[pools.cpu]\n{pool}\n')
    python(write("script.py", SCRIPT))
    return tm.Run()


def commit_all():
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org"]
    for arguments in (["init", "-q"], ["add", "*.py"], ["commit", "-qm", "Edit"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def events(kind):
    (journal,) = Path(".teamster/runs").glob("*/journal.jsonl")
    lines = journal.read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def driver_jobs():
    return [event["job"] for event in events("DriverChanged") if "job" in event]


def attempts():
    return sorted(Path("attempts").read_text().split()) if Path("attempts").exists() else []


@pytest.mark.slow
@pytest.mark.xdist_group("limited")
def test_one_run_goes_on_past_a_walltime_a_cancelled_driver_and_a_killed_one(slurm):
    # The site allows four jobs in this queue: three drivers and one worker.
    write("script.py", SCRIPT)
    commit = commit_all()
    launch('walltime = "1m"\nqueue = "limited"', 'queue = "limited"\ncores = 2')
    write("script.py", "raise SystemExit('edited')\n")
    commit_all()
    wait_until(lambda: "long" in attempts() and events("TargetFailed"))
    so_far = len(driver_jobs())
    wait_until(lambda: len(driver_jobs()) > so_far)
    for is_killed in (False, True):
        so_far = len(driver_jobs())
        if is_killed:
            os.kill(events("DriverChanged")[-1]["pid"], signal.SIGKILL)
        else:
            slurm.run("scancel", driver_jobs()[-1])
        wait_until(lambda: len(driver_jobs()) > so_far and len(slurm.queue()) == 4)  # noqa: B023
    write("go", "")

    done = teamster("attach", "--json", check=False, timeout=PATIENCE)
    assert done.returncode == 1 and "bad: ValueError: no good" in done.stderr
    assert any("the driver died" in notice["text"] for notice in events("Notice"))
    assert slurm.queue() == {}
    assert attempts() == ["always", "bad", "last", "long"]
    assert Path("notified").read_text() == "failure running\nend failed\n"
    (run,) = json.loads(teamster("history", "--json").stdout)
    assert (run["state"], run["done"], run["skipped"], run["failed"], run["jobs"]) == ("failed", 3, 0, 1, 1)
    assert "in long" in teamster("logs", "long").stdout
    assert commit in teamster("provenance", "last", "--json").stdout
    assert f"driven by job {driver_jobs()[-1]}" in teamster("status").stdout


def test_a_driver_that_keeps_dying_stops_the_chain_and_says_why(slurm):
    write(
        "fatal.py", "import os, sys\nif 'IN_DRIVER' in os.environ:\n    sys.stderr.write('ouch\\n')\n    os._exit(7)\n"
    )
    write("fatal.py", Path("fatal.py").read_text() + "def step():\n    return 1\n")
    write("pipeline.py", "import fatal, teamster as tm\npipeline = tm.Pipeline()\npipeline.add('x', fatal.step)\n")
    write("teamster.toml", 'backend = "slurm"\n[driver]\nmemory = "500MB"\nenv = {IN_DRIVER = "1"}\n')
    teamster("run", "--detach")
    done = teamster("attach", check=False, timeout=PATIENCE)
    assert done.returncode == 1
    assert "the driver died 3 times in a row" in done.stderr and "ouch" in done.stderr
    wait_until(lambda: not slurm.queue())


def test_cancel_ends_a_chain_that_has_not_started(slurm):
    run = launch('options = "--begin=now+1hour"')
    assert (run.state, list(slurm.queue().values())) == ("running", ["PENDING"] * 3)
    assert "waits for a driver job" in teamster("why").stdout
    assert "holds this project's store" in teamster("clean", "--yes", check=False).stderr
    assert "Cancelled 3 jobs" in teamster("cancel", run.id).stdout
    assert (run.state, slurm.queue()) == ("interrupted", {})
    assert Path("notified").read_text() == "end interrupted\n"


def test_doctor_finds_that_nodes_may_not_submit(slurm):
    slurm.replace(
        "sbatch",
        'if grep -q -- --dependency "$1"; then\n'
        'echo "sbatch: error: Batch job submission failed: Access/permission denied" >&2; exit 1; fi\n'
        'exec "$real" "$@"',
    )
    write("teamster.toml", 'backend = "slurm"\n[driver]\nmemory = "500MB"\n')
    done = teamster("doctor", "--json", check=False, timeout=PATIENCE)
    steps = json.loads(done.stdout)["pools"]["driver"]
    assert (done.returncode, [step["state"] for step in steps]) == (1, ["ok", "ok", "failed"])
    assert "permission denied" in steps[-1]["detail"] and "submit_via" in steps[-1]["advice"]
