"""Whether a pool's jobs work: when to back off, and when to give up."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from teamster.fleet import timing
from teamster.fleet.jobs import Job
from teamster.fleet.retries import Retries
from teamster.model.shape import Shape

OUTSIDE_CAUSES = ("cancelled", "preempted", "node")
"""The causes for which a job that ends before it connects is not at fault, unless that goes on."""
OUTSIDE_CAUSE_WEIGHT = 0.25


@dataclass
class Health:
    """How jobs of one shape have fared."""

    starts: Retries = field(default_factory=Retries)
    """Jobs that ended before they connected."""
    assemblies: Retries = field(default_factory=Retries)
    """Jobs that ended with only some of their workers connected."""
    unanswered: Retries = field(default_factory=Retries)
    """Submissions with no clear answer."""
    unexplained: Retries = field(default_factory=Retries)
    """Those of them that made no job, for no known cause."""
    accepted_at: float | None = None
    paused_until: float = 0.0
    trouble: str = ""
    """Why submissions back off."""
    stopped: str | None = None
    stopped_at: float = 0.0

    @property
    def not_before(self) -> float:
        """When the next submission may be made."""
        return max(self.paused_until, self.starts.not_before, self.unanswered.not_before)

    def accepted(self, now: float) -> None:
        self.unanswered.reset()
        self.unexplained.reset()
        self.accepted_at = now
        if not self.starts.failures:
            self.trouble = ""

    def connected(self) -> None:
        self.starts.reset()
        self.trouble, self.stopped = "", None

    def stop(self, why: str, now: float) -> None:
        for retries in (self.starts, self.unanswered, self.unexplained):
            retries.reset()
        self.stopped, self.stopped_at, self.paused_until = why, now, now


class StartFailures:
    """Shapes and pools whose jobs keep failing.

    One is stopped only once the jobs that had started by then have failed too: a bad node fails its jobs sooner than
    a good one connects them.
    """

    def __init__(self) -> None:
        self._suspected: dict[Shape | str, tuple[float, str]] = {}
        """By shape or pool: since when, and the latest evidence."""
        self._failing: defaultdict[str, set[Shape]] = defaultdict(set)

    def __contains__(self, shape: Shape) -> bool:
        return shape in self._suspected or shape.pool in self._suspected

    def failed(self, shape: Shape, too_often: bool, ran: bool, evidence: str, now: float) -> None:
        """Where each task has a shape of its own, jobs that `ran` and failed add up over the pool."""
        scopes: list[Shape | str] = [shape] if too_often else []
        if ran:
            self._failing[shape.pool].add(shape)
            if len(self._failing[shape.pool]) >= timing.START_FAILURES:
                scopes.append(shape.pool)
        for scope in scopes:
            since, _ = self._suspected.get(scope, (now, ""))
            self._suspected[scope] = since, evidence

    def clear(self, shape: Shape) -> None:
        self._suspected.pop(shape, None)
        self._suspected.pop(shape.pool, None)
        self._failing.pop(shape.pool, None)

    def confirmed(self, jobs: Iterable[Job]) -> dict[Shape | str, str]:
        """The shapes and pools that are to stop, with the evidence. Those with a connected job are cleared."""
        if not self._suspected:
            return {}
        working: set[Shape | str] = set()
        starting: dict[Shape | str, float] = {}
        for job in jobs:
            if job.state in ("running", "draining"):
                working.update((job.shape, job.shape.pool))
            elif job.state == "starting":
                for scope in (job.shape, job.shape.pool):
                    starting[scope] = min(starting.get(scope, math.inf), job.since)
        failing = {}
        for scope, (since, evidence) in list(self._suspected.items()):
            if scope in working or starting.get(scope, math.inf) > since:
                del self._suspected[scope]
                if scope not in working:
                    failing[scope] = evidence
        return failing
