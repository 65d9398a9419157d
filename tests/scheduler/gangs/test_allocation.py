"""The `allocation` backend: inside real jobs, and on the variables of the other systems."""

import json
import os
import subprocess
import sys

import pytest

import teamster as tm
from teamster.backends.allocation import Allocation
from teamster.backends.allocation_info import read_slurm_job
from teamster.backends.commands import SIGNS
from teamster.model.errors import TeamsterWarning
from teamster.model.site import Node
from teamster.model.units import GIB

from support import ROOT, shim, sites, wait_until, write

PRELUDE = f"""
import json, os, signal, sys
sys.path.append({str(ROOT / "tests")!r})
import teamster as tm
from support import ranks, wait_until
from support.tasks import meet

def node_among(count):
    meet("meeting", count)
    return tm.context().hosts[0]

def refusal(cluster, **resources):
    return str(cluster.using(**resources).submit(int).exception())

seen = dict()
"""


def write_driver(body):
    write("body.py", body)
    with open("body.py") as file:
        return write("driver.py", PRELUDE + file.read() + "\nprint(json.dumps(seen))\n").absolute()


@pytest.fixture
def outside(monkeypatch):
    for variable in (*SIGNS.values(), "CUDA_VISIBLE_DEVICES", "NCPUS"):
        monkeypatch.delenv(variable, raising=False)


def test_outside_an_allocation_it_is_a_clear_error(outside):
    with pytest.raises(tm.ConfigError, match=r"needs a job to run in.*`salloc`"), tm.Cluster("allocation") as cluster:
        cluster.submit(int).result()


@pytest.mark.slurm
def test_an_allocation_that_is_over_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "60000000")
    with pytest.raises(tm.ConfigError, match=r"60000000 .* is over"), tm.Cluster("allocation") as cluster:
        cluster.gang(2).open()


@pytest.mark.slurm
def test_inside_salloc_tasks_gangs_and_mpi_run_and_nothing_is_submitted(slurm, allreduce):
    driver = write_driver(
        """
        with tm.Cluster("allocation") as cluster:
            seen["nodes"] = list(cluster.map(node_among, [4] * 4))
            [job] = cluster.jobs()
            seen["sizes"] = job.nodes, job.cores, job.memory
            with cluster.gang(2) as one, cluster.gang(2) as other:
                seen["apart"] = one.hosts + other.hosts
                seen["mpi nodes"] = other.run(tm.mpi, "printenv SLURMD_NODENAME").split()
            seen["places"] = cluster.using(ranks=4).submit(ranks.place).result()
            seen["sum"] = cluster.using(ranks=3).submit(tm.mpi, "{p}", p=sys.argv[1]).result()
            seen["refusals"] = [refusal(cluster, ranks=5), refusal(cluster, cores=3), refusal(cluster, duration="1h")]
            with cluster.gang(4) as gang:
                os.kill(gang[3].submit(os.getppid).result(), signal.SIGKILL)
                seen["loss"] = str(gang[3].submit(int).exception())
                seen["after"] = cluster.submit(abs, -1).result()
        wait_until(lambda: not os.popen("squeue -h -s -j $SLURM_JOB_ID").read())
        seen["job"] = os.environ["SLURM_JOB_ID"]
        """
    )
    sizes = ["-N2", "--ntasks-per-node=2", "--mem-per-cpu=512M", "-t20"]
    done = subprocess.run(["salloc", *sizes, sys.executable, driver, allreduce], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    first, second = seen["apart"]
    assert first != second and sorted(seen["nodes"]) == [first, first, second, second]
    assert seen["sizes"] == [2, 2, GIB]
    assert seen["mpi nodes"] == [second, second]
    assert [(place["node"], place["job_id"]) for place in seen["places"]] == [
        (node, seen["job"]) for node in (first, first, second, second)
    ]
    assert seen["sum"] == "ranks=3 sum=6\n"
    for refusal, words in zip(seen["refusals"], ["has 2 cores", "has 2 cores", "less time left"], strict=True):
        assert words in refusal
    assert ("open another gang" in seen["loss"], seen["after"]) == (True, 1)
    assert slurm.calls("sbatch") == slurm.calls("scancel") == []


@pytest.mark.xdist_group("large")
@pytest.mark.slurm
def test_inside_a_batch_script_each_rank_has_its_gpu_whatever_the_jobs_task_layout(slurm, tmp_path):
    driver = write_driver(
        """
        with tm.Cluster("allocation") as cluster, cluster.gang(4, gpus=1) as gang:
            seen["ranks"] = [f"{p['rank']} {p['node']} {p['CUDA_VISIBLE_DEVICES']}" for p in gang.run(ranks.place)]
            seen["mpi"] = gang.run(tm.mpi, "sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'")
        """
    )
    sizes = ["-p", "gpu", "-N2", "--ntasks-per-node=2", "--gpus-per-task=1", "--nice=10000"]
    slurm.run("sbatch", *sizes, "-o", "out", "--wrap", f"{sys.executable} {driver}")
    wait_until(lambda: not slurm.queue(), 280)
    output = (tmp_path / "out").read_text()
    assert output.endswith("}\n"), output
    seen = json.loads(output.splitlines()[-1])
    assert seen["ranks"] == sorted(seen["mpi"].splitlines()) == ["0 g1 0", "1 g1 1", "2 g2 0", "3 g2 1"]


@pytest.mark.sge
def test_inside_a_grid_engine_job_workers_start_through_qrsh(tmp_path):
    driver = write_driver(
        """
        with tm.Cluster("allocation", site=dict(cores=1)) as cluster:
            seen["nodes"] = [place["node"] for place in cluster.using(ranks=2).submit(ranks.place).result()]
        """
    )
    options = ["-sync", "y", "-V", "-cwd", "-j", "y", "-o", "out", "-q", "cpu.q", "-pe", "mpi", "2", "-b", "y"]
    subprocess.run(["qsub", *options, sys.executable, driver], capture_output=True, check=False)
    output = (tmp_path / "out").read_text()
    assert output.endswith('{"nodes": ["localhost", "localhost-2"]}\n'), output


@pytest.mark.parametrize("system", ["pbs", "lsf"])
def test_other_systems_nodes_are_reached_through_their_launchers(system, outside, tmp_path, monkeypatch):
    sites.set_up(system, tmp_path, monkeypatch)
    if system == "pbs":
        variables = {"PBS_JOBID": "7.head", "NCPUS": "2", "PBS_NODEFILE": str(write(tmp_path / "nodes", "n9\nn10\n"))}
    else:
        variables = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "n9 2 n10 2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with tm.Cluster("allocation") as cluster, cluster.gang(2, cores=2) as gang:
        assert gang.hosts == ["n9", "n10"]
        assert gang.run(os.getenv, "TEAMSTER_NODE") == gang.hosts


@pytest.mark.parametrize(
    ("variables", "files", "node"),
    [
        (
            {"PBS_JOBID": "7.head"},
            {"PBS_NODEFILE": "a\na\nb\nb\n", "PBS_GPUFILE": "a-gpu0\nb-gpu1\n"},
            Node(2, None, 1, number=2),
        ),
        ({"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "a 4", "CUDA_VISIBLE_DEVICES": "2,3"}, {}, Node(4, None, 2, number=1)),
        ({"SGE_TASK_ID": "undefined", "JOB_ID": "7"}, {}, Node(1, None, 0, number=1)),
        (
            {"SGE_TASK_ID": "3", "JOB_ID": "7"},
            {"PE_HOSTFILE": "a 1 x.q@a -\na 3 y.q@a -\nb 4 y.q@b -\n"},
            Node(4, None, 0, number=2),
        ),
        (
            {},
            {"_CONDOR_JOB_AD": "ClusterId = 7\n", "_CONDOR_MACHINE_AD": "TotalCpus = 64\nCpus = 3\nMemory = 2048\n"},
            Node(3, 2 * GIB, 0, number=1),
        ),
    ],
)
def test_sizes_are_read_from_the_jobs_variables(outside, tmp_path, monkeypatch, variables, files, node):
    monkeypatch.setenv("PATH", str(shim(tmp_path / "bin", "qstat", "exit 1").parent))
    for name, value in (variables | {name: write(tmp_path / name, text) for name, text in files.items()}).items():
        monkeypatch.setenv(name, str(value))
    assert Allocation({}).describe().queue(None).nodes == (node,)
    told = Allocation({"memory": "1GB", "gpus": 4}).describe().queue(None).nodes[0]
    assert (told.memory, told.gpus) == (GIB, 4)


def test_unequal_slurm_nodes_count_as_the_smallest_with_a_warning():
    text = (
        "JobId=8 ArrayJobId=7\n   JobState=PENDING\n"
        "JobId=7 ArrayJobId=7\n   JobState=RUNNING\n   RunTime=00:10:00 TimeLimit=1-00:00:00\n"
        "   NumNodes=3 NumCPUs=19\n"
        "     Nodes=g[1-2] CPU_IDs=0-7 Mem=4096 GRES=gpu:a100:4(IDX:0-3)\n"
        "     Nodes=g3 CPU_IDs=0-1,5 Mem=2048 GRES=gpu:a100:1(IDX:0),gpu:t4:2(IDX:1,3),nic:1(IDX:0)\n"
    )
    with pytest.warns(TeamsterWarning, match="only 9 of the allocation's 19 cores"):
        assert read_slurm_job("7", text)[:6] == ("7", 3, 3, 2 * GIB, 3, 86400 - 600)
