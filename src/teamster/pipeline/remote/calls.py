"""What the driver tells a slot in order to have a branch built."""

from typing import Any, Literal

from msgspec import Struct, msgpack

from teamster.store.provenance import Element
from teamster.store.records import TrackedFile, Value
from teamster.store.value_files import Loader
from teamster.values.expected import Expectations


class ArgumentRef(Struct, array_like=True, omit_defaults=True, gc=False):
    """Where to find an argument: one value, or the branches of a target."""

    values: list[Value]
    form: Literal["one", "list", "dict"] = "one"
    keys: bytes = b""
    placeholders: "dict[int, ArgumentRef] | None" = None

    def names(self) -> set[str]:
        """The project's classes and functions that the stored values hold."""
        names = {name for value in self.values for name in value.names}
        for inner in (self.placeholders or {}).values():
            names |= inner.names()
        return names

    def load(self, loader: Loader, more: "dict[int, ArgumentRef] | None" = None) -> Any:
        if self.form == "one":
            placeholders = {**(self.placeholders or {}), **(more or {})}
            return loader.load(self.values[0], lambda index: placeholders[index].load(loader))
        loaded = [loader.load(value) for value in self.values]
        return loaded if self.form == "list" else dict(zip(loader.project.loads(self.keys), loaded, strict=True))


class TargetSpec(Struct, array_like=True):
    """What all branches of a target share."""

    target: str
    arguments: ArgumentRef
    files: list[TrackedFile]
    split: bool
    """Whether another target branches over the value."""
    by_driver: bool
    """Whether values travel with the call, and the store is left alone."""
    expectations: Expectations
    track: tuple[str, ...]
    untracked: tuple[str, ...]


class ProvenanceSpec(Struct, array_like=True, gc=False):
    """The driver's part in the record of how a branch is built."""

    run: bytes
    target: bytes
    """The ids of shared records, as is `run`."""
    asked: bytes
    """An encoded dict of resources."""
    elements: tuple[Element, ...]
    secrets: tuple[str, ...]
    """The values of parameters that must be left out of commands."""


class BranchSpec(Struct, array_like=True, gc=False):
    key: bytes
    seed: int
    elements: dict[int, ArgumentRef]
    files: list[TrackedFile]
    in_gang: bool = False
    """Then each rank stores only its value, and the driver records them once all have succeeded."""
    target_spec: TargetSpec | None = None
    branch_key: bytes = b""
    """What `tm.context().key` gives, pickled. Empty for a target without branches."""
    expectations: Expectations | None = None
    """Those of the classes in its elements."""
    absent: frozenset[bytes] = frozenset()
    """Temporary files among its inputs that were deleted. The function is expected only to pass them along."""
    provenance: ProvenanceSpec | None = None
    checkpoint: str | None = None
    """An absolute path. What the function reads there is its own earlier work, and so no dependency."""


decode_call = msgpack.Decoder(BranchSpec).decode
decode_target_spec = msgpack.Decoder(TargetSpec).decode
