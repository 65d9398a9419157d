"""Putting a file or folder under its published name, and telling whether it is still as it was put there."""

import os
import shutil
from contextlib import suppress

from teamster.protocol.task_folders import remove_folder
from teamster.store.layout import inside_work_folder
from teamster.store.records import Published
from teamster.values.files import digest_file, stamp


def link_text(source: str, path: str) -> str:
    """Relative, so that a project can be moved or copied."""
    folder, name = os.path.split(source)
    return os.path.relpath(os.path.join(os.path.realpath(folder), name), os.path.realpath(os.path.dirname(path)))


def marks_of(path: str) -> bytes:
    found = stamp(path)
    return found.marks if found else b""


def content_of(path: str, record: Published | None) -> bytes:
    """The digest of what is there. It is read only if it may have changed."""
    if not os.path.exists(path):  # a link whose file is gone
        return record.digest if record and record.mode == "symlink" else b""
    if record and record.marks and marks_of(path) == record.marks:
        return record.digest
    return digest_file(path)


def is_of_its_kind(path: str, record: Published, source: str) -> bool:
    """False if a link was put in place of a published file, or the reverse."""
    if not record.marks:  # a run was killed while it replaced this one
        return True
    if record.mode != "symlink":
        return not os.path.islink(path)
    return os.path.islink(path) and os.path.basename(os.readlink(path)) == os.path.basename(source)


def put(source: str, path: str, mode: str) -> None:
    """A reader sees the old content or the new, never a part. A folder is missing for a moment."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = _hidden_name_beside(path)
    copy = _link_or_copy if mode == "link" else _copy
    try:
        if mode == "symlink":
            os.symlink(link_text(source, path), draft)
        elif os.path.isdir(source):
            shutil.copytree(source, draft, copy_function=copy, ignore_dangling_symlinks=True)
        else:
            copy(source, draft)
        if os.path.lexists(path) and (_is_folder(path) or _is_folder(draft)):
            old = _hidden_name_beside(path)
            os.rename(path, old)
            os.rename(draft, path)
            _delete(old)
        else:
            os.replace(draft, path)
    finally:
        _delete(draft)


def remove(path: str, up_to: str | None) -> None:
    """Also removes the folders below `up_to` that this leaves empty."""
    old = _hidden_name_beside(path)
    os.rename(path, old)
    _delete(old)
    with suppress(OSError):
        while up_to is not None and (path := os.path.dirname(path)) != up_to:
            os.rmdir(path)


def _link_or_copy(source: str, path: str) -> None:
    # Any task may write to a path outside the store again, and through a link that would change the published file.
    source = os.path.realpath(source)
    if inside_work_folder(source) is not None:
        with suppress(OSError):
            return os.link(source, path)
    _copy(source, path)


def _copy(source: str, path: str) -> None:
    shutil.copyfile(source, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
    shutil.copymode(source, path)


def _hidden_name_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".teamster-{os.urandom(6).hex()}")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _delete(path: str) -> None:
    remove_folder(path)
    with suppress(OSError):
        os.unlink(path)
