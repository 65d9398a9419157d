import builtins
import errno
import fcntl
import io
import os
import random

import pytest

import teamster as tm
from teamster.store import compaction, value_files

from support.pipelines import Bench, Killed, files_in, layout_of, run

SIZES = [1, 2, 500, 600, 1_100_000]


def blob(size):
    return random.Random(size).randbytes(size)


def define(sizes=SIZES):
    pipeline = tm.Pipeline()
    pipeline.add("joined", b"".join, pipeline.add("blobs", blob, tm.each(sizes)))
    return pipeline


def killed_after(calls):
    def die(bench):
        if len(bench.ran) == calls:
            raise Killed

    with pytest.raises(Killed):
        run(define(), before_call=die)


def assert_whole(pipeline):
    assert pipeline.read("joined") == b"".join(map(blob, SIZES))


@pytest.mark.parametrize("calls", range(len(SIZES) + 1))
def test_what_jobs_stored_is_taken_in_after_their_driver_died(calls):
    killed_after(calls)
    pipeline = define()
    assert len(run(pipeline)) == len(SIZES) + 1 - calls
    assert_whole(pipeline)


def test_a_reader_finds_a_target_that_jobs_finished_after_their_driver_died():
    def finish_and_die(bench):
        if bench.ran:
            bench.before_call = None
            while bench.waiting:
                bench.run_one()
            raise Killed

    run(define([1]))
    with pytest.raises(Killed):
        run(define(), before_call=finish_and_die)
    assert tm.read("blobs") == [blob(size) for size in SIZES]
    run(define([1]))
    assert tm.read("blobs") == [blob(1)]


def test_a_torn_last_record_costs_one_task():
    killed_after(4)
    layout = layout_of(pipeline := define())
    layout.index.unlink()
    segment = next(layout.segments.glob("*slot1"))
    os.truncate(segment, segment.stat().st_size - 3)
    assert run(pipeline) == ["blobs[3]", "blobs[4]", "joined"]
    assert_whole(pipeline)


def test_an_index_cut_off_anywhere_gives_no_wrong_value():
    run(pipeline := define())
    index = layout_of(pipeline).index
    whole = index.read_bytes()
    for length in [len(whole) - 1, *range(0, len(whole), len(whole) // 12)]:
        index.write_bytes(whole[:length])
        try:
            assert_whole(pipeline)
        except tm.TeamsterError as error:
            assert "has not been built" in str(error)
        built = run(pipeline)
        assert length < len(whole) - 1 or not built
        assert_whole(pipeline)


class Disk:
    """Has room for so many more bytes in the store. A write that does not fit is cut short, as on a real one."""

    def __init__(self, monkeypatch, room):
        self.room = room
        disk, real_open = self, io.open

        class Limited(io.FileIO):
            def write(self, data):
                if len(data) and not disk.room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                written = super().write(memoryview(data)[: disk.room])
                disk.room -= written
                return written

        def limited_open(path, mode="r", *args, **kwargs):
            if "/.teamster/" not in str(path) or mode in ("r", "rb"):
                return real_open(path, mode, *args, **kwargs)
            return (io.BufferedRandom if "+" in mode else io.BufferedWriter)(Limited(str(path), mode.replace("b", "")))

        monkeypatch.setattr(builtins, "open", limited_open)
        monkeypatch.setattr(io, "open", limited_open)


@pytest.mark.parametrize("room", [0, 10, 150, 400, 1000, 2000, 3000, 500_000, 1_104_000, 2_000_000])
def test_a_full_disk_is_named_and_only_unfinished_work_is_repeated(room, monkeypatch):
    disk = Disk(monkeypatch, room)
    with pytest.raises(tm.TeamsterError, match="No space left on device"):
        (bench := Bench()).run(pipeline := define())
    finished = {call.info.label for call in bench.ran if call.exception() is None}
    assert not list(layout_of(pipeline).values.glob(".*"))
    disk.room = 2**40
    again = run(pipeline)
    assert not finished & {*again}
    assert len(finished) + len(again) == len(SIZES) + 1
    assert_whole(pipeline)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_no_file_lock_is_needed(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    for module, name in [(fcntl, "flock"), (fcntl, "lockf"), (fcntl, "fcntl"), (os, "lockf"), (os, "link")]:
        monkeypatch.setattr(module, name, refuse)
    run(pipeline := define())
    assert_whole(pipeline)


def test_small_values_cost_no_file_and_segments_are_merged(monkeypatch):
    monkeypatch.setattr(compaction, "_MAX_SEALED", 5)
    run(pipeline := define([0] * 50))
    assert not files_in(layout_of(pipeline).segments)
    for count in range(5, 60, 5):
        run(pipeline := define(range(200, 200 + count)))
        assert len(files_in(layout_of(pipeline).path)) <= 8
    assert pipeline.read("blobs") == [blob(size) for size in range(200, 255)]
    assert run(define(range(200, 205))) == []


def test_the_index_does_not_grow_without_end(monkeypatch):
    monkeypatch.setattr(compaction, "_INDEX_SLACK", 0)
    (pipeline := tm.Pipeline(rerun="always")).add("a", str, tm.each(range(10)))
    sizes = []
    for _ in range(12):
        run(pipeline)
        sizes.append(layout_of(pipeline).index.stat().st_size)
    assert max(sizes) < 3 * sizes[0]


def test_a_newer_format_is_refused_and_left_alone():
    run(pipeline := define([1]))
    (layout_of(pipeline).path / "format.json").write_text('{"format": 2}')
    before = files_in(layout_of(pipeline).path)
    for attempt in (lambda: run(pipeline), pipeline.outdated, lambda: tm.read("blobs")):
        with pytest.raises(tm.TeamsterError, match=r"has format 2, .* Upgrade Teamster"):
            attempt()
    assert files_in(layout_of(pipeline).path) == before


def test_checking_many_branches_takes_no_more_file_calls_than_checking_a_few(monkeypatch):
    def calls_to_check(count):
        run(pipeline := define([200] * count))
        calls = []
        with monkeypatch.context() as patched:
            for module, name in [(os, "stat"), (os, "listdir"), (builtins, "open"), (io, "open")]:
                real = getattr(module, name)
                patched.setattr(module, name, lambda *a, real=real, **k: calls.append(a) or real(*a, **k))
            assert run(pipeline) == []
        return len(calls)

    assert calls_to_check(5) + 10 > calls_to_check(500)


def test_merging_segments_loses_nothing_that_the_file_system_is_slow_to_show(monkeypatch):
    monkeypatch.setattr(compaction, "_MAX_SEALED", 1)
    with monkeypatch.context() as patched:
        patched.setattr(value_files, "_open_whole", lambda path, place: None)
        (pipeline := tm.Pipeline()).add("blobs", blob, tm.each([200, 300, 400]))
        run(pipeline)
    assert pipeline.read("blobs") == [blob(200), blob(300), blob(400)]
