"""Finding a project's runs, and telling whether the driver of one is still there."""

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from teamster.cli.app import DEFAULT_FILE
from teamster.cli.output import remark
from teamster.cli.parameters import GivenParameters
from teamster.journal.folder import RunFolder, cannot_read
from teamster.journal.state import RunState
from teamster.model.config import CONFIG_NAME, DEFAULT_DIRECTORY, load_config
from teamster.model.errors import ConfigError, TeamsterError

if TYPE_CHECKING:
    from teamster.pipeline.definition import Pipeline

_SIGNS = (DEFAULT_FILE, CONFIG_NAME, DEFAULT_DIRECTORY)
"""Of a project's folder."""
_CLOCK_SLACK = 5.0
_LAST_LINE = 200  # bytes: more than a `RunEnded` takes


class Runs:
    """Found without running the pipeline's file, which a program that only uses `Cluster` does not have."""

    def __init__(self, file: Path, directory: Path | None, parameters: GivenParameters | None = None) -> None:
        self._parameters = parameters or GivenParameters()
        if file != DEFAULT_FILE and not file.exists():
            raise ConfigError(f"there is no {file.absolute()}. Name a pipeline's file or a project's folder with -f")
        if directory and not directory.is_dir():
            raise ConfigError(f"--directory: there is no folder {directory.absolute()}")
        here = Path(os.path.abspath(file if file.is_dir() else file.parent))
        self.project = here if directory or file.exists() else _project_above(here)
        self.directory = directory.absolute() if directory else load_config(self.project).directory
        self.file = self.project / (file.name if file.is_file() else DEFAULT_FILE)
        self._may_be_shared = directory is None and self.directory != self.project / DEFAULT_DIRECTORY
        self.folders = [run for run in RunFolder.all_in(self.directory)[::-1] if not self.is_of_another_project(run)]
        """The latest first."""

    def is_of_another_project(self, folder: RunFolder) -> bool:
        return self._may_be_shared and folder.is_of_another_project(self.project)

    @property
    def none_yet(self) -> str:
        return f"no run has been recorded in {self.directory}"

    def named(self, name: str, others: Iterable[RunFolder] = ()) -> RunFolder:
        folders = [*self.folders, *others] if name else []
        found = [folder for folder in folders if folder.name.startswith(name) or folder.key.startswith(name)]
        if len(found) != 1:
            problem = f"{name!r} fits {len(found)} runs" if found else f"there is no run {name!r} in {self.directory}"
            raise ConfigError(f"{problem}; `teamster history` lists them")
        return found[0]

    def live(self) -> list[RunState]:
        """The latest first. Only the latest run can be live without a lease: it may not have needed a job yet."""
        leased = {path.parent for path in self.directory.glob("runs/*/lease.*") if path.name != "lease.free"}
        folders = [folder for place, folder in enumerate(self.folders) if place == 0 or folder.path in leased]
        return [run for run in (read_run(folder) for folder in folders if not _has_ended(folder)) if run.is_live]

    def current(self, name: str | None) -> RunState | None:
        """The named one, or else the latest that is live, or else the latest."""
        if name is not None:
            return read_run(self.named(name))
        if live := self.live():
            return live[0]
        return read_run(self.folders[0]) if self.folders else None

    def each(self, keep_batches: bool = False) -> Iterator[RunState]:
        """The latest first. It passes over those that are closed to this user, and says so."""
        has_told = False
        for folder in self.folders:
            try:
                yield read_run(folder, keep_batches)
            except TeamsterError as error:
                if all(other.is_closed for other in self.folders) or not folder.is_closed:
                    raise
                if not has_told:
                    remark(f"some runs are left out: {error}")
                has_told = True

    def pipeline(self) -> "Pipeline | None":
        """Loading it changes the working directory."""
        if not self.file.is_file() and not any(self._parameters):
            return None
        return self._parameters.load_as_last_run(self.file)


def _project_above(start: Path) -> Path:
    for folder in (start, *start.parents):
        if any(os.path.exists(folder / sign) for sign in _SIGNS):
            return folder
    return start


def read_run(folder: RunFolder, keep_batches: bool = False) -> RunState:
    run = RunState(folder.journal, keep_batches)
    refresh(run)
    return run


def refresh(run: RunState) -> None:
    try:
        run.catch_up()
        if run.is_live and not _driver_lives(run):
            run.catch_up()  # it may have ended in good order just now
            if run.is_live:
                run.end("died")
    except OSError as error:
        raise TeamsterError(cannot_read(run.journal, error)) from None


def _has_ended(folder: RunFolder) -> bool:
    """Looks at the last line only, which saves reading a long journal twice."""
    try:
        with folder.journal.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _LAST_LINE, 0))
            return b'\n{"event":"RunEnded"' in file.read()
    except OSError:
        return True


def _driver_lives(run: RunState) -> bool:
    import psutil

    from teamster.fleet import leases
    from teamster.journal.lease import EXPIRY, clock_of

    start, held = run.start, list(run.journal.parent.glob("lease.*"))
    if not start.pid:  # the journal is empty: the run is just starting, or its disk is full
        return any(map(leases.is_live, held)) or time.time() - run.journal.stat().st_mtime < _CLOCK_SLACK
    for lease in held:
        holder = leases.holder_of(lease)
        if holder and (holder.pid, holder.host) == (start.pid, start.host):
            return leases.is_live(lease)
    if start.host != os.uname().nodename:
        return clock_of(run.journal.parent) - run.journal.stat().st_mtime < EXPIRY
    try:
        process = psutil.Process(start.pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < start.time + _CLOCK_SLACK
    except psutil.Error:
        return False
