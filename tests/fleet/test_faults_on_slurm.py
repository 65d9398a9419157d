"""Jobs that never connect, and a batch system that misbehaves. No task may be lost, and no job left."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import teamster as tm
from teamster.fleet import timing
from teamster.model.errors import TeamsterWarning

from support import PATIENCE, wait_until, write
from support.tasks import hold, lines

pytestmark = [pytest.mark.slurm, pytest.mark.filterwarnings("ignore::teamster.model.errors.TeamsterWarning")]

TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
UNREACHABLE = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(timing, "DOUBT", 1.0)
    monkeypatch.setattr(timing, "LISTING_LAG", 3.0)
    monkeypatch.setattr(timing, "LONGEST_BACKOFF", 1.0)
    monkeypatch.setattr(timing, "SLOWEST_POLL", 1.0)


def after_polls(slurm, count):
    """Wait until the fleet has taken in so many more."""
    goal = len(slurm.calls("squeue")) + count + 1
    wait_until(lambda: len(slurm.calls("squeue")) >= goal)


def failure_of(future):
    error = future.exception(PATIENCE)
    assert isinstance(error, tm.PoolFailed), error
    return str(error)


# Submitting


def test_jobs_are_followed_whatever_the_submit_command_prints(on_slurm, slurm):
    banner = "echo 'Project 4711: 83% used'"
    ways = [
        f'{banner}; "$real" "$@"; {banner}',
        f'{banner} >&2; "$real" "$@"; {banner} >&2',
        '"$real" "$@" | sed "s/.* //"',
        'echo 4711; "$real" --parsable "$@"',
        '"$real" "$@" >/dev/null',
        f'"$real" "$@" >/dev/null; {TIMED_OUT}',
        '"$real" --parsable "$@"; echo "cannot write the usage log" >&2; exit 1',
    ]
    with on_slurm(queue="closed", max_jobs=None) as cluster:
        for number, way in enumerate(ways, 1):
            slurm.replace("sbatch", f'case "$*" in *--parsable*) exit 1;; esac; {way}')
            cluster.scale(count := 2 * number)
            wait_until(lambda count=count: [job.state for job in cluster.jobs()] == ["pending"] * count)
            assert {job.id for job in cluster.jobs()} == slurm.queue().keys()
    assert len(slurm.calls("sbatch")) == len(ways)


@pytest.mark.parametrize("job_name", [None, "mine"])
def test_only_the_tag_decides_what_is_cancelled_though_the_listing_is_old(on_slurm, slurm, job_name):
    other = slurm.run("sbatch", "--parsable", "-p", "closed", "-J", "mine", "--wrap", "true").strip()
    slurm.replace("sbatch", f'"$real" "$@" >/dev/null; echo "Submitted batch job {other}"')
    slurm.replace("squeue", "echo 'JOBID|STATE'")
    with tm.Cluster("slurm", pools={"p": tm.Pool(cores=1, queue="closed", job_name=job_name)}) as cluster:
        cluster.scale(2)
        wait_until(lambda: len(slurm.queue()) == 3)
    assert slurm.queue() == {other: "PENDING"}


def test_ids_that_name_a_cluster_are_polled_and_cancelled_there(on_slurm, slurm):
    slurm.replace("sbatch", 'echo "$("$real" "$@") on cluster c2"')
    slurm.replace("squeue", 'if [ "$1 $2" = "-M c2" ]; then shift 2; exec "$real" "$@"; fi; echo "JOBID|STATE"')
    slurm.replace("scancel", '[ "$1 $2" = "-M c2" ] && shift 2 && exec "$real" "$@"')
    with on_slurm({"open": tm.Pool(cores=1), "closed": tm.Pool(cores=1, queue="closed")}) as cluster:
        cluster.scale(2, "closed")
        assert cluster.using(pool="open").submit(abs, -1).result(PATIENCE) == 1
        wait_until(lambda: [job.reason for job in cluster.jobs("closed")] == ["PartitionDown"] * 2)
        assert {job.id for job in cluster.jobs()} == {f"{job};c2" for job in slurm.queue()}
    assert len(slurm.calls("sbatch")) == 2


def test_a_submit_that_keeps_timing_out_does_not_stop_the_pool(on_slurm, slurm, impatient):
    # The last one times out too, but works.
    slurm.replace("sbatch", f'echo >>tries; [ $(wc -l <tries) -le 4 ] || "$real" "$@" >/dev/null; {TIMED_OUT}')
    with pytest.warns(TeamsterWarning) as warnings, on_slurm() as cluster:
        assert cluster.submit(abs, -1).result(PATIENCE) == 1
    assert len(slurm.calls("sbatch")) == 5
    assert "Socket timed out" in str(warnings.pop(TeamsterWarning).message)


def test_a_duplicate_that_arrives_late_is_cancelled(on_slurm, slurm, impatient):
    slurm.replace("sbatch", f'[ -e first ] && exec "$real" "$@"; echo "$1" >first; {TIMED_OUT}')
    with on_slurm(queue="closed") as cluster:
        cluster.scale(1)
        second = wait_until(slurm.queue)
        late = slurm.run("sbatch", "--parsable", *lines("first")).strip()
        wait_until(lambda: slurm.queue() == second)
        assert [call for call in slurm.calls("scancel") if "--name" not in call] == [f"scancel {late}"]


@pytest.mark.parametrize(
    ("command", "body", "words"),
    [
        ("sbatch", "echo 'Welcome to the cluster'", "Welcome to the cluster"),
        ("sbatch", "exit 3", "status 3"),
        ("sbatch", "exec no-such-wrapper", "no-such-wrapper: not found"),
        ("squeue", "echo \"squeue: unrecognized option '--all'\" >&2; exit 2", "unrecognized option"),
    ],
)
def test_a_command_that_can_never_work_fails_the_pool(on_slurm, slurm, impatient, command, body, words):
    slurm.replace(command, body)
    with on_slurm(queue="closed") as cluster:
        assert words in failure_of(cluster.submit(int))
    assert len(slurm.calls("sbatch")) <= 3


def test_odd_paths_and_the_users_variables_change_nothing(on_slurm, slurm, tmp_path, monkeypatch):
    home = tmp_path / "a b\"c'%j$x:é"
    home.mkdir()
    monkeypatch.chdir(home)
    variables = {"SBATCH_PARTITION": "closed", "SBATCH_ARRAY_INX": "5-7", "SBATCH_OUTPUT": "missing/x.log"}
    variables |= {"SBATCH_WAIT": "1", "SQUEUE_PARTITION": "gpu", "SQUEUE_STATES": "failed", "SCANCEL_NAME": "other"}
    pools = {"open": tm.Pool(cores=1, queue="cpu"), "broken": tm.Pool(cores=1, queue="cpu", setup=["no-such-tool"])}
    with on_slurm(pools | {"closed": tm.Pool()}, directory="runs here") as cluster, monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        cluster.scale(1, "closed")
        failing = [cluster.using(pool="broken").submit(int) for _ in range(3)]
        assert cluster.using(pool="open").submit(abs, -1).result(PATIENCE) == 1
        assert "no-such-tool: command not found" in failure_of(failing[0])
        assert [job.reason for job in cluster.jobs("closed")] == ["PartitionDown"]
        cluster.close()
    assert list(home.glob("runs here/runs/*/logs/*.log"))


def test_a_driver_inside_a_job_gets_jobs_of_their_own_size(slurm):
    write(
        "driver.py",
        """
        import teamster as tm

        with tm.Cluster("slurm", pools={"cpu": tm.Pool(cores=2, memory="500MB")}) as cluster:
            print(cluster.submit(tm.shell, "srun printenv SLURM_MEM_PER_NODE").result(120))
        """,
    )
    outer = ["--wait", "-c1", "--mem-per-cpu=400", "-o", "out", "--wrap", f"srun {sys.executable} driver.py"]
    status = subprocess.run([slurm.real["sbatch"], *outer], capture_output=True).returncode
    assert (status, Path("out").read_text().split()) == (0, ["500"])
    assert set(slurm.queue().values()) <= {"COMPLETING"}


# Reading the queue


def test_failed_hung_and_empty_polls_change_nothing(on_slurm, slurm, impatient):
    with on_slurm(queue="closed", site={"command_timeout": "5s"}) as cluster:
        future = cluster.submit(abs, -1)
        (job,) = wait_until(slurm.queue)
        slurm.replace(
            "squeue",
            """echo >>polls
            case $(wc -l <polls) in
                2) exec sleep 100;;
                1|3) echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1;;
            esac""".replace("polls", str(Path("polls").absolute())),
        )
        with pytest.warns(TeamsterWarning, match="does not answer"):
            wait_until(lambda: len(lines("polls")) > 6)
        assert [(it.id, it.state) for it in cluster.jobs()] == [(job, "pending")]
        assert "does not answer" in cluster.why()
        slurm.run("scontrol", "update", f"JobId={job}", "Partition=cpu")
        assert future.result(PATIENCE) == 1
    assert len(slurm.calls("sbatch")) == 1


def test_work_goes_on_through_an_outage_and_scales_after_it(on_slurm, slurm, impatient):
    with on_slurm(max_jobs=2) as cluster:
        assert cluster.submit(abs, -1).result(PATIENCE) == 1
        for command in slurm.real:
            slurm.replace(command, UNREACHABLE)
        cluster.scale(2)
        after_polls(slurm, 4)
        assert cluster.submit(abs, -2).result(PATIENCE) == 2
        for command in slurm.real:
            slurm.replace(command, 'exec "$real" "$@"')
        cluster.wait_for_jobs(timeout=PATIENCE)
        assert len(slurm.queue()) == 2


def test_a_failed_cancel_is_made_again(on_slurm, slurm):
    slurm.replace("scancel", f'[ -e {slurm.folder}/failed ] && exec "$real" "$@"; touch failed; {UNREACHABLE}')
    with on_slurm(queue="closed") as cluster:
        cluster.scale(1)
        wait_until(slurm.queue)
    assert len(slurm.calls("scancel")) == 2


def test_a_job_is_alive_in_any_state_or_queue_and_gone_once_forgotten(on_slurm, slurm, impatient):
    with on_slurm(queue="bigmem", options=["--begin=now+1hour"], site={"start_timeout": "1s"}) as cluster:
        cluster.scale(1)
        (job,) = wait_until(slurm.queue)
        slurm.run("scontrol", "update", f"JobId={job}", "Partition=closed")
        slurm.replace("squeue", '"$real" "$@" | sed s/PENDING/HIBERNATING/')
        after_polls(slurm, timing.ABSENCES + 1)
        assert [(it.id, it.reason) for it in cluster.jobs()] == [(job, "HIBERNATING")]

        slurm.replace("squeue", f'"$real" "$@" | grep -v "^{job}|"')
        slurm.run("scancel", job)
        wait_until(slurm.queue)
    assert len(slurm.calls("sbatch")) == 2


def test_a_task_outlives_a_suspension_a_requeue_and_one_cancelled_job_after_another(on_slurm, slurm):
    slurm.replace("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    with on_slurm(options=["--requeue"]) as cluster:

        def job_of_attempt(number):
            wait_until(lambda: len(lines("started")) == number)
            return next(job.id for job in cluster.jobs() if job.tasks)

        future = cluster.submit(hold, "started", "release", "whole")
        slurm.run("scontrol", "suspend", job := job_of_attempt(1))
        after_polls(slurm, 1)
        slurm.run("scontrol", "resume", job)
        assert job_of_attempt(1) == job
        slurm.run("scontrol", "requeue", job)
        slurm.run("scancel", job_of_attempt(2))
        slurm.run("scancel", job_of_attempt(3))
        assert job_of_attempt(4) != job
        Path("release").touch()
        assert future.result(PATIENCE) == "whole"


# Starting workers


def test_pools_whose_jobs_never_connect_stop_after_three_and_the_others_go_on(on_slurm, slurm, tmp_path):
    slurm.replace("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    write("old/dask-0.1.dist-info/METADATA", "Name: dask\nVersion: 0.1\n")
    broken = {
        "module": ({"setup": ["no-such-tool"]}, "no-such-tool: command not found"),
        "silent": ({"setup": ["exit 1"]}, "FAILED"),
        "content": ({"setup": ["exit 0"]}, "COMPLETED"),
        "interpreter": ({"python": "/no/such/python"}, "/no/such/python: No such file"),
        "package": ({"setup": ["export PYTHONHOME=/no/such/home"]}, "No module named"),
        "versions": ({"env": {"PYTHONPATH": str(tmp_path / "old")}}, "dask 0.1, not"),
        "held": ({"options": ["--hold"]}, "JobHeldUser"),
    }
    pools = {name: tm.Pool(cores=1, job_name=name, **settings) for name, (settings, _) in broken.items()}
    with on_slurm(pools | {"good": tm.Pool(cores=1)}) as cluster:
        futures = {name: cluster.using(pool=name).submit(int) for name in broken}
        for name, (_, words) in broken.items():
            message = failure_of(futures[name])
            assert f"pool '{name}' has stopped" in message and words in message
        assert cluster.using(pool=["module", "good"]).submit(abs, -1).result(PATIENCE) == 1
    assert len(slurm.calls("sbatch")) == 3 * len(broken) + 1


def test_a_job_that_hangs_in_its_setup_is_ended_after_the_start_timeout(on_slurm):
    with on_slurm(setup=["sleep 1000"], max_jobs=3, site={"start_timeout": "1s"}) as cluster:
        cluster.scale(3)
        with pytest.raises(tm.PoolFailed, match="start_timeout"):
            cluster.wait_for_jobs(timeout=PATIENCE)


@pytest.mark.parametrize("reachable", [True, False])
def test_workers_try_each_address_and_say_when_none_answers(on_slurm, slurm, reachable):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f'"tls://127.0.0.1:{closed.getsockname()[1]}"'
        edit = rf's|"addresses":\[\([^]]*\)|"addresses":[{address}' + (r",\1|" if reachable else "|")
        slurm.replace("sbatch", f"""sed -i '{edit}' "$(dirname "$1")/../contact.json"; exec "$real" "$@" """)
        with on_slurm(max_jobs=3) as cluster:
            futures = [cluster.submit(os.getpid) for _ in range(1 if reachable else 3)]
            if reachable:
                assert futures[0].result(PATIENCE) != os.getpid()
            else:
                assert "cannot reach the driver" in failure_of(futures[0])
