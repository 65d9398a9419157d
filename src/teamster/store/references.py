"""Which of the branches' folders stored results depend on."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from teamster.store.layout import work_folder_name
from teamster.store.records import Result, TrackedFile, Value
from teamster.store.text_paths import FolderNames
from teamster.store.value_files import DamagedValue, Loader

_LARGEST_LIST = 2**20
"""An output of up to this size is searched for paths, since it may be a list of files."""


def own_folders(result: Result) -> set[str]:
    """The folders that a result was built in, and those of its tracked files. This reads nothing."""
    names = FolderNames()
    for file in result.value.files:
        names.in_path(file.path)
    return names.found | {work_folder_name(result.key), work_folder_name(result.origin), result.output}


def folders_named_by(result: Result, loader: Loader) -> set[str]:
    """Those that its value or its small files name in any form, or that its files are links into."""
    names = FolderNames()
    for value in result.value.ranks or (result.value,):
        with suppress(DamagedValue):  # nothing can read it, so it leads nowhere
            _search_value(value, loader, names)
    for file in result.value.files:
        _search_file(file, loader, names)
    return names.found


def folders_linked_from(folders: Iterable[Path]) -> set[str]:
    """Those that the symbolic links in these folders point into."""
    names = FolderNames()
    for folder in folders:
        _search_links(folder, names)
    return names.found


def _search_value(value: Value, loader: Loader, names: FolderNames) -> None:
    with loader.open(value) as file:
        names.in_stream(file.read)
    if value.format not in (b"", b"json", b"npy"):  # its bytes may be compressed
        with suppress(Exception):
            names.in_value(loader.load(value))


def _search_file(file: TrackedFile, loader: Loader, names: FolderNames) -> None:
    path = loader.project.absolute(file.path)
    names.in_path(os.path.realpath(path))
    if os.path.isdir(path):
        _search_links(Path(path), names)
    elif file.size <= _LARGEST_LIST and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as opened:
            names.in_path(opened.read(_LARGEST_LIST))


def _search_links(folder: Path, names: FolderNames) -> None:
    for parent, subfolders, files in os.walk(folder):
        for name in (*subfolders, *files):
            with suppress(OSError):  # it is not a link
                names.in_path(os.readlink(os.path.join(parent, name)))
