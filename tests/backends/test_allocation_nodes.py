"""An allocation launches its workers again without the nodes that have died."""

import os
import subprocess

from teamster.backends.allocation import Allocation
from teamster.backends.commands import SIGNS

from support import write
from support.sites import request


def inside(monkeypatch, **variables):
    for name in SIGNS.values():
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def program(path, body):
    write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return str(path)


def test_srun_is_given_the_nodes_that_slurm_still_has_and_that_answer(tmp_path, monkeypatch):
    inside(monkeypatch, SLURM_JOB_ID=5)
    job = "JobId=5 JobState=RUNNING RunTime=0:01 TimeLimit=9:00 NumNodes=4 NumCPUs=4 NodeList=c[1-3]"
    detail = " Nodes=c[1-4] CPU_IDs=0 Mem=0 GRES="
    scontrol = program(
        tmp_path / "scontrol", f"[ $2 = hostnames ] && exec echo c1 c2 c3; echo '{job}'; echo '{detail}'"
    )
    backend = Allocation({"commands": {"scontrol": scontrol}})
    assert backend.usable_nodes(4) == 4
    (launcher,) = backend.submit(request(tmp_path), write(tmp_path / "first.sh", "true"))
    os.waitpid(int(launcher.partition("/")[2]), 0)
    backend.avoid_node("c2")
    assert backend.usable_nodes(4) == 2
    assert {"--nodelist=c1,c3", "--nodes=2"} <= set(backend.script(request(tmp_path, nodes=4)).split())


def test_other_launchers_pass_over_a_dead_node(tmp_path, monkeypatch):
    inside(monkeypatch, PBS_JOBID="5.server", PBS_NODEFILE=write(tmp_path / "nodes", "c1\nc2\nc22\n"))
    launcher = program(tmp_path / "launcher", 'shift; exec "$@"')
    backend = Allocation({"launcher": f"{launcher} {{host}}", "commands": {"qselect": "true", "qstat": "true"}})
    backend.avoid_node("c2")
    script = backend.script(request(tmp_path, nodes=3, command=("printenv", "TEAMSTER_NODE")))
    ran = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert sorted(ran.stdout.split()) == ["c1", "c22"]
