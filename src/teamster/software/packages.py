"""What is installed in an environment, read from its folders."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_64_hexdigest

_PYTHON_PACKAGE = re.compile(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info")
_OF_THIS_MACHINE = re.compile(rb"^\.\./|-info/|editable|\.(pth|pyc)$")


def conda_packages(prefix: Path) -> dict[str, str]:
    """The version and build of each package, with those that pip has added."""
    records = sorted((prefix / "conda-meta").glob("*-*-*.json"))
    packages = {}
    for record in records:
        name, version, build = record.stem.rsplit("-", 2)
        packages[name] = f"{version} {build}"
    added = [entry for entry in _python_entries(site_packages(prefix)) if not _says_conda(entry)]
    for record in records:  # some of conda's packages name the tool that they were built with
        if added:
            files = record.read_bytes()
            added = [entry for entry in added if os.fsencode(f"site-packages/{entry.name}") not in files]
    return packages | _versions(added)


def python_packages(folders: Iterable[Path]) -> dict[str, str]:
    return _versions(_python_entries(folders))


def site_packages(prefix: Path) -> list[Path]:
    return sorted({folder.resolve() for folder in prefix.glob("lib/python*/site-packages")})


def conda_variables(prefix: Path) -> dict[str, str]:
    """Those that activating the environment sets: its packages', and then its file's."""
    variables: dict[str, object] = {}
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*.json")):
        variables |= json.loads(file.read_bytes())
    return {name: str(value) for name, value in variables.items()} | file_variables(prefix)


def file_variables(prefix: Path) -> dict[str, str]:
    """Those from `variables` in the environment's file, or from `conda env config vars`."""
    state = prefix / "conda-meta" / "state"
    variables = json.loads(state.read_bytes() or b"{}").get("env_vars", {}) if state.exists() else {}
    return {name: str(value) for name, value in variables.items() if value != "***unset***"}


def stamp_of(path: str) -> str:
    """Changes when an image file is replaced, or when a folder's packages are."""
    try:
        if os.path.isdir(path):
            names = sorted(name for name in os.listdir(path) if name.endswith((".json", "-info")))
            return xxh3_64_hexdigest(os.fsencode("/".join(names)))
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _python_entries(folders: Iterable[Path]) -> list[Path]:
    return [entry for folder in folders for entry in sorted(folder.glob("*-info"))]


def _says_conda(entry: Path) -> bool:
    installer = entry / "INSTALLER"
    return installer.is_file() and installer.read_bytes().strip() == b"conda"


def _versions(entries: Iterable[Path]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for entry in entries:
        if match := _PYTHON_PACKAGE.fullmatch(entry.name):
            versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2] + _content_mark(entry))
    return versions


def _content_mark(entry: Path) -> str:
    """A package from a folder, a file or a Git branch keeps its version when its code changes, so its files count."""
    if not (_is_from_no_index(entry) and (entry / "RECORD").is_file()):
        return ""
    rows = [row.rsplit(b",", 2) for row in (entry / "RECORD").read_bytes().splitlines()]
    # Scripts, metadata and the hooks of editable installs hold this machine's paths.
    files = sorted(b",".join(row) for row in rows if len(row) == 3 and row[1] and not _OF_THIS_MACHINE.search(row[0]))
    return f" files:{xxh3_64_hexdigest(b' '.join(files))[:10]}" if files else ""


def _is_from_no_index(entry: Path) -> bool:
    return (entry / "direct_url.json").is_file() and not _says_conda(entry)
