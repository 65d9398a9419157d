"""How much of what a pipeline's jobs are allocated its tasks hold: on the Slurm testbed, and in simulation.

The workloads are those of `sizes.py`, from the traces of Bader et al. "Blind" is the same scheduler given no history
and no word of what the pipeline has left, as it is for plain tasks.
"""

import csv
import os
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from harness import HERE, Missing, if_there, need_slurm, run, scratch, show

from teamster import Pool
from teamster.model.units import format_time

sys.path.append(str(HERE.parent / "tests"))  # for the simulation

CONFIG = """
backend = "slurm"
[pools.cpu]
queue = "cpu"
cores = 2
memory = "4GB"
max_jobs = 4
[pools.big]
queue = "bigmem"
[pools.gpu]
queue = "gpu"
max_gpus = 1
"""
PIPELINE = """
import time, teamster as tm

def sleep(seconds, *before):
    time.sleep(seconds)

pipeline, before = tm.Pipeline(), []
for number, (seconds, request) in enumerate({stages!r}):
    branches = tm.each(dict(enumerate(seconds)))
    before = [pipeline.add(f"stage{{number}}", sleep, branches, *before, number).using(rerun="always", **request)]
"""
CPU: dict[str, Any] = {"pool": "cpu"}
BIG: dict[str, Any] = {"pool": "big", "cores": 4, "memory": "60GB"}
GPU: dict[str, Any] = {"pool": "gpu", "gpus": 1}
Stages = list[tuple[list[float], dict[str, Any]]]
MIXED: Stages = [([4] * 94 + [30] * 2, CPU), ([30] * 2, BIG), ([20] * 2, GPU), ([10], CPU)]
SHORT_TAIL: Stages = [([3] * 40 + [12] * 4 + [60], CPU), ([15], BIG)]


class Outcome(NamedTuple):
    seconds: float
    cores: float
    """The part of the allocated core-seconds that tasks held."""
    gpus: float | None
    jobs: int

    def __str__(self) -> str:
        gpus = "" if self.gpus is None else f" and {self.gpus:.1%} of GPU time"
        time = f"{self.seconds:.0f} s" if self.seconds < 1000 else format_time(self.seconds)
        return f"{self.cores:.1%} of core time{gpus} used, in {time} and {self.jobs} jobs"


# On Slurm


def run_twice(stages: Stages) -> list[Outcome]:
    """Only the tasks' sleep counts as used."""
    need_slurm()
    cores = sum(sum(seconds) * request.get("cores", 1) for seconds, request in stages)
    gpus = sum(sum(seconds) * request.get("gpus", 0) for seconds, request in stages)
    outcomes, seen = [], set()
    with scratch() as folder:
        (folder / "teamster.toml").write_text(CONFIG)
        (folder / "pipeline.py").write_text(PIPELINE.format(stages=stages))
        for _ in range(2):
            seconds = run([sys.executable, "-m", "teamster", "run"], folder)[0]
            jobs = {job: sizes for job, sizes in _accounts(folder).items() if job not in seen}
            seen |= jobs.keys()
            core_seconds, gpu_seconds = map(sum, zip(*jobs.values(), strict=True))
            outcomes.append(Outcome(seconds, cores / core_seconds, gpus / gpu_seconds if gpus else None, len(jobs)))
    return outcomes


def _accounts(folder: Path) -> dict[str, tuple[int, int]]:
    """The core-seconds and GPU-seconds of each job that was submitted from a folder."""
    fields = "--format=JobIDRaw,WorkDir,ElapsedRaw,AllocCPUS,Partition"
    lines = run(["sacct", "--allocations", "--parsable2", "--noheader", "--starttime=now-1hour", fields], folder)[1]
    accounts = {}
    for job, directory, seconds, cores, queue in (line.split("|") for line in lines.splitlines()):
        if directory == str(folder):
            accounts[job] = int(seconds) * int(cores), int(seconds) * (queue == "gpu")
    return accounts


def mixed() -> None:
    """four stages of sleeping tasks in three pools of the Slurm testbed, by sacct (5 minutes)"""
    with if_there("Slurm"):
        first, second = run_twice(MIXED)
        show("first run", str(first))
        is_met = second.cores >= 0.8 and (second.gpus or 0) >= 0.75 and second.seconds <= 150
        show("second run", str(second), is_met, "80%, 75% and 150 s")
        show("load average", f"{os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


def tail() -> None:
    """45 sleeping tasks of 3 to 60 s, the longest last, and then a large one, on the Slurm testbed (3 minutes)"""
    with if_there("Slurm"):
        for name, outcome in zip(("first run", "second run"), run_twice(SHORT_TAIL), strict=True):
            show(name, str(outcome))


# In simulation


def simulated(
    steps: list[Any], pools: dict[str, Pool], waits: tuple[float, float], blind: bool, seed: int = 0
) -> Outcome:
    """Each job waits for a random time between the two `waits`."""
    from support.fake_site import Habits
    from support.simulated_pipeline import SimulatedPipeline
    from support.simulation import simulate

    async def story(world: Any) -> None:
        chance = random.Random(seed)
        for pool in pools:
            for _ in range(30):
                world.scheduler.queue_waits.record(pool, chance.uniform(*waits))
        world.pipeline = SimulatedPipeline(world, steps, blind)
        world.seconds = await world.pipeline.run()

    world = simulate(story, pools, Habits(queue_delay=waits), seed=seed, tick=5)
    cores = sum(job.cores * job.seconds for job in world.jobs)
    gpus = sum(job.gpus * job.seconds for job in world.jobs)
    started = sum(job.started is not None for job in world.jobs)
    used = world.pipeline
    return Outcome(world.seconds, used.core_seconds / cores, used.gpu_seconds / gpus if gpus else None, started)


def shapes() -> None:
    """second runs of simulated pipelines, with queue waits of 2 to 3 minutes"""
    from support.simulated_pipeline import Step, chain

    chance = random.Random(0)
    fan = [chance.uniform(100, 140) for _ in range(1000)]
    heavy = [min(20 * chance.paretovariate(1.1), 1500) for _ in range(600)]
    cases = {
        "wide fan": chain(Step("split", [300], BIG), Step("each", fan, CPU), Step("join", [300], BIG)),
        "long chain": chain(
            *(Step(f"step{i}", [200 + 10 * i], ({**CPU, "cores": 4}, BIG, GPU)[i % 3]) for i in range(15))
        ),
        "heavy tail": chain(Step("each", heavy, CPU), Step("join", [300], BIG)),
    }
    pools = {"cpu": Pool(queue="cpu", cores=4, max_jobs=30), "big": Pool(queue="big"), "gpu": Pool(queue="gpu", gpus=1)}
    for name, steps in cases.items():
        blind, ours = (simulated(steps, pools, (120, 180), blind) for blind in (True, False))
        show(f"{name}, blind", str(blind))
        show(name, str(ours), ours.cores > blind.cores and ours.seconds < blind.seconds, "better in both")


def steps_of(path: Path, seed: int = 0) -> list[Any]:
    """History has a random half of the tasks. The traces have no graph, so it is inferred from their times.

    A step needs the whole of each that had ended before it began. It also follows, branch by branch, the latest to have
    begun of those that had a result by then.
    """
    from support.simulated_pipeline import Step

    if not path.is_file():
        raise Missing(f"there is no {path}")
    by_step = defaultdict(list)
    with path.open() as file:
        for row in csv.DictReader(file):
            by_step[row["step"]].append(row)
    chance, steps = random.Random(seed), []
    ends: dict[str, list[float]] = {}
    for name, rows in by_step.items():
        began, seconds = float(rows[0]["ready_at"]), [max(float(row["seconds"]), 0.1) for row in rows]
        after = tuple(other for other, times in ends.items() if max(times) <= began)
        under_way = [other for other, times in ends.items() if min(times) <= began < max(times)]
        follows = under_way[-1] if under_way and len(rows) > 1 else None
        request = {"cores": int(rows[0]["asked_cores"]), "memory": f"{int(rows[0]['asked_memory']) // 2**20}MB"}
        before = {position: each for position, each in enumerate(seconds) if chance.random() < 0.5}
        steps.append(Step(name, seconds, request, after, follows, before, [int(row["bytes_read"]) for row in rows]))
        ends[name] = [float(row["ready_at"]) + each for row, each in zip(rows, seconds, strict=True)]
    return steps


def workloads() -> None:
    """three nf-core workflows (traces of Bader et al.), simulated with queue waits of 1 to 30 minutes and 100 jobs"""
    for name in ("rnaseq", "methylseq", "mag"):
        with if_there(name):
            if not os.environ.get("WORKLOADS"):
                raise Missing("it needs the traces: make bench CASES=workloads WORKLOADS=folder")
            steps = steps_of(Path(os.environ["WORKLOADS"], f"{name}.csv"))
            blind, ours = (simulated(steps, {"cpu": Pool()}, (60, 1800), blind) for blind in (True, False))
            show(f"{name}, blind", str(blind))
            show(name, str(ours), ours.cores >= 0.9 and ours.seconds < blind.seconds, "90%, and sooner")
