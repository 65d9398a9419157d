"""What a fingerprint is made of: things with a digest each, that lead to other things."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from xxhash import xxh3_128_digest

from teamster.fingerprint.modules import Module
from teamster.values.expected import ImportValue
from teamster.values.files import File


@dataclass(eq=False)
class CodeNode:
    """A function, a variable or a value. Its digests cover only itself; what it uses is in `edges`."""

    parts: list[tuple[str, bytes]] = field(default_factory=list)
    edges: set[CodeNode] = field(default_factory=set)
    files: set[File] = field(default_factory=set)
    import_values: set[ImportValue] = field(default_factory=set)
    unproven: set[Module] = field(default_factory=set)  # see `Expectations.unproven`
    picks_code_at_run_time: bool = False
    untracked: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    guessed: bool = False  # made from the source alone, where a live value could tell more
    build: Callable[[CodeNode], None] | None = None  # fills in the rest when it is first reached

    def absorb(self, other: CodeNode) -> None:
        """Add everything of another node except its digests."""
        self.edges |= other.edges
        self.files |= other.files
        self.import_values |= other.import_values
        self.unproven |= other.unproven
        self.picks_code_at_run_time |= other.picks_code_at_run_time
        self.untracked |= other.untracked
        self.packages |= other.packages
        self.guessed |= other.guessed


class CodeGraph:
    """Owns one node for each key. A node is built when a fingerprint first reaches it."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, CodeNode] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._nodes

    def node(self, key: Hashable, build: Callable[[CodeNode], None]) -> CodeNode:
        if key not in self._nodes:
            self._nodes[key] = CodeNode(build=build)
        return self._nodes[key]


def reach(starts: Iterable[CodeNode]) -> CodeNode:
    """Everything that some nodes lead to, as one node with one part for each name, in order."""
    whole = CodeNode()
    digests: dict[str, set[bytes]] = {}
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if node.build:
            node.build(node)
            node.build = None
        for name, digest in node.parts:
            digests.setdefault(name, set()).add(digest)
        whole.absorb(node)
        waiting += node.edges - seen
        seen |= node.edges
    whole.edges.clear()
    whole.parts = [(name, combine(sorted(digests[name]))) for name in sorted(digests)]
    return whole


def combine(pieces: Iterable[bytes | str]) -> bytes:
    encoded = (piece if isinstance(piece, bytes) else piece.encode(errors="surrogatepass") for piece in pieces)
    return xxh3_128_digest(b"".join(b"%d:%b" % (len(piece), piece) for piece in encoded))
