"""`teamster init`, `doctor` and `script`."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from teamster.journal.events import Size
from teamster.model.config import load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.site import Limit, Node, Queue, Site
from teamster.model.units import GIB
from teamster.sites.diagnosis import STEPS, ended_early
from teamster.sites.doctor import examine
from teamster.sites.first_config import config_text, find_backend, write_config
from teamster.sites.probe import ProbeResult, shortfall

from support import PATIENCE, ROOT, shim, stand_ins, teamster, write
from support.sites import EVERY, LIVE, backend_name, job_user, queue


@pytest.mark.parametrize("system", LIVE)
def test_init_doctor_and_run_work_on_the_example_with_no_edit(system, folder):
    for file in (ROOT / "examples" / "stdlib").glob("*.py"):
        shutil.copy(file, folder)
    user = job_user(system)
    assert f'backend = "{system}"' in teamster("init", **user).stdout
    report = teamster("doctor", **user).stdout
    pools = re.findall(r"^pool (\w+)", report, re.M)
    assert sorted(pools) == ["bigmem"] * (system == "slurm") + ["cpu", "gpu"]
    assert re.findall(r"^  ok +(\w+(?: \w+)*)", report, re.M) == list(STEPS) * len(pools)
    teamster("run", **user)
    assert "argparse" in (folder / "report.md").read_text()


@pytest.mark.parametrize("system", EVERY[3:])
def test_init_reads_the_queues_of_pbs_and_lsf(system, folder):
    write_config(folder, None, None)
    config = load_config(folder)
    assert config.backend == backend_name(system)
    assert (config.pools["cpu"].queue, config.pools["cpu"].max_cores) == (queue(system, "cpu"), 8)
    assert (config.pools["gpu"].queue, config.pools["gpu"].max_gpus.number) == ("gpu", 2)


def test_init_prefers_ordinary_queues_and_lists_the_rest(tmp_path):
    def nodes(memory, gpus=0, number=1):
        return Queue((Node(64, memory * GIB - 1, gpus, number=number),))

    queues = {"debug": nodes(256, number=900), "short": nodes(256, number=90), 'we"ird': nodes(256, number=80)}
    queues |= {
        "smith-lab": nodes(4096, 8, 20),
        "gpu_shared": nodes(512, 4),
        "largemem": nodes(2048),
        "jones": nodes(4096),
    }
    site = Site(queues, limits=(Limit(2, queues=frozenset(["short"])),))
    write("teamster.toml", text := config_text("slurm", site, {"key": ["a"]}, "ssh login1"))
    config = load_config(tmp_path)
    assert {name: pool.queue for name, pool in config.pools.items()} == {
        "cpu": 'we"ird',
        "bigmem": "largemem",
        "gpu": "gpu_shared",
    }
    assert (config.pools["cpu"].max_memory, config.submit_via, config.site) == (255 * GIB, "ssh login1", {})
    assert all(f"#   {name}" in text for name in queues)


def test_init_never_overwrites(tmp_path):
    write("teamster.toml", "mine")
    done = teamster("init", check=False)
    assert (done.returncode, Path("teamster.toml").read_text()) == (2, "mine")
    assert "exists already" in done.stderr


def test_init_never_runs_a_submit_command_and_does_not_guess(tmp_path, monkeypatch):
    commands = tmp_path / "bin"
    for name in ("qsub", "sbatch", "bsub", "condor_submit"):
        shim(commands, name, ">submitted\n")
    monkeypatch.setenv("PATH", str(commands))
    assert find_backend(None) is None

    shim(commands, "qstat", "echo Unknown option: version >&2; exit 2\n")
    shim(commands, "sinfo", "echo Unable to contact slurm controller >&2; exit 1\n")
    with pytest.raises(TeamsterError, match="slurm: Unable to contact"):
        write_config(tmp_path, None, None)
    assert not (tmp_path / "teamster.toml").exists()

    shim(commands, "sinfo", "echo cpu\n")
    assert find_backend(None) == "slurm"
    monkeypatch.setenv("PATH", f"{stand_ins.install('pbs', tmp_path / 'pbs')}:{commands}")
    with pytest.raises(ConfigError, match=r"slurm and pbs all answer.*--backend"):
        find_backend(None)
    assert not (tmp_path / "submitted").exists()


def test_without_a_batch_system_init_and_doctor_use_this_machine():
    teamster("init", env={"PATH": os.devnull})
    assert load_config(Path()).backend == "local"
    found = json.loads(teamster("doctor", "--json").stdout)
    assert found["ok"] and found["backend"] == "local"
    assert [(step["name"], step["state"]) for step in found["pools"]["local"]] == [(name, "ok") for name in STEPS]


@pytest.mark.slurm
def test_doctor_names_the_failed_step_and_the_setting_and_shows_no_key(slurm, tmp_path):
    metadata = write(tmp_path / "old" / "dask-1.dist-info" / "METADATA", "Name: dask\nVersion: 1\n")
    hidden = shim(tmp_path, "hidden", f'exec {sys.executable} "${{@:1:3}}" /no/such/run "$5"\n')
    pools = {
        'account = "nosuch"': ("accepted", "Invalid account", "`account`"),
        'queue = "cpu"\ncores = 64': ("accepted", "at most 8 cores", "`"),
        'options = ["--hold"]': ("started", "JobHeld", "`options`"),
        'env = {TOKEN = "hunter2hunter2"}\nsetup = "ls $TOKEN"': ("environment", "access '$TOKEN'", "`setup`"),
        'python = "/no/such/python"': ("environment", "/no/such/python: No such file", "`python`"),
        f'env = {{PYTHONPATH = "{metadata.parents[1]}"}}': ("versions", "dask 1, not", "`python`"),
        f'python = "{hidden}"': ("store visible", "/no/such/run is not visible", "`directory`"),
        'cores = 4\noptions = ["-c 2"]': ("resources as asked", "asked for 4 cores, and may use 2", "`options`"),
    }
    tables = (f"[pools.p{number}]\n{settings}\n" for number, settings in enumerate(pools))
    write("teamster.toml", 'backend = "slurm"\n' + "".join(tables))
    done = teamster("doctor", check=False)
    assert done.returncode == 1
    for number, (step, evidence, setting) in enumerate(pools.values()):
        section = done.stdout.partition(f"pool p{number}\n")[2].partition("\n\n")[0]
        assert re.findall("FAILED +(.*)", section) == [step], section
        assert evidence in section
        assert setting in section
    assert "hunter2" not in done.stdout + done.stderr
    assert "PRIVATE KEY" not in done.stdout + done.stderr
    assert slurm.queue() == {}


@pytest.mark.slurm
def test_doctor_shows_why_a_job_waits_and_takes_it_back(slurm):
    write("teamster.toml", 'backend = "slurm"\n[pools.a]\nqueue = "closed"\nmin_jobs = 3\n[pools.b]\n')
    report = teamster("doctor", "a", "--wait", "8s", check=False).stdout
    assert "pool b" not in report
    assert re.search(r"FAILED  (started\n.*still pending after 8s|accepted)", report)
    assert len(slurm.calls("sbatch")) <= 1
    assert slurm.queue() == {}


@pytest.mark.parametrize(
    ("reason", "last_words", "log", "step", "setting"),
    [
        ("FAILED", "cannot reach the driver from c1 (refused). If the driver", "", "connected", "`interface`"),
        ("it ran for 600 s (`start_timeout`) without connecting", None, "", "connected", "start_timeout"),
        ("FAILED: JobLaunchFailure", None, None, "store visible", "`directory`"),
        ("Eqw: error: can't chdir to /work", None, None, "store visible", "`directory`"),
        (
            "",
            None,
            "teamster: the job stops, because this failed with status 1: cd /work",
            "store visible",
            "`directory`",
        ),
        ("PENDING: PartitionTimeLimit", None, None, "started", "`walltime`"),
        ("OUT_OF_MEMORY", None, "", "environment", "`memory`"),
    ],
)
def test_an_early_end_is_laid_at_the_right_step(reason, last_words, log, step, setting):
    failure = ended_early(reason, last_words, log, "/work")
    assert failure.step == step
    assert setting in failure.advice


def test_missing_memory_and_gpus_are_noticed():
    found = ProbeResult("c1", "python", None, GIB, [], None)
    assert "`memory`" in shortfall(Size(1, 2 * GIB), found, True)[1]
    assert "`gpus`" in shortfall(Size(1, GIB, 1), found, True)[1]
    assert shortfall(Size(1, GIB, 1), found, False) is None


@pytest.mark.slurm
def test_script_prints_the_request_and_submits_nothing(slurm):
    write("teamster.toml", 'backend = "slurm"\n[pools.a]\ncores = 2\nmemory = "0.5G"\n[pools.b]\n')
    assert {"#SBATCH --cpus-per-task=2", "#SBATCH --mem=512M"} <= set(teamster("script", "a").stdout.splitlines())
    assert "name one of a, b" in teamster("script", check=False).stderr
    assert slurm.calls("sbatch") == []


@pytest.mark.slurm
def test_doctor_warns_of_a_whole_node_and_of_a_cached_or_slow_listing(slurm, tmp_path, monkeypatch):
    slurm.replace("sbatch", 'exec "$real" --partition=exclusive "$@"')
    slurm.replace("squeue", f"sleep 0.1; cat {tmp_path}/cache")

    write(tmp_path / "cache", "JOBID|STATE\n")
    monkeypatch.setattr("teamster.sites.cautions.SLOW_LISTING", 0.05)
    lines = []
    found = examine(load_config(tmp_path, {"backend": "slurm"}), [], PATIENCE, lines.append)
    size, cached, slow = found.warnings["default"]
    assert "asked for 1 core and was given 8" in size and "cached" in cached and "slow" in slow
    assert found.ok and f"WARNING {size}" in "\n".join(lines) and "All is well" not in lines[-1]
