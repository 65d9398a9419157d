"""The commands in a second terminal, beside real runs."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import PATIENCE, python, teamster, wait_until, write
from support.journals import command


@contextmanager
def in_background(*arguments):
    """Ctrl-C ends it, if nothing else has."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    as_in_a_terminal = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([sys.executable, *arguments], preexec_fn=as_in_a_terminal, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(PATIENCE)


def status(capfd):
    return json.loads(command(capfd, "status", "--json").out)


@pytest.mark.slurm
def test_why_names_the_target_the_pool_and_slurms_reason(slurm, capfd):
    write("teamster.toml", 'backend = "slurm"\n[pools.night]\nqueue = "closed"\n')
    pipeline = """
        import teamster as tm
        pipeline = tm.Pipeline(memory="200MB")
        pipeline.add("figure", str, pipeline.add("model", int))
    """
    write("pipeline.py", pipeline)
    with in_background("-m", "teamster", "run") as run:
        wait_until(lambda: "PartitionDown" in str(status(capfd)["waits"]))
        for arguments in (["why"], ["why", "figure"]):
            text = teamster(*arguments).stdout
            assert "`figure` waits for `model`" in text and "`model`: 1 task (1 core, 200MB) waits" in text
            assert "pool night: 1 job pending in slurm (PartitionDown)" in text and "the partition is closed" in text
        assert "`figure` is outdated" in text
        assert '"model<br>waits for a job"]:::queued' in command(capfd, "graph").out
        run.send_signal(signal.SIGINT)
        noise = run.communicate(timeout=PATIENCE)[1]
    assert run.returncode == 130 and "Traceback" not in noise and "distributed" not in noise
    assert status(capfd)["state"] == "interrupted" and slurm.queue() == {}


@pytest.mark.slurm
def test_a_target_that_asks_for_8gb_and_uses_100mb_is_flagged_with_a_request_that_works(slurm, capfd):
    write("teamster.toml", 'backend = "slurm"\n')
    pipeline = """
        import teamster as tm

        def hold():
            assert len(b"x" * 100 * 2**20)
            return tm.context().memory

        pipeline = tm.Pipeline()
        pipeline.add("greedy", hold).using(memory="8GB", rerun="always")
    """
    file = write("pipeline.py", pipeline)
    assert teamster("run", "--quiet").stderr == ""
    printed = command(capfd, "report").out
    assert "too much: ask for" in Path("report.html").read_text()
    (advice,) = json.loads(command(capfd, "report", "--json").out)["advice"]
    assert advice["request"]["memory"] in ("150MB", "200MB") and advice["verdicts"] == {"memory": "too much"}

    file.write_text(file.read_text() + printed.splitlines()[-1].strip())
    teamster("run")
    assert command(capfd, "read", "greedy").out.strip() == str(int(advice["request"]["memory"][:-2]) * 2**20)
    second = json.loads(command(capfd, "report", "--json").out)
    assert second["advice"] == second["retries"] == []


def test_logs_follow_a_branch_and_outlast_its_run_and_why_tells_what_changed(capfd):
    pipeline = """
        import os, sys, time
        import teamster as tm

        def greet(name):
            print("hello", name)
            while name == "Bo" and not os.path.exists("go"):
                time.sleep(0.05)
            tm.shell("echo bye {name} >&2", name=name)

        pipeline = tm.Pipeline()
        pipeline.add("greet", greet, tm.each({"a": "Al", "b": "Bo", "c": "Cy"}))
    """
    file = write("pipeline.py", pipeline)
    with in_background("-m", "teamster", "run") as run:
        wait_until(lambda: status(capfd)["targets"])
        with in_background("-m", "teamster", "logs", "greet[b]", "--follow") as follower:
            assert follower.stdout.readline() == "hello Bo\n"
            Path("go").touch()
            assert (follower.stdout.read(), follower.wait()) == ("bye Bo\n", 0)
        assert run.wait(PATIENCE) == 0
    teamster("run")
    assert command(capfd, "logs", "greet[c]").out == "hello Cy\nbye Cy\n"
    assert "no branch 'x'" in command(capfd, "logs", "greet[x]", status=2).err
    assert [(run["done"], run["skipped"]) for run in json.loads(command(capfd, "history", "--json").out)] == [
        (0, 3),
        (3, 0),
    ]
    assert teamster("why", "greet[a]").stdout.startswith("`greet[a]` is up to date")
    file.write_text(file.read_text().replace("hello", "hi"))
    (explanation,) = json.loads(teamster("why", "--json").stdout)["explanations"]
    assert explanation["state"] == "outdated" and "`greet` changed" in explanation["reasons"]
    assert "outdated: 3 of 3 branches" in teamster("graph", "--format", "dot").stdout


def test_a_plain_cluster_program_is_shown_too_and_so_is_its_death(capfd):
    program = """
        import os, signal
        import teamster as tm

        def square(x):
            print("squaring", x)
            return x * x

        cluster = tm.Cluster("local", site={"cores": 1})
        print(list(cluster.map(square, range(3), progress=True)), flush=True)
        # Killed after its job has gone, so that the test leaves nothing running.
        cluster._driver.record.close = lambda error: os.kill(os.getpid(), signal.SIGKILL)
        cluster.close()
    """
    done = python(write("program.py", program), check=False)
    assert done.stdout == "[0, 1, 4]\n" and "square: 3 calls in" in done.stderr
    seen = status(capfd)
    assert (seen["state"], seen["targets"][0]["name"], seen["targets"][0]["done"]) == ("died", "square", 3)
    assert command(capfd, "logs", "square").out == "squaring 0\nsquaring 1\nsquaring 2\n"
    command(capfd, "report")
    assert "its driver died" in Path("report.html").read_text()
    assert "square<br>3 done" in command(capfd, "graph").out
