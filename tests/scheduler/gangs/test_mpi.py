"""Real MPI programs, through each launcher."""

import os
import shutil
from unittest import mock

import pytest

import teamster as tm
from teamster.worker.context import RankContext
from teamster.worker.mpi_launch import launcher_argv

from support import ROOT, python, shim, wait_until
from support.tasks import is_running, lines

SHOW_DEVICES = """sh -c 'echo "${PMI_RANK:?} $CUDA_VISIBLE_DEVICES ${RANK-}"'"""


def check_an_abort_ends_the_program(gang, folder, run=tm.mpi, launcher=""):
    pids = folder / f"{run.__name__}.pids"
    call = gang[0].submit(run, launcher + " sh -c 'echo $$ >>{pids}; exec sleep 1000'", pids=pids)
    wait_until(lambda: len(lines(pids)) == len(gang))
    call.abort()
    wait_until(lambda: not any(map(is_running, lines(pids))))


def _mpi_with_plugin(name):
    with mock.patch.dict(os.environ, SLURM_MPI_TYPE=name):
        return tm.mpi("true")


def test_mpi_on_this_machine(allreduce, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-4,GPU-6,GPU-7")
    with tm.Cluster("local", site={"cores": 4}) as cluster:
        assert cluster.using(ranks=3).submit(tm.mpi, "{p} {n}", p=allreduce, n=10).result() == "ranks=3 sum=60\n"
        with pytest.raises(tm.ConfigError, match="ranks=N"):
            cluster.submit(tm.mpi, "true").result()
        with cluster.gang(1, gpus=1), cluster.gang(2, gpus=1) as gang:
            assert gang.run(lambda: tm.mpi("{p} | tr = :", p=allreduce)) == ["ranks:2 sum:3\n", ""]
            assert sorted(gang.run(tm.mpi, SHOW_DEVICES).splitlines()) == ["0 GPU-6 ", "1 GPU-7 "]
            with pytest.raises(tm.TeamsterError, match=r"(?s)status 7.*no grid"):
                gang.run(tm.mpi, "sh -c 'echo no grid >&2; exit 7'")
            check_an_abort_ends_the_program(gang, tmp_path)


@pytest.mark.slurm
def test_mpi_ranks_form_one_world_across_slurm_nodes(slurm, allreduce, tmp_path):
    with tm.Cluster("slurm", pools={"narrow": tm.Pool(max_cores=2)}) as cluster, cluster.gang(3) as gang:
        assert gang.run(tm.mpi, "{p} {n}", p=allreduce, n=10) == "ranks=3 sum=60\n"
        first, second = gang.hosts
        placed = gang.run(tm.mpi, "sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME'")
        assert sorted(placed.splitlines()) == [f"0 {first}", f"1 {first}", f"2 {second}"]
        check_an_abort_ends_the_program(gang, tmp_path)
        with pytest.raises(tm.TeamsterError, match=r"set \[site\] mpi_launcher"):
            gang.run(_mpi_with_plugin, "absent")
        own_launcher = "srun --overlap --ntasks=3 --ntasks-per-node=2 --cpus-per-task=1"
        check_an_abort_ends_the_program(gang, tmp_path, tm.shell, own_launcher)


@pytest.mark.slurm
def test_mpi_ranks_land_on_their_own_nodes_when_the_last_has_fewer(slurm, capfd):
    with tm.Cluster("slurm", pools={"narrow": tm.Pool(max_cores=3)}) as cluster, cluster.gang(7) as gang:
        held = gang.run(lambda: f"{tm.context().rank} {os.environ['SLURMD_NODENAME']}")
        assert sorted(gang.run(tm.mpi, "sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME'").splitlines()) == held
    assert "srun:" not in capfd.readouterr().out


def test_the_example_gives_the_sums_in_its_readme(allreduce, tmp_path):
    folder = shutil.copytree(ROOT / "examples/gang", tmp_path / "gang", ignore=shutil.ignore_patterns(".teamster"))
    output = python("mpi_pipeline.py", cwd=folder).stdout
    assert output.endswith("ranks=4 sum=10\nranks=4 sum=1000\n")


@pytest.mark.parametrize(
    ("default", "version", "chosen", "launcher", "added"),
    [
        ("none", "HYDRA build details:", None, [], ["--mpi=pmi2"]),
        ("(null)", "mpirun (Open MPI) 4.1.4", None, [], ["--mpi=pmix"]),
        ("none", "mpirun (Open MPI) 4.1.4", "none", [], ["--mpi=pmix"]),
        ("cray_shasta", "", None, [], []),
        ("none", "", "pmix_v4", [], []),
        ("none", "", None, ["--mpi=none"], ["--mpi=none"]),
    ],
)
def test_srun_gets_a_plugin_only_where_nobody_chose_one(
    tmp_path, monkeypatch, default, version, chosen, launcher, added
):
    shim(tmp_path, "scontrol", f"echo 'MpiDefault              = {default}'")
    shim(tmp_path, "mpirun", f"echo '{version}'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURM_MPI_TYPE", raising=False)
    if chosen:
        monkeypatch.setenv("SLURM_MPI_TYPE", chosen)
    words = launcher_argv(RankContext(launcher=["srun", *launcher]))
    assert [word for word in words if word.startswith("--mpi")] == added
