"""What all commands share: the application, common options and exit codes."""

from pathlib import Path
from typing import Annotated

import typer

from teamster.model.version import VERSION

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130

PipelineFile = Annotated[Path, typer.Option("--file", "-f", help="The pipeline's file.")]
BackendName = Annotated[str | None, typer.Option("--backend", help="Use this backend, whatever teamster.toml says.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Directory = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Where the runs are, if the program set `directory` itself.")
]
DEFAULT_FILE = Path("pipeline.py")

# Rich's help and tracebacks would double the start-up time.
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"teamster {VERSION}")
        raise typer.Exit


@app.callback()
def _teamster(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run tasks and cached pipelines on batch clusters."""
