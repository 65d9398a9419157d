"""Each check drives a `Cluster` as a user would, and asks the backend only to see what is really in the queue."""

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from teamster.backends.base import Backend, JobStatus
from teamster.model.errors import PoolFailed, TaskDied
from teamster.model.pool import Pool
from teamster.model.units import MIB
from teamster.tasks.cluster import Cluster
from teamster.worker.context import context

Value = TypeVar("Value")
TIMEOUT = 240.0


class Violation(Exception):
    """The backend did not do what a check expects."""


@dataclass(frozen=True)
class Harness:
    """What the checks share. Each runs in a thread of its own."""

    cluster: Cluster
    pools: Mapping[str, Pool]
    backend: Backend
    folder: Path
    """Shared with the jobs."""

    def queue(self) -> dict[str, JobStatus]:
        return {job.id: job for job in self.backend.poll() if job.state != "ended"}

    def ids(self, pool: str) -> set[str]:
        return {job.id for job in self.cluster.jobs(pool) if job.id}

    def variant(self, name: str, **changes: Any) -> None:
        """Declare a pool on the queue of `cpu`."""
        kept = ("queue", "account", "setup", "env", "python", "options", "skip_options", "template")
        settings = {key: value for key, value in vars(self.pools["cpu"]).items() if key in kept}
        settings |= {"cores": 1, "max_jobs": 1, **changes}
        self.cluster.add_pool(name, **settings)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Violation(message)


def eventually(condition: Callable[[], Value], what: str) -> Value:
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        expect(time.monotonic() < deadline, f"timed out while waiting until {what}")
        time.sleep(0.5)
    return value


def routing(harness: Harness) -> None:
    futures = {
        "cpu": harness.cluster.submit(_where_it_runs),
        "gpu": harness.cluster.using(gpus=1).submit(_where_it_runs),
    }
    for name, future in futures.items():
        pool, job_id, devices = future.result(TIMEOUT)
        expect(pool == name, f"the task for pool {name} ran in {pool}")
        expect(
            job_id in harness.ids(name), f"job {name} calls itself {job_id}, but was submitted as {harness.ids(name)}"
        )
        listed = harness.queue().get(job_id or "")
        expect(listed and listed.tag, f"job {job_id} is not listed with its tag: {listed}")
        expect(
            listed and harness.pools[name].queue in (None, listed.queue),
            f"job {job_id} is in the wrong queue: {listed}",
        )
        if harness.backend.gives_gpu_ids:
            expected = 1 if name == "gpu" else 0
            expect(len(devices) == expected, f"the task in pool {name} was given the GPUs {devices}")


def array(harness: Harness) -> None:
    harness.cluster.scale(6, pool="waiting")
    eventually(lambda: len(harness.ids("waiting")) == 6, "six jobs were submitted")
    ids = harness.ids("waiting")
    listed = [job for job in harness.queue().values() if job.id in ids]
    expect(len(listed) == 6 and {job.state for job in listed} == {"pending"}, f"not six pending jobs: {listed}")
    expect(len({job.array for job in listed}) == 1, f"not one array: {listed}")
    expect(sorted(job.index for job in listed) == list(range(6)), f"not numbered from 0: {listed}")

    harness.cluster.scale(2, pool="waiting")
    eventually(lambda: len(ids & harness.queue().keys()) <= 2, "four of the six jobs had left the queue")
    left = ids & harness.queue().keys()
    expect(
        len(left) == 2 and left == harness.ids("waiting"), f"{left} are left, and the pool has {harness.ids('waiting')}"
    )


def limit(harness: Harness) -> None:
    count, gate = harness.pools["limited"].max_jobs or 10, harness.folder / "gate"
    # A name of its own keeps each job out of the others' array, which some limits would count as one.
    views = [harness.cluster.using(pool="limited", dedicated=True, job_name=f"limit{n}") for n in range(count)]
    futures = [view.submit(_wait_for, str(gate)) for view in views]
    try:
        eventually(
            lambda: "site's limit" in harness.cluster.why() or any(map(Future.done, futures)),
            "the limit held a job back",
        )
        queued = len(harness.ids("limited"))
    finally:
        gate.touch()
    job_ids = {future.result(TIMEOUT) for future in futures}
    expect(queued < count, f"all {count} jobs were in the queue at once; raise max_jobs above the limit")
    expect(len(job_ids) == count, f"{count} dedicated tasks ran in the jobs {job_ids}")


def memory(harness: Harness) -> None:
    harness.variant("small", memory=harness.pools["cpu"].memory or "500MB")
    _expect_death(harness.cluster.using(pool="small", grow=False).submit(_outgrow), "memory")


def walltime(harness: Harness) -> None:
    harness.variant("short", memory=harness.pools["cpu"].memory, walltime="45s")
    _expect_death(harness.cluster.using(pool="short").submit(time.sleep, 2 * TIMEOUT), "walltime")


def setup(harness: Harness) -> None:
    harness.variant("broken", setup=["ls /no/such/folder"])
    error = harness.cluster.using(pool="broken").submit(_where_it_runs).exception(TIMEOUT)
    expect(isinstance(error, PoolFailed), f"expected PoolFailed, and got {error!r}")
    expect("ls: " in str(error), f"the error does not quote the shell: {error}")


class Check(NamedTuple):
    run: Callable[[Harness], None]
    pools: tuple[str, ...]
    """Those that it needs in teamster.toml."""


CHECKS = {
    "routing": Check(routing, ("cpu", "gpu")),
    "array": Check(array, ("waiting",)),
    "memory": Check(memory, ("cpu",)),
    "walltime": Check(walltime, ("cpu",)),
    "setup": Check(setup, ("cpu",)),
    "limit": Check(limit, ("limited",)),
}


def _expect_death(future: Future[Any], cause: str) -> None:
    error = future.exception(TIMEOUT)
    expect(isinstance(error, TaskDied) and error.cause == cause, f"expected a death by {cause}, and got {error!r}")


def _where_it_runs() -> tuple[str, str | None, list[str]]:
    return context().pool, context().job_id, context().gpus


def _wait_for(gate: str) -> str | None:
    folder, name = os.path.split(gate)
    while name not in os.listdir(folder):
        time.sleep(0.2)
    return context().job_id


def _outgrow() -> None:
    """Take twice the job's memory, slowly enough for a system that only polls, and then wait to be caught."""
    held = []
    for _ in range(2 * (context().memory or 0) // (50 * MIB)):
        held.append(b"x" * (50 * MIB))
        time.sleep(0.1)
    time.sleep(TIMEOUT / 2)
