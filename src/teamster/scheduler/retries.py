"""What to do about an attempt that died, and how to tell it. These functions change nothing."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from teamster.model.errors import Cause
from teamster.model.resources import Resources
from teamster.model.units import counted, format_memory, format_time
from teamster.scheduler.chunks import TaskChunk

MAX_LOSSES = 10
"""Attempts in a row that may be lost to preemption, a lost node, a cancelled job or walltime, with no progress."""
MAX_UNEXPLAINED_LOSSES = 3
"""Fewer where the cause is unknown, since the task itself may be it."""

Stretch = Callable[[Resources, Literal["memory", "duration"], float, float], Resources | None]

_SLOT_FRAME = re.compile(r'  File ".*/teamster/worker/.*", line \d+ in ')
"""In Python's report of a crash, these would crowd out what the task printed."""
_HEADLINES: dict[Cause, str] = {
    "memory": "ran out of memory",
    "walltime": "ran into its job's walltime",
    "timeout": "timed out",
    "crash": "crashed",
    "preempted": "was preempted",
    "node": "was lost with its node",
    "cancelled": "was lost when its job was cancelled",
    "unknown": "was lost for an unknown reason",
}


@dataclass(frozen=True)
class Diagnosis:
    """What is known of one death."""

    cause: Cause
    evidence: str
    blameless: bool
    pool: str
    job_id: str
    node: str
    seconds: float
    peak_memory: int = 0
    reserved: int | None = None
    """What the task had by its request or its share, or else what its job had."""
    whole_job: float | None = None
    """The job's walltime, if the task started together with it."""
    verdict: str = ""
    log: str = ""
    log_tail: str = ""


class RetryDecision(NamedTuple):
    resources: Resources | None
    """The request for the next attempt; None if there is to be none."""
    message: str
    """What is tried next, or else what the user should change."""
    counts_as: Literal["failure", "loss", "nothing"] = "nothing"


def decide_retry(chunk: TaskChunk, diagnosis: Diagnosis, progressed: bool, stretch: Stretch) -> RetryDecision:
    task, cause = chunk.resources, diagnosis.cause
    losses = 0 if progressed else chunk.losses
    if cause == "walltime" and progressed:
        saved = "it saved a checkpoint" if chunk.info.checkpoint else "it wrote to its directory"
        return RetryDecision(task, f"{saved}, so it goes on in another job", "loss")
    if cause == "walltime":
        had = diagnosis.whole_job or diagnosis.seconds
        longer = stretch(task, "duration", had, max(2 * had, task.duration or 0))
        if longer and longer.duration and losses < MAX_LOSSES:
            return RetryDecision(longer, f"it runs again on a job with {format_time(longer.duration)} left", "loss")
        advice = "save checkpoints in tm.context().directory, or name its own folder of them with `checkpoint`"
        if chunk.info.checkpoint:
            advice = f"save sooner: this attempt changed nothing in {chunk.info.checkpoint}, its `checkpoint`"
        return RetryDecision(None, f"No pool has longer jobs. Raise a pool's `walltime`, or {advice}")
    if cause == "memory" and not (diagnosis.blameless and losses < MAX_UNEXPLAINED_LOSSES):
        return _more_memory(task, diagnosis, stretch)
    if diagnosis.blameless:
        if losses < (MAX_LOSSES if cause in ("preempted", "node", "cancelled") else MAX_UNEXPLAINED_LOSSES):
            return RetryDecision(task, "it runs again with the same request", "loss")
        return RetryDecision(
            None, f"It was lost {losses + 1} times in a row. Try another pool, or look for a cause in the log"
        )
    if chunk.failures < task.retries:
        return RetryDecision(task, f"it runs again (retry {chunk.failures + 1} of {task.retries})", "failure")
    if cause == "timeout":
        return RetryDecision(None, "Raise its `timeout`, or find where it hangs")
    return RetryDecision(
        None, "Call the function outside the cluster to find the fault, or set `retries` if it happens only sometimes"
    )


def _more_memory(task: Resources, diagnosis: Diagnosis, stretch: Stretch) -> RetryDecision:
    had = task.memory or diagnosis.reserved or diagnosis.peak_memory or 2**29
    wanted = 2 * had
    while wanted <= diagnosis.peak_memory:  # it is already known not to be enough
        wanted *= 2
    if not task.grow:
        return RetryDecision(None, f'Ask for more, such as memory="{format_memory(wanted)}", or leave out grow=False')
    if larger := stretch(task, "memory", had, wanted):
        return RetryDecision(larger, f"it runs again with {format_memory(larger.memory or 0)}")
    return RetryDecision(
        None, f"No pool has more than {format_memory(had)} for it. Declare a larger one, or make it use less"
    )


def describe(label: str, chunk: TaskChunk, diagnosis: Diagnosis, decision: RetryDecision) -> str:
    used = [format_time(diagnosis.seconds)]
    if diagnosis.peak_memory:
        peak = format_memory(diagnosis.peak_memory)
        used.append(f"at least {peak}" if diagnosis.cause == "memory" else peak)
    asked = str(chunk.resources) + (
        f", timeout {format_time(chunk.resources.timeout)}" if chunk.resources.timeout else ""
    )
    where = f"pool {diagnosis.pool}, job {diagnosis.job_id} on {diagnosis.node}"
    lines = [
        f"{label} {_HEADLINES[diagnosis.cause]} (cause: {diagnosis.cause}): {diagnosis.evidence}",
        f"where: {where}, after {counted(chunk.attempt, 'attempt')}",
        f"asked for: {asked}; used: {', '.join(used)}",
        f"the batch system's verdict: {diagnosis.verdict or 'none; the job itself did not end'}",
    ]
    if diagnosis.log_tail.strip():
        lines.append(f"the end of {diagnosis.log}:")
        tail = [line for line in diagnosis.log_tail.strip().splitlines() if not _SLOT_FRAME.match(line)]
        lines += [f"  {line}" for line in tail[-15:]]
    if decision.resources is None:
        lines.append(f"{decision.message}.")
    return "\n  ".join(lines)
