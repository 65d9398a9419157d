"""Fingerprints that follow code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType

from teamster.values.files import File
from teamster.values.hashing import captured_by, hash_value
from teamster.values.names import code_name


@dataclass(frozen=True)
class CodeFingerprint:
    digest: bytes
    parts: dict[str, bytes]
    files: list[File]
    untracked: list[str]


class Fingerprinter:
    def __init__(self, root: Path, track: Sequence[str] = ()) -> None:
        self._root = root

    def of(self, code: object) -> CodeFingerprint:
        own = (code.__code__, code.__defaults__, captured_by(code)) if isinstance(code, FunctionType) else code
        digest = hash_value(own, self._root)
        name = code_name(code).replace(":", ".")
        return CodeFingerprint(digest, {name: digest}, [], [f"What {name} calls is not followed."])

    def named(self, name: str) -> CodeFingerprint:
        return CodeFingerprint(hash_value(name), {}, [], [f"{name} is not followed."])
