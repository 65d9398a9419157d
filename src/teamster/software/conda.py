"""Building a conda environment from its file, with micromamba, mamba or conda."""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from teamster.model.errors import ConfigError
from teamster.model.units import format_time
from teamster.software.cache import Say, finished, make_once
from teamster.software.packages import stamp_of
from teamster.software.programs import output_of

_WITHOUT_EFFECT = re.compile(r"\s*(#.*)?|(name|prefix):.*")
_REQUIREMENTS = re.compile(r"""^[\s"'-]*(?:-r|-c|--requirement|--constraint)[ =]+(?:file:)?([^\s"']+)""", re.MULTILINE)
_WORD = re.compile(r"""(?:file:)?([^\s"',@\[\]{}]+)""")
_QUIET = {"CONDA_ALWAYS_YES": "true", "MAMBA_ALWAYS_YES": "true", "NO_COLOR": "1", "PYTHONNOUSERSITE": "1"}


class EnvironmentFile:
    """An environment file, and the place in the cache that its content decides."""

    def __init__(self, path: Path, shown: str, cache: Path) -> None:
        self._path, self._shown = path, shown
        self._text = _text_of(path)
        system = os.uname()
        lines = list(_contents(path, self._text, set()))
        content = "\0".join([system.sysname, system.machine, *lines, *_local_sources(lines, path.parent)])
        self._link = cache / "conda" / xxh3_64_hexdigest(os.fsencode(content))

    @property
    def is_built(self) -> bool:
        return finished(self._link) is not None

    @property
    def solving_tells_all(self) -> bool:
        """False if only a build shows what the environment holds."""
        return not re.search(r"^(\s*-\s*pip\s*:|variables\s*:|@EXPLICIT)|[{\[,]\s*pip\s*:", self._text, re.MULTILINE)

    def build(self, say: Say) -> Path:
        """The environment's folder. It is built unless the cache has it."""

        def make(prefix: Path) -> None:
            say(f"building the conda environment of {self._shown}")
            began = time.monotonic()
            self._create(prefix)
            if not (prefix / "conda-meta").is_dir():
                raise ConfigError(f"{self._shown} names no packages; list them under `dependencies`")
            say(f"built the conda environment of {self._shown} in {format_time(time.monotonic() - began)}")

        return make_once(self._link, make, f"the conda environment of {self._shown}", say)

    def solve(self) -> dict[str, str] | None:
        """The version and build of each package that a build would install. None if the solver's answer is unclear."""
        with tempfile.TemporaryDirectory(prefix="teamster-") as folder:
            answer = self._create(Path(folder, "environment"), "--dry-run", "--json")
        try:
            plan = json.loads(answer)
            if "actions" in plan:
                return {each["name"]: f"{each['version']} {each['build_string']}" for each in plan["actions"]["LINK"]}
            # `conda env create` answers with an environment file, whose entries are `channel::name==version=build`.
            entries = [re.split("=+", entry.rpartition("::")[2]) for entry in plan["dependencies"]]
            return {name: f"{version} {build}" for name, version, build in entries}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None

    def _create(self, prefix: Path, *options: str) -> str:
        tool = _find_tool(self._shown)
        command = ["env", "create"] if self._is_yaml else ["create"]
        failure = f"{os.path.basename(tool)} cannot make the conda environment of {self._shown}"
        with self._readable_file() as file:
            argv = [tool, *command, "--prefix", str(prefix), "--file", file, *options]
            return output_of(argv, failure, os.environ | _QUIET, str(self._path.parent))

    @property
    def _is_yaml(self) -> bool:
        return self._path.suffix in (".yaml", ".yml")

    @contextmanager
    def _readable_file(self) -> Iterator[str]:
        """YAML stays in its folder, from which its paths start. A plain list must have no BOM or CR."""
        if self._is_yaml:
            yield str(self._path)
            return
        with tempfile.NamedTemporaryFile("w", suffix=".txt", encoding="utf-8") as copy:
            copy.write(self._text)
            copy.flush()
            yield copy.name


def _find_tool(shown: str) -> str:
    # `conda` and `micromamba` are often shell functions, so these variables name the real programs.
    for name in ("micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")):
        if name and (path := shutil.which(name)):
            return os.path.abspath(path)
    raise ConfigError(
        f"building {shown} needs micromamba, mamba or conda, and none is on PATH on {os.uname().nodename}. "
        "Install one, or give `conda` the folder of an environment that exists"
    )


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it with that encoding") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None


def _contents(path: Path, text: str, seen: set[Path]) -> Iterator[str]:
    """The lines that decide the environment, in a file and in the lists for pip that it names."""
    seen.add(path.resolve())
    yield from (line.rstrip() for line in text.splitlines() if not _WITHOUT_EFFECT.fullmatch(line))
    for name in _REQUIREMENTS.findall(text):
        listed = path.parent / name
        if listed.is_file() and listed.resolve() not in seen:
            yield from _contents(listed, _text_of(listed), seen)


def _local_sources(lines: list[str], folder: Path) -> Iterator[str]:
    """The folders and archives to install from. `-e .` means other code in each project that shares the cache."""
    for line in lines:
        if _REQUIREMENTS.match(line):
            continue
        for word in _WORD.findall(line.partition(" #")[0]):
            source = os.path.realpath(folder / word)
            if word.endswith((".whl", ".tar.gz", ".zip")) and os.path.isfile(source):
                yield f"{source} {stamp_of(source)}"
            elif (word.startswith(".") or "/" in word) and os.path.isdir(source):
                yield source
