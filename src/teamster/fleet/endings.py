"""What a job leaves behind."""

import os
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


def shows_end(log_tail: str, python: str) -> bool:
    """Whether a log says that the job's script has stopped, or that its interpreter could not run the worker."""
    last_lines = log_tail.splitlines()[-2:]
    return STOPS in log_tail or any(f"{python}: " in line for line in last_lines)


def tail_of(log: Path) -> str:
    try:
        os.scandir(log.parent).close()  # opening a folder makes NFS notice its new files
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
