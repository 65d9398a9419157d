"""Input files that are missing or have moved, and what the user can do about them."""

import os
import shlex
from collections.abc import Mapping

from teamster.pipeline.plan.state import TargetState
from teamster.store.records import Result, branch_of
from teamster.store.tracking import shown_as


def describe_missing(target: TargetState, position: int | None, path: bytes) -> str:
    """`position` is None for a file that all branches share."""
    missing = f"the input {shown_as(path)} does not exist"
    if target.results and (position is None or _was_built_from(target, position, path)):
        return (
            f"{missing}. If it was moved, correct its path and run `teamster accept {shlex.quote(target.name)}`. "
            'If it was archived, .using(rerun="never") keeps the results that were built from it'
        )
    return (
        f"{missing}; relative paths start from {target.context.project.root}. "
        "A tm.File among the arguments is an input: for an output, pass a plain path and return the File; "
        "if another target writes it, pass that target"
    )


def _was_built_from(target: TargetState, position: int, path: bytes) -> bool:
    before = target.earlier.get(target.branch_at(position))
    return before is not None and path in dict(before.sources)


def describe_moves(target: TargetState, old: Mapping[bytes, bytes], new: Mapping[bytes, bytes]) -> list[str]:
    """A sentence with the remedy, if the files have other paths and the same content. Both map paths to digests."""
    gone, come = [path for path in old if path not in new], [path for path in new if path not in old]
    if not gone or not all(new.values()) or sorted(old.values()) != sorted(new.values()):
        return []
    if any(old[path] != new[path] for path in old.keys() & new.keys()):
        return []
    if [old[path] for path in gone] != [new[path] for path in come]:
        return []
    source, destination = os.path.dirname(gone[0]), os.path.dirname(come[0])
    if source == destination:
        source, destination = gone[0], come[0]
    return [
        f"its input moved from {shown_as(source or b'.')} to {shown_as(destination or b'.')}, with the same content. "
        f"If nothing else changed, `teamster accept {shlex.quote(target.name)}` keeps the result"
    ]


class MovedBranches:
    """A branch over a list of files goes by its file's path, so after a move it looks new. This finds its result."""

    def __init__(self, target: TargetState) -> None:
        self._target = target
        present = set(target.branches.ids) if target.branches else set()
        self._gone: dict[tuple[tuple[bytes, bytes], ...], list[Result]] = {}
        for key in target.last_manifest.keys if target.last_manifest else []:
            result = target.results.get(key)
            if result is not None and result.sources and branch_of(key) not in present:
                identity = tuple((os.path.basename(path), digest) for path, digest in result.sources)
                self._gone.setdefault(identity, []).append(result)

    def result_before(self, position: int) -> Result | None:
        """The only one that was made from files with the same names and content. Further axes would leave a doubt."""
        if not self._gone or len(self._target.sources) != 1:
            return None
        files = self._target.element_files(position)
        found = self._gone.get(tuple((os.path.basename(file.path), file.digest) for file in files), [])
        return found[0] if len(found) == 1 else None
