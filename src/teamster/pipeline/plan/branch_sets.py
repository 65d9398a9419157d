"""The ids, labels and keys of a target's branches, or of the elements that branches are made from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from xxhash import xxh3_64_digest

UNKNOWN_LABEL = "*"


def as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def parts_of_key(key: Any) -> tuple[Any, ...]:
    """A key without nesting: `(("A", "L1"), 2)` has three parts."""
    if not isinstance(key, tuple):
        return (key,)
    if not any(isinstance(part, tuple) for part in key):
        return key
    return tuple([inner for part in key for inner in parts_of_key(part)])


def distinct(ids: Sequence[bytes]) -> Sequence[bytes]:
    """Equal elements are told apart by how many came before them."""
    if len(set(ids)) == len(ids):
        return ids
    seen: dict[bytes, int] = {}
    unique = []
    for base in ids:
        seen[base] = before = seen.get(base, -1) + 1
        unique.append(xxh3_64_digest(base, before) if before else base)
    return unique


@dataclass(eq=False)
class BranchSet:
    """Branches that are all known from the start. A branch's position is its index in these lists."""

    grows: ClassVar[bool] = False

    ids: Sequence[bytes]
    labels: Sequence[str] | None = None
    keys: list[Any] | None = None
    """None if the whole reads as a list."""
    product: bool = False
    """Whether the keys are tuples that Teamster made. A further axis extends those, and nests any others."""
    axes: "list[BranchSet] | None" = None
    """What was crossed to make it."""

    def __len__(self) -> int:
        return len(self.ids)

    def label_at(self, position: int) -> str:
        return str(position) if self.labels is None else self.labels[position]

    def key_at(self, position: int) -> Any:
        """A dict's key, a file's path or a position; or a tuple of these."""
        if self.keys is not None:
            return self.keys[position]
        if self.axes is not None:
            key: tuple[Any, ...] = ()
            for axis in reversed(self.axes):
                position, step = divmod(position, len(axis))
                key = axis.key_in_product(step) + key
            return key
        label = self.label_at(position)
        return position if label == str(position) else label

    def key_in_product(self, position: int) -> tuple[Any, ...]:
        key = self.key_at(position)
        return as_tuple(key) if self.product else (key,)

    @cached_property
    def key_length(self) -> int:
        """How many parts the longest key has."""
        if self.keys:
            return max(len(parts_of_key(key)) for key in self.keys)
        return sum(axis.key_length for axis in self.axes) if self.axes else 1

    def in_order(self) -> Sequence[int]:
        """The positions of all branches, in the order of the target's value."""
        return range(len(self))

    def order_at(self, position: int) -> Any:
        """What `in_order` sorts by."""
        return position

    def is_stand_in(self, position: int) -> bool:
        return False

    def stand_ins(self) -> Iterable[int]:
        return ()

    def is_replaced(self, position: int) -> bool:
        return False

    def current(self, position: int) -> Iterator[int]:
        """The position itself, or else all that have replaced it."""
        yield position


@dataclass(eq=False)
class GrowingSet(BranchSet):
    """Branches that become known bit by bit, because a `tm.flatten` is upstream of them.

    A *stand-in* takes the place of branches that are not known yet. Its key has the leading parts that they will
    share, and its label has `*` for the rest. When they become known, they are appended and it is *replaced*. If they
    never do, because of a skip or a failure, it stays and takes that state. So positions never change, but they
    follow the order of arrival; `in_order` gives an order that does not depend on timing.
    """

    grows: ClassVar[bool] = True

    ids: list[bytes] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)
    expected_key_length: int = 1
    origin: BranchSet | None = None
    """The branches, known from the start, whose keys lead all of these keys. None if there are no such."""
    _order: list[Any] = field(default_factory=list)
    _stand_ins: set[int] = field(default_factory=set)
    _replacements: dict[int, Sequence[int]] = field(default_factory=dict)

    @property
    def key_length(self) -> int:
        return self.expected_key_length

    def add(self, id: bytes, label: str, key: Any, order: Any, stand_in: bool = False) -> int:
        position = len(self.ids)
        self.ids.append(id)
        self.labels.append(label)
        self.keys.append(key)
        self._order.append(order)
        if stand_in:
            self._stand_ins.add(position)
        return position

    def replace(self, stand_in: int, positions: Sequence[int]) -> None:
        self._replacements[stand_in] = positions

    def key_in_product(self, position: int) -> tuple[Any, ...]:
        if position in self._stand_ins and self.keys[position] == ():
            return ()
        return super().key_in_product(position)

    def in_order(self) -> Sequence[int]:
        positions = [position for position in range(len(self)) if position not in self._replacements]
        return sorted(positions, key=self._order.__getitem__)

    def order_at(self, position: int) -> Any:
        return self._order[position]

    def is_stand_in(self, position: int) -> bool:
        return position in self._stand_ins

    def stand_ins(self) -> Iterable[int]:
        return self._stand_ins

    def is_replaced(self, position: int) -> bool:
        return position in self._replacements

    def current(self, position: int) -> Iterator[int]:
        if position not in self._replacements:
            yield position
            return
        for replacement in self._replacements[position]:
            yield from self.current(replacement)


def origin_of(branches: BranchSet) -> BranchSet | None:
    return branches.origin if isinstance(branches, GrowingSet) else branches


class KeyIndex:
    """Finds the element whose key is the start of a longer key. It keeps up with a set that grows."""

    def __init__(self, branches: BranchSet) -> None:
        self._branches = branches
        self._indexed = 0
        self._known: dict[tuple[Any, ...], int] = {}
        self._stand_ins: dict[tuple[Any, ...], list[int]] = {}
        self._families: dict[tuple[Any, ...], list[int]] = {}
        self._in_families = 0

    def find(self, key: Any) -> int | None:
        self._catch_up()
        parts = parts_of_key(key)
        for length in range(len(parts), 0, -1):
            if (position := self._known.get(parts[:length])) is not None:
                return position
        return None

    def stand_ins_for(self, key: Any) -> Iterator[int]:
        """Those that may yet be replaced by an element with such a key, or would have been."""
        self._catch_up()
        parts = parts_of_key(key)
        for length in range(len(parts), -1, -1):
            for position in self._stand_ins.get(parts[:length], ()):
                if not self._branches.is_replaced(position):
                    yield position

    def siblings_of(self, key: Any) -> list[int]:
        """The known elements whose keys differ from this one in the last part at most."""
        self._catch_up()
        for position in range(self._in_families, self._indexed):
            if not self._branches.is_stand_in(position):
                self._families.setdefault(parts_of_key(self._branches.key_at(position))[:-1], []).append(position)
        self._in_families = self._indexed
        return self._families.get(parts_of_key(key)[:-1], [])

    def _catch_up(self) -> None:
        branches = self._branches
        for position in range(self._indexed, len(branches)):
            parts = parts_of_key(branches.key_at(position))
            if branches.is_stand_in(position):
                self._stand_ins.setdefault(parts, []).append(position)
            else:
                self._known.setdefault(parts, position)
        self._indexed = len(branches)
