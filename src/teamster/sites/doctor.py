"""`teamster doctor`: one small job through each pool, with every step reported."""

import os
import platform
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from teamster.display.text import a_few, harmless
from teamster.fleet.providers import provider_of
from teamster.journal.events import Event, JobsChanged, JobsSubmitted
from teamster.journal.folder import DOCTOR, RunFolder
from teamster.model.config import Config
from teamster.model.errors import ConfigError, TaskDied, TeamsterError
from teamster.model.fields import suggest
from teamster.model.pool import Pool, read_pool
from teamster.model.resources import DRIVER_POOL
from teamster.model.routing import DEFAULT_POOL
from teamster.model.units import format_time
from teamster.protocol import run_files
from teamster.sites import cautions, diagnosis, driver_check, software_trials
from teamster.sites.diagnosis import SHARED, STEPS, Failure
from teamster.sites.probe import ProbeResult, driver_addresses, probe, shortfall, summary
from teamster.tasks.cluster import Cluster, client_of, cluster_for

_FILE_SYSTEM_LAG = 60.0
_SHORTEST_SECRET = 6  # blanking shorter values would garble the report


@dataclass(frozen=True)
class DoctorStep:
    name: str
    state: Literal["ok", "failed", "not reached"]
    detail: str = ""
    advice: str = ""


@dataclass
class DoctorReport:
    """`teamster doctor --json` prints this, so its fields and those of `DoctorStep` are public."""

    versions: dict[str, str]
    platform: str
    backend: str
    settings: str | None
    folder: str = ""
    ok: bool = True
    pools: dict[str, list[DoctorStep]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)
    """For each pool that has any: what does not stop its jobs, but should be looked at."""
    software: list[DoctorStep] = field(default_factory=list)
    """One for each software of the pipeline, named for the targets that have it."""


@dataclass
class PoolTrial:
    """One pool's first job, as far as it has come."""

    pool: str
    question: Path
    """A file that the job copies, to show that each side sees what the other writes."""
    future: "Future[ProbeResult]" = field(default_factory=Future)
    submitted: JobsSubmitted | None = None
    states: dict[str, JobsChanged] = field(default_factory=dict)
    latest: JobsChanged | None = None

    def on_event(self, event: Event) -> None:
        if isinstance(event, JobsSubmitted) and event.pool == self.pool and not self.submitted:
            self.submitted = event
        elif isinstance(event, JobsChanged) and self.submitted and f"{self.submitted.tag}.0" in event.jobs:
            self.states.setdefault(event.state, event)
            self.latest = event

    @property
    def is_over(self) -> bool:
        return self.future.done() or ("running" not in self.states and bool({"ending", "ended"} & self.states.keys()))


def examine(config: Config, names: Sequence[str], timeout: float, say: Callable[[str], None]) -> DoctorReport:
    """Also reports through `say`, each pool as soon as it is known."""
    pools = dict(config.pools) or {DEFAULT_POOL: Pool()}
    for name in names:
        if name not in pools:
            raise ConfigError(f"there is no pool {name!r}; {suggest(name, pools)}")
    # Each job must stay until it has been looked at.
    staying = {"min_jobs": 0, "idle_timeout": "1h", "max_tasks": None}
    pools = {name: read_pool(name, vars(pools[name]) | staying, "doctor") for name in names or pools}
    secrets = _secrets_of(pools.values())
    own = replace(
        config,
        pools=pools if config.pools else {},
        directory=config.directory / DOCTOR,
        keep=0.0,
        max_jobs=None,
        defaults={},
        initializer=None,
        notify=None,
    )
    cluster = cluster_for(own)
    client = client_of(cluster)
    file = str(config.file) if config.file else None
    found = DoctorReport(run_files.versions(), platform.platform(), config.backend, file)
    versions = ", ".join(f"{name} {version}" for name, version in found.versions.items())
    say(f"{versions}, on {found.platform}")
    via = " through submit_via" if config.submit_via else ""
    say(f"backend {config.backend}{via}, settings from {file or 'no file'}")

    try:
        client.expect_signals()
        trials = [
            _submit_probe(cluster, name, pool)
            for name, pool in (pools if provider_of(client.backend).scales else {config.backend: Pool()}).items()
        ]
        deadline = time.monotonic() + timeout
        while trials:
            for trial in [trial for trial in trials if trial.is_over or time.monotonic() > deadline]:
                trials.remove(trial)
                passed, failure = _judge(trial, cluster, timeout)
                trial.future.cancel()
                found.pools[trial.pool] = steps = list(_steps(trial.pool, passed, failure, secrets))
                found.ok &= failure is None
                lines = [f"\npool {trial.pool}", *map(_lines, steps)]
                if failure is None and (warnings := _warnings(trial, cluster)):
                    found.warnings[trial.pool] = warnings
                    lines += [f"  WARNING {harmless(warning)}" for warning in warnings]
                say("\n".join(lines))
            time.sleep(0.1)
        if found.ok:
            found.software = list(_software_steps(config, cluster, names, timeout, say))
            found.ok = all(step.state != "failed" for step in found.software)
            if found.software:
                say("\n".join(["\nsoftware", *map(_lines, found.software)]))
    finally:
        cluster.close()
    if config.driver and not names:
        passed, failure = driver_check.check_driver_job(own, timeout)
        secrets |= _secrets_of([config.driver])
        found.pools[DRIVER_POOL] = steps = list(_steps(DRIVER_POOL, passed, failure, secrets, driver_check.STEPS))
        found.ok &= failure is None
        say("\n".join(["\n[driver]", *map(_lines, steps)]))
    found.folder = str(client.folder.path)
    if not found.ok:
        say(f"\nSomething failed. The scripts and logs are in {found.folder}")
    elif found.warnings:
        say("\nJobs run, but see the warnings above.")
    else:
        say("\nAll is well.")
    return found


def _secrets_of(pools: Iterable[Pool]) -> dict[str, str]:
    """The values of their `env`, each with its variable's name, which the report shows in its place."""
    return {value: name for pool in pools for name, value in pool.env.items() if len(value) >= _SHORTEST_SECRET}


def _software_steps(
    config: Config, cluster: Cluster, pools: Sequence[str], timeout: float, say: Callable[[str], None]
) -> Iterator[DoctorStep]:
    try:
        uses = software_trials.software_uses(config)
    except ConfigError as error:
        yield DoctorStep("the pipeline's", "not reached", str(error))
        return
    chosen = [use for use in uses if not pools or software_trials.is_for_these_pools(use, list(pools))]
    for use, problem in software_trials.try_software(client_of(cluster), chosen, timeout, say):
        name = a_few(uses[use], 3)
        if problem is None:
            yield DoctorStep(name, "ok")
        else:
            yield DoctorStep(name, "failed", problem, "Correct that software, or make it available on the nodes.")


def _submit_probe(cluster: Cluster, name: str, pool: Pool) -> PoolTrial:
    client = client_of(cluster)
    trial = PoolTrial(name, client.folder.path / f"{name}.question")
    trial.question.write_text(os.urandom(8).hex())
    client.journal.listeners.append(trial.on_event)
    gpus = 1 if pool.gpus or pool.max_gpus else 0
    # Two cores where the pool leaves it open, since one would not try the site's way of asking for several.
    several = not pool.cores and not gpus and provider_of(client.backend).scales and (pool.max_cores or 1) > 1
    cores = 2 if several else 1
    memory = None if pool.memory or pool.max_memory is None or pool.max_memory < 2**29 else "256MB"
    try:
        executor = cluster.using(pool=name, cores=cores, memory=memory, gpus=gpus, grow=False, autosize=False)
        trial.future = executor.submit(probe, str(trial.question), str(client.folder.path))
    except TeamsterError as error:
        trial.future.set_exception(error)
    return trial


def _judge(trial: PoolTrial, cluster: Cluster, timeout: float) -> tuple[dict[str, str], Failure | None]:
    """The steps that passed, each with a remark, and the one that failed."""
    client, job = client_of(cluster), trial.submitted
    error = trial.future.exception() if trial.future.done() else None
    if job is None:
        if error:
            return {}, diagnosis.refused(str(error))
        advice = "Try again when the batch system answers and you have fewer jobs, or raise --wait."
        return {}, Failure("accepted", cluster.why(), advice)
    passed = {"accepted": f"job {job.jobs[0]}"}
    record = run_files.load_if_readable(run_files.exit_file(client.folder, f"{job.tag}.0"), run_files.ExitRecord)
    log = _log(client.folder, job.tag)
    if start := trial.states.get("starting") or trial.states.get("running"):
        passed["started"] = f"after {format_time(max(start.time - job.time, 0))}"

    if "running" not in trial.states:
        reason = trial.latest.reason if trial.latest else ""
        if trial.is_over:
            failure = diagnosis.ended_early(reason, record.reason if record else None, log, str(client.config.base))
        elif start:
            advice = "Look for a slow `setup` line, check `host` and `interface`, or raise --wait."
            failure = Failure("connected", f"not within {format_time(timeout)}\n{log or ''}".strip(), advice)
        else:
            waiting = f"still pending after {format_time(timeout)}: {reason or 'no reason given'}"
            failure = Failure("started", waiting, "Change the pool's `queue` or sizes, or raise --wait.")
        # Only a worker that left a record is known to have come through the steps before its own.
        if record:
            reached = STEPS[: STEPS.index(failure.step)]
        else:
            reached = ("accepted",) if failure.step == "started" else ("accepted", "started")
        return {step: passed.get(step, "") for step in reached}, failure

    passed |= {"environment": "", "versions": "the driver's", "store visible": "", "connected": ""}
    if error or not trial.future.done():
        lacks_memory = isinstance(error, TaskDied) and error.cause == "memory"
        advice = "Raise the pool's `memory`." if lacks_memory else "Check the pool's `setup`, `env` and `walltime`."
        return passed, Failure(
            "resources as asked", str(error or f"the task did not end within {format_time(timeout)}"), advice
        )
    found = trial.future.result()
    passed |= {
        "environment": found.python,
        "store visible": str(client.config.directory.parent),
        "connected": f"from {found.node}",
    }
    if found.store_error or not _is_answered(trial.question):
        return passed, Failure(
            "store visible", found.store_error or "a file that the job wrote never became visible here", SHARED
        )
    if provider_of(client.backend).scales and (lack := shortfall(job.size, found, client.backend.gives_gpu_ids)):
        return passed, Failure("resources as asked", lack[0], f"Check the pool's {lack[1]}.")
    return passed | {"resources as asked": summary(job.size, found, client.backend.gives_gpu_ids)}, None


def _warnings(trial: PoolTrial, cluster: Cluster) -> list[str]:
    """For a pool whose task has succeeded, and whose job still runs."""
    client, job, found = client_of(cluster), trial.submitted, trial.future.result()
    assert job is not None
    warnings = cautions.about_addresses(driver_addresses(client.folder.path), found)
    workers = [address for address, (tag, _) in client.jobs_of_workers().items() if tag == job.tag]
    if workers:
        warnings += cautions.about_route_to(workers[0], found)
    if workers and client.backend.may_mislead:
        warnings += cautions.about_size(job.size, found) + cautions.about_listing(client.backend, job.tag)
    return warnings


def _steps(
    pool: str, passed: dict[str, str], failure: Failure | None, secrets: Mapping[str, str], names: Sequence[str] = STEPS
) -> Iterator[DoctorStep]:
    def blanked(text: str) -> str:
        for value in sorted(secrets, key=len, reverse=True):  # one may be a part of another
            text = text.replace(value, f"${secrets[value]}")
        return text

    for name in names:
        if failure and name == failure.step:
            yield DoctorStep(name, "failed", blanked(failure.evidence), failure.advice.replace("POOL", pool))
        else:
            yield DoctorStep(name, "ok", blanked(passed[name])) if name in passed else DoctorStep(name, "not reached")


def _lines(step: DoctorStep) -> str:
    if step.state == "failed":
        return f"  FAILED  {step.name}\n" + textwrap.indent(harmless(f"{step.detail}\n{step.advice}"), " " * 12)
    if step.state == "ok":
        return f"  ok      {step.name:20}{step.detail}".rstrip()
    return f"  -       {step.name:20}{step.state}" + (f": {harmless(step.detail)}" if step.detail else "")


def _log(folder: RunFolder, tag: str) -> str | None:
    return next((file.read_text(errors="replace") for file in sorted(folder.logs.glob(f"{tag}.*log"))), None)


def _is_answered(question: Path) -> bool:
    answer, deadline = Path(f"{question}.answer"), time.monotonic() + _FILE_SYSTEM_LAG
    while answer.name not in os.listdir(answer.parent) and time.monotonic() < deadline:
        time.sleep(0.5)
    return answer.exists() and answer.read_bytes() == question.read_bytes()
