"""What makes calls cheap, as far as it can be counted."""

import functools
import gc
import os

import pytest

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
