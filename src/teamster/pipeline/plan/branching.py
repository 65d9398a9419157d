"""What a `tm.each` or `tm.cross` runs over, and how several of them make a target's branches."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_digest

from teamster.model.errors import ConfigError
from teamster.model.units import counted
from teamster.pipeline.digests import combine, id_of, labels_of_elements, labels_of_keys
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.remote.calls import ArgumentRef, Placeholder
from teamster.pipeline.remote.seeds import with_distinct_seeds
from teamster.pipeline.targets import MAX_BRANCHES, substitute
from teamster.store.records import BRANCH_SIZE, DIGEST_SIZE, Elements, TrackedFile, Value

if TYPE_CHECKING:
    from teamster.pipeline.plan.state import TargetState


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
    """Its elements, and which of them each branch takes."""

    shape: BranchSet
    hole: Placeholder
    argument: str
    stride = 1
    order: list[int] | None = None
    """For a dict whose keys come in another order than its partner's, the element at each step along the axis."""

    def element_for(self, position: int) -> int:
        step = position // self.stride % len(self.shape.ids)
        return step if self.order is None else self.order[step]

    @abstractmethod
    def identity(self, element: int) -> bytes: ...

    @abstractmethod
    def supply(self, element: int) -> ArgumentRef: ...

    @abstractmethod
    def files(self, element: int) -> Sequence[TrackedFile]: ...

    @abstractmethod
    def load(self, element: int) -> Any:
        """For the driver's own use."""

    @abstractmethod
    def describe(self, element: int) -> str: ...


class LiteralSource(AxisSource):
    """A list or dict in the pipeline itself. Targets may be among its elements."""

    def __init__(
        self,
        over: list[Any] | dict[Any, Any],
        session: PlanContext,
        found: ArgumentHasher,
        nodes: dict[str, TargetState],
    ) -> None:
        project = session.project
        self._session = session
        self._nodes = nodes
        self._elements = list(over.values()) if isinstance(over, dict) else over
        self._identities = bytearray()
        self._files: dict[int, list[TrackedFile]] = {}
        self._holes: dict[int, list[Placeholder]] = {}
        self._pickles: dict[int, bytes] = {}
        ids = []
        for index, element in enumerate(self._elements):
            identity = found.digest(element)
            if found.files or found.holes or found.code:
                if found.files:
                    self._files[index], found.files = found.files, []
                if found.holes:
                    self._holes[index], found.holes = found.holes, []
                    identity = combine(identity, [nodes[hole.source.name].identity for hole in self._holes[index]])
                ids.append(id_of(element, project))
            else:
                ids.append(identity[:BRANCH_SIZE])
            self._identities += identity
        if isinstance(over, dict):
            self.shape = BranchSet([id_of(key, project) for key in over], labels_of_keys(over, project), list(over))
        else:
            self.shape = BranchSet(ids, labels_of_elements(over, project))

    def identity(self, element: int) -> bytes:
        return bytes(self._identities[element * DIGEST_SIZE : (element + 1) * DIGEST_SIZE])

    def supply(self, element: int) -> ArgumentRef:
        holes = {hole.index: self._nodes[hole.source.name].supply() for hole in self._holes.get(element, ())}
        data = self._pickles.get(element) or self._session.project.dumps(self._elements[element])
        if self.hole.source._crossed:
            self._pickles[element] = data
        return ArgumentRef([Value(b"", data)], holes=holes or None)

    def files(self, element: int) -> Sequence[TrackedFile]:
        inner = [file for hole in self._holes.get(element, ()) for file in self._nodes[hole.source.name].outputs]
        return self._files.get(element, []) + inner

    def named_files(self) -> Iterator[TrackedFile]:
        return itertools.chain.from_iterable(self._files.values())

    def load(self, element: int) -> Any:
        def fill(part: object) -> object:
            return (
                self._nodes[part.source.name].supply().load(self._session.loader) if type(part) is Placeholder else part
            )

        return substitute(self._elements[element], fill)

    def describe(self, element: int) -> str:
        return f"its element of argument `{self.argument}`"


class StoredSource(AxisSource):
    """Elements that are in the store."""

    def __init__(self, node: TargetState, session: PlanContext) -> None:
        self.node = node
        self._session = session

    @abstractmethod
    def value(self, element: int) -> Value: ...

    def identity(self, element: int) -> bytes:
        return self._session.identity(self.value(element))

    def supply(self, element: int) -> ArgumentRef:
        return ArgumentRef([self.value(element)])

    def files(self, element: int) -> Sequence[TrackedFile]:
        return self.value(element).files

    def load(self, element: int) -> Any:
        return self._session.loader.load(self.value(element))


class ElementSource(StoredSource):
    """The elements of an unbranched target's value."""

    def __init__(self, node: TargetState, session: PlanContext, elements: Elements) -> None:
        super().__init__(node, session)
        self._values = elements.values
        keys = None if elements.keys is None else session.project.loads(elements.keys)
        self.shape = BranchSet(elements.ids, elements.labels, keys)

    def value(self, element: int) -> Value:
        return self._values[element]

    def describe(self, element: int) -> str:
        return f"its element of `{self.node.name}`"


class BranchSource(StoredSource):
    """The branches of another target, which end one by one."""

    def __init__(self, node: TargetState, session: PlanContext) -> None:
        super().__init__(node, session)
        assert node.shape is not None
        self.shape = node.shape
        self._steps: dict[int, int] | None = None

    def value(self, element: int) -> Value:
        return self.node.result_at(element).value

    def describe(self, element: int) -> str:
        return f"`{self.node.name_at(element)}`"

    def positions_for(self, element: int, total: int) -> Iterator[int]:
        """The branches that take an element."""
        if self.order is not None:
            self._steps = self._steps or {element: step for step, element in enumerate(self.order)}
            element = self._steps[element]
        for start in range(element * self.stride, total, self.stride * len(self.shape)):
            yield from range(start, start + self.stride)


def shape_of(sources: Sequence[AxisSource]) -> BranchSet:
    """Lay the axes out in the order in which they were written, the last fastest, and tell each source its stride."""
    groups: dict[int, list[AxisSource]] = {}
    for source in sorted(sources, key=lambda source: source.hole.index):
        groups.setdefault(source.hole.index if source.hole.source._crossed else -1, []).append(source)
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
    if len({len(source.shape) for source in sources}) > 1:
        lengths = ", ".join(f"`{s.argument}` has {counted(len(s.shape), 'element')}" for s in sources)
        raise ConfigError(
            f"tm.each arguments advance together and must be equally long, but {lengths}. "
            "For every combination, use tm.cross"
        )
    keyed = [source for source in sources if source.shape.keys is not None]
    for source in keyed[1:]:
        _align(source, keyed[0])
    named = keyed or [source for source in sources if source.shape.labels is not None]
    lead = (named or sources)[0].shape
    ids = lead.ids
    if len(sources) > 1 and not keyed and not (named and len(set(ids)) == len(ids)):
        every = [source.shape.ids for source in sorted(sources, key=lambda source: source.argument)]
        ids = [xxh3_64_digest(b"".join(parts)) for parts in zip(*every, strict=True)]
    return BranchSet(_distinct(ids), lead.labels, lead.keys, lead.product)


def _align(source: AxisSource, lead: AxisSource) -> None:
    """Dicts pair up by key."""
    assert source.shape.keys is not None and lead.shape.keys is not None
    if source.shape.keys != lead.shape.keys:
        places = {key: place for place, key in enumerate(source.shape.keys)}
        if missing := [key for key in lead.shape.keys if key not in places]:
            raise ConfigError(
                f"tm.each pairs dicts by key, but `{source.argument}` lacks the key {missing[0]!r} that "
                f"`{lead.argument}` has. Give both the same keys, or make one a list to pair them by position"
            )
        source.order = [places[key] for key in lead.shape.keys]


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
