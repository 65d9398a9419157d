"""The folders of an attempt: `output` and `scratch`."""

import os
import signal
import time
from pathlib import Path

import pytest

import teamster as tm
from teamster.worker.scratch import ScratchSpace

from support import wait_until

pytestmark = pytest.mark.xdist_group("folders")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with tm.Cluster("local", site={"cores": 2}, directory=tmp_path_factory.mktemp("cluster")) as shared:
        yield shared


def fill_folders(notes):
    """Write to both folders, and note where they are."""
    here = tm.context()
    assert not any(here.scratch.iterdir())
    (here.scratch / "locked").mkdir()
    (here.scratch / "locked" / "file").touch()
    (here.scratch / "locked").chmod(0o500)
    (here.output / f"part{here.rank}").write_text(str(here.attempt))
    with notes.open("a") as file:
        file.write(f"{here.output}\t{here.scratch}\n")
    return here


def noted(notes):
    lines = notes.read_text().splitlines() if notes.exists() else []
    return [tuple(map(Path, line.split("\t"))) for line in lines]


def test_each_call_of_a_map_has_its_own_folders_and_only_good_outputs_stay(cluster, tmp_path):
    def call(number):
        assert not any(tm.context().output.iterdir())
        if fill_folders(tmp_path / "notes") and number == 19:
            raise ValueError
        return tm.context().output

    results = cluster.map(call, range(20))
    kept = {next(results) for _ in range(19)}
    with pytest.raises(ValueError):
        next(results)
    outputs, scratches = zip(*noted(tmp_path / "notes"), strict=True)
    assert len(set(outputs)) == len(set(scratches)) == 20
    assert {folder for folder in outputs if folder.exists()} == kept and len(kept) == 19
    assert not any(folder.exists() for folder in scratches)


def test_folders_are_made_only_when_asked_for(cluster):
    directory = cluster.submit(lambda: tm.context().directory).result()
    assert list(directory.parent.glob(f"{directory.name}*")) == [directory]


ENDINGS = {
    "exception": lambda: 1 / 0,
    "unpicklable result": lambda: (number for number in range(3)),
    "crash": lambda: os._exit(1),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_retry_starts_in_an_empty_folder_and_the_old_one_is_gone(cluster, tmp_path, ending):
    def call():
        assert not any(tm.context().output.iterdir())
        return ENDINGS[ending]() if fill_folders(tmp_path / "notes").attempt == 1 else None

    cluster.using(retries=1).submit(call).result()
    assert [(out.exists(), scratch.exists()) for out, scratch in noted(tmp_path / "notes")] == [
        (False, False),
        (True, False),
    ]


def test_an_aborted_task_leaves_neither_folder(cluster, tmp_path):
    future = cluster.submit(lambda: fill_folders(tmp_path / "notes") and time.sleep(100))
    wait_until(lambda: noted(tmp_path / "notes"))
    future.abort()
    wait_until(lambda: not any(folder.exists() for folder in noted(tmp_path / "notes")[0]))


@pytest.mark.parametrize("ending", ["exception", "crash"])
def test_the_ranks_of_an_attempt_share_one_output(cluster, tmp_path, ending):
    def call():
        here = fill_folders(tmp_path / "notes")
        wait_until(lambda: len(noted(tmp_path / "notes")) == 2 * here.attempt)
        if (here.attempt, here.rank) == (1, 1):
            ENDINGS[ending]()
        return here.output

    first, second = cluster.using(ranks=2, retries=1).submit(call).result()
    outputs, scratches = zip(*noted(tmp_path / "notes"), strict=True)
    assert outputs[0] == outputs[1] != first == second and not outputs[0].exists()
    assert {file.name: file.read_text() for file in first.iterdir()} == {"part0": "2", "part1": "2"}
    assert len(set(scratches)) == 4 and not any(folder.exists() for folder in scratches)


def test_each_call_on_a_gang_has_a_new_output(cluster):
    with cluster.gang(2) as gang:
        folders = [gang.run(lambda: tm.context().output) for _ in range(2)]
    assert [len(set(of_call)) for of_call in folders] == [1, 1] and folders[0] != folders[1]


def test_the_folders_of_a_lost_worker_are_removed(tmp_path):
    def call():
        if fill_folders(tmp_path / "notes").attempt == 1:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(100)

    with tm.Cluster("local", site={"cores": 1}) as cluster:
        cluster.submit(call).result()
    assert [output.exists() for output, _ in noted(tmp_path / "notes")] == [False, True]
    wait_until(lambda: not noted(tmp_path / "notes")[0][1].exists())


@pytest.mark.quick
def test_a_new_worker_removes_only_the_scratch_of_dead_ones(tmp_path):
    living = ScratchSpace(str(tmp_path))
    dead, starting = Path(f"{living.path}dead"), Path(f"{living.path}starting")
    (dead / "slot0").mkdir(parents=True)
    starting.mkdir()
    for folder in (living.path, dead):
        os.utime(folder, (0, 0))
    new = ScratchSpace(str(tmp_path))
    new.remove_abandoned()
    new.close()
    assert set(tmp_path.glob("teamster-*")) == {Path(living.path), starting}
    living.close()


@pytest.mark.quick
def test_a_scratch_setting_that_cannot_be_used_says_why(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_DISK", raising=False)
    assert "no variable LOCAL_DISK" in ScratchSpace("${LOCAL_DISK}/me").problem
    (tmp_path / "file").touch()
    assert "Not a directory" in ScratchSpace(f"{tmp_path}/file/me").problem
