"""The table and the forecast that `teamster run --dry-run` prints."""

from collections.abc import Callable, Sequence

from teamster.display.text import a_few, first_line
from teamster.model.units import counted, format_time
from teamster.pipeline.explain import Explanation, overview
from teamster.pipeline.forecast import Forecast, TargetForecast

_WIDEST_NAME = 32
_MAX_ROWS_UP_TO_DATE = 50
_MAX_NAMED = 6


def dry_run_table(explanations: list[Explanation], to_publish: Sequence[str] = ()) -> str:
    """For each target, how many branches would be built and why, or what that depends on."""
    outdated, ending = overview(explanations)
    if to_publish:
        files = f"{counted(len(to_publish), 'missing file')}: {a_few(list(to_publish))}"
        ending = f"{ending if outdated else 'Nothing needs building.'} A run would publish {files}"
    if not outdated and not any(each.skipped or each.incomplete or each.changed_since for each in explanations):
        return ending
    if len(explanations) - len(outdated) > _MAX_ROWS_UP_TO_DATE:
        explanations = [each for each in explanations if each.state != "current"]
    rows = [("target", "to build", ["why"]), *((each.name, _amount(each), _why(each)) for each in explanations)]
    name_width = min(max(len(name) for name, _, _ in rows), _WIDEST_NAME)
    amount_width = max(len(amount) for _, amount, _ in rows)
    lines = []
    for name, amount, sentences in rows:
        first, *rest = map(first_line, sentences or [""])
        lines.append(f"{name:<{name_width}}  {amount:<{amount_width}}  {first}")
        lines += [" " * (name_width + amount_width + 4) + line for line in rest]
    return "\n".join([*lines, "", ending])


def _amount(explanation: Explanation) -> str:
    total = explanation.branches
    sure = explanation.outdated_branches + explanation.certain_branches
    possible = explanation.waiting_branches - explanation.certain_branches
    if total is None:
        if explanation.more_branches:
            return "?"
        return {"current": "0", "waiting": "up to 1"}.get(explanation.state, "1")
    if not possible:
        amount = f"{sure:,} of {total:,}"
    elif sure:
        amount = f"{sure:,} to {sure + possible:,} of {total:,}"
    else:
        amount = f"up to {possible:,} of {total:,}"
    if not explanation.more_branches:
        return amount
    return f"{amount}, and ?" if sure or possible else "?"


def _why(explanation: Explanation) -> list[str]:
    reasons = ["up to date"] if explanation.state == "current" else explanation.reasons
    return [*reasons, *explanation.skipped, *explanation.incomplete, *explanation.changed_since]


def forecast_text(forecast: Forecast) -> str:
    """A table by pool, the time to finish, and what these rest on."""
    rows = [("pool", "tasks", "jobs", "core-hours", "GPU-hours")]
    for pool in forecast.pools:
        jobs = f"{pool.jobs:,}" if pool.jobs else "-"
        rows.append((pool.name, f"{pool.tasks:,}", jobs, _hours(pool.core_hours), _hours(pool.gpu_hours)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
    table = [*lines, ""] if forecast.pools else []
    return "\n".join([*table, _time_to_finish(forecast), *_cautions(forecast)])


def _hours(hours: float) -> str:
    if not hours:
        return "-"
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" if hours >= 0.001 else "<0.001"


def _time_to_finish(forecast: Forecast) -> str:
    targets, time = forecast.targets.values(), format_time(max(round(forecast.seconds), 1))
    if all(target.basis == "nothing" or not target.pools for target in targets):
        return "Time to finish: not known."
    return f"Time to finish: {'at least' if any(target.is_lower_bound for target in targets) else 'about'} {time}."


def _cautions(forecast: Forecast) -> list[str]:
    def named(test: Callable[[TargetForecast], bool]) -> str:
        return _listed([name for name, target in forecast.targets.items() if test(target)])

    targets = forecast.targets.values()
    possible = sum(target.tasks - target.certain_tasks for target in targets)
    sentences = [
        ("No history, so their time and hours are left out", named(lambda target: target.basis == "nothing")),
        ("No history, so taken to need their whole `duration`", named(lambda target: target.basis == "duration")),
        ("History from before an edit", named(lambda target: target.basis == "older history")),
        ("The number of branches is a guess", named(lambda target: "branches" in target.guessed)),
        ("The resources are a guess", named(lambda target: "resources" in target.guessed)),
        (
            f"Includes {counted(possible, 'task')} that will not run if what is upstream comes out the same",
            named(lambda target: target.tasks > target.certain_tasks),
        ),
        ("No pool fits, so the run would fail", _listed(forecast.unplaceable)),
        ("No history of the queue, so jobs are taken to start at once", _listed(forecast.unknown_waits)),
        ("The batch system did not answer, so its limits are left out", first_line(forecast.site_error)),
    ]
    return [f"{sentence}: {subject}" for sentence, subject in sentences if subject]


def _listed(names: list[str]) -> str:
    return a_few([f"`{name}`" for name in names], _MAX_NAMED) if names else ""
