"""MPI programs across real hosts, for an ordinary user. They are built and run only inside the site."""

import json
import shutil

import pytest

from support import ROOT
from support.tools import skip_for_want_of, tool_prefix

pytestmark = pytest.mark.site

GANG = """
    import json, os, socket, sys
    import teamster as tm

    ranks, cores, launcher = json.loads(sys.argv[1])
    SHOW = "sh -c 'echo ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $(hostname) $(env -u OMP_NUM_THREADS nproc)'"

    def place():
        return f"{tm.context().rank} {socket.gethostname()} {len(os.sched_getaffinity(0))}"

    def step_options():
        return {name: value for name, value in os.environ.items() if name.startswith(("SLURM_MPI", "SLURM_CPU_BIND"))}

    with tm.Cluster(site={"mpi_launcher": launcher} if launcher else {}) as cluster:
        with cluster.gang(ranks, cores=cores) as gang:
            seen = {
                "sum": gang.run(tm.mpi, "./allreduce 10"),
                "held": gang.run(place),
                "placed": sorted(gang.run(tm.mpi, SHOW).splitlines()),
                "options": gang.run(step_options),
            }
    print("\\n" + json.dumps(seen))
"""


def run_gang(site, ranks, cores, launcher, env):
    """Check that the ranks are one world, on the gang's hosts and with all their cores. Returns Slurm's variables."""
    site.write("gang.py", GANG)
    output = site.run(f"python gang.py '{json.dumps([ranks, cores, launcher])}'", env=env)
    seen = json.loads(output.splitlines()[-1])
    assert seen["sum"] == f"ranks={ranks} sum={10 * sum(range(ranks + 1))}\n"
    assert seen["placed"] == seen["held"]
    assert len({line.split()[1] for line in seen["held"]}) == 2
    return seen["options"]


def test_mpich_through_srun_with_the_users_plugin(site):
    if not shutil.which("mpicc.mpich"):
        skip_for_want_of("MPICH: install the Debian packages mpich and libmpich-dev")
    site.copy(ROOT / "examples/gang/allreduce.c")
    # Over UCX's TCP transport, MPICH sometimes deadlocks in MPI_Finalize, also under plain srun. So a barrier replaces
    # it. UCX would then print errors about the ranks that have left.
    site.write("finalize.c", "#include <mpi.h>\nint MPI_Finalize(void) { return MPI_Barrier(MPI_COMM_WORLD); }\n")
    site.run("mpicc.mpich -o allreduce allreduce.c finalize.c")
    # The hosts have one kernel, so UCX would take them for one machine and try to share memory.
    options = run_gang(site, 3, 1, None, {"SLURM_MPI_TYPE": "pmi2", "UCX_TLS": "self,tcp", "UCX_LOG_LEVEL": "fatal"})
    assert options == [{"SLURM_MPI_TYPE": "pmi2"}] * 3


@pytest.mark.parametrize(("ranks", "cores", "flags"), [(3, 1, "-N {ranks_per_node}"), (2, 2, "")])
def test_open_mpi_through_its_own_launcher(site, ranks, cores, flags):
    programs = tool_prefix("openmpi") / "bin"
    site.copy(ROOT / "examples/gang/allreduce.c")
    site.run(f"OMPI_CC=gcc {programs}/mpicc -o allreduce allreduce.c")
    options = run_gang(site, ranks, cores, f"{programs}/mpirun -n {{ranks}} {flags}", {"OMPI_MCA_pml": "ob1"})
    assert options == [{}] * ranks


def test_open_mpi_starts_as_many_ranks_as_a_local_cluster_says_it_has_cores(site):
    site.write(
        "local.py",
        f"""
        import os
        import teamster as tm

        ranks = os.cpu_count() + 1
        settings = dict(cores=ranks, mpi_launcher="{tool_prefix("openmpi")}/bin/mpirun -n {{ranks}}")
        with tm.Cluster("local", site=settings) as cluster:
            assert cluster.using(ranks=ranks).submit(tm.mpi, "echo rank").result() == "rank\\n" * ranks
        """,
    )
    site.run("python local.py")
