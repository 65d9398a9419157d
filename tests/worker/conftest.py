import pytest

import teamster as tm


@pytest.fixture(scope="module")
def one_slot(tmp_path_factory):
    """A local cluster with one core, so that each task follows the last one in the same slot."""
    cluster = tm.Cluster("local", site={"cores": 1, "memory": "4GB"}, directory=tmp_path_factory.mktemp("cluster"))
    cluster.submit(int).result()
    yield cluster
    cluster.close()
