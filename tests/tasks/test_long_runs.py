"""Checkpoints in a task's own folder, notices, and programs that end before their calls."""

import asyncio
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

import teamster as tm
from teamster.protocol.messages import Death
from teamster.worker.notices import Notices

from support import python, teamster, write
from support.pipelines import Bench


def resume(name, rate=1):
    saved = Path("runs", name, "step")
    return saved.read_text() if saved.exists() else "0"


@pytest.mark.quick
def test_each_branch_has_its_checkpoint_and_what_it_read_there_is_no_dependency():
    saved = write("runs/$a/step", "7")
    pipeline = tm.Pipeline(root=".")
    pipeline.add("model", resume, tm.each(["$a", "b"])).using(checkpoint=lambda name: f"runs/{name}")
    bench = Bench()
    bench.run(pipeline)
    assert [call.info.checkpoint for call in bench.ran] == [str(Path("runs", name).absolute()) for name in ("$a", "b")]
    saved.unlink()
    assert bench.run(pipeline) == [] and pipeline.read("model") == ["7", "0"]


def train(rate):
    write("saved/step", str(rate))
    assert not Path("fail").exists()


@pytest.mark.quick
def test_a_checkpoint_from_another_build_gets_a_warning_until_it_is_emptied():
    def warns(rate):
        pipeline, bench = tm.Pipeline(root="."), Bench()
        pipeline.add("model", train, rate).using(checkpoint="saved")
        with pytest.raises(tm.PipelineFailed):
            bench.run(pipeline)
        return any("checkpoint saved is from an earlier build" in notice for notice in bench.notices)

    write("fail", "")
    assert [warns(1), warns(1), warns(2), warns(2)] == [False, False, True, True]
    Path("saved/step").unlink()
    assert [warns(2), warns(2)] == [False, False]


@pytest.mark.quick
def test_a_checkpoint_that_would_hide_all_dependencies_is_refused():
    pipeline = tm.Pipeline(root=".")
    pipeline.add("model", resume, "a").using(checkpoint=".")
    with pytest.raises(tm.PipelineFailed, match="holds the whole project"):
        Bench().run(pipeline)


class FakeExecution:
    kill_reason = None

    def __init__(self, notice):
        self.batch, self.signals = SimpleNamespace(notice=notice), []

    def kill(self, death, number):
        self.kill_reason = death
        self.signals.append((death.cause, number))


@pytest.mark.quick
def test_each_task_gets_one_signal_at_its_own_notice_or_when_the_job_is_ended():
    async def main():
        notices, now = Notices(), asyncio.get_running_loop().time()
        long, short, usual = FakeExecution(5000), FakeExecution(100), FakeExecution(None)
        notices.set_end_of_job(now + 9000)
        with notices.watching(long), notices.watching(short), notices.watching(usual):
            notices.set_end_of_job(now + 4000)  # the batch system has shortened the job
            while not long.signals:
                await asyncio.sleep(0)
            assert not short.signals and 3900 < notices.time_needed() <= 3990
            assert notices.refusal(5000).cause == "walltime" and notices.refusal(100) is None
            notices.give_now(Death("preempted", ""))
        return long.signals, short.signals, usual.signals

    assert asyncio.run(main()) == ([("walltime", signal.SIGTERM)], [("preempted", signal.SIGTERM)], [])


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("futures = [cluster.submit(time.sleep, 1000) for _ in range(3)]", 0),
        ("for _ in cluster.map(time.sleep, [1000] * 3), hang_up(): pass", 129),
    ],
)
def test_a_program_that_ends_before_its_calls_says_so_and_its_run_is_not_finished(ending, status):
    script = f"""
        import signal, time
        import teamster as tm

        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

        def hang_up():
            signal.raise_signal(signal.SIGHUP)

        cluster = tm.Cluster("local", site={{"cores": 1}})
        {ending}
    """
    done = python(write("script.py", script), check=False)
    assert done.returncode == status
    assert "3 calls unfinished, which were cancelled" in done.stderr and "detach" in done.stderr
    assert [run["state"] for run in json.loads(teamster("history", "--json").stdout)] == ["interrupted"]
