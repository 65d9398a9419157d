"""The record of a cluster that serves a detached run."""

from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.tasks.record import RunRecord


class JoinedRecord(RunRecord):
    """The run began before this cluster and may outlast it, so its driver writes the first and last lines."""

    def __init__(self, config: Config, folder: RunFolder, journal: Journal) -> None:
        super().__init__(config)
        self._opened = folder, journal

    def close(self, *_: object, **__: object) -> None:
        pass
