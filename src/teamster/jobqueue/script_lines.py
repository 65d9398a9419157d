"""The lines that users add to a job's script, sorted into directives and shell commands."""

from typing import NamedTuple

from teamster.backends.batch import BatchBackend
from teamster.jobqueue.settings import Settings, warn


class ScriptLines(NamedTuple):
    shebang: str | None
    directives: list[str]
    """Without their prefix."""
    setup: list[str]


def read_script_lines(settings: Settings, backend: BatchBackend) -> ScriptLines:
    """dask-jobqueue pastes these arguments into the script, so each can hold directives, and several lines."""
    shebang, *below_shebang = (settings.get("shebang", str) or "").splitlines() or [""]
    prologue = settings.texts("job_script_prologue")
    if backend.name == "htcondor":  # its directives are in another file than the shell's lines
        return ScriptLines(shebang.strip() or None, [], prologue)
    extra = [
        text if text.startswith(backend.prefix) else f"{backend.prefix} {text.lstrip()}"
        for text in settings.texts("job_extra_directives")
    ]
    directives: list[str] = []
    setup: list[str] = []
    is_in_header = True
    for entry in [*below_shebang, *extra, *prologue]:
        kept = []
        for line in entry.splitlines():
            is_directive = line.startswith(backend.prefix)
            if is_directive and (is_in_header or backend.name == "sge"):  # Grid Engine reads the whole script
                directives.append(line.removeprefix(backend.prefix).strip())
                continue
            if is_directive:
                warn(f"{line!r} comes after a command, where it is only a comment; move it to job_extra_directives")
            if line.strip() and not line.lstrip().startswith("#"):
                is_in_header = False
            kept.append(line)
        if kept:
            setup.append("\n".join(kept))
    directives = [text for text in directives if text and not text.startswith("#")]
    return ScriptLines(shebang.strip() or None, directives, setup)
