"""Runs each measurement in a process and a folder of its own, and prints it beside its goal."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
LOOPBACK = "127.0.0.1"
WORKERS = 2
PATIENCE = 1800


class Missing(Exception):
    """A peer or a testbed is not there."""


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="teamster-bench-") as folder:
        Path(folder, "teamster.toml").write_text(f'backend = "local"\n[site]\ncores = {WORKERS}\n')
        yield Path(folder)


def run(command: list[Any], folder: Path, exit_code: int = 0, **variables: str) -> tuple[float, str]:
    """The seconds that a whole process took, and its output."""
    environment = os.environ | {"TEAMSTER_HOST": LOOPBACK, "PYTHONPATH": str(HERE)} | variables
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    if done.returncode != exit_code:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - began, done.stdout


def apart(function: Callable[..., Any], *args: Any, folder: Path | None = None) -> Any:
    """`function(*args)` in a new interpreter, so that no tool warms or burdens the next."""
    call = f"import json, {function.__module__} as m; print(json.dumps(m.{function.__name__}(*{args!r})))"
    with scratch() as own:
        return json.loads(run([sys.executable, "-c", call], folder or own)[1].splitlines()[-1])


def best_of(repeats: int, action: Callable[[], object]) -> float:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def best_in_turn(*timings: Callable[[], float], rounds: int = 3) -> list[float]:
    """The best of each. They take turns, because a virtual machine's speed can halve from one minute to the next."""
    results = [[timing() for timing in timings] for _ in range(rounds)]
    return [min(seconds) for seconds in zip(*results, strict=True)]


def program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise Missing(f"{name} is not on PATH")


def r_with(package: str) -> str:
    rscript = program("Rscript")
    if subprocess.run([rscript, "-e", f"library({package})"], capture_output=True).returncode:
        raise Missing(f"R has no package {package}")
    return rscript


def need_slurm() -> None:
    if "SLURM_CONF" not in os.environ:
        raise Missing('run `testbed/slurm up` and `eval "$(testbed/slurm env)"`')


def show(what: str, measured: str, met: bool | None = None, goal: str = "") -> None:
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {goal}]"
    print(f"  {what}: {measured}{verdict}", flush=True)


@contextmanager
def if_there(what: str) -> Iterator[None]:
    try:
        yield
    except Missing as missing:
        show(what, f"skipped, because {missing}")


def compare(peer: str, ours: float, theirs: float, goal: float | None = None) -> None:
    """Both are seconds for the same work; `goal` is the least that theirs over ours should be."""
    ratio = theirs / ours
    measured = f"{theirs:.3g} s, so Teamster is {ratio:.3g} times as fast"
    show(peer, measured, goal and ratio >= goal, f"{goal or 0:.3g} times")
