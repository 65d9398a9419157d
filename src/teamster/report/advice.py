"""What to ask for next time. docs/spending.md summarises these rules."""

import json
import math
from typing import Literal

from msgspec import Struct

from teamster.journal.events import SizesChosen
from teamster.journal.summary import TargetSummary
from teamster.model.units import GIB, MIB, counted, format_memory, format_time
from teamster.report.usage import TargetUse

MEMORY_MARGIN = 1.25
TIME_MARGIN = 1.5
WORTH_SAYING = 256 * MIB
"""Less memory than this makes no difference to where or when a job starts."""
LONG_ENOUGH_TO_JUDGE_CORES = 5.0
_MEMORY_STEPS = [n * MIB for n in (100, 150, 200, 300, 400, 500, 600, 800)] + [GIB, 3 * GIB // 2]
_TIME_STEPS = [minutes * 60 for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 90)]

Verdict = Literal["too much", "too little", "unset"]
Finding = tuple[Verdict, str | int, str]
"""With the better value, and the evidence."""


class Advice(Struct):
    name: str
    request: dict[str, str | int]
    """Keyword arguments for `using`."""
    verdicts: dict[str, Verdict]
    reasons: list[str]
    code: str


def advise(
    use: TargetUse, target: TargetSummary, ran_out: bool, died_of_memory: bool, sizes: SizesChosen | None = None
) -> Advice | None:
    """What one target or function should ask for, or None if its request is about right.

    It `ran_out` of memory if any attempt did, and `died_of_memory` if the last did. With `sizes`, `autosize` has chosen
    its memory and duration.
    """
    # Calls that did not run to their end may have needed more than was seen.
    is_whole = target.state == "built"
    found = {
        "cores": _cores(use, is_whole),
        "memory": None if sizes and not died_of_memory else _memory(use, is_whole, ran_out, died_of_memory),
        "duration": None if sizes else _duration(use, is_whole),
    }
    findings = {key: finding for key, finding in found.items() if finding}
    if not findings:
        return None
    request = {key: value for key, (_, value, _) in findings.items()}
    reasons = [reason for _, _, reason in findings.values()]
    if use.requests_differ:
        reasons.append("sized for the largest of its requests")
    if target.skipped:
        reasons.append(f"{target.skipped:,} more were up to date, and not measured")
    arguments = ", ".join(f"{key}={json.dumps(value)}" for key, value in request.items())
    if target.kind == "target":
        code = f"pipeline[{json.dumps(use.name, ensure_ascii=False)}].using({arguments})"
    else:
        code, reasons[0] = f"cluster.using({arguments})", f"{use.name} {reasons[0]}"
    return Advice(use.name, request, {key: verdict for key, (verdict, _, _) in findings.items()}, reasons, code)


def _memory(use: TargetUse, is_whole: bool, ran_out: bool, died: bool) -> Finding | None:
    asked, peak = use.asked_memory, use.peak_memory
    if died:
        reached = max(peak, asked or 0)
        guess = f"ran out of memory at {format_memory(reached)}, so twice that is a guess"
        return ("too little", format_memory(_round_memory(2 * reached)), guess) if reached else None
    if not peak:
        return None
    needed = max(peak, asked or 0) if ran_out else peak
    better = _round_memory(needed * MEMORY_MARGIN)
    used = f"used {format_memory(round(peak / MIB) * MIB)}"
    if asked is None:
        return ("unset", format_memory(better), f"{used}, with no request") if peak > WORTH_SAYING else None
    if peak > asked or ran_out:
        return "too little", format_memory(better), f"{used}, and asked for only {format_memory(asked)}"
    if is_whole and asked >= 2 * better and asked - better >= WORTH_SAYING:
        return "too much", format_memory(better), f"{used} of {format_memory(asked)}"
    return None


def _cores(use: TargetUse, is_whole: bool) -> Finding | None:
    if use.most_cores is None or use.seconds < LONG_ENOUGH_TO_JUDGE_CORES:
        return None
    asked, busy = use.asked_cores, use.most_cores
    if busy > 1.25 * asked + 0.25:
        return "too little", max(round(busy), asked + 1), f"kept {busy:.1f} cores busy, and asked for only {asked}"
    better = max(math.ceil(busy - 0.1), 1)
    if is_whole and 2 * better <= asked:
        return "too much", better, f"kept {busy:.1f} of {counted(asked, 'core')} busy"
    return None


def _duration(use: TargetUse, is_whole: bool) -> Finding | None:
    asked, longest = use.asked_seconds, use.longest_seconds
    better, took = _round_time(longest * TIME_MARGIN), f"took up to {format_time(longest)}"
    if asked is None:
        return ("unset", format_time(better), f"{took}, with no duration") if is_whole and longest >= 60 else None
    if longest > asked:
        return "too little", format_time(better), f"{took}, and asked for only {format_time(asked)}"
    if is_whole and use.calls and asked >= 4 * better:
        return "too much", format_time(better), f"{took} of {format_time(asked)}"
    return None


def _round_memory(size: float) -> int:
    """Up, to an amount that `format_memory` writes exactly."""
    unit = GIB if size <= 16 * GIB else 4 * GIB if size <= 1024 * GIB else 512 * GIB
    return next((step for step in _MEMORY_STEPS if step >= size), math.ceil(size / unit) * unit)


def _round_time(seconds: float) -> int:
    return next((step for step in _TIME_STEPS if step >= seconds), math.ceil(seconds / 3600) * 3600)
