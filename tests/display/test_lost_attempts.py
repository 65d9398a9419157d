import pytest

from teamster.journal import events

from support.journals import Script, command


@pytest.mark.quick
def test_why_tells_of_the_attempts_that_a_running_task_has_lost(capfd):
    script = Script()
    script.plan({"train": []})
    script.progress("train", total=2)
    job = script.running_job(cores=2)
    lost = {"group": "train", "label": "train[0]", "pool": "cpu", "job": "99", "cause": "cancelled"}
    script.write(events.TaskLost, **lost, message="its job was cancelled\nlog", remedy="it runs again")
    for label in ("train[0]", "train[1]"):
        script.begin("train", job, label=label)
    told = [name for name in ("train", "train[0]", "train[1]") if "cancelled" in command(capfd, "why", name).out]
    assert told == ["train", "train[0]"]
    assert "  earlier, its job was cancelled; it runs again" in command(capfd, "why").out.splitlines()
