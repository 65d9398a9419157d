import os
import sys
import time
from pathlib import Path

import pytest

import teamster as tm

from support import wait_until
from support.tasks import hold, lines, mark, meet

pytestmark = pytest.mark.xdist_group("placement")


def crowd(folder, together):
    """The most tasks that this one saw running, once `together` had met."""
    (here := folder / "running").mkdir(exist_ok=True)
    (own := here / str(os.getpid())).touch()
    meet(folder / "met", together)
    time.sleep(0.1)
    seen = len(os.listdir(here))
    own.unlink()
    return seen


@pytest.mark.parametrize(
    ("request_", "together"),
    [({}, 4), ({"cores": 2}, 2), ({"memory": "1300MB"}, 3), ({"gpus": 1}, 2), ({"tags": {"scratch": 1}}, 1)],
    ids=str,
)
def test_tasks_are_packed_by_what_they_ask_for(cluster, tmp_path, request_, together):
    assert max(cluster.using(**request_).map(crowd, [tmp_path] * 6, [together] * 6)) == together


def test_each_task_has_its_own_gpus_out_of_the_jobs_in_a_new_process(cluster, tmp_path):
    def devices(count):
        return meet(tmp_path / f"met{count}", count, (os.environ["CUDA_VISIBLE_DEVICES"], tm.context().gpus))

    assert sorted(cluster.using(gpus=1).map(devices, [2, 2])) == [("GPU-4", ["GPU-4"]), ("GPU-6", ["GPU-6"])]
    assert cluster.using(gpus=2).submit(devices, 1).result()[0] == "GPU-4,GPU-6"
    assert cluster.submit(devices, 1).result() == ("", [])
    assert len(set(cluster.using(gpus=2).map(lambda _: os.getpid(), range(2)))) == 2
    assert len(set(cluster.using(gpus=2, fresh=False).map(lambda _: os.getpid(), range(2)))) == 1


def test_libraries_get_as_many_threads_as_the_task_has_cores(cluster):
    def threads():
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        return os.environ["OMP_NUM_THREADS"], {pool["num_threads"] for pool in threadpool_info()}

    assert cluster.submit(threads).result() == ("1", {1})
    assert cluster.using(cores=2).submit(threads).result() == ("2", {min(2, len(os.sched_getaffinity(0)))})


def test_requests_merge_field_by_field_and_the_context_tells_them(cluster):
    @tm.task(cores=2, memory="1GB")
    def describe():
        here = tm.context()
        return here.cores, here.memory, here.pool

    assert cluster.submit(describe).result() == (2, 2**30, "local")
    assert cluster.using(pool="disk").using(memory="2GB").submit(describe).result() == (2, 2**31, "disk")
    assert cluster.submit(lambda: tm.context().memory).result() == 2**30, "its cores' share"
    assert describe() == (1, None, "driver")


def test_more_than_the_machine_has_is_cut_down_with_a_warning(cluster):
    with pytest.warns(UserWarning, match="asks for 64 cores, 1TB, but this machine has 4 cores and 4GB"):
        assert cluster.using(cores=64, memory="1TB").submit(tm.context).result().cores == 4


def test_calls_have_seeds_and_directories_of_their_own(cluster):
    seeds = list(cluster.map(lambda _: tm.context().seed, range(5000)))
    assert len(set(seeds)) == 5000 and max(seeds) < 2**32
    folders = list(cluster.map(lambda _: tm.context().directory, range(3)))
    assert len(set(folders)) == 3 and all(folder.is_dir() for folder in folders)


def test_a_task_can_start_processes_and_a_slot_never_imports_dask(cluster):
    def in_pool():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, [-1, -2]), [name for name in ("distributed", "dask", "asyncio") if name in sys.modules]

    assert cluster.using(fresh=True).submit(in_pool).result() == ([1, 2], [])


def test_priority_goes_first_then_started_chains_then_the_oldest(cluster):
    whole = cluster.using(cores=4)
    gate = whole.submit(hold, "started", "go", "chain")
    wait_until(lambda: lines("started"))
    futures = [whole.submit(mark, "order", "old"), whole.submit(lambda: mark("order", "new"))]
    futures += [whole.submit(mark, "order", gate), whole.using(priority=1).submit(mark, "order", "urgent")]
    cluster.jobs()  # the driver has them all now
    Path("go").touch()
    for future in futures:
        future.result()
    assert lines("order") == ["urgent", "chain", "old", "new"]


def test_a_stream_of_small_tasks_does_not_starve_a_large_one(cluster):
    small = [cluster.submit(time.sleep, 0.05 + 0.03 * n) for n in range(8)]
    large = cluster.using(cores=4).submit(int)

    def keep_the_stream_going():
        small.extend(cluster.submit(time.sleep, 0.11) for _ in range(12 - sum(not f.done() for f in small)))
        return large.done()

    wait_until(keep_the_stream_going)
    assert large.result() == 0
    for future in small:
        future.abort()


def test_tasks_go_past_one_that_waits_only_for_a_gpu(cluster):
    gpu = cluster.using(gpus=2)
    first, second = gpu.submit(hold, "started", "go"), gpu.submit(int)
    assert cluster.submit(mark, "go").result() is first.result()
    assert second.result() == 0


def test_output_goes_to_a_log_or_also_to_the_driver(cluster, capsys):
    cluster.submit(print, "quiet").result()
    cluster.using(echo=True).submit(print, "one\ntwo").result()
    assert capsys.readouterr().out == "[print] one\n[print] two\n"


def test_scale_needs_a_number():
    with tm.Cluster() as cluster, pytest.raises(tm.ConfigError, match="give a number of jobs"):
        cluster.scale(None)
