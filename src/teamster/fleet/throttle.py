"""A limit that the batch system does not tell, learnt from its refusals."""

from dataclasses import dataclass

from teamster.fleet import timing

UNLIMITED = 10**9


@dataclass
class Throttle:
    """Halves its way to the room that there is, then follows the jobs that start and end, and probes with backoff.

    Room is counted in jobs, or in submissions where the site counts those.
    """

    words: str = ""
    by_array: bool = False
    at_most: int = 0
    """The room cannot be larger, unless others have made some."""
    likely: int = 0
    """Our own jobs have made this much since the last refusal."""
    starts_make_room: bool = True
    """Assumed until refuted: the site may cap pending jobs only."""
    counted_on_starts: bool = False
    probing: bool = False
    """More was accepted than there seemed to be room for, so each submission may be twice the last."""
    pauses: int = 0
    """Since room last came from elsewhere."""
    in_vain: int = 0
    """Pauses since a submission was last accepted."""
    guess_at: float = 0.0
    """Until then, only the likely room is used."""
    probe_at: float = 0.0
    """From then, one job is tried though there seems to be no room."""

    @property
    def may_be_shared(self) -> bool:
        """A site does not say which queues share a limit. That all do is tried a few times, and again now and then."""
        return self.in_vain % 8 < 3

    def allowance(self, now: float) -> int:
        guess = (self.at_most + 1) // 2 if now >= self.guess_at else 0
        return max(self.likely, guess) or int(now >= self.probe_at)

    def refused(self, count: int, words: str, by_array: bool, has_jobs: bool, now: float) -> None:
        self.words, self.by_array = words, by_array
        self.starts_make_room &= not self.counted_on_starts
        self.at_most = 0 if by_array else count - 1
        self.likely, self.counted_on_starts, self.probing = 0, False, False
        if has_jobs or not self.at_most:  # with work under way, the last few places are not worth a run of refusals
            self.pauses, self.in_vain = self.pauses + 1, self.in_vain + 1
            self.guess_at = self.probe_at = now + self._pause

    def accepted(self, count: int, now: float) -> None:
        used, self.in_vain = 1 if self.by_array else count, 0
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
        if last_of_array if self.by_array else not (had_started and self.starts_make_room):
            self._make_room()
        elif not self.by_array and not self.likely:  # should the cap be on all jobs after all
            self.may_have_room(1)

    def may_have_room(self, count: int) -> None:
        self.at_most += count
        self.guess_at = 0.0

    def _make_room(self) -> None:
        self.at_most += 1
        self.likely += 1

    @property
    def _pause(self) -> float:
        return timing.backoff(max(self.pauses, 1), timing.FIRST_LIMIT_BACKOFF)
