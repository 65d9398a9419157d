"""Plain Dask where workers accept no connections. They keep their own connection to the driver."""

import asyncio

import distributed
import pytest
from distributed import Client

import teamster as tm
from teamster.jobqueue import SLURMCluster

from support import teamster, wait_until


def shorten_the_wait(client):
    """Dask's own setting would also limit how long workers have to connect."""
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "_timeout", 1.0))


def test_the_wait_for_a_result_is_explained_and_ends(recwarn):
    with tm.Cluster("local") as cluster, Client(cluster) as client:
        shorten_the_wait(client)
        close_port = client.submit(lambda: [each.stop() for each in distributed.get_worker().listeners])
        distributed.wait(close_port)
        for attempt in (close_port.result, lambda: client.scatter(1), lambda: client.run(int)):
            with pytest.raises(tm.TeamsterError, match=r"the driver cannot connect to tls://127\.0\.0\.1:.* firewall"):
                attempt()
        wait_until(lambda: any("plain Dask waits, for up to 1s: the driver" in str(it.message) for it in recwarn))
        assert cluster.submit(abs, -1).result() == 1


@pytest.mark.slurm
@pytest.mark.filterwarnings("ignore:plain Dask waits")
def test_a_task_fails_whose_input_is_on_a_worker_that_its_own_cannot_reach(slurm):
    with SLURMCluster(cores=2, processes=2, memory="1GB") as cluster, Client(cluster) as client:
        shorten_the_wait(client)
        cluster.scale(2)
        client.wait_for_workers(2)
        closed = client.submit(
            lambda: [each.stop() for each in distributed.get_worker().listeners], workers=["SLURMCluster-0-0"]
        )
        stuck = client.submit(len, closed, workers=["SLURMCluster-0-1"])
        with pytest.raises(tm.TeamsterError, match=r"the worker on 127\.0\.0\.1 cannot connect to"):
            stuck.result()
        assert client.submit(abs, -1, workers=["SLURMCluster-0-1"]).result() == 1


@pytest.mark.filterwarnings("ignore:plain Dask waits")
def test_why_tells_of_the_wait_while_it_lasts():
    with tm.Cluster("local") as cluster, Client(cluster) as client:
        close_port = client.submit(lambda: [each.stop() for each in distributed.get_worker().listeners])
        distributed.wait(close_port)
        gathering = asyncio.run_coroutine_threadsafe(
            client.scheduler.gather(keys=[close_port.key]), client.loop.asyncio_loop
        )
        wait_until(lambda: "Dask waits, for up to" in teamster("why").stdout)
        gathering.cancel()
