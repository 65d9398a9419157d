"""The digests that a pipeline compares, and the ids and labels of elements. The driver and slots must agree on them."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xxhash import xxh3_128_digest

from teamster.pipeline import spellings
from teamster.pipeline.graph import Placeholder, TargetDefinition
from teamster.store.layout import inside_work_folder
from teamster.store.pickling import Project
from teamster.store.records import BRANCH_SIZE, encode, storable
from teamster.values.files import File
from teamster.values.hashing import Hasher, Parts, hash_value
from teamster.values.names import SCRIPT

_ATOMS = frozenset({int, float, bool, str, type(None)})
_LONGEST_LABEL = 500


def combine(*parts: object) -> bytes:
    return xxh3_128_digest(encode(parts))


def digest_of(
    value: object,
    project: Project,
    on_file: Callable[[File], bytes] | None = None,
    on_code: Callable[[object], bytes] | None = None,
    on_name: Callable[[str], object] | None = None,
    placeholders: list[Placeholder] | None = None,
    as_released: bool = False,
) -> bytes:
    """Like `hash_value`, but it does not count which branch's folder an output is in.

    Placeholders count by their kind alone, and are added to `placeholders`. Without that list, targets count by name.
    """
    if type(value) in _ATOMS:
        return hash_value(value, project.root)
    hasher = _Hasher(project.root, on_file, on_code, on_name)
    hasher.home, hasher.placeholders = project.home, placeholders
    hasher.as_released = as_released
    return hasher.digest(value)


class _Hasher(Hasher):
    home: str | None
    placeholders: list[Placeholder] | None

    def parts_of(self, value: Any) -> Parts:
        if type(value) is Placeholder:
            if self.placeholders is None:
                return Parts(spellings.TARGET_TAG, [value.source.name])
            self.placeholders.append(value)
            is_target = isinstance(value.source, TargetDefinition)
            return Parts(spellings.TARGET_TAG if is_target else spellings.ELEMENT_TAG, ())
        if isinstance(value, File) and (rest := inside_work_folder(str(value.path))) is not None:
            return Parts(spellings.OUTPUT_TAG, (rest, self._on_file(value).hex() if self._on_file else ""))
        return super().parts_of(value)

    def name_of(self, code: Any) -> str:
        """The same whether the pipeline's file is run or imported."""
        module, _, name = super().name_of(code).partition(":")
        return f"{SCRIPT if module == self.home else module}:{name}"


def id_of(key_or_element: object, project: Project) -> bytes:
    """What a branch is known by. Files, code and targets count by name, so that an edit leaves it the same branch."""
    return digest_of(key_or_element, project)[:BRANCH_SIZE]


def labels_of_keys(keys: Iterable[object], project: Project) -> list[str]:
    def label(key: object) -> str:
        if isinstance(key, tuple):
            return ",".join(map(label, key))
        return _path_label(key, project) if isinstance(key, File) else storable(str(key), _LONGEST_LABEL)

    return [label(key) for key in keys]


def labels_of_elements(elements: Sequence[object], project: Project) -> list[str] | None:
    """Each file's path, and otherwise the position; None if there are only positions."""
    if not any(issubclass(kind, File) for kind in set(map(type, elements))):
        return None
    labels, seen = [], set()
    for position, element in enumerate(elements):
        path = _path_label(element, project) if isinstance(element, File) else None
        labels.append(str(position) if path is None or path in seen else path)
        seen.add(path)
    return labels


def _path_label(file: File, project: Project) -> str:
    path = os.path.normpath(file)
    return storable(inside_work_folder(path) or project.relative(path), _LONGEST_LABEL)
