"""Keeping published files true as a run goes on."""

import inspect
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from teamster.display.text import a_few
from teamster.journal.events import Notice
from teamster.journal.log import Journal
from teamster.model.errors import ConfigError, PipelineFailed, TeamsterError
from teamster.model.units import counted
from teamster.pipeline.graph import Graph
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.run import published_files
from teamster.pipeline.run.destinations import (
    BranchStates,
    Destination,
    PathClaims,
    destinations_of,
    folders_above,
    shown_branch,
)
from teamster.pipeline.run.published_uses import paths_returned_by, paths_taken_by
from teamster.store.layout import work_folder_name
from teamster.store.records import UNFINISHED, Published, State, storable
from teamster.store.text_paths import FolderNames
from teamster.store.tracking import FileView, look_at, shown_as

_MAX_LINES = 10
"""Of each kind."""
_REST_BETWEEN_PASSES = 20
"""As a multiple of the time that it takes to find the finished branches."""
_FAILED = (State.FAILED, State.BLOCKED, State.LEFT_OUT)


class Publisher:
    """Owns the published files for the length of one run. It runs in the thread that called `run`.

    A file is written soon after its branch is done. Files that are no longer true are removed when the run ends.
    """

    def __init__(self, context: PlanContext, journal: Journal) -> None:
        self._context = context
        self._store = context.store
        self._project = context.project
        self._journal = journal
        self._errors: dict[str, TeamsterError] = {}
        """By the branch whose files could not all be published."""
        self._changed: dict[str, TargetState] = {}
        self._next_pass = 0.0
        self._handled: dict[tuple[str, bytes], tuple[bytes, float]] = {}
        """For each target and branch id, the key and the time of the result that was published."""
        self._wanted: dict[bytes, Destination] = {}
        self._claims = PathClaims()
        self._obstructed: dict[bytes, Destination] = {}
        """Those that must wait until what was published before has been removed."""
        self._touched: dict[bytes, str] = {}
        """The branch of each path whose content this run has changed."""
        self._new: dict[str, list[str]] = defaultdict(list)
        self._unfinished: list[str] = []
        """The published files of branches that the run did not get to."""
        self._lines: dict[str, list[str]] = defaultdict(list)
        self._linked_into: dict[str, list[bytes]] = defaultdict(list)
        """The published paths that are links into each branch's folder."""
        for record in self._store.published().values():
            self._note_link(record)

    def before_build(self, key: bytes) -> None:
        """The task may write over the files in its `directory`, which must not reach the published ones."""
        if not self._linked_into:
            return
        for path in self._linked_into.pop(work_folder_name(key), ()):
            record, place = self._record_at(path), self._project.absolute(path)
            if record is None or not os.path.exists(place):
                continue
            if record.mode == "link" or published_files.content_of(place, record) != record.digest:
                published_files.put(place, place, "copy")

    def note_changes(self, changed: Iterable[TargetState]) -> None:
        self._changed.update((target.name, target) for target in changed if target.definition.publications)

    def update(self) -> None:
        if self._changed and time.monotonic() >= self._next_pass:
            self._publish_finished(self._changed.values())
            self._changed.clear()

    def finish(self, targets: Mapping[str, TargetState]) -> None:
        publishing = [target for target in targets.values() if target.definition.publications]
        self._publish_finished(publishing)
        self._remove_untrue(targets.values(), {target.name: BranchStates(target) for target in publishing})
        self._publish(self._obstructed.values())
        self._warn_of_users(targets.values())
        for target, paths in self._new.items():
            self._say(f"Published {counted(len(paths), 'file')} of `{target}`: {a_few(paths)}")
        if self._unfinished:
            files = f"{counted(len(self._unfinished), 'published file')} of earlier runs"
            self._say(f"{files} may be out of date: {a_few(self._unfinished)}")
        for kind, lines in self._lines.items():
            for line in lines[:_MAX_LINES]:
                self._say(line, is_warning=kind == "kept")
            if len(lines) > _MAX_LINES:
                self._say(f"{len(lines) - _MAX_LINES:,} more published files were {kind}", is_warning=kind == "kept")

    def raise_errors(self) -> None:
        if self._errors:
            self._say(f"not all files of {a_few(list(self._errors))} were published", is_warning=True)  # for `status`
            raise PipelineFailed(self._describe_errors(), dict(self._errors))

    def report_errors(self) -> None:
        """For a run that has other failures to raise."""
        if self._errors:
            self._journal.write(Notice(text=storable(self._describe_errors(), 20_000), level="error"))

    def _describe_errors(self) -> str:
        lines = [f"  {branch}: {error}" for branch, error in itertools.islice(self._errors.items(), _MAX_LINES)]
        if len(self._errors) > _MAX_LINES:
            lines.append(f"  and {len(self._errors) - _MAX_LINES:,} more")
        return "\n".join([f"{counted(len(self._errors), 'result')} could not be published:", *lines])

    def _warn_of_users(self, targets: Iterable[TargetState]) -> None:
        """Nothing makes a target wait for a file that it takes by its published name."""
        if not self._touched:
            return
        for target in targets:
            for path in paths_taken_by(target):
                published = next((each for each in (path, *folders_above(path)) if each in self._touched), None)
                if published is not None:
                    maker = self._touched[published].partition("[")[0]
                    self._say(
                        f"`{target.name}` takes {shown_as(path)}, which this run has changed, so it may be outdated. "
                        f"To have it wait, pass it the target `{maker}` in place of the published file",
                        is_warning=True,
                    )
                    break

    def _say(self, text: str, is_warning: bool = False) -> None:
        self._journal.write(Notice(text=storable(text), level="warning" if is_warning else "info"))

    def _publish_finished(self, targets: Iterable[TargetState]) -> None:
        start = time.monotonic()
        destinations = [destination for target in targets for destination in self._new_destinations(target)]
        self._next_pass = start + _REST_BETWEEN_PASSES * (time.monotonic() - start)
        self._obstructed.update((each.path, each) for each in destinations if self._is_obstructed(each.path))
        self._publish([each for each in destinations if each.path not in self._obstructed])

    def _is_obstructed(self, path: bytes) -> bool:
        """A new pattern may need a folder where the old one put a file, or the reverse."""
        if self._published_above(path) is not None:
            return True
        return self._record_at(path) is None and os.path.isdir(self._project.absolute(path))

    def _published_above(self, path: bytes) -> bytes | None:
        return next((folder for folder in folders_above(path) if self._record_at(folder)), None)

    def _publish(self, destinations: Iterable[Destination]) -> None:
        pending = []
        for destination in destinations:
            try:
                if self._needs_writing(destination):
                    pending.append(destination)
            except (OSError, TeamsterError) as error:
                self._refuse(destination, error)
        # The records go first, so that after a kill no file of ours is taken for the user's.
        before = {destination.path: self._record_at(destination.path) for destination in pending}
        for destination in pending:
            old = before[destination.path]
            self._store.note_published(replace(self._record_of(destination), previous=old.digest if old else b""))
        if pending:
            self._store.flush()
        written = [destination for destination in pending if self._write(destination, before[destination.path])]
        # Stamping a file that has just changed can take a tick of the clock, so all are written first.
        for destination in written:
            with suppress(OSError):
                self._stamp(destination)

    def _new_destinations(self, target: TargetState) -> list[Destination]:
        found: list[Destination] = []
        for position in target.positions():
            if target.states[position] != State.DONE:
                continue
            result, branch = target.result_at(position), (target.name, target.branch_at(position))
            if self._handled.get(branch) == (result.key, result.built):
                continue
            self._handled[branch] = result.key, result.built
            try:
                found += self._claim(target, position)
            except TeamsterError as error:
                self._errors[shown_branch(target, position)] = error
        return found

    def _claim(self, target: TargetState, position: int) -> list[Destination]:
        result = target.result_at(position)
        if result.spoiled:
            raise TeamsterError(f"its files were not published, since {result.spoiled}. Run again")
        own = list(destinations_of(target, position))
        self._claims.claim(target, position, [destination.path for destination in own])
        if not own and target.listing is None and not self._is_empty(target, position):
            raise ConfigError("its value holds no tm.File to publish; return tm.File(path), and not the path")
        self._wanted.update((destination.path, destination) for destination in own)
        return own

    def _is_empty(self, target: TargetState, position: int) -> bool:
        value = target.result_at(position).value
        if value.place is not None or value.ranks:
            return False
        loaded = self._context.loader.load(value)
        return loaded is None or (isinstance(loaded, list | tuple | dict) and not loaded)

    def _needs_writing(self, destination: Destination) -> bool:
        """Raises `TeamsterError` if it does, and what is there must not be overwritten."""
        record, place = self._record_at(destination.path), self._project.absolute(destination.path)
        digest = destination.file.digest
        if os.path.normpath(destination.file.path) == destination.path:  # the task wrote it there itself
            if record is not None:
                self._forget(record)
            return False
        if above := self._published_above(destination.path):
            raise TeamsterError(
                f"it is inside {shown_as(above)}, which is published too. Change a pattern so that neither is inside "
                "the other"
            )
        if os.path.lexists(place):
            content = published_files.content_of(place, record)
            if record is None:
                if content == digest:  # the user's own file, which stays theirs
                    return False
                raise TeamsterError("it exists, and Teamster did not publish it. Move it away, and run again")
            if content != digest and not self._is_unedited(record, content):
                if record.digest != digest:
                    raise TeamsterError("it was edited, and there is a new result. Move it away, and run again")
                self._lines["kept"].append(
                    f"{shown_as(record.path)} was edited, and is left as it is. Delete it to have it published again"
                )
                return False
            wanted = self._record_of(destination)
            is_same_link = wanted.mode != "symlink" or (wanted.source == record.source and os.path.exists(place))
            if content == digest and record.mode == wanted.mode and is_same_link:
                # A hard link stays one to the file that it was made from.
                kept = replace(wanted, source=record.source, marks=published_files.marks_of(place))
                if kept != record:
                    self._store.note_published(kept)
                return False
        if look_at(self._context.files.freshest(destination.file), self._project) is not FileView.SAME:
            raise TeamsterError(
                f"{shown_as(destination.file.path)} is gone or has changed. To build it again, use `teamster "
                "invalidate`"
            )
        return True

    def _is_unedited(self, record: Published, content: bytes) -> bool:
        place, source = self._project.absolute(record.path), os.fsdecode(record.source)
        is_same = bool(content) and content in (record.digest, record.previous)
        return is_same and published_files.is_of_its_kind(place, record, source)

    def _write(self, destination: Destination, old: Published | None) -> bool:
        place = self._project.absolute(destination.path)
        existed = os.path.lexists(place)
        try:
            published_files.put(self._project.absolute(destination.file.path), place, destination.mode)
        except OSError as error:
            self._store.note_published(old or replace(self._record_of(destination), digest=b""))
            self._refuse(destination, error)
            return False
        if not existed or (old and old.digest != destination.file.digest):
            self._touched[destination.path] = destination.branch
        if not existed:
            self._new[destination.branch.partition("[")[0]].append(storable(os.fsdecode(destination.path)))
        elif old and old.digest != destination.file.digest:
            self._lines["replaced"].append(
                f"Replaced {shown_as(destination.path)}, since `{destination.branch}` has another result"
            )
        return True

    def _stamp(self, destination: Destination) -> None:
        record, file = self._record_of(destination), destination.file
        marks = published_files.marks_of(self._project.absolute(record.path))
        self._store.note_published(replace(record, marks=marks))
        self._note_link(record)
        if record.mode == "link":  # a new link changes the stamp of the stored file, and this spares reading it again
            source = self._project.absolute(file.path)
            changed = os.stat(source).st_ctime_ns
            self._store.note_file(replace(file, marks=published_files.marks_of(source), changed_ns=changed))

    def _refuse(self, destination: Destination, error: Exception) -> None:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        self._errors.setdefault(
            destination.branch, TeamsterError(f"{shown_as(destination.path)} was not published: {reason}")
        )

    def _remove_untrue(self, targets: Collection[TargetState], states: dict[str, BranchStates]) -> None:
        records = filter(None, map(self._record_at, self._store.published()))
        untrue = [(record, reason) for record in records if (reason := self._why_untrue(record, states))]
        if not untrue:
            return
        returned = {path for target in targets for path in paths_returned_by(target)}
        taken = {path for target in targets for path in paths_taken_by(target)}
        for record, reason in untrue:
            # A task now writes the file itself, or the pipeline goes on from it without the target that made it.
            is_in_use = record.target not in states if record.path in taken else record.path in returned
            try:
                if is_in_use:
                    self._release(record)
                else:
                    self._remove(record, reason)
            except OSError as error:
                problem = f"{shown_as(record.path)} is out of date, and cannot be removed: {error.strerror}"
                self._errors.setdefault(record.branch, TeamsterError(problem))

    def _why_untrue(self, record: Published, states: dict[str, BranchStates]) -> str | None:
        wanted = self._wanted.get(record.path)
        if wanted is not None and states[wanted.target].of(wanted.branch) is State.DONE:
            return None
        if record.target not in states:
            return "is no longer published" if self._has_stopped_publishing(record) else None
        state = states[record.target].of(record.branch)
        if state in UNFINISHED:
            self._unfinished.append(storable(os.fsdecode(record.path)))
            return None
        if state is State.DONE and record.branch in self._errors:
            return None
        if state in _FAILED:
            if os.path.exists(self._project.absolute(record.source)):
                return "could not be built"
            self._lines["kept"].append(
                f"{shown_as(record.path)} is out of date, since `{record.branch}` could not be built. "
                "It stays, because it is the only copy"
            )
            return None
        return {None: "is gone", State.SKIPPED: "was skipped"}.get(state, "no longer has it")

    def _has_stopped_publishing(self, record: Published) -> bool:
        """For a target that did not publish in this run."""
        graph = self._context.graph
        if record.file != self._context.origin[1]:
            return False
        if record.target in graph.targets:
            return not graph.targets[record.target].publications
        # It may belong to another pipeline of the same file or notebook.
        others = [inspect.getattr_static(value, "__teamster_graph__", None) for value in graph.namespace.values()]
        return graph.file is not None and not any(
            isinstance(other, Graph) and record.target in other.targets for other in others
        )

    def _remove(self, record: Published, reason: str) -> None:
        place = self._project.absolute(record.path)
        if os.path.lexists(place):
            if self._is_unedited(record, published_files.content_of(place, record)):
                published_files.remove(place, self._folder_above(place))
                self._touched[record.path] = record.branch
                self._lines["removed"].append(f"Removed {shown_as(record.path)}, since `{record.branch}` {reason}")
            else:
                self._lines["kept"].append(
                    f"{shown_as(record.path)} was edited, and is left as it is, though `{record.branch}` {reason}"
                )
                self._release(record)
                return
        self._forget(record)

    def _release(self, record: Published) -> None:
        """Leave a file to the user. A link into the store becomes a copy, since `clean` will no longer spare it."""
        place = self._project.absolute(record.path)
        is_our_link = record.mode == "symlink" and published_files.is_of_its_kind(
            place, record, os.fsdecode(record.source)
        )
        if is_our_link and os.path.exists(place):
            published_files.put(place, place, "copy")
        self._forget(record)

    def _forget(self, record: Published) -> None:
        self._store.note_published(replace(record, digest=b""))

    def _folder_above(self, place: str) -> str | None:
        """The folder of the pattern that a path came from, if the pipeline still has it."""
        folders = {
            os.path.normpath(self._project.absolute(publication.folder))
            for definition in self._context.graph.targets.values()
            for publication in definition.publications
        }
        return max((folder for folder in folders if place.startswith(f"{folder}/")), key=len, default=None)

    def _record_at(self, path: bytes) -> Published | None:
        record = self._store.published().get(path)
        if record is None or not record.digest:
            return None
        # The store of a copied project lists what the original published outside its folder.
        if os.path.isabs(path) and os.path.exists(record.root) and not self._project.is_at(record.root):
            return None
        return record

    def _record_of(self, destination: Destination) -> Published:
        path, target, branch, file, mode = destination
        root = os.fsencode(self._project.root)
        return Published(path, target, branch, file.path, file.digest, mode, self._context.origin[1], root)

    def _note_link(self, record: Published) -> None:
        if record.digest and record.mode != "copy":
            names = FolderNames()
            names.in_path(record.source)
            for name in names.found:
                self._linked_into[name].append(record.path)
