"""Gangs as processes of one machine: order, state, and every way in which a rank can fail."""

import os
import signal
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import pytest

import teamster as tm

from support import ranks, wait_until
from support.tasks import hold, is_running, lines

pytestmark = pytest.mark.xdist_group("local gangs")

DEATHS = [
    ("sys.exit", "crash", r"called sys\.exit\(3\)"),
    ("_exit", "crash", "exited with status 0"),
    ("segfault", "crash", "SIGSEGV"),
    ("kill", "crash", "SIGKILL"),
    ("memory", "memory", "ran out of memory"),
]


def wait_for_ranks(folder, count):
    return wait_until(lambda: len(found := ranks.pids(folder)) == count and found)


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_running, pids)))


def test_ranks_know_their_place_and_can_meet_at_the_master_port(cluster):
    with cluster.gang(3) as gang:
        places = gang.run(ranks.place)
        assert gang.run(ranks.add_up_ranks) == [3, None, None]
        assert [place["hosts"] for place in places] == [gang.hosts] * 3
    for rank, place in enumerate(places):
        assert (place["rank"], place["local_rank"], place["size"]) == (rank, rank, 3)
        assert (place["RANK"], place["LOCAL_RANK"], place["WORLD_SIZE"]) == (str(rank), str(rank), "3")
    wait_until_gone([place["pid"] for place in places])


def test_ranks_keep_their_process_state_and_gpus(cluster):
    with cluster.gang(2, gpus=1) as gang:
        first = gang.run(ranks.place)
        gang[-1].submit(ranks.keep, "mine")
        assert gang.run(ranks.keep, "all") == [["all"], ["mine", "all"]]
        assert gang.run(ranks.place) == first
    assert [place["CUDA_VISIBLE_DEVICES"] for place in first] == ["GPU-4", "GPU-6"]


def test_a_call_that_waits_for_a_future_is_not_overtaken_and_holds_up_no_other_rank(cluster):
    late, failing, dropped = Future(), Future(), Future()
    with cluster.gang(2) as gang:
        calls = [gang[0].submit(ranks.keep, value) for value in (late, failing, dropped, "plain")]
        relayed = gang[1].submit(ranks.keep, cluster.submit(abs, -7))
        assert relayed.result() == [7]
        assert not any(call.done() or call.running() for call in calls)
        failing.set_exception(KeyError("no argument"))
        assert calls[2].cancel()
        late.set_result("late")
        assert calls[3].result() == ["late", "plain"]
        assert isinstance(calls[1].exception(), KeyError)
        assert gang[1].submit(ranks.keep, calls[0]).result() == [7, ["late"]]


def test_an_exception_stops_the_other_ranks_and_all_start_afresh(cluster, tmp_path):
    with cluster.gang(3) as gang:
        gang.run(ranks.keep, "old")
        with pytest.raises(ValueError, match="boom") as caught:
            gang.run(ranks.fail, tmp_path, "raise")
        assert any("raised by rank 1 of fail" in note for note in caught.value.__notes__)
        assert gang.run(ranks.keep, "new") == [["new"]] * 3
        assert not any(map(is_running, ranks.pids(tmp_path)))


@pytest.mark.parametrize("held", [True, False], ids=["gang", "task"])
@pytest.mark.parametrize(("how", "cause", "words"), DEATHS, ids=[death[0] for death in DEATHS])
def test_a_death_names_its_rank_and_cause_and_stops_the_others(cluster, tmp_path, held, how, cause, words):
    with pytest.raises(tm.TaskDied, match=f"^rank 1 of fail .*{words}") as caught:
        if held:
            with cluster.gang(2, memory="100MB") as gang:
                gang.run(ranks.fail, tmp_path, how)
        else:
            cluster.using(ranks=2, memory="100MB", grow=False).submit(ranks.fail, tmp_path, how).result()
    assert caught.value.cause == cause
    assert not is_running(ranks.pids(tmp_path)[0])


def test_the_rank_that_died_is_blamed_and_not_the_one_that_missed_it(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("teamster.scheduler.gangs.reservation.GRACE", 60)  # the death ends it
    with pytest.raises(tm.TaskDied, match=r"^rank 1 .*SIGTERM"):
        cluster.using(ranks=2).submit(ranks.raise_when_bereft, tmp_path).result()


def test_a_timeout_stops_the_gang(cluster):
    with pytest.raises(tm.TaskDied, match=r"^rank \d of sleep timed out"):
        cluster.using(ranks=2, timeout="1s").submit(time.sleep, 1000).result()


def test_a_rank_that_dies_between_calls_is_not_silently_replaced(cluster):
    with cluster.gang(2) as gang:
        gang.run(ranks.keep, "old")
        victim = gang[1].submit(os.getpid).result()
        os.kill(victim, signal.SIGKILL)
        wait_until_gone([victim])
        with pytest.raises(tm.TaskDied, match=r"^rank 1 .*SIGKILL"):
            gang.run(ranks.keep)
        assert gang.run(ranks.keep) == [[], []]


@pytest.mark.parametrize("held", [True, False], ids=["gang", "task"])
@pytest.mark.parametrize("how", ["raise", "segfault"])
def test_a_retry_restarts_every_rank(cluster, tmp_path, held, how):
    if held:
        with cluster.gang(2, retries=1) as gang:
            places = gang.run(ranks.fail, tmp_path, how)
    else:
        places = cluster.using(ranks=2, retries=1).submit(ranks.fail, tmp_path, how).result()
    assert [place["attempt"] for place in places] == [2, 2]
    assert {place["pid"] for place in places}.isdisjoint(ranks.pids(tmp_path))


def test_retries_run_out(cluster, tmp_path):
    with cluster.gang(2, retries=1) as gang, pytest.raises(ValueError, match="boom"):
        gang.run(ranks.fail, tmp_path, "raise", attempts=5)
    assert [len(ranks.pids(tmp_path, attempt)) for attempt in (1, 2, 3)] == [2, 2, 0]


def test_one_ranks_exception_costs_no_state_while_the_others_are_idle(cluster):
    with cluster.gang(2) as gang:
        gang.run(ranks.keep, 1)
        failed, following = gang[0].submit(ranks.boom), gang[0].submit(ranks.keep, 2)
        assert isinstance(failed.exception(), ValueError)
        assert following.result() == [1, 2]
        assert gang.run(ranks.keep) == [[1, 2], [1]]


@pytest.mark.parametrize(("how", "kind"), [("raise", ValueError), ("kill", tm.TaskDied)])
def test_one_ranks_failure_ends_the_calls_that_run_and_wait_on_others(cluster, tmp_path, how, kind):
    with cluster.gang(2) as gang:
        bystander, queued = gang[0].submit(ranks.fail, tmp_path, how), gang[0].submit(ranks.keep, "stale")
        assert isinstance(gang[1].submit(ranks.fail, tmp_path, how).exception(), kind)
        for call in (bystander, queued):
            with pytest.raises(tm.TeamsterError, match="rank 1"):
                call.result()
        assert gang.run(ranks.keep) == [[], []]


def test_an_aborted_call_restarts_the_gang_and_later_calls_run(cluster, tmp_path):
    with cluster.gang(2) as gang:
        aborted, bystander = (member.submit(ranks.hang, tmp_path) for member in gang)
        old = wait_for_ranks(tmp_path, 2)
        assert aborted.abort()
        assert set(gang.run(os.getpid)).isdisjoint(old)
        assert "was aborted" in str(bystander.exception())
        assert not any(map(is_running, old))


def test_an_abort_at_any_moment_leaves_a_gang_that_works(cluster):
    with cluster.gang(2) as gang:
        for pause in (0, 0.001, 0.004, 0.016, 0.1):
            call = gang[1].submit(time.sleep, 1000)
            time.sleep(pause)
            call.abort()
            assert gang.run(abs, -1) == [1, 1]


def test_a_task_with_ranks_can_be_aborted_at_any_moment_and_frees_its_cores(cluster, tmp_path):
    for pause in (0, 0.001, 0.004, 0.016):
        call = cluster.using(ranks=2, cores=2).submit(time.sleep, 1000)
        time.sleep(pause)
        call.abort()
    call = cluster.using(ranks=2, cores=2).submit(ranks.hang, tmp_path)
    running = wait_for_ranks(tmp_path, 2)
    call.abort()
    assert cluster.using(cores=4).submit(abs, -1).result() == 1
    assert not any(map(is_running, running))


def test_ctrl_c_stops_a_call_and_the_gang_stays_usable(cluster, tmp_path):
    def interrupt():
        wait_for_ranks(tmp_path, 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with cluster.gang(2) as gang, ThreadPoolExecutor() as threads:
            with pytest.raises(KeyboardInterrupt):
                threads.submit(interrupt)
                gang.run(ranks.hang, tmp_path)
            assert set(gang.run(os.getpid)).isdisjoint(ranks.pids(tmp_path))
    finally:
        signal.signal(signal.SIGINT, before)


def test_leaving_waits_for_calls_and_closing_cancels_them(cluster, tmp_path):
    with cluster.gang(2) as gang:
        awaited = gang[0].submit(time.sleep, 0.2)
    assert awaited.result(0) is None
    with pytest.raises(RuntimeError, match="not open"):
        gang.run(int)

    gang.open()
    calls = [member.submit(ranks.hang, tmp_path) for member in gang] + [gang[0].submit(abs, Future())]
    running = wait_for_ranks(tmp_path, 2)
    gang.close()
    gang.close()
    assert all(call.cancelled() for call in calls)
    assert not any(map(is_running, running))


def test_a_gang_that_waits_holds_nothing_and_gives_up_in_time(cluster, tmp_path):
    blocker = cluster.using(gpus=1).submit(hold, tmp_path / "started", tmp_path / "release")
    wait_until(lambda: lines(tmp_path / "started"))
    with pytest.raises(TimeoutError, match=r"a gang of 2 ranks was not there after .*no room"):
        cluster.gang(2, gpus=1, wait=0.2).open()
    assert cluster.using(gpus=1).submit(abs, -1).result() == 1
    (tmp_path / "release").touch()
    blocker.result()


def test_gangs_that_compete_take_turns(cluster, tmp_path):
    calls = [cluster.using(ranks=3).submit(ranks.hang, tmp_path / str(n), 0) for n in range(2)]
    assert [len(call.result()) for call in calls] == [3, 3]
    assert list(cluster.using(ranks=2).map(abs, [-1, -2])) == [[1, 1], [2, 2]]


def test_output_is_marked_by_rank_or_stays_in_the_logs(cluster, capsys):
    cluster.using(ranks=2).submit(ranks.greet).result()
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] hello from 0", "[rank 1] hello from 1"]
    with cluster.gang(2, echo=False) as gang:
        gang.run(print, "only in the logs")
    assert capsys.readouterr().out == ""
    assert sum(log.read_text().count("only in the logs") for log in cluster._driver.folder.logs.iterdir()) == 2


def test_what_a_gang_cannot_honour_is_refused(cluster):
    with pytest.raises(tm.NoPoolFits, match="2 GPUs"):
        cluster.gang(3, gpus=1).open()
    with pytest.raises(tm.ConfigError, match="ranks"):
        cluster.gang(0)
    with pytest.raises(tm.ConfigError, match="leave out ranks="):
        cluster.gang(2, ranks=3)
    with cluster.gang(2) as gang:
        with pytest.raises(tm.ConfigError, match=r"cluster\.gang\(n, memory='1GB'\)"):
            gang.run(ranks.place, memory="1GB")
        with pytest.raises(tm.ConfigError, match="asks for 2 cores"):
            gang.run(tm.task(os.getpid, cores=2))
        with pytest.raises(tm.ConfigError, match="from rank 0"):
            gang[1].submit(tm.mpi, "true")
        with pytest.raises(IndexError, match="0 to 1"):
            gang[2]


def test_a_lost_worker_ends_the_gang_but_not_the_cluster_and_closing_the_cluster_ends_any(tmp_path):
    with tm.Cluster("local", site={"cores": 2}) as cluster, ThreadPoolExecutor() as threads:
        with cluster.gang(2) as gang:
            os.kill(gang[0].submit(os.getppid).result(), signal.SIGKILL)
            for _ in range(2):
                with pytest.raises(tm.TaskDied, match="open another gang"):
                    gang.run(int)
        with cluster.gang(2) as gang:
            call = threads.submit(gang.run, ranks.hang, tmp_path / "ranks")
            running = wait_for_ranks(tmp_path / "ranks", 2)
            cluster.close()
            assert isinstance(call.exception(), CancelledError)
    wait_until_gone(running)


def test_a_worker_that_falls_silent_cannot_hold_up_a_gangs_end(tmp_path, monkeypatch):
    monkeypatch.setattr("teamster.scheduler.gangs.reservation.SILENCE", 0.5)
    with tm.Cluster("local", site={"cores": 2, "reconnect_timeout": "4s"}) as cluster, cluster.gang(2) as gang:
        worker = gang[0].submit(os.getppid).result()
        call = gang[0].submit(hold, tmp_path / "started", tmp_path / "never")
        wait_until(lambda: lines(tmp_path / "started"))
        os.kill(worker, signal.SIGSTOP)
        call.abort()
        with pytest.raises(tm.TaskDied, match="open another gang"):
            gang.run(int)
    wait_until_gone([worker, *lines(tmp_path / "started")])
