"""The memory and the duration that `autosize` gives a call, and what it tries next. These change nothing."""

import bisect
import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple, TypeVar

from teamster.history.memory_model import MemoryModel, fit_memory
from teamster.history.samples import Sample
from teamster.history.targets import Evidence, Subject
from teamster.model.resources import Resources
from teamster.model.units import MIB

LEAST_MEMORY = 256 * MIB
"""Less would start no job sooner, and targets that are all this small can share their jobs."""
LEAST_DURATION = 60.0
MAX_LEVELS = 12
"""Each amount of memory makes a queue of its own, so the usual calls of a target share at most so many."""
_FINE_STEPS = 512
_COARSE_STEPS = 16
"""The amounts in each doubling for calls that fall between the levels. There are fewer if the peaks vary widely."""
_WORTH_A_RISK = 0.9
"""A guess is used only if it is no more than this part of what was asked."""
_OWN_MARGINS = (1.05, 1.25)
"""The least and the most over a branch's own last peak."""
_OWN_MARGINS_AFTER_EDIT = (1.25, 2.0)
_FAR_BEYOND = 10
"""History tells too little of an input that is so many times its largest to ask for more than the user did."""
_MAX_REMEMBERED = 2000
_RETRY_FACTORS = (1.25, 2.0)
"""Most misses are near ones."""
_Amount = TypeVar("_Amount", int, float)


class Guess(NamedTuple):
    """None leaves that to the request."""

    memory: int | None
    duration: float | None


class SizePlan:
    """What follows from one state of a target's history."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        samples = evidence.samples
        measured = [sample for sample in samples if sample.peak_memory]
        self._model = fit_memory(measured) if samples[-1].peak_memory else None
        self._margins = _OWN_MARGINS_AFTER_EDIT if evidence.basis == "before an edit" else _OWN_MARGINS
        self._guesses: dict[tuple[object, ...], Guess] = {}
        self._levels: list[int] = []
        if model := self._model:
            amounts = [model.at(sample.input_size) for sample in measured]
            amounts += [self._near_own(model, each.input_size, each) for each in measured if each.branch is not None]
            self._levels = _levels_for(amounts)
        peaks = [max(sample.peak_memory, LEAST_MEMORY) for sample in samples]
        doublings = int(math.log2(max(peaks) / min(peaks)))
        self._coarse_steps = max(_COARSE_STEPS // 2 ** doublings.bit_length(), 2)
        self._most_memory = max(sample.peak_memory for sample in samples)
        self._largest_input = max(sample.input_size for sample in samples)
        # The first calls of a run to end are its shortest, so few of them say little about the longest.
        slowest = max(sample.seconds / (evidence.seconds.at(sample.input_size) or 1.0) for sample in samples)
        self._time_factor = slowest * (1 + (4 if evidence.basis == "this run" else 0.5) / len(samples))

    def guess(self, subject: Subject, asked: Resources) -> Guess:
        own = subject.history.last_of(subject.branch, subject.input_size)
        key = subject.input_size, own, asked.memory, asked.duration, subject.history.memory_floor
        if (guess := self._guesses.get(key)) is None:
            guess = Guess(
                self._memory_for(subject, own, asked.memory), self._duration_for(subject, own, asked.duration)
            )
            if own is None and subject.input_size > _FAR_BEYOND * (self._largest_input + MIB):
                guess = Guess(_if_below(guess.memory, asked.memory), _if_below(guess.duration, asked.duration))
            if len(self._guesses) < _MAX_REMEMBERED:
                self._guesses[key] = guess
        return guess

    def _duration_for(self, subject: Subject, own: Sample | None, asked: float | None) -> float | None:
        size = subject.input_size
        usual = self.evidence.seconds.at(size)
        seconds = self._time_factor * usual
        if not self.evidence.seconds.slope and size > self._largest_input + MIB:
            seconds *= size / (self._largest_input + MIB)
        seconds = max(seconds, 1.25 * own.seconds if own else 0.0, LEAST_DURATION)
        duration: float = LEAST_DURATION * 2 ** math.ceil(math.log2(seconds / LEAST_DURATION))
        return None if asked and duration > asked / 2 and (own.seconds if own else usual) <= asked else duration

    def _memory_for(self, subject: Subject, own: Sample | None, asked: int | None) -> int | None:
        if (model := self._model) is None:
            return None
        size = subject.input_size
        if own and own.peak_memory:
            memory, expected = self._near_own(model, size, own), float(own.peak_memory)
        else:
            memory, expected = model.at(size), min(model.curve(size), self._most_memory)
        rounded = max(self._rounded(memory), subject.history.memory_floor)
        # A margin alone is no reason to ask for more than the user did.
        return None if asked and rounded > _WORTH_A_RISK * asked and expected <= asked else rounded

    def _near_own(self, model: MemoryModel, input_size: int, own: Sample) -> float:
        is_as_old = own.code == self.evidence.samples[0].code
        least, most = self._margins if is_as_old else _OWN_MARGINS_AFTER_EDIT
        return min(max(model.at(input_size), least * own.peak_memory), most * own.peak_memory)

    def _rounded(self, memory: float) -> int:
        coarse = _round_up(memory, self._coarse_steps)
        above = bisect.bisect_left(self._levels, memory)
        return min(self._levels[above], coarse) if above < len(self._levels) else coarse


def after_running_out(had: int, reached: int, misses: int, asked: int | None) -> int | None:
    """The memory for the next attempt, after `misses` earlier ones that were too small. None means what was asked."""
    if misses >= len(_RETRY_FACTORS):
        return None
    memory = _round_up(_RETRY_FACTORS[misses] * max(had, reached), _COARSE_STEPS)
    return memory if memory < _WORTH_A_RISK * (asked or math.inf) else None


def _if_below(guess: _Amount | None, asked: _Amount | None) -> _Amount | None:
    return guess if guess and asked and guess < asked else None


def _round_up(memory: float, steps: int) -> int:
    """To whole MiB, and to one of so many even steps in each doubling."""
    memory = max(memory, LEAST_MEMORY)
    step: int = max(2 ** int(math.log2(memory)) // steps, MIB)
    return math.ceil(memory / step) * step


def _levels_for(amounts: list[float]) -> list[int]:
    """Levels are dropped one by one, each time the one whose calls lose least by taking the next."""
    calls = Counter(_round_up(amount, _FINE_STEPS) for amount in amounts)
    levels = sorted(calls)
    losses = [calls[level] * (above - level) for level, above in pairwise(levels)]
    while len(levels) > MAX_LEVELS:
        index = losses.index(min(losses))
        dropped = levels.pop(index)
        del losses[index]
        calls[levels[index]] += calls[dropped]
        for each in range(max(index - 1, 0), min(index + 1, len(losses))):
            losses[each] = calls[levels[each]] * (levels[each + 1] - levels[each])
    return levels
