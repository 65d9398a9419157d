"""Functions for tests to run as tasks. They meet the test through files, and import nothing slow."""

import os
import time
from pathlib import Path


def mark(path, text=None):
    """Append a line, so that the file counts its writers."""
    with open(path, "a") as file:
        file.write(f"{os.getpid() if text is None else text}\n")


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def hold(started, release, result=None):
    """Say that the task runs, and go on until the file `release` exists."""
    mark(started)
    while not os.path.exists(release):
        time.sleep(0.02)
    return result


def meet(folder, count, result=None):
    """Return only once `count` tasks have been here at the same time."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.02)
    return result


def use_memory(megabytes, log=None):
    """Grow to so many megabytes, as fast as the machine can."""
    if log:
        mark(log)
    blocks = [bytes([1]) * 2**20 for _ in range(megabytes)]
    time.sleep(0.5)
    return len(blocks)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
