"""What kind of file system a path is on, and reading a file's status past the caches of a shared one."""

import os
import re
import stat
from contextlib import suppress

_LOCAL_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay"}
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = 0x1000, 0x2000, 0x7FF
_is_fuse: dict[int, bool] = {}
"""By device number."""


def file_system_type(path: str | os.PathLike[str]) -> str:
    """As `mount` names it; empty if that is not known."""
    real = os.path.join(os.path.realpath(path), "")
    types = {}
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:  # of several at one place, the last hides the others
            _, point, kind = line.split(" ")[:3]
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)
            types[os.path.join(point, "")] = kind
    return types.get(max((point for point in types if real.startswith(point)), key=len, default=""), "")


def is_on_local_disk(path: str | os.PathLike[str]) -> bool:
    """Whether the path is on a disk of this machine. That is only a hint, since the machine may export the disk."""
    return file_system_type(path) in _LOCAL_TYPES


def fresh_stat(path: str) -> os.stat_result:
    """Like `os.stat`, which NFS may answer from a cache that is a minute old. Opening a file makes it ask anew."""
    status = os.stat(path)
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):  # opening a pipe or a device has effects
        return status
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return status
    try:
        if status.st_dev not in _is_fuse:
            _is_fuse[status.st_dev] = file_system_type(path).startswith("fuse")
        if _is_fuse[status.st_dev]:
            _refresh_status(descriptor)
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _refresh_status(descriptor: int) -> None:
    """FUSE keeps its cache when a file is opened. Only Linux's `statx` can tell it not to."""
    import ctypes  # few processes need it

    with suppress(AttributeError):
        flags = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC
        ctypes.CDLL(None).statx(descriptor, b"", flags, _STATX_BASIC_STATS, ctypes.create_string_buffer(256))
