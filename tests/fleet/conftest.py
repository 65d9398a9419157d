from contextlib import contextmanager

import pytest

import teamster as tm


@pytest.fixture
def on_slurm(slurm):
    """Opens a cluster, by default with one pool of one-core jobs, and checks that it leaves no job behind."""

    @contextmanager
    def opened(pools=None, site=None, directory=None, **pool):
        pools = pools or {"cpu": tm.Pool(**{"cores": 1, "max_jobs": 1} | pool)}
        with tm.Cluster("slurm", pools=pools, site=site, directory=directory) as cluster:
            yield cluster
        assert set(slurm.queue().values()) <= {"COMPLETING"}

    return opened
