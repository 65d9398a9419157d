"""Runs the user's `notify` command when a run first fails, and when it ends."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from typing import Literal

from teamster.display.tables import status_lines
from teamster.display.text import as_text
from teamster.journal.events import Event, Notice, TargetFailed
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.journal.state import Outcome, RunState
from teamster.journal.summary import summarize
from teamster.model.config import Config
from teamster.model.units import format_time

TIMEOUT = 60.0
_LONGEST_OUTPUT = 500


class Notifier:
    """Owns the thread that tells of the first failure. A file in the run's folder marks a message as sent."""

    def __init__(self, config: Config, folder: RunFolder, journal: Journal) -> None:
        self._config, self._folder, self._journal = config, folder, journal
        self._thread: threading.Thread | None = None

    def on_event(self, event: Event) -> None:
        if isinstance(event, TargetFailed) and self._thread is None:
            self._thread = threading.Thread(target=self._notify, args=("failure", "running"), name="teamster-notify")
            self._thread.start()

    def run_ended(self, outcome: Outcome) -> None:
        """Call it before the journal's last line is written. It waits for the command."""
        if self._thread:
            self._thread.join()
        self._notify("end", outcome)

    def _notify(self, event: Literal["failure", "end"], outcome: Outcome) -> None:
        if self._config.notify is None:
            return
        try:
            (self._folder.path / f"notified.{event}").touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:  # a full disk is all the more worth telling of
            pass
        try:
            variables = {"TEAMSTER_RUN": self._folder.name, "TEAMSTER_EVENT": event, "TEAMSTER_STATE": outcome}
            problem = self._call(self._config.notify, self._summary(outcome), variables)
        except (OSError, ValueError) as error:
            problem = f"could not be run: {error}"
        if problem:
            self._journal.write(Notice(text=f"the `notify` command {problem}", level="warning"))

    def _summary(self, outcome: Outcome) -> str:
        run = RunState(self._folder.journal)
        run.catch_up()
        if outcome != "running":
            run.end(outcome)
        return as_text(status_lines(summarize(run, time.time()), bars=False)) + "\n"

    def _call(self, command: str, summary: str, variables: dict[str, str]) -> str | None:
        """Returns what went wrong."""
        # Files, since a mail program may leave a child behind that would hold a pipe open.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
            given.write(summary.encode(errors="backslashreplace"))
            given.seek(0)
            process = subprocess.Popen(
                ["/bin/sh", "-c", command],
                stdin=given,
                stdout=printed,
                stderr=printed,
                cwd=self._config.base,
                env=os.environ | variables,
                start_new_session=True,
            )
            try:
                status = process.wait(TIMEOUT)
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return f"was stopped after {format_time(TIMEOUT)}"
            printed.seek(0)
            output = printed.read(_LONGEST_OUTPUT).decode(errors="replace").strip()
        return f"failed with status {status}: {output or 'it printed nothing'}" if status else None
