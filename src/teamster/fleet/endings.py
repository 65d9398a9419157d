"""What a job leaves behind."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from teamster.backends.base import Verdict
from teamster.backends.script import STOPS
from teamster.protocol.run_files import ExitRecord

LOG_TAIL_BYTES = 2000


@dataclass(frozen=True)
class Ending:
    """All that can be learnt of how a job ended."""

    verdict: Verdict
    record: ExitRecord | None
    log: Path
    log_tail: str

    def __str__(self) -> str:
        tail = "".join(f"\n    {line}" for line in self.log_tail.splitlines())
        return f"the batch system says {self.verdict.words or 'nothing'}" + (
            f"\n  The end of {self.log}:{tail}" if tail else f"\n  It left no output in {self.log}"
        )


def stopped_themselves(logs: Mapping[str, Path]) -> list[str]:
    """The ids of the jobs whose scripts have said that they stop."""
    return [job_id for job_id, log in logs.items() if STOPS in tail_of(log)]


def tail_of(log: Path) -> str:
    try:
        os.scandir(log.parent).close()  # opening a folder makes NFS notice its new files
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
