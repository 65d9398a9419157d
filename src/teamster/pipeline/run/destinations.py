"""Which published files a plan calls for, and why the others are no longer true."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from teamster.model.errors import ConfigError
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.publication import Publication
from teamster.store.records import State, TrackedFile, storable
from teamster.store.tracking import shown_as


class Destination(NamedTuple):
    path: bytes
    """Relative to the project, if it is inside."""
    target: str
    branch: str
    file: TrackedFile
    mode: str


def shown_branch(target: TargetState, position: int) -> str:
    """A pick's branch goes by the name of the target that it is picked from."""
    return target.definition.shown.name + target.name_at(position).removeprefix(target.name)


def _path(target: TargetState, position: int, publication: Publication, name: str) -> bytes:
    context, shown = target.context, target.definition.shown.name
    if not target.branched and publication.uses("key"):
        raise ConfigError(f"`{shown}` has no branches, so publish({publication.pattern!r}) has no key to fill in")
    path = publication.path_for(shown, target.key_at(position), name, context.project)
    for own in (context.store.layout.path, context.store.layout.directory / "runs"):
        if f"{path}/".startswith(f"{own}/"):
            raise ConfigError(f"`{shown}`: publish({publication.pattern!r}) leads into {own}; choose another folder")
    return os.fsencode(context.project.relative(path))


def folders_above(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


class _Owner(NamedTuple):
    target: str
    branch: str
    branch_id: bytes
    """Two branches may have one name, as those with the keys 1 and "1" do."""


class PathClaims:
    """Owns the paths that branches are to be published as. No two may be the same, and none may be inside another."""

    def __init__(self) -> None:
        self._owners: dict[bytes, _Owner] = {}
        self._path_inside: dict[bytes, bytes] = {}
        """For each folder, one of the claimed paths in it."""

    def claim(self, target: TargetState, position: int, paths: list[bytes]) -> None:
        """Raises `ConfigError` for a collision. A branch that is built again may claim its paths again."""
        owner = _Owner(target.name, shown_branch(target, position), target.branch_at(position))
        if len(set(paths)) < len(paths):
            twice, _ = Counter(paths).most_common(1)[0]
            raise ConfigError(
                f"two files of `{owner.branch}` would both be published as {shown_as(twice)}. "
                "Put {name} in the pattern and give them different names, or publish each with .pick(...)"
            )
        for path in paths:
            if (other := self._owners.get(path, owner)) != owner:
                raise ConfigError(
                    f"`{other.branch}` and `{owner.branch}` would both be published as {shown_as(path)}. "
                    "Put more of what tells them apart in the pattern: {key}, {key[0]}, {target} or {name}"
                )
            if inner := self._path_inside.get(path):
                raise _nesting(self._owners[inner].branch, inner, owner.branch, path)
            for folder in folders_above(path):
                if folder in self._owners:
                    raise _nesting(owner.branch, path, self._owners[folder].branch, folder)
            self._owners[path] = owner
            self._path_inside.update(dict.fromkeys(folders_above(path), path))


def _nesting(inner_branch: str, inner: bytes, outer_branch: str, outer: bytes) -> ConfigError:
    return ConfigError(
        f"`{inner_branch}` would be published as {shown_as(inner)}, inside {shown_as(outer)}, which is published for "
        f"`{outer_branch}`. Change a pattern so that neither is inside the other"
    )


def check_known_destinations(targets: Iterable[TargetState]) -> None:
    """Raise `ConfigError` for the collisions that the keys alone show."""
    claims = PathClaims()
    for target in targets:
        publications = target.definition.publications
        if not publications:
            continue
        for position in target.positions() if target.branched else [0]:
            if target.is_stand_in(position):
                continue
            # All are filled in, since a pattern may not suit the key.
            paths = {publication: _path(target, position, publication, "name") for publication in publications}
            known = [path for publication, path in paths.items() if not publication.uses("name")]
            claims.claim(target, position, known)


def destinations_of(target: TargetState, position: int) -> Iterator[Destination]:
    """For a branch that is done."""
    files = target.files if target.listing is not None else target.result_at(position).value.files
    branch = shown_branch(target, position)
    for publication in target.definition.publications:
        for file in files:
            name = os.path.basename(os.path.normpath(os.fsdecode(file.path)))
            path = _path(target, position, publication, name)
            yield Destination(path, target.name, branch, file, publication.mode)


def files_to_publish(targets: Iterable[TargetState]) -> list[str]:
    """The published paths of finished branches at which there is nothing, so that a run would write them."""
    paths = []
    for target in targets:
        if not target.definition.publications:
            continue
        for position in target.positions():
            if target.states[position] == State.DONE:
                paths += [
                    storable(os.fsdecode(destination.path))
                    for destination in destinations_of(target, position)
                    if not os.path.lexists(target.context.project.absolute(destination.path))
                ]
    return paths


class BranchStates:
    """How the branches of a target stand at the end of a run, by name."""

    def __init__(self, target: TargetState) -> None:
        self._target = target
        self._states: dict[str, State] = {}
        self._unknown: dict[str, State] = {}
        """For each stand-in, how the names of the branches that it hides begin."""
        for position in target.positions():
            name, state = shown_branch(target, position), State(target.states[position])
            if target.is_stand_in(position):
                self._unknown[name.rstrip("*,]")] = state
            elif self._states.get(name) is not State.DONE:  # two branches may have one name
                self._states[name] = state

    def of(self, branch: str) -> State | None:
        """None if it is gone."""
        if not self._target.expanded:
            return self._target.outcome or State.WAITING
        if branch in self._states:
            return self._states[branch]
        starts = [branch[:end] for end, character in enumerate(branch) if character == ","]
        starts += [branch[:-1], branch[: branch.find("[") + 1]]
        return next((self._unknown[start] for start in starts if start in self._unknown), None)
