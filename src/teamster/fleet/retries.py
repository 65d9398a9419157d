"""The one policy for trying again: count the failures in a row, pause ever longer, and give up after some."""

from dataclasses import dataclass

from teamster.fleet import timing


def backoff(failures: float, first: float = timing.FIRST_BACKOFF) -> float:
    """The pause after so many failures in a row."""
    return float(min(first * 2 ** min(failures - 1, 20), timing.LONGEST_BACKOFF))


@dataclass
class Retries:
    failures: float = 0.0
    """In a row. One that may be nobody's fault counts for less than 1."""
    not_before: float = 0.0
    """When the next try is due."""

    def failed(self, now: float, weight: float = 1.0) -> None:
        self.failures += weight
        self.not_before = now + backoff(self.failures)

    def reset(self) -> None:
        self.failures, self.not_before = 0.0, 0.0

    @property
    def are_used_up(self) -> bool:
        return self.failures >= timing.START_FAILURES
