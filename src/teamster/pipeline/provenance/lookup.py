"""Finding stored results by a name, by a file, or by another result's link to them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from teamster.display.text import a_few
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.pipeline import spellings
from teamster.pipeline.graph import Graph
from teamster.store.index import Store, manifest_roots
from teamster.store.pickling import Project
from teamster.store.projects import layout_for
from teamster.store.provenance import LINK_DIGEST_SIZE, TargetRecord, link_to, placement_of
from teamster.store.reading import branch_name, digest_of_stored, latest_manifest, positions_in, split_name
from teamster.store.records import (
    Manifest,
    Result,
    State,
    StoreError,
    TargetRead,
    TrackedFile,
    branch_of,
    inputs_of,
    recipe_of,
)
from teamster.store.tracking import stamp_at, track

_FORMER = "[a former branch "


class Stored(NamedTuple):
    target: str
    result: Result


class FoundFile(NamedTuple):
    maker: Stored
    note: str = ""
    """A sentence, if the file is not simply the one that was returned."""


def name_for(graph: Graph, given: str | os.PathLike[str], start: str = ".") -> str:
    """A name as it is, or for a file's path the branch that made the file. A relative path begins at `start`."""
    text = os.fspath(given)
    path = os.path.abspath(os.path.join(start, text))
    if isinstance(given, str):
        if text.partition("[")[0].strip() in graph.targets:
            return text
        if "/" not in text.partition("[")[0] and not os.path.isfile(path):
            # It is a mistyped name, unless the store knows such a folder or deleted file.
            with suppress(TeamsterError):
                return _maker_name(graph, path) if "." in text or os.path.exists(path) else text
            return text
    return _maker_name(graph, path)


def was_given(result: Result, path: bytes) -> bool:
    """Whether the file was among the elements that a branch took."""
    return any(source == path for source, _ in result.sources)


def _maker_name(graph: Graph, path: str) -> str:
    finder = ResultFinder(Store(layout_for(graph.config())))
    maker = finder.file(path).maker
    name = finder.name_of(maker)
    if maker.target not in graph.targets or _FORMER in name:
        raise ConfigError(f"{path} was made by `{name}`, which the pipeline no longer has; see `teamster provenance`")
    return name


class ResultFinder:
    """Owns indexes of one store's results, each made when it is first needed. One thread uses it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._manifest = cache(self._read_manifest)
        self._positions = cache(self._index_positions)
        self._by_link = cache(self._index_links)
        store.take_in()

    @cached_property
    def project(self) -> Project:
        layout = self.store.layout
        if layout.root is not None:
            return Project(layout.root)
        roots = manifest_roots(layout)
        return Project(layout.folder_at(roots[-1]) if roots else Path.cwd())

    @cached_property
    def targets(self) -> list[str]:
        return self.store.targets()

    def is_name(self, text: str) -> bool:
        return text.partition("[")[0].strip() in self.targets

    # By name

    def named(self, name: str) -> list[Stored]:
        """The results that the last run left under a name or a pattern."""
        target, label = split_name(name)
        manifest, results = self._manifest(target), self.store.results(target)
        if manifest is None:
            raise StoreError(f"`{target}` has not been built to its end. Wait for the run, or run the pipeline again")
        positions = range(len(manifest.keys)) if label is None else positions_in(manifest, target, label).positions
        found = []
        for position in positions:
            key = manifest.keys[position]
            if result := results.get(key):
                found.append(Stored(target, result))
        if not found:
            raise StoreError(f"`{name}` has no result in the last run. `teamster why` gives the reason")
        return found

    def read_with(self, read: TargetRead) -> list[Stored]:
        """The results that a call of `tm.read` gave, if it would still give the same."""
        is_here = os.path.normpath(self.project.absolute(read.store)) == str(self.store.layout.path)
        if is_here and read.digest and digest_of_stored(self.store, read.name) == read.digest:
            with suppress(StoreError):
                return self.named(read.name)
        return []

    def name_of(self, stored: Stored) -> str:
        target, result = stored
        if not branch_of(result.key):
            return target
        manifest, position = self._manifest(target), self._positions(target).get(branch_of(result.key))
        if manifest is None or position is None:
            return f"{target}{_FORMER}{branch_of(result.key).hex()[:8]}]"
        return branch_name(target, manifest.labels, position)

    def is_latest(self, stored: Stored) -> bool:
        """Whether the last run used it."""
        target, result = stored
        manifest, position = self._manifest(target), self._positions(target).get(branch_of(result.key))
        if manifest is None or position is None or manifest.keys[position] != result.key:
            return False
        return manifest.states[position] in (State.DONE, State.SKIPPED)

    def _read_manifest(self, target: str) -> Manifest | None:
        return latest_manifest(self.store, target)

    def _index_positions(self, target: str) -> dict[bytes, int]:
        manifest = self._manifest(target)
        return {branch_of(key): position for position, key in enumerate(manifest.keys if manifest else ()) if key}

    # By link

    def linked(self, target: str, link: bytes, before: float) -> Stored | None:
        """The result that a link names. Of several with that value, the last that was built before the time."""
        target = self._present_names.get(target, target)
        candidates = self._by_link(target).get(link)
        if not candidates:
            return None
        earlier = [result for result in candidates if result.built <= before]
        chosen = max(earlier or candidates, key=lambda each: (each.built, self.is_latest(Stored(target, each))))
        return self._picked_from(Stored(target, chosen), before)

    def _picked_from(self, stored: Stored, before: float) -> Stored | None:
        """The result itself, unless it is a pick. A pick outlasts changes to the rest of its value."""
        if not self._is_pick(stored.target):
            return stored
        whole, key = stored.target.rpartition(spellings.PICK_MARK)[0], stored.result.key
        recipe = self.store.recipe(recipe_of(key))
        digest = inputs_of(key) or (recipe.parts.get(spellings.upstream_label(whole), b"") if recipe else b"")
        if found := self.linked(whole, link_to(stored.result)[:-LINK_DIGEST_SIZE] + digest[:LINK_DIGEST_SIZE], before):
            return found
        # The key's digest also covers the code of any classes in the value.
        manifest, position = self._manifest(whole), self._positions(whole).get(branch_of(key))
        if manifest is None or position is None or not self.is_latest(stored):
            return None
        result = self.store.results(whole).get(manifest.keys[position])
        return self._picked_from(Stored(whole, result), before) if result and result.value.names else None

    def _is_pick(self, target: str) -> bool:
        return target.endswith(")") and target.rpartition(spellings.PICK_MARK)[0] in self.targets

    @cached_property
    def _present_names(self) -> dict[str, str]:
        return {old: target for target in self.store.names("former") for old in self.store.former_names(target)}

    def _index_links(self, target: str) -> dict[bytes, list[Result]]:
        index: dict[bytes, list[Result]] = {}
        for result in self.store.results(target).values():
            link = link_to(result)
            index.setdefault(link, []).append(result)
            if (former := branch_of(result.origin)) and former != branch_of(result.key):
                index.setdefault(former + link[len(former) :], []).append(result)
        return index

    # By file

    def maker_of(self, path: bytes, digest: bytes) -> Stored | None:
        """The result that returned this file with this content, and was not merely passing it on."""
        makers = [stored for stored, file in self._outputs.get(os.path.normpath(path), ()) if file.digest == digest]
        return self._likeliest(makers, path) if makers else None

    def file(self, given: str) -> FoundFile:
        """The result that made a file: one that it returned, one that was published, or a copy of either."""
        absolute = os.path.abspath(given)
        for path in self._paths_for(absolute):
            if (published := self.store.published().get(path)) and published.digest:
                maker = self.maker_of(published.source, published.digest) or self._with_content(published.digest)
                if maker:
                    return FoundFile(maker, self._change_in(TrackedFile(path, published.digest, 0, published.marks)))
            if outputs := self._outputs.get(path):
                unchanged = [(stored, file) for stored, file in outputs if not self._change_in(file)]
                maker = self._likeliest([stored for stored, _ in unchanged or outputs], path)
                file = next(file for stored, file in outputs if stored is maker)
                return FoundFile(maker, self._change_in(file))
        path = os.fsencode(self.project.relative(absolute))
        if users := self._users_of(path):
            raise ConfigError(f"no target made {given}. It is an input of {a_few([f'`{name}`' for name in users])}")
        if not os.path.exists(absolute):
            raise ConfigError(f"there is no target or file {given!r}; {suggest(given, self.targets)}")
        if os.path.isfile(absolute) and (size := os.path.getsize(absolute)):
            may_match = any(file.size == size for outputs in self._outputs.values() for _, file in outputs)
            if may_match and (maker := self._with_content(self._digest_now(path))):
                return FoundFile(maker, f"{given} has the same content as a file that it returned, so may be a copy.")
        raise ConfigError(
            f"no stored result has the file {given}. A target must return it as a tm.File, and `teamster clean` "
            "forgets outdated results"
        )

    def _paths_for(self, absolute: str) -> Iterator[bytes]:
        """The file as the store may know it, and then each folder that it is in."""
        folder, name = os.path.split(absolute)
        forms = [absolute, os.path.join(os.path.realpath(folder), name), os.path.realpath(absolute)]
        for spelling in dict.fromkeys(forms):
            for place in (Path(spelling), *Path(spelling).parents):
                if str(place) == spelling or os.path.exists(spelling):
                    yield os.fsencode(self.project.relative(str(place)))
                    yield os.fsencode(os.path.relpath(place, self.project.root))

    def _digest_now(self, path: bytes) -> bytes:
        return track(path, self.project, stamp_at(path, self.project)).digest

    def _change_in(self, file: TrackedFile) -> str:
        found = stamp_at(file.path, self.project)
        if found is None:
            return f"{os.fsdecode(file.path)} has been deleted since."
        if found.marks == file.marks or self._digest_now(file.path) == file.digest:
            return ""
        return f"{os.fsdecode(file.path)} has been changed since, so this is not how its present content was made."

    def _with_content(self, digest: bytes) -> Stored | None:
        found = [(stored, file) for each in self._outputs.values() for stored, file in each if file.digest == digest]
        return self._likeliest([stored for stored, _ in found], found[0][1].path) if found else None

    def _likeliest(self, makers: list[Stored], path: bytes) -> Stored:
        def rank(stored: Stored) -> tuple[bool, bool, float]:
            is_latest, built = self.is_latest(stored), stored.result.built
            # Of the current ones, those that pass a file on come after its maker.
            return was_given(stored.result, path), not is_latest, built if is_latest else -built

        return min(makers, key=rank)

    @cached_property
    def _outputs(self) -> dict[bytes, list[tuple[Stored, TrackedFile]]]:
        outputs: dict[bytes, list[tuple[Stored, TrackedFile]]] = {}
        for target in self.store.names("results"):
            if not self._is_pick(target):
                for result in self.store.results(target).values():
                    for file in result.value.files:
                        outputs.setdefault(os.path.normpath(file.path), []).append((Stored(target, result), file))
        return outputs

    def _users_of(self, path: bytes) -> list[str]:
        @cache
        def is_shared_input(record_id: bytes) -> bool:
            record = self.store.shared(record_id, TargetRecord)
            return record is not None and path in dict(record.files)

        users = []
        for target in self.store.names("results"):
            for result in self.store.results(target).values():
                placement = placement_of(self.store, result)
                if was_given(result, path) or (placement and is_shared_input(placement.target)):
                    users.append(self.name_of(Stored(target, result)))
        return list(dict.fromkeys(users))
