"""Which published files a plan calls for, and why the others are no longer true."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from teamster.model.errors import ConfigError
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.publication import Publication
from teamster.store.records import State, TrackedFile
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
    path = publication.path_for(shown, target.key_at(position), name, context.project)
    for own in (context.store.layout.path, context.store.layout.directory / "runs"):
        if f"{path}/".startswith(f"{own}/"):
            raise ConfigError(f"`{shown}`: publish({publication.pattern!r}) leads into {own}; choose another folder")
    return os.fsencode(context.project.relative(path))


def collision(path: bytes, first: str, second: str) -> ConfigError:
    if first == second:
        return ConfigError(
            f"two files of `{first}` would both be published as {shown_as(path)}. "
            "Put {name} in the pattern and give them different names, or publish each with .pick(...)"
        )
    return ConfigError(
        f"`{first}` and `{second}` would both be published as {shown_as(path)}. "
        "Put more of what tells them apart in the pattern: {key}, {key[0]}, {target} or {name}"
    )


def check_known_destinations(targets: Iterable[TargetState]) -> None:
    """Raise `ConfigError` for the collisions that the keys alone show."""
    owners: dict[bytes, str] = {}
    for target in targets:
        if not target.definition.publications:
            continue
        positions = target.positions() if target.branched else [0]
        for position in positions:
            if target.is_stand_in(position):
                continue
            for publication in target.definition.publications:
                path, branch = _path(target, position, publication, "name"), shown_branch(target, position)
                if publication.uses("name"):
                    continue
                if path in owners:
                    raise collision(path, owners[path], branch)
                owners[path] = branch


def destinations_of(target: TargetState, position: int) -> Iterator[Destination]:
    """For a branch that is done."""
    files = target.files if target.listing is not None else target.result_at(position).value.files
    branch = shown_branch(target, position)
    for publication in target.definition.publications:
        for file in files:
            name = os.path.basename(os.path.normpath(os.fsdecode(file.path)))
            yield Destination(_path(target, position, publication, name), target.name, branch, file, publication.mode)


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
            else:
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
