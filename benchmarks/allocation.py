"""How much of what a pipeline's jobs are allocated its tasks hold: on the Slurm testbed, and in simulation.

The workloads are those of `sizes.py`, from the traces of Bader et al. "Blind" is the same scheduler given no history
and no word of what the pipeline has left, as it is for plain tasks.
"""

import csv
import json
import os
import random
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness import HERE, WORKERS, Missing, if_there, need_slurm, run, scratch, show

from teamster import Pool
from teamster.model.units import format_time

sys.path.append(str(HERE.parent / "tests"))  # for the simulation

TEAMSTER_RUN = [sys.executable, "-m", "teamster", "run"]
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
LARGE: dict[str, Any] = {**BIG, "cores": 2}
LIVE_SHAPES: dict[str, Stages] = {
    "wide fan": [([6], LARGE), ([4] * 48, CPU), ([6], LARGE)],
    "long chain": [([7], request) for request in (CPU | {"cores": 2}, LARGE, GPU) * 2][:5],
    "heavy tail": [([3] * 32 + [8] * 3 + [24], CPU), ([10], LARGE)],
}


class Outcome(NamedTuple):
    seconds: float
    cores: float
    """The part of the allocated core-seconds that tasks held."""
    gpus: float | None
    jobs: int
    forecast_error: float | None
    """By what part the forecast's core-hours exceeded those allocated."""

    def __str__(self) -> str:
        gpus = "" if self.gpus is None else f" and {self.gpus:.1%} of GPU time"
        time = f"{self.seconds:.0f} s" if self.seconds < 1000 else format_time(self.seconds)
        return f"{self.cores:.1%} of core time{gpus} used, in {time} and {self.jobs} jobs"


def compare_runs(name: str, other: str, before: Outcome, after: Outcome, is_met: bool, goal: str) -> None:
    show(f"{name}, {other}", str(before))
    show(name, str(after), is_met, goal)
    if (error := after.forecast_error) is not None:
        show(f"{name}, forecast of core time", f"{error:+.1%}", abs(error) <= 0.15, "within 15%")


def is_better(after: Outcome, before: Outcome) -> bool:
    return after.cores > before.cores and after.seconds < before.seconds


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
        for has_history in (False, True):
            forecast = _forecast(folder) if has_history else None
            seconds = run(TEAMSTER_RUN, folder)[0]
            jobs = {job: sizes for job, sizes in _accounts(folder).items() if job not in seen}
            seen |= jobs.keys()
            core_seconds, gpu_seconds = map(sum, zip(*jobs.values(), strict=True))
            used = cores / core_seconds, gpus / gpu_seconds if gpus else None
            outcomes.append(Outcome(seconds, *used, len(jobs), forecast and forecast / core_seconds - 1))
    return outcomes


def _forecast(folder: Path) -> float:
    """In core-seconds."""
    targets = json.loads(run([*TEAMSTER_RUN, "--dry-run", "--json"], folder)[1])
    return 3600 * sum(pool["core_hours"] for target in targets for pool in target["forecast"]["pools"])


def _accounts(folder: Path) -> dict[str, tuple[int, int]]:
    """The core-seconds and GPU-seconds of each job that was submitted from a folder."""
    fields = "--format=JobIDRaw,ElapsedRaw,AllocCPUS,Partition,WorkDir"
    lines = run(["sacct", "--allocations", "--parsable2", "--noheader", "--starttime=now-1hour", fields], folder)[1]
    accounts = {}
    for line in lines.splitlines():
        if line.endswith(f"|{folder}"):  # the folders of other jobs may have any character in their names
            job, seconds, cores, queue, _ = line.split("|", 4)
            accounts[job] = int(seconds) * int(cores), int(seconds) * (queue == "gpu")
    return accounts


def mixed() -> None:
    """four stages of sleeping tasks in three pools of the Slurm testbed, by sacct (5 minutes)"""
    with if_there("Slurm"):
        first, second = run_twice(MIXED)
        is_met = second.cores >= 0.8 and (second.gpus or 0) >= 0.75 and second.seconds <= 150
        compare_runs("mixed", "first run", first, second, is_met, "80%, 75% and 150 s")
        show("load average", f"{os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


def tail() -> None:
    """a heavy tail, a wide fan and a long chain of sleeping tasks, side by side on the Slurm testbed (2 minutes)"""
    with if_there("Slurm"), ThreadPoolExecutor(len(LIVE_SHAPES)) as threads:
        for name, (first, second) in zip(LIVE_SHAPES, threads.map(run_twice, LIVE_SHAPES.values()), strict=True):
            compare_runs(name, "first run", first, second, second.seconds < first.seconds, "sooner")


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

    world = simulate(story, pools, Habits(queue_delay=waits), seed=seed, tick=waits[1] / 100 + 3)
    cores = sum(job.cores * job.seconds for job in world.jobs)
    gpus = sum(job.gpus * job.seconds for job in world.jobs)
    started = sum(job.started is not None for job in world.jobs)
    used = world.pipeline
    error = used.forecast and sum(pool.core_seconds for pool in used.forecast.pools.values()) / cores - 1
    return Outcome(world.seconds, used.core_seconds / cores, used.gpu_seconds / gpus if gpus else None, started, error)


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
        compare_runs(name, "blind", blind, ours, is_better(ours, blind), "better in both")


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
            with ProcessPoolExecutor(WORKERS) as processes:
                blind, ours = processes.map(partial(simulated, steps, {"cpu": Pool()}, (60, 1800)), (True, False))
            is_met = ours.cores >= 0.9 and ours.seconds < blind.seconds
            compare_runs(name, "blind", blind, ours, is_met, "90%, and sooner")
