"""Records the folders that one call lists or searches, and which of the names in them matter to it."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from teamster.pipeline.remote.scope import folders_of
from teamster.store.reads import (
    FOLDER_SUFFIX,
    WILDCARD,
    Listing,
    listing_digest,
    names_in_folder,
    names_matching,
    suffix_of,
)
from teamster.values import opens

_ANY_DEPTH = b"**"


class ListedFolders:
    """Owns the names that each folder had when the call first looked. Each of the call's threads adds to it."""

    def __init__(self, name_of: Callable[[str], bytes | None]) -> None:
        """`name_of` gives None for a folder that is no dependency."""
        self._name_of = name_of
        self._names: dict[str, list[bytes]] = {}
        self._listed_whole: set[str] = set()
        self._patterns: dict[str, set[bytes]] = defaultdict(set)

    def note_listing(self, folder: str) -> None:
        if self._look_at(folder):
            self._listed_whole.add(folder)

    def note_search(self, event: str, arguments: tuple[Any, ...]) -> list[str]:
        """Note a `glob`, given its audit event. Returns the folders that it looks in."""
        if event == "glob.glob/2":
            pattern, is_recursive, start = os.fsencode(arguments[0]), arguments[1], arguments[2] or "."
        else:
            start, pattern, is_recursive = arguments[0], os.fsencode(arguments[1]), True
        if event == "pathlib.Path.rglob":
            pattern = b"**/" + pattern
        if not is_recursive:
            pattern = pattern.replace(_ANY_DEPTH, b"*")
        parts = [part for part in pattern.split(b"/") if part not in (b"", b".")]
        start = b"/" if pattern.startswith(b"/") else os.fsencode(start)
        while len(parts) > 1 and not WILDCARD.search(parts[0]):
            start = os.path.join(start, parts.pop(0))
        folder = opens.absolute(start)
        return list(self._search(folder, parts, set())) if folder and parts else []

    def _search(self, folder: str, parts: list[bytes], searched: set[tuple[str, int]]) -> Iterator[str]:
        visit = (os.path.realpath(folder), len(parts))  # symbolic links may form a cycle
        if visit in searched or not self._look_at(folder):
            return
        searched.add(visit)
        yield folder
        if parts[0] == _ANY_DEPTH:
            yield from self._search(folder, parts[1:] or [b"*"], searched)
            pattern, further = b"*/", parts
        elif further := parts[1:]:
            pattern = parts[0] + FOLDER_SUFFIX
        else:
            pattern = parts[0]
        self._patterns[folder].add(pattern)
        if further:
            for name in names_matching(self._names[folder], pattern):
                yield from self._search(_path_in(folder, name), further, searched)

    def _look_at(self, folder: str) -> bool:
        if folder not in self._names and self._name_of(folder):
            self._names[folder] = names_in_folder(folder)
        return folder in self._names

    def listings(
        self, files_read: Collection[str], written: Collection[str], children_since_ns: int | None
    ) -> dict[str, Listing]:
        """What the call depends on, by each folder's absolute path and a slash."""
        if not self._names:
            return {}
        suffixes = self._suffixes(files_read)
        used = {folder for path in files_read for folder in folders_of(path)}
        own = {folder for path in list(written) for folder in folders_of(path)}
        listings = {}
        for folder, before in list(self._names.items()):
            names = _with_own_as_now(folder, before, own) if folder in own else before
            patterns = []
            for pattern in sorted(self._patterns.get(folder, ())):
                old = {_path_in(folder, name) for name in names_matching(before, pattern)}
                new = {_path_in(folder, name) for name in names_matching(names, pattern)} - old
                # A folder that a search only passes through is the call's own if the call made it.
                found = new if pattern.endswith(FOLDER_SUFFIX) else old | new
                # A search that leads to no read may serve only to name or count the outputs of all branches.
                finds_outputs = any(path in own or _changed_since(path, children_since_ns) for path in found)
                if not finds_outputs or not used.isdisjoint(old):
                    patterns.append(pattern)
            counted = tuple(sorted(suffixes.get(folder, ())))
            if (counted or patterns) and (name := self._name_of(folder)):
                digest = listing_digest(names, counted, patterns)
                listings[f"{folder}/"] = Listing(name, counted, digest, tuple(patterns))
        return listings

    def _suffixes(self, files_read: Iterable[str]) -> dict[str, set[bytes]]:
        """For a folder that was listed whole, the kinds of files that were then read from it."""
        suffixes: dict[str, set[bytes]] = defaultdict(set)
        for path in files_read:
            suffix = suffix_of(os.fsencode(os.path.basename(path)))
            for folder in folders_of(os.path.dirname(path)):
                if folder in self._listed_whole:
                    suffixes[folder].add(suffix)
                suffix = FOLDER_SUFFIX
        # A walk also lists folders in which it finds nothing yet.
        of_files = {suffix for each in suffixes.values() for suffix in each}
        for folder in sorted(self._listed_whole):
            if any(above in suffixes for above in folders_of(os.path.dirname(folder))):
                suffixes[folder] |= of_files
        return suffixes


def _path_in(folder: str, name: bytes) -> str:
    return os.path.join(folder, os.fsdecode(name.rstrip(FOLDER_SUFFIX)))


def _changed_since(path: str, moment_ns: int | None) -> bool:
    return moment_ns is not None and (not os.path.lexists(path) or os.lstat(path).st_ctime_ns > moment_ns)


def _with_own_as_now(folder: str, before: list[bytes], own: Collection[str]) -> list[bytes]:
    """What the call itself has added to a folder or removed from it must not make it outdated."""
    others = [name for name in before if _path_in(folder, name) not in own]
    return sorted(others + [name for name in names_in_folder(folder) if _path_in(folder, name) in own])
