"""How long things take to start."""

import statistics
import sys
import time

from harness import LOOPBACK, best_of, compare, if_there, need_slurm, run, scratch, show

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


def until_first_result(script: str) -> float:
    with scratch() as folder:
        began = time.time()
        return float(run([sys.executable, "-c", script], folder)[1]) - began


def first() -> None:
    """process start to first result on the Slurm testbed (median of 5)"""
    with if_there("Slurm"):
        need_slurm()
        pairs = [(until_first_result(OURS), until_first_result(THEIRS)) for _ in range(5)]
        ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
        show("Teamster", f"{ours:.2f} s")
        compare("dask-jobqueue with adapt", ours, theirs, 1)


def commands() -> None:
    """start-up (best of 15)"""
    with scratch() as folder:
        (folder / "pipeline.py").write_text("import teamster as tm\npipeline = tm.Pipeline()\npipeline.add('a', int)")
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
