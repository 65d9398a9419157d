"""Each backend by itself, with shell commands for jobs: on the live testbeds, and on the stand-ins."""

import os
import shlex
import sys

import pytest

from teamster.backends.base import Refused
from teamster.model.fields import Gpus
from teamster.model.units import GIB, MIB

from support import write
from support.sites import EVERY, LIVE, queue, wait_slowly

SPANNING = [system for system in EVERY if system is not LIVE[2]]
AWKWARD = "a b\"c'%j$HOME$(x):é#,;"


def waiting(system):
    return {"cores": 999} if system == "htcondor" else {"queue": queue(system, "closed")}


@pytest.mark.parametrize("system", EVERY)
def test_a_job_knows_itself_and_the_users_text_stays_text(system, jobs, folder):
    place = folder / AWKWARD
    place.mkdir()
    place.chmod(0o777)
    value = f"{AWKWARD}\\`id`\r\n#$ -q nope\n#SBATCH --nope\n"
    shell = 'printf "%s|" "$TEAMSTER_INDEX" "$TEAMSTER_JOB_ID" "$PWD" "$VALUE" "$SOURCED" $((TEAMSTER_STARTED > 0)) end'
    sourced = write(folder / "sourced", 'false\nexport SOURCED="$# arguments"\n')
    settings = {"name": AWKWARD, "env": {"VALUE": value}, "setup": (f"source {sourced}",)}
    for ids in (jobs.submit(shell, place, count=2, **settings), jobs.submit(shell, place, **settings)):
        for index, job in enumerate(ids):
            expected = f"{index}|{job}|{place}|{value}|0 arguments|1|end|".replace("\r", "")
            assert jobs.wait_for_log(job, "end|") == expected


@pytest.mark.parametrize("system", EVERY)
def test_single_elements_are_listed_with_tag_and_reason_and_cancelled_alone(system, jobs):
    ids = jobs.submit(count=5, name="my jobs", **waiting(system))
    tag = jobs.requests[ids[0]][0].tag
    listed = jobs.wait_for(lambda alive: len(alive) == 5 and alive[ids[0]].reason)
    assert [(listed[job].state, listed[job].tag, listed[job].index) for job in ids] == [
        ("pending", tag, i) for i in range(5)
    ]
    assert len({job.array for job in listed.values()}) == 1

    jobs.backend.cancel([ids[1], ids[4]])
    assert set(jobs.wait_for(lambda alive: len(alive) < 4)) == {ids[0], ids[2], ids[3]}
    jobs.backend.cancel([ids[1]])
    jobs.backend.cancel(ids)
    jobs.wait_for(lambda alive: not alive)


@pytest.mark.parametrize("system", LIVE)
def test_cancelling_by_tag_takes_one_submission_whole_and_no_other(system, jobs):
    key = os.urandom(4).hex()
    for serial, name in ((1, None), (2, "mine")):
        jobs.submit(count=3, name=name, tag=f"tm-{key}-{serial}", **waiting(system))
    kept = {
        jobs.submit(name=name, tag=f"tm-{key}-{serial}", **waiting(system))[0]
        for serial, name in ((11, None), (21, "mine"))
    }
    for serial in (1, 2, 2, 3):  # one that has gone, or never was, is no error
        assert jobs.backend.cancel_tagged(f"tm-{key}-{serial}")
    assert set(jobs.wait_for(lambda alive: len(alive) <= 2)) == kept


@pytest.mark.parametrize("system", EVERY)
def test_a_running_job_tells_its_time_left_and_is_warned_of_its_end(system, jobs, monkeypatch):
    monkeypatch.setenv("TZ", "XYZ-9")
    [job] = jobs.submit("trap 'echo warned; exit' TERM INT USR2; echo up; while :; do sleep 0.2; done", walltime=3600)
    jobs.wait_for_log(job, "up")
    listed = jobs.wait_for(lambda alive: job in alive and alive[job].time_left)
    assert listed[job].state == "running"
    assert 3000 < listed[job].time_left <= 3601
    jobs.backend.cancel([job])
    jobs.wait_for_log(job, "warned")


def cause_of(jobs, job):
    def told():
        listed = [status.cause for status in jobs.backend.poll() if status.id == job]
        if job in jobs.alive() or any(listed):
            return listed[0]
        return (verdict := jobs.backend.explain(job)) and verdict.cause

    return wait_slowly(told)


@pytest.mark.parametrize("system", EVERY)
def test_the_batch_system_is_understood_when_it_ends_a_job_for_memory(system, jobs):
    hog = shlex.join([sys.executable, "-Sc", "import time; x = b'x' * 70_000_000; time.sleep(200)"])
    if system == "slurm" and "task/cgroup" not in jobs.backend.commands.run("scontrol", "show", "config").out:
        pytest.skip("without control groups Slurm does not say that memory ended a job")
    if system == "sge":
        jobs.backend.site["memory_resource"] = ("h_vmem",)
    # Grid Engine ends a job only if each process stays within the limit; Slurm ends only the process that does not.
    shell, memory = (f"exec {hog}", 50) if system == "slurm" else (f"{hog} & {hog} & wait", 120)
    [job] = jobs.submit(shell, memory=memory * MIB, walltime=300)
    assert cause_of(jobs, job) == "memory"


@pytest.mark.parametrize("system", [*LIVE[1:], "pbs", "torque"])
def test_the_batch_system_is_understood_when_it_ends_a_job_for_time(system, jobs):
    [job] = jobs.submit("exec sleep 200", walltime=2)
    assert cause_of(jobs, job) == "walltime"


@pytest.mark.parametrize("system", SPANNING)
def test_each_node_runs_one_copy_and_all_end_when_one_is_killed(system, jobs, folder):
    jobs.backend.site["multi_node_environment"] = "mpi"
    place = folder / "a b"
    place.mkdir()
    node = f"${jobs.backend.node_variable}"
    shell = f'echo "$TEAMSTER_JOB_ID $PREPARED $$" >"draft{node}"; mv "draft{node}" "{node}.copy"; exec sleep 200'
    [job] = jobs.submit(shell, place, nodes=3, cores=2, ranks_per_node=2, setup=("export PREPARED=yes",))
    copies = wait_slowly(lambda: len(found := sorted(place.glob("*.copy"))) == 3 and found)
    reports = [copy.read_text().split() for copy in copies]
    assert [report[:2] for report in reports] == [[job, "yes"]] * 3

    os.kill(int(reports[-1][2]), 9)
    jobs.wait_for(lambda alive: not alive)
    wait_slowly(lambda: not any(os.path.exists(f"/proc/{pid}/cwd") for _, _, pid in reports))


@pytest.mark.parametrize("system", LIVE[:1])
def test_slurms_copies_see_their_gpus_and_can_start_mpi_ranks(jobs):
    ranks = shlex.join([*jobs.backend.mpi_launcher(4, 2, 2), "sh", "-c", "echo rank $SLURM_PROCID $SLURMD_NODENAME"])
    ranks = f"env -u SLURM_NTASKS_PER_NODE {ranks}"  # as `tm.mpi` starts it
    shell = f'echo "$SLURMD_NODENAME has $CUDA_VISIBLE_DEVICES"; [ $SLURM_PROCID = 1 ] || {ranks}'
    [job] = jobs.submit(shell, queue="gpu", nodes=2, cores=4, gpus=Gpus(1, "fake"), ranks_per_node=2)
    jobs.wait_for(lambda alive: not alive)
    lines = sorted(jobs.log(job).splitlines())
    assert [line[:-1] for line in lines[:2]] == ["g1 has ", "g2 has "]
    assert lines[2:] == ["rank 0 g1", "rank 1 g1", "rank 2 g2", "rank 3 g2"]


@pytest.mark.parametrize(
    ("system", "settings", "reason"),
    [
        pytest.param("slurm", {"walltime": 1e6}, "Partition", marks=pytest.mark.slurm),
        pytest.param("slurm", {"options": ("--hold",)}, "JobHeld", marks=pytest.mark.slurm),
        pytest.param("sge", {"options": ("-wd /no/such",)}, "can't chdir to /no/such", marks=pytest.mark.sge),
        pytest.param("htcondor", {"options": ("output = /no/such/x",)}, "Failed to open", marks=pytest.mark.htcondor),
    ],
)
def test_a_job_that_will_never_start_is_stuck_with_its_reason(jobs, settings, reason):
    [job] = jobs.submit(**settings)
    assert reason in jobs.wait_for(lambda alive: job in alive and alive[job].state == "stuck")[job].reason


@pytest.mark.parametrize("system", [*LIVE[:2], "pbs", "lsf"])
def test_refusals_come_in_the_batch_systems_words(jobs):
    with pytest.raises(Refused, match=r"(?i)queue|partition") as refusal:
        jobs.submit(queue="nosuch")
    assert refusal.value.kind == "never"
    with pytest.raises(Refused) as refusal:
        jobs.submit(count=jobs.backend.describe().max_array + 1)
    assert refusal.value.kind == "array_size"


@pytest.mark.parametrize("system", EVERY)
def test_the_site_is_described(system, jobs):
    site = jobs.backend.describe()
    assert max(node.gpus for node in site.queue(queue(system, "gpu")).nodes) == 2
    ordinary = site.queue(queue(system, "cpu"))
    assert ordinary.open
    assert {node.cores for node in ordinary.nodes} == {32 if system in ("sge", "htcondor") else 8}
    assert all(node.memory > GIB for node in ordinary.nodes)
    assert site.max_array in (1000, 1001, 20000)
    if system != "htcondor":
        assert not site.queue(queue(system, "closed")).open
    if system not in ("sge", "htcondor"):
        assert (site.default_queue, ordinary.max_walltime) == ("cpu", 86400)
        expected = {"slurm": (4, "jobs", {"limited"}), "lsf": (500, "pending", None)}.get(
            system, (2, "jobs", {"limited"})
        )
        behind_route = [(3, "jobs", {"small"})] if system in ("pbs", "torque") else []
        assert [(limit.most, limit.counts, limit.queues) for limit in site.limits] == [expected, *behind_route]


@pytest.mark.parametrize("system", LIVE[:1])
def test_slurm_is_asked_what_the_pool_says_whatever_the_environment(jobs, monkeypatch):
    outer = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "100", "SLURM_NTASKS": "4", "OMP_NUM_THREADS": "7"}
    users = {
        "SBATCH_PARTITION": "bigmem",
        "SBATCH_MEM_PER_CPU": "9",
        "SBATCH_ACCOUNT": "science",
        "SQUEUE_PARTITION": "gpu",
    }
    for name, value in (outer | users).items():
        monkeypatch.setenv(name, value)
    shell = "srun echo $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT $SLURM_MEM_PER_NODE ${OMP_NUM_THREADS-unset} end"
    [job] = jobs.submit(shell, queue="cpu", memory=100 * MIB + 1, name='it\'s "mine" #1 \\')
    assert jobs.wait_for_log(job, "end") == "cpu science 101 unset end\n"
    assert job in [status.id for status in jobs.backend.poll()]
    assert jobs.backend.commands.run("squeue", "-t", "all", "-hj", job, "-o", "%j").out == 'it\'s "mine" #1 \\\n'


@pytest.mark.parametrize("system", LIVE[:1])
def test_a_job_on_a_named_cluster_keeps_the_name_in_its_id(jobs):
    [job] = jobs.submit('echo "<$TEAMSTER_JOB_ID>"; exec sleep 200', options=("-M testbed",))
    assert job.endswith(";testbed")
    jobs.wait_for_log(job, f"<{job}>")
    assert list(jobs.alive()) == [job]
    type(jobs.backend)({}).cancel([job])
    jobs.wait_for(lambda alive: not alive)


@pytest.mark.parametrize("system", LIVE[:2])
def test_errors_reach_our_log_when_the_user_sends_output_elsewhere(jobs, folder):
    [job] = jobs.submit(setup=("no-such-tool",), options=(f"-o {folder}/theirs.log",))
    assert "no-such-tool: command not found" in jobs.wait_for_log(job, "the job stops")
    wait_slowly(lambda: "no-such-tool: command not found" in (folder / "theirs.log").read_text())


@pytest.mark.parametrize("system", LIVE[:2])
def test_a_folder_that_no_directive_can_name_works_all_the_same(jobs, folder):
    place = folder / "back\\slash\nand newline"
    place.mkdir()
    [job] = jobs.submit("pwd; echo end; exec sleep 200", place)
    assert jobs.wait_for_log(job, "end") == f"{place}\nend\n"
    assert jobs.alive()[job].tag
