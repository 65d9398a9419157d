"""Choosing branches by a pattern, as in `call[A,*]`."""

import re

_ESCAPED_STAR = "\\*"
_WILDCARD = re.compile(r"(?<!\\)\*")


def tidy_label(label: str) -> str:
    """`('A', 1)`, as Python prints a key, becomes the label `A,1`."""
    return ",".join(part.strip().strip("'\"") for part in label.strip().strip("()").split(","))


class BranchPattern:
    """What stands between the brackets of a name. `*` matches any text, and `\\*` is the character itself."""

    def __init__(self, text: str) -> None:
        self.has_wildcard = _WILDCARD.search(text) is not None
        self._spellings = [
            [piece.replace(_ESCAPED_STAR, "*") for piece in _WILDCARD.split(spelling)]
            for spelling in dict.fromkeys([text, tidy_label(text)])
        ]

    def matches(self, label: str) -> bool:
        return any(_matches(pieces, label) for pieces in self._spellings)

    def may_match(self, unknown: str) -> bool:
        """Whether it could match one of the branches, not yet known, that a label such as `A,*` stands for."""
        start, star, _ = unknown.partition("*")
        if not star:
            return self.matches(unknown)
        firsts = [pieces[0] for pieces in self._spellings]
        return any(first.startswith(start) or (self.has_wildcard and start.startswith(first)) for first in firsts)


def _matches(pieces: list[str], label: str) -> bool:
    """Whether the label is the pieces with any text between them."""
    if len(pieces) == 1:
        return label == pieces[0]
    first, *middle, last = pieces
    start, end = len(first), len(label) - len(last)
    if start > end or not label.startswith(first) or not label.endswith(last):
        return False
    for piece in middle:
        start = label.find(piece, start, end)
        if start < 0:
            return False
        start += len(piece)
    return True
