import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import teamster as tm

from support import wait_until
from support.tasks import hold, lines, mark, use_memory

local = pytest.mark.xdist_group("deaths")


def died(future):
    error = future.exception()
    assert isinstance(error, tm.TaskDied), error or future.result()
    return error


@local
def test_a_segfault_costs_its_own_task_alone_and_is_explained(cluster):
    def call(number):
        mark(f"ran-{number % 200 == 100}")
        if number == 100:
            print("about to touch address 0")
            ctypes.string_at(0)

    futures = [cluster.submit(call, number) for number in range(200)]
    error = died(futures.pop(100))
    assert [future.result() for future in futures] == [None] * 199
    assert (error.cause, len(lines("ran-True")), len(lines("ran-False"))) == ("crash", 1, 199)
    for part in ("call crashed", "SIGSEGV", "pool local", "asked for: 1 core", "address 0", "string_at", "`retries`"):
        assert part in str(error)


@local
def test_an_exit_is_a_crash_and_may_be_retried(cluster):
    assert "exited with status 3" in str(died(cluster.submit(os._exit, 3)))
    assert cluster.using(retries=1).submit(lambda: tm.context().attempt == 2 or os._exit(3)).result() is True


@local
def test_a_timeout_kills_and_time_spent_waiting_does_not_count(cluster):
    whole = cluster.using(cores=4, timeout="3s")
    hung, behind = whole.submit(time.sleep, 1000), whole.submit(int)
    assert died(hung).cause == "timeout" and "timeout 3s" in str(hung.exception())
    assert behind.result() == 0


@local
def test_a_slot_killed_from_outside_is_replaced_a_few_times(cluster):
    def suicide(times):
        mark(f"tries-{times}")
        if tm.context().attempt <= times:
            os.kill(os.getpid(), signal.SIGKILL)

    assert cluster.submit(suicide, 2).result() is None
    assert "unknown sender" in str(died(cluster.submit(suicide, 99))) and len(lines("tries-99")) == 4


@local
def test_memory_error_under_an_address_space_limit_is_a_memory_death(cluster):
    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (tm.context().memory, resource.RLIM_INFINITY))
        return len(bytearray(400 * 2**20)), tm.context().memory // 2**20

    error = died(cluster.using(memory="300MB", grow=False).submit(limited))
    assert error.cause == "memory" and "MemoryError" in str(error)
    assert cluster.using(memory="300MB", fresh=True).submit(limited).result() == (400 * 2**20, 600)


def test_where_nothing_else_would_the_worker_stops_the_task_furthest_over_its_request():
    def in_a_child():
        subprocess.run([sys.executable, "-c", "import time; x = bytes([1]) * 600 * 2**20; time.sleep(1000)"])

    def large_but_entitled():
        block = bytes([1]) * 150 * 2**20
        return hold("beside", "go", len(block))

    with tm.Cluster("local", site={"cores": 2, "memory": "600MB"}) as cluster:
        beside = cluster.using(memory="200MB").submit(large_but_entitled)
        wait_until(lambda: lines("beside"))
        error = died(cluster.using(memory="50MB", grow=False).submit(in_a_child))
        Path("go").touch()
    assert error.cause == "memory" and "furthest over its request" in str(error)
    assert beside.result() and len(lines("beside")) == 1


def test_a_lost_batch_is_halved_until_the_call_that_kills_its_worker_is_alone():
    def call(number):
        if number == 5:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)
        return number

    with tm.Cluster("local", site={"cores": 1}) as cluster:
        futures = [cluster.submit(call, number) for number in range(8)]
    error = died(futures.pop(5))
    assert error.cause == "unknown" and "signal 9" in str(error)
    assert [future.result() for future in futures] == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.slurm
def test_a_task_that_needs_more_than_it_asked_for_succeeds_by_growing(slurm, caplog):
    with tm.Cluster("slurm") as cluster:
        grown = cluster.using(memory="200MB").submit(lambda: (use_memory(700), tm.context().memory // 2**20))
        assert grown.result() == (700, 800)
    assert "ran out of memory" in caplog.text and "it runs again with 800MB" in caplog.text
    assert slurm.queue() == {}


@pytest.mark.slurm
def test_without_growing_it_dies_once_and_the_tasks_beside_it_finish_once(slurm):
    slurm.replace("sacct", 'echo "Slurm accounting storage is disabled" >&2; exit 1')
    with tm.Cluster("slurm", pools={"small": tm.Pool(cores=3, memory="600MB", max_jobs=1)}) as cluster:
        beside = [cluster.using(memory="100MB").submit(hold, "beside", "go", n) for n in range(2)]
        wait_until(lambda: len(lines("beside")) == 2)
        error = died(cluster.using(memory="200MB", grow=False).submit(use_memory, 700, "attempts"))
        job = cluster.jobs()[0].id
        Path("go").touch()
    assert error.cause == "memory" and len(lines("attempts")) == 1
    for part in ("use_memory", "pool small", f"job {job}", "asked for: 1 core, 200MB", "used:", 'memory="'):
        assert part in str(error)
    assert [future.result() for future in beside] == [0, 1] and len(lines("beside")) == 2


@pytest.mark.slurm
def test_a_cancelled_job_warns_its_task_and_costs_no_retry(slurm, caplog):
    def careful():
        here = tm.context()
        if here.attempt > 1:
            return lines("signals")
        signal.signal(signal.SIGTERM, lambda *_: mark("signals", "TERM") or sys.exit())
        mark("job", here.job_id)
        time.sleep(1000)

    slurm.replace("sacct", 'echo "Slurm accounting storage is disabled" >&2; exit 1')
    with tm.Cluster("slurm") as cluster:
        future = cluster.submit(careful)
        slurm.run("scancel", *wait_until(lambda: lines("job")))
        assert future.result()[0] == "TERM"
    assert "(cause: cancelled)" in caplog.text


@pytest.mark.slurm
@pytest.mark.parametrize(("state", "cause"), [("PREEMPTED", "preempted"), ("NODE_FAIL", "node")])
def test_the_batch_systems_verdict_names_the_cause(slurm, caplog, state, cause):
    # The shared testbed cannot preempt, or lose a node, for one test alone.
    slurm.replace("squeue", f'set -o pipefail; "$real" "$@" | sed s/CANCELLED/{state}/')
    with tm.Cluster("slurm") as cluster:
        future = cluster.submit(
            lambda: tm.context().attempt == 2 or hold("job", mark("id", tm.context().job_id) or "no")
        )
        slurm.run("scancel", *wait_until(lambda: lines("id")))
        assert future.result() is True
    assert f"(cause: {cause})" in caplog.text


@pytest.mark.slurm
@pytest.mark.slow
def test_at_the_walltime_a_task_resumes_from_its_checkpoint_moves_to_longer_jobs_or_fails(slurm):
    def training():
        checkpoint = tm.context().directory / "checkpoint"
        if checkpoint.exists():
            return checkpoint.read_text()
        signal.signal(signal.SIGTERM, lambda *_: checkpoint.write_text(tm.context().job_id) and sys.exit())
        time.sleep(1000)

    def long():
        return tm.context().pool if tm.context().attempt > 1 else time.sleep(1000)

    def training_in_its_own_folder(name):
        began, saved = time.monotonic(), Path(name, "seconds")
        if saved.exists():
            return float(saved.read_text())
        saved.parent.mkdir()
        signal.signal(signal.SIGTERM, lambda *_: saved.write_text(str(time.monotonic() - began)) and sys.exit())
        time.sleep(1000)

    pools = {"minute": tm.Pool(cores=1, memory="400MB", walltime="1m"), "hour": tm.Pool(memory="1GB", walltime="1h")}
    with tm.Cluster("slurm", pools=pools) as cluster:
        resumed = cluster.using(pool="minute").submit(training)
        endless = cluster.using(pool="minute").submit(time.sleep, 1000)
        moved = cluster.submit(long)
        early = cluster.using(pool="minute", checkpoint=lambda name: name, notice="30s")
        (seconds_until_signal,) = early.map(training_in_its_own_folder, ["own"])
    assert seconds_until_signal < 40
    assert not [log for log in Path(".teamster/runs").glob("*/logs/*") if "SystemExit" in log.read_text()]
    assert resumed.result() and moved.result() == "hour"
    assert died(endless).cause == "walltime" and "No pool has longer jobs" in str(endless.exception())
    assert slurm.queue() == {}


def test_memory_that_earlier_tasks_leaked_costs_a_new_process_and_is_not_laid_on_the_task(caplog):
    def leak(megabytes):
        vars(sys).setdefault("leaked", []).append(bytes([1]) * megabytes * 2**20)
        while sum(map(len, sys.leaked)) > 400 * 2**20:  # until the worker has seen it
            time.sleep(0.02)
        return os.getpid()

    with tm.Cluster("local", site={"cores": 1, "memory": "400MB"}) as cluster:
        strict = cluster.using(memory="250MB", grow=False)
        assert strict.submit(leak, 210).result() != strict.submit(leak, 210).result()
    assert "earlier tasks had left" in caplog.text
