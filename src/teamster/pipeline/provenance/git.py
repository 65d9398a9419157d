"""The commit that a project is at."""

import os
import re
import subprocess
import sys
from pathlib import Path

from teamster.values.project import file_of

_TIMEOUT = 10.0


def git_state(root: Path, file: Path | None) -> tuple[str, bool | None]:
    """The commit, or "" if there is none; and whether the tree is dirty, or None if git does not tell in time.

    A file that git does not know counts only if it is code of this run, since results are such files too.
    """
    if not any(map(_is_repository, (root, *root.resolve().parents))):
        return "", None
    commit = (_git(root, "rev-parse", "--verify", "HEAD") or "").strip()
    if not re.fullmatch(r"[0-9a-f]+", commit):
        return "", None
    changed = _git(root, "status", "--porcelain", "--untracked-files=no")
    if changed is None or changed:
        return commit, None if changed is None else True
    paths = {file, *map(file_of, list(sys.modules.values()))}
    sources = [Path(path).resolve() for path in paths if path]
    inside = [str(path.relative_to(root.resolve())) for path in sources if path.is_relative_to(root.resolve())]
    unknown = _git(root, "ls-files", "--others", "--", *inside) if inside else ""
    return commit, None if unknown is None else bool(unknown)


def _is_repository(folder: Path) -> bool:
    """In a linked worktree or a submodule, `.git` is a file."""
    return os.path.isdir(folder / ".git" / "objects") or os.path.isfile(folder / ".git")


def _git(root: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(
            command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
