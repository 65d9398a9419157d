"""A worker whose connection breaks connects again, and nothing is lost or done twice."""

import asyncio
import os
import random
import socket
import ssl
import time
from pathlib import Path

import pytest
from distributed import Client

import teamster as tm
from teamster.engine.keys import make_keys
from teamster.journal.folder import RunFolder
from teamster.protocol import run_files
from teamster.worker import connection

from support import PATIENCE, wait_until
from support.tasks import hold, lines, mark

pytestmark = pytest.mark.xdist_group("reconnection")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with tm.Cluster("local", site={"cores": 4, "memory": "4GB"}, directory=tmp_path_factory.mktemp("cluster")) as made:
        made.submit(int).result()
        yield made


@pytest.fixture(scope="module")
def reset_connections(cluster):
    """Breaks every worker's connection as a firewall might, dropping what was on its way."""

    def reset(dask_scheduler):
        streams = [stream for stream in dask_scheduler.stream_comms.values() if stream.comm]
        for stream in streams:
            stream.comm.abort()
        return len(streams)

    with Client(cluster, set_as_default=False) as client:
        yield lambda: wait_until(lambda: client.run_on_scheduler(reset))


def test_each_call_runs_once_and_its_result_arrives_through_many_resets(cluster, reset_connections):
    def call(number, ballast):
        mark("calls", number)
        time.sleep(0.01)
        return number, len(ballast), bytes(number % 3 * 2**20)

    job = cluster.submit(lambda: tm.context().job_id).result()
    held = cluster.submit(hold, "started", "release", "held")
    wait_until(lambda: lines("started"))
    randomness, futures = random.Random(1), []
    for _ in range(8):
        for _ in range(12):
            futures.append(cluster.submit(call, len(futures), randomness.randbytes(2**20)))
        time.sleep(randomness.uniform(0, 0.1))
        reset_connections()
    Path("release").touch()

    assert held.result(PATIENCE) == "held" and len(lines("started")) == 1
    for number, future in enumerate(futures):
        assert future.result(PATIENCE) == (number, 2**20, bytes(number % 3 * 2**20))
    assert sorted(map(int, lines("calls"))) == list(range(len(futures)))
    assert cluster.submit(lambda: tm.context().job_id).result() == job


def test_a_gang_goes_on_and_its_output_is_shown_once(cluster, reset_connections, capfd):
    def count():
        for number in range(40):
            print(f"line {tm.context().rank}-{number}.")
            time.sleep(0.03)
        return hold("started", "release", os.getpid())

    future = cluster.using(ranks=2).submit(count)
    while len(lines("started")) < 2:
        reset_connections()
        time.sleep(0.2)
    reset_connections()
    Path("release").touch()
    assert sorted(future.result(PATIENCE)) == sorted(map(int, lines("started")))
    shown = "".join(capfd.readouterr())
    assert {shown.count(f"line {rank}-{number}.") for rank in range(2) for number in range(40)} == {1}


def test_an_abort_that_is_sent_during_a_reset_arrives(cluster, reset_connections):
    future = cluster.submit(hold, "started", "never")
    (pid,) = wait_until(lambda: lines("started"))
    reset_connections()
    future.abort()
    wait_until(lambda: not Path(f"/proc/{pid}").exists())


def test_the_address_that_answers_is_taken_without_waiting_for_an_earlier_one(tmp_path):
    folder = RunFolder.create(tmp_path)
    make_keys(folder)
    security = run_files.security(folder)
    tls: ssl.SSLContext = security.get_connection_args("worker")["ssl_context"]

    async def routes(mute):
        server_tls = security.get_listen_args("scheduler")["ssl_context"]
        servers = [await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", ssl=server_tls) for _ in "ab"]
        first, second = (f"tls://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers)
        # The mute one would be waited for twice as long as this.
        async with asyncio.timeout(connection.HANDSHAKE_TIMEOUT / 2):
            assert (await connection.find_route([mute, second], tls)).driver_address == second
        for server in servers:
            server.close()
        with pytest.raises(connection.Unreachable, match=f"{first}: Connection refused; {second}") as caught:
            await connection.find_route([first, second], tls)
        assert caught.value.refused

    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        asyncio.run(routes(f"tls://127.0.0.1:{never_answers.getsockname()[1]}"))
