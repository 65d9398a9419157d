"""`hydra/launcher=teamster`, in a real multirun."""

import json
import subprocess
import sys

import pytest

from teamster.model.keywords import ResourceKeys

from support import write

APP = """
    import json, logging, os, pathlib
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("twice", lambda value: 2 * value)

    @hydra.main(config_path=".", config_name="config", version_base=None)
    def train(config):
        import teamster as tm

        logging.getLogger("train").info("seed %d", config.seed)
        if (config.seed, config.threads) == (1, 1):
            raise ValueError("it diverged")
        task = tm.context()
        result = [config.seed, config.doubled, task.cores, task.memory, os.environ["SLURM_JOB_PARTITION"]]
        pathlib.Path(HydraConfig.get().runtime.output_dir, "result.json").write_text(json.dumps(result))

    if __name__ == "__main__":
        train()
"""
CONFIG = """
    seed: 0
    threads: 1
    doubled: ${twice:${seed}}
"""
POOLS = """
    [pools.cpu]
    queue = "cpu"
    cores = 2
    memory = "1GB"
    max_jobs = 1
"""


def multirun(folder, *overrides):
    write(folder / "app.py", APP)
    write(folder / "config.yaml", CONFIG)
    command = [sys.executable, "app.py", "--multirun", "hydra/launcher=teamster", "hydra.sweep.dir=sweep", *overrides]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)


@pytest.mark.slurm
def test_each_job_gets_the_resources_that_it_names_and_one_failure_leaves_the_other_results(slurm, tmp_path):
    write(tmp_path / "teamster.toml", POOLS)
    launcher = ["hydra.launcher.backend=slurm", "hydra.launcher.cores=${threads}", "hydra.launcher.memory=400MB"]
    done = multirun(tmp_path, *launcher, "threads=1,2", "seed=0,1,2")

    assert done.returncode == 1
    assert "Job #1 (threads=1 seed=1) failed: ValueError('it diverged')" in done.stdout, done.stdout + done.stderr
    assert 'raise ValueError("it diverged")' in done.stderr
    results = {int(file.parent.name): json.loads(file.read_text()) for file in tmp_path.glob("sweep/*/result.json")}
    memory = 400 * 2**20
    assert results == {job: [job % 3, job % 3 * 2, job // 3 + 1, memory, "cpu"] for job in (0, 2, 3, 4, 5)}
    logged = (tmp_path / "sweep/5/app.log").read_text().splitlines()
    assert [line.rpartition(" - ")[2] for line in logged] == ["seed 2"]
    assert set(slurm.queue().values()) <= {"COMPLETING"}


def test_a_misspelt_resource_is_refused_before_any_job_starts(tmp_path):
    done = multirun(tmp_path, "+hydra.launcher.memroy=1GB", "seed=0,1")
    assert done.returncode == 1
    assert "hydra.launcher" in done.stderr and "memory" in done.stderr
    assert not (tmp_path / "sweep/0").exists()


@pytest.mark.quick
def test_the_launcher_offers_only_real_resources():
    from hydra_plugins.teamster_launcher import RESOURCE_KEYS

    assert set(RESOURCE_KEYS) <= ResourceKeys.__optional_keys__
