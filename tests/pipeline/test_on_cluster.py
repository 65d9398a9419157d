"""Pipelines on real workers, on the `local` backend."""

import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import teamster as tm
from teamster.store.index import Store
from teamster.store.layout import Layout

from support import python, teamster, wait_until, write


def test_a_shared_cluster_builds_with_either_storage_and_stays_open():
    write(
        "script.py",
        """
        import os, resource, sys, time, warnings
        import teamster as tm

        def draw(_):
            fresh = "numpy" not in sys.modules
            import numpy
            return fresh, numpy.random.random() == numpy.random.RandomState(tm.context().seed).random()

        def grumble(blob):
            warnings.warn("a warning from the task")
            return len(blob)

        def fail_first(number):
            open(f"began-{number}", "w").close()
            raise ValueError

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        with tm.Cluster() as cluster:
            pipeline = tm.Pipeline()
            pipeline.add("draws", draw, tm.each([0, 0])).using(fresh=True)
            pipeline.add("carried", grumble, pipeline.add("sent", bytes, 3_000_000).using(storage="driver"))
            pipeline["carried"].using(storage="driver", pool="driver")
            pipeline.run(cluster=cluster)
            assert pipeline.read("draws") == [(True, True)] * 2
            assert pipeline.read("carried") == 3_000_000

            before = peak()
            pipeline.add("size", len, pipeline.add("large", lambda: b"x" * 150_000_000))
            pipeline.run(cluster=cluster)
            assert pipeline.read("size") == 150_000_000
            assert peak() - before < 30_000_000

            pipeline.add("many", fail_first, tm.each(range(500))).using(cores=len(os.sched_getaffinity(0)))
            try:
                pipeline.run(cluster=cluster)
            except tm.PipelineFailed as error:
                print(len(error.failures))
            assert cluster.submit(abs, -1).result() == 1
        """,
    )
    done = python("script.py")
    assert "`carried`: UserWarning: a warning from the task" in done.stderr
    assert int(done.stdout) == len(list(Path().glob("began-*"))) == 1


def test_a_target_with_ranks_reads_as_a_list_by_rank_and_is_recorded_only_if_all_succeed():
    write(
        "script.py",
        """
        import os, random
        import teamster as tm

        def simulate(size):
            here = tm.context()
            assert random.random() == random.Random(here.seed).random()
            if here.rank and os.path.exists("broken"):
                raise ValueError("one rank is broken")
            return here.rank, here.seed, bytes(size)

        pipeline = tm.Pipeline()
        gang = pipeline.add("gang", simulate, 1000).using(ranks=2)
        pipeline.add("ranks", lambda part: part[0], tm.each(gang))
        pipeline.add("seeds", lambda parts: len({seed for _, seed, _ in parts}), gang).using(storage="driver")
        pipeline.add("branches", simulate, tm.each([1, 500])).using(ranks=2, storage="driver")
        with tm.Cluster(site={"cores": 2}) as cluster:
            open("broken", "w").close()
            try:
                pipeline.run("gang", cluster=cluster)
            except tm.PipelineFailed as error:
                print(error)
            assert "gang" in pipeline.outdated()
            os.remove("broken")
            pipeline.run(cluster=cluster)
        assert pipeline.outdated() == []
        """,
    )
    assert "one rank is broken" in python("script.py").stdout
    teamster("clean", "--yes")
    assert [(rank, blob) for rank, _, blob in tm.read("gang")] == [(0, bytes(1000)), (1, bytes(1000))]
    assert (tm.read("ranks"), tm.read("seeds")) == ([0, 1], 2)
    assert [len(blob) for _, _, blob in tm.read("branches[1]")] == [500, 500]


SLOW = """
    import os, time
    import teamster as tm

    def step(number, stage):
        with open("calls", "a") as calls:
            calls.write(f"{stage} {number}\\n")
        time.sleep(0.01)
        return bytes(number * 20)

    def last(values):
        while not os.path.exists("go"):
            time.sleep(0.05)
        return [len(value) for value in values]

    pipeline = tm.Pipeline()
    first = pipeline.add("first", step, tm.each(range(60)), "first")
    second = pipeline.add("second", lambda blob: step(len(blob) // 20, "second"), tm.each(first))
    pipeline.add("last", last, second)
"""


def calls():
    return Path("calls").read_text().splitlines()


def test_after_the_driver_is_killed_at_random_moments_only_unfinished_work_is_repeated():
    write("pipeline.py", SLOW)
    write("calls", "")
    moments = sorted(random.Random(4).sample(range(1, 120), 3))
    orphans = []
    try:
        for moment in moments:
            with subprocess.Popen([sys.executable, "-m", "teamster", "run"], stderr=subprocess.DEVNULL) as driver:
                try:
                    wait_until(lambda: len(calls()) >= moment or driver.poll())  # noqa: B023
                    wait_until(lambda: list(Path().glob(f".teamster/store/lease.*.{driver.pid}.*")) or driver.poll())
                    if moment == moments[0]:
                        assert f"pid {driver.pid} on host" in teamster("run", check=False).stderr
                    orphans += psutil.Process(driver.pid).children(recursive=True)
                finally:
                    driver.kill()
            assert driver.returncode == -signal.SIGKILL
            for name in ("first", "second"):
                try:
                    assert tm.read(name) == [bytes(number * 20) for number in range(60)]
                except tm.TeamsterError as error:
                    assert "has not been built" in str(error)
        write("go", "")
        teamster("run")
    finally:
        for orphan in orphans:
            with suppress(psutil.NoSuchProcess):
                orphan.kill()
    assert tm.read("last") == [number * 20 for number in range(60)]
    assert len(set(calls())) == 120
    assert len(calls()) <= 120 + len(moments) * os.cpu_count()


def test_ctrl_c_keeps_what_was_built_and_frees_the_store():
    write("pipeline.py", SLOW)
    write("calls", "")
    command = [sys.executable, "-m", "teamster", "run"]
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as driver:
        try:
            wait_until(lambda: Store(Layout.under(Path(".teamster"))).intent("last"))
            driver.send_signal(signal.SIGINT)
            assert "Traceback" not in driver.communicate()[1]
        finally:
            driver.kill()
    assert driver.returncode == 130
    assert not list(Path().glob(".teamster/store/lease.*"))
    assert len(tm.read("second")) == 60
    assert "last 1 it has not been built" in " ".join(teamster("run", "--dry-run").stdout.split())


def test_a_cluster_must_be_a_cluster():
    with pytest.raises(tm.ConfigError, match=r"a str is not a tm\.Cluster"):
        tm.Pipeline().run(cluster="slurm")
