"""Names for the shell to complete. Pressing Tab must be quick and harmless, so the pipeline's file is never run."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import typer

from teamster.cli.app import DEFAULT_FILE
from teamster.model.errors import TeamsterError

_DEFINITION = re.compile(r"""\.(?:add|files)\(\s*(["'])([^"'\n]+)\1\s*,""")
_RUNS = 3
_EVENTS = 2000


def complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    """For `typer.Argument(autocompletion=...)`."""
    file, directory = ctx.params.get("file"), ctx.params.get("directory")
    names = known_names(Path(file or DEFAULT_FILE), Path(directory) if directory else None)
    return [name for name in names if name.startswith(incomplete)]


def known_names(file: Path, directory: Path | None) -> list[str]:
    """Those that the file spells out, and those of the latest runs."""
    from teamster.cli.runs import Runs
    from teamster.journal.events import BatchStarted, TargetsPlanned
    from teamster.journal.log import JournalReader

    names = []
    with suppress(OSError):
        source = (file / DEFAULT_FILE if file.is_dir() else file).read_text(encoding="utf-8", errors="replace")
        names += [match[2] for match in _DEFINITION.finditer(source)]
    with suppress(OSError, TeamsterError):
        for folder in Runs(file, directory).folders[:_RUNS]:
            for event in islice(JournalReader(folder.journal).new_events(), _EVENTS):
                if isinstance(event, TargetsPlanned):
                    names += event.targets
                    break
                if isinstance(event, BatchStarted):
                    names.append(event.group)
    return sorted(set(names))
