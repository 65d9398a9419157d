"""A worker's folder on its node's own disk, in which attempts get their `tm.context().scratch`."""

import fcntl
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from teamster.protocol.task_folders import remove_folder

_LOCKED_WITHIN = 60.0
"""A younger folder may belong to a worker that has not locked it yet."""


class ScratchSpace:
    """Owns the folder, and a lock that shows it to be in use. Made on the supervisor's event loop."""

    def __init__(self, setting: str | None) -> None:
        """`setting` is `[site] scratch`. If no folder can be made, only the tasks that ask for one fail."""
        self.path = ""
        self.problem = ""
        self._prefix = f"teamster-scratch-{os.uname().nodename}-"
        self._lock: int | None = None
        parent = os.path.expanduser(os.path.expandvars(setting)) if setting else tempfile.gettempdir()
        if setting and (unset := re.search(r"\$\{?(\w+)", parent)):
            self.problem = f"`scratch` in [site] is {setting!r}, but the job has no variable {unset[1]}"
            return
        try:
            os.makedirs(parent, exist_ok=True)
            self.path = os.path.abspath(tempfile.mkdtemp(prefix=self._prefix, dir=parent))
        except OSError as error:
            self.problem = f"no folder can be made in {parent} ({error.strerror})"
            return
        with suppress(OSError):  # where locks do not work, no other worker can take this one either
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove_abandoned(self) -> None:
        """Remove the folders of this user's workers on this node that were killed outright. Runs in any thread."""
        if not self.path:
            return
        for folder in Path(self.path).parent.glob(f"{self._prefix}*"):
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    status = os.fstat(descriptor)
                    if status.st_uid == os.getuid() and time.time() - status.st_mtime > _LOCKED_WITHIN:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        remove_folder(str(folder))
                finally:
                    os.close(descriptor)

    def close(self) -> None:
        if self.path:
            remove_folder(self.path)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
