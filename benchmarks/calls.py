"""Rates and latencies of plain calls."""

import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from harness import (
    LOOPBACK,
    WORKERS,
    Missing,
    apart,
    best_in_turn,
    best_of,
    compare,
    if_there,
    program,
    r_with,
    run,
    scratch,
    show,
)

import teamster as tm

MB = 2**20
# Its start-up is taken off, so that it too is warm.
CLUSTERMQ = """
options(clustermq.scheduler = "multicore", clustermq.host = "{host}")
once <- function(n, ...) system.time(clustermq::Q(function(x) x + 1, x = seq_len(n), n_jobs = {workers}, ...))[3]
cat(once({calls}) - min(once(2), once(2)))
"""
# Its server listens on every interface. So it runs only in a network namespace, which has nothing but loopback.
ONLY_LOOPBACK = 'ip link set lo up && hostname localhost && exec "$@"'
HYPERQUEUE = """
import sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

def once(commands):
    began, job = time.perf_counter(), Job()
    for command in commands:
        job.program(["bash", "-c", command], stdout=None, stderr=None)
    client.wait_for_jobs([client.submit(job)])
    return time.perf_counter() - began

commands = open("commands.txt").read().splitlines()
with LocalCluster(worker_config=WorkerConfig(cores=int(sys.argv[1]))) as cluster:
    client = cluster.client()
    once(commands[:10])
    print(once(commands))
"""


def increment(number: int) -> int:
    return number + 1


def executor(tool: str) -> Any:
    if tool == "dask":
        from distributed import Client

        return Client(n_workers=WORKERS, threads_per_worker=1, host=LOOPBACK, dashboard_address=f"{LOOPBACK}:0")
    made: Executor = tm.Cluster() if tool == "teamster" else ProcessPoolExecutor(WORKERS)
    list(made.map(time.sleep, [0.3] * WORKERS))
    return made


def time_map(tool: str) -> float:
    with multiprocessing.Pool(WORKERS) if tool == "pool" else executor(tool) as pool:
        list(pool.map(increment, range(1000)))
        return best_of(7, lambda: list(pool.map(increment, range(10**6))))


def million() -> None:
    """map of 1,000,000 trivial calls, warm"""
    ours, theirs = best_in_turn(lambda: apart(time_map, "teamster"), lambda: apart(time_map, "pool"))
    show("Teamster", f"{ours:.3g} s, {1 / ours:.2f} million calls a second")
    compare("multiprocessing.Pool.map", ours, theirs, 0.5)
    with if_there("clustermq"), scratch() as folder:

        def clustermq(calls: str) -> float:
            script = CLUSTERMQ.format(host=LOOPBACK, workers=WORKERS, calls=calls)
            return float(run([r_with("clustermq"), "-e", script], folder)[1])

        # For a million calls it would choose chunks of 500.
        compare("clustermq (twenty times its time for 50,000)", ours, 20 * clustermq("5e4, chunk_size = 500"), 25)
        by_hand = 5 * clustermq("2e5, chunk_size = 1e5")
        compare("clustermq with chunks of 100,000 set by hand (five times its time for 200,000)", ours, by_hand)


def time_submits(tool: str, count: int) -> float:
    with executor(tool) as pool:
        if tool == "dask":
            return best_of(1, lambda: pool.gather(pool.map(increment, range(count))))
        return best_of(1, lambda: [future.result() for future in [pool.submit(increment, n) for n in range(count)]])


def submits() -> None:
    """100,000 separate submit calls"""
    tools = ["teamster", "processes"] if sys.version_info >= (3, 11, 5) else ["teamster"]
    ours, *theirs = best_in_turn(*(functools.partial(apart, time_submits, tool, 100_000) for tool in tools))
    show("Teamster", f"{ours:.3g} s")
    with if_there("ProcessPoolExecutor"):
        if not theirs:
            raise Missing("before Python 3.11.5 it deadlocks on so many calls")
        compare("ProcessPoolExecutor", ours, theirs[0], 7)
    compare("Dask's client.map (fifty times its time for 2,000)", ours, 50 * apart(time_submits, "dask", 2000), 30)


def time_sleeps(quick: float, slow_at: int | None) -> float:
    naps = [2 if slow_at is not None and slow_at <= n < slow_at + 4 else quick for n in range(2000)]
    with executor("teamster") as cluster:
        return sum(naps) / WORKERS / best_of(1, lambda: list(cluster.map(time.sleep, naps)))


def short() -> None:
    """2,000 calls of 10 ms"""
    efficiency = apart(time_sleeps, 0.01, None)
    show("Teamster", f"{efficiency:.1%} of ideal", efficiency >= 0.95, "95%")


def uneven() -> None:
    """2,000 calls of 1 ms with four adjacent 2 s calls among them"""
    for place in (0, 1000, 1996):
        excess = 1 / apart(time_sleeps, 0.001, place) - 1
        show(f"slow calls from position {place}", f"{excess:.1%} over ideal", excess <= 0.15, "within 15%")


def time_round_trip(tool: str) -> float:
    with executor(tool) as pool:
        return statistics.median(best_of(1, lambda n=n: pool.submit(increment, n).result()) for n in range(300))


def latency() -> None:
    """one call, round trip (median of 300)"""
    ours = apart(time_round_trip, "teamster")
    show("Teamster", f"{ours * 1000:.1f} ms")
    compare("Dask", ours, apart(time_round_trip, "dask"), 1 / 1.3)


def time_chain(tool: str) -> float:
    # Dask would otherwise hash each call, and might find the result of the last round.
    options = {"pure": False} if tool == "dask" else {}
    with executor(tool) as pool:

        def once(length: int = 500) -> None:
            future = 0
            for _ in range(length):
                future = pool.submit(increment, future, **options)
            assert future.result() == length

        once(10)
        return best_of(1, once)


def chain() -> None:
    """a chain of 500 small futures, each the argument of the next, warm"""
    ours, theirs = best_in_turn(lambda: apart(time_chain, "teamster"), lambda: apart(time_chain, "dask"))
    show("Teamster", f"{ours:.3g} s")
    compare("Dask", ours, theirs, 1.5)


def time_commands() -> float:
    commands = Path("commands.txt").read_text().splitlines()
    with executor("teamster") as cluster:
        list(cluster.map(tm.shell, commands[:10]))
        return best_of(1, lambda: list(cluster.map(tm.shell, commands)))


def time_hyperqueue(folder: Path) -> float:
    python = os.environ.get("HYPERQUEUE_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import hyperqueue"], capture_output=True).returncode:
        raise Missing("this Python has no package hyperqueue; set HYPERQUEUE_PYTHON to one that has")
    isolated = [program("unshare"), "--map-root-user", "--net", "--uts", "sh", "-c", ONLY_LOOPBACK, "sh"]
    if (trial := subprocess.run([*isolated, "true"], capture_output=True, text=True)).returncode:
        raise Missing(f"it cannot have a network namespace of its own ({trial.stderr.strip()})")
    return float(run([*isolated, python, "-c", HYPERQUEUE, WORKERS], folder)[1].splitlines()[-1])


def shell() -> None:
    """3,000 shell commands that each start a trivial program, with bash in every tool, warm"""
    with scratch() as folder:
        (folder / "commands.txt").write_text("".join(f"{program('true')} {n}\n" for n in range(3000)))
        ours = apart(time_commands, folder=folder)
        show("Teamster, tm.shell in a map", f"{ours:.3g} s")
        xargs = f"xargs -P{WORKERS} -I LINE bash -c LINE < commands.txt"
        compare(f"xargs -P{WORKERS}", ours, run(["sh", "-c", xargs], folder)[0], 0.6)
        with if_there("HyperQueue"):
            compare("HyperQueue, with the commands' output dropped", ours, time_hyperqueue(folder))
        each = run([sys.executable, "-m", "teamster", "each", "--quiet", "commands.txt"], folder)[0]
        show("teamster each, which also starts the cluster and stores each result", f"{each:.3g} s")


def pick(table: bytes, place: int) -> int:
    return table[place]


def count_crossings(way: str) -> float:
    table = os.urandom(100 * MB)
    with executor("teamster") as cluster:
        calls: dict[str, Callable[[], Any]] = {
            "put": lambda: cluster.map(pick, [cluster.put(table)] * 10_000, range(10_000)),
            "closure": lambda: cluster.map(lambda place: table[place], range(10_000)),
            "partial": lambda: cluster.map(functools.partial(pick, table), range(10_000)),
        }
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        assert bytes(calls[way]()) == table[:10_000]
        return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / len(table)


def shared() -> None:
    """a 100 MB value used by 10,000 calls in one worker (bytes on the loopback interface)"""
    for way in ("put", "closure", "partial"):
        crossings = apart(count_crossings, way)
        show(way, f"{crossings:.2f} times its size", crossings < 1.5, "once")


def stream_through() -> tuple[float, float, float, float]:
    with executor("teamster") as cluster:
        began, sizes = time.perf_counter(), {}
        for result in cluster.map(increment, (n for n in range(2 * 10**7)), buffersize=500_000):
            if result == 1:
                first = time.perf_counter() - began
            elif result % 10**6 == 0:
                sizes[result] = psutil.Process().memory_info().rss / MB
        return first, time.perf_counter() - began, sizes[2 * 10**6], sizes[2 * 10**7]


def stream() -> None:
    """map over a generator of 20 million items, with buffersize=500,000"""
    first, total, early, late = apart(stream_through)
    show("first result", f"after {first:.2f} s of {total:.0f} s", first < 1, "at once")
    show(
        "driver",
        f"{early:.0f} MB after a tenth of the results, {late:.0f} MB at the end",
        late < early + 50,
        "constant",
    )
