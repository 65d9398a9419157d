"""Run folders that release 0.1.0 wrote still open, and its journal and job scripts are still understood."""

import json
import shlex
from pathlib import Path

import msgspec
import pytest

from teamster.journal import events

from support import ROOT, python, teamster

ANSWERS = json.loads((ROOT / "tests/store/fixtures/wide-0.1.0/answers.json").read_text())

# Every event with every field, none at its default, as the release wrote them. Both may be added to.
SIZE = {"cores": 2, "memory": 1024, "gpus": 1, "seconds": 60.0}
EVENTS = {
    "RunStarted": {"backend": "slurm", "host": "login", "pid": 1, "command": ["run.py"]},
    "RunEnded": {"outcome": "finished"},
    "Notice": {"text": "text", "level": "warning"},
    "JobsSubmitted": {"tag": "tag", "pool": "cpu", "size": SIZE, "nodes": 1, "jobs": {"0": "7"}, "adopted": True},
    "JobsChanged": {"jobs": ["tag.0"], "state": "pending", "reason": "Priority", "expected_start": 2.0},
    "Waiting": {"waits": [{"group": "fit", "tasks": 1, "size": SIZE, "pools": {"cpu": "no room"}}]},
    "BatchStarted": {
        "batch": 1,
        "group": "fit",
        "calls": 2,
        "pool": "cpu",
        "job": "tag.0",
        "size": SIZE,
        "label": "fit[0]",
        "labels": ["fit[0]", "fit[1]"],
        "attempt": 2,
        "rank": 0,
    },
    "OutputWritten": {"batch": 1, "outputs": [["fit[0]", "slot0.log", 3, 8]]},
    "BatchEnded": {"batch": 1, "done": 1, "failed": 1, "seconds": 2.0, "cpu_seconds": 1.0, "peak_memory": 512},
    "TaskLost": {
        "group": "fit",
        "label": "fit[0]",
        "pool": "cpu",
        "job": "7",
        "cause": "memory",
        "message": "message",
        "remedy": "remedy",
    },
    "TargetsPlanned": {"targets": {"fit": ["tables"]}},
    "TargetProgress": {
        "target": "fit",
        "total": 4,
        "built": 1,
        "skipped": 1,
        "failed": 1,
        "blocked": 1,
        "upstream": ["tables"],
    },
    "TargetFailed": {"target": "fit", "label": "fit[0]", "error": "error", "traceback": "trace", "cause": "crash"},
}
CAUSES = ["memory", "walltime", "timeout", "crash", "preempted", "node", "cancelled", "unknown"]
CHOICES = {
    ("RunEnded", "outcome"): ["finished", "failed", "interrupted"],
    ("Notice", "level"): ["warning", "error"],
    ("JobsChanged", "state"): ["submitting", "pending", "starting", "running", "draining", "ending", "ended"],
    ("TaskLost", "cause"): CAUSES,
    ("TargetFailed", "cause"): CAUSES,
}


def cut_to(found, released):
    """`found` without the fields that were added since `released`, which JSON answers and journals both allow."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: cut_to(found[key], released[key]) for key in released if key in found}
    if isinstance(found, list) and isinstance(released, list):
        return [*map(cut_to, found, released), *found[len(released) :]]
    if isinstance(found, float) and found == pytest.approx(released):
        return released
    return found


def assert_survives_reading_and_writing(line):
    kinds = {kind.__struct_config__.tag: kind for kind in events.Event.__subclasses__()}
    event = msgspec.json.decode(json.dumps(line), type=kinds[line["event"]])
    assert cut_to(json.loads(msgspec.json.encode(event)), line) == line


@pytest.mark.parametrize("name", EVENTS)
def test_an_event_keeps_its_name_and_fields(name):
    assert_survives_reading_and_writing({"event": name, "time": 1.0, **EVENTS[name]})


@pytest.mark.parametrize(("name", "field"), CHOICES)
def test_a_field_keeps_its_choices(name, field):
    for choice in CHOICES[name, field]:
        assert_survives_reading_and_writing({"event": name, "time": 1.0, **EVENTS[name], field: choice})


def test_every_line_of_the_released_journals_is_understood(written):
    journals = written.glob("directory/runs/*/journal.jsonl")
    lines = [json.loads(line) for journal in journals for line in journal.read_text().splitlines()]
    assert {line["event"] for line in lines} == EVENTS.keys()
    for line in lines:
        assert_survives_reading_and_writing(line)


@pytest.mark.parametrize("command", ANSWERS)
def test_a_command_answers_as_the_release_did(command, project):
    output = teamster(*command.split(), "--json").stdout
    found = json.loads(output.replace(f"{project}/", "/tmp/project/"))
    assert cut_to(found, ANSWERS[command]) == ANSWERS[command]


def test_the_commands_for_people_show_the_released_runs(project):
    killed, failed, built, tasks = ANSWERS["history"]
    assert [run["state"] for run in (killed, failed, built, tasks)] == ["died", "failed", "finished", "finished"]
    assert "failing.py" in teamster("history").stdout
    assert "ZeroDivisionError" in teamster("status", "--run", failed["run"]).stdout
    assert teamster("logs", "tables[data/b.txt]").stdout == "parsing b.txt\n"
    teamster("report", "--run", failed["run"])
    page = Path("report.html").read_text()
    assert "ZeroDivisionError" in page
    assert "ran out of memory" in page


def test_a_job_that_the_release_queued_starts_and_leaves_its_ended_run(project):
    folder = project / ".teamster/runs" / ANSWERS["history"][-1]["run"]
    (script,), (spec,), (record,) = (folder.glob(f"jobs/*.{kind}") for kind in ("sh", "spec.json", "exit.json"))
    record.unlink()
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"versions": {}}))  # it refuses any but its driver's
    _exec, _python, *arguments = shlex.split(script.read_text().splitlines()[-1])
    assert arguments[:3] == ["-P", "-m", "teamster.worker"]
    python(*(word.replace("/tmp/project", str(project)) for word in arguments))
    assert json.loads(record.read_text()) == {"reason": "its run is over", "cause": None, "failed": False}
