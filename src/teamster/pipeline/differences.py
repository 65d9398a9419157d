"""How a recipe differs from an earlier one, and the words for that."""

from typing import Literal, NamedTuple

from teamster.pipeline import spellings
from teamster.pipeline.spellings import Part, PartKind

_PART_WORDS = {
    PartKind.CODE: "its code",
    PartKind.OPTION: "its `{}`",
    PartKind.WATCH: "the value of its `watch`",
    PartKind.ARGUMENT: "argument `{}`",
    PartKind.UPSTREAM: "the value of `{}`",
    PartKind.PACKAGE: "the package `{}`",
    PartKind.VARIABLE: "the variable `{}`",
    PartKind.NAMED: "{}",
}
_CHANGE_WORDS = {"changed": "changed", "added": "is new", "removed": "is no longer used"}


class Difference(NamedTuple):
    """One way in which a recipe differs from an earlier one."""

    part: Part
    change: Literal["changed", "added", "removed"]

    def describe(self) -> str:
        return f"{_PART_WORDS[self.part.kind].format(self.part.name)} {_CHANGE_WORDS[self.change]}"


def differences_between(old: dict[str, bytes], new: dict[str, bytes], complete: bool) -> list[Difference]:
    """Unless `new` is complete, a part that it lacks may only be unknown so far."""
    decode = spellings.decode_label
    differences = [Difference(decode(label), "changed") for label in new if label in old and old[label] != new[label]]
    differences += [Difference(decode(label), "added") for label in new if label not in old]
    if complete:
        differences += [Difference(decode(label), "removed") for label in old if label not in new]
    return differences
