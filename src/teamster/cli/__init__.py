"""The `teamster` command. Each module adds its commands to `app`, and imports what they need when they run."""

import errno
import io
import os
import sys

from teamster.cli import cancelling, each, inspecting, pipelines, sites
from teamster.cli.app import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, app
from teamster.model.errors import ConfigError, TeamsterError
from teamster.values import last_collection

__all__ = ["cancelling", "each", "inspecting", "main", "pipelines", "sites"]

_ABOUT_A_PATH: dict[int | None, str] = {
    errno.ENAMETOOLONG: "Check that path",
    errno.ELOOP: "Check the links in that path",
    errno.ENOSPC: "Make room there; `teamster clean` frees old results",
    errno.EDQUOT: "Make room there; `teamster clean` frees old results",
    errno.EACCES: "You lack the permission; its owner can give it with chmod",
}
"""Failures that any command can meet at any path, each with its remedy."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    last_collection.skip_if_needless()
    try:
        _check_working_directory()
        if sys.argv[1:] in (["status"], ["status", "--json"]):
            # Scripts ask for this often, and Typer imports Pydantic to check options, which doubles its time.
            inspecting.status(as_json="--json" in sys.argv)
            sys.exit(0)
        names = [argument for argument in sys.argv[2:] if argument not in ("--quiet", "-q")]
        if sys.argv[1:2] == ["run"] and not any(name.startswith("-") for name in names):
            pipelines.run(names, quiet=names != sys.argv[2:])  # for the same reason
            sys.exit(0)
        app(prog_name="teamster")
    except BrokenPipeError:  # as in `teamster status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_FAILED)
    except TeamsterError as error:
        from teamster.display.text import harmless

        text = harmless(str(error))
        print(text if text.startswith("teamster ") else f"teamster: {text}", file=sys.stderr)
        sys.exit(EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILED)
    except OSError as error:
        if error.errno not in _ABOUT_A_PATH or not isinstance(error.filename, str | os.PathLike):
            raise
        from teamster.display.text import harmless, shortened

        path = shortened(os.fspath(error.filename), 300)
        print(harmless(f"teamster: {path}: {error.strerror}. {_ABOUT_A_PATH[error.errno]}"), file=sys.stderr)
        sys.exit(EXIT_USAGE if error.errno == errno.ENAMETOOLONG else EXIT_FAILED)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def _check_working_directory() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise ConfigError("the working directory has been deleted; go to the project's folder with cd") from None
