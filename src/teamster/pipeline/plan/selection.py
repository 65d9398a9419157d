"""Running only some branches: those that patterns and `first` choose, and what they need."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from teamster.model.errors import ConfigError
from teamster.pipeline.graph import Graph, TargetDefinition
from teamster.pipeline.plan.branching import UNMATCHED
from teamster.pipeline.plan.state import TargetState
from teamster.store.patterns import BranchPattern
from teamster.store.reading import no_branches_error, split_name
from teamster.store.records import State


@dataclass
class Selection:
    """What a run was asked to build."""

    definitions: list[TargetDefinition]
    """The targets that take part, each after its dependencies."""
    labels: dict[str, list[str | None]] = field(default_factory=dict)
    """The patterns for each target that was asked for. None means all of its branches."""
    first: int | None = None

    @cached_property
    def is_partial(self) -> bool:
        return self.first is not None or any(None not in labels for labels in self.labels.values())


def select(graph: Graph, names: Iterable[str] = (), first: int | None = None) -> Selection:
    labels: dict[str, list[str | None]] = {}
    for name in names:
        target, label = split_name(name)
        if target not in graph.targets:
            _refuse_other_tools_names(target)
        if not graph.target(target).axes() and label is not None:
            raise no_branches_error(target, label)
        labels.setdefault(target, []).append(label)
    if first is not None:
        labels = labels or {name: [None] for name in _tried_first(graph)}
        if not any(graph.targets[name].axes() for name in labels):
            raise ConfigError("there are no branches to take the first of; name a target that has some")
    return Selection(graph.select(labels), labels, first)


def _refuse_other_tools_names(name: str) -> None:
    """Make and Snakemake are asked for `all`, or for a file."""
    if name == "all":
        raise ConfigError("there is no target 'all'; to build everything, give no name")
    if "/" in name:
        raise ConfigError(
            f"there is no target {name!r}; instead of a file, name the target or branch that makes it. "
            "Once a file is built, `teamster why FILE` says which that is"
        )


def _tried_first(graph: Graph) -> list[str]:
    """All targets but the summaries: those without branches of their own that come after one with branches."""
    after_branches: set[str] = set()
    names = []
    for definition in graph.select(()):
        if definition.axes() or any(up.name in after_branches for up in definition.upstream()):
            after_branches.add(definition.name)
        if definition.picked_from is None and (definition.axes() or definition.name not in after_branches):
            names.append(definition.name)
    return names


class Demand:
    """Owns the set of branches that a partial run needs. It serves one `Planner`, in its thread.

    To need a stand-in is to need only what it takes to replace it. Of the new branches, each is needed if it is
    chosen, or when a needed branch further down takes it.
    """

    def __init__(self, selection: Selection, targets: dict[str, TargetState]) -> None:
        self._selection = selection
        self._targets = targets
        self._needed: dict[str, set[int]] = {name: set() for name in targets}
        self._parked: dict[str, set[int]] = {name: set() for name in targets}
        self.released: deque[tuple[TargetState, int]] = deque()
        """Outdated branches that were parked, and have turned out to be needed."""
        self._first_waits_for: dict[str, int] = {}
        """The stand-in that must be replaced before more of a target's first branches can be told."""
        self._whole = {name for name, target in targets.items() if not target.branched}
        for target in targets.values():
            self._whole |= target.definition.needed_whole()
        if selection.first is None:
            self._whole |= {name for name, labels in selection.labels.items() if None in labels}

    def needed(self, target: TargetState) -> set[int]:
        return self._needed[target.name]

    def park_unless_needed(self, target: TargetState, position: int) -> bool:
        if position in self._needed[target.name]:
            return False
        self._parked[target.name].add(position)
        return True

    def expanded(self, target: TargetState) -> None:
        """Raises `ConfigError` if a pattern matches nothing."""
        chosen = self._chosen(target) if target.name in self._selection.labels else []
        if target.name in self._whole:
            self._need(target, range(len(target.states)))
        elif self._selection.first is None:
            self._need(target, chosen)
        else:
            self._need_first(target, chosen)

    def resolved(self, target: TargetState, stand_in: int, added: Iterable[int]) -> None:
        """A stand-in was replaced, or settled without a replacement."""
        if target.name in self._whole:
            self._need(target, added)
        elif self._first_waits_for.get(target.name) == stand_in:
            self._need_first(target, self._matching(target, target.positions()))
        elif self._selection.first is None and target.name in self._selection.labels:
            self._need(target, self._matching(target, added))

    def rematched(self, target: TargetState, position: int) -> None:
        """A branch takes other elements than it did."""
        if position in self._needed[target.name]:
            self._needed[target.name].remove(position)
            self._need(target, [position])

    def check_matches(self) -> None:
        """Raise `ConfigError` for a pattern that matches none of the branches that have become known since."""
        for name in self._selection.labels:
            if self._targets[name].join is not None:
                self._chosen(self._targets[name])

    def _chosen(self, target: TargetState) -> list[int]:
        found: set[int] = set()
        for label in self._selection.labels[target.name]:
            found.update(target.positions() if label is None else target.find(label).positions)
        return [position for position in target.positions() if position in found]

    def _matching(self, target: TargetState, positions: Iterable[int]) -> list[int]:
        labels, branches = self._selection.labels[target.name], target.branches
        assert branches is not None
        if None in labels:
            return list(positions)
        patterns = [BranchPattern(label) for label in labels if label is not None]
        matching = []
        for position in positions:
            test = BranchPattern.may_match if branches.is_stand_in(position) else BranchPattern.matches
            if any(test(pattern, branches.label_at(position)) for pattern in patterns):
                matching.append(position)
        return matching

    def _need_first(self, target: TargetState, chosen: list[int]) -> None:
        self._first_waits_for.pop(target.name, None)
        first: list[int] = []
        for position in chosen:
            if len(first) == self._selection.first:
                break
            if not target.is_stand_in(position):
                first.append(position)
            elif target.states[position] == State.WAITING:
                self._first_waits_for[target.name] = position
                first.append(position)
                break
        self._need(target, first)

    def _need(self, target: TargetState, positions: Iterable[int]) -> None:
        waiting = deque((target, position) for position in positions)
        while waiting:
            target, position = waiting.popleft()
            if position in self._needed[target.name]:
                continue
            self._needed[target.name].add(position)
            if position in self._parked[target.name]:
                self._parked[target.name].remove(position)
                self.released.append((target, position))
            if target.skipped_input is not None:
                continue
            for source in target.sources_awaited_by(position):
                element = source.element_for(position)
                if source.streams_from is not None and element != UNMATCHED:
                    upstream = self._targets[source.streams_from]
                    waiting.extend((upstream, needed) for needed in source.upstream_positions(element))
