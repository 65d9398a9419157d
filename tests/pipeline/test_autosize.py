"""History and `autosize`, as a user meets them."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest

import teamster as tm
from teamster.history.targets import History
from teamster.model.units import GIB, MIB
from teamster.pipeline.definition import graph_of
from teamster.pipeline.explain import explain_plan, preview_run
from teamster.pipeline.forecast import forecast

from support import teamster, write
from support.pipelines import Bench
from support.tasks import lines, mark

LOCAL = 'backend = "local"\n[site]\ncores = 1\nmemory = "8GB"\n'


@pytest.fixture
def cluster():
    write("teamster.toml", LOCAL + "[defaults]\nautosize = true\nmemory = '2GB'\n")
    with tm.Cluster() as opened:
        yield opened


def reserved(*_):
    return tm.context().memory


def needs(memory):
    """As a tool that is told its memory, and exits if that is too little."""
    mark("attempts", tm.context().memory)
    tm.shell("test {has} -ge {needs}", has=tm.context().memory, needs=memory)
    return tm.context().memory


def crashes_below(memory):
    if tm.context().memory < memory:
        os.abort()
    return tm.context().memory


def test_waiting_calls_get_what_the_first_showed_and_the_next_cluster_starts_there(cluster):
    first, *later = cluster.map(reserved, range(20))
    assert first == 2 * GIB
    assert max(later) < 500 * MIB
    assert cluster.using(autosize=False).submit(reserved).result() == 2 * GIB
    cluster.close()
    with tm.Cluster() as second:
        assert second.submit(reserved).result() < 500 * MIB


def test_a_guess_that_fails_in_any_way_costs_no_retry_and_a_real_error_still_comes(cluster):
    view = cluster.using(grow=False)
    assert [view.submit(needs, amount).result() for amount in (0, GIB)] == [2 * GIB] * 2
    assert [int(line) < GIB for line in lines("attempts")] == [False, True, False]
    assert [view.submit(crashes_below, amount).result() for amount in (0, GIB)] == [2 * GIB] * 2

    Path("attempts").unlink()
    other = cluster.using(memory="3GB", retries=1)
    other.submit(needs, 0).result()
    with pytest.raises(tm.TeamsterError, match="exit status 1"):
        other.submit(needs, 4 * GIB).result()
    assert [int(line) == 3 * GIB for line in lines("attempts")] == [True, False, True, True]


def test_a_need_that_the_peak_does_not_show_is_not_missed_again_and_again(cluster):
    # One at a time, since all the calls of a batch start with the same guess.
    assert {cluster.submit(needs, GIB).result() for _ in range(30)} == {2 * GIB}
    assert 30 < len(lines("attempts")) <= 34


def test_a_short_peak_of_a_program_is_measured(cluster):
    def run_briefly(through_shell):
        import subprocess
        import sys

        command = [sys.executable, "-S", "-c", "b'x' * 200 * 2**20"]
        tm.shell("{command}", command=command) if through_shell else subprocess.run(command, check=True)
        return tm.context().memory

    assert all(200 * MIB < memory < GIB for memory in list(cluster.map(run_briefly, [False, True, False, True]))[1:])
    cluster.close()
    samples = History(Path(".teamster/task-history")).of(f"run_briefly 1 {2 * GIB}", b"").evidence().samples
    assert min(sample.peak_memory for sample in samples) > 200 * MIB


def test_a_large_result_that_stays_on_its_worker_counts_as_input(cluster):
    cluster.submit(reserved, cluster.submit(bytes, 8 * MIB)).result()
    cluster.close()
    (sample,) = History(Path(".teamster/task-history")).of(f"reserved 1 {2 * GIB}", b"").evidence().samples
    assert sample.input_size >= 8 * MIB


def train(is_long):
    """As a trainer that returns what it has when its job is about to end."""
    if not is_long or tm.context().attempt > 1:
        return "whole"
    told = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told.set())
    os.kill(int(tm.context().job_id), signal.SIGTERM)
    told.wait()
    return "half"


def test_what_a_call_returns_after_sigterm_is_not_taken_if_its_duration_was_guessed(cluster):
    for is_long in (False, True):
        pipeline = tm.Pipeline(root=".", duration="10h")
        pipeline.add("model", train, is_long)
        pipeline.run(cluster=cluster)
        assert tm.read("model") == "whole"


PIPELINE = """
    import teamster as tm

    def reserved(number):
        return tm.context().memory, {edit}

    pipeline = tm.Pipeline(memory="2GB", autosize={autosize})
    pipeline.add("{name}", reserved, tm.each(range(3)))
"""


def test_history_outlives_an_edit_and_a_new_name_and_is_no_part_of_what_is_outdated():
    write("teamster.toml", LOCAL)
    write("pipeline.py", PIPELINE.format(name="old", edit=1, autosize=False))
    teamster("run")
    assert tm.read("old") == [(2 * GIB, 1)] * 3

    write("pipeline.py", PIPELINE.format(name="new", edit=2, autosize=True))
    teamster("rename", "old", "new")
    teamster("run")
    chosen = tm.read("new")
    assert all(memory < 500 * MIB for memory, _ in chosen)
    assert "autosize chose memory 256MB (2GB was asked) for `new`, as a guess from" in teamster("why", "new").stdout
    (sizes,) = json.loads(teamster("report", "--json", "-o", "report.html").stdout)["autosize"]
    assert (sizes["memory"][0], sizes["asked"]["memory"], sizes["basis"]) == (chosen[0][0], 2 * GIB, "before an edit")
    assert "autosize chose" in Path("report.html").read_text()

    Path(".teamster/store/history").write_text("damaged")
    write("pipeline.py", PIPELINE.format(name="new", edit=2, autosize=False))
    teamster("run")
    assert tm.read("new") == chosen


def test_the_forecast_goes_by_the_sizes_that_tasks_will_get(monkeypatch):
    class Measured(Bench):
        def submit(self, code, args, resources, info, on_done, subject=None):
            subject.history.record(subject.input_size, subject.branch, 600, GIB)
            return super().submit(code, args, resources, info, on_done, subject)

    def define(number, autosize):
        pipeline = tm.Pipeline(root=".", memory="60GB", autosize=autosize)
        pipeline.add("second", abs, pipeline.add("first", abs, number))
        return pipeline

    def tasks_by_pool(autosize):
        planner = preview_run(graph_of(define(2, autosize)), ())
        return {pool.name: pool.tasks for pool in forecast(planner, explain_plan(planner)).pools}

    monkeypatch.setenv("PATH", "")
    write("teamster.toml", 'backend = "slurm"\n[pools.small]\nmax_memory = "16GB"\n[pools.big]\nmax_memory = "256GB"\n')
    Measured().run(define(1, autosize=False))
    assert (tasks_by_pool(autosize=False), tasks_by_pool(autosize=True)) == ({"big": 2}, {"small": 2})


ON_SLURM = """
    import os
    import subprocess
    import sys
    from pathlib import Path

    import teamster as tm

    def work(megabytes):
        program = f"data = b'x' * {megabytes} * 2**20; print('whole')"
        saved = tm.context().directory / "step"
        if not saved.exists():
            with saved.open("w") as file:
                subprocess.run([sys.executable, "-S", "-c", program], stdout=file)
        return saved.read_text().strip(), os.environ["SLURM_JOB_ID"]

    pipeline = tm.Pipeline(autosize=True)
    step = pipeline.add("work", work, tm.params(megabytes=1)["megabytes"])
    step.using(memory="3GB", duration="10h", grow=False)
"""


@pytest.mark.slurm
def test_a_second_run_asks_for_less_and_a_program_that_is_killed_for_that_spoils_no_result(slurm):
    def run(megabytes):
        teamster("run", "--backend", "slurm", "--set", f"megabytes={megabytes}")
        output, job = tm.read("work")
        fields = dict(word.partition("=")[::2] for word in slurm.run("scontrol", "show", "job", job).split())
        return output, fields["MinMemoryNode"], fields["TimeLimit"], len(slurm.calls("sbatch"))

    write("pipeline.py", ON_SLURM)
    assert run(1) == ("whole", "4G", "16:00:00", 1)
    assert run(2) == ("whole", "512M", "00:30:00", 2)
    output, _, _, submissions = run(800)
    assert output == "whole"
    assert submissions > 3
