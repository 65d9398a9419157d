"""The time that a run has left, from the scheduler's estimate to `teamster status`."""

import asyncio
import json

import pytest

from teamster.journal import events
from teamster.journal.log import Journal
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.work import Stage, Tasks

from support.journals import Script, command
from support.simulation import simulate


def test_the_journal_hears_of_the_end_before_a_task_has_ended_and_only_when_that_changes(monkeypatch):
    told = []

    async def story(world):
        def write(journal, event):
            if isinstance(event, events.TimeLeft):
                told.append((world.now, event))

        monkeypatch.setattr(Journal, "write", write)
        first = Stage("first", (Tasks(Resources(), 2, 3000),), ready=2)
        world.scheduler.expect("run", [first, Stage("last", (Tasks(Resources(), 1, 1000),), after=("first",))], False)
        world.submit(2, 3000, kind="first")
        await asyncio.sleep(2000)
        world.scheduler.expect("run", [first, Stage("last", (Tasks(Resources(), 1, None),), after=("first",))], False)
        await asyncio.sleep(200)

    simulate(story, {"cpu": Pool(cores=2)})
    assert 2 <= len(told) <= 4
    (when, known), (later, unknown) = told[-2:]
    assert when + known.seconds == pytest.approx(4000, rel=0.06)
    assert unknown.seconds is None and later + unknown.targets["first"] == pytest.approx(3000, rel=0.06)


def test_status_counts_it_down_while_the_run_lives(capfd):
    run = Script()
    run.wait(-600)
    run.plan({"fit": [], "plot": ["fit"]})
    run.progress("fit")
    run.begin("fit", run.running_job())
    run.write(events.TimeLeft, seconds=3 * 86400 + 2400, targets={"fit": 2 * 86400 + 2400})
    shown = command(capfd, "status").out
    assert "about 3d left" in shown.splitlines()[0] and "running, about 2d left" in shown
    assert json.loads(command(capfd, "status", "--json").out)["seconds_left"] == pytest.approx(
        3 * 86400 + 1800, abs=120
    )
    run.end("interrupted")
    assert "left" not in command(capfd, "status").out
