import json
import shutil
from pathlib import Path

import pytest

import teamster as tm

from support import ROOT, teamster, write

pytestmark = pytest.mark.slurm

POOLS = """
    backend = "slurm"

    [pools.cpu]
    queue = "cpu"
    cores = 1
    memory = "1GB"
    max_jobs = 1

    [pools.big]
    queue = "bigmem"
    max_memory = "256GB"

    [pools.gpu]
    queue = "gpu"
    cores = 1
    memory = "1GB"
    gpus = 1
"""
WHERE = """
    import os
    import teamster as tm

    def where(*_):
        with open("slurm-commands.log") as log:
            submissions = sum(line.startswith("sbatch") for line in log)
        memory = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
        return {"queue": os.environ["SLURM_JOB_PARTITION"], "megabytes": memory, "submissions": submissions}
"""


def test_each_target_runs_in_the_partition_that_fits_and_the_gpu_job_waits_for_its_target(slurm):
    write("teamster.toml", POOLS)
    write(
        "pipeline.py",
        WHERE
        + """
    pipeline = tm.Pipeline()
    plain = pipeline.add("plain", where)
    large = pipeline.add("large", where, plain).using(memory="100GB")
    gpu = pipeline.add("gpu", where, large).using(gpus=1)
    pipeline.add("after", where, gpu, tm.each(range(4)))
    """,
    )
    teamster("run")
    plain, large, gpu = (tm.read(name) for name in ("plain", "large", "gpu"))
    assert [target["queue"] for target in (plain, large, gpu, *tm.read("after"))] == [
        *("cpu", "bigmem", "gpu"),
        *["cpu"] * 4,
    ]
    assert large["megabytes"] >= 100 * 1024
    assert (plain["submissions"], large["submissions"], gpu["submissions"]) == (1, 2, 3)
    assert slurm.queue() == {}


def test_without_pools_a_target_gets_a_job_of_the_memory_that_it_asks_for(slurm):
    write(
        "pipeline.py",
        WHERE
        + """
    pipeline = tm.Pipeline(memory="500MB")
    pipeline.add("large", where, pipeline.add("small", where)).using(memory="1000MB")
    """,
    )
    teamster("run", "--backend", "slurm")
    assert 500 <= tm.read("small")["megabytes"] < 1000 <= tm.read("large")["megabytes"]


def test_a_target_that_fits_no_pool_fails_the_run_before_anything_is_submitted(slurm):
    write("teamster.toml", POOLS)
    pipeline = tm.Pipeline()
    pipeline.add("huge", abs, pipeline.add("plain", abs, 1)).using(memory="2TB")
    with pytest.raises(tm.NoPoolFits, match="huge") as raised:
        pipeline.run()
    assert list(raised.value.failures) == ["huge"]
    assert slurm.calls("sbatch") == []


def built_in_last_run():
    journal = max(Path().glob(".teamster/runs/*/journal.jsonl"))
    events = [
        event for event in map(json.loads, journal.read_text().splitlines()) if event["event"] == "TargetProgress"
    ]
    return {event["target"]: event["built"] for event in events if event.get("built")}


def test_a_second_run_calls_no_slurm_command_and_a_changed_file_rebuilds_one_branch(slurm):
    write("teamster.toml", POOLS)
    for name in "abc":
        write(f"data/{name}", name)
    write(
        "pipeline.py",
        """
        import teamster as tm
        pipeline = tm.Pipeline()
        texts = pipeline.add("texts", tm.File.read_text, tm.each(pipeline.files("inputs", "data/*")))
        pipeline.add("all", "".join, texts)
        pipeline.add("apart", abs, -1)
        """,
    )
    teamster("run")
    commands = slurm.calls()
    teamster("run")
    assert built_in_last_run() == {}
    assert slurm.calls() == commands
    write("data/b", "B")
    teamster("run")
    assert built_in_last_run() == {"inputs": 1, "texts": 1, "all": 1}
    assert tm.read("all") == "aBc"


def test_the_next_run_starts_with_the_memory_that_a_target_grew_to(slurm):
    write(
        "pipeline.py",
        """
        import time
        import teamster as tm

        def hungry():
            held = b"x" * (750 << 20)
            if tm.context().memory == 200 << 20:
                time.sleep(60)  # where memory is polled, the end comes later
            return tm.context().attempt

        pipeline = tm.Pipeline(rerun="always")
        pipeline.add("hungry", hungry).using(memory="200MB")
        """,
    )
    teamster("run", "--backend", "slurm")
    assert tm.read("hungry") > 1
    assert "`hungry` starts with " in teamster("run", "--backend", "slurm").stderr
    assert tm.read("hungry") == 1


def test_keep_leaves_the_jobs_for_the_next_run(slurm):
    write("teamster.toml", POOLS)
    write(
        "pipeline.py",
        """
        import teamster as tm
        pipeline = tm.Pipeline(rerun="always")
        pipeline.add("job", lambda: tm.context().job_id)
        """,
    )
    teamster("run", "--keep", "10m")
    first = tm.read("job")
    assert list(slurm.queue()) == [first]
    teamster("run")
    assert tm.read("job") == first
    assert len(slurm.calls("sbatch")) == 1


def test_the_example_gives_the_same_report_on_both_backends(slurm):
    reports = []
    for backend in ("local", "slurm"):
        shutil.copytree(ROOT / "examples/stdlib", backend, ignore=shutil.ignore_patterns(".teamster", "report.md"))
        teamster("run", "--backend", backend, cwd=backend)
        reports.append(Path(backend, "report.md").read_text())
    assert reports[0] == reports[1]
    assert "| `asyncio` |" in reports[0]
    assert slurm.calls("sbatch")
    assert slurm.queue() == {}
