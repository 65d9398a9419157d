"""How the marks among a target's arguments make its branches, when some elements are known only during the run."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from xxhash import xxh3_64_digest

from teamster.model.errors import ConfigError
from teamster.pipeline.plan.branch_sets import GrowingSet, KeyIndex, origin_of, parts_of_key
from teamster.pipeline.plan.branching import (
    UNMATCHED,
    Axis,
    AxisSource,
    ElementMap,
    check_size,
    joint_state,
    no_match,
    order_by_name,
    sources_by_axis,
    zip_sources,
)
from teamster.store.records import State


class _TableMap(ElementMap):
    def __init__(self, source: AxisSource) -> None:
        self._elements: list[int] = []
        self._positions: dict[int, list[int]] = {}
        self._is_followed = source.streams_from is not None

    def append(self, element: int) -> None:
        self._elements.append(UNMATCHED)
        self.assign(len(self._elements) - 1, element)

    def assign(self, position: int, element: int) -> None:
        self._elements[position] = element
        if self._is_followed and element != UNMATCHED:
            self._positions.setdefault(element, []).append(position)

    def element_for(self, position: int) -> int:
        return self._elements[position]

    def positions_for(self, element: int) -> Iterable[int]:
        return tuple(self._positions.get(element, ()))


class _JoinedAxis:
    """The sources that give an axis its steps, and those that are looked up by each step's key."""

    def __init__(self, sources: list[AxisSource]) -> None:
        # Which one leads must not depend on timing, so it goes by the expected length of the keys.
        self.lead = max(sources, key=lambda source: (source.branches.key_length, source.branches.grows))
        if self.lead.branches.grows:
            axis = Axis(self.lead.branches, {self.lead: None})
        else:
            axis = zip_sources([source for source in sources if not source.branches.grows])
        self.branches, self.elements = axis
        self.looked_up = {source: KeyIndex(source.branches) for source in sources if source not in self.elements}
        self.steps: list[int] = []
        """The step that each branch of the target takes."""
        self._own_index = KeyIndex(self.branches)
        self._surplus: dict[tuple[AxisSource, tuple[Any, ...]], Any] = {}
        """For a source and the leading parts of keys, a key that only that source has, or None."""
        self._peers = [source for source in self.looked_up if self._is_peer(source)]
        for source in self._peers:
            self._check_outer_keys(source)

    def _is_peer(self, source: AxisSource) -> bool:
        """Whether it must have an element for each of the lead's, and no others."""
        return source.branches.grows and source.branches.key_length == self.branches.key_length

    def _check_outer_keys(self, source: AxisSource) -> None:
        """No branch would ever look up the elements of an outer branch that the lead does not have."""
        own, other = origin_of(self.branches), origin_of(source.branches)
        if own is None or other is None or own is other or own.key_length != other.key_length:
            return
        index = KeyIndex(own)
        for key in map(other.key_at, range(len(other))):
            if index.find(key) is None:
                raise self._only_in(source, key)

    def check_none_is_dropped(self, source: AxisSource, element: int, key: Any) -> None:
        """Two flattened values that advance together must have the same elements, as two lists or dicts must."""
        parts = parts_of_key(key)
        if not source.branches.grows or source.branches.is_stand_in(element) or len(parts) < 2:
            return
        if parts_of_key(source.branches.key_at(element)) != parts:
            return
        family = (source, parts[:-1])
        if family not in self._surplus:
            keys = map(source.branches.key_at, self.looked_up[source].siblings_of(key))
            self._surplus[family] = next(filter(self._lacks, keys), None)
        if (surplus := self._surplus[family]) is not None:
            raise self._only_in(source, surplus)

    def first_steps(self) -> Sequence[int]:
        """With the stand-ins that turned out empty, as long as a peer may have elements in their place."""
        steps = self.branches.in_order()
        if not self._peers:
            return steps
        unchecked = []
        for step in filter(self._is_empty, range(len(self.branches))):
            if any(self._elements_under(peer, step) or self._undecided(peer, step) is not None for peer in self._peers):
                unchecked.append(step)
        return [*steps, *unchecked]

    def check_empty_step(self, step: int) -> tuple[AxisSource, int] | None:
        """Where the lead has no elements, its peers must have none. Returns a peer's stand-in to wait for, if any."""
        if not self._peers or not self._is_empty(step):
            return None
        for peer in self._peers:
            if elements := self._elements_under(peer, step):
                raise self._only_in(peer, peer.branches.key_at(elements[0]))
        for peer in self._peers:
            if (stand_in := self._undecided(peer, step)) is not None:
                return peer, stand_in
        return None

    def _is_empty(self, step: int) -> bool:
        return self.branches.is_replaced(step) and next(iter(self.branches.current(step)), None) is None

    def _elements_under(self, peer: AxisSource, step: int) -> list[int]:
        """The peer's known elements under the key of one of the lead's stand-ins."""
        return self.looked_up[peer].siblings_of((*parts_of_key(self.branches.key_at(step)), None))

    def _undecided(self, peer: AxisSource, step: int) -> int | None:
        stand_ins = self.looked_up[peer].stand_ins_for(self.branches.key_at(step))
        return next((each for each in stand_ins if joint_state([peer.state(each)]) is State.WAITING), None)

    def _only_in(self, source: AxisSource, key: Any) -> ConfigError:
        return ConfigError(
            f"`{source.argument}` has the key {key!r}, which `{self.lead.argument}` lacks. They advance "
            "together, so give both the same keys; for every combination, use tm.cross"
        )

    def _lacks(self, key: Any) -> bool:
        return self._own_index.find(key) is None and next(self._own_index.stand_ins_for(key), None) is None


class GrowingJoin:
    """Owns the branches of a target of which some source grows: every combination of the axes, the last fastest.

    A combination with a stand-in in it is a stand-in itself. The planner calls `replace` and `match` when a source
    reports a change, in the run's thread.
    """

    def __init__(self, sources: Sequence[AxisSource]) -> None:
        by_axis = sources_by_axis(sources)
        self._axes = [_JoinedAxis(together) for together in by_axis]
        self._by_name = order_by_name(by_axis, sources)
        self._maps = {source: _TableMap(source) for source in sources}
        for source, table in self._maps.items():
            source.element_map = table
        self.branches = GrowingSet(
            product=len(self._axes) > 1 or self._axes[0].branches.product,
            expected_key_length=sum(axis.branches.key_length for axis in self._axes),
            origin=origin_of(self._axes[0].branches),
        )
        self._awaited: dict[int, AxisSource] = {}
        """For a stand-in whose lead is empty, the source that has yet to turn out empty too."""
        self._add_all([axis.first_steps() for axis in self._axes])

    def replace(self, stand_in: int) -> range | None:
        """The positions of the new branches, if any of the stand-in's steps was replaced."""
        if not any(axis.branches.is_replaced(axis.steps[stand_in]) for axis in self._axes):
            return None
        for axis in self._axes:
            if awaited := axis.check_empty_step(axis.steps[stand_in]):
                source, element = awaited
                self._awaited[stand_in] = source
                if source.element_for(stand_in) != element:
                    self._maps[source].assign(stand_in, element)
                return None
        added = self._add_all([list(axis.branches.current(axis.steps[stand_in])) for axis in self._axes])
        self.branches.replace(stand_in, added)
        return added

    def waits_for_a_peer(self, stand_in: int) -> bool:
        return stand_in in self._awaited

    def unknown_sources(self, stand_in: int) -> list[AxisSource]:
        """Those because of which a branch is a stand-in."""
        if stand_in in self._awaited:
            return [self._awaited[stand_in]]
        return [axis.lead for axis in self._axes if axis.branches.is_stand_in(axis.steps[stand_in])]

    def match(self, position: int) -> bool:
        """Look up the elements that a branch takes by key. Returns whether any is another than before."""
        changed = False
        for axis in self._axes:
            for source, index in axis.looked_up.items():
                before = source.element_for(position)
                if before != UNMATCHED and not source.branches.is_stand_in(before):
                    continue
                key = axis.branches.key_at(axis.steps[position])
                element = _look_up(source, index, key)
                if element is None:
                    raise no_match(source, axis.lead, key)
                axis.check_none_is_dropped(source, element, key)
                if element != before:
                    self._maps[source].assign(position, element)
                    changed = True
        return changed

    def _add_all(self, steps_by_axis: list[Sequence[int]]) -> range:
        first = len(self.branches)
        check_size([len(steps) for steps in steps_by_axis])
        check_size([first])
        for steps in itertools.product(*steps_by_axis):
            self._add(steps)
        return range(first, len(self.branches))

    def _add(self, steps: tuple[int, ...]) -> None:
        for axis, step in zip(self._axes, steps, strict=True):
            axis.steps.append(step)
            for source, elements in axis.elements.items():
                self._maps[source].append(step if elements is None else elements[step])
            for source in axis.looked_up:
                self._maps[source].append(UNMATCHED)
        if len(steps) == 1:
            only, step = self._axes[0].branches, steps[0]
            self.branches.add(
                only.ids[step], only.label_at(step), only.key_at(step), only.order_at(step), only.is_stand_in(step)
            )
            return
        pairs = [(axis.branches, step) for axis, step in zip(self._axes, steps, strict=True)]
        key: tuple[Any, ...] = ()
        stand_in = False
        for branches, step in pairs:
            if not stand_in:  # after an unknown part, nobody knows at which position the next ones stand
                key += branches.key_in_product(step)
                stand_in = branches.is_stand_in(step)
        ids = [branches.ids[step] for branches, step in pairs]
        self.branches.add(
            id=xxh3_64_digest(b"".join([ids[index] for index in self._by_name])),
            label=",".join([branches.label_at(step) for branches, step in pairs]),
            key=key,
            order=tuple([branches.order_at(step) for branches, step in pairs]),
            stand_in=stand_in,
        )


def _look_up(source: AxisSource, index: KeyIndex, key: Any) -> int | None:
    """The element for a key; or else a stand-in to wait for; or else the one that explains why there is none."""
    element = index.find(key)
    if element is not None:
        return element
    settled: dict[State, int] = {}
    for stand_in in index.stand_ins_for(key):
        state = joint_state([source.state(stand_in)])
        if state is State.WAITING:
            return stand_in
        settled.setdefault(state, stand_in)
    return next((settled[state] for state in (State.BLOCKED, State.LEFT_OUT, State.SKIPPED) if state in settled), None)
