"""Large results stay on their worker, and their futures behave as all others do."""

import asyncio
import gc
import os
import pickle
import queue
import resource
import signal
import time
import tracemalloc
from concurrent import futures
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import teamster as tm

from support import python, wait_until, write
from support.large import (
    MB,
    Noted,
    add_one,
    filled,
    first,
    journal_text,
    kill_worker,
    random_array,
    shared_values,
    supervisor,
)
from support.tasks import hold, is_running, lines, mark, use_memory

pytestmark = pytest.mark.filterwarnings("ignore:the large result")
local = pytest.mark.xdist_group("large results")


def small_cluster(**site):
    return tm.Cluster("local", site={"cores": 1, "memory": "2GB"} | site)


@local
def test_a_value_that_only_tasks_need_is_opened_by_them_alone(cluster, fetched):
    made = cluster.submit(Noted, "opened")
    nested = {"deep": [(made,)]}
    assert cluster.submit(lambda given: given["deep"][0][0].array[0], nested).result() == 1
    assert made.exception() is None
    assert futures.wait([made], return_when=futures.FIRST_EXCEPTION).done == {made}
    (reader,) = lines("opened")
    assert int(reader) not in (os.getpid(), cluster.submit(supervisor).result())
    assert fetched == []
    assert made.result() is made.result()
    assert (fetched, lines("opened")[1:]) == (["Noted"], [str(os.getpid())])


@local
def test_no_change_to_an_array_reaches_anyone_else(cluster):
    def make():
        os.kept = filled(1, 6)  # large enough for huge pages
        return os.kept

    def spoil(array):
        array += 5
        if hasattr(os, "kept"):
            os.kept += 5
        return first(array)

    made, shared = cluster.submit(make), filled(1)
    assert [cluster.submit(spoil, made).result() for _ in range(3)] == [6] * 3
    assert list(cluster.map(spoil, [shared] * 6)) == [6] * 6
    assert first(made.result()) == 1
    made.result()[:] = 9
    assert cluster.submit(first, made).result() == 1
    with cluster.gang(2) as gang:  # its ranks get the driver's copy
        assert gang.run(spoil, made) == [6, 6]
        assert [first(each) for each in gang.run(filled, 3)] == [3, 3]


@local
@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(range(256)) * 8000,
        lambda: "é" * 3 * MB,
        lambda: list(range(400_000)),
        lambda: bytearray(b"abc" * MB),
        lambda: np.arange(600_000).reshape(600, -1).T,
        lambda: np.arange(900_000)[::2],
        lambda: np.frombuffer(bytes(2 * MB)),
        lambda: {"odd": np.ones(MB + 1, "u1"), "small": np.arange(3), "next": np.ones(MB, "c16")},
    ],
)
def test_each_kind_of_value_arrives_as_it_was(cluster, make):
    expected = pickle.dumps(make(), 5)
    made = cluster.submit(make)
    for argument in (made, cluster.put(make()), make()):
        assert cluster.submit(pickle.dumps, argument, 5).result() == pickle.dumps(pickle.loads(expected), 5)
    assert pickle.dumps(made.result(), 5) == pickle.dumps(pickle.loads(expected), 5)


@local
def test_each_way_of_waiting_gives_the_value(cluster):
    async def wait_in_both_ways():
        return await cluster.submit(filled, 1), await asyncio.wrap_future(cluster.submit(filled, 2))

    assert [first(each) for each in asyncio.run(wait_in_both_ways())] == [1, 2]
    given = queue.Queue()
    cluster.submit(filled, 3).add_done_callback(lambda future: given.put(future.result()))
    assert first(given.get()) == 3
    submitted = [cluster.submit(filled, number) for number in range(4)]
    assert sorted(first(each.result(timeout=0)) for each in futures.as_completed(submitted)) == [0, 1, 2, 3]
    assert (submitted[0].cancel(), submitted[0].abort()) == (False, False)
    assert [first(each) for each in cluster.map(add_one, submitted)] == [1, 2, 3, 4]
    assert sorted(map(first, cluster.map(filled, range(40), ordered=False))) == list(range(40))
    assert list(cluster.map(lambda index: submitted[2].shape and index, range(50))) == list(range(50))


@local
def test_a_value_that_cannot_be_unpickled_raises_in_each_way_of_waiting(cluster):
    class Broken:
        def __reduce__(self):
            return int, ("x" * 2 * MB,)

    async def wait():
        return await cluster.submit(Broken)

    made = cluster.submit(Broken)
    for attempt in (
        made.result,
        made.result,
        lambda: asyncio.run(wait()),
        lambda: list(cluster.map(lambda _: Broken(), [0])),
    ):
        with pytest.raises(ValueError, match="invalid literal"):
            attempt()
    assert isinstance(made.exception(), ValueError)


@local
def test_dask_counts_the_values_and_they_go_with_their_futures(cluster):
    def held():
        return sorted(size // MB for key, size in client.nbytes(summary=False).items() if "result" in key)

    worker = cluster.submit(supervisor).result()
    with Client(cluster) as client:
        gc.collect()
        wait_until(lambda: held() == [])
        last = cluster.submit(add_one, cluster.submit(filled, 1, 3))
        aborted = cluster.submit(hold, "started", "never", cluster.submit(filled, 1, 5))
        futures.wait([last])
        wait_until(lambda: lines("started") and held() == [3, 5])
        aborted.abort()
        wait_until(lambda: held() == [3])
        assert shared_values(worker)
        del last
        wait_until(lambda: held() == [] and not shared_values(worker))


@local
@pytest.mark.parametrize("kind", ["put", "closure", "side"])
def test_a_loop_does_not_keep_the_arguments_of_all_its_steps(cluster, fetched, kind):
    def step(total, part):
        if kind == "put":
            return cluster.submit(np.add, total, cluster.put(part))
        if kind == "closure":
            return cluster.submit(lambda total: total + part, total)
        return cluster.submit(np.add, total, cluster.submit(np.abs, part))

    total = cluster.submit(filled, 0, 8)
    tracemalloc.start()
    try:
        for number in range(20):
            total = step(total, filled(number, 8))
            futures.wait([total])
        wait_until(lambda: gc.collect() >= 0 and tracemalloc.get_traced_memory()[0] < 110 * MB)
    finally:
        tracemalloc.stop()
    assert 1 <= len(fetched) <= 4
    assert first(total.result()) == sum(range(20))


@local
def test_a_value_that_all_steps_share_is_no_reason_to_fetch_theirs(cluster, fetched):
    shared, total = cluster.put(filled(1, 70)), cluster.submit(filled, 0)
    for _ in range(3):
        total = cluster.submit(add_one, cluster.submit(lambda total, shared: total + shared[0], total, shared))
    assert (cluster.submit(first, total).result(), fetched) == (6, [])


def test_a_task_can_have_more_values_than_a_process_may_open_files():
    def allow_few_files():
        for pid in (0, supervisor()):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (80, 80))

    with small_cluster() as cluster:
        cluster.submit(allow_few_files).result()
        total = cluster.submit(
            lambda arrays: sum(map(first, arrays)), [cluster.submit(filled, 1, 1) for _ in range(90)]
        )
        assert total.result() == 90

        def use_up_descriptors():
            os.kept = []
            with suppress(OSError):
                while True:
                    os.kept.append(os.dup(0))

        made = cluster.submit(filled, 4)
        futures.wait([made])
        cluster.submit(use_up_descriptors).result()
        assert cluster.submit(first, made).result() == 4


def test_without_room_in_shared_memory_a_result_goes_to_the_driver():
    def make():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MB, resource.RLIM_INFINITY))
        return filled(4, 2), filled(5, 6)

    with small_cluster() as cluster:
        made = cluster.submit(make)
        assert cluster.submit(lambda pair: first(pair[1]), made).result() == 5
        made.result()[0][0] += 1
        assert first(made.result()[0]) == 5


@pytest.mark.parametrize("ending", ["with", "error", "unused"])
def test_closing_fetches_what_is_still_held_and_nothing_else(fetched, ending):
    cluster = small_cluster()
    kept = cluster.submit(add_one, cluster.submit(filled, 1))
    mapped = cluster.map(add_one, [np.zeros(MB)])
    cycle = [cluster.submit(filled, 2)]
    cycle.append(cycle)
    cluster.submit(first, kept).result(), cluster.submit(int).result()
    del cycle
    if ending == "unused":
        worker = cluster.submit(supervisor).result()
        del cluster
        wait_until(lambda: not is_running(worker))
    else:
        cluster.__exit__(None, ValueError() if ending == "error" else None, None)
    assert fetched == ["add_one", "add_one"]
    assert (first(kept.result(timeout=0)), first(next(mapped))) == (2, 1)


def test_a_program_that_exits_fetches_nothing():
    program = """
        import atexit
        import teamster as tm

        cluster = tm.Cluster("local", site={"cores": 1})
        made = cluster.submit(bytes, 2**21)
        assert cluster.submit(len, made).result() == 2**21
        atexit.register(made.result)
    """
    assert "was still on its worker when the cluster was closed" in python(write("program.py", program)).stderr


@local
def test_a_value_passes_to_another_cluster_before_and_after_its_own_has_closed(cluster):
    with small_cluster() as other:
        early, late = other.submit(filled, 1), other.submit(filled, 2)
        assert (other.submit(first, early).result(), cluster.submit(first, early).result()) == (1, 1)
    assert cluster.submit(lambda *arrays: sum(map(first, arrays)), early, late).result() == 3


def test_a_lost_value_is_computed_again_and_never_differs_from_what_was_seen():
    with small_cluster(scratch=os.path.abspath("scratch")) as cluster:
        chain = cluster.submit(add_one, cluster.submit(filled, 1, log="filled"), "added")
        unseen = cluster.submit(add_one, cluster.submit(random_array, "unseen"))
        fetched, used = cluster.submit(random_array, "fetched"), cluster.submit(random_array, "used")
        source = cluster.submit(random_array, "source")
        last = cluster.submit(filled, 7, log="last")
        seen = first(fetched.result())
        assert cluster.submit(first, chain).result() == 2
        cluster.submit(first, used).result()
        cluster.submit(add_one, source).result()
        futures.wait([unseen, last])
        assert cluster.submit(first, cluster.put(filled(3))).result() == 3
        before = set(os.listdir("/dev/shm"))
        (folder,) = Path("scratch").iterdir()
        assert list(folder.glob("dask-*/worker-*")) and list(folder.glob("teamster-*"))
        kill_worker(cluster)
        wait_until(lambda: not folder.exists())

        assert cluster.submit(first, chain).result() == first(chain.result()) == 2
        assert cluster.submit(first, unseen).result() == first(unseen.result())
        assert cluster.submit(first, fetched).result() == seen
        for future in (used, cluster.submit(first, source)):
            with pytest.raises(tm.TaskDied, match="came out differently"):
                future.result()
    assert first(last.result()) == 7
    counts = [len(lines(log)) for log in ("filled", "added", "unseen", "fetched", "last")]
    assert counts == [2, 2, 2, 1, 2]
    assert "the large result of add_one was lost with job" in journal_text()
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "teamster" in name]


def test_a_task_never_resumes_with_another_value_than_its_checkpoint_was_made_from():
    def die_once(array, saves):
        if tm.context().attempt == 1:
            if saves:
                (tm.context().directory / "first").write_text(str(array[0]))
            os.kill(supervisor(), signal.SIGKILL)
            signal.pause()
        return first(array)

    with small_cluster() as cluster:
        with pytest.raises(tm.TaskDied, match="came out differently"):
            cluster.submit(die_once, cluster.submit(random_array, "made"), saves=True).result()
        made = cluster.submit(random_array, "made")
        assert cluster.submit(die_once, made, saves=False).result() == first(made.result())


def test_a_timeout_covers_computing_a_value_again_and_its_failure_is_raised():
    def only_once():
        if tm.context().attempt > 1:
            hold("started", "release")
            raise KeyError("not again")
        return filled(1)

    with small_cluster() as cluster:
        made = cluster.submit(only_once)
        futures.wait([made])
        kill_worker(cluster)
        dependent = cluster.submit(first, made)
        wait_until(lambda: lines("started"))
        with pytest.raises(TimeoutError, match="computed again"):
            made.result(timeout=0.01)
        mark("release")
        for future in (made, dependent):
            with pytest.raises(KeyError, match="not again"):
                future.result()


def test_a_value_that_is_dropped_and_needed_again_is_not_computed_twice_at_once():
    def slow_when_repeated():
        return filled(1) if tm.context().attempt == 1 else hold("started", "release", filled(1))

    with small_cluster(cores=2) as cluster:
        source = cluster.submit(slow_when_repeated)
        derived = cluster.submit(add_one, source)
        futures.wait([derived])
        kill_worker(cluster)
        with pytest.raises(TimeoutError):
            source.result(timeout=0.01)
        wait_until(lambda: lines("started"))
        del source
        gc.collect()
        cluster.submit(abs, 0).result()
        with pytest.raises(TimeoutError):
            derived.result(timeout=0.01)
        mark("release")
        assert first(derived.result()) == 2
    assert len(lines("started")) == 1


def test_values_outlast_a_broken_connection():
    with small_cluster() as cluster:
        made = cluster.submit(random_array, "made")
        seen = cluster.submit(first, made).result()
        cluster.task_client.ask_engine(
            lambda engine: [each.comm.abort() for each in engine.scheduler.stream_comms.values()]
        )
        assert cluster.submit(first, made).result() == first(made.result()) == seen
    assert len(lines("made")) == 1


def test_a_job_that_is_told_to_end_hands_its_values_over():
    with small_cluster() as cluster:
        made = cluster.submit(random_array, "made")
        seen = cluster.submit(first, made).result()
        worker = cluster.submit(supervisor).result()
        os.kill(worker, signal.SIGTERM)
        wait_until(lambda: not is_running(worker))
        assert cluster.submit(first, made).result() == seen
    assert len(lines("made")) == 1


@pytest.mark.parametrize("asked", [{"memory": "500MB"}, {}])
def test_held_values_are_spilled_before_they_crowd_out_a_task(asked):
    def grow():
        time.sleep(0.2)
        return use_memory(400), tm.context().attempt

    with small_cluster(memory="800MB") as cluster:
        made = [cluster.submit(filled, number, 50, "made") for number in range(8)]
        futures.wait(made)
        worker = cluster.submit(supervisor).result()
        before = shared_values(worker)
        assert cluster.using(**asked).submit(grow).result() == (400, 1)
        assert shared_values(worker) < before
        assert [cluster.submit(first, each).result() for each in made] == list(range(8))
        del made
    assert len(lines("made")) == 8
