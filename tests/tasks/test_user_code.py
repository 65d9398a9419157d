"""A user's code never runs on the scheduler's thread, and an error on that thread is never silent."""

import errno
import gc
import logging
import sys
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path

import pytest

import teamster as tm
from teamster.tasks.cluster import client_of
from teamster.tasks.loop import SchedulerLoop

from support import PATIENCE, wait_until
from support.results import Noted, NotedError, Unpicklable, raise_error, threads_seen
from support.tasks import hold, lines

pytestmark = pytest.mark.xdist_group("user code")


@pytest.mark.parametrize("error", [SystemExit(2), KeyboardInterrupt(), GeneratorExit()])
def test_whatever_unpickling_a_result_raises_fails_that_task_alone(cluster, error):
    found = cluster.submit(Unpicklable, raise_error, error).exception(PATIENCE)
    assert isinstance(found, tm.TeamsterError) and type(found.__cause__) is type(error)
    assert cluster.submit(abs, -1).result(PATIENCE) == 1


def test_an_exit_while_unpickling_is_an_error_in_maps_and_gangs_too(cluster):
    results = cluster.map(Unpicklable, [abs, sys.exit], [-1, 3])
    assert next(results) == 1
    with pytest.raises(tm.TeamsterError, match="SystemExit"):
        next(results)
    with cluster.gang(2) as gang:
        with pytest.raises(tm.TeamsterError, match="SystemExit"):
            gang.run(Unpicklable, sys.exit, 3)
        assert gang.run(abs, -1) == [1, 1]


def test_a_result_that_blocks_while_it_is_unpickled_holds_up_no_other(cluster):
    stuck = cluster.submit(Unpicklable, hold, "unpickling", "go", "late")
    wait_until(lambda: lines("unpickling"))
    assert cluster.submit(list, "ab").result(PATIENCE) == ["a", "b"]
    Path("go").touch()
    assert stuck.result(PATIENCE) == "late"


def test_no_method_of_a_result_or_an_exception_runs_on_the_schedulers_thread(cluster, request):
    def fail():
        raise NotedError

    gc.collect()
    gc.disable()  # Python frees cycles in whichever thread is running
    request.addfinalizer(gc.enable)
    threads_seen.clear()
    cluster.submit(Noted)  # nobody holds its future
    assert cluster.submit(bool, cluster.submit(Noted)).result(PATIENCE)
    assert len(list(cluster.map(lambda _: Noted(), range(20)))) == 20
    foreign = Future()
    dependent = cluster.submit(bool, foreign)
    foreign.set_result(Noted())
    assert dependent.result(PATIENCE)
    assert isinstance(cluster.submit(bool, cluster.submit(fail)).exception(PATIENCE), NotedError)
    with cluster.gang(2) as gang:
        assert len(gang.run(Noted)) == 2
        waiting = gang[1].submit(hold, "started", "never")
        wait_until(lambda: lines("started"))
        assert isinstance(gang[0].submit(fail).exception(PATIENCE), NotedError)
        assert "raised a noted error" in str(waiting.exception(PATIENCE))
    cluster.jobs()
    assert {method for method, _ in threads_seen} == {"pickle", "unpickle", "del", "repr"}
    assert "teamster-driver" not in {thread for _, thread in threads_seen}


def test_a_result_whose_future_the_scheduler_drops_is_freed_elsewhere(cluster):
    held = [cluster.submit(Noted)]
    held[0].result(PATIENCE)
    gc.collect()
    threads_seen.clear()
    client_of(cluster).driver.ask(lambda _: held.clear())
    assert wait_until(lambda: threads_seen) == [("del", "teamster-results")]


def test_a_callback_that_exits_is_logged_and_the_next_one_runs(cluster, caplog):
    future, called = cluster.submit(hold, "started", "go"), threading.Event()
    future.add_done_callback(sys.exit)
    future.add_done_callback(lambda _: called.set())
    with caplog.at_level(logging.ERROR):
        Path("go").touch()
        assert called.wait(PATIENCE)
    assert "SystemExit" in caplog.text


def test_a_long_chain_of_tasks_fails_with_its_first(cluster):
    first = last = Future()
    for _ in range(3000):
        last = cluster.submit(abs, last)
    first.set_exception(KeyError("first"))
    assert last.exception(PATIENCE) is first.exception()


@pytest.mark.parametrize("error", [SystemExit(1), ZeroDivisionError("ours")])
def test_an_error_on_the_loop_fails_the_waiting_calls_with_its_traceback(error):
    with tm.Cluster("local") as cluster:
        waiting = cluster.submit(abs, Future())
        client_of(cluster).driver.post(lambda _: raise_error(error))
        found = waiting.exception(PATIENCE)
        assert isinstance(found, tm.TeamsterError) and found.__cause__ is error
        assert "in raise_error" in "".join(traceback.format_exception(found))
        with pytest.raises(tm.TeamsterError, match="driver failed"):
            cluster.submit(int)


@pytest.mark.quick
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_driver_that_fails_on_a_full_disk_names_the_remedy(number):
    loop = SchedulerLoop()
    loop.fail(OSError(number, "no room", "runs/contact.json"))
    assert "runs/contact.json" in str(loop.stopped.result()) and "teamster clean" in str(loop.stopped.result())
