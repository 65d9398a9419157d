"""Ctrl-C, forks and early endings leave nothing hanging."""

import asyncio
import operator
import os
import signal
import threading
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import pytest

import teamster as tm
from teamster.backends.local import Local
from teamster.fleet import leases, records
from teamster.fleet.ownership import OwnedRuns
from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.model.shape import Shape
from teamster.protocol import run_files
from teamster.tasks import shutdown
from teamster.tasks.cluster import client_of

from support import PATIENCE, wait_until
from support.tasks import hold, is_running, lines

pytestmark = pytest.mark.xdist_group("interruptions")


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize("step", ["opened", "post", "call_soon_threadsafe"])
def test_ctrl_c_inside_submit_leaves_nothing_to_wait_for(cluster, step):
    driver = client_of(cluster).driver
    owner = {"opened": driver, "post": driver.loop, "call_soon_threadsafe": driver.loop._loop}[step]
    usual = getattr(owner, step)

    def interrupted(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            return usual(*args, **kwargs)
        delattr(owner, step)
        if step == "opened":
            usual(*args)
        raise KeyboardInterrupt

    wait_until(lambda: not driver.loop._wake_up_is_due)
    setattr(owner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        cluster.submit(int)
    assert cluster.submit(abs, -1).result(PATIENCE) == 1
    wait_until(lambda: not driver._unsettled)


def test_a_first_ctrl_c_waits_for_the_start_and_a_second_does_not():
    before, reached = signal.signal(signal.SIGINT, interrupt), []
    for presses in (1, 2):
        with pytest.raises(KeyboardInterrupt), shutdown.interrupts_deferred():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            reached.append(presses)
    assert signal.signal(signal.SIGINT, before) is interrupt and reached == [1]


def test_ctrl_c_in_a_map_kills_its_calls(cluster, tmp_path):
    results = cluster.map(hold, ["started"] * 9, ["never"] * 9)
    pid = wait_until(lambda: lines("started"))[0]
    results.gi_frame.f_locals["self"]._changed.wait_for = interrupt
    with pytest.raises(KeyboardInterrupt):
        next(results)
    wait_until(lambda: not is_running(pid) and not client_of(cluster).driver._unsettled)


def test_an_exception_in_a_view_kills_the_calls_of_its_maps(cluster):
    with pytest.raises(KeyError), cluster.using(cores=4) as view:
        view.map(hold, ["started"], ["never"])
        (pid,) = wait_until(lambda: lines("started"))
        raise KeyError
    assert not is_running(pid)


def test_shutting_down_waits_for_the_calls_of_a_map_that_have_begun(cluster):
    view = cluster.using(cores=4)
    results = view.map(hold, ["started"] * 3, ["go"] * 3, "abc")
    wait_until(lambda: lines("started"))
    view.shutdown(wait=False, cancel_futures=True)
    cluster.jobs()  # the driver has heard of it
    assert client_of(cluster).driver._unsettled
    Path("go").touch()
    assert next(results) == "a"
    with pytest.raises(CancelledError):
        next(results)
    assert len(lines("started")) == 1


def test_a_callback_that_blocks_holds_up_no_dependent_task(cluster):
    first, seen = cluster.submit(hold, "started", "go", 1), []
    first.add_done_callback(lambda _: seen.append(cluster.submit(operator.neg, cluster.submit(abs, -2)).result()))
    Path("go").touch()
    assert wait_until(lambda: seen) == [-2]


def test_a_task_that_fits_no_pool_fails_before_its_dependencies_end(cluster):
    first = cluster.submit(hold, "started", "never")
    assert isinstance(cluster.using(gpus=9).submit(str, first).exception(PATIENCE), tm.NoPoolFits)
    assert first.abort()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_neither_use_nor_close_its_parents_cluster(cluster):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        try:
            with cluster:
                cluster.submit(int)
        except tm.TeamsterError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert cluster.submit(int).result() == 0


def test_a_child_that_a_task_forks_does_not_answer_for_it(cluster):
    def fork():
        if not (child := os.fork()):
            raise SystemExit(3)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert cluster.submit(fork).result(PATIENCE) == 3


def test_abort_ends_children_that_have_left_the_process_group(cluster):
    future = cluster.submit(tm.shell, "setsid sh -c 'echo $$ > pid; exec sleep 200'; true")
    (pid,) = wait_until(lambda: lines("pid"))
    assert future.abort()
    wait_until(lambda: not is_running(pid))


def test_an_aborted_tasks_children_may_tidy_up_before_they_are_killed(cluster):
    stubborn = "trap 'echo >> warned' TERM; echo $$ > pid; while true; do sleep 0.05 || true; done"
    future = cluster.submit(tm.shell, "exec 2>/dev/null; " + stubborn)
    (pid,) = wait_until(lambda: lines("pid"))
    assert future.abort()
    wait_until(lambda: not is_running(pid))
    assert Path("warned").exists()


def test_signals_to_end_wait_until_the_cluster_has_closed(monkeypatch):
    unused, closed = tm.Cluster(), []

    def hang_up(error, *_):
        for _ in range(2):
            shutdown._exit(signal.SIGHUP, None)
        closed.append(error)

    monkeypatch.setattr(client_of(unused).driver.record, "close", hang_up)
    with pytest.raises(SystemExit, match="129"), unused:
        pass
    assert closed == [None]


def test_a_run_that_ends_while_it_takes_over_leaves_the_jobs_to_the_next(tmp_path):
    folder = RunFolder.create(tmp_path)
    folder.jobs.mkdir()
    (folder.path / leases.FREE).touch()
    run_files.save(records.record_file(folder, "tag"), records.SubmissionRecord("tag", "local", Shape("local"), 1, ""))

    async def list_jobs():
        raise asyncio.CancelledError

    fleet = SimpleNamespace(backend=Local({}), list_jobs=list_jobs)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(OwnedRuns(Config(tmp_path, tmp_path), folder).adopt([fleet]))
    assert (folder.path / leases.FREE).exists()
