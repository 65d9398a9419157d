"""`autosize` on real workloads: their tasks are replayed through the history, the learner and its retry steps.

The workloads are reduced from the Nextflow traces that Bader, Skalski, Lehmann, Scheinert, Will, Thamsen and Kao
published with "Sizey: Memory-Efficient Execution of Scientific Workflow Tasks" (IEEE Cluster 2024;
github.com/dos-group/sizey). They are not part of this project. Each is a CSV file with a row for each task, and the
columns step, ready_at, asked_memory, bytes_read, seconds and peak_memory.
"""

import csv
import heapq
import os
import random
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from harness import Missing, if_there, show

from teamster.history.sizing import SizePlan, after_running_out
from teamster.history.targets import History, Subject
from teamster.model.resources import Resources

GOALS = {"rnaseq": 0.90, "methylseq": 0.90, "mag": 0.65}
MOST_RETRIED = 0.04
SEEDS = range(100)


class Task(NamedTuple):
    step: str
    ready_at: float
    asked_memory: int
    input_size: int
    seconds: float
    peak_memory: int


class Outcome(NamedTuple):
    used: float
    """Peak memory times seconds, over what was reserved. An attempt that had too little counts in full as reserved."""
    retried: float


def replay(known: Iterable[Task], tasks: list[Task], learns: bool = False) -> Outcome:
    """With `learns`, a task that has ended by the time that another is ready is history to that one."""
    with tempfile.TemporaryDirectory() as folder:
        earlier = History(Path(folder, "history"))
        for task in known:
            earlier.of(task.step, b"").record(task.input_size, None, task.seconds, task.peak_memory)
        earlier.save()
        history = History(Path(folder, "history"))
        steps = {task.step: history.of(task.step, b"") for task in tasks}
    plans: dict[str, SizePlan] = {}
    running: list[tuple[float, Task, bool]] = []
    reserved = retried = 0.0
    for task in sorted(tasks, key=lambda task: task.ready_at):
        while learns and running and running[0][0] <= task.ready_at:
            _, ended, was_missed = heapq.heappop(running)
            steps[ended.step].record(ended.input_size, None, ended.seconds, ended.peak_memory, was_missed=was_missed)
        guess = None
        if evidence := steps[task.step].evidence():
            if task.step not in plans or plans[task.step].evidence is not evidence:
                plans[task.step] = SizePlan(evidence)
            subject = Subject(steps[task.step], task.input_size)
            guess = plans[task.step].guess(subject, Resources(memory=task.asked_memory)).memory
        attempts = _attempts(task, guess)
        reserved += sum(attempts) * task.seconds
        retried += len(attempts) > 1
        heapq.heappush(running, (task.ready_at + len(attempts) * task.seconds, task, len(attempts) > 1))
    return Outcome(sum(task.peak_memory * task.seconds for task in tasks) / reserved, retried / len(tasks))


def _attempts(task: Task, guess: int | None) -> list[int]:
    """The memory of each. Beyond what was asked, it doubles as it does without `autosize`."""
    attempts: list[int] = []
    while guess and guess < min(task.peak_memory, task.asked_memory):
        attempts.append(guess)
        guess = after_running_out(guess, guess, len(attempts) - 1, task.asked_memory)
    attempts.append(guess or task.asked_memory)
    while attempts[-1] < task.peak_memory:
        attempts.append(2 * attempts[-1])
    return attempts


def with_half_as_history(tasks: list[Task], seed: int) -> Outcome:
    shuffled = random.Random(seed).sample(tasks, len(tasks))
    return replay(shuffled[: len(tasks) // 2], shuffled[len(tasks) // 2 :])


def _read(path: Path) -> list[Task]:
    if not path.is_file():
        raise Missing(f"there is no {path}")
    with path.open() as file:
        return [
            Task(
                row["step"],
                float(row["ready_at"]),
                int(row["asked_memory"]),
                int(row["bytes_read"]),
                float(row["seconds"]),
                int(row["peak_memory"]),
            )
            for row in csv.DictReader(file)
        ]


def autosize() -> None:
    """Memory used in three nf-core workflows, from the traces of Bader et al. (Sizey, IEEE Cluster 2024)."""
    for name, goal in GOALS.items():
        with if_there(name):
            if not os.environ.get("WORKLOADS"):
                raise Missing("it needs the traces: make bench CASES=autosize WORKLOADS=folder")
            tasks = _read(Path(os.environ["WORKLOADS"], f"{name}.csv"))
            used, retried = zip(*(with_half_as_history(tasks, seed) for seed in SEEDS), strict=True)
            mean = statistics.mean(used)
            figures = f"{mean:.1%} used ({min(used):.1%} to {max(used):.1%} over {len(SEEDS)} seeds)"
            show(f"{name}, half as history", figures, mean >= goal, f"{goal:.0%}")
            figures = f"{statistics.mean(retried):.1%} (at most {max(retried):.1%})"
            show(f"{name}, tasks retried", figures, max(retried) <= MOST_RETRIED, f"{MOST_RETRIED:.0%}")
            as_asked, first = replay([], tasks), replay([], tasks, learns=True)
            figures = f"{first.used:.1%} used, {first.retried:.1%} retried"
            show(f"{name}, no history", figures, first.used >= as_asked.used, f"as asked, {as_asked.used:.1%}")
