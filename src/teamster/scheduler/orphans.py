"""Calls that an earlier driver left running, which this one may come to want."""

import time
from collections.abc import Callable
from typing import Any

from teamster.journal.events import Notice
from teamster.journal.log import Journal
from teamster.protocol.messages import Report
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.workers import RunningBatch


class Orphans:
    """Each is known by its `CallInfo.key`."""

    def __init__(self, journal: Journal, abort: Callable[[RunningBatch], None]) -> None:
        self._journal, self._abort = journal, abort
        self._began = time.time()
        self.running: dict[str, RunningBatch] = {}
        self._results: dict[str, Any] = {}
        """Of those that ended before their call was submitted again."""

    def claim(self, work: TaskChunk) -> bool:
        """Whether an orphan answers for this call, so that it need not run."""
        key = work.info.key or ""
        if key in self._results:
            work.sink._deliver(work, [self._results.pop(key)])
            return True
        run = self.running.get(key)
        if run and not run.works:
            if work.sink._begin(work):
                run.works.append(work)
                self._journal.write(Notice(text=f"{work.label} is still running from an earlier run, and goes on"))
            return True
        for run in self.running.values():  # the same branch with another fingerprint is of no use any more
            if run.label == work.info.label and not run.works:
                self._abort(run)
        return False

    def keep_result(self, run: RunningBatch, report: Report, values: list[Any]) -> None:
        """An orphan has ended unclaimed."""
        # What ended before this run began is in the store, unless the user has since removed it from there.
        if values and run.orphan and report.time >= self._began - 1:
            self._results[run.orphan.info.key or ""] = values[0]
        run.done = len(values)
