"""How long things take to start."""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness import HERE, LOOPBACK, Missing, best_of, compare, if_there, need_slurm, program, run, scratch, show

OURS = """
import time, teamster as tm
with tm.Cluster("slurm", pools={"cpu": tm.Pool(queue="cpu", cores=1, memory="1GB")}) as cluster:
    cluster.submit(abs, -1).result()
    print(time.time())
"""
THEIRS = f"""
import time
from dask_jobqueue import SLURMCluster
from distributed import Client
scheduler = {{"host": "{LOOPBACK}", "dashboard_address": "{LOOPBACK}:0"}}
worker = ["--host", "{LOOPBACK}", "--dashboard-address", "{LOOPBACK}:0"]
with SLURMCluster(queue="cpu", cores=1, memory="1GB", scheduler_options=scheduler, worker_extra_args=worker) as cluster:
    cluster.adapt(maximum_jobs=2)
    with Client(cluster) as client:
        client.submit(abs, -1).result()
        print(time.time())
"""
RELEASE = "3aaf852"
ONE_BRANCH = "import teamster as tm\npipeline = tm.Pipeline()\npipeline.add('a', int)"
FRESH = """
import teamster as tm
def fit(number):
    from sklearn.linear_model import LinearRegression
    return round(LinearRegression().fit([[0], [1]], [0, number]).coef_[0])
with tm.Cluster() as cluster:
    assert list(cluster.using(fresh=True).map(fit, range(40))) == list(range(40))
"""


@contextmanager
def release() -> Iterator[dict[str, str]]:
    """The variables with which a process imports the last release."""
    archive = subprocess.run([program("git"), "archive", RELEASE, "src"], cwd=HERE.parent, capture_output=True)
    if archive.returncode:
        raise Missing(f"this checkout has no history with commit {RELEASE}")
    with scratch() as folder:
        subprocess.run([program("tar"), "-x"], input=archive.stdout, cwd=folder, check=True)
        run([sys.executable, "-m", "compileall", "-q", "src"], folder)
        yield {"PYTHONPATH": str(folder / "src")}


def until_first_result(script: str, **variables: str) -> float:
    with scratch() as folder:
        began = time.time()
        return float(run([sys.executable, "-c", script], folder, **variables)[1]) - began


def _in_turn(*timings: Callable[[], float]) -> list[float]:
    """The median of each. They take turns, so that each meets the same queue."""
    rounds = [[timing() for timing in timings] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def first() -> None:
    """process start to first result on the Slurm testbed (median of 5)"""
    with if_there("Slurm"):
        need_slurm()
        ours, theirs = _in_turn(lambda: until_first_result(OURS), lambda: until_first_result(THEIRS))
        show("Teamster", f"{ours:.2f} s")
        compare("dask-jobqueue with adapt", ours, theirs, 1)
        with if_there("the release"), release() as variables:
            ours, theirs = _in_turn(lambda: until_first_result(OURS), lambda: until_first_result(OURS, **variables))
            compare("the release", ours, theirs)


def _time_one_branch(**variables: str) -> tuple[float, float]:
    """Seconds for a run that builds it, and for one that finds it built."""
    with scratch() as folder:
        (folder / "pipeline.py").write_text(ONE_BRANCH)
        building, idle = [], []
        for _ in range(5):
            shutil.rmtree(folder / ".teamster", ignore_errors=True)
            building.append(run([sys.executable, "-m", "teamster", "run"], folder, **variables)[0])
            idle.append(run([sys.executable, "-m", "teamster", "run"], folder, **variables)[0])
        return min(building), min(idle)


def one() -> None:
    """`teamster run` of one trivial branch, from process start to exit (best of 5)"""
    building, idle = _time_one_branch()
    show("Teamster", f"{building:.2f} s, and {idle:.2f} s with nothing to do")
    with if_there("the release"), release() as variables:
        released_building, released_idle = _time_one_branch(**variables)
        compare("the release", building, released_building)
        compare("the release with nothing to do", idle, released_idle)


def fresh() -> None:
    """40 fresh tasks that import scikit-learn, from process start to exit"""
    with scratch() as folder:
        ours = run([sys.executable, "-c", FRESH], folder)[0]
        show("Teamster", f"{ours:.1f} s")
        with if_there("the release"), release() as variables:
            compare("the release", ours, run([sys.executable, "-c", FRESH], folder, **variables)[0], 5)


def commands() -> None:
    """start-up (best of 15)"""
    with scratch() as folder:
        (folder / "pipeline.py").write_text(ONE_BRANCH)
        run([sys.executable, "-m", "teamster", "run"], folder)

        def timed(*arguments: str) -> float:
            return best_of(15, lambda: run([sys.executable, *arguments], folder))

        bare = timed("-c", "pass")
        show("python -c pass", f"{bare * 1000:.0f} ms")
        for name, arguments, goal in (
            ("import teamster", ("-c", "import teamster"), 5),
            ("teamster --help", ("-m", "teamster", "--help"), 15),
            ("teamster status", ("-m", "teamster", "status"), 15),
        ):
            ratio = timed(*arguments) / bare
            show(name, f"{ratio:.1f} times that", ratio <= goal, f"within {goal} times")
