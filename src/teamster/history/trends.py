"""How an amount follows the size of the inputs."""

from collections.abc import Sequence
from typing import NamedTuple

_FEWEST_FOR_A_LINE = 3
_LINE_MUST_EXPLAIN = 0.3
"""The part of the variance, after allowing for chance."""


class Line(NamedTuple):
    intercept: float
    slope: float
    least: float
    """It predicts no less, since a line may fall below zero."""

    def at(self, size: float) -> float:
        return max(self.intercept + self.slope * size, self.least)


def fit_line(sizes: Sequence[float], amounts: Sequence[float]) -> Line:
    """By least squares. It is level, at the mean, unless the amounts clearly rise with the sizes."""
    count = len(sizes)
    mean_size, mean = sum(sizes) / count, sum(amounts) / count
    spread = sum((size - mean_size) ** 2 for size in sizes)
    variance = sum((amount - mean) ** 2 for amount in amounts)
    together = sum((size - mean_size) * (amount - mean) for size, amount in zip(sizes, amounts, strict=True))
    if count >= _FEWEST_FOR_A_LINE and together > 0 and spread > count * (0.01 * mean_size) ** 2:
        unexplained = (1 - together**2 / (spread * variance)) * (count - 1) / (count - 2)
        if unexplained < 1 - _LINE_MUST_EXPLAIN:
            slope = together / spread
            return Line(mean - slope * mean_size, slope, min(amounts))
    return Line(mean, 0.0, 0.0)
