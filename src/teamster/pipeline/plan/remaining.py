"""Describes what a plan has left to build. Of a target with many branches, only a sample is looked at."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from teamster.history.targets import MAX_SAMPLES, Evidence
from teamster.model.resources import Resources
from teamster.model.work import Basis, Stage, Tasks
from teamster.pipeline.graph import BranchAxis, TargetDefinition
from teamster.pipeline.plan.history import BranchSubjects, history_of
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.state import TargetState, shown_names
from teamster.store.records import State

RequestOf = Callable[[TargetState, int], Resources | None]
"""What a branch asks for whose request is a function of its arguments, if that is known."""
_Guess = tuple[Resources, float | None]

MAX_LOOKED_AT = 1000
_ALIKE = 1.2
"""Tasks count as alike if their durations are within this factor."""
_NEGLIGIBLE = 0.001
_LEFT = bytes([State.WAITING, State.OUTDATED])
_UNFINISHED = re.compile(b"[%b]" % re.escape(_LEFT))


class RemainingWork:
    """For one planner. It keeps what it has worked out, so that asking again is cheap."""

    def __init__(self, planner: Planner, request_of: RequestOf) -> None:
        self.planner = planner
        self._request_of = request_of
        self._targets: dict[str, _TargetWork] = {}
        self._requests: dict[Resources, Resources] = {}

    def stages(self) -> list[Stage]:
        """A branch that waits for another is counted, though it may turn out to be up to date."""
        stages: dict[str, Stage] = {}
        totals: dict[str, int] = {}
        for name, target in self.planner.targets.items():
            if target.finished or target.definition.picked_from is not None:
                totals[name] = len(target.states) or max((totals[each.name] for each in target.upstream), default=0)
                continue
            if name not in self._targets:
                self._targets[name] = _TargetWork(target, self._requests, self._request_of)
            work, demand = self._targets[name], self.planner.demand
            needed = demand.needed(target) if demand and target.branches is not None else None
            work.note_count(stages)
            totals[name] = work.total(totals)
            after = tuple(each for each in work.after if each in stages)
            follows = tuple(each for each in work.follows if each in stages)
            stages[name] = work.stage(totals[name], needed, after, follows)
        return list(stages.values())


class _TargetWork:
    def __init__(self, target: TargetState, requests: dict[Resources, Resources], request_of: RequestOf) -> None:
        self._target, self._request_of = target, request_of
        definition, context = target.definition, target.context
        whole = definition.needed_whole()
        streams = [each for each in target.upstream if each.branched and each.name not in whole]
        self.after = shown_names(each for each in (*target.upstream, *target.read_before) if each not in streams)
        self.follows = shown_names(streams)

        request = context.full_request(definition)
        fixed = {key: value for key, value in request.items() if not callable(value) and key != "checkpoint"}
        self._is_computed = bool(request.keys() - fixed.keys() - {"checkpoint", "initializer"})
        self._request = context.resources(fixed)
        self._request = requests.setdefault(self._request, self._request)
        self._computed: dict[int, Resources] = {}
        self._is_fingerprinted = bool(target.recipe.parts)
        self._history = history_of(target) if self._is_fingerprinted else context.history.as_last_run(target.name)
        self._is_counted = False
        self._evidence: Evidence | None = None
        self._seconds: dict[int, float] = {}
        """By position, according to that evidence."""

    def total(self, totals: dict[str, int]) -> int:
        """How many branches it has, or is guessed to have. `totals` has that of the targets before it."""
        target = self._target
        last_time = self._history.branches or 0
        if target.branches is not None:
            total = len(target.states) - target.states.count(State.REPLACED)
            return total if self._is_counted else max(total, last_time)
        sizes: dict[bool, list[int]] = {True: [], False: []}
        for axis in target.definition.axes():
            if not isinstance(axis.over, TargetDefinition):
                size = len(axis.over)
            elif last_time and (axis.flattened or axis.by is not None or not axis.over.axes()):
                return last_time
            else:
                size = totals[axis.over.name]
            sizes[axis.crossed].append(size)
        return math.prod(sizes[True]) * max(sizes[False], default=1)

    def note_count(self, stages: Mapping[str, Stage]) -> None:
        """Whether the number of its branches is known. `stages` has the unfinished targets before it."""
        target = self._target
        if target.branches is None:
            self._is_counted = all(_has_known_length(axis, stages) for axis in target.definition.axes())
        else:
            self._is_counted = not any(target.states[each] == State.WAITING for each in target.branches.stand_ins())

    def stage(self, total: int, needed: set[int] | None, after: tuple[str, ...], follows: tuple[str, ...]) -> Stage:
        target, states = self._target, self._target.states
        if target.definition.function is None:
            return Stage(target.name, (), 0, after, follows)
        if needed is not None:
            positions = [position for position in needed if states[position] in _LEFT]
            number, ready = len(positions), sum(states[position] == State.OUTDATED for position in positions)
            positions = positions[:: math.ceil(number / MAX_LOOKED_AT) or 1]
        else:
            ready, waiting = states.count(State.OUTDATED), states.count(State.WAITING)
            positions = _sample(states, ready + waiting)
            number = ready + waiting + total - (len(states) - states.count(State.REPLACED))
        if target.recipe.parts and not self._is_fingerprinted:
            self._history, self._is_fingerprinted = history_of(target), True
        evidence = self._history.evidence()
        if evidence is not self._evidence:
            self._evidence, self._seconds = evidence, {}
        tasks = self._tasks(positions, number, needed)
        basis: Basis
        if evidence:
            basis = "older history" if evidence.basis == "before an edit" else "history"
        else:
            basis = "duration" if all(each.seconds for each in tasks) else "nothing"
        has_request = not self._is_computed or bool(self._computed)
        return Stage(target.name, tasks, ready, after, follows, basis, self._is_counted, has_request)

    def _tasks(self, sample: Sequence[int], number: int, needed: set[int] | None) -> tuple[Tasks, ...]:
        """So many, of which the sample may be all, some or none."""
        requests, evidence = [self._request_at(position) for position in sample] or [self._request], self._evidence
        if evidence is None:
            return _grouped([(request, request.duration) for request in requests], number)
        if not self._is_counted or not sample:
            return _grouped(_paired(requests, self._like_last_time(evidence)), number)
        if len(sample) == number:
            return _grouped(self._guesses(sample, evidence), number)
        # A sample would miss the few branches that take very long, or make too much of them.
        states, remembered = self._target.states, self._remembered
        known = [each for each in remembered if states[each] in _LEFT and (needed is None or each in needed)]
        others = [position for position in sample if position not in remembered] or sample
        tasks = _grouped(self._guesses(known, evidence), len(known))
        tasks += _grouped(self._guesses(others, evidence), number - len(known))
        return tuple(sorted(tasks, key=lambda each: -(each.seconds or 0.0)))

    def _like_last_time(self, evidence: Evidence) -> list[float]:
        """The spread of its durations. The mean of a sample may be far off, so that of all branches is kept."""
        seconds = [sample.seconds for sample in evidence.samples]
        if (self._history.branches or 0) <= len(seconds) or evidence.basis != "this code" or not any(seconds):
            return seconds
        factor = (self._history.mean_seconds or 0.0) * len(seconds) / sum(seconds)
        return [factor * each for each in seconds]

    @cached_property
    def _remembered(self) -> dict[int, float]:
        """The positions of the branches of which the history has a time of their own, with that time."""
        ids = self._target.branches.ids if self._target.branches else [b""]
        last_of = self._history.last_of
        return {position: own.seconds for position, id in enumerate(ids) if (own := last_of(id, None))}

    @cached_property
    def _mean_of_others(self) -> float | None:
        """The longest branches are among those that are remembered, so the others took less than the mean."""
        history, remembered = self._history, self._remembered
        if not remembered or (history.branches or 0) <= max(len(remembered), MAX_SAMPLES):
            return None
        rest = (history.total_seconds or 0.0) - sum(remembered.values())
        return max(rest, 0.0) / ((history.branches or 0) - len(remembered))

    def _guesses(self, positions: Sequence[int], evidence: Evidence) -> list[_Guess]:
        target, subjects = self._target, None
        for position in positions:
            if position in self._seconds:
                continue
            size = None
            if evidence.seconds.slope and target.states[position] == State.OUTDATED:
                subjects = subjects or BranchSubjects(target)
                size = subjects.at(position).input_size
            estimate = self._history.estimate(size, target.branch_at(position))
            assert estimate is not None
            self._seconds[position] = estimate.seconds
            if not (estimate.is_of_branch or size) and evidence.basis != "this run" and self._mean_of_others:
                self._seconds[position] = self._mean_of_others
        return [(self._request_at(position), self._seconds[position]) for position in positions]

    def _request_at(self, position: int) -> Resources:
        """A branch whose own request is not known is taken to be like the last whose was."""
        if not self._is_computed:
            return self._request
        if position not in self._computed and (request := self._request_of(self._target, position)):
            self._computed[position] = request
        self._request = self._computed.get(position, self._request)
        return self._request


def _has_known_length(axis: BranchAxis, stages: Mapping[str, Stage]) -> bool:
    if axis.flattened or axis.by is not None:
        return False
    if not isinstance(axis.over, TargetDefinition):
        return True
    upstream = stages.get(axis.over.shown.name)
    return bool(axis.over.axes()) and (upstream is None or upstream.is_counted)


def _sample(states: bytearray, unfinished: int) -> list[int]:
    """The positions of the unfinished branches, or of some that are spread over them."""
    if unfinished == len(states) <= MAX_LOOKED_AT:
        return list(range(unfinished))
    step = math.ceil(unfinished / MAX_LOOKED_AT)
    positions: list[int] = []
    start = 0
    while len(positions) < 2 * MAX_LOOKED_AT and (found := _UNFINISHED.search(states, start)):
        positions.append(found.start())
        start = found.start() + step
    return positions


def _paired(requests: list[Resources], seconds: list[float]) -> list[_Guess]:
    """The shorter list is stretched to the length of the other."""
    count = max(len(requests), len(seconds))
    return [(requests[i * len(requests) // count], seconds[i * len(seconds) // count]) for i in range(count)]


def _grouped(guesses: list[_Guess], number: int) -> tuple[Tasks, ...]:
    """So many tasks, in the proportions of the guesses."""
    if len(guesses) == 1:
        return (Tasks(guesses[0][0], number, guesses[0][1]),) if number else ()
    groups: defaultdict[tuple[int, int | None], list[_Guess]] = defaultdict(list)
    for request, seconds in guesses:
        size = None if seconds is None else round(math.log(max(seconds, _NEGLIGIBLE), _ALIKE))
        groups[id(request), size].append((request, seconds))  # equal requests are the same object
    ordered = sorted(groups.values(), key=lambda group: -(group[0][1] or 0.0))
    ends = [round(number * seen / len(guesses)) for seen in itertools.accumulate(map(len, ordered))]
    tasks = []
    for group, (start, end) in zip(ordered, itertools.pairwise([0, *ends]), strict=True):
        request, first = group[0]
        mean = None if first is None else sum(seconds or 0.0 for _, seconds in group) / len(group)
        if end > start:
            tasks.append(Tasks(request, end - start, mean))
    return tuple(tasks)
