"""`tm.flatten`: the elements of each branch of a target, which become known as those branches are built."""

from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_64_digest

from teamster.model.errors import TeamsterError
from teamster.pipeline.plan.branch_sets import UNKNOWN_LABEL, GrowingSet, as_tuple, distinct, origin_of
from teamster.pipeline.plan.branching import SkipCause
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.file_cache import Postponed
from teamster.pipeline.plan.sources import ElementSource, StoredSource, elements_of
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.seeds import with_distinct_seeds
from teamster.store.records import State, Value


class FlattenSource(StoredSource):
    """It has a stand-in for each *outer* branch, and replaces that with the elements once the branch is built."""

    branches: GrowingSet

    def __init__(self, target: TargetState, context: PlanContext) -> None:
        super().__init__(target, context)
        assert target.branches is not None
        self.streams_from = target.name
        self.branches = GrowingSet(
            product=True, expected_key_length=target.branches.key_length + 1, origin=origin_of(target.branches)
        )
        self._outer = target.branches
        self._outer_of: list[int] = []
        self._values: list[Value | None] = []
        self._stand_in_for: dict[int, int] = {}
        self._errors: dict[int, BaseException] = {}
        self._keys: set[Any] = set()
        self._add_stand_ins(self._outer.in_order())

    def value(self, element: int) -> Value:
        value = self._values[element]
        assert value is not None
        return value

    def describe(self, element: int) -> str:
        outer = f"`{self.target.name_at(self._outer_of[element])}`"
        return outer if self.branches.is_stand_in(element) else f"its element of {outer}"

    def state(self, element: int) -> int:
        if self._values[element] is not None:
            return State.DONE
        if element in self._errors:
            return State.FAILED
        state = self.target.states[self._outer_of[element]]
        return State.WAITING if state == State.DONE else state

    def update(self, upstream_position: int) -> Iterable[int]:
        stand_in = self._stand_in_for.get(upstream_position)
        if stand_in is None or self.branches.is_replaced(stand_in):
            return ()
        self._try_to_replace(stand_in)
        return (stand_in,)

    def upstream_positions(self, element: int) -> Iterable[int]:
        return (self._outer_of[element],)

    def skip_cause(self, element: int) -> SkipCause:
        return self.target.skips[self._outer_of[element]]

    def error(self, element: int) -> BaseException | None:
        return self._errors.get(element)

    def _add_stand_ins(self, outer_positions: Iterable[int]) -> list[int]:
        added = []
        for outer in outer_positions:
            label = self._outer.label_at(outer)
            self._stand_in_for[outer] = stand_in = self.branches.add(
                id=self._outer.ids[outer],
                label=label if label.endswith(UNKNOWN_LABEL) else f"{label},{UNKNOWN_LABEL}",
                key=as_tuple(self._outer.key_at(outer)),
                order=(self._outer.order_at(outer), -1),
                stand_in=True,
            )
            self._outer_of.append(outer)
            self._values.append(None)
            added.append(stand_in)
        for stand_in in added:
            self._try_to_replace(stand_in)
        return added

    def _try_to_replace(self, stand_in: int) -> None:
        outer = self._outer_of[stand_in]
        if self._outer.is_replaced(outer):
            self.branches.replace(stand_in, self._add_stand_ins(self._outer.current(outer)))
        elif self.target.states[outer] == State.DONE and stand_in not in self._errors:
            try:
                self.branches.replace(stand_in, self._add_elements(outer))
            except Postponed as reason:
                self.postponed = str(reason)
            except Exception as error:
                self._errors[stand_in] = error

    def _add_elements(self, outer: int) -> range:
        elements = elements_of(self.target, outer, "tm.flatten")
        inner = ElementSource(self.target, self._context, elements).branches
        outer_key = as_tuple(self._outer.key_at(outer))
        keys = [outer_key + as_tuple(inner.key_at(index)) for index in range(len(inner))]
        # ("A", "B") with "C" gives the same key as "A" with ("B", "C"), and a dict would keep only one of them.
        if len(set(keys)) < len(keys) or not self._keys.isdisjoint(keys):
            raise TeamsterError(
                f"tm.flatten: `{self.target.name_at(outer)}` would give a branch the key of another. "
                "Give all keys the same number of parts"
            )
        self._keys.update(keys)

        outer_id, label, order = self._outer.ids[outer], self._outer.label_at(outer), self._outer.order_at(outer)
        ids = with_distinct_seeds([xxh3_64_digest(outer_id + inner_id) for inner_id in distinct(inner.ids)])
        first = len(self.branches)
        for index, key in enumerate(keys):
            self.branches.add(ids[index], f"{label},{inner.label_at(index)}", key, (order, index))
        self._outer_of += [outer] * len(keys)
        self._values += elements.values
        return range(first, len(self.branches))
