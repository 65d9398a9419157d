"""Whether a pool's jobs work: when to back off, and when to give up."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from teamster.fleet import timing
from teamster.fleet.jobs import Job
from teamster.model.shape import Shape

MISHAP = 0.25
"""The weight of a job that was cancelled or lost before it connected. That is no fault, unless it goes on."""

_MISUSED = re.compile(
    r"status 12[67]\b|cannot be run|(?:command|was) not found|(?:unrecognized|invalid|unknown) option|usage:"
    r"|permission denied|could not resolve|host key verification",
    re.I,
)
_SENSELESS = re.compile(r"makes no sense|exited with status \S+: \S+ printed nothing")


def is_misused(words: str) -> bool:
    """Whether a command failed in a way that waiting does not mend."""
    return bool(_MISUSED.search(words))


def is_senseless(words: str) -> bool:
    """Whether a submit command's answer shows a fault of its own, rather than a batch system that is busy or away."""
    return is_misused(words) or bool(_SENSELESS.search(words))


@dataclass
class Health:
    """How jobs of one shape have fared."""

    failures: float = 0.0
    """Starts that failed in a row."""
    unanswered: int = 0
    """Submissions in a row."""
    failed_assemblies: int = 0
    """Jobs in a row that ended with only some of their workers connected."""
    accepted_at: float | None = None
    not_before: float = 0.0
    trouble: str = ""
    stopped: str | None = None
    stopped_at: float = 0.0

    def back_off(self, times: float, trouble: str, now: float) -> None:
        self.trouble, self.not_before = trouble, now + timing.backoff(times)


class StartFailures:
    """Shapes and pools whose jobs keep failing.

    They are judged only when the jobs that had started by then have had their say: a bad node fails its jobs sooner
    than a good one connects them.
    """

    def __init__(self) -> None:
        self._raised: dict[Shape | str, tuple[float, str]] = {}
        self._failing: defaultdict[str, set[Shape]] = defaultdict(set)

    def __contains__(self, shape: Shape) -> bool:
        return shape in self._raised or shape.pool in self._raised

    def failed(self, shape: Shape, failures: float, ran: bool, evidence: str, now: float) -> None:
        """Where each task has a shape of its own, jobs that `ran` and failed add up over the pool."""
        scopes: list[Shape | str] = [shape] if failures >= timing.START_FAILURES else []
        if ran:
            self._failing[shape.pool].add(shape)
            scopes += [shape.pool] if len(self._failing[shape.pool]) >= timing.START_FAILURES else []
        for scope in scopes:
            self._raised[scope] = self._raised.get(scope, (now, ""))[0], evidence

    def clear(self, shape: Shape) -> None:
        self._raised.pop(shape, None)
        self._raised.pop(shape.pool, None)
        self._failing.pop(shape.pool, None)

    def confirmed(self, jobs: Iterable[Job]) -> dict[Shape | str, str]:
        """Settle those that can be. Returns the shapes and pools that are to stop, with the evidence."""
        if not self._raised:
            return {}
        working: set[Shape | str] = set()
        starting: dict[Shape | str, float] = {}
        for job in jobs:
            if job.state in ("running", "draining"):
                working.update((job.shape, job.shape.pool))
            elif job.state == "starting":
                for scope in (job.shape, job.shape.pool):
                    starting[scope] = min(starting.get(scope, math.inf), job.since)
        verdicts = {}
        for scope, (raised, evidence) in list(self._raised.items()):
            if scope in working or starting.get(scope, math.inf) > raised:
                del self._raised[scope]
                if scope not in working:
                    verdicts[scope] = evidence
        return verdicts
