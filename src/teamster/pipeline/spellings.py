"""STORED SPELLINGS: texts that are hashed into keys, or written to the store. Never change one.

Several read like English, but they are not messages. Changing one makes every stored result outdated. The words that
users read are in `differences.py`.
"""

import enum
from typing import NamedTuple

from teamster.store.records import storable
from teamster.store.tracking import shown_as

# The labels of a recipe's parts.
CODE = "its code"
VERSION = "its `version`"
FORMAT = "its `format`"
RANKS = "its `ranks`"
INITIALIZER = "its `initializer`"
WATCH = "the value of its `watch`"
CONTAINER = "its `container`"
MODULES = "its `modules`"
PYTHON = "its `python`"
_PACKAGE = "the package `"
_VARIABLE = "the variable `"
_ARGUMENT = "argument `"
_UPSTREAM = "the value of `"

# Tags inside digests.
TARGET_TAG = "target"
ELEMENT_TAG = "element"
OUTPUT_TAG = "output"
RANKS_TAG = "ranks"
GROUP_TAG = "group"
SKIPPED_TAG = "skipped"
SUCCESSOR_TAG = "successor"
SEED_TAG = b"seed"
MISSING_FILE_TAG = b"?"

PICK_MARK = ".pick("
"""In the name of a pick, it follows the name of the target that is picked from."""
PICK_VERSION = "1"
"""The `version` of the targets that `Target.pick` makes."""


def pick_name(target: str, entry: object) -> str:
    """What the picked values are stored under. Square brackets would make it the name of a branch."""
    written = ascii(entry).replace("[", "\\x5b").replace("]", "\\x5d")
    return f"{target}{PICK_MARK}{written})"


def positional_name(number: int) -> str:
    """What an argument is called when the name of its parameter is unknown, or must not count."""
    return f"#{number}"


def argument_label(name: str) -> str:
    return f"{_ARGUMENT}{name}`"


def upstream_label(target: str) -> str:
    return f"{_UPSTREAM}{target}`"


def definition_label(name: str) -> str:
    """For a function, class or constant that the code reaches."""
    return f"`{storable(name)}`"


def package_label(name: str) -> str:
    return f"{_PACKAGE}{storable(name)}`"


def variable_label(name: str) -> str:
    return f"{_VARIABLE}{name}`"


def file_label(path: bytes) -> str:
    return shown_as(path)


class PartKind(enum.Enum):
    CODE = enum.auto()
    OPTION = enum.auto()
    WATCH = enum.auto()
    ARGUMENT = enum.auto()
    UPSTREAM = enum.auto()
    PACKAGE = enum.auto()
    VARIABLE = enum.auto()
    NAMED = enum.auto()
    """A file, or a definition in the code."""


class Part(NamedTuple):
    """What a label in a stored recipe stands for."""

    kind: PartKind
    name: str = ""


_FIXED_PARTS = {
    CODE: Part(PartKind.CODE),
    VERSION: Part(PartKind.OPTION, "version"),
    FORMAT: Part(PartKind.OPTION, "format"),
    RANKS: Part(PartKind.OPTION, "ranks"),
    INITIALIZER: Part(PartKind.OPTION, "initializer"),
    WATCH: Part(PartKind.WATCH),
    CONTAINER: Part(PartKind.OPTION, "container"),
    MODULES: Part(PartKind.OPTION, "modules"),
    PYTHON: Part(PartKind.OPTION, "python"),
}


def decode_label(label: str) -> Part:
    if label in _FIXED_PARTS:
        return _FIXED_PARTS[label]
    if label.startswith(_ARGUMENT):
        return Part(PartKind.ARGUMENT, label[len(_ARGUMENT) : -1])
    if label.startswith(_UPSTREAM):
        return Part(PartKind.UPSTREAM, label[len(_UPSTREAM) : -1])
    if label.startswith(_PACKAGE):
        return Part(PartKind.PACKAGE, label[len(_PACKAGE) : -1])
    if label.startswith(_VARIABLE):
        return Part(PartKind.VARIABLE, label[len(_VARIABLE) : -1])
    return Part(PartKind.NAMED, label)
