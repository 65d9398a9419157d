"""A run's folder and journal, made when first needed, and what the user hears of it when nothing shows progress."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from teamster.journal.events import Event, Notice, RunEnded, RunStarted, TaskLost
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import TeamsterWarning
from teamster.model.pool import Pool
from teamster.model.units import counted
from teamster.values import overrides
from teamster.values.redaction import Redactor, secrets_in

if TYPE_CHECKING:
    from teamster.runs.notify import Notifier

logger = logging.getLogger("teamster")


def command_line() -> list[str]:
    """This program's arguments, without secrets."""
    return Redactor(secrets_in(os.environ) | secrets_in(overrides.state.values)).words(sys.argv)


def unused_batch_system_notice(config: Config) -> str | None:
    """A user who has not chosen a backend may be on a login node."""
    if "backend" not in config.origins:
        from teamster.backends.detect import batch_system_on_path

        if found := batch_system_on_path():
            return f"using this machine, though {found} is installed; `teamster init` sets up the cluster"
    return None


class RunRecord:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._opened: tuple[RunFolder, Journal] | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._notifier: Notifier | None = None

    def open(self) -> tuple[RunFolder, Journal]:
        with self._lock:
            if self._opened is None:
                folder = RunFolder.create(self._config.directory, self._config.base)
                journal = Journal(folder.journal)
                host, backend = os.uname().nodename, self._config.backend
                journal.write(RunStarted(backend=backend, host=host, pid=os.getpid(), command=command_line()))
                if self._config.notify:
                    from teamster.runs.notify import Notifier

                    self._notifier = Notifier(self._config, folder, journal)
                journal.listeners.append(self._tell_user)
                self._opened = folder, journal
            return self._opened

    def _tell_user(self, event: Event) -> None:
        if self._notifier:
            self._notifier.on_event(event)
        if not isinstance(event, Notice | TaskLost) or len(self.open()[1].listeners) > 1:
            return
        if isinstance(event, TaskLost):
            if event.remedy:
                logger.warning("teamster: %s; %s", event.message.partition("\n")[0], event.remedy)
        elif event.level == "info":
            logger.warning("teamster: %s", event.text)
        else:
            with suppress(TeamsterWarning):  # where warnings are errors, this thread is no place to raise one
                warnings.warn_explicit(event.text, TeamsterWarning, "teamster", 0)

    def mention_batch_system(self) -> None:
        if text := unused_batch_system_notice(self._config):
            self.open()[1].write(Notice(text=text))

    def warn_of_unused_setup(self, pools: Mapping[str, Pool]) -> None:
        """For a backend whose one job stands for every pool, and so is prepared as none of them."""
        unused = [
            f"`{key}` of [pools.{name}]"
            for name, pool in pools.items()
            for key in ("setup", "env", "python")
            if getattr(pool, key)
        ]
        if unused:
            text = (
                f"the backend {self._config.backend} does not apply {', '.join(unused)}. For software that is the "
                "same on every backend, give tasks `modules`, `conda`, `container`, `env` or `python`"
            )
            self.open()[1].write(Notice(text=text, level="warning"))

    def close(self, error: BaseException | None, cancelled: int = 0, is_exiting: bool = False) -> None:
        """`cancelled` counts the calls that were unfinished."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self._opened and not was_closed:
            if cancelled and is_exiting:
                text = (
                    f"the program ended with {counted(cancelled, 'call')} unfinished, which "
                    f"{'was' if cancelled == 1 else 'were'} cancelled. For work that outlives the program, "
                    "use `teamster run --detach` or pipeline.run(detach=True)"
                )
                self._opened[1].write(Notice(text=text, level="warning"))
            interrupted = isinstance(error, KeyboardInterrupt | SystemExit) or (cancelled and not error)
            ended = RunEnded(outcome="interrupted" if interrupted else "failed" if error else "finished")
            if self._notifier:
                self._notifier.run_ended(ended.outcome)
            self._opened[1].write(ended)
            self._opened[1].close()
