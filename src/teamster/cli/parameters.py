"""The options `--set` and `--params`, and loading a pipeline with them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from teamster.cli.output import remark
from teamster.model.errors import ConfigError

if TYPE_CHECKING:
    from teamster.pipeline.definition import Pipeline

Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Set a parameter of tm.params. Repeatable.")
]
ParameterFiles = Annotated[
    list[Path] | None, typer.Option("--params", metavar="FILE", help="Set parameters from a TOML, JSON or YAML file.")
]


class GivenParameters(NamedTuple):
    """What was on the command line."""

    assignments: list[str] | None = None
    files: list[Path] | None = None

    def load(self, file: Path) -> "Pipeline":
        from teamster.pipeline.loading import load_pipeline
        from teamster.values.overrides import Overrides
        from teamster.values.parameter_files import read_text

        files = tuple((str(path), read_text(path)) for path in self.files or ())
        overrides = Overrides(files, tuple(self.assignments or ()))
        for assignment in overrides.assignments:
            if "=" not in assignment or assignment.startswith("="):
                raise ConfigError(f"--set {assignment!r} needs a name and a value, as in --set min_reads=500")
        if re.search(r"[\ud800-\udfff]", str(overrides)):
            raise ConfigError("--set and --params take UTF-8 text; check your terminal's encoding")
        return load_pipeline(file, overrides)

    def load_as_last_run(self, file: Path) -> "Pipeline":
        """For commands about stored results. Unless they are given parameters, they take those of the last run."""
        from teamster.pipeline.loading import load_pipeline, overrides_of_last_run

        if any(self) or not (overrides := overrides_of_last_run(file)):
            return self.load(file)
        remark(f"this takes the parameters of the last run: {overrides}")
        return load_pipeline(file, overrides, may_be_unknown=True)
