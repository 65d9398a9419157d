"""From what a job left behind to the step that failed, and the setting to change."""

import re
from typing import NamedTuple

from teamster.backends.script import STOPS
from teamster.fleet.endings import LAUNCH_FAILURE, PYTHON_ADVICE, TOO_OLD_PYTHON
from teamster.protocol.run_files import NOT_VISIBLE

STEPS = ("accepted", "started", "environment", "versions", "store visible", "connected", "resources as asked")
SHARED = "Set `directory` to a folder that compute nodes can write, and keep the project on such a file system too."
_LOG_LINES = 12

_SETTINGS_BY_WORD = {
    r"cannot be run|not found through|submit_via": "`backend`, `submit_via` or [site] commands",
    r"account|project|group": "the pool's `account`",
    r"qos|option|constraint|feature|parse error": "the pool's `options`",
    r"parallel environment": "[site] parallel_environment",
    r"time": "the pool's `walltime`",
    r"mem": "the pool's `memory` or [site] memory_per",
    r"gpu|gres": "the pool's `gpus` or `queue`",
    r"queue|partition": "the pool's `queue`",
}


class Failure(NamedTuple):
    step: str
    evidence: str
    advice: str


def setting_for(message: str) -> str:
    """Batch systems give no codes for what is wrong, so this goes by their words."""
    named = (setting for pattern, setting in _SETTINGS_BY_WORD.items() if re.search(pattern, message, re.I))
    return next(named, "the pool's `queue`, sizes or `options`")


def refused(message: str) -> Failure:
    said = message.rpartition("are refused:\n")[2]
    return Failure("accepted", said, f"Change {setting_for(said)}. `teamster script POOL` shows the request.")


def ended_early(reason: str, worker_reason: str | None, log: str | None, directory: str) -> Failure:
    """For a job that ended unconnected. `reason` is the batch system's, and `worker_reason` are the worker's own."""
    tail = "\n".join((log or "").strip().splitlines()[-_LOG_LINES:])
    if worker_reason and "as on the driver" in worker_reason:
        advice = "Install the driver's versions for the pool's `python`, or leave it unset."
        return Failure("versions", worker_reason.partition(". Install")[0], advice)
    if worker_reason:
        advice = (
            "Set `host` or `interface` to an address of this machine that compute nodes can reach, "
            "and check [site] worker_interface; or run the driver inside a job."
        )
        return Failure("connected", worker_reason.partition(". If the driver")[0], advice)
    if NOT_VISIBLE in tail or re.search(rf"{STOPS}.*: cd '?{re.escape(directory)}'?$", tail):
        return Failure("store visible", tail, SHARED)
    if TOO_OLD_PYTHON in tail:
        return Failure("versions", tail, PYTHON_ADVICE)
    if STOPS in tail:
        return Failure("environment", tail, "Correct the pool's `setup`.")
    if "start_timeout" in reason:
        return Failure(
            "connected", f"{reason}\n{tail}".strip(), "Look for a slow `setup` line, or raise [site] start_timeout."
        )
    if re.search(r"OUT_OF_MEMORY|memory usage|MEMLIMIT|MemoryError|can't start new thread|oom.kill", reason + tail):
        return Failure(
            "environment",
            f"{reason}\n{tail}".strip(),
            "The worker does not fit: raise the pool's `memory` or [site] worker_overhead.",
        )
    if tail:
        return Failure(
            "environment",
            tail,
            "Set the pool's `python` to an interpreter that the nodes have, with Teamster installed.",
        )
    if log is None and (not reason or LAUNCH_FAILURE.search(reason)):
        return Failure(
            "store visible", f"the job ended without writing its log ({reason or 'no reason given'})", SHARED
        )
    return Failure("started", reason or "the job ended and wrote nothing", f"Change {setting_for(reason)}.")
