"""What a job's script runs, once on each node: `python -m teamster.worker RUN_FOLDER TAG`."""

from teamster.worker import environment

if __name__ == "__main__":
    environment.restart_with_dask_defaults()

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from teamster.journal.folder import RunFolder
from teamster.protocol import run_files
from teamster.protocol.run_files import ExitRecord, JobSpec
from teamster.worker import nanny
from teamster.worker.memory import ControlGroup
from teamster.worker.slot_pool import WorkerConfig

FILE_SYSTEM_LAG = 60.0


def main(run_folder: str, tag: str, part: str | None = None) -> int:
    folder = RunFolder(Path(run_folder))
    job = f"{tag}.{os.environ.get('TEAMSTER_INDEX', '0')}"
    spec = _wait_for_spec(folder, tag)
    if spec is None:
        print(f"teamster: {folder.path} is not visible here; set `directory` to a shared folder", file=sys.stderr)
        return 1
    if spec.processes > 1 and part is None:
        return _run_parts(spec)
    record = _check_versions(spec) or asyncio.run(_supervise(folder, job, spec, int(part or 0)))
    print(f"teamster: leaving: {record.reason}", file=sys.stderr, flush=True)
    with suppress(OSError):
        run_files.save(run_files.exit_file(folder, job), record)
    return int(record.failed)


def _wait_for_spec(folder: RunFolder, tag: str) -> JobSpec | None:
    deadline = time.monotonic() + FILE_SYSTEM_LAG
    while (spec := run_files.load(run_files.spec_file(folder, tag), JobSpec)) is None and time.monotonic() < deadline:
        try:
            os.listdir(folder.jobs)  # refreshes what NFS believes of the folder
        except OSError:
            break
        time.sleep(0.5)
    return spec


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
    nanny.prepare_process(folder, spec.own_variables)
    node = os.environ.get(spec.node_variable or "") or os.uname().nodename
    memory = spec.memory or ControlGroup().limit()
    gpus = _devices(spec, part)
    premises = WorkerConfig(
        name=f"{job}.{node}.{part}",
        job_id=os.environ.get("TEAMSTER_JOB_ID") or str(os.getpid()),
        node=node,
        folder=folder,
        cores=spec.cores // spec.processes,
        memory=memory and memory // spec.processes,
        gpus=gpus,
        own_variables=spec.own_variables,
    )
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    started = float(os.environ.get("TEAMSTER_STARTED") or time.time())

    from teamster.worker.supervisor import Supervisor  # imports Dask, which needs the variables first

    sys.path[:0] = [path for path in spec.path if path not in sys.path]
    return await Supervisor(job, spec, premises, started).run()


def _devices(spec: JobSpec, part: int) -> list[str] | None:
    """This worker's share of the job's GPUs. The ids are opaque, and never renumbered."""
    given = [device.strip() for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device.strip()]
    if not spec.gives_gpu_ids or len(given) < spec.gpus:
        return None
    each = spec.gpus // spec.processes
    return given[part * each : (part + 1) * each]


def _run_parts(spec: JobSpec) -> int:
    """Run several workers on this node, and pass the job's signals on to them."""
    parts = [subprocess.Popen([*sys.orig_argv, str(part)], env=environment.of_job()) for part in range(spec.processes)]

    def pass_on(number: int, frame: object) -> None:
        for part in parts:
            part.send_signal(number)

    for name in ("SIGTERM", "SIGINT", "SIGHUP", *spec.warning_signals):
        signal.signal(signal.Signals[name], pass_on)
    return int(any([part.wait() for part in parts]))  # noqa: C419 (every part must be waited for)


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # a plain Dask task may still hold a thread
