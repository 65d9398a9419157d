"""Telling whether a recorded process is still there, and not a later one with its pid."""

import os
import zlib
from pathlib import Path

import psutil


def birth_of(pid: int) -> int | None:
    """Seconds from the machine's boot to the process's start; None if it is gone."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - psutil.boot_time())
    except psutil.Error:
        return None


def still_runs(pid: int, birth: int) -> bool:
    found = birth_of(pid)
    return found is not None and abs(found - birth) <= 1  # the time of boot shifts when the clock is set


def process_table() -> str:
    """Equal in two processes only if they see the same process ids. A container may have its host's name."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        identity = os.uname().nodename
    return f"{zlib.crc32(identity.encode()):08x}"
