"""Telling whether a recorded process is still there, and not a later one with its pid."""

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
