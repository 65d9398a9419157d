"""What a job's script runs, once on each node: `python -m teamster.worker RUN_FOLDER TAG`."""

import gc

from teamster.worker import environment

if __name__ == "__main__":
    environment.restart_with_dask_defaults()
    gc.disable()  # until the imports are done, which leave next to no garbage

import asyncio
import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from teamster.journal.folder import RunFolder
from teamster.model.gpus import VisibleGpus
from teamster.protocol import run_files
from teamster.protocol.run_files import ExitRecord, JobSpec
from teamster.protocol.worker_lease import WorkerRecord, record_file
from teamster.worker import nanny
from teamster.worker.cgroup import ControlGroup
from teamster.worker.granted import grant_for
from teamster.worker.slot_pool import WorkerConfig, slot_environment
from teamster.worker.slot_starter import SlotStarter
from teamster.worker.watchdog_process import WatchdogProcess

FILE_SYSTEM_LAG = 60.0
"""How long a file that the driver has written may take to show here."""


def main(run_folder: str, tag: str, part: str | None = None) -> int:
    """Run the job's workers on this node, and return the exit status. `part` numbers them if there are several."""
    folder = RunFolder(Path(run_folder))
    job = f"{tag}.{os.environ.get('TEAMSTER_INDEX', '0')}"
    try:
        spec = _wait_for_spec(folder, tag)
    except OSError as error:
        advice = "set `directory` to a shared folder"
        print(f"teamster: {folder.path} {run_files.NOT_VISIBLE} ({error.strerror}); {advice}", file=sys.stderr)
        return 1
    if spec.processes > 1 and part is None:
        return _run_parts(spec)
    record = _check_versions(spec) or asyncio.run(_supervise(folder, job, spec, int(part or 0)))
    print(f"teamster: leaving: {record.reason}", file=sys.stderr, flush=True)
    with suppress(OSError):
        run_files.save(run_files.exit_file(folder, job), record)
    return 1 if record.failed else 0


def _wait_for_spec(folder: RunFolder, tag: str) -> JobSpec:
    """Raises `OSError` at once if this node does not have the run's folder, and otherwise only after some time."""
    path = run_files.spec_file(folder, tag)
    deadline = time.monotonic() + FILE_SYSTEM_LAG
    while True:
        try:
            if spec := run_files.load(path, JobSpec):
                return spec
            os.listdir(folder.jobs)  # refreshes what NFS has cached of the folder
            problem: OSError = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        except (FileNotFoundError, PermissionError):
            raise
        except OSError as error:
            problem = error
        if time.monotonic() > deadline:
            raise problem
        time.sleep(0.5)


def _check_versions(spec: JobSpec) -> ExitRecord | None:
    here = run_files.versions()
    differences = [f"{name} {here[name]}, not {was}" for name, was in spec.versions.items() if here[name] != was]
    if not differences:
        return None
    return ExitRecord(
        f"{sys.executable} has {'; '.join(differences)} as on the driver. "
        "Install the driver's versions there, or leave the pool's `python` unset",
        failed=True,
    )


async def _supervise(folder: RunFolder, job: str, spec: JobSpec, part: int) -> ExitRecord:
    if grant := grant_for(spec):
        resources = spec.resources | {f"pool-{spec.pool}": grant.cores}
        spec = replace(spec, cores=grant.cores, memory=grant.memory, gpus=grant.gpus, resources=resources)
    node = os.environ.get(spec.node_variable or "") or os.uname().nodename
    memory = spec.memory or ControlGroup().limit()
    gpus = _devices(spec, part)
    config = WorkerConfig(
        name=f"{job}.{node}.{part}",
        job_id=os.environ.get("TEAMSTER_JOB_ID") or str(os.getpid()),
        node=node,
        folder=folder,
        cores=spec.cores // spec.processes,
        memory=memory and memory // spec.processes,
        gpus=gpus,
        own_variables=spec.own_variables,
        warning_signals=spec.warning_signals,
        scratch=spec.scratch,
    )
    started = float(os.environ.get("TEAMSTER_STARTED") or time.time())
    record = WorkerRecord(job=job, job_id=config.job_id, node=node, reconnect_timeout=spec.reconnect_timeout)
    watchdog = await WatchdogProcess.start(record_file(folder.jobs, config.name), record)
    starter = SlotStarter()
    await starter.start_spare(slot_environment(config, cores=1))
    if not nanny.prepare_process(folder, spec.own_variables):  # those two start while this imports Dask
        await asyncio.gather(watchdog.discard(), starter.close())
        environment.restart()
    if gpus:
        os.environ.update(VisibleGpus(os.environ).variables_for(gpus))

    from teamster.worker.supervisor import Supervisor  # imports Dask, which needs the variables first

    gc.freeze()
    gc.enable()
    sys.path[:0] = [path for path in spec.path if path not in sys.path]
    return await Supervisor(job, spec, config, started, watchdog, starter, grant).run()


def _devices(spec: JobSpec, part: int) -> list[str] | None:
    """This worker's share of the job's GPUs. The ids are opaque, and never renumbered."""
    given = VisibleGpus(os.environ).ids
    if not spec.gives_gpu_ids or len(given) < spec.gpus:
        return None
    each = spec.gpus // spec.processes
    return given[part * each : (part + 1) * each]


def _run_parts(spec: JobSpec) -> int:
    """Run several workers on this node, and pass the job's signals on to them."""
    parts = [subprocess.Popen([*sys.orig_argv, str(part)], env=environment.of_job()) for part in range(spec.processes)]

    def forward(number: int, frame: object) -> None:
        for part in parts:
            part.send_signal(number)

    for name in ("SIGTERM", "SIGINT", "SIGHUP", *spec.warning_signals):
        signal.signal(signal.Signals[name], forward)
    statuses = [part.wait() for part in parts]
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # a plain Dask task may still hold a thread
