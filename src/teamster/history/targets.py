"""The durations, peak memory and busy cores of each target's branches, against the size of their inputs."""

import heapq
import random
import threading
from collections import Counter
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from teamster.history.files import read_table, write_table
from teamster.history.samples import Sample, StoredHistory
from teamster.history.trends import Line, fit_line

MAX_SAMPLES = 400
MAX_STANDOUTS = 100
"""So many of a target's longest branches are remembered, and so many of its largest."""
MAX_SAMPLES_IN_FILE = 50_000
"""Beyond this, the targets that ran longest ago are forgotten."""
_SAMPLES_PER_BRANCH = 5
_ENOUGH_SINCE_EDIT = 5
_FLOOR_RUNS = 10
"""The failure may have had another cause, so a floor does not last for ever."""
_SAME_SIZE = 0.05
_REFIT_GROWTH = 1.25
_random = random.Random(0)  # the module's own generator is the user's
_Table = dict[str, StoredHistory]

Basis = Literal["this run", "this code", "before an edit"]


class Estimate(NamedTuple):
    """How long a call is expected to take. It is a mean, with no margin."""

    seconds: float
    is_of_branch: bool = False
    """Whether it is what this very branch took."""


class Evidence(NamedTuple):
    """The samples that speak for a target's code as it is. It is the same object until there is much more to know."""

    samples: list[Sample]
    basis: Basis
    seconds: Line
    mean_size: float


class TargetHistory:
    """One target or function: its earlier runs, and this one. Any thread may use it."""

    def __init__(self, stored: StoredHistory, code: bytes) -> None:
        self.code = code
        self.branches = stored.branches
        """How many it had when it was last built, 1 if it does not branch. None if that is unknown."""
        self.memory_floor = stored.memory_floor if stored.floor_runs else 0
        """A call passed with so much after it had failed with less, though its peak was lower than either."""
        self._floor_runs = max(stored.floor_runs - 1, 0)
        self.has_news = False
        self._stored = stored
        self._lock = threading.Lock()
        self._new: list[Sample] = []
        self._offered = self._calls = 0
        self._seconds = 0.0
        self._by_branch = {each.branch: each for each in (*stored.samples, *stored.standouts)}
        self._by_branch.pop(None, None)
        self._long, self._large = -1.0, -1
        """A branch that exceeds either stands out."""
        self._evidence: Evidence | None = None
        self._refit_at = 0.0

    # Reading

    def estimate(self, input_size: int | None = None, branch: bytes | None = None) -> Estimate | None:
        """For one call, by default a typical one. None without any history."""
        if (evidence := self.evidence()) is None:
            return None
        if own := self.last_of(branch, input_size):
            return Estimate(own.seconds, is_of_branch=True)
        return Estimate(evidence.seconds.at(evidence.mean_size if input_size is None else input_size))

    def last_of(self, branch: bytes | None, input_size: int | None) -> Sample | None:
        """What this very branch took, if that is remembered and its inputs have kept their size."""
        own = self._by_branch.get(branch)
        if own is None or input_size is None:
            return own
        return own if abs(input_size - own.input_size) <= _SAME_SIZE * own.input_size + 1024 else None

    @property
    def mean_seconds(self) -> float | None:
        """Of all branches, also those that were not kept as samples."""
        known = self.branches or len(self._stored.samples)
        earlier = max(known - self._calls, 0) if self._stored.samples else 0
        count = earlier + self._calls
        return (earlier * self._stored.mean_seconds + self._seconds) / count if count else None

    @property
    def total_seconds(self) -> float | None:
        """Of as many branches as it had last time."""
        mean = self.mean_seconds
        return None if mean is None else mean * (self.branches or 1)

    @property
    def longest_seconds(self) -> float | None:
        with self._lock:
            return max((each.seconds for each in self._by_branch.values() or self._samples()), default=None)

    def evidence(self) -> Evidence | None:
        if self._offered >= self._refit_at:
            with self._lock:
                self._evidence = self._weigh(self._samples())
                self._refit_at = max(self._offered * _REFIT_GROWTH, self._offered + 1)
        return self._evidence

    def _weigh(self, samples: list[Sample]) -> Evidence | None:
        if not samples:
            return None
        current = [each for each in samples if each.code == self.code]
        basis: Basis = "before an edit"
        if len(current) >= min(_ENOUGH_SINCE_EDIT, self.branches or len(samples), len(samples)):
            samples, basis = current, "this run" if 2 * len(self._new) > len(current) else "this code"
        sizes = [each.input_size for each in samples]
        seconds = fit_line(sizes, [each.seconds for each in samples])
        return Evidence(samples, basis, seconds, mean_size=sum(sizes) / len(sizes))

    def _samples(self) -> list[Sample]:
        """This run's, and as many earlier ones as there is room for."""
        kept, repeats = [], Counter[bytes | None]()
        for sample in reversed(self._stored.samples + self._new):
            repeats[sample.branch] += 1
            if sample.branch is None or repeats[sample.branch] <= _SAMPLES_PER_BRANCH:
                kept.append(sample)
        return kept[:MAX_SAMPLES][::-1]

    # Recording

    def record(
        self,
        input_size: int,
        branch: bytes | None,
        seconds: float,
        peak_memory: int = 0,
        cores_busy: float = 0.0,
        calls: int = 1,
        was_missed: bool = False,
    ) -> None:
        """A call has succeeded, or so many like ones that took `seconds` each.

        `was_missed` tells that a guess was too small for it. It is then sure to be kept, and counts at once.
        """
        sample = Sample(input_size, seconds, peak_memory, cores_busy, branch, self.code)
        with self._lock:
            self.has_news = True
            self._calls += calls
            self._seconds += calls * seconds
            self._offered += 1
            if self._offered <= MAX_SAMPLES:
                self._new.append(sample)
            elif was_missed:
                self._new[_random.randrange(MAX_SAMPLES)] = sample
            elif (position := int(_random.random() * self._offered)) < MAX_SAMPLES:
                self._new[position] = sample  # so every call is equally likely to be kept
            if was_missed:
                self._refit_at = 0.0
            if branch is not None and (seconds > self._long or peak_memory > self._large or branch in self._by_branch):
                self._by_branch[branch] = sample
                if len(self._by_branch) > 2 * MAX_SAMPLES + 4 * MAX_STANDOUTS:
                    self._keep_only_standouts()

    def raise_memory_floor(self, memory: int) -> None:
        self.memory_floor, self._floor_runs = max(self.memory_floor, memory), _FLOOR_RUNS

    def note_branches(self, count: int) -> None:
        self.has_news |= count != self.branches
        self.branches = count

    def _keep_only_standouts(self) -> None:
        longest, largest = self._standouts()
        self._long, self._large = longest[-1].seconds, largest[-1].peak_memory
        # Those from earlier runs stay, since their branches may be yet to start.
        earlier = (self._by_branch[each.branch] for each in self._stored.standouts)
        self._by_branch = {each.branch: each for each in (*earlier, *longest, *largest)}

    def _standouts(self) -> tuple[list[Sample], list[Sample]]:
        known = self._by_branch.values()
        return (
            heapq.nlargest(MAX_STANDOUTS, known, key=attrgetter("seconds")),
            heapq.nlargest(MAX_STANDOUTS, known, key=attrgetter("peak_memory")),
        )

    def to_record(self) -> StoredHistory:
        with self._lock:
            self.has_news = False
            samples = self._samples()
            latest = {each.branch: each for each in samples}
            longest, largest = self._standouts()
            # Whatever is among the samples need not be written twice.
            standouts = [each for each in dict.fromkeys(longest + largest) if latest.get(each.branch) != each]
            return StoredHistory(
                samples, standouts, self.branches, self.mean_seconds or 0.0, self.memory_floor, self._floor_runs
            )


class Subject(NamedTuple):
    """What history knows a call by."""

    history: TargetHistory
    input_size: int = 0
    branch: bytes | None = None

    def estimate(self) -> Estimate | None:
        return self.history.estimate(self.input_size, self.branch)


class History:
    """One file of targets, or of functions. It is read when it is first needed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored: _Table | None = None
        self._targets: dict[str, TargetHistory] = {}

    def of(self, name: str, code: bytes) -> TargetHistory:
        """`code` differs after an edit."""
        known = self._targets.get(name)
        if known is None:
            known = self._targets[name] = TargetHistory(self._record_of(name), code)
        elif known.code != code:
            had_news = known.has_news
            known = self._targets[name] = TargetHistory(known.to_record(), code)
            known.has_news = had_news
        return known

    def as_last_run(self, name: str) -> TargetHistory:
        """For reading about a target whose code has not been fingerprinted yet. It is taken to be unchanged."""
        record = self._record_of(name)
        return self._targets.get(name) or TargetHistory(record, record.samples[-1].code if record.samples else b"")

    def _record_of(self, name: str) -> StoredHistory:
        if self._stored is None:
            self._stored = read_table(self._path, _Table)
        return self._stored.get(name) or StoredHistory()

    def save(self) -> None:
        """What other runs have written meanwhile of other targets stays."""
        if news := {name: each.to_record() for name, each in list(self._targets.items()) if each.has_news}:
            others = {name: each for name, each in read_table(self._path, _Table).items() if name not in news}
            write_table(self._path, _newest(others | news))

    def rename(self, old: str, new: str) -> None:
        table = read_table(self._path, _Table)
        if old in table:
            table[new] = table.pop(old)
            write_table(self._path, table)


def _newest(table: _Table) -> _Table:
    kept, room = [], MAX_SAMPLES_IN_FILE
    for name, record in reversed(table.items()):
        room -= 1 + len(record.samples) + len(record.standouts)
        if room < 0:
            break
        kept.append((name, record))
    return dict(reversed(kept))
