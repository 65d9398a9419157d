"""`tm.group`: the elements of another source, gathered by their keys."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from teamster.display.text import a_few
from teamster.model.errors import ConfigError
from teamster.pipeline import spellings
from teamster.pipeline.digests import combine, id_of, labels_of_keys
from teamster.pipeline.graph import GroupBy
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branch_sets import UNKNOWN_LABEL, BranchSet, GrowingSet, as_tuple
from teamster.pipeline.plan.branching import AxisSource, SkipCause
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.store.records import State, TrackedFile

_UNKNOWN: Any = object()
"""A part of a group's key that cannot be told yet."""
_UNSETTLED = (State.WAITING, State.OUTDATED, State.REPLACED)
_OMITTED = (State.SKIPPED, State.LEFT_OUT)


@dataclass(slots=True)
class _KeyGroup:
    parts: tuple[Any, ...]
    """Of its key: one for each position in `by`, or what the function returned."""
    members: list[int]
    possible_members: list[int]
    """Stand-ins that were left out, and of whose keys too little is known to tell whether they belong here."""
    awaited: set[int] | None = None
    """None if all members are known. Else the group is a stand-in, until these stand-ins are replaced or settled."""
    settled_members: int = 0
    """How many at the start of `members` are known to be settled."""
    state: State = State.WAITING
    identity: bytes = b""
    error: BaseException | None = None


class GroupSource(AxisSource):
    """Its elements are groups, and a group's *members* are elements of the inner source."""

    def __init__(self, inner: AxisSource, by: GroupBy, context: PlanContext) -> None:
        self._inner = inner
        self._by = by
        self._positions = () if callable(by) else as_tuple(by)
        self._context = context
        self._groups: list[_KeyGroup] = []
        self._waiting_for: dict[int, int] = {}
        """The group that waits for each unsettled member."""
        self.streams_from = inner.streams_from
        self._set = GrowingSet(product=isinstance(by, tuple), expected_key_length=len(self._positions) or 1)
        self._add(self._divide(list(inner.branches.in_order())))
        self.branches = self._set
        if not inner.branches.grows:
            self.branches = BranchSet(self._set.ids, self._set.labels, self._set.keys, self._set.product)

    # The value of a group

    def identity(self, element: int) -> bytes:
        group = self._groups[element]
        if not group.identity:
            members = self._built_members(element)
            hasher = ArgumentHasher(self._context)
            keys = hasher.digest(self._keys_of(members))
            hasher.check_complete()
            group.identity = combine(spellings.GROUP_TAG, b"".join(map(self._inner.identity, members)), keys)
        return group.identity

    def argument_ref(self, element: int) -> ArgumentRef:
        members = self._built_members(element)
        values = [self._inner.argument_ref(member).values[0] for member in members]
        keys = self._keys_of(members)
        return (
            ArgumentRef(values, "list")
            if keys is None
            else ArgumentRef(values, "dict", self._context.project.dumps(keys))
        )

    def files(self, element: int) -> Sequence[TrackedFile]:
        return [file for member in self._built_members(element) for file in self._inner.files(member)]

    def named_files(self) -> Iterator[TrackedFile]:
        return self._inner.named_files()

    def load(self, element: int) -> Any:
        return self.argument_ref(element).load(self._context.loader)

    def describe(self, element: int) -> str:
        return f"its group of `{self.streams_from or self.argument}`"

    def gap(self, element: int) -> str:
        group = self._groups[element]
        lacking = [member for member in group.members if self._inner.state(member) == State.LEFT_OUT]
        sentences = []
        for verb, members in (("lacks", lacking), ("may lack", group.possible_members)):
            if members:
                names = [f"`{self.streams_from}[{self._inner.branches.label_at(member)}]`" for member in members]
                sentences.append(f"its group {verb} {a_few(names)}, left out after a failure")
        return "; ".join(sentences)

    def _built_members(self, element: int) -> list[int]:
        return [member for member in self._groups[element].members if self._inner.state(member) == State.DONE]

    def _keys_of(self, members: list[int]) -> list[Any] | None:
        keys = self._inner.branches.keys
        return None if keys is None else [keys[member] for member in members]

    # How groups become ready

    @property
    def postponed(self) -> str:  # type: ignore[override]
        return self._inner.postponed

    def state(self, element: int) -> int:
        group = self._groups[element]
        if group.state is State.WAITING and group.awaited is None:
            group.state = self._state_of_members(group)
        return group.state

    def update(self, upstream_position: int) -> Iterable[int]:
        changed = []
        for member in self._inner.update(upstream_position):
            element = self._waiting_for.get(member)
            if element is None:
                continue
            group = self._groups[element]
            if group.awaited is None:
                if self.state(element) != State.WAITING:
                    changed.append(element)
            elif self._inner.branches.is_replaced(member) or self._inner.state(member) not in _UNSETTLED:
                del self._waiting_for[member]
                group.awaited.discard(member)
                if not group.awaited:
                    self._replace(element)
                    changed.append(element)
        return changed

    def upstream_positions(self, element: int) -> Iterator[int]:
        group = self._groups[element]
        for member in group.members if group.awaited is None else list(group.awaited):
            yield from self._inner.upstream_positions(member)

    def skip_cause(self, element: int) -> SkipCause:
        return self._inner.skip_cause(self._groups[element].members[0])

    def error(self, element: int) -> BaseException | None:
        group = self._groups[element]
        return group.error or next(filter(None, map(self._inner.error, group.members)), None)

    def _state_of_members(self, group: _KeyGroup) -> State:
        # Each member is passed once, so that asking after every member's end stays linear.
        while group.settled_members < len(group.members):
            if self._inner.state(group.members[group.settled_members]) in _UNSETTLED:
                return State.WAITING
            group.settled_members += 1
        for member in group.members:
            self._waiting_for.pop(member, None)
        states = set(map(self._inner.state, group.members))
        if states & {State.FAILED, State.BLOCKED}:
            return State.BLOCKED
        if State.DONE in states:
            return State.DONE
        return State.LEFT_OUT if State.LEFT_OUT in states or group.possible_members else State.SKIPPED

    # Finding the groups

    def _replace(self, stand_in: int) -> None:
        group, inner = self._groups[stand_in], self._inner.branches
        members = [current for member in group.members for current in inner.current(member)]
        members.sort(key=inner.order_at)
        try:
            found = self._divide(members + group.possible_members)
            self._set.replace(stand_in, self._add(found))
        except Exception as error:
            group.error, group.state = error, State.FAILED
        else:
            group.members = []

    def _divide(self, members: list[int]) -> list[_KeyGroup]:
        """Divide members as far as the keys of the stand-ins among them allow."""
        inner = self._inner
        known_parts = {
            member: len(as_tuple(inner.branches.key_at(member)))
            for member in members
            if inner.branches.is_stand_in(member) and inner.state(member) not in _OMITTED
        }
        known = min(known_parts.values(), default=math.inf)
        divided, undecidable = self._by_parts(members, known)
        groups = []
        for parts, own in divided.items():
            possible = [member for member, partial in undecidable.items() if _agree(partial, parts)]
            least_known = {member for member in own if known_parts.get(member) == known}
            if not known_parts:
                groups.append(_KeyGroup(parts, own, possible))
            elif least_known:
                awaited = {member for member in least_known if inner.state(member) in _UNSETTLED}
                groups.append(
                    _KeyGroup(parts, own, possible, awaited, state=State.WAITING if awaited else State.BLOCKED)
                )
            else:
                groups += self._divide(own + possible)
        return groups

    def _by_parts(
        self, members: list[int], known: float
    ) -> tuple[dict[tuple[Any, ...], list[int]], dict[int, tuple[Any, ...]]]:
        """Members by what the first `known` parts of their keys say; and the left-out stand-ins that say less."""
        branches = self._inner.branches
        divided: dict[tuple[Any, ...], list[int]] = {}
        undecidable = {}
        decidable = self._decidable(known)
        with self._context.in_project():
            for member in members:
                key = branches.key_at(member)
                own = self._decidable(min(known, len(as_tuple(key)))) if branches.is_stand_in(member) else decidable
                parts = self._parts_for(key, own)
                if own == decidable:
                    divided.setdefault(parts, []).append(member)
                elif self._inner.state(member) == State.LEFT_OUT:
                    undecidable[member] = parts
        return divided, undecidable

    def _decidable(self, known: float) -> list[bool]:
        """For each part of a group's key, whether so many leading parts of a member's key are enough to tell it."""
        if callable(self._by):
            return [known == math.inf]
        return [known == math.inf or 0 <= position < known for position in self._positions]

    def _parts_for(self, key: Any, decidable: list[bool]) -> tuple[Any, ...]:
        if callable(self._by):
            return (self._call_by(key) if decidable[0] else _UNKNOWN,)
        whole = as_tuple(key)
        try:
            return tuple([whole[at] if can else _UNKNOWN for at, can in zip(self._positions, decidable, strict=True)])
        except IndexError:
            raise ConfigError(
                f"tm.group(by={self._by!r}): the key {key!r} has no such position; positions count from 0"
            ) from None

    def _call_by(self, key: Any) -> Any:
        assert callable(self._by)
        try:
            found = self._by(key)
        except Exception as error:
            error.add_note(f"tm.group called `by` with the key {key!r}")
            raise
        try:
            hash(found)
        except TypeError:
            raise ConfigError(
                f"tm.group: `by` returned a {type(found).__name__}, which cannot be a key; return text or a tuple"
            ) from None
        return found

    def _add(self, groups: list[_KeyGroup]) -> range:
        # Naming can fail, so all are named before any is added.
        names = [self._name(group) for group in groups]
        first = len(self._groups)
        for group, (id, label, key) in zip(groups, names, strict=True):
            order = self._inner.branches.order_at(group.members[0])
            element = self._set.add(id, label, key, order, stand_in=group.awaited is not None)
            self._groups.append(group)
            if self.streams_from:
                for member in group.members if group.awaited is None else group.awaited:
                    if self._inner.state(member) in _UNSETTLED:
                        self._waiting_for[member] = element
        return range(first, len(self._groups))

    def _name(self, group: _KeyGroup) -> tuple[bytes, str, Any]:
        """Its id, label and key."""
        project = self._context.project
        shown = tuple([UNKNOWN_LABEL if part is _UNKNOWN else part for part in group.parts])
        known = next((index for index, part in enumerate(group.parts) if part is _UNKNOWN), len(group.parts))
        key = group.parts[:known]
        if key and not isinstance(self._by, tuple):
            key = key[0]
        return id_of(key, project), labels_of_keys([shown], project)[0], key


def _agree(partial: tuple[Any, ...], parts: tuple[Any, ...]) -> bool:
    return all(one is _UNKNOWN or one == other for one, other in zip(partial, parts, strict=True))
