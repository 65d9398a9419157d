"""What a job leaves behind."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from teamster.backends.base import Verdict
from teamster.backends.script import STOPS, quote
from teamster.protocol import run_files
from teamster.protocol.run_files import ExitRecord
from teamster.values.mounts import is_on_local_disk

LAUNCH_FAILURE = re.compile(r"^FAILED|^EXIT|^[CFX]$|chdir|open|directory")
"""How batch systems speak of a job that could not open its log or enter its folder."""
TOO_OLD_PYTHON = "Unknown option: -P"
"""What a Python before 3.11 says of the worker's command."""
PYTHON_ADVICE = (
    f"The job's Python is older than 3.11, but the driver has {sys.version_info.major}.{sys.version_info.minor}. "
    "Set the pool's `python` to an interpreter of the driver's version, or leave it unset."
)
_CANNOT_RUN = re.compile(r"No such file|No module|not found|Permission denied|cannot execute|error while", re.I)
_MOVE_PROJECT = "Move the project to a file system that the nodes share, such as your home folder."


@dataclass(frozen=True)
class Ending:
    """All that can be learnt of how a job ended."""

    verdict: Verdict
    record: ExitRecord | None
    log: Path
    log_tail: str
    project: Path
    """Where the job was to run."""

    def advice_on_folders(self) -> str | None:
        """For a job that never connected: what to do, if that was because its node lacks one of our folders."""
        directory = self.log.parents[3]
        if STOPS in self.log_tail and self.log_tail.endswith(f"cd {quote(self.project)}"):
            return f"Jobs cannot see {self.project}. {_MOVE_PROJECT}"
        if run_files.NOT_VISIBLE in self.log_tail:
            doubt = ""
        elif LAUNCH_FAILURE.search(self.verdict.words) and is_on_local_disk(directory) and not os.path.exists(self.log):
            doubt = "probably "
        else:
            return None
        if directory.is_relative_to(self.project):
            return f"Jobs {doubt}cannot see {self.project}, where their logs go. {_MOVE_PROJECT}"
        return f"Jobs {doubt}cannot see {directory}, where their logs go. Set `directory` to a shared folder."

    def __str__(self) -> str:
        tail = "".join(f"\n    {line}" for line in self.log_tail.splitlines())
        if TOO_OLD_PYTHON in self.log_tail:
            tail += f"\n  {PYTHON_ADVICE}"
        return f"the batch system says {self.verdict.words or 'nothing'}" + (
            f"\n  The end of {self.log}:{tail}" if tail else f"\n  It left no output in {self.log}"
        )


def shows_end(log_tail: str, python: str) -> bool:
    """Whether a log says that the job's script has stopped, or that its interpreter could not run the worker."""
    if STOPS in log_tail or TOO_OLD_PYTHON in log_tail:
        return True
    # The dynamic linker's harmless warnings also start with the interpreter's path.
    return any(f"{python}: " in line and _CANNOT_RUN.search(line) for line in log_tail.splitlines()[-2:])
