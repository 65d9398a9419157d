import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import as_completed
from pathlib import Path

import pytest

import teamster as tm

from support import PATIENCE, ROOT, shim, wait_until, write
from support.tasks import hold, lines, mark, meet

pytestmark = pytest.mark.slurm
limited = pytest.mark.xdist_group("limited")

COUNT_REFUSALS = '"$real" "$@" || { echo refused >>refusals; exit 1; }'
JOBS_IN_SCRIPT = r"""count=$(( $(sed -n 's/^#SBATCH --array=0-//p' "$1") + 1 ))"""


def whereabouts():
    return tm.context().job_id, os.getpid(), os.environ["SLURM_JOB_CPUS_PER_NODE"]


def array_sizes(slurm):
    return sorted(Counter(job.partition("_")[0] for job in slurm.queue()).values())


def test_scaling_submits_one_array_shrinks_it_in_place_and_replaces_a_dead_element_alone(on_slurm, slurm):
    with on_slurm(queue="closed", max_jobs=None) as cluster:
        cluster.scale(200)
        wait_until(lambda: len(slurm.queue()) == 200)
        cluster.scale(50)
        wait_until(lambda: len(slurm.queue()) == 50)
        assert {job.id: job.state.upper() for job in cluster.jobs()} == slurm.queue()
        assert set(slurm.queue().values()) == {"PENDING"}
        assert len(slurm.calls("sbatch")) == len(slurm.calls("scancel")) == 1

        slurm.run("scancel", min(slurm.queue()))
        wait_until(lambda: array_sizes(slurm) == [1, 49])
        with pytest.raises(TimeoutError, match=r"0 of 50 jobs connected.*pending in slurm"):
            cluster.wait_for_jobs(timeout=0.1)


@pytest.mark.parametrize("told", [True, False], ids=["discovered", "learnt"])
def test_arrays_are_split_at_the_sites_maximum(on_slurm, slurm, told):
    refusal = "sbatch: error: Batch job submission failed: Invalid job array specification"
    slurm.replace("sbatch", f'{JOBS_IN_SCRIPT}; [ $count -le 5 ] || {{ echo {refusal} >&2; exit 1; }}; "$real" "$@"')
    if told:
        slurm.replace("scontrol", '"$real" "$@" | sed "s/^MaxArraySize .*/MaxArraySize = 5/"')
    with on_slurm(queue="closed", max_jobs=12) as cluster:
        cluster.scale(12)
        wait_until(lambda: len(slurm.queue()) == 12)
        assert array_sizes(slurm) == ([2, 5, 5] if told else [3, 3, 3, 3])
        assert len(slurm.calls("sbatch")) == (3 if told else 6)


@limited
def test_a_pool_stays_under_the_limit_that_the_site_tells(on_slurm, slurm):
    slurm.replace("sbatch", COUNT_REFUSALS)
    with on_slurm(queue="limited", max_jobs=10) as cluster:
        futures = [cluster.submit(meet, "meeting", 4, number) for number in range(40)]
        assert sorted(future.result() for future in as_completed(futures, PATIENCE)) == list(range(40))
    assert len(lines("refusals")) <= 3


@limited
def test_two_drivers_under_one_limit_both_finish(slurm):
    script = write(
        "driver.py",
        """
        import teamster as tm
        from support.tasks import meet

        meet("drivers", 2)
        with tm.Cluster("slurm", pools={"cpu": tm.Pool(queue="limited", cores=1, max_jobs=3)}) as cluster:
            print(sum(cluster.using(duration="1m").map(abs, range(40))))
        """,
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    drivers = [subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) for _ in range(2)]
    try:
        assert [driver.communicate(timeout=2 * PATIENCE)[0] for driver in drivers] == [b"780\n"] * 2
    finally:
        for driver in drivers:
            driver.kill()
    assert not slurm.queue()


def test_ten_jobs_come_to_run_together_under_a_limit_of_four_pending(on_slurm, slurm):
    slurm.replace(
        "sbatch",
        f"""{JOBS_IN_SCRIPT}
        pending=$({slurm.real["squeue"]} -h -r -t PD -o %Z | grep -cFx "$PWD")
        [ $((pending + count)) -le 4 ] || {{ echo "sbatch: error: too many pending jobs" >&2; exit 1; }}
        exec "$real" "$@"
        """,
    )
    with on_slurm(max_jobs=10) as cluster:
        futures = [cluster.using(duration="10m").submit(meet, "meeting", 10, number) for number in range(10)]
        assert [future.result(2 * PATIENCE) for future in futures] == list(range(10))
        assert len(slurm.queue()) == 10


def test_requests_that_can_never_pass_fail_at_once(on_slurm, slurm):
    with on_slurm(walltime="30m", options=["--constraint=nowhere"]) as cluster:
        with pytest.raises(tm.NoPoolFits, match="has jobs of at most 30m"):
            cluster.using(duration="1h").submit(int).result(PATIENCE)
        assert not slurm.calls("sbatch")
        with pytest.raises(tm.PoolFailed, match="Invalid feature specification"):
            cluster.submit(int).result(PATIENCE)
    assert len(slurm.calls("sbatch")) == 1


def test_closing_cancels_a_submission_that_is_still_in_flight(on_slurm, slurm):
    slurm.replace("sbatch", 'touch submitting; sleep 1; "$real" "$@" | tee accepted')
    with on_slurm(queue="closed", max_jobs=10) as cluster:
        cluster.scale(10)
        wait_until(Path("submitting").exists)
    assert lines("accepted")


def test_a_pool_follows_scale_and_then_the_demand_without_touching_a_busy_job(on_slurm, slurm):
    slurm.replace("scancel", 'sleep 2; exec "$real" "$@"')
    with on_slurm(queue="closed") as cluster:
        cluster.add_pool("late", cores=1, max_jobs=2, idle_timeout="0s")
        with pytest.raises(tm.ConfigError, match="several pools"):
            cluster.scale(2)
        with pytest.raises(tm.ConfigError, match="max_jobs allows 2"):
            cluster.wait_for_jobs(3, pool="late")
        cluster.scale(2, pool="late")
        cluster.wait_for_jobs(timeout=PATIENCE)
        future = cluster.using(pool="late").submit(hold, "started", "release", "whole")
        wait_until(lambda: lines("started"))
        (busy,) = [job.id for job in cluster.jobs("late") if job.tasks]

        cluster.adapt()
        wait_until(lambda: list(slurm.queue()) == [busy])
        Path("release").touch()
        assert future.result(PATIENCE) == "whole" and len(lines("started")) == 1
        wait_until(lambda: not slurm.queue())
    assert len(slurm.calls("sbatch")) == 1


def test_workers_persist_unless_the_pool_or_the_task_says_otherwise(on_slurm, slurm):
    pools = {"lasting": tm.Pool(cores=2, max_jobs=2), "brief": tm.Pool(cores=1, max_jobs=1, max_tasks=2)}
    with on_slurm(pools) as cluster:

        def run(**resources):
            return cluster.using(pool="lasting", **resources).submit(whereabouts).result(PATIENCE)

        brief = [cluster.using(pool="brief").submit(whereabouts) for _ in range(4)]
        first, second, fresh = run(), run(), run(fresh=True)
        assert first == second
        assert fresh[0] == first[0] and fresh[1] != first[1]

        dedicated, named = run(dedicated=True), run(job_name="my task", options=["--nice=5"])
        assert len({first[0], dedicated[0], named[0]}) == 3
        assert (first[2], dedicated[2]) == ("2", "1")
        assert slurm.run("squeue", "-h", "-j", named[0], "-o", "%j|%y").strip() == "my task|5"
        wait_until(lambda: dedicated[0] not in slurm.queue())
        assert list(Counter(future.result(PATIENCE)[0] for future in brief).values()) == [2, 2]


def test_a_job_is_made_in_the_sites_own_way_and_as_the_script_shows(on_slurm, slurm, tmp_path):
    submit = shim(tmp_path, "submit", 'cp "$2" submitted.sh; echo "$1" >flag; exec sbatch "$2"')
    python = shim(tmp_path, "interpreter", f'FROM_PYTHON=python exec {sys.executable} "$@"')
    template = write(
        "job.j2",
        """
        #!/bin/bash
        {{ directives }}
        #SBATCH --constraint=standard
        export FROM_TEMPLATE={{ cores }}
        {{ setup }}
        exec {{ command }}
        """,
    )
    with on_slurm(
        site={"commands": {"sbatch": [str(submit), "--project=x"]}},
        memory="400MB",
        setup=["export FROM_SETUP=$((6 * 7))"],
        env={"FROM_ENV": "it's $HOME"},
        python=str(python),
        options=["--account=science"],
        skip_options=["--mem"],
        template=str(template),
    ) as cluster:
        names = ["FROM_SETUP", "FROM_ENV", "FROM_PYTHON", "FROM_TEMPLATE"]
        assert list(cluster.map(os.getenv, names)) == ["42", "it's $HOME", "python", "1"]
        (job,) = slurm.queue()
        assert slurm.run("squeue", "-h", "-j", job, "-o", "%a %f %m").split() == ["science", "standard", "512M"]
        tag = slurm.run("squeue", "-h", "-j", job, "-o", "%k").strip()
        assert cluster.script().replace(f"{tag[:-1]}0", tag) == Path("submitted.sh").read_text()
    assert lines("flag") == ["--project=x"]


def run_for_ten_seconds(number):
    mark("starts", number)
    time.sleep(10)
    return tm.context().job_id


@pytest.mark.slow
def test_three_minutes_of_tasks_on_one_minute_jobs_each_run_once(on_slurm):
    with on_slurm(walltime="1m", max_jobs=2) as cluster:
        jobs = list(cluster.map(run_for_ten_seconds, range(18)))
    assert sorted(map(int, lines("starts"))) == list(range(18))
    assert len(set(jobs)) >= 4
