"""What the dry run expects a run to take, and what a run tells its cluster of the work that is left."""

import json
import os
from pathlib import Path

import pytest

import teamster as tm
from teamster.history.queue_waits import QueueWaits
from teamster.journal.events import JobsAhead, Waiting
from teamster.pipeline.definition import graph_of
from teamster.pipeline.dry_run import forecast_text
from teamster.pipeline.explain import explain_plan, preview_run
from teamster.pipeline.forecast import forecast

from support import python, shim, teamster, write
from support.journals import Script, command
from support.pipelines import Bench

CONFIG = """
    backend = "slurm"
    [pools.cpu]
    cores = 2
    max_jobs = 4
    [pools.gpu]
    cores = 4
    gpus = 1
"""
HOUR = 3600


@pytest.fixture(autouse=True)
def _no_batch_system(monkeypatch):
    write("teamster.toml", CONFIG)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))


def same(value, *others):
    return value


def edited(value, *others):
    return value or value


def spread(count):
    return list(range(count))


class Timed(Bench):
    """Each call goes into the history with the time that `seconds` gives for its name."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def submit(self, code, args, resources, info, on_done, subject=None):
        if subject:
            subject.history.record(subject.input_size, subject.branch, self.seconds(info.label))
        return super().submit(code, args, resources, info, on_done, subject)


def expect(pipeline, *names, first=None):
    planner = preview_run(graph_of(pipeline), names, first=first)
    return forecast(planner, explain_plan(planner))


def lines(pipeline):
    return [" ".join(line.split()) for line in forecast_text(expect(pipeline)).splitlines()]


def define(function=same, count=16, seed=0):
    pipeline = tm.Pipeline()
    parts = pipeline.add("parts", function, tm.each(range(count)), seed)
    pipeline.add("model", same, parts).using(gpus=1)
    return pipeline


def test_without_history_tasks_are_counted_and_nothing_is_made_up():
    said = lines(define())
    assert said[:3] == ["pool tasks jobs core-hours GPU-hours", "cpu 16 4 0.00667 -", "gpu 1 1 0.00333 <0.001"]
    assert "Time to finish: not known." in said
    assert "No history, so their time and hours are left out: `parts`, `model`" in said
    assert said[-1].startswith("The batch system did not answer")


def test_history_gives_the_hours_and_the_time_and_says_what_may_not_run():
    Timed(lambda name: HOUR).run(define())
    assert not expect(define()).targets
    waits = QueueWaits(graph_of(define()).config())
    waits.record("cpu", 600)
    waits.save()
    said = lines(define(seed=1))
    assert said[1:3] == ["cpu 16 4 16 -", "gpu 1 1 4 1"]
    assert said[4:-1] == [
        "Time to finish: about 3h10m.",
        "Includes 1 task that will not run if what is upstream comes out the same: `model`",
        "No history of the queue, so jobs are taken to start at once: `gpu`",
    ]
    assert "History from before an edit: `parts`" in lines(define(edited))


def test_the_time_that_jobs_take_to_start_their_workers_is_charged():
    Timed(lambda name: HOUR).run(define())
    waits = QueueWaits(graph_of(define()).config())
    waits.record("cpu", 1000, starting=899)
    waits.save()
    assert lines(define(seed=1))[1] == "cpu 16 4 18 -"


def test_only_outdated_and_asked_for_branches_count():
    Timed(lambda name: HOUR).run(define())
    assert expect(define(count=18)).targets["parts"].tasks == 2
    assert expect(define(seed=1), "parts", first=3).targets["parts"].tasks == 3
    assert list(expect(define(seed=1), "parts[5]").targets) == ["parts"]


def test_a_duration_stands_in_for_history_and_a_target_without_either_makes_the_time_a_lower_bound():
    pipeline = define()
    pipeline["parts"].using(duration="1h")
    said = lines(pipeline)
    assert "Time to finish: at least 2h." in said
    assert "No history, so taken to need their whole `duration`: `parts`" in said


@pytest.mark.parametrize("count", [16, 1200])
def test_a_heavy_tail_counts_once(count):
    Timed(lambda name: 100 * HOUR if name == "parts[7]" else 60).run(define(count=count))
    found = expect(define(count=count, seed=1))
    assert found.seconds == pytest.approx(100 * HOUR, rel=0.02)
    assert found.pools[0].core_hours == pytest.approx(200 + count / 60, rel=0.1)


def test_larger_inputs_are_expected_to_take_longer():
    def define_with(sizes):
        pipeline = tm.Pipeline()
        pipeline.add("parts", len, tm.each({size: os.urandom(size) for size in sizes})).using(cores=2)
        return pipeline

    Timed(lambda name: int(name[6:-1])).run(define_with([1000, 2000, 3000, 4000]))
    assert expect(define_with([36000])).seconds == pytest.approx(36000, rel=0.05)


def test_branches_that_are_not_known_yet_are_guessed_from_the_last_run():
    def define_with(count):
        pipeline = tm.Pipeline()
        outer = pipeline.add("outer", spread, tm.each([count, count + 1]))
        listed = pipeline.add("listed", spread, count)
        pipeline.add("flat", same, tm.flatten(outer))
        pipeline.add("last", same, tm.each(pipeline.add("over", same, tm.each(listed)))).using(cores=lambda value: 2)
        return pipeline

    Timed(lambda name: 60).run(define_with(5))
    found = expect(define_with(8)).targets
    assert {name: (each.tasks, each.guessed) for name, each in found.items()} == {
        "outer": (2, []),
        "listed": (1, []),
        "flat": (11, ["branches"]),
        "over": (5, ["branches"]),
        "last": (5, ["branches", "resources"]),
    }


def test_resources_that_are_functions_route_each_branch():
    pipeline = tm.Pipeline()
    pipeline.add("parts", same, tm.each(range(6))).using(gpus=lambda value: int(value < 2))
    pipeline.add("huge", same, 1).using(cores=500)
    found = expect(pipeline)
    assert {pool.name: pool.tasks for pool in found.pools} == {"cpu": 4, "gpu": 2}
    assert found.unplaceable == ["huge"]


def test_the_work_that_is_left_is_told_before_the_first_task_and_withdrawn_at_the_end():
    pipeline = define()
    pipeline.add("picked", same, tm.each(pipeline["parts"].pick("real")), pipeline["model"])
    bench = Bench()
    bench.run(pipeline)
    first = [(each.name, each.number, each.ready, each.after, each.follows) for each in bench.expected[0]]
    assert first == [
        ("parts", 16, 16, (), ()),
        ("model", 1, 0, ("parts",), ()),
        ("picked", 16, 0, ("model",), ("parts",)),
    ]
    assert bench.expected[-1] is None
    bench.expected.clear()
    bench.run(pipeline)
    assert not bench.expected


def test_a_run_knows_how_many_branches_a_later_target_has_where_its_definition_tells():
    pipeline = tm.Pipeline()
    listed = pipeline.add("listed", spread, 3)
    fixed = pipeline.add("fixed", spread, tm.each([1, 2]))
    later = pipeline.add("later", same, tm.each([1, 2]), listed)
    over = pipeline.add("over", same, tm.each(listed))
    for name, axis in {"same": tm.each(later), "open": tm.each(over), "flat": tm.flatten(fixed)}.items():
        pipeline.add(name, same, axis, listed, name)
    bench = Bench()
    bench.run(pipeline)
    counted = {each.name: each.number for each in bench.expected[0] if each.is_counted}
    assert counted == {"listed": 1, "fixed": 2, "later": 2, "same": 2}


def test_the_command_submits_nothing_imports_no_dask_and_outlasts_a_batch_system_that_is_down():
    for name in ("sbatch", "squeue", "sinfo", "scontrol", "sacctmgr", "scancel"):
        shim(
            "bin",
            name,
            f"echo {name} >> {Path('asked').absolute()}; echo 'Unable to contact slurm controller' >&2; exit 1",
        )
    write(
        "pipeline.py",
        """
        import teamster as tm
        pipeline = tm.Pipeline()
        pipeline.add("parts", abs, tm.each(range(16))).using(duration="1h")
        """,
    )
    done = python("-X", "importtime", "-m", "teamster", "run", "--dry-run")
    assert "Time to finish: about 2h." in done.stdout and "did not answer" in done.stdout
    assert " distributed" not in done.stderr and " dask" not in done.stderr
    assert "sbatch" not in Path("asked").read_text() and not Path(".teamster/runs").exists()
    (parts,) = json.loads(teamster("run", "--dry-run", "--json").stdout)
    (pool,) = parts["forecast"]["pools"]
    assert (pool["name"], pool["tasks"], pool["jobs"], round(pool["core_hours"])) == ("cpu", 16, 4, 16)


def test_why_names_the_jobs_that_are_there_for_a_later_target(capfd):
    script = Script()
    script.plan({"parts": [], "model": ["parts"]})
    script.progress("model", upstream=["parts"])
    script.write(Waiting, waits=[], ahead=[JobsAhead("model", "gpu", ordered=2), JobsAhead("model", "cpu", held=1)])
    assert command(capfd, "why", "model").out.splitlines()[:3] == [
        "`model` waits for `parts`",
        "  2 jobs of pool gpu are ordered ahead for it, to start when it is ready",
        "  1 idle job of pool cpu is held for it, since a new one would not start in time",
    ]
