"""How the marks among a target's arguments make its branches, when all their elements are known from the start."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from xxhash import xxh3_64_digest

from teamster.model.errors import ConfigError
from teamster.model.units import counted
from teamster.pipeline.graph import MAX_BRANCHES, Placeholder
from teamster.pipeline.plan.branch_sets import BranchSet, KeyIndex, distinct
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.pipeline.remote.seeds import with_distinct_seeds
from teamster.store.records import State, TrackedFile

UNMATCHED = -1


class SkipCause(NamedTuple):
    """The branch that raised `tm.Skip`, and the reason that it gave."""

    origin: str
    reason: str


def joint_state(states: Iterable[int]) -> State:
    """What becomes of a branch that needs inputs in these states. DONE means that it can be built."""
    found = set(states)
    if found & {State.WAITING, State.OUTDATED, State.REPLACED}:
        return State.WAITING
    if State.SKIPPED in found:  # it would be skipped even if the failed inputs were built
        return State.SKIPPED
    if found & {State.FAILED, State.BLOCKED}:
        return State.BLOCKED
    return State.LEFT_OUT if State.LEFT_OUT in found else State.DONE


class ElementMap(ABC):
    """Which element of a source each branch of a target takes."""

    @abstractmethod
    def element_for(self, position: int) -> int: ...

    @abstractmethod
    def positions_for(self, element: int) -> Iterable[int]: ...


class AxisSource(ABC):
    """What one `tm.each`, `tm.cross`, `tm.group` or `tm.flatten` runs over. Only the run's thread uses it."""

    branches: BranchSet
    """The ids, labels and keys of its elements."""
    placeholder: Placeholder
    argument: str
    element_map: ElementMap
    streams_from: str | None = None
    """The target whose branches the elements come from, if they become ready one by one."""
    postponed = ""
    """What a job has to do before more elements can be known."""

    def element_for(self, position: int) -> int:
        return self.element_map.element_for(position)

    # The value of an element that is DONE

    @abstractmethod
    def identity(self, element: int) -> bytes: ...

    @abstractmethod
    def argument_ref(self, element: int) -> ArgumentRef: ...

    @abstractmethod
    def files(self, element: int) -> Sequence[TrackedFile]: ...

    @abstractmethod
    def load(self, element: int) -> Any:
        """For the driver's own use."""

    @abstractmethod
    def describe(self, element: int) -> str: ...

    def named_files(self) -> Iterator[TrackedFile]:
        """The files among the elements that were given by their paths, and not by a target."""
        return iter(())

    def gap(self, element: int) -> str:
        """For a group, a sentence about the members that it lacks because of a failure."""
        return ""

    # How elements become ready

    @property
    def always_ready(self) -> bool:
        return self.streams_from is None

    def state(self, element: int) -> int:
        """A `State`. Anything but DONE means that the element has no value, or none yet."""
        return State.DONE

    def update(self, upstream_position: int) -> Iterable[int]:
        """A branch of `streams_from` was settled or replaced. Returns the elements whose state may have changed."""
        return ()

    def upstream_positions(self, element: int) -> Iterable[int]:
        """The branches of `streams_from` that an element needs: for its value or, as a stand-in, to be replaced."""
        return ()

    def skip_cause(self, element: int) -> SkipCause:
        """For an element that is SKIPPED."""
        raise NotImplementedError

    def error(self, element: int) -> BaseException | None:
        """Why an element could not be made, if no upstream branch is to blame."""
        return None


class Axis(NamedTuple):
    """Sources that advance together."""

    branches: BranchSet
    elements: dict[AxisSource, list[int] | None]
    """For each source, its element at each step along the axis. None if that is the step itself."""


class _StrideMap(ElementMap):
    """For one axis of a full product, in which a step lasts `stride` branches."""

    def __init__(self, elements: list[int] | None, steps: int, stride: int, total: int) -> None:
        self._elements = elements
        self._steps = steps
        self._stride = stride
        self._total = total

    def element_for(self, position: int) -> int:
        step = position // self._stride % self._steps
        return step if self._elements is None else self._elements[step]

    def positions_for(self, element: int) -> Iterator[int]:
        if not self._total:
            return
        steps = [element] if self._elements is None else self._steps_by_element.get(element, [])
        for step in steps:
            for start in range(step * self._stride, self._total, self._stride * self._steps):
                yield from range(start, start + self._stride)

    @cached_property
    def _steps_by_element(self) -> dict[int, list[int]]:
        steps: dict[int, list[int]] = {}
        for step, element in enumerate(self._elements or ()):
            steps.setdefault(element, []).append(step)
        return steps


def sources_by_axis(sources: Sequence[AxisSource]) -> list[list[AxisSource]]:
    """Each `tm.cross` alone and all others together, in the order in which they were written."""
    axes: dict[int | None, list[AxisSource]] = {}
    for source in sorted(sources, key=lambda source: source.placeholder.index):
        axes.setdefault(source.placeholder.index if source.placeholder.source.crossed else None, []).append(source)
    return list(axes.values())


def order_by_name(axes: list[list[AxisSource]], sources: Sequence[AxisSource]) -> list[int]:
    """Ids follow the arguments' names, as `sources` does, so that writing keywords in another order changes nothing."""
    return sorted(range(len(axes)), key=lambda index: min(map(sources.index, axes[index])))


def check_size(sizes: Sequence[int]) -> None:
    if math.prod(sizes) > MAX_BRANCHES:
        shown = " x ".join(f"{size:,}" for size in sizes)
        raise ConfigError(f"{shown} branches are more than a target can have ({MAX_BRANCHES:,}); group the elements")


def branches_of(sources: Sequence[AxisSource]) -> BranchSet:
    """Every combination of the axes, the last fastest. Each source is given its `element_map`."""
    by_axis = sources_by_axis(sources)
    axes = [zip_sources(together) for together in by_axis]
    sets = [axis.branches for axis in axes]
    check_size([len(each) for each in sets])
    stride = total = math.prod(map(len, sets))
    for axis in axes:
        stride //= len(axis.branches) or 1
        for source, elements in axis.elements.items():
            source.element_map = _StrideMap(elements, len(axis.branches), stride, total)
    if len(sets) == 1:
        return _with_ids(sets[0], with_distinct_seeds(sets[0].ids))

    by_name = order_by_name(by_axis, sources)
    combinations = itertools.product(*(each.ids for each in sets))
    ids = [xxh3_64_digest(b"".join([parts[index] for index in by_name])) for parts in combinations]
    labels = keys = None
    if any(each.labels is not None for each in sets):
        labels = list(map(",".join, itertools.product(*(each.labels or map(str, range(len(each))) for each in sets))))
    if any(each.keys is not None for each in sets):
        keys = [sum(parts, ()) for parts in itertools.product(*map(_stored_key_parts, sets))]
    return BranchSet(with_distinct_seeds(ids), labels, keys, product=True, axes=sets)


def _with_ids(branches: BranchSet, ids: Sequence[bytes]) -> BranchSet:
    return BranchSet(ids, branches.labels, branches.keys, branches.product, branches.axes)


def _stored_key_parts(axis: BranchSet) -> list[tuple[Any, ...]]:
    """What an axis adds to the keys of a dict. A list adds one part, even if it was made by crossing."""
    if axis.keys is None:
        axis = BranchSet(axis.ids, axis.labels)
    return [axis.key_in_product(position) for position in range(len(axis))]


def zip_sources(sources: list[AxisSource]) -> Axis:
    """Pair lists by position and dicts by key, and match shorter keys on the leading parts of the longest."""
    shorter = _with_shorter_keys(sources)
    paired = [source for source in sources if source not in shorter]
    if len({len(source.branches) for source in paired}) > 1:
        raise ConfigError(_unequal_lengths(paired))
    keyed = [source for source in paired if source.branches.keys is not None]
    named = keyed or [source for source in paired if source.branches.labels is not None]
    lead = (named or paired)[0]
    elements: dict[AxisSource, list[int] | None] = dict.fromkeys(paired)
    for source in keyed[1:]:
        elements[source] = _pair_by_key(source, lead)
    for source in shorter:
        elements[source] = _match_leading_parts(source, lead)

    ids = lead.branches.ids
    if len(paired) > 1 and not keyed and not (named and len(set(ids)) == len(ids)):
        every = [source.branches.ids for source in sorted(paired, key=lambda source: source.argument)]
        ids = [xxh3_64_digest(b"".join(parts)) for parts in zip(*every, strict=True)]
    return Axis(_with_ids(lead.branches, distinct(ids)), elements)


def _with_shorter_keys(sources: list[AxisSource]) -> list[AxisSource]:
    if len(sources) == 1:
        return []
    longest = max((source.branches for source in sources), key=lambda each: (each.key_length, each.keys is not None))
    shorter = []
    for source in sources:
        own = source.branches
        pairs_by_position = len(own) == len(longest) and (own.keys is None or longest.keys is None)
        if own.key_length < longest.key_length and not pairs_by_position:
            shorter.append(source)
    return shorter


def _unequal_lengths(sources: list[AxisSource]) -> str:
    lengths = ", ".join(f"`{source.argument}` has {counted(len(source.branches), 'element')}" for source in sources)
    return (
        f"tm.each arguments advance together and must be equally long, but {lengths}. "
        "For every combination, use tm.cross"
    )


def _pair_by_key(source: AxisSource, lead: AxisSource) -> list[int] | None:
    own, wanted = source.branches.keys, lead.branches.keys
    assert own is not None and wanted is not None
    if own == wanted:
        return None
    places = {key: place for place, key in enumerate(own)}
    if missing := [key for key in wanted if key not in places]:
        raise ConfigError(
            f"tm.each pairs dicts by key, but `{source.argument}` lacks the key {missing[0]!r} that "
            f"`{lead.argument}` has. Give both the same keys, or make one a list to pair them by position"
        )
    return [places[key] for key in wanted]


def _match_leading_parts(source: AxisSource, lead: AxisSource) -> list[int]:
    index = KeyIndex(source.branches)
    elements = []
    for step in range(len(lead.branches)):
        key = lead.branches.key_at(step)
        element = index.find(key)
        if element is None and source.branches.keys is None:
            raise ConfigError(_unequal_lengths([lead, source]))
        if element is None:
            raise no_match(source, lead, key)
        elements.append(element)
    if source.branches.keys is None:
        _check_list_is_the_leading_axis(source, lead, elements)
    return elements


def _check_list_is_the_leading_axis(source: AxisSource, lead: AxisSource, elements: list[int]) -> None:
    """Positions match any other positions, so a list must show in other ways that it belongs to the leading axis."""
    first, *later = lead.branches.axes or [lead.branches]
    own = list(source.branches.ids)
    if own != list(first.ids) and any(own == list(axis.ids) for axis in later):
        raise ConfigError(
            f"tm.each would match `{source.argument}` with the first axis of `{lead.argument}`, but it is a later one. "
            f"Write that axis first where `{lead.argument}` is made"
        )
    if elements and len(set(elements)) < len(source.branches) and source.branches.labels is None:
        raise ConfigError(_unequal_lengths([lead, source]))


def no_match(source: AxisSource, lead: AxisSource, key: Any) -> ConfigError:
    return ConfigError(
        f"`{lead.argument}` has the key {key!r}, but `{source.argument}` has no key that it starts with. "
        "tm.each matches shorter keys on the leading parts; for every combination, use tm.cross"
    )
