"""Taking what jobs have built into the store, and dealing with what does not show or is damaged."""

import os
import time
from collections.abc import Collection

from msgspec import msgpack
from msgspec.structs import replace

from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.file_cache import Unhashed
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.build import MissingInput, join_ranks, speaks_for_all_ranks
from teamster.pipeline.remote.provenance import with_all_ranks
from teamster.pipeline.run.progress import Reporter
from teamster.store.lag import lag_left, longest_lag, wait_for
from teamster.store.records import Result, TrackedFile, encode
from teamster.store.tracking import FileView, shown_as, stamp_at
from teamster.store.value_files import DamagedValue, Writer
from teamster.values.mounts import is_on_local_disk

REPAIRABLE = (DamagedValue, MissingInput)
_USUAL_LAG = 3.0
_decode_result = msgpack.Decoder(Result).decode


class ResultRecorder:
    """Adds the results of one run to the store. It runs in the thread that called `run`."""

    def __init__(self, context: PlanContext, reporter: Reporter) -> None:
        self._context = context
        self._store = context.store
        self._unseen_since: dict[tuple[str, int], float] = {}
        self._looked_for_local: set[str] = set()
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
                if not file.temporary and (timeout := lag_left(result.built, longest_lag())):
                    self._await_output(file, timeout)

    def keep(self, target: TargetState, encoded: bytes | list[bytes]) -> Result:
        """`encoded` is what a slot returned, or each rank of a gang."""
        if isinstance(encoded, bytes):
            result = _decode_result(encoded)
        else:
            by_rank = [_decode_result(part) for part in encoded]
            result = by_rank[0] if speaks_for_all_ranks(target.definition.function) else join_ranks(by_rank)
            result = with_all_ranks(result, by_rank)
        if result.targets_read:
            result = self._with_code_read(result)
        if target.options["storage"] == "driver":
            with Writer(self._store.layout, f"{self._store.token}-driver") as writer:
                result = writer.move(result, lambda value: None if value.place else value.data)
                writer.record(target.name, encode(result))
        for value in result.values():
            if value.place and value.place.segment.startswith(self._store.token):
                self.segments.add(value.place.segment)
        self._store.add(target.name, result)
        return result

    def _with_code_read(self, result: Result) -> Result:
        """A value from `tm.read` brings code with it, which only the driver can fingerprint."""
        try:
            reads = [replace(read, code=read.code or self._context.code_read_by(read)) for read in result.targets_read]
        except Unhashed:  # the next run builds it again
            return result
        return replace(result, targets_read=tuple(reads))

    def first_unseen(self, target: TargetState, position: int, result: Result) -> str | None:
        """A file of the result that this machine does not see yet."""
        context = self._context
        for value in result.values():
            if value.place and not value.place.segment:
                path = self._store.layout.file_of(value.place)
                if not os.path.exists(path):
                    return path
        for file in result.value.files:
            view = context.files.see_output(file)
            if view is FileView.BEHIND and not file.temporary:
                path = context.project.absolute(file.path)
                self._warn_if_local(target, position, path)
                return path
            if view is FileView.CHANGED:
                problem = f"{shown_as(file.path)} changed after it was returned; does another task write it too?"
                self._reporter.warned(target.name, target.name_at(position), problem)
        return None

    def _warn_if_local(self, target: TargetState, position: int, path: str) -> None:
        """Say early what the wait for a file will probably end in. One that merely lags shows in a moment."""
        waited = time.monotonic() - self._unseen_since.setdefault((target.name, position), time.monotonic())
        if waited > _USUAL_LAG and target.name not in self._looked_for_local:
            self._looked_for_local.add(target.name)
            if is_on_local_disk(path):
                problem = (
                    f"it has run, but its output {path} does not show on {os.uname().nodename}. That folder is on "
                    "this machine's own disk, so jobs probably cannot see it. Write to tm.context().output instead"
                )
                self._reporter.warned(target.name, target.name_at(position), problem)

    def repair(self, key: bytes, upstream: list[TargetState], error: BaseException) -> bool:
        """Have whatever made a damaged value or a deleted file built again, once. True if the task `key` may retry."""
        if not isinstance(error, REPAIRABLE):
            return False
        lost = error.checksum if isinstance(error, DamagedValue) else error.path
        if lost not in self._lost:
            fix = self._spoil if isinstance(error, DamagedValue) else self._unbuild
            for target in upstream:
                for result in target.stored_results():
                    fix(target, result, lost)
        if lost not in self._lost or (key, lost) in self._retried:
            return False
        self._retried.add((key, lost))
        self._context.plan_again = True
        return True

    def _spoil(self, target: TargetState, result: Result, checksum: bytes) -> None:
        """What this run has just stored is not damaged: the job cannot see it."""
        damaged = any(value.place and value.place.checksum == checksum for value in result.values())
        if damaged and result.key not in self._context.built:
            self._store.add(target.name, replace(result, spoiled="its stored value is damaged"))
            self._reporter.warned(target.name, target.name, "a stored value is damaged, and is built again")
            self._lost.add(checksum)

    def _unbuild(self, target: TargetState, result: Result, path: bytes) -> None:
        """The next plan then looks at the result's files, as it would at an earlier run's."""
        if any(file.path == path for file in result.value.files) and not stamp_at(path, self._context.project):
            self._context.built.discard(result.key)
            problem = f"{shown_as(path)} was deleted while a task still needed it, and is built again"
            self._reporter.warned(target.name, target.name, problem)
            self._lost.add(path)

    def warn_of_hidden_dependencies(self, targets: Collection[TargetState]) -> None:
        """A file that one target wrote and another names by its path: nothing made the second wait for the first."""
        makers = [target for target in targets if target.built and target.listing is None]
        written = {file.path: (target, file) for target in makers for file in target.outputs}
        if not written:
            return
        for target in targets:
            for used in target.named_files():
                maker, file = written.get(used.path, (target, used))
                if maker is not target and file.digest != used.digest:
                    problem = (
                        f"it took {shown_as(used.path)} as it was before `{maker.name}` wrote it, so it is outdated. "
                        f"To have it wait, pass it the target `{maker.name}` in place of the file"
                    )
                    self._reporter.warned(target.name, target.name, problem)

    def _await_output(self, file: TrackedFile, timeout: float) -> None:
        files = self._context.files
        wait_for(
            lambda: files.see_output(file) is not FileView.BEHIND, self._context.project.absolute(file.path), timeout
        )
