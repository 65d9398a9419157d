import os
import pickle
import shutil
from pathlib import Path

import msgspec
import pytest

import teamster as tm
from teamster.values import files
from teamster.values.files import Stamp, digest_file, stamp

from support import wait_until, write

pytestmark = pytest.mark.quick


def test_a_file_is_used_like_its_path():
    write("data/a.csv", "1,2")
    file = tm.File("./data/a.csv")
    assert str(file) == os.fspath(file) == f"{file}" == "./data/a.csv"
    assert (file.path, file.name, file.stem, file.suffix) == (Path("data/a.csv"), "a.csv", "a", ".csv")
    with open(file) as one, file.open() as other:
        assert one.read() == other.read() == file.read_text() == file.read_bytes().decode() == "1,2"
    assert tm.File("data") / "a.csv" == file.path


def test_files_compare_by_path_and_survive_pickle():
    assert len({tm.File("a"), tm.File("./a"), tm.File(Path("a"), temporary=True), tm.File("/a")}) == 2
    assert sorted(map(tm.File, ["b", "a.x", "a/z"])) == [tm.File("a/z"), tm.File("a.x"), tm.File("b")]
    assert repr(pickle.loads(pickle.dumps(tm.File("a", temporary=True)))) == "File('a', temporary=True)"


@pytest.mark.parametrize("path", ["", None, 3, ["a"], b"a", "a\0"])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(tm.TeamsterError, match="needs the path of one file"):
        tm.File(path)


def test_a_missing_file_has_no_stamp():
    write("a", "")
    assert stamp("b") is None
    assert stamp("a/b") is None


def test_a_stamp_has_the_size_of_a_tree_and_can_be_stored():
    write("d/a", "12")
    write("d/e/b", "345")
    found = stamp("d")
    assert found.size == 5
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=Stamp) == found


def settled(path):
    wait_until(lambda: files._rest_of_tick(os.stat(path)) <= 0)
    return stamp(path)


def test_an_unchanged_file_keeps_its_stamp_unread(monkeypatch):
    before = settled(write("a", "1"))
    monkeypatch.setattr(files, "_read_through", None)
    assert stamp("a") == before


def test_an_edit_that_restores_size_and_time_changes_the_stamp():
    before, status = settled(write("a", "1")), os.stat("a")
    write("a", "2")
    os.utime("a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert settled("a") != before


@pytest.fixture
def stopped_clock(monkeypatch):
    """Gives a function that makes a file look as it does now, whatever is written to it."""

    def stop(path):
        status, real = os.stat(path), os.stat
        monkeypatch.setattr(os, "stat", lambda asked, **options: status if asked == path else real(asked, **options))
        monkeypatch.setattr(files.time, "time_ns", lambda: status.st_ctime_ns)

    return stop


def test_an_edit_within_one_tick_changes_the_stamp(stopped_clock):
    write("a", "1")
    stopped_clock("a")
    before = stamp("a")
    assert stamp("a") == before
    write("a", "2")
    assert stamp("a") != before


def test_the_stamp_of_a_large_fresh_file_waits_out_the_tick_unread(stopped_clock, monkeypatch):
    os.truncate(write("a", ""), 2**30)
    stopped_clock("a")
    waits = []
    monkeypatch.setattr(files.time, "sleep", waits.append)
    monkeypatch.setattr(files, "_read_through", None)
    assert stamp("a").size == 2**30
    assert waits in ([0.02], [2.0])


@pytest.fixture
def tree():
    write("d/a", "1")
    write("d/e/b", "2")
    write("outside", "3")
    os.symlink("../outside", "d/link")
    os.symlink("nowhere", "d/broken")
    os.symlink("..", "d/e/loop")
    os.mkfifo("d/pipe")


def test_a_tree_counts_the_same_elsewhere_and_with_litter(tree):
    before = digest_file("d")
    os.rename("d", "moved")
    os.utime("moved/a", (0, 0))
    write("moved/__pycache__/a.pyc", "")
    write("moved/.DS_Store", "")
    assert digest_file("moved") == before


@pytest.mark.parametrize(
    "edit",
    [
        lambda: write("d/e/b", "9"),
        lambda: write("d/e/.hidden", ""),
        lambda: write("outside", "9"),
        lambda: os.rename("d/a", "d/c"),
        lambda: os.rename("d/a", "d/e/a"),
        lambda: os.mkdir("d/empty"),
        lambda: shutil.rmtree("d/e"),
    ],
)
def test_any_edit_to_a_tree_changes_its_stamp_and_digest(tree, edit):
    before = stamp("d"), digest_file("d")
    edit()
    assert stamp("d") != before[0]
    assert digest_file("d") != before[1]


def test_digests_never_change_since_stores_keep_them():
    write("d/a", "1" * 3_000_000)
    assert digest_file("d/a").hex() == "0788226324e2fb4c3c15cf04a04a3529"
    assert digest_file("d").hex() == "bb97fa5df292e06402292f0be8a681a5"
