"""The fold of a journal, as `status`, `history` and `why` show it."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from teamster.display.reasons import meanings_of
from teamster.display.waits import explain_waits
from teamster.journal import events
from teamster.journal.events import Size, Wait
from teamster.journal.summary import summarize

from support import python, write
from support.journals import Script, command


def under_way():
    script = Script()
    script.plan({"files": [], "clean": ["files"], "fit": ["clean"], "report": ["fit", "clean"]})
    script.progress("files", skipped=1)
    script.progress("clean", total=10, built=2, skipped=1, failed=1)
    script.progress("fit", total=None, upstream=["clean"])
    script.progress("report", upstream=["fit", "clean"])
    job = script.running_job(cores=4, gpus=2)
    script.call("clean", job, 30)
    script.call("clean", job, 10)
    for _ in range(2):
        script.begin("clean", job, size={"cores": 2, "gpus": 1})
    script.change(script.submit(count=3, cores=4), "pending", reason="Priority", expected_start=2e9)
    waiting = Wait("clean", 4, Size(2), {"cpu": "1 job running, with no room; 3 jobs pending in slurm (Priority)"})
    script.write(events.Waiting, waits=[waiting])
    script.write(events.TargetFailed, target="clean", label="clean[7]", error="ValueError: \x1b[2Jno date\nmore")
    return script


def dead_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


def status(capfd, *arguments):
    return json.loads(command(capfd, "status", "--json", *arguments).out)


def test_status_counts_targets_and_pools(capfd):
    under_way()
    seen = status(capfd)
    assert seen["state"] == "running"
    assert [target["state"] for target in seen["targets"]] == ["current", "running", "waiting", "waiting"]
    counts = {"total": 10, "done": 2, "skipped": 1, "running": 2, "waiting": 4, "failed": 1}
    assert counts.items() <= seen["targets"][1].items()
    pool = {"pending": 3, "running": 1, "ended": 0, "cores": 4, "busy_cores": 4, "gpus": 2, "busy_gpus": 2}
    assert seen["pools"] == [{"name": "cpu", **pool, "reasons": ["Priority"], "expected_start": 2e9}]
    text = command(capfd, "status").out
    assert "2 built, 1 up to date, 2 running, 4 waiting, 1 failed" in text
    assert "4 of 4 cores busy, 2 of 2 GPUs busy, 3 jobs pending (Priority)" in text
    assert "clean[7]: ValueError: \\x1b[2Jno date\n" in text and "\x1b" not in text


def test_time_left_follows_finished_calls_and_busy_slots():
    script = under_way()
    # Six calls of 20 s are left for two slots, and two of them are 5 s in.
    assert summarize(script.state(), script.now + 5).targets[1].seconds_left == pytest.approx(55)


def test_a_run_whose_driver_is_gone_has_died(capfd):
    script = Script(pid=dead_pid())
    script.plan({"a": []})
    script.progress("a")
    script.begin("a", script.running_job())
    seen = status(capfd)
    assert (seen["state"], seen["targets"][0]["state"], seen["pools"][0]["running"]) == ("died", "unfinished", 0)
    assert "its driver died" in command(capfd, "status", "--watch").out
    assert "died" in command(capfd, "history").out


def test_a_function_whose_calls_were_cut_short_is_not_shown_as_done(capfd):
    script = Script()
    script.call("f", job := script.running_job(), 1)
    script.begin("f", job)
    script.write(events.Waiting, waits=[Wait("f", 5, Size(), {"cpu": "no room"})])
    script.end("interrupted")
    assert status(capfd)["targets"][0]["state"] == "unfinished"
    assert "1 done, 6 not done" in command(capfd, "status").out


def test_a_later_process_with_the_drivers_pid_is_not_the_driver(capfd):
    script = Script()
    script.now = 1e9
    script.write(events.RunStarted, backend="local", host=os.uname().nodename, pid=os.getpid(), command=[])
    assert status(capfd)["state"] == "died"


def test_a_driver_on_another_machine_lives_while_it_renews_its_own_lease(capfd):
    script, long_ago = Script(host="login2", pid=7), (time.time() - 3600,) * 2
    os.utime(script.folder.journal, long_ago)
    (lease := script.folder.path / "lease.7.123.login2").touch()
    assert status(capfd)["state"] == "running"
    os.utime(lease, long_ago)
    assert status(capfd)["state"] == "died"
    lease.rename(script.folder.path / "lease.8.456.login3").touch()  # a later run has taken over its jobs
    assert status(capfd)["state"] == "died"


def test_a_live_run_is_shown_before_a_later_one_that_has_ended(capfd):
    live = Script(host="login2", pid=7)
    (live.folder.path / "lease.7.123.login2").touch()
    (later := Script()).end("interrupted")
    assert status(capfd)["run"] == live.folder.name
    assert status(capfd, "--run", later.folder.key)["state"] == "interrupted"
    assert [run["state"] for run in json.loads(command(capfd, "history", "--json").out)] == ["interrupted", "running"]
    assert "teamster history" in command(capfd, "status", "--run", "nope", status=2).err


def test_torn_lines_and_unknown_events_are_passed_over(capfd):
    script = under_way()
    with script.folder.journal.open("ab") as file:
        file.write(b'{"event":"FromTheFuture"}\n\xff\x00\n{"event":"BatchEnded","batch":999,"done":1}\n{"event":"RunE')
    assert status(capfd)["targets"][1]["running"] == 2


def test_runs_are_found_from_below_and_where_the_config_or_the_user_says(capfd, monkeypatch):
    write("project/teamster.toml", 'directory = "../scratch"')
    Script("scratch").end("failed")
    assert status(capfd)["state"] == "none"
    assert status(capfd, "-f", "project")["state"] == status(capfd, "--directory", "scratch")["state"] == "failed"
    assert "there is no" in command(capfd, "status", "-f", "nope.py", status=2).err
    monkeypatch.chdir(write("project/data/raw/x", "").parent)
    assert status(capfd)["state"] == "failed"


def test_before_any_run_each_command_says_so_and_writes_nothing(capfd):
    for arguments, code in [("status", 0), ("history", 0), ("why", 0), ("report", 1), ("logs a", 1), ("graph", 2)]:
        assert "no run has been recorded" in "".join(command(capfd, *arguments.split(), status=code))
    assert not list(Path().iterdir())


def test_watch_prints_each_change_and_ends_with_the_run(capfd, monkeypatch):
    script = under_way()
    steps = iter([lambda: None, lambda: script.progress("clean", total=10, built=5), script.end])
    main = threading.current_thread()
    monkeypatch.setattr(time, "sleep", lambda _: threading.current_thread() is main and next(steps)())
    seen = [json.loads(line) for line in command(capfd, "status", "--watch", "--json").out.splitlines()]
    assert [(run["state"], run["targets"][1]["done"]) for run in seen] == [
        ("running", 2),
        ("running", 5),
        ("finished", 5),
    ]


def test_why_follows_the_chain_to_the_batch_system(capfd):
    under_way()
    lines = command(capfd, "why", "report").out.splitlines()
    assert lines[:2] == ["`report` waits for `fit`, `clean`", "  `fit` waits for `clean`"]
    assert lines[2].startswith("    `clean`: 2 tasks running in pool cpu (job 100_0)")
    assert lines[3:5] == [
        "    `clean`: 4 tasks (2 cores) wait for a job",
        "      pool cpu: 1 job running, with no room; 3 jobs pending in slurm (Priority)",
    ]
    assert "other jobs are ahead" in lines[5] and len(lines) == 6
    assert [line.strip() for line in command(capfd, "why").out.splitlines()] == [line.strip() for line in lines]
    (run,) = json.loads(command(capfd, "why", "fit", "--json").out)["runs"]
    assert [target["name"] for target in run["targets"]] == ["fit", "clean"]
    assert run["pools"][0]["expected_start"] == 2e9 and list(run["meanings"]) == ["Priority"]
    assert "did you mean 'report'" in command(capfd, "why", "reprot", status=2).err


def test_why_tells_a_running_branch_from_a_failed_and_a_waiting_one(capfd):
    script = under_way()
    script.begin("clean", "t0.0", label="clean[5]")
    assert command(capfd, "why", "clean[5]").out.startswith("`clean[5]` is running in pool cpu (job 100_0)")
    assert "failed in this run: ValueError" in command(capfd, "why", "clean[7]").out
    assert "(Priority)" in command(capfd, "why", "clean[9]").out


def test_why_explains_a_live_run_while_its_file_is_broken():
    under_way()
    write("pipeline.py", "def half(")
    done = python("-m", "teamster", "why", "fit")
    assert "(Priority)" in done.stdout and "SyntaxError" in done.stderr


def test_without_a_file_why_tells_what_became_of_a_target(capfd):
    under_way().end("failed")
    assert "clean[7]: ValueError" in command(capfd, "why", "clean").out
    assert "No run is going on" in command(capfd, "why").out


@pytest.mark.parametrize(
    ("reason", "meaning"),
    [
        ("PartitionDown", "closed"),
        ("Resources", "no node has that much free"),
        ("ReqNodeNotAvail, Reserved for maintenance", "walltime"),
        ("QOSMaxJobsPerUserLimit", "each user"),
        ("AssocGrpCpuLimit", "it shares"),
        ("AssocGrpCPURunMinutesLimit", "it shares"),
        ("AssocGrpCPUMinutesLimit", "allowance"),
        ('queue instance "closed.q@localhost" dropped because it is disabled', "starts none"),
        ("Not Running: Insufficient amount of resource: ncpus (R: 8 A: 2 T: 8)", "no node has that much free"),
    ],
)
def test_a_pending_reason_is_kept_verbatim_and_put_in_plain_words(reason, meaning):
    text = explain_waits([Wait("fit", 1, Size(), {"gpu": f"1 job pending in slurm ({reason})"})])
    assert reason in text and meaning in text and len(meanings_of(reason)) == 1


def test_an_unknown_reason_is_not_guessed_at():
    text = explain_waits([Wait("fit", 1, Size(), {"gpu": "1 job pending in slurm (MoonPhase); out of Resources"})])
    assert "MoonPhase" in text and "That means" not in text


def test_names_complete_from_the_file_and_the_journal_without_running_anything():
    under_way()
    write("pipeline.py", "open('ran', 'w')\npipeline.add('figures', plot)\n")
    words = {"_TEAMSTER_COMPLETE": "complete_bash", "COMP_WORDS": "teamster logs fi", "COMP_CWORD": "2"}
    assert python("-m", "teamster", env=words).stdout.split() == ["figures", "files", "fit"]
    assert not Path("ran").exists()


@pytest.mark.parametrize("arguments", ["--help", "status"])
def test_quick_commands_import_nothing_heavy(arguments):
    under_way()
    command = [sys.executable, "-X", "importtime", "-m", "teamster", arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    heavy = {
        "rich",
        "jinja2",
        "pydantic",
        "distributed",
        "cloudpickle",
        "asyncio",
        "teamster.pipeline",
        "teamster.tasks",
    }
    assert "typer" in modules and not modules & heavy


def test_an_error_names_the_program_once_and_cannot_steer_the_terminal(capfd):
    assert command(capfd, "doctor", "--wait", "5", status=2).err.startswith("teamster doctor: --wait: ")
    assert "\\x1b[2J" in command(capfd, "status", "--directory", "\x1b[2J", status=2).err


def test_a_target_that_is_not_planned_yet_is_not_shown_as_running(capfd):
    Script().plan({"fit": []})
    assert status(capfd)["targets"][0]["state"] == "queued"
    assert "fit  being checked" in command(capfd, "status").out
