"""How much memory to reserve for a call, so that the expected waste is least. These functions change nothing.

A few curves through the known peaks are tried, each with every margin that makes a difference. A margin costs what it
leaves unused, and too small a one costs the attempt that dies and the larger one that follows.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from teamster.history.samples import Sample
from teamster.history.trends import Line, fit_line

RETRY_COST = 3.0
"""In reservations: the attempt that dies, the larger one that follows, and something for the delay."""
MAX_RETRY_RATE = 0.03
"""However cheap it would be, no margin is chosen that a larger part of the known calls exceeds."""
_MAX_RISK = 0.075
"""Nor is one that the next call exceeds with a greater chance. This matters while few are known."""
_UNKNOWN_SPREAD = 0.3
"""By about this factor, as a logarithm, a peak is expected to beat the record while only one is known."""
_LEAST_SPREAD = 0.002
_TAIL = 5
_MIN_SAMPLES_FOR_SLOPE = 4
_CALLS_PER_STEP = 40
_MAX_PER_BYTE = 10
"""Beyond the known sizes, a byte of input is expected to take no more memory than this."""

Curve = Callable[[float], float]
_Fit = tuple[Curve, list[float]]
"""With the logarithm of every peak over what the curve would have said without knowing that peak."""


class MemoryModel(NamedTuple):
    curve: Curve
    factor: float
    reach: int
    """The largest input for which the curve is believed."""

    def at(self, input_size: int) -> float:
        memory = self.factor * self.curve(input_size)
        if input_size <= self.reach:
            return memory
        # Nothing is known out here, so memory is taken to grow in proportion.
        at_edge = self.factor * self.curve(self.reach)
        per_byte = min(at_edge / max(self.reach, 1), _MAX_PER_BYTE)
        return max(memory, at_edge + per_byte * (input_size - self.reach))


def fit_memory(samples: Sequence[Sample]) -> MemoryModel:
    """There must be at least one, and each must have a peak."""
    samples = sorted(samples, key=lambda sample: sample.input_size)
    sizes, peaks = [each.input_size for each in samples], [each.peak_memory for each in samples]
    choices = []
    for curve, errors in (_level(peaks), *_lines(sizes, peaks), *_power_law(sizes, peaks), *_steps(sizes, peaks)):
        factor, cost = _best_factor(errors)
        reserved = sum(curve(sample.input_size) * max(sample.seconds, 1e-3) for sample in samples)
        choices.append((cost * reserved, MemoryModel(curve, factor, sizes[-1] + (sizes[-1] - sizes[0]) // 2)))
    return min(choices, key=lambda choice: choice[0])[1]


def _level(peaks: list[int]) -> _Fit:
    top = max(peaks)
    return lambda _: top, [math.log(peak / top) for peak in peaks]


def _lines(sizes: list[int], peaks: list[int]) -> Iterator[_Fit]:
    """A line that is lifted suits errors of one size, and one that is only multiplied suits those that grow with it."""
    line = fit_line(sizes, peaks)
    if misses := _misses(line, sizes, peaks):
        for lift in (0.0, max(misses) / 2, max(misses)):
            lifted = Line(line.intercept + lift, line.slope, line.least + lift)
            ratios = [(line.at(size) + miss) / lifted.at(size) for size, miss in zip(sizes, misses, strict=True)]
            yield lifted.at, [math.log(max(ratio, 1e-3)) for ratio in ratios]


def _power_law(sizes: list[int], peaks: list[int]) -> Iterator[_Fit]:
    log_sizes, log_peaks = [math.log1p(size) for size in sizes], [math.log(peak) for peak in peaks]
    line = fit_line(log_sizes, log_peaks)
    if misses := _misses(line, log_sizes, log_peaks):
        yield lambda size: math.exp(line.at(math.log1p(min(size, 2 * sizes[-1])))), misses


def _misses(line: Line, sizes: Sequence[float], amounts: Sequence[float]) -> list[float]:
    """By how much each amount lies above a line through the others. Empty if the line is no guide."""
    count = len(sizes)
    if count < _MIN_SAMPLES_FOR_SLOPE or not line.slope:
        return []
    mean = sum(sizes) / count
    spread = sum((size - mean) ** 2 for size in sizes)
    leverages = [min(1 / count + (size - mean) ** 2 / spread, 0.9) for size in sizes]
    return [(amount - line.at(size)) / (1 - each) for size, amount, each in zip(sizes, amounts, leverages, strict=True)]


def _steps(sizes: list[int], peaks: list[int]) -> Iterator[_Fit]:
    """For many calls that follow no formula: each range of sizes has a level near the top of its own peaks."""
    count = len(sizes) // _CALLS_PER_STEP
    edges = sorted({sizes[step * len(sizes) // count] for step in range(1, count)})
    groups: list[list[int]] = [[] for _ in range(len(edges) + 1)]
    for size, peak in zip(sizes, peaks, strict=True):
        groups[bisect.bisect_right(edges, size)].append(peak)
    if len(groups) < 2 or min(map(len, groups)) < _CALLS_PER_STEP // 2:
        return
    levels, errors = [], []
    for group in groups:
        group.sort(reverse=True)
        top = len(group) // 8 + 1
        total = sum(group[:top])
        levels.append(total / top)
        errors += [math.log(peak * top / (total - max(peak - group[top], 0))) for peak in group]
    yield lambda size: levels[bisect.bisect_right(edges, size)], errors


def _best_factor(errors: list[float]) -> tuple[float, float]:
    """The factor on a curve with the least expected cost, and that cost as a multiple of the curve."""
    count, ordered = len(errors), sorted(errors, reverse=True)
    # The next call beats the record with a chance of 1 in count + 1, by about as much as the last records did.
    tail = ordered[: _TAIL + 1]
    gaps = [rank * (tail[rank - 1] - tail[rank]) for rank in range(1, len(tail))]
    spread = max((sum(gaps) + _UNKNOWN_SPREAD / count**1.5) / (len(gaps) + 1), _LEAST_SPREAD)
    options = [(ordered[0] + step * spread / 8, math.exp(-step / 8) / (count + 1)) for step in range(65)]
    options += [(ordered[above], (above + 1) / (count + 1)) for above in range(1, int(MAX_RETRY_RATE * (count + 1)))]
    allowed = [(margin, risk) for margin, risk in options if risk <= _MAX_RISK]
    cost, margin = min((math.exp(margin) * (1 + risk * (RETRY_COST - 1)), margin) for margin, risk in allowed)
    return math.exp(margin), cost
