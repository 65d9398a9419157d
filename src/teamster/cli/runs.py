"""Finding a project's runs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from teamster.cli.app import DEFAULT_FILE
from teamster.cli.output import remark
from teamster.cli.parameters import GivenParameters
from teamster.journal.folder import RunFolder
from teamster.journal.state import RunState
from teamster.model.config import CONFIG_NAME, DEFAULT_DIRECTORY, load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.runs.handle import named_run
from teamster.runs.liveness import has_ended, read_run

if TYPE_CHECKING:
    from teamster.pipeline.definition import Pipeline

_PROJECT_MARKERS = (DEFAULT_FILE, CONFIG_NAME, DEFAULT_DIRECTORY)


class Runs:
    """A project's runs. They are found without running the pipeline's file, since there may be none."""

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

    @property
    def no_project(self) -> str:
        return f"there is no {self.file}, and {self.none_yet}. Go to the project's folder, or use -f"

    def named(self, name: str, others: Iterable[RunFolder] = ()) -> RunFolder:
        return named_run(name, [*self.folders, *others], self.directory)

    def live(self) -> list[RunState]:
        """The latest first. Only the latest run can be live without a lease: it may not have needed a job yet."""
        leased = {path.parent for path in self.directory.glob("runs/*/lease.*") if path.name != "lease.free"}
        leased |= {path.parent for path in self.directory.glob("runs/*/driver.*")}
        folders = [folder for place, folder in enumerate(self.folders) if place == 0 or folder.path in leased]
        return [run for run in (read_run(folder) for folder in folders if not has_ended(folder)) if run.is_live]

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
        if any(os.path.exists(folder / marker) for marker in _PROJECT_MARKERS):
            return folder
    return start
