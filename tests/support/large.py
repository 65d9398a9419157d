"""Tasks with large results, and ways to see where those are."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from support import wait_until
from support.tasks import is_running, mark

MB = 2**20


def filled(number, megabytes=2, log=None):
    if log:
        mark(log)
    return np.full(megabytes * MB // 8, float(number))


def random_array(log):
    mark(log)
    return np.random.default_rng().random(MB // 4)


def add_one(array, log=None):
    if log:
        mark(log)
    return array + 1


def first(array):
    return float(array[0])


class Noted:
    """A large value that notes each process in which it is unpickled."""

    def __init__(self, log):
        self.log, self.array = os.path.abspath(log), filled(1)

    def __setstate__(self, state):
        vars(self).update(state)
        mark(self.log)


def supervisor():
    """In a task: the id of its worker's process."""
    return next(each.pid for each in psutil.Process().parents() if "teamster.worker" in each.cmdline())


def kill_worker(executor):
    pid = executor.submit(supervisor).result()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


def shared_values(pid):
    """How many descriptors and mappings of large values a process has."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            targets.append(os.readlink(link))
    return sum("teamster-value" in line for line in [*targets, *Path(f"/proc/{pid}/maps").read_text().splitlines()])


def journal_text(directory=".teamster"):
    return "".join(path.read_text() for path in Path(directory).glob("runs/*/journal.jsonl"))
