"""The folder in which environments and images are made once, for any number of projects and runs.

Each attempt has a folder of its own, and a link to it is made when it is complete. Only the first link counts. So
neither a kill nor a second run can leave something half made in use, and the file system needs no locks.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from teamster.model.errors import ConfigError

Say = Callable[[str], None]

_HEARTBEAT_SECONDS = 2.0
_ABANDONED_AFTER_SECONDS = 90.0
"""Longer than NFS keeps a file's times."""


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "teamster", "software")


def finished(link: Path) -> Path | None:
    """The folder that `make_once` has made for this name, if any."""
    return link.parent / os.readlink(link) if link.is_dir() else None


def make_once(link: Path, make: Callable[[Path], None], what: str, say: Say) -> Path:
    """The folder for this name. If there is none, `make` is given the path of one to make."""
    if folder := finished(link):
        return folder
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        with _turn(link, lambda: say(f"waiting for another run, which is preparing {what}")):
            return finished(link) or _make(link, make)
    except OSError as error:
        raise ConfigError(
            f"{what} cannot be kept in {link.parent}: {error.strerror}. "
            "Set `software_cache` to a folder that you can write and the jobs can read"
        ) from None


def _make(link: Path, make: Callable[[Path], None]) -> Path:
    if link.is_symlink() and not link.exists():  # somebody has removed its folder
        link.unlink(missing_ok=True)
    attempt = link.with_name(f"{link.name}-{os.urandom(4).hex()}")
    try:
        make(attempt)
    except BaseException as error:
        shutil.rmtree(attempt, ignore_errors=True)
        if not (isinstance(error, Exception) and finished(link)):
            raise
    else:
        with suppress(FileExistsError):
            link.symlink_to(attempt.name)
    folder = link.parent / os.readlink(link)
    for other in link.parent.glob(f"{link.name}-*"):  # no other attempt can count any more
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)
    return folder


@contextmanager
def _turn(link: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Wait while another process works on the same name. This only saves work: two at once would do no harm."""
    marker = link.with_name(f"{link.name}.busy")
    while True:
        try:
            with marker.open("x") as file:
                file.write(f"{os.uname().nodename} {os.getpid()}")
            break
        except FileExistsError:
            _wait_until_free(marker, on_wait)
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(marker)

    heartbeat = threading.Thread(target=beat, name="teamster-software", daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        ended.set()
        heartbeat.join()
        marker.unlink(missing_ok=True)


def _wait_until_free(marker: Path, on_wait: Callable[[], None]) -> None:
    last_beat, deadline = None, 0.0
    with suppress(FileNotFoundError):
        while not _has_ended(marker.read_text()):
            if (beat := marker.stat().st_mtime_ns) != last_beat:
                if last_beat is None:
                    on_wait()
                last_beat, deadline = beat, time.monotonic() + _ABANDONED_AFTER_SECONDS
            elif time.monotonic() > deadline:
                break
            time.sleep(0.2)
        marker.unlink()


def _has_ended(owner: str) -> bool:
    host, _, pid = owner.partition(" ")
    if host != os.uname().nodename or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
