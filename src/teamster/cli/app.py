"""What all commands share: the application, common options and exit codes."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from teamster.model.errors import ConfigError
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

_SECTIONS = {
    "Set up a cluster": ["init", "doctor", "script"],
    "Run": ["run", "each"],
    "Follow or stop a run": ["status", "attach", "why", "logs", "debug", "cancel"],
    "Look at results": ["read", "provenance", "report", "graph", "history"],
    "Manage stored results": ["invalidate", "accept", "rename", "clean"],
}
# What to use for the flags of other tools, where spelling would suggest a wrong one.
_INSTEAD_OF_RUN_FLAGS = {
    ("--cores", "-c"): "To use fewer cores of this machine, set `cores` under [site] in teamster.toml",
    ("--jobs", "-j"): "To limit jobs, set a pool's `max_jobs` in teamster.toml, or `cores` under [site] on one machine",
    ("--config",): "Use --set NAME=VALUE",
    ("--configfile",): "Use --params FILE",
    ("--keep-going", "-k"): "Use --errors continue",
    ("--force", "--forcerun", "--forceall", "-R", "-F"): "Use `teamster invalidate NAME`, and then run",
    ("--printshellcmds", "-p"): "After a run, `teamster provenance NAME` shows the commands",
    ("--profile", "--executor"): "`teamster init` writes the cluster's settings into teamster.toml",
}


class _CommandsByPurpose(TyperGroup):
    """Lists the commands in sections, in the order of use. Typer does that only in Rich's help."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer does not export the class of an unknown option's error
            flag = getattr(error, "option_name", None)
            for flags, advice in _INSTEAD_OF_RUN_FLAGS.items():
                if flag in flags and ctx.invoked_subcommand == "run":
                    raise ConfigError(f"`teamster run` has no option {flag}. {advice}") from None
            raise

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _SECTIONS.items():
            summaries = [self.commands[name].get_short_help_str(formatter.width) for name in names]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in zip(names, summaries, strict=True)])


# Rich's help and tracebacks would double the start-up time.
app = typer.Typer(cls=_CommandsByPurpose, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"teamster {VERSION}")
        raise typer.Exit


@app.callback()
def _teamster(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run tasks and cached pipelines on batch clusters. `teamster COMMAND --help` explains a command."""
