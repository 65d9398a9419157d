import os
import shutil
import subprocess
from pathlib import Path

import pytest

import teamster as tm

from support import ROOT


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A local cluster that a module's tests share, with four cores and two GPUs whatever the machine has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "GPU-4,GPU-6")
        shared = tm.Cluster("local", site={"cores": 4, "memory": "600MB"}, directory=tmp_path_factory.mktemp("cluster"))
        shared.submit(int).result()
    yield shared
    shared.close()


@pytest.fixture(scope="session")
def _mpi_build(tmp_path_factory):
    if not all(map(shutil.which, ("mpicc", "mpirun", "mpichversion"))):
        give_up = pytest.fail if os.environ.get("TEAMSTER_TEST_NO_SKIP") else pytest.skip
        give_up("needs MPICH: install the Debian packages mpich and libmpich-dev")
    folder = tmp_path_factory.mktemp("mpi")
    subprocess.run(["mpicc", "-o", folder / "all reduce", ROOT / "examples/gang/allreduce.c"], check=True)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "loopback.so", Path(__file__).with_name("loopback.c")], check=True
    )
    return folder


@pytest.fixture
def allreduce(_mpi_build, monkeypatch):
    """The example's MPI program, in an environment that keeps MPICH on shared memory and loopback."""
    monkeypatch.setenv("UCX_TLS", "self,sm")
    monkeypatch.setenv("LD_PRELOAD", str(_mpi_build / "loopback.so"))
    return _mpi_build / "all reduce"
