"""`tm.Run`."""

import math
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from teamster.journal.folder import RunFolder
from teamster.journal.state import Outcome, RunState
from teamster.model.config import folders_to_search, load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.units import format_time, parse_time
from teamster.runs.liveness import refresh
from teamster.values.project import file_of

_LONGEST_PAUSE = 1.0


class Run:
    """A run, seen through its folder. It works in any process and on any host that shares the project.

    Args:
        id: What `teamster history` shows, or the start of it. Without it, the latest run.
        root: The project's folder. Without it, that of the running script, or else the nearest at or above the
            working directory that has had a run.

    Example:
        run = pipeline.run(detach=True)
        tm.Run(run.id).wait()
    """

    def __init__(self, id: str | None = None, root: str | os.PathLike[str] | None = None) -> None:
        self._folder = _find(id, root)
        self._journal = RunState(self._folder.journal)

    @property
    def id(self) -> str:
        """Its name, which commands such as `teamster attach` take."""
        return self._folder.name

    @property
    def state(self) -> Outcome:
        """One of "running", "finished", "failed", "interrupted" and "died". It is running while a driver is queued."""
        refresh(self._journal)
        return self._journal.outcome

    def wait(self, timeout: float | str | None = None) -> Outcome:
        """Wait for the run to end, and return its state. Ctrl-C leaves it going.

        Args:
            timeout: Seconds, or a time such as "10m", after which `TimeoutError` is raised.

        Example:
            assert run.wait("2h") == "finished"
        """
        from teamster.runs.ending import wait_for_driver_jobs

        if timeout is None:
            timeout = math.inf
        seconds = timeout if isinstance(timeout, int | float) else parse_time(timeout)
        deadline, pause = time.monotonic() + seconds, 0.05
        while self.state == "running":
            if time.monotonic() >= deadline:
                raise TimeoutError(f"run {self._folder.key} is still going after {format_time(seconds)}")
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        wait_for_driver_jobs(self._folder, min(deadline - time.monotonic(), 30.0))
        return self.state

    def cancel(self) -> None:
        """End the run and all its jobs, those of its drivers too. What has been built stays.

        Example:
            tm.Run().cancel()
        """
        from teamster.backends.base import NoAnswer
        from teamster.runs.claim import claim_in
        from teamster.runs.ending import cancel_detached, cancel_workers

        if not self._folder.is_mine:
            raise TeamsterError(f"run {self.id} belongs to another user, and only they can cancel it")
        if self._folder.is_copy:
            raise TeamsterError(f"run {self.id} was copied with its project; cancel it in the original")
        try:
            if claim_in(self._folder):
                cancel_detached(self._folder)
            else:
                cancel_workers(self._folder)
        except NoAnswer as error:
            raise TeamsterError(f"the jobs of run {self.id} may still be there: {error}. Try again later") from None

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.state}>"


def run_in(folder: RunFolder) -> Run:
    run = Run.__new__(Run)
    vars(run).update(_folder=folder, _journal=RunState(folder.journal))
    return run


def named_run(name: str, folders: Iterable[RunFolder], directory: Path) -> RunFolder:
    found = [folder for folder in folders if name and (folder.name.startswith(name) or folder.key.startswith(name))]
    if len(found) != 1:
        problem = f"{name!r} fits {len(found)} runs" if found else f"there is no run {name!r} in {directory}"
        raise ConfigError(f"{problem}; `teamster history` lists them")
    return found[0]


def _find(name: str | None, root: str | os.PathLike[str] | None) -> RunFolder:
    if not isinstance(name, str | None):
        raise ConfigError(f"Run(): id: {name!r} is not a run's id; give it as text, as `teamster history` shows it")
    script = file_of(sys.modules.get("__main__"))
    places = folders_to_search(root, Path(script).absolute() if script else None, "Run(): root")
    for place in places:
        directory = load_config(place).directory
        if folders := [folder for folder in RunFolder.all_in(directory) if not folder.is_of_another_project(place)]:
            return folders[-1] if name is None else named_run(name, folders, directory)
    raise TeamsterError(f"no run has been recorded in {places[0]}. Go to the project's folder, or give it as `root`")
