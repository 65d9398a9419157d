import pytest

import teamster as tm
from teamster.scheduler.held.table import ValueTable

FOUR_CORES = {"cores": 4, "memory": "4GB"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A local cluster that a module's tests share, with four cores and two GPUs whatever the machine has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "GPU-4,GPU-6")
        pools = {"disk": tm.Pool(tags={"scratch": 1})}
        shared = tm.Cluster("local", pools=pools, site=FOUR_CORES, directory=tmp_path_factory.mktemp("cluster"))
        shared.submit(int).result()
    yield shared
    shared.close()


@pytest.fixture
def fetched(monkeypatch):
    """The names of the functions whose large results have reached this process."""
    names, arrived = [], ValueTable.arrived

    def spy(table, record, data):
        names.append(record.label)
        arrived(table, record, data)

    monkeypatch.setattr(ValueTable, "arrived", spy)
    return names
