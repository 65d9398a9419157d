"""Ending the detached runs that a test has started."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import teamster as tm
from teamster.fleet.leases import holder_of
from teamster.journal.processes import still_runs
from teamster.runs.claim import claim_in, claimed_runs


def end_detached_runs(project):
    for folder in claimed_runs(Path(project) / ".teamster"):
        held = claim_in(folder)
        holder = held and holder_of(held)
        if holder and holder.pid != os.getpid() and still_runs(holder.pid, holder.birth):
            with suppress(ProcessLookupError):
                os.kill(holder.pid, signal.SIGKILL)
        tm.Run(folder.name, project).cancel()
