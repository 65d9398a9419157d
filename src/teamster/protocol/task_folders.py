"""The folders of a call and of its attempts, on whose names the driver, a supervisor and a slot must agree."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress


def new_attempt_id() -> str:
    """Random, because attempt numbers start again in every run. `store.layout` knows the form of these ids."""
    return os.urandom(6).hex()


def task_directory(own: str | None, run_tasks: str | os.PathLike[str], serial: int, index: int) -> str:
    """`tm.context().directory`: a branch's `own` folder, or else one in the run's folder for tasks."""
    return own or os.path.join(run_tasks, f"{serial}.{index}")


def output_folder(directory: str, attempt_id: str) -> str:
    """`tm.context().output`. It lies beside `directory`, since a change inside that one counts as progress."""
    return f"{directory}.{attempt_id}"


def remove_outputs(directories: Iterable[str], attempt_id: str) -> None:
    """Remove the output folders that these calls made in one attempt."""
    folders = {output_folder(directory, attempt_id) for directory in directories}
    for parent in {os.path.dirname(folder) for folder in folders}:
        with suppress(OSError):  # a batch may have very many calls, so list their folders rather than try each
            for folder in folders.intersection(os.path.join(parent, name) for name in os.listdir(parent)):
                remove_folder(folder)


def remove_folder(path: str) -> None:
    """Remove as much as can be removed, read-only folders included. A missing folder is no error."""
    if not os.path.isdir(path) or os.path.islink(path):
        return
    shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path):
        _allow_changes(path)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                _allow_changes(os.path.join(parent, name))
        shutil.rmtree(path, ignore_errors=True)


def _allow_changes(folder: str) -> None:
    with suppress(OSError):
        if not os.path.islink(folder):
            os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)
