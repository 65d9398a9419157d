"""`doctor`'s check of `[driver]`: one such job, which queues a successor from its node and cancels it."""

import pickle
import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from teamster.backends import open_backend
from teamster.backends.base import NoAnswer, Refused
from teamster.journal.folder import RunFolder, tail_of
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.units import format_time
from teamster.protocol import run_files
from teamster.runs.driver_jobs import DriverJobs, template_for
from teamster.sites.diagnosis import Failure

STEPS = ("accepted", "started", "submits a successor")
_MODULE = "teamster.sites.driver_check"
_POLL_INTERVAL = 2.0
_FILE_SYSTEM_LAG = 10.0


class _Answer(Struct):
    error: str | None = None


def check_driver_job(config: Config, timeout: float) -> tuple[dict[str, str], Failure | None]:
    """The steps that passed, each with a remark, and the one that failed."""
    folder = RunFolder.create(config.directory)
    folder.jobs.mkdir(mode=0o700)
    folder.logs.mkdir()
    _config_file(folder).write_bytes(pickle.dumps(config))
    jobs = DriverJobs(folder, open_backend(config))
    try:
        try:
            job = jobs.submit(template_for(config, jobs.backend, folder, _MODULE).request)
        except (Refused, NoAnswer, ConfigError) as error:
            return {}, Failure("accepted", str(error), "Change the settings of [driver].")
        passed = {"accepted": f"job {job.id}"}
        answer = _wait_for_answer(folder, jobs, timeout)
        if answer is None and _start_file(folder).exists():
            answer = _Answer("the batch system's commands did not answer on the node in time")
        if answer is None:
            log = jobs.log_of(job.tag)
            evidence = tail_of(log) if log else f"it did not start within {format_time(timeout)}"
            return passed, Failure("started", evidence, "Check `queue` and `setup` of [driver], or raise --wait.")
        passed["started"] = ""
        if answer.error:
            advice = (
                'If compute nodes may not submit jobs, set `submit_via` to reach a host that may, such as "ssh login1".'
            )
            return passed, Failure("submits a successor", answer.error, advice)
        return passed | {"submits a successor": "through submit_via" if config.submit_via else ""}, None
    finally:
        _config_file(folder).unlink()
        with suppress(NoAnswer, ConfigError):
            jobs.cancel()


def _wait_for_answer(folder: RunFolder, jobs: DriverJobs, timeout: float) -> _Answer | None:
    deadline = time.monotonic() + timeout
    while not (answer := run_files.load_if_readable(_answer_file(folder), _Answer)) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        with suppress(NoAnswer):
            if not jobs.queued(jobs.poll()):
                deadline = min(deadline, time.monotonic() + _FILE_SYSTEM_LAG)
    return answer


def _config_file(folder: RunFolder) -> Path:
    return folder.jobs / "config.pickle"


def _start_file(folder: RunFolder) -> Path:
    return folder.jobs / "started"


def _answer_file(folder: RunFolder) -> Path:
    return folder.jobs / "answer.json"


def _in_the_job(folder: RunFolder, tag: str) -> None:
    if not tag.endswith("-01"):  # this is the successor, which started before it could be cancelled
        return
    _start_file(folder).touch()
    config, answer = pickle.loads(_config_file(folder).read_bytes()), _Answer()
    jobs = DriverJobs(folder, open_backend(config))
    try:
        request = template_for(config, jobs.backend, folder, _MODULE).request
        jobs.submit(request, after=jobs.queued(jobs.poll())[0].id)
        jobs.cancel(except_tag=tag)
    except (Refused, NoAnswer, ConfigError) as error:
        answer.error = str(error)
    run_files.save(_answer_file(folder), answer)


if __name__ == "__main__":
    _in_the_job(RunFolder(Path(sys.argv[1])), sys.argv[2])
