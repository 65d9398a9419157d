"""Workers get from Dask's configuration what a nanny would give them, and slots get none of it."""

import os
import re
import stat
import threading
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client, Environ, KilledWorker, UploadDirectory

import teamster as tm
from teamster.journal.folder import RunFolder
from teamster.protocol import dask_config
from teamster.worker import nanny

from support import python, wait_until, write

PRELOAD = "def dask_setup(worker): worker.preloaded = [*getattr(worker, 'preloaded', []), {!r}]"
NAMES = ["PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "EARLY", "LATE"]


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)


def test_workers_agree_on_hashes_by_default(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    names = NAMES[:4]
    with tm.Cluster("local") as cluster, Client(cluster) as client:
        seen = client.submit(lambda: (hash("abc"), [os.getenv(name) for name in names])).result()
        assert cluster.submit(os.getenv, "PYTHONHASHSEED").result() == "random"
    with_seed = python("-c", "print(hash('abc'))", env={"PYTHONHASHSEED": "6640"}).stdout
    assert seen == (int(with_seed), ["6640", "65536", "1", "1"])


def test_the_drivers_settings_reach_workers_and_not_slots():
    settings = {
        "distributed.nanny.pre-spawn-environ": {"OMP_NUM_THREADS": 3, "PYTHONHASHSEED": 7, "EARLY": "yes"},
        "distributed.nanny.environ": {"LATE": 5},
        "distributed.nanny.preload": [PRELOAD.format("nanny")],
        "distributed.worker.preload": [PRELOAD.format("worker")],
        "distributed.admin.tick.interval": "300ms",
        "array.chunk-size": "3MiB",
    }
    with dask.config.set(settings):
        cluster = tm.Cluster("local", site={"cores": 2})

    def look(dask_worker):
        at_start = psutil.Process().environ()
        config = [dask.config.get(key) for key in ("array.chunk-size", "distributed.admin.tick.interval")]
        return [at_start.get(name) for name in NAMES], os.getenv("LATE"), config, dask_worker.preloaded

    with cluster, Client(cluster) as client:
        client.wait_for_workers(1)
        [seen] = client.run(look).values()
        assert seen == (["7", None, "3", None, "yes", None], "5", ["3MiB", "300ms"], ["nanny", "worker"])
        in_slot = cluster.using(cores=2).submit(lambda names: [os.getenv(name) for name in names], NAMES).result()
        assert in_slot == [None, None, "2", "2", None, None]

        client.register_plugin(Environ({"FROM_PLUGIN": 1}))
        write("uploaded/a_module.py", "VALUE = 4")
        client.register_plugin(UploadDirectory("uploaded", update_path=True))
        assert client.submit(lambda: (os.getenv("FROM_PLUGIN"), __import__("a_module").VALUE)).result() == ("1", 4)
        with pytest.raises(tm.ConfigError, match="restarts workers"):
            client.register_plugin(UploadDirectory("uploaded", restart_workers=True))
        with pytest.raises(tm.ConfigError, match="no nanny"):
            client.run(os.getpid, nanny=True)


def test_a_worker_that_a_plain_task_fills_is_ended_and_a_warning_says_why():
    def fill():
        block = b"x" * 2**28
        threading.Event().wait()
        return block

    settings = {"distributed.worker.memory.terminate": 0.25, "distributed.scheduler.allowed-failures": 0}
    with dask.config.set(settings), tm.Cluster("local", site={"memory": "1GiB"}) as cluster, Client(cluster) as client:
        with pytest.raises(KilledWorker):
            client.submit(fill).result()
        (journal,) = Path().glob(".teamster/runs/*/journal.jsonl")
        wait_until(lambda: re.search("a worker died in job .*filled 25% of", journal.read_text()))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("configured", "own", "job", "expected"),
    [
        ({"A": 1}, [], {"A": "job"}, {"A": "job", "PYTHONHASHSEED": "6640"}),
        ({"A": None, "PYTHONHASHSEED": 0}, [], {}, {"A": None, "PYTHONHASHSEED": "6640", "OMP_NUM_THREADS": None}),
        ({"OMP_NUM_THREADS": 1}, [], {"OMP_NUM_THREADS": "64"}, {"OMP_NUM_THREADS": "1", "NUMEXPR_NUM_THREADS": "1"}),
        (
            {"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 2},
            ["OMP_NUM_THREADS"],
            {"OMP_NUM_THREADS": "4"},
            {"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": None, "OPENBLAS_NUM_THREADS": "2"},
        ),
    ],
)
def test_which_value_of_a_variable_wins(configured, own, job, expected):
    values = nanny.pre_spawn_variables(configured, own, job)
    assert {name: values.get(name) for name in expected} == expected


@pytest.mark.quick
def test_a_pools_variable_beats_the_drivers_code_which_beats_the_drivers_variable(monkeypatch, tmp_path):
    folder = RunFolder(tmp_path)
    monkeypatch.setenv("DASK_MINE__KEPT", "driver")
    with dask.config.set({"mine": {"kept": "code", "by-pool": "code", "lock": threading.Lock()}, "scheduler": "sync"}):
        dask_config.save(folder, dask_config.set_in_code())
    assert stat.S_IMODE((tmp_path / "dask-config.pickle").stat().st_mode) == 0o600
    monkeypatch.setenv("DASK_MINE__BY_POOL", "pool")
    monkeypatch.setattr(dask.config, "config", in_worker := dask.config.collect_env())
    dask_config.inherit(folder)
    assert in_worker["mine"] == {"kept": "code", "by_pool": "pool"} and "scheduler" not in in_worker
