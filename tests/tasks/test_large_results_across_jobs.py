"""Large results between the jobs of a batch system."""

from concurrent import futures

import pytest

import teamster as tm

from support import wait_until
from support.large import add_one, filled, first, random_array, shared_values, supervisor
from support.tasks import hold, is_running, lines, mark, meet

pytestmark = pytest.mark.slurm
SMALL = {"cores": 1, "memory": "600MB"}


def job_of(*inputs):
    return tm.context().job_id


def test_values_go_from_job_to_job_and_to_the_driver_only_with_the_last(slurm, fetched):
    pools = {"a": tm.Pool(**SMALL, max_jobs=1), "b": tm.Pool(**SMALL, max_jobs=1, idle_timeout="1s")}
    with tm.Cluster("slurm", pools=pools) as cluster:
        a, b = cluster.using(pool="a"), cluster.using(pool="b")
        cluster.scale(1, "a")
        cluster.scale(1, "b")
        passed = b.submit(add_one, a.submit(filled, 1, log="made"))
        left = a.submit(random_array, "made")
        seen = a.submit(first, left).result()
        assert b.submit(first, passed).result() == 2

        cluster.scale(0, "a")
        wait_until(lambda: not cluster.jobs("a"))
        assert (b.submit(first, left).result(), fetched) == (seen, [])

        cluster.adapt("b")
        wait_until(lambda: not cluster.jobs())
        assert sorted(fetched) == ["add_one", "random_array"]
        assert b.submit(first, left).result() == seen
    assert len(lines("made")) == 2


def test_a_call_goes_where_its_input_is_unless_that_worker_is_busy(slurm):
    with tm.Cluster("slurm", pools={"a": tm.Pool(**SMALL)}) as cluster:
        cluster.scale(2)
        made = [cluster.submit(lambda: meet("both", 2, filled(1))) for _ in range(2)]
        futures.wait(made)
        assert made[0].job_id != made[1].job_id
        for each in [*made, *made]:
            assert cluster.submit(job_of, each).result() == each.job_id

        busy = cluster.submit(lambda array: hold("started", "release"), made[0])
        wait_until(lambda: lines("started"))
        assert cluster.submit(job_of, made[0]).result() == made[1].job_id != busy.job_id
        mark("release")


def test_jobs_that_run_one_task_each_hand_its_result_over(slurm):
    with tm.Cluster("slurm", pools={"a": tm.Pool(**SMALL, max_tasks=1, max_jobs=1)}) as cluster:
        made = cluster.submit(random_array, "made")
        added = cluster.using(dedicated=True).submit(add_one, made, "added")
        assert first(added.result()) == first(made.result()) + 1
    assert (len(lines("made")), len(lines("added"))) == (1, 1)


def test_a_job_that_is_kept_forgets_the_values_of_its_last_driver(slurm):
    with tm.Cluster("slurm", pools={"a": tm.Pool(**SMALL)}, keep="2m") as cluster:
        made = cluster.submit(filled, 3)
        worker = cluster.submit(supervisor).result()
    assert first(made.result()) == 3
    wait_until(lambda: not shared_values(worker))
    assert is_running(worker)
