"""Deleting the files of targets with `temporary=True`, once all that uses them is built."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.branching import UNMATCHED
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.state import UP_TO_DATE, TargetState
from teamster.pipeline.run.progress import Reporter
from teamster.protocol.task_folders import remove_folder
from teamster.store.layout import inside_work_folder, work_folder_name
from teamster.store.records import Result, State, TrackedFile, Value
from teamster.store.references import folders_named_by
from teamster.store.text_paths import FolderNames
from teamster.store.tracking import shown_as

_REST_BETWEEN_PASSES = 20
"""As a multiple of the time that a pass takes."""
_LARGEST_SEARCHED = 16 * 2**20
_CLOCK_TICK = 0.02
"""File times may lag the clock by so many seconds."""


class _Candidate(NamedTuple):
    target: str
    file: TrackedFile
    folder: str
    """The name of the branch's folder that it is in, if any."""


class TemporaryFileRemover:
    """Owns the list of the temporary files that still exist. It runs in the thread that called `run`."""

    def __init__(self, context: PlanContext, reporter: Reporter) -> None:
        self._context = context
        self._reporter = reporter
        self._candidates: dict[bytes, _Candidate] = {}
        self._users: dict[str, list[TargetDefinition]] = defaultdict(list)
        """In the whole pipeline, of which a run may be a part."""
        self._searched: set[tuple[bytes, float]] = set()
        self._referrers: dict[str, str] = {}
        """For each folder or real path that a result leads to other than by passing a File along, that branch."""
        self._warned: set[str] = set()
        self._next_pass = 0.0

    def update(self, planner: Planner, is_last: bool = False) -> None:
        start = time.monotonic()
        if start < self._next_pass and not is_last:
            return
        made, planner.temporary_files.made = planner.temporary_files.made, []
        for target, position in made:
            self._add(target, position)
        if not self._candidates:
            return
        if not self._users:
            for definition in self._context.graph.select(()):
                for upstream in definition.upstream():
                    self._users[upstream.name].append(definition)
        unused = self._candidates.keys() - self._in_use(planner.targets)
        self._next_pass = start + _REST_BETWEEN_PASSES * (time.monotonic() - start)
        if unused:
            self._context.store.flush()
            for path in unused:
                self._remove(self._candidates.pop(path))
            self._context.files.look_again()

    def _add(self, target: TargetState, position: int) -> None:
        result = target.result_at(position)
        for file in result.value.files:
            path = os.path.normpath(self._context.project.absolute(file.path))
            if not os.path.lexists(path):
                continue
            if folder := _own_folder(path, result):
                self._candidates[file.path] = _Candidate(target.name, file, folder)
            elif any(given.digest == file.digest for given in (*target.files, *target.element_files(position))):
                continue  # it only passes this one along
            elif _was_written_by(path, result):
                self._candidates[file.path] = _Candidate(target.name, file, "")
            elif result.key in self._context.built:
                self._keep(target.name, file, "its task may not have made it. Write it in tm.context().output")

    def _in_use(self, targets: Mapping[str, TargetState]) -> set[bytes]:
        in_use: set[bytes] = set()
        holders = {candidate.target for candidate in self._candidates.values()}
        in_use.update(path for path, candidate in self._candidates.items() if not self._users[candidate.target])
        for holder in targets.values():  # each comes after those that it uses
            is_user = any(upstream.name in holders for upstream in holder.upstream)
            if not is_user and holder.name not in holders:
                continue
            done = [position for position, state in enumerate(holder.states) if state == State.DONE]
            if is_user:
                for position in done:
                    self._search(holder, position)
            held = self._candidates.keys() & _paths_of(holder, done)
            if not held:
                continue
            holders.add(holder.name)
            if holder.definition.publications:
                in_use |= held
            for user in self._users[holder.name]:
                needed = _needed_by(targets.get(user.name), holder)
                in_use |= held if needed is None else needed
        return in_use

    def _search(self, user: TargetState, position: int) -> None:
        """A path as text, or a link, would lead nowhere after the deletion, and nothing would make the file again."""
        result = user.result_at(position)
        if result.used_no_path or (result.key, result.built) in self._searched:
            return
        self._searched.add((result.key, result.built))
        passed, others = FolderNames(), []
        for file in result.value.files:
            # One that is gone may be made again under the same path.
            if file.path in self._candidates or not os.path.lexists(self._context.project.absolute(file.path)):
                passed.in_path(file.path)
            else:
                others.append(file)
        own_files = tuple(others)
        value = replace(result.value, files=own_files)
        if value.place and value.place.size > _LARGEST_SEARCHED:
            value = Value(b"", files=own_files)
        named = folders_named_by(replace(result, value=value), self._context.loader) - passed.found
        named -= {result.output, work_folder_name(result.key)}
        named.update(os.path.realpath(self._context.project.absolute(file.path)) for file in own_files)
        self._referrers.update(dict.fromkeys(named, user.name_at(position)))

    def _remove(self, candidate: _Candidate) -> None:
        target, file, folder = candidate
        path = os.path.normpath(self._context.project.absolute(file.path))
        if referrer := self._referrers.get(folder or os.path.realpath(path)):
            return self._keep(target, file, f"`{referrer}` links to it or holds its path. Pass the tm.File along")
        try:
            if not folder and self._context.files.current(file.path, file) is None:
                return None
            if not folder and self._context.digest_at(file.path) != file.digest:
                return self._keep(target, file, "it has changed since it was built")
            if os.path.isdir(path) and not os.path.islink(path):
                remove_folder(path)
            else:
                os.unlink(path)
            self._context.deleted.add(file.path)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._keep(target, file, f"it cannot be deleted: {error.strerror}")

    def _keep(self, target: str, file: TrackedFile, reason: str) -> None:
        if target not in self._warned:
            self._warned.add(target)
            self._reporter.warned(target, target, f"the temporary file {shown_as(file.path)} is kept, since {reason}")


def _own_folder(path: str, result: Result) -> str | None:
    """The folder of a result's own that a path is in. A path that leaves it through a symbolic link is in none."""
    if (rest := inside_work_folder(path)) is None:
        return None
    folder = path.removesuffix(rest).rstrip("/")
    name = os.path.basename(folder)
    if name not in (result.output, work_folder_name(result.key), work_folder_name(result.origin)):
        return None
    expected = os.path.normpath(os.path.join(os.path.realpath(folder), os.path.dirname(rest)))
    return name if not rest or os.path.realpath(os.path.dirname(path)) == expected else None


def _was_written_by(path: str, result: Result) -> bool:
    """Elsewhere than in its own folders, a directory may hold anybody's files, so only a plain file qualifies."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    is_recent = bool(result.started) and result.started - _CLOCK_TICK <= status.st_mtime <= result.built + _CLOCK_TICK
    return stat.S_ISREG(status.st_mode) and is_recent


def _paths_of(target: TargetState, positions: Iterable[int]) -> set[bytes]:
    done = [position for position in positions if target.states[position] == State.DONE]
    return {file.path for position in done for file in target.result_at(position).value.files}


def _needed_by(user: TargetState | None, holder: TargetState) -> set[bytes] | None:
    """The files of `holder` that the unbuilt branches of `user` will be given. None if that may be any of them."""
    if user is None or not user.expanded:
        return set() if user is not None and user.outcome is State.SKIPPED else None
    unbuilt = [position for position, state in enumerate(user.states) if state not in UP_TO_DATE]
    if not unbuilt:
        return set()
    if not holder.branched or holder.name in user.definition.needed_whole() or any(map(user.is_stand_in, unbuilt)):
        return None
    positions: set[int] = set()
    for source in user.sources:
        if source.streams_from == holder.name:
            elements = {source.element_for(position) for position in unbuilt}
            if UNMATCHED in elements or any(map(source.branches.is_stand_in, elements)):
                return None
            for element in elements:
                positions.update(source.upstream_positions(element))
    return _paths_of(holder, positions)
