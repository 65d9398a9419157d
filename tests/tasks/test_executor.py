import asyncio
import concurrent.futures as cf
import itertools
import operator
import os
import threading
import time
import traceback
from pathlib import Path

import pytest

import teamster as tm

from support import PATIENCE, wait_until
from support.tasks import hold, is_running, lines, mark

pytestmark = pytest.mark.xdist_group("executor")


@pytest.fixture
def blocked(cluster, tmp_path):
    """All cores are taken until the function that this gives is called."""
    future = cluster.using(cores=4).submit(hold, tmp_path / "blocking", tmp_path / "unblock")
    wait_until(lambda: lines(tmp_path / "blocking"))
    yield (tmp_path / "unblock").touch
    future.abort()


def test_futures_work_with_the_standard_library(cluster, tmp_path):
    slow = cluster.submit(hold, tmp_path / "started", tmp_path / "go", "slow")
    quick = cluster.submit(pow, 2, exp=5)
    assert isinstance(cluster, cf.Executor) and isinstance(quick, cf.Future)
    assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED).done == {quick}
    with pytest.raises(TimeoutError):
        slow.result(timeout=0.01)
    (tmp_path / "go").touch()
    assert [future.result() for future in cf.as_completed([slow, quick])] in ([32, "slow"], ["slow", 32])


def test_asyncio_can_use_it(cluster):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(cluster, operator.neg, n) for n in range(3)))

    assert asyncio.run(main()) == [0, -1, -2]


def test_a_callback_may_wait_for_another_task(cluster, blocked):
    seen = []
    cluster.submit(abs, -1).add_done_callback(lambda done: seen.append(cluster.submit(str, done.result()).result()))
    blocked()
    assert wait_until(lambda: seen) == ["1"]


@pytest.mark.parametrize(
    "value",
    [None, True, 2**80, -0.0, "\udc80", b"", (1, [2]), {"a": {1}}, 1j, b"x" * 9_000_000, "é" * 300_000],
    ids=type,
)
def test_values_cross_both_ways_unchanged(cluster, value):
    for result in (cluster.submit(lambda x: x, value).result(), *cluster.map(lambda x: x, [value, value])):
        assert type(result) is type(value) and repr(result) == repr(value)


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def fail_deep_down(error):
    raise error()


def test_an_exception_comes_back_as_itself_with_its_traceback(cluster):
    error = cluster.submit(fail_deep_down, lambda: Picky(code=7)).exception()
    assert (type(error), str(error), error.code) == (Picky, "code 7", 7)
    assert "in fail_deep_down\n    raise error()" in "".join(traceback.format_exception(error))
    assert type(cluster.submit(fail_deep_down, SystemExit).exception()) is SystemExit
    assert type(cluster.submit(fail_deep_down, MemoryError).exception()) is MemoryError


def test_what_cannot_be_pickled_spoils_only_its_own_call(cluster):
    with pytest.raises(TypeError, match="An argument of len cannot be pickled"):
        cluster.submit(len, threading.Lock())
    with pytest.raises(TypeError, match="its result"):
        cluster.submit(lambda: threading.Lock()).result()
    with pytest.raises(tm.TeamsterError, match="cannot be sent to the driver: ValueError: <unlocked"):
        cluster.submit(fail_deep_down, lambda: ValueError(threading.Lock())).result()


def test_a_call_has_the_arguments_and_closure_of_the_moment_it_was_submitted(cluster, blocked):
    items, scale = [1], 1

    def total(values):
        return scale * sum(values)

    first, mapped = cluster.submit(total, items), cluster.map(total, [items])
    items.append(2)
    scale = 10
    second = cluster.submit(total, items)
    blocked()
    assert (first.result(), list(mapped), second.result()) == (1, [1], 30)


def test_calls_of_one_batch_share_no_objects(cluster):
    def grow(items):
        items.append(0)
        return len(items)

    same = []
    assert list(cluster.map(grow, [same] * 500)) == [1] * 500
    assert {f.result() for f in [cluster.submit(lambda: grow(same)) for _ in range(50)]} == {1}


def test_map_keeps_order_zips_and_raises_in_place(cluster):
    assert list(cluster.map(operator.add, range(30_000), itertools.count())) == list(range(0, 60_000, 2))
    assert list(cluster.map(abs, [])) == []
    results = cluster.map(lambda n: 1 // (n - 700), range(1000))
    assert len(list(itertools.islice(results, 700))) == 700
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_reads_no_further_ahead_than_its_buffer(cluster):
    source = itertools.count()
    results = cluster.map(abs, source, buffersize=100)
    assert list(itertools.islice(results, 1000)) == list(range(1000))
    results.close()
    assert next(source) <= 1100


def test_a_map_that_times_out_drops_its_calls(cluster, blocked):
    with pytest.raises(TimeoutError):
        next(cluster.map(mark, ["ran"] * 10, timeout=0.05))
    blocked()
    cluster.using(cores=4).submit(int).result()
    assert lines("ran") == []


def test_a_waiting_task_can_be_cancelled_and_a_running_one_only_aborted(cluster, tmp_path):
    whole = cluster.using(cores=4)
    running = whole.submit(tm.shell, "sleep 1000 & echo $! >>started; wait")
    waiting = whole.submit(mark, "ran")
    (child,) = wait_until(lambda: lines("started"))
    assert running.running() and not running.cancel()
    assert waiting.cancel() and cf.wait([waiting], timeout=PATIENCE).done == {waiting}
    assert running.abort() and running.cancelled()
    wait_until(lambda: not is_running(child))
    last = whole.submit(int)
    assert last.result() == 0 and not last.abort() and lines("ran") == []


def step(number, folder):
    mark(folder / f"ran-{number}")
    if number == 1:
        hold(folder / "started", folder / "go")
    if number == 2:
        os.abort()
    return number


def test_each_call_of_a_batch_keeps_its_own_result_abort_and_crash(cluster, tmp_path, blocked):
    whole = cluster.using(cores=4)
    warm_up = [whole.submit(step, 0, tmp_path) for _ in range(3)]
    futures = [whole.submit(step, number, tmp_path) for number in (3, 1, 4, 2, 5)]
    blocked()
    wait_until(lambda: lines("started"))
    assert futures[0].result() == 3, "a finished call does not wait for the slow one behind it"
    assert wait_until(futures[2].cancel), "a call that is handed back can be cancelled again"
    assert futures[1].abort()
    assert futures[3].exception().cause == "crash" and futures[4].result() == 5
    assert [len(lines(f"ran-{number}")) for number in range(6)] == [len(warm_up), 1, 1, 1, 0, 1]


def test_slow_calls_among_quick_ones_are_not_run_one_after_another(cluster, tmp_path):
    from support.tasks import meet

    results = cluster.map(lambda n: meet(tmp_path / "together", 4, n) if 1000 <= n < 1004 else n, range(2000))
    assert list(results) == list(range(2000))


def test_a_future_among_the_arguments_is_a_dependency(cluster):
    foreign = cf.Future()
    first = cluster.submit(bytes, 100_000)
    total = cluster.submit(lambda parts, extra: len(parts["a"][0]) + extra, {"a": [first]}, extra=foreign)
    assert list(cluster.map(len, [first, "ab"])) == [100_000, 2] and not total.done()
    foreign.set_result(1)
    assert total.result() == 100_001


def test_failure_and_cancellation_pass_down_a_long_chain(cluster):
    for end, check in (
        (cf.Future.cancel, cf.Future.cancelled),
        (lambda f: f.set_exception(KeyError()), cf.Future.exception),
    ):
        last = root = cf.Future()
        for _ in range(1500):
            last = cluster.submit(abs, last)
        end(root)
        assert cf.wait([last], timeout=PATIENCE).done and check(last)


class Loud:
    def __init__(self, log):
        self.log, self.bulk = log, bytes(200_000)

    def __setstate__(self, state):
        vars(self).update(state)
        mark(self.log)


def test_a_put_value_is_unpickled_once_in_each_slot(cluster, tmp_path):
    value = cluster.put(Loud(tmp_path / "loads"))
    assert list(cluster.map(lambda loud, n: len(loud.bulk) + n, [value] * 200, range(200)))[-1] == 200_199
    assert len(lines("loads")) == len(set(lines("loads"))) <= 4


def flaky(log, failures):
    mark(log)
    if len(lines(log)) <= failures:
        raise OSError("not yet")
    return tm.context().attempt


def test_so_is_a_small_one(cluster, tmp_path):
    class Model:
        def __reduce__(self):
            return mark, (tmp_path / "loads",)

    model, whole = cluster.put(Model()), cluster.using(cores=4)
    for _ in range(3):
        whole.submit(str, model).result()
    assert len(lines(tmp_path / "loads")) == 1


def test_exceptions_are_retried_only_as_often_as_asked(cluster):
    assert list(cluster.using(retries=2).map(flaky, ["a", "b", "c"], [2, 0, 1])) == [3, 1, 2]
    assert str(cluster.using(retries=1).submit(flaky, "d", 5).exception()) == "not yet"
    assert cluster.submit(flaky, "e", 5).exception() and (len(lines("d")), len(lines("e"))) == (2, 1)


def test_resources_passed_to_submit_point_to_using(cluster):
    with pytest.raises(tm.ConfigError, match=r"cluster.using\(memory='8GB'\).submit"):
        cluster.submit(flaky, memory="8GB")
    assert cluster.submit(lambda memory: memory, memory="8GB").result() == "8GB"


def test_shutting_down_a_view_waits_for_its_tasks_and_leaves_the_cluster_open(cluster):
    with cluster.using(cores=2) as view:
        future = view.submit(time.sleep, 0.1)
        results = view.map(mark, ["mapped"] * 3)
    assert future.done() and len(lines("mapped")) == 3 and len(list(results)) == 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        view.submit(int)
    assert cluster.submit(int).result() == 0


def test_an_unused_cluster_starts_nothing(tmp_path):
    with tm.Cluster() as unused:
        assert unused.jobs() == []
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(RuntimeError, match="after shutdown"):
        unused.submit(int)


def test_leaving_normally_waits_for_tasks_and_those_that_depend_on_them():
    with tm.Cluster("local") as own:
        future = own.submit(operator.neg, own.submit(abs, -3))
        results = own.map(abs, [-1, -2])
    assert future.result(0) == -3 and list(results) == [1, 2]
    assert not list(Path(".teamster").glob("runs/*/lease.*")) and not list(Path(".teamster").glob("runs/*/keys"))


def test_an_exception_cancels_running_and_waiting_tasks():
    with pytest.raises(KeyError), tm.Cluster("local", site={"cores": 1}) as own:
        futures = [own.submit(hold, "started", "never") for _ in range(2)]
        (pid,) = wait_until(lambda: lines("started"))
        raise KeyError
    assert all(future.cancelled() for future in futures)
    wait_until(lambda: not is_running(pid))


def test_shutdown_can_cancel_what_waits_and_finish_what_runs():
    own = tm.Cluster("local", site={"cores": 1})
    running, waiting = own.submit(hold, "started", "go", 1), own.submit(hold, "started", "go", 2)
    wait_until(lambda: lines("started"))
    own.shutdown(wait=False, cancel_futures=True)
    Path("go").touch()
    assert running.result() == 1 and waiting.cancelled()
    own.shutdown()
    assert own.jobs() == []
