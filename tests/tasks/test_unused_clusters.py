"""A cluster that nothing refers to closes, but not while the program can still reach it."""

import gc

from distributed import Client

import teamster as tm
from teamster.tasks.cluster import client_of

from support import wait_until

ONE_CORE = {"cores": 1, "memory": "1GB"}


def wait_until_an_unused_cluster_has_closed():
    cluster = tm.Cluster("local", site=ONE_CORE)
    driver = client_of(cluster).driver
    Client(cluster).close()
    del cluster
    wait_until(lambda: gc.collect() is not None and driver.has_ended)


def test_a_map_with_items_left_to_read_keeps_its_cluster_open():
    cluster = tm.Cluster("local", site=ONE_CORE)
    driver = client_of(cluster).driver
    results = cluster.map(abs, [-1, -2, -3], buffersize=1)
    del cluster
    assert next(results) == 1
    wait_until_an_unused_cluster_has_closed()
    assert list(results) == [2, 3]
    wait_until(lambda: driver.has_ended)


def test_a_cluster_stays_open_for_whoever_was_given_its_address():
    cluster = tm.Cluster("local", site=ONE_CORE)
    driver, address, security = client_of(cluster).driver, cluster.scheduler_address, cluster.security
    del cluster
    try:
        wait_until_an_unused_cluster_has_closed()
        assert driver.is_running
        with Client(address, security=security) as client:
            assert client.run_on_scheduler(int) == 0
    finally:
        driver.close()
