"""Taking what jobs have built into the store, and dealing with what does not show or is damaged."""

import os
from collections.abc import Collection

from msgspec import msgpack
from msgspec.structs import replace

from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.build import MissingInput, join_ranks, speaks_for_all_ranks
from teamster.pipeline.run.progress import Reporter
from teamster.store.lag import lag_left, longest_lag, wait_for
from teamster.store.records import Result, TrackedFile, encode
from teamster.store.tracking import Sight, shown_as, stamp_at
from teamster.store.value_files import DamagedValue, Writer

REPAIRABLE = (DamagedValue, MissingInput)
_decode_result = msgpack.Decoder(Result).decode


class ResultRecorder:
    def __init__(self, session: PlanContext, reporter: Reporter) -> None:
        self._session = session
        self._store = session.store
        self._reporter = reporter
        self._lost: set[bytes] = set()
        """The checksums and paths of what is being built again."""
        self._retried: set[tuple[bytes, bytes]] = set()
        self.segments: set[str] = set()
        """Those of this run that hold values."""

    def take_in(self) -> None:
        """Add what jobs stored after their driver died. The files of the latest may take a while to show."""
        for result in self._store.take_in():
            for file in result.value.files:
                if not file.temporary and (patience := lag_left(result.built, longest_lag())):
                    self._await_output(file, patience)

    def keep(self, node: TargetState, encoded: bytes | list[bytes]) -> Result:
        """`encoded` is what a slot returned, or each rank of a gang."""
        if isinstance(encoded, bytes):
            result = _decode_result(encoded)
        else:
            by_rank = [_decode_result(part) for part in encoded]
            result = by_rank[0] if speaks_for_all_ranks(node.target._function) else join_ranks(by_rank)
        if node.options["storage"] == "driver":
            with Writer(self._store.layout, f"{self._store.token}-driver") as writer:
                result = writer.move(result, lambda value: None if value.place else value.data)
                writer.record(node.name, encode(result))
        for value in result.values():
            if value.place and value.place.segment.startswith(self._store.token):
                self.segments.add(value.place.segment)
        self._store.add(node.name, result)
        return result

    def first_unseen(self, node: TargetState, position: int, result: Result) -> str | None:
        """A file of the result that this machine does not see yet."""
        session = self._session
        for value in result.values():
            if value.place and not value.place.segment:
                path = self._store.layout.file_of(value.place)
                if not os.path.exists(path):
                    return path
        for file in result.value.files:
            sight = session.files.see_output(file)
            if sight is Sight.BEHIND and not file.temporary:
                return session.project.absolute(file.path)
            if sight is Sight.CHANGED:
                problem = f"{shown_as(file.path)} changed after it was returned; does another task write it too?"
                self._reporter.warned(node.name, node.name_at(position), problem)
        return None

    def repair(self, victim: bytes, suspects: list[TargetState], error: BaseException) -> bool:
        """Have whatever made a damaged value or a deleted file built again, once. True if its victim may try again."""
        if not isinstance(error, REPAIRABLE):
            return False
        lost = error.checksum if isinstance(error, DamagedValue) else error.path
        if lost not in self._lost:
            mend = self._spoil if isinstance(error, DamagedValue) else self._unbuild
            for node in suspects:
                for result in [node.results[key] for key in node.keys if key in node.results]:
                    mend(node, result, lost)
        if lost not in self._lost or (victim, lost) in self._retried:
            return False
        self._retried.add((victim, lost))
        self._session.walk_again = True
        return True

    def _spoil(self, node: TargetState, result: Result, checksum: bytes) -> None:
        """What this run has just stored is not damaged: the job cannot see it."""
        damaged = any(value.place and value.place.checksum == checksum for value in result.values())
        if damaged and result.key not in self._session.built:
            self._store.add(node.name, replace(result, spoiled="its stored value is damaged"))
            self._reporter.warned(node.name, node.name, "a stored value is damaged, and is built again")
            self._lost.add(checksum)

    def _unbuild(self, node: TargetState, result: Result, path: bytes) -> None:
        """The next walk then looks at the result's files, as it would at an earlier run's."""
        if any(file.path == path for file in result.value.files) and not stamp_at(path, self._session.project):
            self._session.built.discard(result.key)
            problem = f"{shown_as(path)} was deleted while a task still needed it, and is built again"
            self._reporter.warned(node.name, node.name, problem)
            self._lost.add(path)

    def warn_of_hidden_dependencies(self, nodes: Collection[TargetState]) -> None:
        """A file that one target wrote and another names by its path: nothing made the second wait for the first."""
        makers = [node for node in nodes if node.built and node.listing is None]
        written = {file.path: (node, file) for node in makers for file in node.outputs}
        for node in nodes if written else ():
            for used in node.named_files():
                maker, file = written.get(used.path, (node, used))
                if maker is not node and file.digest != used.digest:
                    problem = (
                        f"it took {shown_as(used.path)} as it was before `{maker.name}` wrote it, so it is outdated. "
                        f"To have it wait, pass it the target `{maker.name}` in place of the file"
                    )
                    self._reporter.warned(node.name, node.name, problem)

    def _await_output(self, file: TrackedFile, patience: float) -> None:
        files = self._session.files
        wait_for(
            lambda: files.see_output(file) is not Sight.BEHIND, self._session.project.absolute(file.path), patience
        )
