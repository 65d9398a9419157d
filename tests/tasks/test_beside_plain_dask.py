"""Submitted tasks and plain Dask tasks on one worker never hold the same GPU or tag."""

import os
from pathlib import Path

import pytest
from distributed import Client

from support import PATIENCE, wait_until
from support.tasks import hold, lines

pytestmark = pytest.mark.xdist_group("beside plain")


@pytest.fixture(scope="module")
def client(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


def user_of_devices():
    def use(folder, name, release):
        """Enter every device that the task sees, and say which others were there meanwhile."""
        devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        entries = [Path(folder, f"{device} {name}.device") for device in devices]
        for entry in entries:
            entry.touch()
        hold(Path(folder, name), Path(folder, release))
        others = [path.stem for device in devices for path in Path(folder).glob(f"{device} *") if path not in entries]
        for entry in entries:
            entry.unlink()
        return devices, others

    return use


def pass_through(cluster, client):
    """Both schedulers have then had their chance to start what waits."""
    assert cluster.submit(int).result(PATIENCE) == 0
    assert client.submit(int, resources={"scratch": 0.01}, pure=False).result(PATIENCE) == 0


@pytest.mark.parametrize("pinned", [False, True])
def test_each_kind_waits_for_the_gpus_of_the_other(cluster, client, tmp_path, pinned):
    use, gpu = user_of_devices(), cluster.using(gpus=1)
    workers = list(client.nthreads()) if pinned else None
    first = gpu.submit(use, tmp_path, "first", "go")
    wait_until(lambda: lines("first"))
    plain = client.submit(use, tmp_path, "plain", "go on", resources={"GPU": 1}, workers=workers)
    pass_through(cluster, client)
    assert not lines("plain")
    Path("go").touch()
    wait_until(lambda: lines("plain"))
    last = gpu.submit(use, tmp_path, "last", "go")
    pass_through(cluster, client)
    assert not last.running() and not last.done()
    Path("go on").touch()
    assert plain.result(PATIENCE) == (["GPU-4", "GPU-6"], [])
    assert first.result(PATIENCE) == last.result(PATIENCE) == (["GPU-4"], [])


def test_a_cancelled_plain_task_keeps_its_gpus_until_it_has_really_ended(cluster, client, tmp_path):
    use = user_of_devices()
    plain = client.submit(use, tmp_path, "plain", "go", resources={"GPU": 1})
    wait_until(lambda: lines("plain"))
    plain.cancel()
    ours = cluster.using(gpus=1).submit(use, tmp_path, "ours", "plain")
    wait_until(lambda: ours.running() or ours.done())
    cluster.using(fresh=True).submit(int).result(PATIENCE)  # it takes as long to start as that one would
    Path("go").touch()
    assert ours.result(PATIENCE) == (["GPU-4"], [])


def test_a_tag_is_counted_once_for_both(cluster, client, tmp_path):
    plain = client.submit(hold, tmp_path / "plain", tmp_path / "go", resources={"scratch": 1})
    wait_until(lambda: lines("plain"))
    ours = cluster.using(tags={"scratch": 1}).submit(os.path.exists, "go")
    cluster.submit(int).result(PATIENCE)
    assert not ours.running() and not ours.done()
    Path("go").touch()
    assert ours.result(PATIENCE) and plain.result(PATIENCE) is None
