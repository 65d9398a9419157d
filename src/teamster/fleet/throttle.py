"""A limit that the batch system does not tell, learnt from its refusals."""

from dataclasses import dataclass

from teamster.fleet import timing

UNLIMITED = 10**9


@dataclass
class Throttle:
    """Halves its way to the room that there is, then follows the jobs that start and end, and probes with backoff."""

    words: str = ""
    by_array: bool = False
    """The site counts submissions, whatever their size."""
    at_most: int = 0
    """The room cannot be larger."""
    likely: int = 0
    """Jobs have made this much room since the last refusal."""
    starts_make_room: bool = True
    """Assumed until refuted: the site may cap pending jobs only."""
    counted_on_starts: bool = False
    probing: bool = False
    retry_at: float = 0.0
    backoff: float = timing.FIRST_LIMIT_BACKOFF

    def allowance(self, now: float) -> int:
        allowed = max(self.likely, (self.at_most + 1) // 2) or int(now >= self.retry_at)
        return UNLIMITED if allowed and self.by_array else allowed

    def refused(self, count: int, words: str, by_array: bool, now: float) -> None:
        self.words, self.by_array = words, by_array
        if self.counted_on_starts:
            self.starts_make_room = False
        self.at_most = 0 if by_array else count - 1
        self.likely, self.counted_on_starts, self.probing = 0, False, False
        if not self.at_most:
            self.retry_at = now + self.backoff
            self.backoff = min(2 * self.backoff, timing.LONGEST_BACKOFF)

    def accepted(self, count: int, now: float) -> None:
        if self.probing or not self.at_most:  # room came from elsewhere, so there may be more
            self.probing = self.starts_make_room = True
            self.at_most = self.likely = min(2 * max(count, self.likely), UNLIMITED)
            self.backoff = timing.FIRST_LIMIT_BACKOFF
            return
        used = 1 if self.by_array else count
        self.at_most, self.likely = max(self.at_most - used, 0), max(self.likely - used, 0)
        self.counted_on_starts &= self.likely > 0
        self.retry_at = now + self.backoff

    def job_started(self) -> None:
        if self.starts_make_room and not self.by_array:
            self.counted_on_starts = True
            self._make_room()

    def job_ended(self, had_started: bool, last_of_array: bool) -> None:
        if last_of_array if self.by_array else not (had_started and self.starts_make_room):
            self._make_room()
        elif not self.by_array and not self.likely:  # should the cap be on all jobs after all
            self.at_most += 1

    def _make_room(self) -> None:
        self.at_most += 1
        self.likely += 1
