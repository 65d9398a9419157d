"""Putting together what a slot needs to build a branch."""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from teamster.model.errors import TeamsterError
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.calls import ArgumentRef, BranchSpec, TargetSpec
from teamster.pipeline.remote.seeds import seed_of
from teamster.pipeline.targets import Target
from teamster.store.layout import work_folder_name
from teamster.store.records import TrackedFile, Value
from teamster.store.tracking import shown_as


class SpecFactory:
    """For one target."""

    def __init__(self, node: TargetState, split: bool) -> None:
        self._node = node
        self._session = node.session
        self._split = split
        self.by_driver = node.options["storage"] == "driver"
        self._work = node.session.store.layout.work_of(node.name)

    @cached_property
    def order(self) -> TargetSpec:
        node, target = self._node, self._node.target
        upstream = {other.name: other for other in node.upstream}
        holes = {h.index: upstream[h.source.name].supply() for h in target._holes if isinstance(h.source, Target)}
        arguments = ArgumentRef([Value(b"", self._session.project.dumps((target._args, target._kwargs)))], holes=holes)
        return TargetSpec(
            target=node.name,
            arguments=self._for_slot(arguments),
            files=self._present(node.files),
            split=self._split,
            by_driver=self.by_driver,
            read_on_import=node.read_on_import,
            began_ns=self._session.began_ns,
        )

    def call(self, position: int) -> BranchSpec:
        node = self._node
        elements = {s.hole.index: self._for_slot(s.supply(s.element_for(position))) for s in node.sources}
        seed = seed_of(node.name, node.branch_at(position))
        return BranchSpec(node.keys[position], seed, elements, self._present(node.element_files(position)))

    def directory(self, key: bytes) -> str:
        return f"{self._work}/{work_folder_name(key)}"

    def _for_slot(self, supply: ArgumentRef) -> ArgumentRef:
        if not self.by_driver:
            return supply
        holes = supply.holes and {index: self._for_slot(inner) for index, inner in supply.holes.items()}
        return replace(supply, values=[self.carried(value) for value in supply.values], holes=holes)

    def carried(self, value: Value) -> Value:
        """With its bytes in it."""
        if value.ranks:
            return replace(value, ranks=tuple(map(self.carried, value.ranks)))
        return value if value.place is None else replace(value, data=self._session.loader.bytes_of(value), place=None)

    def _present(self, files: Sequence[TrackedFile]) -> list[TrackedFile]:
        for file in files:
            if not file.digest:
                raise TeamsterError(
                    f"{shown_as(file.path)} does not exist; relative paths start from {self._session.project.root}. "
                    "A tm.File among the arguments is an input: for an output, pass a plain path and return the File; "
                    "if another target writes it, pass that target"
                )
        return [self._session.files.freshest(file) for file in files]
