"""What a job's GPU variables, warning signals and `[site] scratch` mean for its slots."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import teamster as tm
from teamster.model.gpus import GPU_VARIABLES

from support import sites, wait_until

SHOW = "echo $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/${CUDA_VISIBLE_DEVICES-unset}"


def test_stacked_gpu_variables_and_the_sites_scratch_reach_tasks_and_ranks(tmp_path, monkeypatch):
    for name in GPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,2")
    monkeypatch.setenv("LOCAL_DISK", str(tmp_path / "disk"))
    with tm.Cluster("local", site={"cores": 2, "scratch": "$LOCAL_DISK/mine"}) as cluster:
        assert cluster.submit(lambda: tm.context().scratch).result().is_relative_to(tmp_path / "disk" / "mine")
        assert cluster.submit(tm.shell, SHOW).result() == "//\n"
        assert cluster.using(gpus=2).submit(tm.shell, SHOW).result() == "5,6/0,1/unset\n"
        with cluster.gang(2, gpus=1) as gang:
            assert gang.run(tm.shell, SHOW) == ["5/0/unset\n", "6/0/unset\n"]
            assert sorted(gang.run(tm.mpi, "sh -c {show}", show=SHOW).split()) == ["5/0/unset", "6/0/unset"]
        busy = cluster.submit(lambda: tm.shell("touch {scratch}/used; sleep 100", scratch=tm.context().scratch))
        wait_until(lambda: list((tmp_path / "disk").rglob("used")))
        cluster.close()
    assert busy.cancelled()
    wait_until(lambda: not any((tmp_path / "disk" / "mine").iterdir()))


@pytest.mark.parametrize("in_a_program", [False, True])
def test_a_task_that_lsf_interrupts_gets_sigterm_and_runs_again(tmp_path, monkeypatch, in_a_program):
    folder = sites.set_up("lsf", tmp_path, monkeypatch)

    def task():
        here = tm.context()
        if (here.directory / "checkpoint").exists():
            return here.attempt
        signal.signal(signal.SIGTERM, lambda *_: (here.directory / "checkpoint").touch() or sys.exit())
        if in_a_program:
            tm.shell("echo {id} > {file}; sleep 100", id=here.job_id, file=folder / "job")
        else:
            Path(folder, "job").write_text(f"{here.job_id}\n")
            signal.pause()

    with tm.Cluster("lsf") as cluster:
        future = cluster.submit(task)
        wait_until(lambda: os.path.exists("job") and Path("job").read_text().endswith("\n"))
        subprocess.run(["bkill", Path("job").read_text().strip()], check=True)
        assert future.result() == 2
