"""How the `tm.each` and `tm.cross` among its arguments make a target's branches."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_digest

from teamster.model.errors import ConfigError
from teamster.model.units import counted
from teamster.pipeline.graph import MAX_BRANCHES
from teamster.pipeline.remote.calls import ArgumentRef, Placeholder
from teamster.pipeline.remote.seeds import with_distinct_seeds
from teamster.store.records import State, TrackedFile


@dataclass
class BranchSet:
    """Branches, or the elements that they are made from."""

    ids: Sequence[bytes]
    labels: Sequence[str] | None = None
    keys: list[Any] | None = None
    product: bool = False
    """Whether the keys are tuples that a `tm.cross` made."""

    def __len__(self) -> int:
        return len(self.ids)


class AxisSource(ABC):
    """What one `tm.each` or `tm.cross` runs over: its elements, and which of them each branch takes."""

    branches: BranchSet
    placeholder: Placeholder
    argument: str
    streams_from: str | None = None
    """The target whose branches are the elements, if they become ready one by one."""
    stride = 1
    element_at_step: list[int] | None = None
    """For a dict whose keys come in another order than its partner's, the element at each step along the axis."""

    def element_for(self, position: int) -> int:
        step = position // self.stride % len(self.branches.ids)
        return step if self.element_at_step is None else self.element_at_step[step]

    def named_files(self) -> Iterator[TrackedFile]:
        """The files among the elements that were given by their paths, and not by a target."""
        return iter(())

    def state(self, element: int) -> int:
        """The `State` of what the element comes from."""
        return State.DONE

    def positions_for(self, element: int, total: int) -> Iterator[int]:
        """The branches that take an element."""
        step = element if self.element_at_step is None else self._step_of_element[element]
        for start in range(step * self.stride, total, self.stride * len(self.branches)):
            yield from range(start, start + self.stride)

    @cached_property
    def _step_of_element(self) -> dict[int, int]:
        return {element: step for step, element in enumerate(self.element_at_step or ())}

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


def branches_of(sources: Sequence[AxisSource]) -> BranchSet:
    """Lay the axes out in the order in which they were written, the last fastest, and tell each source its stride."""
    groups: dict[int, list[AxisSource]] = {}
    for source in sorted(sources, key=lambda source: source.placeholder.index):
        groups.setdefault(source.placeholder.index if source.placeholder.source.crossed else -1, []).append(source)
    axes = [_zipped(group) for group in groups.values()]
    if (stride := math.prod(map(len, axes))) > MAX_BRANCHES:
        sizes = " x ".join(f"{len(axis):,}" for axis in axes)
        raise ConfigError(f"{sizes} branches are more than a target can have ({MAX_BRANCHES:,}); group the elements")
    for group, axis in zip(groups.values(), axes, strict=True):
        stride //= len(axis) or 1
        for source in group:
            source.stride = stride
    if len(axes) == 1:
        return replace(axes[0], ids=with_distinct_seeds(axes[0].ids))
    # Ids follow the arguments' names, so that writing keywords in another order changes nothing.
    by_name = sorted(range(len(axes)), key=[min(map(sources.index, group)) for group in groups.values()].__getitem__)
    ids = [xxh3_64_digest(b"".join([parts[i] for i in by_name])) for parts in itertools.product(*(a.ids for a in axes))]
    labels = keys = None
    if any(axis.labels is not None for axis in axes):
        labels = list(map(",".join, itertools.product(*(axis.labels or map(str, range(len(axis))) for axis in axes))))
    if any(axis.keys is not None for axis in axes):
        keys = [sum(parts, ()) for parts in itertools.product(*map(_key_parts, axes))]
    return BranchSet(with_distinct_seeds(ids), labels, keys, product=True)


def _key_parts(axis: BranchSet) -> list[tuple[Any, ...]]:
    if axis.keys is not None:
        return axis.keys if axis.product else [(key,) for key in axis.keys]
    labels = axis.labels or [str(position) for position in range(len(axis))]
    return [(position if label == str(position) else label,) for position, label in enumerate(labels)]


def _zipped(sources: list[AxisSource]) -> BranchSet:
    if len({len(source.branches) for source in sources}) > 1:
        lengths = ", ".join(f"`{s.argument}` has {counted(len(s.branches), 'element')}" for s in sources)
        raise ConfigError(
            f"tm.each arguments advance together and must be equally long, but {lengths}. "
            "For every combination, use tm.cross"
        )
    keyed = [source for source in sources if source.branches.keys is not None]
    for source in keyed[1:]:
        _align(source, keyed[0])
    named = keyed or [source for source in sources if source.branches.labels is not None]
    lead = (named or sources)[0].branches
    ids = lead.ids
    if len(sources) > 1 and not keyed and not (named and len(set(ids)) == len(ids)):
        every = [source.branches.ids for source in sorted(sources, key=lambda source: source.argument)]
        ids = [xxh3_64_digest(b"".join(parts)) for parts in zip(*every, strict=True)]
    return BranchSet(_distinct(ids), lead.labels, lead.keys, lead.product)


def _align(source: AxisSource, lead: AxisSource) -> None:
    """Dicts pair up by key."""
    assert source.branches.keys is not None and lead.branches.keys is not None
    if source.branches.keys != lead.branches.keys:
        places = {key: place for place, key in enumerate(source.branches.keys)}
        if missing := [key for key in lead.branches.keys if key not in places]:
            raise ConfigError(
                f"tm.each pairs dicts by key, but `{source.argument}` lacks the key {missing[0]!r} that "
                f"`{lead.argument}` has. Give both the same keys, or make one a list to pair them by position"
            )
        source.element_at_step = [places[key] for key in lead.branches.keys]


def _distinct(ids: Sequence[bytes]) -> Sequence[bytes]:
    """Equal elements are told apart by how many came before them."""
    if len(set(ids)) == len(ids):
        return ids
    seen: dict[bytes, int] = {}
    distinct = []
    for base in ids:
        seen[base] = before = seen.get(base, -1) + 1
        distinct.append(xxh3_64_digest(base, before) if before else base)
    return distinct
