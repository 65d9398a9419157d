"""Reads what `qstat -f` says of jobs: their states, why they wait, and how they ended."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from teamster.backends.base import JobStatus, State, Verdict
from teamster.backends.batch import find_tag
from teamster.backends.commands import Reply
from teamster.backends.pbs_site import Record, read_time, records
from teamster.model.errors import Cause

JOB_ID = re.compile(r"(\d+)(?:\[(\d*)\])?((?:\.[\w.@:-]+)?)")
"""The job's number, its index (empty for a whole array), and the server."""

_GONE = (
    "Unknown Job Id|Job has finished|finished array subjob|nonexistent job id|Request invalid for state of job"
    "|for job - (?:COMPLETE|EXITING)"
)
_TORQUE_EXITS: dict[int, Cause] = {-10: "memory", -11: "walltime", -12: "walltime"}
_PRO_EXITS: dict[int, Cause] = {
    -4: "node",
    -11: "preempted",
    -14: "node",
    -20: "node",
    -26: "memory",
    -27: "memory",
    -28: "walltime",
    -29: "walltime",
}
_STATES: dict[str, State] = {
    "Q": "pending",
    "W": "pending",
    "T": "pending",
    "R": "running",
    "H": "stuck",
    "C": "ended",
    "F": "ended",
    "X": "ended",
}
_LIMITS: dict[str, Cause] = {"walltime": "walltime", "cput": "walltime"}
_FROM_ARRAY = ("Job_Name", "queue", "comment", "depend")
"""What a subjob's record may leave to its array's."""
_SUBSTATE_TERMINATED = "91"


def job_records(reply: Reply) -> dict[str, Record]:
    """Raises `NoAnswer` unless the listing is whole."""
    listed = records(reply.out, "Job Id: ")
    # A job that ended since it was selected makes qstat fail, though it lists the others.
    if (reply.status or not listed) and not says_only_gone(reply):
        raise reply.no_answer()
    return listed


def read_jobs(listed: Mapping[str, Record], torque: bool, suffixes: Mapping[str, str]) -> list[JobStatus]:
    """Jobs and subjobs, but no arrays. `suffixes` has the server as qsub spelled it, by job number."""
    jobs = []
    for name, own in listed.items():
        if not (match := JOB_ID.fullmatch(name)) or match[2] == "":
            continue
        number, index, suffix = match.groups()
        array = listed.get(f"{number}[]{suffix}", {})
        record = {key: array[key] for key in _FROM_ARRAY if key in array} | dict(own)
        if record.get("job_state") == "Q" and array.get("job_state") == "H":
            record |= {"job_state": "H", "Hold_Types": array.get("Hold_Types", "")}
        state, reason = _state_of(record, torque)
        suffix = suffixes.get(number, suffix)
        jobs.append(
            JobStatus(
                id=f"{number}[{index}]{suffix}" if index else number + suffix,
                state=state,
                words="finished" if state == "ended" else record.get("job_state", ""),
                tag=find_tag(record.get("Job_Name", "")),
                index=int(index or 0),
                array=number + suffix,
                queue=record.get("queue", ""),
                reason=reason,
                expected_start=_moment(record.get("estimated.start_time", "")) if state == "pending" else None,
                time_left=_time_left(record) if state == "running" else None,
                cause=read_ending(record, torque).cause if state == "ended" else None,
            )
        )
    return jobs


def _state_of(record: Record, torque: bool) -> tuple[State, str]:
    """With the reason for it."""
    if has_ended(record):
        return "ended", read_ending(record, torque).words
    state, comment = _STATES.get(record.get("job_state", ""), "unknown"), _comment(record)
    if state == "stuck":
        if awaited := _end_of_hold(record, torque):
            return "pending", awaited
        return "stuck", comment or "held"
    if state == "pending":
        return "stuck" if comment.startswith("Can Never Run") else "pending", comment
    return state, ""


def _end_of_hold(record: Record, torque: bool) -> str | None:
    """What a held job waits for, if PBS itself will release it."""
    holds = set(record.get("Hold_Types", "")) - {"n"}
    if torque:
        # Its letters for an array that is being made, and for the array's slot limit. Some releases print neither.
        holds -= {"a", "l"}
        if not holds:
            return "held until its array's slot limit has room"
    # PBS also sets a system hold on a job that it has failed to start.
    depend = record.get("depend", "")
    if holds == {"s"} and re.search(r"(?:^|,)(?:after\w*|on):", depend) and "failed attempts" not in _comment(record):
        return f"waits for a dependency ({depend})"
    return None


def has_ended(record: Record) -> bool:
    """A job that is exiting and has its exit status runs nothing more, however long PBS takes to copy its files."""
    state = record.get("job_state", "")
    return _STATES.get(state) == "ended" or (state == "E" and bool(_exit_status(record)))


def seconds_exiting(record: Record) -> float:
    since = _moment(record.get("mtime", "")) if record.get("job_state") == "E" and has_ended(record) else None
    return time.time() - since if since else 0.0


def read_ending(record: Record, torque: bool) -> Verdict:
    status, comment = _exit_status(record), _comment(record)
    code = int(status) if re.fullmatch(r"-?\d+", status) else 0
    cause = (_TORQUE_EXITS if torque else _PRO_EXITS).get(code)
    if exceeded := re.search(r"exceeded resource (v?mem|walltime)", comment):
        cause = "walltime" if exceeded[1] == "walltime" else "memory"
    elif cause is None and ("terminated" in comment or record.get("substate") == _SUBSTATE_TERMINATED):
        cause = "cancelled"
    used = record.get("resources_used.mem")
    parts = [comment, status and f"exit status {status}", used and f"memory used {used}"]
    return Verdict(cause, ", ".join(filter(None, parts)) or "finished")


def read_kill_notice(output: str) -> Verdict | None:
    """From the line that PBS adds to the output of a job which it kills."""
    if not (killed := re.search(r"PBS: job killed: (\w+).*", output)):
        return None
    return Verdict("memory" if "mem" in killed[1] else _LIMITS.get(killed[1], "unknown"), killed[0])


def says_only_gone(reply: Reply) -> bool:
    """Whether a command complains of nothing but jobs that have ended, or are ending."""
    complaints = [line for line in reply.text.splitlines() if re.match(r"q(?:del|stat):|Connection|Couldn't", line)]
    return bool(complaints) and all(re.search(_GONE, line, re.I) for line in complaints)


def _exit_status(record: Record) -> str:
    return record.get("Exit_status") or record.get("exit_status", "")


def _comment(record: Record) -> str:
    comment = record.get("comment", "")
    return "" if comment.startswith("Job Array Began") else comment


def _time_left(record: Record) -> float | None:
    limit = read_time(record.get("Resource_List.walltime", ""))
    # The time used is brought up to date only every minute or two.
    started = _moment(record.get("stime") or record.get("start_time", ""))
    used = time.time() - started if started else read_time(record.get("resources_used.walltime", ""))
    return max(limit - used, 0) if limit and used is not None else None


def _moment(text: str) -> float | None:
    parsed = parsedate_tz(f"{text} +0000")  # it reads ctime's English names in any locale
    return float(mktime_tz(parsed)) if parsed else None
