"""`distributed.Client` on a local cluster."""

import asyncio
import os
import re
import signal
import socket
import ssl
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import CancelledError

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import psutil
import pytest
from distributed import Client, Security
from distributed.comm.addressing import get_address_host_port

import teamster as tm
from teamster.engine.engine import DaskEngine
from teamster.engine.keys import make_keys
from teamster.journal.folder import RunFolder
from teamster.protocol.run_files import security
from teamster.tasks.cluster import client_of

from support import PATIENCE, wait_until, write
from support.drivers import start_driver
from support.plain import counted, resources_of_task
from support.tasks import hold, is_running, lines


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"distributed.scheduler.validate": True}):
        patch.setenv("CUDA_VISIBLE_DEVICES", "GPU-4")
        pools = {"disk": tm.Pool(tags={"scratch": 1})}
        shared = tm.Cluster("local", pools=pools, site={"cores": 3}, directory=tmp_path_factory.mktemp("cluster"))
        shared.wait_for_workers(1)
    yield shared
    shared.close()


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def only_on_the_driver():
    pass


def test_collections_run(client):
    assert dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(5)]).compute() == 10
    assert db.range(100, npartitions=10).filter(lambda n: n % 2).sum().compute() == 2500
    assert da.ones((40, 40), chunks=10).sum().compute() == 1600
    assert da.from_array(np.arange(10**5), chunks=10**4).map_blocks(lambda a: a * 2).max().compute() == 199_998
    assert client.submit(sum, client.scatter([1, 2])).result() == 3
    assert "Cluster on local" in client._repr_html_()


def test_a_task_whose_module_the_worker_lacks_fails_and_the_worker_lives_on(client):
    worker = client.submit(os.getpid, pure=False).result()
    with pytest.raises(tm.TeamsterError, match=rf"No module named .* runs {sys.executable} with the path"):
        client.submit(only_on_the_driver).result()
    assert client.submit(os.getpid, pure=False).result() == worker


def test_any_pool_name_or_tag_will_do_and_declared_ones_are_counted(client):
    asked = {"pool-anywhere": 1, "licence": 5, "scratch": 4, "GPU": 1}
    assert client.submit(resources_of_task, resources=asked).result() == {"scratch": 1, "GPU": 1}


def test_gpus_that_the_machine_lacks_are_an_error(client):
    with pytest.raises(tm.NoPoolFits, match="this machine has 1 GPU"):
        client.submit(int, resources={"GPU": 2}).result()


@pytest.mark.parametrize("resources", [{"GPU": "1"}, {"GPU": -1}, {1: 1}])
def test_resources_that_are_no_amounts_are_an_error(client, resources):
    with pytest.raises(tm.ConfigError, match="not a table of names and amounts"):
        client.submit(int, resources=resources, pure=False).result()


def test_annotations_outlive_graph_optimisation(client):
    def has_gpu(block):
        return np.array([resources_of_task() == {"GPU": 1}])

    ones, numbers = da.ones(4, chunks=1) + 1, db.range(4, npartitions=2)
    with dask.annotate(resources={"GPU": 1}):
        array, bag = ones.map_blocks(has_gpu, meta=np.array([True])), numbers.map(resources_of_task)
        delayed = dask.delayed(lambda: [resources_of_task()])()
    assert (array + 0).sum().compute() == 4
    assert array.persist().all().compute()
    assert client.compute(bag.map(dict)).result() == [{"GPU": 1}] * 4
    assert dask.compute(db.from_delayed([delayed]).map(dict), array.all(), array.any()) == ([{"GPU": 1}], True, True)


def test_tasks_with_resources_start_in_order_of_priority(client, tmp_path):
    first = client.submit(hold, tmp_path / "started", tmp_path / "go", resources={"GPU": 1})
    wait_until(lambda: lines(tmp_path / "started"))
    rest = [client.submit(counted, tmp_path / "log", n, resources={"GPU": 1}, priority=n) for n in (2, 3, 1)]
    wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.unrunnable)) == 3)
    rest.pop().cancel()
    wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.unrunnable)) == 2)
    (tmp_path / "go").touch()
    client.gather([first, *rest])
    assert lines(tmp_path / "log") == ["3", "2"]


def test_annotations_do_not_reach_the_clusters_own_tasks(cluster):
    with dask.annotate(resources={"GPU": 9}):
        assert cluster.submit(abs, -1).result(PATIENCE) == 1


def test_the_clusters_own_tasks_leave_nothing_behind_in_dask(cluster, client):
    def kept(dask_scheduler):
        streams = dask_scheduler.stream_comms.values()
        return len(dask_scheduler.extensions["spans"].spans), sum(len(it.recent_message_log) for it in streams)

    cluster.submit(int).result()
    spans, _ = client.run_on_scheduler(kept)
    for _ in range(20):
        cluster.submit(int).result()
    assert client.run_on_scheduler(kept) == (spans, 0)
    assert not any(client.run(lambda dask_worker: len(dask_worker.batched_stream.recent_message_log)).values())


def test_closing_while_dask_starts_lets_it_start_and_then_closes_it(monkeypatch):
    reached, start = threading.Event(), DaskEngine._start

    async def late_start(engine, *arguments):
        reached.set()
        while not driver.has_ended:
            await asyncio.sleep(0.01)
        await start(engine, *arguments)

    monkeypatch.setattr(DaskEngine, "_start", late_start)
    driver = client_of(cluster := tm.Cluster("local")).driver
    driver.start()
    assert reached.wait(PATIENCE)
    cluster.close()
    assert driver.session.engine.scheduler.status.name == "closed"


def test_an_asynchronous_client_shares_the_cluster(cluster):
    async def main():
        async with Client(cluster, asynchronous=True) as client:
            await client.wait_for_workers(1)
            return await client.submit(abs, -7)

    assert asyncio.run(main()) == 7


def test_waiting_for_more_workers_than_there_can_be_is_an_error(client):
    with pytest.raises(tm.ConfigError, match="at most 1 worker"):
        client.wait_for_workers(2)


def test_http_ports_are_on_loopback_and_serve_nothing(cluster, client):
    assert cluster.dashboard_link is None
    ports = [client_of(cluster).driver.session.engine.scheduler.http_server.port]
    ports += client.run(lambda dask_worker: dask_worker.http_server.port).values()
    listening = {each.laddr.port: each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}
    assert [listening[port] for port in ports] == ["127.0.0.1"] * 2
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for port in ports:
        for route in ("status", "health", "metrics", "json/identity.json", "info/main/workers.html"):
            with pytest.raises(urllib.error.HTTPError, match="404"):
                direct.open(f"http://127.0.0.1:{port}/{route}")


def test_nobody_without_the_runs_keys_is_let_in(cluster, client, tmp_path):
    def first_bytes(address, context):
        with socket.create_connection(get_address_host_port(address)) as raw, context.wrap_socket(raw) as connection:
            return connection.recv(1)

    make_keys(other := RunFolder(tmp_path))
    for address in (cluster.scheduler_address, *client.nthreads()):
        assert first_bytes(address, cluster.security.get_connection_args("client")["ssl_context"])
        for keys in (security(other), Security(tls_ca_file=cluster.security.tls_ca_file)):
            context = keys.get_connection_args("client")["ssl_context"] or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # only the server may object
            with pytest.raises((ssl.SSLError, ConnectionError, EOFError)):
                if not first_bytes(address, context):
                    raise EOFError


def test_restart_forgets_plain_tasks_and_lets_the_clusters_own_finish(cluster, client, tmp_path):
    before = client.submit(os.getpid, pure=False)
    old = before.result()
    own = cluster.submit(hold, tmp_path / "started", tmp_path / "go", "finished")
    wait_until(lambda: lines(tmp_path / "started"))
    client.restart()
    with pytest.raises(CancelledError):
        before.result()
    (tmp_path / "go").touch()
    assert own.result() == "finished"
    assert client.submit(os.getpid, pure=False).result() != old
    assert len(lines(tmp_path / "started")) == 1
    wait_until(lambda: not is_running(old))


def test_async_with_starts_and_closes_a_cluster_with_a_dashboard(caplog):
    async def main():
        async with tm.Cluster("local", dashboard=True) as cluster, Client(cluster, asynchronous=True) as client:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert (await asyncio.to_thread(direct.open, client.dashboard_link)).status == 200
            await asyncio.to_thread(wait_until, lambda: "dashboard" in caplog.text)
            return cluster, client.dashboard_link

    cluster, link = asyncio.run(main())
    port = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/status", link)[1]
    assert link in caplog.text and f"ssh -N -L {port}:127.0.0.1:{port} " in caplog.text
    with pytest.raises(RuntimeError, match="already closed"):
        Client(cluster)


def test_shutdown_by_a_client_that_knows_only_the_address_closes_the_cluster():
    with tm.Cluster("local") as cluster:
        assert cluster.submit(abs, -1).result() == 1
        assert not client_of(cluster).driver.session.plain.is_in_use  # so its jobs are reviewed cheaply
        Client(cluster.scheduler_address, security=cluster.security).shutdown()
        with pytest.raises(tm.TeamsterError, match="shut down through Dask"):
            cluster.submit(int)


SCRIPT = """
    import os, sys, time
    sys.addaudithook(lambda event, details: event == "socket.connect" and print("connects to", details[1][0]))
    import distributed, teamster as tm, util

    cluster = tm.Cluster("local")
    client = distributed.Client(cluster)
    print(client.submit(util.where).result(), client.submit(os.getpid).result(), sep="\\n", flush=True)
    {}
"""


@pytest.mark.parametrize(
    "ending", ["pass", "client.shutdown()", "cluster.close(); time.sleep(1)", "client.submit(time.sleep, 999).result()"]
)
def test_a_script_finds_its_modules_and_ends_without_noise_or_leftovers(ending):
    write("sub/util.py", "def where(): return __name__")
    with start_driver([sys.executable, write("sub/run.py", SCRIPT.format(ending))]) as driver:
        printed = (line.strip() for line in driver.stdout if line != "connects to 127.0.0.1\n")
        module, worker = next(printed), next(printed)
        assert module == "util"
        if interrupted := "999" in ending:
            driver.send_signal(signal.SIGINT)
        errors = driver.stderr.read()
        assert driver.wait(PATIENCE) == (-signal.SIGINT if interrupted else 0)
    if interrupted:
        assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    else:
        assert errors == ""
    wait_until(lambda: not is_running(worker))


@pytest.mark.parametrize("template", ["/user/{NO_SUCH_VARIABLE}/proxy/{port}/status", "/proxy/{0}/{"])
def test_a_dashboard_link_that_cannot_be_filled_in_gives_way_to_the_plain_one(template):
    with dask.config.set({"distributed.dashboard.link": template}), tm.Cluster("local", dashboard=True) as cluster:
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/status", cluster.dashboard_link)
