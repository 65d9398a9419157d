"""Hashing what the user wrote into a pipeline: arguments, and the files and code among them."""

from teamster.pipeline import spellings
from teamster.pipeline.digests import digest_of
from teamster.pipeline.graph import Placeholder
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.file_cache import Unhashed
from teamster.store.records import TrackedFile
from teamster.store.tracking import path_of
from teamster.values.expected import Expectations
from teamster.values.files import File
from teamster.values.names import is_script


class ArgumentHasher:
    """Collects what it meets in all that it hashes."""

    def __init__(self, context: PlanContext, as_released: bool = False) -> None:
        """With `as_released` its digests are those of release 0.1.0. What it collects is the same."""
        self._as_released = as_released
        self._context = context
        self.files: list[TrackedFile] = []
        self.placeholders: list[Placeholder] = []
        self.code: dict[bytes, dict[str, bytes]] = {}
        """The parts of each fingerprint."""
        self.from_script: list[object] = []
        self.code_files: list[TrackedFile] = []
        self.expectations = Expectations()
        self.untracked: dict[str, None] = {}
        self.unhashed: list[bytes] = []

    def digest(self, value: object) -> bytes:
        project = self._context.project
        return digest_of(value, project, self._on_file, self.on_code, None, self.placeholders, self._as_released)

    def on_code(self, code: object) -> bytes:
        fingerprint = self._context.fingerprinter.of(code)
        if fingerprint.digest not in self.code:
            self.code[fingerprint.digest] = fingerprint.parts
            if is_script(str(getattr(code, "__module__", "builtins"))):
                self.from_script.append(code)
            self.expectations |= fingerprint.expectations
            self.untracked |= dict.fromkeys(fingerprint.untracked)
        if self._as_released:
            fingerprint = self._context.released_fingerprinter.of(code)
        files = [self._tracked(file) for file in fingerprint.files]
        self.code_files += files
        return fingerprint.digest + b"".join(file.digest or spellings.MISSING_FILE_TAG for file in files)

    def check_complete(self) -> None:
        if self.unhashed:
            raise Unhashed(self.unhashed[0])

    def _on_file(self, file: File) -> bytes:
        self.files.append(self._tracked(file))
        return self.files[-1].digest

    def _tracked(self, file: File) -> TrackedFile:
        path = path_of(file, self._context.project)
        if (found := self._context.files.current(path)) is None:
            self.unhashed.append(path)
        return found or TrackedFile(path)
