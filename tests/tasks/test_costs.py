"""What makes calls cheap, as far as it can be counted."""

import functools
import gc
import operator
import os
import time

import pytest

import teamster as tm
from teamster.engine import transport
from teamster.journal.events import BatchStarted
from teamster.tasks import serialization
from teamster.tasks.cluster import client_of
from teamster.tasks.futures import TaskHandle

from support import python, wait_until
from support.tasks import hold

pytestmark = pytest.mark.xdist_group("costs")


@pytest.fixture
def batches(cluster):
    started, listeners = [], client_of(cluster).journal.listeners
    listeners.append(lambda event: isinstance(event, BatchStarted) and started.append(event))
    yield started
    listeners.pop()


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


def test_a_map_of_short_calls_is_few_dask_tasks_with_no_future_and_no_pickle_for_each(cluster, batches, monkeypatch):
    futures, pickles = count_calls(monkeypatch, TaskHandle, "__init__"), count_calls(monkeypatch, serialization, "pack")
    assert sum(cluster.map(abs, range(200_000))) == sum(range(200_000))
    assert len(batches) < 1000 and (len(futures), len(pickles)) == (0, 1)


def test_separate_submits_are_batched_and_their_function_is_pickled_once(cluster, batches, monkeypatch):
    gate = cluster.using(cores=4).submit(hold, "started", "go")
    pickles, usual = count_calls(monkeypatch, serialization, "pack"), gc.get_threshold()

    def double(number):
        return 2 * number

    futures = [cluster.submit(double, number) for number in range(5000)]
    gate.abort()
    assert [future.result() for future in futures] == list(range(0, 10_000, 2))
    assert len(batches) < 500 and len(pickles) < 10
    wait_until(lambda: gc.get_threshold() == usual)


@pytest.mark.parametrize("way", ["put", "closure", "partial"])
def test_a_large_value_crosses_to_a_worker_once_and_is_forgotten_after_use(cluster, monkeypatch, way):
    session = client_of(cluster).driver.session
    orders, fetches, blob = count_calls(monkeypatch, session.engine, "tell"), [], session.blob
    monkeypatch.setattr(session, "blob", lambda key: fetches.append((key, len(blob(key)))) or blob(key))
    sent = count_calls(monkeypatch, session.engine, "run_batch")
    table = os.urandom(3_000_000)
    calls = {
        "put": lambda: cluster.map(bytes.__getitem__, [cluster.put(table)] * 1000, range(1000)),
        "closure": lambda: cluster.map(lambda place: table[place], range(1000)),
        "partial": lambda: cluster.map(functools.partial(bytes.__getitem__, table), range(1000)),
    }
    assert bytes(calls[way]()) == table[:1000]
    (key,) = [key for key, size in fetches if size > len(table)]  # the snapshot of the code may be fetched too
    assert sum(len(call[-1]) for call in sent) < len(table)

    def is_forgotten():
        cluster.submit(int).result()
        gc.collect()
        return any(getattr(order, "blobs", None) == [key] for _, order in orders)

    wait_until(is_forgotten)


@pytest.mark.parametrize("hard", [300, 1000])
def test_a_driver_may_hold_as_many_connections_as_the_hard_limit_allows(hard):
    program = f"""
import resource, teamster as tm
resource.setrlimit(resource.RLIMIT_NOFILE, (128, {hard}))
with tm.Cluster("local") as cluster:
    cluster.submit(int).result()
    print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert python("-c", program).stdout == f"({hard}, {hard})\n"


def dask_tasks(cluster):
    driver = client_of(cluster).driver
    return driver.ask(lambda _: {key: task.state for key, task in driver.session.engine.scheduler.tasks.items()})


@pytest.fixture
def every_batch_is_quick(monkeypatch):
    monkeypatch.setattr(transport, "QUICK", 3600)


def test_a_chain_of_quick_calls_shares_dask_tasks_which_are_then_released(cluster, every_batch_is_quick, monkeypatch):
    monkeypatch.setattr(transport, "SHARED_FOR", 1.0)
    submitted = count_calls(monkeypatch, transport.DaskTransport, "_submit")
    future = cluster.submit(operator.add, 0, 1)
    for _ in range(99):
        future = cluster.submit(operator.add, future, 1)
    assert future.result() == 100 and len(submitted) < 50
    wait_until(lambda: not dask_tasks(cluster))


def test_a_chain_of_quick_targets_shares_dask_tasks_and_stays_in_its_slot(cluster, every_batch_is_quick, monkeypatch):
    monkeypatch.setattr(transport, "SHARED_FOR", 1.0)
    submitted = count_calls(monkeypatch, transport.DaskTransport, "_submit")
    pipeline, last = tm.Pipeline(), []
    for number in range(100):
        last = pipeline.add(f"link{number}", lambda slots: [*slots, os.getpid()], last)
    pipeline.run(cluster=cluster)
    slots = pipeline.read(last)
    assert len(slots) == 100 and len(set(slots[1:])) == 1 and len(submitted) < 50


def test_a_slow_call_after_quick_ones_runs_once_and_is_shown_under_its_own_name(
    cluster, every_batch_is_quick, tmp_path
):
    def step(_, is_slow):
        if is_slow:
            with open(tmp_path / "runs", "a") as runs:
                runs.write("x")
            while not (tmp_path / "go").exists():
                time.sleep(0.01)

    future = cluster.submit(step, None, False)
    for _ in range(3):
        future = cluster.submit(abs, cluster.submit(bool, future))
    future = cluster.submit(step, future, True)
    wait_until((tmp_path / "runs").exists)
    wait_until(lambda: [("step" in key, state) for key, state in dask_tasks(cluster).items()] == [(True, "processing")])
    (tmp_path / "go").touch()
    future.result()
    assert (tmp_path / "runs").read_text() == "x"
