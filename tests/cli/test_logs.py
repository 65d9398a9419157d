import json
import shutil
import threading
import time

import pytest

from teamster.journal.events import Notice, TargetFailed

from support.journals import Script, command

pytestmark = pytest.mark.quick


def build(outputs, total, **script):
    """A run that builds the branches in `outputs` in one batch."""
    run = Script(**script)
    run.plan({"align": [], "other": []})
    job, labels = run.running_job(), [f"align[{label}]" for label in outputs]
    run.output(other := run.begin("other", job, label="other"), "other", "not ours\n")
    run.finish(other)
    batch = run.begin("align", job, calls=len(labels), labels=labels)
    for label, text in zip(labels, outputs.values(), strict=True):
        if text:
            run.output(batch, label, text)
    run.finish(batch, done=len(labels))
    run.progress("align", total=total, built=len(labels), skipped=total - len(labels))
    run.end()


def test_each_branch_has_the_output_of_the_last_run_that_built_it(capfd):
    build({"a": "old a\n", "b": "old b", "c": "old c\n", "d": "old d\n"}, total=4)
    build({"a": "new a\n", "c": ""}, total=4)
    assert command(capfd, "logs", "align[b]").out == "old b"
    assert command(capfd, "logs", "align[a]").out == "new a\n"
    silent = command(capfd, "logs", "align[c]")
    assert silent.out == "" and "wrote nothing" in silent.err
    lines = [line.partition(" (run")[0] for line in command(capfd, "logs", "align").out.splitlines()]
    assert lines == ["==> align[b]", "old b", "==> align[d]", "old d", "==> align[a]", "new a"]
    records = json.loads(command(capfd, "logs", "align", "--json").out)
    assert [record["text"] for record in records] == ["old b", "old d\n", "new a\n"]
    assert command(capfd, "logs", "align[a]", "--run", records[0]["run"]).out == "old a\n"
    assert "did you mean 'align'" in command(capfd, "logs", "alig", status=2).err


def test_a_failure_is_shown_with_its_traceback_until_the_branch_runs_again(capfd):
    run = Script()
    run.plan({"align": []})
    batch = run.begin("align", run.running_job(), calls=2, labels=["align[a]", "align[b]"])
    run.output(batch, "align[a]", "begun\n")
    run.finish(batch, failed=1)
    trace = 'Traceback (most recent call last):\n  File "steps.py", line 3, in align\nKeyError: 7'
    run.write(TargetFailed, target="align", label="align[a]", error="KeyError: 7", traceback=trace)
    run.progress("align", total=2, built=1, failed=1)
    run.write(Notice, text="1 task failed:\n  align[a]: KeyError: 7", level="error")
    run.end("failed")

    shown = command(capfd, "logs", "align[a]")
    assert shown.out == "begun\n" and trace in shown.err
    assert trace not in command(capfd, "logs", "align[b]").err
    assert trace in command(capfd, "attach", status=1).err
    status = command(capfd, "status").out
    assert "`teamster logs 'align[a]'`" in status and "warning" not in status

    build({"a": "mended\n"}, total=2)
    assert trace not in command(capfd, "logs", "align").err


def test_logs_are_found_after_the_project_has_moved(capfd):
    build({"a": "hello\n"}, total=1, directory="before/.teamster")
    shutil.move("before", "after")
    assert command(capfd, "logs", "align[a]", "-f", "after").out == "hello\n"


def test_every_attempt_is_shown_and_one_that_was_cut_off_to_its_end(capfd):
    run = Script()
    job = run.running_job()
    run.output(first := run.begin("fit", job), "fit", "first\n")
    run.finish(first, done=0)
    run.output(run.begin("fit", job, attempt=2), "fit", "second\n", ended=False)
    run.end("interrupted")
    lines = [line.partition(" (run")[0] for line in command(capfd, "logs", "fit", "--follow").out.splitlines()]
    assert lines == ["==> fit", "first", "==> fit, attempt 2", "second"]


def test_a_gang_is_followed_until_its_last_rank_ends_and_each_is_named(capfd, monkeypatch):
    run = Script()
    run.plan({"sim": []})
    run.progress("sim", total=2)
    job, main = run.running_job(), threading.current_thread()
    first, second = (run.begin("sim", job, label="sim[a]", rank=rank) for rank in range(2))
    run.output(first, "sim[a]", "early\n")
    run.finish(first)

    def events():
        run.output(second, "sim[a]", "late\n")
        run.finish(second)
        yield

    steps = events()
    monkeypatch.setattr(time, "sleep", lambda _: threading.current_thread() is main and next(steps))
    lines = [line.partition(" (run")[0] for line in command(capfd, "logs", "sim[a]", "--follow").out.splitlines()]
    assert lines == ["==> sim[a], rank 0", "early", "==> sim[a], rank 1", "late"]
    assert [record["rank"] for record in json.loads(command(capfd, "logs", "sim", "--json").out)] == [0, 1]


def test_follow_stops_where_the_next_call_in_the_slot_begins(capfd, monkeypatch):
    run = Script()
    run.plan({"fit": [], "next": []})
    run.progress("fit")
    job, log, main = run.running_job(), run.folder.logs / "slot0.log", threading.current_thread()

    def events():
        batch = run.begin("fit", job, label="fit")
        run.output(batch, "fit", "one\n", ended=False)
        yield
        yield
        log.write_text("")
        run.output(batch, "fit", "one\ntwo\n")
        run.finish(batch)
        run.output(run.begin("next", job), "next", "not ours\n", ended=False)
        yield
        run.progress("fit", built=1)
        yield

    steps = events()
    monkeypatch.setattr(time, "sleep", lambda _: threading.current_thread() is main and next(steps))
    assert command(capfd, "logs", "fit", "--follow").out == "one\ntwo\n"
