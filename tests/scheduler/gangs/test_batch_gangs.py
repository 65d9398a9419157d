"""Gangs and jobs of several nodes, on the batch systems."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import teamster as tm

from support import python, ranks, shim, wait_until, write
from support.tasks import is_running, meet

large = pytest.mark.xdist_group("large")
LAST_IN_LINE = ["--nice=10000"]  # so that a large job, while it waits, keeps no other test's from starting


def narrow(**settings):
    """One rank to a node: several nodes, and little of the testbed."""
    return {"narrow": tm.Pool(max_cores=1, **settings)}


def wait_for_ranks(folder, count):
    return wait_until(lambda: len(found := ranks.pids(folder)) == count and found)


@large
@pytest.mark.slurm
def test_twelve_ranks_of_two_cores_are_one_job_on_three_nodes(slurm, tmp_path):
    with tm.Cluster("slurm") as cluster:
        with cluster.gang(12, cores=2, options=LAST_IN_LINE) as gang:
            [job] = slurm.queue()
            assert slurm.run("squeue", "-h", "-j", job, "-o", "%D %C").split() == ["3", "24"]
            nodes = slurm.run("scontrol", "show", "hostnames", slurm.run("squeue", "-h", "-j", job, "-o", "%N").strip())
            places = gang.run(ranks.hang, tmp_path / "ranks", 0)
            assert gang.run(ranks.add_up_ranks)[0] == sum(range(12))
        assert slurm.queue() == {}
    assert places[0]["hosts"] == nodes.split()
    assert [(place["rank"], place["node"], place["local_rank"], place["cores"]) for place in places] == [
        (rank, nodes.split()[rank // 4], rank % 4, 2) for rank in range(12)
    ]
    assert len(slurm.calls("sbatch")) == 1


@large
@pytest.mark.slurm
def test_four_ranks_with_a_gpu_each_span_two_nodes(slurm):
    with tm.Cluster("slurm", pools={"gpu": tm.Pool(queue="gpu")}) as cluster:
        places = cluster.using(ranks=4, gpus=1, options=LAST_IN_LINE).submit(ranks.place).result()
    assert [(place["node"], place["gpus"], place["CUDA_VISIBLE_DEVICES"]) for place in places] == [
        (node, [device], device) for node in ("g1", "g2") for device in "01"
    ]


@pytest.mark.slurm
def test_giving_up_the_wait_tells_the_reason_and_cancels_the_job(slurm):
    with tm.Cluster("slurm", pools={"closed": tm.Pool(queue="closed")}) as cluster, ThreadPoolExecutor() as threads:
        patient = cluster.gang(2)
        opening = threads.submit(patient.open)
        wait_until(lambda: "PartitionDown" in cluster.why())
        [first] = slurm.queue()
        with pytest.raises(TimeoutError, match=r"not there after 5s: .*PartitionDown"):
            cluster.gang(2, wait="5s").open()
        assert list(slurm.queue()) == [first]
        patient.close()
        assert opening.exception() is not None
        assert slurm.queue() == {}


@pytest.mark.slurm
def test_a_job_cancelled_while_it_waits_is_replaced_and_ctrl_c_cancels_that(slurm):
    def interrupt():
        try:
            first = wait_until(slurm.queue)
            slurm.cancel_all()
            wait_until(lambda: slurm.queue().keys() - first.keys())
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with tm.Cluster("slurm", pools={"closed": tm.Pool(queue="closed")}) as cluster, ThreadPoolExecutor() as threads:
            with pytest.raises(KeyboardInterrupt):
                interruption = threads.submit(interrupt)
                cluster.gang(2).open()
            interruption.result()
            assert slurm.queue() == {}
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.slurm
def test_no_rank_starts_before_all_can_and_a_killed_one_is_named(slurm, tmp_path):
    gate = tmp_path / "gate"
    late = shim(tmp_path, "late", f'[ $SLURM_PROCID = 0 ] || until [ -e {gate} ]; do sleep 0.1; done\nexec "$@"\n')
    site = {"launcher": f"srun --ntasks={{nodes}} --kill-on-bad-exit=1 {late}"}
    with tm.Cluster("slurm", pools=narrow(), site=site) as cluster:
        call = cluster.using(ranks=2).submit(ranks.hang, tmp_path / "ranks")
        wait_until(lambda: "still assembling" in cluster.why())
        assert not call.running() and not (tmp_path / "ranks").exists()
        gate.touch()
        running = wait_for_ranks(tmp_path / "ranks", 2)
        os.kill(running[1], signal.SIGKILL)
        with pytest.raises(tm.TaskDied, match=r"^rank 1 of hang crashed .*SIGKILL"):
            call.result()
        assert not is_running(running[0])
        wait_until(lambda: not slurm.queue())


@pytest.mark.slurm
def test_a_held_gang_ends_with_its_job(slurm, tmp_path):
    with tm.Cluster("slurm", pools=narrow()) as cluster, ThreadPoolExecutor() as threads:
        with cluster.gang(2) as gang:  # between calls
            gang.run(int)
            slurm.cancel_all()
            wait_until(lambda: not cluster.jobs())
            with pytest.raises(tm.TaskDied, match=r"(?s)cancelled.*open another gang"):
                gang.run(int)
        with cluster.gang(2) as gang:  # one node, during a call
            worker = gang[1].submit(os.getppid).result()
            call = threads.submit(gang.run, ranks.hang, tmp_path / "ranks")
            running = wait_for_ranks(tmp_path / "ranks", 2)
            os.kill(worker, signal.SIGKILL)
            with pytest.raises(
                tm.TaskDied, match=rf"(?s)^rank 1 of hang was lost.*connection to its worker.* on {gang.hosts[1]}"
            ):
                call.result()
        assert slurm.queue() == {} and not any(map(is_running, running))
    assert len(slurm.calls("sbatch")) == 2


@pytest.mark.slurm
def test_a_task_with_ranks_moves_to_a_new_job_when_its_own_is_cancelled_but_retries_in_place(slurm, tmp_path):
    with tm.Cluster("slurm") as cluster:
        call = cluster.using(ranks=2, retries=1).submit(ranks.fail_after_a_hang, tmp_path / "ranks")
        wait_for_ranks(tmp_path / "ranks", 2)
        slurm.cancel_all()
        assert [place["attempt"] for place in call.result()] == [3, 3]
        wait_until(lambda: not slurm.queue())
    assert len(slurm.calls("sbatch")) == 2


@pytest.mark.slurm
def test_the_time_for_assembly_starts_with_the_job_and_is_bounded(slurm, tmp_path):
    stuck = shim(tmp_path, "stuck", '[ $SLURM_PROCID = 0 ] || exec sleep 1000\nexec "$@"\n')
    site = {"launcher": f"srun --ntasks={{nodes}} {stuck}", "start_timeout": "1h"}
    with tm.Cluster("slurm", pools=narrow(), site=site) as cluster, ThreadPoolExecutor() as threads:
        opening = threads.submit(cluster.gang(2).open)
        wait_until(lambda: "still assembling" in cluster.why())
        # The clock is moved rather than waited for, since a loaded machine could miss any short timeout.
        [job] = cluster._driver.session.scheduler.registry.jobs
        job.submission.made -= 7200
        assert "still assembling" in cluster.why()
        job.started -= 7200
        with pytest.raises(tm.PoolFailed, match=r"only 1 of the 2 workers .*`start_timeout`"):
            opening.result()
        assert slurm.queue() == {}


@pytest.mark.slurm
def test_jobs_that_always_break_while_assembling_are_not_replaced_for_ever(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("teamster.fleet.timing.START_FAILURES", 2)
    gate = f"{tmp_path}/gate.$SLURM_JOB_ID"
    body = f'[ $SLURM_PROCID = 0 ] && exec "$@"\nuntil [ -e {gate} ]; do sleep 0.1; done\necho bad node >&2; exit 1\n'
    site = {"launcher": f"srun --ntasks={{nodes}} --kill-on-bad-exit=1 {shim(tmp_path, 'bad', body)}"}

    def break_the_second_node():
        for job in cluster.jobs():
            if job.state == "running":
                (tmp_path / f"gate.{job.id}").touch()
        return call.done()

    with tm.Cluster("slurm", pools=narrow(), site=site) as cluster:
        call = cluster.using(ranks=2).submit(int)
        wait_until(break_the_second_node)
        with pytest.raises(tm.PoolFailed, match=r"(?s)before all their workers connected.*bad node"):
            call.result()
    assert len(slurm.calls("sbatch")) in (2, 3)  # a replacement may be ordered while the second job is still ending


@large
@pytest.mark.slurm
def test_a_pool_of_four_nodes_runs_ordinary_tasks_on_all_of_them(slurm, tmp_path):
    def meet_and_tell(_):
        meet(tmp_path / "meeting", 4)
        return tm.context().hosts[0], tm.context().job_id

    with tm.Cluster("slurm", pools={"wide": tm.Pool(nodes=4, cores=1)}) as cluster:
        places = list(cluster.map(meet_and_tell, range(4)))
    assert sorted(node for node, _ in places) == ["c1", "c2", "c3", "c4"]
    assert len({job for _, job in places}) == len(slurm.calls("sbatch")) == 1


@pytest.mark.slurm
def test_a_pipeline_has_branches_then_a_gang_then_a_local_step_and_skips_them_next_time(slurm):
    write("teamster.toml", 'backend = "slurm"\n[pools.narrow]\nmax_cores = 1\nmax_jobs = 1')
    write(
        "script.py",
        """
        import os
        import teamster as tm

        def noted(step, value):
            with open("steps", "a") as file:
                print(step, "SLURM_JOB_ID" in os.environ, file=file)
            return value

        pipeline = tm.Pipeline()
        squares = pipeline.add("squares", lambda n: noted("branch", n * n), tm.each([1, 2, 3]))
        parts = pipeline.add("parts", lambda all: noted("rank", sum(all) + tm.context().rank), squares).using(ranks=2)
        pipeline.add("total", lambda parts: noted("local", parts), parts).using(pool="driver")
        pipeline.run()
        """,
    )
    steps = ["branch True"] * 3 + ["rank True"] * 2 + ["local False"]
    python("script.py")
    assert (tm.read("total"), (slurm.folder / "steps").read_text().splitlines()) == ([14, 15], steps)
    submitted = slurm.calls("sbatch")
    python("script.py")
    assert ((slurm.folder / "steps").read_text().splitlines(), slurm.calls("sbatch")) == (steps, submitted)


@pytest.mark.sge
def test_a_gang_spans_grid_engine_nodes_through_qrsh():
    # The testbed has one host, so two nodes are refused unless a raw option hides the queue from that check.
    with tm.Cluster("sge", pools=narrow(options=["-q cpu.q"]), site={"multi_node_environment": "mpi"}) as cluster:
        with cluster.gang(2) as gang:
            places = gang.run(ranks.place)
            assert gang.run(ranks.add_up_ranks) == [1, None]
        assert cluster.jobs() == []
    assert [place["node"] for place in places] == places[0]["hosts"]
    assert [place["local_rank"] for place in places] == [0, 0]


@pytest.mark.htcondor
def test_htcondor_refuses_a_gang_that_needs_several_nodes():
    with tm.Cluster("htcondor", pools=narrow()) as cluster:
        with pytest.raises(tm.NoPoolFits, match="would need jobs of 2 nodes, and this backend cannot span nodes"):
            cluster.gang(2).open()
        assert cluster.jobs() == []
