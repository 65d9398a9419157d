"""A limit that the batch system does not tell, learnt from its refusals."""

from dataclasses import dataclass

from teamster.fleet import timing
from teamster.fleet.retries import backoff

UNLIMITED = 10**9


@dataclass
class Throttle:
    """Estimates how many more jobs a queue would accept.

    A refused submission is halved until it passes. After that, the places that our jobs free are used again, and one
    more job is tried after ever longer pauses.
    Room is counted in jobs, or in submissions where the site counts those.
    """

    message: str = ""
    by_array: bool = False
    at_most: int = 0
    """The room cannot be larger, unless others have made some."""
    likely: int = 0
    """Our own jobs have made this much since the last refusal."""
    starts_make_room: bool = True
    """Assumed until refuted: the site may cap pending jobs only."""
    counted_on_starts: bool = False
    """Some of the likely room comes from jobs that have started, so a refusal now refutes that assumption."""
    probing: bool = False
    """More was accepted than there seemed to be room for, so each submission may be twice the last."""
    pauses: int = 0
    """How many there have been since more was last accepted than there seemed to be room for."""
    pauses_in_a_row: int = 0
    """Pauses since a submission was last accepted."""
    guess_at: float = 0.0
    """Until then, only the likely room is used."""
    probe_at: float = 0.0
    """From then, one job is tried though there seems to be no room."""

    @property
    def may_be_shared(self) -> bool:
        """A site does not say which queues share a limit. That all do is tried a few times, and again now and then."""
        return self.pauses_in_a_row % 8 < 3

    def allowance(self, now: float) -> int:
        guess = (self.at_most + 1) // 2 if now >= self.guess_at else 0
        probe = 1 if now >= self.probe_at else 0
        return max(self.likely, guess, probe)

    def refused(self, count: int, message: str, by_array: bool, has_jobs: bool, now: float) -> None:
        self.message, self.by_array = message, by_array
        self.starts_make_room &= not self.counted_on_starts
        self.at_most = 0 if by_array else count - 1
        self.likely, self.counted_on_starts, self.probing = 0, False, False
        if has_jobs or not self.at_most:  # with work under way, the last few places are not worth a run of refusals
            self.pauses, self.pauses_in_a_row = self.pauses + 1, self.pauses_in_a_row + 1
            self.guess_at = self.probe_at = now + self._pause

    def accepted(self, count: int, now: float) -> None:
        used = 1 if self.by_array else count
        self.pauses_in_a_row = 0
        if self.probing or not self.at_most:
            self.probing = self.starts_make_room = True
            self.at_most = self.likely = min(max(2 * used, self.likely), UNLIMITED)
            self.pauses = 0
        else:
            self.at_most, self.likely = max(self.at_most - used, 0), max(self.likely - used, 0)
            self.counted_on_starts &= self.likely > 0
            self.probe_at = now + self._pause

    def job_started(self) -> None:
        if self.starts_make_room and not self.by_array:
            self.counted_on_starts = True
            self._make_room()

    def job_ended(self, had_started: bool, last_of_array: bool) -> None:
        if self.by_array:
            if last_of_array:
                self._make_room()
        elif not (had_started and self.starts_make_room):
            self._make_room()
        elif not self.likely:  # its start was counted, but the cap may be on all jobs after all
            self.may_have_room(1)

    def may_have_room(self, count: int) -> None:
        self.at_most += count
        self.guess_at = 0.0

    def _make_room(self) -> None:
        self.at_most += 1
        self.likely += 1

    @property
    def _pause(self) -> float:
        return backoff(max(self.pauses, 1), timing.FIRST_LIMIT_BACKOFF)
