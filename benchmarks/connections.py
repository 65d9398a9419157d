"""The real driver under thousands of Dask worker connections."""

import os
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import closing
from unittest import mock

import psutil
from harness import apart, show
from hosted_workers import HOSTS, Hosted, cap_memory

import teamster as tm
from teamster.tasks.cluster import client_of

MB = 2**20
CONNECTIONS = int(os.environ.get("BENCH_CONNECTIONS", "2000"))
IDLE_SECONDS = 22
"""Two of Dask's heartbeats, at 2,000 workers."""
CALLS_EACH = 5
TRIVIAL_CALLS = 10**6


def measure(cluster: tm.Cluster, action: Callable[[], object]) -> dict[str, float]:
    """The time of an action, the driver's CPU time, and how late its event loop took commands meanwhile."""
    loop, delays, is_over = client_of(cluster).driver.loop, [0.0], threading.Event()

    def probe() -> None:
        while not is_over.wait(0.1):
            sent = time.perf_counter()
            loop.call_soon(lambda sent=sent: delays.append(time.perf_counter() - sent))

    threading.Thread(target=probe, daemon=True).start()
    began, cpu = time.perf_counter(), time.process_time()
    action()
    is_over.set()
    return {
        "seconds": time.perf_counter() - began,
        "cpu": time.process_time() - cpu,
        "median_delay": statistics.median(delays),
        "longest_delay": max(delays),
        "memory": psutil.Process().memory_info().rss / MB,
    }


def drive(count: int) -> dict[str, dict[str, float]]:
    def connect() -> None:
        cluster.scale(count)
        cluster.wait_for_jobs()

    cap_memory()
    with closing(Hosted()) as backend:
        with mock.patch("teamster.tasks.driver.open_backend", lambda config: backend):
            cluster = tm.Cluster(pools={"crowd": tm.Pool(cores=1)})
        with cluster:
            cluster.scale(1)
            cluster.wait_for_jobs()
            found = {"before": measure(cluster, lambda: None), "connect": measure(cluster, connect)}
            found["idle"] = measure(cluster, lambda: time.sleep(IDLE_SECONDS))
            found["batches"] = measure(cluster, lambda: list(cluster.map(time.sleep, [2] * CALLS_EACH * count)))
            found["trivial"] = measure(cluster, lambda: list(cluster.map(abs, range(TRIVIAL_CALLS))))
            found["jobs"] = {"submitted": backend.submitted, "running": len(cluster.jobs())}
            found["close"] = measure(cluster, cluster.close)
            found["jobs"]["left"] = len(backend.poll())
    return found


def connections() -> None:
    """real Dask workers with stand-in slots, in a few processes (BENCH_CONNECTIONS sets how many)"""
    found = apart(drive, CONNECTIONS)

    def report(what: str, step: str, result: str) -> None:
        delays = f"{found[step]['median_delay'] * 1000:.1f} ms, at most {found[step]['longest_delay'] * 1000:.0f} ms"
        show(what, f"{result}; the loop answers in {delays}")

    def took(step: str) -> str:
        return f"{found[step]['seconds']:.1f} s, with {found[step]['cpu']:.1f} s of the driver's CPU"

    report(f"connecting {CONNECTIONS:,} in {HOSTS} processes", "connect", took("connect"))
    report("idle", "idle", f"{found['idle']['cpu'] / found['idle']['seconds']:.0%} of a core")
    calls, batches = CALLS_EACH * CONNECTIONS, found["batches"]
    rates = f"{calls / batches['seconds']:,.0f} a second, {batches['cpu'] / calls * 1000:.2f} ms of the driver for each"
    report(f"{calls:,} calls of 2 s", "batches", f"{batches['seconds']:.1f} s, {rates}")
    report(f"{TRIVIAL_CALLS:,} trivial calls", "trivial", took("trivial"))
    report("closing", "close", took("close"))
    each = (found["idle"]["memory"] - found["before"]["memory"]) / CONNECTIONS
    most = max(step.get("memory", 0) for step in found.values())
    show(
        "the driver's memory",
        f"{found['idle']['memory']:.0f} MB idle, {each:.2f} MB for each, {most:.0f} MB after work",
    )
    jobs = found["jobs"]
    is_whole = jobs["submitted"] == jobs["running"] == CONNECTIONS and not jobs["left"]
    show(
        "jobs",
        f"{jobs['submitted']:,} submitted, {jobs['running']:,} at the end, {jobs['left']} left",
        is_whole,
        "none lost",
    )
