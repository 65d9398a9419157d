"""Pipelines of many branches, many targets and large values. Times are those of whole processes."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import WORKERS, apart, best_of, compare, if_there, program, r_with, run, scratch, show

import teamster as tm

BRANCHED = """
import teamster as tm

def numbers(count): return list(range(count))
def square(n): return n * n

pipeline = tm.Pipeline()
squares = pipeline.add("squares", square, tm.each(pipeline.add("numbers", numbers, {count})))
pipeline.add("total", sum, squares)
"""
TARGETS = """
library(targets)
list(
  tar_target(numbers, seq_len({count})),
  tar_target(squares, as.numeric(numbers)^2, pattern = map(numbers)),
  tar_target(total, sum(squares))
)
"""
SNAKEFILE = """
rule total:
    input: expand("squares/{{n}}", n=range({count}))
    output: "total"
    run: open(output[0], "w").write(str(sum(int(open(name).read()) for name in input)))
rule square:
    output: "squares/{{n}}"
    shell: "echo $(({{wildcards.n}} ** 2)) >{{output}}"
"""
SEPARATE = """
import teamster as tm

def step(n): return n + 1

pipeline, last = tm.Pipeline(), 0
for n in range({count}):
    last = pipeline.add(f"step{{n}}", step, {argument})
"""
EACH_ITS_OWN = """
import teamster as tm

def step(n): return n + 1
def closure(n): return lambda: n + 1

pipeline = tm.Pipeline()
for n in range({count}):
    pipeline.add(f"step{{n}}", {function})
"""
OWN_FUNCTION = 'globals()[f"step{n}"]'
FAILING = """
import teamster as tm

def numbers(count): return list(range(count))
def fail(n): raise ValueError(n)

pipeline = tm.Pipeline(errors="continue")
pipeline.add("failures", fail, tm.each(pipeline.add("numbers", numbers, {count})))
"""
RUN = [sys.executable, "-m", "teamster", "run", "--quiet"]


def twice(command: list[str], file: str, text: str) -> tuple[float, float]:
    """A first run, and the best of three with nothing to do."""
    with scratch() as folder:
        (folder / file).write_text(text)
        return run(command, folder)[0], best_of(3, lambda: run(command, folder))


def branches() -> None:
    """pipeline of 10,000 branches"""
    # These runs are so short that one slow moment would decide them. The peers' first runs average over many.
    runs = [twice(RUN, "pipeline.py", BRANCHED.format(count=10_000)) for _ in range(3)]
    first, again = min(runs)[0], runs[-1][1]
    show("Teamster", f"first run {first:.2f} s, no-op {again:.2f} s")
    with if_there("targets"):
        command = [r_with("targets"), "-e", 'targets::tar_make(reporter = "silent")']
        theirs = twice(command, "_targets.R", TARGETS.format(count=10_000))
        compare("targets, first run", first, theirs[0], 20)
        compare("targets, no-op", again, theirs[1], 20)
    with if_there("Snakemake"):
        command = [program("snakemake"), "--quiet", "all", "--cores", str(WORKERS)]
        theirs = twice(command, "Snakefile", SNAKEFILE.format(count=200))
        compare("Snakemake with only 200 branches, first run", first, theirs[0])
        compare("Snakemake with only 200 branches, no-op", again, theirs[1])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_here() -> float:
    from teamster.pipeline.loading import load_pipeline

    load_pipeline(Path("pipeline.py")).run()
    return peak_megabytes()


def huge() -> None:
    """pipeline of 1,000,000 branches"""

    seconds = {}
    for count in (100_000, 1_000_000):
        with scratch() as folder:
            (folder / "pipeline.py").write_text(BRANCHED.format(count=count))
            began = time.perf_counter()
            peak = apart(run_here, folder=folder)
            seconds[count] = time.perf_counter() - began
            files = sum(path.is_file() for path in (folder / ".teamster").rglob("*"))
            show(f"{count:,} branches", f"first run {seconds[count]:.1f} s, no-op {run(RUN, folder)[0]:.1f} s")
    ratio = seconds[1_000_000] / seconds[100_000]
    show("ten times the branches", f"{ratio:.1f} times as long", ratio <= 12, "at most 12")
    show("driver", f"{peak:.0f} MB at its peak", peak < 1536, "under 1.5 GB")
    show("files", str(files), files < 1000, "under 1,000")


def first_run(text: str, failures: int = 0) -> float:
    with scratch() as folder:
        (folder / "pipeline.py").write_text(text)
        seconds = run(RUN, folder, exit_code=1 if failures else 0)[0]
        targets = json.loads(run([sys.executable, "-m", "teamster", "status", "--json"], folder)[1])["targets"]
        assert sum(target["failed"] for target in targets) == failures
        return seconds


def beside_branches() -> None:
    """5,000 separately added targets, and 5,000 failing branches"""
    count = 5000
    good = first_run(BRANCHED.format(count=count))
    show("good branches", f"{good:.2f} s")
    definitions = "".join(f"def step{n}(): return {n}\n" for n in range(count))
    for what, text, failures, goal in (
        ("targets", SEPARATE.format(count=count, argument="n"), 0, 2),
        ("failing branches", FAILING.format(count=count), count, 2),
        ("targets with a closure each", EACH_ITS_OWN.format(count=count, function="closure(n)"), 0, 0),
        ("targets with a function each", definitions + EACH_ITS_OWN.format(count=count, function=OWN_FUNCTION), 0, 0),
    ):
        seconds = first_run(text, failures)
        measured = f"{seconds:.2f} s, {seconds / good:.2f} times as long"
        show(what, measured, seconds <= goal * good if goal else None, f"at most {goal}")


def fail(n: int) -> None:
    raise ValueError(n)


def seconds_for_failures(count: int) -> dict[str, float]:
    with tm.Cluster() as cluster:
        cluster.submit(int).result()
        ways: dict[str, Callable[[], list[Any]]] = {
            "submit": lambda: [future.exception() for future in [cluster.submit(fail, n) for n in range(count)]],
            "map": lambda: list(cluster.map(fail, range(count), return_exceptions=True)),
        }
        seconds = {}
        for way, errors_of in ways.items():
            began = time.perf_counter()
            assert [error.args[0] for error in errors_of()] == list(range(count))
            seconds[way] = time.perf_counter() - began
        return seconds


def failing_calls() -> None:
    """5,000 calls that fail, on a cluster that has started"""
    for way, seconds in apart(seconds_for_failures, 5000).items():
        show(way, f"{5000 / seconds:,.0f} a second")


def targets() -> None:
    """separately added targets, and a chain"""
    for shape, argument, few, many in (("independent", "n", 2500, 10_000), ("chained", "last", 250, 1000)):
        small, large = (twice(RUN, "pipeline.py", SEPARATE.format(count=n, argument=argument)) for n in (few, many))
        measured = f"{few:,} in {small[0]:.1f} s, {many:,} in {large[0]:.1f} s (no-op {large[1]:.1f} s)"
        show(shape, measured, large[0] / small[0] <= 1.2 * many / few, "linear")


def make_array() -> object:
    import numpy

    return numpy.ones(500 * 2**20 // 8)


def add_up(array: Any) -> float:
    return float(array.sum())


def growth_of_driver() -> float:
    with tm.Cluster() as cluster:
        cluster.submit(int).result()
        before = peak_megabytes()
        pipeline = tm.Pipeline()
        pipeline.add("total", add_up, pipeline.add("array", make_array))
        pipeline.run(cluster=cluster)
        assert pipeline.read("total") == 500 * 2**20 // 8
        return peak_megabytes() - before


def array() -> None:
    """a 500 MB array from one target to the next"""
    growth = apart(growth_of_driver)
    show("driver", f"its peak grew by {growth:.0f} MB", growth < 50, "under 50 MB")
