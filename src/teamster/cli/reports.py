"""`teamster graph` and `teamster report`."""

import time
from pathlib import Path

from teamster.cli.output import print_json, remark
from teamster.cli.runs import Runs
from teamster.display.sizes import describe_sizes
from teamster.display.text import harmless
from teamster.journal.folder import write_atomically
from teamster.journal.state import RunState
from teamster.journal.summary import summarize_targets
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.report.graph import Vertex, as_dot, as_mermaid, vertices_of_explanations, vertices_of_run
from teamster.runs.liveness import read_run

DEFAULT_REPORT = Path("report.html")
_LANGUAGES = {"mermaid": as_mermaid, "dot": as_dot}


def show_graph(runs: Runs, run_name: str | None, language: str, as_json: bool) -> None:
    if language.lower() not in _LANGUAGES:
        raise ConfigError(f"--format: there is no format {language!r}; {suggest(language, _LANGUAGES)}")
    vertices = _vertices(runs, run_name)
    if as_json:
        print_json(vertices)
    else:
        print(_LANGUAGES[language.lower()](vertices))


def _vertices(runs: Runs, run_name: str | None) -> list[Vertex]:
    """From a live run, or else from the pipeline's file, which may have changed since the last run."""
    run = runs.current(run_name) if run_name else next((run for run in runs.live() if _is_building(run)), None)
    if run is None and (pipeline := runs.pipeline()) is not None:
        from teamster.pipeline.definition import graph_of
        from teamster.pipeline.explain import explain_all

        return vertices_of_explanations(explain_all(graph_of(pipeline)))
    if (run := run or runs.current(None)) is None:
        raise ConfigError(runs.no_project)
    return vertices_of_run(summarize_targets(run, run.plan or run.groups, time.time()))


def _is_building(run: RunState) -> bool:
    return any(target.is_due for target in summarize_targets(run, run.plan, time.time()))


def write_report(runs: Runs, run_name: str | None, output: Path | None, as_json: bool) -> None:
    from teamster.report.findings import findings_of
    from teamster.report.page import MARK, render

    run = read_run(runs.named(run_name), keep_batches=True) if run_name else _last_with_work(runs)
    findings = findings_of(run, time.time())
    if output or not as_json:
        path = (output / DEFAULT_REPORT if output.is_dir() else output) if output else DEFAULT_REPORT
        try:
            if not output and path.exists() and MARK not in _beginning_of(path):
                raise ConfigError(f"{path} exists, and Teamster did not write it; name another file with --output")
            page = render(run, findings).encode()
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and (path.is_symlink() or not path.is_file()):
                path.write_bytes(page)
            else:
                write_atomically(path, page)
        except OSError as error:
            raise TeamsterError(f"{path} cannot be written: {error.strerror}; name another with --output") from None
    if as_json:
        print_json(findings)
        return
    print(f"Wrote {path}.")
    for sizes in [sizes for sizes in findings.autosize if sizes.memory or sizes.seconds][:20]:
        print(harmless(describe_sizes(sizes)))
    if findings.advice:
        print("Next time, ask for:")
        print(harmless("\n".join(f"  {advice.code}  # {'; '.join(advice.reasons)}" for advice in findings.advice[:20])))


def _beginning_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1000)


def _last_with_work(runs: Runs) -> RunState:
    """A run that found everything up to date has nothing to report."""
    latest = None
    for run in runs.each(keep_batches=True):
        if run.batches or run.jobs or run.failures or run.is_live:
            if latest:
                remark(f"the last run had nothing to do, so this is about the last that had, {run.name}")
            return run
        latest = latest or run
    if latest is None:
        raise TeamsterError(f"{runs.none_yet}, so there is nothing to report")
    return latest
