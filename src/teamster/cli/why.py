"""`teamster why`: the journal knows why something waits, and the pipeline why it is outdated."""

import itertools
import os
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from teamster.cli.output import print_json, remark
from teamster.cli.runs import Runs
from teamster.display.reasons import meanings_of
from teamster.display.sizes import describe_sizes
from teamster.display.tables import command_of, headline
from teamster.display.text import harmless
from teamster.display.waits import NOTHING, WaitChains, outcome_lines
from teamster.journal.state import RunState
from teamster.journal.summary import TargetSummary, summarize, summarize_pools, summarize_targets
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest

if TYPE_CHECKING:
    from teamster.pipeline.explain import Explanation


_RUNS_SEARCHED = 10
"""For the last one that built a target."""


class Answer:
    """The same findings, for people and as JSON."""

    def __init__(self) -> None:
        self.paragraphs: list[str] = []
        self.fields: dict[str, list[Any]] = {"explanations": [], "runs": [], "autosize": []}

    def explained(self, explanations: "list[Explanation]") -> None:
        self.fields["explanations"] += [asdict(explanation) for explanation in explanations]

    def of_run(self, run: RunState, targets: list[TargetSummary]) -> None:
        names = {target.name for target in targets}
        waits = [wait for wait in run.waits if wait.group in names]
        pools = [pool for pool in summarize_pools(run) if any(pool.name in wait.pools for wait in waits)]
        meanings = {reason: meanings_of(reason) for pool in pools for reason in pool.reasons}
        self.fields["runs"].append(
            {
                "run": run.name,
                "state": run.outcome,
                "targets": targets,
                "waits": waits,
                "pools": pools,
                "meanings": meanings,
            }
        )


def show_why(runs: Runs, name: str | None, as_json: bool) -> None:
    answer, live = Answer(), runs.live()
    with_chains = [(run, WaitChains(run, time.time())) for run in live]
    if name is not None:
        _of_name(answer, runs, live, name)
    elif busy := [(run, chains) for run, chains in with_chains if chains.unfinished() or run.standing_warnings]:
        for run, chains in busy:
            answer.of_run(run, chains.unfinished())
            answer.paragraphs.append(_title(run, len(busy)) + chains.of_everything())
    else:
        _of_pipeline(answer, runs)
    text = harmless("\n\n".join(answer.paragraphs))
    if as_json:
        print_json({**answer.fields, "text": text})
    else:
        print(text)


def _title(run: RunState, live_runs: int) -> str:
    return f"Run {run.name} ({command_of(summarize(run, 0))}):\n" if live_runs > 1 else ""


def _of_pipeline(answer: Answer, runs: Runs) -> None:
    try:
        last = runs.current(None)
    except TeamsterError as error:  # the pipeline can be explained without its last run
        remark(str(error))
        last = None
    if last and last.outcome == "died":
        answer.paragraphs.append(f"The last run is over: {headline(summarize(last, 0))}.")
    idle = "The cluster that is open has no task." if last and last.is_live else "No run is going on."
    pipeline = runs.pipeline()
    if pipeline is None:
        answer.paragraphs.append(f"{NOTHING} " + (idle if last else f"So far {runs.none_yet}."))
        return
    from teamster.pipeline.definition import graph_of
    from teamster.pipeline.explain import explain_all, overview

    explanations = explain_all(graph_of(pipeline))
    answer.explained(explanations)
    outdated, ending = overview(explanations)
    changed = [
        str(replace(each, untracked=[], warnings=[]))
        for each in explanations
        if each.state == "current" and each.changed_since
    ]
    answer.paragraphs.append("\n".join([*outdated, *changed, f"{idle} {ending}"]))


def _of_name(answer: Answer, runs: Runs, live: list[RunState], name: str) -> None:
    group, start = name.partition("[")[0].strip(), os.getcwd()
    runs_with_it = [run for run in live if group in run.groups]
    problem: TeamsterError | None = None
    pipeline = None
    if not runs_with_it or any(run.groups[group].progress for run in runs_with_it):
        try:
            pipeline = runs.pipeline()
        except ConfigError as error:  # the file may be in the middle of an edit
            if not runs_with_it:
                raise
            problem = error
    if pipeline is not None and group not in pipeline and not runs_with_it:
        from teamster.pipeline.definition import graph_of
        from teamster.pipeline.provenance.lookup import name_for

        if (maker := name_for(graph_of(pipeline), name, start)) != name:
            answer.paragraphs.append(f"{name} comes from `{maker}`.")
            name, group = maker, maker.partition("[")[0]
            runs_with_it = [run for run in live if group in run.groups]
    is_current = False
    if pipeline is not None and group in pipeline:
        try:
            explanation = pipeline.why(name)
        except TeamsterError as error:
            if not runs_with_it or (isinstance(error, ConfigError) and name != group):
                raise
            problem = error
        else:
            answer.explained([explanation])
            answer.paragraphs.append(str(explanation))
            is_current, name = explanation.state == "current", explanation.name
    if problem:
        remark(f"only the run is explained, since {problem}")

    for run in runs_with_it:
        chains = WaitChains(run, time.time())
        answer.of_run(run, [target for _, target in chains.reached_from(group)])
        if not is_current:
            chain = chains.of_branch(group, name) if "[" in name else chains.of(group)
            answer.paragraphs.append(_title(run, len(live)) + chain)
    if not answer.paragraphs:
        _of_earlier_run(answer, runs, group, list(pipeline or ()))
    _of_sizes(answer, runs, runs_with_it, group)


def _of_sizes(answer: Answer, runs: Runs, live: list[RunState], name: str) -> None:
    """What `autosize` chose in the last run that had calls of it."""
    for run in itertools.islice(itertools.chain(live, runs.each()), _RUNS_SEARCHED):
        if (group := run.groups.get(name)) and group.sizes:
            answer.fields["autosize"].append(group.sizes)
            answer.paragraphs.append(f"In run {run.name}, {describe_sizes(group.sizes)}")
        if group and (group.sizes or group.done or group.failed):
            return


def _of_earlier_run(answer: Answer, runs: Runs, group: str, known: list[str]) -> None:
    for run in runs.each():
        if targets := summarize_targets(run, [group], time.time()):
            answer.of_run(run, targets)
            title = f"`{group}` is not part of a run that is going on now. In run {run.name}:"
            answer.paragraphs.append("\n".join([title, *outcome_lines(run, targets[0])]))
            return
        known += run.groups
    if not known:
        raise ConfigError(runs.no_project)
    raise ConfigError(f"there is no target {group!r}; {suggest(group, set(known))}")
